//! One way to read a stored tree and a folder.

use std::path::Path;

use anyhow::Result;
use coppice_trace::{Content, Id, Kind, Meta, Node, OsText, Store, directory};
use rustix::fs::FileType;

use super::Write;

/// Bounds a file that is read whole, such as an index.
pub const MAX_FILE_BYTES: u64 = 1 << 30;

/// Paths are those of the branch, and no method follows a symbolic link.
pub trait Files {
    fn stat(&self, path: &Path) -> Result<Option<(FileType, Meta)>>;
    /// The names in a folder. Empty for anything else.
    fn names(&self, path: &Path) -> Result<Vec<OsText>>;
    /// `None` unless it is a regular file.
    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>>;

    fn has(&self, path: &Path) -> Result<bool> {
        Ok(self.stat(path)?.is_some())
    }

    fn has_folder(&self, path: &Path) -> Result<bool> {
        Ok(self.stat(path)?.is_some_and(|(kind, _)| kind.is_dir()))
    }
}

#[derive(Clone, Copy)]
pub struct Stored<'a> {
    pub store: &'a Store,
    pub tree: Id,
}

impl Stored<'_> {
    pub fn node(&self, path: &Path) -> Result<Option<Node>> {
        Ok(directory::find(self.store, self.tree, path)?.filter(|node| node.kind != Kind::Whiteout))
    }

    pub fn listing(&self, path: &Path) -> Result<directory::Listing> {
        let entries =
            if path.parent().is_none() { Some(self.tree) } else { self.node(path)?.and_then(|it| it.entries()) };
        let mut listing = directory::list(self.store, entries.unwrap_or_else(directory::empty))?;
        listing.retain(|_, node| node.kind != Kind::Whiteout);
        Ok(listing)
    }

    /// Stores the tree that has these writes. Each file keeps its time, which for an index tells git which entries it
    /// can trust.
    pub fn with_writes(self, writes: impl IntoIterator<Item = Write>) -> Result<Self> {
        let (mut writer, mut tree) = (self.store.writer(), self.tree);
        for Write { path, new, .. } in writes {
            let above = directory::trail(&writer, tree, path.parent().unwrap_or(&path))?.pop();
            let above = above.map(|node| node.meta).unwrap_or_default();
            let meta = self.node(&path)?.map_or(Meta { mode: 0o644, ..above.clone() }, |node| node.meta);
            let kind = Kind::File { content: Content::store(&mut writer, &new.unwrap_or_default())?, link: None };
            tree = directory::graft(&mut writer, tree, &path, Node { meta, kind }, &|_| above.clone())?;
        }
        if tree != self.tree {
            writer.commit_lazily(|_| Ok(()))?;
        }
        Ok(Self { tree, ..self })
    }
}

impl Files for Stored<'_> {
    fn stat(&self, path: &Path) -> Result<Option<(FileType, Meta)>> {
        Ok(self.node(path)?.map(|node| (FileType::from_raw_mode(node.st_mode()), node.meta)))
    }

    fn names(&self, path: &Path) -> Result<Vec<OsText>> {
        Ok(self.listing(path)?.into_keys().collect())
    }

    fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let Some(content) = self.node(path)?.and_then(|node| node.content()) else { return Ok(None) };
        anyhow::ensure!(content.size <= MAX_FILE_BYTES, "{} is larger than 1 GiB", path.display());
        Ok(Some(content.read(self.store)?))
    }
}
