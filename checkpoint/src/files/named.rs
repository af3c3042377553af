//! Files that are opened again by their path.
//!
//! The host's files aren't versioned, so one that a process holds is stored with the step, and that copy
//! stands in if the host's has changed by the time of a restore.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_trace::{Content, OsText, SERVICES_FOLDER, Writer, disk};
use parking_lot::Mutex;
use rustix::fs::{Dir, FileType, Mode, OFlags, ResolveFlags};
use serde::{Deserialize, Serialize};

use super::nameless::Nameless;
use super::{Collector, FileIndex, Files, deferred};
use crate::capture::CaptureContext;
use crate::host_mappings::{HostMapping, Stamp, Version};
use crate::obstacle;
use crate::restore::RestoreHost;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Named {
    pub path: OsText,
    pub is_mapped_shared: bool,
    backup: Option<(Stamp, Content)>,
}

/// Host files that were stored already, so that a step needn't read its libraries again.
#[derive(Default)]
pub struct Backups(Mutex<HashMap<OsText, (Version, Content)>>);

impl Backups {
    /// Call this before objects are removed from the store.
    pub fn retain(&self, is_kept: impl Fn(Content) -> bool) {
        self.0.lock().retain(|_, (_, content)| is_kept(*content));
    }
}

/// Opens a path of the sandbox from outside. A link that the sandbox has put on the way would lead to the host's files.
pub fn open_inside(root: BorrowedFd, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    let open = |root: BorrowedFd, path: &Path| {
        rustix::fs::openat2(root, path, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty(), resolve)
    };
    match path.strip_prefix(SERVICES_FOLDER).ok().and_then(|rest| Some((services_under(root)?, rest))) {
        Some((services, rest)) => open(services.as_fd(), &Path::new("/").join(rest)),
        None => open(root, path),
    }
}

/// The status of what is at a path of the sandbox, found as [`open_inside`] finds it.
pub fn stat_inside(root: BorrowedFd, path: &Path) -> rustix::io::Result<rustix::fs::Stat> {
    open_inside(root, path, OFlags::PATH).and_then(rustix::fs::fstat)
}

/// The name that a file had, if the kernel's name for it has the mark of a deleted file.
pub fn before_deletion(name: &[u8]) -> Option<&[u8]> {
    name.strip_suffix(b" (deleted)")
}

/// The folder of a sandbox's services, whose path is a link to a descriptor of init's.
fn services_under(root: BorrowedFd) -> Option<OwnedFd> {
    let (flags, resolve) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS);
    let link = rustix::fs::openat2(root, SERVICES_FOLDER, flags | OFlags::NOFOLLOW, Mode::empty(), resolve).ok()?;
    let target = rustix::fs::readlinkat(link, "", Vec::new()).ok()?;
    let number: u32 = target.to_str().ok()?.strip_prefix("/proc/1/fd/")?.parse().ok()?;
    let folder =
        rustix::fs::openat(root, format!("proc/1/fd/{number}"), flags | OFlags::DIRECTORY, Mode::empty()).ok()?;
    // In a sandbox without services, a program could have made such a link.
    (rustix::fs::fstat(&folder).ok()?.st_dev == rustix::fs::fstat(root).ok()?.st_dev).then_some(folder)
}

/// Where a descriptor leads. Each service has the one `/proc` in its root too, and a file there goes by its usual path.
pub fn target_of(link: &str) -> std::io::Result<PathBuf> {
    let target = std::fs::read_link(link)?;
    let in_root =
        target.strip_prefix(SERVICES_FOLDER).map(|rest| Path::new("/").join(PathBuf::from_iter(rest.iter().skip(2))));
    Ok(in_root.ok().filter(|path| path.starts_with("/proc")).unwrap_or(target))
}

/// The path under `root` of the file that the kernel calls `name`, if it still has one.
pub fn current_path(root: BorrowedFd, name: &OsText, inode: u64) -> Option<OsText> {
    let Some(former) = before_deletion(name.bytes()) else {
        return Some(name.clone()).filter(|name| name.path().is_absolute());
    };
    if former.starts_with(b"/memfd:") || former == b"/dev/zero" {
        return None;
    }
    // It may really be called that, or have another name beside the deleted one, as `sem_open` leaves it.
    let folder = Path::new(OsStr::from_bytes(former)).parent()?;
    let entries = rustix::fs::Dir::new(open_inside(root, folder, OFlags::DIRECTORY).ok()?).ok()?;
    let found = entries
        .flatten()
        .find(|entry| entry.ino() == inode && !matches!(entry.file_name().to_bytes(), b"." | b".."))?;
    Some(folder.join(OsStr::from_bytes(found.file_name().to_bytes())).into())
}

/// Looks through the sandbox's own folders for a file that has moved, and notes where it is for the next time.
pub fn search(all: &Collector, inode: u64, is_it: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    if let Some(noted) = all.around.observed.watched_paths(inode).into_iter().find(|path| is_it(path)) {
        return Some(noted);
    }
    let mut folders = [all.around.versioned, &[SERVICES_FOLDER.into()]].concat();
    while let Some(folder) = folders.pop() {
        let entries = open_inside(all.namespaces.root.as_fd(), &folder, OFlags::DIRECTORY).and_then(Dir::new);
        let entries = entries.into_iter().flatten().flatten();
        for entry in entries.filter(|entry| !matches!(entry.file_name().to_bytes(), b"." | b"..")) {
            let path = folder.join(OsText::from_bytes(entry.file_name().to_bytes()));
            if is_it(&path) {
                all.around.observed.note_watched(inode, path.clone());
                return Some(path);
            }
            folders.extend((entry.file_type() == FileType::Directory).then_some(path));
        }
    }
    None
}

impl Files {
    /// The host's files that were stored with the step.
    pub fn backups(&self) -> impl Iterator<Item = (FileIndex, &OsText, Stamp)> {
        self.files.iter().enumerate().filter_map(|(index, file)| match file {
            super::File::Named(Named { path, backup: Some((stamp, _)), .. }) => Some((FileIndex(index), path, *stamp)),
            _ => None,
        })
    }
}

impl HostMapping {
    /// Whether the sandbox with this root still has the file at its path.
    pub fn is_still_inside(&self, root: BorrowedFd) -> bool {
        let stat = stat_inside(root, self.path.path());
        stat.is_ok_and(|stat| Version::of(&stat).stamp == self.version.stamp)
    }
}

impl Named {
    pub fn new(path: OsText) -> Self {
        Self { path, is_mapped_shared: false, backup: None }
    }

    pub fn content(&self) -> Option<Content> {
        self.backup.map(|(_, content)| content)
    }

    pub fn backed_up(self, root: BorrowedFd, around: &CaptureContext, writer: &mut Writer) -> Result<Self> {
        let path = self.path.path();
        let is_versioned = around.versioned.iter().any(|folder| path.starts_with(folder));
        if let Some((pid, _)) = deferred::subject_of(path) {
            let is_alive = disk::stat(root, OsStr::new(&format!("proc/{pid}")))?.is_some();
            ensure!(is_alive, obstacle::passing(format!("held {}, of a process that has ended", self.path)));
        }
        if is_versioned || ["/proc", "/sys", "/dev"].iter().any(|folder| path.starts_with(folder)) {
            return Ok(self);
        }
        let stat = stat_inside(root, path).with_context(|| format!("{} is gone from the host", self.path))?;
        if disk::file_type(&stat) != FileType::RegularFile {
            return Ok(self);
        }
        let version = Version::of(&stat);
        let known =
            around.backups.0.lock().get(&self.path).filter(|(known, _)| *known == version).map(|(_, content)| *content);
        let content = match known {
            // The step that stored it may have failed, or not be committed yet.
            Some(content) if writer.contains(content.id)? => content,
            _ => {
                let file = open_inside(root, path, OFlags::NONBLOCK)
                    .map(File::from)
                    .with_context(|| format!("reading {}", self.path))?;
                let content = Content::store_file(writer, &file, stat.st_size as u64, None)?;
                around.backups.0.lock().insert(self.path.clone(), (version, content));
                content
            }
        };
        Ok(Self { backup: Some((version.stamp, content)), ..self })
    }

    /// Returns a substitute if the file at the path is no longer the one that was held.
    pub fn prepare(&self, outside: &mut impl RestoreHost) -> Result<Option<OwnedFd>> {
        if let Some((recorded, content)) = self.backup
            && Version::at(&self.path).map(|version| version.stamp) != Some(recorded)
        {
            return Nameless::standing_in_for(&self.path, content).restore(outside).map(Some);
        }
        Ok(None)
    }
}

/// Does something in a folder without its modification time showing it.
pub fn keeping_times<T>(folder: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let modified = std::fs::metadata(folder)?.modified()?;
    let result = work()?;
    File::open(folder)?.set_modified(modified)?;
    Ok(result)
}
