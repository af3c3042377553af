use coppice_policy::Policy;
use coppice_trace::effect::Effect;
use coppice_trace::model::Usage;
use coppice_trace::{Commit, Event, Id, OsText};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Change;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Step {
    pub id: Id,
    /// False when some process could not be captured; the commit's `gaps` say which and why.
    pub complete: bool,
    /// Of the model responses since the step before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
    /// In a log: of this step and the earlier ones that were taken on its branch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branch_tokens: Option<Tokens>,
    /// What was decided or scored at it afterwards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<Event>,
    #[serde(flatten)]
    pub commit: Commit,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Tokens {
    #[serde(flatten)]
    pub usage: Usage,
    pub hit_rate: f64,
}

impl Tokens {
    #[doc(hidden)]
    pub fn sum(all: impl IntoIterator<Item = Usage>) -> Option<Self> {
        let usage = all.into_iter().reduce(|a, b| [a, b].into_iter().sum())?;
        Some(Self { usage, hit_rate: usage.hit_rate() })
    }
}

impl Step {
    #[doc(hidden)]
    pub fn new(id: Id, commit: Commit) -> Self {
        let tokens = Tokens::sum(commit.events.iter().filter_map(Event::usage));
        Self { id, complete: commit.is_complete(), tokens, branch_tokens: None, notes: Vec::new(), commit }
    }

    /// Of its command, or of all that it did.
    #[doc(hidden)]
    pub fn refusal(&self) -> Option<Refusal> {
        self.commit.events.iter().rev().find_map(|event| match event {
            Event::Refused { effect: effect @ (Effect::Command { .. } | Effect::Step { .. }), by, reason } => {
                Some(Refusal {
                    by: by.clone(),
                    reason: reason.clone(),
                    was_undone: matches!(effect, Effect::Step { .. }),
                })
            }
            _ => None,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Ended {
    /// The agent's, or `None` if the client was detached from it.
    pub status: Option<i32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Replayed {
    pub branch: Branch,
    pub divergences: Vec<Divergence>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Divergence {
    /// The recording's.
    pub step: u64,
    /// Such as "message 4" or "the command's output".
    pub place: String,
    /// A unified diff.
    pub diff: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Executed {
    /// The command's own, or 124 after a timeout, 130 after an interruption, or 126 after a refusal.
    pub status: i32,
    /// Whether it was ended from outside, as by a rollback or a stop of the daemon.
    pub was_interrupted: bool,
    pub step: Step,
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Branch {
    pub name: String,
    pub id: Id,
    pub step: u64,
    pub complete: bool,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub time: Timestamp,
    pub state: State,
    pub project: OsText,
    /// Whether it has an agent that has yet to exit.
    pub has_agent: bool,
    /// Whether that is resting at its prompt.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_user: bool,
    /// In a list of branches: its agent's, if that has exited within the last five steps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_status: Option<i32>,
    /// Why its run paused itself, such as at the end of its budget.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub paused_because: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// On disk only. It comes back when it is next used.
    Stored,
    Running,
    /// In a list of branches: its sandbox is running, and its agent has exited.
    Exited,
    /// Running a command.
    Busy,
    /// On disk until it is resumed.
    Paused,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Port {
    pub branch: String,
    pub port: u16,
    /// Where the host reaches it.
    pub address: std::net::SocketAddr,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Collected {
    /// How many were removed.
    pub commits: u64,
    pub objects: u64,
    pub before: Sizes,
    pub after: Sizes,
    /// Largest first.
    pub branches: Vec<Share>,
}

/// What a branch's history takes of the store. What several have in common counts for the oldest.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Share {
    pub branch: String,
    pub bytes: u64,
    /// The part of that which is its processes' own memory.
    pub memory_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Thinned {
    pub steps: u64,
    /// How many more stay whole only because other branches have them.
    pub shared: u64,
    /// Those branches.
    pub sharers: Vec<String>,
}

/// The parts of a store, in bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Sizes {
    /// The objects of all steps. This is what the quota counts.
    pub steps: u64,
    /// With the journal.
    pub index: u64,
    /// The cache of files that forks mount.
    pub layers: u64,
    /// What running branches have written since they started.
    pub running: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Setting {
    pub name: String,
    pub value: String,
    pub about: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct RolledBack {
    pub branch: Branch,
    /// The branch as it was: its last step, or a save of what it had done since. Rolling back to it undoes this rollback.
    pub abandoned: Id,
    /// False if that has only the files.
    pub abandoned_complete: bool,
    /// The effects whose undo actions ran, newest first.
    pub compensated: Vec<PastEffect>,
    pub not_undone: Vec<PastEffect>,
    /// The abandoned steps that `apply` has written to the real folder.
    pub applied: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Undone {
    #[serde(flatten)]
    pub rollback: RolledBack,
    /// The prompts or the command that were taken back, oldest first.
    pub undone: Vec<Event>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Inspected {
    #[serde(flatten)]
    pub branch: Branch,
    /// The name of its agent's program, also after that has exited.
    pub agent: Option<String>,
    /// The command or the tool call that is running, or that the agent is asking about.
    pub at_work_on: Option<Event>,
    pub awaits_model: bool,
    pub last_prompt: Option<String>,
    /// The step to fork for another try at that.
    pub retry_from: Option<u64>,
    /// Its work, as `diff` gives it.
    pub changes: Vec<Change>,
    /// Whether the real folder has been given those.
    pub is_applied: bool,
    pub is_in_git: bool,
    /// Whether the host lacks one of its agent's transcripts.
    pub has_transcripts: bool,
    /// Within the last 1,000 steps, newest first. A host that has been allowed since is left out.
    pub refused: Vec<Refused>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Refused {
    /// The latest of them.
    pub event: Event,
    pub times: u64,
    /// The command that would allow it.
    pub remedy: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Profile {
    pub name: String,
    pub title: String,
    pub programs: Vec<String>,
    /// Where the user's own is, or would be.
    pub file: OsText,
    pub is_built_in: bool,
    /// As TOML.
    pub text: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Process {
    pub branch: String,
    pub pid: i32,
    pub parent: i32,
    pub host_pid: i32,
    pub state: char,
    pub threads: u32,
    pub resident_bytes: u64,
    pub command: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Shown {
    #[serde(flatten)]
    pub step: Step,
    pub stdout: String,
    pub stderr: String,
    /// Where `stdout` is an agent's drawing on its terminal: the plain text that the terminal then shows.
    #[serde(default)]
    pub screen: Option<String>,
    pub background_output: String,
    /// The id and text of each that is new in the step's request.
    pub tool_results: Vec<(String, String)>,
    /// The pid and name of each process in the step's image.
    pub programs: Vec<(i32, String)>,
    /// Against the step before, with patches.
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Verified {
    pub objects: u64,
    pub commits: u64,
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Daemon {
    pub pid: u32,
    pub version: String,
    pub store: OsText,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub started: Timestamp,
    pub running_branches: usize,
    /// The limits that it can enforce by a cgroup, of `memory` and `pids`.
    #[serde(default)]
    pub cgroups: Vec<String>,
    /// Why its images have only one user, if that is so.
    #[serde(default)]
    pub lack_of_users: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Refusal {
    /// `gate`, `review`, or a handler's name.
    pub by: String,
    pub reason: String,
    /// Whether it had happened. Otherwise it never ran.
    pub was_undone: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct PastEffect {
    /// None for one since the last step.
    pub step: Option<u64>,
    pub effect: Event,
    /// Why it isn't undone.
    pub reason: Option<String>,
}

impl std::fmt::Display for PastEffect {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match &self.effect {
            Event::Command { command, .. } | Event::Spawned(crate::spawned::Spawned { command, .. }) => {
                write!(f, "the command {:?}", command.to_string())
            }
            Event::Edited { .. } => write!(f, "an edit of files"),
            Event::ToolCall { call, .. } => write!(f, "the call of {} with {}", call.name, call.arguments),
            Event::Connection { to, .. } => write!(f, "a connection to {}:{}", to.host, to.port),
            Event::ApiCall { method, path, .. } => write!(f, "{method} {path} on the model's server"),
            _ => write!(f, "a model call"),
        }?;
        self.reason.iter().try_for_each(|reason| write!(f, " ({reason})"))
    }
}

/// An event, as a watch gives it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Notice {
    /// A watch from here starts with the next event.
    pub cursor: u64,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub time: Timestamp,
    pub branch: String,
    /// Of a note: the step that it is attached to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note_on: Option<Id>,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Watched {
    pub cursor: u64,
    /// When `gc` or `thin` last changed stored steps, which no event tells of, or else when the daemon started.
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub rewritten: Timestamp,
}

/// What a gate, a review or a handler is given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Intent {
    pub branch: String,
    #[serde(flatten)]
    pub effect: Effect,
    /// Of a step.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Vec<Change>>,
    /// Of a tool call: the namespace or toolset that its tool is in, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct ShownPolicy {
    #[serde(flatten)]
    pub policy: Policy,
    pub handlers: Vec<String>,
    /// The server that its agent asks, unless that is the vendor's.
    pub upstream: Option<String>,
    /// A profile for macOS's `sandbox-exec`, where it has never been run.
    pub seatbelt: String,
    /// What that can't express.
    pub seatbelt_gaps: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct StoredImage {
    pub source: String,
    pub digest: String,
    /// Of the files in all its layers.
    pub bytes: u64,
    /// As Docker writes it, with fields such as `Env` and `Entrypoint`.
    #[serde(default)]
    pub config: serde_json::Map<String, serde_json::Value>,
}

/// A revision in a remote store.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct RemoteRevision {
    pub name: String,
    pub id: Id,
    pub step: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Transferred {
    /// After a pull, its name is the branch's.
    #[serde(flatten)]
    pub revision: RemoteRevision,
    /// Those that travelled.
    pub objects: u64,
    pub bytes: u64,
}
