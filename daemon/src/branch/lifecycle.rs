//! Makes and ends branches, suspends them to the store, and wakes them. No clock of theirs runs in between.

use std::ops::{Deref, DerefMut};

use anyhow::{Context, Result, bail};
use coppice_gateway::LOGIN_EXPIRED;
use coppice_machine::{Caller, Machine, Need, StartPoint};
use coppice_runtime::Error;
use coppice_trace::model::{Budget, Order};
use coppice_trace::{BranchRef, Commit, Event, Handler, Id, LogFailure, Objects, Writer};

use super::refs::{StartOptions, check_not_paused, last_start, moved_to, options_of_start, reason_for_pause};
use super::save::{Incomplete, Purpose};
use super::{BranchGuard, Branches, Shared, State};
use crate::doctor::blame_the_host;
use crate::history::policies;
use crate::merge;

/// The error for a run whose login has expired. `renewal` is what the user has to do on the host.
pub fn login_expired(name: &str, renewal: &str) -> Error {
    Error::conflict(format!("{name} {LOGIN_EXPIRED}, and is paused"))
        .hint(format!("to renew it, {renewal}. Then `coppice attach {name}` or `coppice resume {name}` lets it go on"))
}

impl Shared {
    pub(super) fn start_machine(&self, from: StartPoint, caller: &dyn Caller) -> Result<Machine> {
        self.restore_machine(from, false, caller)
    }

    fn restore_machine(&self, from: StartPoint, keeps_still: bool, caller: &dyn Caller) -> Result<Machine> {
        policies::check_permitted(&self.store, from)?;
        let is_understood = |error: &anyhow::Error| error.is::<Error>() || error.is::<coppice_trace::Error>();
        Machine::start(&self.engine, from, keeps_still, caller)
            .map_err(|error| if is_understood(&error) { error } else { blame_the_host(error) })
    }
}

impl Branches {
    /// Starts a machine for a fork or a rollback. Until a branch has it, it has no network and its agent waits.
    pub fn start_machine(&self, from: StartPoint, caller: &dyn Caller) -> Result<Machine> {
        self.shared.start_machine(from, caller)
    }

    /// Makes a branch of each free name, from one commit. Each gets one of `machines`, for as long as those last.
    pub fn fork(
        &self,
        guards: &mut [BranchGuard],
        Forking { from, is_paused, orders, handlers }: Forking,
        machines: Vec<Machine>,
        caller: &dyn Caller,
    ) -> Result<Vec<BranchRef>> {
        let Shared { store, journal, .. } = &*self.shared;
        let StartPoint { id, commit, policy, files_only, reseed } = from;
        let news = policies::start_events(store, from, Event::Forked { from: id, files_only, reseed })?;
        let mut each =
            moved_to(&BranchRef::new(String::new(), id, policy, journal.end()), id, commit, store.is_pulled(id)?);
        each.pending.extend(news.clone());
        (each.is_paused, each.orders) = (is_paused, orders);
        let heads = Vec::from_iter(guards.iter().map(|it| BranchRef { name: it.branch.name.clone(), ..each.clone() }));
        // A fork holds nothing of its own until its first step, which makes this durable too.
        store.update_refs_lazily(|refs| heads.iter().try_for_each(|head| refs.add_branch(head, handlers)))?;
        for guard in &*guards {
            guard.branch.publish(news.clone());
            guard.take_keys_of(caller);
        }
        for ((guard, head), machine) in guards.iter_mut().zip(&heads).zip(machines) {
            guard.install(head, machine, caller)?;
        }
        Ok(heads)
    }
}

/// What the forks of one request have in common.
pub struct Forking<'a> {
    pub from: StartPoint<'a>,
    pub is_paused: bool,
    pub orders: Vec<Order>,
    pub handlers: &'a [Handler],
}

/// A branch that is running for some work, though it may be paused. A paused one is suspended again when this is dropped.
pub struct Awake<'a> {
    guard: &'a mut BranchGuard,
    was_paused: bool,
}

impl Deref for Awake<'_> {
    type Target = BranchGuard;

    fn deref(&self) -> &BranchGuard {
        self.guard
    }
}

impl DerefMut for Awake<'_> {
    fn deref_mut(&mut self) -> &mut BranchGuard {
        self.guard
    }
}

impl Drop for Awake<'_> {
    fn drop(&mut self) {
        if self.guard.running().is_some_and(|machine| !machine.is_released()) {
            self.guard.end_machine();
        } else if self.was_paused {
            // One that can't be captured stays in memory, where its agent's requests wait.
            self.guard.suspend().or_warn("suspend a paused branch again");
        }
    }
}

impl BranchGuard {
    /// Makes a branch of a free name, with `commit` as its first step. There is none unless its machine starts, confined.
    pub fn create(
        &mut self,
        mut writer: Writer,
        commit: &Commit,
        handlers: &[Handler],
        orders: Vec<Order>,
        caller: &dyn Caller,
    ) -> Result<Id> {
        let shared = self.branch.shared.clone();
        let id = writer.save(commit)?;
        // The ref makes it durable.
        writer.commit_lazily(|refs| refs.add_commit(id, commit)).context("cannot store the project")?;
        let machine = shared.start_machine(StartPoint::at(id, commit), caller);
        let machine = machine.with_context(|| format!("cannot start {}", commit.branch))?;
        let head =
            BranchRef { orders, ..BranchRef::new(commit.branch.clone(), id, commit.policy, shared.journal.end()) };
        shared.store.update_refs(|refs| refs.add_branch(&head, handlers))?;
        self.branch.log.publish_commit(&head.pending, Some(id), commit);
        let installed = self.install(&head, machine, caller).with_context(|| format!("cannot start {}", commit.branch));
        installed.inspect_err(|_| self.discard(true).or_warn("discard a branch that didn't start")).map(|()| id)
    }

    /// Makes a new machine the branch's, and sets it going if it is released. `head` is the branch's ref, which the store has
    /// already.
    pub(super) fn install(&mut self, head: &BranchRef, machine: Machine, caller: &dyn Caller) -> Result<()> {
        if head.pending.iter().any(|event| matches!(event, Event::Narrowed { .. })) {
            merge::hide_from_git(&self.branch.shared.store, &machine, head.tip, caller)?;
        }
        let is_released = machine.is_released();
        self.set_state(State::Running(machine.into()));
        tracing::debug!(branch = self.branch.name, from = ?head.latest(), "started a machine");
        if is_released { self.set_going(head, caller) } else { Ok(()) }
    }

    /// Lets go of the processes that [`BranchGuard::keep_awake_for_edit`] has kept still, if any.
    pub(super) fn release(&mut self, caller: &dyn Caller) -> Result<()> {
        if self.machine()?.is_released() {
            return Ok(());
        }
        let released = self.machine_mut()?.release();
        released.inspect_err(|_| self.end_machine())?;
        self.set_going(&self.head()?, caller)
    }

    /// Opens the machine's network, and sets its agent going unless the branch is paused.
    fn set_going(&mut self, head: &BranchRef, caller: &dyn Caller) -> Result<()> {
        let (branch, supervisor) = (self.branch.clone(), self.supervisor()?);
        self.machine_mut()?.open_network(&supervisor, &branch.log);
        self.machine()?.spawned.set_going(self.spawned_context());
        self.machine_mut()?.run_services(caller, &branch.log).inspect_err(|_| self.end_machine())?;
        let Some(agent) = self.agent() else { return Ok(()) };
        if last_start(head).is_some_and(|(id, _)| id == head.latest()) {
            agent.io().gateway.begin_fork();
        }
        for order in &head.orders {
            branch.log.record(Event::Steered(order.clone()));
            agent.io().gateway.order(order.clone());
        }
        if !head.is_paused {
            self.release_agent(caller);
        }
        branch.start_pump(agent, supervisor).inspect_err(|_| self.end_machine())
    }

    /// Ends its machine without saving anything.
    pub fn end_machine(&mut self) {
        self.set_state(State::Suspended);
    }

    /// Has the branch running. A paused one is refused.
    pub fn wake(&mut self, caller: &dyn Caller) -> Result<()> {
        check_not_paused(&self.head()?)?;
        self.ensure_running(caller)
    }

    /// Has the branch running for as long as what this returns is kept, even if it is paused.
    pub fn keep_awake(&mut self, caller: &dyn Caller) -> Result<Awake<'_>> {
        self.ensure_running(caller)?;
        Ok(Awake { was_paused: self.head()?.is_paused, guard: self })
    }

    /// Like [`BranchGuard::keep_awake`], but the processes of a paused branch stand still until [`BranchGuard::edit`] has
    /// written. Otherwise one could read a file just before it is replaced.
    pub fn keep_awake_for_edit(&mut self, caller: &dyn Caller) -> Result<Awake<'_>> {
        let was_paused = self.head()?.is_paused;
        self.ensure_machine(was_paused, caller)?;
        Ok(Awake { was_paused, guard: self })
    }

    /// Starts a machine from the branch's latest commit, unless it has one. A paused agent's requests then wait.
    pub fn ensure_running(&mut self, caller: &dyn Caller) -> Result<()> {
        self.ensure_machine(false, caller)
    }

    fn ensure_machine(&mut self, keeps_still: bool, caller: &dyn Caller) -> Result<()> {
        let branch = self.branch.clone();
        let (name, store) = (&branch.name, &branch.shared.store);
        if self.alive().is_none() {
            let _in_use = store.in_use();
            if self.running().is_some() {
                tracing::warn!(branch = name, "its machine was killed from outside");
                caller.warn(format!("{name} was killed from outside, and is back at its last step"));
            }
            self.end_machine();
            let head = self.head()?;
            let commit: Commit = store.load(head.latest())?;
            let StartOptions { files_only, reseed } = options_of_start(&head);
            let from = StartPoint { id: head.latest(), commit: &commit, policy: head.policy, files_only, reseed };
            let machine = branch.shared.restore_machine(from, keeps_still, caller).map_err(|error| {
                let error = Error::from(error.context(format!("cannot bring {name} back")));
                let hint = format!("to go on without its processes, run `coppice rollback {name} {name} --files-only`");
                Error { hint: error.hint.clone().or(Some(hint)), ..error }
            })?;
            self.install(&head, machine, caller)?;
            if let Some(gap) = commit.gaps.first().filter(|_| !files_only) {
                caller.warn(format!("{name} is back with its files but none of its processes: {gap}"));
                branch.log.record(Event::ProcessesLost { reason: gap.to_string() });
            }
        }
        self.machine()?.layers.check_intact().with_context(|| format!("cannot use {name}"))
    }

    /// Saves the branch whole and ends its machine, or else fails and leaves it running.
    pub fn suspend(&mut self) -> Result<()> {
        self.suspend_as(&self.head()?)
    }

    /// Like [`BranchGuard::suspend`], with `head` stored in the same transaction.
    fn suspend_as(&mut self, head: &BranchRef) -> Result<()> {
        if self.alive().is_none() {
            self.set_head(head)?;
        } else if let Err(error) = self.save(head, Purpose::Suspend) {
            let gap: Incomplete = error.downcast()?;
            bail!(Error::conflict(gap.to_string()).hint("it is still running; end that process and try again"));
        }
        self.end_machine();
        tracing::debug!(branch = head.name, "suspended");
        Ok(())
    }

    /// Suspends an idle branch, unless it waits for a timer, which would stand still in the store. Only a save can tell that.
    pub fn suspend_unless_timed(&mut self) -> Result<()> {
        let head = self.head()?;
        if self.alive().is_none() || head.is_paused {
            return self.suspend_as(&head);
        }
        self.save(&head, Purpose::CatchUp)?;
        if !self.machine()?.recorder.lock().has_timer() {
            self.end_machine();
        }
        Ok(())
    }

    /// Suspends the branch if its machine shows the host's files as they no longer are, so that it wakes in a new one.
    /// Returns whether it did.
    pub(super) fn suspend_if_outdated(&mut self) -> Result<bool> {
        let Some(machine) = self.running() else { return Ok(false) };
        if !machine.should_restart(&self.branch.shared.store)? {
            return Ok(false);
        }
        Ok(self.suspend().inspect_err(|error| tracing::debug!("cannot restart an outdated machine: {error:#}")).is_ok())
    }

    pub fn pause(&mut self) -> Result<()> {
        let head = BranchRef { is_paused: true, ..self.head()? };
        self.suspend_as(&head).with_context(|| format!("cannot pause {}", head.name))
    }

    /// Lets a paused branch go on. Its agent gets `budget` if that has a limit, or if its own is spent and may be renewed.
    pub fn resume(
        &mut self,
        budget: Budget,
        may_renew: bool,
        mut orders: Vec<Order>,
        caller: &dyn Caller,
    ) -> Result<()> {
        let mut head = self.head()?;
        let has_limits = budget != Budget::default();
        if has_limits || !orders.is_empty() {
            self.branch.check_agent(&head)?;
        }
        self.ensure_running(caller)?;
        if let Some(renewal) = self.agent().and_then(|agent| agent.io().gateway.renewal_of_login()) {
            if head.is_paused {
                self.suspend().or_warn("suspend a paused branch again");
            }
            bail!(login_expired(&head.name, &renewal));
        }
        let is_spent = self.agent().is_some_and(|agent| agent.io().gateway.is_budget_spent());
        orders.extend((has_limits || is_spent && may_renew).then_some(Order::Budget(budget)));
        let news = reason_for_pause(&head).map(|_| Event::Resumed);
        head.pending.extend(news.clone());
        let was_paused = std::mem::replace(&mut head.is_paused, false);
        if let Err(error) = self.steer_as(head, orders) {
            if was_paused {
                self.end_machine();
            }
            return Err(error);
        }
        self.branch.publish(news);
        self.release_agent(caller);
        // An agent that exited while the disk was full has its last step yet to be stored.
        if self.agent().is_some_and(|agent| matches!(agent.io().need(), Some(Need::LastStep))) {
            self.serve(Need::LastStep)?;
        }
        Ok(())
    }

    /// Starts the branch again under a policy that allows less.
    pub fn narrow(&mut self, policy: Id, caller: &dyn Caller) -> Result<()> {
        if let Err(error) = self.suspend() {
            caller.warn(format!("{} is back at its last step, to narrow its permissions: {error:#}", self.branch.name));
            self.end_machine();
        }
        let mut head = BranchRef { policy, ..self.head()? };
        head.pending.push(Event::Narrowed { policy });
        self.set_head(&head)?;
        self.branch.publish([Event::Narrowed { policy }]);
        self.ensure_running(caller)
    }

    /// Saves the branch unless that is forced, and deletes it. Returns its ref, at the commit that brings it back.
    pub fn discard(&mut self, force: bool) -> Result<BranchRef> {
        let branch = self.branch.clone();
        let (name, Shared { store, reserve, supervision, .. }) = (&branch.name, &*branch.shared);
        let abandoned = self.save_before(&format!("discard {name}"), force)?;
        let left = BranchRef { tip: abandoned, ..self.head()? };
        // First, since on a full disk it is the machine's space that lets the ref be deleted.
        self.end_machine();
        branch.ports.lock().clear();
        (*branch.keys.lock(), *branch.agents_keys.lock(), *branch.reported_hosts.lock()) = Default::default();
        let handlers = store.refs(|refs| refs.handlers(name))?;
        reserve.spend_on(|| store.update_refs(|refs| refs.abandon(&left).and_then(|()| refs.delete_branch(name))))?;
        handlers.iter().try_for_each(|handler| supervision.handlers.dismiss_if_unused(store, &handler.name))?;
        branch.log.take_published();
        branch.publish([Event::Discarded]);
        Ok(left)
    }
}
