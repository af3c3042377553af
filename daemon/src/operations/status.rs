//! Describes the daemon, and stops it.

use anyhow::Result;
use coppice_machine::{Caller, cgroups};
use coppice_runtime::api;
use coppice_trace::LogFailure;

use crate::daemon::Daemon;

const UPKEEP_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);

pub fn status(daemon: &Daemon, _: api::Status, _: &dyn Caller) -> Result<api::Daemon> {
    Ok(api::Daemon {
        pid: std::process::id(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        store: daemon.store.folder().into(),
        started: daemon.started,
        running_branches: daemon.branches.all().iter().filter(|branch| branch.machine().is_some()).count(),
        cgroups: cgroups(),
        lack_of_users: coppice_sandbox::lack_of_other_users().map(str::to_owned),
    })
}

/// Saves every branch and closes the store, so that the process can end. Unless it is forced, it fails rather than lose work.
pub fn shut_down(daemon: &Daemon, force: bool, warn: &dyn Fn(String)) -> Result<()> {
    daemon.branches.stop(force, warn)?;
    // The upkeep ends at its next chance. A user's `gc` may take long, and is safe to cut short.
    let _idle = daemon.collecting.try_lock_for(UPKEEP_TIMEOUT);
    daemon.engine.answers.finish();
    daemon.engine.pool.close();
    daemon.store.checkpoint().or_warn("fold the index's log into it");
    daemon.engine.finish();
    std::fs::remove_file(daemon.home.socket()).or_debug("remove the socket");
    Ok(())
}
