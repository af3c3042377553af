//! Starts agents, steers them, and takes their steps.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coppice_gateway::{Masks, check_upstream};
use coppice_sandbox::Policy;
use coppice_trace::effect::Effect;
use coppice_trace::model::{Budget, Order};
use coppice_trace::{Branch, Commit, Content, Event, Id, Objects, Writer};
use rustix::event::{PollFd, PollFlags, poll};

use super::attach::Following;
use super::create::NewAgent;
use super::sleep::{last_start, manner_of_start};
use crate::Error;
use crate::agent::{Duty, Life, MAX_UNSENT_BYTES, Record};
use crate::api::{self, Ended, Run, Say};
use crate::live::{Live, Occasion, Origin};
use crate::runtime::{Caller, Nobody, Runtime, Turn};

/// Input that comes without so long a gap is part of step 0, so that a fork of any step has it.
const INPUT_GAP: Duration = Duration::from_millis(30);
/// A detached run gets no other.
const LAST_INPUT_GAP: Duration = Duration::from_secs(1);

const MAX_TRACED_FILES: usize = 10_000;
/// Without these as it sent them, an agent would get an answer that it can't read, or to another question.
const AGENTS_OWN_FIELDS: [&str; 3] = ["messages", "input", "stream"];
/// The one reason for a run to pause itself that is no limit of its own.
pub const UNSTORED: &str = "could not store a step";

/// Also tells whether the input has ended.
fn read_ahead(input: &OwnedFd, gap: Duration) -> Result<(Vec<u8>, bool)> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_UNSENT_BYTES && poll(&mut [PollFd::new(input, PollFlags::IN)], Some(&gap.try_into()?))? == 1
    {
        bytes.reserve(64 << 10);
        if rustix::io::read(input, rustix::buffer::spare_capacity(&mut bytes))? == 0 {
            return Ok((bytes, true));
        }
    }
    Ok((bytes, false))
}

pub(super) fn checked_upstream(url: &str) -> Result<String, Error> {
    check_upstream(url).map_err(|error| Error::invalid(error.to_string()))
}

fn checked(order: Order) -> Result<Order, Error> {
    let fault = match &order {
        Order::Upstream { url } => return checked_upstream(url).map(|url| Order::Upstream { url }),
        Order::Say { text } if text.trim().is_empty() => "the message is empty".to_owned(),
        Order::Model { name } if name.trim().is_empty() => "the model's name is empty".to_owned(),
        Order::Answer(reply) if reply.tool_calls.iter().any(|call| call.name.is_empty()) => {
            "a tool call has no name".to_owned()
        }
        Order::Settings { fields, .. }
            if let Some(name) = AGENTS_OWN_FIELDS.iter().find(|name| fields.contains_key(**name)) =>
        {
            format!("{name:?} is the agent's own to set")
        }
        Order::Recall { masks, .. } if let Err(error) = Masks::new(masks) => format!("{error:#}"),
        _ => return Ok(order),
    };
    Err(Error::invalid(fault))
}

fn refusals_in(step: &api::Step) -> impl Iterator<Item = String> {
    let Commit { branch, step, events, .. } = &step.commit;
    events.iter().filter_map(move |event| match event {
        Event::Refused { effect: Effect::ToolCall { tool, .. }, by, reason } => {
            Some(format!("{branch}@{step}: a call of {tool} was refused ({by}): {reason}"))
        }
        Event::Refused { effect: Effect::Step { .. }, by, reason } => {
            Some(format!("{branch}@{step}: the step was undone ({by}): {reason}"))
        }
        _ => None,
    })
}

impl Runtime {
    pub fn run(&self, request: Run, caller: &dyn Caller) -> Result<Ended> {
        let Run {
            mut branch,
            program,
            from,
            upstream,
            budget,
            orders,
            traced_files,
            no_cache_marks,
            terminal,
            detach,
            has_input,
        } = request;
        let orders = orders.into_iter().map(checked).collect::<Result<_, _>>()?;
        if traced_files.len() > MAX_TRACED_FILES || traced_files.iter().any(|file| file.path().is_relative()) {
            bail!(Error::invalid(format!("a run can trace {MAX_TRACED_FILES} files, each by its absolute path")));
        }
        if program.first().is_none_or(|name| name.is_empty()) || program.iter().any(|word| word.bytes().contains(&0)) {
            bail!(Error::invalid("an agent needs a program, and no argument can contain a NUL byte"));
        }
        if let Some((name, _)) = branch.env.iter().find(|(_, value)| caller.keys().appear_in(value.bytes())) {
            let error = Error::invalid(format!("--env {name} would put your key into the sandbox and the store"));
            bail!(error.hint("leave it out: the agent gets a placeholder, and the gateway adds the key"));
        }
        let upstream = upstream.as_deref().map(checked_upstream).transpose()?;
        self.check_free(&branch.name)?;
        branch.program.clone_from(&program);

        let (name, mut input) = (branch.name.clone(), has_input.then(|| caller.open_input()).transpose()?);
        let seat = self.slot(&name).audience.join(!detach)?;
        // Before any lock is taken, since the client decides how long this lasts.
        let piped = input.as_ref().filter(|_| terminal.is_none());
        let ahead = piped.map(|input| read_ahead(input, if detach { LAST_INPUT_GAP } else { INPUT_GAP }));
        let (bytes, has_ended) = ahead.transpose()?.unwrap_or((Vec::new(), terminal.is_none()));
        if detach && !has_ended && terminal.is_none() {
            caller.warn(format!(
                "the input had not ended, and a detached agent gets only its first {} bytes",
                bytes.len()
            ));
        }
        input.take_if(|_| has_ended);
        let mut store_agent = |writer: &mut Writer| {
            let record = Record {
                program: program.clone(),
                terminal,
                life: Life::Unborn,
                input: Content::store(writer, &bytes)?,
                unopened: traced_files.clone(),
                is_input_open: terminal.is_some() || !has_ended && !detach,
                gateway: coppice_gateway::State::new(
                    !no_cache_marks,
                    upstream.clone().map(|url| Order::Upstream { url }).into_iter().chain([Order::Budget(budget)]),
                ),
            };
            Ok((writer.save(&record)?, Event::AgentStarted { program: program.clone(), upstream: upstream.clone() }))
        };
        let (in_use, agent) = (self.store.in_use(), NewAgent { store: &mut store_agent, orders });
        match from {
            Some(rev) => self.create_on(&rev, branch, agent, caller)?,
            None => self.create_with(branch, Some(agent), caller)?,
        };
        drop(in_use);
        if detach {
            return Ok(Ended { status: None });
        }
        caller.tell(api::Update::Attached { has_terminal: terminal.is_some() });
        self.follow_agent(Following { name, seat, input, owns_agent: true }, caller)
    }

    pub fn say(&self, Say { branch, text }: Say, _: &dyn Caller) -> Result<api::Branch> {
        let order = checked(Order::Say { text })?;
        let (turn, branch) = self.turn_of(&branch)?;
        self.check_agent(&branch)?;
        self.describe(&self.steer(&turn, branch, vec![order])?)
    }

    /// Stores the branch with the orders, and gives them to its agent if that is running.
    pub(super) fn steer(&self, turn: &Turn, mut branch: Branch, orders: Vec<Order>) -> Result<Branch> {
        branch.orders.extend(orders.clone());
        self.store.update_refs(|refs| refs.set_branch(&branch))?;
        if let Some(agent) = turn.agent() {
            orders.iter().for_each(|order| self.announce(&branch.name, Event::Steered(order.clone())));
            agent.change(|wires| orders.into_iter().for_each(|order| wires.order(order)));
        }
        Ok(branch)
    }

    /// The agent that a sandbox has when it starts from a commit.
    pub(crate) fn agent_in(&self, Origin { id, commit, policy, files_only, .. }: Origin) -> Result<Option<Record>> {
        let Some(agent) = commit.agent.filter(|_| commit.is_complete() && !files_only) else { return Ok(None) };
        let mut record: Record = self.store.load(agent)?;
        if self.is_pulled(id)? {
            record.gateway.redirect(self.store.load::<Policy>(policy)?.granted_upstream);
        }
        Ok(Some(record))
    }

    pub(super) fn check_upstream_is_known(&self, rev: &str, origin: Origin, orders: &[Order]) -> Result<()> {
        if !orders.iter().any(|order| matches!(order, Order::Upstream { .. }))
            && self.agent_in(origin)?.is_some_and(|record| record.gateway.awaits_upstream())
        {
            let error =
                Error::conflict(format!("{rev} came from another store, and its agent's upstream didn't come along"));
            bail!(error.hint("name a server that may have your key with --upstream URL"));
        }
        Ok(())
    }

    pub(super) fn has_agent(&self, branch: &Branch) -> Result<bool> {
        let last: Commit = self.store.load(branch.latest())?;
        let is_kept = || last.is_complete() || self.slot(&branch.name).glance.lock().agent.is_some();
        Ok(last.agent.is_some() && !manner_of_start(branch).0 && is_kept())
    }

    pub(super) fn check_agent(&self, branch: &Branch) -> Result<()> {
        if !self.has_agent(branch)? {
            let error = Error::conflict(format!("{} has no agent that is still running", branch.name));
            bail!(error.hint(format!("fork a step at which it had one; `coppice log {}` lists them", branch.name)));
        }
        Ok(())
    }

    /// The orders for a branch that starts at a commit. Unless it is to keep counting, it gets the run's budget afresh.
    pub(super) fn orders_for(
        &self,
        (rev, id, commit): (&str, Id, &Commit),
        files_only: bool,
        (given, keeps_counting): (Vec<Order>, bool),
    ) -> Result<Vec<Order>> {
        let mut orders = given.into_iter().map(checked).collect::<Result<Vec<_>, _>>()?;
        match self.agent_in(Origin { files_only, ..Origin::at(id, commit) })? {
            Some(record)
                if record.gateway.has_budget()
                    && !keeps_counting
                    && !orders.iter().any(|order| matches!(order, Order::Budget(_))) =>
            {
                orders.push(Order::Budget(Budget::default()));
            }
            None if !orders.is_empty() => {
                let error = Error::conflict(format!("a fork of {rev} would have no agent to steer"));
                bail!(error.hint("fork a step of a run from before its agent's exit, and without --files-only"));
            }
            _ => {}
        }
        Ok(orders)
    }

    /// Makes a sandbox the branch's, and sets its agent going.
    pub(super) fn install(&self, turn: &mut Turn, branch: &Branch, live: Live, caller: &dyn Caller) -> Result<()> {
        if branch.pending.iter().any(|event| matches!(event, Event::Narrowed { .. })) {
            self.hide_from_git(&live, branch, caller)?;
        }
        let supervisor = self.supervisor(&branch.name, &live);
        live.egress.start(&supervisor);
        turn.replace(Some(live));
        let Some(agent) = turn.agent() else { return Ok(()) };
        if last_start(branch).is_some_and(|(id, ..)| id == branch.latest()) {
            agent.wires().gateway.begin_fork();
        }
        branch.orders.iter().for_each(|order| agent.wires().order(order.clone()));
        if !branch.is_paused {
            self.let_agent_go(turn, caller);
        }
        agent.start(supervisor, turn.slot.audience.clone()).inspect_err(|_| turn.replace(None))
    }

    pub(super) fn let_agent_go(&self, turn: &Turn, caller: &dyn Caller) {
        let mut glance = turn.slot.glance.lock();
        glance.keys = caller.keys().or(&glance.keys);
        let keys = glance.keys.clone();
        drop(glance);
        turn.agent().inspect(|agent| agent.change(|wires| wires.gateway.set_keys(Some(keys))));
    }

    /// Does all that the branch's agent waits for.
    pub(crate) fn attend(&self, turn: &mut Turn, name: &str) -> Result<()> {
        while let Some(agent) = turn.agent() {
            let wires = agent.wires();
            let Some(duty) = wires.duty().filter(|_| !wires.gateway.is_held()) else { break };
            drop(wires);
            let is_step = matches!(duty, Duty::Step);
            // The agent comes back with its request still waiting, and that is then its step.
            if is_step && self.put_away_if_behind(turn, &self.branch(name)?)? {
                self.wake(turn, &self.branch(name)?, &Nobody::default())?;
                break;
            }
            match self.perform(turn, name, duty) {
                Err(error) if is_step => {
                    let Error { message, hint, .. } = error.into();
                    turn.slot
                        .audience
                        .warn(format!("{name} {message}; {}", hint.unwrap_or_else(|| "it is paused".to_owned())));
                    self.perform(turn, name, Duty::Pause(UNSTORED.to_owned()))?;
                }
                done => done?,
            }
        }
        Ok(())
    }

    pub(super) fn perform(&self, turn: &mut Turn, name: &str, duty: Duty) -> Result<()> {
        let (branch, audience) = (self.branch(name)?, turn.slot.audience.clone());
        let warn = |warning| audience.warn(warning);
        match duty {
            Duty::Step => {
                turn.live()?.look_at_the_host_afresh()?;
                let step = self.commit_step(turn, &branch, Occasion::ModelRequest, &warn);
                step.map(|step| refusals_in(&step).for_each(warn))
                    .context("could not store a step, whose work the next one will hold")
            }
            Duty::LastStep => {
                turn.live()?.close_agent()?;
                let step = self.commit_step(turn, &branch, Occasion::AgentExit, &warn);
                refusals_in(&step.context("the agent has exited, but its last step could not be stored")?)
                    .for_each(warn);
                turn.slot.glance.lock().agent = turn.agent();
                audience.note_change();
                Ok(())
            }
            Duty::Pause(reason) => {
                turn.agent().inspect(|agent| agent.wires().gateway.set_keys(None));
                audience.note_change();
                // One that can't be captured stays in memory, where its requests wait.
                let _ = self.put_away(turn, &Branch { is_paused: true, ..branch });
                let mut paused = Branch { is_paused: true, ..self.branch(name)? };
                self.journal.publish(name, [paused.pending.push_mut(Event::Paused { reason }).clone()]);
                Ok(self.store.update_refs(|refs| refs.set_branch(&paused))?)
            }
        }
    }
}
