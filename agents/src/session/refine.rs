//! Tells the model of its harness, and has it plan edits to that in the background. Both only ever append.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use anyhow::{Result, anyhow, ensure};
use coppice_runtime::model::Usage;
use coppice_runtime::session::{Observation, Sender, StateUpdate};
use coppice_runtime::{Client, Error, Event, LogFailure};
use serde::Deserialize;
use serde_json::json;

use super::conversation::{Conversation, observation};
use super::provider::Provider;
use super::worker::{Handle, Worker};
use crate::common::excerpts::brief;
use crate::common::replies::object_in;
use crate::common::server::Progress;
use crate::session::harness::{Contents, Edit, EntryKind, HarnessEntry};

const TRIES: usize = 3;
const MAX_EDITS: usize = 3;
/// About how much of the harness's entries the model is shown, all together.
const MAX_SHOWN_BYTES: usize = 64 << 10;
const ASK: &str = r#"[coppice] Step back from the task, and run no cell. Which smallest edit to your harness would have made this session go better, and would help on other tasks too? Answer with one JSON object:
{"reason": "one sentence", "edits": [{"how": "create|update|delete", "kind": "note|memory|skill|subagent", "name": "NAME", "text": "...", "code": "a skill's Python", "old": "in an update, the part that text or code replaces"}]}
Leave out the fields that you don't need. Make up to three edits, and none if nothing is worth keeping. The harness, the user's feedback and any instructions follow."#;

#[derive(Deserialize)]
struct Proposal {
    #[serde(default)]
    reason: String,
    edits: Vec<Edit>,
}

struct Plan {
    reason: String,
    before: Contents,
    after: Contents,
}

/// A refinement that is being planned on another thread. Dropping it gives the plan up.
pub struct Planning {
    thread: Option<JoinHandle<(Result<Plan>, Usage)>>,
    is_dropped: Arc<AtomicBool>,
}

impl Planning {
    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Planning {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::Relaxed);
    }
}

fn describe(entry: &HarnessEntry) -> String {
    let HarnessEntry { kind, name, description, text, .. } = entry;
    match kind {
        EntryKind::Note => format!("note {name}: {}", text.trim()),
        EntryKind::Skill if entry.code.is_some() => format!("skill {name} (import {name}): {description}"),
        _ => format!("{kind} {name}: {description}"),
    }
}

struct Planner {
    me: Handle,
    client: Client,
    provider: Arc<Provider>,
    conversation: Conversation,
    usage: Usage,
}

impl Planner {
    fn plan(&mut self, before: Contents, question: String) -> Result<Plan> {
        let (mut aside, mut fault) = (vec![observation(Sender::Prompt, question)], String::new());
        for _ in 0..TRIES {
            self.me.check_limits()?;
            let (system, events) =
                (self.conversation.system().unwrap_or_default(), self.conversation.context().chain(&aside));
            let action = self.provider.ask(&self.client, (system, true), events, None, &|progress| {
                if let Progress::Wasted(usage) = progress {
                    self.me.spend(usage).or_warn("count a session's tokens");
                }
            })?;
            self.usage = action.usage.into_iter().chain([self.usage]).sum();
            self.me.spend(self.conversation.cost_of(&action))?;
            let planned = object_in::<Proposal>(&action.text).map_err(|fault| anyhow!(fault)).and_then(|proposal| {
                ensure!(!action.is_cut_off, "it was cut off at the limit of its length");
                ensure!(proposal.edits.len() <= MAX_EDITS, "it has more than {MAX_EDITS} edits");
                let after = proposal.edits.iter().try_fold(before.clone(), |contents, edit| contents.edited(edit))?;
                Ok(Plan { reason: brief(&proposal.reason, 1000), before: before.clone(), after })
            });
            fault = match planned {
                Ok(plan) => return Ok(plan),
                Err(fault) => format!("{fault:#}"),
            };
            let results = action.tool_calls.iter().map(|call| {
                let (id, text) = (call.id.clone(), "No cell runs now.".to_owned());
                Event::Observation(Observation::new(Sender::Cell, id, text, true))
            });
            let complaint = format!("[coppice] That can't be used: {fault}. Answer again, with one JSON object.");
            aside.extend(
                [Event::Action(action.clone())]
                    .into_iter()
                    .chain(results)
                    .chain([observation(Sender::Prompt, complaint)]),
            );
        }
        Err(anyhow!("the model gave {TRIES} plans that can't be used; of the last, {fault}"))
    }
}

impl Worker {
    /// Tells the model how the harness differs from what it was last told, whoever changed it.
    pub fn tell_harness(&mut self) -> Result<()> {
        let contents = self.me.record()?.setup.harness().read()?;
        let (all, known) = (contents.entries(), self.conversation.known_harness().cloned().unwrap_or_default());
        let key = |entry: &HarnessEntry| format!("{} {}", entry.kind, entry.name);
        let entries = BTreeMap::from_iter(all.iter().map(|entry| (key(entry), contents.digest_of(entry))));
        if entries == known {
            return Ok(());
        }
        let changed = all.iter().filter(|entry| known.get(&key(entry)) != entries.get(&key(entry))).map(describe);
        let gone = known
            .keys()
            .filter(|key| !entries.contains_key(*key))
            .map(|key| format!("{key} is deleted, and no longer holds"));
        let opening = if known.is_empty() { "Your harness has:" } else { "Your harness has changed:" };
        let text = changed.chain(gone).fold(format!("[coppice] {opening}"), |text, line| format!("{text}\n- {line}"));
        self.push(Event::StateUpdate(StateUpdate::Harness { entries }));
        self.push(observation(Sender::Notice, text));
        Ok(())
    }

    /// At a turn's boundary: starts the plan that is asked for, or applies the one that is ready.
    pub fn tend_refinement(&mut self) -> Result<()> {
        let record = self.me.record()?;
        let Some(thread) = self.planning.take_if(|planning| planning.is_done()).and_then(|mut done| done.thread.take())
        else {
            return record
                .refinement
                .filter(|_| self.planning.is_none())
                .map_or(Ok(()), |words| self.begin_planning(&words));
        };
        let (plan, usage) = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        if plan.is_err() && self.me.must_stop() {
            return Ok(());
        }
        let applied = plan.and_then(|Plan { reason, before, after }| {
            record.check_may_edit_harness()?;
            let apply = || record.setup.harness().apply(&self.me.name, &reason, &before, &after);
            Ok(((before != after).then(apply).transpose()?.map(|refinement| refinement.id), reason.clone()))
        });
        let (refinement, reason) = applied.unwrap_or_else(|error| (None, format!("It failed: {}", Error::from(error))));
        self.me.update(|record| record.refinement = None)?;
        self.push(Event::StateUpdate(StateUpdate::Refined { refinement, reason, usage }));
        self.tell_harness()
    }

    fn begin_planning(&mut self, instructions: &str) -> Result<()> {
        let contents = self.me.record()?.setup.harness().read()?;
        let (mut entries, history) = (contents.entries(), self.history()?);
        let most = MAX_SHOWN_BYTES / entries.len().max(1);
        entries
            .iter_mut()
            .flat_map(|entry| [&mut entry.text].into_iter().chain(&mut entry.code))
            .for_each(|text| *text = brief(text, most));
        let feedback =
            Vec::from_iter(history.entries.iter().filter(|entry| matches!(entry.event, Event::Feedback { .. })));
        let question =
            format!("{ASK}\n{}", json!({ "harness": entries, "feedback": feedback, "instructions": instructions }));
        let (me, is_dropped) = (self.me.clone(), Arc::<AtomicBool>::default());
        let (hasty, flag) = (me.hasty_client()?, is_dropped.clone());
        let client = hasty.clone().hanging_up_when(move || flag.load(Ordering::Relaxed) || hasty.is_cancelled());
        let mut planner = Planner {
            me,
            client,
            provider: self.provider()?,
            conversation: self.conversation.clone(),
            usage: Usage::default(),
        };
        let thread = std::thread::Builder::new()
            .name("refine".into())
            .spawn(move || (planner.plan(contents, question), planner.usage))?;
        self.planning = Some(Planning { thread: Some(thread), is_dropped });
        Ok(())
    }
}
