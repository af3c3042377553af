//! Open files that refer to a process: pidfds, files of the dead under `/proc`, and files that signal an owner.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_trace::{LogFailure, OsText};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::OFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde::{Deserialize, Serialize};

use super::deferred::{self, Deferred};
use super::{Collector, Kind, Peers};
use crate::proc::{self, Stat};
use crate::script::{Call, Script};
use crate::{obstacle, sys};

/// The kinds of `f_owner_ex`.
const THREAD: i32 = 0;
const GROUP: i32 = 2;

/// A pidfd. In an image of version 1, none stands for a process that has been reaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handle(Option<i32>);

/// A descriptor of a process that has been reaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Departed {
    /// Those with one `identity` are of one process.
    Handle {
        identity: u64,
        status: i32,
    },
    File(OsText),
}

pub fn capture_pidfd(all: &Collector, index: usize) -> Result<Kind> {
    const WITH_EXIT: u64 = 8;
    let held = &all.held[index];
    Ok(match held.info.number("NSpid")? {
        tid @ 2.. if all.members.iter().all(|member| member.pid != tid) => Kind::Deferred(Deferred::Thread(tid)),
        pid @ 1.. => Kind::Process(Handle(Some(pid))),
        _ => {
            // Before Linux 6.15 a pidfd doesn't tell how its process ended.
            let info = sys::ioctl(&held.fd, sys::PIDFD_INFO, [WITH_EXIT, 0, 0, 0, 0, 0, 0, 0]);
            Kind::Departed(Departed::Handle {
                identity: held.stat.st_ino,
                status: info.map_or(0, |info| (info[7] >> 32) as i32),
            })
        }
    })
}

/// `O_EXCL` makes it a pidfd for the first thread alone.
fn open_pidfd(pid: i32, flags: OFlags) -> Result<OwnedFd> {
    let pid = Pid::from_raw(pid).context("no such process")?;
    Ok(pidfd_open(pid, PidfdFlags::from_bits_retain((flags & OFlags::EXCL).bits()))?)
}

impl Handle {
    pub fn restore(&self, flags: OFlags, stand_ins: &mut StandIns) -> Result<OwnedFd> {
        open_pidfd(self.0.map_or_else(|| stand_ins.pid_for(Ok(0), 0), Ok)?, flags)
    }
}

/// Processes that live only while files are opened, in the place of those that had ended. Dropping this ends them.
pub struct StandIns<'a> {
    /// By the inode of a pidfd, or by a former pid.
    pids: BTreeMap<Result<u64, i32>, i32>,
    pub(super) peers: &'a Peers,
    /// Readable once they are to end.
    end: OwnedFd,
    pass: u64,
}

impl<'a> StandIns<'a> {
    /// Starts with one for each peer that isn't `present`.
    pub fn new(peers: &'a Peers, present: &HashSet<i32>, pass: u64) -> Result<Self> {
        let mut all = Self { pids: BTreeMap::new(), peers, end: eventfd(0, EventfdFlags::CLOEXEC)?, pass };
        for pid in peers.pids().filter(|pid| !present.contains(pid)) {
            ensure!(all.pid_for(Err(pid), 0)? == pid, "the pid {pid} of a socket's peer is in use");
        }
        Ok(all)
    }

    fn pid_for(&mut self, key: Result<u64, i32>, status: i32) -> Result<i32> {
        if let Some(pid) = self.pids.get(&key) {
            return Ok(*pid);
        }
        let pid = sys::fork_stand_in(key.err(), self.pass)?;
        if pid == 0 {
            self.peers.serve(rustix::process::getpid().as_raw_pid(), &self.end).or_debug("stand in for a peer");
            sys::exit_as(status);
        }
        self.pids.insert(key, pid);
        Ok(pid)
    }
}

impl Drop for StandIns<'_> {
    fn drop(&mut self) {
        let told = rustix::io::write(&self.end, &1u64.to_ne_bytes()).map_err(std::io::Error::from);
        told.and_then(|_| self.pids.values().try_for_each(|pid| sys::await_exit(*pid, false)))
            .or_debug("end stand-ins");
    }
}

impl Departed {
    pub fn restore(&self, flags: OFlags, stand_ins: &mut StandIns) -> Result<OwnedFd> {
        match self {
            Self::Handle { identity, status } => open_pidfd(stand_ins.pid_for(Ok(*identity), *status)?, flags),
            Self::File(path) => {
                let (pid, tid) = deferred::subject_of(path.path()).context("it is no process's file")?;
                let stand_in = stand_ins.pid_for(Err(tid), 0)?.to_string();
                let is_id = |part: &std::ffi::OsStr| [pid, tid].iter().any(|id| *part == *id.to_string());
                let renamed =
                    |(place, part)| if place < 5 && is_id(part) { Path::new(&stand_in) } else { Path::new(part) };
                super::open(PathBuf::from_iter(path.path().iter().enumerate().map(renamed)), flags)
            }
        }
    }
}

/// Who is sent `SIGIO`, or another signal of the program's choice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipient {
    kind: i32,
    /// 0 where only the signal has been chosen.
    id: i32,
    signal: i32,
}

impl Recipient {
    pub fn capture(all: &Collector, fd: &OwnedFd) -> Result<Option<Self>> {
        let ([kind, host_id], signal) = sys::signal_recipient(fd)?;
        let id = match (kind, host_id) {
            (_, 0) if signal == 0 => return Ok(None),
            (_, 0) => 0,
            (GROUP, _) => {
                let is_member = |pid: &i32| Stat::read(*pid).is_ok_and(|stat| stat.field(5).ok() == Some(host_id));
                let member = all.members.iter().map(|member| member.host_pid).find(is_member);
                proc::status(member.ok_or_else(|| obstacle::held("a file that signals an empty group"))?)?
                    .number("NSpgid")?
            }
            _ => proc::status(host_id)?.number("NSpid")?,
        };
        Ok(Some(Self { kind, id, signal }))
    }

    /// Sets the recipient in init, after the queues are refilled, since that would signal it. A recipient that is a
    /// thread doesn't exist yet, and is left to [`Recipient::claim`].
    pub fn restore(&self, fd: &OwnedFd) -> Result<()> {
        Ok(sys::set_signal_recipient(fd, [self.kind, if self.kind == THREAD { 0 } else { self.id }], self.signal)?)
    }

    /// The same by a process that holds the file, since the kernel sends each signal with the rights of whoever asked.
    pub fn claim(&self, number: RawFd, script: &mut Script) -> Call {
        Call::new(libc::SYS_fcntl, [number as u64, sys::F_SETOWN_EX as u64, script.value([self.kind, self.id])])
    }
}
