//! Asks the kernel about Unix and UDP sockets through sock_diag(7).

use std::collections::HashSet;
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

/// Each with its kind.
fn attributes(mut rest: &[u8]) -> Result<Vec<(u32, &[u8])>> {
    let mut all = Vec::new();
    while !rest.is_empty() {
        let (length, kind) = (word(rest, 0)? as usize & 0xffff, word(rest, 0)? >> 16);
        all.push((kind, rest.get(4..length).context("a socket report is cut short")?));
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
    }
    Ok(all)
}

impl Diagnostics {
    pub fn open() -> Result<Self> {
        let (family, protocol) = (AddressFamily::NETLINK, Some(netlink::SOCK_DIAG));
        Ok(Self(rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, protocol)?))
    }

    /// The reports that answer a request: one, or with `NLM_F_DUMP` all. None if there is no such socket, or no such report.
    fn ask(&self, request: &[u8], flags: i32) -> Result<Vec<Vec<u8>>> {
        let length = ((HEADER_BYTES + request.len()) as u32).to_ne_bytes();
        let kind = [SOCK_DIAG_BY_FAMILY, (libc::NLM_F_REQUEST | flags) as u16].map(u16::to_ne_bytes);
        rustix::net::send(&self.0, &[&length, kind.as_flattened(), &[0; 8], request].concat(), SendFlags::empty())?;
        let (mut reports, mut buffer) = (Vec::new(), vec![0; 32 << 10]);
        loop {
            let (length, _) = rustix::net::recv(&self.0, &mut buffer, RecvFlags::empty())?;
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let length = word(rest, 0)? as usize;
                let body = rest.get(HEADER_BYTES..length).context("a socket report is cut short")?;
                match (word(rest, 4)? as u16, -(word(body, 0)? as i32)) {
                    (SOCK_DIAG_BY_FAMILY, _) => reports.push(body.to_vec()),
                    (_, 0 | libc::ENOENT) => return Ok(reports),
                    (_, errno) => bail!("sock_diag failed: {}", std::io::Error::from_raw_os_error(errno)),
                }
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
            if flags & libc::NLM_F_DUMP == 0 {
                return Ok(reports);
            }
        }
    }

    /// The inodes of the UDP sockets that are shut down for writing, which nothing else tells.
    pub fn mute_udp(&self) -> Result<HashSet<u64>> {
        const INODE: usize = 68;
        const SHUTDOWN: u32 = 8;
        let mut inodes = HashSet::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let request = [&[family as u8, libc::IPPROTO_UDP as u8, 0, 0][..], &[0xff; 4], &[0; 48]].concat();
            for report in self.ask(&request, libc::NLM_F_DUMP)? {
                let attributes = attributes(report.get(INODE + 4..).unwrap_or_default())?;
                if attributes
                    .iter()
                    .any(|(kind, value)| *kind == SHUTDOWN && value.first().is_some_and(|bits| bits & 2 != 0))
                {
                    inodes.insert(word(&report, INODE)?.into());
                }
            }
        }
        Ok(inodes)
    }

    pub fn unix(&self, inode: u32) -> Result<UnixReport> {
        const SHOW_PEER_WAITING_AND_QUEUES: u32 = 4 | 8 | 16;
        let words = [libc::AF_UNIX as u32, !0, inode, SHOW_PEER_WAITING_AND_QUEUES].map(u32::to_ne_bytes);
        let reply = self.ask(&[words.as_flattened(), &ANY_COOKIE].concat(), 0)?.pop();
        let reply = reply.context("the kernel has no report of a Unix socket: it needs CONFIG_UNIX_DIAG")?;
        let mut report = UnixReport { is_listening: reply[2] == super::tcp::LISTEN, ..UnixReport::default() };
        for (kind, value) in attributes(&reply[16..])? {
            match kind {
                2 => report.peer = Some(word(value, 0)?),
                3 => report.waiting = value.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect(),
                4 => report.backlog = word(value, 4)?,
                6 => report.shutdown = value[0],
                _ => {}
            }
        }
        Ok(report)
    }
}
