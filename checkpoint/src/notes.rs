//! What a sandbox's processes have set that the kernel won't tell afterwards, or that is too rare to ask for at each step.
//!
//! A note is made before its call runs, so the call may yet fail. A restore's own calls are noted like any other.

use std::collections::{HashMap, HashSet};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::arch::calls;
use crate::inventory::{self, Fate, List};
use crate::sys::ptrace::Tracee;

/// The most replayed calls for one socket. A step is incomplete while a socket has had more.
pub const MAX_REPLAYED: usize = 4096;
const MAX_OPTION_BYTES: u64 = 64 << 10;
/// These bound what a sandbox can make the daemon hold. Beyond them, calls fail as when the kernel has no room.
const MAX_REPLAYED_BYTES: usize = 64 << 20;
const MAX_CONTEXTS: usize = 65_536;

/// A system call that is about to run.
pub struct Heard {
    /// The caller's thread and process, as the host numbers them.
    pub thread: i32,
    pub process: i32,
    pub number: i64,
    pub arguments: [u64; 6],
    /// The inode of the descriptor that is its first argument, where it has one.
    pub inode: Option<u64>,
}

/// Level, name and value.
pub type SocketOption = (i32, i32, Vec<u8>);

/// The start of a `sigevent`, and for `SIGEV_THREAD` the bytes that its value points to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Notification {
    pub event: [u64; 2],
    pub cookie: Option<[u64; 4]>,
}

#[derive(Clone, Default)]
pub struct Notes {
    set: HashSet<(List, u32)>,
    /// By the socket's inode, in order.
    replayed: HashMap<u64, Vec<SocketOption>>,
    replayed_bytes: usize,
    /// By process: whom it lets trace it.
    pub tracers: HashMap<i32, u64>,
    /// By the message queue's inode and the process.
    pub notifications: HashMap<(u64, i32), Notification>,
    /// By process and context: how many requests of asynchronous I/O it was given.
    pub submitted: HashMap<(i32, u64), u64>,
}

fn cost(option: &SocketOption) -> usize {
    size_of::<SocketOption>() + option.2.len()
}

impl Notes {
    /// Notes a call. An error is for a call that is to fail, since what it sets couldn't be captured.
    pub fn hear(&mut self, call: &Heard) -> Result<(), Errno> {
        let (memory, [first, second, third, ..]) = (Tracee(call.thread), call.arguments);
        let (list, number, absent) = match call.number {
            libc::SYS_setsockopt => (List::Options(second as i32), third as u32, Errno::NOPROTOOPT),
            libc::SYS_prctl => (List::Prctl, first as u32, Errno::INVAL),
            calls::SYS_arch_prctl => (List::ArchPrctl, first as u32, Errno::INVAL),
            libc::SYS_fcntl => (List::Fcntl, second as u32, Errno::INVAL),
            other => (List::Calls, other as u32, Errno::NOSYS),
        };
        match (inventory::fate_of(list, number), call.number) {
            (Fate::Absent, _) => return Err(absent),
            (Fate::Replayed, libc::SYS_setsockopt) => self.keep_option(call)?,
            (Fate::Replayed, _) => _ = self.tracers.insert(call.process, second),
            (Fate::Harmless, libc::SYS_setsockopt) => {}
            (_, libc::SYS_io_submit) if second as i64 > 0 => {
                if self.submitted.len() >= MAX_CONTEXTS && !self.submitted.contains_key(&(call.process, first)) {
                    return Err(Errno::AGAIN);
                }
                let count = self.submitted.entry((call.process, first)).or_default();
                *count = count.wrapping_add(second);
            }
            (_, libc::SYS_io_destroy) => _ = self.submitted.remove(&(call.process, first)),
            (_, libc::SYS_mq_notify) if second != 0 => {
                let event: [u64; 2] = memory.read(second).map_err(|_| Errno::FAULT)?;
                let is_for_thread = (event[1] >> 32) as i32 == libc::SIGEV_THREAD;
                let cookie = is_for_thread.then(|| memory.read(event[0])).transpose().map_err(|_| Errno::FAULT)?;
                self.notifications
                    .insert((call.inode.ok_or(Errno::BADF)?, call.process), Notification { event, cookie });
            }
            _ => _ = self.set.insert((list, number)),
        }
        Ok(())
    }

    fn keep_option(&mut self, call: &Heard) -> Result<(), Errno> {
        let [_, level, name, address, length, _] = call.arguments;
        let length = Some(u64::from(length as u32)).filter(|length| *length <= MAX_OPTION_BYTES).ok_or(Errno::INVAL)?;
        let mut option = (level as i32, name as i32, vec![0; length as usize]);
        Tracee(call.thread).read_bytes(address, &mut option.2).map_err(|_| Errno::FAULT)?;
        if self.replayed_bytes + cost(&option) > MAX_REPLAYED_BYTES {
            return Err(Errno::NOBUFS);
        }
        let calls = self.replayed.entry(call.inode.ok_or(Errno::BADF)?).or_default();
        // A program may choose the interface afresh for each datagram, and only the last choice counts.
        let is_superseded = |(level, name, _): &SocketOption| {
            (*level, *name) == (option.0, option.1)
                && (*level == libc::IPPROTO_TCP || (*level, *name) == (libc::IPPROTO_IP, libc::IP_MULTICAST_IF))
        };
        // The last but one stays, in case this call fails.
        if calls.iter().filter(|earlier| is_superseded(earlier)).count() > 1
            && let Some(oldest) = calls.iter().position(is_superseded)
        {
            self.replayed_bytes -= cost(&calls.remove(oldest));
        }
        if calls.len() <= MAX_REPLAYED && calls.last() != Some(&option) {
            self.replayed_bytes += cost(&option);
            calls.push(option);
        }
        Ok(())
    }

    /// The `setsockopt` calls that a restore makes again, for the socket with this inode.
    pub fn calls_on(&self, inode: u64) -> &[SocketOption] {
        self.replayed.get(&inode).map_or(&[], Vec::as_slice)
    }

    /// Drops what is about sockets that have been closed.
    pub fn keep_sockets(&mut self, is_open: impl Fn(u64) -> bool) {
        self.replayed.retain(|inode, _| is_open(*inode));
        self.replayed_bytes = self.replayed.values().flatten().map(cost).sum();
    }

    pub fn was_set(&self, list: List, number: impl Into<i64>) -> bool {
        self.set.contains(&(list, number.into() as u32))
    }

    /// Drops what is about processes that have ended.
    pub fn keep_processes(&mut self, is_alive: impl Fn(i32) -> bool) {
        self.tracers.retain(|process, _| is_alive(*process));
        self.notifications.retain(|(_, process), _| is_alive(*process));
        self.submitted.retain(|(process, _), _| is_alive(*process));
    }
}
