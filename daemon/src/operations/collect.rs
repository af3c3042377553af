//! Frees what no branch or recent rollback reaches, beside running work.
//!
//! Work goes on while the store is walked. Objects are then removed in short sweeps, during each of which nothing
//! else uses the store, and each of which first walks what was committed since the one before.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coppice_images::Unpacked;
use coppice_machine::{Caller, progress};
use coppice_runtime::Error;
use coppice_runtime::api::{AwaitGc, Collect, Collected, Expire, Sizes};
use coppice_sandbox::Stack;
use coppice_trace::{Id, LogFailure, Objects, Sweep};
use jiff::Timestamp;
use parking_lot::MutexGuard;

use crate::daemon::Daemon;
use crate::history::compaction::compact_all;
use crate::history::marks::Marks;
use crate::import::LastImport;

const OBJECTS_PER_SWEEP: usize = 1024;
/// Other work waits behind a sweep that is waiting, so that gives up after each of these, and tries again later.
const SWEEP_TIMEOUTS: [Duration; 5] = {
    let ms = Duration::from_millis;
    [ms(20), ms(20), ms(20), ms(80), ms(320)]
};
/// How many times as long other work then has the store to itself.
const PAUSE_FACTOR: u32 = 5;
/// A store that has grown by this much and by half beyond what the last `gc` kept is filling faster than gentle sweeps empty it, as
/// under a pool that never rests. Sweeps are then larger, and hold other work up for as long as its steps may take.
const PRESSING_GROWTH_BYTES: u64 = 256 << 20;
const OBJECTS_PER_PRESSING_SWEEP: usize = 64 * OBJECTS_PER_SWEEP;
const PRESSING_SWEEP_TIMEOUTS: [Duration; 3] = [Duration::from_secs(1), Duration::from_secs(1), Duration::from_secs(3)];
const AWAIT_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How long to try for a sweep.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    /// Until the client leaves.
    Endless,
    /// For a few seconds, since nobody has asked for this.
    Little,
}

/// Whether the store has grown by so many times as much as makes a `gc` pressing.
fn has_grown(daemon: &Daemon, times: u64) -> bool {
    let kept = daemon.kept_bytes.load(Ordering::Relaxed);
    daemon.store.used_bytes() >= kept + times * PRESSING_GROWTH_BYTES.max(kept / 2)
}

pub fn is_pressing(daemon: &Daemon) -> bool {
    has_grown(daemon, 1)
}

pub fn await_gc(daemon: &Daemon, _: AwaitGc, caller: &dyn Caller) -> Result<()> {
    let start = Instant::now();
    let is_behind = || has_grown(daemon, 2) && daemon.collecting.is_locked();
    while is_behind() && !caller.hung_up().is_set() && start.elapsed() < AWAIT_TIMEOUT {
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

pub fn collect(daemon: &Daemon, request: Collect, caller: &dyn Caller) -> Result<Collected> {
    collect_with(daemon, &daemon.collecting.lock(), request, Patience::Endless, caller)
}

pub fn expire(daemon: &Daemon, Expire { prefix }: Expire, _: &dyn Caller) -> Result<()> {
    ensure!(prefix.ends_with('.'), Error::invalid(format!("the prefix {prefix:?} doesn't end in a dot")));
    daemon.reserve.spend_on(|| daemon.store.update_refs_lazily(|refs| refs.forget_abandoned_by(&prefix)))?;
    daemon.has_garbage.store(true, Ordering::SeqCst);
    Ok(())
}

/// The guard is that of `daemon.collecting`.
pub fn collect_with(
    daemon: &Daemon,
    _: &MutexGuard<()>,
    request: Collect,
    patience: Patience,
    caller: &dyn Caller,
) -> Result<Collected> {
    let had_garbage = !request.dry_run && daemon.has_garbage.swap(false, Ordering::SeqCst);
    free(daemon, request, patience, caller)
        .inspect_err(|_| _ = daemon.has_garbage.fetch_or(had_garbage, Ordering::SeqCst))
}

/// What was abandoned up to this time, in seconds since the epoch, has been kept for `keep`.
fn expiry(keep: Option<Duration>) -> i64 {
    keep.and_then(|keep| Timestamp::now().checked_sub(keep).ok()).map_or(0, |time| time.as_second()) - 1
}

fn catch_up(daemon: &Daemon, marks: &mut Marks, since: i64) -> Result<()> {
    marks.branches()?;
    marks.commits(daemon.branches.all().iter().filter_map(|branch| Some(branch.machine()?.origin)).collect())?;
    marks.others(since)
}

fn free(daemon: &Daemon, request: Collect, patience: Patience, caller: &dyn Caller) -> Result<Collected> {
    let (store, usual) = (&*daemon.store, daemon.settings.lock().keep_abandoned);
    store.check_index()?;
    let keep = request.keep_seconds.map(Duration::from_secs).or(usual);
    // Nothing that is abandoned while this runs is recent enough for a time of zero.
    let since = if keep == Some(Duration::ZERO) { i64::MAX } else { expiry(keep) };
    let expired = since.min(expiry(usual));
    let (before, used, mut doomed) = (daemon.space.sizes(), store.used_bytes(), store.all_objects()?);
    let mut marks = Marks::new(store, &doomed)?;
    let branches = marks.branches()?;
    catch_up(daemon, &mut marks, since)?;
    doomed.retain(|(id, _)| marks.lacks(*id));
    let doomed = store.removable(doomed)?;
    if request.dry_run {
        let steps = before.steps.saturating_sub(doomed.iter().map(|(_, bytes)| bytes).sum());
        let layers = before.layers.saturating_sub(daemon.engine.layers.bytes_beside(trees_to_keep(daemon)?)?);
        let (commits, objects) = (marks.unmarked_commits()?.len() as u64, doomed.len() as u64);
        return Ok(Collected { commits, objects, before, after: Sizes { steps, layers, ..before }, branches });
    }

    // An earlier daemon's layers are checked on first use, which mustn't hold up other work.
    stacks_to_keep(daemon, caller)?;
    let (mut commits, mut objects, mut progress) = (0, 0, progress(caller, "removing objects"));
    let (mut rest, mut is_pressed) = (Some(&doomed[..]), false);
    while let Some(all) = rest {
        is_pressed |= patience == Patience::Little && is_pressing(daemon);
        let most = if is_pressed { OBJECTS_PER_PRESSING_SWEEP } else { OBJECTS_PER_SWEEP };
        let (batch, later) = all.split_at(most.min(all.len()));
        rest = Some(later).filter(|later| !later.is_empty());
        let sweep = PRESSING_SWEEP_TIMEOUTS.iter().filter(|_| is_pressed).find_map(|timeout| store.try_sweep(*timeout));
        let sweep = sweep.map_or_else(|| await_sweep(daemon, patience, caller), Ok)?;
        catch_up(daemon, &mut marks, since)?;
        sweep_layers(daemon, caller)?.into_iter().try_for_each(|tree| marks.tree(tree))?;
        daemon.engine.backups.retain(|content| marks.has_content(content));
        let unmarked = marks.unmarked_commits()?;
        let batch: Vec<_> = batch.iter().map(|(id, _)| *id).filter(|id| marks.lacks(*id)).collect();
        daemon.reserve.spend_on(|| store.update_refs(|refs| refs.remove_commits(&unmarked)))?;
        objects += daemon.reserve.spend_on(|| store.remove(&sweep, &batch))?;
        drop(sweep);
        if !unmarked.is_empty() {
            *daemon.rewritten.lock() = Timestamp::now();
        }
        commits += unmarked.len() as u64;
        progress(objects, Some(doomed.len() as u64));
    }
    store.update_refs(|refs| refs.forget_abandoned(expired)).or_warn("forget what has expired");
    LastImport::sweep(store);
    if patience == Patience::Endless {
        daemon.engine.cleaner.finish();
        compact_all(store).or_warn("compact the latest steps");
    }
    // Most of what a pressed one would move is about to be freed too.
    let least_eighths = if is_pressed { 7 } else { 1 };
    if let Err(error) = store.repack(|length, waste| waste >= length / 8 * least_eighths) {
        caller.warn(format!("a little of the freed space stays in use until the next gc: {error}"));
    }
    // Not what was stored meanwhile, or under load each gc would put the next one off further.
    let kept = used.saturating_sub(doomed.iter().map(|(_, bytes)| bytes).sum());
    daemon.kept_bytes.store(kept.min(store.used_bytes()), Ordering::Relaxed);
    daemon.journal.forget_before(since);
    daemon.reserve.refill();
    drop((marks, doomed));
    store.drop_cache();
    crate::sys::release_buffers();
    Ok(Collected { commits, objects, before, after: daemon.space.sizes(), branches })
}

fn await_sweep<'a>(daemon: &'a Daemon, patience: Patience, caller: &dyn Caller) -> Result<Sweep<'a>> {
    let mut progress = progress(caller, "waiting for other work");
    loop {
        for timeout in SWEEP_TIMEOUTS {
            ensure!(patience == Patience::Endless || !daemon.branches.is_stopping(), "the daemon is stopping");
            if let Some(sweep) = daemon.store.try_sweep(timeout) {
                return Ok(sweep);
            }
            ensure!(!caller.hung_up().is_set(), "the client left");
            progress(0, None);
            std::thread::sleep(PAUSE_FACTOR * timeout);
        }
        ensure!(patience == Patience::Endless, "other work has the store in use");
    }
}

/// Keeps the layers that are mounted, and those that a branch's last step would build on. Returns their trees.
fn sweep_layers(daemon: &Daemon, caller: &dyn Caller) -> Result<Vec<Id>> {
    daemon.engine.pool.drop_standbys();
    let _kept = stacks_to_keep(daemon, caller)?;
    daemon.engine.layers.sweep(|folder| daemon.engine.cleaner.remove_now_or_soon(folder))
}

/// One that is damaged isn't worth keeping.
fn stack_if_intact(stack: Result<Stack>) -> Option<Stack> {
    stack.inspect_err(|error| tracing::warn!("a layer will be dropped: {error:#}")).ok()
}

/// Those of [`stacks_to_keep`] and of the running machines, without laying any out or checking it.
fn trees_to_keep(daemon: &Daemon) -> Result<Vec<Id>> {
    let (store, mut trees) = (&*daemon.store, Vec::new());
    let origins = daemon.branches.all().into_iter().filter_map(|branch| Some(branch.machine()?.origin));
    for commit in store.refs(|refs| refs.branches())?.iter().map(|branch| branch.latest()).chain(origins) {
        trees.extend(daemon.engine.nearest_laid_out(commit)?);
    }
    let images = store.refs(|refs| refs.images())?.into_iter();
    Ok(images.filter_map(|known| store.load::<Unpacked>(known.id).ok()).map(|it| it.files).chain(trees).collect())
}

fn stacks_to_keep(daemon: &Daemon, caller: &dyn Caller) -> Result<Vec<Stack>> {
    let mut kept = Vec::new();
    for branch in daemon.store.refs(|refs| refs.branches())? {
        let last = branch.latest();
        kept.extend(
            daemon
                .engine
                .nearest_laid_out(last)?
                .and_then(|tree| stack_if_intact(daemon.engine.stack(tree, last, caller))),
        );
    }
    for known in daemon.store.refs(|refs| refs.images())? {
        let files = daemon.store.load::<Unpacked>(known.id).ok().map(|image| image.files);
        let laid_out = files.filter(|files| daemon.engine.layers.contains(*files));
        kept.extend(
            laid_out.and_then(|files| stack_if_intact(daemon.engine.stack_of_image(files, &|| Ok(None), caller))),
        );
    }
    Ok(kept)
}
