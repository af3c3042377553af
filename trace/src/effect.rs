//! What a supervisor is asked about, and what it can say.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::model::ToolCall;
use crate::{Event, Id, OsText};

/// Something that is about to cross a branch's boundary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Effect {
    Command {
        command: OsText,
    },
    /// A call that the model has asked for, and the agent hasn't seen.
    ToolCall {
        id: String,
        tool: String,
        /// JSON, or for a free-form tool a string.
        arguments: Value,
    },
    Connection(Destination),
    /// A step that is taken and not committed. Its id is a revision.
    Step {
        id: Id,
        events: Vec<Event>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Destination {
    pub host: String,
    pub port: u16,
    /// The method and target of plain HTTP, such as `GET /simple/`. A tunnel has none.
    pub request: Option<String>,
}

#[doc(hidden)]
impl Destination {
    pub fn new(host: String, port: u16, request: Option<String>) -> Self {
        Self { host, port, request }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EffectKind {
    Command,
    ToolCall,
    Connection,
    Step,
}

impl Effect {
    pub fn kind(&self) -> EffectKind {
        match self {
            Self::Command { .. } => EffectKind::Command,
            Self::ToolCall { .. } => EffectKind::ToolCall,
            Self::Connection(_) => EffectKind::Connection,
            Self::Step { .. } => EffectKind::Step,
        }
    }
}

impl From<ToolCall> for Effect {
    fn from(ToolCall { id, name, arguments }: ToolCall) -> Self {
        Self::ToolCall { id, tool: name, arguments: serde_json::from_str(&arguments).unwrap_or(arguments.into()) }
    }
}

/// A shell command that runs on the host, with one JSON object on its input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Hook {
    pub command: String,
    /// Its working directory, as an absolute path.
    pub dir: OsText,
    /// By default, a minute.
    pub timeout_ms: Option<u64>,
}

impl Hook {
    pub fn new(command: impl Into<String>, dir: impl Into<OsText>) -> Self {
        Self { command: command.into(), dir: dir.into(), timeout_ms: None }
    }
}

/// What a rollback can do about an effect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "reversibility", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reversibility {
    /// It reached nothing but the branch's files and processes.
    #[default]
    Reversible,
    Compensable {
        undo: Hook,
    },
    Irreversible,
}

#[doc(hidden)]
impl Reversibility {
    /// An undo action beats `irreversible`, and that `reversible`. Of equals, the first stands.
    pub fn strongest(marks: impl IntoIterator<Item = Self>) -> Option<Self> {
        marks.into_iter().min_by_key(|mark| match mark {
            Self::Compensable { .. } => 0,
            Self::Irreversible => 1,
            Self::Reversible => 2,
        })
    }
}

/// What stands in for an effect's result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Substitute {
    /// A command's output, a tool's result, an HTTP response's body, or all that comes through a tunnel.
    pub output: String,
    /// A command's or tool's exit status, by default 0, or an HTTP status, by default 200.
    pub status: Option<u16>,
    /// For a step: the text that each of these paths is to have instead, or null for no file.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<String, Option<String>>,
}

impl Substitute {
    pub fn new(output: impl Into<String>, status: Option<u16>) -> Self {
        Self { output: output.into(), status, ..Self::default() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "verdict", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Verdict {
    Allow {
        /// In place of the usual one for its kind. A step takes none.
        mark: Option<Reversibility>,
    },
    Refuse {
        reason: String,
    },
    Answer {
        answer: Substitute,
    },
}

impl Verdict {
    pub const ALLOW: Self = Self::Allow { mark: None };
}
