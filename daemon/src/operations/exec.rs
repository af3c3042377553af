//! Checks the requests that run a command or record a session's events, and hands them to their branch.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use coppice_machine::{Caller, check_hook};
use coppice_runtime::Error;
use coppice_runtime::api::{Append, Exec, Executed, Record, Resize, Shell, Step, Terminal};
use coppice_trace::effect::Reversibility;
use coppice_trace::{Event, Id};

use crate::branch::{BranchGuard, Output};
use crate::daemon::Daemon;

pub fn exec(daemon: &Daemon, request: Exec, caller: &dyn Caller) -> Result<Executed> {
    let limit = daemon.settings.lock().output_limit;
    exec_with(daemon, request, Output::Pipes { limit }, caller)
}

/// The time for which another command keeps the branch busy counts against this one's timeout.
fn await_turn(daemon: &Daemon, request: &mut Exec) -> Result<BranchGuard> {
    let (name, start) = (&request.branch, Instant::now());
    let Some(timeout) = &mut request.timeout_ms else { return daemon.branches.lock(name) };
    if let Some(guard) = daemon.branches.lock_within(name, Duration::ZERO)? {
        return Ok(guard);
    }
    let guard = daemon.branches.lock_within(name, Duration::from_millis(*timeout))?;
    *timeout = timeout.saturating_sub(start.elapsed().as_millis() as u64);
    let error = Error::conflict(format!("the command timed out behind another in {name}, and wasn't run"));
    Ok(guard.filter(|_| *timeout > 0).ok_or_else(|| error.with_errno(libc::ETIMEDOUT))?)
}

fn exec_with(daemon: &Daemon, mut request: Exec, output: Output, caller: &dyn Caller) -> Result<Executed> {
    if request.command.bytes().contains(&0) {
        bail!(Error::invalid("a command can't contain a NUL byte"));
    }
    if let Some(Reversibility::Compensable { undo }) = &request.mark {
        check_hook(undo, "undo action")?;
    }
    check_session_events(&request.events)?;
    let mut guard = await_turn(daemon, &mut request)?;
    check_tip(&guard, request.at)?;
    ensure!(!caller.hung_up().is_set(), "the client left while it waited for its turn");
    guard.exec(request, output, caller)
}

pub fn shell(daemon: &Daemon, Shell { branch, terminal }: Shell, caller: &dyn Caller) -> Result<Executed> {
    let Some(Terminal { kind, size }) = terminal else {
        return exec(daemon, Exec { has_input: true, ..Exec::new(branch, "bash -s") }, caller);
    };
    if !kind.chars().all(|c| c.is_ascii_alphanumeric() || "-+._".contains(c)) {
        bail!(Error::invalid(format!("{kind:?} can't be the name of a terminal")));
    }
    // The name of a branch that exists needs no quoting.
    let start = format!("declare -f; echo \"unset HISTFILE; PS1='[{branch}] \\w\\\\$ '\"");
    let command = format!("TERM={kind} setsid -wc bash --rcfile <({start}) -i");
    exec_with(daemon, Exec { has_input: true, ..Exec::new(branch, command) }, Output::Terminal(size), caller)
}

pub fn resize(daemon: &Daemon, Resize { branch, size }: Resize, _: &dyn Caller) -> Result<()> {
    daemon.branches.existing(&branch)?.resize(size)
}

pub fn record(daemon: &Daemon, Record { branch, events, at }: Record, caller: &dyn Caller) -> Result<Step> {
    check_session_events(&events)?;
    let mut guard = daemon.branches.lock(&branch)?;
    check_tip(&guard, at)?;
    guard.record(events, caller)
}

pub fn append(daemon: &Daemon, Append { branch, events }: Append, _: &dyn Caller) -> Result<()> {
    check_session_events(&events)?;
    daemon.branches.existing(&branch)?.append(events)
}

/// Refuses all but a session's events, since only the daemon can vouch for the others.
fn check_session_events(events: &[Event]) -> Result<()> {
    if !events.iter().all(Event::is_of_session) {
        bail!(Error::invalid("only `observation`, `action`, `state_update` and `evaluation` events can be recorded"));
    }
    Ok(())
}

fn check_tip(guard: &BranchGuard, expected: Option<Id>) -> Result<()> {
    let Some(expected) = expected else { return Ok(()) };
    let head = guard.head()?;
    if head.tip != expected {
        bail!(Error::conflict(format!("{} is no longer at {}", head.name, expected.short())));
    }
    Ok(())
}
