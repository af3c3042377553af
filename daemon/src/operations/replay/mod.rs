//! Runs a history again on its recorded answers, and says where that goes differently.
//!
//! The new branch counts as paused throughout, so that no model is asked even if the daemon is killed half-way.

mod acts;
mod beside;

use std::collections::VecDeque;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use acts::{Act, acts_in};
use anyhow::{Context, Result, bail};
use coppice_gateway::{Difference, Masks, Recorded, Script, Unanswered};
use coppice_machine::{Agent, AgentIo, Caller, Life, Need, StartPoint, Wakeup, progress};
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_runtime::api::{Divergence, Log, Replay, Replayed, Size, Step, Update};
use coppice_trace::{Event, Objects};

use crate::branch::{BranchGuard, Forking, Output};
use crate::daemon::Daemon;
use crate::history::policies::{handlers_at, policy_at, shared_policy};
use crate::history::revisions::resolve;
use crate::merge::amendment;
use crate::operations::branches::describe;
use crate::operations::merge::merge_into;
use crate::operations::read::log;
use crate::operations::replay::acts::disarm;

/// How often to look whether the client has left.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const QUIET_TIME: Duration = Duration::from_secs(2);
/// How long an agent may go on drawing where its recording had come to rest.
const REST_TIMEOUT: Duration = Duration::from_secs(10);

/// Gives a command its recorded input, and keeps its output from the client.
struct ReplayCaller<'a>(&'a dyn Caller, Vec<u8>);

impl Caller for ReplayCaller<'_> {
    fn tell(&self, update: Update) {
        if matches!(update, Update::Warning { .. }) {
            self.0.tell(update);
        }
    }

    fn hung_up(&self) -> &Arc<Wakeup> {
        self.0.hung_up()
    }

    fn open_input(&self) -> Result<OwnedFd> {
        let ((reader, mut writer), bytes) = (std::io::pipe()?, self.1.clone());
        std::thread::Builder::new().spawn(move || writer.write_all(&bytes))?;
        Ok(reader.into())
    }
}

struct Player<'a> {
    daemon: &'a Daemon,
    caller: &'a dyn Caller,
    guard: BranchGuard,
    request: Replay,
    masks: Masks,
    script: Script,
    acts: VecDeque<(u64, Act)>,
    /// Requests that have been matched and not answered.
    matched: Vec<(Unanswered, Option<Recorded>)>,
    divergences: Vec<Divergence>,
    /// Set where even `keep_going` can't.
    is_lost: bool,
}

pub fn replay(daemon: &Daemon, request: Replay, caller: &dyn Caller) -> Result<Replayed> {
    let masks_of = |patterns: &[String]| Masks::new(patterns).map_err(|error| Error::invalid(format!("{error:#}")));
    masks_of(&request.masks)?;
    let in_use = daemon.store.in_use();

    let mut history = log(daemon, Log::new(&request.rev), caller)?;
    let starts_agent = |step: &Step| step.commit.events.iter().any(|event| matches!(event, Event::AgentStarted { .. }));
    history.drain(..history.iter().rposition(starts_agent).unwrap_or(0));
    history.iter_mut().try_for_each(|step| disarm(&daemon.store, &request.rev, step))?;
    let Step { id: last_id, commit: last, .. } = &history[history.len() - 1];
    let (handlers, policy) =
        (handlers_at(&daemon.store, &request.rev, last)?, policy_at(&daemon.store, &request.rev, *last_id)?);
    let agent = StartPoint::at(history[0].id, &history[0].commit).agent(&daemon.store)?;
    let masks =
        masks_of(&[request.masks.clone(), agent.map(|agent| agent.profile.masks).unwrap_or_default()].concat())?;
    let events = history.iter().flat_map(|step| step.commit.events.iter().map(|event| (step.commit.step, event)));
    let (script, acts) = (Script::new(events, masks.clone()), acts_in(&history[1..])?);
    let mut guard = daemon.branches.lock_new(&request.name)?;
    guard.is_replay = true;

    let from = StartPoint::at(history[0].id, &history[0].commit);
    let machine = daemon.branches.start_machine(from, caller)?;
    let forking = Forking { from, is_paused: from.commit.agent.is_some(), orders: Vec::new(), handlers: &handlers };
    daemon.branches.fork(std::slice::from_mut(&mut guard), forking, vec![machine], caller)?;
    drop(in_use);

    let busy = guard.busy(caller);
    let (matched, divergences) = Default::default();
    let mut player =
        Player { daemon, caller, guard, request, masks, script, acts, matched, divergences, is_lost: false };
    let played = player.play(last.step);
    let Player { mut guard, request, divergences, .. } = player;
    drop(busy);

    // A replay may end before the step at which its recording was narrowed.
    let in_use = daemon.store.in_use();
    let own = guard.head()?.policy;
    let policy = shared_policy(&daemon.store, own, policy)?.unwrap_or(policy);
    if policy != own {
        guard.narrow(policy, caller)?;
    }
    drop(in_use);
    if guard.agent().is_none() || request.live && played.is_ok() {
        guard.unpause(caller)?;
    } else if let Err(error) = guard.suspend() {
        caller.warn(format!("{} stays in memory, where its requests wait: {error:#}", request.name));
    }
    played.and_then(|()| Ok(Replayed { branch: describe(daemon, &guard.head()?)?, divergences }))
}

impl Player<'_> {
    fn play(&mut self, steps: u64) -> Result<()> {
        let (mut progress, mut shown) = (progress(self.caller, "replaying steps"), 0);
        while !self.is_lost && (self.divergences.is_empty() || self.request.keep_going) {
            if self.caller.hung_up().is_set() {
                bail!("the replay was interrupted");
            }
            let (next_act, next_call) = (self.acts.front().map(|(step, _)| *step), self.script.next_step());
            let agent = self.guard.agent();
            // A restart is the first thing in its step.
            let answered_until =
                next_act.map(|step| step - u64::from(matches!(self.acts.front(), Some((_, Act::Restart(_))))));
            agent.iter().for_each(|agent| self.deliver(agent, answered_until));
            let Some(next) = next_act.into_iter().chain(next_call).min() else { break };
            if std::mem::replace(&mut shown, next) != next {
                progress(next.saturating_sub(1), Some(steps));
            }
            let is_due = |(step, act): &mut (u64, Act)| match act {
                Act::Exit(_) => false,
                Act::Amend(_) => *step == next && next_call != Some(next),
                _ => *step == next,
            };
            match (self.acts.pop_front_if(is_due), agent) {
                (Some((step, act)), _) => self.act(step, act)?,
                (None, Some(agent)) => self.serve(&agent, next)?,
                (None, None) => bail!("the replay has no agent for step {next}"),
            }
        }
        Ok(())
    }

    fn note(&mut self, step: u64, differences: impl IntoIterator<Item = Difference>) {
        let divergences = differences.into_iter().map(|Difference { place, diff }| Divergence { step, place, diff });
        self.divergences.extend(divergences.take(if self.request.keep_going { usize::MAX } else { 1 }));
    }

    /// Gives the answers that were recorded up to a step.
    fn deliver(&mut self, agent: &Agent, until: Option<u64>) {
        let is_due = |step: &u64| until.is_none_or(|last| *step <= last);
        for (waiting, answer) in
            self.matched.extract_if(.., |(_, answer)| answer.as_ref().is_some_and(|answer| is_due(&answer.step)))
        {
            answer
                .into_iter()
                .for_each(|Recorded { answer, said, .. }| agent.io().gateway.answer(&waiting, answer, said));
        }
    }

    fn act(&mut self, step: u64, act: Act) -> Result<()> {
        let store = &*self.daemon.store;
        match act {
            Act::Input { bytes, typing, is_last } => {
                let (agent, bytes) = (self.guard.agent().context("the replay has no agent")?, bytes.read(store)?);
                let mut rest = &bytes[..];
                for (gap, length) in typing {
                    self.await_typist(&agent, Duration::from_millis(gap));
                    agent.change(|io| io.type_in(rest.split_off(..length as usize).unwrap_or_default()));
                }
                agent.change(|io| io.type_in(rest));
                if is_last {
                    agent.change(|io| io.console.end_input());
                }
            }
            Act::Command { request, is_interactive, stdin, outcome: (status, recorded) } => {
                let limit = self.daemon.settings.lock().output_limit;
                let output = if is_interactive { Output::Terminal(Size::USUAL) } else { Output::Pipes { limit } };
                let caller = ReplayCaller(self.caller, stdin.read(store)?);
                let executed = self.guard.run_command(&request, output, &caller)?;
                let outcome = executed.step.commit.events.iter().rfind(|event| matches!(event, Event::Outcome { .. }));
                let replayed = outcome.map(Event::outputs).unwrap_or_default().into_iter().skip(1);
                let mut differences = Vec::new();
                // What a terminal shows depends on when each key came.
                for (place, streams) in
                    ["the command's output", "the command's errors"].iter().zip(recorded.iter().zip(replayed))
                {
                    let [before, now] = [streams.0.content, streams.1.content].map(|content| content.read(store));
                    differences.extend(self.masks.compare(place, &before?, &now?).filter(|_| !is_interactive));
                }
                differences.extend(Difference::between(
                    "the command's status",
                    &status.to_string(),
                    &executed.status.to_string(),
                ));
                self.note(step, differences);
            }
            Act::Rest => {
                let (agent, start) = (self.guard.agent().context("the replay has no agent")?, Instant::now());
                // If it does something else, the next request or its exit shows that.
                while !agent.await_that(POLL_INTERVAL, |io| io.seems_at_rest() || io.need().is_some() || io.is_gone())
                    && start.elapsed() < REST_TIMEOUT
                    && !self.caller.hung_up().is_set()
                {}
                self.guard.serve(Need::RestStep)?;
            }
            Act::Allow { policy, replaces_hosts } => {
                let _in_use = store.in_use();
                self.guard.allow(&store.load::<Policy>(policy)?.granted, replaces_hosts, self.caller)?;
                self.match_again();
            }
            Act::Restart(policy) => {
                self.guard.restart(policy, self.caller)?;
                self.match_again();
            }
            Act::Beside(act) => self.act_beside(step, act)?,
            Act::Steer(order) => self.guard.steer(vec![order])?,
            Act::Merge(request, first_made_on) => {
                let from = resolve(store, &request.from)?;
                merge_into(store, &mut self.guard, (from, &request), first_made_on, self.caller)?;
            }
            Act::Amend(ref event @ Event::Answered { ref answer, .. }) => {
                let _in_use = store.in_use();
                let amendment =
                    amendment(store, self.guard.machine()?, &store.load(self.guard.head()?.tip)?, &answer.files)?;
                self.guard.commit_edit(&amendment, event.clone(), self.caller)?;
            }
            Act::Exit(_) | Act::Amend(_) => {}
        }
        Ok(())
    }

    /// After a restart the same requests are waiting, on new connections.
    fn match_again(&mut self) {
        let waiting = self.guard.agent().into_iter().flat_map(|agent| agent.io().gateway.unanswered());
        self.matched = waiting.zip(self.matched.drain(..)).map(|(waiting, (_, answer))| (waiting, answer)).collect();
    }

    /// A terminal takes keys as its program has set it up so far, so they mustn't come early. A long wait was a
    /// person's, and ends once the screen has been still for a while.
    fn await_typist(&self, agent: &Agent, gap: Duration) {
        let start = Instant::now();
        let is_still = || agent.io().console.last_printed.is_some_and(|last| last.max(start).elapsed() > QUIET_TIME);
        let is_blank = || agent.io().console.last_printed.is_none() && start.elapsed() < gap + QUIET_TIME;
        while (start.elapsed() < gap || is_blank()) && !is_still() && !self.caller.hung_up().is_set() {
            std::thread::sleep(POLL_INTERVAL / 10);
        }
    }

    /// Deals with the next thing that the agent does, for which the recording has the step `next`.
    fn serve(&mut self, agent: &Agent, next: u64) -> Result<()> {
        let (daemon, matched) = (self.daemon, &self.matched);
        let fresh = |io: &AgentIo| {
            io.gateway.unanswered().into_iter().find(|waiting| matched.iter().all(|(known, _)| known != waiting))
        };
        agent.await_that(POLL_INTERVAL, |io| io.need().is_some() || io.is_gone() || fresh(io).is_some());
        let io = agent.io();
        let (waiting, need, life, is_gone) = (fresh(&io), io.need(), io.life, io.is_gone());
        drop(io);
        let exit = |status: i32| format!("exits with status {status}");
        let expected = match self.acts.front() {
            Some((step, Act::Exit(status))) if *step == next => exit(*status),
            _ => "asks the model".to_owned(),
        };
        let happened = match (waiting, need, life) {
            _ if is_gone => bail!("the replay's sandbox was killed from outside"),
            (_, Some(need), Life::Exited { status }) => {
                self.guard.serve(need)?;
                self.is_lost = self.script.next_step().is_some();
                self.acts.pop_front();
                exit(status)
            }
            (Some(waiting), ..) => {
                let _in_use = daemon.store.in_use();
                if let Some(answer) = self.script.api_answer(&waiting, &*daemon.store)? {
                    agent.io().gateway.answer(&waiting, answer, Vec::new());
                    return Ok(());
                }
                if let Some(found) = self.script.take_match(&waiting, &*daemon.store)? {
                    self.note(found.step, found.differences);
                    self.matched.push((waiting, found.answer));
                    return Ok(());
                }
                self.is_lost = true;
                "asks the model once more".to_owned()
            }
            (_, Some(need @ Need::Step), _) => return self.guard.serve(need),
            _ => return Ok(()),
        };
        self.note(next, Difference::between("what the agent does", &expected, &happened));
        Ok(())
    }
}
