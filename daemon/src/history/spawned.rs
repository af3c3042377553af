//! What a branch's history has of a spawned command.

use anyhow::Result;
use coppice_runtime::api::Step;
use coppice_trace::spawned::{Exited, Spawned};
use coppice_trace::{BranchRef, Commit, Event, Objects, Output, Store};

#[derive(Default)]
pub struct Past {
    pub spawned: Option<Spawned>,
    /// Its output and errors in each step, oldest first.
    pub printed: Vec<[Output; 2]>,
    pub exited: Option<Exited>,
    /// The one that has its exit, or that undid it.
    pub step: Option<Step>,
}

impl Past {
    /// `pending` is what no commit has. It looks back as far as the command's start, or with `only_exit` as its exit.
    pub fn of(store: &Store, head: &BranchRef, pending: Vec<Event>, id: &str, only_exit: bool) -> Result<Self> {
        let (mut past, mut next) = (Self::default(), Some(head.tip));
        past.read(&[head.pending.clone(), pending].concat(), id);
        while let Some(tip) = next.filter(|_| past.spawned.is_none() && !(only_exit && past.exited.is_some())) {
            let (commit, had_exit): (Commit, _) = (store.load(tip)?, past.exited.is_some());
            past.read(&commit.events, id);
            next = commit.parents.first().copied();
            if !had_exit && past.exited.is_some() {
                past.step = Some(Step::new(tip, commit));
            }
        }
        past.printed.reverse();
        Ok(past)
    }

    fn read(&mut self, events: &[Event], wanted: &str) {
        for event in events.iter().flat_map(Event::with_undone).rev() {
            match event {
                Event::Spawned(spawned) if spawned.id == wanted => self.spawned = Some(spawned.clone()),
                Event::SpawnedStreams { id, stdout, stderr, .. } if id == wanted => {
                    self.printed.push([*stdout, *stderr])
                }
                Event::Exited(exited) if exited.id == wanted => _ = self.exited.get_or_insert(exited.clone()),
                _ => {}
            }
        }
    }
}
