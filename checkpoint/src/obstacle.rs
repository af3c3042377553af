//! Why a process can't be captured. Such an error makes a step incomplete; it doesn't fail the step.

use std::fmt;

#[derive(Debug)]
pub struct Obstacle {
    /// Completes the sentence "pid 41 (ffmpeg) ...".
    pub reason: String,
    /// Likely to be gone if the processes run a moment longer.
    pub is_passing: bool,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.reason)
    }
}

impl std::error::Error for Obstacle {}

pub fn lasting(reason: impl Into<String>) -> anyhow::Error {
    Obstacle { reason: reason.into(), is_passing: false }.into()
}

pub fn passing(reason: impl Into<String>) -> anyhow::Error {
    Obstacle { reason: reason.into(), is_passing: true }.into()
}

pub fn held(what: impl fmt::Display) -> anyhow::Error {
    lasting(format!("held {what}, which can't be captured"))
}
