//! Keeps a branch's lack of users from passing for bad work.

use std::sync::Once;

use anyhow::Result;
use coppice_runtime::api::{self, Step};
use coppice_runtime::{Error, Event, Id};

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

/// The warnings that a judge gives once.
pub struct Warned {
    of_call: Once,
    of_failure: Once,
}

impl Default for Warned {
    fn default() -> Self {
        Self { of_call: Once::new(), of_failure: Once::new() }
    }
}

pub fn is_on_an_image(job: &Job, step: Id) -> Result<bool> {
    let mut show = api::ShowPolicy::new();
    show.rev = Some(step.to_string());
    Ok(job.call(&show)?.policy.image.is_some())
}

impl Judge<'_> {
    /// Fails if a step falls short of the full reward after its history or its check needed a user that the branch lacks.
    pub(super) fn check_users(&self, job: &Job, step: &Step, of_check: &[Event], is_full: bool) -> Result<()> {
        if !self.has_image {
            return Ok(());
        }
        let log = job.call(&api::Log::new(step.id.to_string()))?;
        let of_history = log.iter().find_map(|step| lack_of_user_in(&step.commit.events));
        let attempt = of_history.map(|reason| format!("the branch {reason}"));
        let lack = || anyhow::Ok(job.call(&api::Status::new())?.lack_of_users);
        match attempt.or_else(|| lack_of_user_in(of_check).map(|reason| format!("its check {reason}"))) {
            Some(attempt) if is_full => {
                self.warned.of_call.call_once(|| job.warn(format!("a run keeps its full reward, though {attempt}")));
            }
            // With a range, a policy could escape any reward of 0 by naming an id beyond it.
            Some(attempt) if !self.gives_rewards || lack()?.is_none() => {
                self.warned.of_call.call_once(|| job.warn(format!("a check failed, perhaps because {attempt}")));
            }
            Some(attempt) => {
                let error = Error::conflict(format!("{attempt}; see `coppice doctor`"));
                return Err(anyhow::Error::new(error).context(UserLacking));
            }
            None if is_full || self.warned.of_failure.is_completed() => {}
            // A check can depend on the owner of one of the image's files without any call that names a user.
            None => {
                if let Some(lack) = lack()? {
                    self.warned.of_failure.call_once(|| {
                        job.warn(format!(
                            "a check failed where all of the image's files have one owner, which may be the cause: {lack}; see `coppice doctor`"
                        ));
                    });
                }
            }
        }
        Ok(())
    }
}
