//! What a real folder has of a history: the steps that were applied to it, and the snapshots that syncs took of it.
//!
//! A snapshot is a commit whose parents are all that the folder had by then, so merge bases follow from the graph.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use anyhow::Result;
use coppice_policy::Policy;
use coppice_trace::{
    Application, Commit, Event, Id, Lineage, Objects, OnConflict, OsText, Refs, Store, Writer, directory,
};

use crate::history::bases::{
    Scope, base_tree, joined_tree, leads_to, nearest_common, stored_tree, with_paths_of, without_edits,
};
use crate::history::revisions::{files_of, keep_commit, origin_of};

/// The branch of a commit that notes what an apply left out. No real one can be called so.
const WITHHELD_BRANCH: &str = "(withheld)";
/// Among the applications, that of a commit which notes an [`Export`]. The commit's own branch is git's id.
const EXPORTED_BRANCH: &str = "(exported)";
/// The same, once its step has been taken for applied.
const MERGED_BRANCH: &str = "(merged)";

/// What an apply left out. The folder lacks those changes, so they stay due, and a sync doesn't take them for undone.
pub struct Withheld {
    note: Id,
    applied: Id,
    /// It has the versions that the folder started from.
    tree: Id,
    pub paths: Vec<OsText>,
}

impl Withheld {
    /// Whether a tree has another version of a path than the folder started from.
    pub fn differs_from(&self, store: &Store, tree: Id, path: &Path) -> Result<bool> {
        let version = |tree| anyhow::Ok(directory::find(store, tree, path)?.map(|node| (node.meta.mode, node.kind)));
        Ok(version(self.tree)? != version(tree)?)
    }
}

/// A step that was made a git branch of.
#[derive(Clone)]
pub struct Export {
    note: Id,
    pub is_adopted: bool,
    pub id: Id,
    /// Git's id of the last commit.
    pub tip: String,
    /// The changed files that were kept out of it.
    pub left_out: Vec<OsText>,
}

fn is_snapshot(application: &Application) -> bool {
    application.branch.as_deref() == Some("")
}

/// Which commits of one history a real folder has the changes of.
pub struct AppliedState<'a> {
    pub store: &'a Store,
    pub origin: Lineage,
    pub folder: OsText,
    /// Newest first, and of each branch only the last.
    applications: Vec<Application>,
    /// The notes of what those left out.
    withheld: Vec<Application>,
    /// Newest first.
    pub exports: Vec<Export>,
    /// What the store doesn't know yet.
    added: Vec<Application>,
    ended: Vec<Application>,
}

/// How a revision is to be applied.
pub struct Asked<'a> {
    pub id: Id,
    pub branch: Option<&'a str>,
    /// Whether it was named as a step, and not as a branch.
    pub is_a_step: bool,
    pub replace: bool,
}

/// The trees of all that leads to some commits and was taken from a real folder, in histories that they merged too.
pub fn trees_taken_in(store: &Store, ids: &[Id]) -> Result<Vec<Id>> {
    let (mut due, mut seen, mut trees) = (ids.to_vec(), HashSet::new(), Vec::new());
    while let Some(id) = due.pop() {
        if seen.insert(id) {
            let Commit { parents, events, files, .. } = store.load(id)?;
            trees.extend(events.iter().any(|event| matches!(event, Event::Created { .. })).then_some(files));
            due.extend(parents.into_iter().chain(Event::interim_in(&events)));
        }
    }
    Ok(trees)
}

/// The real folder as some commits of one history last took it in: a snapshot, or else their step 0.
pub fn snapshot_in(store: &Store, ids: &[Id]) -> Result<Id> {
    let origin = origin_of(store, ids[0])?.id;
    for snapshot in store.refs(|refs| refs.applications(origin))?.into_iter().filter(is_snapshot) {
        if nearest_common(store, ids, snapshot.id, Scope::Project)?.contains(&snapshot.id) {
            return Ok(snapshot.id);
        }
    }
    Ok(origin)
}

impl<'a> AppliedState<'a> {
    pub fn of(store: &'a Store, folder: &Path, origin: Lineage) -> Result<Self> {
        let (mut applications, mut names) = (store.refs(|refs| refs.applications(origin.id))?, HashSet::new());
        applications.retain(|it| it.folder.path() == folder);
        let withheld = applications.extract_if(.., |it| it.branch.as_deref() == Some(WITHHELD_BRANCH)).collect();
        let mut exports = Vec::new();
        for it in
            applications.extract_if(.., |it| matches!(it.branch.as_deref(), Some(EXPORTED_BRANCH | MERGED_BRANCH)))
        {
            let Commit { parents, branch: tip, mut events, .. } = store.load(it.id)?;
            let is_adopted = it.branch.as_deref() == Some(MERGED_BRANCH);
            let left_out = if let Some(Event::Withheld { paths }) = events.pop() { paths } else { Vec::new() };
            exports.extend(parents.first().map(|&id| Export { note: it.id, is_adopted, id, tip, left_out }));
        }
        applications.retain(|it| is_snapshot(it) || it.branch.clone().is_none_or(|name| names.insert(name)));
        let (added, ended) = Default::default();
        Ok(Self { store, origin, folder: folder.into(), applications, withheld, exports, added, ended })
    }

    /// What was left out of the applied steps that lead to some commits.
    pub fn withheld_from(&self, ids: &[Id]) -> Result<Vec<Withheld>> {
        let (store, mut found) = (self.store, Vec::new());
        for note in &self.withheld {
            let Commit { parents, events, files, .. } = store.load(note.id)?;
            if let ([Event::Withheld { paths }], &[applied]) = (&events[..], &parents[..])
                && nearest_common(store, ids, applied, Scope::Project)?.contains(&applied)
            {
                found.push(Withheld { note: note.id, applied, tree: files, paths: paths.clone() });
            }
        }
        Ok(found)
    }

    /// A base from which those changes are still due.
    pub fn with_withheld(&self, base: Id, withheld: &[Withheld]) -> Result<Id> {
        stored_tree(self.store, |writer| {
            withheld
                .iter()
                .try_fold(base, |base, it| with_paths_of(writer, base, it.tree, it.paths.iter().map(OsText::path)))
        })
    }

    /// Stores a commit that says something of a step. `name` stands in place of its branch.
    fn keep_note(&self, step: Id, name: &str, files: Id, events: Vec<Event>) -> Result<Id> {
        let commit: Commit = self.store.load(step)?;
        let mut note = Commit::new(name.to_owned(), commit.policy, files);
        (note.parents, note.step, note.events) = (vec![step], commit.step + 1, events);
        keep_commit(self.store, &note)
    }

    /// Notes that the folder has a step, or with an empty `branch` that it is a snapshot of the folder.
    pub fn add(&mut self, id: Id, branch: Option<&str>) {
        let application = Application { id, branch: branch.map(str::to_owned), folder: self.folder.clone() };
        match branch {
            Some(WITHHELD_BRANCH) => self.withheld.insert(0, application.clone()),
            Some(EXPORTED_BRANCH | MERGED_BRANCH) => {}
            _ => self.applications.insert(0, application.clone()),
        }
        self.added.push(application);
    }

    pub fn end(&mut self, application: Application) {
        self.added.retain(|added| added.id != application.id);
        self.ended.push(application);
    }

    /// Notes that a step became the git commit `tip`, but for some files.
    pub fn export(&mut self, id: Id, tip: &str, left_out: Vec<OsText>) -> Result<()> {
        let note = self.keep_note(id, tip, files_of(self.store, id)?, vec![Event::Withheld { paths: left_out }])?;
        self.add(note, Some(EXPORTED_BRANCH));
        Ok(())
    }

    /// Notes that the folder has an export's step. That happens once, so the step can be taken back as any other.
    pub fn adopt(&mut self, export: &Export) {
        self.end_note(export.note);
        self.add(export.note, Some(MERGED_BRANCH));
        self.add(export.id, None);
    }

    fn end_note(&mut self, id: Id) {
        // Without its branch, ending it ends no other note.
        self.end(Application { id, branch: None, folder: self.folder.clone() });
    }

    /// Notes that the folder lacks a step's changes to some paths, from a base.
    pub fn withhold(&mut self, id: Id, base: Id, paths: Vec<OsText>) -> Result<()> {
        if !paths.is_empty() {
            let note = self.keep_note(id, WITHHELD_BRANCH, base, vec![Event::Withheld { paths }])?;
            self.add(note, Some(WITHHELD_BRANCH));
        }
        Ok(())
    }

    /// Notes what an apply of `id` leaves out. Of the `earlier` notes it settles the paths that it changes and writes. The
    /// others stay with their own step, since other branches may share that.
    pub fn settle(
        &mut self,
        earlier: Vec<Withheld>,
        (id, base): (Id, Id),
        mut left_out: BTreeSet<OsText>,
    ) -> Result<()> {
        let (files, mut noted) = (files_of(self.store, id)?, BTreeSet::new());
        for note in earlier {
            let mut open = Vec::new();
            for path in &note.paths {
                if left_out.contains(path) || !note.differs_from(self.store, files, path.path())? {
                    open.push(path.clone());
                }
            }
            if self.leads_to(note.applied, id)? {
                noted.extend(open.iter().cloned());
            }
            if open != note.paths {
                self.end_note(note.note);
                self.withhold(note.applied, note.tree, open)?;
            }
        }
        left_out.retain(|path| !noted.contains(path));
        self.withhold(id, base, left_out.into_iter().collect())
    }

    pub fn leads_to(&self, older: Id, newer: Id) -> Result<bool> {
        leads_to(self.store, older, newer)
    }

    pub fn has(&self, id: Id) -> Result<bool> {
        Ok(nearest_common(self.store, &self.ids(), id, Scope::Project)?.contains(&id))
    }

    fn ids(&self) -> Vec<Id> {
        self.applications.iter().map(|it| it.id).chain([self.origin.id]).collect()
    }

    pub fn has_others_than(&self, branch: Option<&str>) -> bool {
        self.applications.iter().any(|other| !is_snapshot(other) && other.branch.as_deref() != branch)
    }

    /// The parents of a new snapshot: the last one, and what was applied since.
    pub fn parents(&self) -> Vec<Id> {
        let since = self.applications.iter().position(is_snapshot).unwrap_or(self.applications.len());
        let (mut parents, mut seen) = (self.ids(), HashSet::new());
        parents.truncate(since + 1);
        parents.reverse();
        parents.retain(|id| seen.insert(*id));
        parents
    }

    /// What an apply takes back: what the branch has been rolled back from, what follows an earlier step, or all others.
    pub fn withdrawn_by(&self, asked: &Asked) -> Result<Vec<Application>> {
        let mut withdrawn = Vec::new();
        for other in self.applications.iter().filter(|it| !is_snapshot(it)) {
            let is_same_branch = asked.branch.is_some() && other.branch.as_deref() == asked.branch;
            let is_due = asked.replace || is_same_branch || asked.is_a_step && self.leads_to(asked.id, other.id)?;
            if is_due && !self.leads_to(other.id, asked.id)? {
                withdrawn.push(other.clone());
            }
        }
        Ok(withdrawn)
    }

    /// The tree whose difference from the revision's is to be written.
    pub fn base_for(&self, id: Id, withdrawn: &[Application], policy: &Policy) -> Result<Id> {
        let (store, start) = (self.store, (self.origin.files, Scope::Project));
        // The same step is checked afresh, unless the folder has moved on from it.
        let others = Vec::from_iter(self.ids().into_iter().filter(|other| *other != id));
        if withdrawn.is_empty()
            && self.ids().contains(&id)
            && !nearest_common(store, &others, id, Scope::Project)?.contains(&id)
        {
            return files_of(store, snapshot_in(store, &[id])?);
        }
        let mut bases = nearest_common(store, &self.ids(), id, Scope::Project)?;
        if withdrawn.is_empty() {
            return stored_tree(store, |writer| base_tree(store, writer, &bases, start.0, start.1));
        }
        for later in withdrawn.iter().rev() {
            let implied = nearest_common(store, &bases, later.id, Scope::Project)?;
            bases.retain(|base| !implied.contains(base));
            bases.push(later.id);
        }
        stored_tree(store, |writer| {
            let tree = joined_tree(store, writer, &bases, start, OnConflict::Take)?;
            // What a sync had brought into those steps is the user's own, and is not taken back with them.
            let is_taken_back = |snapshot| {
                let is_in_base = nearest_common(store, &bases, snapshot, Scope::Project)?.contains(&snapshot);
                Ok(is_in_base && !self.leads_to(snapshot, id)?)
            };
            self.without_synced(writer, tree, &is_taken_back, policy)
        })
    }

    /// A commit's files, without the user's edits that syncs have brought into them.
    pub fn own_files(&self, id: Id, policy: &Policy) -> Result<Id> {
        let files = files_of(self.store, id)?;
        stored_tree(self.store, |writer| {
            self.without_synced(writer, files, &|snapshot| self.leads_to(snapshot, id), policy)
        })
    }

    /// A tree without the user's edits in some snapshots.
    fn without_synced(
        &self,
        writer: &mut Writer,
        mut tree: Id,
        is_meant: &dyn Fn(Id) -> Result<bool>,
        policy: &Policy,
    ) -> Result<Id> {
        for snapshot in self.store.refs(|refs| refs.applications(self.origin.id))?.into_iter().filter(is_snapshot) {
            if is_meant(snapshot.id)? {
                let (commit, start) = (self.store.load::<Commit>(snapshot.id)?, (self.origin.files, Scope::Project));
                let before = joined_tree(self.store, writer, &commit.parents, start, OnConflict::Take)?;
                tree = without_edits(writer, tree, [before, commit.files], policy)?;
            }
        }
        Ok(tree)
    }

    /// The `withdrawn` applications, and all others that were built on what those take back from `id`.
    pub fn ended_with(&self, id: Id, withdrawn: &[Application]) -> Result<Vec<Application>> {
        let mut ended = withdrawn.to_vec();
        for other in self.applications.iter().filter(|other| !withdrawn.is_empty() && !withdrawn.contains(other)) {
            let ids = Vec::from_iter(withdrawn.iter().map(|it| it.id));
            for shared in nearest_common(self.store, &ids, other.id, Scope::Project)? {
                // A snapshot that they only stood on stays, since its edits do.
                let is_stood_on = is_snapshot(other) && shared == other.id;
                if !is_stood_on && !self.leads_to(shared, id)? {
                    ended.push(other.clone());
                    break;
                }
            }
        }
        Ok(ended)
    }

    /// Puts in force all that was noted.
    pub fn record(&self, refs: &Refs) -> coppice_trace::Result<()> {
        self.ended.iter().try_for_each(|application| refs.withdraw_application(self.origin.id, application))?;
        self.added.iter().try_for_each(|application| refs.add_application(self.origin.id, application))
    }
}
