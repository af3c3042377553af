//! Lets go of the process images of old steps. Their ids, files and events stay, and `gc` frees the rest.

use std::collections::HashSet;
use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};
use coppice_machine::Caller;
use coppice_runtime::Error;
use coppice_runtime::api::{Thin, Thinned};
use coppice_trace::{Commit, Id, Lineage, Objects, Store};

use crate::daemon::Daemon;
use crate::history::revisions::{branch_in, resolve};

/// The steps up to a commit, newest first, until one is not `is_wanted`.
fn steps_while(store: &Store, tip: Id, mut is_wanted: impl FnMut(&Lineage) -> bool) -> Result<Vec<Lineage>> {
    let mut steps = Vec::new();
    store.refs(|refs| {
        refs.ancestor(tip, |step| {
            let is_wanted = is_wanted(step);
            steps.extend(is_wanted.then_some(*step));
            !is_wanted
        })
    })?;
    Ok(steps)
}

pub fn thin(daemon: &Daemon, Thin { revs, keep_last, keep_every, dry_run }: Thin, _: &dyn Caller) -> Result<Thinned> {
    ensure!(keep_every != Some(0), Error::invalid("cannot keep every 0th step: the number must be 1 or more"));
    let store = &*daemon.store;
    let (mut named, mut kept, mut seen, mut steps) = (HashSet::new(), HashSet::new(), HashSet::new(), Vec::new());
    // Their ids were given out as the way to bring a branch back.
    let mut abandoned = HashSet::<Id>::from_iter(store.refs(|refs| refs.abandoned_after(0))?);
    for rev in &revs {
        named.extend(branch_in(store, rev)?.map(|branch| branch.name));
        let tip = resolve(store, rev)?;
        abandoned.remove(&tip);
        let last = store.refs(|refs| refs.lineage(tip))?.step;
        kept.extend(steps_while(store, tip, |step| last - step.step < keep_last)?.iter().map(|step| step.id));
        steps.extend(steps_while(store, tip, |step| seen.insert(step.id))?);
    }

    kept.extend(abandoned);

    let (mut of_others, mut others) = (HashSet::new(), Vec::new());
    for branch in store.refs(|refs| refs.branches())? {
        if !named.contains(&branch.name) {
            steps_while(store, branch.tip, |step| of_others.insert(step.id))?;
            others.push(branch);
            continue;
        }
        // A branch wakes from its last whole step, or has a machine whose next capture builds on that.
        let is_whole = |step: &Lineage| store.load::<Commit>(step.id).is_ok_and(|commit| commit.is_complete());
        kept.extend(store.refs(|refs| refs.ancestor(branch.tip, is_whole))?.map(|step| step.id));
        kept.extend(branch.saved);
    }

    let (mut thinned, mut shared) = (Vec::new(), HashSet::new());
    for Lineage { id, step, .. } in steps {
        let is_kept = kept.contains(&id) || keep_every.is_some_and(|every| step.is_multiple_of(every));
        if !is_kept && store.load::<Commit>(id)?.processes.is_some() {
            if of_others.contains(&id) { _ = shared.insert(id) } else { thinned.push(id) }
        }
    }
    if !dry_run && !thinned.is_empty() {
        daemon
            .reserve
            .spend_on(|| store.update_refs(|refs| thinned.iter().try_for_each(|id| refs.set_thinned(*id, true))))?;
        daemon.has_garbage.store(true, Ordering::SeqCst);
        *daemon.rewritten.lock() = jiff::Timestamp::now();
    }
    let mut sharers = Vec::new();
    for branch in others.into_iter().filter(|_| !shared.is_empty()) {
        let found = store.refs(|refs| refs.ancestor(branch.tip, |step| shared.contains(&step.id)))?;
        sharers.extend(found.map(|_| branch.name));
    }
    Ok(Thinned { steps: thinned.len() as u64, shared: shared.len() as u64, sharers })
}
