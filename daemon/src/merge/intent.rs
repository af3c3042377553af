//! What a change of a folder sets out to do. That and the folder itself are enough to undo it from any point.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_trace::codec::{Encoding, Format};
use coppice_trace::disk::path_to;
use coppice_trace::merge::Target;
use coppice_trace::{Meta, OsText, disk};
use rustix::fs::{self, AtFlags, Mode, Stat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::folder::{Folder, Mark, mark_of};
use crate::git::Files;

/// Beyond this many, syncing the whole filesystem is quicker than syncing each.
const MOST_SYNCED_SINGLY: usize = 200;

#[derive(Serialize, Deserialize)]
pub struct Intent {
    pub root: OsText,
    /// As for [`Folder::real`]. With none, as in version 1, its paths are relative.
    #[serde(default)]
    pub roots: Vec<OsText>,
    /// Git's lock files that it takes. Each is a link to its name, or else has that inside.
    #[serde(default)]
    pub locks: Vec<OsText>,
    /// The name of the staging folders.
    pub name: String,
    /// A rename stays on its mount, so each has a staging folder at its top.
    pub tops: Vec<OsText>,
    /// Parents come before their children. There are none until all is staged, or once all is done or undone.
    pub moves: Vec<Move>,
}

impl Format for Intent {
    const NAME: &'static str = "intent";
    const VERSION: u32 = 2;
    const ENCODING: Encoding = Encoding::Json;
}

/// The Nth has its new file staged as `new-N`, and its old one set aside as `old-N`.
#[derive(Serialize, Deserialize)]
pub struct Move {
    pub path: OsText,
    pub top: usize,
    pub old: Entry<Meta>,
    /// A folder with its mode.
    pub new: Entry<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry<F> {
    Nothing,
    Folder(F),
    Leaf(Mark),
}

/// Makes some files durable. It passes over those that are gone, and folders on a filesystem that can't sync one.
pub fn sync_all(files: impl ExactSizeIterator<Item = rustix::io::Result<OwnedFd>>, tops: &[OwnedFd]) -> Result<()> {
    if files.len() > MOST_SYNCED_SINGLY {
        return Ok(tops.iter().try_for_each(fs::syncfs)?);
    }
    let synced = files.map(|file| file.and_then(fs::fsync));
    Ok(synced
        .filter(|outcome| !matches!(outcome, Err(Errno::INVAL | Errno::NOENT | Errno::NOTDIR | Errno::LOOP)))
        .collect::<Result<_, _>>()?)
}

fn path_of(folder: &OwnedFd) -> PathBuf {
    path_to(folder).into()
}

impl Intent {
    pub fn stage(&self, top: usize) -> PathBuf {
        self.tops[top].path().join(&self.name)
    }

    fn open_tops(&self, folder: &Folder) -> Vec<OwnedFd> {
        self.tops.iter().flat_map(|top| folder.folder(top.path())).collect()
    }

    /// Makes the names in every folder that it touches durable. A sandbox's files end with the daemon anyway.
    pub fn sync_names(&self, folder: &Folder) -> Result<()> {
        if !folder.is_real {
            return Ok(());
        }
        let own = self.moves.iter().filter(|each| matches!(each.new, Entry::Folder(_))).map(|each| each.path.path());
        let parents = self.moves.iter().filter_map(|each| each.path.path().parent());
        let mut paths: BTreeSet<_> =
            own.chain(parents).chain(self.tops.iter().map(OsText::path)).map(Path::to_owned).collect();
        paths.extend((0..self.tops.len()).map(|top| self.stage(top)));
        sync_all(paths.iter().map(|path| folder.folder(path)), &self.open_tops(folder))
    }

    /// Removes its staging folders and its lock files.
    pub fn remove_stages(&self, folder: &Folder) -> Result<()> {
        let mut unlocked = Vec::new();
        for lock in self.locks.iter().map(OsText::path) {
            let Ok((parent, name)) = folder.parent(lock) else { continue };
            let target = fs::readlinkat(&parent, name, Vec::new()).ok().map(|target| target.into_bytes());
            if target.or(Files::read(folder, lock)?).is_some_and(|owner| owner == self.name.as_bytes()) {
                fs::unlinkat(&parent, name, AtFlags::empty())?;
                unlocked.extend(folder.is_real.then_some(Ok(parent)));
            }
        }
        sync_all(unlocked.into_iter(), &self.open_tops(folder))?;
        for top in self.open_tops(folder) {
            match std::fs::remove_dir_all(path_of(&top).join(&self.name)) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                removed => removed.with_context(|| format!("removing {}", self.name))?,
            }
        }
        self.sync_names(folder)
    }

    /// Takes back its moves. This can be cut short and run again. A file that someone has changed since stays, and its
    /// former version is kept in a folder of its own. Returns the paths of those versions.
    pub fn undo(&self, folder: &Folder) -> Result<Vec<PathBuf>> {
        let about = |each: &Move| format!("bringing back {}", each.path);
        for each in &self.moves {
            restore_mode(folder, each).with_context(|| about(each))?;
        }
        for (index, each) in self.moves.iter().enumerate().rev() {
            self.take_away(folder, index, each).with_context(|| about(each))?;
        }
        let mut kept = Vec::new();
        for (index, each) in self.moves.iter().enumerate() {
            kept.extend(self.bring_back(folder, index, each).with_context(|| about(each))?);
        }
        self.sync_names(folder).map(|()| kept)
    }

    /// The staging folder and the name there, if the old file is set aside.
    fn aside(&self, folder: &Folder, index: usize) -> Result<Option<(OwnedFd, String, Stat)>> {
        let name = format!("old-{index}");
        Ok(look(folder, &self.stage(self.moves[index].top).join(&name))?.map(|(stage, stat)| (stage, name, stat)))
    }

    fn take_away(&self, folder: &Folder, index: usize, each: &Move) -> Result<()> {
        let (Some((parent, stat)), Some(name)) = (look(folder, each.path.path())?, each.path.path().file_name()) else {
            return Ok(());
        };
        match (&each.old, &each.new, disk::file_type(&stat).is_dir()) {
            (Entry::Nothing | Entry::Leaf(_), Entry::Folder(_), true) => {
                match fs::unlinkat(parent, name, AtFlags::REMOVEDIR) {
                    Err(Errno::NOTEMPTY | Errno::EXIST) => {}
                    removed => removed?,
                }
            }
            (Entry::Leaf(_), Entry::Leaf(mark), false) if *mark == mark_of(&stat) => {
                self.aside(folder, index)?
                    .into_iter()
                    .try_for_each(|(stage, aside, _)| fs::renameat(stage, aside, &parent, name))?;
            }
            (_, Entry::Leaf(mark), false) if *mark == mark_of(&stat) => fs::unlinkat(parent, name, AtFlags::empty())?,
            _ => {}
        }
        Ok(())
    }

    fn bring_back(&self, folder: &Folder, index: usize, each: &Move) -> Result<Option<PathBuf>> {
        let (path, now) = (each.path.path(), look(folder, each.path.path())?);
        match (self.aside(folder, index)?, now, folder.parent(path)) {
            (Some((stage, aside, _)), None, Ok((parent, name))) => fs::renameat(stage, aside, parent, name)?,
            // An overlay's was removed, since it can't be renamed.
            (None, None, Ok((parent, name)))
                if let (Entry::Folder(meta), false) = (&each.old, matches!(each.new, Entry::Folder(_))) =>
            {
                fs::mkdirat(&parent, name, Mode::RWXU)?;
                disk::write_meta_at_for(folder.ids, parent.as_fd(), name, meta, true)?;
            }
            (None, ..) => {}
            // It was set aside by a second name, and never replaced.
            (Some((.., old)), Some((_, now)), _) if (old.st_dev, old.st_ino) == (now.st_dev, now.st_ino) => {}
            (Some((.., old)), ..) if disk::file_type(&old).is_dir() => {}
            (Some((stage, aside, _)), ..) => {
                let top = self.tops[each.top].path();
                let kept = Path::new(&self.name.replace("apply", "former")).join(path.strip_prefix(top)?);
                let opened = folder.folder(top)?;
                std::fs::create_dir_all(path_of(&opened).join(kept.parent().unwrap_or(&kept)))?;
                fs::renameat(stage, aside, opened, &kept)?;
                return Ok(Some(folder.real_path(&top.join(kept))));
            }
        }
        Ok(None)
    }
}

/// What is at a path, with the folder that holds it.
fn look(folder: &Folder, path: &Path) -> Result<Option<(OwnedFd, Stat)>> {
    match folder.parent(path) {
        Ok((parent, name)) => Ok(disk::stat(&parent, name)?.map(|stat| (parent, stat))),
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Gives a folder its old mode back. That comes first, since the new mode may forbid writing in it.
fn restore_mode(folder: &Folder, each: &Move) -> Result<()> {
    let (Entry::Folder(new), Ok(opened)) = (&each.new, folder.folder(each.path.path())) else { return Ok(()) };
    if fs::fstat(&opened)?.st_mode & folder.permissions() == *new {
        fs::fchmod(
            opened,
            Mode::from_raw_mode(if let Entry::Folder(old) = &each.old { old.mode } else { new | 0o700 }),
        )?;
    }
    Ok(())
}
