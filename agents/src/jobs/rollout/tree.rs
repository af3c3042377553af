//! Grows the tree of runs for a task.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use coppice_runtime::{Error, Id, api};
use serde::{Deserialize, Serialize};

use super::Rollout;
use super::launch::ForkPoint;
use super::trail::TokenTrace;
use crate::common::server::Server;
use crate::jobs::advisor::Advisor;
use crate::jobs::episode::{Episode, Outcome};
use crate::jobs::job::Job;
use crate::jobs::session_run;
use crate::jobs::task::Stage;

pub struct Tree<'a> {
    /// With the task's budget.
    pub job: &'a Job<'a>,
    pub stage: &'a Stage<'a>,
    pub request: &'a Rollout,
    /// What the names of its runs start with.
    pub name: String,
    /// Of its pieces of work.
    pub rank: usize,
    pub advisor: Option<&'a Advisor>,
    /// None unless tokens are wanted.
    pub server: Option<Server>,
    /// Whether each sibling runs where its root did, even while another node has room.
    pub is_kept_together: bool,
}

/// Its details are kept apart, under this key, since they are large.
pub type Run = Outcome<String>;

#[derive(Serialize, Deserialize)]
pub struct Family {
    pub number: usize,
    /// The step that was forked.
    pub fork: Option<u64>,
    /// The root, then its siblings with their numbers.
    pub runs: Vec<(Option<usize>, Run)>,
}

pub fn trail_of(job: &Job, run: &Run) -> Result<TokenTrace> {
    job.ledger.get(&run.details).with_context(|| format!("{} is damaged; pass --restart", run.details))
}

impl Tree<'_> {
    pub(super) fn trail(&self, run: &Run) -> Result<TokenTrace> {
        trail_of(self.job, run)
    }

    pub(super) fn root(&self, number: usize) -> String {
        format!("{}.r{number}", self.name)
    }

    /// The names of all that it may have.
    pub(super) fn runs(&self) -> impl Iterator<Item = String> {
        (1..=self.request.roots).map(|number| self.root(number)).flat_map(|root| {
            let siblings = Vec::from_iter((1..=self.request.siblings).map(|number| format!("{root}.s{number}")));
            siblings.into_iter().chain([root])
        })
    }

    /// Its families, and whether no run is missing. There are none unless all of it was tried, since a part would be a
    /// group of the quickest runs.
    pub fn grow(&self) -> (Vec<Family>, bool) {
        self.try_to_grow().unwrap_or_else(|error| {
            self.job.report(&format!("task {}", self.stage.task.name), error.into());
            (Vec::new(), false)
        })
    }

    fn try_to_grow(&self) -> Result<(Vec<Family>, bool)> {
        let (job, size) = (self.job, self.request.roots * (1 + self.request.siblings));
        self.drop_stale_runs()?;
        let sample = || job.each(&Vec::from_iter(1..=self.request.roots), |number| self.family(*number));
        let mut tries_left = job.controls.retries;
        loop {
            let mut families = sample();
            if self.stage.judge.has_new_evidence(job) {
                job.extend(size);
                families = sample();
            }
            let is_whole = families.iter().all(|family| family.as_ref().is_some_and(|(_, is_whole)| *is_whole));
            if !is_whole && job.is_stopped() {
                return Ok((Vec::new(), false));
            }
            let families = Vec::from_iter(families.into_iter().flatten().map(|(family, _)| family));
            let Some(mixture) = self.mixture_in(&families)? else { return Ok((families, is_whole)) };
            self.drop_runs()?;
            let fault = format!("its turns are of several models or versions of the weights ({mixture})");
            anyhow::ensure!(tries_left > 0, Error::conflict(format!("{fault}; --mix-weights allows that")));
            job.warn(format!("{} is sampled anew, since {fault}", self.name));
            job.extend(size);
            tries_left -= 1;
        }
    }

    /// Lets go of a finished tree's processes. Its files and events stay for as long as anything abandoned does.
    pub fn thin(&self, families: &[Family]) {
        let mut by_node = BTreeMap::new();
        for family in families.iter().filter(|_| !self.request.keep) {
            for (sibling, run) in &family.runs {
                let suffix = sibling.map(|number| format!(".s{number}")).unwrap_or_default();
                if let Some(node) = self.job.node_of(&(self.root(family.number) + &suffix)) {
                    by_node.entry(node.node).or_insert((node, Vec::new())).1.push(run.rev.to_string());
                }
            }
        }
        by_node.into_values().for_each(|(node, revs)| node.call_regardless(&api::Thin::new(revs)));
    }

    /// Also tells whether no run of it is missing. Siblings are of one root, so if that is lost they are all run anew.
    fn family(&self, number: usize) -> Option<(Family, bool)> {
        let (job, name) = (self.job, self.root(number));
        loop {
            let (family, is_whole, needed) = self.try_family(number, &name)?;
            if is_whole || job.is_stopped() || !job.has_lost(needed) {
                if self.is_kept_together {
                    job.release(needed);
                    job.release(family.runs[0].1.rev);
                }
                return Some((family, is_whole));
            }
            (1..=self.request.siblings).for_each(|sibling| Episode::forget(job, &format!("{name}.s{sibling}")));
            job.ledger.forget(&format!("{name}.turn"));
            Episode::forget(job, &name);
            job.retract(|work| work.starts_with(&format!("{name}.")));
            job.extend(1 + self.request.siblings);
        }
    }

    /// Also gives the step that its missing runs need.
    fn try_family(&self, number: usize, name: &str) -> Option<(Family, bool, Id)> {
        let (job, wanted) = (self.job, self.request.siblings);
        let root = self.play(name, None);
        let chosen = root.as_ref().and_then(|root| match wanted {
            0 => Some(None),
            _ => job.piece((&format!("{name}.turn"), self.rank), || self.choose(number, root)),
        });
        let (fork, mut runs) = (chosen.flatten(), Vec::new());
        if let Some(((step, rev), root)) = fork.zip(root.as_ref()) {
            job.node_of(name).inspect(|node| node.note_step(rev, None));
            let policy = self.trail(root).ok().and_then(|trail| trail.policy);
            let point = ForkPoint { root: name, step, rev, policy };
            runs = job.each(&Vec::from_iter(1..=wanted), |sibling| {
                Some((Some(*sibling), self.play(&format!("{name}.s{sibling}"), Some(&point))?))
            });
        } else {
            job.advance(wanted);
        }
        let is_whole = chosen.is_some() && runs.iter().all(Option::is_some);
        if let Some(node) = job.node_of(name).filter(|_| is_whole && !self.request.keep) {
            match self.request.agent.is_built_in() {
                true => session_run::remove(&node, name),
                false => node.call_regardless(&crate::common::calls::scrap(name)),
            }
        }
        let needed = fork.map_or(root.as_ref()?.rev, |(_, rev)| rev);
        let runs = [(None, root?)].into_iter().chain(runs.into_iter().flatten()).collect();
        Some((Family { number, fork: fork.map(|(step, ..)| step), runs }, is_whole, needed))
    }
}
