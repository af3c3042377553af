//! Forks branches, lists them and ends them.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, bail};
use coppice_sandbox::Policy;
use coppice_trace::{Branch, Commit, Event, Id, Objects};
use parking_lot::Mutex;

use super::present::Source;
use super::saves::moved_to;
use crate::Error;
use crate::api::{self, Discard, Fork, ListBranches, ListProcesses, State};
use crate::live::{Live, Origin};
use crate::runtime::{Caller, Glance, Runtime, STACK_BYTES, progress};

const MAX_FORKS_AT_ONCE: u32 = 4096;

impl Runtime {
    pub fn fork(&self, request: Fork, caller: &dyn Caller) -> Result<Vec<api::Branch>> {
        let names = match request.count {
            None => vec![request.name.clone()],
            Some(count @ 1..=MAX_FORKS_AT_ONCE) => {
                (1..=count).map(|number| format!("{}-{number}", request.name)).collect()
            }
            Some(count) => bail!(Error::invalid(format!(
                "cannot make {count} forks: the number must be from 1 to {MAX_FORKS_AT_ONCE}"
            ))),
        };
        let Source { id, commit, is_files_only } = self.source_at(&request.rev, caller)?;
        let (action, files_only) = (format!("fork {}", request.rev), request.files_only || is_files_only);
        self.check_restorable(&action, id, &commit, files_only)?;
        let orders = self.orders_for((&request.rev, id, &commit), files_only, (request.orders, request.same_budget))?;

        let (policy, handlers) = (
            self.fork_policy(&request.rev, (id, &commit), request.permissions, caller)?,
            self.handlers_at(&request.rev, &commit)?,
        );
        let mut turns = names.iter().map(|name| self.turn_of_new(name)).collect::<Result<Vec<_>>>()?;

        let origin = Origin { id, commit: &commit, policy, files_only, reseed: request.reseed };
        if !request.paused {
            self.check_upstream_is_known(&request.rev, origin, &orders)?;
        }
        let started = self
            .check_permitted(origin)
            .and_then(|()| if request.paused { Ok(Vec::new()) } else { self.start_many(names.len(), origin, caller) });
        let started = started.map_err(|error| cannot(&action, error, &commit, files_only))?;
        let news = origin.events(Event::Forked { from: id, files_only, reseed: request.reseed });
        let mut each =
            moved_to(&Branch::new(String::new(), id, policy, self.journal.end()), id, &commit, self.is_pulled(id)?);
        each.pending.extend(news.clone());
        (each.is_paused, each.orders) = (request.paused, orders);
        let branches: Vec<_> = names.into_iter().map(|name| Branch { name, ..each.clone() }).collect();
        // A fork holds nothing of its own until its first step, which makes this durable too.
        self.store
            .update_refs_lazily(|refs| branches.iter().try_for_each(|branch| refs.add_branch(branch, &handlers)))?;
        branches.iter().for_each(|branch| self.journal.publish(&branch.name, news.clone()));
        turns.iter().for_each(|turn| turn.slot.glance.lock().keys = caller.keys());
        for ((turn, branch), live) in turns.iter_mut().zip(&branches).zip(started) {
            self.install(turn, branch, live, caller)?;
        }
        self.warm.note_use(origin);
        branches.iter().map(|branch| self.describe(branch)).collect()
    }

    fn start_many(&self, count: usize, origin: Origin, caller: &dyn Caller) -> Result<Vec<Live>> {
        let (started, claimed) = (Mutex::new((Vec::new(), progress(caller, "forking"))), AtomicUsize::new(0));
        let work = || {
            while claimed.fetch_add(1, Ordering::Relaxed) < count {
                let live =
                    Live::start(self, origin, caller).inspect_err(|_| claimed.store(count, Ordering::Relaxed))?;
                let (started, progress) = &mut *started.lock();
                started.push(live);
                progress(started.len() as u64, Some(count as u64));
            }
            anyhow::Ok(())
        };
        let workers = if count == 1 { 1 } else { count.min(2 * std::thread::available_parallelism()?.get()) };
        std::thread::scope(|scope| {
            let spawn = |_| std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
            let helpers = (1..workers).map(spawn).collect::<Result<Vec<_>, _>>()?;
            let own = work();
            helpers
                .into_iter()
                .try_for_each(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .and(own)
        })?;
        Ok(started.into_inner().0)
    }

    pub(super) fn check_permitted(&self, origin: Origin) -> Result<()> {
        if origin.files_only { Ok(()) } else { self.check_nothing_hidden_is_held(origin.commit, origin.policy) }
    }

    pub(super) fn check_restorable(&self, action: &str, id: Id, commit: &Commit, files_only: bool) -> Result<()> {
        let Some(gap) = commit.gaps.first().filter(|_| !files_only) else { return Ok(()) };
        let is_complete = |id| self.store.load::<Commit>(id).is_ok_and(|commit| commit.is_complete());
        let earlier = self.store.refs(|refs| refs.ancestor(id, |commit| is_complete(commit.id)))?;
        let earlier =
            earlier.map(|commit| format!("use the last complete step, @{}, or ", commit.step)).unwrap_or_default();
        bail!(Error::conflict(format!("cannot {action}: {gap}")).hint(format!("{earlier}pass --files-only")))
    }

    pub fn discard(&self, request: Discard, caller: &dyn Caller) -> Result<api::Branch> {
        let name = self.branch(&request.branch)?.name;
        let mut turn = self.urgent_turn(&name)?;
        let (branch, abandoned) = self.save_before(&format!("discard {name}"), &mut turn, &name, request.force)?;
        // First, since on a full disk it is the sandbox's space that lets the ref be deleted.
        turn.replace(None);
        *turn.slot.glance.lock() = Glance::default();
        let (handlers, left) = (self.store.refs(|refs| refs.handlers(&name))?, Branch { tip: abandoned, ..branch });
        self.with_room(|| self.store.update_refs(|refs| refs.abandon(&left).and_then(|()| refs.delete_branch(&name))))?;
        handlers.iter().try_for_each(|handler| self.dismiss_if_unused(&handler.name))?;
        turn.slot.announced.lock().clear();
        self.journal.publish(&name, [Event::Discarded]);
        let described = self.describe_even_if_damaged(&left, caller);
        drop(turn);
        self.forget_slot(&name);
        described
    }

    /// With what the index knows, if its tip can't be read.
    fn describe_even_if_damaged(&self, branch: &Branch, caller: &dyn Caller) -> Result<api::Branch> {
        self.describe(branch).or_else(|error| {
            let Some(coppice_trace::Error::Damaged(_) | coppice_trace::Error::Missing(_)) = error.downcast_ref() else {
                return Err(error);
            };
            caller.warn(format!("{} can't be read: {error}; `coppice verify` says more", branch.name));
            Ok(api::Branch {
                name: branch.name.clone(),
                id: branch.tip,
                step: self.store.refs(|refs| refs.lineage(branch.tip)).map_or(0, |tip| tip.step),
                complete: false,
                time: Default::default(),
                state: State::Stored,
                project: Default::default(),
                has_agent: false,
                paused_because: None,
            })
        })
    }

    pub(super) fn describe(&self, branch: &Branch) -> Result<api::Branch> {
        let commit: Commit = self.store.load(branch.tip)?;
        let slot = self.slot(&branch.name);
        let state = match &*slot.glance.lock() {
            _ if branch.is_paused => State::Paused,
            glance if glance.interrupt.is_some() => State::Busy,
            glance if glance.init.is_some() => State::Running,
            _ => State::Stored,
        };
        let project = self.store.load::<Policy>(commit.policy)?.project;
        Ok(api::Branch {
            name: branch.name.clone(),
            id: branch.tip,
            step: commit.step,
            complete: commit.is_complete(),
            time: commit.time,
            state,
            project,
            has_agent: self.has_agent(branch)?,
            paused_because: match branch.pending.last() {
                Some(Event::Paused { reason }) => Some(reason.clone()),
                _ => None,
            },
        })
    }

    pub fn list_branches(&self, ListBranches { name }: ListBranches, caller: &dyn Caller) -> Result<Vec<api::Branch>> {
        let branches = self.store.refs(|refs| match &name {
            Some(name) => refs.branch(name).map(Vec::from_iter),
            None => refs.branches(),
        })?;
        branches.iter().map(|branch| self.describe_even_if_damaged(branch, caller)).collect()
    }

    pub fn list_processes(&self, request: ListProcesses, caller: &dyn Caller) -> Result<Vec<api::Process>> {
        request.branch.iter().try_for_each(|name| self.running_slot(name, caller).map(drop))?;
        let (branches, mut processes) = (self.one_branch_or_all(request.branch.as_deref())?, Vec::new());
        for branch in branches {
            if branch.is_paused && request.branch.is_some() {
                caller.warn(format!(
                    "{0} is paused; `coppice show {0}` lists the processes of its last step",
                    branch.name
                ));
            }
            let init = self.slot(&branch.name).glance.lock().init;
            let mut running = init.map(coppice_checkpoint::running).unwrap_or_default();
            running.sort_by_key(|process| process.pid);
            processes.extend(running.into_iter().map(|process| api::Process {
                branch: branch.name.clone(),
                pid: process.pid,
                parent: process.parent,
                host_pid: process.host_pid,
                state: process.state,
                threads: process.threads,
                resident_bytes: process.resident_bytes,
                command: process.command,
            }));
        }
        Ok(processes)
    }
}

pub(super) fn cannot(action: &str, error: anyhow::Error, commit: &Commit, files_only: bool) -> Error {
    let error = Error::from(error.context(format!("cannot {action}")));
    let fallback = (commit.processes.is_some() && !files_only)
        .then(|| "--files-only starts from the step's files alone".to_owned());
    Error { hint: error.hint.clone().or(fallback), ..error }
}
