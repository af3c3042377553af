//! Socket options. The [inventory](crate::inventory) says which are captured, and how.

use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use coppice_trace::{LogFailure, codec};
use libc::*;
use serde::{Deserialize, Serialize};

use super::{Collector, Protocol};
use crate::inventory::{ENTRIES, Fate, List};
use crate::notes::{MAX_REPLAYED, SocketOption};
use crate::{obstacle, sys};

const SO_BUF_LOCK: i32 = 72;
const BUFFERS: [i32; 2] = [SO_SNDBUF, SO_RCVBUF];

/// Those that decide what a socket may bind to, or that can be set only before it connects.
const EARLY: [(i32, i32); 7] = [
    (SOL_SOCKET, SO_REUSEPORT),
    (SOL_SOCKET, SO_BINDTODEVICE),
    (SOL_SOCKET, SO_BINDTOIFINDEX),
    (IPPROTO_IPV6, IPV6_V6ONLY),
    (IPPROTO_TCP, TCP_FASTOPEN),
    (IPPROTO_TCP, TCP_FASTOPEN_CONNECT),
    (IPPROTO_TCP, TCP_FASTOPEN_NO_COOKIE),
];
/// On a TCP socket these can't be set, and tell of the packet that opened its connection.
const OF_FIRST_PACKET: [(i32, i32); 3] =
    [(IPPROTO_IP, IP_MULTICAST_TTL), (IPPROTO_IPV6, IPV6_MULTICAST_IF), (IPPROTO_IPV6, IPV6_MULTICAST_HOPS)];
/// Those that would stand in the way of the rest of a restore.
const LAST: [i32; 4] = [SO_REUSEPORT, SO_INCOMING_CPU, SO_ATTACH_FILTER, SO_LOCK_FILTER];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    values: Vec<SocketOption>,
    /// The calls that set what can't be read, in order. Some of them may have failed.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    calls: Vec<SocketOption>,
}

pub fn number(socket: impl AsFd, level: i32, name: i32) -> Result<i32> {
    let value = sys::socket_option(socket, level, name)?;
    Ok(i32::from_ne_bytes(*value.first_chunk().context("a socket option is too short")?))
}

pub fn set_number(socket: impl AsFd, level: i32, name: i32, value: i32) -> Result<()> {
    Ok(sys::set_socket_option(socket, level, name, &value.to_ne_bytes())?)
}

impl Options {
    pub(super) fn capture(all: &Collector, index: usize, protocol: &Protocol) -> Result<Self> {
        let held = &all.held[index];
        // TCP sizes its own buffers, until a program sets them.
        let (levels, chosen): (&[_], _) = match protocol {
            Protocol::Unix(_) => (&[SOL_SOCKET], !0),
            Protocol::Netlink(_) => (&[SOL_SOCKET, SOL_NETLINK], !0),
            Protocol::Udp(_) => (&[SOL_SOCKET, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP], !0),
            Protocol::Tcp(_) => {
                (&[SOL_SOCKET, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP], number(&held.fd, SOL_SOCKET, SO_BUF_LOCK)?)
            }
        };
        let mut values = Vec::new();
        for entry in ENTRIES.iter() {
            let (List::Options(level), name) = (entry.list, entry.number as i32) else { continue };
            let is_wanted =
                || entry.fate == Fate::Always || entry.fate == Fate::Noted && all.notes.was_set(entry.list, name);
            let is_tuned = || level == SOL_SOCKET && (0..2).any(|bit| BUFFERS[bit] == name && chosen >> bit & 1 == 0);
            let is_of_first_packet =
                || matches!(protocol, Protocol::Tcp(_)) && OF_FIRST_PACKET.contains(&(level, name));
            if levels.contains(&level) && is_wanted() && !is_tuned() && !is_of_first_packet() {
                // An option that this kind of socket lacks fails to read.
                values.extend(sys::socket_option(&held.fd, level, name).ok().map(|value| (level, name, value)));
            }
        }
        let calls = all.notes.calls_on(held.stat.st_ino).to_vec();
        let reason = format_args!("a socket whose multicast groups were changed more than {MAX_REPLAYED} times");
        ensure!(calls.len() <= MAX_REPLAYED, obstacle::held(reason));
        Ok(Self { values, calls })
    }

    pub fn has_timeout(&self) -> bool {
        self.is_on(SOL_SOCKET, SO_RCVTIMEO) || self.is_on(SOL_SOCKET, SO_SNDTIMEO)
    }

    fn is_on(&self, level: i32, name: i32) -> bool {
        self.values.iter().any(|option| (option.0, option.1) == (level, name) && option.2.iter().any(|byte| *byte != 0))
    }

    /// Sets all that can be read. Those that have their value already are left alone.
    pub fn restore(&self, socket: impl AsFd) -> Result<()> {
        self.restore_where(socket, |_| true)
    }

    pub fn restore_before_binding(&self, socket: impl AsFd) -> Result<()> {
        self.restore_where(socket, |option| EARLY.contains(&option))
    }

    /// For a listener whose connections are about to arrive, and inherit its options.
    pub fn restore_for_arrivals(&self, socket: impl AsFd) -> Result<()> {
        self.restore_where(socket, |(level, name)| level != SOL_SOCKET || !LAST.contains(&name))
    }

    /// Makes the calls that set what can't be read. Call this once for a socket.
    pub fn replay(&self, socket: impl AsFd) -> Result<()> {
        for (level, name, value) in &self.calls {
            // These calls are made with more capabilities than the program had.
            let fate = crate::inventory::fate_of(List::Options(*level), *name as u32);
            ensure!(fate == Fate::Replayed, "socket option {name} at level {level} is none that is set again");
            sys::set_socket_option(&socket, *level, *name, value).or_debug("set a socket option again");
        }
        Ok(())
    }

    fn restore_where(&self, socket: impl AsFd, wanted: impl Fn((i32, i32)) -> bool) -> Result<()> {
        for &(level, name, ref value) in self.values.iter().filter(|(level, name, _)| wanted((*level, *name))) {
            if sys::socket_option(&socket, level, name).is_ok_and(|current| current == *value) {
                continue;
            }
            // These calls are made with more capabilities than the program had.
            let fate = crate::inventory::fate_of(List::Options(level), name as u32);
            ensure!(
                matches!(fate, Fate::Always | Fate::Noted),
                "socket option {name} at level {level} is never stored"
            );
            match value.first_chunk() {
                // The kernel doubles the size that it is given.
                Some(size) if level == SOL_SOCKET && BUFFERS.contains(&name) => {
                    set_number(&socket, level, name, i32::from_ne_bytes(*size) / 2)
                }
                _ => sys::set_socket_option(&socket, level, name, value).map_err(Into::into),
            }
            .with_context(|| {
                let entry =
                    ENTRIES.iter().find(|entry| (entry.list, entry.number) == (List::Options(level), name as u32));
                format!("setting {}", entry.map_or("a socket option", |entry| entry.name))
            })?;
        }
        Ok(())
    }
}

/// Makes both buffers as large as they may be, for refilling a queue.
pub fn enlarge(socket: impl AsFd) -> Result<()> {
    BUFFERS.into_iter().try_for_each(|name| set_number(&socket, SOL_SOCKET, name, i32::MAX / 2))
}
