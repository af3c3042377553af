//! Looks after the store in the background: compacts steps, bounds the caches, and collects what has expired.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_machine::Nobody;
use coppice_runtime::api::Collect;
use jiff::Timestamp;

use crate::daemon::Daemon;
use crate::history::compaction::compact_some;
use crate::operations::collect::{Patience, collect_with, is_pressing};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Steps are compacted once none has come for this long, so that it slows none. Or else once they are so large or so old.
const QUIET: Duration = Duration::from_secs(2);
const MAX_BACKLOG_BYTES: u64 = 64 << 20;
const MAX_BACKLOG_AGE: Duration = Duration::from_secs(30);
/// Holes can free most of the waste, so a pack is rewritten only once at least this much and half of it is waste.
const MIN_WASTE_BYTES: u64 = 4 << 20;
/// The cached bases are freed once nothing has been compacted for this long.
const CACHE_LIFE: Duration = Duration::from_secs(60);
/// A job that reads the whole store or cache rests so many times as long as it took, and at least as long as this.
const REST_FACTOR: u32 = 20;
const MIN_REST: Duration = Duration::from_secs(2);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(60);

/// When a job may next run.
struct Schedule(&'static str, Instant);

impl Schedule {
    /// `job` returns whether it has earned a rest.
    fn run(&mut self, job: impl FnOnce() -> Result<bool>) {
        let start = Instant::now();
        if start < self.1 {
            return;
        }
        let _span = tracing::info_span!("upkeep", job = self.0).entered();
        let rest = match job() {
            Ok(false) => Duration::ZERO,
            Ok(true) => MIN_REST.max(REST_FACTOR * start.elapsed()),
            Err(error) => {
                tracing::warn!("{error:#}");
                REST_AFTER_FAILURE.max(REST_FACTOR * start.elapsed())
            }
        };
        self.1 = Instant::now() + rest;
    }
}

/// What the store has been given since it was last compacted.
struct Backlog {
    /// The store's size then, and the time.
    since: (u64, Instant),
    /// Its size at the last look, and when that changed.
    last: (u64, Instant),
}

impl Backlog {
    fn is_due(&mut self, daemon: &Daemon) -> bool {
        let used = daemon.store.used_bytes();
        if used != self.last.0 {
            self.last = (used, Instant::now());
        }
        self.last.1.elapsed() >= QUIET
            || used.saturating_sub(self.since.0) >= MAX_BACKLOG_BYTES
            || self.since.1.elapsed() >= MAX_BACKLOG_AGE
            || daemon.space.is_tight()
    }
}

/// Returns when the daemon stops.
pub fn look_after(daemon: &Daemon) {
    let now = (daemon.store.used_bytes(), Instant::now());
    let (mut backlog, mut last_compacted) = (Backlog { since: now, last: now }, now.1);
    let [mut compaction, mut layers, mut collection, mut pressing_collection] =
        ["compaction", "layers", "gc", "pressing gc"].map(|job| Schedule(job, now.1));
    while !daemon.branches.have_stopped() {
        std::thread::sleep(POLL_INTERVAL);
        // A `gc` that a user has asked for comes first.
        let Some(alone) = daemon.collecting.try_lock().filter(|_| !daemon.branches.is_stopping()) else { continue };
        let collect = || {
            let done = collect_with(daemon, &alone, Collect::new(), Patience::Little, &Nobody::default())?;
            tracing::info!(done.commits, done.objects, "collected");
            anyhow::Ok(())
        };
        // The store's growth has paid for it, so it earns no rest.
        if daemon.has_garbage.load(Ordering::SeqCst) && is_pressing(daemon) {
            pressing_collection.run(|| collect().map(|()| false));
        }
        compaction.run(|| {
            if backlog.is_due(daemon) {
                last_compacted = if compact(daemon)? { Instant::now() } else { last_compacted };
                backlog.since = (daemon.store.used_bytes(), Instant::now());
            }
            Ok(false)
        });
        if last_compacted.elapsed() > CACHE_LIFE {
            last_compacted = Instant::now();
            daemon.store.drop_cache().then(crate::sys::release_buffers);
        }
        layers.run(|| {
            let most = if daemon.space.is_tight() { Some(0) } else { daemon.settings.lock().layer_cache };
            most.map_or(Ok(false), |most| {
                daemon.engine.layers.trim(most, |it| daemon.engine.cleaner.remove_now_or_soon(it))
            })
        });
        collection.run(|| {
            let is_due = daemon.has_garbage.load(Ordering::SeqCst) || has_expired(daemon)?;
            if is_due {
                collect()?;
            }
            Ok(is_due)
        });
    }
}

/// Compacts for a moment, after which the other jobs have their turn. Returns whether there was anything to do.
fn compact(daemon: &Daemon) -> Result<bool> {
    let (start, mut has_worked) = (Instant::now(), false);
    while start.elapsed() < 8 * POLL_INTERVAL && !daemon.branches.is_stopping() {
        let _in_use = daemon.store.in_use();
        if !compact_some(&daemon.store)? {
            break;
        }
        has_worked = true;
        if daemon.space.is_tight() {
            daemon.store.punch_out_replaced();
        }
    }
    if has_worked {
        daemon.store.repack(|length, waste| waste >= MIN_WASTE_BYTES.max(length / 2))?;
    }
    Ok(has_worked)
}

fn has_expired(daemon: &Daemon) -> Result<bool> {
    let keep = daemon.settings.lock().keep_abandoned;
    let Some(since) = keep.and_then(|keep| Timestamp::now().checked_sub(keep).ok()) else { return Ok(false) };
    Ok(daemon.store.refs(|refs| refs.oldest_abandoned())?.is_some_and(|oldest| oldest < since.as_second()))
}
