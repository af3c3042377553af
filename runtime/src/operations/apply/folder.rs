//! The real project folder, looked into without ever following a symbolic link.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use coppice_trace::{Kind, Node, OsText, Store, disk};
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

/// Set-id bits are neither written nor compared.
pub const PERMISSIONS: u32 = 0o777;

pub struct Folder(pub OwnedFd);

pub enum Found {
    /// The way to the path is missing, or leads through something that isn't a folder.
    NoParent,
    Nothing,
    Something(Stat),
}

impl Found {
    pub fn mode(&self) -> Option<u32> {
        if let Self::Something(stat) = self { Some(stat.st_mode) } else { None }
    }

    pub fn is_folder(&self) -> bool {
        self.mode().is_some_and(|mode| FileType::from_raw_mode(mode).is_dir())
    }
}

fn open_folder(start: impl std::os::fd::AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    rustix::fs::openat2(start, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

impl Folder {
    pub fn open(project: &Path) -> Result<Self> {
        Ok(Self(open_folder(CWD, project)?))
    }

    pub fn folder(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        open_folder(&self.0, path)
    }

    /// The folder that holds `path`, and the name in it.
    pub fn parent<'a>(&self, path: &'a Path) -> rustix::io::Result<(OwnedFd, &'a OsStr)> {
        Ok((self.folder(path.parent().ok_or(Errno::INVAL)?)?, path.file_name().ok_or(Errno::INVAL)?))
    }

    pub fn look(&self, path: &Path) -> Result<Found> {
        match self.parent(path).and_then(|(parent, name)| disk::stat(parent, name)) {
            Ok(found) => Ok(found.map_or(Found::Nothing, Found::Something)),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(Found::NoParent),
            Err(errno) => Err(errno).with_context(|| format!("looking at {}", path.display())),
        }
    }

    pub fn names(&self, path: &Path) -> Result<Vec<OsText>> {
        self.folder(path).and_then(disk::names).with_context(|| format!("listing {}", path.display()))
    }

    /// Whether what was found at `path` is `node`.
    pub fn holds(&self, store: &Store, path: &Path, found: &Found, node: Option<&Node>) -> Result<bool> {
        let (Some(mode), Some(node)) = (found.mode(), node) else {
            return Ok(found.mode().is_none() && node.is_none());
        };
        if (mode ^ node.st_mode()) & (libc::S_IFMT | PERMISSIONS) != 0 {
            return Ok(false);
        }
        let compare = || -> Result<bool> {
            let (parent, name) = self.parent(path)?;
            Ok(match &node.kind {
                Kind::File { content, .. } => content.matches(store, &disk::open_file(parent, name)?)?,
                Kind::Symlink(target) => rustix::fs::readlinkat(parent, name, Vec::new())?.as_bytes() == target.bytes(),
                _ => true,
            })
        };
        compare().with_context(|| format!("reading {}", path.display()))
    }
}
