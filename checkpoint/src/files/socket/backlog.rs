//! TCP connections that wait to be accepted.
//!
//! Only `accept` can see into one. So a capture accepts them all, and then connects each client again from the same
//! port with the same data, just as a restore does. Neither side can tell.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_trace::LogFailure;
use libc::{IPPROTO_TCP, TCP_REPAIR};
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::net::{self, Shutdown, SocketFlags, sockopt};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use serde::{Deserialize, Serialize};

use super::tcp::{self, SocketInfos, plain};
use super::{Collector, binding, options};
use crate::{obstacle, proc};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waiting {
    /// None if the client has closed its end.
    pub client: Option<usize>,
    from: SocketAddr,
    to: SocketAddr,
    #[serde(with = "serde_bytes")]
    sent: Vec<u8>,
    has_sent_all: bool,
    was_reset: bool,
}

/// The connections that wait for a listener. This moves the calling thread into the sandbox's network namespace.
pub fn capture(all: &Collector, seen: &SocketInfos, index: usize) -> Result<Vec<Waiting>> {
    let listener = &all.held[index].fd;
    move_into_thread_name_spaces(crate::files::process_handle(all.init)?.as_fd(), ThreadNameSpaceType::NETWORK)?;
    check_arrivals(all, seen[&index].local.port())?;
    // What has been accepted can't be put back without it.
    tcp::check_repair()?;

    let mut accepted = Vec::new();
    while super::readiness(listener)?.contains(PollFlags::IN) {
        accepted.push(net::acceptfrom_with(listener, SocketFlags::CLOEXEC)?);
    }
    // From here on, one failure mustn't cost the other clients their connections.
    let put_back = |(socket, from): (OwnedFd, Option<net::SocketAddrAny>)| {
        let (from, to) = (
            plain(from.context("a client has no address")?.try_into()?),
            plain(net::getsockname(&socket)?.try_into()?),
        );
        let is_client = |socket_info: &tcp::SocketInfo| {
            (plain(socket_info.local), socket_info.remote.map(plain)) == (from, Some(to))
        };
        let client = seen.iter().find(|(_, socket_info)| is_client(socket_info));
        let (ready, sent) =
            (super::readiness(&socket)?, tcp::peek(&socket, rustix::io::ioctl_fionread(&socket)? as usize)?);
        let (from, to) = client.map_or((from, to), |(_, client)| (client.local, client.remote.unwrap_or(to)));
        let (has_sent_all, was_reset) = (ready.contains(PollFlags::RDHUP), ready.contains(PollFlags::ERR));
        let waiting = Waiting { client: client.map(|(index, _)| *index), from, to, sent, has_sent_all, was_reset };
        let client = waiting.client.map(|index| &all.held[index].fd);
        client.map_or(Ok(()), |client| disconnect(client, from))?;
        // A reset, so that nothing lingers on the pair of addresses.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        drop(socket);
        waiting.enqueue(client).map(|()| waiting)
    };
    binding::while_chosen(listener, || accepted.into_iter().map(put_back).collect::<Vec<_>>().into_iter().collect())
}

/// Fails if some connection to the port couldn't be made again.
fn check_arrivals(all: &Collector, port: u16) -> Result<()> {
    let tables =
        proc::read("/proc/thread-self/net/tcp")? + &proc::read("/proc/thread-self/net/tcp6").unwrap_or_default();
    let has_port = |address: &str, port: u16| address.ends_with(&format!(":{port:04X}"));
    for line in tables.lines() {
        let [_, local, remote, state, queues, _, _, _, _, inode, ..] =
            line.split_ascii_whitespace().collect::<Vec<_>>()[..]
        else {
            continue;
        };
        // The end of the stream counts as one byte.
        let queued = queues.split(':').next().and_then(|bytes| u32::from_str_radix(bytes, 16).ok());
        let reason = "had yet to accept a TCP connection with more data than its buffer holds";
        ensure!(!has_port(remote, port) || queued <= Some(1), obstacle::passing(reason));
        let is_waiting = has_port(local, port) && inode == "0" && matches!(state, "01" | "08");
        let is_visitor = all.around.forwarded.iter().any(|visitor| has_port(remote, visitor.port()));
        ensure!(!(is_waiting && is_visitor), obstacle::passing("had yet to accept a connection from a forwarded port"));
    }
    Ok(())
}

/// Ends a connection without a word to anyone, and keeps its port.
fn disconnect(client: &OwnedFd, from: SocketAddr) -> Result<()> {
    let reuses = sockopt::socket_reuseaddr(client)?;
    options::set_number(client, IPPROTO_TCP, TCP_REPAIR, 1)?;
    let ended = net::connect_unspec(client);
    // This fails if the program chose the port itself, in which case it still has it.
    binding::bind(client, from).or_debug("bind a waiting client again");
    options::set_number(client, IPPROTO_TCP, TCP_REPAIR, tcp::REPAIR_OFF_WITHOUT_A_PROBE)?;
    sockopt::set_socket_reuseaddr(client, reuses)?;
    let _aborted = sockopt::socket_error(client)?;
    Ok(ended?)
}

impl Waiting {
    /// Makes the connection again, and sends its bytes. `client` is bound and unconnected.
    pub fn enqueue(&self, client: Option<&OwnedFd>) -> Result<()> {
        let former;
        let socket = match client {
            Some(client) => client,
            None => {
                former = tcp::bound(self.from, None)?;
                &former
            }
        };
        let flags = rustix::fs::fcntl_getfl(socket)?;
        rustix::fs::fcntl_setfl(socket, flags.difference(OFlags::NONBLOCK))?;
        let connected = rustix::io::retry_on_intr(|| net::connect(socket, &self.to));
        rustix::fs::fcntl_setfl(socket, flags)?;
        connected.with_context(|| format!("connecting to {}", self.to))?;
        tcp::send_all(socket, &self.sent)?;
        if self.was_reset {
            sockopt::set_socket_linger(socket, Some(Duration::ZERO))?;
        } else if self.has_sent_all {
            net::shutdown(socket, Shutdown::Write)?;
        }
        Ok(())
    }
}
