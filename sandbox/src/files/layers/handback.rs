//! Keeps a store removable by its owner.
//!
//! Outside the daemon's user namespace, nobody but root can empty a folder that belongs to a subordinate id. So a daemon
//! that stops hands each such folder of a layer back to its user, and the next one to use the layer undoes that.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::Result;
use coppice_trace::codec::{self, Encoding, Format};
use coppice_trace::{IdMap, IdRange, LogFailure, Meta, OsText, disk};
use rustix::fs::{FileType, Gid, Mode, OFlags, ResolveFlags, Uid};
use serde::{Deserialize, Serialize};

use super::Layers;

/// The file beside a layer's label that lists them. A label is read too often to hold so long a list.
const LIST: &str = "closed";

/// The folders of a layer that its user couldn't empty, as they are to be while it is in use.
#[derive(Default, Serialize, Deserialize)]
pub struct ClosedFolders {
    folders: Vec<(OsText, Meta)>,
}

impl Format for ClosedFolders {
    const NAME: &'static str = "closed folders";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Json;
}

impl ClosedFolders {
    pub fn note(&mut self, path: &Path, meta: &Meta, ids: IdMap) {
        // A group counts too, or a daemon with another range would have no capability over the folder.
        if ids.range().is_some() && (meta.uid != 0 || meta.gid != 0 || meta.mode & 0o700 != 0o700) {
            self.folders.push((path.into(), meta.clone()));
        }
    }

    pub fn save(&self, layer: &Path) -> Result<()> {
        Ok(fs::write(layer.join(LIST), codec::encode(self))?)
    }

    fn each(layer: &Path, mut work: impl FnMut(OwnedFd, &Meta) -> Result<()>) -> Result<()> {
        let (Self { folders }, root) = (codec::decode(&fs::read(layer.join(LIST))?)?, File::open(layer.join("files"))?);
        for (path, meta) in &folders {
            let (path, flags) = (crate::mounts::relative(path.path()), OFlags::DIRECTORY | OFlags::CLOEXEC);
            let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
            work(rustix::fs::openat2(&root, path, flags, Mode::empty(), resolve)?, meta)?;
        }
        Ok(())
    }

    /// Gives them their owners again.
    pub fn restore(layer: &Path, ids: IdMap) -> Result<()> {
        Self::each(layer, |folder, meta| Ok(disk::write_meta_for(ids, folder, meta)?))
    }
}

fn open_to_user(folder: impl AsFd, range: IdRange) -> Result<()> {
    rustix::fs::fchown(&folder, Some(Uid::from_raw(range.uids.own)), Some(Gid::from_raw(range.gids.own)))?;
    Ok(rustix::fs::fchmod(&folder, Mode::RWXU)?)
}

fn open_all_to_user(folder: OwnedFd, range: IdRange) -> Result<()> {
    open_to_user(&folder, range)?;
    for name in disk::names(&folder)? {
        if disk::stat(&folder, &name)?.is_some_and(|stat| disk::file_type(&stat) == FileType::Directory) {
            open_all_to_user(disk::open_directory(&folder, &name)?, range)?;
        }
    }
    Ok(())
}

impl Layers {
    /// Hands the closed folders of every layer back to the user. No sandbox may use a layer afterwards.
    pub fn hand_back(&self) -> Result<()> {
        let Some(range) = IdRange::current() else { return Ok(()) };
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            entries => entries?,
        };
        for layer in entries.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()) {
            if layer.join("label").exists() && !layer.join(LIST).exists() {
                continue;
            }
            // A draft has no list, and nor has what is left of a store that is being deleted.
            ClosedFolders::each(&layer, |folder, _| open_to_user(folder, range))
                .or_else(|_| open_all_to_user(File::open(&layer)?.into(), range))
                .or_warn(&format!("hand back {}", layer.display()));
        }
        Ok(())
    }
}
