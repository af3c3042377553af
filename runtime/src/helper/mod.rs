//! The processes that work for the daemon: a holder for each warm image, and its copies, the sandboxes' inits.
//!
//! A holder is started by `exec` with an empty environment, so nothing of the daemon's is in a sandbox's memory.

mod channel;
mod holder;
mod init;

pub use channel::Channel;
use coppice_checkpoint::HeldFile;
use coppice_sandbox::{Entry, Policy, Rules};
use coppice_trace::Content;
use serde::{Deserialize, Serialize};

/// An executable that may be the daemon must call [`run_helper`] when this is its first argument.
pub const HELPER_ARGUMENT: &str = "--helper";

pub fn run_helper() -> ! {
    if let Err(error) = holder::serve() {
        eprintln!("holder: {error:#}");
    }
    std::process::exit(0)
}

/// Asks a holder for an init. With it go the init's channel, the report socket, and the namespaces.
#[derive(Serialize, Deserialize)]
pub struct Spawn {
    pub entry: Entry,
    pub rules: Rules,
    pub policy: Policy,
    pub shell: Option<i32>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromInit {
    /// With the seccomp listener and the root folder. If the layers have hard links, init waits for `Proceed`.
    Confined,
    /// With the file to fill. Init waits for `Proceed`.
    Fill(Content),
    /// With the outside end of a restored pipe.
    Pipe(String),
    /// If it restored an image, init waits for `Proceed`, which says that the processes were adopted.
    Ready(Vec<HeldFile>),
    Failed(String),
    ShellStarted(i32),
    /// With its status as a shell would report it.
    ShellExited(i32),
    LastPid(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToInit {
    Proceed,
    /// With its input and output.
    StartShell,
    Signal {
        pids: Vec<i32>,
        signal: i32,
    },
    TellLastPid,
}
