//! Mounts a step's layers in prepared namespaces, and makes that the root. This runs in the sandbox's init.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use coppice_trace::{OsText, disk};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::mount::{MountFlags, OpenTreeFlags, UnmountFlags, mount, unmount};
use serde::{Deserialize, Serialize};

use crate::layout::{Area, Layout};
use crate::mounts::{self, attach, attach_read_only, copy_of, handle, mount_overlay, relative};
use crate::namespaces::{self, Folders, PreparedNamespaces};
use crate::{Overlay, ServiceRoots, Stack, services, shadow, sys};

/// Where a sandbox finds what the daemon hands it.
pub const CONTROL_FOLDER: &str = "/dev/coppice";

/// What root could otherwise use to change the host, whatever its capabilities.
const HOST_CONTROLS: [&str; 12] = [
    "sysrq-trigger",
    "irq",
    "bus",
    "fs",
    "acpi",
    "scsi",
    "driver",
    "asound",
    "mtrr",
    "pressure",
    "dynamic_debug",
    "latency_stats",
];

/// What an init needs in order to enter prepared namespaces, besides their descriptors.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    layout: Layout,
    folder: OsText,
    /// Topmost first.
    layers: Vec<OsText>,
    has_shadow: bool,
}

impl PreparedNamespaces {
    /// With `has_shadow`, the init also gets [`Entered::shadow`].
    pub fn entry(&self, stack: &Stack, has_shadow: bool) -> Entry {
        Entry {
            layout: Layout::clone(&self.layout),
            folder: self.folder.clone().into(),
            layers: stack.folders(),
            has_shadow,
        }
    }
}

/// The sandbox's `/proc/sys`, as it was before it was made read-only.
pub struct Settings(OwnedFd);

impl Settings {
    fn open(&self, name: &str, access: OFlags) -> Result<File> {
        Ok(rustix::fs::openat(&self.0, name, access | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn set(&self, name: &str, value: &str) -> Result<()> {
        self.open(name, OFlags::WRONLY)?.write_all(value.as_bytes()).with_context(|| format!("setting {name}"))
    }

    pub fn get(&self, name: &str) -> Result<String> {
        let mut value = String::new();
        self.open(name, OFlags::RDONLY)?.read_to_string(&mut value)?;
        Ok(value)
    }
}

/// Opens a path under `root`, following no link.
/// Steps are the sandbox's own work, so a path through one must not lead out of it.
pub(crate) fn inside(root: impl AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    rustix::fs::openat2(root, relative(path), OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve)
}

/// A protected path that a step lacks gets an empty folder to mount on, so that the branch can't make it. Returns
/// false where it couldn't anyway.
fn make_sure_of(root: impl AsFd + Copy, path: &Path) -> Result<bool> {
    let (Err(Errno::NOENT), Some(parent), Some(name)) = (inside(root, path), path.parent(), path.file_name()) else {
        return Ok(true);
    };
    match make_sure_of(root, parent)?
        .then(|| rustix::fs::mkdirat(inside(root, parent)?, name, Mode::from_raw_mode(0o755)))
    {
        None | Some(Err(Errno::ROFS)) => Ok(false),
        Some(made) => Ok(made.map(|()| true)?),
    }
}

/// What an init has once it has entered its namespaces.
pub struct Entered {
    pub settings: Settings,
    /// The layout as it was mounted.
    pub layout: Layout,
    /// The places in the entry's layout of the areas that weren't, as for [`PreparedNamespaces::leave_out`].
    pub left_out: Vec<usize>,
    /// Each comes before any that it stands on.
    pub overlays: Vec<Overlay>,
    /// The root of an empty filesystem that is mounted nowhere.
    pub shadow: Option<OwnedFd>,
    pub services: Option<ServiceRoots>,
}

/// Joins the namespaces, mounts the step, and makes that the root.
/// The caller must have one thread, and be the first process of a new pid namespace.
pub fn enter(entry: &Entry, namespaces: &[OwnedFd]) -> Result<Entered> {
    mounts::join(namespaces)?;
    let folders = Folders(entry.folder.path());
    let mut layers = entry.layers.iter().map(|layer| handle(layer.path())).collect::<Result<Vec<_>>>()?;
    if !entry.layout.skeleton.is_empty() {
        layers.push(handle(&folders.skeleton())?);
    }
    let own = [handle(&folders.upper(None))?, handle(&folders.work(None))?];
    mount_overlay(&folders.stage("own"), &layers, Some(own)).context("mounting the branch's files")?;
    layers.truncate(entry.layers.len());

    let own = handle(&folders.stage("own"))?;
    let mut assembly =
        Assembly { layout: &entry.layout, own, folders, layers, volumes: Vec::new(), overlays: Vec::new() };
    for (index, volume) in entry.layout.volumes.iter().enumerate() {
        let mounted = match assembly.mount_volume(index) {
            Err(_) if entry.layout.is_dispensable(index) => None,
            mounted => Some(mounted.with_context(|| format!("mounting {} in the sandbox", volume.path))?),
        };
        assembly.volumes.push(mounted);
    }
    let mut left_out = Vec::new();
    for (index, (path, _)) in entry.layout.areas.iter().enumerate() {
        if !assembly.mount_area(index).with_context(|| format!("mounting {path} in the sandbox"))? {
            left_out.push(index);
        }
    }
    let (layout, root) = (entry.layout.without(&left_out), handle(&assembly.folders.stage("root"))?);
    for path in &layout.bound {
        assembly.bind_file(&root, path.path()).with_context(|| format!("mounting {path} in the sandbox"))?;
    }

    let settings = Settings(inside(&root, Path::new("/proc/sys"))?);
    settings.set("net/ipv4/ip_unprivileged_port_start", "0")?;
    let controls = if rustix::process::geteuid().is_root() { &HOST_CONTROLS[..] } else { &[] };
    for path in controls.iter().chain(&["sys"]).map(|name| Path::new("/proc").join(name)) {
        match inside(&root, &path) {
            Err(Errno::NOENT) => {}
            found => attach_read_only(found?, inside(&root, &path)?)
                .with_context(|| format!("making {} read-only", path.display()))?,
        }
    }
    if layout.volume_mounts.iter().any(|mount| mount.is_of_project) {
        restrict_writes(&root, &layout)?;
    }
    let services = services::mount(&root, &assembly.own, &layout, &assembly.folders)?;
    restrict_writes(&root, &layout)?;
    let shadow = entry.has_shadow.then(|| shadow::mount(&assembly.folders)).transpose()?;

    rustix::process::fchdir(&root)?;
    rustix::process::pivot_root(".", ".").context("changing the root")?;
    unmount(".", UnmountFlags::DETACH).context("letting go of the host's mounts")?;
    std::env::set_current_dir("/")?;
    assembly.overlays.reverse();
    Ok(Entered { settings, layout, left_out, overlays: assembly.overlays, shadow, services })
}

fn restrict_writes(root: &OwnedFd, layout: &Layout) -> Result<()> {
    // What stays writable is copied while it still is.
    let copy = |path| copy_of(inside(root, path)?, OpenTreeFlags::AT_RECURSIVE);
    let rules: Vec<_> =
        layout.access.rules().map(|(path, is_read_only)| (path, (!is_read_only).then(|| copy(path)))).collect();
    for (path, writable) in rules {
        let kind = if writable.is_some() { "writable" } else { "read-only" };
        let apply = || match writable {
            Some(Err(error)) if error.downcast_ref() == Some(&Errno::NOENT) => Ok(()),
            Some(copy) => attach(copy?, inside(root, path)?),
            // Mount by mount, since /proc and the terminals must stay writable.
            None if path.parent().is_none() => {
                layout.captured_mounts().try_for_each(|point| Ok(sys::make_read_only(inside(root, point)?, false)?))
            }
            None if !make_sure_of(root, path)? => Ok(()),
            None => attach_read_only(inside(root, path)?, inside(root, path)?),
        };
        apply().with_context(|| format!("making {} {kind}", path.display()))?;
    }
    Ok(())
}

/// `None` where a step has deleted the path, or has put a file or a link on the way to it.
pub(crate) fn inside_if_there(root: impl AsFd, path: &Path) -> Result<Option<OwnedFd>> {
    match inside(root, path) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        found => Ok(Some(found?)),
    }
}

fn type_of(file: &OwnedFd) -> Result<FileType> {
    Ok(disk::file_type(&rustix::fs::fstat(file)?))
}

struct Assembly<'a> {
    layout: &'a Layout,
    folders: Folders<'a>,
    layers: Vec<OwnedFd>,
    own: OwnedFd,
    /// The root of each that could be mounted.
    volumes: Vec<Option<OwnedFd>>,
    overlays: Vec<Overlay>,
}

impl Assembly<'_> {
    /// Returns false if there is nothing to mount, or nowhere to mount it.
    fn mount_area(&self, index: usize) -> Result<bool> {
        let (path, area) = &self.layout.areas[index];
        let (path, prepared) = (path.path(), self.folders.prepared(index));
        let root = handle(&self.folders.stage("root"))?;
        match area {
            Area::Own => attach(copy_of(inside(&self.own, path)?, OpenTreeFlags::empty())?, inside(root, path)?)?,
            Area::Host(volume) => return self.mount_host(&root, path, *volume),
            Area::Hidden if !make_sure_of(&root, path)? => {}
            Area::Hidden => {
                let target = inside(root, path)?;
                let blank = prepared.join(if type_of(&target)?.is_dir() { "folder" } else { "file" });
                attach_read_only(handle(&blank)?, target)?;
            }
            Area::System => {
                if path == Path::new("/proc") {
                    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
                    mount("proc", &prepared, "proc", flags, None)?;
                }
                attach(handle(&prepared)?, inside(root, path)?)?;
            }
        }
        Ok(true)
    }

    fn mount_host(&self, root: &OwnedFd, path: &Path, index: usize) -> Result<bool> {
        let Some(volume) = &self.volumes[index] else { return Ok(false) };
        let part = Path::new("/").join(path.strip_prefix(&self.layout.volumes[index].path)?);
        match (inside_if_there(volume, &part)?, inside_if_there(root, path)?) {
            (Some(source), Some(target)) if type_of(&source)? == type_of(&target)? => {
                attach(copy_of(source, OpenTreeFlags::empty())?, target).map(|()| true)
            }
            _ if self.layout.is_part_of_volume(path) || self.layout.is_dispensable(index) => Ok(false),
            _ => bail!("the step has no folder there"),
        }
    }

    /// Only a regular file is ever bound, and that leads to no program of the host's.
    fn bind_file(&self, root: &OwnedFd, path: &Path) -> Result<()> {
        let is_covered = self.layers.iter().any(|layer| !matches!(inside(layer, path), Err(Errno::NOENT)));
        if let (Ok(source), Some(target)) = (inside(handle("/".as_ref())?, path), inside_if_there(root, path)?)
            && !is_covered
            && type_of(&source)?.is_file()
        {
            attach_read_only(source, target)?;
        }
        Ok(())
    }

    /// Mounts a volume, and returns its root.
    fn mount_volume(&mut self, index: usize) -> Result<OwnedFd> {
        let (volume, place) = (&self.layout.volumes[index], self.folders.volume(index));
        if !volume.is_writable || volume.holds_store {
            // This fails where nothing could be mounted ahead.
            self.overlays.extend(Some(Overlay::at(&place)?).filter(|_| !volume.is_copied));
        }
        if volume.is_writable {
            self.mount_writable(index)?;
            self.overlays.extend(Some(Overlay::at(&place)?).filter(|_| !volume.is_copied));
        }
        handle(&place)
    }

    fn mount_writable(&self, index: usize) -> Result<()> {
        let (volume, place) = (&self.layout.volumes[index], self.folders.volume(index));
        let (path, mut lower) = (volume.path.path(), Vec::new());
        for layer in &self.layers {
            match inside(layer, path) {
                Err(Errno::NOENT) => {}
                found => lower.push(found?),
            }
        }
        // An overlay's root looks like its upper folder, whatever lies below.
        let upper = disk::open_directory(CWD, self.folders.upper(Some(index)).as_os_str())?;
        let model = match lower.first().filter(|_| path.parent().is_some()) {
            Some(topmost) => disk::open_directory(topmost, ".".as_ref())?,
            None => disk::open_directory(CWD, self.folders.mask(path).as_os_str())?,
        };
        disk::write_meta(&upper, &disk::read_meta(&model, &rustix::fs::fstat(&model)?)?)?;
        match volume.holds_store {
            true => lower.push(handle(&place)?),
            false => lower.extend(namespaces::host_layers(&self.folders, volume)?),
        }
        mount_overlay(&place, &lower, Some([upper, handle(&self.folders.work(Some(index)))?]))
    }
}
