//! Runs commands, and commits what they leave.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use coppice_trace::{Branch, Commit, Event, Id, Writer};
use jiff::Timestamp;

use super::diff::Comparison;
use crate::Error;
use crate::api::{ChangeKind, Exec, Executed, Resize, Shell, Size, Step, Terminal};
use crate::live::{Ending, Live, Outcome, Pty, State, Wiring};
use crate::runtime::{Caller, Runtime};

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
        let terminal = self.slot(&branch).glance.lock().terminal.clone();
        terminal.ok_or_else(|| Error::conflict(format!("{branch} has no interactive shell")))?.resize(size)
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
        let live = self.wake(&mut turn, &branch, caller)?;

        let terminal = terminal.map(|size| Pty::open(live.init_pid(), size).map(Arc::new)).transpose()?;
        // What a person watches has no limit.
        let output_limit = self.settings.lock().output_limit.filter(|_| terminal.is_none());
        let input = request.has_input.then(|| caller.open_input()).transpose()?;
        let show = |interrupt, terminal| {
            let glance = &mut *slot.glance.lock();
            (glance.interrupt, glance.terminal) = (interrupt, terminal);
        };
        show(Some(caller.hung_up().clone()), terminal.clone());
        let outcome = live.run(&request, Wiring { input, terminal, output_limit }, caller);
        show(None, None);
        let outcome = outcome.with_context(|| format!("cannot run the command in {}", branch.name))?;

        let in_use = self.users.read();
        let step = live.capture(self, |live, mut writer, state| {
            let (id, commit) = self.write_commit(&mut writer, &branch, live, state, Some(&outcome))?;
            let moved = Branch { tip: id, saved: None, pending: Vec::new(), ..branch.clone() };
            writer.commit(|refs| refs.add_commit(id, &commit).and_then(|()| refs.set_branch(&moved)))?;
            Ok(Step::new(id, commit))
        });
        let step = step.with_context(|| {
            format!(
                "the command ended with status {}, but its step could not be stored (the next one will hold its work)",
                outcome.status
            )
        })?;
        drop(in_use);
        self.warm.note_step(step.id, &step.commit);
        for event in &step.commit.events {
            if let Event::LimitReached { reason } = event {
                caller.warn(format!("{} {reason}", branch.name));
            }
        }
        for gap in &step.commit.gaps {
            caller.warn(format!(
                "{}@{} is incomplete, and can be forked only with --files-only: {gap}",
                branch.name, step.commit.step
            ));
        }
        if let Some(most) = output_limit.filter(|_| outcome.ending == Some(Ending::TooMuchOutput)) {
            let (name, number, most) = (&branch.name, step.commit.step, ByteSize(most));
            let message =
                format!("the command was ended at the output limit of {most}; {name}@{number} holds its work");
            bail!(Error::failed(message).hint("send its output to a file, or raise `coppice config output-limit`"));
        }
        Ok(Executed { status: outcome.status, step })
    }

    /// Without an outcome the commit only saves, and keeps its parent's step number.
    pub(super) fn write_commit(
        &self,
        writer: &mut Writer,
        branch: &Branch,
        live: &Live,
        state: State,
        outcome: Option<&Outcome>,
    ) -> Result<(Id, Commit)> {
        let parent = self.store.refs(|refs| refs.lineage(branch.tip))?;
        let mut events = [&branch.pending[..], &live.events].concat();
        let event = match outcome {
            None => Event::Saved,
            Some(Outcome { status, ending, duration, streams: [stdin, stdout, stderr] }) => Event::Outcome {
                status: *status,
                timed_out: *ending == Some(Ending::Timeout),
                duration_us: duration.as_micros() as u64,
                stdin: stdin.store(writer)?,
                stdout: stdout.store(writer)?,
                stderr: stderr.store(writer)?,
            },
        };
        let command =
            events.iter().rposition(|event| matches!(event, Event::Command { .. })).filter(|_| outcome.is_some());
        events.insert(command.map_or(events.len(), |command| command + 1), event);
        let background = live.take_background_output();
        if !background.bytes.is_empty() {
            events.push(Event::BackgroundOutput { output: background.store(writer)? });
        }
        let comparison =
            Comparison { objects: &*writer, policy: &live.policy, layout: &live.layout, with_patches: false };
        let changes = comparison.between(parent.files, state.files)?;
        if !changes.is_empty() {
            let count = |kind| changes.iter().filter(|change| change.change == kind).count() as u64;
            let (added, modified, deleted) =
                (count(ChangeKind::Added), count(ChangeKind::Modified), count(ChangeKind::Deleted));
            events.push(Event::FilesChanged { added, modified, deleted });
        }
        let commit = Commit {
            parents: vec![branch.tip],
            step: parent.step + u64::from(outcome.is_some()),
            branch: branch.name.clone(),
            time: Timestamp::now(),
            policy: writer.save(&live.policy)?,
            files: state.files,
            processes: state.processes,
            shell: state.shell,
            gaps: state.gaps,
            events,
        };
        Ok((writer.save(&commit)?, commit))
    }
}
