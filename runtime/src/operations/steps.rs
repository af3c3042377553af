//! Commits what a sandbox has come to.

use std::collections::BTreeSet;

use anyhow::Result;
use coppice_trace::effect::{Effect, EffectKind, Reversibility};
use coppice_trace::{Branch, Commit, Event, Id, Writer};

use super::diff::Comparison;
use crate::api::{Change, ChangeKind, Step};
use crate::live::{Ending, LEFT_OUT, Live, Occasion, Outcome, State};
use crate::runtime::{Runtime, Turn};

const MAX_REFUSALS_TOLD: usize = 10;

impl Runtime {
    /// If a review refuses it, the step that comes back is the refusal's.
    pub(super) fn commit_step(
        &self,
        turn: &mut Turn,
        branch: &Branch,
        occasion: Occasion,
        warn: &dyn Fn(String),
    ) -> Result<Step> {
        let in_use = self.store.in_use();
        let step = if !turn.is_replay && self.supervisor(&branch.name, turn.live()?).attends_to(EffectKind::Step) {
            self.commit_reviewed(turn, branch, occasion, warn)?
        } else {
            let step = turn.live()?.capture(self, (branch.tip, occasion), false, |live, mut writer, state| {
                let (id, commit, _) = self.write_commit(&mut writer, branch, live, state, occasion)?;
                writer
                    .commit(|refs| refs.add_commit(id, &commit).and_then(|()| refs.set_branch(&branch.moved_to(id))))?;
                Ok(Step::new(id, commit))
            })?;
            self.announce_commit(branch, Some(step.id), &step.commit);
            step
        };
        drop(in_use);
        self.warm.note_step(step.id, &step.commit);
        warnings_about(&step.commit).into_iter().for_each(warn);
        Ok(step)
    }

    pub(super) fn write_commit(
        &self,
        writer: &mut Writer,
        branch: &Branch,
        live: &Live,
        state: State,
        occasion: Occasion,
    ) -> Result<(Id, Commit, Vec<Change>)> {
        let parent = self.store.refs(|refs| refs.lineage(branch.tip))?;
        let mut events = [&branch.pending[..], &state.agent_events, &live.events].concat();
        let interim = state.interim.or(Event::interim_in(&events)).map(|id| Event::Interim { id });
        events.retain(|event| !matches!(event, Event::Interim { .. }));
        events.splice(..0, interim);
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
            _ => {}
        }
        let background = live.take_background_output();
        if !background.bytes.is_empty() {
            events.push(Event::BackgroundOutput { output: background.store(writer)? });
        }
        let comparison = Comparison { objects: &*writer, policy: &live.policy, layout: &live.layout };
        let changes = comparison.between(parent.files, state.files)?;
        if !changes.is_empty() {
            let count = |kind| changes.iter().filter(|change| change.change == kind).count() as u64;
            let (added, modified, deleted) =
                (count(ChangeKind::Added), count(ChangeKind::Modified), count(ChangeKind::Deleted));
            events.push(Event::FilesChanged { added, modified, deleted, mark: Reversibility::Reversible });
        }
        let merged = events
            .iter()
            .filter_map(|event| if let Event::Merged { from, base: None, .. } = event { Some(*from) } else { None });
        let mut commit = Commit::new(branch.name.clone(), branch.policy, state.files);
        commit.parents = [branch.tip].into_iter().chain(merged).collect();
        commit.step = parent.step + u64::from(!matches!(occasion, Occasion::Save));
        (commit.processes, commit.shell, commit.agent) = (state.processes, state.shell, state.agent);
        (commit.gaps, commit.events) = (state.gaps, events);
        Ok((writer.save(&commit)?, commit, changes))
    }
}

fn warnings_about(Commit { branch, step, events, gaps, .. }: &Commit) -> Vec<String> {
    let (mut warnings, mut refusals) = (Vec::new(), BTreeSet::new());
    for event in events {
        match event {
            Event::LimitReached { reason } => warnings.push(format!("{branch} {reason}")),
            Event::Refused { effect: Effect::Connection(to), by, reason } if by != "network" => {
                refusals
                    .insert(format!("{branch} was refused a connection to {}:{} ({by}): {reason}", to.host, to.port));
            }
            _ => {}
        }
    }
    warnings.extend(refusals.into_iter().take(MAX_REFUSALS_TOLD));
    warnings.extend(
        gaps.iter()
            .filter(|gap| gap.reason != LEFT_OUT)
            .map(|gap| format!("{branch}@{step} is incomplete, and can be forked only with --files-only: {gap}")),
    );
    warnings
}
