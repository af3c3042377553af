//! The changes between two trees as a sandbox sees them, which is with the host's files showing through.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_sandbox::Layout;
use coppice_trace::diff::Change;
use coppice_trace::{Id, Kind, Node, Writer, diff, directory, disk};
use rustix::fs::CWD;

use crate::history::changes::host_entry;

struct Comparer<'a, 'store> {
    writer: &'a mut Writer<'store>,
    layout: &'a Layout,
    trees: [Id; 2],
    changes: BTreeMap<PathBuf, Change>,
}

/// Parents come before their children.
pub fn changes(
    writer: &mut Writer,
    layout: &Layout,
    trees @ [old, new]: [Id; 2],
    is_wanted: impl Fn(&Path) -> bool,
) -> Result<Vec<Change>> {
    let stored = diff::changes(writer, Path::new("/"), old, new)?;
    let mut comparer = Comparer { writer, layout, trees, changes: BTreeMap::new() };
    stored.into_iter().filter(|change| is_wanted(&change.path)).try_for_each(|change| comparer.add(change))?;
    Ok(comparer.changes.into_values().collect())
}

impl Comparer<'_, '_> {
    fn seen(&mut self, tree: Id, path: &Path, node: Option<Node>) -> Result<Option<Node>> {
        if node.is_some() || host_entry(self.writer, self.layout, tree, path)?.is_none() {
            return Ok(node.filter(|node| node.kind != Kind::Whiteout));
        }
        let stat = rustix::fs::lstat(path)?;
        if disk::file_type(&stat).is_dir() {
            return Ok(Some(Node::empty_folder(disk::basic_meta(&stat))));
        }
        disk::check_access(CWD, path.as_os_str(), &stat, rustix::fs::Access::READ_OK)
            .with_context(|| format!("reading {}", path.display()))?;
        disk::read_leaf(self.writer, CWD.as_fd(), path.as_os_str(), &stat, tree, None)
            .with_context(|| format!("reading {}", path.display()))
    }

    fn add(&mut self, Change { path, old, new }: Change) -> Result<()> {
        let covers =
            |node: &Option<Node>| node.as_ref().is_some_and(|node| node.is_opaque() || node.entries().is_none());
        let may_hide_more = covers(&old) != covers(&new) || old.is_none() && new.is_none();
        let (old, new) = (self.seen(self.trees[0], &path, old)?, self.seen(self.trees[1], &path, new)?);
        if old.is_none() && new.is_none() {
            return Ok(());
        }
        // A deleted folder of the host's takes along all that neither tree has a node for.
        if may_hide_more && self.layout.shows_host(&path) && path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            for entry in path.read_dir()? {
                let path = entry?.path();
                let [old, new] = self.trees.map(|tree| directory::find(self.writer, tree, &path));
                let (old, new) = (old?, new?);
                if old.is_none() && new.is_none() {
                    self.add(Change { path, old, new })?;
                }
            }
        }
        self.changes.insert(path.clone(), Change { path, old, new });
        Ok(())
    }
}
