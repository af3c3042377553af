//! What a real folder has of a history: the steps that were applied to it, and the snapshots that syncs took of it.
//!
//! A snapshot is a commit whose parents are all that the folder had by then, so merge bases follow from the graph.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use coppice_sandbox::Policy;
use coppice_trace::merge::OnConflict;
use coppice_trace::{Application, Commit, Event, Id, Lineage, Objects, OsText, Refs};

use super::base::{Scope, leads_to, nearest_common, with_paths_of, without_edits};
use crate::Error;
use crate::runtime::Runtime;

/// The branch of a commit that notes what an apply left out. No real one can be called so.
const WITHHELD_BRANCH: &str = "(withheld)";

/// What an apply left out. The folder lacks those changes, so they stay due, and a sync doesn't take them for undone.
pub struct Withheld {
    application: Application,
    /// It has the versions that the folder started from.
    pub tree: Id,
    pub paths: Vec<OsText>,
}

fn is_snapshot(application: &Application) -> bool {
    application.branch.as_deref() == Some("")
}

/// A real folder that stands for a history's project.
#[derive(Clone)]
pub struct Target {
    pub path: PathBuf,
    /// Whether the history began there, and so has its repositories.
    pub is_the_project: bool,
    /// Whether the steps' owners are this machine's users.
    pub has_same_owners: bool,
}

pub struct Held<'a> {
    runtime: &'a Runtime,
    origin: Lineage,
    folder: OsText,
    /// Newest first, and of each branch only the last.
    applications: Vec<Application>,
    /// The notes of what those left out.
    withheld: Vec<Application>,
}

/// How a revision is to be applied.
pub struct Asked<'a> {
    pub id: Id,
    pub branch: Option<&'a str>,
    /// Whether it was named as a step, and not as a branch.
    pub is_a_step: bool,
    pub replace: bool,
}

impl Runtime {
    /// `action` is such as "apply main".
    pub(super) fn target_of(&self, action: &str, dir: Option<&OsText>, origin: Id, policy: &Policy) -> Result<Target> {
        let place = match &policy.image {
            _ if self.is_pulled(origin)? => Some("on another machine"),
            Some(image) if !image.has_folder => Some("in its image"),
            _ => None,
        };
        let path = match (dir, place) {
            (Some(dir), _) => self.project_at(dir)?,
            (None, None) => policy.project.path().to_owned(),
            (None, Some(place)) => {
                let error = Error::conflict(format!("cannot {action}: its project, {}, was {place}", policy.project));
                bail!(error.hint("name the folder with --dir"))
            }
        };
        let is_the_project = place.is_none() && path == policy.project.path();
        Ok(Target { path, is_the_project, has_same_owners: is_the_project && policy.image.is_none() })
    }

    /// The trees of all that leads to some commits and was taken from a real folder, in histories that they merged too.
    pub(super) fn trees_taken_in(&self, ids: &[Id]) -> Result<Vec<Id>> {
        let (mut due, mut seen, mut trees) = (ids.to_vec(), HashSet::new(), Vec::new());
        while let Some(id) = due.pop() {
            if seen.insert(id) {
                let Commit { parents, events, files, .. } = self.store.load(id)?;
                trees.extend(events.iter().any(|event| matches!(event, Event::Created { .. })).then_some(files));
                due.extend(parents.into_iter().chain(Event::interim_in(&events)));
            }
        }
        Ok(trees)
    }

    /// The real folder as some commits of one history last took it in: a snapshot, or else their step 0.
    pub(in crate::operations) fn snapshot_in(&self, ids: &[Id]) -> Result<Id> {
        let origin = self.origin_of(ids[0])?.id;
        for snapshot in self.store.refs(|refs| refs.applications(origin))?.into_iter().filter(is_snapshot) {
            if nearest_common(&*self.store, ids, snapshot.id, Scope::Project)?.contains(&snapshot.id) {
                return Ok(snapshot.id);
            }
        }
        Ok(origin)
    }
}

impl<'a> Held<'a> {
    pub fn by(runtime: &'a Runtime, folder: &Path, origin: Lineage) -> Result<Self> {
        let (mut applications, mut names) = (runtime.store.refs(|refs| refs.applications(origin.id))?, HashSet::new());
        applications.retain(|it| it.folder.path() == folder);
        let withheld = applications.extract_if(.., |it| it.branch.as_deref() == Some(WITHHELD_BRANCH)).collect();
        applications.retain(|it| is_snapshot(it) || it.branch.clone().is_none_or(|name| names.insert(name)));
        Ok(Self { runtime, origin, folder: folder.into(), applications, withheld })
    }

    /// What was left out of the applied steps that lead to some commits.
    pub fn withheld_from(&self, ids: &[Id]) -> Result<Vec<Withheld>> {
        let (store, mut found) = (&*self.runtime.store, Vec::new());
        for application in &self.withheld {
            let Commit { parents, events, files, .. } = store.load(application.id)?;
            if let ([Event::Withheld { paths }], &[applied]) = (&events[..], &parents[..])
                && nearest_common(store, ids, applied, Scope::Project)?.contains(&applied)
            {
                // Without its branch, ending it ends no other note.
                let application = Application { branch: None, ..application.clone() };
                found.push(Withheld { application, tree: files, paths: paths.clone() });
            }
        }
        Ok(found)
    }

    /// A base from which those changes are still due, and the notes that an apply from there ends.
    pub fn with_withheld(&self, base: Id, ids: &[Id]) -> Result<(Id, Vec<Application>)> {
        let withheld = self.withheld_from(ids)?;
        let base = self.runtime.stored_tree(|writer| {
            withheld
                .iter()
                .try_fold(base, |base, it| with_paths_of(writer, base, it.tree, it.paths.iter().map(OsText::path)))
        })?;
        Ok((base, withheld.into_iter().map(|it| it.application).collect()))
    }

    /// Stores the note that an apply of a commit from a base leaves these paths out. [`Held::record`] puts it in force.
    pub fn note_withheld(
        &self,
        (id, commit): (Id, &Commit),
        base: Id,
        paths: Vec<OsText>,
    ) -> Result<(Id, &'static str)> {
        let mut note = Commit::new(WITHHELD_BRANCH.to_owned(), commit.policy, base);
        (note.parents, note.step, note.events) = (vec![id], commit.step + 1, vec![Event::Withheld { paths }]);
        Ok((self.runtime.keep_commit(&note)?, WITHHELD_BRANCH))
    }

    fn leads_to(&self, older: Id, newer: Id) -> Result<bool> {
        leads_to(&*self.runtime.store, older, newer)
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
        let (runtime, store, start) = (self.runtime, &*self.runtime.store, (self.origin.files, Scope::Project));
        // The same step is checked afresh, unless the folder has moved on from it.
        let others = Vec::from_iter(self.ids().into_iter().filter(|other| *other != id));
        if withdrawn.is_empty()
            && self.ids().contains(&id)
            && !nearest_common(store, &others, id, Scope::Project)?.contains(&id)
        {
            return runtime.files_of(runtime.snapshot_in(&[id])?);
        }
        let mut bases = nearest_common(store, &self.ids(), id, Scope::Project)?;
        if withdrawn.is_empty() {
            return runtime.stored_tree(|writer| runtime.base_tree(writer, &bases, start.0, start.1));
        }
        for later in withdrawn.iter().rev() {
            let implied = nearest_common(store, &bases, later.id, Scope::Project)?;
            bases.retain(|base| !implied.contains(base));
            bases.push(later.id);
        }
        runtime.stored_tree(|writer| {
            let mut tree = runtime.joined_tree(writer, &bases, start, OnConflict::Take)?;
            // What a sync had brought into those steps is the user's own, and is not taken back with them.
            for snapshot in store.refs(|refs| refs.applications(self.origin.id))?.into_iter().filter(is_snapshot) {
                let is_in_base = nearest_common(store, &bases, snapshot.id, Scope::Project)?.contains(&snapshot.id);
                if is_in_base && !self.leads_to(snapshot.id, id)? {
                    let commit: Commit = store.load(snapshot.id)?;
                    let before = runtime.joined_tree(writer, &commit.parents, start, OnConflict::Take)?;
                    tree = without_edits(writer, tree, [before, commit.files], policy)?;
                }
            }
            Ok(tree)
        })
    }

    /// Those, and all that was built on what they take back from `id`.
    pub fn ended_with(&self, id: Id, withdrawn: &[Application]) -> Result<Vec<Application>> {
        let mut ended = withdrawn.to_vec();
        for other in self.applications.iter().filter(|other| !withdrawn.is_empty() && !withdrawn.contains(other)) {
            let ids = Vec::from_iter(withdrawn.iter().map(|it| it.id));
            for shared in nearest_common(&*self.runtime.store, &ids, other.id, Scope::Project)? {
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

    /// `branch` is empty for a snapshot.
    pub fn record(
        &self,
        refs: &Refs,
        id: Id,
        branch: Option<&str>,
        ended: &[Application],
    ) -> coppice_trace::Result<()> {
        ended.iter().try_for_each(|application| refs.withdraw_application(self.origin.id, application))?;
        refs.add_application(
            self.origin.id,
            &Application { id, branch: branch.map(str::to_owned), folder: self.folder.clone() },
        )
    }
}
