//! What a job asks of the daemon again and again.

use anyhow::{Result, bail};
use coppice_runtime::api::{self, Operation, Update};
use coppice_runtime::{Error, ErrorKind, HostRule};

use super::{Job, USUAL_BUDGET};
use crate::common::calls::{POLL_INTERVAL, lack_of_user_in, output_given, scrap};
use crate::common::excerpts::last_words;
use crate::jobs::blame::Suspect;

const TIDYING_TRIES: usize = 5;

impl Job<'_> {
    pub fn call<O: Operation>(&self, request: &O) -> Result<O::Reply, Error> {
        self.client.call_with(request, |update| {
            if let Update::Warning { message } = update {
                self.warn(message);
            }
            Ok(())
        })
    }

    /// Makes a request even if the job is interrupted, and ignores its failure. It is for tidying up.
    pub fn call_regardless<O: Operation>(&self, request: &O) {
        let client = self.client.clone().hanging_up_when(|| false);
        // A daemon that is stopping refuses, and the next one takes it.
        for _ in 0..TIDYING_TRIES {
            if self.was_lost()
                || !client.call(request).is_err_and(|error| error.kind == ErrorKind::Failed)
                || self.is_lost()
            {
                break;
            }
            std::thread::sleep(4 * POLL_INTERVAL);
        }
    }

    /// Makes one of its branches, in place of any that an earlier try left.
    pub fn anew<T>(&self, name: &str, make: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
        make().or_else(|error| match error.kind {
            ErrorKind::Conflict if self.call(&scrap(name)).is_ok() => make(),
            _ => Err(error),
        })
    }

    /// When this node's daemon started. If that changes during some work, its failure is no fault of an agent's.
    pub fn daemon_start(&self) -> Result<jiff::Timestamp> {
        Ok(self.call(&api::Status::new())?.started)
    }

    pub fn tip(&self, rev: &str) -> Result<api::Step> {
        let mut log = api::Log::new(rev);
        log.limit = Some(1);
        Ok(self.call(&log)?.remove(0))
    }

    /// Runs a command that must succeed, and gives its step.
    pub fn prepare(&self, branch: &str, what: &str, command: &str, input: Vec<u8>) -> Result<api::Step> {
        self.prepare_as(None, branch, what, command, input)
    }

    pub fn set_hosts(&self, branch: &str, hosts: &[HostRule]) -> Result<(), Error> {
        let mut allow = api::Allow::new(branch);
        (allow.hosts, allow.replaces_hosts) = (hosts.to_vec(), true);
        self.call(&allow).map(drop)
    }

    /// The same as [`Job::prepare`], as a user of the branch's image if one is given.
    pub fn prepare_as(
        &self,
        user: Option<&str>,
        branch: &str,
        what: &str,
        command: &str,
        input: Vec<u8>,
    ) -> Result<api::Step> {
        let mut exec = api::Exec::new(branch, command);
        exec.user = user.map(str::to_owned);
        (exec.has_input, exec.timeout_ms) = (!input.is_empty(), USUAL_BUDGET.time_ms);
        let (executed, output) = output_given(self.client, &exec, input)?;
        let said = executed.refusal.map_or_else(|| last_words(&output), |refusal| refusal.reason);
        anyhow::ensure!(!executed.was_interrupted, "{what} was interrupted");
        if executed.status != 0 {
            if let Some(reason) = lack_of_user_in(&executed.step.commit.events) {
                let message = format!("{what} ended with status {}, and the branch {reason}: {said}", executed.status);
                bail!(Error::conflict(message).hint("`coppice doctor` has the fix"));
            }
            bail!(Suspect(format!("{what} ended with status {}: {said}", executed.status)));
        }
        Ok(executed.step)
    }
}
