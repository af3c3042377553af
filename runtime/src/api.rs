//! The daemon's interface. Each operation is `POST /v1/ROUTE` with the request as JSON, and is answered by
//! lines of JSON: any number of [`Update`]s, then the result or an error.

use std::collections::BTreeMap;
use std::path::Path;

use coppice_trace::{Commit, Id, OsText};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;

pub trait Operation: Serialize + DeserializeOwned + Send + 'static {
    const ROUTE: &'static str;
    type Reply: Serialize + DeserializeOwned + Send;

    /// What the client can tell is wrong before it starts a daemon.
    fn check(&self, _home: &crate::Home) -> Result<(), Error> {
        Ok(())
    }
}

macro_rules! operations {
    ($($route:literal $request:ty => $reply:ty;)*) => {$(
        impl Operation for $request {
            const ROUTE: &'static str = $route;
            type Reply = $reply;
        }
    )*};
}

operations! {
    "exec" Exec => Executed;
    "fork" Fork => Vec<Branch>;
    "rollback" Rollback => RolledBack;
    "discard" Discard => Branch;
    "branches" ListBranches => Vec<Branch>;
    "processes" ListProcesses => Vec<Process>;
    "log" Log => Vec<Step>;
    "show" Show => Shown;
    "diff" Diff => Vec<Change>;
    "cat" Cat => ();
    "apply" Apply => Vec<Change>;
    "verify" Verify => Verified;
    "status" Status => Daemon;
    "stop" Stop => Daemon;
}

impl Operation for Create {
    const ROUTE: &'static str = "create";
    type Reply = Step;

    fn check(&self, home: &crate::Home) -> Result<(), Error> {
        self.dir.path().canonicalize().map_or(Ok(()), |project| home.check_apart_from(&project))
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub(crate) enum Line<T> {
    Done {
        result: T,
    },
    Error(Error),
    /// The command's input is the body of `PUT /v1/input/TOKEN`.
    Input {
        token: u64,
    },
    #[serde(untagged)]
    Update(Update),
}

/// What an operation tells while it is at work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Update {
    Progress {
        task: String,
        done: u64,
        total: Option<u64>,
    },
    Stdout {
        #[serde(with = "base64_text")]
        data: Vec<u8>,
    },
    Stderr {
        #[serde(with = "base64_text")]
        data: Vec<u8>,
    },
    Warning {
        message: String,
    },
}

mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// Declares a request: the fields that must be given, then after `..` those that have a default.
/// It can gain fields of the second kind without breaking its callers.
macro_rules! request {
    ($(#[$about:meta])* $name:ident {
        $($(#[$needed_about:meta])* $needed:ident: $needed_type:ty,)*
        $(.. $($(#[$optional_about:meta])* $optional:ident: $optional_type:ty,)*)?
    }) => {
        $(#[$about])*
        #[derive(Clone, Debug, Default, Serialize, Deserialize)]
        #[serde(deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$needed_about])* pub $needed: $needed_type,)*
            $($($(#[$optional_about])* #[serde(default)] pub $optional: $optional_type,)*)?
        }

        impl $name {
            pub fn new($($needed: impl Into<$needed_type>),*) -> Self {
                Self { $($needed: $needed.into(),)* $($($optional: Default::default(),)*)? }
            }
        }
    };
}

/// Starts a branch on a folder. Paths are absolute.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Create {
    pub name: String,
    pub dir: OsText,
    /// The branch's whole environment.
    #[serde(default)]
    pub env: BTreeMap<String, OsText>,
    /// The folder whose credentials are hidden and whose changes are captured.
    pub home: Option<OsText>,
    #[serde(default)]
    pub read_only: Vec<OsText>,
    #[serde(default)]
    pub hidden: Vec<OsText>,
    pub umask: Option<u32>,
}

impl Create {
    /// With this process's home folder and umask, and of its environment only what is safe to pass on.
    pub fn new(name: impl Into<String>, dir: impl AsRef<Path>) -> Self {
        let is_passed = |name: &str| {
            ["PATH", "HOME", "USER", "TERM", "LANG", "LANGUAGE"].contains(&name) || name.starts_with("LC_")
        };
        let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into())));
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let umask = status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok());
        Self {
            name: name.into(),
            dir: std::path::absolute(&dir).unwrap_or_else(|_| dir.as_ref().to_owned()).into(),
            env: variables.filter(|(name, _)| is_passed(name)).collect(),
            home: std::env::home_dir().map(Into::into),
            read_only: Vec::new(),
            hidden: Vec::new(),
            umask,
        }
    }
}

request! {
    /// Runs one string in a branch's shell, and commits a step.
    Exec {
        branch: String,
        command: OsText,
        ..
        timeout_ms: Option<u64>,
        /// Whether the client will send input. [`crate::Client::exec`] sets this.
        has_input: bool,
    }
}

request! {
    /// Starts branches from a step: all of them or none.
    Fork {
        rev: String,
        name: String,
        ..
        /// Makes `NAME-1` to `NAME-N` instead of `NAME`.
        count: Option<u32>,
        files_only: bool,
        /// Gives the processes fresh randomness.
        reseed: bool,
    }
}

request! {
    /// Puts a branch back to a step, or forward to an abandoned one.
    Rollback {
        branch: String,
        rev: String,
        ..
        files_only: bool,
        /// Gives the processes fresh randomness.
        reseed: bool,
    }
}

request! {
    /// Ends a branch. Its steps stay reachable by id.
    Discard { branch: String, }
}

request! { ListBranches {} }

request! {
    /// Lists the processes of one branch, or of all that are running.
    ListProcesses { .. branch: Option<String>, }
}

request! {
    /// Lists the steps up to a revision, oldest first.
    Log { rev: String, .. /** Only this many of the newest. */ limit: Option<u64>, }
}

request! { Show { rev: String, } }

request! {
    Diff {
        to: String,
        ..
        /// By default, step 0 of `to`.
        from: Option<String>,
        with_patches: bool,
    }
}

request! {
    /// Sends a file's bytes as [`Update::Stdout`]. A relative path starts at the project.
    Cat { rev: String, path: OsText, }
}

request! {
    /// Writes a revision's changes to the real project folder: all of them or none.
    Apply { rev: String, .. dry_run: bool, }
}

request! { Verify {} }

request! { Status {} }

request! {
    /// Saves every running branch and ends the daemon.
    Stop {}
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    pub id: Id,
    /// False when some process could not be captured; the commit's `gaps` say which and why.
    pub complete: bool,
    #[serde(flatten)]
    pub commit: Commit,
}

impl Step {
    pub(crate) fn new(id: Id, commit: Commit) -> Self {
        Self { id, complete: commit.is_complete(), commit }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Executed {
    /// The command's own, or 124 after a timeout, or 130 after an interruption.
    pub status: i32,
    pub step: Step,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Branch {
    pub name: String,
    pub id: Id,
    pub step: u64,
    pub complete: bool,
    pub time: Timestamp,
    pub state: State,
    pub project: OsText,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// On disk only. It comes back when it is next used.
    Stored,
    Running,
    /// Running a command.
    Busy,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RolledBack {
    pub branch: Branch,
    /// The former tip. Rolling back to it undoes this rollback.
    pub abandoned: Id,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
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

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shown {
    #[serde(flatten)]
    pub step: Step,
    pub stdout: String,
    pub stderr: String,
    pub background_output: String,
    /// The pid and name of each process in the step's image.
    pub programs: Vec<(i32, String)>,
    /// Against the step before, with patches.
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Change {
    /// Relative inside the project, else absolute. Bytes that aren't UTF-8 are replaced.
    pub path: String,
    /// The exact path, where `path` isn't.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_bytes: Option<OsText>,
    pub change: ChangeKind,
    /// Type and permission bits, as `stat` gives them.
    pub old_mode: Option<u32>,
    pub new_mode: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch: Option<Patch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Patch {
    /// The hunks of a unified diff.
    Text { hunks: OsText, insertions: u64, deletions: u64 },
    /// One side isn't text, or is larger than 8 MiB.
    Binary,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Verified {
    pub objects: u64,
    pub commits: u64,
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Daemon {
    pub pid: u32,
    pub version: String,
    pub store: OsText,
    pub started: Timestamp,
    pub running_branches: usize,
}
