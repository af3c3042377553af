//! Commits what a branch's machine has come to, as a step.

use std::collections::BTreeSet;

use anyhow::Result;
use coppice_machine::{Caller, CaptureOptions, Captured, Ending, Outcome, Snapshot};
use coppice_runtime::api::{Change, ChangeKind, Step};
use coppice_trace::effect::{Effect, EffectKind, Reversibility};
use coppice_trace::merge::Plan;
use coppice_trace::{BranchRef, Commit, Event, Id, Refs, Store, Writer};

use super::BranchGuard;
use crate::history::changes::Comparison;
use crate::merge::Incoming;
use crate::space::HOW_TO_FREE;

const MAX_REFUSALS_TOLD: usize = 10;

/// Why a commit is made.
#[derive(Clone, Copy)]
pub(super) enum Trigger<'a> {
    Command(&'a Outcome),
    /// The agent's oldest model request for which no step has been taken yet.
    ModelRequest,
    /// The agent has come to rest at its prompt.
    Rest,
    AgentExit,
    /// No command ran: it was refused, or a session had something to record.
    Events,
    /// A spawned command has ended, or a client has changed files.
    Beside,
    /// The daemon has changed files.
    Edit,
    /// A save, which keeps its parent's step number.
    Save,
}

/// A commit that is in a writer, and that no ref names yet.
pub(super) struct Draft {
    pub id: Id,
    pub commit: Commit,
    pub changes: Vec<Change>,
}

impl BranchGuard {
    /// Captures the machine, commits that, and moves the branch's ref there. If a review refuses the step, the one that
    /// comes back is the refusal's.
    pub(super) fn commit_step(&mut self, trigger: Trigger, warn: &dyn Fn(String)) -> Result<Step> {
        let branch = self.branch.clone();
        let head = self.head()?;
        let step = if !self.is_replay && self.supervisor()?.attends_to(EffectKind::Step) {
            self.commit_reviewed(&head, trigger, warn)?
        } else {
            let (in_use, mut writer) = (branch.shared.store.in_use(), branch.shared.store.writer());
            let options = trigger.options(&branch.shared.store, &head)?;
            let snapshot = self.machine_mut()?.capture(&branch.shared.engine, &branch.log, &mut writer, options)?;
            let Draft { id, commit, .. } = draft(&branch.shared.store, &mut writer, &head, &snapshot, trigger)?;
            let publish = |refs: &Refs| refs.add_commit(id, &commit).and_then(|()| refs.set_branch(&head.moved_to(id)));
            // No run goes on from a step that was to keep only its files, so the run's last step syncs the index for it.
            match trigger {
                Trigger::ModelRequest if commit.gaps.iter().any(|gap| gap.reason == coppice_trace::Gap::LEFT_OUT) => {
                    writer.commit_lazily(publish)
                }
                _ => writer.commit(publish),
            }?;
            snapshot.acknowledge(&in_use);
            branch.log.publish_commit(&head.pending, Some(id), &commit);
            Step::new(id, commit)
        };
        tracing::debug!(id = ?step.id, step = step.commit.step, gaps = step.commit.gaps.len(), "committed");
        branch.shared.engine.pool.note_step(step.id, &step.commit);
        // A command's user hears of a host each time, and those who follow an agent once.
        let is_news = |host: &str| {
            matches!(trigger, Trigger::Command(_) | Trigger::Beside) || branch.reported_hosts.lock().insert(host.into())
        };
        warnings_about(&step.commit, is_news).into_iter().for_each(warn);
        if matches!(trigger, Trigger::Command(_))
            && let Some(shortage) = branch.shared.space.shortage()
        {
            warn(format!("{} {shortage}; {HOW_TO_FREE}", branch.name));
        }
        Ok(step)
    }

    /// Writes changes to the machine's files, and commits a step that has `event` for them. Returns what was written too.
    pub fn commit_edit(&mut self, incoming: &Incoming, event: Event, caller: &dyn Caller) -> Result<(Step, Plan)> {
        let plan = self.edit(incoming, event, caller)?;
        Ok((self.commit_step(Trigger::Edit, &|warning| caller.warn(warning))?, plan))
    }

    /// Plans and writes while the processes are stopped, so that none can write between the comparison and the change.
    pub(super) fn edit(&mut self, incoming: &Incoming, event: Event, caller: &dyn Caller) -> Result<Plan> {
        let plan = self.machine()?.while_frozen(|| incoming.write(caller))?;
        self.release(caller)?;
        self.branch.log.record(event);
        Ok(plan)
    }
}

impl Trigger<'_> {
    /// The options for capturing the next commit after `head`. They leave the agent unsealed.
    pub fn options(self, store: &Store, head: &BranchRef) -> Result<CaptureOptions> {
        let next = store.refs(|refs| refs.lineage(head.tip))?.step + 1;
        Ok(CaptureOptions {
            parent: head.tip,
            step: (!matches!(self, Self::Save)).then_some(next),
            is_for_request: matches!(self, Self::ModelRequest),
            is_for_rest: matches!(self, Self::Rest),
            seals_agent: false,
        })
    }
}

/// Writes the commit of a snapshot, as the child of the branch's tip.
pub(super) fn draft(
    store: &Store,
    writer: &mut Writer,
    head: &BranchRef,
    snapshot: &Snapshot,
    trigger: Trigger,
) -> Result<Draft> {
    let Captured { files, processes, shell, gaps, agent, events, interim } = snapshot.captured.clone();
    let parent = store.refs(|refs| refs.lineage(head.tip))?;
    let mut events = [head.pending.clone(), events].concat();
    let interim = interim.or(Event::interim_in(&events)).map(|id| Event::Interim { id });
    events.retain(|event| !matches!(event, Event::Interim { .. }));
    events.splice(..0, interim);
    match trigger {
        Trigger::Command(Outcome { status, ending, duration, streams: [stdin, stdout, stderr] }) => {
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
        Trigger::Rest => events.push(Event::Rested),
        Trigger::Save => events.push(Event::Saved),
        _ => {}
    }
    let background = &snapshot.background_output;
    if !background.bytes.is_empty() {
        events.push(Event::BackgroundOutput { output: background.store(writer)? });
    }
    let machine = snapshot.machine();
    let comparison = Comparison { objects: &*writer, policy: &machine.policy, layout: &machine.layout };
    let changes = comparison.between(parent.files, files)?;
    if !changes.is_empty() {
        let count = |kind| changes.iter().filter(|change| change.change == kind).count() as u64;
        let (added, modified, deleted) =
            (count(ChangeKind::Added), count(ChangeKind::Modified), count(ChangeKind::Deleted));
        events.push(Event::FilesChanged { added, modified, deleted, mark: Reversibility::Reversible });
    }
    let merged = events
        .iter()
        .filter_map(|event| if let Event::Merged { from, base: None, .. } = event { Some(*from) } else { None });
    let mut commit = Commit::new(head.name.clone(), head.policy, files);
    commit.parents = [head.tip].into_iter().chain(merged).collect();
    commit.step = parent.step + u64::from(!matches!(trigger, Trigger::Save));
    (commit.processes, commit.shell, commit.agent) = (processes, shell, agent);
    (commit.gaps, commit.events) = (gaps, events);
    Ok(Draft { id: writer.save(&commit)?, commit, changes })
}

/// How the warning about a refused connection goes on after the branch's name.
pub const REFUSED: &str = "was refused a connection";

pub fn warnings_about(
    Commit { branch, step, events, gaps, .. }: &Commit,
    is_news: impl Fn(&str) -> bool,
) -> Vec<String> {
    let (mut warnings, mut refusals) = (Vec::new(), BTreeSet::new());
    for event in events {
        match event {
            Event::LimitReached { reason } => warnings.push(format!("{branch} {reason}")),
            Event::UserLacking { reason } => warnings.push(format!("{branch} {reason}; see `coppice doctor`")),
            Event::Refused { effect: Effect::Connection(to), by, reason }
                if by != "network" && !event.is_expected_refusal() && is_news(&to.host) =>
            {
                // The policy's reason names the host.
                let place = if reason.starts_with(&to.host) {
                    String::new()
                } else if to.port == 0 {
                    format!(" to {} ({by})", to.host)
                } else {
                    format!(" to {}:{} ({by})", to.host, to.port)
                };
                refusals.insert(format!("{branch} {REFUSED}{place}: {reason}"));
            }
            _ => {}
        }
    }
    warnings.extend(refusals.into_iter().take(MAX_REFUSALS_TOLD));
    warnings.extend(
        gaps.iter()
            .filter(|gap| gap.reason != coppice_trace::Gap::LEFT_OUT)
            .map(|gap| format!("{branch}@{step} is incomplete, and can be forked only with --files-only: {gap}")),
    );
    warnings
}
