//! Merges a revision's changes into the real project folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_sandbox::Policy;
use coppice_trace::merge::{self, Found, OnConflict, Target};
use coppice_trace::{Application, Id, Objects, Owner, Store, codec, diff, directory};

use super::folder::Folder;
use super::intent::Intent;
use super::transaction::Stage;
use super::{Scope, describe, nearest_common, refusal, transaction};
use crate::Error;
use crate::api::{Apply, Change};
use crate::runtime::{Caller, Runtime};

/// Whether a change is to be written.
#[derive(Clone, Copy, PartialEq)]
enum Due {
    Yes,
    /// It was applied before. What the user has done to it since then stays.
    IfAnotherForkWroteIt,
}

impl Runtime {
    /// What the folder was last made to look like, leaving other forks aside: an earlier or later step of this
    /// history, or one that the branch was rolled back from.
    fn last_of_its_line(&self, id: Id, branch: Option<&str>, applied: &[Application]) -> Result<Option<Id>> {
        for other in applied {
            let is_same_branch = branch.is_some() && other.branch.as_deref() == branch;
            if is_same_branch
                || nearest_common(&*self.store, &[id], other.id, Scope::Project)?
                    .iter()
                    .any(|base| [id, other.id].contains(base))
            {
                return Ok(Some(other.id));
            }
        }
        Ok(None)
    }

    /// The folder to write to, and whether the steps' owners are this machine's users.
    fn target_of(&self, request: &Apply, origin: Id, policy: &Policy) -> Result<(PathBuf, bool)> {
        let is_pulled = self.is_pulled(origin)?;
        let place = match &request.dir {
            Some(dir) => return Ok((self.project_at(dir)?, false)),
            None if is_pulled => "on another machine",
            None if policy.image.as_ref().is_some_and(|image| !image.has_folder) => "in its image",
            None => return Ok((policy.project.path().to_owned(), policy.image.is_none())),
        };
        let error =
            Error::conflict(format!("cannot apply {}: its project, {}, was {place}", request.rev, policy.project));
        bail!(error.hint("name the folder to write to with --dir"))
    }

    pub fn apply(&self, request: Apply, caller: &dyn Caller) -> Result<Vec<Change>> {
        let id = self.files_to_take(&request.rev, caller)?;
        let origin = self.origin_of(id)?.id;
        // A later one may protect what was changed before it.
        let policy: Policy = self.store.load(self.policy_of(origin)?)?;
        let (project, (target, is_its_own)) = (policy.project.path(), &self.target_of(&request, origin, &policy)?);
        let branch = self.branch_in(&request.rev)?.map(|branch| branch.name);
        let _alone = self.applying.lock();
        self.settle_applies(Some(target), &|warning| caller.warn(warning))?;
        let mut applied = self.store.refs(|refs| refs.applications(origin))?;
        applied.retain(|earlier| earlier.folder.path() == target);
        let base = self.last_of_its_line(id, branch.as_deref(), &applied)?.filter(|base| *base != id).unwrap_or(origin);
        let project_of = |id: Id| -> Result<Id> {
            let files = self.store.refs(|refs| refs.lineage(id))?.files;
            if project.parent().is_none() {
                return Ok(files);
            }
            Ok(directory::find(&*self.store, files, project)?
                .and_then(|node| node.entries())
                .unwrap_or_else(directory::empty))
        };
        let since = |base| {
            diff::changes(&*self.store, Path::new(""), project_of(base)?, project_of(id)?).map_err(anyhow::Error::from)
        };
        let mut changes: BTreeMap<_, _> = since(origin)?
            .into_iter()
            .map(|change| (change.path.clone(), (change, Due::IfAnotherForkWroteIt)))
            .collect();
        changes.extend(since(base)?.into_iter().map(|change| (change.path.clone(), (change, Due::Yes))));
        let changes: Vec<_> = changes.into_values().collect();
        if let Some((change, _)) = changes.iter().find(|(change, _)| policy.protects(&project.join(&change.path))) {
            bail!(Error::conflict(format!(
                "cannot apply {}: it changes {}, which is protected",
                request.rev,
                change.path.display()
            )));
        }

        let mut folder =
            Folder::real(target).with_context(|| format!("cannot open the project folder {}", target.display()))?;
        if !is_its_own {
            let found = rustix::fs::stat(target)?;
            folder.owner = Some(Owner { uid: found.st_uid, gid: found.st_gid });
        }
        let others = applied.iter().map(|earlier| project_of(earlier.id)).collect::<Result<Vec<_>>>()?;
        let later = applied.iter().take_while(|other| other.id != base).count();
        let changes = changes.into_iter().filter_map(|(change, due)| {
            from_what_was_applied(
                &self.store,
                &folder,
                change,
                due,
                if due == Due::Yes { &others } else { &others[..later] },
            )
            .transpose()
        });
        let mut writer = self.store.writer();
        let plan =
            merge::plan(&mut writer, changes.collect::<Result<_>>()?, project_of(id)?, &folder, OnConflict::Refuse)?;
        if !plan.conflicts.is_empty() {
            let rev = &request.rev;
            let error = refusal(
                format!(
                    "cannot apply {rev}, so nothing was changed: these have since changed in the project folder too"
                ),
                target,
                &plan.conflicts,
            );
            bail!(error.hint(format!(
                "undo those changes or move them aside; `coppice cat {rev} PATH` prints the branch's version"
            )));
        }
        if !request.dry_run {
            let application = Application { id, branch, folder: target.clone().into() };
            let record = |intent: &Intent, stage| {
                let bytes = (stage != Stage::Ended).then(|| codec::encode(intent));
                self.with_room(|| {
                    self.store.update_refs(|refs| {
                        refs.set_intent(&intent.name, bytes.as_deref())?;
                        if stage == Stage::Done { refs.add_application(origin, &application) } else { Ok(()) }
                    })
                })
            };
            let applied = transaction::carry_out(&writer, &folder, &plan.edits, caller, &record);
            self.make_reserve();
            applied.with_context(|| format!("cannot apply {}, so nothing was changed", request.rev))?;
        }
        Ok(describe(target, &plan.edits))
    }
}

/// `others` are trees that were applied earlier. A file that one of them put there is no work of the user's, so the
/// change starts from that.
fn from_what_was_applied(
    store: &Store,
    folder: &Folder,
    change: diff::Change,
    due: Due,
    others: &[Id],
) -> Result<Option<diff::Change>> {
    let found = if others.is_empty() { Found::Nothing } else { folder.look(store, &change.path)? };
    for tree in others.iter().filter(|_| matches!(found, Found::Something(_))) {
        let old = directory::find(store, *tree, &change.path)?;
        let is_its_work = due == Due::Yes || !diff::Change { new: old.clone(), ..change.clone() }.is_nothing();
        if is_its_work && folder.holds(store, &change.path, found, old.as_ref())? {
            return Ok(Some(diff::Change { old, ..change }));
        }
    }
    Ok((due == Due::Yes).then_some(change))
}
