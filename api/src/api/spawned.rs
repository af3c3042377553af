//! Commands that run side by side in a branch, and its files as its programs see them.

use std::collections::BTreeMap;

use coppice_trace::OsText;
use coppice_trace::effect::Reversibility;
use coppice_trace::spawned::Edit;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[cfg(doc)]
use super::Update;
use super::{Refusal, Size, Step};

/// What the client of a [`Spawn`] does once the command has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Following {
    /// It gets its reply at once.
    #[default]
    Background,
    /// It is sent the output until the end. If it leaves, the command runs on.
    Joined,
    /// The same, but if it leaves or the output passes its limit, the command is ended.
    Foreground,
}

request! {
    /// Starts a command beside all others, and tells of it in [`Update::Joined`]. Its exit is a step.
    Spawn {
        branch: String,
        ..
        /// A line for a shell of its own.
        command: Option<OsText>,
        /// Or else a program with its arguments.
        program: Vec<OsText>,
        /// A relative one starts at the branch's working directory.
        cwd: Option<OsText>,
        env: BTreeMap<String, OsText>,
        /// `USER[:GROUP]` of the branch's image.
        user: Option<String>,
        service: Option<String>,
        timeout_ms: Option<u64>,
        /// With one, all that it prints is its output.
        terminal: Option<Size>,
        /// Whether its input stays open for [`SendTo`].
        has_input: bool,
        tag: Option<String>,
        /// By default it is reversible.
        mark: Option<Reversibility>,
        following: Following,
    }
}

request! {
    /// Sends what a spawned command has printed, and follows it to its end. If the client leaves, it runs on.
    Join { branch: String, id: String, .. /** Leaves out what it has printed so far. */ only_new: bool, }
}

request! {
    /// Gives a spawned command a window size, input, the end of its input and a signal, in that order.
    SendTo {
        branch: String,
        id: String,
        ..
        size: Option<Size>,
        /// In base64.
        input: String,
        ends_input: bool,
        /// For its process group.
        signal: Option<i32>,
    }
}

request! {
    /// The spawned commands that are running, oldest first.
    ListSpawned { branch: String, }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Joined {
    /// Empty if a gate kept it from running.
    pub id: String,
    pub pid: i32,
    /// None while it runs.
    pub status: Option<i32>,
    pub timed_out: bool,
    /// The one that has its exit. None if that is to be the step of an `exec` which is still running.
    pub step: Option<Step>,
    pub refusal: Option<Refusal>,
}

/// Whose view of a branch's files counts, and whose rights.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Actor {
    /// `USER[:GROUP]` of the branch's image.
    pub user: Option<String>,
    pub service: Option<String>,
}

request! {
    /// Sends a file of a running branch as its output, after an [`Update::Opened`]. Each part follows a line of the type `raw`.
    ReadFile { branch: String, path: OsText, .. actor: Actor, }
}

request! {
    /// With a depth of 0 a file itself, or else what is in a folder down to that depth, each folder before what is in it.
    ListFiles { branch: String, path: OsText, .. depth: u32, actor: Actor, }
}

request! {
    /// Changes files as one step. Nothing changes until all of the input has come. An edit that fails leaves those before it.
    EditFiles { branch: String, edits: Vec<Edit>, .. actor: Actor, }
}

request! {
    /// Tells of changes in a folder, after an [`Update::Watching`], until the client leaves.
    WatchFiles { branch: String, path: OsText, .. is_recursive: bool, actor: Actor, }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct EditedFiles {
    /// What each edit has left, but for a removal.
    pub entries: Vec<FileEntry>,
    /// None if it is to be the step of an `exec` which is still running.
    pub step: Option<Step>,
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct FileEntry {
    pub path: OsText,
    /// For a link, that of what it leads to.
    pub kind: FileKind,
    /// Where it leads, if it is a link.
    pub target: Option<OsText>,
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    pub uid: u32,
    /// A name, or else a number.
    pub user: String,
    pub group: String,
    /// Since 1970.
    pub modified_ns: i64,
    /// Those under `user.`, without that prefix.
    pub attributes: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Folder,
    /// Such as a socket, or a link that leads nowhere.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileChange {
    /// Also by a move to this name.
    Created,
    Written,
    Removed,
    MovedAway,
    /// Its mode, owner, times or attributes.
    Retouched,
}
