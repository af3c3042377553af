//! UDP sockets, with their unread datagrams.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use coppice_trace::{LogFailure, codec};
use libc::{SO_ATTACH_FILTER, SOL_SOCKET};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, SendFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::tcp::plain;
use super::{Collector, Group, Made, binding, options, queue};
use crate::{obstacle, sys};

const LOOPBACK_INDEX: u32 = 1;
/// A filter of one instruction, which returns 0.
const DROP_ALL: [u8; 8] = (libc::BPF_RET as u64).to_le_bytes();

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Udp {
    local: SocketAddr,
    remote: Option<SocketAddr>,
    /// Each with its sender.
    unread: Vec<(SocketAddr, serde_bytes::ByteBuf)>,
    /// The kernel's bits: 1 for reading, 2 for writing.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    shutdown: u8,
}

impl Udp {
    pub fn capture(all: &Collector, index: usize) -> Result<Self> {
        let socket = all.held[index].fd.as_fd();
        ensure!(sys::ioctl(socket, sys::UNSENT_BYTES, 0)? == 0, obstacle::passing("had written half of a datagram"));
        let describe = |message: queue::Peeked| {
            Ok((message.sender.context("a datagram has no sender")?.try_into()?, message.bytes.into()))
        };
        let ready = super::readiness(socket)?;
        let mut udp = Self {
            local: net::getsockname(socket)?.try_into()?,
            remote: net::getpeername(socket).ok().flatten().map(TryInto::try_into).transpose()?,
            unread: queue::peek_all(socket, false, &all.namespaces.empty_messages)?
                .into_iter()
                .map(describe)
                .collect::<Result<_>>()?,
            shutdown: ready.contains(PollFlags::RDHUP).into(),
        };
        // A send would give one without a port a port.
        let is_mute = || udp.local.port() != 0 && sys::is_shut_for_writing(socket, &udp.nearby().into());
        udp.shutdown |= u8::from(ready.contains(PollFlags::HUP) || is_mute()) << 1;
        // It may have had another address when they came.
        let can_reach =
            |from: SocketAddr| udp.local.ip().is_unspecified() || plain(from).is_ipv4() == plain(udp.local).is_ipv4();
        ensure!(
            udp.unread.iter().all(|(from, _)| can_reach(*from)),
            obstacle::passing("held datagrams for an earlier address")
        );
        binding::check_address(&all.held[index].fd, udp.local, udp.remote).map(|()| udp)
    }

    /// An address that it could send to.
    fn nearby(&self) -> SocketAddr {
        let loopback = match self.local.ip() {
            IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(own) if own.to_ipv4_mapped().is_some() => Ipv4Addr::LOCALHOST.to_ipv6_mapped().into(),
            IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        };
        self.remote.unwrap_or(SocketAddr::new(loopback, self.local.port()))
    }

    /// Sends the socket one datagram as if from `from`.
    fn deliver(&self, socket: &OwnedFd, from: SocketAddr, bytes: &[u8]) -> Result<()> {
        let (from, local) = (plain(from), plain(self.local));
        let loopback: IpAddr = if from.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        let to = SocketAddr::new(if local.ip().is_unspecified() { loopback } else { local.ip() }, local.port());
        let passer_by = binding::create(from, SocketType::DGRAM, None)?;
        if from.is_ipv6() {
            sockopt::set_ipv6_v6only(&passer_by, true)?;
        }
        // It would take for itself what is sent to its own address.
        let sender = if from == to { socket } else { binding::bind(&passer_by, from).map(|()| &passer_by)? };
        sockopt::set_socket_broadcast(&passer_by, true)?;
        if to.ip().is_multicast() {
            // It is enough that some socket is a member.
            match to.ip() {
                IpAddr::V4(group) => sockopt::set_ip_add_membership(&passer_by, &group, &Ipv4Addr::LOCALHOST)
                    .and(sockopt::set_ip_multicast_if(&passer_by, &Ipv4Addr::LOCALHOST))?,
                IpAddr::V6(group) => sockopt::set_ipv6_add_membership(&passer_by, &group, LOOPBACK_INDEX)
                    .and(sockopt::set_ipv6_multicast_if(&passer_by, LOOPBACK_INDEX))?,
            }
        }
        let before = queued_bytes(socket)?;
        net::sendto(sender, bytes, SendFlags::DONTWAIT, &to)?;
        // The kernel may leave its delivery to a thread of its own.
        for _ in 0..1000 {
            if queued_bytes(socket)? > before {
                return Ok(());
            }
            poll(&mut [PollFd::new(socket, PollFlags::empty())], Some(&Timespec { tv_sec: 0, tv_nsec: 1_000_000 }))?;
        }
        anyhow::bail!("a datagram from {from} didn't reach {to}")
    }
}

/// The first word of `SO_MEMINFO`.
fn queued_bytes(socket: &OwnedFd) -> Result<i32> {
    options::number(socket, SOL_SOCKET, libc::SO_MEMINFO)
}

pub fn restore(group: &Group<Udp>, made: &mut Made) -> Result<()> {
    let mut in_order = Vec::from_iter(group);
    in_order.sort_by_key(|(_, (udp, _))| binding::order_of_joining(udp.local));
    let mut deafened = Vec::new();
    for (index, (udp, options)) in in_order {
        let socket = binding::create(udp.local, SocketType::DGRAM, Some(options))?;
        binding::bind(&socket, udp.local)?;
        if !udp.unread.is_empty() {
            options::enlarge(&socket)?;
            let refill = || udp.unread.iter().try_for_each(|(from, bytes)| udp.deliver(&socket, *from, bytes));
            binding::while_chosen(&socket, refill)?;
        }
        // Each socket on a port gets a copy of what is sent to a group.
        if group
            .iter()
            .any(|(other, (its, _))| other != index && its.local.port() == udp.local.port() && !its.unread.is_empty())
        {
            sys::set_socket_option(&socket, SOL_SOCKET, SO_ATTACH_FILTER, &DROP_ALL)?;
            deafened.push(index);
        }
        made.sockets.insert(*index, socket);
    }
    for index in deafened {
        sys::set_socket_option(&made.sockets[index], SOL_SOCKET, SO_ATTACH_FILTER, &[])?;
    }
    for (index, (udp, options)) in group {
        let socket = &made.sockets[index];
        options.replay(socket)?;
        if let Some(remote) = udp.remote {
            // It may be a group, which takes the chosen interface, or a broadcast address.
            options.restore_for_arrivals(socket)?;
            sockopt::set_socket_broadcast(socket, true)?;
            net::connect(socket, &remote).with_context(|| format!("connecting to {remote}"))?;
        }
        if let Some(how) = super::shutdown_of(udp.shutdown) {
            // For a socket that isn't connected this fails, and takes effect all the same.
            net::shutdown(socket, how).or_debug("shut a UDP socket down");
        }
    }
    Ok(())
}
