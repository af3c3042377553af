//! What a client can ask about sessions. Each is an operation of the daemon, under `session/`.

use std::collections::BTreeMap;

use coppice_runtime::api::{self, Operation};
use coppice_runtime::model::{Budget, Protocol};
use coppice_runtime::{Client, Error, Event, Id, OsText};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::common::cost::Cost;

/// How a session works. What isn't given stays as it was.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
#[schemars(rename = "SessionSetup")]
pub struct Setup {
    pub model: Option<String>,
    pub upstream: Option<String>,
    /// By default Anthropic's for a model whose name starts with `claude`, and otherwise Chat Completions.
    pub protocol: Option<Protocol>,
    /// Fields to set in each request. Null takes one out.
    pub settings: BTreeMap<String, Value>,
    /// The kernel's interpreter, as the branch finds it. By default `python3`.
    pub python: Option<String>,
    /// An absolute path on the host. By default, the store's for the project.
    pub harness: Option<OsText>,
    /// Whether the agent can only read its harness.
    pub freezes_harness: Option<bool>,
    /// A command that must succeed on the files before the agent may finish. An empty one is none.
    pub gate: Option<String>,
    /// For the work that one message of the user sets going, sub-agents included.
    pub limits: Budget,
    /// How many generations of sub-agents there may be. By default 3.
    pub max_depth: Option<u32>,
    /// In tokens. By default 150,000.
    pub compact_at: Option<u64>,
    /// Also the gate's. By default 30 minutes.
    pub cell_timeout_ms: Option<u64>,
    /// How often a model call is tried again. By default 8.
    pub retries: Option<u32>,
    /// HTTP headers to set in each request. Their names start with `x-`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    /// For training: a step is taken before each of the model's turns, and each turn keeps its tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub is_sampled: Option<bool>,
}

/// Starts a session, makes one of a branch that is there, or changes the setup of one.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct OpenSession {
    /// Without a name, it gets the first free `agent-N`.
    pub branch: api::Create,
    /// Starts from this revision and not from a folder. Of `branch`, only the name and the permissions then count.
    pub from: Option<String>,
    /// With `from`: a session that has that step. The new one gets copies of the children that it had then.
    pub children_of: Option<String>,
    pub setup: Setup,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Instruction {
    /// The model reads it after the cell that is running.
    Say {
        text: String,
    },
    /// The model reads it when it has finished what it is doing.
    Queue {
        text: String,
    },
    /// For a program: one whose id the session has had is dropped. Unless it `wakes`, it needs no answer.
    Deliver {
        id: String,
        text: String,
        wakes: bool,
    },
    /// Drops the user's messages that the model has yet to read.
    Unqueue,
    /// An empty text drops the goal.
    Goal {
        text: String,
        budget_tokens: Option<u64>,
    },
    Heartbeat {
        every_ms: Option<u64>,
        text: String,
    },
    Compact {
        instructions: String,
    },
    Refine {
        instructions: String,
    },
    /// Returns once it stands still.
    Interrupt {
        with_children: bool,
    },
    /// It and its children stand still in steps, mid-cell if need be, and go on when it is next addressed.
    Suspend,
    Resume,
    /// Brings back a step's conversation, kernel and files. A bare number is one of its own steps.
    Rollback {
        rev: String,
    },
    /// The reply describes the fork, which has copies of the children of that time.
    Fork {
        rev: Option<String>,
        name: Option<String>,
    },
    /// Discards its branch and those of its children.
    Remove,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Instruct {
    pub session: String,
    pub instruction: Instruction,
}

/// Sends [`SessionNews`], and takes up any work that a crash or a stop of the daemon cut short.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Follow {
    pub session: String,
    /// Returns when neither it nor its children have anything left to do.
    #[serde(default)]
    pub until_settled: bool,
}

/// Each before its children.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ListSessions {}

/// The steps of a session, of its forks, and those that rollbacks left behind.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ShowTree {
    pub session: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[schemars(rename = "SessionStatus")]
pub enum Status {
    Running,
    Idle,
    /// On disk only. It wakes when it is addressed.
    Inactive,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[schemars(rename = "SessionCause")]
pub enum Cause {
    User,
    /// Of turns, tokens or time, or of tries that brought nothing.
    Limit,
    Failure,
}

/// Why a session stands still though it may have more to do. A message from its user or its parent lets it go on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{reason}")]
#[non_exhaustive]
#[schemars(rename = "SessionStop")]
pub struct Stop {
    pub cause: Cause,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(rename = "SessionUnread")]
pub struct Unread {
    pub text: String,
    pub is_queued: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Session {
    /// Also its branch's.
    pub name: String,
    pub parent: Option<String>,
    /// The start of its first message.
    pub title: String,
    pub setup: Setup,
    pub status: Status,
    /// What it is doing, while it is running.
    pub activity: String,
    /// True also where a crash or a stop of the daemon cut that work short.
    pub has_work: bool,
    pub stop: Option<Stop>,
    pub unread: Vec<Unread>,
    /// With its children's. No rollback takes it back.
    pub cost: Cost,
    /// Of its last message from the user, or its birth.
    #[schemars(with = "String")]
    pub time: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
#[schemars(rename = "SessionEntry")]
pub struct Entry {
    /// The step that has it, or is to.
    pub step: u64,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum SessionNews {
    /// They take the place of all from that index on.
    #[non_exhaustive]
    Entries { from: usize, entries: Vec<Entry> },
    /// The end of what the model is writing, or the running cell has printed.
    #[non_exhaustive]
    Draft { text: String },
    #[non_exhaustive]
    State { session: Box<Session> },
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TreeNode {
    pub id: Id,
    pub step: u64,
    /// How often the way to it leaves an older line of steps.
    pub level: usize,
    pub summary: String,
    /// The sessions that are at it.
    pub tips: Vec<String>,
    /// Whether it is in the history of the session that was asked about.
    pub is_own: bool,
}

impl Operation for OpenSession {
    const ROUTE: &'static str = "session/open";
    type Reply = Session;

    fn check(&self, home: &coppice_runtime::Home) -> Result<(), Error> {
        if self.from.is_some() { Ok(()) } else { self.branch.check(home) }
    }
}

impl Operation for Instruct {
    const ROUTE: &'static str = "session/instruct";
    type Reply = Session;
}

impl Operation for Follow {
    const ROUTE: &'static str = "session/follow";
    type Reply = Session;
}

impl Operation for ListSessions {
    const ROUTE: &'static str = "session/list";
    type Reply = Vec<Session>;
}

impl Operation for ShowTree {
    const ROUTE: &'static str = "session/tree";
    type Reply = Vec<TreeNode>;
}

/// The schema of the whole API: the daemon's own routes, and those under `session/`.
pub fn api_schema() -> Value {
    api::api_schema_with(|schema| {
        schema.add::<OpenSession>().add::<Instruct>().add::<Follow>().add::<ListSessions>().add::<ShowTree>();
        schema.define::<SessionNews>();
    })
}

impl Instruct {
    pub fn new(session: impl Into<String>, instruction: Instruction) -> Self {
        Self { session: session.into(), instruction }
    }
}

impl ListSessions {
    pub fn new() -> Self {
        Self {}
    }
}

impl ShowTree {
    pub fn new(session: impl Into<String>) -> Self {
        Self { session: session.into() }
    }
}

impl Instruction {
    /// Calls [`Instruct`].
    pub fn give(self, client: &Client, session: &str) -> Result<Session, Error> {
        client.call(&Instruct::new(session, self))
    }
}

impl Follow {
    /// Until the client hangs up.
    pub fn new(session: impl Into<String>) -> Self {
        Self { session: session.into(), until_settled: false }
    }

    pub fn until_settled(session: impl Into<String>) -> Self {
        Self { until_settled: true, ..Self::new(session) }
    }

    /// An error from `on_news` hangs up.
    pub fn call(
        &self,
        client: &Client,
        mut on_news: impl FnMut(SessionNews) -> std::io::Result<()>,
    ) -> Result<Session, Error> {
        client.call_with(self, |update| match update {
            api::Update::Session { news } => on_news(serde_json::from_value(news)?),
            _ => Ok(()),
        })
    }
}
