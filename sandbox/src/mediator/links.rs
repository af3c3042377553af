//! Keeps hard links linked. Overlayfs copies up one name alone, so before a first change all are moved up together.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use coppice_trace::{LogFailure, OsText};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use crate::{Layout, Stack};

pub const TEMPORARY: &str = ".coppice-moving";

pub struct Links {
    layout: Arc<Layout>,
    layers: Vec<Arc<Vec<Vec<OsText>>>>,
    /// Built on first use. For each name, its group in the topmost layer that has it.
    groups: OnceCell<HashMap<PathBuf, usize>>,
    joined: HashSet<usize>,
}

/// Has overlayfs copy a file into the upper layer, by setting its times to what they are.
pub fn copy_up(path: &Path) -> std::io::Result<()> {
    Ok(set_times(path, &path.symlink_metadata()?)?)
}

/// Sets a path's times to those in `metadata`. For a file in a lower layer that is enough to copy it up.
fn set_times(path: &Path, metadata: &std::fs::Metadata) -> rustix::io::Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: metadata.atime(), tv_nsec: metadata.atime_nsec() },
        last_modification: Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() },
    };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)
}

impl Links {
    pub fn new(stack: &Stack, layout: Arc<Layout>) -> Self {
        Self { layout, layers: stack.hard_links(), groups: OnceCell::new(), joined: HashSet::new() }
    }

    fn all(&self) -> impl Iterator<Item = &Vec<OsText>> {
        self.layers.iter().flat_map(|layer| layer.iter())
    }

    fn group_of(&self, path: &Path) -> Option<usize> {
        let groups = self.groups.get_or_init(|| {
            let mut groups = HashMap::new();
            for (index, names) in self.all().enumerate() {
                names.iter().for_each(|name| _ = groups.entry(name.path().to_owned()).or_insert(index));
            }
            groups
        });
        groups.get(&self.layout.stored_path(path)).copied()
    }

    /// Whether a lower layer has `path` as one of several names of a file.
    pub fn has(&self, path: &Path) -> bool {
        self.group_of(path).is_some()
    }

    /// Does nothing unless `path` is one of several names of a file in a lower layer. A failure here, such as a
    /// read-only path or a full disk, is about to fail the caller's own call as well.
    pub fn join(&mut self, path: &Path) {
        let Some(group) = self.group_of(path).filter(|group| !self.joined.contains(group)) else { return };
        let path = &*self.layout.stored_path(path);
        let Ok(metadata) = path.symlink_metadata() else { return };
        let is_same_file = |other: &&Path| {
            *other != path
                && other.symlink_metadata().is_ok_and(|its| (its.dev(), its.ino()) == (metadata.dev(), metadata.ino()))
        };
        let others: Vec<_> =
            self.all().nth(group).into_iter().flatten().map(OsText::path).filter(is_same_file).collect();
        if others.is_empty() {
            return;
        }
        // One name is copied up and the rest are replaced. A descriptor follows only the first kind.
        let held: HashSet<_> = super::held().map(|(_, target)| self.layout.stored_path(&target)).collect();
        let names = || [path].into_iter().chain(others.iter().copied());
        let kept = names().find(|name| held.contains(*name)).unwrap_or(path);
        if set_times(kept, &metadata).is_ok() {
            names().filter(|name| *name != kept).for_each(|name| relink(kept, name).or_warn("join hard links again"));
            self.joined.insert(group);
        }
    }
}

fn relink(file: &Path, name: &Path) -> std::io::Result<()> {
    let folder = name.parent().unwrap_or(name);
    let (temporary, before) = (folder.join(TEMPORARY), folder.metadata()?);
    std::fs::hard_link(file, &temporary)?;
    let replaced = std::fs::rename(&temporary, name)
        .inspect_err(|_| std::fs::remove_file(&temporary).or_warn("remove a temporary link"));
    set_times(folder, &before)?;
    replaced
}

/// Without root, a copied-up file goes by its old inode number under its old name alone. Before it gets a second
/// name, the first is replaced by one that goes by the new number.
pub fn settle_number(file: &Path) -> std::io::Result<()> {
    let folder = file.parent().unwrap_or(file);
    let (temporary, before) = (folder.join(TEMPORARY), folder.metadata()?);
    std::fs::hard_link(file, &temporary)?;
    let inode = |path: &Path| path.metadata().map(|metadata| metadata.ino()).ok();
    // Whoever has it open must go on seeing the old number.
    if inode(file) != inode(&temporary)
        && !super::is_held(|_, target| target == file)
        && !super::has_hidden_descriptors()
        && std::fs::remove_file(file).is_ok()
    {
        std::fs::rename(&temporary, file)?;
    } else {
        std::fs::remove_file(&temporary)?;
    }
    Ok(set_times(folder, &before)?)
}
