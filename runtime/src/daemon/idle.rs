//! Finds the branches that are idle and puts them on disk, and tells when the daemon itself is.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::runtime::Runtime;

/// CPU time is looked at this many times before a branch counts as idle.
const LOOKS: u32 = 10;
/// A branch is at work if it used more than this share of a processor between two looks.
const BUSY_SHARE: u32 = 100;
/// A quiet branch that had to run on is tried again after twice as long each time, up to this many times `idle-after`.
const MAX_BACKOFF: u32 = 16;
/// The kernel counts CPU time in these.
const TICK: Duration = Duration::from_millis(10);

/// How many clients there are, and when the last one left.
pub struct Clients(Mutex<(usize, Instant)>);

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

struct Look {
    time: Instant,
    cpu: Duration,
    quiet_since: Instant,
    backoff: u32,
}

/// By the pid of each sandbox's init.
#[derive(Default)]
pub struct Looks(HashMap<i32, Look>);

impl Looks {
    pub fn put_idle_branches_away(&mut self, runtime: &Runtime, idle_after: Duration) {
        let mut earlier = std::mem::take(&mut self.0);
        for (name, slot) in runtime.slots() {
            let Some(init) = slot.glance.lock().init else { continue };
            let last = earlier.remove(&init);
            if last.as_ref().is_some_and(|last| last.time.elapsed() < idle_after / LOOKS) {
                self.0.extend(last.map(|last| (init, last)));
                continue;
            }
            let (time, cpu) = (Instant::now(), coppice_checkpoint::cpu_time(init));
            // The sum falls when a process ends that nobody reaps.
            let quiet = last.filter(|last| cpu.abs_diff(last.cpu) <= TICK + (time - last.time) / BUSY_SHARE);
            let (mut quiet_since, mut backoff) = quiet.map_or((time, 1), |last| (last.quiet_since, last.backoff));
            if (time - quiet_since) / backoff >= idle_after
                && let Some(mut turn) = runtime.turn_if_unused(&slot, idle_after)
            {
                // One that can't be captured whole runs on too.
                let _ = runtime.branch(&name).and_then(|branch| runtime.put_away_unless_timed(&mut turn, &branch));
                (quiet_since, backoff) = (Instant::now(), MAX_BACKOFF.min(2 * backoff));
            }
            self.0.insert(init, Look { time, cpu, quiet_since, backoff });
        }
    }
}
