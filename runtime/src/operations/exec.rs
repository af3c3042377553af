//! Runs commands, and commits what they leave.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use coppice_trace::Branch;

use crate::Error;
use crate::api::{Exec, Executed, Resize, Shell, Size, Terminal};
use crate::live::{Ending, Live, Occasion, Pty, Wiring};
use crate::runtime::{Caller, Runtime, Slot};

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
        let (mut turn, branch) = self.turn_of(&request.branch)?;
        let slot = turn.slot.clone();
        if caller.hung_up().has_rung() {
            bail!("the client left while it waited for its turn");
        }
        // A paused run can be looked at and edited before its model is asked again.
        if !branch.is_paused || !self.has_agent(&branch)? {
            let live = self.wake(&mut turn, &branch, caller)?;
            return self.run_command(&slot, &branch, live, &request, terminal, caller);
        }
        let live = self.bring_back(&mut turn, &branch, caller)?;
        let executed = self.run_command(&slot, &branch, live, &request, terminal, caller);
        // One that can't be captured stays in memory, where its requests wait.
        let _ = self.put_away(&mut turn, &self.branch(&branch.name)?);
        executed
    }

    pub(super) fn run_command(
        &self,
        slot: &Slot,
        branch: &Branch,
        live: &mut Live,
        request: &Exec,
        terminal: Option<Size>,
        caller: &dyn Caller,
    ) -> Result<Executed> {
        let terminal = terminal.map(|size| Pty::open(live.init_pid(), size).map(Arc::new)).transpose()?;
        // What a person watches has no limit.
        let output_limit = self.settings.lock().output_limit.filter(|_| terminal.is_none());
        let input = request.has_input.then(|| caller.open_input()).transpose()?;
        let show = |interrupt, terminal| {
            let glance = &mut *slot.glance.lock();
            (glance.interrupt, glance.terminal) = (interrupt, terminal);
        };
        show(Some(caller.hung_up().clone()), terminal.clone());
        let outcome = live.run(request, Wiring { input, terminal, output_limit }, caller);
        show(None, None);
        let outcome = outcome.with_context(|| format!("cannot run the command in {}", branch.name))?;

        let step = self.commit_step(branch, live, Occasion::Command(&outcome), |warning| caller.warn(warning));
        let step = step.with_context(|| {
            format!(
                "the command ended with status {}, but its step could not be stored (the next one will hold its work)",
                outcome.status
            )
        })?;
        if let Some(most) = output_limit.filter(|_| outcome.ending == Some(Ending::TooMuchOutput)) {
            let (name, number, most) = (&branch.name, step.commit.step, ByteSize(most));
            let message =
                format!("the command was ended at the output limit of {most}; {name}@{number} holds its work");
            bail!(Error::failed(message).hint("send its output to a file, or raise `coppice config output-limit`"));
        }
        Ok(Executed { status: outcome.status, step })
    }
}
