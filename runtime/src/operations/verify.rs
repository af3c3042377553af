//! Checks that every object is intact, and that every step has all that it names.

use std::collections::HashSet;

use anyhow::Result;
use coppice_trace::{Error, Id, Objects, Store};

use super::reach::{Visitor, Walker};
use crate::api::{Verified, Verify};
use crate::runtime::{Caller, Runtime, progress};

impl Runtime {
    pub fn verify(&self, _: Verify, caller: &dyn Caller) -> Result<Verified> {
        let store = &*self.store;
        let mut problems: Vec<_> =
            store.index_faults()?.into_iter().map(|fault| format!("the index is damaged: {fault}")).collect();
        // In this order, so that a step that is committed meanwhile can't seem to lack anything.
        let (branches, commits) = (store.refs(|refs| refs.branches())?, store.refs(|refs| refs.commits())?);
        let objects = store.all_objects()?;

        let (mut intact, mut progress) = (HashSet::new(), progress(caller, "checking objects"));
        for (done, (id, _)) in (0..).zip(&objects) {
            match store.get(*id) {
                Ok(_) => drop(intact.insert(*id)),
                Err(error) => problems.push(error.to_string()),
            }
            progress(done, Some(objects.len() as u64));
        }
        let mut walker = Walker::new(store, Intact(store, intact));
        for commit in &commits {
            let parents = walker.commit(commit.id);
            if let Err(error) =
                parents.and_then(|parents| parents.into_iter().try_for_each(|id| walker.visitor.visit(id)))
            {
                problems.push(format!("step {} ({}) can't be restored whole: {error}", commit.step, commit.id.short()));
            }
        }
        let known: HashSet<_> = commits.iter().map(|commit| commit.id).collect();
        for branch in &branches {
            let lost = [branch.tip].into_iter().chain(branch.saved).filter(|id| !known.contains(id));
            problems.extend(
                lost.map(|id| format!("the branch {} points to {}, which is no commit", branch.name, id.short())),
            );
        }
        Ok(Verified { objects: objects.len() as u64, commits: commits.len() as u64, problems })
    }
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
