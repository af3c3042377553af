//! The files that two steps both started from.

use std::collections::{BinaryHeap, HashMap};
use std::path::Path;

use anyhow::Result;
use coppice_policy::Policy;
use coppice_trace::merge::{self, Edit, Tree};
use coppice_trace::{Commit, Event, Id, Meta, Node, Objects, OnConflict, Store, Writer, diff, directory};

use crate::history::revisions::origin_of;

const OURS: u8 = 1;
const THEIRS: u8 = 2;
/// An ancestor of a common one.
const OLDER: u8 = 4;

/// Outside the project, a merge of the project alone has joined nothing.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    Project,
    Elsewhere,
}

/// The common ancestors that no later common one descends from. It walks back only as far as the histories differ.
pub fn nearest_common(objects: &impl Objects, ours: &[Id], theirs: Id, scope: Scope) -> Result<Vec<Id>> {
    let (mut reached, mut due, mut found) = (HashMap::<Id, u8>::new(), BinaryHeap::new(), Vec::new());
    let mut arrivals: Vec<_> = ours.iter().map(|id| (*id, OURS)).chain([(theirs, THEIRS)]).collect();
    loop {
        for (id, from) in arrivals {
            let known = reached.entry(id).or_default();
            if *known | from != *known {
                *known |= from;
                let Commit { time, step, mut parents, events, .. } = objects.load(id)?;
                let was_left_out = |id: &Id| {
                    events
                        .iter()
                        .any(|event| matches!(event, Event::Merged { from, project_only: true, .. } if from == id))
                };
                parents.retain(|parent| scope == Scope::Project || !was_left_out(parent));
                parents.extend(Event::interim_in(&events));
                due.push((time, step, id, parents));
            }
        }
        let is_open = due.iter().any(|(_, _, id, _)| reached[id] & OLDER == 0);
        let Some((_, _, id, parents)) = due.pop().filter(|_| is_open) else { break };
        let mut from = reached[&id];
        if from == OURS | THEIRS {
            found.extend((!found.contains(&id)).then_some(id));
            from |= OLDER;
        }
        arrivals = parents.into_iter().map(|parent| (parent, from)).collect();
    }
    found.retain(|id| reached[id] & OLDER == 0);
    Ok(found)
}

/// A base without the user's edits, which lead from `before` to `after`. Where those can't be taken out, it gets a node
/// that no file is like, so that the path conflicts. Git's folders stay, since refs have rules of their own.
pub fn without_edits(writer: &mut Writer, base: Id, [before, after]: [Id; 2], policy: &Policy) -> Result<Id> {
    let mut changes = diff::changes(writer, Path::new("/"), after, before)?;
    changes.retain(|it| it.path.starts_with(&policy.project) && !it.path.iter().any(|name| name == ".git"));
    let mut plan = merge::plan(writer, changes, before, &Tree(base), &|_| OnConflict::Refuse)?;
    plan.edits.extend(plan.conflicts.into_iter().map(|path| Edit {
        path,
        old_mode: None,
        new: Some(Node::whiteout()),
    }));
    Ok(Tree(base).edited(writer, plan.edits)?)
}

/// A tree that has another's version of some paths.
pub fn with_paths_of<'a>(
    writer: &mut Writer,
    mut tree: Id,
    other: Id,
    paths: impl IntoIterator<Item = &'a Path>,
) -> Result<Id> {
    for path in paths {
        let node = directory::find(writer, other, path)?;
        tree = with_node(writer, tree, path, node)?;
    }
    Ok(tree)
}

/// Whether `newer` has the project's changes of `older`, or is that.
pub fn leads_to(objects: &impl Objects, older: Id, newer: Id) -> Result<bool> {
    Ok(nearest_common(objects, &[older], newer, Scope::Project)?.contains(&older))
}

/// A tree with another node at a path, or none. That has no effect where the folder above is missing.
fn with_node(writer: &mut Writer, tree: Id, path: &Path, node: Option<Node>) -> Result<Id> {
    let cleared = Tree(tree).edited(writer, [Edit { path: path.to_owned(), old_mode: None, new: None }])?;
    let above = path.parent().map(|parent| directory::find(writer, cleared, parent)).transpose()?.flatten();
    match node.filter(|_| path.parent() == Some("/".as_ref()) || above.is_some_and(|above| above.entries().is_some())) {
        Some(node) => Ok(directory::graft(writer, cleared, path, node, &|_| Meta::default())?),
        None => Ok(cleared),
    }
}

/// Stores the tree that `make` gives, so that it can be read without the writer. It lasts while the store is in use.
pub fn stored_tree(store: &Store, make: impl FnOnce(&mut Writer) -> Result<Id>) -> Result<Id> {
    let mut writer = store.writer();
    let tree = make(&mut writer)?;
    if !store.contains(tree)? {
        writer.commit_lazily(|_| Ok(()))?;
    }
    Ok(tree)
}

/// Where branches have merged each other there are several bases, and then it is the merge of those. `start` is the
/// tree at step 0 of the side whose changes are wanted.
pub fn base_tree(store: &Store, writer: &mut Writer, bases: &[Id], start: Id, scope: Scope) -> Result<Id> {
    joined_tree(store, writer, bases, (start, scope), OnConflict::Refuse)
}

/// With [`OnConflict::Take`], a later one of the commits overrides.
pub fn joined_tree(
    store: &Store,
    writer: &mut Writer,
    bases: &[Id],
    (start, scope): (Id, Scope),
    on_conflict: OnConflict,
) -> Result<Id> {
    let Some((last, others)) = bases.split_last() else { return Ok(start) };
    let (its_start, mut theirs) = (origin_of(store, *last)?.files, writer.load::<Commit>(*last)?.files);
    // What two branches that were started apart differed in then is the work of neither.
    if its_start != start {
        theirs = merged(writer, its_start, start, theirs, OnConflict::Take)?;
    }
    if others.is_empty() {
        return Ok(theirs);
    }
    let older = nearest_common(writer, others, *last, scope)?;
    let (older, ours) = (
        base_tree(store, writer, &older, start, scope)?,
        joined_tree(store, writer, others, (start, scope), on_conflict)?,
    );
    merged(writer, older, ours, theirs, on_conflict)
}

/// At a conflict neither version is a base for both sides, so the one before them is.
fn merged(writer: &mut Writer, older: Id, ours: Id, theirs: Id, on_conflict: OnConflict) -> Result<Id> {
    let changes = diff::changes(writer, Path::new("/"), older, theirs)?;
    let mut plan = merge::plan(writer, changes, theirs, &Tree(ours), &|_| on_conflict)?;
    for path in plan.conflicts {
        plan.edits.push(Edit { new: directory::find(writer, older, &path)?, path, old_mode: None });
    }
    Ok(Tree(ours).edited(writer, plan.edits)?)
}
