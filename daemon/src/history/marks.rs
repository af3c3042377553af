//! Marks all that a store has to keep.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use coppice_images::Unpacked;
use coppice_runtime::api::Share;
use coppice_trace::{Content, Id, Objects, Root, Store};

use super::reach::{Visitor, Walker};

/// The marked objects, and the bytes that they take.
#[derive(Default)]
pub struct Marked {
    ids: HashSet<Id>,
    sizes: HashMap<Id, u64>,
    /// The bases of each delta.
    bases: HashMap<Id, Vec<Id>>,
    bytes: u64,
    memory_bytes: u64,
}

impl Marked {
    fn add(&mut self, id: Id) -> u64 {
        let size = if self.ids.insert(id) { self.sizes.get(&id).copied().unwrap_or(0) } else { 0 };
        self.bytes += size;
        size + self.bases.remove(&id).into_iter().flatten().map(|base| self.add(base)).sum::<u64>()
    }
}

impl Visitor for Marked {
    fn visit(&mut self, id: Id) -> Result<()> {
        self.add(id);
        Ok(())
    }

    fn visit_pages(&mut self, id: Id) -> Result<()> {
        self.memory_bytes += self.add(id);
        Ok(())
    }
}

pub struct Marks<'a> {
    store: &'a Store,
    commits: HashSet<Id>,
    /// Those of them that were marked without their images. A pull can make one whole again.
    thinned: Vec<Id>,
    objects: Walker<'a, Marked>,
}

impl<'a> Marks<'a> {
    /// `objects` are the store's, with their sizes.
    pub fn new(store: &'a Store, objects: &[(Id, u64)]) -> Result<Self> {
        let mut marked = Marked { sizes: objects.iter().copied().collect(), ..Marked::default() };
        for (delta, base) in store.refs(|refs| refs.deltas())? {
            marked.bases.entry(delta).or_default().push(base);
        }
        Ok(Self { store, commits: HashSet::new(), thinned: Vec::new(), objects: Walker::new(store, marked) })
    }

    /// Marks each branch's history, and gives what that added, largest first. What several share counts for the oldest.
    pub fn branches(&mut self) -> Result<Vec<Share>> {
        let (mut branches, mut shares) = (self.store.refs(|refs| refs.branches())?, Vec::new());
        branches.sort_by_key(|branch| branch.since);
        for branch in branches {
            let Marked { bytes, memory_bytes, .. } = self.objects.visitor;
            self.objects.events(&branch.pending)?;
            self.objects.visitor.add(branch.policy);
            self.commits([branch.tip].into_iter().chain(branch.saved).collect())?;
            let now = &self.objects.visitor;
            shares.push(Share {
                branch: branch.name,
                bytes: now.bytes - bytes,
                memory_bytes: now.memory_bytes - memory_bytes,
            });
        }
        shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
        Ok(shares)
    }

    /// Marks what else has to stay, such as what was abandoned after `since`.
    pub fn others(&mut self, since: i64) -> Result<()> {
        let store = self.store;
        let (mut due, thinned) = store.refs(|refs| Ok((refs.abandoned_after(since)?, refs.thinned()?)))?;
        for id in self.thinned.extract_if(.., |id| !thinned.contains(id)) {
            self.commits.remove(&id);
            due.push(id);
        }
        for root in store.pinned() {
            match root {
                Root::Commit(id) => due.push(id),
                Root::Image(id) => self.objects.image(id)?,
                Root::Tree(id) => self.objects.tree(id)?,
                Root::Content(content) => self.objects.content(content)?,
            }
        }
        self.commits(due)?;
        for known in store.refs(|refs| refs.images())? {
            self.objects.visitor.add(known.id);
            let advice =
                || format!("cannot tell what the image {0} needs; run `coppice images remove {0}`", known.name);
            let image: Unpacked = store.load(known.id).with_context(advice)?;
            let mut trees = image.layers.iter().map(|level| level.files).chain([image.files]);
            trees.try_for_each(|tree| self.objects.tree(tree)).with_context(advice)?;
        }
        // The next `apply` of a history compares the folder with what was applied before.
        for origin in store.refs(|refs| refs.applied_origins())? {
            if self.commits.contains(&origin) {
                self.commits(store.refs(|refs| refs.applications(origin))?.iter().map(|applied| applied.id).collect())?;
            }
        }
        let answers =
            store.refs(|refs| refs.answers())?.into_iter().filter(|(_, after, _)| self.commits.contains(after));
        answers.into_iter().try_for_each(|(.., response)| self.objects.content(response.body))
    }

    /// Marks some commits with their histories.
    pub fn commits(&mut self, mut due: Vec<Id>) -> Result<()> {
        while let Some(id) = due.pop() {
            if self.commits.insert(id) {
                let advice = || {
                    format!(
                        "cannot tell what {} needs; leave it behind with a rollback or discard, then run `coppice gc --keep 0`",
                        id.short()
                    )
                };
                self.thinned.extend(self.store.is_thinned(id)?.then_some(id));
                due.extend(self.objects.commit(id).with_context(advice)?);
                let terms = self.store.refs(|refs| refs.terms(id))?.into_iter();
                terms
                    .flat_map(|terms| terms.policy.into_iter().chain([terms.receipt]))
                    .try_for_each(|id| self.objects.visitor.visit(id))?;
            }
        }
        Ok(())
    }

    pub fn tree(&mut self, tree: Id) -> Result<()> {
        self.objects.tree(tree)
    }

    pub fn unmarked_commits(&self) -> Result<Vec<Id>> {
        let all = self.store.refs(|refs| refs.commits())?;
        Ok(all.into_iter().map(|commit| commit.id).filter(|id| !self.commits.contains(id)).collect())
    }

    pub fn has_content(&self, content: Content) -> bool {
        self.objects.has_walked(content)
    }

    pub fn lacks(&self, id: Id) -> bool {
        !self.objects.visitor.ids.contains(&id)
    }
}
