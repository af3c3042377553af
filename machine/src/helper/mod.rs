//! The processes that work for the daemon: a zygote for each warm image, and its copies, the sandboxes' inits.
//!
//! A zygote is started by `exec` with an empty environment, so nothing of the daemon's is in a sandbox's memory.

mod channel;
mod children;
mod files;
mod init;
mod launch;
mod services;
mod startup;
pub mod userns;
mod zygote;

use std::collections::BTreeMap;

pub use channel::Channel;
use coppice_trace::OsText;
pub use files::{FileJob, FileReport};
pub use launch::{bash, give_to_user};
use serde::{Deserialize, Serialize};
pub use startup::{Spawn, Startup};

/// The first argument of the daemon's executable when that is started as one of its helpers.
pub const HELPER_ARGUMENT: &str = "--helper";

/// Runs the helper that these further arguments name, until the daemon hangs up on it.
pub fn serve_as_helper(arguments: &[String]) -> anyhow::Result<()> {
    match arguments {
        [role] if role == userns::ARGUMENT => userns::serve(),
        _ => zygote::serve(),
    }
}

fn describe(error: &anyhow::Error) -> String {
    format!("{error:#}")
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromInit {
    Startup(Startup),
    Failed(String),
    /// With the socket.
    Listening,
    /// With its status as a shell would report it.
    ShellExited(i32),
    /// That of the child which was started, or else the one that was asked for.
    Pid(i32),
    ServicesUp,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub program: Vec<OsText>,
    /// For the variables that the policy doesn't set.
    pub env: Vec<(String, String)>,
    pub has_terminal: bool,
}

/// Where and as whom a command runs that the branch's shell can't.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoneCommand {
    /// Its place among the policy's. None for the main one.
    pub service: Option<usize>,
    pub user: Option<User>,
    pub has_input: bool,
}

/// A command that runs beside all others.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Program {
    pub place: LoneCommand,
    /// With `is_a_line`, only that.
    pub words: Vec<OsText>,
    pub is_a_line: bool,
    pub cwd: Option<OsText>,
    /// What the owner has added to the branch's variables. Init knows only those that it started with.
    pub granted_variables: BTreeMap<String, OsText>,
    pub own_variables: BTreeMap<String, OsText>,
    pub has_terminal: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// Such as `HOME`.
    pub env: Vec<(String, String)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToInit {
    Proceed,
    /// With its input and output.
    StartShell,
    /// With its three streams, and a pipe as for `Watch`.
    StartAgent(Launch),
    /// With a pipe, to which the child's status goes as one byte.
    Watch(i32),
    /// With a pipe as for `Watch`.
    StartCommand(LoneCommand),
    /// With its three streams, and a channel that gets its pid or else an error, and later its status as for `Watch`. So any
    /// thread can send it.
    Spawn(Program),
    /// With the channel for a [`FileJob`], and another as for `Spawn`.
    ServeFiles(LoneCommand),
    /// Unless they were restored, it is answered once they are up.
    RunServices {
        afresh: bool,
    },
    Signal {
        pids: Vec<i32>,
        signal: i32,
    },
    TellLastPid,
    /// With the socket.
    Ask(coppice_checkpoint::Witness),
    Listen(std::net::SocketAddr),
}
