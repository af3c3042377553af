//! Merges a revision's files into a running branch, whose processes stand still meanwhile and then go on. The modules
//! here also merge to and from real folders, by the same rules.

mod apply;
mod base;
mod checkout;
mod exported;
mod folder;
mod git_branch;
mod git_files;
mod held;
mod host;
mod incoming;
mod intent;
mod recovery;
mod rules;
mod sync;
mod transaction;

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail};
pub use base::{Scope, nearest_common};
use coppice_sandbox::{Layout, Policy};
use coppice_trace::merge::{OnConflict, Plan};
use coppice_trace::{Branch, Commit, Content, Event, Id, Kind, Meta, Node, Objects, Root, diff, directory};
use folder::Folder;
use incoming::{Choices, Incoming, advice_for};
use parking_lot::Mutex;
use rules::{Sandbox, Sides};

use crate::Error;
use crate::api::{Merge, Merged};
use crate::git::{self, Direction, Hider, Stored};
use crate::live::{Live, Occasion};
use crate::runtime::{Caller, Runtime, Turn};

/// A merge that nothing is in the way of.
struct Prepared<'a> {
    incoming: Incoming<'a>,
    plan: Plan,
    event: Event,
    being_written: HashSet<PathBuf>,
}

/// Whether a commit is one that a sync took of the real folder.
fn is_snapshot(commit: &Commit) -> bool {
    !commit.parents.is_empty() && matches!(commit.events[..], [Event::Created { .. }])
}

impl Runtime {
    pub fn merge(&self, request: Merge, caller: &dyn Caller) -> Result<Merged> {
        self.branch(&request.into)?;
        // Before the turn is taken, or two branches that merge each other could each wait for the other's.
        let in_use = self.store.in_use();
        let from = self.files_to_take(&request.from, caller)?;
        let _pin = self.store.pin(&in_use, Root::Commit(from));
        drop(in_use);
        let (mut turn, branch) = self.turn_of(&request.into)?;
        self.even_if_paused(&mut turn, &branch, caller, |turn| {
            self.merge_into(turn, &branch, (from, &request), None, caller)
        })
    }

    pub(super) fn merge_into(
        &self,
        turn: &mut Turn,
        branch: &Branch,
        asked: (Id, &Merge),
        first_made_on: Option<Id>,
        caller: &dyn Caller,
    ) -> Result<Merged> {
        let _in_use = self.store.in_use();
        let prepared = self.prepare_merge(turn.live()?, branch, asked, first_made_on)?;
        self.finish_merge(turn, branch, prepared, asked.1.dry_run, caller)
    }

    fn check_mergeable(policy: &Policy, live: &Live, project_only: bool, action: &str) -> Result<()> {
        if !policy.has_root_of(&live.policy)
            && (!project_only || policy.image.as_ref().is_some_and(|image| !image.has_folder))
        {
            let image = policy.image.as_ref().map(|image| format!("the image {}", image.source));
            let base = image.unwrap_or("the host's files".to_owned());
            bail!(Error::conflict(format!("cannot {action}: it stands on another base, {base}")));
        }
        if policy.project != live.policy.project {
            bail!(Error::conflict(format!("cannot {action}: it is of another project, {}", policy.project)));
        }
        Ok(())
    }

    /// Plans while the branch's processes run, so that a refusal doesn't cost them a capture. `None` if the branch has
    /// that revision already.
    fn prepare_merge(
        &self,
        live: &Live,
        branch: &Branch,
        (from, request): (Id, &Merge),
        first_made_on: Option<Id>,
    ) -> Result<Option<Prepared<'_>>> {
        let Merge { on_conflict, no_git, verbatim, .. } = *request;
        let project_only = request.project_only || request.base.is_some();
        if request.base.is_none() && !request.leave_out.is_empty() {
            bail!(Error::invalid(
                "only a merge with a base can leave paths out, or later ones would take them for merged"
            ));
        }
        let (theirs, policy) = (self.store.load::<Commit>(from)?, self.store.load::<Policy>(self.policy_of(from)?)?);
        let (direction, source, action, sides) = match is_snapshot(&theirs) {
            true => (
                Direction::Sync,
                git::SYNC_SOURCE,
                format!("sync {}", branch.name),
                "keep (the branch's) or take (yours)".to_owned(),
            ),
            false => {
                let sides = format!("keep ({}'s) or take ({}'s)", branch.name, request.from);
                (Direction::Merge, &*theirs.branch, format!("merge {} into {}", request.from, branch.name), sides)
            }
        };
        Self::check_mergeable(&policy, live, project_only, &action)?;
        let (origin, layout) = (self.origin_of(from)?.files, Layout::plan(&policy, self.home.path())?);
        let given = request.base.as_ref().map(|base| self.commit_at(base)).transpose()?;
        let ours = first_made_on.unwrap_or(self.last_interim(branch, live.recorder.lock().interim()));
        let mut bases = Vec::from_iter(given.iter().map(|(_, base)| (Scope::Project, base.files)));
        let scopes = [Scope::Project].into_iter().chain((!project_only).then_some(Scope::Elsewhere));
        for scope in scopes.filter(|_| given.is_none()) {
            let common = nearest_common(&*self.store, &[ours], from, scope)?;
            if !common.contains(&from) {
                bases.push((scope, self.stored_tree(|writer| self.base_tree(writer, &common, origin, scope))?));
            }
        }

        let mut files = Stored { store: &self.store, tree: theirs.files };
        if live.policy.hides_more_than(&policy) && !no_git {
            let hider = Hider { policy: &live.policy, layers: Some(&live.layers), scratch: &self.home.scratch() };
            files = hider.hide_history(files)?;
        }
        let mut incoming =
            Incoming::new(self, Folder::of_sandbox(live.init_pid())?, live.policy.clone(), files.tree, action);
        incoming.choices = Choices::new(policy.project.path(), on_conflict, &request.keep, &request.take)?;
        incoming.advice = advice_for(&sides);
        let left_out = HashSet::<_>::from_iter(request.leave_out.iter().map(|path| policy.project.path().join(path)));
        let snapshot = self.files_of(if direction == Direction::Sync {
            self.snapshot_in(&[ours])?
        } else {
            self.origin_of(from)?.id
        })?;
        let (being_written, mut is_new) = (HashSet::from_iter(live.files_being_written()), false);
        for &(scope, base) in &bases {
            let is_wanted = |path: &Path| {
                policy.is_in_project(path) == (scope == Scope::Project)
                    && !path.ancestors().any(|path| left_out.contains(path))
            };
            let changes = host::changes(incoming.writer.get_mut(), &layout, [base, files.tree], is_wanted)?;
            is_new |= given.is_none() || !changes.is_empty();
            if verbatim {
                incoming.changes.extend(changes);
                continue;
            }
            let files = &|| live.recorder.lock().read_files(&self.store);
            let sandbox = Some(Sandbox { files, layers: &live.layers, layout: &layout, being_written: &being_written });
            incoming
                .add(&Sides { direction, source, origin, base, snapshot, sandbox, users: None, no_git }, changes)?;
        }
        if !is_new {
            return Ok(None);
        }
        let (base, left_out, keep, take) =
            (given.map(|(id, _)| id), request.leave_out.clone(), request.keep.clone(), request.take.clone());
        let of_folder = direction == Direction::Sync || theirs.branch == checkout::CHECKOUT_BRANCH;
        let event = Event::Merged {
            from,
            project_only,
            on_conflict,
            first_made_on,
            base,
            left_out,
            keep,
            take,
            no_git,
            verbatim,
            of_folder,
        };
        Ok(Some(Prepared { plan: incoming.plan()?, incoming, event, being_written }))
    }

    fn finish_merge(
        &self,
        turn: &mut Turn,
        branch: &Branch,
        prepared: Option<Prepared>,
        dry_run: bool,
        caller: &dyn Caller,
    ) -> Result<Merged> {
        let Some(Prepared { incoming, plan, event, being_written }) = prepared else {
            return Ok(Merged { step: None, changes: Vec::new(), refusal: None });
        };
        for edit in plan.edits.iter().filter(|edit| being_written.contains(&edit.path)) {
            caller.warn(format!(
                "a process of {} is writing to {}, and keeps the old file",
                branch.name,
                edit.path.display()
            ));
        }
        let plan = Mutex::new(plan);
        let write = || incoming.write(caller).map(|written| *plan.lock() = written);
        let commit = || self.commit_step(turn, branch, Occasion::Edit(&write, &event), &|warning| caller.warn(warning));
        let step = (!dry_run).then(commit).transpose()?;
        let changes = incoming.report(&plan.lock(), caller);
        Ok(Merged { refusal: step.as_ref().and_then(|step| step.refusal()), step, changes })
    }

    /// For a branch that has just started with a narrower policy than its step had.
    pub(super) fn hide_from_git(&self, live: &Live, branch: &Branch, caller: &dyn Caller) -> Result<()> {
        if !live.policy.hides_more_than(&self.store.load(self.store.load::<Commit>(branch.tip)?.policy)?) {
            return Ok(());
        }
        let (_in_use, scratch) = (self.store.in_use(), &self.home.scratch());
        let files = Stored { store: &self.store, tree: live.recorder.lock().read_files(&self.store)? };
        let hidden = Hider { policy: &live.policy, layers: Some(&live.layers), scratch }.hide(files)?;
        let (folder, action) = (Folder::of_sandbox(live.init_pid())?, "keep hidden paths from git".to_owned());
        let mut incoming = Incoming::new(self, folder, live.policy.clone(), hidden.tree, action);
        incoming.changes = diff::changes(&*self.store, "/".as_ref(), files.tree, hidden.tree)?;
        if incoming.is_empty() { Ok(()) } else { incoming.write(caller).map(drop) }
    }

    /// What it takes for a sandbox at `commit` to have these texts. A path without one is deleted.
    pub(super) fn amendment(
        &self,
        live: &Live,
        commit: &Commit,
        files: &BTreeMap<String, Option<String>>,
    ) -> Result<Incoming<'_>> {
        let (folder, action) = (Folder::of_sandbox(live.init_pid())?, "amend the step".to_owned());
        let mut incoming = Incoming::new(self, folder, live.policy.clone(), commit.files, action);
        incoming.choices.otherwise = OnConflict::Take;
        let writer = incoming.writer.get_mut();
        for (name, text) in files {
            let path: PathBuf = live.policy.project.path().join(name).components().collect();
            let old = directory::find(writer, commit.files, &path)?.filter(|node| node.kind != Kind::Whiteout);
            if path.components().any(|part| part == Component::ParentDir)
                || !live.layout.captures(&path)
                || old.as_ref().and_then(Node::entries).is_some()
            {
                bail!("{name} is no file that a step can hold");
            }
            let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
            let new =
                Meta { mode: 0o666 & !live.policy.umask, uid, gid, ..Meta::default() }.owned_by(live.policy.user());
            let meta = old.clone().filter(|node| node.content().is_some()).map_or(new, |node| node.meta);
            let content = text.as_ref().map(|text| Content::store(writer, text.as_bytes())).transpose()?;
            let change = diff::Change {
                path,
                old,
                new: content.map(|content| Node { meta, kind: Kind::File { content, link: None } }),
            };
            incoming.changes.extend((!change.is_nothing()).then_some(change));
        }
        Ok(incoming)
    }
}
