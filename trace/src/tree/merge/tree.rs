//! A stored tree as the target of a merge.

use std::path::Path;

use super::{Edit, Found, Target};
use crate::{Id, Kind, Meta, Node, Objects, OsText, Result, Writer, directory};

pub struct Tree(pub Id);

impl Target for Tree {
    fn look(&self, objects: &impl Objects, path: &Path) -> Result<Found> {
        let trail = directory::trail(objects, self.0, path)?;
        Ok(match trail.last() {
            Some(node) if trail.len() == directory::names(path).count() => Found::Something(node.st_mode()),
            Some(node) if node.entries().is_none() => Found::Blocked,
            _ => Found::Nothing,
        })
    }

    fn names(&self, objects: &impl Objects, path: &Path) -> Result<Vec<OsText>> {
        let entries = directory::find(objects, self.0, path)?.and_then(|node| node.entries());
        Ok(directory::list(objects, entries.unwrap_or_else(directory::empty))?.into_keys().collect())
    }

    fn has_bytes_of(&self, objects: &impl Objects, path: &Path, node: &Node) -> Result<bool> {
        let found = directory::find(objects, self.0, path)?;
        Ok(found.is_some_and(|found| Node { meta: node.meta.clone(), ..found }.looks_like(node)))
    }

    fn read(&self, objects: &impl Objects, path: &Path, most: u64) -> Result<Option<Vec<u8>>> {
        let content = directory::find(objects, self.0, path)?.and_then(|node| node.content());
        content.filter(|content| content.size <= most).map(|content| content.read(objects)).transpose()
    }
}

impl Tree {
    /// `edits` has parents before their children.
    pub fn edited(self, writer: &mut Writer, edits: impl IntoIterator<Item = Edit>) -> Result<Id> {
        let mut root = self.0;
        for Edit { path, mut new, .. } in edits {
            let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { continue };
            if let Some(Node { kind: Kind::Directory { entries, .. }, .. }) = &mut new {
                let kept = directory::find(writer, root, &path)?.and_then(|node| node.entries());
                *entries = kept.unwrap_or_else(directory::empty);
            }
            let edit = vec![(name.into(), new)];
            if directory::names(parent).next().is_none() {
                root = directory::update(writer, root, edit)?;
            } else if let Some(Node { meta, kind: Kind::Directory { entries, opaque } }) =
                directory::find(writer, root, parent)?
            {
                let kind = Kind::Directory { entries: directory::update(writer, entries, edit)?, opaque };
                root = directory::graft(writer, root, &Path::new("/").join(parent), Node { meta, kind }, &|_| {
                    Meta::default()
                })?;
            }
        }
        Ok(root)
    }
}
