//! Widens a branch's policy, at its owner's word. Nothing else does.

use anyhow::{Context, Result};
use coppice_machine::Caller;
use coppice_policy::{Grants, Policy};
use coppice_trace::Objects;

use super::{Branch, BranchGuard};
use crate::history::policies::{allowed_event, keep};

impl Branch {
    /// For a branch whose command is running, and may be waiting for just these hosts. They are open at once, and all is
    /// recorded before that command's step. Returns false if no command is running.
    pub fn allow_during_command(&self, grants: &Grants) -> bool {
        let mut status = self.status.lock();
        let Some(machine) = status.machine.as_ref().filter(|_| !status.commands.is_empty()) else { return false };
        machine.hosts.add(&grants.hosts);
        status.grants.push(grants.clone());
        true
    }
}

impl BranchGuard {
    /// Adds to the branch's policy, and records that. Its processes run on.
    pub fn allow(&mut self, grants: &Grants, replaces_hosts: bool, caller: &dyn Caller) -> Result<()> {
        let branch = self.branch.clone();
        let store = &*branch.shared.store;
        let _in_use = store.in_use();
        let policy: Policy = store.load(self.head()?.policy)?;
        let policy = if replaces_hosts { policy.without_hosts() } else { policy };
        let new = grants.since(&policy.granted);
        if new.is_empty() && !replaces_hosts {
            return Ok(());
        }
        // A path is a mount, which only a new machine can have.
        let restarts = new.has_paths() && self.alive().is_some();
        if restarts {
            self.suspend().with_context(|| format!("cannot show {} another path", branch.name))?;
        }
        let (wider, mut head) = (policy.widened(&new), self.head()?);
        head.policy = keep(store, &wider)?;
        let event = allowed_event(head.policy, new, replaces_hosts);
        head.pending.push(event.clone());
        self.set_head(&head)?;
        branch.publish([event]);
        if restarts {
            return self.ensure_running(caller);
        }
        if self.alive().is_some() {
            let supervisor = self.supervisor()?;
            self.machine_mut()?.adopt(wider.into())?;
            self.machine_mut()?.open_network(&supervisor, &branch.log);
            self.publish_status();
        }
        Ok(())
    }

    /// Records what [`Branch::allow_during_command`] has taken.
    pub(super) fn record_grants(&mut self, caller: &dyn Caller) {
        let all = std::mem::take(&mut self.branch.status.lock().grants);
        for grants in all {
            if let Err(error) = self.allow(&grants, false, caller) {
                caller.warn(format!("cannot record what was allowed meanwhile: {error:#}"));
            }
        }
    }
}
