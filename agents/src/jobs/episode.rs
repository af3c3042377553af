//! One agent's run from its start or a fork to its reward.

use anyhow::{Context, Result, bail};
use coppice_runtime::api::Step;
use coppice_runtime::model::Order;
use coppice_runtime::{ErrorKind, Id, LogFailure, api};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::common::calls::{branch_named, scrap};
use crate::common::cost::Cost;
use crate::common::excerpts::brief;
use crate::jobs::blame::{Diagnosis, Suspect};
use crate::jobs::check::{Judge, Score};
use crate::jobs::job::{Job, Retried, SlotRequest};
use crate::jobs::session_run;
use crate::session::{Instruct, Instruction};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    #[non_exhaustive]
    Exited { status: i32 },
    /// At the end of its budget, after too many refusals, or where it could not go on through its own doing.
    #[non_exhaustive]
    Stopped { reason: String },
}

/// The steps at the end of a history that were taken on this branch.
pub fn own<'a>(log: &'a [Step], branch: &str) -> &'a [Step] {
    &log[log.iter().rposition(|step| step.commit.branch != branch).map_or(0, |last| last + 1)..]
}

/// Lets a paused agent go on, with no more than it had left.
pub fn resume(job: &Job, name: &str) -> Result<()> {
    resume_with(job, name, Vec::new())
}

fn resume_with(job: &Job, name: &str, orders: Vec<Order>) -> Result<()> {
    let mut resume = api::Resume::new(name);
    (resume.same_budget, resume.orders) = (true, orders);
    Ok(job.call(&resume).map(drop)?)
}

/// Waits until a run's agent exits or is stopped. If the job is interrupted, the agent is paused.
pub fn await_ending(job: &Job, name: &str) -> Result<Ending> {
    match job.client.call(&api::Wait::new(name)) {
        Ok(ended) => Ok(Ending::Exited { status: ended.status.unwrap_or_default() }),
        Err(error) if job.client.is_cancelled() => {
            job.call_regardless(&api::Pause::new(name));
            bail!(error)
        }
        Err(error) if error.kind == ErrorKind::Conflict => {
            let reason = branch_named(job.client, name)?.and_then(|branch| branch.paused_because);
            let reason = reason.with_context(|| error.to_string())?;
            // Time runs out between steps, and the work since the last one counts too. No command takes that step, since
            // the agent may have stopped the shell or used up its pids.
            if reason.starts_with("has run for") {
                job.client.call(&api::Record::new(name, []))?;
            }
            Ok(Ending::Stopped { reason })
        }
        Err(error) => bail!("{error}"),
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome<T> {
    pub rev: Id,
    pub ending: Ending,
    pub score: Score,
    pub cost: Cost,
    /// From its launch to its last step.
    pub time_ms: u64,
    pub details: T,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cleanup {
    Discard,
    /// Keeps the branch, on disk only.
    Pause,
    Keep,
}

pub struct Episode<'a> {
    pub job: &'a Job<'a>,
    pub judge: &'a Judge<'a>,
    pub name: String,
    /// Its place in the queue for a slot. A lower rank goes first.
    pub rank: usize,
    pub afterwards: Cleanup,
    /// The step that it may fork.
    pub parent: Option<Id>,
    /// Whether the user is to have its branch, on whichever node it runs.
    pub comes_home: bool,
    /// What a run that goes on from an earlier try is told, such as that its model's server has moved.
    pub orders: Vec<Order>,
    /// The node that it must run on, unless that is lost.
    pub node: Option<usize>,
}

/// Where a run had got to when the infrastructure failed it. To go on from there keeps what its policy had chosen, and to
/// sample it anew would favour the choices that meet fewer failures.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct ResumePoint {
    /// The step that holds the model's last answer.
    answered: Option<Id>,
    /// If that step has the agent's processes, the time that the run had taken until then.
    resumable_after_ms: Option<u64>,
}

/// A run that has ended.
#[derive(Clone, Copy)]
pub struct Ran<'a> {
    /// The job, on the run's node.
    pub job: &'a Job<'a>,
    pub log: &'a [Step],
    pub began: Timestamp,
    /// Whether the log lacks its last work, which could not be stored.
    pub is_cut_short: bool,
}

pub fn milliseconds(from: Timestamp, to: Timestamp) -> u64 {
    to.duration_since(from).as_millis().try_into().unwrap_or(0)
}

impl Episode<'_> {
    /// Forgets a run's result and its start, so that it is run anew.
    pub fn forget(job: &Job, name: &str) {
        let keys = [format!("{name}.began"), name.to_owned()];
        if keys.iter().any(|key| job.ledger.get::<serde::de::IgnoredAny>(key).is_some()) {
            job.ledger.put(&Self::setback_key(name), &ResumePoint::default()).or_warn("note a setback");
        }
        keys.iter().for_each(|key| job.ledger.forget(key));
    }

    /// Ends a run that has been begun and whose work is of no use, so that it is sampled anew.
    pub fn abandon(job: &Job, name: &str) -> Result<()> {
        let began = job.ledger.get::<(Timestamp, bool)>(&format!("{name}.began"));
        if let Some(node) = job.node_of(name) {
            if let (Some((_, false)), Ok(log)) = (began, node.call(&api::Log::new(name))) {
                Self::pay(&node, name, own(&log, name))?;
            }
            session_run::pay_for_unfinished(&node, name)?;
            session_run::remove(&node, name);
        }
        job.ledger.forget(name);
        ["began", "setback", "paid", "ended"].iter().for_each(|key| job.ledger.forget(&format!("{name}.{key}")));
        Ok(())
    }

    /// Keeps a run that may be under way from asking its model.
    pub fn pause(job: &Job, name: &str) {
        if let Some(node) = job.node_of(name).filter(|_| job.ledger.get::<serde::de::IgnoredAny>(name).is_none()) {
            node.call_regardless(&Instruct::new(name, Instruction::Suspend));
            node.call_regardless(&api::Pause::new(name));
        }
    }

    pub(super) fn wish(&self, has_branch: bool) -> SlotRequest {
        let earlier = self.job.node_of(&self.name).filter(|_| has_branch).map(|earlier| earlier.node);
        match (earlier.or(self.node), self.parent) {
            (Some(node), _) => SlotRequest::At(node),
            (None, Some(parent)) => self.job.wish_near(parent),
            (None, None) => SlotRequest::Anywhere,
        }
    }

    fn setback_key(name: &str) -> String {
        format!("{name}.setback")
    }

    /// For a run that is launched again: the step that holds the answers which its last try had.
    pub fn earlier_answers(job: &Job, name: &str) -> Option<Id> {
        job.ledger.get::<ResumePoint>(&Self::setback_key(name))?.answered
    }

    /// `launch` sets the branch going. `read` takes from the run what else is to be kept of it.
    pub fn play<T: Serialize + DeserializeOwned>(
        &self,
        launch: impl Fn(&Job) -> Result<()>,
        read: impl Fn(Ran) -> Result<T>,
    ) -> Option<Outcome<T>> {
        self.try_out(false, launch, read)?.ok()
    }

    /// With `is_on_trial`, a [`Suspect`] is the run's result, and no failure of the job's.
    pub fn try_out<T: Serialize + DeserializeOwned>(
        &self,
        is_on_trial: bool,
        launch: impl Fn(&Job) -> Result<()>,
        read: impl Fn(Ran) -> Result<T>,
    ) -> Option<Result<Outcome<T>, String>> {
        let (job, name, began) = (self.job, &self.name, format!("{}.began", self.name));
        let has_branch =
            || job.ledger.get::<(Timestamp, bool)>(&began).is_some() || Self::earlier_answers(job, name).is_some();
        let outcome = job.piece_on_a_node(
            (name, self.rank),
            || self.wish(has_branch()),
            |job| match self.attempt(job, (&began, is_on_trial), &launch, &read) {
                Err(error) if is_on_trial && error.is::<Suspect>() => Ok(Err(format!("{error:#}"))),
                outcome => outcome.map(Ok),
            },
        );
        // Only now, or a kill in between would lose the run.
        if outcome.is_some() && job.ledger.get::<(Timestamp, bool)>(&began).is_some() {
            match (job.node_of(name), self.afterwards) {
                (Some(node), Cleanup::Discard) => node.call_regardless(&scrap(name)),
                (Some(node), Cleanup::Pause) => node.call_regardless(&api::Pause::new(name)),
                _ => {}
            }
            [began, Self::setback_key(name), Self::paid_key(name)].iter().for_each(|key| job.ledger.forget(key));
        }
        job.advance(1);
        outcome
    }

    /// The ledger's key for the last step that an earlier try paid for, if this try went on from that step.
    fn paid_key(name: &str) -> String {
        format!("{name}.paid")
    }

    fn pay(job: &Job, name: &str, own: &[Step]) -> Result<()> {
        let paid = job.ledger.get::<u64>(&Self::paid_key(name));
        job.spend(Cost::of(&own[own.partition_point(|step| Some(step.commit.step) <= paid)..]))
    }

    fn note_setback(&self, inquiry: &Diagnosis, began: Timestamp) -> Result<()> {
        let answered = inquiry.last_answer()?.map(|(place, _)| &inquiry.log[place]);
        let resumable = answered.filter(|step| step.complete && step.commit.agent.is_some());
        let resumable_after_ms = resumable.map(|step| milliseconds(began, step.commit.time));
        let setback = ResumePoint { answered: answered.map(|step| step.id), resumable_after_ms };
        inquiry.job.ledger.put(&Self::setback_key(&self.name), &setback)
    }

    /// Rolls the branch back to the call that failed. Gives the time at which the run then counts as launched.
    fn go_back(&self, job: &Job, ResumePoint { answered, resumable_after_ms }: ResumePoint) -> Result<Timestamp> {
        let is_here = job.node_of(&self.name).is_some_and(|earlier| earlier.node == job.node);
        let (id, elapsed_ms) = answered.zip(resumable_after_ms).filter(|_| is_here).context("it has no such step")?;
        let mut rollback = api::Rollback::new(&self.name, id.to_string());
        rollback.orders = self.orders.clone();
        rollback.same_budget = true;
        let branch = job.call(&rollback)?.branch;
        if branch.state == api::State::Paused {
            resume(job, &self.name)?;
        }
        job.ledger.put(&Self::paid_key(&self.name), &branch.step)?;
        Ok(Timestamp::now() - std::time::Duration::from_millis(elapsed_ms))
    }

    /// Launches the run, or after a setback has it go on from there if it can.
    fn start(&self, job: &Job, key: &str, launch: impl Fn(&Job) -> Result<()>) -> Result<(Timestamp, bool)> {
        let (name, setback) = (&self.name, job.ledger.get::<ResumePoint>(&Self::setback_key(&self.name)));
        if setback.is_some() || job.ledger.get::<(Timestamp, bool)>(key).is_some() {
            job.count_retry(Retried::Run, name)?;
        }
        job.ledger.forget(key);
        let began = match setback.and_then(|setback| self.go_back(job, setback).ok()) {
            Some(began) => began,
            None => {
                let began = Timestamp::now();
                job.ledger.forget(&Self::paid_key(name));
                job.note_node_of(name)?;
                launch(job).inspect_err(|_| job.call_regardless(&scrap(name)))?;
                began
            }
        };
        job.ledger.put(key, &(began, false)).map(|()| (began, false))
    }

    /// Waits for the run's end. The inner error is why its last work is lost, though the daemon works for other runs.
    fn await_end(&self, job: &Job) -> Result<Result<Ending>> {
        let (name, daemon) = (&self.name, job.daemon_start()?);
        let error = match await_ending(job, name) {
            Ok(ending) => return Ok(Ok(ending)),
            Err(error) => error,
        };
        let is_same_daemon = || job.daemon_start().is_ok_and(|start| start == daemon);
        let Some(tip) = job.tip(name).ok().filter(|_| is_same_daemon()) else { return Err(error) };
        if self.judge.control(job, name, tip.id).is_err() {
            return Err(error);
        }
        // The cause may have passed, as that of a full disk does.
        if branch_named(job.client, name)?.is_some_and(|branch| branch.paused_because.is_some()) {
            resume(job, name).or_debug("resume a paused branch");
        }
        match await_ending(job, name) {
            Err(error) if !is_same_daemon() => Err(error),
            ending => Ok(ending),
        }
    }

    /// Takes over the branch of an earlier try, if that is there. Gives when the run began, not counting the time that
    /// it was paused, and whether its cost is paid.
    fn adopt(&self, job: &Job, key: &str) -> Result<Option<(Timestamp, bool)>> {
        let Some((mut began, is_paid)) = job.ledger.get::<(Timestamp, bool)>(key) else { return Ok(None) };
        if job.node_of(&self.name).is_none_or(|earlier| earlier.node != job.node) {
            return Ok(None);
        }
        let Some(branch) = branch_named(job.client, &self.name)? else {
            return Ok(None);
        };
        // The daemon was killed, and its last step has no processes.
        if !branch.has_agent && job.tip(&self.name)?.commit.agent.is_some() {
            let log = job.call(&api::Log::new(&self.name))?;
            let own = own(&log, &self.name);
            self.note_setback(&Diagnosis { job, log: &log, first: log.len() - own.len(), is_on_trial: false }, began)?;
            return Self::pay(job, &self.name, own).map(|()| None);
        }
        if branch.has_agent
            && branch.paused_because.is_none()
            && matches!(branch.state, api::State::Paused | api::State::Stored)
        {
            began += Timestamp::now().duration_since(branch.time.max(began));
            job.ledger.put(key, &(began, is_paid))?;
            resume_with(job, &self.name, self.orders.clone())?;
        }
        Ok(Some((began, is_paid)))
    }

    fn attempt<T>(
        &self,
        job: &Job,
        (key, is_on_trial): (&str, bool),
        launch: impl Fn(&Job) -> Result<()>,
        read: impl Fn(Ran) -> Result<T>,
    ) -> Result<Outcome<T>> {
        let name = &self.name;
        let (began, is_paid) = self.adopt(job, key)?.map_or_else(|| self.start(job, key, launch), Ok)?;
        // Once the run is known to count, only its check is tried again, whatever the server does meanwhile.
        let ended = format!("{name}.ended");
        let ending = match job.ledger.get(&ended).filter(|_| is_paid) {
            Some(ending) => Ok(ending),
            None => self.await_end(job)?,
        };
        let log = job.call(&api::Log::new(name))?;
        let (own, tip) = (own(&log, name), &log[log.len() - 1]);
        if !is_paid {
            Self::pay(job, name, own)?;
            job.ledger.forget(&ended);
            job.ledger.put(key, &(began, true))?;
        }
        let inquiry = Diagnosis { job, log: &log, first: log.len() - own.len(), is_on_trial };
        if let (Ok(ending), None) = (&ending, job.ledger.get::<Ending>(&ended)) {
            if let Some(excuse) = inquiry.excuse(ending)? {
                self.note_setback(&inquiry, began)?;
                job.ledger.forget(key);
                return Err(excuse);
            }
            job.ledger.put(&ended, ending)?;
        }
        let details = read(Ran { job, log: &log, began, is_cut_short: ending.is_err() })?;
        let (score, ending) = match ending {
            Ok(ending) => (self.judge.score(job, name, tip)?, ending),
            Err(cause) => {
                let reason = format!("lost its last work: {}", brief(&format!("{cause:#}"), 400));
                (self.judge.score_unstored(job, tip, &cause)?, Ending::Stopped { reason })
            }
        };
        let cost = Cost::of(own);
        if self.comes_home {
            job.note_step(tip.id, None);
            job.send_home(name, tip.id)?;
        }
        Ok(Outcome { rev: tip.id, ending, score, cost, time_ms: milliseconds(began, tip.commit.time), details })
    }
}
