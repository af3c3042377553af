//! What every meta-agent has: bounded concurrency, a budget, retries, progress, and a memory of what is done.

mod calls;
mod cluster;
mod ledger;
mod outputs;
mod part;
mod retries;
mod slots;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
pub use cluster::{Cluster, Node, check_alone};
use cluster::{Lost, Nodes};
use coppice_runtime::model::Budget;
use coppice_runtime::{Client, Error, ErrorKind, Id, LogFailure};
use ledger::Ledger;
pub use ledger::{SERVERS, StoredJob, folder_of, list_jobs, remove_job};
pub use outputs::Placeholder;
use parking_lot::Mutex;
pub use retries::Retried;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
pub use slots::SlotRequest;

use crate::common::calls::{pause, reworded, within};
use crate::common::cost::Cost;
use crate::common::excerpts::brief;
use crate::jobs::check::{Score, matcher};

const USUAL_JOBS: usize = 8;
const MAX_JOBS: usize = 1024;
const USUAL_BUDGET: Budget = Budget::new(Some(200), None, Some(3_600_000));
/// A job stops after so many, since the cause is likely to be the same for all the work that is left.
const MAX_FAILURES_IN_A_ROW: usize = 8;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LAST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Controls {
    /// By default, that of the unfinished job with the same request, or else a new one.
    pub name: Option<String>,
    /// Drops what that job has done.
    pub restart: bool,
    /// How many runs may go at once, on each node.
    pub jobs: Option<usize>,
    /// How often work is tried again after a failure that is no fault of the agent's.
    pub retries: usize,
    /// Of each run, which is scored as it stands at the end of that. By default 200 model calls and an hour.
    pub budget: Budget,
    /// Once the job has spent one of these, nothing more is started.
    pub total_calls: Option<u64>,
    pub total_tokens: Option<u64>,
    /// The SDK's relays to other machines, for `rollout`, `explore`, `optimize`, `team` and a pool.
    #[doc(hidden)]
    pub cluster: Option<Cluster>,
    /// Variables that checks are given, and no agent.
    pub check_env: BTreeMap<String, String>,
    /// Patterns that follow those of each check's own `protect`.
    pub protect: Vec<String>,
}

impl Default for Controls {
    fn default() -> Self {
        let (name, restart, jobs, budget, total_calls, total_tokens, cluster, check_env, protect) = Default::default();
        Self { name, restart, jobs, retries: 2, budget, total_calls, total_tokens, cluster, check_env, protect }
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum News {
    #[non_exhaustive]
    Progress { task: String, done: u64, total: Option<u64> },
    #[non_exhaustive]
    Remark { message: String },
    #[non_exhaustive]
    Warning { message: String },
}

/// Is told a job's news, perhaps from several threads at once.
pub type Listener<'a> = &'a (dyn Fn(News) + Sync);

/// Work that has no result, which is not the same as a reward of zero.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Failure {
    pub work: String,
    pub cause: String,
}

/// How a job ended. Unless it is finished, the same request goes on with it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Standing {
    pub name: String,
    /// All that it has spent, on failed attempts and its own model too.
    pub cost: Cost,
    pub failures: Vec<Failure>,
    /// The runs that were taken up or started again after a failure that was no fault of their policy's.
    #[serde(default)]
    pub retried_runs: usize,
    /// The steps whose check was run again because it hadn't judged.
    #[serde(default)]
    pub retried_checks: usize,
    /// Why work was left unstarted.
    pub stopped: Option<String>,
}

impl Standing {
    pub fn is_finished(&self) -> bool {
        self.failures.is_empty() && self.stopped.is_none()
    }
}

#[derive(Default)]
struct State {
    standing: Standing,
    failures_in_a_row: usize,
    /// The ranks of the work that has failed in a row, and how many ranks must fail before the job stops.
    failing_ranks: (BTreeSet<usize>, usize),
    has_results: bool,
    /// A fault in the request, which all work would meet.
    fault: Option<Error>,

    progress: (String, u64, Option<u64>),
    checks: usize,
    failed_checks: usize,
    last_failure: Option<Score>,
    /// How many runs kept their checks from judging, and the last of those scores.
    unjudged: (usize, Option<Score>),
    /// Paths that no agent may read.
    outputs: Vec<PathBuf>,
}

/// A running job, as it looks from one of its nodes.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub client: &'a Client,
    pub node: usize,
    nodes: &'a Nodes,
    /// By node.
    clients: &'a [Client],
    pub ledger: &'a Ledger,
    pub controls: &'a Controls,
    pub budget: Budget,
    pub width: usize,
    listener: Listener<'a>,
    state: &'a Mutex<State>,
    /// The warnings that were given, so that none is repeated.
    warnings: &'a Mutex<std::collections::HashSet<String>>,
}

/// Does a job. `identity` is an object of all that its results depend on.
pub fn perform<T>(
    (client, listener): (&Client, Listener),
    (kind, mut identity): (&str, Value),
    controls: &Controls,
    work: impl FnOnce(&Job) -> Result<T>,
) -> Result<(T, Standing), Error> {
    let slots = within("the number of jobs", controls.jobs.unwrap_or(USUAL_JOBS), 1..=MAX_JOBS)?;
    within("the number of retries", controls.retries, 0..=100)?;
    if let Some((name, _)) =
        controls.check_env.iter().find(|(name, value)| [name, value].iter().any(|text| text.contains('\0')))
    {
        return Err(Error::invalid(format!("the check's variable {name:?} has a NUL byte")));
    }
    let budget = controls.budget.or(USUAL_BUDGET);
    identity["budget"] = serde_json::json!(budget);
    if !controls.protect.is_empty() {
        matcher(&controls.protect)?;
        identity["protected paths"] = serde_json::json!(controls.protect);
    }
    let parts = identity.as_object().into_iter().flatten();
    let identity = parts.map(|(name, part)| (name.clone(), Id::of(part.to_string().as_bytes()))).collect();
    let nodes = Nodes::new(client, controls.cluster.as_ref(), slots)?;
    let (ledger, was_begun) = Ledger::open(client, kind, identity, controls)?;
    let standing = Standing { name: ledger.name.clone(), cost: ledger.spent(), ..Standing::default() };
    let outputs = outputs::usual(client, controls);
    let state = State { has_results: standing.cost.calls > 0, standing, outputs, ..State::default() };
    let state = Mutex::new(state);
    let job = Job {
        client,
        node: 0,
        nodes: &nodes,
        clients: &nodes.clients(),
        ledger: &ledger,
        controls,
        budget,
        width: nodes.width,
        listener,
        state: &state,
        warnings: &Mutex::default(),
    };
    if let Some(Cluster { remote, .. }) = controls.cluster.as_ref().filter(|_| job.is_spread()) {
        job.warn(format!("steps travel through {}, with any secrets that their programs have in memory", remote.url));
    }
    if was_begun {
        job.remark(format!("Going on with {}; --restart would start it anew", job.ledger.name));
    }
    let is_stale = |other: &StoredJob| !was_begun && other.kind == kind && !other.is_finished && !other.is_running;
    let stale = Vec::from_iter(list_jobs(client)?.into_iter().filter(is_stale).map(|other| other.name)).join(" ");
    if !stale.is_empty() {
        job.remark(format!("Unfinished work for another request is kept; `coppice jobs --remove {stale}` drops it"));
    }
    let outcome = work(&job).map_err(Error::from);
    let State { mut standing, has_results, fault, checks, failed_checks, last_failure, unjudged, .. } =
        std::mem::take(&mut *state.lock());
    [standing.retried_runs, standing.retried_checks] = retries::counts(&ledger);
    if client.is_cancelled() {
        let error =
            Error::new(ErrorKind::Failed, format!("{} was interrupted, and its agents are paused", ledger.name));
        return Err(error.hint("the same command goes on with it"));
    }
    // Nothing else tells a check that can't run from work that is all wrong.
    if let Some(last) = last_failure.filter(|_| checks > 1 && failed_checks == checks && !was_begun) {
        job.warn(format!("all {checks} checks failed; the last {}", last.ending()));
    }
    if let (count, Some(last)) = unjudged {
        let cause = brief(&last.output, 400);
        job.warn(format!(
            "{count} of {checks} results kept the check from judging, for the least reward; the last: {cause}"
        ));
    }
    let outcome = fault.map_or(outcome, Err);
    if outcome.is_ok() && standing.is_finished() {
        job.leave_nodes();
        ledger.mark_finished()?;
    } else if !has_results && !was_begun {
        // The user will mend the cause, which may be in the project, so the next try must take that in afresh.
        job.leave_nodes();
        ledger.remove(client).or_warn("remove a job's records");
    }
    Ok((outcome?, standing))
}

impl<'a> Job<'a> {
    /// The job on the same node with another client, whose calls may end sooner.
    pub fn with_client<'b>(&self, client: &'b Client) -> Job<'b>
    where
        'a: 'b,
    {
        Job { client, ..*self }
    }

    pub fn with_budget(&self, budget: Budget) -> Self {
        Self { budget, ..*self }
    }

    /// The name of one of its branches.
    pub fn branch(&self, part: impl std::fmt::Display) -> String {
        format!("{}.{part}", self.ledger.name)
    }

    pub fn remark(&self, message: String) {
        (self.listener)(News::Remark { message });
    }

    pub fn warn(&self, message: String) {
        if self.warnings.lock().insert(message.clone()) {
            (self.listener)(News::Warning { message });
        }
    }

    pub fn begin(&self, task: impl Into<String>, total: Option<usize>) {
        self.state.lock().progress = (task.into(), 0, total.map(|total| total as u64));
        if total != Some(0) {
            self.advance(0);
        }
    }

    pub fn advance(&self, count: usize) {
        let (task, done, total) = &mut self.state.lock().progress;
        *done += count as u64;
        (self.listener)(News::Progress { task: format!("{}: {task}", self.ledger.name), done: *done, total: *total });
    }

    pub fn count_check(&self, score: &Score) {
        let state = &mut *self.state.lock();
        state.checks += 1;
        if score.is_unjudged() {
            state.unjudged = (state.unjudged.0 + 1, Some(score.clone()));
        }
        if score.status != 0 {
            state.failed_checks += 1;
            state.last_failure = Some(score.clone());
        }
    }

    /// Adds to the total of the progress, for work that is done again.
    pub fn extend(&self, count: usize) {
        self.state.lock().progress.2.iter_mut().for_each(|total| *total += count as u64);
    }

    /// Does the work unless the ledger has its result.
    pub fn once<T: Serialize + DeserializeOwned>(&self, key: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.ledger.get(key).map_or_else(|| work().and_then(|value| self.ledger.put(key, &value).map(|()| value)), Ok)
    }

    pub fn spend(&self, cost: Cost) -> Result<()> {
        let mut state = self.state.lock();
        state.standing.cost = [state.standing.cost, cost].into_iter().sum();
        state.has_results |= cost.calls > 0;
        self.ledger.add_spent(&cost)
    }

    /// Whether more work may be started. If not, the job is unfinished.
    pub fn may_go_on(&self) -> bool {
        let state = &mut *self.state.lock();
        let Cost { calls, usage, .. } = state.standing.cost;
        let limits = [
            ("model calls", calls, self.controls.total_calls),
            ("tokens", usage.total_tokens(), self.controls.total_tokens),
        ];
        let spent = limits.into_iter().find_map(|(what, spent, most)| {
            most.filter(|most| spent >= *most)
                .map(|most| format!("it has used {spent} {what}, of a total budget of {most}"))
        });
        state.standing.stopped = state.standing.stopped.take().or(spent);
        state.standing.stopped.is_none() && state.fault.is_none() && !self.client.is_cancelled()
    }

    /// Leaves the job unfinished.
    pub fn stop(&self, reason: String) {
        self.state.lock().standing.stopped.get_or_insert(reason);
    }

    pub fn is_stopped(&self) -> bool {
        let state = self.state.lock();
        state.standing.stopped.is_some() || state.fault.is_some() || self.client.is_cancelled()
    }

    /// Notes how many tasks there are, each with a rank of its own, so that failures on a few don't stop the others.
    pub fn note_tasks(&self, count: usize) {
        self.state.lock().failing_ranks.1 = count.min(MAX_FAILURES_IN_A_ROW);
    }

    /// Reports a task that can't run. That says nothing of the others, so it doesn't count toward stopping the job.
    pub fn set_aside(&self, task: &str, cause: String) {
        if !self.client.is_cancelled() {
            self.warn(format!("task {task} can't run: {cause}"));
            self.state.lock().standing.failures.push(Failure { work: format!("task {task}"), cause });
        }
    }

    pub fn report(&self, work: &str, error: Error) {
        if self.client.is_cancelled() {
            return;
        }
        let mut state = self.state.lock();
        if error.kind == ErrorKind::Invalid {
            state.fault.get_or_insert(error);
            return;
        }
        self.warn(format!("{work} has no result: {}", error.message));
        state.standing.failures.push(Failure { work: work.to_owned(), cause: error.message });
        state.failures_in_a_row += 1;
        if state.failures_in_a_row >= MAX_FAILURES_IN_A_ROW && state.failing_ranks.0.len() >= state.failing_ranks.1 {
            state.standing.stopped.get_or_insert(format!("{MAX_FAILURES_IN_A_ROW} pieces of work failed in a row"));
        }
    }

    /// Takes back the failures that later work has made good, and ends the run of failures in a row.
    pub fn retract(&self, is_made_good: impl Fn(&str) -> bool) {
        let state = &mut *self.state.lock();
        state.standing.failures.retain(|failure| !is_made_good(&failure.work));
        state.failures_in_a_row = 0;
        state.failing_ranks.0.clear();
    }

    /// Waits before the try after this many failed ones.
    pub fn back_off(&self, failed: usize) -> Result<()> {
        let backoff = FIRST_BACKOFF * 4u32.saturating_pow(failed as u32 - 1).min(1 << 10);
        pause(self.client, backoff.min(LAST_BACKOFF))
    }

    /// Tries again after whatever may pass.
    pub fn with_retries<T>(&self, mut work: impl FnMut() -> Result<T>) -> Result<T, Error> {
        let mut failed = 0;
        loop {
            let error = match work() {
                Ok(done) => return Ok(done),
                Err(error) => Error::from(error),
            };
            failed += 1;
            if error.kind != ErrorKind::Failed || failed > self.controls.retries || self.is_stopped() || self.is_lost()
            {
                return Err(error);
            }
            self.back_off(failed)?;
        }
    }

    /// One piece of work: done once, when there is room for it and with retries. Its failure is reported.
    /// A lower rank goes first.
    pub fn piece<T: Serialize + DeserializeOwned>(
        &self,
        (key, rank): (&str, usize),
        mut work: impl FnMut() -> Result<T>,
    ) -> Option<T> {
        self.piece_on_a_node((key, rank), || SlotRequest::Anywhere, |_| work())
    }

    /// The same as [`Job::piece`], on the node that `wish` asks for, or on another if that is lost. Work that needs a
    /// lost step has no result, and isn't reported.
    pub fn piece_on_a_node<T: Serialize + DeserializeOwned>(
        &self,
        (key, rank): (&str, usize),
        wish: impl Fn() -> SlotRequest,
        mut work: impl FnMut(&Self) -> Result<T>,
    ) -> Option<T> {
        if let Some(done) = self.ledger.get(key) {
            return Some(done);
        }
        while let Some(slot) = self.nodes.slots.take(rank, wish()) {
            let job = self.at(slot.node);
            let attempt =
                || work(&job).map(Some).or_else(|error| if error.is::<Lost>() { Ok(None) } else { Err(error) });
            let outcome = self.may_go_on().then(|| job.with_retries(attempt))?.transpose()?;
            // A conflict, such as the lack of a user, is the task's own.
            if outcome.as_ref().is_err_and(|error| error.kind != ErrorKind::Conflict) {
                self.state.lock().failing_ranks.0.insert(rank);
            }
            match outcome.and_then(|done| Ok(self.ledger.put(key, &done).map(|()| done)?)) {
                Ok(done) => {
                    self.retract(|work| work == key);
                    self.state.lock().has_results = true;
                    return Some(done);
                }
                Err(_) if job.is_lost() => continue,
                Err(error) if self.is_spread() => {
                    self.report(key, reworded(error, |message| format!("on {}: {message}", job.node_name())))
                }
                Err(error) => self.report(key, error),
            }
            return None;
        }
        self.stop("every node is lost".to_owned());
        None
    }

    /// Maps several items at once, and keeps their order.
    pub fn each<'i, I: Sync, T: Send>(&self, items: &'i [I], work: impl Fn(&'i I) -> T + Sync) -> Vec<T> {
        let (next, results) = (AtomicUsize::new(0), Mutex::new(Vec::new()));
        let drain = || {
            while let index = next.fetch_add(1, Ordering::Relaxed)
                && let Some(item) = items.get(index)
            {
                let result = work(item);
                results.lock().push((index, result));
            }
        };
        std::thread::scope(|scope| {
            // Where no more threads can be had, fewer do it.
            (1..self.width.min(items.len())).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, drain)));
            drain();
        });
        let mut results = results.into_inner();
        results.sort_by_key(|(index, _)| *index);
        results.into_iter().map(|(_, result)| result).collect()
    }
}
