//! Asks the kernel about Unix sockets through sock_diag(7).

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const HEADER_BYTES: usize = 16;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ANY_COOKIE: [u8; 8] = [0xff; 8];

/// Answers for the network namespace in which it was opened.
pub struct Diagnostics(OwnedFd);

#[derive(Default)]
pub struct UnixReport {
    pub is_listening: bool,
    /// Zero for a peer that has closed, or that is yet to be accepted.
    pub peer: Option<u32>,
    /// A listener's clients that it has yet to accept, in order.
    pub waiting: Vec<u32>,
    pub backlog: u32,
    pub shutdown: u8,
}

fn word(bytes: &[u8], offset: usize) -> Result<u32> {
    Ok(u32::from_ne_bytes(*bytes.get(offset..).and_then(<[u8]>::first_chunk).context("a socket report is too short")?))
}

impl Diagnostics {
    pub fn open() -> Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        Ok(Self(rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?))
    }

    /// `None` if there is no such socket.
    fn ask(&self, request: &[u8]) -> Result<Option<Vec<u8>>> {
        let length = ((HEADER_BYTES + request.len()) as u32).to_ne_bytes();
        let kind = [SOCK_DIAG_BY_FAMILY, libc::NLM_F_REQUEST as u16].map(u16::to_ne_bytes);
        rustix::net::send(&self.0, &[&length, kind.as_flattened(), &[0; 8], request].concat(), SendFlags::empty())?;
        let mut reply = vec![0; 32 << 10];
        let (length, _) = rustix::net::recv(&self.0, &mut reply, RecvFlags::empty())?;
        match (word(&reply, 4)? as u16, -(word(&reply, HEADER_BYTES)? as i32)) {
            (SOCK_DIAG_BY_FAMILY, _) => Ok(Some(reply[HEADER_BYTES..length].to_vec())),
            (_, libc::ENOENT) => Ok(None),
            (_, errno) => bail!("sock_diag failed: {}", std::io::Error::from_raw_os_error(errno)),
        }
    }

    pub fn unix(&self, inode: u32) -> Result<UnixReport> {
        const SHOW_PEER_WAITING_AND_QUEUES: u32 = 4 | 8 | 16;
        let words = [libc::AF_UNIX as u32, !0, inode, SHOW_PEER_WAITING_AND_QUEUES].map(u32::to_ne_bytes);
        let reply = self.ask(&[words.as_flattened(), &ANY_COOKIE].concat())?;
        let reply = reply.context("the kernel has no report of a Unix socket: it needs CONFIG_UNIX_DIAG")?;
        let mut report = UnixReport { is_listening: reply[2] == super::tcp::LISTEN, ..UnixReport::default() };
        let mut rest = &reply[16..];
        while !rest.is_empty() {
            let (length, kind) = (word(rest, 0)? as usize & 0xffff, word(rest, 0)? >> 16);
            let value = rest.get(4..length).context("a socket report is cut short")?;
            match kind {
                2 => report.peer = Some(word(value, 0)?),
                3 => report.waiting = value.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect(),
                4 => report.backlog = word(value, 4)?,
                6 => report.shutdown = value[0],
                _ => {}
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        Ok(report)
    }
}
