//! Sockets. A restore connects the two ends of each connection again, and sends what was unread. A connection with one
//! end outside the sandbox comes back closed or reset.

mod backlog;
mod binding;
mod diagnostics;
mod messages;
mod names;
mod netlink;
mod options;
mod peers;
mod queue;
mod tcp;
mod udp;
mod unix;

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
pub use diagnostics::Diagnostics;
use options::Options;
pub use peers::{Peers, Witness};
pub use queue::EmptyMessages;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{AddressFamily, Shutdown, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};
pub use tcp::check_repair as check_tcp_repair;

use super::{Collector, Description, Kind};
use crate::obstacle;
use crate::restore::RestoreHost;
use crate::script::Call;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Socket {
    options: Options,
    protocol: Protocol,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Protocol {
    Tcp(tcp::Tcp),
    Udp(udp::Udp),
    Unix(unix::Unix),
    Netlink(netlink::Netlink),
}

impl super::Files {
    pub fn has_socket_timeout(&self) -> bool {
        self.descriptions.iter().any(|each| matches!(&each.kind, Kind::Socket(socket) if socket.options.has_timeout()))
    }
}

/// A first look at every socket, since each is described in terms of the others.
#[derive(Default)]
pub struct SocketIndex {
    tcp: BTreeMap<usize, tcp::SocketInfo>,
    /// Those that need no other to be described.
    described: BTreeMap<usize, Protocol>,
    unix: BTreeMap<usize, unix::SocketInfo>,
}

impl SocketIndex {
    pub fn add(&mut self, all: &mut Collector, index: usize) -> Result<()> {
        let socket = &all.held[index].fd;
        let read = |name| options::number(socket, libc::SOL_SOCKET, name);
        match (read(libc::SO_DOMAIN)?, read(libc::SO_TYPE)?, read(libc::SO_PROTOCOL)?) {
            (libc::AF_INET | libc::AF_INET6, libc::SOCK_STREAM, libc::IPPROTO_TCP) => {
                self.tcp.insert(index, tcp::SocketInfo::of(socket)?);
            }
            (libc::AF_INET | libc::AF_INET6, libc::SOCK_DGRAM, libc::IPPROTO_UDP) => {
                self.described.insert(index, Protocol::Udp(udp::Udp::capture(all, index)?));
            }
            (libc::AF_UNIX, kind, _) => drop(self.unix.insert(index, unix::SocketInfo::of(all, index, kind)?)),
            (libc::AF_NETLINK, kind, protocol) => {
                self.described.insert(index, Protocol::Netlink(netlink::Netlink::capture(socket, kind, protocol)?));
            }
            (family, kind, protocol) => {
                bail!(obstacle::held(format!("a socket of family {family}, type {kind} and protocol {protocol}")))
            }
        }
        Ok(())
    }

    /// Looks into each TCP listener's queue, once every socket has been added.
    /// Each error comes with the socket that it is about.
    pub fn open_backlogs(&mut self, all: &Collector) -> Vec<(usize, anyhow::Error)> {
        let sockets: Vec<_> = self.tcp.keys().copied().collect();
        sockets
            .into_iter()
            .filter_map(|index| Some((index, tcp::open_backlog(all, &mut self.tcp, index).err()?)))
            .collect()
    }

    pub fn describe(&mut self, all: &Collector, index: usize) -> Result<Socket> {
        let protocol = if self.tcp.contains_key(&index) {
            Protocol::Tcp(tcp::capture(all, &self.tcp, index)?)
        } else if let Some(protocol) = self.described.remove(&index) {
            protocol
        } else {
            Protocol::Unix(unix::capture(all, &self.unix, index)?)
        };
        Ok(Socket { options: Options::capture(all, index, &protocol)?, protocol })
    }
}

impl super::Files {
    pub fn has_abstract_socket(&self) -> bool {
        unix_group(&self.descriptions).into_values().any(|(unix, _)| unix.is_abstract())
    }

    /// Whether a Unix socket has a path for its name that no file of the sandbox gives it any more.
    pub(super) fn has_former_socket_name(&self) -> bool {
        unix::has_former_name(&unix_group(&self.descriptions))
    }

    /// Whether a Unix socket names a process, which may be a zombie, as its peer or as a message's sender.
    pub fn names_peers(&self) -> bool {
        unix_group(&self.descriptions).into_values().any(|(unix, _)| unix.peer_pids().next().is_some())
    }

    /// Channels to the processes that a Unix socket names.
    pub fn open_peers(&self) -> Result<Peers> {
        let named: BTreeSet<_> =
            unix_group(&self.descriptions).into_values().flat_map(|(unix, _)| unix.peer_pids()).collect();
        Peers::new(named.into_iter())
    }

    /// Whether these can be restored long before they are used.
    pub fn can_wait(&self) -> bool {
        let mut sockets = tcp_group(&self.descriptions).into_values();
        !sockets.any(|(tcp, _)| tcp.is_congested())
    }
}

impl Socket {
    /// The descriptions that its unread messages carry.
    pub fn in_flight(&self) -> Vec<usize> {
        if let Protocol::Unix(unix) = &self.protocol { unix.in_flight().collect() } else { Vec::new() }
    }

    /// The call by which a process makes a listener its own.
    /// A Unix listener shows its clients the credentials of whoever last called `listen`.
    pub fn claim(&self, number: i32) -> Option<Call> {
        let Protocol::Unix(unix) = &self.protocol else { return None };
        Some(Call::new(libc::SYS_listen, [number as u64, unix.backlog()?.into()]))
    }
}

fn readiness(socket: impl AsFd) -> Result<PollFlags> {
    let mut polled = [PollFd::new(&socket, PollFlags::IN | PollFlags::PRI | PollFlags::RDHUP)];
    poll(&mut polled, Some(&Timespec::default()))?;
    Ok(polled[0].revents())
}

/// From the kernel's bits: 1 for reading, 2 for writing.
fn shutdown_of(bits: u8) -> Option<Shutdown> {
    match bits & 3 {
        0 => None,
        1 => Some(Shutdown::Read),
        2 => Some(Shutdown::Write),
        _ => Some(Shutdown::Both),
    }
}

fn create(family: AddressFamily, kind: SocketType) -> Result<OwnedFd> {
    Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?)
}

/// The sockets of one protocol, by their place among the descriptions.
type Group<'a, T> = BTreeMap<usize, (&'a T, &'a Options)>;

fn group<'a, T>(descriptions: &'a [Description], pick: impl Fn(&'a Protocol) -> Option<&'a T>) -> Group<'a, T> {
    let pick = |(index, description): (usize, &'a Description)| match &description.kind {
        Kind::Socket(socket) => Some((index, (pick(&socket.protocol)?, &socket.options))),
        _ => None,
    };
    descriptions.iter().enumerate().filter_map(pick).collect()
}

fn tcp_group(descriptions: &[Description]) -> Group<'_, tcp::Tcp> {
    group(descriptions, |protocol| if let Protocol::Tcp(tcp) = protocol { Some(tcp) } else { None })
}

fn unix_group(descriptions: &[Description]) -> Group<'_, unix::Unix> {
    group(descriptions, |protocol| if let Protocol::Unix(unix) = protocol { Some(unix) } else { None })
}

/// Sockets that are made but not yet handed out.
#[derive(Default)]
pub struct Made {
    sockets: BTreeMap<usize, OwnedFd>,
    /// For a Unix socket whose peer had closed: a new peer, to send what is unread and close again.
    former_peers: BTreeMap<usize, OwnedFd>,
}

pub fn restore(descriptions: &[Description], peers: &Peers, outside: &mut impl RestoreHost) -> Result<Made> {
    let mut made = Made::default();
    let udp = group(descriptions, |protocol| if let Protocol::Udp(udp) = protocol { Some(udp) } else { None });
    tcp::restore(&tcp_group(descriptions), &mut made, outside).context("restoring TCP sockets")?;
    udp::restore(&udp, &mut made).context("restoring UDP sockets")?;
    unix::restore(&unix_group(descriptions), peers, &mut made, outside).context("restoring Unix sockets")?;
    let netlink =
        group(descriptions, |protocol| if let Protocol::Netlink(each) = protocol { Some(each) } else { None });
    for (index, (netlink, _)) in netlink {
        made.sockets.insert(index, netlink.restore()?);
    }
    Ok(made)
}

impl Made {
    pub fn take(&mut self, index: usize) -> Result<OwnedFd> {
        self.sockets.remove(&index).context("a socket was left out")
    }

    /// Refills the Unix sockets, and sets every socket's options. Call this once every description is open, since
    /// messages may carry any of them.
    pub fn finish(self, descriptions: &[Description], open: &[OwnedFd], outside: &impl RestoreHost) -> Result<()> {
        messages::refill(&unix_group(descriptions), self.former_peers, open, outside)
            .context("refilling Unix sockets")?;
        for (description, fd) in descriptions.iter().zip(open) {
            if let Kind::Socket(socket) = &description.kind {
                socket.options.restore(fd)?;
            }
        }
        Ok(())
    }
}
