//! File trees as folders that overlayfs can stack. They are a cache: any of them can be made again from the store.
//!
//! A layer holds the difference between its tree and the tree below. A new layer takes in those below it that
//! aren't much larger, so a stack's height grows with the logarithm of its history.

mod builder;
mod checker;
mod eviction;
mod handback;

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use builder::{LayerBuilder, measure, plan};
use coppice_trace::codec::{self, Encoding, Format};
use coppice_trace::{AnyId, Id, IdMap, LogFailure, Objects, OsText, Owner, directory};
use handback::ClosedFolders;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::changes::CLOCK_TICK;

/// Up to this height nothing is merged.
const FREE_HEIGHT: usize = 4;

#[derive(Serialize, Deserialize)]
struct Label {
    below: Option<Id>,
    weight: u64,
    /// What it takes on disk.
    bytes: u64,
    /// No entry that has this change time or an earlier one has been touched since it was made.
    made: SystemTime,
    /// The names of each file that has several.
    links: Arc<Vec<Vec<OsText>>>,
    /// The map of ids for which its files' owners are written.
    #[serde(default)]
    ids: IdMap,
    /// Whether some entry has an id beyond their range.
    #[serde(default)]
    exceeds_range: bool,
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
    is_damaged: AtomicBool,
    used: Mutex<SystemTime>,
}

/// The layers that together show one tree. They stay on disk for as long as this is kept.
#[derive(Clone)]
pub struct Stack(Arc<Layer>);

impl Stack {
    fn layers(&self) -> impl Iterator<Item = &Layer> {
        std::iter::successors(Some(&*self.0), |layer| layer.below.as_ref().map(|below| &*below.0))
    }

    /// Fails once [`Layers::check`] has found damage in it.
    pub fn check_intact(&self) -> Result<()> {
        let is_damaged = self.layers().any(|layer| layer.is_damaged.load(Ordering::Relaxed));
        ensure!(!is_damaged, "the cached copy of its files is damaged, and is in use until `coppice daemon stop`");
        Ok(())
    }

    pub fn tree(&self) -> Id {
        self.0.tree
    }

    /// A file that has an id beyond the range which it is laid out for. Root stands in for such an owner.
    pub fn beyond_range(&self, objects: &impl Objects) -> Result<Option<(PathBuf, AnyId)>> {
        if !self.layers().any(|layer| layer.label.exceeds_range) {
            return Ok(None);
        }
        let mut folders = vec![(PathBuf::from("/"), self.tree())];
        while let Some((folder, entries)) = folders.pop() {
            for (name, node) in directory::list(objects, entries)? {
                if let Some(id) = self.0.label.ids.lacked_by(&node.meta) {
                    return Ok(Some((folder.join(&name), id)));
                }
                folders.extend(node.entries().map(|entries| (folder.join(&name), entries)));
            }
        }
        Ok(None)
    }

    /// Where the topmost layer that has a path has it. The caller knows from the tree that it is there.
    pub fn file(&self, path: &Path) -> Option<PathBuf> {
        self.places(path).next()
    }

    /// Where each layer that has a path has it, topmost first.
    pub fn places(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        let places = self.layers().map(move |layer| layer.files.join(crate::mounts::relative(path)));
        places.filter(|place| place.symlink_metadata().is_ok())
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
    /// At least what all of them take.
    bytes: AtomicU64,
}

impl Layers {
    /// Layers are never synced, so `folder` must not have lived through a crash of the machine.
    pub fn open(folder: PathBuf) -> Result<Self> {
        fs::create_dir_all(&folder).with_context(|| format!("making {}", folder.display()))?;
        Ok(Self { folder, stacks: Mutex::default(), bytes: (u64::MAX / 2).into() })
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

    /// The stack for `tree`, in a sandbox that has `ids`. If there is none yet, `ancestor` is asked for an earlier tree that has one, and
    /// `progress` is told how many entries have been made, of how many.
    pub fn stack(
        &self,
        objects: &impl Objects,
        (tree, ids): (Id, IdMap),
        ancestor: &dyn Fn() -> Result<Option<Id>>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Stack> {
        // Without a range all files are the user's own, whoever that is inside.
        let ids = if let IdMap::Sole(_) = ids { IdMap::Sole(Owner::ROOT) } else { ids };
        let slot = self.stacks.lock().entry(tree).or_default().clone();
        let mut slot = slot.lock();
        if let Some(stack) = &*slot {
            ensure!(stack.0.label.ids == ids, "the same files are in use both as an image's and as the host's");
            *stack.0.used.lock() = SystemTime::now();
            return stack.check_intact().map(|()| stack.clone());
        }
        let folder = self.folder.join(tree.to_string());
        let was_there = self.contains(tree);
        let (label, below) = match was_there.then(|| self.adopt(objects, (tree, ids), progress)) {
            Some(Ok(adopted)) => adopted,
            _ => {
                let below = ancestor()?
                    .filter(|below| !was_there && self.stands_firm(*below, ids))
                    .and_then(|below| self.stack(objects, (below, ids), &|| Ok(None), progress).ok());
                let draft = folder.with_extension("new");
                // Damage to an earlier tree is nothing to this one.
                let made = match lay_out(objects, (tree, ids), below.clone(), &draft, progress) {
                    Err(error) if below.is_some() && error.downcast_ref().is_some_and(is_damage) => {
                        lay_out(objects, (tree, ids), None, &draft, progress)
                    }
                    made => made,
                };
                let made = made.and_then(|made| {
                    Ok(self.discard(tree).and_then(|()| fs::rename(&draft, &folder)).map(|()| made)?)
                });
                let made = made.inspect_err(|_| fs::remove_dir_all(&draft).or_debug("remove a draft of a layer"));
                let made = made.context("laying out the step's files")?;
                self.bytes.fetch_add(made.0.bytes, Ordering::SeqCst);
                made
            }
        };
        Ok(slot
            .insert(Stack(Arc::new(Layer {
                tree,
                files: folder.join("files"),
                label,
                below,
                is_damaged: false.into(),
                used: SystemTime::now().into(),
            })))
            .clone())
    }

    /// What an earlier daemon laid out is checked once before it is trusted. Only files that were touched since are read.
    fn adopt(
        &self,
        objects: &impl Objects,
        (tree, ids): (Id, IdMap),
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<(Label, Option<Stack>)> {
        let label = self.label(tree)?;
        ensure!(label.ids == ids, "it has other owners");
        ensure!(self.first_difference(objects, tree, &label, Some(label.made), progress)?.is_none(), "it is damaged");
        if ids.range().is_some() {
            ClosedFolders::restore(&self.folder.join(tree.to_string()), ids)?;
        }
        let below = label.below.map(|below| self.stack(objects, (below, ids), &|| Ok(None), progress)).transpose()?;
        Ok((label, below))
    }

    /// Whether all the layers under this one are there, for these ids. A missing one may be the very one that is being made.
    fn stands_firm(&self, tree: Id, ids: IdMap) -> bool {
        let mut chain =
            std::iter::successors(Some(self.label(tree)), |label| Some(self.label(label.as_ref().ok()?.below?)));
        chain.all(|label| label.is_ok_and(|label| label.ids == ids))
    }

    fn label(&self, tree: Id) -> Result<Label> {
        Ok(codec::decode(&fs::read(self.folder.join(tree.to_string()).join("label"))?)?)
    }

    fn first_difference(
        &self,
        objects: &impl Objects,
        tree: Id,
        label: &Label,
        trusted_until: Option<SystemTime>,
        progress: &mut dyn FnMut(u64, u64),
    ) -> Result<Option<PathBuf>> {
        let entries = plan(objects, label.below.unwrap_or_else(directory::empty), tree)?;
        checker::first_difference(
            objects,
            &self.folder.join(tree.to_string()).join("files"),
            &entries,
            (&label.links, trusted_until),
            progress,
        )
    }

    /// Removes a layer. Its label goes first, so that a kill leaves nothing that could be adopted.
    fn discard(&self, tree: Id) -> std::io::Result<()> {
        let folder = self.folder.join(tree.to_string());
        fs::remove_file(folder.join("label")).or_debug("remove a layer's label");
        fs::remove_dir_all(&folder).or_else(|error| if folder.exists() { Err(error) } else { Ok(()) })
    }

    /// Names each layer that differs from its tree, and removes it unless it is in use.
    pub fn check(&self, objects: &impl Objects) -> Result<Vec<String>> {
        let (mut problems, entries) = (Vec::new(), fs::read_dir(&self.folder).into_iter().flatten().flatten());
        for tree in entries.filter_map(|entry| entry.file_name().to_str()?.parse::<Id>().ok()) {
            let slot = self.stacks.lock().entry(tree).or_default().clone();
            let slot = slot.lock();
            // It has just been evicted.
            if !self.contains(tree) {
                continue;
            }
            // Where the store can't say what it should be, it may be the last good copy.
            let compare = |label| self.first_difference(objects, tree, &label, None, &mut |_, _| ());
            let Ok(Some(path)) = self.label(tree).map_or(Ok(Some("/".into())), compare) else { continue };
            let remedy = match &*slot {
                Some(stack) => {
                    stack.0.is_damaged.store(true, Ordering::Relaxed);
                    "the branches on it are refused until `coppice daemon stop`"
                }
                None => self.discard(tree).map(|()| "it will be laid out again")?,
            };
            problems.push(format!("the cached copy of {} in layers/{tree} is damaged; {remedy}", path.display()));
        }
        Ok(problems)
    }
}

fn is_damage(error: &coppice_trace::Error) -> bool {
    matches!(error, coppice_trace::Error::Damaged(_) | coppice_trace::Error::Missing(_))
}

fn lay_out(
    objects: &impl Objects,
    (tree, ids): (Id, IdMap),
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
    fs::remove_dir_all(draft).or_debug("remove a draft of a layer");
    fs::create_dir_all(draft.join("files"))?;
    let root = File::open(draft.join("files"))?;
    let mut made = 0;
    let mut step = || {
        made += 1;
        progress(made, total);
    };
    let mut builder = LayerBuilder {
        objects,
        root: root.as_fd(),
        ids,
        closed: ClosedFolders::default(),
        exceeds_range: false,
        links: HashMap::new(),
        bytes: 0,
        step: &mut step,
    };
    builder.build(root.as_fd(), Path::new("/"), &entries)?;
    let links = Arc::new(builder::kept_linked(&builder.links).cloned().collect());
    // A file's times lag the clock by up to a tick.
    let made = SystemTime::now() - CLOCK_TICK;
    let LayerBuilder { closed, exceeds_range, bytes, .. } = builder;
    if ids.range().is_some() {
        closed.save(draft)?;
    }
    let label = Label { below: below.as_ref().map(Stack::tree), weight, bytes, made, links, ids, exceeds_range };
    fs::write(draft.join("label"), codec::encode(&label))?;
    Ok((label, below))
}
