//! Folders that are held: as a working directory, or open and perhaps half read.

use std::collections::HashSet;
use std::os::fd::{OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::SeekFrom;

use super::locks::{self, Lock};
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::proc::{self, Fields};
use crate::script::Call;
use crate::sys;

/// The entries that are still to come, as `getdents64` gives them.
///
/// A position means nothing in a fork, whose layers list the folder in another order.
pub fn unread_entries(folder: &OwnedFd, position: u64) -> Result<Vec<u8>> {
    let entries = sys::read_entries(folder);
    rustix::fs::seek(folder, SeekFrom::Start(position))?;
    Ok(entries?)
}

/// What one process holds of some folders and all that is under them, by the paths that it would use.
#[derive(Default)]
pub struct HeldFolders {
    directory: Option<PathBuf>,
    open: Vec<OpenFolder>,
}

struct OpenFolder {
    number: RawFd,
    path: PathBuf,
    flags: i32,
    /// Whether it has been read to its end.
    is_read: bool,
    locks: Vec<Lock>,
}

impl HeldFolders {
    /// Fails if opening one again would lose something.
    pub fn under(pid: i32, folders: &[PathBuf]) -> Result<Self> {
        let root = std::fs::read_link(format!("/proc/{pid}/root"))?;
        let held = |name: &str| {
            let link = PathBuf::from(format!("/proc/{pid}/{name}"));
            let path = link.read_link()?;
            if !folders.iter().any(|folder| path.starts_with(folder)) || !link.is_dir() {
                return Ok(None);
            }
            anyhow::Ok(Some(Path::new("/").join(path.strip_prefix(&root).context("a folder is outside its root")?)))
        };
        let mut open = Vec::new();
        for number in proc::numbers_in(&format!("/proc/{pid}/fd"))? {
            let Some(path) = held(&format!("fd/{number}"))? else { continue };
            let info = Fields::read(&format!("/proc/{pid}/fdinfo/{number}"))?;
            let position = info.number("pos")?;
            let is_half_read = position != 0 && !unread_entries(&super::borrow(pid, number)?, position)?.is_empty();
            ensure!(!is_half_read, "{} is being read", path.display());
            let (flags, locks) = (info.radix("flags", 8)? as i32, locks::capture(&info)?);
            open.push(OpenFolder { number, path, flags, is_read: position != 0, locks });
        }
        Ok(Self { directory: held("cwd")?, open })
    }

    /// Fails if several descriptors share an exclusive lock, since each is opened again by itself.
    pub fn check_locks(all: &[Self]) -> Result<()> {
        let mut locked = HashSet::new();
        for folder in all.iter().flat_map(|held| &held.open) {
            let is_shared = folder.locks.iter().any(Lock::is_exclusive) && !locked.insert(&folder.path);
            ensure!(!is_shared, "{} is locked", folder.path.display());
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.directory.is_none() && self.open.is_empty()
    }

    pub fn open_again(&self, site: &Site, tasks: &mut [Task]) -> Result<()> {
        let mut call = |path: &Path, make: &dyn Fn(u64) -> Call| -> Result<u64> {
            let mut batch = Batch::new(site);
            let path = batch.script().bytes(&[path.as_os_str().as_encoded_bytes(), &[0]].concat());
            let ticket = batch.on_thread(0).call(make(path));
            batch.run(tasks)?;
            Ok(batch.result(ticket)?)
        };
        self.directory.iter().try_for_each(|path| call(path, &|path| Call::new(libc::SYS_chdir, [path])).map(drop))?;
        let mut placing = Batch::new(site);
        for OpenFolder { number, path, flags, locks, .. } in &self.open {
            let new = call(path, &|path| Call::new(libc::SYS_openat, [libc::AT_FDCWD as u64, path, *flags as u64]))?;
            placing
                .on_thread(0)
                .call(Call::new(libc::SYS_dup3, [new, *number as u64, (flags & libc::O_CLOEXEC) as u64]));
            placing.call(Call::new(libc::SYS_close, [new]));
            for lock in locks {
                let call = lock.restore(*number, placing.script());
                placing.call(call);
            }
        }
        placing.run(tasks)?;
        for folder in self.open.iter().filter(|folder| folder.is_read) {
            sys::read_entries(&super::borrow(tasks[0].tracee.0, folder.number)?)?;
        }
        Ok(())
    }
}
