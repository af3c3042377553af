//! Tree rollouts and counterfactual replay, against starting each run from step 0.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coppice_agents::{Agent, Optimize, RolledOut, Rollout, Task, Tasks};
use serde_json::{Value, json};

use crate::gateway::Model;
use crate::llama;
use crate::results::{Bench, rest};
use crate::subject::{Subject, make_project};

const SCRIPT: &str = include_str!("meta.py");
const TURNS: usize = 20;
const ROOTS: usize = 4;
const SIBLINGS: usize = 4;
const RUNS: usize = ROOTS * (1 + SIBLINGS);
const CHECK: &str = "tail -n 1 notes | grep -q 1";
const SAMPLES: usize = 10;

pub fn program(turns: usize) -> [String; 5] {
    ["/usr/bin/python3", "-c", SCRIPT, "agent", &turns.to_string()].map(str::to_owned)
}

pub struct Lab {
    pub subject: Subject,
    project: PathBuf,
    folder: tempfile::TempDir,
    upstream: String,
}

impl Lab {
    fn start(scratch: &Path, upstream: &str) -> Result<Self> {
        let folder = tempfile::tempdir_in(scratch)?;
        let project = make_project(folder.path(), 50)?;
        std::fs::write(project.join("setting"), "wrong\n")?;
        Ok(Self { subject: Subject::start(scratch, &project, ":")?, project, folder, upstream: upstream.to_owned() })
    }

    fn agent(&self, turns: usize) -> Agent {
        let mut agent = Agent::default();
        (agent.program, agent.upstream) = (program(turns).map(Into::into).into(), Some(self.upstream.clone()));
        agent.sandbox.env.insert("PATH".to_owned(), "/usr/bin:/bin".into());
        agent
    }

    fn task(&self, check: &str) -> Task {
        let mut task = Task::default();
        (task.dir, task.check.command) = (self.project.clone().into(), check.to_owned());
        task
    }

    pub fn request(&self, turns: usize, (roots, siblings): (usize, usize), jobs: usize) -> Rollout {
        let mut request = Rollout::default();
        (request.tasks, request.agent) = (Tasks::List(vec![self.task(CHECK)]), self.agent(turns));
        (request.roots, request.siblings, request.seed, request.controls.jobs) = (roots, siblings, Some(1), Some(jobs));
        request.out = Some(self.folder.path().join("rows").into());
        request
    }

    pub fn roll_out(&self, request: &Rollout) -> Result<(RolledOut, Duration)> {
        rest();
        let start = Instant::now();
        let done = coppice_agents::rollout(&self.subject.client, request, &|_| ())?;
        ensure!(
            done.job.is_finished() && done.roots + done.siblings == request.roots * (1 + request.siblings),
            "it gave {done:?}"
        );
        Ok((done, start.elapsed()))
    }

    /// What the agents, their model and the checks of a tree take by themselves, on the host and one after another.
    fn bare(&self, done: &RolledOut) -> Result<Duration> {
        let (start, run) = (Instant::now(), |words: &[String]| {
            crate::run(
                Command::new(&words[0])
                    .args(&words[1..])
                    .env("OPENAI_BASE_URL", &self.upstream)
                    .current_dir(&self.project),
            )
        });
        // Only a root starts a process, so here the roots take all of the turns, in conversations that are a little longer.
        (0..ROOTS).try_for_each(|root| run(&program((done.turns + root) / ROOTS)).map(drop))?;
        (0..RUNS).try_for_each(|_| run(&["bash".to_owned(), "-c".to_owned(), format!("{CHECK}; :")]).map(drop))?;
        let time = start.elapsed();
        Ok(std::fs::remove_file(self.project.join("notes")).map(|()| time)?)
    }

    fn optimize(&self, full_reruns: bool) -> Result<coppice_agents::Savings> {
        let mut request = Optimize::default();
        (request.tasks, request.agent) = (Tasks::List(vec![self.task("grep right notes"); 4]), self.agent(TURNS));
        (request.workflow, request.full_reruns, request.meta.model) =
            (self.project.join("setting").into(), full_reruns, Some("m".to_owned()));
        let done = coppice_agents::optimize(&self.subject.client, &request, &|_| ())?;
        ensure!(done.job.is_finished() && done.variants[done.winner].mean_reward == Some(1.0), "it gave {done:?}");
        Ok(done.savings)
    }
}

pub fn scripted(scratch: &Path, seconds: &str) -> Result<(Lab, Model)> {
    let model = Model::of(&[SCRIPT, "model", seconds])?;
    Ok((Lab::start(scratch, &model.url)?, model))
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    let notes = RefCell::new(std::collections::BTreeMap::new());
    let note = |row: &str, text: String| notes.borrow_mut().insert(row.to_owned(), text);
    for (manner, keep) in [("", false), (", with --keep", true)] {
        bench.row(&format!("rollout/coppice's share of each turn{manner}"), SAMPLES, || {
            let parts = scripted(scratch, "0")?;
            Ok(move || {
                let (lab, _) = &parts;
                let mut request = lab.request(TURNS, (ROOTS, SIBLINGS), 1);
                request.keep = keep;
                let (done, time) = lab.roll_out(&request)?;
                Ok(time.saturating_sub(lab.bare(&done)?) / done.turns as u32)
            })
        });
    }
    for (model, seconds) in [("an instant model", "0"), ("a model of 100 ms", "0.1")] {
        let rows = [("tree", (ROOTS, SIBLINGS)), ("each run from step 0", (RUNS, 0))].map(|(manner, shape)| {
            let row = format!("rollout/{manner}, with {model}");
            bench.row(&row, SAMPLES, || {
                let (parts, row) = (scripted(scratch, seconds)?, &row);
                Ok(move || {
                    let (lab, _) = &parts;
                    let (done, time) = lab.roll_out(&lab.request(TURNS, shape, 8))?;
                    note(row, format!("{} model calls", done.job.cost.calls));
                    Ok(time)
                })
            });
            row
        });
        bench.ratio(&rows[1], &rows[0]);
    }
    let rows = [("replayed", false), ("in full", true)].map(|(manner, full_reruns)| {
        let row = format!("optimize/an edit's four runs, {manner}");
        bench.row(&row, SAMPLES, || {
            let (parts, row) = (scripted(scratch, "0.1")?, &row);
            Ok(move || {
                let (lab, _) = &parts;
                let saved = lab.optimize(full_reruns)?;
                note(
                    row,
                    format!(
                        "{} model calls, and an estimate of {} ms for full reruns",
                        saved.calls, saved.full_time_ms
                    ),
                );
                Ok(Duration::from_millis(saved.time_ms))
            })
        });
        row
    });
    bench.ratio(&rows[1], &rows[0]);
    match llama::model() {
        Ok(model) => bench.row("rollout/tree on llama-server", SAMPLES, || {
            let server = llama::Server::start(&model, &[])?;
            let lab = Lab::start(scratch, &server.1)?;
            Ok(move || {
                real_tree(&lab, &server)
                    .map(|(time, text)| note("rollout/tree on llama-server", text).map_or(time, |_| time))
            })
        }),
        Err(reason) => bench.note(format!("No rollout was run on a real model: {reason}.")),
    }
    notes.into_inner().into_iter().for_each(|(row, text)| bench.note(format!("{row}: {text}.")));
}

/// Fails unless the tokens of each turn, as the server spells them, are what its agent was answered.
fn real_tree(lab: &Lab, server: &llama::Server) -> Result<(Duration, String)> {
    let mut request = lab.request(3, (2, 2), 1);
    request.agent.settings.insert("max_tokens".to_owned(), 8.into());
    let (done, time) = lab.roll_out(&request)?;
    for line in std::fs::read_to_string(lab.folder.path().join("rows"))?.lines() {
        let row: Value = serde_json::from_str(line)?;
        let calls =
            lab.subject.client.call(&coppice_runtime::api::Transcript::new(row["rev"].as_str().unwrap_or_default()))?;
        for turn in row["turns"].as_array().context("a row has no turns")? {
            let ([start, end], ids): ([usize; 2], Vec<u32>) =
                serde_json::from_value(json!([turn["span"], row["completion_ids"]]))?;
            let (url, body) = (format!("{}/detokenize", server.1), json!({ "tokens": ids[start..end] }).to_string());
            let spelled: Value =
                serde_json::from_str(&crate::run(Command::new("curl").args(["-sf", &url, "-d", &body]))?)?;
            let answer = calls.iter().find(|call| turn["step"] == call.step).and_then(|call| call.response.as_ref());
            let (spelled, said) =
                (spelled["content"].as_str().unwrap_or_default(), &answer.context("a turn has no call")?.text);
            ensure!(
                spelled.trim_end_matches("<|im_end|>").trim() == said.trim(),
                "the tokens spell {spelled:?}, for {said:?}"
            );
        }
    }
    let RolledOut { rows, turns, turns_left_out, job, .. } = done;
    Ok((
        time,
        format!(
            "{turns} turns in {rows} rows, {turns_left_out} left out, {:.0}% of the prompts cached",
            100.0 * job.cost.usage.hit_rate()
        ),
    ))
}
