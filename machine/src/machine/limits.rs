//! Holds a sandbox to its limits: by cgroups where it may, else by its pid namespace and by watching its memory.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_sandbox::Cgroups;
use coppice_trace::LogFailure;
use procfs::KernelVersion;
use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::cleaner::Cleaner;
use crate::init::Init;
use crate::wakeup::is_readable_within;

/// A watch looks again before a heap that grows this many bytes a second could pass the limit.
const FASTEST_GROWTH: f64 = 4e9;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What enforces `--memory` without a cgroup.
pub const MEMORY_WATCH: &str = "a watch that kills the largest process";
/// A service, since a daemon that is started on demand leaves when it is idle. Only the daemon is to get the signal to
/// stop, or the branches' processes would end before they are saved.
pub const IN_A_CGROUP: &str = "run the daemon in a delegated cgroup: `coppice daemon stop; \
    systemd-run --user -E COPPICE_HOME -E PATH -p KillMode=mixed coppice daemon run`";

/// The controllers that this process can use.
pub fn cgroups() -> Vec<String> {
    let all = [("memory", Cgroups::can_limit_memory()), ("pids", Cgroups::can_limit_pids())];
    all.into_iter().filter(|(_, is_usable)| *is_usable).map(|(name, _)| name.to_owned()).collect()
}

/// Whether the size of a pid namespace can enforce `--pids`.
pub fn check_pid_max() -> Result<()> {
    // On an older kernel the setting is the whole machine's, so to try it would be to change that.
    if KernelVersion::from_str(&rustix::system::uname().release().to_string_lossy()).map_err(anyhow::Error::msg)?
        < KernelVersion::new(6, 14, 0)
    {
        let error = Error::failed("--pids can't be enforced: it needs a pids cgroup, or else Linux 6.14");
        bail!(error.hint(IN_A_CGROUP));
    }
    Ok(())
}

/// The limit that init must set for itself.
pub fn pids_from_inside(policy: &Policy) -> Result<Option<u32>> {
    policy.pids.filter(|_| !Cgroups::can_limit_pids()).map(|most| check_pid_max().map(|()| most)).transpose()
}

pub struct Limits {
    cgroups: Option<Cgroups>,
    kills_by_watch: Arc<AtomicU64>,
    /// The kills and refusals that have been told of.
    told: [u64; 2],
    init: Arc<OwnedFd>,
    cleaner: Cleaner,
}

impl Limits {
    /// Puts init into the sandbox's cgroups. Call this before init has children.
    pub fn around(init: &Init, policy: &Policy, cleaner: Cleaner) -> Result<Self> {
        let cgroups = Some(Cgroups::around(init.pid, policy.memory, policy.pids)?);
        Ok(Self { cgroups, kills_by_watch: Arc::default(), told: [0; 2], init: init.process(), cleaner })
    }

    /// Starts to enforce the limits. Call this once the processes are rebuilt, since that takes a few more than remain.
    pub fn enforce(&self, init: i32, policy: &Policy) -> Result<()> {
        if let Some(most) = policy.memory.filter(|_| !Cgroups::can_limit_memory()) {
            let (process, kills) = (self.init.clone(), self.kills_by_watch.clone());
            std::thread::Builder::new().name("memory".into()).spawn(move || watch(init, &process, most, &kills))?;
        }
        self.cgroups.iter().try_for_each(Cgroups::enforce)
    }

    /// What the limits have done since this was last asked.
    pub fn take_news(&mut self, policy: &Policy) -> Vec<String> {
        let Some(cgroups) = &self.cgroups else { return Vec::new() };
        let now = [cgroups.kills() + self.kills_by_watch.load(Ordering::SeqCst), cgroups.refusals()];
        let [kills, refusals] = std::mem::replace(&mut self.told, now);
        let memory = policy.memory.filter(|_| now[0] > kills).map(ByteSize);
        let memory = memory.map(|most| format!("reached its memory limit of {most}, and a process was killed"));
        let pids = policy.pids.filter(|_| now[1] > refusals);
        memory
            .into_iter()
            .chain(pids.map(|most| format!("reached its limit of {most} processes and threads")))
            .collect()
    }
}

impl Drop for Limits {
    fn drop(&mut self) {
        self.cleaner.drop_after(self.init.clone(), self.cgroups.take());
    }
}

/// Returns when init has ended.
fn watch(init: i32, process: &OwnedFd, most: u64, kills: &AtomicU64) {
    let mut pause = Duration::ZERO;
    while !is_readable_within(process, pause) {
        let processes = coppice_checkpoint::running(init);
        let mut used = processes.iter().map(|process| process.resident_bytes).sum();
        // That counts libraries, and shared pages many times. The true figure takes a walk of every page.
        if used > most {
            let shares: Vec<_> = processes.iter().filter_map(|process| share_of(process.host_pid)).collect();
            used = shares.iter().map(|(bytes, _)| bytes).sum();
            if let Some((_, largest)) = shares.iter().max_by_key(|(bytes, _)| bytes).filter(|_| used > most) {
                kills.fetch_add(1, Ordering::SeqCst);
                rustix::process::pidfd_send_signal(largest, Signal::KILL).or_debug("kill the largest process");
                // Until its memory is gone, the next would be killed for it.
                is_readable_within(largest, Duration::from_secs(5));
            }
        }
        pause = Duration::from_secs_f64(most.saturating_sub(used) as f64 / FASTEST_GROWTH)
            .clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
    }
}

/// A process's part of the memory that no file is behind, with its pidfd.
fn share_of(pid: i32) -> Option<(u64, OwnedFd)> {
    let handle = rustix::process::pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    let rollup = Process::new(pid).ok()?.smaps_rollup().ok()?.memory_map_rollup;
    let sizes = &rollup.0.first()?.extension.map;
    Some((["Pss_Anon", "Pss_Shmem", "SwapPss"].iter().filter_map(|name| sizes.get(*name)).sum(), handle))
}
