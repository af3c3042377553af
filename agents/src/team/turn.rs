//! One turn of one worker. What it is told is read from the team's log at each of its steps, so a post costs the same
//! however many will read it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coppice_runtime::api;

use super::adapter::{Adapter, Ending, mark_of};
use super::listener::step_with_call;
use super::log::Record;
use super::state::{Cursors, Delivery, State, name_of};
use super::{TeamContext, patiently};
use crate::common::cost::Cost;
use crate::jobs::job::{Job, SlotRequest};

pub const MAX_ENTRIES_TOLD: usize = 2000;
const MAX_CHANNEL_TOLD: usize = 200;
/// After so many steps without a post, a worker is reminded: within a turn, and at its end.
const SILENT_STEPS: [usize; 2] = [20, 5];
/// In case a notice was missed while the daemon was away.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

pub enum TurnSignal {
    Look,
    Ended(Result<Ending>),
}

fn latest<T: ToString>(title: &str, all: &[T], most: usize) -> Option<String> {
    let left_out = all.len().saturating_sub(most);
    let title = if left_out > 0 { format!("{title}, without {left_out} earlier ones:") } else { format!("{title}:") };
    (!all.is_empty()).then(|| all[left_out..].iter().fold(title, |text, item| text + "\n" + &item.to_string()))
}

impl TeamContext<'_> {
    pub(super) fn standing(&self, state: &State, worker: usize) -> String {
        let (request, spent) = (self.request, state.spent);
        let time = request.deadline_ms.map(|most| format!("{} s", most.saturating_sub(state.elapsed_ms) / 1000));
        let tokens = request
            .controls
            .total_tokens
            .map(|most| format!("{} tokens", most.saturating_sub(spent.usage.total_tokens())));
        let calls =
            request.controls.total_calls.map(|most| format!("{} model calls", most.saturating_sub(spent.calls)));
        let check = match (request.check.prints_reward, state.score.status) {
            (true, 0) => format!("its reward is {}", state.score.reward),
            (_, status) => format!("its check {}", if status == 0 { "passes" } else { "fails" }),
        };
        let (left, claims) =
            (Vec::from_iter([time, tokens, calls].into_iter().flatten()).join(", "), &state.members[worker].claims);
        let claims = (!claims.is_empty())
            .then(|| claims.iter().fold(" You hold".to_owned(), |text, id| format!("{text} e{id}")) + ".");
        format!(
            "You are {} of {}. The main line has {} merges, and {check}. The team has left: {left}.{}",
            name_of(worker),
            request.workers,
            state.merged.len(),
            claims.unwrap_or_default()
        )
    }

    /// A delivery's text, and whether it needs an answer.
    fn words_of(&self, worker: usize, delivery: &Delivery) -> (String, bool) {
        let (state, Delivery { from, upto, opens_turn, .. }) = (self.state.lock(), delivery);
        let mail = &state.members[worker].mail[from.mail..upto.mail];
        let parts = [
            Some(mark_of(delivery)),
            opens_turn.then(|| self.standing(&state, worker)),
            latest("Board", &state.board.entries[from.board..upto.board], MAX_ENTRIES_TOLD),
            latest("Channel", &state.channel[from.channel..upto.channel], MAX_CHANNEL_TOLD),
            state.alerts[from.alerts..upto.alerts].last().cloned(),
        ];
        let parts = parts.into_iter().flatten().chain(mail.iter().map(|(text, _)| text.clone()));
        (Vec::from_iter(parts).join("\n"), *opens_turn || mail.iter().any(|(_, wakes)| *wakes))
    }

    /// Notes a delivery of what is new to a worker, unless nothing is.
    fn next_delivery(&self, worker: usize, opens_turn: bool) -> Result<Option<Delivery>> {
        let has_compacted = opens_turn && {
            let mut counters = self.counters[worker].lock();
            counters.senders.clear();
            std::mem::take(&mut counters.has_compacted)
        };
        let is_due = self.write_if(|state| {
            let (member, entries) = (&state.members[worker], &state.board.entries);
            let channel = if opens_turn { state.channel.len() } else { member.cursors.channel };
            let upto = Cursors { board: entries.len(), channel, alerts: state.alerts.len(), mail: member.mail.len() };
            let me = name_of(worker);
            let has_news = Cursors { board: upto.board, ..member.cursors } != upto
                || entries[member.cursors.board..].iter().any(|entry| entry.author != me);
            let forgets_board = opens_turn && (has_compacted || !self.request.is_built_in());
            Ok((
                (opens_turn || has_news).then_some(Record::Told { worker, upto, opens_turn, forgets_board }),
                opens_turn || has_news,
            ))
        })?;
        Ok(self.state.lock().members[worker].deliveries.last().copied().filter(|_| is_due))
    }

    fn remind_to_post(&self, worker: usize, after_steps: usize) -> Result<()> {
        let mut counters = self.counters[worker].lock();
        if counters.silent_steps < after_steps {
            return Ok(());
        }
        let text = format!(
            "[team] You have posted nothing for {} steps. Share what you have found or ruled out.",
            std::mem::take(&mut counters.silent_steps)
        );
        drop(counters);
        self.write(Record::Sent { key: String::new(), to: Some(worker), text, wakes: false })
    }

    /// Runs a worker's turn once its node has a slot. A worker whose node is lost starts again.
    pub(super) fn take_turn(
        &self,
        worker: usize,
        turn_signals: (Sender<TurnSignal>, Receiver<TurnSignal>),
    ) -> Result<()> {
        let (key, is_new) = (self.job.branch(name_of(worker)), || {
            let member = &self.state.lock().members[worker];
            member.turns == member.born_after
        });
        let earlier = self.job.node_of(&key).filter(|_| !is_new()).map(|job| job.node);
        let (_slot, job) =
            self.job.take_slot(earlier.map_or(SlotRequest::Anywhere, SlotRequest::At)).context("every node is lost")?;
        if earlier != Some(job.node) {
            if !is_new() {
                self.write(Record::Reborn { worker })?;
            }
            job.note_node_of(&key)?;
        }
        let gives_up = Arc::new(AtomicBool::new(false));
        let client = self.client_at(&job, gives_up.clone());
        let turn =
            (!self.is_over()).then(|| Turn::open(self, &job.with_client(&client), worker, &turn_signals, &gives_up));
        match turn.unwrap_or(Ok(())) {
            Err(_) if job.is_lost() => self.write(Record::Reborn { worker }),
            outcome => outcome,
        }
    }
}

struct Turn<'a> {
    team: &'a TeamContext<'a>,
    adapter: Adapter<'a>,
    worker: usize,
}

impl<'a> Turn<'a> {
    fn open(
        team: &'a TeamContext<'a>,
        job: &'a Job<'a>,
        worker: usize,
        turn_signals: &(Sender<TurnSignal>, Receiver<TurnSignal>),
        gives_up: &AtomicBool,
    ) -> Result<()> {
        let is_resumed = team.state.lock().members[worker].is_in_turn;
        if !is_resumed {
            team.next_delivery(worker, true)?;
        }
        let state = team.state.lock();
        let (member, branch) = (&state.members[worker], |turn| team.branch_of(worker, turn));
        let earlier = (member.turns - 1 > member.born_after).then(|| branch(member.turns - 1));
        let (adapter, deliveries) =
            (Adapter { team, job, worker, branch: branch(member.turns), earlier }, member.deliveries.clone());
        drop(state);
        let turn = Self { team, adapter, worker };
        let taken = patiently(job, || turn.adapter.open(&deliveries[0], team.words_of(worker, &deliveries[0]).0))
            .and_then(|()| deliveries[1..].last().map_or(Ok(false), |last| turn.deliver(last, true)))
            .and_then(|_| turn.see_through(turn_signals, gives_up));
        if taken.is_err() && team.is_over() {
            turn.adapter.interrupt();
        }
        taken
    }

    /// Makes a delivery, and tells whether it needs an answer.
    fn deliver(&self, delivery: &Delivery, mut may_repeat: bool) -> Result<bool> {
        let (text, wakes) = self.team.words_of(self.worker, delivery);
        patiently(self.adapter.job, || {
            self.adapter.tell(delivery, text.clone(), wakes, std::mem::replace(&mut may_repeat, true))
        })?;
        Ok(wakes)
    }

    /// Finds the step that has each call about the worker's files. With `is_last`, one that is in none is given up.
    fn bind(&self, is_last: bool) -> Result<()> {
        let (team, job, worker) = (self.team, self.adapter.job, self.worker);
        let tickets = team.state.lock().members[worker].tickets.clone();
        if tickets.is_empty() {
            return Ok(());
        }
        let log = patiently(job, || Ok(job.client.call(&api::Log::new(&self.adapter.branch))?))?;
        let step_of = |ticket: &str| step_with_call(&log, ticket.split_once('/').unwrap_or_default().1);
        let steps = Vec::from_iter(tickets.iter().map(|(ticket, _)| step_of(ticket)));
        // One that a later call has overtaken went with a step that was undone.
        let due =
            if is_last { steps.len() } else { steps.iter().rposition(Option::is_some).map_or(0, |last| last + 1) };
        for rev in &steps[..due] {
            rev.iter().for_each(|rev| job.note_step(*rev, None));
            team.write(Record::Bound { worker, rev: *rev })?;
        }
        Ok(())
    }

    /// Makes the worker's fetches, and tells whether some are left. They wait for its proposals, which move its base.
    fn fetch(&self) -> Result<bool> {
        let (team, job, worker) = (self.team, self.adapter.job, self.worker);
        loop {
            let state = team.state.lock();
            let (next, is_waiting) =
                (state.members[worker].fetches.front().copied(), state.members[worker].undecided > 0);
            drop(state);
            let Some(fetch) = next.filter(|_| !is_waiting) else { return Ok(next.is_some()) };
            let words = match patiently(job, || team.fetch(job, &self.adapter.branch, fetch)) {
                Err(error) if team.is_over() || job.is_lost() => return Err(error),
                words => words.unwrap_or_else(|error| format!("Nothing could be merged into your files: {error:#}")),
            };
            team.write(Record::Fetched { worker, words })?;
        }
    }

    /// Does what is due at a worker's step. Tells whether the worker was given something that needs an answer.
    fn attend(&self) -> Result<bool> {
        self.bind(false)?;
        self.fetch()?;
        self.team.remind_to_post(self.worker, SILENT_STEPS[0])?;
        self.team.next_delivery(self.worker, false)?.map_or(Ok(false), |delivery| self.deliver(&delivery, false))
    }

    fn await_end(
        &self,
        (cue, turn_signals): &(Sender<TurnSignal>, Receiver<TurnSignal>),
        gives_up: &AtomicBool,
    ) -> Result<(Ending, bool)> {
        std::thread::scope(|scope| {
            scope.spawn(|| cue.send(TurnSignal::Ended(patiently(self.adapter.job, || self.adapter.await_end()))));
            let mut was_woken = false;
            loop {
                let mut heard = turn_signals.recv_timeout(RECHECK_INTERVAL).into_iter().chain(turn_signals.try_iter());
                if let Some(TurnSignal::Ended(ending)) = heard.find(|cue| matches!(cue, TurnSignal::Ended(_))) {
                    return Ok((ending?, was_woken));
                }
                was_woken |= self.attend().inspect_err(|_| gives_up.store(true, Ordering::Relaxed))?;
            }
        })
    }

    fn see_through(
        &self,
        turn_signals: &(Sender<TurnSignal>, Receiver<TurnSignal>),
        gives_up: &AtomicBool,
    ) -> Result<()> {
        let (team, worker) = (self.team, self.worker);
        let ending = loop {
            match self.await_end(turn_signals, gives_up)? {
                // It may have been woken just after it had settled.
                (Ending { failure: None, .. }, true) if team.request.is_built_in() => {}
                (ending, _) => break ending,
            }
        };
        self.settle_cost(ending.cost)?;
        if let (true, Some(failure)) = (team.request.is_built_in(), &ending.failure) {
            bail!("{failure:#}");
        }
        self.bind(true)?;
        while self.fetch()? {
            anyhow::ensure!(!team.is_over(), "the team has stopped");
            let _signal_or_timeout = turn_signals.1.recv_timeout(RECHECK_INTERVAL);
        }
        team.remind_to_post(worker, SILENT_STEPS[1])?;
        let unheard = patiently(self.adapter.job, || self.adapter.first_unheard())?;
        let opening = team.state.lock().members[worker].deliveries[0].number;
        team.write(Record::Rested { worker, unheard })?;
        if team.request.workers > team.job.width && !team.state.lock().members[worker].is_due() {
            self.adapter.suspend();
        }
        match ending.failure {
            Some(failure) => bail!("{failure:#}"),
            // Or what it hasn't heard would start one turn after another, at no cost to the budget.
            None if unheard == Some(opening) => bail!("its program ended without an answer from its model"),
            None => Ok(()),
        }
    }

    /// Adds what was spent while nobody was watching.
    fn settle_cost(&self, whole: Cost) -> Result<()> {
        let counted = self.team.state.lock().members[self.worker].spent;
        let cost = whole.since(&counted);
        if cost == Cost::default() { Ok(()) } else { self.team.spend(self.worker, cost) }
    }
}
