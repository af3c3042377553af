//! The host's own files behind an image.
//!
//! A zygote maps those whose pages a process has written, such as a library's data. Its forks then share these pages
//! as they share anonymous ones, where a mapping through each fork's own overlay would need a copy.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use coppice_trace::OsText;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use serde::{Deserialize, Serialize};

use crate::files::{FileIndex, Files, rights};
use crate::memory::Maps;

/// Size, and modification time in seconds and nanoseconds.
pub type Stamp = (i64, i64, u64);

/// A stamp with the inode number and change time, which no program can set back.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub stamp: Stamp,
    inode: u64,
    changed: (i64, u64),
}

impl Version {
    pub fn of(stat: &rustix::fs::Stat) -> Self {
        let (stamp, changed) = ((stat.st_size, stat.st_mtime, stat.st_mtime_nsec), (stat.st_ctime, stat.st_ctime_nsec));
        Self { stamp, inode: stat.st_ino, changed }
    }

    pub fn at(path: &OsText) -> Option<Self> {
        rustix::fs::lstat(path.path()).ok().as_ref().map(Self::of)
    }
}

/// A host file that is as the step had it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostMapping {
    pub path: OsText,
    pub version: Version,
}

/// What the host had at each path of an image's backups when it was loaded.
pub struct HostFiles(Vec<(FileIndex, OsText, Stamp, Option<Version>)>);

impl HostFiles {
    pub fn behind(files: &Files) -> Self {
        Self(files.backups().map(|(index, path, stamp)| (index, path.clone(), stamp, Version::at(path))).collect())
    }

    pub fn are_unchanged(&self) -> bool {
        self.0.iter().all(|(_, path, _, version)| Version::at(path) == *version)
    }

    pub fn mapping_of(&self, file: FileIndex) -> Option<HostMapping> {
        let (_, path, stamp, version) = self.0.iter().find(|(index, ..)| *index == file)?;
        let host_mapping =
            HostMapping { path: path.clone(), version: version.filter(|version| version.stamp == *stamp)? };
        // An image from elsewhere could name a hidden file by a roundabout path.
        let is_direct = !path.path().components().any(|part| part == std::path::Component::ParentDir);
        (is_direct && host_mapping.open().is_ok()).then_some(host_mapping)
    }
}

impl HostMapping {
    pub fn open(&self) -> Result<OwnedFd> {
        let flags = OFlags::CLOEXEC | OFlags::NONBLOCK;
        let (path, resolve) = (self.path.path(), ResolveFlags::NO_SYMLINKS);
        let open = || Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), resolve)?);
        let file = rights::open_as_branch(path, flags, open).with_context(|| format!("opening {}", self.path))?;
        ensure!(Version::of(&rustix::fs::fstat(&file)?) == self.version, "{} changed just now", self.path);
        Ok(file)
    }

    /// Says what the kernel would, had the file been mapped through the sandbox that has since replaced it.
    pub fn mark_deleted(&self, maps: &mut Maps) {
        for mapping in maps.0.iter_mut().filter(|each| each.inode == self.version.inode && each.name == self.path) {
            mapping.name = OsText::from_bytes([self.path.bytes(), b" (deleted)"].concat());
        }
    }
}
