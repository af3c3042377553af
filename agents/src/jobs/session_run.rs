//! One run of the built-in agent, from its start or a fork to its reward.

use anyhow::{Context, Result, bail};
use coppice_runtime::model::Budget;
use coppice_runtime::{ErrorKind, api};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::common::calls::scrap;
use crate::common::cost::Cost;
use crate::jobs::episode::{Cleanup, Ending, Episode, Outcome, Ran, milliseconds};
use crate::jobs::job::{Job, Retried};
use crate::session::{Cause, Follow, Instruct, Instruction, OpenSession, Session, Setup, ping_model};

/// In the ledger while a session is under way.
#[derive(Serialize, Deserialize)]
struct Begun {
    time: Timestamp,
    /// What the job has counted of its cost.
    paid: Cost,
    /// What it was first given.
    limits: Budget,
}

/// Discards a branch, with its sub-agents if it is a session's.
pub fn remove(job: &Job, name: &str) {
    job.call_regardless(&Instruct::new(name, Instruction::Remove));
    job.call_regardless(&scrap(name));
}

/// Counts what a run of the built-in agent has cost since it was last paid for, if one of that name is under way.
pub fn pay_for_unfinished(job: &Job, name: &str) -> Result<()> {
    let Some(begun) = job.ledger.get::<Begun>(&format!("{name}.began")) else { return Ok(()) };
    match Instruction::Suspend.give(job.client, name) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(()),
        session => job.spend(session?.cost.since(&begun.paid)),
    }
}

/// Starts a session, in place of any that an earlier try left.
pub fn open(job: &Job, request: &OpenSession) -> Result<()> {
    if let Err(error) = job.call(request) {
        anyhow::ensure!(error.kind == ErrorKind::Conflict, error);
        remove(job, &request.branch.name);
        job.call(request)?;
    }
    Ok(())
}

/// Waits until a session has nothing left to do. If the job is interrupted, the session is suspended.
pub fn settle(job: &Job, name: &str) -> Result<Session> {
    let followed = Follow::until_settled(name).call(job.client, |_| Ok(()));
    if job.client.is_cancelled() {
        job.call_regardless(&Instruct::new(name, Instruction::Suspend));
    }
    followed?;
    // A heartbeat might wake it again.
    Ok(Instruction::Heartbeat { every_ms: None, text: String::new() }.give(job.client, name)?)
}

/// Fails if the way that a settled session has stopped says nothing of its policy.
pub fn ending_of(job: &Job, session: &Session) -> Result<Ending> {
    match session.stop.clone() {
        None => Ok(Ending::Exited { status: 0 }),
        Some(stop) if stop.cause == Cause::Limit => Ok(Ending::Stopped { reason: stop.reason }),
        // The session has tried its request again already. If the server answers another, it brought this on itself.
        Some(stop) if stop.cause == Cause::Failure && session.cost.calls > 0 => {
            let pong = ping_model(job.client, &session.setup).map_err(|error| anyhow::anyhow!("{error:#}"));
            let pong =
                pong.with_context(|| format!("its session stopped: {stop}; the server fails a test request too"))?;
            job.spend(Cost::of_call(pong.usage.unwrap_or_default()))?;
            Ok(Ending::Stopped { reason: stop.reason })
        }
        Some(stop) => bail!("its session stopped: {stop}"),
    }
}

/// What is left of a budget. A run that has spent all of it may ask no more.
pub fn left_of(budget: Budget, cost: Cost, time_ms: u64) -> Budget {
    let less = |most: Option<u64>, spent: u64| most.map(|most| most.saturating_sub(spent));
    Budget::new(
        less(budget.steps, cost.calls),
        less(budget.tokens, cost.usage.total_tokens()),
        less(budget.time_ms, time_ms),
    )
}

impl Episode<'_> {
    /// The same as [`Episode::play`], for the session that `describe` gives. It is told `say`, or else just goes on.
    pub fn play_session<T: Serialize + DeserializeOwned>(
        &self,
        describe: impl Fn(&Job) -> Result<OpenSession>,
        say: Option<&str>,
        read: impl Fn(Ran) -> Result<T>,
    ) -> Option<Outcome<T>> {
        let (job, name, key) = (self.job, &self.name, format!("{}.began", self.name));
        let wish = || self.wish(job.ledger.get::<Begun>(&key).is_some());
        let outcome = job.piece_on_a_node((name, self.rank), wish, |job| {
            let mut request = describe(job)?;
            request.branch.name.clone_from(name);
            let mut begun = match self.adopt_session(job, &key, &request.setup)? {
                Some(begun) => begun,
                None => self.start_session(job, &key, &request, say)?,
            };
            let session = settle(job, name)?;
            job.spend(session.cost.since(&begun.paid))?;
            begun.paid = session.cost;
            job.ledger.put(&key, &begun)?;
            let (ending, log) = (ending_of(job, &session)?, job.call(&api::Log::new(name))?);
            let details = read(Ran { job, log: &log, began: begun.time, is_cut_short: false })?;
            let tip = &log[log.len() - 1];
            let score = self.judge.score(job, name, tip)?;
            if self.comes_home {
                job.note_step(tip.id, None);
                job.send_home(name, tip.id)?;
            }
            let time_ms = milliseconds(begun.time, tip.commit.time);
            Ok(Outcome { rev: tip.id, ending, score, cost: session.cost, time_ms, details })
        });
        if outcome.is_some() && job.ledger.get::<Begun>(&key).is_some() {
            match (job.node_of(name), self.afterwards) {
                (Some(node), Cleanup::Discard) => remove(&node, name),
                (Some(node), Cleanup::Pause) => node.call_regardless(&api::Pause::new(name)),
                _ => {}
            }
            job.ledger.forget(&key);
        }
        job.advance(1);
        outcome
    }

    fn start_session(&self, job: &Job, key: &str, request: &OpenSession, say: Option<&str>) -> Result<Begun> {
        let begun = Begun { time: Timestamp::now(), paid: Cost::default(), limits: request.setup.limits };
        job.note_node_of(&self.name)?;
        open(job, request)?;
        let instruction = say.map_or(Instruction::Resume, |text| Instruction::Say { text: text.to_owned() });
        instruction.give(job.client, &self.name)?;
        job.ledger.put(key, &begun).map(|()| begun)
    }

    /// Takes over the session of an earlier try, if that is there. It keeps what its policy had chosen.
    fn adopt_session(&self, job: &Job, key: &str, setup: &Setup) -> Result<Option<Begun>> {
        let is_here = job.node_of(&self.name).is_some_and(|earlier| earlier.node == job.node);
        let Some(begun) = job.ledger.get::<Begun>(key).filter(|_| is_here) else { return Ok(None) };
        let session = match Instruction::Suspend.give(job.client, &self.name) {
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(None),
            session => session?,
        };
        let has_failed = session.stop.as_ref().is_some_and(|stop| stop.cause != Cause::Limit);
        if has_failed {
            job.count_retry(Retried::Run, &self.name)?;
        }
        if has_failed || session.has_work {
            // Its limits count afresh when it is told to go on.
            let mut change = OpenSession::default();
            change.branch.name.clone_from(&self.name);
            change.setup = Setup { limits: left_of(begun.limits, session.cost, 0), ..setup.clone() };
            job.call(&change)?;
            Instruction::Resume.give(job.client, &self.name)?;
        }
        Ok(Some(begun))
    }
}
