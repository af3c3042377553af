//! A bare branch name means the branch as it is now. This turns that into something stored, at the least cost for each use.
//!
//! Each function needs the store to be in use, and none may be called with the turn of the branch that it names.

use anyhow::{Context, Result, bail};
use coppice_trace::effect::EffectKind;
use coppice_trace::{Branch, Commit, Event, Gap, Id, Objects};

use super::saves::{Incomplete, Purpose};
use super::sleep::manner_of_start;
use crate::Error;
use crate::api::Diff;
use crate::live::{Lag, Occasion, Recorder};
use crate::runtime::{Caller, Runtime, Turn};
use crate::supervision::Supervisor;

/// What a fork or a rollback starts from.
pub struct Source {
    pub id: Id,
    /// Its gaps say why the processes are missing.
    pub commit: Commit,
    /// Whether the branch has left this commit's processes behind.
    pub is_files_only: bool,
}

fn unstored(error: anyhow::Error, name: &str) -> Error {
    Error::from(error.context(format!("cannot store what {name} has done since its last step")))
        .or_hint(&format!("name a step, as {name}@N"))
}

impl Runtime {
    /// The branch, if the revision is just its name.
    fn named_by(&self, rev: &str) -> Result<Option<Branch>> {
        Ok(self.store.refs(|refs| refs.branch(rev))?)
    }

    pub(super) fn files_of(&self, id: Id) -> Result<Id> {
        Ok(self.store.refs(|refs| refs.lineage(id))?.files)
    }

    /// Calls `then` with the branch and its files, and with its recorder if that is where they came from.
    fn with_files<T>(
        &self,
        name: &str,
        then: impl FnOnce(Branch, Id, Option<&mut Recorder>) -> Result<T>,
    ) -> Result<T> {
        let recorder = self.slot(name).glance.lock().recorder.clone();
        // No step is committed while this is held, so the branch that is read next is the one that the files belong to.
        let mut recorder = recorder.map(|recorder| recorder.lock_arc());
        let branch = self.branch(name)?;
        let stored = self.files_of(branch.latest())?;
        // Otherwise the sandbox is being replaced, or its work is under review and not yet the branch's.
        if let Some(recorder) = recorder.as_deref_mut().filter(|it| it.captured() == stored && !it.has_ended()) {
            let files = recorder.read_files(&self.store);
            // The files of a sandbox that has ended may be half deleted.
            if !recorder.has_ended() {
                return then(branch, files.map_err(|error| unstored(error, name))?, Some(recorder));
            }
            let branch = self.branch(name)?;
            let stored = self.files_of(branch.latest())?;
            return then(branch, stored, None);
        }
        then(branch, stored, None)
    }

    /// For reading files. A bare name gives its last step with the files of now.
    pub(super) fn files_at(&self, rev: &str) -> Result<(Id, Commit)> {
        if self.named_by(rev)?.is_none() {
            return self.commit_at(rev);
        }
        self.with_files(rev, |branch, files, _| {
            let mut commit: Commit = self.store.load(branch.tip)?;
            commit.files = files;
            Ok((branch.tip, commit))
        })
    }

    /// A commit with the branch's files of now, which its next step will count as an ancestor.
    pub(super) fn interim(&self, name: &str) -> Result<(Branch, Id)> {
        self.with_files(name, |branch, files, recorder| {
            let Some(recorder) = recorder else {
                let last = self.last_interim(&branch, None);
                let id = if self.files_of(last)? == files { last } else { branch.latest() };
                return Ok((branch, id));
            };
            let (in_use, mut writer) = (self.store.in_use(), self.store.writer());
            if let Some((id, commit)) = self.write_interim(&mut writer, &branch, recorder.interim(), files)? {
                writer.commit_lazily(|refs| refs.add_commit(id, &commit))?;
                recorder.note_interim(&self.store, &in_use, id);
            }
            let id = self.last_interim(&branch, recorder.interim());
            Ok((branch, id))
        })
    }

    /// For files that are to be written elsewhere.
    pub(super) fn files_to_take(&self, rev: &str, caller: &dyn Caller) -> Result<Id> {
        match self.reviewed(rev, caller)? {
            Some(step) => Ok(step),
            None if self.named_by(rev)?.is_some() => Ok(self.interim(rev)?.1),
            None => self.resolve(rev),
        }
    }

    /// For files and processes that no first step of theirs will show to a review.
    pub(super) fn source_to_take(&self, rev: &str, caller: &dyn Caller) -> Result<Source> {
        match self.reviewed(rev, caller)? {
            Some(step) => self.source(step, false),
            None => self.source_at(rev, caller),
        }
    }

    /// For a bare name whose steps are reviewed: its last step, once that has all of its files. Nothing else may leave it.
    fn reviewed(&self, rev: &str, caller: &dyn Caller) -> Result<Option<Id>> {
        let Some(branch) = self.named_by(rev)? else { return Ok(None) };
        let policy = std::sync::Arc::new(self.store.load(branch.policy)?);
        if !(Supervisor { runtime: self.shared(), branch: branch.name, policy }).attends_to(EffectKind::Step) {
            return Ok(None);
        }
        let (tip, now) = self.files_at(rev)?;
        if self.changes_since(self.files_of(tip)?, (tip, &now), &Diff::default())?.is_empty() {
            return Ok(Some(tip));
        }
        let Some(mut turn) = self.turn_unless_busy(rev)? else {
            let error = Error::conflict(format!(
                "{rev} is busy, and no review has passed what it has done since its last step"
            ));
            bail!(error.hint(format!("wait for it, or name that step as {rev}@{}", now.step)));
        };
        let branch = self.branch(rev)?;
        let step = self.even_if_paused(&mut turn, &branch, caller, |turn| {
            self.commit_step(turn, &branch, Occasion::Events, &|warning| caller.warn(warning))
        })?;
        if let Some(refusal) = step.refusal() {
            let (by, reason) = (refusal.by, refusal.reason);
            bail!(Error::conflict(format!("what {rev} had done since its last step was undone ({by}): {reason}")));
        }
        Ok(Some(step.id))
    }

    fn source(&self, id: Id, is_files_only: bool) -> Result<Source> {
        Ok(Source { id, commit: self.store.load(id)?, is_files_only })
    }

    fn latest_source(&self, branch: &Branch) -> Result<Source> {
        self.source(branch.latest(), manner_of_start(branch).0)
    }

    /// For a fork or a rollback.
    pub(super) fn source_at(&self, rev: &str, caller: &dyn Caller) -> Result<Source> {
        let Some(branch) = self.named_by(rev)? else { return self.source(self.resolve(rev)?, false) };
        if self.slot(rev).glance.lock().init.is_none() {
            return self.latest_source(&self.branch(&branch.name)?);
        }
        match self.turn_unless_busy(rev)? {
            Some(mut turn) => self.source_in(&mut turn, rev),
            None => self.source_in_a_command(rev).inspect(|source| {
                if source.commit.is_complete() && source.commit.processes.is_some() {
                    caller.warn(format!(
                        "{rev} is busy, so this has its files of now, and its processes from before that"
                    ));
                }
            }),
        }
    }

    /// Like [`Runtime::source_at`], for whoever has the branch's turn.
    pub(super) fn source_in(&self, turn: &mut Turn, name: &str) -> Result<Source> {
        match self.catch_up(turn, name).map_err(|error| unstored(error, name))? {
            None => self.latest_source(&self.branch(name)?),
            Some(gaps) => self.without_processes(self.interim(name)?.1, gaps),
        }
    }

    fn without_processes(&self, id: Id, gaps: Vec<Gap>) -> Result<Source> {
        let mut source = self.source(id, false)?;
        source.commit.gaps = gaps;
        Ok(source)
    }

    /// A command that is running can't be forked. The processes from before it will do as long as they fit the files of now:
    /// either those are the same, or there was only the shell.
    fn source_in_a_command(&self, name: &str) -> Result<Source> {
        let (branch, interim) = self.interim(name)?;
        let (mut before, files) = (self.latest_source(&branch)?, self.files_of(interim)?);
        if files == before.commit.files {
            return Ok(before);
        }
        if before.is_files_only {
            before.commit = before.commit.without_processes();
        }
        let image =
            before.commit.processes.map(|image| self.store.load::<coppice_checkpoint::Image>(image)).transpose()?;
        let has_jobs = image.iter().flat_map(|image| image.programs()).any(|(pid, _)| Some(pid) != before.commit.shell);
        if has_jobs || before.commit.agent.is_some() || !before.commit.is_complete() {
            let reason = "is in the middle of a command, and its files have changed since its processes were captured"
                .to_owned();
            return self.without_processes(interim, vec![Gap { pid: None, program: String::new(), reason }]);
        }
        let mut commit: Commit = self.store.load(interim)?;
        (commit.processes, commit.shell, commit.gaps) = (before.commit.processes, before.commit.shell, Vec::new());
        commit.events = vec![Event::Interim { id: interim }, Event::Saved];
        let mut writer = self.store.writer();
        let id = writer.save(&commit)?;
        writer.commit_lazily(|refs| refs.add_commit(id, &commit))?;
        Ok(Source { id, commit, is_files_only: false })
    }

    /// Saves the branch if it has done anything since it was last captured. Returns what stands in the way of that.
    fn catch_up(&self, turn: &mut Turn, name: &str) -> Result<Option<Vec<Gap>>> {
        let Some(live) = turn.live.as_mut().filter(|live| live.is_alive()) else { return Ok(None) };
        let lag = live.recorder.lock().lag(&self.store);
        if lag == Lag::Nothing {
            return Ok(None);
        }
        match self.save(&self.branch(name)?, live, Purpose::CatchUp) {
            Ok(_) => Ok(None),
            Err(_) if lag == Lag::Time => Ok(None),
            Err(error) => error.downcast().map(|Incomplete(gaps)| Some(gaps)),
        }
    }

    /// Saves a branch that is about to be replaced, unless that is forced. Returns it, and the commit that brings it back.
    pub(super) fn save_before(&self, action: &str, turn: &mut Turn, name: &str, force: bool) -> Result<(Branch, Id)> {
        let mut save = || -> Result<Option<Id>> {
            if force || self.catch_up(turn, name)?.is_none() {
                return Ok(None);
            }
            let (branch, interim) = self.interim(name)?;
            Ok((self.files_of(interim)? != self.files_of(branch.latest())?).then_some(interim))
        };
        let context = || format!("cannot {action}, since what {name} has done since its last step could not be saved");
        let interim = save()
            .with_context(context)
            .map_err(|error| Error::from(error).or_hint("pass --force to give that work up"))?;
        let branch = self.branch(name)?;
        let id = interim.unwrap_or(branch.latest());
        Ok((branch, id))
    }
}
