//! Merges a revision's files into a running branch, whose processes stand still meanwhile and then go on.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use coppice_machine::{Caller, Machine};
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_runtime::api::{Merge, Merged};
use coppice_sandbox::Layout;
use coppice_trace::merge::Plan;
use coppice_trace::{Commit, Event, Id, Node, Objects, Root, Store};

use crate::branch::BranchGuard;
use crate::daemon::Daemon;
use crate::git;
use crate::git::{Direction, Hider, Stored};
use crate::history::bases::{Scope, base_tree, nearest_common, stored_tree};
use crate::history::policies::policy_of;
use crate::history::revisions::{branch, commit_at, files_of, origin_of};
use crate::merge::applied::snapshot_in;
use crate::merge::{Choices, Folder, Incoming, Sandbox, Sides, advice_for, host};

/// The branch that the commits of a folder's edits name. No real one can be called so.
pub const CHECKOUT_BRANCH: &str = "(checkout)";

/// A merge that nothing is in the way of.
pub(super) struct Prepared<'a> {
    pub incoming: Incoming<'a>,
    pub plan: Plan,
    event: Event,
    being_written: HashSet<PathBuf>,
}

/// Whether a commit is one that a sync took of the real folder.
fn is_snapshot(commit: &Commit) -> bool {
    !commit.parents.is_empty() && matches!(commit.events[..], [Event::Created { .. }])
}

pub fn merge(daemon: &Daemon, request: Merge, caller: &dyn Caller) -> Result<Merged> {
    branch(&daemon.store, &request.into)?;
    // Before the lock is taken, or two branches that merge each other could each wait for the other's.
    let in_use = daemon.store.in_use();
    let from = daemon.branches.files_to_take(&request.from, caller)?;
    let _pin = in_use.pin(Root::Commit(from));
    drop(in_use);
    let mut guard = daemon.branches.lock(&request.into)?;
    merge_into(&daemon.store, &mut *guard.keep_awake_for_edit(caller)?, (from, &request), None, caller)
}

pub(super) fn merge_into(
    store: &Store,
    guard: &mut BranchGuard,
    asked: (Id, &Merge),
    first_made_on: Option<Id>,
    caller: &dyn Caller,
) -> Result<Merged> {
    let _in_use = store.in_use();
    match prepare_merge(store, guard, asked, first_made_on)? {
        Some(prepared) => finish_merge(guard, prepared, asked.1.dry_run, caller),
        None => Ok(Merged { step: None, changes: Vec::new(), refusal: None }),
    }
}

fn check_mergeable(policy: &Policy, machine: &Machine, project_only: bool, action: &str) -> Result<()> {
    if !policy.has_root_of(&machine.policy)
        && (!project_only || policy.image.as_ref().is_some_and(|image| !image.has_folder))
    {
        let image = policy.image.as_ref().map(|image| format!("the image {}", image.source));
        let base = image.unwrap_or("the host's files".to_owned());
        bail!(Error::conflict(format!("cannot {action}: it stands on another base, {base}")));
    }
    if policy.project != machine.policy.project {
        bail!(Error::conflict(format!("cannot {action}: it is of another project, {}", policy.project)));
    }
    Ok(())
}

/// Plans while the branch's processes run, so that a refusal doesn't cost them a capture. `None` if the branch has
/// that revision already.
pub(super) fn prepare_merge<'a>(
    store: &'a Store,
    guard: &BranchGuard,
    (from, request): (Id, &Merge),
    first_made_on: Option<Id>,
) -> Result<Option<Prepared<'a>>> {
    let (name, machine) = (guard.branch().name(), guard.machine()?);
    let Merge { on_conflict, no_git, verbatim, .. } = *request;
    let project_only = request.project_only || request.base.is_some();
    if request.base.is_none() && !request.leave_out.is_empty() {
        bail!(Error::invalid("only a merge with a base can leave paths out, or later ones would take them for merged"));
    }
    if !request.only.is_empty() && !verbatim {
        bail!(Error::invalid(
            "only a verbatim merge can be of some paths, or later ones would take the rest for merged"
        ));
    }
    let (theirs, policy) = (store.load::<Commit>(from)?, store.load::<Policy>(policy_of(store, from)?)?);
    let (direction, source, action, sides) = match is_snapshot(&theirs) {
        true => (
            Direction::Sync,
            git::SYNC_SOURCE,
            format!("sync {}", name),
            "keep (the branch's) or take (yours)".to_owned(),
        ),
        false => {
            let sides = format!("keep ({}'s) or take ({}'s)", name, request.from);
            (Direction::Merge, &*theirs.branch, format!("merge {} into {}", request.from, name), sides)
        }
    };
    check_mergeable(&policy, machine, project_only, &action)?;
    let (origin, layout) = (origin_of(store, from)?.files, Layout::plan(&policy, store.folder())?);
    let given = request.base.as_ref().map(|base| commit_at(store, base)).transpose()?;
    let ours = first_made_on.map_or_else(|| guard.last_interim(), Ok)?;
    let mut bases = Vec::from_iter(given.iter().map(|(_, base)| (Scope::Project, base.files)));
    let scopes = [Scope::Project].into_iter().chain((!project_only).then_some(Scope::Elsewhere));
    for scope in scopes.filter(|_| given.is_none()) {
        let common = nearest_common(store, &[ours], from, scope)?;
        if !common.contains(&from) {
            bases.push((scope, stored_tree(store, |writer| base_tree(store, writer, &common, origin, scope))?));
        }
    }

    let mut files = Stored { store, tree: theirs.files };
    if machine.policy.hides_more_than(&policy) && !no_git {
        let hider = Hider { policy: &machine.policy, layers: Some(&machine.layers), scratch: &store.scratch() };
        files = hider.hide_history(files)?;
    }
    let mut incoming = Incoming::new(store, Folder::of_sandbox(machine)?, machine.policy.clone(), files.tree, action);
    incoming.choices = Choices::new(policy.project.path(), on_conflict, &request.keep, &request.take)?;
    incoming.advice = advice_for(&sides);
    let left_out = HashSet::<_>::from_iter(request.leave_out.iter().map(|path| policy.project.path().join(path)));
    let snapshot = files_of(
        store,
        if direction == Direction::Sync { snapshot_in(store, &[ours])? } else { origin_of(store, from)?.id },
    )?;
    let (being_written, mut is_new) = (HashSet::from_iter(machine.files_being_written()), false);
    let only = HashSet::<_>::from_iter(request.only.iter().map(|path| path.path()));
    let above = HashSet::<_>::from_iter(only.iter().flat_map(|path| path.ancestors()));
    let is_named = |path: &Path| only.is_empty() || path.ancestors().any(|path| only.contains(path));
    let is_folder = |node: &Option<Node>| node.as_ref().is_some_and(|node| node.entries().is_some());
    for &(scope, base) in &bases {
        let is_wanted = |path: &Path| {
            policy.is_in_project(path) == (scope == Scope::Project)
                && !path.ancestors().any(|path| left_out.contains(path))
                && (is_named(path) || above.contains(path))
        };
        let mut changes = host::changes(incoming.writer.get_mut(), &layout, [base, files.tree], is_wanted)?;
        changes.retain(|change| is_named(&change.path) || is_folder(&change.new) && !is_folder(&change.old));
        is_new |= given.is_none() || !changes.is_empty();
        if verbatim {
            incoming.changes.extend(changes);
            continue;
        }
        let files = &|| machine.recorder.lock().read_files(store);
        let sandbox = Some(Sandbox { files, layers: &machine.layers, layout: &layout, being_written: &being_written });
        incoming.add(&Sides { direction, source, origin, base, snapshot, sandbox, users: None, no_git }, changes)?;
    }
    if !is_new {
        return Ok(None);
    }
    let (base, left_out, keep, take) =
        (given.map(|(id, _)| id), request.leave_out.clone(), request.keep.clone(), request.take.clone());
    let of_folder = direction == Direction::Sync || theirs.branch == CHECKOUT_BRANCH;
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
        only: request.only.clone(),
        of_folder,
    };
    Ok(Some(Prepared { plan: incoming.plan()?, incoming, event, being_written }))
}

pub(super) fn finish_merge(
    guard: &mut BranchGuard,
    prepared: Prepared,
    dry_run: bool,
    caller: &dyn Caller,
) -> Result<Merged> {
    let Prepared { incoming, plan, event, being_written } = prepared;
    for edit in plan.edits.iter().filter(|edit| being_written.contains(&edit.path)) {
        let (name, path) = (guard.branch().name(), edit.path.display());
        caller.warn(format!("a process of {name} is writing to {path}, and keeps the old file"));
    }
    if dry_run {
        return Ok(Merged { step: None, changes: incoming.report(&plan, caller), refusal: None });
    }
    let (step, written) = guard.commit_edit(&incoming, event, caller)?;
    Ok(Merged { refusal: step.refusal(), step: Some(step), changes: incoming.report(&written, caller) })
}
