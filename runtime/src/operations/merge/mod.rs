//! Merges a revision's files into a running branch, whose processes stand still meanwhile and then go on.

mod apply;
mod base;
mod folder;
mod host;
mod intent;
mod recovery;
mod transaction;

use std::collections::{BTreeMap, HashSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
pub use base::{Scope, nearest_common};
use coppice_sandbox::{Layout, Policy};
use coppice_trace::merge::{self, Edit, OnConflict, Plan};
use coppice_trace::{Branch, Commit, Content, Event, Id, Kind, Meta, Node, Objects, Root, Writer, diff, directory};
use folder::Folder;
use parking_lot::Mutex;

use crate::Error;
use crate::api::{Change, Merge, Merged};
use crate::live::{Live, Occasion};
use crate::runtime::{Caller, Runtime, Turn};

const MAX_CONFLICTS_NAMED: usize = 200;

/// Changes that are to go into a sandbox.
pub struct Incoming<'a> {
    writer: Mutex<Writer<'a>>,
    changes: Vec<diff::Change>,
    source: Id,
    on_conflict: OnConflict,
    folder: Folder,
    policy: Arc<Policy>,
    /// Such as "merge try into main".
    action: String,
}

impl Incoming<'_> {
    fn plan(&self) -> Result<Vec<Edit>> {
        let Plan { edits, conflicts } =
            merge::plan(&mut self.writer.lock(), self.changes.clone(), self.source, &self.folder, self.on_conflict)?;
        let (project, opening) =
            (self.policy.project.path(), format!("cannot {}, so nothing was changed", self.action));
        let is_protected = |path: &&PathBuf| self.policy.protects(path);
        let protected: Vec<_> =
            edits.iter().map(|edit| &edit.path).chain(&conflicts).filter(is_protected).cloned().collect();
        if !protected.is_empty() {
            bail!(refusal(format!("{opening}: these are read-only or hidden there"), project, &protected));
        }
        if !conflicts.is_empty() {
            bail!(refusal(format!("{opening}: these conflict"), project, &conflicts).hint(
                match conflicts.iter().any(|path| path.starts_with(project)) {
                    true => "make them agree in either branch, or pass --on-conflict keep or --on-conflict take",
                    false => "none is in the project, so --project-only would merge",
                }
            ));
        }
        Ok(edits)
    }

    pub fn write(&self, caller: &dyn Caller) -> Result<Vec<Change>> {
        let edits = self.plan()?;
        let written = transaction::carry_out(&*self.writer.lock(), &self.folder, &edits, caller, &|_, _| Ok(()));
        written.with_context(|| format!("cannot {}, so nothing was changed", self.action))?;
        Ok(describe(self.policy.project.path(), &edits))
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }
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
        (from, request): (Id, &Merge),
        first_made_on: Option<Id>,
        caller: &dyn Caller,
    ) -> Result<Merged> {
        let Merge { on_conflict, dry_run, .. } = *request;
        let project_only = request.project_only || request.base.is_some();
        if request.base.is_none() && !request.leave_out.is_empty() {
            bail!(Error::invalid(
                "only a merge with a base can leave paths out, or later ones would take them for merged"
            ));
        }
        let (_in_use, theirs) = (self.store.in_use(), self.store.load::<Commit>(from)?);
        let (live, action) = (turn.live()?, format!("merge {} into {}", request.from, branch.name));
        let policy: Policy = self.store.load(self.policy_of(from)?)?;
        if !policy.has_root_of(&live.policy)
            && (!project_only || policy.image.as_ref().is_some_and(|image| !image.has_folder))
        {
            let base =
                policy.image.map_or("the host's files".to_owned(), |image| format!("the image {}", image.source));
            bail!(Error::conflict(format!("cannot {action}: it stands on another base, {base}")));
        }
        if policy.project != live.policy.project {
            bail!(Error::conflict(format!("cannot {action}: it is of another project, {}", policy.project)));
        }
        let (mut writer, mut changes, mut is_new) = (self.store.writer(), Vec::new(), false);
        let (start, layout) = (self.origin_of(from)?.files, Layout::plan(&policy, self.home.path())?);
        let given = request.base.as_ref().map(|base| self.commit_at(base)).transpose()?;
        if let Some((_, base)) = &given {
            let left_out =
                HashSet::<_>::from_iter(request.leave_out.iter().map(|path| policy.project.path().join(path)));
            let is_wanted = |path: &Path| {
                path.starts_with(&policy.project) && !path.ancestors().any(|path| left_out.contains(path))
            };
            changes = host::changes(&mut writer, &layout, [base.files, theirs.files], is_wanted)?;
            is_new = !changes.is_empty();
        }
        let ours = self.last_interim(branch, live.recorder.lock().interim());
        let scopes = [Scope::Project].into_iter().chain((!project_only).then_some(Scope::Elsewhere));
        for scope in scopes.filter(|_| given.is_none()) {
            let bases = nearest_common(&*self.store, &[first_made_on.unwrap_or(ours)], from, scope)?;
            if !bases.contains(&from) {
                let base = self.base_tree(&mut writer, &bases, start, scope)?;
                let is_wanted = |path: &Path| path.starts_with(&policy.project) == (scope == Scope::Project);
                changes.extend(host::changes(&mut writer, &layout, [base, theirs.files], is_wanted)?);
                is_new = true;
            }
        }
        if !is_new {
            return Ok(Merged { step: None, changes: Vec::new(), refusal: None });
        }
        let (folder, policy) = (Folder::of_sandbox(live.init_pid())?, live.policy.clone());
        let incoming =
            Incoming { writer: writer.into(), changes, source: theirs.files, on_conflict, folder, policy, action };
        // Once while its processes run, so that a refusal doesn't cost them a capture.
        let edits = incoming.plan()?;
        let being_written: HashSet<_> = live.files_being_written().into_iter().collect();
        for edit in edits.iter().filter(|edit| being_written.contains(&edit.path)) {
            caller.warn(format!(
                "a process of {} is writing to {}, and keeps the old file",
                branch.name,
                edit.path.display()
            ));
        }
        let changes = Mutex::new(describe(incoming.policy.project.path(), &edits));
        if dry_run {
            return Ok(Merged { step: None, changes: changes.into_inner(), refusal: None });
        }
        let write = || incoming.write(caller).map(|written| *changes.lock() = written);
        let (base, left_out) = (given.map(|(id, _)| id), request.leave_out.clone());
        let occasion =
            Occasion::Edit(&write, &Event::Merged { from, project_only, on_conflict, first_made_on, base, left_out });
        let step = self.commit_step(turn, branch, occasion, &|warning| caller.warn(warning))?;
        Ok(Merged { refusal: step.refusal(), step: Some(step), changes: changes.into_inner() })
    }

    /// What it takes for a sandbox at `commit` to have these texts. A path without one is deleted.
    pub(super) fn amendment(
        &self,
        live: &Live,
        commit: &Commit,
        files: &BTreeMap<String, Option<String>>,
    ) -> Result<Incoming<'_>> {
        let (mut writer, mut changes) = (self.store.writer(), Vec::new());
        for (name, text) in files {
            let path: PathBuf = live.policy.project.path().join(name).components().collect();
            let old = directory::find(&writer, commit.files, &path)?.filter(|node| node.kind != Kind::Whiteout);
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
            let content = text.as_ref().map(|text| Content::store(&mut writer, text.as_bytes())).transpose()?;
            let change = diff::Change {
                path,
                old,
                new: content.map(|content| Node { meta, kind: Kind::File { content, link: None } }),
            };
            changes.extend((!change.is_nothing()).then_some(change));
        }
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        let (folder, policy, action) =
            (Folder::of_sandbox(live.init_pid())?, live.policy.clone(), "amend the step".to_owned());
        Ok(Incoming {
            writer: writer.into(),
            changes,
            source: commit.files,
            on_conflict: OnConflict::Take,
            folder,
            policy,
            action,
        })
    }
}

/// A folder that comes or goes with its entries is implied by those.
fn describe(project: &Path, edits: &[Edit]) -> Vec<Change> {
    let parents: HashSet<_> = edits.iter().filter_map(|edit| edit.path.parent()).collect();
    let is_implied = |edit: &&Edit| parents.contains(&*edit.path) && (edit.old_mode.is_none() || edit.new.is_none());
    let describe = |edit: &Edit| Change::new(project, &edit.path, edit.old_mode, edit.new.as_ref().map(Node::st_mode));
    edits.iter().filter(|edit| !is_implied(edit)).filter_map(describe).collect()
}

fn refusal(opening: String, project: &Path, paths: &[PathBuf]) -> Error {
    let paths: Vec<_> =
        paths.iter().map(|path| path.strip_prefix(project).unwrap_or(path).to_string_lossy().into_owned()).collect();
    let mut listed: String = paths.iter().take(MAX_CONFLICTS_NAMED).map(|path| format!("\n  {path}")).collect();
    if paths.len() > MAX_CONFLICTS_NAMED {
        listed += &format!("\n  and {} more", paths.len() - MAX_CONFLICTS_NAMED);
    }
    Error { paths, ..Error::conflict(format!("{opening}:{listed}")) }
}
