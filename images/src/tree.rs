//! A file tree that is being changed in many places. Links on the way to an entry are followed within it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::{Content, HardLink, Id, Kind, MAX_DEPTH, Meta, Node, OsText, Writer, directory};

struct Slot {
    node: Node,
    /// Of a folder that has been looked into, in place of those that its node names.
    entries: Option<BTreeMap<OsText, Slot>>,
}

pub struct Tree(Slot);

fn plain_folder() -> Node {
    Node::empty_folder(Meta { mode: 0o755, ..Meta::default() })
}

impl Slot {
    fn of(node: Node) -> Self {
        Self { node, entries: None }
    }

    /// None unless it is a folder.
    fn open(&mut self, writer: &Writer) -> coppice_trace::Result<Option<&mut BTreeMap<OsText, Slot>>> {
        if let (None, Some(id)) = (&self.entries, self.node.entries()) {
            self.entries =
                Some(directory::list(writer, id)?.into_iter().map(|(name, node)| (name, Self::of(node))).collect());
        }
        Ok(self.entries.as_mut())
    }

    fn save(self, writer: &mut Writer) -> Result<Node> {
        let Some(slots) = self.entries else { return Ok(self.node) };
        let edits =
            slots.into_iter().map(|(name, slot)| Ok((name, Some(slot.save(writer)?)))).collect::<Result<_>>()?;
        let entries = directory::update(writer, directory::empty(), edits)?;
        Ok(Node { kind: Kind::Directory { entries, opaque: false }, ..self.node })
    }
}

impl Tree {
    pub fn of(entries: Id) -> Self {
        Self(Slot::of(Node { kind: Kind::Directory { entries, opaque: false }, ..plain_folder() }))
    }

    pub fn save(self, writer: &mut Writer) -> Result<Id> {
        self.0.save(writer)?.entries().context("the root is a folder")
    }

    /// Follows no link.
    fn slot(&mut self, writer: &Writer, path: &Path) -> coppice_trace::Result<Option<&mut Slot>> {
        let mut slot = &mut self.0;
        for name in directory::names(path) {
            let Some(next) = slot.open(writer)?.and_then(|entries| entries.get_mut(&name.into())) else {
                return Ok(None);
            };
            slot = next;
        }
        Ok(Some(slot))
    }

    pub fn node(&mut self, writer: &Writer, path: &Path) -> Result<Option<Node>> {
        Ok(self.slot(writer, path)?.map(|slot| slot.node.clone()))
    }

    pub fn resolve(&mut self, writer: &Writer, path: &Path) -> Result<PathBuf> {
        Ok(directory::resolve(path, |path| {
            Ok(match self.slot(writer, path)?.map(|slot| &slot.node.kind) {
                Some(Kind::Symlink(target)) => Some(target.clone()),
                _ => None,
            })
        })?)
    }

    /// Makes the folders that are missing.
    pub fn make_folder(&mut self, writer: &Writer, path: &Path) -> Result<()> {
        self.entries(writer, path).map(drop)
    }

    fn entries(&mut self, writer: &Writer, path: &Path) -> Result<&mut BTreeMap<OsText, Slot>> {
        let path = self.resolve(writer, path)?;
        ensure!(directory::names(&path).count() < MAX_DEPTH, "it lies more than {MAX_DEPTH} folders deep");
        let in_the_way = || format!("a file is in the way of the folder {}", path.display());
        let mut entries = self.0.open(writer)?.with_context(in_the_way)?;
        for name in directory::names(&path) {
            let slot = entries.entry(name.into()).or_insert_with(|| Slot::of(plain_folder()));
            entries = slot.open(writer)?.with_context(in_the_way)?;
        }
        Ok(entries)
    }

    /// A folder that takes the place of another keeps its entries.
    pub fn put(&mut self, writer: &Writer, path: &Path, node: Node) -> Result<()> {
        let (folder, name) = parts(path)?;
        let entries = self.entries(writer, folder)?;
        match entries.get_mut(&name) {
            Some(old) if old.node.entries().is_some() && node.entries().is_some() => old.node.meta = node.meta,
            _ => drop(entries.insert(name, Slot::of(node))),
        }
        Ok(())
    }

    /// Puts a file of root's there that everyone can read.
    pub fn put_file(&mut self, writer: &mut Writer, path: &Path, bytes: &[u8]) -> Result<()> {
        let kind = Kind::File { content: Content::store(writer, bytes)?, link: None };
        self.put(writer, path, Node { meta: Meta { mode: 0o644, ..Meta::default() }, kind })
    }

    /// Makes a hard link. `identity` is unlike that of any other link.
    pub fn link(&mut self, writer: &Writer, path: &Path, target: &Path, identity: &str) -> Result<()> {
        let (folder, name) = parts(target)?;
        let place = self.resolve(writer, folder)?.join(name);
        let found =
            self.slot(writer, &place)?.with_context(|| format!("it links to {target:?}, which isn't in the image"))?;
        match &mut found.node.kind {
            Kind::File { link, .. } => _ = link.get_or_insert(HardLink::new(identity.as_bytes(), 0)),
            Kind::Directory { .. } => bail!("it is a hard link to the folder {target:?}"),
            _ => {}
        }
        let node = found.node.clone();
        self.put(writer, path, node)
    }

    /// Follows no link.
    pub fn remove(&mut self, writer: &Writer, path: &Path) -> Result<()> {
        let (folder, name) = parts(path)?;
        self.existing(writer, folder).map(|entries| drop(entries.map(|entries| entries.remove(&name))))
    }

    pub fn is_empty_folder(&mut self, writer: &Writer, path: &Path) -> Result<bool> {
        Ok(self.existing(writer, path)?.is_some_and(|entries| entries.is_empty()))
    }

    pub fn empty(&mut self, writer: &Writer, path: &Path) -> Result<()> {
        self.existing(writer, path).map(|entries| entries.into_iter().for_each(BTreeMap::clear))
    }

    fn existing(&mut self, writer: &Writer, path: &Path) -> Result<Option<&mut BTreeMap<OsText, Slot>>> {
        Ok(self.slot(writer, path)?.map(|slot| slot.open(writer)).transpose()?.flatten())
    }
}

fn parts(path: &Path) -> Result<(&Path, OsText)> {
    path.parent().zip(path.file_name().map(OsText::from)).context("it is the root")
}
