//! Connects and releases handlers: clients that decide about a branch's effects.

use anyhow::{Result, bail};
use coppice_machine::Caller;
use coppice_runtime::Error;
use coppice_runtime::api::{Handle, Release};
use coppice_trace::Handler;

use crate::daemon::Daemon;
use crate::history::revisions::{branch, check_free, check_name};

pub fn handle(daemon: &Daemon, request: Handle, caller: &dyn Caller) -> Result<()> {
    let Handle { name, branches, effects, timeout_ms, upcoming } = request;
    let store = &*daemon.store;
    check_name(&name, "a handler's name")?;
    if effects.is_empty() || timeout_ms == Some(0) {
        bail!(Error::invalid("a handler needs at least one kind of effect, and a timeout above 0"));
    }
    for name in &branches {
        if upcoming { check_free(store, name) } else { branch(store, name).map(drop) }?;
    }
    if branches.is_empty() && !store.refs(|refs| refs.has_handler(&name))? {
        bail!(Error::invalid(format!("the handler {name} is new, so it needs a branch")));
    }
    let connected =
        daemon.supervision.handlers.connect(store, Handler { name, effects }, &branches, timeout_ms, caller)?;
    // `is_dismissed` waits a moment, so this doesn't spin.
    while !connected.is_dismissed() && !caller.hung_up().is_set() {
        if daemon.branches.have_stopped() {
            bail!(Error::failed("the daemon has stopped").hint("connect again under the same name"));
        }
    }
    Ok(())
}

pub fn release(daemon: &Daemon, Release { name }: Release, _: &dyn Caller) -> Result<Vec<String>> {
    let mut branches = Vec::new();
    daemon.store.update_refs(|refs| refs.remove_handler(&name).map(|found| branches = found))?;
    if !daemon.supervision.handlers.disconnect(&name) && branches.is_empty() {
        bail!(
            Error::not_found(format!("there is no handler {name:?}")).hint("`coppice policy BRANCH` lists a branch's")
        );
    }
    Ok(branches)
}
