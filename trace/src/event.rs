use serde::{Deserialize, Serialize};

use crate::model::{ModelRequest, ModelResponse, Order, Response, ToolCall};
use crate::{Content, Id, OsText, Rope};

/// One thing that happened in a branch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The project folder was taken in.
    Created {
        project: OsText,
        files: u64,
        bytes: u64,
    },
    Forked {
        from: Id,
        files_only: bool,
        reseed: bool,
    },
    RolledBack {
        from: Id,
        to: Id,
        files_only: bool,
        reseed: bool,
    },
    /// The branch came back from an incomplete step with its files alone.
    ProcessesLost {
        reason: String,
    },
    /// A limit on the branch ended a process or refused to make one.
    LimitReached {
        reason: String,
    },
    /// Work since the last step was put on disk without taking a step.
    Saved,
    ShellStarted {
        pid: i32,
    },
    ShellExited {
        status: i32,
    },
    /// The intent to run a command.
    Command {
        command: OsText,
        timeout_ms: Option<u64>,
        /// Whether it ran on a terminal.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        interactive: bool,
    },
    /// How the command before it ended.
    Outcome {
        status: i32,
        timed_out: bool,
        duration_us: u64,
        stdin: Output,
        stdout: Output,
        stderr: Output,
    },
    /// What jobs from earlier commands printed since the step before.
    BackgroundOutput {
        output: Output,
    },
    FilesChanged {
        added: u64,
        modified: u64,
        deleted: u64,
    },
    AgentStarted {
        program: Vec<OsText>,
        upstream: Option<String>,
    },
    /// What the agent was given and printed since the step before. On a terminal, all that it prints is `stdout`.
    AgentStreams {
        stdin: Output,
        stdin_ended: bool,
        /// On a terminal, for each piece of the input: the milliseconds since the piece or step before, and its length.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        typing: Vec<(u64, u64)>,
        stdout: Output,
        stderr: Output,
    },
    AgentExited {
        status: i32,
    },
    ModelRequest(ModelRequest),
    ModelResponse(ModelResponse),
    /// One that the model's response before it asks for.
    ToolCall(ToolCall),
    /// One that is new in the request after it.
    ToolResult {
        id: String,
        is_error: bool,
        output: Content,
    },
    /// A request to the model's server that is no step, such as for a list of models.
    ApiCall {
        method: String,
        path: String,
        /// A hash of its query and body.
        digest: Id,
        #[serde(flatten)]
        response: Response,
    },
    Steered(Order),
    /// The run paused itself, such as at the end of its budget.
    Paused {
        reason: String,
    },
    Resumed,
}

/// The recorded bytes of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Output {
    #[serde(flatten)]
    pub content: Content,
    /// Bytes that passed through the stream but are beyond the limit of what is recorded.
    pub omitted: u64,
}

impl Event {
    /// Input, output and error, or else the one stream of background jobs.
    pub fn outputs(&self) -> Vec<Output> {
        match self {
            Self::Outcome { stdin, stdout, stderr, .. } => vec![*stdin, *stdout, *stderr],
            Self::BackgroundOutput { output } => vec![*output],
            Self::AgentStreams { stdin, stdout, stderr, .. } => vec![*stdin, *stdout, *stderr],
            _ => Vec::new(),
        }
    }

    /// All that it names in the store, apart from [`Event::rope`].
    pub fn contents(&self) -> Vec<Content> {
        match self {
            Self::ModelResponse(ModelResponse { response, .. }) | Self::ApiCall { response, .. } => vec![response.body],
            Self::ToolResult { output, .. } => vec![*output],
            _ => self.outputs().iter().map(|output| output.content).collect(),
        }
    }

    pub fn rope(&self) -> Option<Rope> {
        match self {
            Self::ModelRequest(request) => Some(request.body),
            Self::ModelResponse(response) => response.sent,
            _ => None,
        }
    }
}
