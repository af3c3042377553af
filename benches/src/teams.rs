//! What a team's coordination costs, as the team grows.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coppice_agents::Team;
use rustix::time::{ClockId, clock_gettime};
use serde_json::Value;

use crate::gateway::Model;
use crate::node::with_peak;
use crate::results::Bench;
use crate::subject::{Subject, make_project};

const SCRIPT: &str = include_str!("teams.py");
const SLOTS: usize = 8;
/// Smaller teams are run again until they have had so many workers.
const LEAST_WORKERS: usize = 32;

#[derive(Default)]
struct Runs {
    time: Duration,
    /// Of this process, which is the one that coordinates.
    processor_time: Duration,
    events: usize,
    kibibytes: f64,
    seconds: [Vec<f64>; 3],
}

fn run(scratch: &Path, workers: usize, runs: &mut Runs) -> Result<()> {
    let (subject, model, mut team) = (Subject::empty(scratch)?, Model::of(&[SCRIPT])?, Team::default());
    (team.goal, team.workers, team.dir) = ("Make each part.".to_owned(), workers, make_project(scratch, 50)?.into());
    (team.check.command, team.check.prints_reward) = ("shopt -s nullglob; set -- part-*; echo $#".to_owned(), true);
    (team.agent.model, team.agent.upstream) = (Some("m".to_owned()), Some(model.url.clone()));
    team.agent.sandbox.env.insert("PATH".to_owned(), "/usr/bin:/bin".into());
    (team.stagger_ms, team.deadline_ms, team.controls.jobs) = (0, Some(3_600_000), Some(SLOTS));
    let processor_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (start, used) = (Instant::now(), processor_time()?);
    let (done, added) = with_peak(|| Ok(coppice_agents::team(&subject.client, &team, &|_| ())?))?;
    (runs.time, runs.processor_time) = (runs.time + start.elapsed(), runs.processor_time + (processor_time()? - used));
    runs.kibibytes = runs.kibibytes.max(added);
    runs.events +=
        std::fs::read_to_string(subject.client.home().path().join("jobs/team-1/team.jsonl"))?.lines().count();
    let (status, seen) =
        (done.status, serde_json::from_str::<Value>(&crate::run(Command::new("curl").args(["-s", &model.url]))?)?);
    ensure!(
        done.job.is_finished() && status.score.reward == workers as f64 && status.proposals.len() == workers,
        "a merge was lost"
    );
    for (all, kind) in runs.seconds.iter_mut().zip(["post", "self", "other"]) {
        let seconds: Vec<f64> = serde_json::from_value(seen[kind].clone())?;
        ensure!(seconds.len() == workers && seen["doubled"] == 0, "a message was lost or doubled");
        all.extend(seconds);
    }
    Ok(())
}

pub fn measure(bench: &mut Bench, scratch: &Path) {
    for workers in [1, 8, 128, 1024] {
        let (count, mut measured) = (LEAST_WORKERS.div_ceil(workers), None);
        for (place, work) in
            ["a post", "a message within a turn", "a message to another worker"].into_iter().enumerate()
        {
            bench.row(&format!("team/{workers} workers: {work}"), count * workers, || {
                if measured.is_none() {
                    let runs = measured.insert(Runs::default());
                    (0..count).try_for_each(|_| run(scratch, workers, runs))?;
                }
                let mut seconds = measured
                    .iter()
                    .flat_map(|runs| runs.seconds[place].clone())
                    .collect::<Vec<_>>()
                    .into_iter()
                    .cycle();
                Ok(move || seconds.next().map(Duration::from_secs_f64).context("nothing was measured"))
            });
        }
        if let Some(Runs { time, processor_time, events, kibibytes, .. }) = measured {
            let (time, each, memory) = (time / count as u32, processor_time / events as u32, kibibytes / 1024.0);
            bench.note(format!(
                "A team of {workers} took {time:.1?}, {:.0?} a worker, and {memory:.0} MiB. Its process used {each:.0?} for each of {} events.",
                time / workers as u32,
                events / count
            ));
        }
    }
}
