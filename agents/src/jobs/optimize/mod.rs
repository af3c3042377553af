//! Counterfactual replay: a model proposes edits to a workflow, and each is tried on what it changes of earlier runs.

mod proposer;
mod replay;
mod workflow;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use coppice_runtime::{Client, Error, ErrorKind, OsText, api};
pub use proposer::{Proposal, Proposer};
pub use replay::Trace;
use serde::{Deserialize, Serialize};
use serde_json::json;
pub use workflow::Workflow;

use crate::common::calls::{scrap, within};
use crate::jobs::advisor::{Advisor, MetaModel};
use crate::jobs::agent::Agent;
use crate::jobs::job::{Controls, Job, Listener, Placeholder, SERVERS, Standing, perform};
use crate::jobs::task::{Stage, Suite, Tasks};

/// After so many rounds in a row without a proposal, there are no more.
pub const MAX_SILENT_ROUNDS: usize = 2;
const ABOUT: &str =
    "You improve an agent's workflow: its prompts, scripts and settings, which are files in its project.";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Optimize {
    /// A folder, or one file, that is laid over each task's project.
    pub workflow: OsText,
    pub tasks: Tasks,
    pub agent: Agent,
    pub meta: MetaModel,
    /// How many edits may be proposed.
    pub rounds: usize,
    /// What doesn't count when a request is compared with the record: `dates`, `durations`, or regular expressions.
    pub masks: Vec<String>,
    /// Runs each variant from the start, with no record.
    pub full_reruns: bool,
    /// A folder to write the winner's files to.
    pub out: Option<OsText>,
    pub controls: Controls,
}

impl Default for Optimize {
    fn default() -> Self {
        let (workflow, tasks, agent, meta, masks, full_reruns, out, controls) = Default::default();
        Self { workflow, tasks, agent, meta, rounds: 8, masks, full_reruns, out, controls }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Variant {
    /// The workflow as it was given is 0.
    pub number: usize,
    pub parent: Option<usize>,
    pub reason: String,
    /// A patch against its parent.
    pub diff: String,
    pub fixes: Vec<String>,
    pub keeps: Vec<String>,
    /// Of each task that it was run on. The run is the branch `JOB.TASK.vNUMBER`.
    pub rewards: BTreeMap<String, f64>,
    /// For each run that went on from its parent's, the step at which it did.
    pub forked_at: BTreeMap<String, u64>,
    /// Why it didn't beat its parent.
    pub rejection: Option<String>,
    /// On the development tasks, if it was scored on them.
    pub mean_reward: Option<f64>,
    /// For variant 0 and the winner.
    pub held_out_reward: Option<f64>,
}

/// What the runs of edited variants took, and what they would have taken without replay.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Savings {
    pub calls: u64,
    pub recalled_calls: u64,
    /// What running each from its start would have taken.
    pub full_calls: u64,
    pub time_ms: u64,
    /// An estimate, which adds the recorded times of all that was skipped or recalled.
    pub full_time_ms: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Optimized {
    pub variants: Vec<Variant>,
    pub winner: usize,
    /// A patch from the workflow as it was given to the winner.
    pub diff: String,
    pub savings: Savings,
    pub job: Standing,
}

pub struct Member {
    pub variant: Variant,
    pub workflow: Workflow,
    pub traces: BTreeMap<String, Trace>,
}

struct Optimizer<'a> {
    job: &'a Job<'a>,
    request: &'a Optimize,
    advisor: &'a Advisor,
    stages: &'a [Stage<'a>],
    pool: Vec<Member>,
}

/// Has a model improve a workflow's files, replaying only what each edit changes.
pub fn optimize(client: &Client, request: &Optimize, listener: Listener) -> Result<Optimized, Error> {
    let Optimize { workflow: path, tasks, agent, meta, rounds, masks, full_reruns, out, controls } = request;
    within("the number of rounds", *rounds, 0..=1000)?;
    let workflow = Workflow::read(path.path())
        .map_err(|error| Error::invalid(format!("cannot read the workflow {path}: {error}")))?;
    let (suite, advisor) = (Suite::load(tasks)?, Advisor::new(meta, agent)?);
    if suite.tasks.iter().all(|task| task.held_out) {
        return Err(Error::invalid("every task is held out, which leaves none to learn from"));
    }
    if let Some(out) = out.as_ref().filter(|out| out.path().exists() && !out.path().is_dir()) {
        return Err(Error::invalid(format!("cannot write the winner to {out}: it is no folder")));
    }
    let identity = json!({
        "workflow": workflow.digest()?,
        "tasks": suite.identity,
        "agent": agent.identity()?,
        "proposer": advisor.model,
        "manner of replay": [masks, full_reruns],
        SERVERS: [agent.upstream, meta.upstream],
    });
    let (done, job) = perform((client, listener), ("optimize", identity), controls, |job| {
        if suite.tasks.iter().all(|task| !task.held_out) {
            job.warn("no task is held out, so nothing shows whether the winner is better on other tasks".to_owned());
        }
        let _placeholder = out.as_ref().map(|out| Placeholder::folder(out.path()));
        if let Some(out) = out {
            hide_winner(job, &suite, (&workflow, path.path()), out.path());
        }
        job.begin("tasks taken in", Some(suite.tasks.len()));
        let overlay = workflow.pack(|_| true)?;
        let stages = job.each(&suite.tasks, |task| {
            let stage = job.with_retries(|| suite.stage(job, task, agent, Some(&overlay)));
            job.advance(1);
            stage.with_context(|| format!("task {}", task.name))
        });
        let stages = stages.into_iter().collect::<Result<Vec<_>>>()?;
        let original = Member { variant: Variant::default(), workflow, traces: BTreeMap::new() };
        let mut optimizer = Optimizer { job, request, advisor: &advisor, stages: &stages, pool: vec![original] };
        let winner = optimizer.search();
        let pool = optimizer.pool;
        // The runs keep their steps.
        stages
            .iter()
            .filter(|stage| pool[0].traces.contains_key(&stage.task.name))
            .for_each(|stage| job.call_regardless(&scrap(&stage.name)));
        if let Some(out) = out.as_ref().filter(|_| pool[winner].variant.mean_reward.is_some() && !client.is_cancelled())
        {
            pool[winner].workflow.write(out.path()).with_context(|| format!("cannot write the winner to {out}"))?;
        }
        let (diff, savings) = (pool[winner].workflow.diff(&pool[0].workflow), savings(&pool[1..]));
        Ok(Optimized {
            variants: pool.into_iter().map(|member| member.variant).collect(),
            winner,
            diff,
            savings,
            job: Standing::default(),
        })
    })?;
    Ok(Optimized { job, ..done })
}

/// Keeps an earlier winner in `out` from the agents: the whole folder, unless they work in it, and otherwise its files.
fn hide_winner(job: &Job, suite: &Suite, (workflow, source): (&Workflow, &Path), out: &Path) {
    let Ok(out) = out.canonicalize() else { return };
    let laid_at = |path: &Path| {
        let mut projects = suite.tasks.iter().map(|task| task.dir.path()).filter(|dir| dir.is_absolute());
        projects.any(|dir| workflow.files.keys().any(|name| dir.join(name).starts_with(path)))
    };
    let is_needed = |path: &Path| laid_at(path) || std::env::home_dir().is_some_and(|home| home.starts_with(path));
    if source.canonicalize().is_ok_and(|source| source == out) {
        return;
    }
    if is_needed(&out) {
        workflow
            .files
            .keys()
            .map(|name| out.join(name))
            .filter(|path| !is_needed(path))
            .for_each(|path| job.hide(&path));
    } else {
        job.hide(&out);
    }
}

/// The number of the earliest variant with the highest mean reward.
pub fn best_of(pool: &[Member]) -> usize {
    let scored = pool.iter().rev().filter_map(|member| Some((member.variant.mean_reward?, member.variant.number)));
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(0, |(_, number)| number)
}

fn savings(members: &[Member]) -> Savings {
    members.iter().flat_map(|member| member.traces.values()).fold(Savings::default(), |sum, trace| Savings {
        calls: sum.calls + trace.cost.calls,
        recalled_calls: sum.recalled_calls + trace.cost.recalled_calls,
        full_calls: sum.full_calls + trace.details.calls,
        time_ms: sum.time_ms + trace.time_ms,
        full_time_ms: sum.full_time_ms + trace.details.elapsed_ms.last().unwrap_or(&0),
    })
}

/// Why a variant doesn't beat its parent on the tasks that it was run on, if it doesn't.
fn shortfall(variant: &Variant, parent: &Variant) -> Option<String> {
    let gain = |task: &String| variant.rewards[task] - parent.rewards[task];
    let broken: Vec<_> = variant.keeps.iter().filter(|task| gain(task) < 0.0).cloned().collect();
    if broken.is_empty() {
        (variant.rewards.keys().map(gain).sum::<f64>() <= 0.0).then(|| "it did no better".to_owned())
    } else {
        Some(format!("it broke {}", broken.join(", ")))
    }
}

impl<'a> Optimizer<'a> {
    fn development(&self) -> impl Iterator<Item = &'a Stage<'a>> + use<'a> {
        self.stages.iter().filter(|stage| !stage.task.held_out)
    }

    /// Runs a variant on those tasks, against the runs of `against`. Gives its mean reward, unless some run has none.
    fn evaluate(&mut self, number: usize, against: Option<usize>, stages: &[&Stage], about: &str) -> Option<f64> {
        let member = &self.pool[number];
        let due: Vec<_> = stages.iter().filter(|stage| !member.traces.contains_key(&stage.task.name)).collect();
        self.job.begin(format!("variant {number} on {about}"), Some(due.len()));
        let traces = self.job.each(&due, |stage| self.run(stage, member, against.map(|other| &self.pool[other])));
        let member = &mut self.pool[number];
        for (name, trace) in
            due.iter().map(|stage| &stage.task.name).zip(traces).filter_map(|(name, trace)| Some((name, trace?)))
        {
            let Ok(trace) =
                trace.map_err(|cause| member.variant.rejection.get_or_insert(format!("it broke {name}: {cause}")))
            else {
                continue;
            };
            member.variant.rewards.insert(name.clone(), trace.score.reward);
            member.variant.forked_at.extend(trace.details.forked_at.map(|step| (name.clone(), step)));
            member.traces.insert(name.clone(), trace);
        }
        let rewards: Option<Vec<_>> = stages.iter().map(|stage| member.variant.rewards.get(&stage.task.name)).collect();
        rewards.filter(|all| !all.is_empty()).map(|all| all.iter().copied().sum::<f64>() / all.len() as f64)
    }

    fn is_in_a_project(&self, path: &str) -> bool {
        let find = |stage: &Stage| self.job.client.call(&api::Cat::new(stage.start.id.to_string(), path));
        self.stages.iter().any(|stage| !find(stage).is_err_and(|error| error.kind == ErrorKind::NotFound))
    }

    fn propose(&self, best: usize) -> Result<Proposal> {
        let objection = &|before: &Workflow, after: &Workflow| {
            let path =
                after.files.keys().find(|path| !before.files.contains_key(*path) && self.is_in_a_project(path))?;
            Some(format!("{path} belongs to a task's project, and not to the workflow"))
        };
        let Self { job, advisor, stages, pool, .. } = self;
        Proposer { job, advisor, about: ABOUT, pool, stages, objection }.propose(best)
    }

    /// Returns the winner. A run without a result ends the search, or a later try of the job would take another course.
    fn search(&mut self) -> usize {
        let (job, development) = (self.job, Vec::from_iter(self.development()));
        self.pool[0].variant.mean_reward = self.evaluate(0, None, &development, "the development tasks");
        if self.pool[0].variant.mean_reward.is_none() {
            return 0;
        }
        let mut silent_rounds = 0;
        for _ in 0..self.request.rounds {
            let best = best_of(&self.pool);
            if self.pool[best].traces.values().all(|trace| trace.score.passed) || silent_rounds == MAX_SILENT_ROUNDS {
                break;
            }
            job.begin(format!("proposal {}", self.pool.len()), None);
            match job.piece((&job.branch(format!("proposal{}", self.pool.len())), 0), || self.propose(best)) {
                None if job.is_stopped() => return best,
                None => silent_rounds += 1,
                Some(proposal) => match self.try_out(proposal, &development) {
                    Some(()) => silent_rounds = 0,
                    None => return best,
                },
            }
        }
        let (winner, held_out) =
            (best_of(&self.pool), Vec::from_iter(self.stages.iter().filter(|stage| stage.task.held_out)));
        self.pool[0].variant.held_out_reward = self.evaluate(0, None, &held_out, "the held-out tasks");
        if winner > 0 && self.pool[0].variant.held_out_reward.is_some() {
            self.pool[winner].variant.held_out_reward = self.evaluate(winner, Some(0), &held_out, "the held-out tasks");
        }
        winner
    }

    /// Scores a proposal on the tasks that it names, and on all if it beats its parent. None if some run has no result.
    fn try_out(
        &mut self,
        Proposal { parent, reason, rewrites, fixes, keeps }: Proposal,
        development: &[&Stage],
    ) -> Option<()> {
        let (number, workflow) = (self.pool.len(), self.pool[parent].workflow.with(&rewrites));
        let named = |stage: &&Stage| fixes.contains(&stage.task.name) || keeps.contains(&stage.task.name);
        let (trial, diff) =
            (Vec::from_iter(development.iter().copied().filter(named)), workflow.diff(&self.pool[parent].workflow));
        let variant = Variant { number, parent: Some(parent), reason, diff, fixes, keeps, ..Variant::default() };
        self.pool.push(Member { variant, workflow, traces: BTreeMap::new() });
        if self.evaluate(number, Some(parent), &trial, "the tasks that it names").is_some() {
            self.pool[number].variant.rejection = shortfall(&self.pool[number].variant, &self.pool[parent].variant);
            if self.pool[number].variant.rejection.is_none() {
                self.pool[number].variant.mean_reward =
                    self.evaluate(number, Some(parent), development, "the development tasks");
            }
        }
        let verdict = match &self.pool[number].variant {
            Variant { rejection: Some(rejection), .. } => format!("is rejected: {rejection}"),
            variant => format!("beats variant {parent}, and has a mean reward of {:.3}", variant.mean_reward?),
        };
        self.job.remark(format!("Variant {number} {verdict}"));
        Some(())
    }
}
