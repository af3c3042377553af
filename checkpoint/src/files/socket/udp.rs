//! UDP sockets, with their unread datagrams.

use std::net::SocketAddr;
use std::os::fd::AsFd;

use anyhow::{Context, Result};
use rustix::net::{self, SendFlags, SocketType, sockopt};
use serde::{Deserialize, Serialize};

use super::{Collector, Group, Made, options, queue};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Udp {
    local: SocketAddr,
    remote: Option<SocketAddr>,
    /// Each with its sender.
    unread: Vec<(SocketAddr, serde_bytes::ByteBuf)>,
}

impl Udp {
    pub fn capture(all: &Collector, index: usize) -> Result<Self> {
        let socket = all.held[index].fd.as_fd();
        let describe = |message: queue::Peeked| {
            Ok((message.sender.context("a datagram has no sender")?.try_into()?, message.bytes.into()))
        };
        Ok(Self {
            local: net::getsockname(socket)?.try_into()?,
            remote: net::getpeername(socket).ok().flatten().map(TryInto::try_into).transpose()?,
            unread: queue::peek_all(socket, false, &all.namespaces.empty_messages)?
                .into_iter()
                .map(describe)
                .collect::<Result<_>>()?,
        })
    }
}

pub fn restore(group: &Group<Udp>, made: &mut Made) -> Result<()> {
    let create = |address| -> Result<_> {
        let socket = super::create(super::family_of(address), SocketType::DGRAM)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(socket)
    };
    for (index, (udp, options)) in group {
        let socket = create(udp.local)?;
        options.restore_before_binding(&socket)?;
        if udp.local.port() != 0 {
            net::bind(&socket, &udp.local).with_context(|| format!("binding {}", udp.local))?;
        }
        // Before the next socket is bound: among those that share a port, the newest receives.
        for (from, bytes) in &udp.unread {
            options::enlarge(&socket)?;
            let to =
                if udp.local.ip().is_unspecified() { SocketAddr::new(from.ip(), udp.local.port()) } else { udp.local };
            let passer_by = create(*from)?;
            let sender = if *from == to { &socket } else { net::bind(&passer_by, from).map(|()| &passer_by)? };
            net::sendto(sender, bytes, SendFlags::DONTWAIT, &to)?;
        }
        if let Some(remote) = udp.remote {
            net::connect(&socket, &remote)?;
        }
        made.sockets.insert(*index, socket);
    }
    Ok(())
}
