//! What the events of the built-in agent are made of. Its observations and actions are its conversation.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Id;
use crate::model::{Protocol, Sampled, ToolCall, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sender {
    User,
    /// A parent, sibling or child.
    Agent,
    Cell,
    /// The session has the model go on, such as toward its goal.
    Prompt,
    /// The session tells the model something that needs no answer.
    Notice,
}

/// One thing that the model is told.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Observation {
    pub from: Sender,
    /// That of the tool call, or of a message that waited in the inbox.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub id: String,
    /// Exactly as it is sent.
    pub text: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_error: bool,
}

#[doc(hidden)]
impl Observation {
    pub fn new(from: Sender, id: String, text: String, is_error: bool) -> Self {
        Self { from, id, text, is_error }
    }
}

/// One reply of the model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Action {
    pub model: String,
    pub protocol: Protocol,
    pub text: String,
    pub tool_calls: Vec<ToolCall>,
    pub usage: Option<Usage>,
    pub duration_us: u64,
    /// It reached the limit of its length, and the next reply goes on with it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cut_off: bool,
    /// The message or the list of items as the server wrote it, where that holds more, such as thoughts that must go back
    /// unchanged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native: Option<Value>,
    /// Only in a session that is sampled for training.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<Box<Sample>>,
}

/// What a trainer needs of one reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Sample {
    /// How many of the prompt's ids are the start of the last sample's prompt and completion. `tokens` leaves those out.
    pub shared_ids: usize,
    pub tokens: Sampled,
    /// Those that the session had been given for its requests.
    pub headers: BTreeMap<String, String>,
}

#[doc(hidden)]
impl Sample {
    /// `last` has the ids of the sample before.
    pub fn new(mut tokens: Sampled, last: &[u32], headers: BTreeMap<String, String>) -> Self {
        let shared_ids = tokens.prompt_ids.iter().zip(last).take_while(|(a, b)| a == b).count();
        tokens.prompt_ids.drain(..shared_ids);
        Self { shared_ids, tokens, headers }
    }

    /// Turns the ids of the sample before into its own.
    pub fn advance(&self, ids: &mut Vec<u32>) {
        ids.truncate(self.shared_ids);
        ids.extend(self.tokens.prompt_ids.iter().chain(&self.tokens.completion_ids));
    }
}

#[doc(hidden)]
impl Action {
    pub fn new(model: String, protocol: Protocol, text: String, tool_calls: Vec<ToolCall>) -> Self {
        let (usage, duration_us, is_cut_off, native, sample) = Default::default();
        Self { model, protocol, text, tool_calls, usage, duration_us, is_cut_off, native, sample }
    }

    /// The text of the last of these replies, after that of those which it goes on from because they were cut off.
    pub fn last_text<'a>(all: impl DoubleEndedIterator<Item = &'a Self>) -> String {
        let parts = all.rev().enumerate().take_while(|(back, action)| *back == 0 || action.is_cut_off);
        Vec::from_iter(parts.map(|(_, action)| &*action.text)).into_iter().rev().collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GoalState {
    Active,
    /// The model says that it is reached, and no gate has agreed yet.
    Claimed,
    Complete,
    Dropped,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Goal {
    pub text: String,
    pub state: GoalState,
    pub budget_tokens: Option<u64>,
}

#[doc(hidden)]
impl Goal {
    pub fn new(text: String, state: GoalState, budget_tokens: Option<u64>) -> Self {
        Self { text, state, budget_tokens }
    }

    pub fn in_state(self, state: GoalState) -> Self {
        Self { state, ..self }
    }
}

/// A change to what a session is. What the model is told of it is an observation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "update", rename_all = "snake_case")]
#[non_exhaustive]
pub enum StateUpdate {
    /// A conversation begins. All before it is an ancestor's.
    Started {
        system: String,
        depth: u32,
    },
    /// The model is sent only what comes after this.
    Compacted {
        tokens_before: u64,
        usage: Usage,
    },
    /// The model knows the harness as it is now: a digest of each entry.
    Harness {
        entries: BTreeMap<String, String>,
    },
    /// A plan has ended, with an edit or without.
    Refined {
        refinement: Option<u64>,
        reason: String,
        usage: Usage,
    },
    Spawned {
        name: String,
        session: String,
    },
    Goal(Goal),
    /// A model call brought no answer. The model isn't told.
    Failed {
        /// With the server's own words.
        reason: String,
    },
}

/// What the autonomous gate said of a step's files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Evaluation {
    pub command: String,
    /// The step that it ran on. That is an earlier one if no file has changed since.
    pub of: Id,
    pub passed: bool,
    pub output: String,
}

#[doc(hidden)]
impl Evaluation {
    pub fn new(command: String, of: Id, passed: bool, output: String) -> Self {
        Self { command, of, passed, output }
    }
}
