//! Socket options.

use std::os::fd::AsFd;

use anyhow::{Context, Result};
use libc::*;
use serde::{Deserialize, Serialize};

use super::Protocol;
use crate::sys;

const SO_BUF_LOCK: i32 = 72;
pub const BUFFERS: [i32; 2] = [SO_SNDBUF, SO_RCVBUF];

const ANY: &[i32] = &[
    SO_REUSEADDR,
    SO_REUSEPORT,
    SO_KEEPALIVE,
    SO_LINGER,
    SO_BROADCAST,
    SO_OOBINLINE,
    SO_RCVLOWAT,
    SO_RCVTIMEO,
    SO_SNDTIMEO,
    SO_PRIORITY,
    SO_TIMESTAMP,
    SO_TIMESTAMPNS,
    SO_PEEK_OFF,
    SO_PASSCRED,
    SO_ZEROCOPY,
];
const IP: &[i32] = &[IP_TOS, IP_TTL, IP_PKTINFO, IP_RECVERR, IP_RECVTOS, IP_RECVTTL, IP_FREEBIND, IP_MTU_DISCOVER];
const IPV6: &[i32] = &[IPV6_V6ONLY, IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_RECVPKTINFO, IPV6_RECVERR, IPV6_RECVTCLASS];
const NETLINK: &[i32] =
    &[NETLINK_PKTINFO, NETLINK_NO_ENOBUFS, NETLINK_CAP_ACK, NETLINK_EXT_ACK, NETLINK_GET_STRICT_CHK];
const TCP: &[i32] = &[
    TCP_NODELAY,
    TCP_CORK,
    TCP_KEEPIDLE,
    TCP_KEEPINTVL,
    TCP_KEEPCNT,
    TCP_DEFER_ACCEPT,
    TCP_USER_TIMEOUT,
    TCP_NOTSENT_LOWAT,
    TCP_FASTOPEN,
];

/// Level, name and value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options(Vec<(i32, i32, Vec<u8>)>);

pub fn number(socket: impl AsFd, level: i32, name: i32) -> Result<i32> {
    let value = sys::socket_option(socket, level, name)?;
    Ok(i32::from_ne_bytes(*value.first_chunk().context("a socket option is too short")?))
}

pub fn set_number(socket: impl AsFd, level: i32, name: i32, value: i32) -> Result<()> {
    Ok(sys::set_socket_option(socket, level, name, &value.to_ne_bytes())?)
}

impl Options {
    pub(super) fn capture(socket: impl AsFd, protocol: &Protocol) -> Result<Self> {
        let levels = [(SOL_SOCKET, ANY), (IPPROTO_IP, IP), (IPPROTO_IPV6, IPV6), (IPPROTO_TCP, TCP)];
        let of_netlink = [(SOL_SOCKET, ANY), (SOL_NETLINK, NETLINK)];
        // TCP sizes its own buffers, until a program sets them.
        let (levels, chosen) = match protocol {
            Protocol::Unix(_) => (&levels[..1], !0),
            Protocol::Netlink(_) => (&of_netlink[..], !0),
            Protocol::Udp(_) => (&levels[..3], !0),
            Protocol::Tcp(_) => (&levels[..], number(&socket, SOL_SOCKET, SO_BUF_LOCK)?),
        };
        let buffers = (0..2).filter(|bit| chosen >> bit & 1 == 1).map(|bit| (SOL_SOCKET, BUFFERS[bit]));
        let names = levels.iter().flat_map(|(level, names)| names.iter().map(|name| (*level, *name))).chain(buffers);
        // An option that this kind of socket lacks fails to read.
        let read = |(level, name)| Some((level, name, sys::socket_option(&socket, level, name).ok()?));
        Ok(Self(names.filter_map(read).collect()))
    }

    pub fn has_timeout(&self) -> bool {
        let is_timeout = |level, name| level == SOL_SOCKET && [SO_RCVTIMEO, SO_SNDTIMEO].contains(&name);
        self.0.iter().any(|(level, name, value)| is_timeout(*level, *name) && value.iter().any(|byte| *byte != 0))
    }

    pub fn restore(&self, socket: impl AsFd) -> Result<()> {
        self.restore_where(socket, |_| true)
    }

    /// The options that decide what a socket may bind to.
    pub fn restore_before_binding(&self, socket: impl AsFd) -> Result<()> {
        let early = [(SOL_SOCKET, SO_REUSEPORT), (IPPROTO_IPV6, IPV6_V6ONLY), (IPPROTO_IP, IP_FREEBIND)];
        self.restore_where(socket, |option| early.contains(&option))
    }

    fn restore_where(&self, socket: impl AsFd, wanted: impl Fn((i32, i32)) -> bool) -> Result<()> {
        for &(level, name, ref value) in self.0.iter().filter(|(level, name, _)| wanted((*level, *name))) {
            if sys::socket_option(&socket, level, name).is_ok_and(|current| current == *value) {
                continue;
            }
            match value.first_chunk() {
                // The kernel doubles the size that it is given.
                Some(size) if level == SOL_SOCKET && BUFFERS.contains(&name) => {
                    set_number(&socket, level, name, i32::from_ne_bytes(*size) / 2)
                }
                _ => Ok(sys::set_socket_option(&socket, level, name, value)?),
            }
            .with_context(|| format!("setting socket option {name} at level {level}"))?;
        }
        Ok(())
    }
}

/// Makes both buffers as large as they may be, for refilling a queue.
pub fn enlarge(socket: impl AsFd) -> Result<()> {
    BUFFERS.into_iter().try_for_each(|name| set_number(&socket, SOL_SOCKET, name, i32::MAX / 2))
}
