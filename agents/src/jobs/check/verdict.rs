//! Turns runs of a check into a score. Where the check can't judge a step, it is tried on another to learn whose fault that is.

use anyhow::{Context, Result, anyhow, bail};
use coppice_runtime::api::{self, Step};
use coppice_runtime::{Event, Id};
use serde::{Deserialize, Serialize};

use super::lacking_users::UserLacking;
use super::{CANNOT_JUDGE, Judge, Score};
use crate::common::excerpts::last_words;
use crate::jobs::job::{Job, Retried};

/// The step on which the check has got furthest. It is the likeliest to need all that the check depends on.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Reference {
    id: Id,
    has_succeeded: bool,
    reward: f64,
}

impl Score {
    pub(crate) fn is_unjudged(&self) -> bool {
        self.status == CANNOT_JUDGE
    }
}

impl Judge<'_> {
    fn reference_key(&self, job: &Job) -> String {
        format!("{}.reference-{}", self.base, Id::of(job.node_name().as_bytes()).short())
    }

    fn note_judged(&self, job: &Job, id: Id, score: &Score) -> Result<()> {
        let (_one_at_a_time, key) = (self.doubts.lock(), self.reference_key(job));
        let new = Reference { id, has_succeeded: score.status == 0, reward: score.reward };
        let rank = |reference: Reference| (reference.has_succeeded, reference.reward);
        if job.ledger.get(&key).is_none_or(|old| rank(new) > rank(old)) { job.ledger.put(&key, &new) } else { Ok(()) }
    }

    /// Fails unless the check can judge work that has no part in the failure of `step`.
    pub fn control(&self, job: &Job, name: &str, step: Id) -> Result<()> {
        let reference = job.ledger.get::<Reference>(&self.reference_key(job)).filter(|reference| reference.id != step);
        // A collection may have taken it.
        let reference = reference.and_then(|it| Some((job.tip(&it.id.to_string()).ok()?, it.has_succeeded)));
        let run = |step: &Step| match self.run(job, name, step, true) {
            // The check ran to its end, which is all that a control asks.
            Err(error) if error.is::<UserLacking>() => Ok(()),
            score => score.map(drop),
        };
        let untouched = || {
            let start = self.steps[0];
            anyhow::ensure!(start != step, "the task is untouched");
            self.prepare(job, &start.to_string())?;
            run(&job.tip(&start.to_string())?).map_err(|_| anyhow!("it can't judge the untouched task either"))
        };
        match reference {
            Some((step, true)) => run(&step).map_err(|_| anyhow!("it now fails on a run that it had judged, too")),
            Some((step, false)) => untouched().or_else(|error| run(&step).map_err(|_| error)),
            None => untouched().inspect_err(|_| *self.doubts.lock() = true),
        }
    }

    /// Whether some step was given up on while the check had judged none, and it has judged one since. It is true once.
    pub fn has_new_evidence(&self, job: &Job) -> bool {
        let has_reference = |node| job.ledger.get::<Reference>(&self.reference_key(&job.at(node))).is_some();
        (0..job.node_count()).any(has_reference) && std::mem::take(&mut *self.doubts.lock())
    }

    /// Runs the check, and counts that as a retry if it has failed on this step before. The inner error is the check's.
    fn attempt(&self, job: &Job, name: &str, step: &Step, may_lack_processes: bool) -> Result<Result<Score>> {
        let has_failed = format!("unjudged-{}", step.id.short());
        if job.ledger.get::<bool>(&has_failed).is_some() {
            job.count_retry(Retried::Check, &step.id.to_string())?;
        }
        let score = match self.run(job, name, step, may_lack_processes) {
            Err(error) if error.is::<UserLacking>() => return Err(error),
            score => score,
        };
        match &score {
            Ok(score) => self.note_judged(job, step.id, score)?,
            Err(_) => job.ledger.put(&has_failed, &true)?,
        }
        Ok(score)
    }

    fn verdict(&self, job: &Job, name: &str, step: &Step) -> Result<Score> {
        let run = || self.attempt(job, name, step, true);
        let cause = match run()? {
            Ok(score) => return Ok(score),
            Err(cause) => cause,
        };
        job.back_off(1)?;
        let daemon = job.daemon_start()?;
        if let Err(evidence) = self.control(job, name, step.id) {
            bail!("{cause:#} ({evidence:#})");
        }
        run()?
            .or_else(|cause| if job.daemon_start()? == daemon { self.unjudged(job, step, &cause) } else { Err(cause) })
    }

    /// The score of work that kept itself from being judged.
    fn unjudged(&self, job: &Job, step: &Step, cause: &anyhow::Error) -> Result<Score> {
        self.check_users(job, step, &[], false)?;
        let output = last_words(format!("{cause:#}").as_bytes());
        Ok(Score { reward: self.check.least_reward(), status: CANNOT_JUDGE, output, ..Score::default() })
    }

    fn note(&self, job: &Job, step: &Step, score: Score) -> Result<Score> {
        let (by, check) = (self.job.ledger.name.clone(), self.check.command.clone());
        let Score { reward, parts, status, output, restored, .. } = score.clone();
        let scored =
            Event::Scored { by, check, task: self.task.clone(), reward, parts, status: Some(status), output, restored };
        job.call(&api::Note::new(step.id.to_string(), scored)).context("cannot note the reward")?;
        job.count_check(&score);
        Ok(score)
    }

    /// Scores a step on the node that has it, and notes the reward on it. The check's forks are named after `name`.
    ///
    /// A step that the check can't judge, twice and while it can judge other work, has its least reward.
    pub fn score(&self, job: &Job, name: &str, step: &Step) -> Result<Score> {
        self.note(job, step, self.verdict(job, name, step)?)
    }

    /// The reward of a run whose sandbox was killed or whose work could not be stored, and whose last step this is.
    pub fn score_unstored(&self, job: &Job, step: &Step, cause: &anyhow::Error) -> Result<Score> {
        self.note(job, step, self.unjudged(job, step, cause)?)
    }

    /// The check's word on a step, which is no reward. It fails if the check can't judge.
    pub fn probe(&self, job: &Job, name: &str, step: &Step) -> Result<Score> {
        self.attempt(job, name, step, false)?.inspect(|score| job.count_check(score))
    }
}
