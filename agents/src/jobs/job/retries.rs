//! Counts what a job has tried again, over all the commands that went on with it.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Job;
use super::ledger::Ledger;

const RETRIES: &str = "retries";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retried {
    Run,
    Check,
}

/// How many runs and how many checks, each counted once however often it was tried.
pub fn counts(ledger: &Ledger) -> [usize; 2] {
    let all = std::collections::BTreeSet::<(Retried, String)>::from_iter(ledger.lines(RETRIES));
    [Retried::Run, Retried::Check].map(|kind| all.iter().filter(|(its_kind, _)| *its_kind == kind).count())
}

impl Job<'_> {
    pub fn count_retry(&self, kind: Retried, work: &str) -> Result<()> {
        self.ledger.append(RETRIES, &(kind, work))
    }
}
