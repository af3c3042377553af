//! What a worker has changed that is meant for others. Histories are never joined, so no merge walks a team's steps.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use coppice_runtime::api::{self, Change, Patch};
use coppice_runtime::{Event, Id, OnConflict, OsText};

use super::TeamContext;
use super::state::worker_named;
use crate::jobs::job::Job;

/// A folder that is left out even where no `.gitignore` names it.
const NEVER_SHARED: &str = "__pycache__";

pub struct Changes {
    base: Id,
    rev: Id,
    pub shared: Vec<Change>,
    pub left_out: BTreeSet<PathBuf>,
}

impl Changes {
    /// The changes to the project from one step to another. The node must have both.
    pub fn between(job: &Job, base: Id, rev: Id, with_patches: bool) -> Result<Self> {
        let mut diff = api::Diff::new(rev.to_string());
        (diff.from, diff.with_patches, diff.work_only) = (Some(base.to_string()), with_patches, true);
        let mut changes = Self { base, rev, shared: Vec::new(), left_out: BTreeSet::new() };
        for change in job.client.call(&diff)? {
            let path = change.exact_path().to_owned();
            let cache = path.ancestors().filter(|part| part.ends_with(NEVER_SHARED)).last();
            match change.ignored_as.as_ref().map(OsText::path).or(cache) {
                Some(ignored) if path.is_relative() => _ = changes.left_out.insert(ignored.to_owned()),
                _ => changes.shared.extend(change.left_out.is_none().then_some(change)),
            }
        }
        Ok(changes)
    }

    pub fn merge_into(&self, branch: &str, on_conflict: OnConflict) -> api::Merge {
        let mut merge = api::Merge::new(self.rev.to_string(), branch);
        // The main line becomes git commits of its own, one for each merge.
        (merge.base, merge.on_conflict, merge.no_git) = (Some(self.base.to_string()), on_conflict, true);
        merge.leave_out = self.left_out.iter().cloned().map(Into::into).collect();
        merge
    }
}

impl TeamContext<'_> {
    /// The latest state that a worker's step shares with the main line. It is read from that step's own history, so it
    /// holds after a rollback.
    pub(super) fn base_of(&self, job: &Job, rev: &str) -> Result<Id> {
        let (log, state) = (job.client.call(&api::Log::new(rev))?, self.state.lock());
        let author = log[log.len() - 1]
            .commit
            .branch
            .strip_prefix(&job.branch(""))
            .and_then(|rest| worker_named(rest.split('-').next()?));
        let shared = log.iter().rev().find_map(|step| {
            let is_merged = author.is_some_and(|author| state.members[author].accepted.contains(&step.id));
            let synced = step.commit.events.iter().rev().find_map(|event| match event {
                Event::Merged { from, base: Some(_), .. } if state.on_line.contains(from) => Some(*from),
                _ => None,
            });
            (is_merged || state.on_line.contains(&step.id)).then_some(step.id).or(synced)
        });
        Ok(shared.unwrap_or(state.line[0]))
    }

    /// What a worker's step has that the main line hadn't, on this node.
    pub(super) fn work_in(&self, job: &Job, rev: Id, with_patches: bool) -> Result<Changes> {
        job.bring(rev)?;
        let parent = job.tip(&rev.to_string())?.commit.parents.first().copied().unwrap_or(rev);
        // Once it is merged, it is its own base.
        let base = Some(self.base_of(job, &rev.to_string())?)
            .filter(|base| *base != rev)
            .map_or_else(|| self.base_of(job, &parent.to_string()), Ok)?;
        job.bring(base)?;
        Changes::between(job, base, rev, with_patches)
    }

    pub(super) fn patch_of(&self, job: &Job, rev: Id) -> Result<String> {
        let patch = |change: Change| match change.patch {
            Some(Patch::Text { hunks, .. }) => format!("--- {}\n{hunks}", change.path),
            _ => format!("--- {} ({:?})\n", change.path, change.change),
        };
        Ok(self.work_in(job, rev, true)?.shared.into_iter().map(patch).collect())
    }
}
