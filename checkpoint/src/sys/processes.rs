use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use bytemuck::{Pod, Zeroable};

use super::checked;

/// The kernel's `clone_args`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct CloneArgs {
    pub flags: u64,
    pub pidfd: u64,
    pub child_tid: u64,
    pub parent_tid: u64,
    pub exit_signal: u64,
    pub stack: u64,
    pub stack_size: u64,
    pub tls: u64,
    pub set_tid: u64,
    pub set_tid_size: u64,
}

/// Only for the zygote and its copies, which have one thread, so no lock can be held across the fork.
fn clone3(arguments: &CloneArgs, pass: u64) -> io::Result<i32> {
    // SAFETY: no caller asks for shared memory or another stack, so the child is a plain copy, as after `fork`.
    checked(unsafe { libc::syscall(libc::SYS_clone3, arguments, size_of::<CloneArgs>(), pass) }).map(|pid| pid as i32)
}

pub enum Forked {
    Parent { pid: i32, pidfd: OwnedFd },
    Child,
}

/// Forks this single-threaded process as pid 1 of a new pid namespace.
pub fn fork_init() -> io::Result<Forked> {
    fork_with(libc::CLONE_NEWPID, libc::SIGCHLD)
}

/// Forks this single-threaded process as another child of its parent.
pub fn fork_sibling() -> io::Result<Forked> {
    fork_with(libc::CLONE_PARENT, 0)
}

fn fork_with(flags: i32, exit_signal: i32) -> io::Result<Forked> {
    let mut pidfd = -1;
    let (flags, exit_signal) = ((flags | libc::CLONE_PIDFD) as u64, exit_signal as u64);
    let arguments = CloneArgs { flags, pidfd: &raw mut pidfd as u64, exit_signal, ..CloneArgs::default() };
    Ok(match clone3(&arguments, 0)? {
        0 => Forked::Child,
        // SAFETY: the kernel just returned this descriptor, and nothing else owns it.
        pid => Forked::Parent { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } },
    })
}

/// Forks as `pid`, sharing the descriptor table and whatever else the `CLONE_` flags in `also` name. True in the child.
///
/// The child must never drop a descriptor's owner before [`unshare_descriptors`].
pub fn fork_as(pid: i32, exit_signal: u32, also: i32, pass: u64) -> io::Result<bool> {
    let arguments = CloneArgs {
        flags: (libc::CLONE_FILES | also & (libc::CLONE_PARENT | libc::CLONE_FS)) as u64,
        // A sibling takes its exit signal from the caller.
        exit_signal: if also & libc::CLONE_PARENT != 0 { 0 } else { exit_signal.into() },
        set_tid: &raw const pid as u64,
        set_tid_size: 1,
        ..CloneArgs::default()
    };
    clone3(&arguments, pass).map(|pid| pid == 0)
}

/// Forks a child that shares the descriptor table, and sends no signal at its end. It has the pid `wanted` if that is free.
pub fn fork_stand_in(wanted: Option<i32>, pass: u64) -> io::Result<i32> {
    let fork = |pid: Option<&i32>| {
        let set_tid = pid.map_or(0, |pid| std::ptr::from_ref(pid) as u64);
        let flags = libc::CLONE_FILES as u64;
        clone3(&CloneArgs { flags, set_tid, set_tid_size: pid.is_some().into(), ..CloneArgs::default() }, pass)
    };
    fork(wanted.as_ref()).or_else(|_| fork(None))
}

/// Takes a blocked signal, once it is pending.
pub fn await_signal(signal: i32) {
    // SAFETY: the kernel reads a signal set, and is given nowhere to write.
    while unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &(1u64 << (signal - 1)), 0, 0, size_of::<u64>()) } < 0 {}
}

/// Waits until a child has stopped, and collects that.
pub fn await_stopped(pid: i32) -> io::Result<()> {
    // SAFETY: the kernel accepts null for both of the structures that it could fill.
    checked(unsafe { libc::syscall(libc::SYS_waitid, libc::P_PID, pid, 0, libc::WSTOPPED | libc::__WALL, 0) }).map(drop)
}

/// Gives or, with `new`, sets `PR_SET_THP_DISABLE`: 1, with the flags above it.
pub fn huge_page_refusal(new: Option<u64>) -> io::Result<u64> {
    let (option, value) = new.map_or((libc::PR_GET_THP_DISABLE, 0), |value| (libc::PR_SET_THP_DISABLE, value));
    // SAFETY: only numbers are passed.
    checked(unsafe { libc::prctl(option, value & 1, value & !1, 0u64, 0u64) }).map(|value| value as u64)
}

/// Forks a child that does nothing for a while.
pub fn fork_sleeper() -> io::Result<i32> {
    // SAFETY: the child makes only system calls, with numbers.
    unsafe {
        let pid = checked(libc::fork())? as i32;
        if pid == 0 {
            libc::sleep(60);
            libc::_exit(0);
        }
        Ok(pid)
    }
}

pub const MEMBARRIER_GET_REGISTRATIONS: i32 = 1 << 9;

pub fn registered_barriers() -> io::Result<i64> {
    // SAFETY: only numbers are passed.
    checked(unsafe { libc::syscall(libc::SYS_membarrier, MEMBARRIER_GET_REGISTRATIONS, 0, 0) })
}

pub fn unshare_descriptors() -> io::Result<()> {
    // SAFETY: the process has one thread, and every descriptor stays open under the same number.
    checked(unsafe { libc::unshare(libc::CLONE_FILES) }).map(drop)
}

/// Makes children start in a time namespace of their own.
pub fn unshare_time() -> io::Result<()> {
    // SAFETY: this changes nothing for the calling process.
    checked(unsafe { libc::unshare(libc::CLONE_NEWTIME) }).map(drop)
}

/// For signals that have no name, such as the real-time ones.
pub fn kill(pid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: only numbers are passed.
    checked(unsafe { libc::kill(pid, signal) }).map(drop)
}

pub fn signal_thread(pid: i32, tid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: only numbers are passed.
    checked(unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, signal) }).map(drop)
}

/// Ends this process with a status as `wait` reports it.
pub fn exit_as(status: i32) -> ! {
    if libc::WIFSIGNALED(status) {
        let signal = libc::WTERMSIG(status);
        // SAFETY: the default action runs no code of ours, and the rest passes only numbers.
        unsafe {
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::signal(signal, libc::SIG_DFL);
            libc::kill(libc::getpid(), signal);
        }
        set_signal_mask(0);
    }
    // SAFETY: `_exit` skips the destructors, which belong to the parent.
    unsafe { libc::_exit(libc::WEXITSTATUS(status)) }
}

/// Unlike libc's, this also covers the signals that libc keeps for itself.
pub fn set_signal_mask(mask: u64) {
    // SAFETY: the kernel reads eight bytes from `mask`.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &mask, 0, size_of::<u64>()) };
}

/// Drops a blocked signal if it is pending.
pub fn discard_pending(signal: i32) {
    let (set, no_wait) = (1u64 << (signal - 1), [0u64; 2]);
    // SAFETY: the kernel reads a signal set and a `timespec`, and is given nowhere to write.
    while unsafe { libc::syscall(libc::SYS_rt_sigtimedwait, &set, 0, &no_wait, size_of::<u64>()) } > 0 {}
}

/// Waits until a child has ended. With `keep` it stays a zombie.
pub fn await_exit(pid: i32, keep: bool) -> io::Result<()> {
    let options = libc::WEXITED | libc::__WALL | if keep { libc::WNOWAIT } else { 0 };
    // SAFETY: the kernel accepts null for both of the structures that it could fill.
    checked(unsafe { libc::syscall(libc::SYS_waitid, libc::P_PID, pid, 0, options, 0) }).map(drop)
}

#[derive(Clone, Copy)]
pub enum Resource {
    Memory = 1,
    Descriptors = 2,
    Directory = 3,
    SemaphoreUndo = 6,
}

/// Orders two processes' resources of one kind, arbitrarily but consistently.
pub fn compare_resources(resource: Resource, a: i32, b: i32) -> io::Result<std::cmp::Ordering> {
    // SAFETY: only numbers are passed.
    checked(unsafe { libc::syscall(libc::SYS_kcmp, a, b, resource as i32, 0, 0) }).map(super::ordering)
}

pub fn shared_between(resource: Resource, a: i32, b: i32) -> io::Result<bool> {
    compare_resources(resource, a, b).map(std::cmp::Ordering::is_eq)
}
