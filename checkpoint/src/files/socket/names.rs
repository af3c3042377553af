//! The names of Unix sockets. A socket tells the path that it was bound to as it was spelled, wherever that file is now.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path};

use anyhow::{Context, Result};
use coppice_trace::{LogFailure, OsText, disk};
use rustix::fs::CWD;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::{chroot, fchdir};
use serde::{Deserialize, Serialize};

use crate::files::{deleted, named};
use crate::restore::RestoreHost;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Name {
    Abstract(Vec<u8>),
    /// The path that was given to `bind`, and where that file is now.
    Path {
        given: OsText,
        file: Option<OsText>,
    },
}

impl Name {
    /// The name in an address. For a path, `file` is left empty.
    pub fn of(address: &SocketAddrUnix) -> Option<Self> {
        match (address.abstract_name(), address.path_bytes()) {
            (Some(name), _) if !name.is_empty() => Some(Self::Abstract(name.to_vec())),
            (None, Some(path)) if !path.is_empty() => Some(Self::Path { given: OsText::from_bytes(path), file: None }),
            _ => None,
        }
    }

    pub fn spelling(&self) -> &[u8] {
        match self {
            Self::Abstract(name) => name,
            Self::Path { given, .. } => given.bytes(),
        }
    }

    pub fn bind(&self, socket: &OwnedFd, outside: &impl RestoreHost) -> Result<()> {
        match self {
            Self::Abstract(name) => Ok(net::bind(socket, &SocketAddrUnix::new_abstract_name(name)?)?),
            Self::Path { given, file: Some(file) } => bind_over(socket, given.path(), file.path()),
            Self::Path { file: None, .. } => self.bind_unreachable(socket, outside),
        }
    }

    /// Gives the socket this name, and leaves alone any file of that name.
    pub fn bind_unreachable(&self, socket: &OwnedFd, outside: &impl RestoreHost) -> Result<()> {
        match self {
            // Another socket may have the name by now.
            Self::Abstract(_) => {
                self.bind(socket, outside).or_debug("name a socket");
                Ok(())
            }
            Self::Path { given, .. } => {
                let (shadow, given) = (outside.shadow()?, spelled_downwards(given.path()));
                deleted::make_deleted(shadow, given, |_, _| bind_from(shadow, socket, given))
            }
        }
    }
}

/// The path itself, or just its last name if it goes up a folder.
fn spelled_downwards(path: &Path) -> &Path {
    let goes_up = path.components().any(|part| part == Component::ParentDir);
    path.file_name().filter(|_| goes_up).map_or(path, Path::new)
}

/// Binds with `base` for the working directory, and for the root too if the path starts there.
fn bind_from(base: BorrowedFd, socket: &OwnedFd, path: &Path) -> Result<()> {
    let root = File::open("/")?;
    let enter =
        |folder: BorrowedFd| fchdir(folder).and_then(|()| if path.is_absolute() { chroot(".") } else { Ok(()) });
    enter(base)?;
    let bound = SocketAddrUnix::new(path).and_then(|address| net::bind(socket, &address));
    enter(root.as_fd())?;
    bound.with_context(|| format!("binding {}", path.display()))
}

/// The layers hold the socket's file, which no socket is bound to. It is replaced by one that looks the same.
fn bind_over(socket: &OwnedFd, given: &Path, file: &Path) -> Result<()> {
    let folder = file.parent().context("a socket's path has no folder")?;
    let meta = disk::basic_meta(&rustix::fs::lstat(file)?);
    let is_in_place = given.is_absolute() && std::fs::canonicalize(given).is_ok_and(|path| path == file);
    named::keeping_times(folder, || {
        std::fs::remove_file(file)?;
        if is_in_place {
            net::bind(socket, &SocketAddrUnix::new(given)?).with_context(|| format!("binding {}", file.display()))?;
        } else {
            // It is bound in a folder of its own, where that spelling holds, and moved.
            let (folder, given) = (File::open(folder)?, spelled_downwards(given));
            deleted::in_new_folders(folder.as_fd(), ".coppice-socket/-".as_ref(), |base, _| {
                deleted::in_new_folders(base, given, |parent, name| {
                    bind_from(base, socket, given)?;
                    Ok(rustix::fs::renameat(parent, name, CWD, file)?)
                })
            })?;
        }
        Ok(disk::write_meta_at(CWD, file.as_os_str(), &meta, true)?)
    })
}
