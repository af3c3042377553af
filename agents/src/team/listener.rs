//! Hears each node's workers: their calls, as connections that the daemon vouches for, and their steps.

use std::collections::HashMap;
use std::sync::mpsc;
use std::thread::Scope;

use anyhow::{Context, Result, ensure};
use coppice_runtime::api::{self, Intent, Notice, Step, Update};
use coppice_runtime::effect::{Destination, Effect, EffectKind, Substitute, Verdict};
use coppice_runtime::session::StateUpdate;
use coppice_runtime::{Error, Event, Id, LogFailure};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use super::log::Record;
use super::schedule::Signal;
use super::state::worker_named;
use super::tool_handler::Caller;
use super::{HOST, TeamContext, patiently, tools};
use crate::common::calls::{POLL_INTERVAL, branch_named};
use crate::common::cost::Cost;
use crate::jobs::job::Job;

/// The limit on a call once it is percent-encoded, where a byte may take three.
const MAX_CALL_BYTES: usize = 192 << 10;
/// A call that tries something may take as long as a check.
const CALL_TIMEOUT_MS: u64 = 3_600_000;
const MAX_UNFINISHED: usize = 16;

/// For each worker, the start of each call that has come in part.
type Unfinished = Mutex<HashMap<usize, HashMap<String, String>>>;

fn answer(status: u16, output: String) -> Verdict {
    Verdict::Answer { answer: Substitute::new(output, Some(status)) }
}

/// The step in which the call with this id was answered, unless that has yet to end or is undone.
pub fn step_with_call(log: &[Step], id: &str) -> Option<Id> {
    let start = format!("GET /{id}/");
    let is_it = |event: &Event| match event {
        Event::Answered { effect: Effect::Connection(Destination { request: Some(request), .. }), answer, .. } => {
            request.starts_with(&start) && answer.status == Some(200)
        }
        _ => false,
    };
    log.iter().rfind(|step| step.commit.events.iter().any(is_it)).map(|step| step.id)
}

impl<'a> TeamContext<'a> {
    /// The worker whose branch that is or is under, and whether it is the worker's own.
    fn owner_of(&self, branch: &str) -> Option<(usize, bool)> {
        let rest = branch.strip_prefix(&self.job.branch(""))?;
        let first = rest.split('.').next()?;
        let worker = worker_named(first.split('-').next()?).filter(|worker| *worker < self.request.workers)?;
        Some((worker, branch == self.branch_of(worker, self.state.lock().members[worker].turns)))
            .filter(|(_, is_own)| *is_own || self.request.is_built_in() && !first.contains('-'))
    }

    fn take_call(&self, job: &Job, Intent { branch, effect, .. }: Intent, unfinished: &Unfinished) -> Verdict {
        let Effect::Connection(to) = effect else { return Verdict::ALLOW };
        if to.host != HOST {
            return Verdict::ALLOW;
        }
        let take = || {
            let (worker, is_own) = self.owner_of(&branch).context("only a worker can use the team's tools")?;
            let request = to.request.as_deref().and_then(|request| request.strip_prefix("GET /")?.split_once('?'));
            let (path, piece) = request.unwrap_or_default();
            let [id, kind, offset, length] = Vec::from_iter(path.split('/'))[..] else {
                anyhow::bail!("use the command `team`")
            };
            let (offset, length): (usize, usize) = (offset.parse()?, length.parse()?);
            ensure!(length <= MAX_CALL_BYTES && id.len() <= 64, "a call has at most {} KiB", MAX_CALL_BYTES / 3 / 1024);
            let mut all = unfinished.lock();
            let calls = all.entry(worker).or_default();
            let text = calls.remove(id).filter(|_| offset > 0).unwrap_or_default() + piece;
            if text.len() - piece.len() != offset {
                return Ok(answer(503, String::new()));
            } else if text.len() < length {
                if calls.len() == MAX_UNFINISHED {
                    calls.clear();
                }
                calls.insert(id.to_owned(), text);
                return Ok(answer(202, String::new()));
            }
            drop(all);
            let text = percent_decode_str(&text).decode_utf8().context("the call isn't UTF-8")?;
            let (words, caller) = (
                Vec::from_iter(text.split_terminator('\0')),
                Caller { job, worker, branch: &branch, is_own, ticket: id },
            );
            let perform = |tool| self.perform(&caller, tool);
            Ok(answer(
                200,
                if kind == "mcp" {
                    tools::answer_mcp(&words.concat(), perform)
                } else {
                    tools::from_words(&words).and_then(perform)?
                },
            ))
        };
        take().unwrap_or_else(|error: anyhow::Error| answer(400, Error::from(error).message))
    }

    fn take_notice(&self, Notice { branch, event, .. }: Notice) -> Result<()> {
        let (usage, is_of_use) =
            (event.usage(), matches!(event, Event::Command { .. } | Event::Committed { .. } | Event::ModelResponse(_)));
        let Some((worker, is_own)) = (is_of_use || usage.is_some()).then(|| self.owner_of(&branch)).flatten() else {
            return Ok(());
        };
        if is_own {
            let mut counters = self.counters[worker].lock();
            counters.silent_steps += usize::from(matches!(event, Event::Committed { .. }));
            counters.has_compacted |= matches!(event, Event::StateUpdate(StateUpdate::Compacted { .. }));
            self.signals.send(Signal::Stepped(worker)).or_debug("signal the scheduler");
        }
        let usage = usage.filter(|_| !matches!(event, Event::Refused { .. }));
        usage.map_or(Ok(()), |usage| self.spend(worker, Cost::of_call(usage)))
    }

    pub(super) fn spend(&self, worker: usize, cost: Cost) -> Result<()> {
        self.write(Record::Spent { worker, cost }).and_then(|()| self.job.spend(cost))
    }

    /// Listens until the team is over, and again whenever the node's daemon has come back.
    fn keep_up(&self, job: &Job, listen: impl Fn(&Job) -> Result<(), Error>) {
        let client = self.client_at(job, Default::default());
        while !self.is_over() && !job.is_lost() {
            listen(&job.with_client(&client)).or_debug("listen to a team's branches");
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// Starts each node's handler and watch. Workers are forks of the node's branch `gate`, and so inherit the handler.
    pub(super) fn start_listeners<'s>(&'s self, scope: &'s Scope<'s, '_>, nodes: &'s [Job<'a>]) -> Result<()> {
        for job in nodes {
            let (gate, (opened, is_open)) = (job.branch("gate"), mpsc::channel());
            let made = patiently(job, || {
                job.bring(self.ready)?;
                let mut fork = api::Fork::new(self.ready.to_string(), &gate);
                fork.paused = true;
                Ok(branch_named(job.client, &gate)?.map_or_else(|| job.call(&fork).map(drop), |_| Ok(()))?)
            });
            if made.is_err() && job.is_lost() {
                continue;
            }
            made.with_context(|| format!("cannot start workers on {}", job.node_name()))?;
            let (mut handle, watching) =
                (api::Handle::new(&job.ledger.name, [gate], [EffectKind::Connection]), opened.clone());
            handle.timeout_ms = Some(CALL_TIMEOUT_MS);
            scope.spawn(move || {
                let unfinished = Unfinished::default();
                self.keep_up(job, |job| {
                    job.client.handle(
                        &handle,
                        || opened.send(()).or_debug("report that a listener is open"),
                        |intent| self.take_call(job, intent, &unfinished),
                    )
                })
            });
            scope.spawn(move || {
                self.keep_up(job, |job| {
                    let watched = job.client.call_with(&api::Watch::new(), |update| match update {
                        Update::Notice { notice } => self.take_notice(*notice).map_err(std::io::Error::other),
                        _ => {
                            watching.send(()).or_debug("report that a watch has begun");
                            Ok(())
                        }
                    });
                    watched.map(drop)
                })
            });
            is_open.iter().take(2).count();
        }
        Ok(())
    }
}
