//! Puts a branch back to a step, having saved what that replaces.

use anyhow::{Result, bail};
use coppice_sandbox::Policy;
use coppice_trace::model::Order;
use coppice_trace::{Branch, Commit, Event, Id, Objects};

use super::branches::cannot;
use super::compensation::Aftermath;
use super::present::Source;
use super::saves::moved_to;
use crate::Error;
use crate::api::{Rollback, RolledBack};
use crate::live::{Live, Origin};
use crate::runtime::{Caller, Runtime};
use crate::supervision::Supervisor;

impl Runtime {
    /// Refuses a rollback that can't be done. Otherwise gives the policy and the orders that the branch is to have.
    fn check_rollback(&self, request: &Rollback, action: &str, source: &Source) -> Result<(Id, Vec<Order>)> {
        let (rev, files_only) = (&request.rev, request.files_only || source.is_files_only);
        let Some(policy) = self.shared_policy(self.branch(&request.branch)?.policy, self.policy_at(rev, source.id)?)?
        else {
            let error = Error::conflict(format!(
                "cannot {action}: that step ran on another project or with another environment"
            ));
            bail!(error.hint(format!("start a branch from it with `coppice fork {rev} NAME`")));
        };
        self.check_restorable(action, source.id, &source.commit, files_only)?;
        let given = (request.orders.clone(), request.same_budget);
        Ok((policy, self.orders_for((rev, source.id, &source.commit), files_only, given)?))
    }

    pub fn rollback(&self, request: Rollback, caller: &dyn Caller) -> Result<RolledBack> {
        let name = &self.branch(&request.branch)?.name;
        let action = format!("roll {name} back to {}", request.rev);
        // Its own name means the branch as it is once its command has been ended.
        let other = (request.rev != *name).then(|| self.source_at(&request.rev, caller)).transpose()?;
        // A refusal mustn't end the command that is running.
        other.iter().try_for_each(|source| self.check_rollback(&request, &action, source).map(drop))?;
        let mut turn = self.urgent_turn(name)?;
        let is_restart = other.is_none();
        let source = other.map_or_else(|| self.source_in(&mut turn, name), Ok)?;
        // Another rollback may have narrowed it meanwhile.
        let (policy, orders) = self.check_rollback(&request, &action, &source)?;
        let (former, abandoned) = match is_restart {
            true => (self.branch(name)?, source.id),
            false => self.save_before(&action, &mut turn, name, request.force)?,
        };

        // The old sandbox stays until the new one is there.
        let Source { id, commit, is_files_only } = source;
        let (files_only, reseed) = (request.files_only || is_files_only, request.reseed);
        let origin = Origin { id, commit: &commit, policy, files_only, reseed };
        let live = self
            .check_permitted(origin)
            .and_then(|()| (!former.is_paused).then(|| Live::start(self, origin, caller)).transpose());
        let live = live.map_err(|error| cannot(&action, error, &commit, files_only))?;

        let news = origin.events(Event::RolledBack { from: former.tip, to: id, files_only, reseed });
        let mut branch = Branch { orders, policy, ..moved_to(&former, id, &commit, self.is_pulled(id)?) };
        // The effects since the last step stand, with their undo actions, if their work does.
        let keeps_work = former.saved == Some(id);
        if keeps_work {
            branch.pending = former.pending.clone();
        }
        branch.pending.extend(news.clone());
        let left = Branch { tip: abandoned, ..former.clone() };
        self.store.update_refs(|refs| refs.abandon(&left).and_then(|()| refs.set_branch(&branch)))?;
        let interim = self.last_interim(&former, turn.live.as_ref().and_then(|live| live.recorder.lock().interim()));
        turn.replace(None);
        self.journal.publish(name, news);

        // Before the new sandbox has a way out, or an undo action might undo its work.
        let policy_before = self.store.load::<Policy>(former.policy)?.into();
        let mut aftermath =
            Aftermath::of(Supervisor { runtime: self.shared(), branch: name.clone(), policy: policy_before });
        let announced = std::mem::take(&mut *turn.slot.announced.lock());
        former
            .pending
            .iter()
            .filter(|_| !keeps_work)
            .chain(&announced)
            .rev()
            .for_each(|event| _ = aftermath.add(event, None));
        let unkept = Some(interim).filter(|interim| *interim != former.tip && !is_restart && !keeps_work);
        let compensated = aftermath.add_interims(unkept).and_then(|()| aftermath.add_steps(former.tip, branch.tip));
        live.into_iter().try_for_each(|live| self.install(&mut turn, &branch, live, caller))?;
        self.warm.note_use(origin);
        if let Err(error) = compensated {
            caller.warn(format!("the effects of some abandoned steps could not be read: {error:#}"));
        }
        if policy != former.policy {
            caller.warn(format!("{name} now allows no more than {} does", request.rev));
        }
        let Aftermath { compensated, not_undone, applied, .. } = aftermath;
        let abandoned_complete = self.store.load::<Commit>(abandoned).map_or(true, |commit| commit.is_complete());
        Ok(RolledBack {
            branch: self.describe(&branch)?,
            abandoned,
            abandoned_complete,
            compensated,
            not_undone,
            applied,
        })
    }
}
