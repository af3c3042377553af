//! Lets a branch do more. Only a client of the daemon's socket can ask for this, and no branch reaches that.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coppice_machine::{Caller, proxy_env};
use coppice_policy::{Grants, Policy};
use coppice_protocols::upstream::Upstreams;
use coppice_runtime::Error;
use coppice_runtime::api::Allow;
use coppice_trace::Objects;

use crate::daemon::Daemon;
use crate::history::revisions;
use crate::permissions::grants_for;

/// How soon to look again at a branch that is waiting for a verdict.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub fn allow(daemon: &Daemon, request: Allow, caller: &dyn Caller) -> Result<Grants> {
    let (name, store, replaces_hosts) = (request.branch.clone(), &daemon.store, request.replaces_hosts);
    let (branch, head) = (daemon.branches.existing(&name)?, revisions::branch(store, &name)?);
    let (has_agent, keys) = (branch.has_agent(&head)?, Upstreams::default().keys_among(&caller.keys()));
    if let Some((name, _)) = request.env.iter().find(|(_, value)| has_agent && keys.appear_in(value.bytes())) {
        let error = Error::invalid(format!("--env {name} would put your key into the sandbox and the store"));
        bail!(error.hint("leave it out: the agent has a placeholder, and the gateway adds the key"));
    }
    let policy: Policy = store.load(head.policy)?;
    let policy = if replaces_hosts { policy.without_hosts() } else { policy };
    let mut grants = grants_for(store, &policy, request, caller)?;
    if has_agent {
        let exempt = proxy_env::exemption_for_gateway(&grants.env).map(|(name, hosts)| (name.clone(), hosts.into()));
        grants.env.extend(Vec::from_iter(exempt));
    }
    loop {
        if let Some(mut guard) = daemon.branches.lock_unless_busy(&name)? {
            return guard.allow(&grants, replaces_hosts, caller).map(|()| grants);
        }
        // A new machine would cut that command off, so a path waits for its step.
        if !grants.has_paths() && !replaces_hosts && branch.allow_during_command(&grants) {
            return Ok(grants);
        }
        ensure!(!caller.hung_up().is_set(), "the client left while it waited for its turn");
        std::thread::sleep(POLL_INTERVAL);
    }
}
