//! The ways in which a sandbox's mounts are made.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use coppice_trace::disk::path_to;
use rustix::fs::{Mode, OFlags};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_change, move_mount, open_tree,
};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags, capabilities, set_capabilities};

use crate::sys;

pub fn relative(path: &Path) -> &Path {
    path.strip_prefix("/").ok().filter(|rest| !rest.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn handle(path: &Path) -> Result<OwnedFd> {
    rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .with_context(|| format!("opening {}", path.display()))
}

/// Layers are named by descriptor, which spares escaping their paths, and keeps those out of the mount table.
pub fn mount_overlay(target: &Path, lower: &[OwnedFd], upper_and_work: Option<[OwnedFd; 2]>) -> Result<()> {
    let name = path_to;
    let mut options =
        format!("userxattr,index=off,xino=off,lowerdir={}", lower.iter().map(name).collect::<Vec<_>>().join(":"));
    let mut flags = MountFlags::NODEV | MountFlags::NOATIME;
    // An ordinary user's branch has no other user, not even by a program of one of their subordinate ids.
    let has_one_user = !rustix::process::geteuid().is_root();
    flags.set(MountFlags::NOSUID, has_one_user);
    match &upper_and_work {
        // Steps are what is durable, so the upper layer is never synced.
        Some([upper, work]) => options += &format!(",volatile,upperdir={},workdir={}", name(upper), name(work)),
        None => flags |= MountFlags::RDONLY,
    }
    let (options, held) = (CString::new(options)?, capabilities(None)?);
    // An overlay copies files up with the capabilities that it was mounted with. With this one it could copy a closed
    // file of a subordinate id, which a fork would then own.
    let withheld = if has_one_user { CapabilitySet::CHOWN } else { CapabilitySet::empty() };
    set_capabilities(None, CapabilitySets { effective: held.effective - withheld, ..held })?;
    let mounted = mount("overlay", target, "overlay", flags, &*options);
    set_capabilities(None, held).and(mounted)?;
    // Where it can't make its work folder, it mounts all the same, but read-only.
    if upper_and_work.is_some() && rustix::fs::statvfs(target)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
        return Err(std::io::Error::from(rustix::io::Errno::NOSPC)).context("making an overlay's work folder");
    }
    Ok(())
}

pub fn attach(mount: OwnedFd, target: OwnedFd) -> Result<()> {
    let both = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(mount, "", target, "", both)?)
}

pub fn copy_of(source: OwnedFd, flags: OpenTreeFlags) -> Result<OwnedFd> {
    let copying = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(open_tree(source, "", copying | flags)?)
}

pub fn attach_read_only(source: OwnedFd, target: OwnedFd) -> Result<()> {
    let copy = copy_of(source, OpenTreeFlags::AT_RECURSIVE)?;
    sys::make_read_only(&copy, true)?;
    attach(copy, target)
}

pub fn join(namespaces: &[OwnedFd]) -> Result<()> {
    let join = |namespace: &OwnedFd| rustix::thread::move_into_link_name_space(namespace.as_fd(), None);
    namespaces.iter().try_for_each(join).context("joining the sandbox's namespaces")
}

/// Runs `work` on a thread that has a tmpfs on `stage`, in the namespaces that are given or else in a new one for mounts.
pub fn in_private_mounts<T: Send>(
    stage: &Path,
    given: Option<&[OwnedFd]>,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let in_private = || {
        match given {
            Some(given) => sys::unshare(UnshareFlags::FS).map_err(Into::into).and_then(|()| join(given))?,
            None => sys::unshare(UnshareFlags::FS | UnshareFlags::NEWNS).context("making a mount namespace")?,
        }
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .context("making mounts private")?;
        rustix::process::umask(Mode::from_raw_mode(0o022));
        mount("stage", stage, "tmpfs", MountFlags::NOSUID, c"mode=755").context("mounting a tmpfs")?;
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, in_private)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
