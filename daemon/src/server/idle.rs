//! Finds the branches that are idle and suspends them, and tells when the daemon itself is.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_trace::LogFailure;
use parking_lot::Mutex;

use crate::branch::Branches;

/// CPU time is sampled this many times before a branch counts as idle.
const SAMPLES: u32 = 10;
/// A branch is at work if it used more than this share of a processor between two samples.
const BUSY_SHARE: u32 = 100;
/// A quiet branch that had to run on is tried again after twice as long each time, up to this many times `idle-after`.
const MAX_BACKOFF: u32 = 16;
/// The kernel counts CPU time in these.
const TICK: Duration = Duration::from_millis(10);

/// How many clients there are, and when the last one left.
pub struct Clients(Mutex<(usize, Instant)>);

/// Counts a client as present until it is dropped.
pub struct Presence(Arc<Clients>);

impl Clients {
    pub fn new() -> Arc<Self> {
        Arc::new(Self((0, Instant::now()).into()))
    }

    pub fn arrive(self: &Arc<Self>) -> Presence {
        self.0.lock().0 += 1;
        Presence(self.clone())
    }

    pub fn are_gone_for(&self, time: Duration) -> bool {
        matches!(*self.0.lock(), (0, since) if since.elapsed() >= time)
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let mut clients = self.0.0.lock();
        *clients = (clients.0 - 1, Instant::now());
    }
}

struct Sample {
    time: Instant,
    cpu: Duration,
    quiet_since: Instant,
    backoff: u32,
}

/// The last sample of each machine's CPU time, by the pid of its init.
#[derive(Default)]
pub struct IdleWatch(HashMap<i32, Sample>);

impl IdleWatch {
    pub fn suspend_idle_branches(&mut self, branches: &Branches, idle_after: Duration) {
        let mut earlier = std::mem::take(&mut self.0);
        for branch in branches.all() {
            let Some(init) = branch.machine().map(|machine| machine.init_pid) else { continue };
            let last = earlier.remove(&init);
            if last.as_ref().is_some_and(|last| last.time.elapsed() < idle_after / SAMPLES) {
                self.0.extend(last.map(|last| (init, last)));
                continue;
            }
            let (time, cpu) = (Instant::now(), coppice_checkpoint::cpu_time(init));
            // The sum falls when a process ends that nobody reaps.
            let quiet = last.filter(|last| cpu.abs_diff(last.cpu) <= TICK + (time - last.time) / BUSY_SHARE);
            let (mut quiet_since, mut backoff) = quiet.map_or((time, 1), |last| (last.quiet_since, last.backoff));
            if (time - quiet_since) / backoff >= idle_after
                && let Some(mut guard) = branch.try_lock_idle(idle_after)
            {
                // One that can't be captured whole runs on too.
                let _span = tracing::info_span!("idle", branch = branch.name()).entered();
                guard.suspend_unless_timed().or_debug("suspend it");
                (quiet_since, backoff) = (Instant::now(), MAX_BACKOFF.min(2 * backoff));
            }
            self.0.insert(init, Sample { time, cpu, quiet_since, backoff });
        }
    }
}
