//! Parts of a job that are stopped, counted and removed on their own, as a pool's trees are.

use anyhow::Result;
use coppice_runtime::{Error, LogFailure, api};
use parking_lot::Mutex;

use super::{Job, Standing, State, retries};
use crate::common::calls::scrap;

/// A job of parts has no end at which to warn that every check has failed, so it does after this many.
const CHECKS_TO_WARN: usize = 16;

impl Job<'_> {
    /// Does some work with a ledger and failures of its own, and with calls that end once `is_cancelled` holds. The same
    /// `name` goes on with it. The error is a fault in the request.
    pub fn part<T>(
        &self,
        name: &str,
        is_cancelled: impl Fn() -> bool + Clone + Send + Sync + 'static,
        work: impl FnOnce(&Job) -> T,
    ) -> Result<(T, Standing), Error> {
        let ledger = self.ledger.part(name)?;
        let clients = Vec::from_iter(self.clients.iter().map(|whole| {
            let (client, is_cancelled) = (whole.clone(), is_cancelled.clone());
            whole.clone().hanging_up_when(move || is_cancelled() || client.is_cancelled())
        }));
        let state = Mutex::new(State::default());
        let part = Job { client: &clients[self.node], clients: &clients, ledger: &ledger, state: &state, ..*self };
        let done = work(&Job { listener: &|news| self.pass_on(news), warnings: &Mutex::default(), ..part });
        let state = state.into_inner();
        self.add_checks(&state);
        let State { mut standing, fault, .. } = state;
        self.spend(standing.cost)?;
        (standing.name, standing.cost) = (self.branch(name), ledger.spent());
        [standing.retried_runs, standing.retried_checks] = retries::counts(&ledger);
        fault.map_or(Ok((done, standing)), Err)
    }

    fn add_checks(&self, part: &State) {
        let mut whole = self.state.lock();
        let was_early = whole.checks < CHECKS_TO_WARN;
        whole.checks += part.checks;
        whole.failed_checks += part.failed_checks;
        let (checks, have_all_failed) = (whole.checks, whole.failed_checks == whole.checks);
        drop(whole);
        if let Some(last) =
            part.last_failure.as_ref().filter(|_| was_early && checks >= CHECKS_TO_WARN && have_all_failed)
        {
            self.warn(format!("all {checks} checks so far have failed; the last {}", last.ending()));
        }
    }

    /// Passes on a part's news, except its progress, which says nothing of the whole.
    fn pass_on(&self, news: super::News) {
        if !matches!(news, super::News::Progress { .. }) {
            (self.listener)(news);
        }
    }

    /// Why no more work may be started, if that is so.
    pub fn obstacle(&self) -> Option<String> {
        (!self.may_go_on()).then(|| self.state.lock().standing.stopped.clone()).flatten()
    }

    /// Discards this node's branches whose names start with `prefix`, and lets all that they have abandoned expire.
    pub(super) fn remove_branches(&self, prefix: &str) {
        self.discard_branches(prefix);
        self.call_regardless(&api::Expire::new(prefix));
    }

    fn discard_branches(&self, prefix: &str) {
        let client = self.client.clone().hanging_up_when(|| false);
        let all = client.call(&api::ListBranches::new()).into_iter().flatten();
        all.filter(|branch| branch.name.starts_with(prefix)).for_each(|it| self.call_regardless(&scrap(it.name)));
    }

    /// Waits while the store of any node grows faster than its `gc` frees it.
    pub fn await_gc(&self) {
        self.living().for_each(|node| node.call(&api::AwaitGc::new()).or_debug("wait for gc"));
    }

    /// Removes a part's records, branches and steps from every node.
    pub fn remove_part(&self, name: &str) {
        self.living().for_each(|node| node.remove_branches(&self.branch(format!("{name}."))));
        self.ledger.remove_part(name);
    }

    /// Discards the job's branches on every node. Their steps stay for as long as anything abandoned does.
    pub fn discard_all(&self) {
        self.living().for_each(|node| node.discard_branches(&self.branch("")));
    }
}
