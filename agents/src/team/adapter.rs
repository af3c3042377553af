//! The little that differs between a session of the built-in agent and a recorded program.
//!
//! A session is one conversation, whose inbox drops what it has had. A program is run once for each turn, on the files
//! of its last run, and what it is told goes in through the gateway.

use anyhow::Result;
use coppice_runtime::api::Update;
use coppice_runtime::model::Order;
use coppice_runtime::{Error, ErrorKind, Event, api};

use super::state::{Delivery, name_of};
use super::{TOOLS_FOLDER, TeamContext};
use crate::common::calls::branch_named;
use crate::common::cost::{Cost, responses};
use crate::jobs::blame::Diagnosis;
use crate::jobs::episode::{await_ending, own, resume};
use crate::jobs::job::Job;
use crate::session::{Cause, Follow, Instruct, Instruction, OpenSession, Session, Setup};

/// How a turn went.
#[derive(Default)]
pub struct Ending {
    /// No fault of the worker's, such as that its model couldn't be reached.
    pub failure: Option<anyhow::Error>,
    /// All that its branch has cost.
    pub cost: Cost,
}

pub fn mark_of(delivery: &Delivery) -> String {
    format!("[team, delivery {}]", delivery.number)
}

pub struct Adapter<'a> {
    pub team: &'a TeamContext<'a>,
    /// The job, on the worker's node.
    pub job: &'a Job<'a>,
    pub worker: usize,
    pub branch: String,
    /// The branch of its last turn, unless it is to start afresh.
    pub earlier: Option<String>,
}

impl TeamContext<'_> {
    pub(super) fn branch_of(&self, worker: usize, turn: u64) -> String {
        let name = name_of(worker);
        self.job.branch(if self.request.is_built_in() { name } else { format!("{name}-{turn}") })
    }

    /// The prompt, which is the same for every worker so that they share its cache.
    fn prompt(&self) -> String {
        let request = self.request;
        let protected = Vec::from_iter(request.protected.iter().map(|path| path.display().to_string())).join(", ");
        let protected =
            Some(protected).filter(|paths| !paths.is_empty()).map(|paths| format!("\nNo proposal may change: {paths}"));
        let (steps, goal) = (request.prompt.as_deref().unwrap_or(include_str!("loop.md")).trim(), request.goal.trim());
        format!(
            "{steps}\n\nThe check, which `team try main` runs: {}{}\n\nThe goal:\n{goal}",
            request.check.command,
            protected.unwrap_or_default()
        )
    }
}

impl Adapter<'_> {
    fn is_session(&self) -> bool {
        self.team.request.is_built_in()
    }

    fn instruct(&self, instruction: Instruction) -> Result<Session, Error> {
        instruction.give(self.job.client, &self.branch)
    }

    /// Starts its turn, or goes on with one that was cut short.
    pub fn open(&self, delivery: &Delivery, text: String) -> Result<()> {
        let (job, team) = (self.job, self.team);
        if self.is_session() {
            let prompt = || {
                self.instruct(Instruction::Deliver { id: "team-prompt".to_owned(), text: team.prompt(), wakes: false })
            };
            if self.earlier.is_none() && prompt().is_err_and(|error| error.kind == ErrorKind::NotFound) {
                let setup = Setup { limits: job.budget, ..team.request.session_setup() };
                let mut open = OpenSession { from: Some(job.branch("gate")), setup, ..OpenSession::default() };
                open.branch.name = self.branch.clone();
                job.anew(&self.branch, || job.call(&open))?;
                prompt()?;
            }
            return self.tell(delivery, text, true, false);
        }
        match branch_named(job.client, &self.branch)? {
            Some(branch) if branch.has_agent && branch.paused_because.is_none() => resume(job, &self.branch)?,
            Some(_) => {}
            None => {
                let script = format!(r#"PATH={TOOLS_FOLDER}:$PATH exec "$@""#);
                team.request.agent.start(job, &self.branch, (team.ready, &team.prompt()), |run| {
                    run.launcher = ["bash", "-c", &script, "worker"].map(Into::into).into();
                    run.from = self.earlier.clone().or(Some(job.branch("gate")));
                    run.orders.push(Order::Say { text });
                })?;
            }
        }
        self.earlier.iter().for_each(|earlier| job.call_regardless(&api::Discard::new(earlier)));
        Ok(())
    }

    /// Gives the worker a delivery. With `may_repeat`, it may have been given that one already.
    pub fn tell(&self, delivery: &Delivery, text: String, wakes: bool, may_repeat: bool) -> Result<()> {
        if self.is_session() {
            return Ok(self
                .instruct(Instruction::Deliver { id: format!("team-{}", delivery.number), text, wakes })
                .map(drop)?);
        }
        let (mut watch, mut is_told) = (api::Watch::new(), false);
        (watch.branches, watch.no_follow) = (vec![self.branch.clone()], true);
        if may_repeat {
            self.job.client.call_with(&watch, |update| {
                is_told |= matches!(update, Update::Notice { notice } if matches!(&notice.event, Event::Steered(Order::Say { text }) if text.starts_with(&mark_of(delivery))));
                Ok(())
            })?;
        }
        match (!is_told).then(|| self.job.client.call(&api::Say::new(&self.branch, text))) {
            // It has exited, and its next turn opens with this.
            Some(Err(error)) if error.kind != ErrorKind::Conflict => Err(error.into()),
            _ => Ok(()),
        }
    }

    pub fn await_end(&self) -> Result<Ending> {
        let job = self.job;
        if self.is_session() {
            let session = Follow::until_settled(&self.branch).call(job.client, |_| Ok(()))?;
            let failure = session.stop.filter(|stop| stop.cause == Cause::Failure).map(Into::into);
            return Ok(Ending { failure, cost: session.cost });
        }
        let has_lost_agent = branch_named(job.client, &self.branch)?.is_some_and(|branch| !branch.has_agent)
            && job.tip(&self.branch)?.commit.agent.is_some();
        let ending = (!has_lost_agent).then(|| await_ending(job, &self.branch)).transpose()?;
        let log = job.call(&api::Log::new(&self.branch))?;
        let failure = match ending {
            Some(ending) => {
                let first = log.len() - own(&log, &self.branch).len();
                Diagnosis { job, log: &log, first, is_on_trial: false }.excuse(&ending)?
            }
            None => Some(anyhow::anyhow!("its processes were lost")),
        };
        Ok(Ending { failure, cost: Cost::of(&log) })
    }

    /// Of a turn that has ended, the first delivery that the model never got. A session's inbox keeps those.
    pub fn first_unheard(&self) -> Result<Option<u64>> {
        if self.is_session() {
            return Ok(None);
        }
        let log = self.job.call(&api::Log::new(&self.branch))?;
        let steps = own(&log, &self.branch);
        let answered = responses(steps)
            .enumerate()
            .filter(|(_, answer)| answer.response.is_success())
            .last()
            .map_or(0, |(last, _)| last + 1);
        let heard = Vec::from_iter(responses(steps).take(answered).flat_map(|answer| &answer.said));
        let deliveries = self.team.state.lock().members[self.worker].deliveries.clone();
        Ok(deliveries
            .iter()
            .find(|delivery| !heard.iter().any(|text| text.starts_with(&mark_of(delivery))))
            .map(|delivery| delivery.number))
    }

    /// Suspends the worker, for a team that stops in the middle of its turn.
    pub fn interrupt(&self) {
        if self.is_session() {
            self.job.call_regardless(&Instruct::new(&self.branch, Instruction::Suspend));
        }
        self.suspend();
    }

    pub fn suspend(&self) {
        self.job.call_regardless(&api::Pause::new(&self.branch));
    }
}
