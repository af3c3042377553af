//! A model watches several workers and steps in. At the end their work is merged and checked.

mod actions;
mod digest;
mod event_watch;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coppice_runtime::api::Step;
use coppice_runtime::{Action, Client, Error, Id, LogFailure, OsText, api};
use event_watch::EventWatch;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::calls::{reworded, within};
use crate::common::cost::responses;
use crate::jobs::advisor::{Advisor, MetaModel};
use crate::jobs::agent::Agent;
use crate::jobs::check::{Check, Score};
use crate::jobs::episode::Ending;
use crate::jobs::job::{Controls, Job, Listener, SERVERS, Standing, perform};
use crate::jobs::task::{Stage, Suite, Task};

const MAX_WORKERS: usize = 64;
const MAX_ROUNDS: usize = 100_000;
/// How long to go without news before looking anyway.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Without an interval, how long workers may take no step before the model is shown that.
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
const SUPERVISOR: &str = "the supervisor";
/// After so many rounds in a row without a usable reply, the workers are left alone.
const MAX_SILENT_ROUNDS: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Supervise {
    /// An absolute path.
    pub dir: OsText,
    /// Each one's prompt.
    pub workers: Vec<String>,
    /// As a [`Task`]'s.
    pub setup: Option<String>,
    pub check: Check,
    pub agent: Agent,
    pub meta: MetaModel,
    /// The time between two looks. By default the model looks whenever a worker has taken a step.
    pub interval_ms: Option<u64>,
    /// How often it may look while workers run, and as often again when all have finished. With 0, nobody supervises.
    pub rounds: usize,
    /// Here `jobs` is by default the number of workers.
    pub controls: Controls,
}

impl Default for Supervise {
    fn default() -> Self {
        let (dir, workers, setup, check, agent, meta, interval_ms, controls) = Default::default();
        Self { dir, workers, setup, check, agent, meta, interval_ms, rounds: 100, controls }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Decision {
    pub round: usize,
    /// Counts from 1.
    pub worker: usize,
    #[serde(flatten)]
    pub action: Action,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Worker {
    pub branch: String,
    /// None if it has no result.
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Supervised {
    /// The branch with all the workers' files. None if they conflict, or some worker has no result.
    pub branch: Option<String>,
    pub conflicts: Vec<String>,
    /// A conflict is a reward of 0.
    pub score: Option<Score>,
    pub workers: Vec<Worker>,
    pub decisions: Vec<Decision>,
    pub job: Standing,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Phase {
    #[default]
    Waiting,
    Working,
    Ended(Ending),
    Failed,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct WorkerState {
    phase: Phase,
    /// The step that it was started on.
    start: u64,
    failures: usize,
}

/// All that it takes to go on after a kill.
#[derive(Default, Serialize, Deserialize)]
struct State {
    hands: Vec<WorkerState>,
    rounds: usize,
    /// Those of them that were held when all workers had finished.
    last_rounds: usize,
    decisions: Vec<Decision>,
    /// Decided, and not yet done.
    due: VecDeque<Decision>,
    /// The workers' tips at the last look, and whether all had finished.
    seen: (Vec<Option<Id>>, bool),
    paid: BTreeSet<Id>,
    /// Each worker that was brought back for a message, with the round. That happens only once in a round.
    called_back: BTreeSet<(usize, usize)>,
    result: Option<Supervised>,
}

struct Scheduler<'a> {
    job: &'a Job<'a>,
    request: &'a Supervise,
    stage: Stage<'a>,
    advisor: Option<&'a Advisor>,
    state: State,
    /// Empty for a worker that hasn't started.
    logs: Vec<Vec<Step>>,
    silent_rounds: usize,
    event_watch: EventWatch,
}

/// Has a model watch several workers and step in, then merges and checks their work.
pub fn supervise(client: &Client, request: &Supervise, listener: Listener) -> Result<Supervised, Error> {
    let Supervise { dir, workers, setup, check, agent, meta, rounds, controls, .. } = request;
    within("the number of workers", workers.len(), 1..=MAX_WORKERS).and(within(
        "the number of rounds",
        *rounds,
        0..=MAX_ROUNDS,
    ))?;
    crate::jobs::job::check_alone(controls, "supervise")?;
    let task =
        Task { name: "0".to_owned(), dir: dir.clone(), setup: setup.clone(), check: check.clone(), ..Task::default() };
    let suite =
        Suite::of_project(task).map_err(|error| reworded(error, |message| message.replacen("task 0: ", "", 1)))?;
    let advisor = (*rounds > 0).then(|| Advisor::new(meta, agent)).transpose()?;
    let identity = json!({
        "task": suite.identity,
        "workers": workers,
        "agent": agent.identity()?,
        "supervisor": advisor.as_ref().map(|advisor| &advisor.model),
        SERVERS: [agent.upstream, meta.upstream],
    });
    let controls = Controls { jobs: controls.jobs.or(Some(workers.len())), ..controls.clone() };
    let (done, job) = perform((client, listener), ("supervise", identity), &controls, |job| {
        let mut state: State = job.ledger.get("state").unwrap_or_default();
        if let Some(result) = state.result {
            return Ok(result);
        }
        state.hands.resize(workers.len(), WorkerState::default());
        for hand in state.hands.iter_mut().filter(|hand| hand.phase == Phase::Failed) {
            (hand.phase, hand.failures) = (Phase::Working, 0);
        }
        let (stage, logs) = (suite.stage(job, &suite.tasks[0], agent, None)?, vec![Vec::new(); workers.len()]);
        let mut scheduler = Scheduler {
            job,
            request,
            stage,
            advisor: advisor.as_ref(),
            state,
            logs,
            silent_rounds: 0,
            event_watch: EventWatch::start(client, job.branch(""))?,
        };
        let outcome = scheduler.lead();
        for worker in (0..workers.len()).filter(|worker| scheduler.state.hands[*worker].phase == Phase::Working) {
            job.call_regardless(&api::Pause::new(scheduler.name(worker)));
        }
        outcome
    })?;
    Ok(Supervised { job, ..done })
}

impl Scheduler<'_> {
    fn count(&self, phase: &Phase) -> usize {
        self.state.hands.iter().filter(|hand| hand.phase == *phase).count()
    }

    fn is_idle(&self) -> bool {
        self.count(&Phase::Working) + self.count(&Phase::Waiting) == 0 && self.state.due.is_empty()
    }

    fn save(&self) -> Result<()> {
        self.job.ledger.put("state", &self.state)
    }

    /// Carries out decisions and starts workers, as far as there is room for them to run.
    fn dispatch(&mut self) -> Result<()> {
        while let Some(decision) = self.state.due.front().cloned() {
            let needs_room = !matches!(decision.action, Action::Nothing { .. })
                && self.state.hands[decision.worker - 1].phase != Phase::Working;
            if needs_room && self.count(&Phase::Working) >= self.job.width {
                return Ok(());
            }
            let job = self.job;
            if let Err(error) = job.with_retries(|| self.carry_out(&decision)) {
                job.warn(format!(
                    "a decision about {} could not be carried out: {error}",
                    self.name(decision.worker - 1)
                ));
                anyhow::ensure!(!job.client.is_cancelled(), error);
            }
            self.state.due.pop_front();
            self.save()?;
        }
        for worker in 0..self.logs.len() {
            if self.state.hands[worker].phase == Phase::Waiting && self.count(&Phase::Working) < self.job.width {
                self.start(worker, self.stage.start.id, None).and_then(|()| self.save())?;
            }
        }
        Ok(())
    }

    fn lead(&mut self) -> Result<Supervised> {
        let (job, interval) = (self.job, self.request.interval_ms.map(Duration::from_millis));
        let (mut last_look, mut wakes, mut shown) = (Instant::now(), true, 0);
        job.begin("steps", None);
        while job.may_go_on() {
            let before = (self.state.hands.clone(), self.state.paid.len());
            job.with_retries(|| self.observe(wakes).and_then(|()| self.dispatch()))?;
            wakes = false;
            if before != (self.state.hands.clone(), self.state.paid.len()) {
                self.save()?;
                job.advance(self.state.paid.len() - std::mem::replace(&mut shown, self.state.paid.len()));
            }
            let sight = (Vec::from_iter(self.logs.iter().map(|log| log.last().map(|tip| tip.id))), self.is_idle());
            let State { rounds, last_rounds, seen, due, .. } = &self.state;
            let held = if sight.1 { *last_rounds } else { rounds - last_rounds };
            let may_look = held < self.request.rounds && self.silent_rounds < MAX_SILENT_ROUNDS && due.is_empty();
            let is_new = sight != *seen;
            let has_acted = self.logs.iter().any(|log| responses(log).next().is_some());
            if !sight.1 {
                if may_look
                    && last_look.elapsed()
                        >= interval.unwrap_or(if is_new && has_acted { Duration::ZERO } else { STALL_TIMEOUT })
                {
                    self.look(sight, &[])?;
                    last_look = Instant::now();
                } else {
                    self.event_watch.wait(POLL_INTERVAL);
                }
            } else if self.count(&Phase::Failed) > 0 {
                break;
            } else {
                let conflicts = job.with_retries(|| self.merge())?;
                let is_accepted = !(may_look && is_new) || self.look(sight, &conflicts)?;
                if is_accepted {
                    return self.dispatch().and_then(|()| self.finish(conflicts));
                }
                job.call(&api::Discard::new(&job.ledger.name)).or_debug("discard a rejected merge");
            }
        }
        self.save().map(|()| self.outcome())
    }

    /// Asks the model once. Returns whether it chose to do nothing.
    fn look(&mut self, sight: (Vec<Option<Id>>, bool), conflicts: &[String]) -> Result<bool> {
        let Some(advisor) = self.advisor else { return Ok(true) };
        let latest =
            (0..self.logs.len()).max_by_key(|worker| self.logs[*worker].last().map(|tip| tip.commit.time)).unwrap_or(0);
        let digest = self.job.with_retries(|| self.digest(conflicts))?;
        let actions = advisor.talk(self.job, digest::BRIEF).ask(&digest, |reply| self.accept(reply, latest));
        let round = self.state.rounds + 1;
        (self.state.rounds, self.state.last_rounds) = (round, self.state.last_rounds + usize::from(sight.1));
        if !sight.1 && round - self.state.last_rounds == self.request.rounds {
            self.job.warn(format!("the supervisor has had its {round} rounds, and looks again when all have finished"));
        }
        let actions = match actions {
            Ok(actions) => actions,
            Err(error) => {
                self.silent_rounds += 1;
                self.job.retract(|work| work == SUPERVISOR);
                self.job.report(SUPERVISOR, error);
                return Ok(false);
            }
        };
        (self.state.seen, self.silent_rounds) = (sight, 0);
        self.job.retract(|work| work == SUPERVISOR);
        let mut has_stepped_in = false;
        for (worker, action) in actions {
            let deed = match &action {
                Action::Say { text } => Some(format!("is told: {text}")),
                Action::HandOff { from, .. } => Some(format!("starts again from {}", from.short())),
                Action::Discard { step, reason } => Some(format!("goes back to step {step}: {reason}")),
                _ => None,
            };
            has_stepped_in |= deed.is_some();
            deed.into_iter().for_each(|deed| self.job.remark(format!("{} {deed}", self.name(worker))));
            self.state
                .due
                .push_back(self.state.decisions.push_mut(Decision { round, worker: worker + 1, action }).clone());
        }
        self.save().map(|()| !has_stepped_in)
    }

    /// Makes the job's own branch from all that merges, and gives the paths that don't.
    fn merge(&self) -> Result<Vec<String>> {
        let (job, name, mut conflicts) = (self.job, &self.job.ledger.name, BTreeSet::new());
        job.anew(name, || job.call(&api::Fork::new(self.stage.start.id.to_string(), name)))?;
        for worker in 0..self.logs.len() {
            let mut merge = api::Merge::new(self.name(worker), name);
            merge.project_only = true;
            match job.call(&merge) {
                Err(error) if !error.paths.is_empty() => conflicts.extend(error.paths),
                Ok(api::Merged { refusal: Some(refusal), .. }) => {
                    bail!("the merge was refused by {}: {}", refusal.by, refusal.reason)
                }
                merged => drop(merged?),
            }
        }
        Ok(conflicts.into_iter().collect())
    }

    fn outcome(&self) -> Supervised {
        let worker = |(index, hand): (usize, &WorkerState)| Worker {
            branch: self.name(index),
            ending: if let Phase::Ended(ending) = &hand.phase { Some(ending.clone()) } else { None },
        };
        let workers = self.state.hands.iter().enumerate().map(worker).collect();
        Supervised { workers, decisions: self.state.decisions.clone(), ..Supervised::default() }
    }

    fn finish(&mut self, conflicts: Vec<String>) -> Result<Supervised> {
        let (job, name) = (self.job, &self.job.ledger.name);
        let (branch, score) = if conflicts.is_empty() {
            let score = job.with_retries(|| self.stage.judge.score(job, name, &job.tip(name)?));
            (Some(name.clone()), score.map_err(|error| job.report("the check", error)).ok())
        } else {
            job.call(&api::Discard::new(name))?;
            (None, Some(Score { reward: self.stage.task.check.least_reward(), status: 1, ..Score::default() }))
        };
        let result = Supervised { branch, conflicts, score, ..self.outcome() };
        if result.score.is_some() && self.silent_rounds == 0 {
            self.state.result = Some(result.clone());
            self.save()?;
            job.call_regardless(&api::Discard::new(&self.stage.name));
        }
        Ok(result)
    }
}
