//! Fetches a history's objects. Its bulk is stored as it comes, so a later try fetches only the rest.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use coppice_machine::{Caller, progress};
use coppice_remote::{Fetched, Remote, Traffic};
use coppice_trace::{Commit, Error, Id, LogFailure, Objects, Store, Writer};

use super::{Label, walk_history};
use crate::history::reach::Walker;

/// A broken pull loses at most this much.
const BATCH_BYTES: usize = 16 << 20;

/// The store, and behind it the remote's objects that name others.
pub struct Outline<'a> {
    store: &'a Store,
    remote: &'a Remote,
    caller: &'a dyn Caller,
    label: &'a Label,
    /// The commit that is being pulled, which is whole again if it is so there.
    tip: Option<Id>,
    fetched: RefCell<(HashMap<Id, Vec<u8>>, Traffic)>,
}

impl Objects for Outline<'_> {
    fn get(&self, id: Id) -> coppice_trace::Result<Vec<u8>> {
        let (store, (fetched, traffic)) = (self.store, &mut *self.fetched.borrow_mut());
        if let Some(bytes) = fetched.get(&id).cloned().or_else(|| store.get(id).ok()) {
            return Ok(bytes);
        }
        let mut due = self.remote.structure_beside(id);
        due.retain(|other| *other != id && !fetched.contains_key(other) && !store.contains(*other).unwrap_or(false));
        due.push(id);
        let outcome = self.remote.fetch(&due, traffic, |id, object| {
            let Fetched::Whole(bytes) = object else { return Ok(false) };
            fetched.insert(id, bytes);
            still_wanted(self.caller).map(|()| true)
        });
        // Damage to another is nothing to this one.
        let failure =
            || std::io::Error::other(outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()).into();
        fetched.get(&id).cloned().ok_or_else(failure)
    }

    fn is_thinned(&self, commit: Id) -> coppice_trace::Result<bool> {
        let is_so_there = self.label.thinned.contains(&commit);
        if self.store.refs(|refs| refs.lineage(commit)).is_err() {
            return Ok(is_so_there);
        }
        Ok(self.store.is_thinned(commit)? && (is_so_there || self.tip != Some(commit)))
    }
}

fn still_wanted(caller: &dyn Caller) -> Result<()> {
    ensure!(!caller.hung_up().is_set(), "the client left");
    Ok(())
}

/// Stores a fetched object compressed, which also keeps a rebuilt index from taking it for a commit. Returns false for a
/// delta that is damaged.
fn keep(writer: &mut Writer, id: Id, object: Fetched) -> Result<bool> {
    match object {
        Fetched::Whole(bytes) => Ok(writer.put_compressed(&bytes).map(|_| true)?),
        Fetched::Delta(record, size) => match writer.put_delta(id, record, size) {
            Err(Error::Damaged(_) | Error::Malformed { .. } | Error::Missing(_)) => Ok(false),
            stored => Ok(stored.map(|()| true)?),
        },
    }
}

/// A history whose bulk is stored.
pub struct Arrived<'a> {
    /// Holds the rest.
    pub writer: Writer<'a>,
    pub commits: HashMap<Id, Commit>,
    /// Those of them that are to be without their processes.
    pub thinned: HashSet<Id>,
    pub traffic: Traffic,
}

impl<'a> Outline<'a> {
    pub fn new(store: &'a Store, remote: &'a Remote, label: &'a Label, caller: &'a dyn Caller) -> Self {
        Self { store, remote, caller, label, tip: None, fetched: RefCell::default() }
    }

    pub fn fetch(mut self, tip: Id) -> Result<Arrived<'a>> {
        self.tip = Some(tip);
        let (store, remote, label, caller) = (self.store, self.remote, self.label, self.caller);
        let mut walker = Walker::new(&self, HashSet::new());
        let ids = walk_history(&mut walker, tip)?;
        walker.policy(label.policy)?;
        let mut answers = label.answers.iter().filter(|(_, after, _)| ids.contains(after));
        answers.try_for_each(|(.., response)| walker.content(response.body))?;
        let commits = ids.into_iter().map(|id| Ok((id, self.load(id)?))).collect::<Result<HashMap<_, _>>>()?;

        let mut thinned = HashSet::new();
        for id in commits.keys() {
            thinned.extend(self.is_thinned(*id)?.then_some(*id));
        }

        let (needed, (mut fetched, mut traffic), mut writer) = (walker.visitor, self.fetched.take(), store.writer());
        fetched.retain(|id, _| needed.contains(id));
        let mut missing = Vec::new();
        for id in needed.into_iter().filter(|id| !fetched.contains_key(id)) {
            missing.extend((!writer.contains(id)?).then_some(id));
        }
        let (deltas, whole): (Vec<_>, Vec<_>) =
            missing.into_iter().partition(|id| remote.bases_of(*id).is_some_and(|bases| !bases.is_empty()));
        let mut whole = HashSet::<Id>::from_iter(whole);
        for base in deltas.iter().flat_map(|id| remote.bases_of(*id)).flatten() {
            whole.extend((!writer.contains(base)?).then_some(base));
        }
        let (total, whole) = ((whole.len() + deltas.len()) as u64, Vec::from_iter(whole));
        let (mut progress, mut done, mut unsaved) = (progress(caller, "fetching objects"), 0, 0);
        let mut take = |id, object: Fetched| {
            unsaved += match &object {
                Fetched::Whole(bytes) => bytes.len(),
                Fetched::Delta(record, _) => record.len(),
            };
            let is_intact = keep(&mut writer, id, object)?;
            done += 1;
            if unsaved >= BATCH_BYTES {
                std::mem::replace(&mut writer, store.writer()).commit_lazily(|_| Ok(()))?;
                unsaved = 0;
            }
            progress(done, Some(total));
            still_wanted(caller).map(|()| is_intact)
        };
        let outcome = [whole, deltas].iter().try_for_each(|ids| remote.fetch(ids, &mut traffic, &mut take));
        if let Err(error) = outcome {
            writer.commit_lazily(|_| Ok(())).or_warn("keep what has arrived so far");
            return Err(error);
        }
        for (id, bytes) in fetched {
            if commits.contains_key(&id) { writer.put(&bytes) } else { writer.put_compressed(&bytes) }?;
        }
        Ok(Arrived { writer, commits, thinned, traffic })
    }
}
