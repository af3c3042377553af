//! Changes that are to go into a folder or a sandbox, from their plan to their writing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coppice_machine::Caller;
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_runtime::api::{Change, LeftOut};
use coppice_trace::merge::{Edit, Plan};
use coppice_trace::{Id, Node, OnConflict, OsText, Store, Writer, diff, directory, merge};
use parking_lot::Mutex;

use super::folder::Folder;
use super::transaction::{Record, Work};
use super::{git_files, transaction};
use crate::attributes::AttributeCopier;
use crate::git;
use crate::wording::first_few;

const MAX_CONFLICTS_NAMED: usize = 200;
const MAX_NAMED_IN_A_LINE: usize = 8;
/// In place of a reason, for what is withheld and needs no word.
pub const UNTOLD: &str = "";

/// How conflicts are settled.
#[derive(Default)]
pub struct Choices {
    pub otherwise: OnConflict,
    /// The deepest path above a conflict decides.
    pub by_path: HashMap<PathBuf, OnConflict>,
}

impl Choices {
    pub fn new(project: &Path, otherwise: OnConflict, keep: &[OsText], take: &[OsText]) -> Result<Self> {
        let mut by_path = HashMap::new();
        for (paths, side) in [(keep, OnConflict::Keep), (take, OnConflict::Take)] {
            for path in paths {
                let whole = directory::resolve(&project.join(path), |_| Ok(None))?;
                if path.is_empty() || by_path.insert(whole, side).is_some_and(|other| other != side) {
                    bail!(Error::invalid(format!("{path:?} can't be both kept and taken, or empty")));
                }
            }
        }
        Ok(Self { otherwise, by_path })
    }

    pub fn named_for(&self, path: &Path) -> Option<OnConflict> {
        path.ancestors().find_map(|above| self.by_path.get(above)).copied()
    }

    pub fn at(&self, path: &Path) -> OnConflict {
        self.named_for(path).unwrap_or(self.otherwise)
    }
}

pub struct Incoming<'a> {
    pub store: &'a Store,
    pub writer: Mutex<Writer<'a>>,
    pub folder: Folder,
    /// Our side's.
    pub policy: Arc<Policy>,
    /// Their tree.
    pub source: Id,
    pub choices: Choices,
    /// Such as "merge try into main".
    pub action: String,
    /// What a user can do about conflicts in the project.
    pub advice: String,
    pub changes: Vec<diff::Change>,
    /// Those that no single file shows, as of a database.
    pub conflicts: Vec<PathBuf>,
    /// What may not be replaced, since a process has it open.
    pub in_use: Vec<PathBuf>,
    /// What stays as our side has it though nobody asked for that, by the reason.
    pub withheld: BTreeMap<&'static str, Vec<PathBuf>>,
    pub ignored: HashSet<PathBuf>,
    pub git: git::Plan,
}

impl<'a> Incoming<'a> {
    pub fn new(store: &'a Store, folder: Folder, policy: Arc<Policy>, source: Id, action: String) -> Self {
        let (choices, advice, changes, conflicts, in_use, withheld, ignored, git) = Default::default();
        let writer = store.writer().into();
        Self {
            store,
            writer,
            folder,
            policy,
            source,
            choices,
            action,
            advice,
            changes,
            conflicts,
            in_use,
            withheld,
            ignored,
            git,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    fn refusal(&self, why: &str, paths: &[PathBuf]) -> Error {
        let paths = Vec::from_iter(paths.iter().map(|path| self.shown(path)));
        let mut listed: String = paths.iter().take(MAX_CONFLICTS_NAMED).map(|path| format!("\n  {path}")).collect();
        if paths.len() > MAX_CONFLICTS_NAMED {
            listed += &format!("\n  and {} more", paths.len() - MAX_CONFLICTS_NAMED);
        }
        Error { paths, ..Error::conflict(format!("cannot {}, so nothing was changed: {why}:{listed}", self.action)) }
    }

    fn shown(&self, path: &Path) -> String {
        path.strip_prefix(&self.policy.project).unwrap_or(path).to_string_lossy().into_owned()
    }

    /// Fails if anything is in the way.
    pub fn plan(&self) -> Result<Plan> {
        let mut changes = self.changes.clone();
        changes.sort_by(|a, b| a.path.cmp(&b.path));
        let mut plan =
            merge::plan(&mut self.writer.lock(), changes, self.source, &self.folder, &|path| self.choices.at(path))?;
        plan.conflicts.extend(self.conflicts.iter().cloned());
        plan.conflicts.sort();
        let paths = plan.edits.iter().map(|edit| &edit.path).chain(self.git.writes.iter().map(|write| &write.path));
        let protected = Vec::from_iter(paths.chain(&plan.conflicts).filter(|path| self.policy.protects(path)).cloned());
        if !protected.is_empty() {
            bail!(self.refusal("these are read-only or hidden there", &protected));
        }
        if !plan.conflicts.is_empty() {
            let why = if self.folder.is_real {
                "these have since changed in the project folder too"
            } else {
                "these conflict"
            };
            bail!(self.refusal(why, &plan.conflicts).hint(
                match plan.conflicts.iter().any(|path| self.policy.is_in_project(path)) {
                    true if self.choices.otherwise == OnConflict::Markers =>
                        "one side deleted them, or they aren't text; pass --keep PATH or --take PATH for each",
                    true => &self.advice,
                    false => "none is in the project, so --project-only would merge",
                }
            ));
        }
        let mut in_use = self.in_use.clone();
        let is_in_use =
            |edit: &mut Edit| edit.old_mode.is_some() && self.folder.is_real && self.folder.has_writer(&edit.path);
        in_use.extend(plan.edits.extract_if(.., is_in_use).map(|edit| edit.path));
        in_use.retain(|path| self.choices.named_for(path) != Some(OnConflict::Keep));
        if !in_use.is_empty() {
            bail!(
                self.refusal("a process has these open for writing", &in_use)
                    .hint("stop that process, or pass --keep PATH")
            );
        }
        Ok(plan)
    }

    /// Carries out a plan that was just made.
    pub fn carry_out(
        &self,
        plan: &Plan,
        attributes: Option<&AttributeCopier>,
        caller: &dyn Caller,
        record: Record,
    ) -> Result<()> {
        let is_wanted = |write: &&git::Write| !plan.kept.iter().any(|kept| write.path.starts_with(kept));
        let guarded = Vec::from_iter(self.git.writes.iter().filter(is_wanted).cloned());
        let (folder, mut edits, mut writer) = (&self.folder, plan.edits.clone(), self.writer.lock());
        git_files::add_edits(&mut writer, folder, &guarded, &mut edits)?;
        let work = Work { folder, edits: &edits, guarded: &guarded, attributes };
        // A lock that is taken would otherwise be found only once the objects are there.
        git_files::await_locks(folder, &guarded)
            .and_then(|()| git_files::add_objects(folder, &self.git.objects))
            .and_then(|()| transaction::carry_out(&*writer, work, caller, record))
            .with_context(|| format!("cannot {}, so nothing was changed", self.action))
    }

    /// For a sandbox whose processes stand still.
    pub fn write(&self, caller: &dyn Caller) -> Result<Plan> {
        let plan = self.plan()?;
        self.carry_out(&plan, None, caller, &|_, _| Ok(())).map(|()| plan)
    }

    /// Tells what the list of changes doesn't show, and returns that list.
    pub fn report(&self, plan: &Plan, caller: &dyn Caller) -> Vec<Change> {
        let marked = [("these have conflict markers", &plan.marked)];
        for (why, paths) in self.withheld.iter().map(|(why, paths)| (*why, paths)).chain(marked) {
            if !paths.is_empty() && why != UNTOLD {
                let named = first_few(paths.iter().map(|path| self.shown(path)), MAX_NAMED_IN_A_LINE);
                caller.warn(format!("{why}: {named}"));
            }
        }
        self.git.remarks.iter().for_each(|remark| caller.remark(remark.clone()));
        self.git.warnings.iter().for_each(|warning| caller.warn(warning.clone()));
        self.describe(&plan.edits)
    }

    /// A folder that comes or goes with its entries is implied by those.
    fn describe(&self, edits: &[Edit]) -> Vec<Change> {
        let (project, parents) =
            (self.policy.project.path(), HashSet::<_>::from_iter(edits.iter().filter_map(|edit| edit.path.parent())));
        let is_implied =
            |edit: &&Edit| parents.contains(&*edit.path) && (edit.old_mode.is_none() || edit.new.is_none());
        let describe = |edit: &Edit| {
            let mut change = Change::new(project, &edit.path, edit.old_mode, edit.new.as_ref().map(Node::st_mode))?;
            if edit.path.iter().any(|name| name == ".git") {
                change.left_out = Some(LeftOut::Git);
            } else if let Some(root) = edit.path.ancestors().find(|above| self.ignored.contains(*above)) {
                (change.left_out, change.ignored_as) =
                    (Some(LeftOut::Ignored), root.strip_prefix(project).ok().map(Into::into));
            }
            Some(change)
        };
        edits.iter().filter(|edit| !is_implied(edit)).filter_map(describe).collect()
    }
}

/// `sides` says what keeping and taking mean.
pub fn advice_for(sides: &str) -> String {
    format!("settle them with --on-conflict markers, {sides}, or with --keep PATH and --take PATH")
}
