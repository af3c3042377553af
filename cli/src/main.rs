//! The `coppice` executable: arguments in, the daemon's answers out.

mod arguments;
mod changes;
mod commands;
mod demo;
mod e2b;
mod everyday;
mod graph;
mod help;
mod implied;
mod loopback;
mod mcp;
mod meta;
mod options;
mod outline;
mod output;
mod render;
mod session;
#[cfg(target_env = "gnu")]
mod sys;
mod terminal;
mod updates;
mod view;

use std::io::Write;
use std::process::ExitCode;

use arguments::{Arguments, Command};
use coppice_daemon::HELPER_ARGUMENT;
use coppice_runtime::{Error, ErrorKind};
use render::style::{ERROR, HINT};

const FAILURE: u8 = 1;
const WRONG_USAGE: u8 = 2;
/// So that `exec` or `run` failing can be told from its program failing.
const EXEC_FAILURE: u8 = 125;
const TIMED_OUT: u8 = 124;
/// As if ended by `SIGPIPE`.
const READER_LEFT: u8 = 141;

fn main() -> ExitCode {
    #[cfg(target_env = "gnu")]
    if cfg!(target_feature = "crt-static") {
        sys::use_own_name_services();
    }
    if std::env::args_os().nth(1).is_some_and(|first| first == HELPER_ARGUMENT) {
        coppice_daemon::run_helper();
    }
    help::complete_if_asked();
    let Arguments { command } = help::parse();
    let is_exec = matches!(
        command,
        Command::Exec { .. }
            | Command::Shell { .. }
            | Command::Run { .. }
            | Command::Attach { .. }
            | Command::Wait { .. }
    );
    let error = match commands::run(command) {
        Ok(status) => return status.into(),
        Err(error) if error.downcast_ref().is_some_and(updates::is_broken_pipe) => return READER_LEFT.into(),
        Err(error) => Error::from(error),
    };
    let mut out = anstream::stderr();
    let _ = writeln!(out, "{ERROR}error:{ERROR:#} {}", render::printable(&error.message));
    if let Some(hint) = &error.hint {
        let _ = writeln!(out, "{HINT}hint:{HINT:#} {}", render::printable(hint));
    }
    match error.kind {
        _ if is_exec && error.errno == Some(rustix::io::Errno::TIMEDOUT.raw_os_error()) => TIMED_OUT,
        _ if is_exec => EXEC_FAILURE,
        ErrorKind::Invalid => WRONG_USAGE,
        _ => FAILURE,
    }
    .into()
}
