//! Merges a revision's changes into the real project folder.

use std::cell::OnceCell;
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_sandbox::Policy;
use coppice_trace::{Commit, Id, Objects, Owner, codec, diff, directory};

use super::folder::Folder;
use super::held::{Asked, Held, Target};
use super::incoming::{Choices, Incoming, advice_for};
use super::intent::Intent;
use super::rules::Sides;
use super::transaction::Stage;
use crate::api::{Apply, Change};
use crate::git::{Direction, UsersSide};
use crate::runtime::{Caller, Runtime};

impl Target {
    pub fn open(&self, policy: &Policy) -> Result<Folder> {
        let roots = policy.roots().take(if self.is_the_project { usize::MAX } else { 1 });
        let mut folder = Folder::real(&self.path, roots)
            .with_context(|| format!("cannot open the project folder {}", self.path.display()))?;
        if !self.has_same_owners {
            let found = rustix::fs::stat(&self.path)?;
            folder.owner = Some(Owner { uid: found.st_uid, gid: found.st_gid });
        }
        Ok(folder)
    }
}

impl Runtime {
    /// The changes under some folders, each of which keeps its own mode.
    pub(super) fn changes_under<'a>(
        &self,
        roots: impl Iterator<Item = &'a std::path::Path>,
        trees: [Id; 2],
    ) -> Result<Vec<diff::Change>> {
        let mut changes = Vec::new();
        for root in roots {
            let entries = |tree| -> Result<Id> {
                let found = directory::find(&*self.store, tree, root)?.and_then(|node| node.entries());
                Ok(if root.parent().is_none() { tree } else { found.unwrap_or_else(directory::empty) })
            };
            changes.extend(diff::changes(&*self.store, root, entries(trees[0])?, entries(trees[1])?)?);
        }
        // A work tree may lie inside its repository.
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        changes.dedup_by(|a, b| a.path == b.path);
        // The file that is replaced keeps its own attributes, but for those that the branch has changed.
        for change in &mut changes {
            if let (Some(old), Some(new)) = (&change.old, &mut change.new) {
                new.meta.xattrs.retain(|attribute| !old.meta.xattrs.contains(attribute));
            }
        }
        Ok(changes)
    }

    /// Carries out a plan in a real folder, so that the next daemon can undo it if this one ends meanwhile. `then` is
    /// done in one transaction with noting that it is whole.
    pub(super) fn write_to_folder(
        &self,
        incoming: &Incoming,
        plan: &coppice_trace::merge::Plan,
        caller: &dyn Caller,
        then: &dyn Fn(&coppice_trace::Refs) -> coppice_trace::Result<()>,
    ) -> Result<()> {
        let record = |intent: &Intent, stage| {
            let bytes = (stage != Stage::Ended).then(|| codec::encode(intent));
            self.with_room(|| {
                self.store.update_refs(|refs| {
                    refs.set_intent(&intent.name, bytes.as_deref())?;
                    if stage == Stage::Done { then(refs) } else { Ok(()) }
                })
            })
        };
        let written = incoming.carry_out(plan, caller, &record);
        self.make_reserve();
        written
    }

    pub fn apply(&self, request: Apply, caller: &dyn Caller) -> Result<Vec<Change>> {
        let (id, action) = (self.files_to_take(&request.rev, caller)?, format!("apply {}", request.rev));
        let (origin, commit) = (self.origin_of(id)?, self.store.load::<Commit>(id)?);
        // A later one may protect what was changed before it.
        let policy: Arc<Policy> = Arc::new(self.store.load(self.policy_of(origin.id)?)?);
        let target = self.target_of(&action, request.dir.as_ref(), origin.id, &policy)?;
        let branch = self.branch_in(&request.rev)?.map(|branch| branch.name);
        let _alone = self.applying.lock();
        self.settle_applies(Some(&target.path), &|warning| caller.warn(warning))?;

        let (mut held, is_a_step) = (Held::by(self, &target.path, origin)?, branch.as_ref() != Some(&request.rev));
        held.adopt_export(id, &policy)?;
        let withdrawn =
            held.withdrawn_by(&Asked { id, branch: branch.as_deref(), is_a_step, replace: request.replace })?;
        let ids = Vec::from_iter(withdrawn.iter().map(|it| it.id).chain([id]));
        let withheld = held.withheld_from(&ids)?;
        let base = held.with_withheld(held.base_for(id, &withdrawn, &policy)?, &withheld)?;
        let mut incoming = Incoming::new(self, target.open(&policy)?, policy.clone(), commit.files, action);
        incoming.choices = Choices::new(policy.project.path(), request.on_conflict, &request.keep, &request.take)?;
        incoming.advice = advice_for("keep (yours) or take (the branch's)");
        if held.has_others_than(branch.as_deref()) && !request.replace {
            incoming.advice += "; --replace takes back what other branches applied";
        }
        let (snapshot, last) = (self.snapshot_in(&ids)?, self.store.load::<Policy>(self.policy_at(&request.rev, id)?)?);
        let mut env = request.env;
        env.extend(std::env::home_dir().filter(|_| !env.contains_key("HOME")).map(|it| ("HOME".into(), it.into())));
        let taken_in = OnceCell::<Vec<Id>>::new();
        let trees = &|| match taken_in.get() {
            Some(trees) => Ok(trees.clone()),
            None => self.trees_taken_in(&ids).inspect(|trees| _ = taken_in.set(trees.clone())),
        };
        let users = UsersSide { hidden: &last.hidden, trees, was_synced: snapshot != origin.id, env: &env };
        let sides = Sides {
            direction: Direction::Apply,
            source: branch.as_ref().unwrap_or(&commit.branch),
            origin: origin.files,
            base,
            snapshot: self.files_of(snapshot)?,
            users: Some(users),
            sandbox: None,
            no_git: request.no_git,
        };
        incoming.add(&sides, self.changes_under(policy.roots(), [base, commit.files])?)?;
        let plan = incoming.plan()?;
        if !request.dry_run {
            held.ended_with(id, &withdrawn)?.into_iter().for_each(|application| held.end(application));
            let left_out = incoming.withheld.values().flatten().map(|path| path.as_path().into()).collect();
            held.settle(withheld, (id, base), left_out)?;
            held.add(id, branch.as_deref());
            self.write_to_folder(&incoming, &plan, caller, &|refs| held.record(refs))?;
        }
        Ok(incoming.report(&plan, caller))
    }
}
