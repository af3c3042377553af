//! Puts branches on disk and brings them back. No clock of theirs runs in between.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coppice_trace::model::{Budget, Order};
use coppice_trace::{Branch, Commit, Event, Id, Objects};

use super::saves::{Incomplete, Purpose};
use crate::Error;
use crate::agent::Duty;
use crate::api::{self, Pause, Resume};
use crate::live::{Live, Origin};
use crate::runtime::{Caller, Runtime, Slot, Turn};

/// The fork or rollback that a branch last started from: its commit, whether it took the files alone, and whether it reseeded.
pub fn last_start(branch: &Branch) -> Option<(Id, bool, bool)> {
    branch.pending.iter().rev().find_map(|event| match event {
        Event::Forked { from: id, files_only, reseed } | Event::RolledBack { to: id, files_only, reseed, .. } => {
            Some((*id, *files_only, *reseed))
        }
        _ => None,
    })
}

/// Whether a branch that has no commit of its own yet starts from files alone, and whether it is reseeded.
pub fn manner_of_start(branch: &Branch) -> (bool, bool) {
    match last_start(branch) {
        Some((id, files_only, reseed)) if id == branch.latest() => (files_only, reseed),
        _ => (false, false),
    }
}

pub fn check_not_paused(branch: &Branch) -> Result<()> {
    if branch.is_paused {
        bail!(
            Error::conflict(format!("{} is paused", branch.name)).hint(format!("run `coppice resume {}`", branch.name))
        );
    }
    Ok(())
}

impl Runtime {
    pub fn pause(&self, request: Pause, _: &dyn Caller) -> Result<api::Branch> {
        let (mut turn, branch) = self.turn_of(&request.branch)?;
        let paused = Branch { is_paused: true, ..branch };
        self.put_away(&mut turn, &paused).with_context(|| format!("cannot pause {}", paused.name))?;
        self.describe(&paused)
    }

    pub fn resume(&self, request: Resume, caller: &dyn Caller) -> Result<api::Branch> {
        let (mut turn, mut branch) = self.turn_of(&request.branch)?;
        let news = matches!(branch.pending.last(), Some(Event::Paused { .. })).then_some(Event::Resumed);
        branch.pending.extend(news.clone());
        let has_limits = request.budget != Budget::default();
        if has_limits {
            self.check_agent(&branch)?;
        }
        let live = self.bring_back(&mut turn, &branch, caller)?;
        let is_spent = live.agent.as_ref().is_some_and(|agent| agent.wires().gateway.is_budget_spent());
        let orders =
            Vec::from_iter((has_limits || is_spent && !request.same_budget).then_some(Order::Budget(request.budget)));
        let resumed = self.steer(&turn, Branch { is_paused: false, ..branch.clone() }, orders);
        if resumed.is_err() && branch.is_paused {
            turn.replace(None);
        }
        let resumed = resumed?;
        self.journal.publish(&branch.name, news);
        self.let_agent_go(&turn, caller);
        // An agent that exited while the disk was full has its last step yet to be stored.
        if turn.agent().is_some_and(|agent| matches!(agent.wires().duty(), Some(Duty::LastStep))) {
            self.perform(&mut turn, &resumed.name, Duty::LastStep)?;
            return self.describe(&self.branch(&resumed.name)?);
        }
        self.describe(&resumed)
    }

    /// Saves a branch whole and ends its sandbox, or else leaves it running.
    pub(crate) fn put_away(&self, turn: &mut Turn, branch: &Branch) -> Result<()> {
        match turn.live.as_mut().filter(|live| live.is_alive()) {
            Some(live) => {
                match self.save(branch, live, Purpose::Suspend).map_err(anyhow::Error::downcast::<Incomplete>) {
                    Ok(_) => {}
                    Err(Ok(gap)) => bail!(
                        Error::conflict(gap.to_string()).hint("it is still running; end that process and try again")
                    ),
                    Err(Err(error)) => return Err(error),
                }
            }
            None => self.store.update_refs(|refs| refs.set_branch(branch))?,
        }
        turn.replace(None);
        Ok(())
    }

    /// Puts an idle branch away, unless it waits for a timer, which would stand still on disk. Only a save can tell that.
    pub(crate) fn put_away_unless_timed(&self, turn: &mut Turn, branch: &Branch) -> Result<()> {
        let Some(live) = turn.live.as_mut().filter(|live| live.is_alive() && !branch.is_paused) else {
            return self.put_away(turn, branch);
        };
        self.save(branch, live, Purpose::CatchUp)?;
        if !live.recorder.lock().has_timer() {
            turn.replace(None);
        }
        Ok(())
    }

    /// The slot of a branch that is running, or paused. This doesn't wait for a command.
    pub(super) fn running_slot(&self, name: &str, caller: &dyn Caller) -> Result<Arc<Slot>> {
        let (is_paused, slot) = (self.branch(name)?.is_paused, self.slot(name));
        if !is_paused && slot.glance.lock().init.is_none() {
            let (mut turn, branch) = self.turn_of(name)?;
            self.wake(&mut turn, &branch, caller)?;
        }
        Ok(slot)
    }

    /// The branch's sandbox, brought back from disk if it isn't running.
    pub(super) fn wake<'a>(&self, turn: &'a mut Turn, branch: &Branch, caller: &dyn Caller) -> Result<&'a mut Live> {
        check_not_paused(branch)?;
        self.bring_back(turn, branch, caller)
    }

    /// Has the branch running for some work. A paused one goes back to disk afterwards.
    pub(super) fn even_if_paused<T>(
        &self,
        turn: &mut Turn,
        branch: &Branch,
        caller: &dyn Caller,
        work: impl FnOnce(&mut Turn) -> Result<T>,
    ) -> Result<T> {
        self.bring_back(turn, branch, caller)?;
        let outcome = work(turn);
        if branch.is_paused {
            // One that can't be captured stays in memory, where its requests wait.
            let _ = self.put_away(turn, &self.branch(&branch.name)?);
        }
        outcome
    }

    /// Even if it is paused, in which case its agent's requests wait.
    pub(super) fn bring_back<'a>(
        &self,
        turn: &'a mut Turn,
        branch: &Branch,
        caller: &dyn Caller,
    ) -> Result<&'a mut Live> {
        if !turn.live.as_ref().is_some_and(Live::is_alive) {
            let _in_use = self.store.in_use();
            if turn.live.is_some() {
                caller.warn(format!("{} was killed from outside, and is back at its last step", branch.name));
            }
            turn.replace(None);
            let id = branch.latest();
            let commit: Commit = self.store.load(id)?;
            let (files_only, reseed) = manner_of_start(branch);
            let origin = Origin { id, commit: &commit, policy: branch.policy, files_only, reseed };
            let mut live =
                self.check_permitted(origin).and_then(|()| Live::start(self, origin, caller)).map_err(|error| {
                    let error = Error::from(error.context(format!("cannot bring {} back", branch.name)));
                    let hint = format!(
                        "to go on without its processes, run `coppice rollback {0} {0} --files-only`",
                        branch.name
                    );
                    Error { hint: error.hint.clone().or(Some(hint)), ..error }
                })?;
            if let Some(gap) = commit.gaps.first().filter(|_| !files_only) {
                caller.warn(format!("{} is back with its files but none of its processes: {gap}", branch.name));
                live.events.push(Event::ProcessesLost { reason: gap.to_string() });
            }
            self.install(turn, branch, live, caller)?;
        }
        turn.live()?.layers.check_intact().with_context(|| format!("cannot use {}", branch.name))?;
        turn.live()
    }
}
