//! Netlink sockets. Those that programs keep are there to hear of changes to the network.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use libc::{NETLINK_ADD_MEMBERSHIP, NETLINK_LIST_MEMBERSHIPS, SOL_NETLINK};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, Protocol, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use super::options;
use crate::{obstacle, sys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Netlink {
    kind: i32,
    protocol: u32,
    port: u32,
    /// A bit for each group.
    groups: Vec<u8>,
}

impl Netlink {
    pub fn capture(socket: &OwnedFd, kind: i32, protocol: i32) -> Result<Self> {
        // Only the first could be peeked at, and the kernel makes the rest as they are read.
        ensure!(super::readiness(socket)?.is_empty(), obstacle::passing("had netlink messages that it hadn't read"));
        let peer = net::getpeername(socket)?.map(SocketAddrNetlink::try_from).transpose()?;
        ensure!(peer.is_none_or(|peer| peer.pid() == 0), obstacle::held("a netlink connection to another process"));
        let port = SocketAddrNetlink::try_from(net::getsockname(socket)?)?.pid();
        let groups = sys::socket_option(socket, SOL_NETLINK, NETLINK_LIST_MEMBERSHIPS)?;
        Ok(Self { kind, protocol: protocol as u32, port, groups })
    }

    pub fn restore(&self) -> Result<OwnedFd> {
        let (kind, protocol) =
            (SocketType::from_raw(self.kind as u32), self.protocol.try_into().ok().map(Protocol::from_raw));
        let socket = net::socket_with(AddressFamily::NETLINK, kind, SocketFlags::CLOEXEC, protocol)?;
        if self.port != 0 {
            net::bind(&socket, &SocketAddrNetlink::new(self.port, 0)).context("binding a netlink socket")?;
        }
        for bit in (0..8 * self.groups.len()).filter(|bit| self.groups[bit / 8] >> (bit % 8) & 1 == 1) {
            options::set_number(&socket, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, bit as i32 + 1)?;
        }
        Ok(socket)
    }
}
