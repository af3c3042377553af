//! Commits that are no steps. A save holds a branch's work since its last step, and leaves the numbering alone.
//!
//! A save is the child of that step, and never the first parent of another commit. Its files alone are also an *interim*
//! commit, which every step that builds on them names, so that merges find them as a common ancestor.

use anyhow::{Result, bail};
use coppice_machine::{CaptureOptions, Lag, left_out};
use coppice_trace::{BranchRef, Commit, Event, Gap, Id, LogFailure, Objects, Store, Writer};

use super::BranchGuard;
use super::commit::{Draft, Trigger, draft};
use super::refs::last_interim;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// The machine runs on.
    CatchUp,
    /// The machine ends if this succeeds.
    Suspend,
    /// The machine ends even if some process can't be captured.
    Stop,
}

/// Why a save that had to be whole was not made.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0[0])]
pub(super) struct Incomplete(pub Vec<Gap>);

/// Writes an interim commit of some files, unless the branch's last one has them. The caller adds it to the index.
pub(super) fn write_interim(
    store: &Store,
    writer: &mut Writer,
    head: &BranchRef,
    since_capture: Option<Id>,
    files: Id,
) -> Result<Option<(Id, Commit)>> {
    let earlier = store.refs(|refs| refs.lineage(last_interim(head, since_capture)))?;
    if earlier.files == files {
        return Ok(None);
    }
    let mut commit = Commit::new(head.name.clone(), head.policy, files);
    (commit.parents, commit.step, commit.gaps) = (vec![head.tip], earlier.step, vec![left_out()]);
    commit.events.extend((earlier.id != head.tip).then_some(Event::Interim { id: earlier.id }));
    commit.events.push(Event::Saved);
    Ok(Some((writer.save(&commit)?, commit)))
}

impl BranchGuard {
    /// Stores the work since the last step, together with `head`. Only a stop may leave the processes out, and then this
    /// returns a warning.
    pub(super) fn save(&mut self, head: &BranchRef, purpose: Purpose) -> Result<Option<String>> {
        let branch = self.branch.clone();
        let store = &*branch.shared.store;
        let in_use = store.in_use();
        let latest: Commit = store.load(head.latest())?;
        let mut writer = store.writer();
        let options =
            CaptureOptions { seals_agent: purpose != Purpose::CatchUp, ..Trigger::Save.options(store, head)? };
        let mut snapshot = self.machine_mut()?.capture(&branch.shared.engine, &branch.log, &mut writer, options)?;
        let captured = &mut snapshot.captured;
        if purpose != Purpose::Stop && !captured.gaps.is_empty() {
            bail!(Incomplete(captured.gaps.clone()));
        }
        let interim = write_interim(store, &mut writer, head, captured.interim, captured.files)?;
        captured.interim = interim.as_ref().map(|(id, _)| *id).or(captured.interim);
        let Draft { id, mut commit, .. } = draft(store, &mut writer, head, &snapshot, Trigger::Save)?;
        let gap = commit.gaps.first().filter(|_| latest.is_complete()).cloned();
        // With no file at stake, processes that are a little behind are worth more than none.
        let goes_back = gap.is_some() && commit.files == latest.files;
        let saved = BranchRef { saved: Some(id), pending: commit.carried(), orders: Vec::new(), ..head.clone() };
        writer.commit(|refs| {
            interim.iter().try_for_each(|(id, commit)| refs.add_commit(*id, commit))?;
            refs.add_commit(id, &commit)?;
            refs.set_branch(if goes_back { head } else { &saved })
        })?;
        snapshot.acknowledge(&in_use);
        commit.events = saved.pending;
        branch.log.publish_commit(&head.pending, None, &commit);
        let (name, step) = (&head.name, commit.step);
        Ok(gap.map(|gap| match goes_back {
            true => format!("{name} will come back with its processes as they were at its last step: {gap}"),
            false => format!(
                "{name} will come back with its files but none of its processes, which {name}@{step} has: {gap}"
            ),
        }))
    }

    /// Saves the branch if it has done anything since it was last captured. Returns what stands in the way of that.
    pub(super) fn catch_up(&mut self) -> Result<Option<Vec<Gap>>> {
        let Some(machine) = self.alive() else { return Ok(None) };
        let lag = machine.recorder.lock().lag(&self.branch.shared.store);
        let lag = if machine.spawned.have_been_sent_more() { Lag::Work } else { lag };
        if lag == Lag::Nothing {
            return Ok(None);
        }
        match self.save(&self.head()?, Purpose::CatchUp) {
            Ok(_) => Ok(None),
            failed if lag == Lag::Time => {
                failed.or_debug("save a branch for its timers' sake");
                Ok(None)
            }
            Err(error) => error.downcast().map(|Incomplete(gaps)| Some(gaps)),
        }
    }

    /// Saves as much of the branch as can be captured, and returns a warning about the rest.
    pub(super) fn save_for_stop(&mut self) -> Result<Option<String>> {
        let Some(machine) = self.alive() else { return Ok(None) };
        let has_work = machine.recorder.lock().lag(&self.branch.shared.store) == Lag::Work;
        let saved = self.head().and_then(|head| self.save(&head, Purpose::Stop));
        if saved.is_ok() || has_work {
            return saved;
        }
        saved.or_warn("save a branch for its clocks' sake");
        Ok(None)
    }
}
