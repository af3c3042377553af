//! Finds a branch by its name, and hands out its lock.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use coppice_machine::{Caller, Engine, Journal, Supervision};
use coppice_runtime::Error;
use parking_lot::Mutex;

use super::{Branch, BranchGuard, Shared, State};
use crate::history::revisions;
use crate::reserve::Reserve;
use crate::space::Space;

/// The table of all branches that the daemon has had to do with. The daemon owns the only one.
pub struct Branches {
    pub(super) shared: Arc<Shared>,
    /// Only a branch's status and the index are read while this is held.
    table: Mutex<HashMap<String, Arc<Branch>>>,
    /// Held by the one stop that may be under way.
    stopping: Mutex<()>,
}

/// Whether operations may change branches.
#[derive(Default)]
pub(super) struct Lifecycle(Mutex<Phase>);

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Serving,
    /// The branches are being saved. If that fails, the daemon goes back to serving.
    Stopping,
    /// They are saved, and the daemon is about to end.
    Stopped,
}

impl Lifecycle {
    pub fn is_stopping(&self) -> bool {
        *self.0.lock() != Phase::Serving
    }
}

fn is_unused(branch: &Arc<Branch>) -> bool {
    Arc::strong_count(branch) == 1 && branch.machine().is_none()
}

impl Branches {
    pub fn new(
        engine: Arc<Engine>,
        journal: Arc<Journal>,
        supervision: Arc<Supervision>,
        reserve: Reserve,
        space: Arc<Space>,
    ) -> Self {
        let store = engine.store.clone();
        let shared = Shared { store, engine, journal, supervision, reserve, space, lifecycle: Lifecycle::default() };
        Self { shared: shared.into(), table: Mutex::default(), stopping: Mutex::default() }
    }

    /// The entry for a name, which is made if there is none.
    pub fn get(&self, name: &str) -> Arc<Branch> {
        let mut table = self.table.lock();
        table.entry(name.to_owned()).or_insert_with(|| Branch::new(name, self.shared.clone()).into()).clone()
    }

    /// `STEM-N`, for a number above those of the branches that have such names. The name stays taken while this is held.
    pub fn get_unused(&self, stem: &str) -> Result<Arc<Branch>> {
        let mut table = self.table.lock();
        let stored = self.shared.store.refs(|refs| refs.branches())?;
        let held = table.values().filter(|branch| Arc::strong_count(branch) > 1).map(|branch| &branch.name);
        let names = stored.iter().map(|branch| &branch.name).chain(held);
        let last = names.filter_map(|name| name.strip_prefix(stem)?.strip_prefix('-')?.parse::<u32>().ok()).max();
        let name = format!("{stem}-{}", last.map_or(1, |last| u64::from(last) + 1));
        Ok(table.entry(name.clone()).or_insert_with(|| Branch::new(&name, self.shared.clone()).into()).clone())
    }

    /// The entry for a branch that the store has.
    pub fn existing(&self, name: &str) -> Result<Arc<Branch>> {
        revisions::branch(&self.shared.store, name).map(|_| self.get(name))
    }

    /// The entry for a branch, which is woken unless it is paused. This doesn't wait for a command.
    pub fn awake(&self, name: &str, caller: &dyn Caller) -> Result<Arc<Branch>> {
        let head = revisions::branch(&self.shared.store, name)?;
        let branch = self.get(name);
        if !head.is_paused && branch.machine().is_none() {
            self.lock(name)?.wake(caller)?;
        }
        Ok(branch)
    }

    pub fn all(&self) -> Vec<Arc<Branch>> {
        self.table.lock().values().cloned().collect()
    }

    /// Removes a discarded branch's entry, unless a request still holds it or the name is in use again.
    pub fn forget(&self, name: &str) {
        let mut table = self.table.lock();
        if table.get(name).is_some_and(is_unused) && revisions::branch(&self.shared.store, name).is_err() {
            table.remove(name);
        }
    }

    /// Does the same for every name that has no branch, such as one whose `new` failed. Returns how many entries are left.
    pub fn forget_unused(&self) -> Result<usize> {
        let mut table = self.table.lock();
        let stored = self.shared.store.refs(|refs| refs.branches())?;
        let names = std::collections::HashSet::<_>::from_iter(stored.iter().map(|branch| &branch.name));
        table.retain(|name, branch| names.contains(name) || !is_unused(branch));
        Ok(table.len())
    }

    /// Whether no branch is running, or waits with a forwarded port.
    pub fn are_dormant(&self) -> bool {
        self.all().iter().all(|branch| branch.machine().is_none() && branch.ports.lock().is_empty())
    }

    /// Waits for the lock of a name, whether or not a branch has that.
    pub fn lock_name(&self, name: &str) -> Result<BranchGuard> {
        self.unless_stopping(self.get(name).lock())
    }

    /// Waits for the lock of a branch that exists.
    pub fn lock(&self, name: &str) -> Result<BranchGuard> {
        let guard = self.unless_stopping(self.existing(name)?.lock())?;
        guard.head().map(|_| guard)
    }

    /// Waits for the lock of a name that no branch has. That of a taken name may be long in coming, so it checks first too.
    pub fn lock_new(&self, name: &str) -> Result<BranchGuard> {
        revisions::check_free(&self.shared.store, name)?;
        let guard = self.lock_name(name)?;
        revisions::check_free(&self.shared.store, name).map(|()| guard)
    }

    /// Waits for a branch's lock, but not for a command, a verdict or a replay, which may never end.
    pub fn lock_unless_busy(&self, name: &str) -> Result<Option<BranchGuard>> {
        let branch = self.get(name);
        let state = branch.state.lock_unless_busy();
        state.map(|state| self.unless_stopping(BranchGuard::new(branch, state))).transpose()
    }

    /// Waits for the lock of a branch that exists. None if another's work keeps it busy for all of `timeout`.
    pub fn lock_within(&self, name: &str, timeout: Duration) -> Result<Option<BranchGuard>> {
        let (branch, start) = (self.existing(name)?, std::time::Instant::now());
        loop {
            let state = branch.state.lock_unless_busy();
            let state = state.or_else(|| branch.state.try_lock_for(timeout.saturating_sub(start.elapsed())));
            match state {
                Some(state) => {
                    let guard = self.unless_stopping(BranchGuard::new(branch, state))?;
                    return guard.head().map(|_| Some(guard));
                }
                None if branch.state.is_busy() => return Ok(None),
                None => {}
            }
        }
    }

    /// Takes a branch's lock, and ends any command that is running there rather than wait for it.
    pub fn lock_interrupting(&self, name: &str) -> Result<BranchGuard> {
        self.unless_stopping(self.get(name).lock_interrupting())
    }

    fn unless_stopping(&self, guard: BranchGuard) -> Result<BranchGuard> {
        if self.is_stopping() {
            bail!(Error::failed("the daemon is stopping").hint("try again, and a new one will start"));
        }
        Ok(guard)
    }

    pub fn is_stopping(&self) -> bool {
        self.shared.lifecycle.is_stopping()
    }

    /// Whether every branch is saved, and the daemon is about to end.
    pub fn have_stopped(&self) -> bool {
        *self.shared.lifecycle.0.lock() == Phase::Stopped
    }

    /// Saves and ends every running branch. No operation changes a branch afterwards.
    ///
    /// Unless it is forced, it fails if a branch's work can't be stored. That branch runs on, and so must the daemon.
    pub fn stop(&self, force: bool, warn: &dyn Fn(String)) -> Result<()> {
        let _alone = self.stopping.lock();
        if self.have_stopped() {
            return Ok(());
        }
        let Shared { lifecycle, reserve, .. } = &*self.shared;
        *lifecycle.0.lock() = Phase::Stopping;
        let mut unsaved = self.stop_each(false, warn);
        if !unsaved.is_empty() {
            // The other branches' machines have given their space back by now.
            reserve.release();
            unsaved = self.stop_each(force, warn);
        }
        *lifecycle.0.lock() = if unsaved.is_empty() { Phase::Stopped } else { Phase::Serving };
        let Some((_, cause)) = unsaved.first() else { return Ok(()) };
        reserve.refill();
        let names = Vec::from_iter(unsaved.iter().map(|(name, _)| &**name)).join(", ");
        let message = format!("the daemon runs on, since it cannot save the work of {names}: {cause}");
        bail!(Error { message, ..cause.clone() }.or_hint("run `coppice daemon stop --force` to give that work up"))
    }

    /// Returns the branches that still run, each with the cause.
    fn stop_each(&self, force: bool, warn: &dyn Fn(String)) -> Vec<(String, Error)> {
        let mut unsaved = Vec::new();
        for branch in self.all() {
            let (name, mut guard) = (branch.name.clone(), branch.lock_interrupting());
            match guard.save_for_stop() {
                Ok(warning) => warning.into_iter().for_each(warn),
                Err(error) if force => warn(format!("{name} will come back as it was at its last step: {error:#}")),
                Err(error) => {
                    unsaved.push((name, error.into()));
                    continue;
                }
            }
            guard.set_state(State::Suspended);
        }
        unsaved
    }
}

impl Branch {
    /// Waits for its lock, even while the daemon is stopping.
    pub(super) fn lock(self: Arc<Self>) -> BranchGuard {
        let state = self.state.lock();
        BranchGuard::new(self, state)
    }

    fn lock_interrupting(self: Arc<Self>) -> BranchGuard {
        let state = self.state.lock_interrupting();
        BranchGuard::new(self, state)
    }

    /// Takes the lock of a branch that has had no client for `time`. It gives none while the branch has a forwarded port,
    /// a connection, an agent at work, or a command that is timed or followed.
    pub fn try_lock_idle(self: &Arc<Self>, time: Duration) -> Option<BranchGuard> {
        let is_idle = |state: &State| match state {
            State::Running(machine) => {
                !machine.uses_network()
                    && !machine.spawned.have_a_timeout()
                    && Arc::strong_count(&self.kept_running) == 1
                    && !machine.agent().is_some_and(|agent| agent.io().is_going())
            }
            State::Suspended => true,
        };
        let state = self.state.try_lock_unused(time, |state| self.ports.lock().is_empty() && is_idle(state))?;
        Some(BranchGuard::new(self.clone(), state))
    }
}
