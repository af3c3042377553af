//! What is recorded of commands that run side by side, and of a client's own changes to files.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::OsText;
use crate::effect::Reversibility;

/// A command that runs beside the branch's shell and beside others of its kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spawned {
    /// The command keeps this id and its pid in every fork.
    pub id: String,
    pub pid: i32,
    /// As a gate is shown it.
    pub command: OsText,
    /// With its arguments. Empty if a shell ran `command`.
    pub program: Vec<OsText>,
    pub cwd: Option<OsText>,
    /// The names of its own variables. Their values may be keys, so they are among its streams.
    pub variables: Vec<String>,
    pub user: Option<String>,
    pub service: Option<String>,
    pub timeout_ms: Option<u64>,
    /// The rows and columns that it began with, if it has a terminal.
    pub terminal: Option<(u16, u16)>,
    pub has_input: bool,
    /// The client's own word for it.
    pub tag: Option<String>,
    /// How long others had run by then with no start, input or exit. The client may have been waiting for them.
    #[serde(default)]
    pub after_ms: u64,
    #[serde(flatten)]
    pub mark: Reversibility,
}

/// How a spawned command ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Exited {
    pub id: String,
    /// The start of its `command`.
    pub command: OsText,
    /// As a shell would report it.
    pub status: i32,
    pub timed_out: bool,
    pub duration_us: u64,
}

/// Something that a client did to a spawned command, with what a replay needs in order to do it at a like moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Sent {
    /// Since the one before, or since the command's start.
    pub after_ms: u64,
    /// That of the branch's newest command, which tells what was started before this.
    #[serde(default)]
    pub newest_pid: i32,
    /// How many bytes the command had printed in all.
    pub printed: u64,
    /// How many bytes of its `stdin` came now.
    pub input: u64,
    pub ends_input: bool,
    pub size: Option<(u16, u16)>,
    pub signal: Option<i32>,
}

/// One change to a branch's files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "edit", rename_all = "snake_case", deny_unknown_fields)]
pub enum Edit {
    /// Makes or overwrites a file, and the folders above it, with the next bytes of the input.
    Write {
        path: OsText,
        /// By default, all the rest.
        #[serde(default)]
        size: Option<u64>,
        /// By default, the one that it has or that the umask gives.
        #[serde(default)]
        mode: Option<u32>,
        /// In place of its extended attributes under `user.`, and without that prefix.
        #[serde(default)]
        attributes: Option<BTreeMap<String, String>>,
        /// The name or number of a user who is given it, and the folders that are made.
        #[serde(default)]
        owner: Option<String>,
    },
    /// With the folders above it.
    MakeFolder {
        path: OsText,
        #[serde(default)]
        owner: Option<String>,
    },
    /// Makes a symbolic link, in place of any file.
    Link { path: OsText, target: OsText },
    /// With all that is in it. It needn't be there.
    Remove { path: OsText },
    /// Makes the folders above `to`.
    Move { path: OsText, to: OsText },
}

impl Edit {
    /// Of what it leaves, or has removed.
    pub fn path(&self) -> &OsText {
        match self {
            Self::Move { to: path, .. }
            | Self::Write { path, .. }
            | Self::MakeFolder { path, .. }
            | Self::Link { path, .. }
            | Self::Remove { path } => path,
        }
    }

    /// A program with arguments that does much the same, for gates and for people.
    pub fn as_words(&self) -> Vec<String> {
        let (program, first): (&[&str], _) = match self {
            Self::Write { .. } => (&["tee"], None),
            Self::MakeFolder { .. } => (&["mkdir", "-p"], None),
            Self::Link { target, .. } => (&["ln", "-sf"], Some(target)),
            Self::Remove { .. } => (&["rm", "-rf"], None),
            Self::Move { path, .. } => (&["mv"], Some(path)),
        };
        let paths = first.into_iter().chain([self.path()]).map(OsText::to_string);
        program.iter().map(|word| (*word).to_owned()).chain(paths).collect()
    }
}
