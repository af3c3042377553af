//! Runs a variant on a task, from the first step of its parent's run that the difference can have reached.

use std::time::Duration;

use anyhow::{Context, Result};
use coppice_runtime::api::{self, Step};
use coppice_runtime::model::{Order, Source};
use coppice_runtime::{Event, Id, OsText};
use serde::{Deserialize, Serialize};

use super::{Member, Optimizer};
use crate::common::cost::{Cost, responses};
use crate::jobs::check::{Scratch, archive};
use crate::jobs::episode::{Cleanup, Episode, Outcome, Ran, milliseconds, own, resume};
use crate::jobs::job::Job;
use crate::jobs::task::Stage;

pub type Trace = Outcome<Timeline>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Timeline {
    /// The step of the parent's run that it went on from.
    pub forked_at: Option<u64>,
    /// Model calls in the whole history.
    pub calls: u64,
    /// For each step, how long a full run would have taken to get there, by the times on record.
    pub elapsed_ms: Vec<u64>,
}

/// Dates edited files to the task's start, so that they are older than all that the agent writes.
fn backdate(job: &Job, stage: &Stage, branch: &str, paths: &[&String]) -> Result<Id> {
    let (command, listed) = (
        format!("xargs --null touch --date {} --", stage.start.commit.time),
        paths.iter().map(|path| format!("./{path}\0")),
    );
    Ok(job.prepare(branch, "dating the workflow", &stage.in_dir(&command), listed.collect::<String>().into())?.id)
}

impl Optimizer<'_> {
    /// The task's start with the variant's files. It descends from its parent's, so that a merge brings just the edits.
    fn start_of(&self, stage: &Stage, member: &Member) -> Result<Id> {
        let Some(parent) = member.variant.parent else { return Ok(stage.start.id) };
        let (job, name) = (self.job, self.job.branch(format!("{}.v{}.start", stage.task.name, member.variant.number)));
        job.once(&name, || {
            let _scratch =
                Scratch::fork(job, &api::Fork::new(self.start_of(stage, &self.pool[parent])?.to_string(), &name))?;
            let edited = member.workflow.edited_since(&self.pool[parent].workflow);
            let packed = member.workflow.pack(|path| edited.iter().any(|edited| *edited == path))?;
            job.prepare(&name, "editing the workflow", &stage.in_dir(archive::UNPACK), packed)?;
            backdate(job, stage, &name, &edited)
        })
    }

    fn absolute(stage: &Stage, path: &str) -> OsText {
        stage.project.path().join(path).into()
    }

    /// The steps of a trace up to the last at which nothing had opened an edited file. None if that is its start.
    fn untouched(&self, stage: &Stage, member: &Member, parent: &Member, trace: &Trace) -> Result<Option<Vec<Step>>> {
        let edited = member.workflow.edited_since(&parent.workflow);
        // Nothing tells whether a program looked for a file that wasn't there.
        if edited.iter().any(|path| !parent.workflow.files.contains_key(*path)) {
            return Ok(None);
        }
        let edited: Vec<_> = edited.iter().map(|path| Self::absolute(stage, path)).collect();
        let mut log = self.job.call(&api::Log::new(trace.rev.to_string()))?;
        let opens =
            |event: &Event| matches!(event, Event::Opened { paths } if paths.iter().any(|path| edited.contains(path)));
        let touches = |step: &Step| step.commit.events.iter().flat_map(Event::with_undone).any(opens);
        log.truncate(log.iter().position(touches).unwrap_or(log.len()));
        let is_forkable = |step: &Step| step.complete && step.commit.agent.is_some() && step.commit.processes.is_some();
        log.truncate(log.iter().rposition(is_forkable).map_or(0, |last| last + 1));
        Ok(Some(log).filter(|log| !log.is_empty()))
    }

    fn launch(
        &self,
        job: &Job,
        stage: &Stage,
        member: &Member,
        name: &str,
        earlier: Option<(&Member, &Trace)>,
    ) -> Result<()> {
        let (agent, start) = (&self.request.agent, self.start_of(stage, member)?);
        [start].into_iter().chain(earlier.map(|(_, trace)| trace.rev)).try_for_each(|id| job.bring(id))?;
        let recall = |after_step| {
            earlier.map(|(_, trace)| Order::Recall { rev: trace.rev, after_step, masks: self.request.masks.clone() })
        };
        if let Some((parent, trace)) = earlier
            && let Some(before) = self.untouched(stage, member, parent, trace)?
        {
            let last = before.last().context("it has steps")?;
            let mut fork = api::Fork::new(last.id.to_string(), name);
            fork.orders = agent.orders().into_iter().chain(recall(last.commit.step)).collect();
            (fork.paused, fork.same_budget, fork.permissions.hidden) = (true, true, stage.hidden.clone());
            job.anew(name, || job.call(&fork))?;
            let mut merge = api::Merge::new(start.to_string(), name);
            merge.project_only = true;
            // It fails where the run has moved a folder of the workflow, which opens nothing.
            if job.call(&merge).is_ok_and(|merged| merged.refusal.is_none()) {
                return backdate(job, stage, name, &member.workflow.edited_since(&parent.workflow))
                    .and_then(|_| resume(job, name));
            }
        }
        agent.start(job, name, (start, &stage.task.prompt), |run| {
            run.traced_files = member.workflow.files.keys().map(|path| Self::absolute(stage, path)).collect();
            run.orders.extend(recall(0));
            run.branch.permissions.hidden = stage.hidden.clone();
        })
    }

    /// Runs a variant on a task, going on from `parent`'s run where it can. An error is what the edit broke.
    pub(super) fn run(&self, stage: &Stage, member: &Member, parent: Option<&Member>) -> Option<Result<Trace, String>> {
        let name = self.job.branch(format!("{}.v{}", stage.task.name, member.variant.number));
        let earlier = parent
            .filter(|_| !self.request.full_reruns)
            .and_then(|parent| Some((parent, parent.traces.get(&stage.task.name)?)));
        let is_on_trial = member.variant.parent.is_some() && !stage.task.held_out;
        let (parent, judge, afterwards) = (earlier.map(|(_, trace)| trace.rev), &stage.judge, Cleanup::Pause);
        let orders = Vec::from_iter(self.request.agent.upstream.clone().map(|url| Order::Upstream { url }));
        let episode = Episode {
            job: &stage.job,
            judge,
            name: name.clone(),
            rank: 0,
            afterwards,
            parent,
            comes_home: true,
            orders,
            node: None,
        };
        episode.try_out(
            is_on_trial,
            |job| self.launch(job, stage, member, &name, earlier),
            |Ran { log, began, .. }| {
                let own = own(log, &name);
                let shared = log.len() - own.len();
                let forked = earlier.filter(|_| log[shared - 1].commit.agent.is_some());
                let mut elapsed_ms =
                    forked.map_or(vec![0; shared], |(_, trace)| trace.details.elapsed_ms[..shared].to_vec());
                let (before, mut recalled) = (elapsed_ms[shared - 1], Duration::ZERO);
                for step in own {
                    let answers =
                        responses(std::slice::from_ref(step)).filter(|answer| answer.source == Source::Replayed);
                    recalled += answers.map(|answer| Duration::from_micros(answer.duration_us)).sum();
                    elapsed_ms.push(before + milliseconds(began, step.commit.time) + recalled.as_millis() as u64);
                }
                let Cost { calls, recalled_calls, .. } = Cost::of(log);
                Ok(Timeline {
                    forked_at: forked.map(|_| log[shared - 1].commit.step),
                    calls: calls + recalled_calls,
                    elapsed_ms,
                })
            },
        )
    }
}
