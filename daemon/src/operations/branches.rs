//! Lists branches, pauses and resumes them, and ends them.

use anyhow::Result;
use coppice_machine::Caller;
use coppice_policy::Policy;
use coppice_runtime::api;
use coppice_runtime::api::{Discard, ListBranches, ListProcesses, Pause, Resume, State};
use coppice_trace::{BranchRef, Commit, Event, Objects};

use crate::branch::reason_for_pause;
use crate::daemon::Daemon;
use crate::history::revisions::{history, one_branch_or_all};

/// How far back a list looks for an agent's exit. It does that for every branch.
const MAX_STEPS_SINCE_EXIT: usize = 5;

pub fn pause(daemon: &Daemon, request: Pause, _: &dyn Caller) -> Result<api::Branch> {
    let mut guard = daemon.branches.lock(&request.branch)?;
    guard.pause()?;
    describe(daemon, &guard.head()?)
}

pub fn resume(daemon: &Daemon, request: Resume, caller: &dyn Caller) -> Result<api::Branch> {
    let orders = request.orders.into_iter().map(super::start::checked).collect::<Result<_, _>>()?;
    let mut guard = daemon.branches.lock(&request.branch)?;
    guard.resume(request.budget, !request.same_budget, orders, caller)?;
    Ok(with_exit(daemon, describe(daemon, &guard.head()?)?, MAX_STEPS_SINCE_EXIT))
}

pub fn discard(daemon: &Daemon, Discard { branch: name, force }: Discard, caller: &dyn Caller) -> Result<api::Branch> {
    let _in_use = daemon.store.in_use();
    daemon.branches.existing(&name)?;
    let mut guard = daemon.branches.lock_interrupting(&name)?;
    let described = describe_even_if_damaged(daemon, &guard.discard(force)?, caller);
    drop(guard);
    daemon.branches.forget(&name);
    described
}

pub(super) fn describe(daemon: &Daemon, head: &BranchRef) -> Result<api::Branch> {
    let (commit, branch) = (daemon.store.load::<Commit>(head.tip)?, daemon.branches.get(&head.name));
    Ok(api::Branch {
        name: head.name.clone(),
        id: head.tip,
        step: commit.step,
        complete: commit.is_complete(),
        time: commit.time,
        state: branch.public_state(head),
        project: daemon.store.load::<Policy>(commit.policy)?.project,
        has_agent: branch.has_agent(head)?,
        awaits_user: match branch.agent() {
            Some(agent) => agent.io().awaits_user(),
            None => commit.events.contains(&Event::Rested) && branch.has_agent(head)?,
        },
        exit_status: None,
        paused_because: reason_for_pause(head).cloned(),
    })
}

/// Adds how its agent has ended, if that was within so many steps.
pub(super) fn with_exit(daemon: &Daemon, mut branch: api::Branch, steps: usize) -> api::Branch {
    let commits = history(&daemon.store, branch.id).map_while(Result::ok).take(steps);
    let events = commits.take_while(|(_, commit)| commit.agent.is_none()).flat_map(|(_, commit)| commit.events);
    branch.exit_status =
        events.filter_map(|it| if let Event::AgentExited { status } = it { Some(status) } else { None }).next();
    if branch.exit_status.is_some() && branch.state == State::Running {
        branch.state = State::Exited;
    }
    branch
}

/// Describes a branch by what the index knows, if its tip can't be read.
fn describe_even_if_damaged(daemon: &Daemon, branch: &BranchRef, caller: &dyn Caller) -> Result<api::Branch> {
    describe(daemon, branch).or_else(|error| {
        let Some(coppice_trace::Error::Damaged(_) | coppice_trace::Error::Missing(_)) = error.downcast_ref() else {
            return Err(error);
        };
        caller.warn(format!("{} can't be read: {error}; `coppice verify` says more", branch.name));
        Ok(api::Branch {
            name: branch.name.clone(),
            id: branch.tip,
            step: daemon.store.refs(|refs| refs.lineage(branch.tip)).map_or(0, |tip| tip.step),
            complete: false,
            time: Default::default(),
            state: State::Stored,
            project: Default::default(),
            has_agent: false,
            awaits_user: false,
            exit_status: None,
            paused_because: None,
        })
    })
}

pub fn list_branches(
    daemon: &Daemon,
    ListBranches { name }: ListBranches,
    caller: &dyn Caller,
) -> Result<Vec<api::Branch>> {
    let branches = daemon.store.refs(|refs| match &name {
        Some(name) => refs.branch(name).map(Vec::from_iter),
        None => refs.branches(),
    })?;
    branches
        .iter()
        .map(|branch| Ok(with_exit(daemon, describe_even_if_damaged(daemon, branch, caller)?, MAX_STEPS_SINCE_EXIT)))
        .collect()
}

pub fn list_processes(daemon: &Daemon, request: ListProcesses, caller: &dyn Caller) -> Result<Vec<api::Process>> {
    request.branch.iter().try_for_each(|name| daemon.branches.awake(name, caller).map(drop))?;
    let (branches, mut processes) = (one_branch_or_all(&daemon.store, request.branch.as_deref())?, Vec::new());
    for branch in branches {
        if branch.is_paused && request.branch.is_some() {
            caller.warn(format!("{0} is paused; `coppice show {0}` lists the processes of its last step", branch.name));
        }
        let init = daemon.branches.get(&branch.name).machine().map(|machine| machine.init_pid);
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
