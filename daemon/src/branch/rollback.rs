//! Puts a branch back to a commit, and undoes the effects that this leaves behind.

use anyhow::Result;
use coppice_machine::{Caller, Machine, StartPoint};
use coppice_policy::Policy;
use coppice_runtime::api::PastEffect;
use coppice_trace::model::Order;
use coppice_trace::{BranchRef, Event, Id, LogFailure, Objects};

use super::BranchGuard;
use super::compensation::Compensation;
use super::refs::{moved_to, options_of_start};
use crate::history::policies::start_events;

/// Where a rollback leads.
pub struct Target<'a> {
    pub from: StartPoint<'a>,
    /// The new machine. It is started first, so that a failure leaves the old one running. None for a paused branch.
    pub machine: Option<Machine>,
    pub orders: Vec<Order>,
    /// The commit that has what the rollback replaces.
    pub abandoned: Id,
    /// Whether it leads to the branch's own present.
    pub is_restart: bool,
}

/// The effects of what a rollback has left behind.
pub struct LeftBehind {
    pub compensated: Vec<PastEffect>,
    pub not_undone: Vec<PastEffect>,
    /// The steps that `apply` wrote to the real folder.
    pub applied: Vec<u64>,
}

impl BranchGuard {
    pub fn roll_back(&mut self, target: Target, caller: &dyn Caller) -> Result<LeftBehind> {
        let Target { from, machine, orders, abandoned, is_restart } = target;
        let StartPoint { id, commit, policy, files_only, reseed } = from;
        let (branch, former) = (self.branch.clone(), self.head()?);
        let store = &*branch.shared.store;
        let news = start_events(store, from, Event::RolledBack { from: former.tip, to: id, files_only, reseed })?;
        let is_pulled = store.is_pulled(id)?;
        let mut head =
            BranchRef { orders, policy, is_paused: machine.is_none(), ..moved_to(&former, id, commit, is_pulled) };
        // The effects since the last step stand, with their undo actions, if their work does.
        let keeps_work = former.saved == Some(id);
        if keeps_work {
            head.pending = former.pending.clone();
        }
        head.pending.extend(news.clone());
        let interim = self.last_interim()?;
        let left = BranchRef { tip: abandoned, ..former.clone() };
        store.update_refs(|refs| refs.abandon(&left).and_then(|()| refs.set_branch(&head)))?;
        let window = self.agent().and_then(|agent| agent.io().console.terminal);
        self.end_machine();
        // Even if it was suspended.
        branch.followers.pause(None, &coppice_machine::Pause::Lost);
        branch.publish(news);
        branch.redraw(from).or_warn("draw the agent's screen again");

        // Before the new machine has a network, or an undo action might undo its work.
        let mut compensation = Compensation::new(store, branch.supervisor(store.load::<Policy>(former.policy)?.into()));
        let uncommitted = branch.log.take_published();
        for event in former.pending.iter().filter(|_| !keeps_work).chain(&uncommitted).rev() {
            compensation.add(event, None);
        }
        let unkept = Some(interim).filter(|interim| *interim != former.tip && !is_restart && !keeps_work);
        let read = compensation.add_interims(unkept).and_then(|()| compensation.add_steps(former.tip, head.tip));
        if let Some(machine) = machine {
            if let Some((agent, window)) = machine.agent().zip(window).filter(|_| branch.subscribers.have_screen()) {
                agent.io().console.resize(window).or_debug("give the agent its window's size");
            }
            self.install(&head, machine, caller)?;
        }
        if let Err(error) = read {
            caller.warn(format!("the effects of some abandoned steps could not be read: {error:#}"));
        }
        let Compensation { compensated, not_undone, applied, .. } = compensation;
        Ok(LeftBehind { compensated, not_undone, applied })
    }

    /// Starts the branch again from its tip, as a replay's recording did: under a narrower policy, or else without its
    /// processes.
    pub fn restart(&mut self, narrower: Option<Id>, caller: &dyn Caller) -> Result<()> {
        let (shared, head) = (self.branch.shared.clone(), self.head()?);
        let _in_use = shared.store.in_use();
        let (tip, commit) = (head.tip, shared.store.load(head.tip)?);
        let files_only = narrower.is_none() || options_of_start(&head).files_only;
        let from = StartPoint { policy: narrower.unwrap_or(head.policy), files_only, ..StartPoint::at(tip, &commit) };
        let machine = shared.start_machine(from, caller)?;
        let pending =
            start_events(&shared.store, from, Event::RolledBack { from: tip, to: tip, files_only, reseed: false })?;
        let head = BranchRef { pending, policy: from.policy, ..head };
        self.set_head(&head)?;
        self.install(&head, machine, caller)
    }
}
