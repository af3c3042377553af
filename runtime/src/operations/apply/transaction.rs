//! Changes the project folder wholly or not at all.
//!
//! New files are written to a staging folder first, so the changes themselves are renames, each of which can be
//! undone. If the daemon is killed half-way, every file is either old or new, and applying again finishes the job.

use std::ffi::OsStr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use coppice_trace::{Meta, Node, Store, disk};
use rustix::fs::{self, AtFlags, FileType, Mode};

use super::folder::{Folder, PERMISSIONS};
use crate::runtime::{Caller, progress};

pub struct Edit {
    /// Relative to the project.
    pub path: PathBuf,
    pub old_mode: Option<u32>,
    pub new: Option<Node>,
}

impl Edit {
    fn was_a_folder(&self) -> bool {
        self.old_mode.is_some_and(|mode| FileType::from_raw_mode(mode).is_dir())
    }

    fn makes_a_folder(&self) -> bool {
        self.new.as_ref().is_some_and(|new| new.entries().is_some())
    }

    pub fn removes_a_folder(&self) -> bool {
        self.was_a_folder() && !self.makes_a_folder()
    }
}

enum Undo {
    /// Bring back what is in the staging folder under this name.
    Restore(String),
    Remove(AtFlags),
    SetMode(u32),
}

/// `edits` has parents before their children. `record` runs last, and its failure undoes everything too.
pub fn carry_out(
    store: &Store,
    folder: &Folder,
    edits: &[Edit],
    caller: &dyn Caller,
    record: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if edits.is_empty() {
        return record();
    }
    let name = format!(".coppice-apply-{:x}", jiff::Timestamp::now().as_nanosecond());
    fs::mkdirat(&folder.0, &name, Mode::RWXU).context("writing to the project folder")?;
    let mut transaction =
        Transaction { folder, staging: disk::open_directory(&folder.0, OsStr::new(&name))?, done: Vec::new() };
    let outcome =
        transaction.stage(store, edits, caller).and_then(|()| transaction.swap(edits)).and_then(|()| record());
    if outcome.is_err() {
        transaction.undo().with_context(|| format!("undoing it failed too, and the former files are in {name}"))?;
    }
    let _ = std::fs::remove_dir_all(format!("/proc/self/fd/{}/{name}", folder.0.as_raw_fd()));
    outcome
}

struct Transaction<'a> {
    folder: &'a Folder,
    staging: OwnedFd,
    done: Vec<(&'a Edit, Undo)>,
}

impl<'a> Transaction<'a> {
    fn stage(&self, store: &Store, edits: &[Edit], caller: &dyn Caller) -> Result<()> {
        let (mut progress, now) = (progress(caller, "writing files"), jiff::Timestamp::now());
        for (index, edit) in edits.iter().enumerate() {
            if let Some(new) = edit.new.as_ref().filter(|_| !edit.makes_a_folder()) {
                // With the present time, or a build tool would take its older outputs for current.
                let mtime = (now.as_second(), now.subsec_nanosecond() as u32);
                let xattrs =
                    new.meta.xattrs.iter().filter(|(name, _)| name.bytes().starts_with(b"user.")).cloned().collect();
                let node = Node {
                    meta: Meta { mode: new.meta.mode & PERMISSIONS, mtime, xattrs, ..new.meta },
                    kind: new.kind.clone(),
                };
                let name = format!("new-{index}");
                disk::create(store, self.staging.as_fd(), OsStr::new(&name), &node)
                    .map_err(|error| error.at(&edit.path))?;
            }
            progress(index as u64, Some(edits.len() as u64));
        }
        Ok(())
    }

    fn swap(&mut self, edits: &'a [Edit]) -> Result<()> {
        let about = |edit: &Edit| format!("writing {}", edit.path.display());
        for (index, edit) in edits.iter().enumerate().rev() {
            self.set_aside(index, edit).with_context(|| about(edit))?;
        }
        for (index, edit) in edits.iter().enumerate() {
            self.put(index, edit).with_context(|| about(edit))?;
        }
        // Last, since a folder's mode may forbid writing in it.
        for (edit, new) in
            edits.iter().rev().filter(|edit| edit.makes_a_folder()).filter_map(|edit| Some((edit, edit.new.as_ref()?)))
        {
            let folder = self.folder.folder(&edit.path).with_context(|| about(edit))?;
            let former = fs::fstat(&folder)?.st_mode;
            fs::fchmod(&folder, Mode::from_raw_mode(new.meta.mode & PERMISSIONS | former & 0o7000))
                .with_context(|| about(edit))?;
            self.done.push((edit, Undo::SetMode(former)));
        }
        Ok(())
    }

    fn set_aside(&mut self, index: usize, edit: &'a Edit) -> Result<()> {
        if edit.old_mode.is_none() || (edit.was_a_folder() && edit.makes_a_folder()) {
            return Ok(());
        }
        let ((parent, name), aside) = (self.folder.parent(&edit.path)?, format!("old-{index}"));
        // A file that is to be replaced keeps its name meanwhile, where the filesystem allows.
        let stays = edit.new.is_some() && !edit.makes_a_folder() && !edit.was_a_folder();
        if !stays || fs::linkat(&parent, name, &self.staging, &aside, AtFlags::empty()).is_err() {
            fs::renameat(&parent, name, &self.staging, &aside)?;
        }
        self.done.push((edit, Undo::Restore(aside)));
        Ok(())
    }

    fn put(&mut self, index: usize, edit: &'a Edit) -> Result<()> {
        let Some(new) = edit.new.as_ref().filter(|_| !(edit.was_a_folder() && edit.makes_a_folder())) else {
            return Ok(());
        };
        let (parent, name) = self.folder.parent(&edit.path)?;
        if edit.makes_a_folder() {
            fs::mkdirat(&parent, name, Mode::RWXU)?;
            self.done.push((edit, Undo::Remove(AtFlags::REMOVEDIR)));
            disk::write_meta_at(parent.as_fd(), name, &new.meta, false)?;
        } else {
            fs::renameat(&self.staging, format!("new-{index}"), &parent, name)?;
            self.done.push((edit, Undo::Remove(AtFlags::empty())));
        }
        Ok(())
    }

    fn undo(&mut self) -> Result<()> {
        while let Some((edit, undo)) = self.done.pop() {
            let (parent, name) = self.folder.parent(&edit.path)?;
            match undo {
                Undo::Restore(aside) => fs::renameat(&self.staging, aside, parent, name)?,
                Undo::Remove(flags) => fs::unlinkat(parent, name, flags)?,
                Undo::SetMode(mode) => fs::fchmod(self.folder.folder(&edit.path)?, Mode::from_raw_mode(mode))?,
            }
        }
        Ok(())
    }
}
