//! Works out the entries of a layer, and makes them.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use anyhow::Result;
use coppice_trace::{Id, IdMap, Kind, Node, Objects, OsText, directory, disk};
use rustix::fs::{AtFlags, XattrFlags};

use super::handback::ClosedFolders;

/// What making one entry costs, in bytes of copying.
const ENTRY_WEIGHT: u64 = 32 << 10;

const BLOCK: u64 = 4096;

pub struct Planned {
    pub name: OsText,
    pub node: Node,
    /// Whether a directory hides what is below it.
    is_opaque: bool,
    pub entries: Vec<Planned>,
}

pub fn plan(objects: &impl Objects, old: Id, new: Id) -> Result<Vec<Planned>> {
    let mut planned = Vec::new();
    for (name, old, new) in directory::differences(objects, old, new)? {
        let node = new.unwrap_or_else(Node::whiteout);
        let (mut is_opaque, mut entries) = (false, Vec::new());
        if let Some(new) = node.entries() {
            // An overlay stops by itself at anything that isn't a directory.
            let kept = old.filter(|old| old.is_opaque() || !node.is_opaque()).and_then(|old| old.entries());
            is_opaque = kept.is_none() && node.is_opaque();
            entries = plan(objects, kept.unwrap_or_else(directory::empty), new)?;
        }
        planned.push(Planned { name, node, is_opaque, entries });
    }
    Ok(planned)
}

/// The number of entries, and their weight.
pub fn measure(entries: &[Planned]) -> (u64, u64) {
    entries.iter().fold((0, 0), |(count, weight), entry| {
        let (inner_count, inner_weight) = measure(&entry.entries);
        let bytes = entry.node.content().map_or(0, |content| content.size);
        (count + 1 + inner_count, weight + ENTRY_WEIGHT + bytes + inner_weight)
    })
}

pub type Links = HashMap<(coppice_trace::HardLink, Id), Vec<OsText>>;

/// The names that a write mustn't part. Nearly every image has hard links, and guarding those would slow every write.
pub fn kept_linked(links: &Links) -> impl Iterator<Item = &Vec<OsText>> {
    links.iter().filter(|((link, _), names)| link.names > 0 && names.len() > 1).map(|(_, names)| names)
}

pub struct LayerBuilder<'a, O> {
    pub objects: &'a O,
    pub root: BorrowedFd<'a>,
    pub ids: IdMap,
    pub closed: ClosedFolders,
    /// Whether an entry so far has an id beyond the range.
    pub exceeds_range: bool,
    /// The names made so far for each file that has several.
    pub links: Links,
    /// What the entries so far take on disk, if they have no holes.
    pub bytes: u64,
    pub step: &'a mut dyn FnMut(),
}

impl<O: Objects> LayerBuilder<'_, O> {
    pub fn build(&mut self, folder: BorrowedFd, path: &Path, entries: &[Planned]) -> Result<()> {
        for entry in entries {
            let path = path.join(&entry.name);
            self.make(folder, &path, entry).map_err(|error| error.at(&path))?;
            self.exceeds_range |= self.ids.range().is_some() && self.ids.lacked_by(&entry.node.meta).is_some();
            if entry.node.entries().is_some() {
                let inner = disk::open_directory(folder, &entry.name)?;
                if entry.is_opaque {
                    rustix::fs::fsetxattr(&inner, crate::files::OPAQUE, b"y", XattrFlags::empty())?;
                }
                self.build(inner.as_fd(), &path, &entry.entries)?;
                disk::write_meta_for(self.ids, &inner, &entry.node.meta).map_err(|error| error.at(&path))?;
                self.closed.note(&path, &entry.node.meta, self.ids);
            }
            (self.step)();
        }
        Ok(())
    }

    fn make(&mut self, folder: BorrowedFd, path: &Path, entry: &Planned) -> coppice_trace::Result<()> {
        if let Kind::File { content, link: Some(link) } = entry.node.kind {
            let names = self.links.entry((link, content.id)).or_default();
            names.push(path.into());
            if let [first, _, ..] = &names[..] {
                let first = crate::mounts::relative(first.path());
                return Ok(rustix::fs::linkat(self.root, first, folder, &*entry.name, AtFlags::empty())?);
            }
        }
        self.bytes += entry.node.content().map_or(BLOCK, |content| content.size.next_multiple_of(BLOCK));
        disk::create_for(self.ids, self.objects, folder, &entry.name, &entry.node)
    }
}
