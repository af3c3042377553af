//! Forks one step into several strategies, and compares how they end.

use std::collections::BTreeMap;

use anyhow::Result;
use coppice_runtime::api::Patch;
use coppice_runtime::model::Order;
use coppice_runtime::{Client, Error, ErrorKind, Id, OsText, Revision, api};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::common::calls::{policy_at, within};
use crate::common::cost::Cost;
use crate::jobs::check::{Check, Judge, Score};
use crate::jobs::episode::{Cleanup, Ending, Episode, Outcome, Ran};
use crate::jobs::job::{Controls, Job, Listener, SERVERS, Standing, check_alone, perform};
use crate::session::{Conversation, ListSessions, OpenSession, Session, Setup};

const MAX_TRIALS: usize = 4096;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Explore {
    /// A step at which an agent waits for its model, or one of the built-in agent's.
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// For each strategy that has a result. The best mean is first.
    #[serde(default)]
    pub strategies: Vec<Summary>,
    pub job: Standing,
}

/// The rewards of one strategy's trials.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    pub strategy: Strategy,
    pub samples: usize,
    pub mean: f64,
    /// The sample's standard deviation, which one trial doesn't have.
    pub deviation: Option<f64>,
    pub min: f64,
    pub max: f64,
}

fn summaries(strategies: &[Strategy], trials: &[Trial]) -> Vec<Summary> {
    let mut all = Vec::<Summary>::new();
    for strategy in strategies {
        let rewards = Vec::from_iter(trials.iter().filter(|it| it.strategy == *strategy).map(|it| it.score.reward));
        if rewards.is_empty() || all.iter().any(|known| known.strategy == *strategy) {
            continue;
        }
        let (samples, count) = (rewards.len(), rewards.len() as f64);
        let mean = rewards.iter().sum::<f64>() / count;
        let squares = rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>();
        let deviation = (samples > 1).then(|| (squares / (count - 1.0)).sqrt());
        let [min, max] = [f64::min, f64::max].map(|pick| rewards.iter().copied().fold(rewards[0], pick));
        all.push(Summary { strategy: strategy.clone(), samples, mean, deviation, min, max });
    }
    all.sort_by(|a, b| b.mean.total_cmp(&a.mean));
    all
}

/// The session of the built-in agent that a history ends in, if it does.
fn session_at(
    client: &Client,
    rev: &str,
    log: &[api::Step],
    strategies: &[Strategy],
) -> Result<Option<Session>, Error> {
    let (step, conversation) = (&log[log.len() - 1], Conversation::of(log, None));
    if step.commit.agent.is_some() || conversation.system().is_none() {
        return Ok(None);
    }
    let conflict = |message: String, hint: &str| Error::new(ErrorKind::Conflict, message).hint(hint);
    if conversation.is_at_rest() && strategies.iter().any(|it| it.say.as_ref().is_none_or(String::is_empty)) {
        let message = format!("at {rev} the agent has nothing left to do");
        return Err(conflict(message, "give each strategy something to say, or name an earlier step as NAME@N"));
    }
    let all = client.call(&ListSessions::new())?;
    let named = [Revision::name_in(rev), &step.commit.branch].map(|name| all.iter().find(|it| it.name == name));
    let found = named.into_iter().flatten().next().cloned();
    found.map(Some).ok_or_else(|| {
        conflict(
            format!("the session of {rev} is gone, and its setup with it"),
            "`coppice agent --from` starts one there",
        )
    })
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
    let session = session_at(client, rev, &log, strategies)?;
    if session.is_some() {
        check_alone(controls, "explore of the built-in agent")?;
    }
    if step.commit.agent.is_none() && session.is_none() || !step.complete {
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
        let project = job.call(&policy_at(&source))?.policy.project;
        let outputs =
            job.outputs().into_iter().filter(|path| !path.starts_with(&project) && !project.path().starts_with(path));
        let secrets = check.files.iter().cloned().chain(outputs.map(OsText::from)).collect();
        let hidden = job.found_by(&source, &job.branch("judge"), secrets)?;
        let judge = Judge::new(job, (check, None), job.branch("judge"), (&source, step.id), &log[0], hidden.clone())?;
        job.begin("forks", Some(plan.len()));
        let trial = |(number, strategy): &(usize, &Strategy)| {
            let (name, upstream) = (job.branch(number), strategy.upstream.clone().or(upstream.clone()));
            let episode = Episode {
                job,
                judge: &judge,
                name: name.clone(),
                rank: 0,
                afterwards: Cleanup::Keep,
                parent: Some(step.id),
                comes_home: true,
                orders: Vec::from_iter(upstream.clone().map(|url| Order::Upstream { url })),
                node: None,
            };
            let read = |ran: Ran| changes(step.id, ran);
            let outcome = match &session {
                Some(session) => {
                    let (model, settings) = (strategy.model.clone(), strategy.settings.clone());
                    let own = Setup { model, upstream, settings, freezes_harness: Some(true), ..Setup::default() };
                    let setup = Setup { limits: job.budget, ..own.over(&session.setup) };
                    let (from, children_of) = (Some(source.clone()), Some(session.name.clone()));
                    let mut open = OpenSession { from, children_of, setup, ..OpenSession::default() };
                    open.branch.permissions.hidden = hidden.clone();
                    episode.play_session(
                        |_| Ok(open.clone()),
                        strategy.say.as_deref().filter(|it| !it.is_empty()),
                        read,
                    )
                }
                None => {
                    let fork = |job: &Job| {
                        job.bring(step.id)?;
                        let rev = if job.node == 0 { source.clone() } else { step.id.to_string() };
                        let mut fork = api::Fork::new(rev, &name);
                        fork.permissions.hidden = hidden.clone();
                        launch(job, request, strategy, fork)
                    };
                    episode.play(fork, read)
                }
            };
            let Outcome { rev, ending, score, cost, time_ms, details: [files_changed, insertions, deletions] } =
                outcome?;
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
        if judge.has_new_evidence(job) {
            job.extend(plan.len());
            trials = job.each(&plan, trial);
        }
        Ok(Vec::from_iter(trials.into_iter().flatten()))
    })?;
    let (tokens, has_failed) = (|it: &Trial| it.cost.usage.total_tokens(), |it: &Trial| it.score.status != 0);
    // Without a range, the 0 of a failed check may be higher than a score.
    let is_last = |it: &Trial| has_failed(it) && check.prints_reward && check.range.is_none();
    trials.sort_by(|a, b| {
        is_last(a).cmp(&is_last(b)).then(b.score.reward.total_cmp(&a.score.reward)).then(tokens(a).cmp(&tokens(b)))
    });
    Ok(Explored { strategies: summaries(strategies, &trials), trials, job })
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
