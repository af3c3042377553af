//! Puts a summary in the place of a conversation. Its steps keep all of it.

use anyhow::{Result, bail, ensure};
use coppice_runtime::Event;
use coppice_runtime::model::Usage;
use coppice_runtime::session::{Sender, StateUpdate};
use serde::Deserialize;

use super::conversation::{Conversation, observation};
use super::kernel;
use super::worker::Worker;
use crate::common::calls::output_of;
use crate::common::excerpts::brief;
use crate::common::server::Overflow;

const ASK: &str = "[coppice] A summary is about to take the place of this conversation. Write it now, and run no cell: the task, what is done and learned, the variables, files and children that matter, and what comes next.";
const SHORTER: &str = "Your last try was cut off at the limit of its length, so be much briefer.";
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MIN_EXCERPT_BYTES: usize = 1 << 10;
const LARGE_BYTES: u64 = 1 << 20;
const UNUSED_CELLS: u64 = 3;
const VARIABLES_TIMEOUT_MS: u64 = 20_000;

#[derive(Deserialize)]
struct Variable {
    name: String,
    r#type: String,
    bytes: u64,
    cells_unused: u64,
}

fn as_text(conversation: &Conversation) -> String {
    let parts = conversation.context().filter_map(|event| match event {
        Event::Observation(told) => Some(format!("{:?}: {}", told.from, told.text)),
        Event::Action(action) => Some(
            action.tool_calls.iter().fold(format!("You: {}", action.text), |text, call| text + "\n" + &call.arguments),
        ),
        _ => None,
    });
    Vec::from_iter(parts).join("\n\n")
}

fn about(variables: &[Variable]) -> String {
    let describe = |variable: &Variable| match variable.bytes {
        ..LARGE_BYTES => format!("{} ({})", variable.name, variable.r#type),
        bytes => format!("{} ({}, {} MiB)", variable.name, variable.r#type, bytes >> 20),
    };
    let unused =
        variables.iter().filter(|variable| variable.bytes >= LARGE_BYTES && variable.cells_unused >= UNUSED_CELLS);
    let [all, unused] =
        [Vec::from_iter(variables.iter().map(describe)), unused.map(|variable| variable.name.clone()).collect()];
    match (all.join(", "), unused.join(", ")) {
        (all, _) if all.is_empty() => all,
        (all, unused) if unused.is_empty() => format!("\n\nYour kernel has: {all}."),
        (all, unused) => format!(
            "\n\nYour kernel has: {all}.\nNo recent cell named the large ones in `del {unused}`; run that unless you need them."
        ),
    }
}

impl Worker {
    pub fn compact_if_due(&mut self) -> Result<()> {
        let record = self.me.record()?;
        let has_spoken = self.conversation.context().any(|event| matches!(event, Event::Action(_)));
        let will_be_asked = !self.conversation.is_at_rest() || !record.inbox.is_empty();
        let is_full = will_be_asked && self.conversation.context_tokens() >= record.setup.compact_at();
        let compacted = match has_spoken && (is_full || record.compaction.is_some()) {
            true => self.compact(record.compaction.as_deref().unwrap_or_default(), false),
            false => Ok(()),
        };
        // One that was asked for and has failed mustn't stand in the way of the next message.
        if record.compaction.is_some() && (compacted.is_ok() || !self.me.must_stop()) {
            self.me.update(|record| record.compaction = None)?;
        }
        compacted
    }

    /// Asks for a summary: first in one more message, which the cache pays for, and if that brings none, from an
    /// excerpt that shrinks until it fits. Also gives the size of that excerpt.
    fn summarize(&mut self, instructions: &str, has_overflowed: bool) -> Result<(String, Usage, Option<usize>)> {
        let (conversation, mut words) =
            (self.conversation.clone(), format!("{ASK} {instructions}").trim_end().to_owned());
        let (whole, mut usage) = (as_text(&conversation), Usage::default());
        let mut excerpt_bytes = has_overflowed.then_some(whole.len() / 2);
        loop {
            let question = excerpt_bytes.map_or(words.clone(), |most| format!("{}\n\n{words}", brief(&whole, most)));
            let question = observation(Sender::Prompt, question);
            let events = Vec::from_iter(conversation.context().filter(|_| excerpt_bytes.is_none()).chain([&question]));
            match self.ask("compacting", (conversation.system().unwrap_or_default(), excerpt_bytes.is_none()), &events)
            {
                Ok(action) => {
                    usage = action.usage.into_iter().chain([usage]).sum();
                    if action.is_cut_off {
                        ensure!(
                            !words.ends_with(SHORTER),
                            "the summary was cut off twice, so the conversation stays as it is"
                        );
                        words = format!("{words} {SHORTER}");
                        continue;
                    }
                    if action.tool_calls.is_empty() && !action.text.trim().is_empty() {
                        return Ok((action.text, usage, excerpt_bytes));
                    }
                    if excerpt_bytes.replace(whole.len()).is_some() {
                        bail!("the model wrote no summary, so the conversation can't be compacted");
                    }
                }
                Err(error) if error.is::<Overflow>() && excerpt_bytes.is_none_or(|most| most > MIN_EXCERPT_BYTES) => {
                    excerpt_bytes = Some(excerpt_bytes.unwrap_or(whole.len()) / 2);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The kernel's largest variables. Empty if the kernel can't say.
    fn variables(&mut self) -> Result<Vec<Variable>> {
        let (executed, output) = self.at_tip(|worker| {
            let mut exec = worker.exec(kernel::VARIABLES);
            exec.timeout_ms = Some(VARIABLES_TIMEOUT_MS);
            Ok(output_of(&worker.client, &exec))
        })?;
        self.note_step(&executed.step)?;
        let lines = output.split(|byte| *byte == b'\n');
        Ok(lines.filter_map(|line| serde_json::from_slice(line).ok()).next_back().unwrap_or_default())
    }

    pub fn compact(&mut self, instructions: &str, has_overflowed: bool) -> Result<()> {
        let (tokens_before, (summary, usage, fitting_bytes)) =
            (self.conversation.context_tokens(), self.summarize(instructions, has_overflowed)?);
        let mut text = format!(
            "[coppice] This summary stands for the conversation so far, all of which rlm.history() has.\n\n{summary}"
        );
        text += &about(&self.variables()?);
        let is_child = self.me.record()?.birth.is_some();
        let request = self.conversation.events().rev().find_map(|event| match event {
            Event::Observation(told) if told.from == Sender::User => Some(&told.text),
            Event::Observation(told) if is_child && told.from == Sender::Agent && told.text.contains("[parent] ") => {
                Some(&told.text)
            }
            _ => None,
        });
        text.extend(self.conversation.open_goal().map(|goal| format!("\n\nYour goal: {}", goal.text)));
        let most = fitting_bytes.map_or(MAX_REQUEST_BYTES, |bytes| MAX_REQUEST_BYTES.min(bytes / 2));
        text.extend(request.map(|text| format!("\n\nThe last request was:\n{}", brief(text, most))));
        self.push(Event::StateUpdate(StateUpdate::Compacted { tokens_before, usage }));
        self.push(observation(Sender::Notice, text));
        self.flush()
    }
}
