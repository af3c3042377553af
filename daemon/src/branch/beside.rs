//! Work in a running branch that waits for no `exec`: spawned commands, and a client's own reads and edits of files.
//!
//! It must not overlap a capture. So it either has the branch's lock, or makes the `exec` that has the lock wait for it
//! before that takes its step.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use coppice_machine::{Caller, MachineHandle, Nobody, SpawnedContext, Supervisor};
use coppice_policy::Policy;
use coppice_runtime::api::Step;
use coppice_trace::effect::EffectKind;
use coppice_trace::{Event, LogFailure, Objects};

use super::{Branch, BranchGuard, Branches, Trigger};
use crate::history::revisions;
use crate::history::spawned::Past;

/// How often to try again while the branch waits for a verdict.
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// A running branch, of which no capture is under way.
pub struct Beside<'a> {
    pub branch: &'a Branch,
    pub machine: MachineHandle,
    /// None while an `exec` runs.
    guard: Option<&'a mut BranchGuard>,
}

/// Keeps a branch from being suspended for idleness.
pub struct KeepRunning(#[expect(dead_code, reason = "only its count matters")] Arc<()>);

impl Beside<'_> {
    pub fn record(&self, event: Event) {
        self.branch.log.record_and_publish(event);
    }

    /// Whether [`Beside::step`] takes one.
    pub fn can_step(&self) -> bool {
        self.guard.is_some()
    }

    /// Takes a step, unless the `exec` that is running will.
    pub fn step(&mut self, warn: &dyn Fn(String)) -> Result<Option<Step>> {
        self.guard.as_mut().map(|guard| guard.commit_step(Trigger::Beside, warn)).transpose()
    }

    pub fn past_of(&self, id: &str, only_exit: bool) -> Result<Past> {
        self.branch.past_of(id, only_exit)
    }
}

impl BranchGuard {
    /// Like [`Branches::beside`], for a caller that holds the lock already. The branch must be running.
    pub fn beside<T>(&mut self, work: impl FnOnce(Beside) -> Result<T>) -> Result<T> {
        let (branch, machine) = (self.branch.clone(), self.machine()?.handle());
        work(Beside { branch: &branch, machine, guard: Some(self) })
    }

    pub(super) fn spawned_context(&self) -> SpawnedContext {
        let branch = Arc::downgrade(&self.branch);
        let on_exit = move |id: &str| {
            let stepped = branch.upgrade().map(|branch| branch.step_of_exit(id, &Nobody::default()));
            stepped.transpose().or_warn("take the step of a command's exit");
        };
        SpawnedContext {
            log: self.branch.log.clone(),
            followers: self.branch.followers.clone(),
            on_exit: Arc::new(on_exit),
        }
    }
}

impl Branches {
    /// Wakes the branch unless it is paused, and does some short work in it.
    pub fn beside<T>(&self, name: &str, caller: &dyn Caller, work: impl FnOnce(Beside) -> Result<T>) -> Result<T> {
        let branch = self.existing(name)?;
        loop {
            if let Some(mut guard) = self.lock_unless_busy(name)? {
                guard.wake(caller)?;
                return guard.beside(work);
            }
            let is_running = branch.is_running_exec.read();
            if let Some(machine) = branch.machine().filter(|_| *is_running) {
                return work(Beside { branch: &branch, machine, guard: None });
            }
            drop(is_running);
            ensure!(!caller.hung_up().is_set(), "the client left while it waited for its turn");
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    /// Has a branch show the host's files as they are now, as it does for an `exec`, unless it is busy.
    pub fn look_at_the_host_afresh(&self, name: &str) -> Result<()> {
        let Some(mut guard) = self.lock_unless_busy(name)? else { return Ok(()) };
        if guard.agent().is_none() {
            guard.suspend_if_outdated()?;
        }
        guard.alive().map_or(Ok(()), |machine| machine.look_at_the_host_afresh())
    }
}

impl Branch {
    pub fn keep_running(&self) -> KeepRunning {
        KeepRunning(self.kept_running.clone())
    }

    /// Keeps those of the caller's keys that the branch lacks, for its hooks.
    pub(super) fn add_keys_of(&self, caller: &dyn Caller) {
        let mut keys = self.keys.lock();
        *keys = keys.or(&caller.keys());
    }

    /// The supervisor for the branch's present policy. Its hooks get the caller's keys too.
    pub fn supervisor_for(&self, caller: &dyn Caller) -> Result<Supervisor> {
        let store = &self.shared.store;
        let stored = || anyhow::Ok(store.load::<Policy>(revisions::branch(store, &self.name)?.policy)?.into());
        self.add_keys_of(caller);
        Ok(self.supervisor(self.machine().map_or_else(stored, |machine| Ok(machine.policy))?))
    }

    pub fn past_of(&self, id: &str, only_exit: bool) -> Result<Past> {
        let (store, _in_use) = (&self.shared.store, self.shared.store.in_use());
        Past::of(store, &revisions::branch(store, &self.name)?, self.log.pending(), id, only_exit)
    }

    /// The step that has a command's exit, which is taken now if there is none. Commands that end together share one.
    ///
    /// None if that is left to an `exec` that is running, or if the branch has been put back meanwhile. Under a review it
    /// waits for that `exec`, since the verdict may undo the command.
    pub fn step_of_exit(self: &Arc<Self>, id: &str, caller: &dyn Caller) -> Result<Option<Step>> {
        let mut guard = loop {
            if let Some(state) = self.state.lock_unless_busy() {
                break BranchGuard::new(self.clone(), state);
            }
            let is_left_to_exec =
                *self.is_running_exec.read() && !self.supervisor_for(caller)?.attends_to(EffectKind::Step);
            if is_left_to_exec || caller.hung_up().is_set() {
                return Ok(None);
            }
            std::thread::sleep(RETRY_INTERVAL);
        };
        let Some(head) = self.shared.store.refs(|refs| refs.branch(&self.name))? else { return Ok(None) };
        let is_its_exit = |event: &Event| matches!(event, Event::Exited(exited) if exited.id == id);
        if !head.pending.iter().chain(&self.log.pending()).any(is_its_exit) {
            return Ok(self.past_of(id, true)?.step);
        }
        if guard.alive().is_none() || self.shared.lifecycle.is_stopping() {
            return Ok(None);
        }
        guard.commit_step(Trigger::Beside, &drop).map(Some)
    }
}
