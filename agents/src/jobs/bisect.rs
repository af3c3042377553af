//! Finds the step at which a check began to fail.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use coppice_runtime::api::Step;
use coppice_runtime::{Action, Client, Error, ErrorKind, Event, api};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::jobs::check::{Check, Judge, Score, Sees};
use crate::jobs::job::{Controls, Job, Listener, Standing, perform};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Bisect {
    /// A step at which the check fails.
    pub rev: String,
    /// An earlier one at which it passes. By default step 0, or else the latest that does.
    pub good: Option<u64>,
    pub check: Check,
    /// Here `jobs` is by default 1, since a check often takes the whole machine.
    pub controls: Controls,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Probe {
    pub step: u64,
    #[serde(flatten)]
    pub score: Score,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Bisected {
    /// The first step that is known to fail.
    pub first_bad: Step,
    /// The last that is known to pass. Any in between could not be judged.
    pub last_good: u64,
    pub probes: Vec<Probe>,
    pub job: Standing,
}

struct Search<'a> {
    job: &'a Job<'a>,
    judge: Judge<'a>,
    /// Steps in a row that the check can't tell apart.
    stretches: Vec<&'a [Step]>,
    /// By the stretch's place. None for one that could not be judged.
    scores: BTreeMap<usize, Option<Score>>,
}

/// Finds the step at which a check began to fail.
pub fn bisect(client: &Client, request: &Bisect, listener: Listener) -> Result<Bisected, Error> {
    crate::jobs::job::check_alone(&request.controls, "bisect")?;
    let Bisect { rev, good, check, controls } = request;
    let (check_identity, log) = (check.identity()?, client.call(&api::Log::new(rev))?);
    let last = &log[log.len() - 1];
    if let Some(good) = good.filter(|good| *good >= last.commit.step) {
        return Err(Error::invalid(format!(
            "the good step, {good}, isn't before {rev}, which is step {}",
            last.commit.step
        )));
    }
    let identity = json!({ "step": last.id, "good step": good, "check": check_identity });
    let controls = Controls { jobs: controls.jobs.or(Some(1)), ..controls.clone() };
    let (found, job) = perform((client, listener), ("bisect", identity), &controls, |job| {
        let is_same = |a: &Step, b: &Step| a.commit.files == b.commit.files && check.sees != Sees::Processes;
        let stretches = log[good.unwrap_or(0) as usize..].chunk_by(is_same).collect();
        let mut search = Search {
            job,
            judge: Judge::new(
                job,
                (check, None),
                job.branch("judge"),
                (rev, log[log.len() - 1].id),
                &log[0],
                Vec::new(),
            )?
            .for_diagnosis(),
            stretches,
            scores: BTreeMap::new(),
        };
        job.begin("checks", None);
        // Where all is judged and there is no such step, there is nothing to go on with.
        Ok(search.run(request).map(|(good, bad)| {
            let probe = |(place, score): (&usize, &Option<Score>)| {
                Some(Probe { step: search.stretches[*place][0].commit.step, score: score.clone()? })
            };
            let (first_bad, last_good) =
                (search.stretches[bad][0].clone(), search.stretches[good].last().map_or(0, |step| step.commit.step));
            (first_bad, last_good, search.scores.iter().filter_map(probe).collect())
        }))
    })?;
    let (first_bad, last_good, probes): (Step, _, _) = found?;
    let action = Action::Blame { check: check.command.clone() };
    let blame = Event::Decided { by: "bisect".to_owned(), about: last.commit.branch.clone(), action };
    // Where checks gave no verdict, an earlier step may be the culprit.
    if last_good + 1 == first_bad.commit.step && !first_bad.notes.contains(&blame) {
        client.call(&api::Note::new(first_bad.id.to_string(), blame))?;
    }
    Ok(Bisected { first_bad, last_good, probes, job })
}

impl Search<'_> {
    fn probe(&mut self, places: &[usize]) {
        let scores = self.job.each(places, |place| {
            let step = &self.stretches[*place][0];
            let name = self.job.branch(step.commit.step);
            let score = self.job.piece((&name, 0), || self.judge.probe(self.job, &name, step));
            self.job.advance(1);
            score
        });
        self.scores.extend(places.iter().copied().zip(scores));
    }

    fn passes(&self, place: usize) -> Option<bool> {
        Some(self.scores.get(&place)?.as_ref()?.passed)
    }

    fn untried(&self, places: std::ops::Range<usize>) -> Vec<usize> {
        places.filter(|place| !self.scores.contains_key(place) && !self.job.is_stopped()).collect()
    }

    /// A stretch that passes, and the next that is known to fail.
    fn run(&mut self, Bisect { rev, good: named, .. }: &Bisect) -> Result<(usize, usize)> {
        let (last, conflict) = (self.stretches.len() - 1, |message| Error::new(ErrorKind::Conflict, message));
        self.probe(&[0, last][usize::from(last == 0)..]);
        match (self.passes(last), named) {
            (None, _) => bail!("the check has no result for {rev}"),
            (Some(true), _) => bail!(conflict(format!("the check passes at {rev}"))),
            (_, Some(good)) if self.passes(0) == Some(false) => {
                bail!(conflict(format!("the check fails at step {good} too")))
            }
            _ => {}
        }
        // A check that fails at the start, as a task's does, may have passed anywhere on the way.
        let mut good = loop {
            if let Some(good) = (0..last).rfind(|place| self.passes(*place) == Some(true)) {
                break good;
            }
            let untried = self.untried(0..last);
            if untried.is_empty() {
                let from = named.map(|good| format!(" from {good} on")).unwrap_or_default();
                if self.scores.values().flatten().count() <= last {
                    bail!(
                        "the check fails at each step of {rev}{from} that it could judge, and it could not judge them all"
                    );
                }
                let hint =
                    "if it needs more than the project's files, pass --check-sees files or --check-sees processes";
                bail!(conflict(format!("the check passes at no step of {rev}")).hint(hint));
            }
            self.probe(&untried[untried.len().saturating_sub(self.job.width)..]);
        };
        loop {
            let bad = (good..last).find(|place| self.passes(*place) == Some(false)).unwrap_or(last);
            good = (good..bad).rfind(|place| self.passes(*place) == Some(true)).unwrap_or(good);
            let untried = self.untried(good..bad);
            if untried.is_empty() {
                // A step that can't be judged matters only where it hides the answer.
                self.job.retract(|_| good + 1 == bad);
                return Ok((good, bad));
            }
            let count = self.job.width.min(untried.len());
            self.probe(&Vec::from_iter((1..=count).map(|part| untried[part * untried.len() / (count + 1)])));
        }
    }
}
