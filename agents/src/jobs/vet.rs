//! Scores each task untouched and after its reference solution, to tell which are sound on this machine.

use anyhow::Result;
use coppice_runtime::{Client, Error, api};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::calls::{output_given, scrap};
use crate::common::excerpts::{brief, last_words};
use crate::jobs::agent::Agent;
use crate::jobs::check::verifier::ROOT;
use crate::jobs::check::{Scratch, archive};
use crate::jobs::job::{Controls, Job, Listener, Standing, perform};
use crate::jobs::task::{Stage, Suite, Task, Tasks};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Vet {
    pub tasks: Tasks,
    /// The environment, image and permissions of its branches. The name and the folder don't count.
    pub sandbox: api::Create,
    pub controls: Controls,
}

impl Default for Vet {
    fn default() -> Self {
        Self { tasks: Tasks::default(), sandbox: Agent::default().sandbox, controls: Controls::default() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Vetted {
    pub tasks: Vec<Soundness>,
    pub job: Standing,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Soundness {
    pub task: String,
    /// The reward before any work.
    pub untouched: Option<f64>,
    /// The reward after its solution.
    pub solved: Option<f64>,
    /// None for a sound task: its solution passes, and doing nothing doesn't.
    pub fault: Option<String>,
}

/// Runs the solution in a fork of the start, and gives its step and how it ended.
fn solve<'a>(stage: &Stage<'a>, name: &str, solution: &str) -> Result<(Scratch<'a>, api::Step, String)> {
    let (job, task) = (&stage.job, stage.task);
    let fork = Scratch::fork(job, &api::Fork::new(stage.start.id.to_string(), name))?;
    if let Some(files) = task.solution_files()? {
        let command = format!("mkdir -p /solution && cd /solution && {} && chmod +x solve.sh", archive::UNPACK);
        job.prepare_as(Some(ROOT), name, "unpacking the solution", &command, archive::pack(files.path())?)?;
    }
    let mut exec = api::Exec::new(name, stage.in_dir(&format!("(\n{solution}\n)")));
    // The tests are run after an agent's time is up too, and need its servers.
    (exec.timeout_ms, exec.spares_children) = (job.budget.time_ms, true);
    let (executed, output) = output_given(job.client, &exec, Vec::new())?;
    anyhow::ensure!(!executed.was_interrupted, "the solution was interrupted");
    let ending = match executed.status {
        0 => String::new(),
        status => format!(
            ", ended with status {status} after {:?},",
            brief(last_words(&output).lines().next_back().unwrap_or_default(), 200)
        ),
    };
    Ok((fork, executed.step, ending))
}

fn try_out(job: &Job, suite: &Suite, task: &Task, agent: &Agent) -> Result<Soundness> {
    let mut found = Soundness { task: task.name.clone(), ..Soundness::default() };
    let Some(solution) = &task.solution else {
        return Ok(Soundness { fault: Some("it has no solution".to_owned()), ..found });
    };
    let stage = suite.stage(job, task, agent, None)?;
    let name = |part: &str| job.branch(format!("{}.{part}", task.name));
    let scores = solve(&stage, &name("solved"), solution).and_then(|(_fork, step, ending)| {
        let solved = stage.judge.probe(&stage.job, &name("solved"), &step)?;
        // With the solution judged, a check that can't judge this is one that it doesn't pass.
        Ok((solved, stage.judge.score(&stage.job, &name("untouched"), &stage.start), ending))
    });
    job.call_regardless(&scrap(&stage.name));
    job.ledger.forget(&stage.name);
    let (solved, untouched, ending) = scores?;
    (found.solved, found.untouched) = (Some(solved.reward), untouched.as_ref().ok().map(|score| score.reward));
    found.fault = match untouched {
        _ if !solved.passed => {
            // Its last line is the reward, so the one before says more.
            let before = solved.output.lines().nth_back(1).map(|line| format!(" and {:?}", brief(line, 300)));
            Some(format!(
                "its solution{ending} doesn't pass: the check {}{}",
                solved.ending(),
                before.unwrap_or_default()
            ))
        }
        Ok(untouched) => untouched.passed.then(|| "it passes untouched".to_owned()),
        Err(error) => Some(format!("untouched, it has no reward: {error:#}")),
    };
    Ok(found)
}

/// Tells which tasks are sound here, with no model and no agent.
pub fn vet(client: &Client, Vet { tasks, sandbox, controls }: &Vet, listener: Listener) -> Result<Vetted, Error> {
    let (suite, agent) = (Suite::load_what_fits(tasks)?, Agent { sandbox: sandbox.clone(), ..Agent::default() });
    let identity = json!({ "tasks": suite.identity, "sandbox": [sandbox.env, sandbox.permissions, sandbox.image] });
    let unfit =
        |task: &str, fault: String| Soundness { task: task.to_owned(), fault: Some(fault), ..Soundness::default() };
    let (mut tasks, job) = perform((client, listener), ("vet", identity), controls, |job| {
        job.begin("tasks", Some(suite.tasks.len()));
        let one = |task: &Task| {
            let tried = || job.with_retries(|| try_out(job, &suite, task, &agent));
            let key = job.branch(format!("{}.soundness", task.name));
            // A task that can't run is a finding, and no failure of the job's.
            let found = job.piece((&key, 0), || match tried() {
                Err(error) if !client.is_cancelled() => Ok(unfit(&task.name, error.message)),
                found => Ok(found?),
            });
            job.advance(1);
            found
        };
        Ok(Vec::from_iter(job.each(&suite.tasks, one).into_iter().flatten()))
    })?;
    tasks.extend(suite.unfit.iter().map(|(task, cause)| unfit(task, cause.clone())));
    tasks.sort_by(|a, b| a.task.cmp(&b.task));
    Ok(Vetted { tasks, job })
}
