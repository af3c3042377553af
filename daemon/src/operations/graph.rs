//! Reads many histories at once, each step that they share only once.

use std::collections::{HashSet, VecDeque};

use anyhow::Result;
use coppice_machine::Caller;
use coppice_runtime::api::{Graph, Step};
use coppice_trace::{Commit, Id, Objects, Store};

use crate::daemon::Daemon;
use crate::history::revisions::resolve;
use crate::operations::read::with_notes;

pub fn graph(daemon: &Daemon, Graph { revs, depth }: Graph, caller: &dyn Caller) -> Result<Vec<Step>> {
    let tips = if revs.is_empty() {
        all_tips(&daemon.store)?
    } else {
        revs.iter().map(|rev| resolve(&daemon.store, rev)).collect::<Result<_>>()?
    };
    // Breadth first, so that a step is first met on its shortest way.
    let mut due = VecDeque::from_iter(tips.into_iter().map(|tip| (tip, 0)));
    let (mut seen, mut steps) = (HashSet::new(), Vec::new());
    while let Some((id, distance)) = due.pop_front() {
        if depth.is_some_and(|depth| distance >= depth) || !seen.insert(id) {
            continue;
        }
        match daemon.store.load::<Commit>(id) {
            Ok(commit) if let Some(step) = commit.saved_after() => due.push_front((step, distance)),
            Ok(mut commit) => {
                // What was merged between two steps is drawn as coming from the first of them.
                for merged in commit.parents.iter_mut().skip(1) {
                    *merged =
                        daemon.store.load::<Commit>(*merged).ok().and_then(|it| it.saved_after()).unwrap_or(*merged);
                }
                due.extend(commit.parents.iter().map(|parent| (*parent, distance + 1)));
                steps.push(with_notes(&daemon.store, id, commit)?);
            }
            Err(error @ (coppice_trace::Error::Damaged(_) | coppice_trace::Error::Missing(_))) => {
                caller.warn(format!("the step {} can't be read: {error}; `coppice verify` says more", id.short()));
            }
            Err(error) => return Err(error.into()),
        }
    }
    steps.sort_by_key(|step| (step.commit.step, step.commit.time));
    Ok(steps)
}

fn all_tips(store: &Store) -> Result<Vec<Id>> {
    let (branches, abandoned) = store.refs(|refs| Ok((refs.branches()?, refs.abandoned_after(i64::MIN)?)))?;
    Ok(branches.iter().map(|branch| branch.tip).chain(abandoned).collect())
}
