//! Follows a branch's agent until it exits.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use coppice_trace::{Branch, Commit, Event, Objects};
use rustix::event::{PollFd, PollFlags, poll};

use super::run::UNSTORED;
use crate::agent::{Agent, Life, Record, Seat};
use crate::api::{Attach, Detach, Ended, Update, Wait};
use crate::runtime::{Caller, Runtime};
use crate::{Error, ErrorKind};

/// How much of what an agent printed before is shown to whoever attaches.
const BACKLOG_BYTES: usize = 256 << 10;
/// After being told to end, an agent has this long to tidy up.
const GRACE: Duration = Duration::from_secs(2);
/// How soon to look again whether the agent takes input.
const RETRY: Duration = Duration::from_millis(20);

pub struct Following {
    pub name: String,
    pub seat: Arc<Seat>,
    pub input: Option<OwnedFd>,
    /// Whether the agent is ended if the client hangs up.
    pub owns_agent: bool,
}

enum Standing {
    Going,
    Paused,
    Exited(i32),
}

impl Runtime {
    pub fn wait(&self, Wait { branch }: Wait, caller: &dyn Caller) -> Result<Ended> {
        self.branch(&branch)?;
        let seat = self.slot(&branch).audience.join(false)?;
        self.follow_agent(Following { name: branch, seat, input: None, owns_agent: false }, caller)
    }

    pub fn detach(&self, Detach { branch }: Detach, _: &dyn Caller) -> Result<()> {
        self.branch(&branch).map(|_| self.slot(&branch).audience.dismiss_viewers())
    }

    pub fn attach(&self, Attach { branch, size, has_input }: Attach, caller: &dyn Caller) -> Result<Ended> {
        let (mut turn, branch) = self.turn_of(&branch)?;
        if !branch.is_paused && self.has_agent(&branch)? {
            self.wake(&mut turn, &branch, caller)?;
        }
        let agent = turn.agent();
        let mut wires = agent.as_ref().map(|agent| agent.wires());
        // While nothing moves, so that no byte is shown twice or not at all.
        let (seat, mut backlog) = (turn.slot.audience.join(true)?, self.backlog(&branch)?);
        if let Some(console) = wires.as_mut().map(|wires| &mut wires.console) {
            let [output, errors] =
                console.recent().map(|bytes| bytes[bytes.len().saturating_sub(BACKLOG_BYTES)..].to_vec());
            backlog.extend([Update::Stdout { data: output }, Update::Stderr { data: errors }]);
            size.map_or(Ok(()), |size| console.resize(size))?;
        }
        drop(wires);
        let record = self.store.load::<Commit>(branch.tip)?.agent.map(|id| self.store.load::<Record>(id));
        drop(turn);
        caller.tell(Update::Attached {
            has_terminal: record.transpose()?.is_some_and(|record| record.terminal.is_some()),
        });
        backlog.into_iter().for_each(|update| caller.tell(update));
        let input = has_input.then(|| caller.open_input()).transpose()?;
        self.follow_agent(Following { name: branch.name, seat, input, owns_agent: false }, caller)
    }

    /// The last of what the agent printed up to the branch's last commit.
    fn backlog(&self, branch: &Branch) -> Result<Vec<Update>> {
        let _in_use = self.store.in_use();
        let (mut updates, mut room, mut events, mut history) =
            (Vec::new(), BACKLOG_BYTES, branch.pending.clone(), self.history(branch.tip));
        while room > 0 {
            match events.pop() {
                Some(Event::AgentStreams { stdout, stderr, .. }) => {
                    let [errors, output] = [stderr, stdout].map(|stream| {
                        let mut bytes = stream.content.read(&*self.store)?;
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

    fn agent_at_work(&self, name: &str) -> Option<Arc<Agent>> {
        let agent = self.slot(name).glance.lock().agent.clone();
        agent.filter(|agent| agent.wires().is_going())
    }

    pub(super) fn follow_agent(&self, following: Following, caller: &dyn Caller) -> Result<Ended> {
        let Following { name, seat, mut input, owns_agent } = following;
        let (hang_up, mut has_changed, mut was_paused) = (caller.hung_up().bell()?, true, false);
        loop {
            let standing = has_changed.then(|| self.standing(&name, caller));
            let news = seat.take_news();
            news.updates.into_iter().for_each(|update| caller.tell(update));
            caller.await_room();
            match standing.transpose()? {
                Some(Standing::Exited(status)) => {
                    if !owns_agent {
                        self.closing_warnings(&name).into_iter().for_each(|warning| caller.warn(warning));
                    }
                    return Ok(Ended { status: Some(status) });
                }
                Some(Standing::Paused) if !std::mem::replace(&mut was_paused, true) => {
                    caller.warn(format!("{name} is paused until `coppice resume {name}`"));
                }
                Some(Standing::Going) => was_paused = false,
                _ => {}
            }
            if news.is_dismissed || caller.hung_up().has_rung() {
                return (owns_agent && !news.is_dismissed)
                    .then(|| self.end_agent(&name))
                    .transpose()
                    .map(|_| Ended { status: None });
            }
            has_changed = news.has_changed;

            let reader =
                input.as_ref().and_then(|_| self.agent_at_work(&name)).filter(|agent| agent.wires().console.has_room());
            let awaited =
                input.iter().filter(|_| reader.is_some()).map(AsFd::as_fd).chain([seat.bell(), hang_up.as_fd()]);
            let mut polled: Vec<_> = awaited.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let patience =
                if has_changed { Some(Duration::ZERO) } else { (input.is_some() && reader.is_none()).then_some(RETRY) };
            let _ = poll(&mut polled, patience.and_then(|time| time.try_into().ok()).as_ref());
            let is_readable = !polled[0].revents().is_empty();
            if let Some((agent, source)) = reader.zip(input.as_ref()).filter(|_| is_readable) {
                if !agent.change(|wires| wires.take_input(source))? {
                    continue;
                }
                input = None;
                // The input of a client that leaves ends too, which is no reason for the agent's to.
                if poll(&mut [PollFd::new(&hang_up, PollFlags::IN)], Some(&RETRY.try_into()?)) == Ok(0) {
                    agent.change(|wires| wires.console.end_input());
                }
            }
        }
    }

    fn end_agent(&self, name: &str) -> Result<()> {
        if self.branch(name)?.is_paused {
            return Ok(());
        }
        let turn = self.urgent_turn(name)?;
        let Some(agent) = turn.agent() else { return Ok(()) };
        for signal in [libc::SIGTERM, libc::SIGKILL] {
            turn.live.iter().try_for_each(|live| live.signal_agent(signal))?;
            if agent.await_that(GRACE, |wires| matches!(wires.life, Life::Exited { .. })) {
                break;
            }
        }
        Ok(())
    }

    /// Wakes the branch if its agent is on disk.
    fn standing(&self, name: &str, caller: &dyn Caller) -> Result<Standing> {
        if self.agent_at_work(name).is_some() {
            return Ok(Standing::Going);
        }
        let stopping = |error| Error::from(error).hint(format!("`coppice attach {name}` carries on with it"));
        let mut turn = self.turn(name).map_err(stopping)?;
        let Some(branch) = self.store.refs(|refs| refs.branch(name))? else {
            bail!(Error::not_found(format!("{name} was discarded")));
        };
        if self.has_agent(&branch)? && !branch.is_paused {
            // The agent may have done that itself, as by filling the memory, and would do it again and again.
            if turn.agent().is_some_and(|agent| agent.wires().is_gone()) {
                let error = Error::conflict(format!("the sandbox of {name} was killed, with its agent"));
                bail!(error.hint(format!("`coppice resume {name}` goes on from its last step")));
            }
            self.wake(&mut turn, &branch, caller)?;
            self.attend(&mut turn, name)?;
        }
        let branch = self.branch(name)?;
        if !self.has_agent(&branch)? {
            return self.exit_status(&branch).map(Standing::Exited);
        }
        match branch.pending.last() {
            _ if !branch.is_paused => Ok(Standing::Going),
            Some(Event::Paused { reason }) => {
                let kind = if reason == UNSTORED { ErrorKind::Failed } else { ErrorKind::Conflict };
                let error = Error::new(kind, format!("{name} {reason}, and is paused"));
                bail!(error.hint(format!("`coppice resume {name}` lets it go on")))
            }
            _ => Ok(Standing::Paused),
        }
    }

    /// For a client that may have come too late to hear them from the gateway.
    fn closing_warnings(&self, name: &str) -> Vec<String> {
        let _in_use = self.store.in_use();
        let commits = self.branch(name).into_iter().flat_map(|branch| self.history(branch.tip)).map_while(Result::ok);
        coppice_gateway::closing_warnings(commits.flat_map(|(_, commit)| commit.events.into_iter().rev()))
    }

    fn exit_status(&self, branch: &Branch) -> Result<i32> {
        let _in_use = self.store.in_use();
        for found in self.history(branch.tip) {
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
}
