//! Tests wait for conditions, never for a length of time.

use std::time::{Duration, Instant};

/// Only ever tells a hang from a slow machine.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(90);

#[track_caller]
pub fn await_that(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(3));
    }
}

/// Shell text that waits until a command succeeds, and fails if it never does.
pub fn eventually(command: &str) -> String {
    format!("(SECONDS=0; until {command}; do ((SECONDS < 40)) || exit 1; sleep .02; done)")
}

/// The seconds since the epoch.
pub fn wall_clock() -> f64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Whether a host process is gone, or is a zombie with no thread left.
pub fn has_ended(pid: u64) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.map_or(true, |status| status.contains("State:\tZ") && status.contains("Threads:\t1\n"))
}
