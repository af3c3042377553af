//! Runs commands, and commits what they leave.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use coppice_trace::effect::{Effect, EffectKind, Reversibility, Verdict};
use coppice_trace::{Branch, Event};

use super::record::{check_session_events, check_tip};
use super::sleep::check_not_paused;
use crate::Error;
use crate::api::{Exec, Executed, Resize, Shell, Size, Step, Terminal, Update};
use crate::live::{Ending, Occasion, Outcome, Pty, Recording, Wiring};
use crate::runtime::{Caller, Runtime, Turn};
use crate::supervision::check_hook;

/// As a shell has it for what it may not run.
const REFUSED: i32 = 126;

impl Runtime {
    pub fn exec(&self, request: Exec, caller: &dyn Caller) -> Result<Executed> {
        self.take_step(request, None, caller)
    }

    pub fn shell(&self, Shell { branch, terminal }: Shell, caller: &dyn Caller) -> Result<Executed> {
        let Some(Terminal { kind, size }) = terminal else {
            return self.exec(Exec { has_input: true, ..Exec::new(branch, "bash -s") }, caller);
        };
        if !kind.chars().all(|c| c.is_ascii_alphanumeric() || "-+._".contains(c)) {
            bail!(Error::invalid(format!("{kind:?} can't be the name of a terminal")));
        }
        // The name of a branch that exists needs no quoting.
        let start = format!("declare -f; echo \"unset HISTFILE; PS1='[{branch}] \\w\\\\$ '\"");
        let command = format!("TERM={kind} setsid -wc bash --rcfile <({start}) -i");
        self.take_step(Exec { has_input: true, ..Exec::new(branch, command) }, Some(size), caller)
    }

    pub fn resize(&self, Resize { branch, size }: Resize, _: &dyn Caller) -> Result<()> {
        self.branch(&branch)?;
        let slot = self.slot(&branch);
        let glance = slot.glance.lock();
        let found = (glance.terminal.clone(), glance.agent.clone());
        drop(glance);
        match found {
            (Some(terminal), _) => Pty::resize(&terminal.master, size),
            (_, Some(agent)) => agent.wires().console.resize(size),
            _ => bail!(Error::conflict(format!("{branch} has no terminal"))),
        }
    }

    fn take_step(&self, request: Exec, terminal: Option<Size>, caller: &dyn Caller) -> Result<Executed> {
        if request.command.bytes().contains(&0) {
            bail!(Error::invalid("a command can't contain a NUL byte"));
        }
        if let Some(Reversibility::Compensable { undo }) = &request.mark {
            check_hook(undo, "undo action")?;
        }
        check_session_events(&request.events)?;
        let (mut turn, mut branch) = self.turn_of(&request.branch)?;
        check_tip(&branch, request.at)?;

        if caller.hung_up().has_rung() {
            bail!("the client left while it waited for its turn");
        }
        // A paused run can be looked at and edited before its model is asked again.
        if !self.has_agent(&branch)? {
            check_not_paused(&branch)?;
        }
        if turn.agent().is_none() && self.put_away_if_behind(&mut turn, &branch)? {
            branch = self.branch(&branch.name)?;
        }
        self.even_if_paused(&mut turn, &branch, caller, |turn| {
            self.gate_command(turn, &branch, request, terminal, caller)
        })
    }

    fn gate_command(
        &self,
        turn: &mut Turn,
        branch: &Branch,
        mut request: Exec,
        terminal: Option<Size>,
        caller: &dyn Caller,
    ) -> Result<Executed> {
        let supervisor = self.supervisor(&branch.name, turn.live()?);
        let mut glance = turn.slot.glance.lock();
        glance.keys = glance.keys.or(&caller.keys());
        drop(glance);
        let events = std::mem::take(&mut request.events);
        if !supervisor.attends_to(EffectKind::Command) {
            self.add_events(turn, branch, events)?;
            return self.run_command(turn, branch, &request, terminal, caller);
        }
        let effect = Effect::Command { command: request.command.clone() };
        let decision =
            turn.interruptibly(caller.hung_up(), || supervisor.decide(effect.clone(), None, caller.hung_up()));
        anyhow::ensure!(!caller.hung_up().has_rung(), "the command was interrupted while it waited to be allowed");
        self.add_events(turn, branch, events)?;
        let Some(event) = decision.event(effect) else {
            request.mark = Reversibility::strongest(request.mark.into_iter().chain(decision.mark()));
            return self.run_command(turn, branch, &request, terminal, caller);
        };
        turn.live()?.events.push(event);
        let warn = |warning| caller.warn(warning);
        let Verdict::Answer { answer } = decision.verdict else {
            return Ok(executed(REFUSED, self.commit_step(turn, branch, Occasion::Events, &warn)?));
        };
        let (status, mut streams) = (answer.status.unwrap_or_default().min(255).into(), <[Recording; 3]>::default());
        streams[1].add(answer.output.as_bytes());
        caller.tell(Update::Stdout { data: answer.output.into() });
        let outcome = Outcome { status, ending: None, duration: std::time::Duration::ZERO, streams };
        Ok(executed(status, self.commit_step(turn, branch, Occasion::Command(&outcome), &warn)?))
    }

    pub(super) fn run_command(
        &self,
        turn: &mut Turn,
        branch: &Branch,
        request: &Exec,
        terminal: Option<Size>,
        caller: &dyn Caller,
    ) -> Result<Executed> {
        let (slot, live) = (turn.slot.clone(), turn.live()?);
        let terminal = terminal.map(|size| Pty::open(live.init_pid(), size).map(Arc::new)).transpose()?;
        crate::helper::give_to_user(&live.policy, &Vec::from_iter(terminal.iter().map(|terminal| &terminal.slave)))?;
        // What a person watches has no limit.
        let output_limit = self.settings.lock().output_limit.filter(|_| terminal.is_none());
        let input = request.has_input.then(|| caller.open_input()).transpose()?;
        let show = |interrupt, terminal| {
            let glance = &mut *slot.glance.lock();
            (glance.interrupt, glance.terminal) = (interrupt, terminal);
        };
        show(Some(caller.hung_up().clone()), terminal.clone());
        slot.glance.lock().appended = Some(Vec::new());
        let outcome = live.run(request, Wiring { input, terminal, output_limit }, caller, &|event: &Event| {
            self.announce(&branch.name, event.clone())
        });
        show(None, None);
        live.events.extend(slot.glance.lock().appended.take().unwrap_or_default());
        let outcome = outcome.with_context(|| format!("cannot run the command in {}", branch.name))?;

        let step = self.commit_step(turn, branch, Occasion::Command(&outcome), &|warning| caller.warn(warning));
        let step = step.with_context(|| {
            format!(
                "the command ended with status {}, but its step could not be stored (the next one will hold its work)",
                outcome.status
            )
        })?;
        if let Some(most) =
            output_limit.filter(|_| outcome.ending == Some(Ending::TooMuchOutput) && step.refusal().is_none())
        {
            let (name, number, most) = (&branch.name, step.commit.step, ByteSize(most));
            let message =
                format!("the command was ended at the output limit of {most}; {name}@{number} holds its work");
            bail!(Error::failed(message).hint("send its output to a file, or raise `coppice config output-limit`"));
        }
        Ok(Executed { was_interrupted: outcome.ending == Some(Ending::Interrupt), ..executed(outcome.status, step) })
    }
}

fn executed(status: i32, step: Step) -> Executed {
    let refusal = step.refusal();
    Executed { status: if refusal.is_some() { REFUSED } else { status }, was_interrupted: false, step, refusal }
}
