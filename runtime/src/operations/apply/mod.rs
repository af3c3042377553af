//! Writes a revision's changes to the real project folder, unless the user has since changed the same paths.

mod folder;
mod transaction;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_sandbox::Policy;
use coppice_trace::{Application, Id, Kind, Node, Objects, Store, diff, directory};
use folder::{Folder, Found};
use transaction::Edit;

use crate::Error;
use crate::api::{Apply, Change};
use crate::runtime::{Caller, Runtime};

const MAX_CONFLICTS_NAMED: usize = 20;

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
        let leads_to =
            |later: Id, earlier: Id| self.store.refs(|refs| refs.ancestor(later, |commit| commit.id == earlier));
        for other in applied {
            let is_same_branch = branch.is_some() && other.branch.as_deref() == branch;
            if is_same_branch || leads_to(id, other.id)?.is_some() || leads_to(other.id, id)?.is_some() {
                return Ok(Some(other.id));
            }
        }
        Ok(None)
    }

    pub fn apply(&self, request: Apply, caller: &dyn Caller) -> Result<Vec<Change>> {
        let (id, commit) = self.commit_at(&request.rev)?;
        let policy: Policy = self.store.load(commit.policy)?;
        let project = policy.project.path();
        let name = request.rev.split('@').next().unwrap_or_default();
        let branch = self.store.refs(|refs| refs.branch(name))?.map(|branch| branch.name);
        let _alone = self.applying.lock();

        let origin = self.origin_of(id)?.id;
        let applied = self.store.refs(|refs| refs.applications(origin))?;
        let base = self.last_of_its_line(id, branch.as_deref(), &applied)?.filter(|base| *base != id).unwrap_or(origin);
        let project_of = |id: Id| -> Result<Id> {
            let files = self.store.refs(|refs| refs.lineage(id))?.files;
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

        let folder =
            Folder::open(project).with_context(|| format!("cannot open the project folder {}", project.display()))?;
        let others = applied.iter().map(|earlier| project_of(earlier.id)).collect::<Result<Vec<_>>>()?;
        let (edits, conflicts) = plan(&self.store, &folder, changes, &others)?;
        if !conflicts.is_empty() {
            bail!(refusal(&request.rev, &conflicts));
        }
        if !request.dry_run {
            let record =
                || Ok(self.store.update_refs(|refs| refs.add_application(origin, &Application { id, branch }))?);
            let applied = transaction::carry_out(&self.store, &folder, &edits, caller, record);
            applied.with_context(|| format!("cannot apply {}, so nothing was changed", request.rev))?;
        }
        let parents: HashSet<_> = edits.iter().filter_map(|edit| edit.path.parent()).collect();
        let is_implied =
            |edit: &&Edit| parents.contains(&*edit.path) && (edit.old_mode.is_none() || edit.new.is_none());
        let describe =
            |edit: &Edit| Change::new(project, &edit.path, edit.old_mode, edit.new.as_ref().map(Node::st_mode));
        Ok(edits.iter().filter(|edit| !is_implied(edit)).filter_map(describe).collect())
    }
}

/// What to do, and the paths that stand in the way. `others` are trees that were applied earlier: a file that one
/// of them put there is no work of the user's.
fn plan(
    store: &Store,
    folder: &Folder,
    changes: Vec<(diff::Change, Due)>,
    others: &[Id],
) -> Result<(Vec<Edit>, Vec<PathBuf>)> {
    let (mut edits, mut conflicts) = (Vec::<Edit>::new(), Vec::new());
    let mut new_folders = HashSet::new();
    for (diff::Change { path, old, new }, due) in changes {
        // A socket's file is of no use without its server.
        let [old, new] = [old, new].map(|node| node.filter(|node| node.kind != Kind::Socket));
        let is_in_new_folder = path.parent().is_some_and(|parent| new_folders.contains(parent));
        let found = if is_in_new_folder { Found::Nothing } else { folder.look(&path)? };
        let holds = |node: Option<&Node>| folder.holds(store, &path, &found, node);
        let is_folder_either_way = found.is_folder() && new.as_ref().is_some_and(|new| new.entries().is_some());
        if (old.is_none() && new.is_none()) || holds(new.as_ref())? || (is_folder_either_way && old.is_none()) {
            continue;
        }
        let mut is_expected = due == Due::Yes && holds(old.as_ref())?;
        for tree in others.iter().take_while(|_| !matches!(found, Found::NoParent)) {
            is_expected =
                is_expected || directory::find(store, *tree, &path)?.map_or(Ok(false), |node| holds(Some(&node)))?;
        }
        if !is_expected || matches!(found, Found::NoParent) {
            if due == Due::Yes && !conflicts.last().is_some_and(|outer| path.starts_with(outer)) {
                conflicts.push(path);
            }
            continue;
        }
        if !found.is_folder() && new.as_ref().is_some_and(|new| new.entries().is_some()) {
            new_folders.insert(path.clone());
        }
        edits.push(Edit { old_mode: found.mode(), path, new });
    }

    // A folder that holds files of the user's stays. Children come first here.
    let mut removed = HashSet::new();
    let mut kept = Vec::new();
    for edit in edits.into_iter().rev() {
        if edit.removes_a_folder()
            && !folder.names(&edit.path)?.iter().all(|name| removed.contains(&edit.path.join(name)))
        {
            conflicts.extend(edit.new.is_some().then_some(edit.path));
            continue;
        }
        removed.extend(edit.new.is_none().then(|| edit.path.clone()));
        kept.push(edit);
    }
    kept.reverse();
    Ok((kept, conflicts))
}

fn refusal(rev: &str, conflicts: &[PathBuf]) -> Error {
    let mut listed: Vec<_> =
        conflicts.iter().take(MAX_CONFLICTS_NAMED).map(|path| format!("\n  {}", path.display())).collect();
    if conflicts.len() > MAX_CONFLICTS_NAMED {
        listed.push(format!("\n  and {} more", conflicts.len() - MAX_CONFLICTS_NAMED));
    }
    Error::conflict(format!(
        "cannot apply {rev}, so nothing was changed: these have since changed in the project folder too:{}",
        listed.concat()
    ))
    .hint(format!("undo those changes or move them aside; `coppice cat {rev} PATH` prints the branch's version"))
}
