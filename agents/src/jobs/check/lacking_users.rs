//! Keeps a branch's lack of users from passing for bad work.

use anyhow::Result;
use coppice_runtime::api::{self, Step};
use coppice_runtime::{Error, Event};

use super::Judge;
use crate::common::calls::lack_of_user_in;
use crate::jobs::job::Job;

/// Marks the error for a step whose reward can't be trusted. No further try changes that.
#[derive(Debug)]
pub struct UserLacking;

impl std::fmt::Display for UserLacking {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("its reward would be no measure of its work")
    }
}

impl Judge<'_> {
    /// Fails if a step falls short of the full reward after its history or its check needed a user that the branch lacks.
    pub(super) fn check_users(&self, job: &Job, step: &Step, of_check: &[Event], is_full: bool) -> Result<()> {
        let Some(uid) = self.image_user else { return Ok(()) };
        let log = job.call(&api::Log::new(step.id.to_string()))?;
        let of_history = log.iter().find_map(|step| lack_of_user_in(&step.commit.events));
        let attempt = of_history.map(|reason| format!("the branch {reason}"));
        let lack = || anyhow::Ok(job.call(&api::Status::new())?.lack_of_users);
        let mut attempt = attempt.or_else(|| lack_of_user_in(of_check).map(|reason| format!("its check {reason}")));
        // No call tells that a check has counted on being kept from root's files.
        if attempt.is_none() && !is_full && uid != 0 && lack()?.is_some() {
            let cause = "without root or subordinate ids a branch has only one user";
            attempt = Some(format!("the branch gave root's files to uid {uid}, since {cause}"));
        }
        match attempt {
            Some(attempt) if is_full => {
                self.warned_of_users.call_once(|| job.warn(format!("a run keeps its full reward, though {attempt}")));
            }
            // With a range, a policy could escape any reward of 0 by naming an id beyond it.
            Some(attempt) if !self.gives_rewards || lack()?.is_none() => {
                self.warned_of_users.call_once(|| job.warn(format!("a check failed, perhaps because {attempt}")));
            }
            Some(attempt) => {
                let error = Error::conflict(format!("{attempt}; see `coppice doctor`"));
                return Err(anyhow::Error::new(error).context(UserLacking));
            }
            None => {}
        }
        Ok(())
    }
}
