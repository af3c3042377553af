//! Tells, without stopping a sandbox, whether any of its threads has done anything since some moment.

use std::collections::BTreeMap;
use std::time::Duration;

/// A thread that was stopped or running goes back to sleep within this much processor time, unless it has work.
const SETTLING: Duration = Duration::from_millis(1);

/// The scheduler's counts for each thread, by its id on the host.
pub struct Activity(BTreeMap<i32, Counts>);

#[derive(Clone, Copy)]
struct Counts {
    sleeps: u64,
    run_time: Duration,
    is_asleep: bool,
}

/// The state is read first, so that a thread which wakes in between can only seem busier than it was.
fn counts_of(tid: i32) -> Option<Counts> {
    let status = std::fs::read_to_string(format!("/proc/{tid}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
    let times = std::fs::read_to_string(format!("/proc/{tid}/schedstat")).ok()?;
    Some(Counts {
        sleeps: field("voluntary_ctxt_switches:")?.parse().ok()?,
        run_time: Duration::from_nanos(times.split(' ').next()?.parse().ok()?),
        is_asleep: field("State:")?.starts_with(['S', 'Z', 'T']),
    })
}

impl Activity {
    /// `None` if a thread ended meanwhile, or the kernel keeps no such counts.
    pub fn under(init: i32) -> Option<Self> {
        let (mut threads, mut processes) = (BTreeMap::new(), coppice_checkpoint::children(init));
        while let Some(pid) = processes.pop() {
            for entry in std::fs::read_dir(format!("/proc/{pid}/task")).ok()? {
                let tid = entry.ok()?.file_name().to_str()?.parse().ok()?;
                threads.insert(tid, counts_of(tid)?);
                processes.extend(coppice_checkpoint::children(tid));
            }
        }
        Some(Self(threads))
    }

    /// Whether the same threads are there, and each has done no more than go back to sleep.
    pub fn is_still_since(&self, earlier: &Self) -> bool {
        let has_rested = |(now, then): (&Counts, &Counts)| match then.is_asleep {
            true => now.is_asleep && now.sleeps == then.sleeps,
            false => now.sleeps <= then.sleeps + 1 && now.run_time <= then.run_time + SETTLING,
        };
        self.0.keys().eq(earlier.0.keys()) && self.0.values().zip(earlier.0.values()).all(has_rested)
    }
}
