//! The seccomp filters and Landlock rules that a thread has put on itself.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::freeze::Task;
use crate::proc::Fields;
use crate::{Observations, obstacle};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Confinement;

impl Confinement {
    /// One for each of a process's threads, before any runs an injected call. `init` is the status of the sandbox's.
    pub fn capture(tasks: &mut [Task], init: &Fields, observed: &dyn Observations) -> Result<Vec<Self>> {
        let filters: u32 = init.number("Seccomp_filters")?;
        let capture = |task: &Task| {
            ensure!(
                task.status.number::<u32>("Seccomp_filters")? == filters,
                obstacle::held("a seccomp filter of its own")
            );
            // Landlock rules can't be read back, but only a thread with this flag can have any.
            let may_be_confined = observed.has_seen_landlock() && task.status.number::<u8>("NoNewPrivs")? == 1;
            ensure!(!may_be_confined, obstacle::held("Landlock rules of its own"));
            Ok(Self)
        };
        tasks.iter().map(capture).collect()
    }
}
