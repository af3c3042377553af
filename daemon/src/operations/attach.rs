//! Follows a branch's agent until it exits.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use coppice_gateway::LOGIN_EXPIRED;
use coppice_machine::{Agent, AgentRecord, Audience, Caller, Life, Subscription};
use coppice_runtime::api::{Attach, Detach, Ended, Update, Wait};
use coppice_runtime::{Error, ErrorKind};
use coppice_trace::model::Budget;
use coppice_trace::{BranchRef, Commit, Event, LogFailure, Objects, Store};
use rustix::event::{PollFd, PollFlags, poll};

use super::banner::Banner;
use crate::branch::{UNSTORED, login_expired, reason_for_pause};
use crate::daemon::Daemon;
use crate::history::revisions;
use crate::history::revisions::history;
use crate::space::{HOW_TO_FREE, NEARLY_FULL};

/// How much of what an agent printed before is shown to whoever attaches.
const BACKLOG_BYTES: usize = 256 << 10;
/// After being told to end, an agent has this long to tidy up.
const GRACE: Duration = Duration::from_secs(2);
/// How soon to look again whether the agent takes input.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Following {
    pub name: String,
    pub subscription: Arc<Subscription>,
    pub input: Option<OwnedFd>,
    /// Whether the agent is ended if the client hangs up.
    pub owns_agent: bool,
}

enum AgentState {
    Going,
    Paused,
    Exited(i32),
}

pub fn wait(daemon: &Daemon, Wait { branch }: Wait, caller: &dyn Caller) -> Result<Ended> {
    let subscription = daemon.branches.existing(&branch)?.subscribers.subscribe(Audience::Waiter);
    resume_if_signed_in(daemon, &branch, caller)?;
    if has_agent_on_a_terminal(&daemon.store, &branch)? {
        caller.remark(format!(
            "{branch}'s agent is on a terminal, and may wait for you there: `coppice attach {branch}`"
        ));
    }
    follow_agent(daemon, Following { name: branch, subscription, input: None, owns_agent: false }, caller)
}

fn has_agent_on_a_terminal(store: &Store, name: &str) -> Result<bool> {
    let _in_use = store.in_use();
    let Some(record) = store.load::<Commit>(revisions::branch(store, name)?.latest())?.agent else { return Ok(false) };
    Ok(store.load::<AgentRecord>(record)?.screen().is_some())
}

/// Lets a run go on that has waited for its login, or says again how to renew that.
fn resume_if_signed_in(daemon: &Daemon, name: &str, caller: &dyn Caller) -> Result<()> {
    let head = revisions::branch(&daemon.store, name)?;
    if head.is_paused && reason_for_pause(&head).is_some_and(|reason| reason.starts_with(LOGIN_EXPIRED)) {
        daemon.branches.lock(name)?.resume(Budget::default(), false, Vec::new(), caller)?;
    }
    Ok(())
}

pub fn detach(daemon: &Daemon, Detach { branch }: Detach, _: &dyn Caller) -> Result<()> {
    daemon.branches.existing(&branch).map(|branch| branch.subscribers.dismiss_viewers())
}

pub fn attach(daemon: &Daemon, Attach { branch, size, has_input }: Attach, caller: &dyn Caller) -> Result<Ended> {
    resume_if_signed_in(daemon, &branch, caller)?;
    let mut guard = daemon.branches.lock(&branch)?;
    let branch = guard.head()?;
    if !branch.is_paused && guard.branch().has_agent(&branch)? {
        guard.wake(caller)?;
    }
    let record = daemon.store.load::<Commit>(branch.latest())?.agent.map(|id| daemon.store.load::<AgentRecord>(id));
    let (agent, stored_screen) = (guard.agent(), record.transpose()?.and_then(|record| record.screen()));
    let has_terminal = stored_screen.is_some();
    let audience = if has_terminal && size.is_some() { Audience::Screen } else { Audience::Reader };
    let mut io = agent.as_ref().map(|agent| agent.io());
    // While nothing moves, so that no byte is shown twice or not at all.
    let (subscription, mut backlog) =
        (guard.branch().subscribers.subscribe(audience), backlog(&daemon.store, &branch)?);
    if let Some(console) = io.as_mut().map(|io| &mut io.console) {
        let [output, errors] =
            console.recent().map(|bytes| bytes[bytes.len().saturating_sub(BACKLOG_BYTES)..].to_vec());
        backlog.extend([Update::Stdout { data: output }, Update::Stderr { data: errors }]);
        size.map_or(Ok(()), |size| console.resize(size))?;
    }
    // Printed as it is, that output would ask the terminal its questions again, and may lack what drew the screen.
    let screen = io.as_ref().map_or(stored_screen.as_ref(), |io| io.console.screen.as_ref());
    if let Some(screen) = screen.filter(|_| audience == Audience::Screen) {
        let output =
            backlog.drain(..).flat_map(|update| if let Update::Stdout { data } = update { data } else { Vec::new() });
        let data = screen.redraw(&Vec::from_iter(output));
        backlog.push(Update::Stdout { data });
    }
    drop(io);
    drop(guard);
    caller.tell(Update::Attached { has_terminal });
    backlog.into_iter().for_each(|update| caller.tell(update));
    let input = has_input.then(|| caller.open_input()).transpose()?;
    follow_agent(daemon, Following { name: branch.name, subscription, input, owns_agent: false }, caller)
}

/// The last of what the agent printed up to the branch's last commit.
fn backlog(store: &Store, branch: &BranchRef) -> Result<Vec<Update>> {
    let _in_use = store.in_use();
    let (mut updates, mut room, mut events, mut history) =
        (Vec::new(), BACKLOG_BYTES, branch.pending.clone(), history(store, branch.tip));
    while room > 0 {
        match events.pop() {
            Some(Event::AgentStreams { stdout, stderr, .. }) => {
                let [errors, output] = [stderr, stdout].map(|stream| {
                    let mut bytes = stream.content.read(store)?;
                    let tail = bytes.split_off(bytes.len().saturating_sub(room));
                    room -= tail.len();
                    anyhow::Ok(tail)
                });
                updates.extend([Update::Stderr { data: errors? }, Update::Stdout { data: output? }]);
            }
            Some(Event::AgentStarted { .. }) => break,
            Some(_) => {}
            None => {
                let Some((_, commit)) = history.next().transpose()? else { break };
                events = commit.events;
            }
        }
    }
    updates.reverse();
    Ok(updates)
}

fn agent_at_work(daemon: &Daemon, name: &str) -> Option<Arc<Agent>> {
    let agent = daemon.branches.get(name).agent();
    agent.filter(|agent| agent.io().is_going())
}

pub fn follow_agent(daemon: &Daemon, following: Following, caller: &dyn Caller) -> Result<Ended> {
    let mut banner = Banner::new(daemon.branches.get(&following.name), following.subscription.audience);
    let ended = follow(daemon, following, &mut banner, caller);
    banner.finish(matches!(ended, Ok(Ended { status: Some(_) })), caller);
    ended
}

fn follow(daemon: &Daemon, following: Following, banner: &mut Banner, caller: &dyn Caller) -> Result<Ended> {
    let Following { name, subscription, mut input, owns_agent } = following;
    let (hang_up, mut has_changed, mut was_paused) = (caller.hung_up().fd()?, true, false);
    let news_fd = subscription.wakeup.fd()?;
    loop {
        let agent_state = has_changed.then(|| agent_state(daemon, &name, caller));
        let news = subscription.take_news();
        news.updates.into_iter().for_each(|update| banner.tell(update, caller));
        caller.await_room();
        match agent_state.transpose()? {
            Some(AgentState::Exited(status)) => {
                if !owns_agent {
                    closing_warnings(&daemon.store, &name).into_iter().for_each(|warning| caller.warn(warning));
                }
                return Ok(Ended { status: Some(status) });
            }
            Some(AgentState::Paused) if !std::mem::replace(&mut was_paused, true) => {
                let message = format!("{name} is paused until `coppice resume {name}`");
                banner.tell(Update::Warning { message }, caller);
            }
            Some(AgentState::Going) => was_paused = false,
            _ => {}
        }
        if news.is_dismissed || caller.hung_up().is_set() {
            return (owns_agent && !news.is_dismissed)
                .then(|| end_agent(daemon, &name))
                .transpose()
                .map(|_| Ended { status: None });
        }
        has_changed = news.has_changed;

        let reader =
            input.as_ref().and_then(|_| agent_at_work(daemon, &name)).filter(|agent| agent.io().console.has_room());
        let awaited =
            input.iter().filter(|_| reader.is_some()).map(AsFd::as_fd).chain([news_fd.as_fd(), hang_up.as_fd()]);
        let mut polled: Vec<_> = awaited.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = if has_changed {
            Some(Duration::ZERO)
        } else {
            (input.is_some() && reader.is_none()).then_some(POLL_INTERVAL).into_iter().chain(banner.expire()).min()
        };
        poll(&mut polled, timeout.and_then(|time| time.try_into().ok()).as_ref()).or_debug("wait for the agent");
        let is_readable = !polled[0].revents().is_empty();
        if let Some((agent, source)) = reader.zip(input.as_ref()).filter(|_| is_readable) {
            if !agent.change(|io| io.take_input(source))? {
                continue;
            }
            input = None;
            // The input of a client that leaves ends too, which is no reason for the agent's to.
            if poll(&mut [PollFd::new(&hang_up, PollFlags::IN)], Some(&POLL_INTERVAL.try_into()?)) == Ok(0) {
                agent.change(|io| io.console.end_input());
            }
        }
    }
}

fn end_agent(daemon: &Daemon, name: &str) -> Result<()> {
    if revisions::branch(&daemon.store, name)?.is_paused {
        return Ok(());
    }
    let guard = daemon.branches.lock_interrupting(name)?;
    let Some(agent) = guard.agent() else { return Ok(()) };
    for signal in [libc::SIGTERM, libc::SIGKILL] {
        guard.machine()?.signal_agent(signal)?;
        if agent.await_that(GRACE, |io| matches!(io.life, Life::Exited { .. })) {
            break;
        }
    }
    Ok(())
}

/// Wakes the branch if its agent is on disk.
fn agent_state(daemon: &Daemon, name: &str, caller: &dyn Caller) -> Result<AgentState> {
    if agent_at_work(daemon, name).is_some() {
        return Ok(AgentState::Going);
    }
    let stopping = |error| Error::from(error).hint(format!("`coppice attach {name}` carries on with it"));
    let mut guard = daemon.branches.lock_name(name).map_err(stopping)?;
    let Some(branch) = daemon.store.refs(|refs| refs.branch(name))? else {
        bail!(Error::not_found(format!("{name} was discarded")));
    };
    if guard.branch().has_agent(&branch)? && !branch.is_paused {
        // The agent may have done that itself, as by filling the memory, and would do it again and again.
        if guard.agent().is_some_and(|agent| agent.io().is_gone()) {
            let error = Error::conflict(format!("the sandbox of {name} was killed, with its agent"));
            bail!(error.hint(format!("`coppice resume {name}` goes on from its last step")));
        }
        guard.wake(caller)?;
        guard.serve_agent()?;
    }
    let branch = revisions::branch(&daemon.store, name)?;
    if !guard.branch().has_agent(&branch)? {
        return exit_status(&daemon.store, &branch).map(AgentState::Exited);
    }
    match reason_for_pause(&branch) {
        _ if !branch.is_paused => Ok(AgentState::Going),
        Some(reason) if let Some(renewal) = reason.strip_prefix(LOGIN_EXPIRED) => {
            bail!(login_expired(name, renewal.trim_start_matches("; ")))
        }
        Some(reason) if reason.starts_with(NEARLY_FULL) => {
            let error = Error::failed(format!("{name} {reason}, and is paused"));
            bail!(error.hint(format!("{HOW_TO_FREE}. Then `coppice resume {name}` lets it go on")))
        }
        Some(reason) => {
            let kind = if reason == UNSTORED { ErrorKind::Failed } else { ErrorKind::Conflict };
            let error = Error::new(kind, format!("{name} {reason}, and is paused"));
            bail!(error.hint(format!("`coppice resume {name}` lets it go on")))
        }
        _ => Ok(AgentState::Paused),
    }
}

/// The gateway's warnings about how a run ended, for a client that may have come too late to hear them.
fn closing_warnings(store: &Store, name: &str) -> Vec<String> {
    let _in_use = store.in_use();
    let commits =
        revisions::branch(store, name).into_iter().flat_map(|branch| history(store, branch.tip)).map_while(Result::ok);
    coppice_gateway::closing_warnings(commits.flat_map(|(_, commit)| commit.events.into_iter().rev()))
}

fn exit_status(store: &Store, branch: &BranchRef) -> Result<i32> {
    let _in_use = store.in_use();
    for found in history(store, branch.tip) {
        let (_, commit) = found?;
        if let Some(Event::AgentExited { status }) =
            commit.events.iter().find(|event| matches!(event, Event::AgentExited { .. }))
        {
            return Ok(*status);
        }
        if commit.agent.is_some() {
            let error =
                Error::conflict(format!("{} has the files of step {} without its agent", branch.name, commit.step));
            bail!(error.hint("fork a complete step, without --files-only"));
        }
    }
    bail!(Error::conflict(format!("{} has never had an agent", branch.name)).hint("`coppice run` starts one"))
}
