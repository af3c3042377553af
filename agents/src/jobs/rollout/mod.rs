//! Tree-GRPO: samples root runs of each task, forks each at one turn, and writes the advantages as training data.

mod advantages;
mod choice;
mod launch;
mod policy;
mod pool;
mod rows;
mod trail;
mod tree;
mod versions;

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use coppice_runtime::{Client, Error, OsText};
pub use pool::{Pool, PoolOrder, pool};
use serde::{Deserialize, Serialize};
use serde_json::json;
pub use trail::is_whole;
use tree::{Family, Tree};

use crate::common::calls::{scrap, within};
use crate::common::server::Server;
use crate::jobs::advisor::{Advisor, MetaModel};
use crate::jobs::agent::Agent;
use crate::jobs::job::{Controls, Job, Listener, Placeholder, SERVERS, Standing, perform};
use crate::jobs::task::{Stage, Suite, Task, Tasks};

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
    /// A label for the version of the weights that the server has now. A job that goes on with another, or with none,
    /// samples its unfinished trees anew.
    pub weights: Option<String>,
    /// Lets one tree have turns of several models or versions.
    pub mix_weights: bool,
    /// The header that names each request's tree, by default `x-coppice-tree`.
    pub tree_header: Option<String>,
    pub controls: Controls,
}

impl Default for Rollout {
    fn default() -> Self {
        let (tasks, agent, fork_at, seed, meta, no_token_ids, keep, out, controls) = Default::default();
        let (weights, mix_weights, tree_header) = Default::default();
        Self {
            tasks,
            agent,
            roots: 8,
            siblings: 4,
            fork_at,
            seed,
            meta,
            no_token_ids,
            keep,
            out,
            weights,
            mix_weights,
            tree_header,
            controls,
        }
    }
}

impl Rollout {
    /// Fails unless all but its tasks makes sense.
    fn check(&self) -> Result<(), Error> {
        within("the number of roots", self.roots, 1..=MAX_GROUP)?;
        within("the number of siblings", self.siblings, 0..=MAX_GROUP)?;
        coppice_protocols::check_headers(&self.headers("")).map_err(|error| Error::invalid(error.to_string()))?;
        if self.weights.as_ref().is_some_and(|label| label.trim().is_empty()) {
            return Err(Error::invalid("the label of the weights is empty"));
        }
        self.agent.identity_of_any()?;
        match (self.agent.is_built_in(), &self.agent.model) {
            (true, None) => Err(Error::invalid("there is no agent")
                .hint("put a program after --, or name the built-in agent's --model")),
            (true, Some(_)) => self.setup("").check(),
            (false, _) => Ok(()),
        }
    }

    /// Its tasks, and the model that chooses turns if one does.
    fn load(&self) -> Result<(Suite, Option<Advisor>), Error> {
        self.check()?;
        let suite = Suite::load_what_fits(&self.tasks)?;
        if suite.tasks.is_empty() {
            return Err(suite.complaint(&self.tasks));
        }
        Ok((suite, (self.fork_at == ForkAt::Meta).then(|| Advisor::new(&self.meta, &self.agent)).transpose()?))
    }

    fn tree<'a>(
        &'a self,
        job: &'a Job<'a>,
        stage: &'a Stage<'a>,
        (name, rank): (String, usize),
        advisor: Option<&'a Advisor>,
    ) -> Result<Tree<'a>, Error> {
        let server = (!self.no_token_ids).then(|| Server::new(self.agent.upstream.as_deref())).transpose()?;
        Ok(Tree { job, stage, request: self, name, rank, advisor, server, is_kept_together: false })
    }

    /// The tree of the task at that place in the suite.
    fn sample(&self, job: &Job, (suite, rank): (&Suite, usize), advisor: Option<&Advisor>) -> Vec<Family> {
        let (task, name) = (&suite.tasks[rank], job.branch(&suite.tasks[rank].name));
        let key = format!("{name}.tree");
        if let Some(families) = job.ledger.get(&key) {
            job.advance(self.roots * (1 + self.siblings));
            return families;
        }
        let sample = || {
            let stage = job.with_retries(|| suite.stage(job, task, &self.agent, None))?;
            let tree = self.tree(&stage.job, &stage, (name, rank), advisor)?;
            let (families, is_whole) = tree.grow();
            if is_whole && job.ledger.put(&key, &families).is_ok() {
                job.call_regardless(&scrap(&stage.name));
                tree.thin(&families);
            }
            Ok::<_, Error>(families)
        };
        match job.may_go_on().then(sample) {
            Some(Ok(families)) => return families,
            Some(Err(error)) if task.extras.is_some() && suite.tasks.len() + suite.unfit.len() > 1 => {
                job.set_aside(&task.name, error.hint.iter().fold(error.message, |all, hint| format!("{all}; {hint}")));
            }
            Some(Err(error)) => job.report(&format!("task {}", task.name), error),
            None => {}
        }
        Vec::new()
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
    /// The answers that are in no row since they were no turn of the policy's, such as a title.
    #[serde(default)]
    pub side_calls: usize,
    /// The runs that had changed a protected path.
    #[serde(default)]
    pub runs_restored: usize,
    pub job: Standing,
}

/// Samples a tree of runs for each task, and writes tokens and advantages for a GRPO trainer.
pub fn rollout(client: &Client, request: &Rollout, listener: Listener) -> Result<RolledOut, Error> {
    let Rollout { tasks, agent, roots, siblings, fork_at, seed, meta, no_token_ids, controls, .. } = request;
    let (suite, advisor) = request.load()?;
    let identity = json!({
        "tasks": suite.identity,
        "agent": agent.identity_of_any()?,
        "shape of tree": [roots, siblings],
        "choice of turn": [fork_at, seed, meta.model],
        "tokens": no_token_ids,
        SERVERS: [agent.upstream, meta.upstream],
    });
    if let (Tasks::File(file), Some(out)) = (tasks, &request.out)
        && out.path().canonicalize().is_ok_and(|out| file.path().canonicalize().is_ok_and(|file| file == out))
    {
        return Err(Error::invalid(format!("the rows would replace the tasks in {out}")));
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
            .map_err(|cause| Error::invalid(format!("cannot write {}: {cause}", out.display())))
    };
    draft_of(request.out.as_ref().map_or(Path::new("rows"), OsText::path))?;
    let (done, job) = perform((client, listener), ("rollout", identity), controls, |job| {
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
        let ranks = Vec::from_iter(0..suite.tasks.len());
        let trees = job.each(&ranks, |rank| request.sample(job, (&suite, *rank), advisor.as_ref()));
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
            for row in rows::of_tree(job, request, (task, &job.branch(&task.name)), &tree, &mut done)? {
                writeln!(draft, "{row}").with_context(|| format!("cannot write {}", out.display()))?;
            }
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
