//! Tree-GRPO: samples root runs of each task, forks each at one turn, and writes the advantages as training data.

mod advantages;
mod choice;
mod rows;
mod sampler;
mod trail;

use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::Context;
use coppice_runtime::{Client, Error, OsText};
use sampler::{Family, Sampler};
use serde::{Deserialize, Serialize};
use serde_json::json;
pub use trail::is_whole;

use crate::common::calls::{invalid, within};
use crate::common::server::Server;
use crate::jobs::advisor::{Advisor, MetaModel};
use crate::jobs::agent::Agent;
use crate::jobs::job::{Controls, Listener, Placeholder, SERVERS, Standing, perform};
use crate::jobs::task::{Suite, Task, Tasks};

const MAX_GROUP: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Rollout {
    pub tasks: Tasks,
    pub agent: Agent,
    /// For each task.
    pub roots: usize,
    /// For each root. With none, this is flat GRPO.
    pub siblings: usize,
    pub fork_at: ForkAt,
    /// Of the uniform choice.
    pub seed: Option<u64>,
    pub meta: MetaModel,
    /// Exports each turn's advantage without tokens, for a server that gives none.
    pub no_token_ids: bool,
    /// Keeps each run as a branch that can be forked at any step.
    pub keep: bool,
    /// By default, the job's name and `.jsonl`.
    pub out: Option<OsText>,
    pub controls: Controls,
}

impl Default for Rollout {
    fn default() -> Self {
        let (tasks, agent, fork_at, seed, meta, no_token_ids, keep, out, controls) = Default::default();
        Self { tasks, agent, roots: 8, siblings: 4, fork_at, seed, meta, no_token_ids, keep, out, controls }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ForkAt {
    #[default]
    Uniform,
    /// The turn whose tokens the model was least sure of.
    Entropy,
    /// The turn that the meta-model names.
    Meta,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RolledOut {
    /// None if no task has a result.
    pub out: Option<OsText>,
    pub rows: usize,
    /// The tasks that have no row, such as those that can't run.
    pub tasks_left_out: Vec<String>,
    pub roots: usize,
    pub siblings: usize,
    /// The runs whose agents exited with an error, and those that were stopped at a limit.
    pub crashed: usize,
    pub stopped: usize,
    /// Of the roots.
    pub mean_reward: f64,
    /// The model's answers in all the runs, each counted once.
    pub turns: usize,
    /// Those that the siblings would have needed as well, had they started from step 0.
    pub turns_saved: usize,
    /// Those that are in no row, since the server left out some of their tokens.
    pub turns_left_out: usize,
    pub job: Standing,
}

/// Samples a tree of runs for each task, and writes tokens and advantages for a GRPO trainer.
pub fn rollout(client: &Client, request: &Rollout, listener: Listener) -> Result<RolledOut, Error> {
    let Rollout { tasks, agent, roots, siblings, fork_at, seed, meta, no_token_ids, controls, .. } = request;
    within("the number of roots", *roots, 1..=MAX_GROUP).and(within(
        "the number of siblings",
        *siblings,
        0..=MAX_GROUP,
    ))?;
    let (suite, advisor) =
        (Suite::load_what_fits(tasks)?, (*fork_at == ForkAt::Meta).then(|| Advisor::new(meta, agent)).transpose()?);
    if suite.tasks.is_empty() {
        return Err(suite.complaint(tasks));
    }
    let identity = json!({
        "tasks": suite.identity,
        "agent": agent.identity()?,
        "shape of tree": [roots, siblings],
        "choice of turn": [fork_at, seed, meta.model],
        "tokens": no_token_ids,
        SERVERS: [agent.upstream, meta.upstream],
    });
    if let (Tasks::File(file), Some(out)) = (tasks, &request.out)
        && out.path().canonicalize().is_ok_and(|out| file.path().canonicalize().is_ok_and(|file| file == out))
    {
        return Err(invalid(format!("the rows would replace the tasks in {out}")));
    }
    let draft_of = |out: &Path| {
        let folder = out.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let permissions = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let draft = tempfile::Builder::new().permissions(permissions).tempfile_in(folder).map_err(|error| {
            if folder.is_dir() { error.kind().to_string() } else { "its folder isn't there".to_owned() }
        });
        let is_replaceable = out.metadata().map_or(true, |found| found.is_file());
        draft
            .and_then(|draft| is_replaceable.then_some(draft).ok_or("it is no regular file".to_owned()))
            .map_err(|cause| invalid(format!("cannot write {}: {cause}", out.display())))
    };
    draft_of(request.out.as_ref().map_or(Path::new("rows"), OsText::path))?;
    let (done, job) = perform((client, listener), ("rollout", identity), controls, |job| {
        let server = (!no_token_ids).then(|| Server::new(agent.upstream.as_deref())).transpose()?;
        let sampler = Sampler { job, request, suite: &suite, advisor: advisor.as_ref(), server };
        let usual = PathBuf::from(format!("{}.jsonl", job.ledger.name));
        let out = request.out.as_ref().map_or(usual, |out| out.path().to_owned());
        // A project is taken in once, so a file that is written there later stays out of it.
        let folder = std::path::absolute(&out)?.parent().and_then(|folder| folder.canonicalize().ok());
        let is_inside =
            |task: &Task| task.dir.is_empty() || folder.as_ref().is_some_and(|it| it.starts_with(&task.dir));
        let _placeholder = (!suite.tasks.iter().all(is_inside)).then(|| Placeholder::file(&out));
        job.hide_rows(&out)?;
        suite.unfit.iter().for_each(|(task, cause)| job.set_aside(task, cause.clone()));
        if suite.tasks.len() > 1 {
            job.note_tasks(suite.tasks.len());
        }
        job.begin("runs", Some(suite.tasks.len() * roots * (1 + siblings)));
        let trees = job.each(&Vec::from_iter(suite.tasks.iter().enumerate()), |(rank, task)| sampler.tree(task, *rank));
        let (mut draft, mut done) = (BufWriter::new(draft_of(&out)?), RolledOut::default());
        // A kill would leave it behind.
        job.hide_rows(draft.get_ref().path())?;
        let is_uniform = |tree: &Vec<Family>| {
            let rewards = Vec::from_iter(tree.iter().flat_map(|family| &family.runs).map(|(_, run)| run.score.reward));
            rewards.windows(2).all(|pair| pair[0] == pair[1])
        };
        if roots * (1 + siblings) > 1 && trees.iter().any(|tree| !tree.is_empty()) && trees.iter().all(is_uniform) {
            job.warn("each task's runs all have one reward, so every advantage is 0".to_owned());
        }
        done.tasks_left_out.extend(suite.unfit.iter().map(|(task, _)| task.clone()));
        for (task, tree) in suite.tasks.iter().zip(trees) {
            done.tasks_left_out.extend(tree.is_empty().then(|| task.name.clone()));
            sampler
                .write(task, &tree, &mut draft, &mut done)
                .with_context(|| format!("cannot write {}", out.display()))?;
        }
        if done.roots > 0 && !client.is_cancelled() {
            let draft = draft.into_inner()?;
            draft.as_file().sync_all()?;
            done.out = Some(draft.persist(&out).map(|_| std::path::absolute(out))??.into());
        }
        Ok(done)
    })?;
    Ok(RolledOut { mean_reward: done.mean_reward / done.roots.max(1) as f64, job, ..done })
}
