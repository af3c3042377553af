//! Frees what no branch or recent rollback reaches, beside running work.
//!
//! Work goes on while the store is walked. Objects are then removed in short sweeps, during each of which nothing
//! else uses the store, and each of which first walks what was committed since the one before.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_images::Unpacked;
use coppice_machine::{Caller, progress};
use coppice_runtime::api::{Collect, Collected, Sizes};
use coppice_sandbox::Stack;
use coppice_trace::{Id, Objects, Root, Sweep};
use jiff::Timestamp;

use crate::daemon::Daemon;
use crate::history::reach::Walker;

const OBJECTS_PER_SWEEP: usize = 1024;
/// Other work waits behind a sweep that is waiting, so that gives up after this long, and tries again later.
const SWEEP_TIMEOUT: Duration = Duration::from_millis(20);

struct Marks<'a> {
    daemon: &'a Daemon,
    /// What was abandoned after this is kept.
    since: i64,
    commits: HashSet<Id>,
    objects: Walker<'a, HashSet<Id>>,
}

impl Marks<'_> {
    fn catch_up(&mut self) -> Result<()> {
        let store = &*self.daemon.store;
        let mut due = store.refs(|refs| refs.abandoned_after(self.since))?;
        for branch in store.refs(|refs| refs.branches())? {
            self.objects.events(&branch.pending)?;
            self.objects.visitor.insert(branch.policy);
            let origin = self.daemon.branches.get(&branch.name).machine().map(|machine| machine.origin);
            due.extend([branch.tip].into_iter().chain(branch.saved).chain(origin));
        }
        for root in store.pinned() {
            match root {
                Root::Commit(id) => due.push(id),
                Root::Tree(id) => self.objects.tree(id)?,
                Root::Content(content) => self.objects.content(content)?,
            }
        }
        self.mark(due)?;
        for known in store.refs(|refs| refs.images())? {
            self.objects.visitor.insert(known.id);
            let advice =
                || format!("cannot tell what the image {0} needs; run `coppice images remove {0}`", known.name);
            let image: Unpacked = store.load(known.id).with_context(advice)?;
            let mut trees = image.layers.iter().map(|level| level.files).chain([image.files]);
            trees.try_for_each(|tree| self.objects.tree(tree)).with_context(advice)?;
        }
        // The next `apply` of a history compares the folder with what was applied before.
        for origin in store.refs(|refs| refs.applied_origins())? {
            if self.commits.contains(&origin) {
                self.mark(store.refs(|refs| refs.applications(origin))?.iter().map(|applied| applied.id).collect())?;
            }
        }
        let answers =
            store.refs(|refs| refs.answers())?.into_iter().filter(|(_, after, _)| self.commits.contains(after));
        answers.into_iter().try_for_each(|(.., response)| self.objects.content(response.body))
    }

    fn mark(&mut self, mut due: Vec<Id>) -> Result<()> {
        while let Some(id) = due.pop() {
            if self.commits.insert(id) {
                let advice = || {
                    format!(
                        "cannot tell what {} needs; leave it behind with a rollback or discard, then run `coppice gc --keep 0`",
                        id.short()
                    )
                };
                due.extend(self.objects.commit(id).with_context(advice)?);
                let terms = self.daemon.store.refs(|refs| refs.terms(id))?.into_iter();
                self.objects.visitor.extend(terms.flat_map(|terms| terms.policy.into_iter().chain([terms.receipt])));
            }
        }
        Ok(())
    }

    fn unmarked_commits(&self) -> Result<Vec<Id>> {
        let all = self.daemon.store.refs(|refs| refs.commits())?;
        Ok(all.into_iter().map(|commit| commit.id).filter(|id| !self.commits.contains(id)).collect())
    }

    fn lacks(&self, id: Id) -> bool {
        !self.objects.visitor.contains(&id)
    }
}

pub fn collect(daemon: &Daemon, request: Collect, caller: &dyn Caller) -> Result<Collected> {
    let _alone = daemon.collecting.lock();
    daemon.store.check_index()?;
    let keep = request.keep_seconds.map(Duration::from_secs).or(daemon.settings.lock().keep_abandoned);
    let since = keep.and_then(|keep| Timestamp::now().checked_sub(keep).ok()).map_or(0, |time| time.as_second());
    let (before, mut doomed) = (sizes(daemon), daemon.store.all_objects()?);
    let objects = Walker::new(&*daemon.store, HashSet::new());
    // Nothing that is abandoned while this runs is recent enough for a time of zero.
    let since = if keep == Some(Duration::ZERO) { i64::MAX } else { since - 1 };
    let mut marks = Marks { daemon, since, commits: HashSet::new(), objects };
    marks.catch_up()?;
    doomed.retain(|(id, _)| marks.lacks(*id));
    if request.dry_run {
        let steps = before.steps.saturating_sub(doomed.iter().map(|(_, bytes)| bytes).sum());
        let (commits, objects) = (marks.unmarked_commits()?.len() as u64, doomed.len() as u64);
        return Ok(Collected { commits, objects, before, after: Sizes { steps, ..before } });
    }

    // An earlier daemon's layers are read through on first use, which mustn't hold up other work.
    stacks_to_keep(daemon, caller)?;
    let (mut commits, mut objects, mut progress) = (0, 0, progress(caller, "removing objects"));
    for batch in doomed.chunks(OBJECTS_PER_SWEEP).chain(doomed.is_empty().then_some(&[][..])) {
        let sweep = await_sweep(daemon, caller)?;
        marks.catch_up()?;
        sweep_layers(daemon, caller)?.into_iter().try_for_each(|tree| marks.objects.tree(tree))?;
        daemon.engine.backups.clear();
        let unmarked = marks.unmarked_commits()?;
        let batch: Vec<_> = batch.iter().map(|(id, _)| *id).filter(|id| marks.lacks(*id)).collect();
        daemon.reserve.spend_on(|| daemon.store.update_refs(|refs| refs.remove_commits(&unmarked)))?;
        daemon.reserve.spend_on(|| daemon.store.remove(&sweep, &batch))?;
        drop(sweep);
        (commits, objects) = (commits + unmarked.len() as u64, objects + batch.len() as u64);
        progress(objects, Some(doomed.len() as u64));
    }
    let retired = await_sweep(daemon, caller).and_then(|sweep| Ok(daemon.store.retire_wasteful_packs(&sweep)?))?;
    daemon.engine.cleaner.finish();
    if let Err(error) = daemon.store.rewrite(retired) {
        caller.warn(format!("a little of the freed space stays in use until the next gc: {error}"));
    }
    daemon.journal.forget_before(since);
    daemon.reserve.refill();
    drop((marks, doomed));
    crate::sys::release_buffers();
    Ok(Collected { commits, objects, before, after: sizes(daemon) })
}

fn await_sweep<'a>(daemon: &'a Daemon, caller: &dyn Caller) -> Result<Sweep<'a>> {
    let mut progress = progress(caller, "waiting for other work");
    loop {
        if let Some(sweep) = daemon.store.try_sweep(SWEEP_TIMEOUT) {
            return Ok(sweep);
        }
        ensure!(!caller.hung_up().is_set(), "the client left");
        progress(0, None);
        std::thread::sleep(5 * SWEEP_TIMEOUT);
    }
}

/// Keeps the layers that are mounted, and those that a branch's last step would build on. Returns their trees.
fn sweep_layers(daemon: &Daemon, caller: &dyn Caller) -> Result<Vec<Id>> {
    daemon.engine.pool.drop_standbys();
    let _kept = stacks_to_keep(daemon, caller)?;
    daemon.engine.layers.sweep(|folder| daemon.engine.cleaner.remove_now_or_soon(folder))
}

/// One that is damaged isn't worth keeping.
fn stacks_to_keep(daemon: &Daemon, caller: &dyn Caller) -> Result<Vec<Stack>> {
    let mut kept = Vec::new();
    for branch in daemon.store.refs(|refs| refs.branches())? {
        let last = branch.latest();
        kept.extend(
            daemon.engine.nearest_laid_out(last)?.and_then(|tree| daemon.engine.stack(tree, last, caller).ok()),
        );
    }
    for known in daemon.store.refs(|refs| refs.images())? {
        let files = daemon.store.load::<Unpacked>(known.id).ok().map(|image| image.files);
        let laid_out = files.filter(|files| daemon.engine.layers.contains(*files));
        kept.extend(laid_out.and_then(|files| daemon.engine.stack_on(files, &|| Ok(None), caller).ok()));
    }
    Ok(kept)
}

fn sizes(daemon: &Daemon) -> Sizes {
    let on_disk = |names: &[&str]| names.iter().map(|name| disk_usage(&daemon.store.folder().join(name))).sum();
    Sizes {
        steps: daemon.store.used_bytes(),
        index: on_disk(&["index.db", "index.db-wal", "journal"]),
        layers: on_disk(&["layers"]),
        running: on_disk(&["live"]),
    }
}

fn disk_usage(path: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(path).into_iter().flatten();
    entries.filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.blocks() * 512).sum()
}
