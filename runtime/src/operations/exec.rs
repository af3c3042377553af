//! Runs commands, and commits what they leave.

use anyhow::{Context, Result, bail};
use coppice_trace::{Branch, Commit, Event, Id, Objects, Writer};
use jiff::Timestamp;

use super::diff::Comparison;
use crate::Error;
use crate::api::{ChangeKind, Exec, Executed, Step};
use crate::live::{Live, Outcome, State};
use crate::runtime::{Caller, Runtime};

impl Runtime {
    pub fn exec(&self, request: Exec, caller: &dyn Caller) -> Result<Executed> {
        if request.command.bytes().contains(&0) {
            bail!(Error::invalid("a command can't contain a NUL byte"));
        }
        self.branch(&request.branch)?;
        let mut turn = self.turn(&request.branch)?;
        let (branch, slot) = (self.branch(&request.branch)?, turn.slot.clone());
        if caller.hung_up().has_rung() {
            bail!("the client left while it waited for its turn");
        }
        let live = self.wake(&mut turn, &branch, caller)?;

        let input = request.has_input.then(|| caller.open_input()).transpose()?;
        slot.glance.lock().interrupt = Some(caller.hung_up().clone());
        let outcome = live.run(&request, input, caller);
        slot.glance.lock().interrupt = None;
        let outcome = outcome.with_context(|| format!("cannot run the command in {}", branch.name))?;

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
        self.warm.note_step(step.id, &step.commit);
        for gap in &step.commit.gaps {
            caller.warn(format!(
                "{}@{} is incomplete, and can be forked only with --files-only: {gap}",
                branch.name, step.commit.step
            ));
        }
        Ok(Executed { status: outcome.status, step })
    }

    /// Puts the work since the last step on disk, without using up a step number.
    pub fn save(&self, name: &str, live: &mut Live) -> Result<()> {
        let branch = self.branch(name)?;
        let is_tip_complete = self.store.load::<Commit>(branch.tip)?.is_complete();
        let passed_over = live.capture(self, |live, mut writer, state| {
            let pending = [&branch.pending[..], &live.events].concat();
            let (id, commit) = self.write_commit(&mut writer, &branch, live, state, None)?;
            // Processes a little behind are worth more than files a little ahead.
            let gap = commit.gaps.first().filter(|_| is_tip_complete).cloned();
            let kept = if gap.is_some() {
                Branch { saved: None, ..branch.clone() }
            } else {
                Branch { saved: Some(id), pending, ..branch.clone() }
            };
            writer.commit(|refs| {
                refs.add_commit(id, &commit)?;
                gap.iter().try_for_each(|_| refs.abandon(&Branch { tip: id, ..branch.clone() }))?;
                refs.set_branch(&kept)
            })?;
            Ok(gap.map(|gap| (gap, id)))
        })?;
        passed_over.map_or(Ok(()), |(gap, id)| bail!("{gap}; its files since then are in the commit {}", id.short()))
    }

    /// Without an outcome the commit only saves, and keeps its parent's step number.
    fn write_commit(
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
            Some(Outcome { status, timed_out, duration, streams: [stdin, stdout, stderr] }) => Event::Outcome {
                status: *status,
                timed_out: *timed_out,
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
