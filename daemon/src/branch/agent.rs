//! Drives a branch's agent: one thread pumps its bytes, and others take its steps.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coppice_machine::{Agent, Caller, Need, Nobody, STACK_BYTES, StartPoint, Supervisor};
use coppice_runtime::{Error, api};
use coppice_trace::effect::Effect;
use coppice_trace::model::Order;
use coppice_trace::{BranchRef, Commit, Event, LogFailure, Objects};

use super::refs::options_of_start;
use super::{Branch, BranchGuard, Trigger};

/// The reason with which a run pauses itself when its step can't be stored.
pub const UNSTORED: &str = "could not store a step";
/// How long to wait when there is no thread to be had.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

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

impl Branch {
    /// Whether the branch has an agent that hasn't exited, in memory or in the store.
    pub fn has_agent(&self, head: &BranchRef) -> Result<bool> {
        let last: Commit = self.shared.store.load(head.latest())?;
        let is_kept = || last.is_complete() || self.agent().is_some();
        Ok(last.agent.is_some() && !options_of_start(head).files_only && is_kept())
    }

    pub fn check_agent(&self, head: &BranchRef) -> Result<()> {
        if !self.has_agent(head)? {
            let error = Error::conflict(format!("{} has no agent that is still running", self.name));
            bail!(error.hint(format!("fork a step at which it had one; `coppice log {}` lists them", self.name)));
        }
        Ok(())
    }

    /// Draws the agent's screen as it was at a commit, for the clients that follow it on a terminal.
    pub(super) fn redraw(&self, from: StartPoint) -> Result<()> {
        if self.subscribers.have_screen()
            && let Some(screen) = from.agent(&self.shared.store)?.and_then(|agent| agent.screen())
        {
            self.subscribers.draw(screen.redraw(&[]));
        }
        Ok(())
    }

    /// Starts the thread that moves an agent's bytes for as long as its machine lasts.
    pub(super) fn start_pump(self: &Arc<Self>, agent: Arc<Agent>, supervisor: Supervisor) -> Result<()> {
        agent.io().console.subscribers = self.subscribers.clone();
        let branch = self.clone();
        std::thread::Builder::new().name("agent".into()).spawn(move || {
            let _span = tracing::info_span!("agent", branch = branch.name).entered();
            while agent.pump(&branch.shared.store, &supervisor, &branch.log, &branch.subscribers) {
                if let Err(error) = branch.clone().serve_on_a_thread(agent.clone()) {
                    tracing::warn!("cannot start a thread for a step: {error}");
                    std::thread::sleep(RETRY_INTERVAL);
                    agent.finish_need();
                }
            }
            branch.subscribers.note_change();
        })?;
        Ok(())
    }

    /// Sees to an agent's needs apart from its pump, which mustn't wait for the branch's lock.
    fn serve_on_a_thread(self: Arc<Self>, agent: Arc<Agent>) -> std::io::Result<()> {
        let span = tracing::Span::current();
        let serve = move || {
            let _entered = span.enter();
            // Even while the daemon is stopping, since that may yet be refused. A stop that succeeds ends the agent.
            let mut guard = self.clone().lock();
            if !agent.io().is_gone()
                && let Err(error) = guard.serve_agent()
            {
                tracing::warn!("{error:#}");
                self.subscribers.warn(format!("{error:#}"));
                self.subscribers.note_change();
            }
            agent.finish_need();
        };
        std::thread::Builder::new().name("step".into()).stack_size(STACK_BYTES).spawn(serve).map(drop)
    }
}

impl BranchGuard {
    /// Does all that the branch's agent is waiting for.
    pub fn serve_agent(&mut self) -> Result<()> {
        while let Some(agent) = self.agent() {
            let io = agent.io();
            let Some(need) = io.need().filter(|_| !io.gateway.is_held()) else { break };
            drop(io);
            let is_step = matches!(need, Need::Step | Need::RestStep);
            // The agent comes back with its request still waiting, and that is then its step.
            if matches!(need, Need::Step) && self.suspend_if_outdated()? {
                return self.wake(&Nobody::default());
            }
            match self.serve(need) {
                Err(error) if is_step => {
                    let Error { message, hint, .. } = error.into();
                    tracing::warn!("{message}");
                    let hint = hint.unwrap_or_else(|| "it is paused".to_owned());
                    self.branch.subscribers.warn(format!("{} {message}; {hint}", self.branch.name));
                    self.serve(Need::Pause(UNSTORED.to_owned()))?;
                }
                Ok(()) if is_step && let Some(shortage) = self.branch.shared.space.shortage() => {
                    self.serve(Need::Pause(shortage))?
                }
                done => done?,
            }
        }
        Ok(())
    }

    /// Does one thing that the branch's agent is waiting for.
    pub fn serve(&mut self, need: Need) -> Result<()> {
        let subscribers = self.branch.subscribers.clone();
        let warn = |warning| subscribers.warn(warning);
        match need {
            Need::Step | Need::RestStep => {
                self.machine()?.look_at_the_host_afresh()?;
                let trigger = if matches!(need, Need::Step) { Trigger::ModelRequest } else { Trigger::Rest };
                let step = self.commit_step(trigger, &warn);
                refusals_in(&step.context("could not store a step, whose work the next one will hold")?).for_each(warn);
            }
            Need::LastStep => {
                self.machine()?.close_agent()?;
                let step = self.commit_step(Trigger::AgentExit, &warn);
                refusals_in(&step.context("the agent has exited, but its last step could not be stored")?)
                    .for_each(warn);
                self.publish_status();
            }
            Need::Pause(reason) => {
                tracing::info!("pausing, since it {reason}");
                if let Some(agent) = self.agent() {
                    agent.io().gateway.set_keys(None);
                }
                subscribers.note_change();
                // One that can't be captured stays in memory, where its requests wait.
                self.pause().or_warn("suspend a run that has paused itself");
                let mut head = BranchRef { is_paused: true, ..self.head()? };
                self.branch.publish([head.pending.push_mut(Event::Paused { reason }).clone()]);
                self.set_head(&head)?;
            }
        }
        Ok(())
    }

    /// Stores orders for the branch's agent, and gives them to it if it is running.
    pub fn steer(&self, orders: Vec<Order>) -> Result<()> {
        self.steer_as(self.head()?, orders)
    }

    /// Like [`BranchGuard::steer`], with `head` stored in the same transaction.
    pub(super) fn steer_as(&self, mut head: BranchRef, orders: Vec<Order>) -> Result<()> {
        head.orders.extend(orders.clone());
        self.set_head(&head)?;
        if let Some(agent) = self.agent() {
            orders.iter().for_each(|order| self.branch.log.record_and_publish(Event::Steered(order.clone())));
            agent.change(|io| orders.into_iter().for_each(|order| io.gateway.order(order)));
        }
        Ok(())
    }

    /// Ends the pause of a branch that is running, and lets its agent ask its model.
    pub fn unpause(&self, caller: &dyn Caller) -> Result<()> {
        self.set_head(&BranchRef { is_paused: false, ..self.head()? })?;
        self.release_agent(caller);
        Ok(())
    }

    /// Keeps the caller's keys for the branch, in place of those that it had.
    pub fn take_keys_of(&self, caller: &dyn Caller) {
        let mut keys = self.branch.keys.lock();
        *keys = caller.keys().or(&keys);
    }

    /// Gives the gateway its keys, without which it holds every request.
    pub(super) fn release_agent(&self, caller: &dyn Caller) {
        self.take_keys_of(caller);
        let Some(agent) = self.agent() else { return };
        let (profile, variables) = (agent.io().profile.clone(), caller.variables());
        let mut found = self.branch.agents_keys.lock().only(profile.keys.keys().map(String::as_str));
        for name in profile.keys.keys() {
            match profile.read_key(name, &variables) {
                Ok(key) => found = key.into_iter().fold(found, |keys, key| keys.with(name, key)),
                Err(error) => caller.warn(format!("{error:#}")),
            }
        }
        let keys = found.or(&self.branch.keys.lock());
        *self.branch.agents_keys.lock() = found;
        agent.change(|io| io.gateway.set_keys(Some(keys)));
    }
}
