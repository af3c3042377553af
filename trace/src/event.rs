use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::effect::{Destination, Effect, Reversibility, Substitute};
use crate::model::{ModelRequest, ModelResponse, Order, Response, ToolCall, Usage};
use crate::session::{self, Evaluation, Observation, StateUpdate};
use crate::spawned::{Edit, Exited, Sent, Spawned};
use crate::{Content, Id, OnConflict, OsText, Rope};

/// One thing that happened in a branch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The project folder was taken in: at step 0, or again for a sync, in a commit that a branch then merges.
    Created {
        project: OsText,
        files: u64,
        bytes: u64,
        /// The source of the branch's root, unless that is the host's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        image: Option<String>,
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
    /// The branch has this policy from here on, which allows less than the one before.
    Narrowed {
        policy: Id,
    },
    /// The store's owner has allowed the branch more, and it has this policy from here on.
    Allowed {
        policy: Id,
        hosts: Vec<String>,
        /// The names of the variables that were added.
        variables: Vec<String>,
        paths: Vec<OsText>,
        /// Whether those hosts are in place of the ones that it had.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        replaces_hosts: bool,
    },
    /// The files of the commit's second parent were merged in, or with a `base`, what has changed from that to `from`.
    Merged {
        from: Id,
        project_only: bool,
        on_conflict: OnConflict,
        /// In a replay: the commit on which the merge was first made, whose history chose its base.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        first_made_on: Option<Id>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        base: Option<Id>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        left_out: Vec<OsText>,
        /// The paths at which conflicts were settled with the branch's side.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        keep: Vec<OsText>,
        /// Those at which they were settled with the other.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        take: Vec<OsText>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        no_git: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        verbatim: bool,
        /// The paths that it was limited to.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        only: Vec<OsText>,
        /// Whether `from` has the user's edits, from a sync or a checkout. The step then keeps that, and its base.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        of_folder: bool,
    },
    /// The branch came back from an incomplete step with its files alone.
    ProcessesLost {
        reason: String,
    },
    /// A limit on the branch ended a process or refused to make one.
    LimitReached {
        reason: String,
    },
    /// A program needed a user or group that the branch lacks, so what followed may differ from what a machine does.
    UserLacking {
        reason: String,
    },
    /// Work since the last step was put on disk without taking a step.
    Saved,
    /// The branch had the files of this commit at some moment since the step before. A merge, an `apply` or a fork may have
    /// taken them, so later merges count it as an ancestor.
    Interim {
        id: Id,
    },
    /// Only in a commit that is no step: an `apply` of its parent left these paths out, and its tree has them as they were.
    Withheld {
        paths: Vec<OsText>,
    },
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
        /// Whether what it started was to run on if it was ended.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        spares_children: bool,
        /// The user that it ran as, unless that is the branch's own.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        user: Option<String>,
        /// The service that it ran in, if any.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        service: Option<String>,
        #[serde(flatten)]
        mark: Reversibility,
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
    /// A command was started beside all others.
    Spawned(Spawned),
    /// What has passed through a spawned command's streams since the step before.
    SpawnedStreams {
        id: String,
        /// In the first: its own variables, as a JSON object.
        variables: Option<Content>,
        sent: Vec<Sent>,
        stdin: Output,
        stdout: Output,
        stderr: Output,
    },
    /// A spawned command has ended.
    Exited(Exited),
    /// A client has changed files.
    Edited {
        edits: Vec<Edit>,
        user: Option<String>,
        service: Option<String>,
        /// The interim commit that has the result, if no step followed at once.
        files: Option<Id>,
        #[serde(flatten)]
        mark: Reversibility,
    },
    /// What jobs from earlier commands printed since the step before.
    BackgroundOutput {
        output: Output,
    },
    /// How many files the step changed.
    FilesChanged {
        added: u64,
        modified: u64,
        deleted: u64,
        #[serde(flatten)]
        mark: Reversibility,
    },
    AgentStarted {
        program: Vec<OsText>,
        upstream: Option<String>,
        /// The name of the profile that set the agent up.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        profile: Option<String>,
        /// Whether it was given the user's login, which its processes then hold.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        has_login: bool,
    },
    /// The user's words, which the step's model request is the first to have.
    Prompt {
        /// Its first 16 KiB.
        text: String,
        /// The step at which the agent had last rested when the user began to type. None if it was started with the prompt.
        typed_after: Option<u64>,
    },
    /// The agent has come to rest, and waits for the user's keys.
    Rested,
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
    /// These of the run's traced files were opened, moved or replaced for the first time, or could not be traced.
    Opened {
        paths: Vec<OsText>,
    },
    ModelRequest(ModelRequest),
    ModelResponse(ModelResponse),
    /// A tool call that the model's response before it asks for.
    ToolCall {
        #[serde(flatten)]
        call: ToolCall,
        #[serde(flatten)]
        mark: Reversibility,
    },
    /// A tool's result that is new in the request after it.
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
        /// Of a model's response that was made in the background, when this call was the first to fetch it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        usage: Option<Usage>,
        #[serde(flatten)]
        response: Response,
        #[serde(flatten)]
        mark: Reversibility,
    },
    Steered(Order),
    /// The run paused itself, such as at the end of its budget.
    Paused {
        reason: String,
    },
    Resumed,
    /// A connection that was made to an allowed host.
    Connection {
        #[serde(flatten)]
        to: Destination,
        /// The server's, or that of the host's own proxy.
        address: std::net::SocketAddr,
        #[serde(flatten)]
        mark: Reversibility,
    },
    /// A connection has ended, with the bytes that went each way.
    ConnectionClosed {
        host: String,
        port: u16,
        sent: u64,
        received: u64,
    },
    /// The effect didn't happen, or if it is a step was undone.
    Refused {
        effect: Effect,
        by: String,
        reason: String,
    },
    /// The effect didn't happen, or if it is a step was amended.
    Answered {
        effect: Effect,
        by: String,
        answer: Substitute,
    },
    Observation(Observation),
    Action(session::Action),
    StateUpdate(StateUpdate),
    Evaluation(Evaluation),
    /// A note: what a person thinks of the step.
    Feedback {
        text: String,
        score: Option<f64>,
    },
    /// A note: what a meta-agent decided about a branch.
    Decided {
        by: String,
        about: String,
        #[serde(flatten)]
        action: Action,
    },
    /// A note: what a check gave for the step.
    Scored {
        by: String,
        check: String,
        /// The task whose check it is, in a job that has tasks.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        task: Option<String>,
        reward: f64,
        /// The named numbers that the check printed beside the reward.
        #[serde(default, skip_serializing_if = "std::collections::BTreeMap::is_empty")]
        parts: std::collections::BTreeMap<String, f64>,
        /// The check's exit status.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        status: Option<i32>,
        /// The end of what the check printed.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        output: String,
        /// The protected paths that the work had changed, and that the check got as they were at the start.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        restored: Vec<String>,
    },
    /// Only in a watch: the events before it are now a step.
    Committed {
        id: Id,
        step: u64,
        complete: bool,
    },
    /// Only in a watch.
    Discarded,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "action", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    Nothing {
        reason: String,
    },
    Say {
        text: String,
    },
    /// The branch started anew on another's step.
    HandOff {
        from: Id,
        text: String,
    },
    /// The branch was rolled back to this step.
    Discard {
        step: u64,
        reason: String,
    },
    /// This is the first step at which the check is known to fail.
    Blame {
        check: String,
    },
}

/// The recorded bytes of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Output {
    #[serde(flatten)]
    pub content: Content,
    /// Bytes that passed through the stream but are beyond the limit of what is recorded.
    pub omitted: u64,
}

impl Event {
    /// Whether it is a refused connection that the agent's profile expects, and so no news to the user.
    pub fn is_expected_refusal(&self) -> bool {
        matches!(self, Self::Refused { effect: Effect::Connection(_), by, .. } if by == crate::Decision::BY_PROFILE)
    }

    /// Itself, and before that the events of the step that it undid.
    pub fn with_undone(&self) -> impl DoubleEndedIterator<Item = &Self> {
        let undone =
            if let Self::Refused { effect: Effect::Step { events, .. }, .. } = self { &events[..] } else { &[] };
        undone.iter().chain([self])
    }

    /// Whether it is a prompt or a command with these words, in any case and with any spaces between them.
    pub fn asks_for(&self, words: &str) -> bool {
        let squeezed = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ").to_lowercase();
        let text = match self {
            Self::Command { command, .. } | Self::Spawned(Spawned { command, .. }) => {
                Some(squeezed(&command.to_string()))
            }
            _ => self.prompt().map(squeezed),
        };
        text.is_some_and(|text| text.contains(&squeezed(words)))
    }

    /// The user's words, if it has those: a prompt, a message that `say` added, or one to the built-in agent.
    pub fn prompt(&self) -> Option<&str> {
        match self {
            Self::Prompt { text, .. } | Self::Steered(Order::Say { text }) => Some(text),
            Self::Observation(Observation { from: session::Sender::User, text, .. }) => Some(text),
            _ => None,
        }
    }

    /// Whether it is one that a client may record.
    pub fn is_of_session(&self) -> bool {
        matches!(self, Self::Observation(_) | Self::Action(_) | Self::StateUpdate(_) | Self::Evaluation(_))
    }

    /// Of the model calls that it tells of, or that it undid. A session records its undone ones again.
    pub fn usage(&self) -> Option<Usage> {
        match self {
            Self::ModelResponse(ModelResponse { usage, .. }) | Self::Action(session::Action { usage, .. }) => *usage,
            Self::ApiCall { usage, .. } => *usage,
            Self::StateUpdate(StateUpdate::Compacted { usage, .. } | StateUpdate::Refined { usage, .. }) => {
                Some(*usage)
            }
            Self::Refused { effect: Effect::Step { events, .. }, .. } => events
                .iter()
                .filter(|event| !event.is_of_session())
                .filter_map(Self::usage)
                .reduce(|a, b| [a, b].into_iter().sum()),
            _ => None,
        }
    }

    /// Every event that is an effect has one.
    pub fn mark(&self) -> Option<&Reversibility> {
        match self {
            Self::Command { mark, .. }
            | Self::Spawned(Spawned { mark, .. })
            | Self::Edited { mark, .. }
            | Self::FilesChanged { mark, .. }
            | Self::ToolCall { mark, .. }
            | Self::Connection { mark, .. }
            | Self::ApiCall { mark, .. }
            | Self::ModelResponse(ModelResponse { mark, .. }) => Some(mark),
            _ => None,
        }
    }
}

#[doc(hidden)]
impl Event {
    /// The last [`Event::Interim`] among some events. It stands for the earlier ones, which its commit names.
    pub fn interim_in(events: &[Self]) -> Option<Id> {
        events.iter().rev().find_map(|event| if let Self::Interim { id } = event { Some(*id) } else { None })
    }

    /// For an effect whose undo action has run already, or is another branch's to run.
    pub fn without_undo(mut self) -> Self {
        if let Self::Command { mark, .. }
        | Self::Spawned(Spawned { mark, .. })
        | Self::Edited { mark, .. }
        | Self::ToolCall { mark, .. }
        | Self::Connection { mark, .. } = &mut self
            && matches!(mark, Reversibility::Compensable { .. })
        {
            *mark = Reversibility::Irreversible;
        }
        self
    }

    /// Input, output and error, or else the one stream of background jobs.
    pub fn outputs(&self) -> Vec<Output> {
        match self {
            Self::Outcome { stdin, stdout, stderr, .. } => vec![*stdin, *stdout, *stderr],
            Self::BackgroundOutput { output } => vec![*output],
            Self::AgentStreams { stdin, stdout, stderr, .. } | Self::SpawnedStreams { stdin, stdout, stderr, .. } => {
                vec![*stdin, *stdout, *stderr]
            }
            _ => Vec::new(),
        }
    }

    /// All that it names in the store, apart from [`Event::rope`].
    pub fn contents(&self) -> Vec<Content> {
        match self {
            Self::ModelResponse(ModelResponse { response, .. }) | Self::ApiCall { response, .. } => vec![response.body],
            Self::ToolResult { output, .. } => vec![*output],
            Self::SpawnedStreams { variables, stdin, stdout, stderr, .. } => {
                [stdin, stdout, stderr].map(|stream| stream.content).into_iter().chain(*variables).collect()
            }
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
