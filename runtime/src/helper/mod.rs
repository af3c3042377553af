//! The processes that work for the daemon: a holder for each warm image, and its copies, the sandboxes' inits.
//!
//! A holder is started by `exec` with an empty environment, so nothing of the daemon's is in a sandbox's memory.

mod attributes;
mod birth;
mod channel;
mod children;
mod holder;
mod init;
pub mod landlord;

pub use attributes::AttributeCopier;
pub use birth::{Birth, Spawn};
pub use channel::Channel;
pub use init::{bash, give_to_user};
use serde::{Deserialize, Serialize};

use crate::doctor::probe;

/// An executable that may be the daemon must call [`run_helper`] when this is its first argument.
pub const HELPER_ARGUMENT: &str = "--helper";

pub fn run_helper() -> ! {
    let served = match Vec::from_iter(std::env::args().skip(2)).as_slice() {
        [role] if role == landlord::ARGUMENT => landlord::serve(),
        [role] if role == attributes::ARGUMENT => attributes::serve(),
        [role, feature] if role == probe::ARGUMENT => probe::serve(feature),
        _ => holder::serve(),
    };
    if let Err(error) = served {
        eprintln!("helper: {error:#}");
    }
    std::process::exit(0)
}

fn describe(error: &anyhow::Error) -> String {
    format!("{error:#}")
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromInit {
    Birth(Birth),
    Failed(String),
    /// With the socket.
    Listening,
    Started(i32),
    /// With its status as a shell would report it.
    ShellExited(i32),
    LastPid(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    pub program: Vec<coppice_trace::OsText>,
    /// For the variables that the policy doesn't set.
    pub env: Vec<(String, String)>,
    pub has_terminal: bool,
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
    Signal {
        pids: Vec<i32>,
        signal: i32,
    },
    TellLastPid,
    Listen(std::net::SocketAddr),
}
