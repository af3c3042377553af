//! Tries the kernel's features one at a time, in the way that a capture or a restore uses them.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::sync::{LazyLock, OnceLock};

use anyhow::{Context, Result, bail, ensure};

use crate::files::{self, Diagnostics};
use crate::memory::Watch;
use crate::sys::page_size;
use crate::sys::ptrace::Tracee;
use crate::sys::{self, Scan};
use crate::timers::TimeOffsets;
use crate::{proc, waits};

/// What this kernel has of the features that the engine can do without.
#[derive(Clone, Copy)]
pub(crate) struct KernelFeatures {
    pub scans_pages: bool,
    pub scans_quickly: bool,
    pub watches_writes: bool,
    pub shows_guards: bool,
    pub lists_barriers: bool,
}

pub(crate) static KERNEL: LazyLock<KernelFeatures> = LazyLock::new(|| KernelFeatures {
    scans_pages: page_scan().is_ok(),
    scans_quickly: Watch::open_own().is_ok_and(|own| sys::finds_dropped_pages(&own).unwrap_or(false)),
    watches_writes: page_scan().and(write_protection()).is_ok(),
    shows_guards: scan_for(sys::PAGE_IS_GUARD).is_ok(),
    lists_barriers: sys::registered_barriers().is_ok(),
});

/// Where this is false, a guard page looks swapped out and can't be read, so the sandbox should let none be made.
pub fn can_capture_guard_pages() -> bool {
    KERNEL.shows_guards
}

/// Fails for a feature without which a sandbox would start, and none of its steps could be captured.
pub fn check_essentials() -> Result<()> {
    static PASSED: OnceLock<()> = OnceLock::new();
    if PASSED.get().is_none() {
        checkpoint_files().and(kcmp()).and(pidfd_getfd()).and(ptrace_is_on())?;
        PASSED.get_or_init(|| ());
    }
    Ok(())
}

fn own_pid() -> i32 {
    std::process::id() as i32
}

pub fn checkpoint_files() -> Result<()> {
    let own =
        ["timers", "pagemap", "smaps", &format!("task/{}/children", own_pid())].map(|name| format!("self/{name}"));
    own.iter().map(String::as_str).chain(["sys/kernel/ns_last_pid"]).try_for_each(|name| {
        File::open(format!("/proc/{name}")).map(drop).with_context(|| format!("opening /proc/{name}"))
    })
}

pub fn kcmp() -> Result<()> {
    sys::shared_between(sys::Resource::Memory, own_pid(), own_pid()).map(drop).context("calling kcmp")
}

pub fn pidfd_getfd() -> Result<()> {
    files::borrow(own_pid(), 0).map(drop).context("calling pidfd_getfd")
}

fn ptrace_is_on() -> Result<()> {
    let scope = proc::read("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    ensure!(scope.trim() != "3", "kernel.yama.ptrace_scope is 3, which lets nobody trace a process");
    match Tracee(i32::MAX).seize() {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error).context("calling ptrace"),
        _ => Ok(()),
    }
}

pub fn ptrace() -> Result<()> {
    static SEEN: u8 = 1;
    ptrace_is_on()?;
    let child = Tracee(sys::fork_sleeper()?);
    let traced = child.seize().context("tracing a child");
    let read = child.read::<u8>(&raw const SEEN as u64).context("reading a child's memory");
    sys::kill(child.0, libc::SIGKILL)?;
    sys::await_exit(child.0, false)?;
    traced.and(read).map(drop)
}

/// The caller must be alone in its pid namespace, and have one thread.
pub fn chosen_pids() -> Result<()> {
    const PID: i32 = 77;
    if sys::fork_as(PID, libc::SIGCHLD as u32, 0, 0).context("calling clone3 with set_tid")? {
        sys::exit_as(0);
    }
    Ok(sys::await_exit(PID, false)?)
}

pub fn time_namespaces() -> Result<()> {
    TimeOffsets::make().map(drop)
}

pub fn write_protection() -> Result<()> {
    sys::enable_write_watching(&Watch::open_own()?).context("asking a userfaultfd for asynchronous write protection")
}

pub fn page_scan() -> Result<()> {
    scan_for(0)
}

fn scan_for(report: u64) -> Result<()> {
    let scan = Scan { report, ..Scan::default() };
    sys::scan_pages(&File::open("/proc/self/pagemap")?, 0..page_size(), scan, |_, _| {}).context("calling PAGEMAP_SCAN")
}

pub fn thread_pidfds() -> Result<()> {
    files::thread_handle(rustix::thread::gettid()).map(drop).context("opening a pidfd for a thread")
}

pub fn unix_diagnostics() -> Result<()> {
    let socket = UnixDatagram::unbound()?;
    let inode = rustix::fs::fstat(socket.as_fd())?.st_ino as u32;
    Diagnostics::open().context("opening a sock_diag socket")?.unix(inode).map(drop)
}

/// The caller must have the capabilities of its network namespace.
pub fn tcp_repair() -> Result<()> {
    files::check_tcp_repair()
}

pub fn sleep_times() -> Result<()> {
    if waits::last_ran(own_pid()).is_none() {
        bail!("/proc/self/sched doesn't say when a thread last ran");
    }
    Ok(())
}
