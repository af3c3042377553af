//! Who a Unix socket says is at its other end, in `SO_PEERCRED`.
//!
//! The kernel notes whoever calls `socketpair`, `listen` or `connect`. So in a restore init has the process in question
//! make that call, under its ids of that time, while the two still share their descriptors. For one that has ended, a
//! stand-in with its pid does.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use anyhow::{Context, Result, ensure};
use coppice_trace::codec;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, UCred};
use rustix::process::{self, Gid, Pid, Uid};
use serde::{Deserialize, Serialize};

use super::{Collector, options};
use crate::family::INIT;
use crate::impersonation::as_user;
use crate::{obstacle, proc, sys};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    /// It may have ended. None for init, and for a process outside the sandbox.
    pub pid: Option<i32>,
    uid: u32,
    gid: u32,
}

/// What in a socket names a process. Once that has been reaped, nothing else tells which pid it had inside.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Witness {
    Peer,
    /// The unread message that starts after so many bytes.
    Message(i32),
}

impl Witness {
    /// The pid as the caller's namespace has it, or else 0.
    pub fn ask(self, socket: BorrowedFd) -> Result<i32> {
        let Self::Message(offset) = self else { return Ok(peer_credentials(socket)?[0] as i32) };
        let usual = options::number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF)?;
        options::set_number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, offset)?;
        let peeked = sys::peek(socket, &mut [0]);
        options::set_number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, usual)?;
        Ok(peeked?.credentials.context("the message has no sender")?[0] as i32)
    }
}

fn peer_credentials(socket: BorrowedFd) -> Result<[u32; 3]> {
    let bytes = sys::socket_option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
    bytemuck::try_pod_read_unaligned(&bytes).ok().context("odd credentials")
}

impl Peer {
    /// None for a socket that has no such note.
    pub fn of_socket(all: &Collector, socket: BorrowedFd) -> Result<Option<Self>> {
        let ids = peer_credentials(socket)?;
        (ids[1] != u32::MAX).then(|| Self::seen_from_outside(all, ids, socket, Some(Witness::Peer))).transpose()
    }

    /// The process that holds a description, as it is now.
    pub fn of_holder(all: &Collector, index: usize) -> Result<Self> {
        let pid = all.members[all.held[index].holder].host_pid;
        let status = proc::status(pid)?;
        let effective = |name| status.list(name)?.get(1).copied().context("a process has four ids");
        Self::seen_from_outside(
            all,
            [pid as u32, effective("Uid")?, effective("Gid")?],
            all.held[index].fd.as_fd(),
            None,
        )
    }

    pub fn seen_from_outside(
        all: &Collector,
        [host_pid, uid, gid]: [u32; 3],
        socket: BorrowedFd,
        witness: Option<Witness>,
    ) -> Result<Self> {
        let pid = match all.pid_inside(host_pid as i32) {
            None if [all.init as u32, std::process::id()].contains(&host_pid) => None,
            None => {
                let reason = "held a socket with an empty message from a process that has ended";
                Some((all.around.ask_inside)(witness.ok_or_else(|| obstacle::passing(reason))?, socket)?)
            }
            living => living,
        };
        Ok(Self { pid: pid.filter(|pid| *pid > INIT), uid: all.ids().uid_inside(uid), gid: all.ids().gid_inside(gid) })
    }

    /// For a message that init sends in its name.
    pub fn credentials(self) -> UCred {
        let pid = self.pid.and_then(Pid::from_raw).unwrap_or(Pid::INIT);
        // Without root there are no other ids.
        let (uid, gid) = match process::geteuid().is_root() {
            true => (Uid::from_raw(self.uid), Gid::from_raw(self.gid)),
            false => (process::geteuid(), process::getegid()),
        };
        UCred { pid, uid, gid }
    }
}

/// A call at which the kernel notes its caller.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The two new sockets take the place of these descriptors.
    Pair {
        kind: u32,
        ends: [RawFd; 2],
    },
    Listen {
        socket: RawFd,
        backlog: i32,
    },
    Connect {
        from: RawFd,
        to: RawFd,
    },
}

impl Request {
    fn perform(self, caller: Option<Peer>) -> Result<()> {
        let work = || match self {
            Self::Pair { kind, ends } => {
                let (a, b) =
                    net::socketpair(AddressFamily::UNIX, SocketType::from_raw(kind), SocketFlags::CLOEXEC, None)?;
                Ok([a, b].iter().zip(ends).try_for_each(|(new, end)| sys::place(new.as_raw_fd(), end, true))?)
            }
            Self::Listen { socket, backlog } => Ok(net::listen(sys::inherited(socket), backlog)?),
            Self::Connect { from, to } => {
                super::unix::at_address_of(sys::inherited(to), |address| net::connect(sys::inherited(from), address))
            }
        };
        as_user(caller.map(|caller| (caller.uid, caller.gid)), work)
    }
}

/// By pid, a channel to each process that a socket names: init's end, and its own.
pub struct Peers(BTreeMap<i32, (OwnedFd, OwnedFd)>);

impl Peers {
    pub(super) fn new(pids: impl Iterator<Item = i32>) -> Result<Self> {
        let channel = |pid| {
            let ends = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
            sockopt::set_socket_timeout(&ends.0, Timeout::Recv, Some(crate::restore::PEER_TIMEOUT))?;
            Ok((pid, ends))
        };
        pids.map(channel).collect::<Result<_>>().map(Self)
    }

    pub fn pids(&self) -> impl Iterator<Item = i32> {
        self.0.keys().copied()
    }

    /// In init: has `caller` make a call.
    pub(super) fn ask(&self, caller: Option<Peer>, request: Request) -> Result<()> {
        let Some((channel, _)) = caller.and_then(|caller| self.0.get(&caller.pid?)) else {
            return request.perform(caller);
        };
        send(channel, &(caller, request))?;
        let failure: String = receive(channel)?;
        ensure!(failure.is_empty(), failure);
        Ok(())
    }

    /// In the process `pid`: makes init's calls until `go` is readable.
    pub fn serve(&self, pid: i32, go: &OwnedFd) -> Result<()> {
        let Some((_, channel)) = self.0.get(&pid) else {
            return Ok(poll(&mut [PollFd::new(go, PollFlags::IN)], None).map(drop)?);
        };
        loop {
            let mut polled = [go, channel].map(|fd| PollFd::new(fd, PollFlags::IN));
            poll(&mut polled, None)?;
            if !polled[0].revents().is_empty() {
                return Ok(());
            }
            let (caller, request): (_, Request) = receive(channel)?;
            send(channel, &request.perform(caller).err().map_or_else(String::new, |error| format!("{error:#}")))?;
        }
    }
}

fn send(channel: impl AsFd, message: &impl Serialize) -> Result<()> {
    Ok(net::send(channel, &codec::pack(message), SendFlags::NOSIGNAL).map(drop)?)
}

fn receive<T: serde::de::DeserializeOwned>(channel: impl AsFd) -> Result<T> {
    let mut bytes = [0; 1024];
    let (length, _) = net::recv(channel, &mut bytes, RecvFlags::empty())?;
    Ok(codec::unpack("call for a socket", &bytes[..length])?)
}
