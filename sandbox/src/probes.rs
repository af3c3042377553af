//! Tries the kernel's features one at a time, in the way that a sandbox uses them. Most take the capabilities of
//! [`crate::gain_privileges`], and some confine their caller for good.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount};
use rustix::thread::UnshareFlags;

use crate::mounts::{attach_read_only, handle, in_private_mounts, mount_overlay};
use crate::{Watcher, devices, namespaces, sys};

/// Any folder will do that every machine has and no probe needs, since only the probe sees what is mounted on it.
const SCRATCH: &str = "/sys";

fn on_scratch(work: impl FnOnce(&dyn Fn(&str) -> Result<PathBuf>) -> Result<()> + Send) -> Result<()> {
    let make = |name: &str| {
        let folder = Path::new(SCRATCH).join(name);
        Ok(fs::create_dir(&folder).map(|()| folder)?)
    };
    in_private_mounts(SCRATCH.as_ref(), None, || work(&make))
}

/// Gives `work` an empty overlay and its upper folder.
pub(crate) fn on_an_overlay(work: impl FnOnce(&Path, &Path) -> Result<()> + Send) -> Result<()> {
    on_scratch(|make| {
        let (merged, upper) = (make("all")?, make("upper")?);
        mount_overlay(&merged, &[handle(&make("lower")?)?], Some([handle(&upper)?, handle(&make("work")?)?]))
            .context("mounting an overlay")?;
        work(&merged, &upper)
    })
}

pub fn landlock() -> Result<()> {
    crate::landlock::check_version()
}

pub fn seccomp_notification() -> Result<()> {
    listen_to_nothing().map(drop)
}

pub fn seccomp_handoff() -> Result<()> {
    sys::wake_in_step(&listen_to_nothing()?).context("asking for synchronous wake-ups")
}

fn listen_to_nothing() -> Result<std::os::fd::OwnedFd> {
    rustix::thread::set_no_new_privs(true)?;
    let allow = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    sys::install_filter(&[allow]).context("installing a seccomp filter with a listener")
}

pub fn capabilities() -> Result<()> {
    crate::gain_privileges()?;
    // A security module may grant the namespace, and then none of its capabilities.
    rustix::process::chroot("/").context("using a capability")
}

pub fn mount_namespaces() -> Result<()> {
    on_scratch(|_| Ok(()))
}

/// The caller's next child is the first process of the new one.
pub fn pid_namespaces() -> Result<()> {
    sys::unshare(UnshareFlags::NEWPID).context("making a pid namespace")
}

pub fn network_namespaces() -> Result<()> {
    sys::unshare(UnshareFlags::NEWNET).context("making a network namespace")?;
    namespaces::start_loopback()
}

pub fn links() -> Result<()> {
    network_namespaces()?;
    crate::network::Network::prepare(true).link.transpose().map(drop)
}

pub fn ipc_and_uts_namespaces() -> Result<()> {
    sys::unshare(UnshareFlags::NEWIPC).context("making an IPC namespace")?;
    sys::unshare(UnshareFlags::NEWUTS).context("making a UTS namespace")
}

pub fn changing_the_root() -> Result<()> {
    on_scratch(|make| {
        let root = make("root")?;
        attach_read_only(handle(&make("source")?)?, handle(&root)?).context("copying a mount")?;
        rustix::process::pivot_root(&root, &root).context("calling pivot_root")
    })
}

pub fn overlayfs() -> Result<()> {
    on_an_overlay(|_, _| Ok(()))
}

/// The caller must be in a pid namespace that was made with its capabilities.
pub fn system_folders() -> Result<()> {
    sys::unshare(namespaces::OTHER_NAMESPACES)?;
    on_scratch(|make| {
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("proc", make("proc")?, "proc", flags, None).context("mounting a new /proc")?;
        mount("sysfs", make("sys")?, "sysfs", flags | MountFlags::RDONLY, None).context("mounting a new /sys")?;
        devices::prepare(&make("dev")?, &make("control")?).context("making a new /dev")
    })
}

pub fn inotify() -> Result<()> {
    Watcher::new().map(drop)
}

pub fn overlay_write_events() -> Result<()> {
    Watcher::new()?.try_hearing_a_write()
}
