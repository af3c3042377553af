//! Commits that are no steps. A save holds a branch's work since its last step, and leaves the numbering alone.
//!
//! A save is the child of that step, and never the first parent of another commit. Its files alone are also an *interim*
//! commit, which every step that builds on them names, so that merges find them as a common ancestor.

use anyhow::{Result, bail};
use coppice_trace::model::Order;
use coppice_trace::{Branch, Commit, Event, Gap, Id, Objects, Writer};

use crate::live::{Live, Occasion, left_out};
use crate::runtime::Runtime;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// The sandbox runs on.
    CatchUp,
    /// The sandbox ends if this succeeds.
    Suspend,
    /// The sandbox ends even if some process can't be captured.
    Stop,
}

/// Why a save that had to be whole was not made.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0[0])]
pub struct Incomplete(pub Vec<Gap>);

/// Puts a branch at a commit. At a save it stands on that one's step, with the save's work ahead of it.
pub fn moved_to(branch: &Branch, id: Id, commit: &Commit, is_pulled: bool) -> Branch {
    let Some(step) = commit.saved_after() else { return branch.moved_to(id) };
    // These events go into a step of this store, whose replay would act on them.
    let is_foreign_order = |event: &Event| {
        use Event::{Answered, Command, Merged, Narrowed, Steered};
        let acts = matches!(event, Answered { .. } | Command { .. } | Merged { .. } | Narrowed { .. });
        is_pulled && (acts || matches!(event, Steered(Order::Upstream { .. })))
    };
    let carried = commit.carried().into_iter().filter(|event| !is_foreign_order(event)).map(Event::without_undo);
    // One without processes is its own interim commit.
    let pending = carried.chain((!commit.is_complete()).then_some(Event::Interim { id })).collect();
    Branch { saved: Some(id), pending, ..branch.moved_to(step) }
}

impl Runtime {
    /// What a merge of the branch's files would start from, unless they have changed since.
    pub(super) fn last_interim(&self, branch: &Branch, since_capture: Option<Id>) -> Id {
        since_capture.or(Event::interim_in(&branch.pending)).unwrap_or(branch.tip)
    }

    /// An interim commit of these files, unless the last one has them. The caller adds it to the index.
    pub(super) fn write_interim(
        &self,
        writer: &mut Writer,
        branch: &Branch,
        since_capture: Option<Id>,
        files: Id,
    ) -> Result<Option<(Id, Commit)>> {
        let earlier = self.last_interim(branch, since_capture);
        let earlier = self.store.refs(|refs| refs.lineage(earlier))?;
        if earlier.files == files {
            return Ok(None);
        }
        let mut commit = Commit::new(branch.name.clone(), branch.policy, files);
        (commit.parents, commit.step, commit.gaps) = (vec![branch.tip], earlier.step, vec![left_out()]);
        commit.events.extend((earlier.id != branch.tip).then_some(Event::Interim { id: earlier.id }));
        commit.events.push(Event::Saved);
        Ok(Some((writer.save(&commit)?, commit)))
    }

    /// Puts the work since the last step on disk. Only for a stop is it less than all or nothing, and then this returns a warning.
    pub(crate) fn save(&self, branch: &Branch, live: &mut Live, purpose: Purpose) -> Result<Option<String>> {
        let _in_use = self.store.in_use();
        let latest: Commit = self.store.load(branch.latest())?;
        let seals = purpose != Purpose::CatchUp;
        live.capture(self, (branch.tip, Occasion::Save), seals, |live, mut writer, mut state| {
            if purpose != Purpose::Stop && !state.gaps.is_empty() {
                bail!(Incomplete(state.gaps));
            }
            let interim = self.write_interim(&mut writer, branch, state.interim, state.files)?;
            state.interim = interim.as_ref().map(|(id, _)| *id).or(state.interim);
            let (id, mut commit, _) = self.write_commit(&mut writer, branch, live, state, Occasion::Save)?;
            let gap = commit.gaps.first().filter(|_| latest.is_complete()).cloned();
            // With no file at stake, processes that are a little behind are worth more than none.
            let goes_back = gap.is_some() && commit.files == latest.files;
            let saved = Branch { saved: Some(id), pending: commit.carried(), orders: Vec::new(), ..branch.clone() };
            writer.commit(|refs| {
                interim.iter().try_for_each(|(id, commit)| refs.add_commit(*id, commit))?;
                refs.add_commit(id, &commit)?;
                refs.set_branch(if goes_back { branch } else { &saved })
            })?;
            commit.events = saved.pending;
            self.announce_commit(branch, None, &commit);
            let Commit { branch, step, .. } = commit;
            Ok(gap.map(|gap| match goes_back {
                true => format!("{branch} will come back with its processes as they were at its last step: {gap}"),
                false => format!(
                    "{branch} will come back with its files but none of its processes, which {branch}@{step} has: {gap}"
                ),
            }))
        })
    }
}
