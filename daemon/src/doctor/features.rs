//! All that coppice asks of a machine. `docs/kernel.md` has the same list.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use coppice_checkpoint::probes as engine;
use coppice_machine::{IN_A_CGROUP, MEMORY_WATCH, cgroups, check_pid_max};
use coppice_runtime::{Client, Error, Home, api};
use coppice_sandbox::probes as sandbox;
use coppice_trace::IdRange;

use crate::filesystem::{check_filesystem, filesystem_of};

pub struct Feature {
    pub name: &'static str,
    /// The features that its probe needs. With [`PID_NAMESPACES`] among them, it runs as the init of one.
    pub needs: &'static [&'static str],
    /// Gives what it saw, if that is worth telling.
    pub probe: fn() -> Result<String>,
    pub is_required: bool,
    pub lost: &'static str,
    /// The advice to give, unless the surroundings show a likelier cause.
    pub fix: &'static str,
}

impl Feature {
    /// Whether its probe runs with the daemon's capabilities.
    pub fn is_privileged(&self) -> bool {
        self.needs.iter().any(|need| *need != SECCOMP)
    }
}

pub const SECCOMP: &str = "seccomp notification";
pub const USER_NAMESPACES: &str = "user namespaces";
pub const PID_NAMESPACES: &str = "pid namespaces";
pub const SYSTEM_FOLDERS: &str = "new /proc, /sys and /dev";
pub const MEMORY_LIMITS: &str = "memory limits";
pub const PID_LIMITS: &str = "pid limits";
pub const STORE: &str = "store";
const MOUNT_NAMESPACES: &str = "mount namespaces";
const NETWORK_NAMESPACES: &str = "network namespaces";
const OTHER_NAMESPACES: &str = "IPC and UTS namespaces";
const OVERLAYFS: &str = "overlayfs";
const INOTIFY: &str = "inotify";

const NO_BRANCH: &str = "no branch can start";
const NO_STEP: &str = "no process can be captured, so no branch starts";
const NO_FORK: &str = "no process can be restored, in a fork or a rollback";
const ALL_MEMORY: &str = "speed: a step reads all of a process's memory, and not just the pages that it wrote";

fn quietly(outcome: Result<()>) -> Result<String> {
    outcome.map(|()| String::new())
}

/// Each comes after those that it needs.
pub const FEATURES: &[Feature] = &[
    Feature {
        name: "Landlock",
        needs: &[],
        probe: || quietly(sandbox::landlock()),
        is_required: true,
        lost: "writes can't be confined, so no branch starts",
        fix: "use Linux 6.2 or later, with CONFIG_SECURITY_LANDLOCK and with landlock in the boot option lsm=",
    },
    Feature {
        name: SECCOMP,
        needs: &[],
        probe: || quietly(sandbox::seccomp_notification()),
        is_required: true,
        lost: "system calls can't be confined, so no branch starts",
        fix: "use Linux 5.19 or later, with CONFIG_SECCOMP_FILTER",
    },
    Feature {
        name: USER_NAMESPACES,
        needs: &[],
        probe: privileges,
        is_required: true,
        lost: "without root's capabilities, no branch can start",
        fix: "run coppice as root, or use a kernel with CONFIG_USER_NS",
    },
    Feature {
        name: MOUNT_NAMESPACES,
        needs: &[USER_NAMESPACES],
        probe: || quietly(sandbox::mount_namespaces()),
        is_required: true,
        lost: NO_BRANCH,
        fix: "raise the sysctl user.max_mnt_namespaces, and allow mounts in any security module's policy",
    },
    Feature {
        name: PID_NAMESPACES,
        needs: &[USER_NAMESPACES],
        probe: || quietly(sandbox::pid_namespaces()),
        is_required: true,
        lost: NO_BRANCH,
        fix: "raise the sysctl user.max_pid_namespaces, or use a kernel with CONFIG_PID_NS",
    },
    Feature {
        name: NETWORK_NAMESPACES,
        needs: &[USER_NAMESPACES],
        probe: || quietly(sandbox::network_namespaces()),
        is_required: true,
        lost: NO_BRANCH,
        fix: "raise the sysctl user.max_net_namespaces, or use a kernel with CONFIG_NET_NS",
    },
    Feature {
        name: OTHER_NAMESPACES,
        needs: &[USER_NAMESPACES],
        probe: || quietly(sandbox::ipc_and_uts_namespaces()),
        is_required: true,
        lost: NO_BRANCH,
        fix: "raise the sysctls user.max_ipc_namespaces and user.max_uts_namespaces, or use a kernel with \
              CONFIG_IPC_NS and CONFIG_UTS_NS",
    },
    Feature {
        name: "time namespaces",
        needs: &[USER_NAMESPACES],
        probe: || quietly(engine::time_namespaces()),
        is_required: true,
        lost: NO_FORK,
        fix: "raise the sysctl user.max_time_namespaces, or use a kernel with CONFIG_TIME_NS",
    },
    Feature {
        name: OVERLAYFS,
        needs: &[MOUNT_NAMESPACES],
        probe: || quietly(sandbox::overlayfs()),
        is_required: true,
        lost: NO_BRANCH,
        fix: "run `sudo modprobe overlay`, or use Linux 5.11 or later with CONFIG_OVERLAY_FS",
    },
    Feature {
        name: "pivot_root",
        needs: &[MOUNT_NAMESPACES],
        probe: || quietly(sandbox::changing_the_root()),
        is_required: true,
        lost: NO_BRANCH,
        fix: "use Linux 5.12 or later, and run coppice outside any chroot or initramfs",
    },
    Feature {
        name: SYSTEM_FOLDERS,
        needs: &[MOUNT_NAMESPACES, PID_NAMESPACES, NETWORK_NAMESPACES, OTHER_NAMESPACES],
        probe: || quietly(sandbox::system_folders()),
        is_required: true,
        lost: NO_BRANCH,
        fix: "use a kernel with CONFIG_POSIX_MQUEUE and CONFIG_UNIX98_PTYS",
    },
    Feature {
        name: INOTIFY,
        needs: &[],
        probe: || quietly(sandbox::inotify()),
        is_required: true,
        lost: "the daemon can't start",
        fix: "raise the sysctl fs.inotify.max_user_instances, or use a kernel with CONFIG_INOTIFY_USER",
    },
    Feature {
        name: "checkpoint support",
        needs: &[],
        probe: || quietly(engine::checkpoint_files()),
        is_required: true,
        lost: NO_STEP,
        fix: "use a kernel with CONFIG_CHECKPOINT_RESTORE and CONFIG_PROC_PAGE_MONITOR",
    },
    Feature {
        name: "ptrace",
        needs: &[USER_NAMESPACES],
        probe: || quietly(engine::ptrace()),
        is_required: true,
        lost: NO_STEP,
        fix: "set kernel.yama.ptrace_scope to 2 or less in /etc/sysctl.d and reboot; under SELinux, turn deny_ptrace off",
    },
    Feature {
        name: "kcmp",
        needs: &[],
        probe: || quietly(engine::kcmp()),
        is_required: true,
        lost: NO_STEP,
        fix: "use a kernel with CONFIG_KCMP",
    },
    Feature {
        name: "pidfd_getfd",
        needs: &[],
        probe: || quietly(engine::pidfd_getfd()),
        is_required: true,
        lost: NO_STEP,
        fix: "use Linux 5.6 or later",
    },
    Feature {
        name: "clone3",
        needs: &[PID_NAMESPACES],
        probe: || quietly(engine::chosen_pids()),
        is_required: true,
        lost: NO_BRANCH,
        fix: "use Linux 5.5 or later",
    },
    Feature {
        name: "userfaultfd write protection",
        needs: &[],
        probe: || quietly(engine::write_protection()),
        is_required: false,
        lost: ALL_MEMORY,
        fix: "use Linux 6.7 or later, with CONFIG_USERFAULTFD and CONFIG_PTE_MARKER_UFFD_WP",
    },
    Feature {
        name: "PAGEMAP_SCAN",
        needs: &[],
        probe: || quietly(engine::page_scan()),
        is_required: false,
        lost: ALL_MEMORY,
        fix: "use Linux 6.7 or later",
    },
    Feature {
        name: "overlayfs write events",
        needs: &[OVERLAYFS, INOTIFY],
        probe: || quietly(sandbox::overlay_write_events()),
        is_required: false,
        lost: "speed: a step looks at every file that its branch has written, and not just at the latest",
        fix: "use Linux 6.5 or later, and raise the sysctl fs.inotify.max_user_watches if it is used up",
    },
    Feature {
        name: "seccomp handoff",
        needs: &[SECCOMP],
        probe: || quietly(sandbox::seccomp_handoff()),
        is_required: false,
        lost: "speed: the calls that wait for the daemon, such as rename, wait longer",
        fix: "use Linux 6.6 or later",
    },
    Feature {
        name: "thread pidfds",
        needs: &[],
        probe: || quietly(engine::thread_pidfds()),
        is_required: false,
        lost: "a step is incomplete while a process has outlived its first thread",
        fix: "use Linux 6.9 or later",
    },
    Feature {
        name: "unix_diag",
        needs: &[],
        probe: || quietly(engine::unix_diagnostics()),
        is_required: false,
        lost: "a step is incomplete while a process holds a Unix socket",
        fix: "run `sudo modprobe unix_diag`, or use a kernel with CONFIG_UNIX_DIAG",
    },
    Feature {
        name: "TCP_REPAIR",
        needs: &[NETWORK_NAMESPACES],
        probe: || quietly(sandbox::network_namespaces().and_then(|()| engine::tcp_repair())),
        is_required: false,
        lost: "a step is incomplete while a TCP connection has unsent bytes or waits to be accepted",
        fix: "allow the capability CAP_NET_ADMIN in any security module's policy",
    },
    Feature {
        name: "veth and packet sockets",
        needs: &[NETWORK_NAMESPACES],
        probe: || quietly(sandbox::links()),
        is_required: false,
        lost: "only programs that use the proxy reach allowed hosts",
        fix: "run `modprobe -a veth af_packet`, and allow the capability CAP_NET_RAW in any security module's policy",
    },
    Feature {
        name: "scheduler times",
        needs: &[],
        probe: || quietly(engine::sleep_times()),
        is_required: false,
        lost: "the timeout of a wait such as epoll_wait starts again at each step",
        fix: "use a kernel with CONFIG_SCHED_DEBUG, or Linux 6.15 or later",
    },
    Feature {
        name: "subordinate ids",
        needs: &[USER_NAMESPACES],
        probe: subordinate_ids,
        is_required: false,
        lost: "an image lacks its other users, so a task that needs one, as for su, sshd or PostgreSQL, has no result",
        fix: "run `coppice daemon stop`",
    },
    Feature {
        name: MEMORY_LIMITS,
        needs: &[],
        probe: memory_limits,
        is_required: false,
        lost: "a branch can overshoot --memory for a moment",
        fix: IN_A_CGROUP,
    },
    Feature {
        name: PID_LIMITS,
        needs: &[],
        probe: pid_limits,
        is_required: false,
        lost: "--pids is refused",
        fix: "use Linux 6.14 or later",
    },
    Feature {
        name: STORE,
        needs: &[OVERLAYFS],
        probe: store,
        is_required: true,
        lost: "the daemon can't start",
        fix: "set COPPICE_HOME to another folder",
    },
];

fn privileges() -> Result<String> {
    sandbox::capabilities()?;
    Ok(if coppice_sandbox::is_rootless() { "" } else { "root needs none" }.to_owned())
}

fn running_daemon() -> Result<Option<api::Daemon>> {
    let start = Instant::now();
    let client = Client::new(Home::from_env()?, "/proc/self/exe");
    let client = client.hanging_up_when(move || start.elapsed() > Duration::from_secs(5));
    Ok(client.is_daemon_running().then(|| client.call(&api::Status::new()).ok()).flatten())
}

fn subordinate_ids() -> Result<String> {
    /// Most images have a user and a group of this number.
    const NOBODY: u32 = 65_534;
    let advice = coppice_sandbox::advice_on_subordinate_ids;
    if let Some(lack) = coppice_sandbox::lack_of_other_users() {
        bail!(Error::failed(lack).hint(advice(false)));
    }
    if let Some(lack) = running_daemon()?.and_then(|daemon| daemon.lack_of_users) {
        bail!("the daemon that runs has none: when it started, {lack}");
    }
    let Some(IdRange { uids, gids }) = IdRange::current() else { return Ok("root needs none".to_owned()) };
    let detail = format!("images have uids up to {} and gids up to {}", uids.count, gids.count);
    ensure!(uids.count.min(gids.count) >= NOBODY, Error::failed(detail).hint(advice(true)));
    Ok(detail)
}

/// A daemon that runs may have been started elsewhere, as the fix has it. The next one would have what this process has.
fn has_cgroup(controller: &str) -> Result<bool> {
    Ok(running_daemon()?.map_or_else(cgroups, |daemon| daemon.cgroups).iter().any(|name| name == controller))
}

fn memory_limits() -> Result<String> {
    ensure!(has_cgroup("memory")?, "--memory is enforced by {MEMORY_WATCH}");
    Ok("--memory is enforced by a cgroup".to_owned())
}

fn pid_limits() -> Result<String> {
    if has_cgroup("pids")? {
        return Ok("--pids is enforced by a cgroup".to_owned());
    }
    check_pid_max().map(|()| "--pids is enforced by the size of its pid namespace".to_owned())
}

fn store() -> Result<String> {
    let home = Home::from_env()?;
    home.claim()?;
    check_filesystem(home.path())?;
    let (space, filesystem) = (rustix::fs::statvfs(home.path())?, filesystem_of(home.path()));
    let caveat = if filesystem == "tmpfs" { ", so steps won't outlast a restart of the machine" } else { "" };
    let gibibytes = (space.f_bavail * space.f_frsize) as f64 / f64::from(1 << 30);
    Ok(format!("{} has {gibibytes:.1} GiB free on {filesystem}{caveat}", home.path().display()))
}
