//! Checks that every object is intact, and that every step has all that it names.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use coppice_checkpoint::Image;
use coppice_sandbox::Policy;
use coppice_trace::{Commit, Content, Error, Event, Id, Objects, Store, directory};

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
        for (done, id) in (0..).zip(&objects) {
            match store.get(*id) {
                Ok(_) => drop(intact.insert(*id)),
                Err(error) => problems.push(error.to_string()),
            }
            progress(done, Some(objects.len() as u64));
        }
        let mut walker = Walker { store, intact, folders: HashMap::new() };
        for commit in &commits {
            if let Err(error) = walker.commit(commit.id) {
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

struct Walker<'a> {
    store: &'a Store,
    intact: HashSet<Id>,
    /// What is wrong with each listing seen so far, since steps share most of theirs.
    folders: HashMap<Id, Option<String>>,
}

impl Walker<'_> {
    fn object(&self, id: Id) -> Result<()> {
        match self.intact.contains(&id) {
            true => Ok(()),
            false if self.store.contains(id)? => Err(Error::Damaged(id).into()),
            false => Err(Error::Missing(id).into()),
        }
    }

    fn content(&self, content: Content) -> Result<()> {
        content.chunks(self.store)?.into_iter().try_for_each(|(_, id)| self.object(id))
    }

    fn commit(&mut self, id: Id) -> Result<()> {
        let commit: Commit = self.store.load(id)?;
        self.store.load::<Policy>(commit.policy)?;
        commit.parents.iter().try_for_each(|parent| self.object(*parent))?;
        commit.events.iter().flat_map(Event::outputs).try_for_each(|output| self.content(output.content))?;
        if let Some(image) = commit.processes {
            let (pages, contents) = self.store.load::<Image>(image)?.references(self.store)?;
            pages.into_iter().try_for_each(|id| self.object(id))?;
            contents.into_iter().try_for_each(|content| self.content(content))?;
        }
        self.folder(commit.files)
    }

    fn folder(&mut self, id: Id) -> Result<()> {
        if !self.folders.contains_key(&id) {
            let fault = self.entries(id).err().map(|error| error.to_string());
            self.folders.insert(id, fault);
        }
        self.folders[&id].clone().map_or(Ok(()), |fault| Err(anyhow::Error::msg(fault)))
    }

    fn entries(&mut self, id: Id) -> Result<()> {
        for node in directory::list(self.store, id)?.into_values() {
            node.content().map_or(Ok(()), |content| self.content(content))?;
            node.entries().map_or(Ok(()), |entries| self.folder(entries))?;
        }
        Ok(())
    }
}
