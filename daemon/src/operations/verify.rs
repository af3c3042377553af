//! Checks that every object is intact, and that every step has all that it names.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use coppice_machine::{Caller, progress};
use coppice_runtime::api::{Verified, Verify};
use coppice_trace::{Checked, Commit, Error, Id, Lineage, Objects, Store};

use crate::daemon::Daemon;
use crate::history::reach::{Visitor, Walker};

pub fn verify(daemon: &Daemon, _: Verify, caller: &dyn Caller) -> Result<Verified> {
    let (store, mut progress) = (&*daemon.store, progress(caller, "checking objects"));
    store.check_index()?;
    // In this order, so that a step that is committed meanwhile can't seem to lack anything.
    let (branches, commits) = (store.refs(|refs| refs.branches())?, store.refs(|refs| refs.commits())?);
    let Checked { objects, intact, mut problems } = store.check_objects(|done, total| progress(done, Some(total)))?;
    let (mut walker, mut faults) = (Walker::new(store, Intact(store, intact)), HashMap::new());
    for row in &commits {
        check_row(store, row)?;
        // A step is restored without its parents, so one that is damaged is a problem of its own.
        let fault = walker
            .commit(row.id)
            .and_then(|named| named.into_iter().try_for_each(|id| check_is_there(store, id)))
            .err();
        problems.extend(
            fault
                .iter()
                .map(|error| format!("step {} ({}) can't be restored whole: {error}", row.step, row.id.short())),
        );
        faults.insert(row.id, fault);
    }
    for branch in &branches {
        let mut own = [branch.tip].into_iter().chain(branch.saved);
        let fault = own.find_map(|id| {
            faults.get(&id).map_or(Some(Error::Missing(id).to_string()), |fault| Some(fault.as_ref()?.to_string()))
        });
        let pending = walker.visitor.visit(branch.policy).and_then(|()| walker.events(&branch.pending)).err();
        if let Some(fault) = fault.or(pending.map(|error| error.to_string())) {
            let last = store.refs(|refs| refs.ancestor(branch.tip, |step| matches!(faults.get(&step.id), Some(None))));
            let last =
                last.ok().flatten().map(|step| format!("; its last intact step is {}", step.step)).unwrap_or_default();
            problems.push(format!("the branch {} is damaged: {fault}{last}", branch.name));
        }
    }
    problems.extend(daemon.engine.layers.check(store)?);
    Ok(Verified { objects, commits: commits.len() as u64, problems })
}

fn check_row(store: &Store, row: &Lineage) -> Result<()> {
    let agrees = |commit: Commit| {
        (commit.parents.first(), commit.step, commit.files) == (row.parent.as_ref(), row.step, row.files)
    };
    match store.load(row.id).map(agrees) {
        Ok(false) | Err(Error::Missing(_)) => {
            bail!(Error::DamagedIndex(format!("it is wrong about the commit {}", row.id.short())))
        }
        _ => Ok(()),
    }
}

fn check_is_there(store: &Store, id: Id) -> Result<()> {
    Ok(store.refs(|refs| refs.lineage(id)).map(drop)?)
}

struct Intact<'a>(&'a Store, HashSet<Id>);

impl Visitor for Intact<'_> {
    fn visit(&mut self, id: Id) -> Result<()> {
        match self.1.contains(&id) {
            true => Ok(()),
            false if self.0.contains(id)? => Err(Error::Damaged(id).into()),
            false => Err(Error::Missing(id).into()),
        }
    }
}
