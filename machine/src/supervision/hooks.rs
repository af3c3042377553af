//! Runs a gate, a review or an undo action on the host.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use coppice_trace::effect::Hook;
use coppice_trace::{LogFailure, OsText};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, OFlags};
use rustix::process::{Pid, PidfdFlags, Signal};

use super::Deadline;
use crate::helper::bash;
use crate::host_threads::HostThreads;
use crate::sys;

/// How much of the end of a hook's output makes the reason for its refusal.
const REASON_BYTES: usize = 16 << 10;
/// More than it takes to empty the largest pipe.
const MOST_READS: usize = 64;

fn start(hook: &Hook, env: &BTreeMap<String, OsText>, input: &[u8]) -> Result<(Child, OwnedFd, sys::KillOnExit)> {
    // The input is a file and not a pipe, so a hook needn't read it.
    let mut file = File::from(rustix::fs::memfd_create("input", MemfdFlags::CLOEXEC)?);
    file.write_all(input).and_then(|()| writeln!(file)).and_then(|()| file.rewind())?;
    let (printed, output) = std::io::pipe()?;
    rustix::fs::fcntl_setfl(&printed, OFlags::NONBLOCK)?;
    let mut command = Command::new(bash(env));
    command
        .args(["--norc", "-c", "--", &hook.command])
        .env_clear()
        .envs(env.iter().map(|(name, value)| (name, &**value)));
    command.current_dir(&hook.dir).stdin(file).stdout(output.try_clone()?).stderr(output);
    sys::pass_on_no_capabilities(sys::start_afresh(&mut command));
    let kill_on_exit = sys::KillOnExit::on(&mut command)?;
    Ok((command.spawn().with_context(|| format!("in {}", hook.dir))?, printed.into(), kill_on_exit))
}

/// Returns whether the pipe has ended.
fn read_tail(pipe: &OwnedFd, tail: &mut Vec<u8>) -> bool {
    for _ in 0..MOST_READS {
        tail.reserve(REASON_BYTES);
        let read = rustix::io::read(pipe, rustix::buffer::spare_capacity(tail));
        tail.drain(..tail.len().saturating_sub(REASON_BYTES));
        if !matches!(read, Ok(1..)) {
            return read.is_ok();
        }
    }
    false
}

/// Succeeds if the hook does. Otherwise gives what it printed, or else what became of it.
pub fn run(
    threads: &HostThreads,
    hook: &Hook,
    env: BTreeMap<String, OsText>,
    input: Vec<u8>,
    mut timeout: Deadline,
) -> Result<(), String> {
    let own = hook.clone();
    let started = threads.run("hook", move || start(&own, &env, &input));
    let (mut child, printed, _kill_on_exit) = started.map_err(|error| format!("it could not start: {error:#}"))?;
    let (pid, mut tail, mut is_printing) = (Pid::from_child(&child), Vec::new(), true);
    let process = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok();
    let status = loop {
        match (child.try_wait(), timeout.next_wait()) {
            (Ok(Some(status)), _) => break status,
            (_, Ok(wait)) => {
                let awaited = process.iter().chain(Some(&printed).filter(|_| is_printing));
                let mut polled = Vec::from_iter(awaited.map(|fd| PollFd::new(fd, PollFlags::IN)));
                poll(&mut polled, wait.try_into().ok().as_ref()).or_debug("wait for a hook");
                is_printing = !read_tail(&printed, &mut tail);
            }
            (_, Err(reason)) => {
                rustix::process::kill_process_group(pid, Signal::KILL).or_debug("kill a hook");
                child.wait().or_warn("wait for a hook that was killed");
                return Err(reason);
            }
        }
    };
    read_tail(&printed, &mut tail);
    match (String::from_utf8_lossy(&tail).trim(), status.code()) {
        (_, Some(0)) => Ok(()),
        ("", Some(code)) => Err(format!("it exited with status {code}")),
        ("", None) => Err(format!("it was killed by signal {}", status.signal().unwrap_or_default())),
        (text, _) => Err(text.to_owned()),
    }
}
