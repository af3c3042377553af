//! A bare branch name means the branch as it is now. This turns that into something stored, at the least cost for each use.
//!
//! Each function needs the store to be in use. None of [`Branches`] may be called with the lock of the branch that it names.

use anyhow::{Context, Result, bail};
use coppice_machine::{Caller, Recorder};
use coppice_runtime::Error;
use coppice_runtime::api::Diff;
use coppice_trace::effect::EffectKind;
use coppice_trace::{BranchRef, Commit, Event, Gap, Id, Objects, Store};
use parking_lot::{ArcMutexGuard, RawMutex};

use super::refs::{last_interim, options_of_start};
use super::save::write_interim;
use super::{Branch, BranchGuard, Branches, Trigger};
use crate::history::changes::changes_since;
use crate::history::revisions::{self, files_of};

/// What a fork or a rollback starts from.
pub struct Source {
    pub id: Id,
    /// Its gaps say why the processes are missing.
    pub commit: Commit,
    /// Whether the branch has left this commit's processes behind.
    pub is_files_only: bool,
}

impl Source {
    fn at(store: &Store, id: Id) -> Result<Self> {
        Ok(Self { id, commit: store.load(id)?, is_files_only: false })
    }

    fn latest_of(store: &Store, head: &BranchRef) -> Result<Self> {
        Ok(Self { is_files_only: options_of_start(head).files_only, ..Self::at(store, head.latest())? })
    }

    fn without_processes(store: &Store, id: Id, gaps: Vec<Gap>) -> Result<Self> {
        let mut source = Self::at(store, id)?;
        source.commit.gaps = gaps;
        Ok(source)
    }
}

/// A branch's files of now, with the ref that they belong to.
struct Present {
    head: BranchRef,
    files: Id,
    /// The machine's recorder, if the files were read from the machine. No step is committed while this is held.
    recorder: Option<ArcMutexGuard<RawMutex, Recorder>>,
}

fn unstored(error: anyhow::Error, name: &str) -> Error {
    Error::from(error.context(format!("cannot store what {name} has done since its last step")))
        .or_hint(&format!("name a step, as {name}@N"))
}

impl Branch {
    /// Stores the files as they are now. It needs no lock of the branch's, so it works in the middle of a command.
    fn present(&self) -> Result<Present> {
        let store = &*self.shared.store;
        let stored = || -> Result<Present> {
            let head = revisions::branch(store, &self.name)?;
            Ok(Present { files: files_of(store, head.latest())?, head, recorder: None })
        };
        let Some(mut recorder) = self.machine().map(|machine| machine.recorder.lock_arc()) else { return stored() };
        let last = stored()?;
        // The machine is being replaced, or its work is under review and not yet the branch's.
        if recorder.captured() != last.files || recorder.has_ended() {
            return Ok(last);
        }
        let files = recorder.read_files(store);
        // The files of a machine that has ended may be half deleted.
        if recorder.has_ended() {
            return stored();
        }
        Ok(Present { files: files.map_err(|error| unstored(error, &self.name))?, recorder: Some(recorder), ..last })
    }

    /// A commit with the branch's files of now, which its next step will count as an ancestor.
    pub fn interim(&self) -> Result<(BranchRef, Id)> {
        let store = &*self.shared.store;
        let Present { head, files, recorder } = self.present()?;
        let Some(mut recorder) = recorder else {
            let last = last_interim(&head, None);
            let id = if files_of(store, last)? == files { last } else { head.latest() };
            return Ok((head, id));
        };
        let (in_use, mut writer) = (store.in_use(), store.writer());
        if let Some((id, commit)) = write_interim(store, &mut writer, &head, recorder.interim(), files)? {
            writer.commit_lazily(|refs| refs.add_commit(id, &commit))?;
            recorder.note_interim(&in_use, id);
        }
        let id = last_interim(&head, recorder.interim());
        Ok((head, id))
    }

    /// The source for a fork of a branch whose command is running, and can't be forked. The processes from before the
    /// command will do as long as they fit the files of now: either those are the same, or there was only the shell.
    fn source_in_a_command(&self) -> Result<Source> {
        let store = &*self.shared.store;
        let (head, interim) = self.interim()?;
        let mut before = Source::latest_of(store, &head)?;
        if files_of(store, interim)? == before.commit.files {
            return Ok(before);
        }
        if before.is_files_only {
            before.commit = before.commit.without_processes();
        }
        let image = before.commit.processes.map(|image| store.load::<coppice_checkpoint::Image>(image)).transpose()?;
        let has_jobs = image.iter().flat_map(|image| image.programs()).any(|(pid, _)| Some(pid) != before.commit.shell);
        if has_jobs || before.commit.agent.is_some() || !before.commit.is_complete() {
            let reason = "is in the middle of a command, and its files have changed since its processes were captured"
                .to_owned();
            return Source::without_processes(store, interim, vec![Gap { pid: None, program: String::new(), reason }]);
        }
        let mut commit: Commit = store.load(interim)?;
        (commit.processes, commit.shell, commit.gaps) = (before.commit.processes, before.commit.shell, Vec::new());
        commit.events = vec![Event::Interim { id: interim }, Event::Saved];
        let mut writer = store.writer();
        let id = writer.save(&commit)?;
        writer.commit_lazily(|refs| refs.add_commit(id, &commit))?;
        Ok(Source { id, commit, is_files_only: false })
    }
}

impl Branches {
    /// The branch's ref, if the revision is just its name.
    fn named_by(&self, rev: &str) -> Result<Option<BranchRef>> {
        Ok(self.shared.store.refs(|refs| refs.branch(rev))?)
    }

    /// A revision's commit, for reading its files. A bare name gives its last step with the files of now.
    pub fn files_at(&self, rev: &str) -> Result<(Id, Commit)> {
        let store = &*self.shared.store;
        if self.named_by(rev)?.is_none() {
            return revisions::commit_at(store, rev);
        }
        let Present { head, files, .. } = self.get(rev).present()?;
        let mut commit: Commit = store.load(head.tip)?;
        commit.files = files;
        Ok((head.tip, commit))
    }

    /// A commit with a revision's files, which are to be written elsewhere.
    pub fn files_to_take(&self, rev: &str, caller: &dyn Caller) -> Result<Id> {
        match self.reviewed(rev, caller)? {
            Some(step) => Ok(step),
            None if self.named_by(rev)?.is_some() => Ok(self.get(rev).interim()?.1),
            None => revisions::resolve(&self.shared.store, rev),
        }
    }

    /// A revision's files and processes, for a use in which no first step will show them to a review.
    pub fn source_to_take(&self, rev: &str, caller: &dyn Caller) -> Result<Source> {
        match self.reviewed(rev, caller)? {
            Some(step) => Source::at(&self.shared.store, step),
            None => self.source_at(rev, caller),
        }
    }

    /// For the bare name of a branch whose steps are reviewed: a step that has all of its files, since nothing else may
    /// leave it. That step is taken now if there is none.
    fn reviewed(&self, rev: &str, caller: &dyn Caller) -> Result<Option<Id>> {
        let store = &*self.shared.store;
        let Some(head) = self.named_by(rev)? else { return Ok(None) };
        if !self
            .get(rev)
            .supervisor(store.load::<coppice_policy::Policy>(head.policy)?.into())
            .attends_to(EffectKind::Step)
        {
            return Ok(None);
        }
        let (tip, now) = self.files_at(rev)?;
        if changes_since(store, files_of(store, tip)?, (tip, &now), &Diff::default())?.is_empty() {
            return Ok(Some(tip));
        }
        let Some(mut guard) = self.lock_unless_busy(rev)? else {
            let error = Error::conflict(format!(
                "{rev} is busy, and no review has passed what it has done since its last step"
            ));
            bail!(error.hint(format!("wait for it, or name that step as {rev}@{}", now.step)));
        };
        let step = guard.keep_awake(caller)?.commit_step(Trigger::Events, &|warning| caller.warn(warning))?;
        if let Some(refusal) = step.refusal() {
            let (by, reason) = (refusal.by, refusal.reason);
            bail!(Error::conflict(format!("what {rev} had done since its last step was undone ({by}): {reason}")));
        }
        Ok(Some(step.id))
    }

    /// A revision's files and processes, for a fork or a rollback.
    pub fn source_at(&self, rev: &str, caller: &dyn Caller) -> Result<Source> {
        let store = &*self.shared.store;
        if self.named_by(rev)?.is_none() {
            return Source::at(store, revisions::resolve(store, rev)?);
        }
        let branch = self.get(rev);
        if branch.machine().is_none() {
            return Source::latest_of(store, &revisions::branch(store, rev)?);
        }
        if let Some(mut guard) = self.lock_unless_busy(rev)? {
            return guard.source();
        }
        let source = branch.source_in_a_command()?;
        if source.commit.is_complete() && source.commit.processes.is_some() {
            caller.warn(format!("{rev} is busy, so this has its files of now, and its processes from before that"));
        }
        Ok(source)
    }
}

impl BranchGuard {
    /// The branch's files and processes of now.
    pub fn source(&mut self) -> Result<Source> {
        match self.catch_up().map_err(|error| unstored(error, &self.branch.name))? {
            None => Source::latest_of(&self.branch.shared.store, &self.head()?),
            Some(gaps) => Source::without_processes(&self.branch.shared.store, self.branch.interim()?.1, gaps),
        }
    }

    /// The commit that a merge into the branch takes for its side.
    pub fn last_interim(&self) -> Result<Id> {
        Ok(last_interim(&self.head()?, self.running().and_then(|machine| machine.recorder.lock().interim())))
    }

    /// Saves a branch that is about to be replaced, unless that is forced. Returns the commit that brings it back.
    pub fn save_before(&mut self, action: &str, force: bool) -> Result<Id> {
        let name = self.branch.name.clone();
        let interim = if force { Ok(None) } else { self.save_at_least_the_files() }
            .with_context(|| {
                format!("cannot {action}, since what {name} has done since its last step could not be saved")
            })
            .map_err(|error| Error::from(error).or_hint("pass --force to give that work up"))?;
        Ok(interim.unwrap_or(self.head()?.latest()))
    }

    /// Returns an interim commit, if the processes can't be captured and the files are new.
    fn save_at_least_the_files(&mut self) -> Result<Option<Id>> {
        if self.catch_up()?.is_none() {
            return Ok(None);
        }
        let store = &*self.branch.shared.store;
        let (head, interim) = self.branch.interim()?;
        Ok((files_of(store, interim)? != files_of(store, head.latest())?).then_some(interim))
    }
}
