//! A session's events. All that it knows is read from them, so a step that comes back brings its conversation along.

use std::collections::BTreeMap;
use std::sync::Arc;

use coppice_runtime::Event;
use coppice_runtime::api::Step;
use coppice_runtime::model::{ToolCall, Usage};
use coppice_runtime::session::{Action, Evaluation, Goal, GoalState, Observation, Sender, StateUpdate};

use super::Entry;

#[derive(Clone, Default)]
pub struct Conversation {
    pub entries: Vec<Arc<Entry>>,
}

/// The depth of the last conversation that began in a history.
pub fn depth_in(log: &[Step]) -> Option<u32> {
    log.iter().flat_map(|step| &step.commit.events).rev().find_map(|event| match event {
        Event::StateUpdate(StateUpdate::Started { depth, .. }) => Some(*depth),
        _ => None,
    })
}

pub fn observation(from: Sender, text: String) -> Event {
    Event::Observation(Observation::new(from, String::new(), text, false))
}

/// The size of what the model wrote in a reply.
fn bytes_in(action: &Action) -> usize {
    action.text.len() + action.tool_calls.iter().map(|call| call.arguments.len()).sum::<usize>()
}

impl Conversation {
    /// The last conversation in a history. It is empty if it has another `depth`, as before a child's own has begun.
    pub fn of(log: &[Step], depth: Option<u32>) -> Self {
        let mut entries = Vec::new();
        for step in log.iter().filter({
            let has_begun = depth.is_none() || depth_in(log) == depth;
            move |_| has_begun
        }) {
            let feedback = step.notes.iter().filter(|note| matches!(note, Event::Feedback { .. }));
            for event in step.commit.events.iter().filter(|event| event.is_of_session()).chain(feedback) {
                if matches!(event, Event::StateUpdate(StateUpdate::Started { .. })) {
                    entries.clear();
                }
                entries.push(Arc::new(Entry { step: step.commit.step, event: event.clone() }));
            }
        }
        Self { entries }
    }

    pub fn events(&self) -> impl DoubleEndedIterator<Item = &Event> + ExactSizeIterator + Clone {
        self.entries.iter().map(|entry| &entry.event)
    }

    pub fn updates(&self) -> impl DoubleEndedIterator<Item = &StateUpdate> {
        self.events().filter_map(|event| if let Event::StateUpdate(update) = event { Some(update) } else { None })
    }

    pub fn system(&self) -> Option<&str> {
        self.updates()
            .find_map(|update| if let StateUpdate::Started { system, .. } = update { Some(&**system) } else { None })
    }

    /// What came since the last compaction.
    pub fn context(&self) -> impl DoubleEndedIterator<Item = &Event> + Clone {
        let compacted =
            self.events().rposition(|event| matches!(event, Event::StateUpdate(StateUpdate::Compacted { .. })));
        self.events().skip(compacted.unwrap_or(0))
    }

    /// The server's last count, and an estimate of what has come since.
    pub fn context_tokens(&self) -> u64 {
        let mut bytes = 0;
        for event in self.context().rev() {
            bytes += match event {
                Event::Action(Action { usage: Some(usage), .. }) if usage.total_tokens() > 0 => {
                    return usage.total_tokens() + bytes as u64 / 4;
                }
                Event::Action(action) => bytes_in(action),
                Event::Observation(observation) => observation.text.len(),
                _ => 0,
            };
        }
        (bytes + self.system().map_or(0, str::len)) as u64 / 4
    }

    /// What the next reply took. It is estimated where the server counts nothing, so that limits hold there too.
    pub fn cost_of(&self, action: &Action) -> Usage {
        action.usage.filter(|usage| usage.total_tokens() > 0).unwrap_or_else(|| {
            let mut usage = Usage::default();
            (usage.input_tokens, usage.output_tokens) = (self.context_tokens(), bytes_in(action) as u64 / 4);
            usage
        })
    }

    pub fn has_read(&self, id: &str) -> bool {
        self.events().rev().any(|event| matches!(event, Event::Observation(told) if told.id == id))
    }

    pub fn actions(&self) -> impl DoubleEndedIterator<Item = &Action> {
        self.events().filter_map(|event| if let Event::Action(action) = event { Some(action) } else { None })
    }

    /// The token ids of the last sampled turn's prompt and completion.
    pub fn last_ids(&self) -> Vec<u32> {
        let mut ids = Vec::new();
        self.actions().filter_map(|action| action.sample.as_ref()).for_each(|sample| sample.advance(&mut ids));
        ids
    }

    /// The model's last reply, with its step.
    pub fn last_action(&self) -> Option<(u64, &Action)> {
        self.entries.iter().rev().find_map(|entry| match &entry.event {
            Event::Action(action) => Some((entry.step, action)),
            _ => None,
        })
    }

    pub fn since_last_action(&self) -> impl Iterator<Item = &Event> {
        self.events().rev().take_while(|event| !matches!(event, Event::Action(_)))
    }

    /// The first tool call of the last reply that has no result.
    pub fn next_call(&self) -> Option<&ToolCall> {
        let is_result = |event: &&Event| matches!(event, Event::Observation(Observation { from: Sender::Cell, .. }));
        self.last_action()?.1.tool_calls.get(self.since_last_action().filter(is_result).count())
    }

    /// Whether the model has had the last word.
    pub fn is_at_rest(&self) -> bool {
        let needs_answer = |event: &Event| matches!(event, Event::Observation(told) if told.from != Sender::Notice);
        self.next_call().is_none() && !self.since_last_action().any(needs_answer)
    }

    /// The goal, unless it is complete or dropped.
    pub fn open_goal(&self) -> Option<&Goal> {
        self.goal().filter(|goal| matches!(goal.state, GoalState::Active | GoalState::Claimed))
    }

    pub fn goal(&self) -> Option<&Goal> {
        self.updates().rev().find_map(|update| if let StateUpdate::Goal(goal) = update { Some(goal) } else { None })
    }

    pub fn last_evaluation(&self) -> Option<&Evaluation> {
        self.events().rev().find_map(|event| if let Event::Evaluation(verdict) = event { Some(verdict) } else { None })
    }

    /// A digest of each entry, as the model's context has it.
    pub fn known_harness(&self) -> Option<&BTreeMap<String, String>> {
        self.context().rev().find_map(|event| match event {
            Event::StateUpdate(StateUpdate::Harness { entries }) => Some(entries),
            _ => None,
        })
    }
}
