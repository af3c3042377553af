//! Compares a layer on disk with what it should hold: names, types and bytes.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use coppice_trace::{Kind, Objects, OsText, disk};
use rustix::fs::FileType;

use super::builder::{Links, Planned, kept_linked, measure};

struct LayerChecker<'a, O> {
    objects: &'a O,
    links: Links,
    trusted_until: Option<SystemTime>,
    step: &'a mut dyn FnMut(),
}

/// The first path at which the folder `files` differs from `entries`.
/// `links` has the names of each file that has several, as the layer's label gives them. A file that was last changed by
/// `trusted_until` isn't read.
pub fn first_difference(
    objects: &impl Objects,
    files: &Path,
    entries: &[Planned],
    (links, trusted_until): (&[Vec<OsText>], Option<SystemTime>),
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Option<PathBuf>> {
    let (root, total, mut done) = (Path::new("/"), measure(entries).0, 0);
    let mut step = || {
        done += 1;
        progress(done, total);
    };
    let mut checker = LayerChecker { objects, links: HashMap::new(), trusted_until, step: &mut step };
    let found = checker.folder(File::open(files)?.as_fd(), root, entries)?;
    let linked: BTreeSet<_> = kept_linked(&checker.links).collect();
    Ok(found.or_else(|| (linked != links.iter().collect()).then(|| root.to_owned())))
}

impl<O: Objects> LayerChecker<'_, O> {
    fn folder(&mut self, folder: BorrowedFd, path: &Path, entries: &[Planned]) -> Result<Option<PathBuf>> {
        for Planned { name, node, entries, .. } in entries {
            let path = path.join(name);
            (self.step)();
            let Some(stat) = disk::stat(folder, name)? else { return Ok(Some(path)) };
            let changed = disk::changed_at(&stat);
            let is_right = disk::file_type(&stat) == FileType::from_raw_mode(node.st_mode())
                && match &node.kind {
                    Kind::File { content, link } => {
                        link.iter().for_each(|link| {
                            self.links.entry((*link, content.id)).or_default().push(path.clone().into())
                        });
                        self.trusted_until.is_some_and(|time| changed <= time) && content.size == stat.st_size as u64
                            || content.matches(self.objects, &disk::open_file(folder, name)?)?
                    }
                    Kind::Symlink(target) => {
                        rustix::fs::readlinkat(folder, &**name, Vec::new())?.as_bytes() == target.bytes()
                    }
                    Kind::Directory { .. } => {
                        match self.folder(disk::open_directory(folder, name)?.as_fd(), &path, entries)? {
                            None => true,
                            found => return Ok(found),
                        }
                    }
                    _ => true,
                };
            if !is_right {
                return Ok(Some(path));
            }
        }
        Ok((disk::names(folder)?.len() != entries.len()).then(|| path.to_owned()))
    }
}
