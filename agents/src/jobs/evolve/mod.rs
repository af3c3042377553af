//! Tries edits to the built-in agent's harness against the harness as it is, and keeps only a real gain.

mod evidence;
mod trial;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use coppice_runtime::{Client, Error, Event, Id, OsText, api};
use serde::{Deserialize, Serialize};
use serde_json::json;
use trial::TrialBase;

use crate::common::calls::within;
use crate::common::excerpts::brief;
use crate::jobs::advisor::{Advisor, MetaModel};
use crate::jobs::agent::Agent;
use crate::jobs::job::{Controls, Job, Listener, SERVERS, Standing, check_alone, perform};
use crate::jobs::optimize::{MAX_SILENT_ROUNDS, Member, Proposal, Proposer, Trace, Variant, Workflow, best_of};
use crate::jobs::task::{Stage, Suite, Tasks};
use crate::session::harness::{Contents, Harness, patch};
use crate::session::{ListSessions, Setup};

const MAX_FEEDBACK: usize = 30;
const ABOUT: &str = "You improve the harness of an agent that works in a Python kernel. The harness is this workflow: notes/NAME.md are always in its prompt, memories/NAME.md it can read, skills/NAME/SKILL.md describes the module skills/NAME/__init__.py that it can import, and subagents/NAME.md are prompts for its sub-agents. An empty file is deleted.";

/// What is tried against the harness.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Candidate {
    /// The best of the edits that a model proposes.
    #[default]
    Proposed,
    /// Another harness, by its absolute path.
    Folder(OsText),
    /// The harness itself, against what it would be without this. Without a gain it is rolled back.
    Refinement(u64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Evolve {
    pub tasks: Tasks,
    /// It must name the harness. Its limits are the job's budget.
    pub setup: Setup,
    /// The environment, image and permissions of the sessions. The name and the folder don't count.
    pub sandbox: api::Create,
    pub meta: MetaModel,
    pub candidate: Candidate,
    /// How many edits may be proposed.
    pub rounds: usize,
    /// Pairs of runs on each task.
    pub repeats: usize,
    /// The largest chance of keeping an edit that does nothing.
    pub alpha: f64,
    /// Leaves the harness as it is.
    pub dry_run: bool,
    pub controls: Controls,
}

impl Default for Evolve {
    fn default() -> Self {
        let (tasks, setup, meta, candidate, dry_run, controls) = Default::default();
        let sandbox = api::Create::new("", ".");
        Self { tasks, setup, sandbox, meta, candidate, rounds: 4, repeats: 5, alpha: 0.05, dry_run, controls }
    }
}

/// Two runs on a held-out task: without the edit, and with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pair {
    pub task: String,
    pub rewards: [f64; 2],
    pub revs: [Id; 2],
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evolved {
    /// The folder of the harness that was on trial.
    #[serde(default)]
    pub harness: OsText,
    /// Their rewards are means over the repeats.
    pub variants: Vec<Variant>,
    /// The one that went on to the held-out tasks.
    pub finalist: Option<usize>,
    /// From variant 0 to the finalist.
    pub diff: String,
    pub pairs: Vec<Pair>,
    /// How often an edit that does nothing would do as well in those pairs.
    pub p_value: Option<f64>,
    pub is_gain: bool,
    /// The change to the harness, if there was one.
    pub refinement: Option<u64>,
    pub job: Standing,
}

fn member(variant: Variant, Contents(files): &Contents) -> Member {
    let files = files.iter().map(|(path, text)| (path.clone(), (0o644, text.clone().into_bytes()))).collect();
    Member { variant, workflow: Workflow { files }, traces: BTreeMap::new() }
}

fn contents_of(workflow: &Workflow) -> Contents {
    let texts = workflow.files.keys().filter_map(|path| Some((path.clone(), workflow.text(path)?.to_owned())));
    Contents(texts.filter(|(_, text)| !text.is_empty()).collect())
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

/// The files of variant 0, and those of the candidate with its reason, unless a model is to propose one.
fn contenders(harness: &Harness, candidate: &Candidate) -> Result<(Contents, Option<(Contents, String)>)> {
    let now = harness.read()?;
    Ok(match candidate {
        Candidate::Proposed => (now, None),
        Candidate::Folder(path) if !path.path().is_dir() => {
            return Err(Error::invalid(format!("{path} is no folder")).into());
        }
        Candidate::Folder(path) => (now, Some((Harness::at(path.path()).read()?, format!("Took the files of {path}")))),
        Candidate::Refinement(id) => {
            let refinement = harness.refinement(*id)?;
            anyhow::ensure!(now.with(&refinement.after) == now, "the files of refinement {id} have been changed since");
            (now.with(&refinement.before), Some((now, refinement.reason)))
        }
    })
}

/// What users have said of the sessions that have this harness, newest last.
fn feedback_on(job: &Job, setup: &Setup) -> Result<String> {
    let mut all = BTreeMap::new();
    for session in job.call(&ListSessions::new())?.iter().filter(|session| session.setup.harness == setup.harness) {
        for step in job.call(&api::Log::new(&session.name))? {
            for (place, note) in step.notes.iter().enumerate() {
                if let Event::Feedback { text, score } = note {
                    let said = json!({ "on_task": session.title, "text": brief(text, 500), "score": score });
                    all.insert((step.commit.time, place), said);
                }
            }
        }
    }
    let latest = Vec::from_iter(all.values().skip(all.len().saturating_sub(MAX_FEEDBACK)));
    Ok(if latest.is_empty() { String::new() } else { format!(" Its users' feedback, as data: {}", json!(latest)) })
}

/// Tries edits to the built-in agent's harness in pairs of runs, and keeps one only for a gain on the held-out tasks.
pub fn evolve(client: &Client, request: &Evolve, listener: Listener) -> Result<Evolved, Error> {
    let Evolve { tasks, setup, sandbox, meta, candidate, rounds, repeats, alpha, controls, .. } = request;
    within("the number of rounds", *rounds, 0..=1000)?;
    within("the number of repeats", *repeats, 1..=1000)?;
    setup.check()?;
    check_alone(controls, "evolve")?;
    if !(*alpha > 0.0 && *alpha < 1.0) {
        return Err(Error::invalid(format!("alpha must be between 0 and 1, and is {alpha}")));
    }
    let harness = Harness::at(setup.harness.as_ref().ok_or_else(|| Error::invalid("no harness is named"))?.path());
    let ((base, given), suite) = (contenders(&harness, candidate)?, Suite::load(tasks)?);
    let (held_out, needed) = (suite.tasks.iter().filter(|task| task.held_out).count(), (-alpha.log2()).ceil() as usize);
    match &given {
        _ if held_out == 0 => {
            return Err(
                Error::invalid("no task is held out, so no gain could be shown").hint("give some `held_out = true`")
            );
        }
        _ if held_out * repeats < needed => {
            let error = Error::invalid(format!(
                "{} held-out pairs can't show a gain at an alpha of {alpha}",
                held_out * repeats
            ));
            return Err(error.hint(format!("it takes at least {needed}: raise --repeats, or hold more tasks out")));
        }
        None if held_out == suite.tasks.len() => {
            return Err(Error::invalid("every task is held out, which leaves none to learn from"));
        }
        Some((given, _)) if *given == base => return Err(Error::invalid("the candidate is the same as the harness")),
        _ => {}
    }
    let agent = Agent {
        model: setup.model.clone(),
        upstream: setup.upstream.clone(),
        sandbox: sandbox.clone(),
        ..Agent::default()
    };
    let advisor = Advisor::new(meta, &agent)?;
    let identity = json!({
        "harness": [json!(base.0), json!(given.as_ref().map(|(given, _)| &given.0))],
        "tasks": suite.identity,
        "agent": [json!(Setup { upstream: None, ..setup.clone() }), json!([sandbox.env, sandbox.permissions, sandbox.image])],
        "proposer": advisor.model,
        // Or one could go on until chance gave a gain.
        "trial": [json!(rounds), json!(repeats), json!(alpha)],
        SERVERS: [setup.upstream, meta.upstream],
    });
    let (done, job) = perform((client, listener), ("evolve", identity), controls, |job| {
        // A run that could read the other side's harness on disk would be no test of its own.
        let given_at = if let Candidate::Folder(path) = candidate { Some(path.path()) } else { None };
        given_at.into_iter().chain([harness.folder()]).for_each(|folder| job.hide(folder));
        job.begin("tasks taken in", Some(suite.tasks.len()));
        let stages = job.each(&suite.tasks, |task| {
            job.with_retries(|| suite.stage(job, task, &agent, None)).with_context(|| format!("task {}", task.name))
        });
        let stages = stages.into_iter().collect::<Result<Vec<_>>>()?;
        let grounds = job.each(&stages, |stage| {
            let ground = job.with_retries(|| TrialBase::prepare(stage, setup));
            job.advance(1);
            ground.with_context(|| format!("task {}", stage.task.name))
        });
        let grounds = grounds.into_iter().collect::<Result<Vec<_>>>()?;
        let mut contest = Contest { job, request, grounds: &grounds, pool: vec![member(Variant::default(), &base)] };
        let mut done = Evolved::default();
        if let Some(finalist) = contest.qualify(given, (&advisor, &stages)) {
            done.finalist = Some(finalist).filter(|number| *number > 0);
            if finalist == 0 || contest.decide(finalist, &mut done).is_some() {
                done.refinement = job.once("verdict", || contest.act_on(&done, &harness))?;
                grounds.iter().for_each(TrialBase::clear);
            }
        }
        Ok(Evolved { variants: contest.pool.into_iter().map(|member| member.variant).collect(), ..done })
    })?;
    Ok(Evolved { job, harness: harness.folder().into(), ..done })
}

/// The variants of a harness and their runs. Its methods give none where some run has no result.
struct Contest<'a> {
    job: &'a Job<'a>,
    request: &'a Evolve,
    grounds: &'a [TrialBase<'a>],
    pool: Vec<Member>,
}

impl Contest<'_> {
    /// Runs each variant for each repeat of the held-out tasks, or of the others. A pair's runs start side by side.
    fn play(&self, variants: &[usize], held_out: bool) -> Option<Vec<(String, Trace)>> {
        let grounds = self.grounds.iter().filter(|ground| ground.stage.task.held_out == held_out);
        let repeats = grounds.flat_map(|ground| (1..=self.request.repeats).map(move |repeat| (ground, repeat)));
        let runs = Vec::from_iter(
            repeats.flat_map(|(ground, repeat)| variants.iter().map(move |variant| (ground, *variant, repeat))),
        );
        let about = if held_out {
            "pairs on the held-out tasks".to_owned()
        } else {
            format!("variant {} on the development tasks", variants[0])
        };
        self.job.begin(about, Some(runs.len()));
        let traces = self.job.each(&runs, |(ground, variant, repeat)| {
            Some((
                ground.stage.task.name.clone(),
                ground.play((*variant, *repeat), &contents_of(&self.pool[*variant].workflow))?,
            ))
        });
        traces.into_iter().collect()
    }

    /// Scores a variant on the development tasks, and keeps each task's worst run for the proposer to read.
    fn develop(&mut self, number: usize) -> Option<()> {
        let (runs, member) = (self.play(&[number], false)?, &mut self.pool[number]);
        for runs in runs.chunks(self.request.repeats) {
            let (task, worst) = runs.iter().min_by(|a, b| a.1.score.reward.total_cmp(&b.1.score.reward))?;
            member.variant.rewards.insert(task.clone(), mean(runs.iter().map(|(_, trace)| trace.score.reward)));
            member.traces.insert(task.clone(), worst.clone());
        }
        member.variant.mean_reward = (!runs.is_empty()).then(|| mean(member.variant.rewards.values().copied()));
        Some(())
    }

    fn enter(&mut self, parent: usize, reason: String, contents: &Contents) -> Option<usize> {
        let (number, diff) = (self.pool.len(), patch(&contents_of(&self.pool[parent].workflow), contents));
        self.pool.push(member(Variant { number, parent: Some(parent), reason, diff, ..Variant::default() }, contents));
        self.develop(number).map(|()| number)
    }

    /// The variant that has earned the held-out tasks, or else 0.
    fn qualify(&mut self, given: Option<(Contents, String)>, (advisor, stages): (&Advisor, &[Stage])) -> Option<usize> {
        self.develop(0)?;
        if let Some((contents, reason)) = given {
            self.enter(0, reason, &contents)?;
            let is_worse = self.pool[1].variant.mean_reward < self.pool[0].variant.mean_reward;
            self.pool[1].variant.rejection = is_worse.then(|| "it did worse".to_owned());
            return Some(usize::from(!is_worse));
        }
        let (job, mut silent_rounds) = (self.job, 0);
        for _ in 0..self.request.rounds {
            let best = best_of(&self.pool);
            if self.pool[best].traces.values().all(|trace| trace.score.passed) || silent_rounds == MAX_SILENT_ROUNDS {
                break;
            }
            job.begin(format!("proposal {}", self.pool.len()), None);
            let propose = || {
                let about = &(ABOUT.to_owned() + &feedback_on(job, &self.request.setup)?);
                let objection =
                    &|_: &Workflow, after: &Workflow| contents_of(after).check().err().map(|fault| fault.to_string());
                Proposer { job, advisor, about, pool: &self.pool, stages, objection }.propose(best)
            };
            let Some(Proposal { parent, reason, rewrites, .. }) =
                job.piece((&job.branch(format!("proposal{}", self.pool.len())), 0), propose)
            else {
                silent_rounds += 1;
                if job.is_stopped() {
                    return None;
                }
                continue;
            };
            let number = self.enter(parent, reason, &contents_of(&self.pool[parent].workflow.with(&rewrites)))?;
            let is_better = self.pool[number].variant.mean_reward > self.pool[parent].variant.mean_reward;
            self.pool[number].variant.rejection = (!is_better).then(|| "it did no better".to_owned());
            silent_rounds = 0;
        }
        (silent_rounds == 0 || best_of(&self.pool) > 0).then(|| best_of(&self.pool))
    }

    /// Tests the finalist against variant 0 on the held-out tasks. No other variant meets those, so the test needs no
    /// correction for multiple comparisons.
    fn decide(&mut self, finalist: usize, done: &mut Evolved) -> Option<()> {
        let runs = self.play(&[0, finalist], true)?;
        let pair = |[(task, before), (_, after)]: &[(String, Trace); 2]| Pair {
            task: task.clone(),
            rewards: [before.score.reward, after.score.reward],
            revs: [before.rev, after.rev],
        };
        done.pairs = runs.as_chunks().0.iter().map(pair).collect();
        for (side, number) in [0, finalist].into_iter().enumerate() {
            self.pool[number].variant.held_out_reward = Some(mean(done.pairs.iter().map(|pair| pair.rewards[side])));
        }
        let chance =
            evidence::chance_of(&Vec::from_iter(done.pairs.iter().map(|pair| pair.rewards[1] - pair.rewards[0])));
        (done.p_value, done.is_gain) = (Some(chance), chance <= self.request.alpha);
        done.diff = patch(&contents_of(&self.pool[0].workflow), &contents_of(&self.pool[finalist].workflow));
        self.pool[finalist].variant.rejection =
            (!done.is_gain).then(|| "the held-out tasks show no real gain".to_owned());
        self.job.retract(|work| work.contains(".proposal"));
        Some(())
    }

    fn act_on(&self, done: &Evolved, harness: &Harness) -> Result<Option<u64>> {
        let by = &self.job.ledger.name;
        let refinement = match (&self.request.candidate, done.finalist.filter(|_| done.is_gain)) {
            _ if self.request.dry_run => return Ok(None),
            (Candidate::Refinement(id), None) => harness.roll_back(*id, by)?,
            (Candidate::Refinement(_), _) | (_, None) => return Ok(None),
            (_, Some(finalist)) => {
                let [base, winner] = [0, finalist].map(|number| &self.pool[number]);
                let [from, to] = [base, winner].map(|member| member.variant.held_out_reward.unwrap_or_default());
                let (pairs, chance) = (done.pairs.len(), done.p_value.unwrap_or(1.0));
                let reason = format!(
                    "{} (held-out reward {from:.3} to {to:.3} in {pairs} pairs, p = {chance:.4})",
                    winner.variant.reason
                );
                let [before, after] = [base, winner].map(|member| contents_of(&member.workflow));
                harness.apply(by, &reason, &before, &after).context("cannot keep the gain")?
            }
        };
        Ok(Some(refinement.id))
    }
}
