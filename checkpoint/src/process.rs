//! What the kernel keeps for a whole process, besides its memory and descriptors.

use anyhow::Result;
use coppice_trace::codec;
use rustix::process::Resource;
use serde::{Deserialize, Serialize};

use crate::barriers;
use crate::freeze::Task;
use crate::inject::Batch;
use crate::proc::Stat;
use crate::script::{Call, Script};
use crate::signals::{Handlers, Pending};
use crate::timers::Timers;

/// In the kernel's order.
const RESOURCES: [Resource; 16] = {
    use Resource::*;
    [Cpu, Fsize, Data, Stack, Core, Rss, Nproc, Nofile, Memlock, As, Locks, Sigpending, Msgqueue, Nice, Rtprio, Rttime]
};
const PR_SET_MDWE: i32 = 65;
const PR_GET_MDWE: i32 = 66;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    pub is_dumpable: bool,
    pub stop: Option<JobStop>,
    pub brk: u64,
    umask: u64,
    /// Soft and hard.
    limits: [[u64; 2]; RESOURCES.len()],
    is_subreaper: bool,
    refuses_huge_pages: bool,
    refuses_writable_code: u64,
    memory_barriers: u64,
    handlers: Handlers,
    pending: Pending,
    timers: Timers,
    /// The flags with which it refuses huge pages.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    huge_page_exceptions: u64,
}

/// Of a process that job control has stopped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobStop {
    /// Whether its parent has been told by `wait`.
    is_collected: bool,
    /// An image of version 1 doesn't say.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    signal: Option<i32>,
}

impl JobStop {
    fn capture(leader: &Task) -> Result<Self> {
        Ok(Self { is_collected: Stat::of_process(leader.tracee.0)?.field::<i32>(52)? == 0, signal: leader.stopped_by })
    }

    /// The signal with which to stop it again.
    /// Only a parent that is yet to be told can see which signal it was, and only `SIGSTOP` stops an orphaned group.
    pub fn signal(self, is_orphaned: impl FnOnce() -> bool) -> i32 {
        let is_a_terminals = |signal: &i32| [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(signal);
        self.signal
            .filter(|signal| is_a_terminals(signal) && !self.is_collected && !is_orphaned())
            .unwrap_or(libc::SIGSTOP)
    }

    /// Has the parent wait until `child` has stopped again, without learning anything that it already knew.
    pub fn await_in_parent(self, child: i32, parent: &Attributes, batch: &mut Batch) {
        let options = libc::WSTOPPED | libc::__WALL | if self.is_collected { 0 } else { libc::WNOWAIT };
        batch.call(Call::new(libc::SYS_waitid, [libc::P_PID.into(), child as u64, 0, options as u64]));
        if !parent.pending.contains(libc::SIGCHLD) {
            let (set, no_wait) = (batch.script().value(1u64 << (libc::SIGCHLD - 1)), batch.script().value([0u64; 2]));
            batch.call(Call::new(libc::SYS_rt_sigtimedwait, [set, 0, no_wait, size_of::<u64>() as u64]));
        }
    }
}

impl Attributes {
    pub fn has_timer(&self) -> bool {
        self.timers.is_any_running()
    }

    pub fn ask(batch: &mut Batch, tasks: &[Task]) -> Result<impl FnOnce(&Batch, &Task) -> Result<Self> + use<>> {
        let limits = RESOURCES.map(|which| batch.ask(|old| Call::new(libc::SYS_prlimit64, [0, which as u64, 0, old])));
        let subreaper = batch.ask::<i32>(|flag| Call::prctl(libc::PR_GET_CHILD_SUBREAPER, flag));
        let dumpable = batch.call(Call::prctl(libc::PR_GET_DUMPABLE, 0));
        let huge_pages = batch.call(Call::prctl(libc::PR_GET_THP_DISABLE, 0));
        let writable_code = batch.call(Call::prctl(PR_GET_MDWE, 0));
        let barriers = barriers::ask(batch);
        let brk = batch.call(Call::new(libc::SYS_brk, [0]));
        let handlers = Handlers::ask(batch, &tasks[0])?;
        let timers = Timers::ask(batch, tasks)?;
        Ok(move |batch: &Batch, leader: &Task| {
            Ok(Self {
                is_dumpable: batch.result(dumpable)? == 1,
                stop: leader.stopped_by.map(|_| JobStop::capture(leader)).transpose()?,
                brk: batch.result(brk)?,
                umask: leader.status.radix("Umask", 8)?,
                limits: limits.map(|slot| batch.answer(slot)),
                is_subreaper: batch.answer(subreaper) != 0,
                refuses_huge_pages: batch.result(huge_pages)? != 0,
                huge_page_exceptions: batch.result(huge_pages)? & !1,
                refuses_writable_code: batch.result(writable_code).unwrap_or(0),
                memory_barriers: barriers(batch),
                handlers: handlers(batch),
                pending: Pending::capture(leader, true)?,
                timers: timers(batch),
            })
        })
    }

    /// Adds the calls that come before there are other threads: registering for memory barriers is slow afterwards.
    pub fn restore_early(&self, inherited_signals: u64, script: &mut Script, calls: &mut Vec<Call>) {
        self.handlers.restore(inherited_signals, script, calls);
        calls.extend(barriers::restore(self.memory_barriers));
        calls.extend([
            Call::new(libc::SYS_umask, [self.umask]),
            Call::prctl(libc::PR_SET_CHILD_SUBREAPER, self.is_subreaper.into()),
            Call::new(
                libc::SYS_prctl,
                [libc::PR_SET_THP_DISABLE as u64, self.refuses_huge_pages.into(), self.huge_page_exceptions],
            ),
        ]);
        if self.refuses_writable_code != 0 {
            calls.push(Call::prctl(PR_SET_MDWE, self.refuses_writable_code));
        }
    }

    /// Adds the calls that come once the threads exist, since the limits might not allow for those.
    pub fn restore_late(&self, pid: i32, script: &mut Script, calls: &mut Vec<Call>) {
        self.timers.restore(script, calls);
        self.pending.restore(pid, None, script, calls);
        for (which, limit) in RESOURCES.into_iter().zip(self.limits) {
            // No sandbox can have more than the daemon itself.
            let most = rustix::process::getrlimit(which).maximum.unwrap_or(u64::MAX);
            calls.push(Call::new(libc::SYS_prlimit64, [0, which as u64, script.value(limit.map(|n| n.min(most)))]));
        }
    }
}
