//! Starts workers, follows them, and does to them what was decided.

use anyhow::{Context, Result};
use coppice_runtime::api::{State, Step};
use coppice_runtime::model::Order;
use coppice_runtime::{Action, Error, ErrorKind, Event, Id, api};

use super::{Decision, Phase, Scheduler, WorkerState, digest};
use crate::common::cost::{Cost, events, responses};
use crate::jobs::blame::Diagnosis;
use crate::jobs::episode::{Ending, await_ending, resume};
use crate::jobs::job::Retried;

/// The messages that a worker was given during these steps.
fn told(steps: &[Step]) -> impl Iterator<Item = String> {
    events(steps)
        .filter_map(|event| if let Event::Steered(Order::Say { text }) = event { Some(text.clone()) } else { None })
}

impl Scheduler<'_> {
    pub(super) fn name(&self, worker: usize) -> String {
        self.job.branch(worker + 1)
    }

    pub(super) fn forkable(&self, worker: usize) -> impl DoubleEndedIterator<Item = &Step> {
        digest::forkable(&self.logs[worker], self.state.hands[worker].start)
    }

    /// Pays for the steps up to `rev` that aren't paid for, and gives them all.
    fn read(&mut self, rev: &str) -> Result<Vec<Step>> {
        let log = self.job.call(&api::Log::new(rev))?;
        let fresh: Vec<_> = log.iter().filter(|step| self.state.paid.insert(step.id)).cloned().collect();
        Some(Cost::of(&fresh)).filter(|cost| *cost != Cost::default()).map_or(Ok(()), |cost| self.job.spend(cost))?;
        Ok(log)
    }

    pub(super) fn start(&mut self, worker: usize, from: Id, message: Option<String>) -> Result<()> {
        let (name, prompt) = (self.name(worker), &self.request.workers[worker]);
        if let Ok(dropped) = self.job.call(&api::Discard::new(&name)) {
            self.read(&dropped.id.to_string())?;
        }
        let start = self.job.tip(&from.to_string())?.commit.step;
        self.request.agent.start(self.job, &name, (from, prompt), |run| {
            run.orders.extend(message.map(|text| Order::Say { text }));
            run.branch.permissions.hidden = self.stage.hidden.clone();
        })?;
        self.state.hands[worker] = WorkerState { phase: Phase::Working, start, failures: 0 };
        self.logs[worker] = self.read(&name)?;
        Ok(())
    }

    fn rewind(&mut self, worker: usize, step: u64, messages: Vec<String>) -> Result<()> {
        let (name, log) = (self.name(worker), &self.logs[worker]);

        let mut rollback =
            api::Rollback::new(&name, log.get(step as usize).context("that step is gone")?.id.to_string());
        (rollback.orders, rollback.same_budget) = (self.request.agent.orders(), true);
        rollback.orders.extend(messages.into_iter().map(|text| Order::Say { text }));
        let rolled_back = self.job.call(&rollback)?;
        if rolled_back.branch.state == State::Paused {
            resume(self.job, &name)?;
        }
        self.state.hands[worker].phase = Phase::Working;
        self.read(&rolled_back.abandoned.to_string())?;
        self.logs[worker] = self.read(&name)?;
        Ok(())
    }

    /// Gives messages to a worker that has ended. Its last answer is taken back, so that it can hear them.
    fn call_back(&mut self, worker: usize, messages: Vec<String>) -> Result<()> {
        let last = self.forkable(worker).next_back().context("it has no step to go back to")?.commit.step;
        let again = told(&self.logs[worker][last as usize + 1..]);
        self.rewind(worker, last, again.chain(messages).collect())
    }

    pub(super) fn carry_out(&mut self, Decision { worker: number, action, .. }: &Decision) -> Result<()> {
        let (worker, name) = (number - 1, self.name(number - 1));
        // It is noted on the step that the worker goes on from, which is sure to be in its history.
        let mut noted = self.logs[worker].last().map_or(self.stage.start.id, |tip| tip.id);
        match action {
            Action::Say { text } => match self.job.call(&api::Say::new(&name, text)) {
                Err(Error { kind: ErrorKind::Conflict, .. }) => {
                    self.logs[worker] = self.read(&name)?;
                    noted = self.forkable(worker).next_back().map_or(noted, |step| step.id);
                    self.call_back(worker, vec![text.clone()])?;
                }
                said => drop(said?),
            },
            Action::HandOff { from, text } => {
                let message = format!(
                    "Your supervisor has started you on another worker's files, which hold its work so far. {text}"
                );
                self.start(worker, *from, Some(message.trim_end().to_owned()))?;
                noted = self.logs[worker][self.state.hands[worker].start as usize + 1].id;
            }
            Action::Discard { step, reason } => {
                self.rewind(
                    worker,
                    *step,
                    vec![format!("Your supervisor has undone what you did from here on: {reason}")],
                )?;
                noted = self.logs[worker][*step as usize].id;
            }
            _ => {}
        }
        let event = Event::Decided { by: self.job.ledger.name.clone(), about: name, action: action.clone() };
        Ok(self.job.call(&api::Note::new(noted.to_string(), event))?)
    }

    /// Brings the logs and phases up to date. With `wakes`, paused workers go on.
    pub(super) fn observe(&mut self, wakes: bool) -> Result<()> {
        let branches = self.job.call(&api::ListBranches::new())?;
        for worker in 0..self.logs.len() {
            let name = self.name(worker);
            let branch = branches.iter().find(|branch| branch.name == name);
            let Some(branch) = branch.filter(|_| self.state.hands[worker].phase != Phase::Waiting) else {
                (self.state.hands[worker].phase, self.logs[worker]) = (Phase::Waiting, Vec::new());
                continue;
            };
            if self.logs[worker].last().map(|tip| tip.id) != Some(branch.id) {
                self.logs[worker] = self.read(&name)?;
            }
            match branch.state {
                _ if self.state.hands[worker].phase != Phase::Working => {}
                _ if !branch.has_agent || branch.paused_because.is_some() => self.conclude(worker)?,
                State::Paused if !wakes => {}
                State::Paused | State::Stored => resume(self.job, &name)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn conclude(&mut self, worker: usize) -> Result<()> {
        let (job, name, first) = (self.job, self.name(worker), self.state.hands[worker].start as usize + 1);
        let ending = await_ending(job, &name)?;
        self.logs[worker] = self.read(&name)?;
        let own = &self.logs[worker][first..];
        let inquiry = Diagnosis { job, log: own, first: 0, is_on_trial: false };
        if let Some(excuse) = inquiry.excuse(&ending)? {
            // Each goes back with the step before it, so those after the last good answer are to be said again.
            let back = inquiry.last_answer()?.map_or(0, |(place, _)| place);
            let (step, messages) = (own[back].commit.step, told(&own[back + 1..]).collect());
            let hand = &mut self.state.hands[worker];
            hand.failures += 1;
            if hand.failures > job.controls.retries {
                hand.phase = Phase::Failed;
                job.report(&name, excuse.into());
                return Ok(());
            }
            job.back_off(hand.failures)?;
            job.count_retry(Retried::Run, &name)?;
            let step = if own[back].commit.agent.is_some() {
                step
            } else {
                self.forkable(worker).next_back().map_or(step, |last| last.commit.step)
            };
            return self.rewind(worker, step, messages);
        }
        // A message that came during its last call was never heard.
        let is_unheard =
            told(own).count() > responses(own).filter(|answer| !answer.withheld).map(|answer| answer.said.len()).sum();
        if is_unheard
            && matches!(ending, Ending::Exited { .. })
            && self.state.called_back.insert((worker, self.state.rounds))
        {
            return self.call_back(worker, Vec::new());
        }
        self.state.hands[worker].phase = Phase::Ended(ending);
        Ok(())
    }
}
