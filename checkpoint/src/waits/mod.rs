//! System calls that were interrupted by a freeze, and the time that they had left.
//!
//! The kernel resumes most of them by itself. Some would fail with `EINTR` or return a short count, and some
//! keep their deadline where no fork can inherit it. Those are made again with what remains, from a detour that
//! puts the registers back afterwards.

mod sockets;
mod transfers;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_trace::LogFailure;
use rustix::net::{getpeername, ipproto, sockopt};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::arch::{self, DetourFrame, FollowUp, Prelude, Registers, calls};
use crate::files;
use crate::freeze::Task;
use crate::inject::Site;
use crate::proc::{self, Fields, Stat};
use crate::sys::ptrace::Tracee;

pub const INTERRUPTED: i64 = -(libc::EINTR as i64);
/// Made again, unless a signal handler runs first that didn't ask for that.
pub const RESTART: i64 = -512;
/// Made again, unless a signal handler runs first: then it fails with `EINTR`.
pub const RESTART_UNLESS_HANDLED: i64 = -514;
/// Resumed through `restart_syscall`, from state that the kernel keeps.
pub const RESTART_FROM_BLOCK: i64 = -516;

/// `futex_wait`, which `libc` lacks. Calls this new have one number on every architecture.
const FUTEX_WAIT_CALL: i64 = 455;

/// Which argument holds a relative timeout.
#[derive(Clone, Copy)]
enum Timeout {
    Milliseconds(usize),
    Timespec(usize),
}

fn timeout_of(number: i64, arguments: [u64; 6]) -> Option<Timeout> {
    let is_relative_futex_wait = arguments[1] as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT;
    let timeout = match number {
        calls::SYS_epoll_wait | libc::SYS_epoll_pwait => Timeout::Milliseconds(3),
        calls::SYS_poll => Timeout::Milliseconds(2),
        libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => Timeout::Timespec(3),
        libc::SYS_futex if is_relative_futex_wait => Timeout::Timespec(3),
        libc::SYS_clock_nanosleep if arguments[1] == 0 => Timeout::Timespec(2),
        libc::SYS_rt_sigtimedwait => Timeout::Timespec(2),
        libc::SYS_nanosleep => Timeout::Timespec(0),
        _ => return None,
    };
    match timeout {
        Timeout::Milliseconds(index) if arguments[index] as i32 <= 0 => None,
        Timeout::Timespec(index) if arguments[index] == 0 => None,
        _ => Some(timeout),
    }
}

/// Whether a stopped thread would go on by itself in time: it was running, or in a wait that has a timeout.
pub fn has_deadline(registers: &Registers, resumed: Option<Wait>) -> bool {
    let (Some(number), arguments) = (registers.syscall(), registers.arguments()) else { return true };
    // Programs wait for ever by asking for the longest time that there is.
    if resumed.and_then(|call| call.remaining).is_some_and(|left| left > Duration::from_hours(10 * 365 * 24)) {
        return false;
    }
    match resumed.map_or(number, |call| call.number) {
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_restart_syscall => true,
        calls::SYS_poll => arguments[2] as i32 >= 0,
        calls::SYS_epoll_wait | libc::SYS_epoll_pwait => arguments[3] as i32 >= 0,
        libc::SYS_ppoll | libc::SYS_rt_sigtimedwait => arguments[2] != 0,
        libc::SYS_futex | libc::SYS_futex_waitv | libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => arguments[3] != 0,
        calls::SYS_select | libc::SYS_pselect6 | libc::SYS_recvmmsg | FUTEX_WAIT_CALL => arguments[4] != 0,
        libc::SYS_io_getevents | calls::IO_PGETEVENTS | libc::SYS_mq_timedsend | libc::SYS_mq_timedreceive => {
            arguments[4] != 0
        }
        // A call that has returned.
        _ => !(RESTART_FROM_BLOCK..=RESTART).contains(&registers.result()),
    }
}

/// Calls that fail with `EINTR` after a stop although no handler ran, as signal(7) lists them.
fn fails_after_a_stop(number: i64) -> bool {
    use libc::*;
    [calls::SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_rt_sigtimedwait, SYS_semop, SYS_semtimedop]
        .contains(&number)
        || [SYS_connect, SYS_splice, SYS_io_getevents].contains(&number)
        || sockets::direction(number).is_some()
}

/// A thread in a timed wait, about to be woken.
///
/// The scheduler's note of when it last ran, read before and after, gives the time that it slept. That clock
/// differs between CPUs, so the thread is kept on its CPU meanwhile.
pub struct Sleeper {
    tid: i32,
    last_ran: Duration,
    affinity: CpuSet,
}

pub fn last_ran(tid: i32) -> Option<Duration> {
    let milliseconds: f64 = Fields::read(&format!("/proc/{tid}/sched")).ok()?.number("se.exec_start").ok()?;
    Duration::try_from_secs_f64(milliseconds / 1e3).ok()
}

/// `call` is the thread's `syscall` file.
fn is_timed(tid: i32, call: &str) -> Option<bool> {
    let mut words = call.split_ascii_whitespace();
    let number = words.next()?.parse().ok()?;
    let mut hex = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
    let arguments = [hex()?, hex()?, hex()?, hex()?, 0, 0];
    Some(timeout_of(number, arguments).is_some() || sockets::timeout(tid, number, arguments[0]).is_some())
}

/// A thread just before it is told to stop.
#[derive(Default)]
pub struct Observed {
    /// Its `syscall` file. Without root that is hidden in a process that isn't dumpable, whose call may be any.
    pub call: Option<String>,
    pub sleeper: Option<Sleeper>,
}

pub fn observe(tid: i32) -> Observed {
    let call = proc::read(&format!("/proc/{tid}/syscall")).ok();
    let may_be_timed = call.as_ref().is_none_or(|call| is_timed(tid, call) == Some(true));
    Observed { call, sleeper: may_be_timed.then(|| pin(tid)).flatten() }
}

fn pin(tid: i32) -> Option<Sleeper> {
    let mut only = CpuSet::new();
    only.set(Stat::read(tid).ok()?.field(39).ok().filter(|cpu| *cpu < CpuSet::MAX_CPU)?);
    let sleeper = Sleeper { tid, last_ran: last_ran(tid)?, affinity: sched_getaffinity(Pid::from_raw(tid)).ok()? };
    sched_setaffinity(Pid::from_raw(tid), &only).ok().map(|()| sleeper)
}

impl Sleeper {
    pub fn asleep(self) -> Option<Duration> {
        last_ran(self.tid)?.checked_sub(self.last_ran)
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        sched_setaffinity(Pid::from_raw(self.tid), &self.affinity).or_debug("restore a thread's affinity");
    }
}

/// A call that a fork must make again, because its state stays behind in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    number: i64,
    remaining: Option<Duration>,
}

/// After one stop a thread shows only `restart_syscall`, so its real call is remembered by thread.
#[derive(Default)]
pub struct Waits {
    earlier: HashMap<Tracee, Resumed>,
    now: HashMap<Tracee, Resumed>,
}

struct Resumed {
    registers: Registers,
    wait: Wait,
    since: Instant,
}

impl Waits {
    pub fn begin_freeze(&mut self) {
        self.earlier = std::mem::take(&mut self.now);
    }

    /// Arranges for the thread to go on as if it had never stopped. Returns what a fork needs in addition.
    pub fn mend(&mut self, task: &mut Task, pid: i32, site: &Site, init: i32) -> Result<Option<Wait>> {
        let Some(number) = task.registers.syscall() else { return Ok(None) };
        match task.registers.result() {
            RESTART_FROM_BLOCK => return self.remember(task, number),
            // The kernel would remember that it had got through, and a socket that is connected again doesn't.
            _ if connecting(task, pid).is_some_and(|socket| getpeername(socket).is_ok()) => {
                task.registers.finish_call(0)
            }
            INTERRUPTED if fails_after_a_stop(number) && task.stopped_by.is_none() => {
                let remaining = remaining(task, number)?;
                restart(task, site, Wait { number, remaining })?;
                // A filter of its own might kill it for a call that it never makes.
                let filters = |status: &Fields| status.number::<u32>("Seccomp_filters");
                if sockets::direction(number).is_some() && filters(&task.status)? == filters(&proc::status(init)?)? {
                    sockets::keep_deadline(task, pid, site, number)?;
                }
            }
            done @ 1.. => transfers::resume(task, pid, site, number, done as u64)?,
            _ => {}
        }
        Ok(None)
    }

    fn remember(&mut self, task: &Task, number: i64) -> Result<Option<Wait>> {
        let place = |registers: &Registers| (registers.ip(), registers.sp(), registers.arguments());
        let wait = match self.earlier.remove(&task.tracee) {
            _ if number != libc::SYS_restart_syscall => Wait { number, remaining: remaining(task, number)? },
            Some(Resumed { registers, wait, since }) if place(&registers) == place(&task.registers) => {
                Wait { remaining: wait.remaining.map(|left| left.saturating_sub(since.elapsed())), ..wait }
            }
            // Job control interrupted it first. In a fork this fails with `EINTR`, as such calls may.
            _ => Wait { number, remaining: None },
        };
        self.now.insert(task.tracee, Resumed { registers: task.registers, wait, since: Instant::now() });
        Ok(Some(wait))
    }
}

fn remaining(task: &Task, number: i64) -> Result<Option<Duration>> {
    let arguments = task.registers.arguments();
    // Another thread may have written anything there since the kernel checked it.
    let duration = |[s, ns]: [u64; 2]| Duration::from_secs(s).saturating_add(Duration::from_nanos(ns));
    let read = |address| task.tracee.read::<[u64; 2]>(address).map(duration);
    let whole = match timeout_of(number, arguments) {
        None => return Ok(None),
        Some(Timeout::Milliseconds(index)) => Duration::from_millis(u64::from(arguments[index] as u32)),
        // A sleep that asked for its remaining time has just been told.
        Some(Timeout::Timespec(index))
            if matches!(number, libc::SYS_nanosleep | libc::SYS_clock_nanosleep) && arguments[index + 1] != 0 =>
        {
            return Ok(Some(read(arguments[index + 1])?));
        }
        Some(Timeout::Timespec(index)) => read(arguments[index])?,
    };
    Ok(Some(whole.saturating_sub(task.asleep.unwrap_or_default())))
}

/// The socket of an interrupted `connect` that goes on without its thread, as TCP's does.
pub fn connecting(task: &Task, pid: i32) -> Option<OwnedFd> {
    let is_in_it = task.registers.syscall() == Some(libc::SYS_connect)
        && [RESTART, INTERRUPTED].contains(&task.registers.result());
    let socket = is_in_it.then(|| files::borrow(pid, task.registers.arguments()[0] as i32).ok())??;
    (sockopt::socket_protocol(&socket) == Ok(Some(ipproto::TCP))).then_some(socket)
}

/// Makes the thread call `wait` again when it goes on.
pub fn restart(task: &mut Task, site: &Site, wait: Wait) -> Result<()> {
    if wait.number == libc::SYS_restart_syscall {
        task.registers.set_result(INTERRUPTED);
        return Ok(());
    }
    task.registers.set_syscall(wait.number);
    task.registers.set_result(RESTART_UNLESS_HANDLED);
    let (Some(timeout), Some(left)) = (timeout_of(wait.number, task.registers.arguments()), wait.remaining) else {
        return Ok(());
    };
    on_detour(task, site, |registers, frame| match timeout {
        Timeout::Milliseconds(index) => registers.set_argument(index, left.as_nanos().div_ceil(1_000_000) as u64),
        Timeout::Timespec(index) => {
            frame.operand = [left.as_secs(), left.subsec_nanos().into()];
            registers.set_argument(index, registers.sp());
        }
    })
}

fn on_detour(task: &mut Task, site: &Site, change: impl FnOnce(&mut Registers, &mut DetourFrame)) -> Result<()> {
    let (code, mut registers) = (arch::detour_for(task, site)?, task.registers);
    let mut frame =
        if registers.is_on_detour(code) { task.tracee.read(registers.sp())? } else { registers.take_detour(code) };
    change(&mut registers, &mut frame);
    task.tracee.write_bytes(registers.sp(), bytemuck::bytes_of(&frame))?;
    task.registers = registers;
    Ok(())
}

/// Puts another call before the thread's own, which follows as `sequel` says. `change` makes the registers that call's.
fn with_prelude(
    task: &mut Task,
    site: &Site,
    sequel: FollowUp,
    change: impl FnOnce(&mut Registers, &mut Prelude),
) -> Result<()> {
    on_detour(task, site, |_, _| {})?;
    let (code, mut registers) = (arch::detour_for(task, site)?, task.registers);
    // The thread's own call may be using a header that an earlier prelude has left there.
    let mut prelude = task.tracee.read(registers.sp() - Prelude::DEPTH)?;
    registers.take_prelude(code, sequel, &mut prelude);
    change(&mut registers, &mut prelude);
    task.tracee.write_bytes(registers.sp(), bytemuck::bytes_of(&prelude))?;
    task.registers = registers;
    Ok(())
}
