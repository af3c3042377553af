//! Changes a folder wholly or not at all.
//!
//! New files are written to a staging folder first, so the changes themselves are renames, each of which can be undone.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use coppice_machine::{Caller, progress};
use coppice_trace::merge::{Edit, Target};
use coppice_trace::{Kind, LogFailure, Meta, Node, Objects, disk};
use rustix::fs;
use rustix::fs::{AtFlags, Mode, Stat, StatxFlags};
use rustix::io::Errno;

use super::folder::{Folder, mark_of};
use super::git_files;
use super::intent::{Entry, Intent, Move, sync_all};
use crate::attributes::AttributeCopier;
use crate::git;
use crate::wording::first_few;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    UnderWay,
    /// If this isn't recorded, everything is undone.
    Done,
    /// Nothing of it is left to tidy up.
    Ended,
}

/// Keeps an intent where the next daemon will find it.
pub type Record<'a> = &'a dyn Fn(&Intent, Stage) -> Result<()>;

pub struct Work<'a> {
    pub folder: &'a Folder,
    /// Parents come before their children.
    pub edits: &'a [Edit],
    /// Those of the edits that are to git's own files. They are made under git's locks.
    pub guarded: &'a [git::Write],
    pub attributes: Option<&'a AttributeCopier>,
}

pub fn carry_out(
    objects: &impl Objects,
    Work { folder, edits, guarded, attributes }: Work,
    caller: &dyn Caller,
    record: Record,
) -> Result<()> {
    let name = format!(".coppice-apply-{:x}", jiff::Timestamp::now().as_nanosecond());
    let (roots, locks) = (folder.roots().map(Into::into).collect(), git_files::locks_for(guarded));
    let mut intent =
        Intent { root: folder.path.clone().into(), roots, locks, name, tops: Vec::new(), moves: Vec::new() };
    let tops = choose_tops(folder, edits, &mut intent)?;
    record(&intent, Stage::UnderWay)?;
    let mut change = || {
        let stages = make_stages(folder, &intent)?;
        let transaction = Transaction { folder, edits, tops: &tops, stages, attributes };
        intent.moves = transaction.stage(objects, &intent, caller)?;
        record(&intent, Stage::UnderWay)?;
        git_files::lock(folder, &intent, guarded)?;
        transaction.swap(&intent)?;
        let moves = std::mem::take(&mut intent.moves);
        record(&intent, Stage::Done).inspect_err(|_| intent.moves = moves)
    };
    let outcome = change();
    if outcome.is_err() {
        let failed = || format!("undoing it failed too, and the former files are in {}", intent.name);
        intent.undo(folder).with_context(failed)?.iter().for_each(|kept| caller.warn(was_changed(kept)));
        if !std::mem::take(&mut intent.moves).is_empty() {
            record(&intent, Stage::UnderWay).or_warn("note how far the undoing has come");
        }
    }
    // What fails here is tried again by the next `apply` or daemon.
    intent.remove_stages(folder).and_then(|()| record(&intent, Stage::Ended)).or_warn("tidy up after writing files");
    outcome
}

pub fn was_changed(kept: &Path) -> String {
    format!(
        "a file was changed during an apply that didn't finish, so it stays; its former version is {}",
        kept.display()
    )
}

fn about(edit: &Edit) -> String {
    format!("writing {}", edit.path.display())
}

/// Whether a filesystem has no extended attributes, like many that a virtual machine shares with its host.
fn lacks_attributes(folder: &OwnedFd) -> bool {
    fs::fgetxattr(folder, "user.coppice", &mut [0u8; 0][..]) == Err(Errno::OPNOTSUPP)
}

/// Fails if a file is there that the plan didn't reckon with.
fn check_unchanged(parent: &OwnedFd, name: &OsStr, planned: &Move) -> Result<()> {
    let is_expected = |now: Stat| match planned.old {
        Entry::Nothing => false,
        Entry::Folder(_) => disk::file_type(&now).is_dir(),
        Entry::Leaf(mark) => mark_of(&now) == mark,
    };
    anyhow::ensure!(disk::stat(parent, name)?.is_none_or(is_expected), "it was changed meanwhile");
    Ok(())
}

/// Adds the top of each edit's mount to the intent. Returns each edit's index into those tops.
fn choose_tops(folder: &Folder, edits: &[Edit], intent: &mut Intent) -> Result<Vec<usize>> {
    let mut by_parent = HashMap::new();
    let mut top_of = |edit: &'_ Edit| {
        let parent = edit.path.parent().context("the root can't be edited")?;
        // A folder that stays may be a mount in a read-only one.
        let parent = if edit.was_a_folder() && edit.makes_a_folder() && !folder.is_real { &edit.path } else { parent };
        if let Some(known) = by_parent.get(parent) {
            return Ok(*known);
        }
        let mount_of =
            |path: &Path| fs::statx(folder.folder(path).ok()?, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID).ok();
        let mut existing = parent.ancestors().filter_map(|path| Some((path, mount_of(path)?.stx_mnt_id)));
        let (nearest, mount) = existing.next().context("the folder is gone")?;
        let top = existing.take_while(|(_, other)| *other == mount).last().map_or(nearest, |(path, _)| path);
        let number = intent.tops.iter().position(|known| known.path() == top).unwrap_or_else(|| {
            intent.tops.push(top.into());
            intent.tops.len() - 1
        });
        by_parent.insert(parent.to_owned(), number);
        anyhow::Ok(number)
    };
    edits.iter().map(|edit| top_of(edit).with_context(|| about(edit))).collect()
}

fn make_stages(folder: &Folder, intent: &Intent) -> Result<Vec<OwnedFd>> {
    let make = |top: &Path| {
        let top = folder.folder(top)?;
        fs::mkdirat(&top, &intent.name, Mode::RWXU)?;
        disk::open_directory(&top, OsStr::new(&intent.name))
    };
    let about = |top: &Path| format!("writing in {}", folder.real_path(top).display());
    intent.tops.iter().map(|top| make(top.path()).with_context(|| about(top.path()))).collect()
}

struct Transaction<'a> {
    folder: &'a Folder,
    edits: &'a [Edit],
    /// For each edit, which of the stages is its own.
    tops: &'a [usize],
    stages: Vec<OwnedFd>,
    attributes: Option<&'a AttributeCopier>,
}

impl Transaction<'_> {
    fn stage(&self, objects: &impl Objects, intent: &Intent, caller: &dyn Caller) -> Result<Vec<Move>> {
        let (mut progress, now) = (progress(caller, "writing files"), jiff::Timestamp::now());
        let (mut moves, mut linked, mut files) = (Vec::new(), HashMap::new(), Vec::new());
        let mut stripped = Vec::new();
        for (index, (edit, &top)) in self.edits.iter().zip(self.tops).enumerate() {
            progress(index as u64, Some(self.edits.len() as u64));
            self.check_ids(edit).with_context(|| about(edit))?;
            let (stage, name) = (&self.stages[top], format!("new-{index}"));
            if let Some(new) = edit.new.as_ref().filter(|_| !edit.makes_a_folder()) {
                let first = match (&new.kind, self.folder.is_real) {
                    (Kind::File { content, link: Some(link) }, false) => {
                        linked.entry((*link, content.id, new.meta.mode, top)).or_insert_with(|| name.clone())
                    }
                    _ => &name,
                };
                if *first == name {
                    let mut node = self.as_written(new, now);
                    if !node.meta.xattrs.is_empty() && lacks_attributes(stage) {
                        node.meta.xattrs.clear();
                        stripped.push(&edit.path);
                    }
                    disk::create_for(self.folder.ids, objects, stage.as_fd(), OsStr::new(&name), &node)
                        .map_err(|error| error.at(&edit.path))?;
                } else {
                    fs::linkat(stage, first, stage, &name, AtFlags::empty())?;
                }
                if new.content().is_some() && self.folder.is_real {
                    self.copy_attributes(edit, disk::open_file(stage, OsStr::new(&name))?)
                        .with_context(|| about(edit))?;
                    files.push((stage, name.clone()));
                }
            }
            moves.push(self.describe(edit, top, &name).with_context(|| about(edit))?);
        }
        if !stripped.is_empty() {
            let files = first_few(stripped.iter().map(|path| self.folder.real_path(path).display().to_string()), 1);
            caller.warn(format!("this filesystem has no extended attributes, so those of {files} stay in the branch"));
        }
        // Or after a power cut, a name might lead to a file without its bytes.
        let files = files.iter().map(|(stage, name)| disk::open_file(stage, OsStr::new(name)).map(Into::into));
        sync_all(files, &self.stages).and_then(|()| intent.sync_names(self.folder)).context("writing the new files")?;
        Ok(moves)
    }

    /// Fails for an owner that a sandbox's range lacks, and for a real folder that only the daemon's range would let it change.
    fn check_ids(&self, edit: &Edit) -> Result<()> {
        let Folder { ids, is_real, .. } = *self.folder;
        if let Some(id) = edit.new.as_ref().filter(|_| ids.range().is_some()).and_then(|new| ids.lacked_by(&new.meta)) {
            anyhow::bail!("it has {}", ids.explain(id));
        }
        let Some(range) = coppice_trace::IdRange::current().filter(|_| is_real) else { return Ok(()) };
        if edit.was_a_folder() && edit.makes_a_folder() {
            let owner = self.folder.folder(&edit.path).ok().map(fs::fstat).transpose()?.map(|stat| stat.st_uid);
            anyhow::ensure!(!owner.is_some_and(|uid| range.uids.contains(uid)), "only its owner may change its mode");
        }
        if let Some(parent) = edit.path.ancestors().skip(1).find_map(|folder| self.folder.folder(folder).ok()) {
            disk::check_access(&parent, ".".as_ref(), &fs::fstat(&parent)?, fs::Access::WRITE_OK)?;
        }
        Ok(())
    }

    /// From the file that it replaces, or else from the nearest folder, as if it had been written in place.
    fn copy_attributes(&self, edit: &Edit, staged: std::fs::File) -> Result<()> {
        let Some(attributes) = self.attributes else { return Ok(()) };
        let model = match edit.old_mode.is_some_and(|mode| fs::FileType::from_raw_mode(mode).is_file()) {
            true => Some(self.folder.open(&edit.path)?.into()),
            false => edit.path.ancestors().skip(1).find_map(|folder| self.folder.folder(folder).ok()),
        };
        attributes.copy(model.context("the folder is gone")?.as_fd(), staged.as_fd())
    }

    /// With the present time, or a build tool would take its older outputs for current.
    fn as_written(&self, new: &Node, now: jiff::Timestamp) -> Node {
        let xattrs =
            new.meta.xattrs.iter().filter(|(name, _)| !self.folder.is_real || name.bytes().starts_with(b"user."));
        let (mode, mtime) =
            (new.meta.mode & self.folder.permissions(), (now.as_second(), now.subsec_nanosecond() as u32));
        Node {
            meta: Meta { mode, mtime, xattrs: xattrs.cloned().collect(), ..new.meta }.owned_by(self.folder.owner),
            kind: new.kind.clone(),
        }
    }

    fn describe(&self, edit: &Edit, top: usize, staged: &str) -> Result<Move> {
        let stat = |parent: &OwnedFd, name: &OsStr| fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW);
        let old = match edit
            .old_mode
            .map(|_| self.folder.parent(&edit.path).and_then(|(parent, name)| stat(&parent, name)))
        {
            None => Entry::Nothing,
            Some(found) if edit.was_a_folder() => Entry::Folder(self.folder.ids.meta_inside(disk::basic_meta(&found?))),
            Some(found) => Entry::Leaf(self.folder.first_seen(&edit.path).unwrap_or(mark_of(&found?))),
        };
        let new = match &edit.new {
            None => Entry::Nothing,
            Some(new) if edit.makes_a_folder() => Entry::Folder(new.meta.mode & self.folder.permissions()),
            Some(_) => Entry::Leaf(mark_of(&stat(&self.stages[top], OsStr::new(staged))?)),
        };
        Ok(Move { path: edit.path.clone().into(), top, old, new })
    }

    fn swap(&self, intent: &Intent) -> Result<()> {
        for (index, edit) in self.edits.iter().enumerate().rev() {
            self.set_aside(index, edit, &intent.moves[index]).with_context(|| about(edit))?;
        }
        intent.sync_names(self.folder)?;
        for (index, edit) in self.edits.iter().enumerate() {
            self.put(index, edit, &intent.moves[index]).with_context(|| about(edit))?;
        }
        // Last, since a folder's mode may forbid writing in it.
        for edit in self.edits.iter().rev() {
            let Some(new) = edit.new.as_ref().filter(|_| edit.makes_a_folder()) else { continue };
            let (folder, bits) =
                (self.folder.folder(&edit.path).with_context(|| about(edit))?, self.folder.permissions());
            let mode = Mode::from_raw_mode(new.meta.mode & bits | fs::fstat(&folder)?.st_mode & 0o7777 & !bits);
            fs::fchmod(&folder, mode).with_context(|| about(edit))?;
        }
        // An editor may have had one open.
        for (index, (edit, planned)) in self.edits.iter().zip(&intent.moves).enumerate() {
            if let Entry::Leaf(_) = planned.old {
                check_unchanged(&self.stages[planned.top], format!("old-{index}").as_ref(), planned)
                    .with_context(|| about(edit))?;
            }
        }
        intent.sync_names(self.folder)
    }

    fn set_aside(&self, index: usize, edit: &Edit, planned: &Move) -> Result<()> {
        if edit.old_mode.is_none() || (edit.was_a_folder() && edit.makes_a_folder()) {
            return Ok(());
        }
        let ((parent, name), aside, stage) =
            (self.folder.parent(&edit.path)?, format!("old-{index}"), &self.stages[self.tops[index]]);
        check_unchanged(&parent, name, planned)?;
        // A file that is to be replaced keeps its name meanwhile, where the filesystem allows.
        let stays = edit.new.is_some() && !edit.makes_a_folder() && !edit.was_a_folder();
        if stays && fs::linkat(&parent, name, stage, &aside, AtFlags::empty()).is_ok() {
            return Ok(());
        }
        match fs::renameat(&parent, name, stage, &aside) {
            // An overlay renames no folder of a lower layer. This one is empty by now.
            Err(Errno::XDEV) if edit.was_a_folder() => Ok(fs::unlinkat(&parent, name, AtFlags::REMOVEDIR)?),
            Ok(())
                if edit.was_a_folder()
                    && !disk::names(disk::open_directory(stage, OsStr::new(&aside))?)?.is_empty() =>
            {
                anyhow::bail!("something was added to it just now")
            }
            moved => Ok(moved?),
        }
    }

    fn put(&self, index: usize, edit: &Edit, planned: &Move) -> Result<()> {
        let Some(new) = edit.new.as_ref().filter(|_| !(edit.was_a_folder() && edit.makes_a_folder())) else {
            return Ok(());
        };
        let (parent, name) = self.folder.parent(&edit.path)?;
        check_unchanged(&parent, name, planned)?;
        if !edit.makes_a_folder() {
            return Ok(fs::renameat(&self.stages[self.tops[index]], format!("new-{index}"), &parent, name)?);
        }
        fs::mkdirat(&parent, name, Mode::RWXU)?;
        Ok(disk::write_meta_at_for(
            self.folder.ids,
            parent.as_fd(),
            name,
            &new.meta.clone().owned_by(self.folder.owner),
            false,
        )?)
    }
}
