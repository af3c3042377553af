//! Runs the undo actions of effects that a branch leaves behind, and lists those that stay.

use std::collections::HashSet;

use anyhow::Result;
use coppice_machine::Supervisor;
use coppice_runtime::api::PastEffect;
use coppice_trace::effect::Reversibility;
use coppice_trace::{Commit, Event, Id, Objects, Store};

use crate::history::bases::{Scope, nearest_common};
use crate::history::revisions::history;

/// The undoing of one rollback's or one refusal's effects, which must be added newest first.
pub struct Compensation<'a> {
    store: &'a Store,
    supervisor: Supervisor,
    /// The commits that have been added. Merges can lead to one commit by several ways.
    seen: HashSet<Id>,
    pub compensated: Vec<PastEffect>,
    pub not_undone: Vec<PastEffect>,
    /// The steps that `apply` wrote to the real folder.
    pub applied: Vec<u64>,
}

impl<'a> Compensation<'a> {
    pub fn new(store: &'a Store, supervisor: Supervisor) -> Self {
        Self {
            store,
            supervisor,
            seen: HashSet::new(),
            compensated: Vec::new(),
            not_undone: Vec::new(),
            applied: Vec::new(),
        }
    }

    /// Adds the effects of the steps that lead to `from` and not to `to`.
    pub fn add_steps(&mut self, from: Id, to: Id) -> Result<()> {
        let store = self.store;
        let lineage = |id: Option<Id>| id.map(|id| store.refs(|refs| refs.lineage(id))).transpose();
        let (mut left, mut kept) = (lineage(Some(from))?, lineage(Some(to))?);
        while let Some(step) = left.filter(|_| left != kept) {
            if let Some(later) = kept.filter(|kept| kept.step > step.step) {
                kept = lineage(later.parent)?;
                continue;
            }
            let commit: Commit = store.load(step.id)?;
            self.add_commit(step.id, &commit)?;
            for merged in commit.parents.iter().skip(1) {
                let shared = nearest_common(store, &commit.parents[..1], *merged, Scope::Project)?;
                for found in
                    history(store, *merged).take_while(|found| !found.as_ref().is_ok_and(|(id, _)| shared.contains(id)))
                {
                    found.and_then(|(id, commit)| self.add_commit(id, &commit))?;
                }
            }
            self.add_applied(step.id, step.step)?;
            self.add_interims(Event::interim_in(&commit.events))?;
            left = lineage(step.parent)?;
        }
        Ok(())
    }

    fn add_applied(&mut self, id: Id, step: u64) -> Result<()> {
        if self.store.refs(|refs| refs.is_applied(id))? && self.applied.last() != Some(&step) {
            self.applied.push(step);
        }
        Ok(())
    }

    /// Notes which interim commits between two steps were applied, from the latest. Each counts as the step before it.
    pub fn add_interims(&mut self, mut latest: Option<Id>) -> Result<()> {
        while let Some(id) = latest {
            let commit: Commit = self.store.load(id)?;
            self.add_applied(id, commit.step)?;
            latest = Event::interim_in(&commit.events);
        }
        Ok(())
    }

    pub fn add_commit(&mut self, id: Id, commit: &Commit) -> Result<()> {
        if !self.seen.insert(id) {
            return Ok(());
        }
        let store = self.store;
        let events: Vec<_> = (0..).zip(commit.events.iter().flat_map(Event::with_undone)).collect();
        for (place, event) in events.into_iter().rev() {
            let has_undo = matches!(event.mark(), Some(Reversibility::Compensable { .. }));
            if has_undo && store.is_pulled(id)? {
                let reason = Some("its undo action is another store's".to_owned());
                self.not_undone.push(PastEffect { step: Some(commit.step), effect: event.clone(), reason });
                continue;
            }
            let is_done = has_undo && store.refs(|refs| refs.is_compensated(id, place))?;
            if !is_done && self.add(event, Some(commit)) {
                store.update_refs(|refs| refs.set_compensated(id, place))?;
            }
        }
        Ok(())
    }

    /// Undoes one event's effect, or notes why it stays. Returns whether its undo action ran and succeeded.
    pub fn add(&mut self, event: &Event, commit: Option<&Commit>) -> bool {
        let owner = commit.map(|commit| &commit.branch).filter(|owner| **owner != self.supervisor.branch);
        let outcome = match (event.mark(), owner) {
            (None | Some(Reversibility::Reversible), _) => return false,
            (Some(Reversibility::Compensable { .. }), Some(owner)) => {
                Err(format!("only a rollback of {owner} undoes it"))
            }
            (Some(Reversibility::Compensable { undo }), None) => self
                .supervisor
                .run_hook(undo, event, &|| false)
                .map_err(|cause| format!("its undo action failed: {cause}")),
            _ => Err("it is irreversible".to_owned()),
        };
        let effect =
            PastEffect { step: commit.map(|commit| commit.step), effect: event.clone(), reason: outcome.clone().err() };
        if outcome.is_ok() { &mut self.compensated } else { &mut self.not_undone }.push(effect);
        outcome.is_ok()
    }

    /// The warnings about what stays of a step that a review undid. Model calls always stay, and are left out.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let mut lines: Vec<_> = self
            .not_undone
            .iter()
            .filter(|each| !matches!(each.effect, Event::ModelResponse(_)))
            .map(ToString::to_string)
            .collect();
        lines.dedup();
        lines.into_iter().map(|line| format!("not undone: {line}"))
    }
}
