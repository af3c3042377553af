//! Sees a system call as its caller does: its memory, its descriptors, its paths and its permissions.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::IdMap;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use rustix::fs::{CWD, Gid, Mode, OFlags, ResolveFlags};
use rustix::process::DumpableBehavior;
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};

use crate::arch;
use crate::{filter, sys};

/// The mediator's thread has the sandbox's root as its own, so paths mean to it what they mean inside.
pub struct MediatorContext {
    host_proc: OwnedFd,
    capabilities: CapabilitySets,
    pub ids: IdMap,
    /// Whether any process has called `chroot`. Until then, every caller has that root too.
    pub has_seen_chroot: Cell<bool>,
}

impl MediatorContext {
    pub fn take_up(root: OwnedFd, ids: IdMap) -> Result<Self> {
        let host_proc = File::open("/proc")?.into();
        sys::unshare(UnshareFlags::FS)?;
        // From another namespace, a rename over a read-only path would succeed, and unmount it.
        let mounts = rustix::fs::openat(&root, "proc/1/ns/mnt", OFlags::CLOEXEC, Mode::empty())?;
        rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&mounts), None)?;
        rustix::process::fchdir(root)?;
        rustix::process::chroot(".")?;
        Ok(Self {
            host_proc,
            capabilities: rustix::thread::capabilities(None)?,
            ids,
            has_seen_chroot: Cell::new(false),
        })
    }

    pub fn path_of(&self, file: &OwnedFd) -> Result<PathBuf> {
        let path = rustix::fs::readlinkat(&self.host_proc, format!("self/fd/{}", file.as_raw_fd()), Vec::new())?;
        Ok(OsString::from_vec(path.into_bytes()).into())
    }

    /// For calls that take no `O_PATH` descriptor: gives `work` a path that leads to the file meanwhile.
    pub fn by_path<T>(&self, file: &OwnedFd, work: impl FnOnce(&str) -> T) -> Result<T> {
        rustix::process::fchdir(&self.host_proc)?;
        let outcome = work(&format!("self/fd/{}", file.as_raw_fd()));
        rustix::process::chdir("/")?;
        Ok(outcome)
    }

    fn open(&self, path: String, flags: OFlags) -> Result<OwnedFd> {
        Ok(rustix::fs::openat(&self.host_proc, path, flags | OFlags::CLOEXEC, Mode::empty())?)
    }
}

pub struct Status {
    pub name: String,
    pub pid: i32,
    pub threads: u32,
    pub has_handlers: bool,
    uid: u32,
    gid: u32,
    groups: Vec<Gid>,
    capabilities: CapabilitySet,
}

impl Status {
    pub fn may_give_files_away(&self) -> bool {
        self.capabilities.contains(CapabilitySet::CHOWN)
    }
}

/// A path as a system call gives it, before it is looked up.
pub struct Route {
    pub start: Option<OwnedFd>,
    pub path: PathBuf,
    /// Whether `start` is a root that the caller has changed to.
    is_rooted: bool,
}

impl Route {
    /// Links such as `/proc/self/fd/3` would be ours and not the caller's, so they fail here.
    pub fn open(&self, path: &Path, follow: bool) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::CLOEXEC | if follow { OFlags::empty() } else { OFlags::NOFOLLOW };
        let start = self.start.as_ref().map_or(CWD, std::os::fd::AsFd::as_fd);
        let bounds = if self.is_rooted { ResolveFlags::IN_ROOT } else { ResolveFlags::empty() };
        rustix::fs::openat2(start, path, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS | bounds)
    }
}

pub struct Caller<'a> {
    pub context: &'a MediatorContext,
    listener: &'a OwnedFd,
    pub call: &'a libc::seccomp_notif,
}

impl<'a> Caller<'a> {
    pub fn new(context: &'a MediatorContext, listener: &'a OwnedFd, call: &'a libc::seccomp_notif) -> Self {
        Self { context, listener, call }
    }

    pub fn number(&self) -> i64 {
        self.call.data.nr.into()
    }

    pub fn status(&self) -> Result<Status> {
        let mut bytes = Vec::with_capacity(4096);
        File::from(self.context.open(format!("{}/status", self.call.pid), OFlags::RDONLY)?)
            .take(1 << 20)
            .read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let field = |name| {
            text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim).context("a status field is missing")
        };
        let last = |name| Ok::<u32, anyhow::Error>(field(name)?.rsplit('\t').next().unwrap_or_default().parse()?);
        Ok(Status {
            name: field("Name:")?.to_owned(),
            pid: last("Tgid:")? as i32,
            threads: last("Threads:")?,
            has_handlers: u64::from_str_radix(field("SigCgt:")?, 16)? != 0,
            uid: last("Uid:")?,
            gid: last("Gid:")?,
            groups: field("Groups:")?.split(' ').filter_map(|group| group.parse().ok()).map(Gid::from_raw).collect(),
            capabilities: CapabilitySet::from_bits_retain(u64::from_str_radix(field("CapEff:")?, 16)?),
        })
    }

    /// Its folder under the host's `/proc`.
    pub fn folder(&self) -> Result<OwnedFd> {
        let folder = self.context.open(self.call.pid.to_string(), OFlags::PATH)?;
        ensure!(sys::is_waiting(self.listener, self.call.id), "the caller is gone");
        Ok(folder)
    }

    /// The program that it runs, by its path in the sandbox.
    pub fn executable(&self) -> Result<PathBuf> {
        self.context.path_of(&self.context.open(format!("{}/exe", self.call.pid), OFlags::PATH)?)
    }

    /// Its root, by its path in the sandbox.
    pub fn root(&self) -> Result<PathBuf> {
        self.context.path_of(&self.context.open(format!("{}/root", self.call.pid), OFlags::PATH)?)
    }

    /// Whether it started with this environment variable.
    pub fn has_variable(&self, name: &str) -> Result<bool> {
        let (mut all, start) = (Vec::new(), format!("{name}="));
        File::from(self.context.open(format!("{}/environ", self.call.pid), OFlags::RDONLY)?).read_to_end(&mut all)?;
        Ok(all.split(|byte| *byte == 0).any(|pair| pair.starts_with(start.as_bytes())))
    }

    /// Runs `work` with the caller's permissions on files, and no more.
    pub fn with_its_rights<T>(&self, status: &Status, work: impl FnOnce() -> T) -> Result<T> {
        let (ours, uid, gid) = (self.context.capabilities, rustix::process::geteuid(), rustix::process::getegid());
        let has_range = self.context.ids.range().is_some();
        // With a range, the daemon's own user is the image's root.
        let is_like_us = status.uid == uid.as_raw() && status.capabilities.contains(CapabilitySet::DAC_OVERRIDE);
        let may_switch = if has_range { !is_like_us } else { !crate::is_rootless() };
        if may_switch {
            rustix::thread::set_thread_groups(&status.groups)?;
            sys::set_filesystem_ids(status.uid, status.gid);
        }
        let lowered = rustix::thread::set_capabilities(
            None,
            CapabilitySets { effective: status.capabilities & ours.permitted, ..ours },
        );
        let result = lowered.map(|()| work());
        rustix::thread::set_capabilities(None, ours)?;
        if may_switch {
            sys::set_filesystem_ids(uid.as_raw(), gid.as_raw());
            if has_range {
                // A change of ids gives the daemon's files under `/proc` to the host's root.
                rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
            }
        }
        Ok(result?)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        ensure!(sys::is_waiting(self.listener, self.call.id), "the caller is gone");
        let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
        ensure!(process_vm_writev(self.pid(), &[IoSlice::new(bytes)], &[remote])? == bytes.len(), "a short write");
        Ok(())
    }

    pub fn read<T: bytemuck::Pod>(&self, address: u64) -> Result<T> {
        Ok(bytemuck::pod_read_unaligned(&self.read_bytes(address, size_of::<T>())?))
    }

    pub fn read_bytes(&self, address: u64, count: usize) -> Result<Vec<u8>> {
        let (mut bytes, remote) = (vec![0; count], RemoteIoVec { base: address as usize, len: count });
        ensure!(process_vm_readv(self.pid(), &mut [IoSliceMut::new(&mut bytes)], &[remote])? == count, "a short read");
        Ok(bytes)
    }

    pub fn is_opening(&self) -> bool {
        matches!(self.number(), arch::SYS_open | libc::SYS_openat | libc::SYS_openat2 | arch::SYS_creat)
    }

    /// The flags of a call that opens a file.
    pub fn open_flags(&self) -> Result<i32> {
        let arguments = self.call.data.args;
        Ok(match self.number() {
            arch::SYS_open => arguments[1] as i32,
            libc::SYS_openat => arguments[2] as i32,
            libc::SYS_openat2 => self.read(arguments[2])?,
            _ => libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC,
        })
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.call.pid as i32)
    }

    pub fn text(&self, address: u64) -> Result<PathBuf> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        // In two parts, since the page after the text may not be mapped.
        let first = bytes.len() - address as usize % bytes.len();
        let remote = [(address as usize, first), ((address as usize).wrapping_add(first), bytes.len() - first)]
            .map(|(base, len)| RemoteIoVec { base, len });
        let count = process_vm_readv(self.pid(), &mut [IoSliceMut::new(&mut bytes)], &remote)?;
        let text = std::ffi::CStr::from_bytes_until_nul(&bytes[..count])?;
        Ok(OsString::from_vec(text.to_bytes().to_vec()).into())
    }

    pub fn descriptor(&self, number: i32) -> Result<OwnedFd> {
        if number == libc::AT_FDCWD {
            return self.context.open(format!("{}/cwd", self.call.pid), OFlags::PATH);
        }
        // The folder of a process that isn't dumpable is closed to an ordinary user.
        self.context.open(format!("{}/fd/{number}", self.call.pid), OFlags::PATH).or_else(|_| self.borrow(number))
    }

    /// A copy of one of its descriptors.
    pub fn borrow(&self, number: i32) -> Result<OwnedFd> {
        let pid = rustix::process::Pid::from_raw(self.status()?.pid).context("no such process")?;
        let process = rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?;
        Ok(rustix::process::pidfd_getfd(process, number, rustix::process::PidfdGetfdFlags::empty())?)
    }

    /// From the arguments with these indexes. Without a folder, the path starts at the working directory.
    pub fn route(&self, folder: Option<usize>, path: Option<usize>) -> Result<Route> {
        let arguments = self.call.data.args;
        let path = path.map(|index| arguments[index]).filter(|address| *address != 0).map(|address| self.text(address));
        let path = path.transpose()?.unwrap_or_default();
        let number = folder.map_or(libc::AT_FDCWD, |index| arguments[index] as i32);
        let start = path.is_relative().then(|| self.descriptor(number)).transpose()?;
        let mut route = self.under_its_root(Route { start, path, is_rooted: false })?;
        if let Some((number, rest)) = route.through_descriptor().filter(|(_, rest)| !rest.is_empty()) {
            route = Route {
                start: Some(self.descriptor(number)?),
                path: OsString::from_vec(rest.to_vec()).into(),
                is_rooted: false,
            };
        }
        ensure!(sys::is_waiting(self.listener, self.call.id), "the caller is gone");
        Ok(route)
    }

    fn under_its_root(&self, route: Route) -> Result<Route> {
        if !self.context.has_seen_chroot.get() || route.path.as_os_str().is_empty() {
            return Ok(route);
        }
        let root = self.context.open(format!("{}/root", self.call.pid), OFlags::PATH)?;
        let place = self.context.path_of(&root)?;
        let path = match &route.start {
            _ if place == Path::new("/") => return Ok(route),
            Some(start) => self.context.path_of(start)?.strip_prefix(place)?.join(route.path),
            None => route.path,
        };
        Ok(Route { start: Some(root), path, is_rooted: true })
    }

    /// The way to the file that the call is about, and whether a last symbolic link is followed.
    pub fn subject_route(&self) -> Result<(Route, bool)> {
        let arguments = self.call.data.args;
        let follows = |index: usize| arguments[index] as i32 & libc::AT_SYMLINK_NOFOLLOW == 0;
        let (folder, path, follow) = match self.number() {
            arch::SYS_stat
            | arch::SYS_open
            | arch::SYS_creat
            | libc::SYS_truncate
            | arch::SYS_chmod
            | arch::SYS_chown
            | arch::SYS_utime
            | arch::SYS_utimes
            | libc::SYS_setxattr
            | libc::SYS_removexattr => (None, Some(0), true),
            arch::SYS_lstat
            | arch::SYS_unlink
            | arch::SYS_lchown
            | arch::SYS_link
            | libc::SYS_lsetxattr
            | libc::SYS_lremovexattr => (None, Some(0), false),
            libc::SYS_fstat | libc::SYS_fchmod | libc::SYS_fchown | libc::SYS_fsetxattr | libc::SYS_fremovexattr => {
                (Some(0), None, true)
            }
            libc::SYS_openat | libc::SYS_openat2 | libc::SYS_fchmodat | arch::SYS_futimesat => (Some(0), Some(1), true),
            libc::SYS_inotify_add_watch => (None, Some(1), arguments[2] as u32 & libc::IN_DONT_FOLLOW == 0),
            libc::SYS_unlinkat => (Some(0), Some(1), false),
            libc::SYS_mmap => (Some(4), None, true),
            libc::SYS_statx => (Some(0), Some(1), follows(2)),
            libc::SYS_newfstatat | libc::SYS_utimensat | filter::SYS_FCHMODAT2 => (Some(0), Some(1), follows(3)),
            libc::SYS_fchownat => (Some(0), Some(1), follows(4)),
            libc::SYS_linkat => (Some(0), Some(1), arguments[4] as i32 & libc::AT_SYMLINK_FOLLOW != 0),
            other => bail!("system call {other} is about no file"),
        };
        Ok((self.route(folder, path)?, follow))
    }

    pub fn subject(&self) -> Result<OwnedFd> {
        let (route, follow) = self.subject_route()?;
        match route.own_descriptor().filter(|_| follow) {
            Some(number) => self.descriptor(number),
            None => route.into_file(follow),
        }
    }
}

impl Route {
    /// The caller's descriptor that the path starts with, and the rest of it. To the mediator, `/proc/self` is nobody.
    fn through_descriptor(&self) -> Option<(i32, &[u8])> {
        let path = Some(self.path.as_os_str().as_encoded_bytes()).filter(|_| !self.is_rooted)?;
        let after = |starts: &[&str]| starts.iter().find_map(|start| path.strip_prefix(start.as_bytes()));
        let link = after(&["/proc/self/fd/", "/proc/thread-self/fd/", "/dev/fd/"]);
        let link = link.or(after(&["/proc/self/", "/proc/thread-self/"]).filter(|link| link.starts_with(b"cwd")))?;
        let (name, rest) = link.split_at(link.iter().position(|byte| *byte == b'/').unwrap_or(link.len()));
        let number = match name {
            b"cwd" => libc::AT_FDCWD,
            digits => str::from_utf8(digits).ok()?.parse().ok().filter(|number| *number >= 0)?,
        };
        // A path that ends in a slash names a folder.
        let rest =
            rest.iter().position(|byte| *byte != b'/').map_or(&b"."[..rest.len().min(1)], |start| &rest[start..]);
        Some((number, rest))
    }

    /// The caller's descriptor that the path names, if it does.
    pub fn own_descriptor(&self) -> Option<i32> {
        self.through_descriptor().filter(|(_, rest)| rest.is_empty()).map(|(number, _)| number)
    }

    pub fn into_file(self, follow: bool) -> Result<OwnedFd> {
        if self.path.as_os_str().is_empty() {
            self.start.context("no file is named")
        } else {
            Ok(self.open(&self.path, follow)?)
        }
    }
}
