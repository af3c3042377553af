//! Grows the tree of runs for a task.

use anyhow::{Context, Result};
use coppice_runtime::model::{Order, Protocol};
use coppice_runtime::{Id, api};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::trail::TokenTrace;
use super::{ForkAt, Rollout};
use crate::common::calls::scrap;
use crate::common::server::Server;
use crate::jobs::advisor::Advisor;
use crate::jobs::check::Sees;
use crate::jobs::episode::{Cleanup, Episode, Outcome};
use crate::jobs::job::Job;
use crate::jobs::task::{Stage, Suite, Task};

const ALTERNATIVES: u8 = 5;

pub struct Sampler<'a> {
    pub job: &'a Job<'a>,
    pub request: &'a Rollout,
    pub suite: &'a Suite,
    pub advisor: Option<&'a Advisor>,
    /// None unless tokens are wanted.
    pub server: Option<Server>,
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

impl Sampler<'_> {
    /// For the run `name`, which starts after that step. One that is started again is given the answers that it had.
    fn orders(&self, task: &Task, (name, after_step): (&str, u64), will_be_forked: bool) -> Vec<Order> {
        let needs_processes = will_be_forked || self.request.keep || task.check.sees == Sees::Processes;
        let wants_entropy = self.request.fork_at == ForkAt::Entropy;
        let mut fields = std::collections::BTreeMap::new();
        if wants_entropy || self.server.is_some() {
            fields.extend([
                ("logprobs", json!(true)),
                ("top_logprobs", json!(if wants_entropy { ALTERNATIVES } else { 1 })),
            ]);
        }
        fields.extend(self.server.as_ref().map(|_| ("return_token_ids", json!(true))));
        let fields = fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        [Order::Settings { fields, protocol: Some(Protocol::Chat) }]
            .into_iter()
            .chain(self.request.agent.orders())
            .chain(Episode::earlier_answers(self.job, name).map(|rev| Order::Recall {
                rev,
                after_step,
                masks: Vec::new(),
            }))
            .chain((!needs_processes).then_some(Order::FilesOnlySteps))
            .collect()
    }

    fn play(
        &self,
        (stage, rank): (&Stage, usize),
        name: &str,
        fork: Option<(u64, Id)>,
        launch: impl Fn(&Job) -> Result<()>,
    ) -> Option<Run> {
        let (job, key) = (&stage.job, format!("{name}.tokens"));
        let (after_step, parent) = (fork.map_or(0, |(step, _)| step), fork.map(|(_, id)| id));
        // A root's branch keeps the step that its siblings need.
        let afterwards = match (self.request.keep, after_step) {
            (true, _) => Cleanup::Pause,
            (false, 0) => Cleanup::Keep,
            (false, _) => Cleanup::Discard,
        };
        Episode {
            job,
            judge: &stage.judge,
            name: name.to_owned(),
            rank,
            afterwards,
            parent,
            comes_home: self.request.keep,
            upstream: self.request.agent.upstream.as_deref(),
        }
        .play(launch, |ran| {
            job.ledger.put(&key, &TokenTrace::read(ran, after_step, self.server.as_ref())?).map(|()| key.clone())
        })
    }

    pub fn trail(&self, run: &Run) -> Result<TokenTrace> {
        self.job.ledger.get(&run.details).with_context(|| format!("{} is damaged; pass --restart", run.details))
    }

    /// Empty unless all of it was tried, since a part would be a group of the quickest runs.
    pub fn tree(&self, task: &Task, rank: usize) -> Vec<Family> {
        let (job, Rollout { agent, roots, siblings, .. }) = (self.job, self.request);
        let (key, size) = (job.branch(format!("{}.tree", task.name)), roots * (1 + siblings));
        if let Some(tree) = job.ledger.get(&key) {
            job.advance(size);
            return tree;
        }
        let stage = job.may_go_on().then(|| job.with_retries(|| self.suite.stage(job, task, agent, None)));
        let is_one_of_many = task.extras.is_some() && self.suite.tasks.len() + self.suite.unfit.len() > 1;
        let fail = |error: coppice_runtime::Error| match is_one_of_many {
            true => {
                job.set_aside(&task.name, error.hint.iter().fold(error.message, |all, hint| format!("{all}; {hint}")))
            }
            false => job.report(&format!("task {}", task.name), error),
        };
        let Some(stage) = stage.and_then(|stage| stage.map_err(fail).ok()) else {
            return Vec::new();
        };
        let sample = || job.each(&Vec::from_iter(1..=*roots), |number| self.family((&stage, rank), *number));
        let mut families = sample();
        if stage.judge.has_new_evidence() {
            job.extend(size);
            families = sample();
        }
        let is_whole = families.iter().all(|family| family.as_ref().is_some_and(|(_, is_whole)| *is_whole));
        let tree: Vec<_> = families.into_iter().flatten().map(|(family, _)| family).collect();
        if is_whole && job.ledger.put(&key, &tree).is_ok() {
            job.call_regardless(&scrap(&stage.name));
            self.thin(task, &tree);
        }
        if is_whole || !job.is_stopped() { tree } else { Vec::new() }
    }

    /// Lets go of a finished tree's processes. Its files and events stay for as long as anything abandoned does.
    fn thin(&self, task: &Task, tree: &[Family]) {
        let mut by_node = std::collections::BTreeMap::new();
        for family in tree.iter().filter(|_| !self.request.keep) {
            for (sibling, run) in &family.runs {
                let suffix = sibling.map(|number| format!(".s{number}")).unwrap_or_default();
                if let Some(node) =
                    self.job.node_of(&self.job.branch(format!("{}.r{}{suffix}", task.name, family.number)))
                {
                    by_node.entry(node.node).or_insert((node, Vec::new())).1.push(run.rev.to_string());
                }
            }
        }
        by_node.into_values().for_each(|(node, revs)| node.call_regardless(&api::Thin::new(revs)));
    }

    /// Also tells whether no run of it is missing. Siblings are of one root, so if that is lost they are all run anew.
    fn family(&self, (stage, rank): (&Stage, usize), number: usize) -> Option<(Family, bool)> {
        let (job, name) = (self.job, self.job.branch(format!("{}.r{number}", stage.task.name)));
        loop {
            let (family, is_whole, needed) = self.try_family((stage, rank), number, &name)?;
            if is_whole || job.is_stopped() || !job.has_lost(needed) {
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
    fn try_family(&self, (stage, rank): (&Stage, usize), number: usize, name: &str) -> Option<(Family, bool, Id)> {
        let (job, wanted, start) = (self.job, self.request.siblings, (stage.start.id, &*stage.task.prompt));
        let root = self.play((stage, rank), name, None, |job| {
            self.request.agent.start(job, name, start, |run| {
                run.orders = self.orders(stage.task, (name, 0), wanted > 0);
                run.branch.permissions.hidden = stage.hidden.clone();
            })
        });
        let chosen = root
            .as_ref()
            .and_then(|root| job.piece((&format!("{name}.turn"), rank), || self.choose(stage.task, number, root)));
        let (fork, mut runs) = (chosen.flatten(), Vec::new());
        if let Some((step, rev)) = fork {
            job.node_of(name).inspect(|node| node.note_step(rev, None));
            runs = job.each(&Vec::from_iter(1..=wanted), |sibling| {
                let name = format!("{name}.s{sibling}");
                let launch = |job: &Job| {
                    let mut request = api::Fork::new(rev.to_string(), &name);
                    (request.orders, request.same_budget) = (self.orders(stage.task, (&name, step), false), true);
                    request.permissions.hidden = stage.hidden.clone();
                    job.bring(rev).and_then(|()| Ok(job.anew(&name, || job.call(&request)).map(drop)?))
                };
                Some((Some(*sibling), self.play((stage, rank), &name, fork, launch)?))
            });
        } else {
            job.advance(wanted);
        }
        let is_whole = chosen.is_some() && runs.iter().all(Option::is_some);
        if let Some(node) = job.node_of(name).filter(|_| is_whole && !self.request.keep) {
            node.call_regardless(&scrap(name));
        }
        let needed = fork.map_or(root.as_ref()?.rev, |(_, rev)| rev);
        let runs = [(None, root?)].into_iter().chain(runs.into_iter().flatten()).collect();
        Some((Family { number, fork: fork.map(|(step, ..)| step), runs }, is_whole, needed))
    }
}
