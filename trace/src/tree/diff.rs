//! What differs between two file trees.

use std::path::{Path, PathBuf};

use crate::{Id, Node, Objects, Result, directory};

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub path: PathBuf,
    pub old: Option<Node>,
    pub new: Option<Node>,
}

impl Change {
    /// Whether a person would see no difference.
    pub fn is_nothing(&self) -> bool {
        self.old.as_ref().zip(self.new.as_ref()).map_or(self.old == self.new, |(old, new)| old.looks_like(new))
    }
}

/// Every path under two listings whose type, permissions or bytes differ, parents before their children.
/// Paths start with `prefix`. The cost follows the size of the change.
pub fn changes(objects: &impl Objects, prefix: &Path, old: Id, new: Id) -> Result<Vec<Change>> {
    let mut found = Vec::new();
    collect(objects, prefix, old, new, &mut found)?;
    Ok(found)
}

fn collect(objects: &impl Objects, prefix: &Path, old: Id, new: Id, found: &mut Vec<Change>) -> Result<()> {
    for (name, old, new) in directory::differences(objects, old, new)? {
        let path = prefix.join(&name);
        let entries = |node: &Option<Node>| node.as_ref().and_then(Node::entries).unwrap_or_else(directory::empty);
        let (old_entries, new_entries) = (entries(&old), entries(&new));
        if !matches!((&old, &new), (Some(old), Some(new)) if old.looks_like(new) && old.is_opaque() == new.is_opaque())
        {
            found.push(Change { path: path.clone(), old, new });
        }
        collect(objects, &path, old_entries, new_entries, found)?;
    }
    Ok(())
}
