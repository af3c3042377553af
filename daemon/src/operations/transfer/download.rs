//! Fetches a history's objects. Its bulk is stored as it comes, so a later try fetches only the rest.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use coppice_machine::{Caller, progress};
use coppice_remote::{Remote, Traffic};
use coppice_trace::codec::PAGE;
use coppice_trace::{Commit, Id, LogFailure, Objects, Store, Writer};

use super::{Label, walk_history};
use crate::history::reach::Walker;

/// A broken pull loses at most this much.
const BATCH_BYTES: usize = 16 << 20;

/// The store, and behind it the remote's objects that name others.
pub struct Outline<'a> {
    store: &'a Store,
    remote: &'a Remote,
    caller: &'a dyn Caller,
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
        let outcome = self.remote.fetch(&due, traffic, |id, bytes| {
            fetched.insert(id, bytes);
            still_wanted(self.caller)
        });
        // Damage to another is nothing to this one.
        let failure =
            || std::io::Error::other(outcome.err().map(|error| format!("{error:#}")).unwrap_or_default()).into();
        fetched.get(&id).cloned().ok_or_else(failure)
    }
}

fn still_wanted(caller: &dyn Caller) -> Result<()> {
    ensure!(!caller.hung_up().is_set(), "the client left");
    Ok(())
}

/// Memory stays as a step stores it. The rest is compressed, which also keeps a rebuilt index from taking it for a commit.
fn keep(writer: &mut Writer, bytes: &[u8]) -> Result<()> {
    Ok(if bytes.len().is_multiple_of(PAGE) { writer.put(bytes) } else { writer.put_compressed(bytes) }.map(drop)?)
}

/// A history whose bulk is stored.
pub struct Arrived<'a> {
    /// Holds the rest.
    pub writer: Writer<'a>,
    pub commits: HashMap<Id, Commit>,
    pub traffic: Traffic,
}

impl<'a> Outline<'a> {
    pub fn new(store: &'a Store, remote: &'a Remote, caller: &'a dyn Caller) -> Self {
        Self { store, remote, caller, fetched: RefCell::default() }
    }

    pub fn fetch(self, tip: Id, label: &Label) -> Result<Arrived<'a>> {
        let (store, remote, caller) = (self.store, self.remote, self.caller);
        let mut walker = Walker::new(&self, HashSet::new());
        let ids = walk_history(&mut walker, tip)?;
        walker.policy(label.policy)?;
        let mut answers = label.answers.iter().filter(|(_, after, _)| ids.contains(after));
        answers.try_for_each(|(.., response)| walker.content(response.body))?;
        let commits = ids.into_iter().map(|id| Ok((id, self.load(id)?))).collect::<Result<HashMap<_, _>>>()?;

        let (needed, (mut fetched, mut traffic), mut writer) = (walker.visitor, self.fetched.take(), store.writer());
        fetched.retain(|id, _| needed.contains(id));
        let mut missing = Vec::new();
        for id in needed.into_iter().filter(|id| !fetched.contains_key(id)) {
            missing.extend((!writer.contains(id)?).then_some(id));
        }
        let (mut progress, mut done, mut unsaved) = (progress(caller, "fetching objects"), 0, 0);
        let outcome = remote.fetch(&missing, &mut traffic, |_, bytes| {
            keep(&mut writer, &bytes)?;
            (done, unsaved) = (done + 1, unsaved + bytes.len());
            if unsaved >= BATCH_BYTES {
                std::mem::replace(&mut writer, store.writer()).commit_lazily(|_| Ok(()))?;
                unsaved = 0;
            }
            progress(done, Some(missing.len() as u64));
            still_wanted(caller)
        });
        if let Err(error) = outcome {
            writer.commit_lazily(|_| Ok(())).or_warn("keep what has arrived so far");
            return Err(error);
        }
        for (id, bytes) in fetched {
            if commits.contains_key(&id) { writer.put(&bytes).map(drop)? } else { keep(&mut writer, &bytes)? }
        }
        Ok(Arrived { writer, commits, traffic })
    }
}
