//! Runs a history again on its recorded answers, and says where that goes differently.
//!
//! The new branch counts as paused throughout, so that no model is asked even if the daemon is killed half-way.

mod acts;

use std::collections::VecDeque;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use acts::{Act, acts_in};
use anyhow::{Context, Result, bail};
use coppice_gateway::{Difference, Masks, Recorded, Script, Unanswered};

use coppice_trace::{Branch, Event, Id, Objects};

use super::sleep::manner_of_start;
use crate::Error;
use crate::agent::{Agent, Duty, Life, Wires};
use crate::api::{Divergence, Log, Replay, Replayed, Size, Step, Update};
use crate::live::{Alarm, Live, Occasion, Origin};
use crate::runtime::{Caller, Runtime, Turn, progress};

/// How often to look whether the client has left.
const LOOK: Duration = Duration::from_millis(50);
const STILLNESS: Duration = Duration::from_secs(2);

/// Gives a command its recorded input, and keeps its output from the client.
struct Understudy<'a>(&'a dyn Caller, Vec<u8>);

impl Caller for Understudy<'_> {
    fn tell(&self, update: Update) {
        if matches!(update, Update::Warning { .. }) {
            self.0.tell(update);
        }
    }

    fn hung_up(&self) -> &Arc<Alarm> {
        self.0.hung_up()
    }

    fn open_input(&self) -> Result<OwnedFd> {
        let ((reader, mut writer), bytes) = (std::io::pipe()?, self.1.clone());
        std::thread::Builder::new().spawn(move || writer.write_all(&bytes))?;
        Ok(reader.into())
    }
}

struct Player<'a> {
    runtime: &'a Runtime,
    caller: &'a dyn Caller,
    turn: Turn,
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

impl Runtime {
    pub fn replay(&self, request: Replay, caller: &dyn Caller) -> Result<Replayed> {
        let masks = Masks::new(&request.masks).map_err(|error| Error::invalid(format!("{error:#}")))?;
        let in_use = self.store.in_use();

        let mut history = self.log(Log::new(&request.rev), caller)?;
        let starts_agent =
            |step: &Step| step.commit.events.iter().any(|event| matches!(event, Event::AgentStarted { .. }));
        history.drain(..history.iter().rposition(starts_agent).unwrap_or(0));
        history.iter_mut().try_for_each(|step| self.disarm(&request.rev, step))?;
        let Step { id: last_id, commit: last, .. } = &history[history.len() - 1];
        let (handlers, policy) = (self.handlers_at(&request.rev, last)?, self.policy_at(&request.rev, *last_id)?);
        let events = history.iter().flat_map(|step| step.commit.events.iter().map(|event| (step.commit.step, event)));
        let (script, acts) = (Script::new(events, masks.clone()), acts_in(&history[1..])?);
        let mut turn = self.turn_of_new(&request.name)?;
        turn.is_replay = true;

        let Step { id, commit, .. } = &history[0];
        let live = Live::start(self, Origin::at(*id, commit), caller)?;
        let pending = vec![Event::Forked { from: *id, files_only: false, reseed: false }];
        let branch = Branch {
            pending,
            is_paused: commit.agent.is_some(),
            ..Branch::new(request.name.clone(), *id, commit.policy, self.journal.end())
        };
        self.store.update_refs(|refs| refs.add_branch(&branch, &handlers))?;
        self.journal.publish(&branch.name, branch.pending.clone());
        self.install(&mut turn, &branch, live, caller)?;
        drop(in_use);

        let (matched, divergences) = Default::default();
        let mut player =
            Player { runtime: self, caller, turn, request, masks, script, acts, matched, divergences, is_lost: false };
        let played = player.play(last.step);
        let Player { mut turn, request, divergences, .. } = player;
        turn.slot.glance.lock().interrupt = None;
        let mut branch = self.narrow_to(&mut turn, &branch.name, policy, caller)?;
        if turn.agent().is_none() || request.live && played.is_ok() {
            branch = self.steer(&turn, Branch { is_paused: false, ..branch }, Vec::new())?;
            self.let_agent_go(&turn, caller);
        } else if let Err(error) = self.put_away(&mut turn, &branch) {
            caller.warn(format!("{} stays in memory, where its requests wait: {error:#}", branch.name));
        }
        played.and_then(|()| Ok(Replayed { branch: self.describe(&branch)?, divergences }))
    }

    /// A replay may end before the step at which its recording was narrowed.
    fn narrow_to(&self, turn: &mut Turn, name: &str, policy: Id, caller: &dyn Caller) -> Result<Branch> {
        let (_in_use, branch) = (self.store.in_use(), self.branch(name)?);
        let policy = self.shared_policy(branch.policy, policy)?.unwrap_or(policy);
        if policy == branch.policy {
            return Ok(branch);
        }
        if let Err(error) = self.put_away(turn, &branch) {
            caller.warn(format!("{name} is back at its last step, to narrow its permissions: {error:#}"));
            turn.replace(None);
        }
        let mut branch = Branch { policy, ..self.branch(name)? };
        self.journal.publish(name, [branch.pending.push_mut(Event::Narrowed { policy }).clone()]);
        self.store.update_refs(|refs| refs.set_branch(&branch))?;
        self.bring_back(turn, &branch, caller).map(|_| branch)
    }
}

impl Player<'_> {
    fn play(&mut self, steps: u64) -> Result<()> {
        let (mut progress, mut shown) = (progress(self.caller, "replaying steps"), 0);
        while !self.is_lost && (self.divergences.is_empty() || self.request.keep_going) {
            self.turn.slot.glance.lock().interrupt = Some(self.caller.hung_up().clone());
            if self.caller.hung_up().has_rung() {
                bail!("the replay was interrupted");
            }
            let (next_act, next_call) = (self.acts.front().map(|(step, _)| *step), self.script.next_step());
            let agent = self.turn.agent();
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
                .for_each(|Recorded { answer, said, .. }| agent.wires().gateway.answer(&waiting, answer, said));
        }
    }

    fn act(&mut self, step: u64, act: Act) -> Result<()> {
        let runtime = self.runtime;
        let (branch, store) = (runtime.branch(&self.request.name)?, &*runtime.store);
        match act {
            Act::Input { bytes, typing, is_last } => {
                let (agent, bytes) = (self.turn.agent().context("the replay has no agent")?, bytes.read(store)?);
                let mut rest = &bytes[..];
                for (gap, length) in typing {
                    self.await_typist(&agent, Duration::from_millis(gap));
                    agent.change(|wires| wires.console.feed(rest.split_off(..length as usize).unwrap_or_default()));
                }
                agent.change(|wires| wires.console.feed(rest));
                if is_last {
                    agent.change(|wires| wires.console.end_input());
                }
            }
            Act::Command { request, is_interactive, stdin, outcome: (status, recorded) } => {
                let (terminal, caller) =
                    (is_interactive.then_some(Size::USUAL), Understudy(self.caller, stdin.read(store)?));
                let executed = runtime.run_command(&mut self.turn, &branch, &request, terminal, &caller)?;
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
            Act::Restart(policy) => {
                let (_in_use, commit) = (runtime.store.in_use(), store.load(branch.tip)?);
                let files_only = policy.is_none() || manner_of_start(&branch).0;
                let origin =
                    Origin { policy: policy.unwrap_or(branch.policy), files_only, ..Origin::at(branch.tip, &commit) };
                let live = Live::start(runtime, origin, self.caller)?;
                let pending =
                    origin.events(Event::RolledBack { from: branch.tip, to: branch.tip, files_only, reseed: false });
                let branch = Branch { pending, policy: origin.policy, ..branch };
                store.update_refs(|refs| refs.set_branch(&branch))?;
                runtime.install(&mut self.turn, &branch, live, self.caller)?;
                // The same requests are waiting, on new connections.
                let waiting = self.turn.agent().into_iter().flat_map(|agent| agent.wires().gateway.unanswered());
                self.matched =
                    waiting.zip(self.matched.drain(..)).map(|(waiting, (_, answer))| (waiting, answer)).collect();
            }
            Act::Steer(order) => drop(runtime.steer(&self.turn, branch, vec![order])?),
            Act::Merge(request, first_made_on) => {
                let from = runtime.resolve(&request.from)?;
                drop(runtime.merge_into(&mut self.turn, &branch, (from, &request), first_made_on, self.caller)?)
            }
            Act::Amend(ref event @ Event::Answered { ref answer, .. }) => {
                let _in_use = runtime.store.in_use();
                let amendment = runtime.amendment(self.turn.live()?, &store.load(branch.tip)?, &answer.files)?;
                let write = || amendment.write(self.caller).map(drop);
                runtime.commit_step(&mut self.turn, &branch, Occasion::Edit(&write, event), &|warning| {
                    self.caller.warn(warning)
                })?;
            }
            Act::Exit(_) | Act::Amend(_) => {}
        }
        Ok(())
    }

    /// A terminal takes keys as its program has set it up so far, so they mustn't come early. A long wait was a
    /// person's, and ends once the screen has been still for a while.
    fn await_typist(&self, agent: &Agent, gap: Duration) {
        let start = Instant::now();
        let is_still = || agent.wires().console.last_printed.is_some_and(|last| last.max(start).elapsed() > STILLNESS);
        let is_blank = || agent.wires().console.last_printed.is_none() && start.elapsed() < gap + STILLNESS;
        while (start.elapsed() < gap || is_blank()) && !is_still() && !self.caller.hung_up().has_rung() {
            std::thread::sleep(LOOK / 10);
        }
    }

    /// Deals with the next thing that the agent does, for which the recording has the step `next`.
    fn serve(&mut self, agent: &Agent, next: u64) -> Result<()> {
        let (runtime, matched) = (self.runtime, &self.matched);
        let fresh = |wires: &Wires| {
            wires.gateway.unanswered().into_iter().find(|waiting| matched.iter().all(|(known, _)| known != waiting))
        };
        agent.await_that(LOOK, |wires| wires.duty().is_some() || wires.is_gone() || fresh(wires).is_some());
        let wires = agent.wires();
        let (waiting, duty, life, is_gone) = (fresh(&wires), wires.duty(), wires.life, wires.is_gone());
        drop(wires);
        let exit = |status: i32| format!("exits with status {status}");
        let expected = match self.acts.front() {
            Some((step, Act::Exit(status))) if *step == next => exit(*status),
            _ => "asks the model".to_owned(),
        };
        let happened = match (waiting, duty, life) {
            _ if is_gone => bail!("the replay's sandbox was killed from outside"),
            (_, Some(duty), Life::Exited { status }) => {
                runtime.perform(&mut self.turn, &self.request.name, duty)?;
                self.is_lost = self.script.next_step().is_some();
                self.acts.pop_front();
                exit(status)
            }
            (Some(waiting), ..) => {
                let _in_use = runtime.store.in_use();
                if let Some(answer) = self.script.api_answer(&waiting, &*runtime.store)? {
                    agent.wires().gateway.answer(&waiting, answer, Vec::new());
                    return Ok(());
                }
                if let Some(found) = self.script.take_match(&waiting, &*runtime.store)? {
                    self.note(found.step, found.differences);
                    self.matched.push((waiting, found.answer));
                    return Ok(());
                }
                self.is_lost = true;
                "asks the model once more".to_owned()
            }
            (_, Some(duty @ Duty::Step), _) => return runtime.perform(&mut self.turn, &self.request.name, duty),
            _ => return Ok(()),
        };
        self.note(next, Difference::between("what the agent does", &expected, &happened));
        Ok(())
    }
}
