//! inotify instances and their watches.
//!
//! The kernel tells a watch's inode and not its path. The sandbox notes paths as watches are added, and a file that
//! has moved since is searched for.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::disk::path_to;
use coppice_trace::{OsText, codec};
use rustix::fs::FileType;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde::{Deserialize, Serialize};

use super::{Collector, FileIndex, Opened, named};
use crate::{obstacle, sys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watch {
    number: i32,
    path: OsText,
    mask: u32,
    /// A file or folder that is deleted and still in use, for which `path` is empty.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub deleted: Option<FileIndex>,
}

/// The watches of an instance. Call this once every other file is known.
pub fn capture(all: &Collector, index: usize) -> Result<Vec<Watch>> {
    let held = &all.held[index];
    // They can be neither peeked at nor put back.
    ensure!(rustix::io::ioctl_fionread(&held.fd)? == 0, obstacle::passing("had inotify events that it hadn't read"));
    let mut watches = Vec::new();
    for line in held.info.all("inotify wd") {
        let [number, "ino", inode, "sdev", device, "mask", mask, ..] = line.split([' ', ':']).collect::<Vec<_>>()[..]
        else {
            bail!("unexpected inotify watch: {line}");
        };
        let hex = |text| u64::from_str_radix(text, 16);
        let (device, inode) = (hex(device)?, hex(inode)?);
        // It is in the kernel's own encoding.
        let device = rustix::fs::makedev((device >> 20) as u32, device as u32 & 0xf_ffff);
        let is_it = |path: &Path| is_at(all, path, device, inode);
        let deleted = all
            .find_deleted(device, inode)
            .filter(|_| !all.around.observed.watched_paths(inode).iter().any(|path| is_it(path)));
        let path = if deleted.is_some() { Some(PathBuf::new()) } else { named::search(all, inode, is_it) };
        let path = path.ok_or_else(|| obstacle::held("an inotify watch on a file that has no name"))?;
        watches.push(Watch { number: hex(number)? as i32, path: path.into(), mask: hex(mask)? as u32, deleted });
    }
    watches.sort_by_key(|watch| watch.number);
    Ok(watches)
}

/// Each overlay numbers its folders from 1, so the inode alone won't do.
fn is_at(all: &Collector, path: &Path, device: u64, inode: u64) -> bool {
    let stat = |path: &Path| named::stat_inside(all.namespaces.root.as_fd(), path);
    // In an overlay only a folder shows the overlay's own device.
    let is_on_device = |path: &Path| stat(path).is_ok_and(|stat| stat.st_dev == device);
    stat(path).is_ok_and(|stat| {
        let is_file_there = !FileType::from_raw_mode(stat.st_mode).is_dir() && path.parent().is_some_and(is_on_device);
        stat.st_ino == inode && (stat.st_dev == device || is_file_there)
    })
}

pub fn create() -> Result<OwnedFd> {
    inotify::init(CreateFlags::CLOEXEC)
        .context("opening an inotify instance, of which fs.inotify.max_user_instances are allowed")
}

impl Watch {
    /// Adds the watch again. Call this after every other file is open, so that the restore itself makes no events.
    pub fn restore(&self, instance: &OwnedFd, opened: &Opened) -> Result<()> {
        sys::set_next_watch(instance, self.number)?;
        let (path, how) = match self.deleted.and_then(|file| opened.substitute(file)) {
            Some(file) => (path_to(file).into(), WatchFlags::empty()),
            None => (self.path.path().to_owned(), WatchFlags::DONT_FOLLOW),
        };
        let number = inotify::add_watch(instance, path, WatchFlags::from_bits_retain(self.mask) | how)
            .with_context(|| format!("watching {}", self.path))?;
        ensure!(number == self.number, "the watch on {} got another number", self.path);
        Ok(())
    }
}
