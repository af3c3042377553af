//! Starts a tree's runs, of a program or of the built-in agent.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use coppice_runtime::model::{Order, Protocol};
use coppice_runtime::{Error, Id, api};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde_json::{Value, json};

use super::policy::Policy;
use super::tree::{Run, Tree};
use super::versions::WEIGHTS_HEADER;
use super::{ForkAt, Rollout};
use crate::common::cost::Cost;
use crate::jobs::check::Sees;
use crate::jobs::episode::{Cleanup, Episode, Ran, milliseconds, own};
use crate::jobs::job::Job;
use crate::jobs::session_run::left_of;
use crate::session::harness::Harness;
use crate::session::{OpenSession, Setup};

const ALTERNATIVES: u8 = 5;
const TREE_HEADER: &str = "x-coppice-tree";

/// Where a root's siblings start.
pub struct ForkPoint<'a> {
    pub root: &'a str,
    pub step: u64,
    pub rev: Id,
    pub policy: Option<Policy>,
}

impl Rollout {
    /// For the requests of the tree of that name.
    pub(super) fn headers(&self, tree: &str) -> BTreeMap<String, String> {
        let name = self.tree_header.as_deref().unwrap_or(TREE_HEADER).to_lowercase();
        let weights = self.weights.clone().map(|label| (WEIGHTS_HEADER.to_owned(), label));
        weights.into_iter().chain([(name, utf8_percent_encode(tree, CONTROLS).to_string())]).collect()
    }

    /// What Chat Completions are asked for.
    fn token_fields(&self) -> BTreeMap<String, Value> {
        let (wants_entropy, mut fields) = (self.fork_at == ForkAt::Entropy, Vec::new());
        if wants_entropy || !self.no_token_ids {
            let alternatives = if wants_entropy { ALTERNATIVES } else { 1 };
            fields.extend([("logprobs", json!(true)), ("top_logprobs", json!(alternatives))]);
        }
        fields.extend((!self.no_token_ids).then_some(("return_token_ids", json!(true))));
        fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    /// For the built-in agent.
    pub(super) fn setup(&self, tree: &str) -> Setup {
        let fields = self.token_fields();
        Setup {
            model: self.agent.model.clone(),
            upstream: self.agent.upstream.clone(),
            protocol: (!fields.is_empty()).then_some(Protocol::Chat),
            settings: fields.into_iter().chain(self.agent.settings.clone()).collect(),
            headers: self.headers(tree),
            is_sampled: Some(true),
            // Or one run could leave its answers to the next.
            freezes_harness: Some(true),
            ..Setup::default()
        }
    }
}

impl Tree<'_> {
    /// Those that may have changed since a run was launched.
    fn latest_orders(&self) -> Vec<Order> {
        let headers = Order::Headers { headers: self.request.headers(&self.name) };
        self.request.agent.orders().into_iter().chain([headers]).collect()
    }

    /// For the run `name`, which starts after that step. One that is started again is given the answers that it had.
    fn orders(&self, (name, after_step): (&str, u64), will_be_forked: bool) -> Vec<Order> {
        let needs_processes = will_be_forked || self.request.keep || self.stage.task.check.sees == Sees::Processes;
        // Such an answer would pass for one of the present weights.
        let earlier = Episode::earlier_answers(self.job, name).filter(|_| !self.request.mix_weights);
        [Order::Settings { fields: self.request.token_fields(), protocol: Some(Protocol::Chat) }]
            .into_iter()
            .chain(self.latest_orders())
            .chain(earlier.map(|rev| Order::Recall { rev, after_step, masks: Vec::new() }))
            .chain((!needs_processes).then_some(Order::FilesOnlySteps))
            .collect()
    }

    fn launch(&self, job: &Job, name: &str, fork: Option<&ForkPoint>) -> Result<()> {
        let (stage, hidden) = (self.stage, self.stage.hidden.clone());
        let Some(ForkPoint { step, rev, .. }) = fork else {
            return self.request.agent.start(job, name, (stage.start.id, &stage.task.prompt), |run| {
                run.orders = self.orders((name, 0), self.request.siblings > 0);
                run.branch.permissions.hidden = hidden;
            });
        };
        let mut request = api::Fork::new(rev.to_string(), name);
        (request.orders, request.same_budget) = (self.orders((name, *step), false), true);
        request.permissions.hidden = hidden;
        job.bring(*rev)?;
        Ok(job.anew(name, || job.call(&request)).map(drop)?)
    }

    fn session(&self, job: &Job, fork: Option<&ForkPoint>) -> Result<OpenSession> {
        let harness = Harness::of_project(job.at(0).client.home(), self.stage.project.path());
        let can_have_it = job.node == 0 || harness.entries()?.is_empty();
        ensure!(
            can_have_it,
            Error::invalid("the project has a harness, which can't follow the built-in agent to other nodes")
        );
        let from = fork.map_or(self.stage.start.id, |fork| fork.rev);
        job.bring(from)?;
        let mut limits = job.budget;
        if let Some(fork) = fork {
            let log = job.call(&api::Log::new(from.to_string()))?;
            let taken = own(&log, fork.root);
            let time_ms =
                taken.first().map_or(0, |first| milliseconds(first.commit.time, log[log.len() - 1].commit.time));
            limits = left_of(limits, Cost::of(taken), time_ms);
        }
        let setup = Setup { harness: Some(harness.folder().into()), limits, ..self.request.setup(&self.name) };
        let (from, children_of) = (Some(from.to_string()), fork.map(|fork| fork.root.to_owned()));
        let mut open = OpenSession { from, children_of, setup, ..OpenSession::default() };
        open.branch.permissions.hidden = self.stage.hidden.clone();
        Ok(open)
    }

    /// Plays a root, or with a fork point one of its siblings.
    pub(super) fn play(&self, name: &str, fork: Option<&ForkPoint>) -> Option<Run> {
        let (job, key, is_built_in) = (self.job, format!("{name}.tokens"), self.request.agent.is_built_in());
        // A root's branch keeps the step that its siblings need.
        let afterwards = match (self.request.keep, fork) {
            (true, _) => Cleanup::Pause,
            (false, None) => Cleanup::Keep,
            (false, Some(_)) => Cleanup::Discard,
        };
        // A session's sub-agents don't travel with its step.
        let home = fork.filter(|_| self.is_kept_together || is_built_in).and_then(|fork| job.node_of(fork.root));
        let episode = Episode {
            job,
            judge: &self.stage.judge,
            name: name.to_owned(),
            rank: self.rank,
            afterwards,
            parent: fork.map(|fork| fork.rev),
            comes_home: self.request.keep,
            orders: self.latest_orders(),
            node: home.map(|job| job.node),
        };
        let read = |ran: Ran| {
            let trail = self.read(ran, fork.map_or(0, |fork| fork.step), fork.and_then(|fork| fork.policy.clone()))?;
            job.ledger.put(&key, &trail).map(|()| key.clone())
        };
        if is_built_in {
            let prompt = fork.is_none().then_some(&*self.stage.task.prompt);
            return episode.play_session(|job| self.session(job, fork), prompt, read);
        }
        episode.play(|job| self.launch(job, name, fork), read)
    }
}
