//! Finds every object that a commit needs.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use coppice_checkpoint::Image;
use coppice_machine::AgentRecord;
use coppice_policy::Policy;
use coppice_trace::{Commit, Content, Event, Id, Knot, MAX_DEPTH, Objects, Rope, Store, directory};

/// How deeply parts may nest. A large folder's listing takes several levels.
const MAX_PARTS_DEEP: usize = 2 * MAX_DEPTH;

/// The same bytes can be both a file's and a listing's, so an id alone doesn't say what was walked.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Listing(Id),
    Image(Id),
    PageTable(Id),
    Content(Content),
    Knot(Id),
}

impl Visitor for HashSet<Id> {
    fn visit(&mut self, id: Id) -> Result<()> {
        self.insert(id);
        Ok(())
    }
}

pub struct Walker<'a, V, O = Store> {
    store: &'a O,
    /// Is given each object, some more than once.
    pub visitor: V,
    /// What is wrong with each part seen so far, since steps share most of theirs.
    walked: HashMap<Part, Option<String>>,
    depth: usize,
}

pub trait Visitor {
    fn visit(&mut self, id: Id) -> Result<()>;

    /// For a blob of a process's memory.
    fn visit_pages(&mut self, id: Id) -> Result<()> {
        self.visit(id)
    }
}

impl<'a, V: Visitor, O: Objects> Walker<'a, V, O> {
    pub fn new(store: &'a O, visitor: V) -> Self {
        Self { store, visitor, walked: HashMap::new(), depth: 0 }
    }

    /// Returns the commits that it needs, which it doesn't walk.
    pub fn commit(&mut self, id: Id) -> Result<Vec<Id>> {
        self.visitor.visit(id)?;
        let commit: Commit = self.store.load(id)?;
        self.policy(commit.policy)?;
        self.events(&commit.events)?;
        if let Some(id) = commit.agent {
            self.visitor.visit(id)?;
            let record: AgentRecord = self.store.load(id)?;
            self.content(record.input)?;
            record.gateway.ropes().try_for_each(|rope| self.rope(rope))?;
        }
        commit.processes.into_iter().try_for_each(|id| self.image(id))?;
        // A replay needs these, and no other history keeps them.
        let merged = |event: &Event| match event {
            Event::Merged { from, base: Some(base), first_made_on, of_folder: true, .. } => {
                [*first_made_on, Some(*from), Some(*base)]
            }
            Event::Merged { first_made_on, .. } => [*first_made_on, None, None],
            _ => [None; 3],
        };
        self.tree(commit.files)?;
        Ok(commit
            .events
            .iter()
            .flat_map(merged)
            .flatten()
            .chain(Event::interim_in(&commit.events))
            .chain(commit.parents)
            .collect())
    }

    pub fn image(&mut self, id: Id) -> Result<()> {
        self.part(Part::Image(id))
    }

    /// Whether it has been through all of a content.
    pub fn has_walked(&self, content: Content) -> bool {
        self.walked.contains_key(&Part::Content(content))
    }

    pub fn policy(&mut self, id: Id) -> Result<()> {
        self.visitor.visit(id)?;
        self.store.load::<Policy>(id)?.image.map_or(Ok(()), |image| self.tree(image.files))
    }

    pub fn events(&mut self, events: &[Event]) -> Result<()> {
        let events = || events.iter().flat_map(Event::with_undone);
        for event in events() {
            if let Event::Narrowed { policy } | Event::Allowed { policy, .. } = event {
                self.visitor.visit(*policy)?;
            }
        }
        events().flat_map(Event::contents).try_for_each(|content| self.content(content))?;
        events().filter_map(Event::rope).try_for_each(|rope| self.rope(rope))
    }

    pub fn content(&mut self, content: Content) -> Result<()> {
        self.part(Part::Content(content))
    }

    /// From the far end, and so without recursion: a strand has a knot for each message.
    fn rope(&mut self, rope: Rope) -> Result<()> {
        let (mut due, mut unknown) = (vec![rope.id], Vec::new());
        while let Some(id) = due.pop() {
            if !self.walked.contains_key(&Part::Knot(id)) {
                due.extend(self.store.load::<Knot>(id).into_iter().flat_map(|knot| knot.before));
                unknown.push(id);
            }
        }
        unknown.into_iter().rev().for_each(|id| drop(self.part(Part::Knot(id))));
        self.part(Part::Knot(rope.id))
    }

    pub fn tree(&mut self, id: Id) -> Result<()> {
        if id == directory::empty() { Ok(()) } else { self.part(Part::Listing(id)) }
    }

    fn part(&mut self, part: Part) -> Result<()> {
        if !self.walked.contains_key(&part) {
            anyhow::ensure!(self.depth < MAX_PARTS_DEEP, "its files lie more than {MAX_DEPTH} folders deep");
            self.depth += 1;
            let fault = self.inside(part).err().map(|error| format!("{error:#}"));
            self.depth -= 1;
            self.walked.insert(part, fault);
        }
        self.walked[&part].clone().map_or(Ok(()), |fault| Err(anyhow::Error::msg(fault)))
    }

    fn inside(&mut self, part: Part) -> Result<()> {
        match part {
            Part::Content(Content { size: 0, .. }) => Ok(()),
            Part::Content(content) => {
                self.visitor.visit(content.id)?;
                content.chunks(self.store)?.into_iter().try_for_each(|(_, id)| self.visitor.visit(id))
            }
            Part::Knot(id) => {
                self.visitor.visit(id)?;
                let Knot { before, content } = self.store.load(id)?;
                before
                    .into_iter()
                    .map(Part::Knot)
                    .chain(content.map(Part::Content))
                    .try_for_each(|part| self.part(part))
            }
            Part::Image(id) => {
                self.visitor.visit(id)?;
                let image: Image = self.store.load(id)?;
                let mut parts = image.page_tables().map(Part::PageTable).chain(image.contents().map(Part::Content));
                parts.try_for_each(|part| self.part(part))
            }
            Part::PageTable(id) => {
                self.visitor.visit(id)?;
                Image::pages_in(self.store, id)?.into_iter().try_for_each(|id| self.visitor.visit_pages(id))
            }
            Part::Listing(id) => {
                self.visitor.visit(id)?;
                let (parts, nodes) = directory::parts(self.store, id)?;
                nodes
                    .values()
                    .filter_map(|node| node.content())
                    .try_for_each(|content| self.part(Part::Content(content)))?;
                parts
                    .into_iter()
                    .chain(nodes.values().filter_map(|node| node.entries()))
                    .try_for_each(|id| self.tree(id))
            }
        }
    }
}
