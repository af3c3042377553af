//! One session on one task with one harness, from a fork that every other on that task has too.

use anyhow::Result;
use coppice_runtime::{Id, api};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::common::calls::scrap;
use crate::common::cost::Cost;
use crate::jobs::episode::{Ending, milliseconds};
use crate::jobs::job::{Job, Retried};
use crate::jobs::optimize::Trace;
use crate::jobs::session_run::{self, remove};
use crate::jobs::task::Stage;
use crate::session::harness::{Contents, Harness};
use crate::session::{Instruction, OpenSession, Setup};

pub struct TrialBase<'a> {
    pub stage: &'a Stage<'a>,
    /// The task's start with a kernel, and a conversation that has yet to hear of any harness.
    pub ready: Id,
    setup: &'a Setup,
}

/// A session that has ended, and is yet to be scored.
#[derive(Serialize, Deserialize)]
struct Played {
    rev: Id,
    ending: Ending,
    cost: Cost,
    time_ms: u64,
}

fn open(job: &Job, name: &str, (stage, from): (&Stage, Id), setup: Setup) -> Result<()> {
    let mut open = OpenSession { from: Some(from.to_string()), setup, ..OpenSession::default() };
    (open.branch.name, open.branch.permissions.hidden) = (name.to_owned(), stage.hidden.clone());
    session_run::open(job, &open)
}

impl<'a> TrialBase<'a> {
    pub fn prepare(stage: &'a Stage<'a>, setup: &'a Setup) -> Result<Self> {
        let (job, name) = (&stage.job, Self::name(stage));
        let ready = job.once(&name, || {
            let harness = Some(job.ledger.folder.join("no-harness").into());
            open(job, &name, (stage, stage.start.id), Setup { harness, ..setup.clone() })?;
            Ok(job.call(&api::Pause::new(&name))?.id)
        })?;
        Ok(Self { stage, ready, setup })
    }

    fn name(stage: &Stage) -> String {
        stage.job.branch(format!("{}.ready", stage.task.name))
    }

    pub fn clear(&self) {
        [&Self::name(self.stage), &self.stage.name]
            .iter()
            .for_each(|name| self.stage.job.call_regardless(&scrap(*name)));
    }

    /// Runs one session with this harness, and scores it. None if it has no result.
    pub fn play(&self, (variant, repeat): (usize, usize), harness: &Contents) -> Option<Trace> {
        let job = &self.stage.job;
        let name = job.branch(format!("{}.v{variant}.{repeat}", self.stage.task.name));
        let trace = job.piece((&name, 0), || {
            // If the check fails, the session stays, and only the check is tried again.
            let key = format!("{name}.played");
            if job.ledger.get::<Played>(&key).is_some_and(|played| job.tip(&played.rev.to_string()).is_err()) {
                job.ledger.forget(&key);
            }
            let Played { rev, ending, cost, time_ms } =
                job.once(&key, || self.attempt(&name, harness).inspect_err(|_| remove(job, &name)))?;
            let mut score = self.stage.judge.score(job, &name, &job.tip(&rev.to_string())?)?;
            // The proposer writes what the agent reads, and a check's output may give its answers away.
            score.output.clear();
            remove(job, &name);
            Ok(Trace { rev, ending, score, cost, time_ms, details: Default::default() })
        });
        job.advance(1);
        trace
    }

    fn attempt(&self, name: &str, contents: &Contents) -> Result<Played> {
        let (job, began, key) = (&self.stage.job, Timestamp::now(), format!("{name}.began"));
        if job.ledger.get::<Timestamp>(&key).is_some() {
            job.count_retry(Retried::Run, name)?;
        }
        job.ledger.put(&key, &began)?;
        // What the agent writes to its harness reaches no other run.
        let folder = tempfile::tempdir_in(&job.ledger.folder)?;
        if *contents != Contents::default() {
            Harness::at(folder.path()).change(&job.ledger.name, "The harness on trial", |_| Ok(contents.clone()))?;
        }
        open(
            job,
            name,
            (self.stage, self.ready),
            Setup { harness: Some(folder.path().into()), limits: job.budget, ..self.setup.clone() },
        )?;
        Instruction::Say { text: self.stage.task.prompt.clone() }.give(job.client, name)?;
        let ended = session_run::settle(job, name)?;
        job.spend(ended.cost)?;
        let (ending, tip) = (session_run::ending_of(job, &ended)?, job.tip(name)?);
        Ok(Played { rev: tip.id, ending, cost: ended.cost, time_ms: milliseconds(began, tip.commit.time) })
    }
}
