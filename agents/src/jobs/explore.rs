//! Forks one step into several strategies, and compares how they end.

use std::collections::BTreeMap;

use anyhow::Result;
use coppice_runtime::api::Patch;
use coppice_runtime::model::Order;
use coppice_runtime::{Client, Error, ErrorKind, Id, OsText, Revision, api};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::common::calls::within;
use crate::common::cost::Cost;
use crate::jobs::check::{Check, Judge, Score};
use crate::jobs::episode::{Cleanup, Ending, Episode, Outcome, Ran};
use crate::jobs::job::{Controls, Job, Listener, SERVERS, Standing, perform};

const MAX_TRIALS: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Explore {
    /// A step at which an agent waits for its model.
    pub rev: String,
    /// With none, the agent goes on as it is.
    pub strategies: Vec<Strategy>,
    /// Of each strategy. By default 1, or 4 where there is only one.
    pub samples: Option<usize>,
    /// For the strategies that name none. By default, the run's own.
    pub upstream: Option<String>,
    pub check: Check,
    pub controls: Controls,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Strategy {
    /// A user's message.
    pub say: Option<String>,
    pub model: Option<String>,
    pub upstream: Option<String>,
    /// Fields to set in each request, such as `temperature`.
    pub settings: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Trial {
    pub branch: String,
    pub rev: Id,
    pub strategy: Strategy,
    #[serde(flatten)]
    pub score: Score,
    pub ending: Ending,
    pub cost: Cost,
    pub time_ms: u64,
    /// In the project, since the step that was forked.
    pub files_changed: u64,
    pub insertions: u64,
    pub deletions: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Explored {
    /// The best is first. Of equal rewards, that is the one with the fewest tokens.
    pub trials: Vec<Trial>,
    pub job: Standing,
}

/// Forks one step of a run into each strategy at once, and scores how they end.
pub fn explore(client: &Client, request: &Explore, listener: Listener) -> Result<Explored, Error> {
    let Explore { rev, strategies, samples, upstream, check, controls } = request;
    let strategies = if strategies.is_empty() { &[Strategy::default()][..] } else { strategies };
    let samples =
        within("the number of samples", samples.unwrap_or(if strategies.len() == 1 { 4 } else { 1 }), 1..=MAX_TRIALS)?;
    within("the number of forks", samples * strategies.len(), 1..=MAX_TRIALS)?;
    let (check_identity, log) = (check.identity()?, client.call(&api::Log::new(rev))?);
    let step = &log[log.len() - 1];
    if step.commit.agent.is_none() || !step.complete {
        let error = Error::new(ErrorKind::Conflict, format!("a fork of {rev} would have no agent to go on"));
        return Err(error.hint("name a complete step of a run from before its agent's exit, as NAME@N"));
    }
    let identity = json!({ "step": step.id, "strategies": strategies, "samples": samples, "check": check_identity, SERVERS: upstream });
    let (mut trials, job) = perform((client, listener), ("explore", identity), controls, |job| {
        let plan: Vec<_> =
            (1..).zip(strategies.iter().flat_map(|strategy| std::iter::repeat_n(strategy, samples))).collect();
        // The branch may move on meanwhile, but its name carries its permissions and handlers.
        let source = format!("{}@{}", Revision::name_in(rev), step.commit.step);
        job.note_step(step.id, Some(&source));
        // What the project holds is part of the run, which would be disturbed to find it unreadable.
        let mut show = api::ShowPolicy::new();
        show.rev = Some(source.clone());
        let project = job.call(&show)?.policy.project;
        let outputs =
            job.outputs().into_iter().filter(|path| !path.starts_with(&project) && !project.path().starts_with(path));
        let secrets = check.files.iter().cloned().chain(outputs.map(OsText::from)).collect();
        let hidden = job.found_by(&source, &job.branch("judge"), secrets)?;
        let judge = Judge::new(job, (check, None), job.branch("judge"), (&source, step.id), &log[0], hidden.clone())?;
        job.begin("forks", Some(plan.len()));
        let trial = |(number, strategy): &(usize, &Strategy)| {
            let name = job.branch(number);
            let episode = Episode {
                job,
                judge: &judge,
                name: name.clone(),
                rank: 0,
                afterwards: Cleanup::Keep,
                parent: Some(step.id),
                comes_home: true,
                upstream: strategy.upstream.as_deref().or(upstream.as_deref()),
            };
            let Outcome { rev, ending, score, cost, time_ms, details: [files_changed, insertions, deletions] } =
                episode.play(
                    |job| {
                        job.bring(step.id)?;
                        let rev = if job.node == 0 { source.clone() } else { step.id.to_string() };
                        let mut fork = api::Fork::new(rev, &name);
                        fork.permissions.hidden = hidden.clone();
                        launch(job, request, strategy, fork)
                    },
                    |ran| changes(step.id, ran),
                )?;
            Some(Trial {
                branch: name,
                rev,
                strategy: (*strategy).clone(),
                score,
                ending,
                cost,
                time_ms,
                files_changed,
                insertions,
                deletions,
            })
        };
        let mut trials = job.each(&plan, trial);
        if judge.has_new_evidence() {
            job.extend(plan.len());
            trials = job.each(&plan, trial);
        }
        Ok(Vec::from_iter(trials.into_iter().flatten()))
    })?;
    trials.sort_by(|a, b| {
        b.score.reward.total_cmp(&a.score.reward).then(a.cost.usage.total_tokens().cmp(&b.cost.usage.total_tokens()))
    });
    Ok(Explored { trials, job })
}

fn launch(job: &Job, request: &Explore, strategy: &Strategy, mut fork: api::Fork) -> Result<()> {
    let Strategy { say, model, upstream, settings } = strategy.clone();
    let orders = [
        say.filter(|text| !text.is_empty()).map(|text| Order::Say { text }),
        model.map(|name| Order::Model { name }),
        upstream.or(request.upstream.clone()).map(|url| Order::Upstream { url }),
        (!settings.is_empty()).then_some(Order::Settings { fields: settings, protocol: None }),
        Some(Order::Budget(job.budget)),
    ];
    fork.orders = orders.into_iter().flatten().collect();
    Ok(job.anew(&fork.name, || job.call(&fork)).map(drop)?)
}

/// Files, insertions and deletions.
fn changes(since: Id, Ran { job, log, .. }: Ran) -> Result<[u64; 3]> {
    let mut diff = api::Diff::new(log[log.len() - 1].id.to_string());
    (diff.from, diff.with_patches, diff.work_only) = (Some(since.to_string()), true, true);
    let work = job.call(&diff)?.into_iter().filter(|change| change.left_out.is_none());
    Ok(work.fold([0; 3], |[files, added, removed], change| match change.patch {
        Some(Patch::Text { insertions, deletions, .. }) => [files + 1, added + insertions, removed + deletions],
        _ => [files + 1, added, removed],
    }))
}
