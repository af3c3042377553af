//! Brings the user's edits of the real folder into a branch: it takes a snapshot of the folder, and merges that.

use std::path::PathBuf;

use anyhow::Result;
use coppice_machine::Caller;
use coppice_policy::Policy;
use coppice_runtime::api::{Merge, Merged, SyncFolder};
use coppice_trace::{Commit, Event, Id, Meta, Objects, OnConflict, Root, Store};

use super::merge::{Prepared, finish_merge};
use crate::daemon::Daemon;
use crate::git::{Hider, Stored};
use crate::history::bases::{Scope, base_tree, nearest_common, stored_tree, with_paths_of};
use crate::history::policies::policy_of;
use crate::history::revisions::{keep_commit, origin_of};
use crate::import::{Earlier, Import, LastImport};
use crate::merge::Choices;
use crate::merge::applied::AppliedState;
use crate::merge::target::target_of;
use crate::operations::merge::prepare_merge;
use crate::permissions::visibility_in;

/// The branch that a snapshot's commit names. No real one can be called so.
const SNAPSHOT_BRANCH: &str = "(folder)";

/// A snapshot that has the base's version of some paths. A later `apply` would otherwise take the branch's older
/// version for a change of its own, and write that over the user's.
fn without<'a>(
    store: &Store,
    mut snapshot: Commit,
    base: Id,
    paths: impl Iterator<Item = &'a PathBuf>,
) -> Result<Commit> {
    snapshot.files =
        stored_tree(store, |writer| with_paths_of(writer, snapshot.files, base, paths.map(PathBuf::as_path)))?;
    Ok(snapshot)
}

/// Takes the real folder in, as a commit that isn't stored yet. Also gives what was applied there, and the unread paths.
fn take_snapshot<'a>(
    daemon: &'a Daemon,
    request: &SyncFolder,
    caller: &dyn Caller,
) -> Result<(Commit, AppliedState<'a>, Vec<PathBuf>)> {
    let ours = daemon.branches.existing(&request.branch)?.interim()?.1;
    let origin = origin_of(&daemon.store, ours)?;
    let policy_id = policy_of(&daemon.store, origin.id)?;
    let policy: Policy = daemon.store.load(policy_id)?;
    let target = target_of(
        &daemon.store,
        &daemon.home,
        &format!("sync {}", request.branch),
        request.dir.as_ref(),
        origin.id,
        &policy,
    )?;
    let _folders = daemon.folders.lock(&target.path, caller)?;
    let mut held = AppliedState::of(&daemon.store, &target.path, origin)?;
    held.adopt_export(ours, &policy)?;
    let (parents, time) = (held.parents(), jiff::Timestamp::now());
    let last: Commit = daemon.store.load(parents[0])?;
    let stamps = LastImport::of(&daemon.store, &target.path).map(|(last, _)| last.stamps).unwrap_or_default();
    let earlier = Some(Earlier { tree: last.files, stamps: &stamps });
    let visibility = &visibility_in(&daemon.store, &target.path, &policy);
    let import = Import { policy: &policy, visibility, is_left_out: &|_, _| Ok(false), earlier, caller };
    let mut writer = daemon.store.writer();
    let mut imported =
        import.add_to(&mut writer, last.files, (&target.path, target.is_the_project), &|_| Meta::default())?;
    writer.commit_lazily(|_| Ok(()))?;
    LastImport { commit: parents[0], stamps: std::mem::take(&mut imported.stamps) }.keep(&daemon.store, &target.path);
    let hider = Hider { policy: &policy, layers: None, scratch: &daemon.store.scratch() };
    let tree = hider.hide_history(Stored { store: &daemon.store, tree: imported.tree })?.tree;
    let mut snapshot = Commit::new(SNAPSHOT_BRANCH.to_owned(), policy_id, tree);
    let (project, files, bytes) = (target.path.into(), imported.files, imported.bytes);
    snapshot.events = vec![Event::Created { project, files, bytes, image: None }];
    (snapshot.parents, snapshot.step, snapshot.time) = (parents, last.step + 1, time);
    Ok((snapshot, held, imported.unread))
}

pub fn sync(daemon: &Daemon, request: SyncFolder, caller: &dyn Caller) -> Result<Merged> {
    let in_use = daemon.store.in_use();
    let (snapshot, mut held, mut unread) = take_snapshot(daemon, &request, caller)?;
    let _pin = in_use.pin(Root::Tree(snapshot.files));
    drop(in_use);
    let SyncFolder { branch, dry_run, on_conflict, keep, take, no_git, .. } = request;
    let merge = Merge { project_only: true, on_conflict, keep, take, no_git, ..Merge::new("", &branch) };
    let mut guard = daemon.branches.lock(&branch)?;
    let mut guard = guard.keep_awake_for_edit(caller)?;
    let _in_use = daemon.store.in_use();
    let (machine, ours) = (guard.machine()?, guard.last_interim()?);
    let common = nearest_common(&*daemon.store, &snapshot.parents, ours, Scope::Project)?;
    let origin = origin_of(&daemon.store, ours)?.files;
    let base = stored_tree(&daemon.store, |writer| base_tree(&daemon.store, writer, &common, origin, Scope::Project))?;
    let choices = Choices::new(machine.policy.project.path(), on_conflict, &merge.keep, &merge.take)?;
    // Git's folders have rules of their own.
    let is_due = |path: &PathBuf| {
        choices.named_for(path) != Some(OnConflict::Take)
            && path.starts_with(&machine.policy.project)
            && !path.ends_with(".git")
    };
    for withheld in held.withheld_from(&[ours])? {
        for path in withheld.paths.iter().map(|path| path.path().to_owned()).filter(is_due) {
            unread.extend(withheld.differs_from(&daemon.store, base, &path)?.then_some(path));
        }
    }
    let snapshot = without(&daemon.store, snapshot, base, unread.iter())?;
    let mut id = keep_commit(&daemon.store, &snapshot)?;
    let Some(mut prepared) = prepare_merge(&daemon.store, &guard, (id, &merge), None)? else {
        unreachable!("it is new")
    };
    let Prepared { incoming, plan, .. } = &prepared;
    if plan.edits.is_empty() && plan.kept.is_empty() && incoming.git.writes.is_empty() {
        return Ok(Merged { step: None, changes: incoming.report(plan, caller), refusal: None });
    }
    if !incoming.withheld.is_empty() {
        id =
            keep_commit(&daemon.store, &without(&daemon.store, snapshot, base, incoming.withheld.values().flatten())?)?;
        let again = prepare_merge(&daemon.store, &guard, (id, &merge), None)?;
        let withheld = std::mem::take(&mut prepared.incoming.withheld);
        prepared = again.unwrap_or(prepared);
        prepared.incoming.withheld = withheld;
    }
    // It is true of the folder whether or not the merge goes through.
    if !dry_run {
        held.add(id, Some(""));
        daemon.store.update_refs(|refs| held.record(refs))?;
    }
    finish_merge(&mut guard, prepared, dry_run, caller)
}
