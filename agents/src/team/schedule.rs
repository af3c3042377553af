//! Decides whose turn it is, and when the team ends. Each event takes the same work in a team of any size.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet, VecDeque};
use std::sync::mpsc;
use std::sync::mpsc::{Receiver, Sender};
use std::thread::Scope;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_runtime::LogFailure;
use jiff::Timestamp;

use super::TeamContext;
use super::log::Record;
use super::state::{State, name_of};
use super::status::{UserMessage, postings};
use super::turn::TurnSignal;
use crate::common::calls::POLL_INTERVAL;

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LAST_BACKOFF: Duration = Duration::from_secs(300);
/// After so many nudges in a row with no claim, post or proposal, a worker counts as done.
const MAX_NUDGES: usize = 3;
const CLOCK_TICK: Duration = Duration::from_secs(1);
/// The percentages of the deadline at which all are told of it.
const WARNINGS: [u64; 2] = [75, 90];

pub enum Signal {
    /// It has got a message.
    Stirred(usize),
    Stepped(usize),
    Rested(usize, Result<()>),
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Retry,
    /// Nudges the worker, unless it has had a later turn than this.
    Nudge(u64),
}

#[derive(Default)]
struct Schedule {
    active: HashMap<usize, Sender<TurnSignal>>,
    /// Those with something to answer go before those that have yet to start.
    woken: VecDeque<usize>,
    unstarted: VecDeque<usize>,
    /// The workers that are active, in one of the two queues, backing off, or given up.
    taken: HashSet<usize>,
    timers: BinaryHeap<Reverse<(Instant, usize, Timer)>>,
    /// How many of each worker's turns have failed in a row.
    failures: HashMap<usize, usize>,
    given_up: usize,
}

impl TeamContext<'_> {
    fn place(&self, schedule: &mut Schedule, worker: usize) {
        let member = &self.state.lock().members[worker];
        if member.is_due() && schedule.taken.insert(worker) {
            if member.turns == 0 { &mut schedule.unstarted } else { &mut schedule.woken }.push_back(worker);
        }
    }

    fn await_nudge(&self, schedule: &mut Schedule, worker: usize) {
        let (turn, time) = (
            self.state.lock().members[worker].turns,
            Instant::now().checked_add(Duration::from_millis(self.request.nudge_ms)),
        );
        schedule.timers.extend(time.map(|time| Reverse((time, worker, Timer::Nudge(turn)))));
    }

    fn take_signal(&self, schedule: &mut Schedule, signal: Signal) {
        match signal {
            Signal::Stirred(worker) | Signal::Stepped(worker) if let Some(turn) = schedule.active.get(&worker) => {
                turn.send(TurnSignal::Look).or_debug("signal a turn")
            }
            Signal::Stirred(worker) => self.place(schedule, worker),
            Signal::Stepped(_) => {}
            Signal::Rested(worker, Ok(())) => {
                schedule.active.remove(&worker);
                schedule.failures.remove(&worker);
                schedule.taken.remove(&worker);
                self.place(schedule, worker);
                self.await_nudge(schedule, worker);
            }
            Signal::Rested(..) if self.is_over() => {}
            Signal::Rested(worker, Err(error)) => {
                schedule.active.remove(&worker);
                let failures = schedule.failures.entry(worker).or_default();
                *failures += 1;
                if *failures > self.request.controls.retries {
                    schedule.given_up += 1;
                    return self.job.report(&self.job.branch(name_of(worker)), anyhow::anyhow!("{error:#}").into());
                }
                let pause = LAST_BACKOFF.min(FIRST_BACKOFF * 4u32.pow((*failures as u32 - 1).min(8)));
                self.job.warn(format!("the turn of {} is tried again in {pause:?}: {error:#}", name_of(worker)));
                let turn = format!("{}-{}", name_of(worker), self.state.lock().members[worker].turns);
                if let Err(error) = self.job.count_retry(crate::jobs::job::Retried::Run, &turn) {
                    self.job.stop(format!("{error:#}"));
                }
                schedule.timers.push(Reverse((Instant::now() + pause, worker, Timer::Retry)));
            }
        }
    }

    fn nudge(&self, worker: usize, turn: u64) -> Result<()> {
        self.write_if(|state| {
            let (member, mut counters) = (&state.members[worker], self.counters[worker].lock());
            let text = "[team] You have been idle. Claim what is left to do, or run `team done`.".to_owned();
            let record = match counters.fruitless_nudges {
                _ if member.turns != turn || member.is_done || member.is_due() || member.undecided > 0 => {
                    return Ok((None, ()));
                }
                MAX_NUDGES.. => Record::Done { worker },
                _ => Record::Sent { key: String::new(), to: Some(worker), text, wakes: true },
            };
            counters.fruitless_nudges += 1;
            Ok((Some(record), ()))
        })
    }

    /// Logs the time, warns of the deadline and expires claims. Tells whether the deadline has come.
    fn keep_time(&self, elapsed_ms: u64) -> Result<bool> {
        let is_overdue = self.request.deadline_ms.is_some_and(|most| elapsed_ms >= most);
        let before = self.state.lock().elapsed_ms;
        if is_overdue || Duration::from_millis(elapsed_ms - before) >= CLOCK_TICK {
            self.write(Record::Clock { elapsed_ms })?;
            let is_passed =
                |most: &u64| WARNINGS.iter().any(|share| (before + 1..=elapsed_ms).contains(&(most / 100 * share)));
            if !is_overdue
                && let Some(left) =
                    self.request.deadline_ms.filter(is_passed).map(|most| most.saturating_sub(elapsed_ms) / 1000)
            {
                self.write(Record::Alerted {
                    text: format!("[team] The deadline is in {left} s. Post your findings, and propose what works."),
                })?;
            }
        }
        loop {
            let expired = self
                .state
                .lock()
                .board
                .claims()
                .next()
                .filter(|claim| claim.until <= Some(Timestamp::now()))
                .map(|claim| claim.id);
            match expired {
                Some(entry) => self.write(Record::Released { entry, has_expired: true })?,
                None => return Ok(is_overdue),
            }
        }
    }

    fn take_postings(&self) -> Result<()> {
        for (path, UserMessage { key, to, text }) in postings(&self.job.ledger.folder) {
            self.write_if(|state| {
                Ok(((!state.known.contains_key(&key)).then_some(Record::Sent { key, to, text, wakes: true }), ()))
            })?;
            std::fs::remove_file(path)?;
        }
        Ok(())
    }

    /// Why the team has come to its end, if it has.
    fn conclusion(&self, state: &State, schedule: &Schedule) -> Option<&'static str> {
        let check = &self.request.check;
        let is_target = if check.prints_reward { check.pass_at.is_some() } else { !state.first_score.passed };
        if is_target && state.score.passed {
            return Some("the check passes");
        }
        let is_still = schedule.taken.len() == schedule.given_up && state.queue.is_empty();
        let is_out = |(worker, member): (usize, &super::state::Member)| {
            schedule.taken.contains(&worker) || member.is_done && !member.is_due()
        };
        (is_still && state.members.iter().enumerate().all(is_out)).then_some(if is_target {
            "every worker gave up"
        } else {
            "every worker is done"
        })
    }

    pub(super) fn schedule<'s>(&'s self, scope: &'s Scope<'s, '_>, signals: Receiver<Signal>) -> Result<()> {
        let (job, mut schedule, began, before) =
            (self.job, Schedule::default(), Instant::now(), self.state.lock().elapsed_ms);
        let (stagger, mut last_start, mut looked) =
            (Duration::from_millis(self.request.stagger_ms), None::<Instant>, began);
        self.take_postings()?;
        for worker in 0..self.request.workers {
            self.place(&mut schedule, worker);
            self.await_nudge(&mut schedule, worker);
        }
        while job.may_go_on() {
            let conclusion = self.conclusion(&self.state.lock(), &schedule);
            if let Some(reason) = conclusion {
                self.write(Record::Clock { elapsed_ms: before + began.elapsed().as_millis() as u64 })?;
                if schedule.given_up > 0 && reason != "the check passes" {
                    return Ok(());
                }
                job.retract(|_| true);
                return self.write(Record::Ended { reason: reason.to_owned() });
            }
            while schedule.active.len() < job.width {
                let may_start = last_start.is_none_or(|last| last.elapsed() >= stagger);
                let first =
                    || schedule.unstarted.pop_front_if(|_| may_start).inspect(|_| last_start = Some(Instant::now()));
                let Some(worker) = schedule.woken.pop_front().or_else(first) else { break };
                let turn_signals = mpsc::channel();
                schedule.active.insert(worker, turn_signals.0.clone());
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    self.signals.send(Signal::Rested(worker, self.take_turn(worker, turn_signals)))
                })?;
            }
            let timeout = if schedule.unstarted.is_empty() {
                POLL_INTERVAL
            } else {
                POLL_INTERVAL.min(stagger.max(Duration::from_millis(1)))
            };
            signals
                .recv_timeout(timeout)
                .into_iter()
                .chain(signals.try_iter())
                .for_each(|signal| self.take_signal(&mut schedule, signal));
            while schedule.timers.peek().is_some_and(|Reverse((time, ..))| *time <= Instant::now()) {
                match schedule.timers.pop() {
                    Some(Reverse((_, worker, Timer::Nudge(turn)))) => self.nudge(worker, turn)?,
                    due => schedule.woken.extend(due.map(|Reverse((_, worker, _))| worker)),
                }
            }
            if looked.elapsed() >= POLL_INTERVAL {
                looked = Instant::now();
                self.take_postings()?;
                if self.keep_time(before + began.elapsed().as_millis() as u64)? {
                    job.stop("it has reached its deadline".to_owned());
                }
            }
        }
        Ok(())
    }
}
