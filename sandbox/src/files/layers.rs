//! File trees as folders that overlayfs can stack. They are a cache: any of them can be made again from the store.
//!
//! A layer holds the difference between its tree and the tree below. A new layer takes in those below it that
//! aren't much larger, so a stack's height grows with the logarithm of its history.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_trace::codec::{self, Encoding, Format};
use coppice_trace::{Id, Kind, Node, Objects, OsText, directory, disk};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, XattrFlags};
use serde::{Deserialize, Serialize};

/// Up to this height nothing is merged.
const FREE_HEIGHT: usize = 4;
/// What making one entry costs, in bytes of copying.
const ENTRY_WEIGHT: u64 = 32 << 10;

#[derive(Serialize, Deserialize)]
struct Label {
    below: Option<Id>,
    weight: u64,
    /// The names of each file that has several.
    links: Arc<Vec<Vec<OsText>>>,
}

impl Format for Label {
    const NAME: &'static str = "layer";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Json;
}

struct Layer {
    tree: Id,
    files: PathBuf,
    label: Label,
    below: Option<Stack>,
}

/// The layers that together show one tree. They stay on disk for as long as this is kept.
#[derive(Clone)]
pub struct Stack(Arc<Layer>);

impl Stack {
    fn layers(&self) -> impl Iterator<Item = &Layer> {
        std::iter::successors(Some(&*self.0), |layer| layer.below.as_ref().map(|below| &*below.0))
    }

    pub fn tree(&self) -> Id {
        self.0.tree
    }

    pub(crate) fn folders(&self) -> Vec<OsText> {
        self.layers().map(|layer| layer.files.clone().into()).collect()
    }

    /// By layer. Some of the names may since have been deleted or replaced in a higher layer.
    pub(crate) fn hard_links(&self) -> Vec<Arc<Vec<Vec<OsText>>>> {
        self.layers().map(|layer| layer.label.links.clone()).collect()
    }

    pub fn has_hard_links(&self) -> bool {
        self.layers().any(|layer| !layer.label.links.is_empty())
    }
}

pub struct Layers {
    folder: PathBuf,
    /// Each behind its own lock, so that a tree is laid out once and others needn't wait for it.
    stacks: Mutex<HashMap<Id, Arc<Mutex<Option<Stack>>>>>,
}

impl Layers {
    /// Layers are never synced, so `folder` must not have lived through a crash of the machine.
    pub fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).with_context(|| format!("making {}", folder.display()))?;
        Ok(Self { folder, stacks: Mutex::default() })
    }

    pub fn contains(&self, tree: Id) -> bool {
        self.folder.join(tree.to_string()).exists()
    }

    /// Hands `remove` the folder of each layer that no [`Stack`] has, and returns the trees of the others.
    /// Nothing may ask for a stack meanwhile.
    pub fn sweep(&self, mut remove: impl FnMut(&Path)) -> Result<Vec<Id>> {
        let mut stacks = self.stacks.lock();
        // Letting go of one layer may be the last hold on the one below it.
        let is_unused =
            |slot: &Mutex<Option<Stack>>| slot.lock().as_ref().is_none_or(|own| Arc::strong_count(&own.0) == 1);
        while stacks.extract_if(|_, slot| is_unused(slot)).count() > 0 {}
        let mut unused = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let tree = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if entry.file_type()?.is_dir() && !tree.is_some_and(|tree| stacks.contains_key(&tree)) {
                unused.push(entry.path());
            }
        }
        unused.iter().for_each(|folder| remove(folder));
        Ok(stacks.keys().copied().collect())
    }

    /// The stack for `tree`. If there is none yet, `ancestor` is asked for an earlier tree that has one, and
    /// `progress` is told how many entries have been made, of how many.
    pub fn stack(
        &self,
        objects: &impl Objects,
        tree: Id,
        ancestor: &dyn Fn() -> Result<Option<Id>>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Stack> {
        let slot = self.stacks.lock().entry(tree).or_default().clone();
        let mut slot = slot.lock();
        if let Some(stack) = &*slot {
            return Ok(stack.clone());
        }
        let folder = self.folder.join(tree.to_string());
        let mut existing =
            |tree: Option<Id>| tree.map(|tree| self.stack(objects, tree, &|| Ok(None), progress)).transpose();
        let (label, below) = if self.contains(tree) {
            let label: Label = codec::decode(&fs::read(folder.join("label"))?)?;
            let below = existing(label.below)?;
            (label, below)
        } else {
            let below = existing(ancestor()?)?;
            let draft = folder.with_extension("new");
            let made = lay_out(objects, tree, below, &draft, progress)
                .and_then(|made| Ok(fs::rename(&draft, &folder).map(|()| made)?));
            made.inspect_err(|_| drop(fs::remove_dir_all(&draft))).context("laying out the step's files")?
        };
        Ok(slot.insert(Stack(Arc::new(Layer { tree, files: folder.join("files"), label, below }))).clone())
    }
}

fn lay_out(
    objects: &impl Objects,
    tree: Id,
    mut below: Option<Stack>,
    draft: &Path,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<(Label, Option<Stack>)> {
    let plan_over =
        |below: &Option<Stack>| plan(objects, below.as_ref().map_or_else(directory::empty, Stack::tree), tree);
    let mut entries = plan_over(&below)?;
    let (mut merged, height) =
        (measure(&entries).1, |below: &Option<Stack>| below.iter().flat_map(Stack::layers).count());
    let before = height(&below);
    while let Some(layer) = below.clone().filter(|next| before >= FREE_HEIGHT && next.0.label.weight <= 2 * merged) {
        merged += layer.0.label.weight;
        below.clone_from(&layer.0.below);
    }
    if height(&below) != before {
        entries = plan_over(&below)?;
    }

    let (total, weight) = measure(&entries);
    let _ = fs::remove_dir_all(draft);
    fs::create_dir_all(draft.join("files"))?;
    let root = File::open(draft.join("files"))?;
    let mut made = 0;
    let mut step = || {
        made += 1;
        progress(made, total);
    };
    let mut mason = Mason { objects, root: root.as_fd(), links: HashMap::new(), step: &mut step };
    mason.build(root.as_fd(), Path::new("/"), &entries)?;
    let links = Arc::new(mason.links.into_values().filter(|names| names.len() > 1).collect());
    let label = Label { below: below.as_ref().map(Stack::tree), weight, links };
    fs::write(draft.join("label"), codec::encode(&label))?;
    Ok((label, below))
}

struct Planned {
    name: OsText,
    node: Node,
    /// Whether a directory hides what is below it.
    is_opaque: bool,
    entries: Vec<Planned>,
}

fn plan(objects: &impl Objects, old: Id, new: Id) -> Result<Vec<Planned>> {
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
fn measure(entries: &[Planned]) -> (u64, u64) {
    entries.iter().fold((0, 0), |(count, weight), entry| {
        let (inner_count, inner_weight) = measure(&entry.entries);
        let bytes = entry.node.content().map_or(0, |content| content.size);
        (count + 1 + inner_count, weight + ENTRY_WEIGHT + bytes + inner_weight)
    })
}

struct Mason<'a, O> {
    objects: &'a O,
    root: BorrowedFd<'a>,
    /// The names made so far for each file that has several.
    links: HashMap<(coppice_trace::HardLink, Id), Vec<OsText>>,
    step: &'a mut dyn FnMut(),
}

impl<O: Objects> Mason<'_, O> {
    fn build(&mut self, folder: BorrowedFd, path: &Path, entries: &[Planned]) -> Result<()> {
        for entry in entries {
            let path = path.join(&entry.name);
            self.make(folder, &path, entry).map_err(|error| error.at(&path))?;
            if entry.node.entries().is_some() {
                let inner = disk::open_directory(folder, &entry.name)?;
                if entry.is_opaque {
                    rustix::fs::fsetxattr(&inner, super::OPAQUE, b"y", XattrFlags::empty())?;
                }
                self.build(inner.as_fd(), &path, &entry.entries)?;
                disk::write_meta(&inner, &entry.node.meta).map_err(|error| error.at(&path))?;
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
                let first = crate::room::relative(first.path());
                return Ok(rustix::fs::linkat(self.root, first, folder, &*entry.name, AtFlags::empty())?);
            }
        }
        disk::create(self.objects, folder, &entry.name, &entry.node)
    }
}
