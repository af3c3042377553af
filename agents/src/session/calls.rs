//! What a kernel can ask of its session. Any code in the branch can ask it, so nothing here is taken on trust.

use anyhow::{Context, Result, bail};
use coppice_runtime::session::{GoalState, StateUpdate};
use coppice_runtime::{Error, Event, OnConflict, api};
use serde::Deserialize;
use serde_json::{Value, json};

use super::children::{Role, Spawn};
use super::conversation::Conversation;
use super::kernel::RESUME;
use super::record::Heartbeat;
use super::worker::Worker;
use crate::session::harness::{Edit, EntryKind};

#[derive(Deserialize)]
#[serde(tag = "call", rename_all = "snake_case")]
pub enum Call {
    Attached,
    Done { cell: Value, succeeded: bool },
    Spawn(Spawn),
    Merge { name: String, on_conflict: OnConflict },
    Children,
    Wait { name: String },
    StopWaiting { name: String },
    Status { name: String },
    Stop { name: String },
    Changes { name: String },
    Send { text: String, role: Role, name: Option<String> },
    History { name: Option<String> },
    Output { step: u64 },
    Skills,
    Entries { kind: Option<EntryKind> },
    Read { kind: EntryKind, name: String },
    Edit(Edit),
    Undo { refinement: u64 },
    Refine { instructions: String },
    RefineStatus,
    Compact { instructions: String },
    CompactStatus,
    Complete,
    GoalStatus,
    Heartbeat { seconds: Option<f64>, text: String },
}

pub enum StepCall {
    Spawn(Box<Spawn>),
    Merge(String, OnConflict),
}

pub enum Answer {
    Now(Value),
    /// The answer comes when the named child has settled.
    Later(String),
    /// One of the waits for the named child is given up.
    NoLonger(String),
    AtStep(StepCall),
    Attached,
    Done {
        cell: Value,
        succeeded: bool,
    },
}

pub fn reply(id: u64, outcome: Result<Value>) -> Value {
    match outcome.map_err(Error::from) {
        Ok(result) => json!({ "id": id, "result": result }),
        Err(error) => json!({ "id": id, "error": error.message }),
    }
}

fn listed(changes: &[api::Change]) -> Value {
    let is_the_agents =
        |change: &&api::Change| !matches!(change.left_out, Some(api::LeftOut::Git | api::LeftOut::Ignored));
    changes.iter().filter(is_the_agents).map(|change| json!({ "path": change.path, "change": change.change })).collect()
}

impl Worker {
    pub fn perform(&mut self, id: u64, call: Call) -> Result<Answer> {
        let (record, name) = (self.me.record()?, self.me.name.clone());
        let (harness, host) = (record.setup.harness(), self.me.host.clone());
        if matches!(call, Call::Edit(_) | Call::Undo { .. } | Call::Refine { .. }) {
            record.check_may_edit_harness()?;
            host.table().pace(&name, "edits of the harness")?;
        }
        Ok(Answer::Now(match call {
            Call::Attached => return Ok(Answer::Attached),
            Call::Done { cell, succeeded } => return Ok(Answer::Done { cell, succeeded }),
            Call::Spawn(spawn) => return self.consider_spawn(spawn),
            // The cell is taken up again just after that merge.
            Call::Merge { .. }
                if self.is_recovering
                    && let Some(changes) = self.last_merge()? =>
            {
                self.is_recovering = false;
                changes
            }
            Call::Merge { name, on_conflict } => {
                return Ok(Answer::AtStep(StepCall::Merge(self.child(&name)?, on_conflict)));
            }
            Call::Wait { name } => {
                let child = self.child(&name)?;
                let family = host.table().family(&child);
                family.iter().for_each(|member| host.wake(member));
                return Ok(Answer::Later(child));
            }
            Call::StopWaiting { name } => return Ok(Answer::NoLonger(self.child(&name)?)),
            Call::Children => host.table().children(&name).into_keys().collect(),
            Call::Status { name } => {
                let (child, mut table) = (self.child(&name)?, host.table());
                let (is_running, child) = (!table.is_settled(&child), table.describe(&child)?);
                let state = if is_running {
                    "running"
                } else if child.stop.is_some() {
                    "stopped"
                } else {
                    "idle"
                };
                let (reason, tokens) = (child.stop.map(|stop| stop.reason), child.cost.usage.total_tokens());
                json!({ "name": name, "state": state, "reason": reason, "turns": child.cost.calls, "tokens": tokens })
            }
            Call::Stop { name } => {
                let child = self.child(&name)?;
                let family = host.table().family(&child);
                host.interrupt(&family, "its parent stopped it").map(|()| "stopped")?.into()
            }
            Call::Changes { name } => {
                let child = self.child(&name)?;
                let mut diff = api::Diff::new(&child);
                diff.from = host.record(&child)?.birth.map(|birth| birth.step.to_string());
                listed(&self.client.call(&diff)?)
            }
            Call::Send { text, role, name } => self.send(id, text, role, name)?.into(),
            Call::History { name: None } => json!(self.history()?.entries),
            Call::History { name: Some(name) } => {
                let child = self.child(&name)?;
                json!(Conversation::of(&host.log(&child)?, Some(record.depth + 1)).entries)
            }
            Call::Output { step } => self.output_at(step)?.into(),
            Call::Skills => {
                let contents = harness.read()?;
                let (files, digest) = contents.skills();
                json!({ "files": files, "digest": digest })
            }
            Call::Entries { kind } => {
                let entries =
                    harness.read()?.entries().into_iter().filter(|entry| kind.is_none_or(|kind| kind == entry.kind));
                entries
                    .map(|entry| json!({ "kind": entry.kind, "name": entry.name, "description": entry.description }))
                    .collect()
            }
            Call::Read { kind, name } => {
                json!(harness.read()?.entry(kind, &name).with_context(|| format!("there is no {kind} {name:?}"))?)
            }
            Call::Edit(edit) => {
                let reason = format!("{:?}d the {} {}", edit.how, edit.kind, edit.name);
                json!({ "refinement": harness.change(&name, &reason, |contents| contents.edited(&edit))?.id })
            }
            Call::Undo { refinement } => json!({ "refinement": harness.roll_back(refinement, &name)?.id }),
            Call::Refine { .. } if record.refinement.is_some() => bail!("a refinement is being planned already"),
            Call::Refine { instructions } => {
                self.me.update(|record| record.refinement = Some(instructions)).map(|()| "planning")?.into()
            }
            Call::RefineStatus => {
                let done = self.conversation.updates().filter_map(|update| match update {
                    StateUpdate::Refined { refinement, reason, .. } => {
                        let diff =
                            refinement.and_then(|id| harness.refinement(id).ok()).map(|refinement| refinement.diff);
                        Some(json!({ "refinement": refinement, "reason": reason, "diff": diff }))
                    }
                    _ => None,
                });
                json!({ "state": if record.refinement.is_some() { "planning" } else { "idle" }, "done": Vec::from_iter(done) })
            }
            Call::Compact { instructions } => {
                self.me.update(|record| record.compaction = Some(instructions)).map(|()| "due")?.into()
            }
            Call::CompactStatus => json!({
                "state": if record.compaction.is_some() { "due" } else { "idle" },
                "tokens": self.conversation.context_tokens(),
                "threshold": record.setup.compact_at(),
                "compactions": self.conversation.updates().filter(|update| matches!(update, StateUpdate::Compacted { .. })).count(),
            }),
            Call::Complete => {
                let goal = self.conversation.open_goal().context("you have no goal")?.clone();
                self.append(Event::StateUpdate(StateUpdate::Goal(goal.in_state(GoalState::Claimed))))?;
                record.setup.gate.map_or("complete", |_| "the gate will judge that when you end your turn").into()
            }
            Call::GoalStatus => {
                let goal = self.conversation.goal();
                let (text, state) = (goal.map(|goal| &goal.text), goal.map(|goal| goal.state));
                json!({ "text": text, "state": state, "tokens_left": record.goal_tokens_left() })
            }
            Call::Heartbeat { seconds, text } => {
                let heartbeat = seconds.map(|seconds| Heartbeat::new((seconds * 1e3) as u64, text)).transpose()?;
                self.me.update(|record| record.heartbeat = heartbeat)?;
                seconds.map_or("cleared", |_| "set").into()
            }
        }))
    }

    pub fn perform_at_step(&mut self, call: StepCall) -> Result<Value> {
        match call {
            StepCall::Spawn(spawn) => self.spawn(*spawn).map(Into::into),
            StepCall::Merge(child, on_conflict) => {
                let mut merge = api::Merge::new(child, &self.me.name);
                (merge.project_only, merge.on_conflict) = (true, on_conflict);
                let merged = self.client.call(&merge)?;
                merged.step.iter().try_for_each(|step| self.note_step(step))?;
                if let Some(refusal) = merged.refusal {
                    bail!("the {} refused the merge: {}", refusal.by, refusal.reason);
                }
                Ok(listed(&merged.changes))
            }
        }
    }

    fn last_merge(&self) -> Result<Option<Value>> {
        let shown = self.client.call(&api::Show::new(self.tip.0.to_string()))?;
        Ok(shown
            .step
            .commit
            .events
            .iter()
            .any(|event| matches!(event, Event::Merged { .. }))
            .then(|| listed(&shown.changes)))
    }

    /// The output of all parts of the cell that the step belongs to.
    fn output_at(&self, step: u64) -> Result<String> {
        let log = self.me.host.log(&self.me.name)?;
        let has = |step: &api::Step, is_it: fn(&Event) -> bool| step.commit.events.iter().any(is_it);
        let begins = |step: &api::Step| {
            has(step, |event| matches!(event, Event::Command { command, .. } if command.bytes() != RESUME.as_bytes()))
        };
        let first = log
            .get(..=step as usize)
            .with_context(|| format!("there is no step {step}"))?
            .iter()
            .rposition(begins)
            .unwrap_or(0);
        let parts = [&log[first]].into_iter().chain(log[first + 1..].iter().take_while(|step| !begins(step)));
        let parts = parts.filter(|step| has(step, |event| matches!(event, Event::Outcome { .. })));
        parts.map(|step| Ok(self.client.call(&api::Show::new(step.id.to_string()))?.stdout)).collect()
    }

    /// The whole conversation, with the feedback that its steps have by now.
    pub fn history(&self) -> Result<Conversation> {
        let log = self.me.host.log(&self.tip.0.to_string())?;
        let mut whole = Conversation::of(&log, Some(self.me.record()?.depth));
        whole.entries.extend(
            self.conversation.entries[self.saved..].iter().filter(|entry| entry.event.is_of_session()).cloned(),
        );
        Ok(whole)
    }
}
