use serde::{Deserialize, Serialize};

use crate::{Content, Id, OsText};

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
    pub fn outputs(&self) -> Vec<Output> {
        match self {
            Self::Outcome { stdin, stdout, stderr, .. } => vec![*stdin, *stdout, *stderr],
            Self::BackgroundOutput { output } => vec![*output],
            _ => Vec::new(),
        }
    }
}
