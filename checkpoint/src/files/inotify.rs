//! inotify instances and their watches.
//!
//! The kernel tells a watch's inode and not its path. The sandbox notes paths as watches are added, and a file that
//! has moved since is searched for.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::OsText;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{Dir, FileType, OFlags};
use serde::{Deserialize, Serialize};

use super::{Collector, named};
use crate::{obstacle, sys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watch {
    number: i32,
    path: OsText,
    mask: u32,
}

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
        let path = path_of(all, hex(device)?, hex(inode)?)
            .ok_or_else(|| obstacle::held("an inotify watch on a file that has no name"))?;
        watches.push(Watch { number: hex(number)? as i32, path: path.into(), mask: hex(mask)? as u32 });
    }
    watches.sort_by_key(|watch| watch.number);
    Ok(watches)
}

/// `device` is in the kernel's own encoding. Each overlay numbers its folders from 1, so the inode alone won't do.
fn path_of(all: &Collector, device: u64, inode: u64) -> Option<PathBuf> {
    let device = rustix::fs::makedev((device >> 20) as u32, device as u32 & 0xf_ffff);
    let stat =
        |path: &Path| named::open_inside(all.namespaces.root.as_fd(), path, OFlags::PATH).and_then(rustix::fs::fstat);
    let is_it = |path: &Path| {
        // In an overlay only a folder shows the overlay's own device.
        let is_on_device = |path: &Path| stat(path).is_ok_and(|stat| stat.st_dev == device);
        stat(path).is_ok_and(|stat| {
            let is_file_there =
                !FileType::from_raw_mode(stat.st_mode).is_dir() && path.parent().is_some_and(is_on_device);
            stat.st_ino == inode && (stat.st_dev == device || is_file_there)
        })
    };
    let noted = all.around.observed.watched_paths(inode).into_iter().find(|path| is_it(path));
    noted.or_else(|| {
        let mut folders = all.around.versioned.to_vec();
        while let Some(folder) = folders.pop() {
            let entries =
                named::open_inside(all.namespaces.root.as_fd(), &folder, OFlags::DIRECTORY).and_then(Dir::new);
            for entry in entries
                .into_iter()
                .flatten()
                .flatten()
                .filter(|entry| !matches!(entry.file_name().to_bytes(), b"." | b".."))
            {
                let path = folder.join(OsText::from_bytes(entry.file_name().to_bytes()));
                if is_it(&path) {
                    all.around.observed.note_watched(inode, path.clone());
                    return Some(path);
                }
                folders.extend((entry.file_type() == FileType::Directory).then_some(path));
            }
        }
        None
    })
}

pub fn create() -> Result<OwnedFd> {
    inotify::init(CreateFlags::CLOEXEC)
        .context("opening an inotify instance, of which fs.inotify.max_user_instances are allowed")
}

impl Watch {
    /// After every other file is open, so that the restore itself makes no events.
    pub fn restore(&self, instance: &OwnedFd) -> Result<()> {
        sys::set_next_watch(instance, self.number)?;
        let flags = WatchFlags::from_bits_retain(self.mask) | WatchFlags::DONT_FOLLOW;
        let number =
            inotify::add_watch(instance, self.path.path(), flags).with_context(|| format!("watching {}", self.path))?;
        ensure!(number == self.number, "the watch on {} got another number", self.path);
        Ok(())
    }
}
