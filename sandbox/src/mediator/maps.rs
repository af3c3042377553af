//! Keeps read-only shared maps seeing later writes.
//!
//! Overlayfs maps the file that a descriptor was opened on, which may be in a lower layer, and writes go to a copy.
//! Copying at the map would make every reader pay for a write that seldom comes. So the map is only noted, and is made
//! again just before its file is first changed.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::fs::{Access, AtFlags, CWD, OFlags, Stat};

use super::identity::Identity;
use super::links::{Links, copy_up};
use super::uppers::{Layer, Uppers};
use super::{Caller, Reason, Reply};

#[derive(Default)]
pub struct SharedMaps {
    /// The lower files that may be mapped.
    mapped: Arc<Mutex<HashSet<Identity>>>,
    /// The files that a call was let through to change. It may still be copying them up.
    changed: HashSet<Identity>,
    /// The same by path, for files that had several names, since those get new numbers when they are copied up.
    changed_links: HashSet<PathBuf>,
}

/// A file that has just been copied up, and whose maps still show the lower one.
pub struct StaleMaps {
    pub path: PathBuf,
    /// None if other names of the lower file may be mapped.
    identity: Option<Identity>,
    mapped: Arc<Mutex<HashSet<Identity>>>,
}

impl StaleMaps {
    /// Notes that the maps show the copy. Until then, each call that would change the file is referred.
    pub fn note_renewed(&self) {
        if let Some(identity) = &self.identity {
            self.mapped.lock().remove(identity);
        }
    }
}

impl SharedMaps {
    /// Answers an `mmap` of a file that is open for reading alone. A restore's descriptors are all new.
    pub fn answer(
        &mut self,
        caller: &Caller,
        file: &OwnedFd,
        (uppers, links): (&Uppers, &mut Links),
        is_restoring: bool,
    ) -> Result<Reply> {
        let (stat, path) = (rustix::fs::fstat(file)?, caller.context.path_of(file)?);
        let is_file = coppice_trace::disk::file_type(&stat).is_file();
        if !is_file || stat.st_nlink == 0 || !path.is_absolute() {
            return Ok(Reply::GoOn);
        }
        let identity = (stat.st_dev, stat.st_ino);
        let may_be_stale = match uppers.layer_of(&path)? {
            None => false,
            // A map is made again by its path, which the writer may not have.
            Some(Layer::Lower) if uppers.shared(&path).is_some_and(|stored| copy_up(&stored).is_ok()) => true,
            // A write through another name would put a new file in this one's place.
            Some(Layer::Lower) if !is_restoring && stat.st_nlink > 1 && links.has(&path) => {
                links.join(&path);
                true
            }
            Some(Layer::Lower) if !is_restoring && self.changed.contains(&identity) => copy_up(&path).is_ok(),
            Some(Layer::Lower) => {
                self.mapped.lock().insert(identity);
                false
            }
            Some(Layer::CopiedUp) => true,
            Some(Layer::Upper) => links.has(&path) || self.changed_links.contains(&path),
        };
        Ok(if may_be_stale && !is_restoring { Reply::Refer(Reason::Mapping) } else { Reply::GoOn })
    }

    /// Hears of a call that is about to change a file, and returns what has to be done first.
    pub fn before_change(&mut self, caller: &Caller, file: &OwnedFd, stat: &Stat) -> Result<Option<Reason>> {
        let identity = (stat.st_dev, stat.st_ino);
        if stat.st_nlink > 1 {
            self.changed_links.insert(caller.context.path_of(file)?);
        }
        if !self.mapped.lock().contains(&identity) {
            self.changed.insert(identity);
            return Ok(None);
        }
        let path = caller.context.path_of(file)?;
        let may_write = |path: &str| {
            caller.with_its_rights(&caller.status()?, || {
                rustix::fs::accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
            })
        };
        if caller.is_opening() && !caller.context.by_path(file, may_write)?? {
            return Ok(None);
        }
        copy_up(&path)?;
        let now = path.symlink_metadata()?;
        let identity = Some(identity).filter(|identity| *identity == (now.dev(), now.ino()));
        Ok(Some(Reason::Changing(StaleMaps { path, identity, mapped: self.mapped.clone() })))
    }
}

pub fn is_read_only(file: &OwnedFd) -> Result<bool> {
    Ok(rustix::fs::fcntl_getfl(file)? & OFlags::ACCMODE == OFlags::RDONLY)
}
