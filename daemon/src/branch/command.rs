//! Runs a command in a branch: past its gates, through its machine, and into a step.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use coppice_machine::{Caller, CommandIo, Ending, Outcome, Pty, Recording};
use coppice_runtime::Error;
use coppice_runtime::api::{Actor, Exec, Executed, Size, Step, Update};
use coppice_trace::Event;
use coppice_trace::effect::{Effect, EffectKind, Reversibility, Verdict};

use super::lock::Busy;
use super::refs::check_not_paused;
use super::{Branch, BranchGuard, RunningCommand, Trigger};
use crate::history::services::place_of;

/// The status of a command that was refused, as a shell has it for what it may not run.
pub const REFUSED_STATUS: i32 = 126;

/// Where a command's output goes.
#[derive(Clone, Copy)]
pub enum Output {
    /// To pipes, up to a number of bytes.
    Pipes { limit: Option<u64> },
    /// To a terminal. What a person watches has no limit.
    Terminal(Size),
}

fn executed(status: i32, step: Step) -> Executed {
    let refusal = step.refusal();
    Executed { status: if refusal.is_some() { REFUSED_STATUS } else { status }, was_interrupted: false, step, refusal }
}

impl BranchGuard {
    /// Wakes the branch, asks its gates about a command, runs that if they allow it, and commits the step.
    pub fn exec(&mut self, mut request: Exec, output: Output, caller: &dyn Caller) -> Result<Executed> {
        self.check_takes_steps()?;
        if self.agent().is_none() {
            self.suspend_if_outdated()?;
        }
        let mut guard = self.keep_awake(caller)?;
        guard.branch.add_keys_of(caller);

        let (supervisor, effect) = (guard.supervisor()?, Effect::Command { command: request.command.clone() });
        let mut decision = None;
        if supervisor.attends_to(EffectKind::Command) {
            let _busy = guard.busy(caller);
            decision = Some(supervisor.decide(effect.clone(), None, &|| caller.hung_up().is_set()));
            ensure!(!caller.hung_up().is_set(), "the command was interrupted while it waited to be allowed");
        }
        guard.add_events(std::mem::take(&mut request.events));
        let Some(decision) = decision else { return guard.run_command(&request, output, caller) };
        let Some(event) = decision.event(effect) else {
            request.mark = Reversibility::strongest(request.mark.into_iter().chain(decision.mark()));
            return guard.run_command(&request, output, caller);
        };

        guard.branch.log.record(event);
        let warn = |warning| caller.warn(warning);
        let Verdict::Answer { answer } = decision.verdict else {
            return Ok(executed(REFUSED_STATUS, guard.commit_step(Trigger::Events, &warn)?));
        };
        let (status, mut streams) = (answer.status.unwrap_or_default().min(255).into(), <[Recording; 3]>::default());
        streams[1].add(answer.output.as_bytes());
        caller.tell(Update::Stdout { data: answer.output.into() });
        let outcome = Outcome { status, ending: None, duration: Duration::ZERO, streams };
        Ok(executed(status, guard.commit_step(Trigger::Command(&outcome), &warn)?))
    }

    /// Runs a command that is allowed, in the branch's machine, and commits the step.
    pub fn run_command(&mut self, request: &Exec, output: Output, caller: &dyn Caller) -> Result<Executed> {
        let branch = self.branch.clone();
        let (terminal, output_limit) = match output {
            Output::Pipes { limit } => (None, limit),
            Output::Terminal(size) => (Some(Arc::new(self.machine()?.open_terminal(size)?)), None),
        };
        let actor = Actor { user: request.user.clone(), service: request.service.clone() };
        let is_lone = actor.user.is_some() || actor.service.is_some();
        let lone = is_lone.then(|| place_of(&branch.shared.store, &self.machine()?.handle(), &actor)).transpose()?;
        let lone = lone.map(|(place, _)| place);
        let input = request.has_input.then(|| caller.open_input()).transpose()?;

        let (busy, command) = (self.busy(caller), Arc::new(RunningCommand { terminal: terminal.clone() }));
        let machine = self.machine_mut()?;
        branch.status.lock().commands.push(command.clone());
        *branch.is_running_exec.write() = true;
        let outcome = machine.run(request, CommandIo { input, terminal, output_limit, lone }, caller, &branch.log);
        *branch.is_running_exec.write() = false;
        branch.status.lock().commands.retain(|other| !Arc::ptr_eq(other, &command));
        drop((busy, command));
        self.record_grants(caller);
        let outcome = outcome.with_context(|| format!("cannot run the command in {}", branch.name))?;

        let status = outcome.status;
        let step = self.commit_step(Trigger::Command(&outcome), &|warning| caller.warn(warning)).with_context(|| {
            format!(
                "the command ended with status {status}, but its step could not be stored (the next one will hold its work)"
            )
        })?;
        if let Some(most) = output_limit
            && outcome.ending == Some(Ending::TooMuchOutput)
            && step.refusal().is_none()
        {
            let (name, number, most) = (&branch.name, step.commit.step, ByteSize(most));
            let message =
                format!("the command was ended at the output limit of {most}; {name}@{number} holds its work");
            bail!(Error::failed(message).hint("send its output to a file, or raise `coppice config output-limit`"));
        }
        Ok(Executed { was_interrupted: outcome.ending == Some(Ending::Interrupt), ..executed(status, step) })
    }

    /// Wakes the branch, and commits a step that has a session's events and no command.
    pub fn record(&mut self, events: Vec<Event>, caller: &dyn Caller) -> Result<Step> {
        self.check_takes_steps()?;
        let mut guard = self.keep_awake(caller)?;
        guard.add_events(events);
        guard.commit_step(Trigger::Events, &|warning| caller.warn(warning))
    }

    /// Marks the branch as busy. Whoever needs it urgently then interrupts the caller's work, as if the caller had left.
    pub fn busy(&self, caller: &dyn Caller) -> Busy {
        self.state.busy(caller.hung_up())
    }

    /// Refuses a paused branch, unless that is a run: one can be looked at and edited before its model is asked again.
    fn check_takes_steps(&self) -> Result<()> {
        let head = self.head()?;
        if head.is_paused && !self.branch.has_agent(&head)? { check_not_paused(&head) } else { Ok(()) }
    }

    fn add_events(&self, events: Vec<Event>) {
        events.into_iter().for_each(|event| self.branch.log.record_and_publish(event));
    }
}

impl Branch {
    /// Adds a session's events to the step of the command that is running.
    pub fn append(&self, events: Vec<Event>) -> Result<()> {
        // Held throughout, so that the command can't end first.
        let status = self.status.lock();
        if status.commands.is_empty() {
            bail!(Error::conflict(format!("{} is running no command", self.name)));
        }
        events.into_iter().for_each(|event| self.log.record_and_publish(event));
        Ok(())
    }

    /// Resizes the terminal of the command that is running, or else that of its agent.
    pub fn resize(&self, size: Size) -> Result<()> {
        let terminal = self.status.lock().commands.iter().find_map(|command| command.terminal.clone());
        match (terminal, self.agent()) {
            (Some(terminal), _) => Pty::resize(&terminal.master, size),
            (_, Some(agent)) => agent.io().console.resize(size),
            _ => bail!(Error::conflict(format!("{} has no terminal", self.name))),
        }
    }
}
