//! Commits what a sandbox has come to.

use anyhow::Result;
use coppice_trace::{Branch, Commit, Event, Id, Writer};
use jiff::Timestamp;

use super::diff::Comparison;
use crate::api::{ChangeKind, Step};
use crate::live::{Ending, Live, Occasion, Outcome, State};
use crate::runtime::Runtime;

impl Runtime {
    pub(super) fn commit_step(
        &self,
        branch: &Branch,
        live: &mut Live,
        occasion: Occasion,
        warn: impl Fn(String),
    ) -> Result<Step> {
        let in_use = self.users.read();
        let step = live.capture(self, (branch.tip, occasion), |live, mut writer, state| {
            let (id, commit) = self.write_commit(&mut writer, branch, live, state, occasion)?;
            let moved = Branch { is_paused: branch.is_paused, ..Branch::new(branch.name.clone(), id) };
            writer.commit(|refs| refs.add_commit(id, &commit).and_then(|()| refs.set_branch(&moved)))?;
            Ok(Step::new(id, commit))
        })?;
        drop(in_use);
        self.warm.note_step(step.id, &step.commit);
        let Commit { branch, step: number, events, gaps, .. } = &step.commit;
        for event in events {
            if let Event::LimitReached { reason } = event {
                warn(format!("{branch} {reason}"));
            }
        }
        for gap in gaps {
            warn(format!("{branch}@{number} is incomplete, and can be forked only with --files-only: {gap}"));
        }
        Ok(step)
    }

    pub(super) fn write_commit(
        &self,
        writer: &mut Writer,
        branch: &Branch,
        live: &Live,
        state: State,
        occasion: Occasion,
    ) -> Result<(Id, Commit)> {
        let parent = self.store.refs(|refs| refs.lineage(branch.tip))?;
        let mut events = [&branch.pending[..], &state.agent_events, &live.events].concat();
        match occasion {
            Occasion::Command(Outcome { status, ending, duration, streams: [stdin, stdout, stderr] }) => {
                let command = events.iter().rposition(|event| matches!(event, Event::Command { .. }));
                let outcome = Event::Outcome {
                    status: *status,
                    timed_out: *ending == Some(Ending::Timeout),
                    duration_us: duration.as_micros() as u64,
                    stdin: stdin.store(writer)?,
                    stdout: stdout.store(writer)?,
                    stderr: stderr.store(writer)?,
                };
                events.insert(command.map_or(events.len(), |command| command + 1), outcome);
            }
            Occasion::Save => events.push(Event::Saved),
            Occasion::ModelRequest | Occasion::AgentExit => {}
        }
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
            step: parent.step + u64::from(!matches!(occasion, Occasion::Save)),
            branch: branch.name.clone(),
            time: Timestamp::now(),
            policy: writer.save(&live.policy)?,
            files: state.files,
            processes: state.processes,
            shell: state.shell,
            agent: state.agent,
            gaps: state.gaps,
            events,
        };
        Ok((writer.save(&commit)?, commit))
    }
}
