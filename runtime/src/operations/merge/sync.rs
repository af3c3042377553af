//! Brings the user's edits of the real folder into a branch: it takes a snapshot of the folder, and merges that.

use std::path::PathBuf;

use anyhow::Result;
use coppice_sandbox::Policy;
use coppice_trace::merge::OnConflict;
use coppice_trace::{Commit, Event, Id, Meta, Objects, Root};

use super::base::with_paths_of;
use super::held::Held;
use super::incoming::Choices;
use super::{Prepared, Scope, nearest_common};
use crate::api::{Merge, Merged, SyncFolder};
use crate::git::{Hider, Stored};
use crate::operations::import::{Earlier, Import};
use crate::runtime::{Caller, Runtime};

/// The branch that a snapshot's commit names. No real one can be called so.
const SNAPSHOT_BRANCH: &str = "(folder)";

impl Runtime {
    pub(super) fn keep_commit(&self, commit: &Commit) -> Result<Id> {
        let mut writer = self.store.writer();
        let id = writer.save(commit)?;
        Ok(writer.commit_lazily(|refs| refs.add_commit(id, commit)).map(|()| id)?)
    }

    /// A snapshot that has the base's version of some paths. A later `apply` would otherwise take the branch's older
    /// version for a change of its own, and write that over the user's.
    fn without<'a>(&self, mut snapshot: Commit, base: Id, paths: impl Iterator<Item = &'a PathBuf>) -> Result<Commit> {
        snapshot.files =
            self.stored_tree(|writer| with_paths_of(writer, snapshot.files, base, paths.map(PathBuf::as_path)))?;
        Ok(snapshot)
    }

    /// Returns it with the paths that were not read.
    fn take_snapshot(&self, request: &SyncFolder, caller: &dyn Caller) -> Result<(Commit, Held<'_>, Vec<PathBuf>)> {
        let ours = self.interim(&self.branch(&request.branch)?.name)?.1;
        let origin = self.origin_of(ours)?;
        let policy_id = self.policy_of(origin.id)?;
        let policy: Policy = self.store.load(policy_id)?;
        let target = self.target_of(&format!("sync {}", request.branch), request.dir.as_ref(), origin.id, &policy)?;
        let _alone = self.applying.lock();
        self.settle_applies(Some(&target.path), &|warning| caller.warn(warning))?;
        let mut held = Held::by(self, &target.path, origin)?;
        held.adopt_export(ours, &policy)?;
        let (parents, time) = (held.parents(), jiff::Timestamp::now());
        let last: Commit = self.store.load(parents[0])?;
        let earlier =
            (target.is_the_project || parents[0] != origin.id).then_some(Earlier { tree: last.files, time: last.time });
        let visibility = &self.visibility_in(&target.path, &policy);
        let import = Import { policy: &policy, visibility, is_left_out: &|_, _| Ok(false), earlier, caller };
        let mut writer = self.store.writer();
        let imported =
            import.add_to(&mut writer, last.files, (&target.path, target.is_the_project), &|_| Meta::default())?;
        writer.commit_lazily(|_| Ok(()))?;
        let hider = Hider { policy: &policy, layers: None, scratch: &self.home.scratch() };
        let tree = hider.hide_history(Stored { store: &self.store, tree: imported.tree })?.tree;
        let mut snapshot = Commit::new(SNAPSHOT_BRANCH.to_owned(), policy_id, tree);
        let (project, files, bytes) = (target.path.into(), imported.files, imported.bytes);
        snapshot.events = vec![Event::Created { project, files, bytes, image: None }];
        (snapshot.parents, snapshot.step, snapshot.time) = (parents, last.step + 1, time);
        Ok((snapshot, held, imported.unread))
    }

    pub fn sync(&self, request: SyncFolder, caller: &dyn Caller) -> Result<Merged> {
        let in_use = self.store.in_use();
        let (snapshot, mut held, mut unread) = self.take_snapshot(&request, caller)?;
        let _pin = self.store.pin(&in_use, Root::Tree(snapshot.files));
        drop(in_use);
        let SyncFolder { branch, dry_run, on_conflict, keep, take, no_git, .. } = request;
        let merge = Merge { project_only: true, on_conflict, keep, take, no_git, ..Merge::new("", &branch) };
        let (mut turn, branch) = self.turn_of(&branch)?;
        self.even_if_paused(&mut turn, &branch, caller, |turn| {
            let (_in_use, live) = (self.store.in_use(), turn.live()?);
            let ours = self.last_interim(&branch, live.recorder.lock().interim());
            let common = nearest_common(&*self.store, &snapshot.parents, ours, Scope::Project)?;
            let origin = self.origin_of(ours)?.files;
            let base = self.stored_tree(|writer| self.base_tree(writer, &common, origin, Scope::Project))?;
            let choices = Choices::new(live.policy.project.path(), on_conflict, &merge.keep, &merge.take)?;
            // Git's folders have rules of their own.
            let is_due = |path: &PathBuf| {
                choices.named_for(path) != Some(OnConflict::Take)
                    && path.starts_with(&live.policy.project)
                    && !path.ends_with(".git")
            };
            for withheld in held.withheld_from(&[ours])? {
                for path in withheld.paths.iter().map(|path| path.path().to_owned()).filter(is_due) {
                    unread.extend(withheld.differs_from(&self.store, base, &path)?.then_some(path));
                }
            }
            let snapshot = self.without(snapshot, base, unread.iter())?;
            let mut id = self.keep_commit(&snapshot)?;
            let Some(mut prepared) = self.prepare_merge(live, &branch, (id, &merge), None)? else {
                unreachable!("it is new")
            };
            let Prepared { incoming, plan, .. } = &prepared;
            if plan.edits.is_empty() && plan.kept.is_empty() && incoming.git.writes.is_empty() {
                return Ok(Merged { step: None, changes: incoming.report(plan, caller), refusal: None });
            }
            if !incoming.withheld.is_empty() {
                id = self.keep_commit(&self.without(snapshot, base, incoming.withheld.values().flatten())?)?;
                let again = self.prepare_merge(live, &branch, (id, &merge), None)?;
                let withheld = std::mem::take(&mut prepared.incoming.withheld);
                prepared = again.unwrap_or(prepared);
                prepared.incoming.withheld = withheld;
            }
            // It is true of the folder whether or not the merge goes through.
            if !dry_run {
                held.add(id, Some(""));
                self.store.update_refs(|refs| held.record(refs))?;
            }
            self.finish_merge(turn, &branch, Some(prepared), dry_run, caller)
        })
    }
}
