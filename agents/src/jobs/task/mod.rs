//! A folder, a prompt and a check, and the step from which agents start on them.

mod file;
mod harbor;
mod hidden;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use coppice_runtime::{Error, Event, HostRule, OsText, api};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::common::calls::{invalid, reworded};
use crate::common::text::quoted;
use crate::jobs::agent::Agent;
use crate::jobs::check::{Check, Judge, archive};
use crate::jobs::job::Job;

const MAX_NAME_BYTES: usize = 56;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Task {
    /// By default, its number.
    pub name: String,
    /// With an image it may be empty, and the image's working directory is then the project.
    pub dir: OsText,
    /// In place of the agent's.
    pub image: Option<api::Image>,
    pub prompt: String,
    /// A command that runs once, before any agent. What it leaves running is there for each of them.
    pub setup: Option<String>,
    pub check: Check,
    /// Whether `optimize` and `evolve` keep it for scoring the winner.
    pub held_out: bool,
    #[serde(skip)]
    pub(crate) extras: Extras,
}

/// What only Harbor's tasks have. The agent's options and the job's come first.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Extras {
    /// Each value may name one of the agent's variables, as `${NAME}` or `${NAME:-default}`.
    env: BTreeMap<String, String>,
    /// The values that its check is given, of the same kind.
    check_env: Vec<String>,
    hosts: Vec<HostRule>,
    memory: Option<u64>,
    time_ms: Option<u64>,
    /// A folder to lay over the project.
    files: Option<OsText>,
}

/// Paths are absolute.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Tasks {
    /// TOML or JSONL, or else a Harbor task or a folder of those.
    File(OsText),
    List(Vec<Task>),
}

impl Default for Tasks {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

fn fits_a_name(c: char) -> bool {
    c.is_alphanumeric() || "-_.".contains(c)
}

/// A relative path starts at the folder.
fn image_in(folder: &std::path::Path, source: String) -> api::Image {
    let mut image = api::Image::new(source);
    image.from = folder.into();
    image
}

/// Tasks that make sense, each with a name of its own.
pub struct Suite {
    pub tasks: Vec<Task>,
    pub identity: Value,
    /// From every task's agents.
    hidden: BTreeSet<PathBuf>,
    /// Whether the repository around a folder may come with it. That of a task may have its checks and its answers.
    may_widen: bool,
}

impl Suite {
    pub fn load(given: &Tasks) -> Result<Self, Error> {
        let (mut tasks, mut hidden) = match given {
            Tasks::List(tasks) => (tasks.clone(), BTreeSet::new()),
            Tasks::File(path) => {
                let tasks = harbor::folder_of(path.path()).map_or_else(|| file::read(path.path()), harbor::read);
                let tasks = tasks.map_err(|error| invalid(format!("cannot read the tasks in {path}: {error:#}")));
                // A pipe has no path to hide.
                (tasks?, BTreeSet::from_iter(path.path().canonicalize()))
            }
        };
        let (mut names, mut identity) = (HashSet::new(), Vec::new());
        for (number, task) in (1..).zip(&mut tasks) {
            if task.name.is_empty() {
                task.name = number.to_string();
            }
            let Task { name, dir, .. } = &*task;
            let place = if let Tasks::File(path) = given { format!("{path}, ") } else { String::new() };
            let about = |error: Error| reworded(error, |message| format!("{place}task {name}: {message}"));
            let fault = match if dir.is_empty() { Ok(Default::default()) } else { dir.path().canonicalize() } {
                _ if name.len() > MAX_NAME_BYTES => format!("a name has up to {MAX_NAME_BYTES} bytes"),
                _ if let Some(odd) = name.chars().find(|c| !fits_a_name(*c)) => {
                    format!("its name has {odd:?}, which is no letter, digit, '-', '_' or '.'")
                }
                _ if task.prompt.contains('\0') => "its prompt has a NUL byte".to_owned(),
                _ if !names.insert(name.clone()) => "another has the same name".to_owned(),
                Err(error) => format!("cannot reach its folder {dir}: {error}"),
                Ok(dir) => {
                    let mut whole = json!(task);
                    whole["extras"] = json!(task.extras);
                    identity.push(json!([whole, task.check.identity().map_err(about)?]));
                    task.dir = dir.into();
                    continue;
                }
            };
            return Err(about(invalid(fault)));
        }
        if tasks.is_empty() {
            return Err(invalid("there are no tasks"));
        }
        hidden.extend(tasks.iter().filter_map(|task| task.check.files.as_ref()?.path().canonicalize().ok()));
        Ok(Self { tasks, identity: identity.into(), hidden: hidden::gathered(hidden), may_widen: false })
    }

    /// For work on the user's own project, which is taken in as any branch takes it.
    pub fn of_project(task: Task) -> Result<Self, Error> {
        Ok(Self { may_widen: true, ..Self::load(&Tasks::List(vec![task]))? })
    }

    /// Takes the task's folder in, once for the whole job. `overlay` is an archive of files to lay over it.
    pub fn stage<'a>(&self, job: &Job<'a>, task: &'a Task, agent: &Agent, overlay: Option<&[u8]>) -> Result<Stage<'a>> {
        let is_given = |name: &str| {
            job.controls.check_env.contains_key(name)
                || agent.sandbox.env.contains_key(name)
                || task.extras.env.contains_key(name)
        };
        task.extras.check_env.iter().try_for_each(|value| harbor::check_given(value, is_given))?;
        let name = job.branch(format!("{}.start", task.name));
        let (outputs, hidden_key) = (self.seen_by(task, agent, job.outputs()), format!("{name}.hidden"));
        let (start, project): (api::Step, OsText) = job.once(&name, || {
            let create = self.first_step(job, (task, &outputs), agent, &name)?;
            job.ledger.put(&hidden_key, &Vec::from_iter(outputs.iter().cloned().map(OsText::from)))?;
            let mut step = job.anew(&name, || job.call(&create))?;
            let project = step.commit.events.iter().find_map(|event| match event {
                Event::Created { project, .. } => Some(project.clone()),
                _ => None,
            });
            let project = project.context("its first step has no project")?;
            if let Some(files) = &task.extras.files {
                step =
                    job.prepare(&name, "unpacking the task's files", archive::UNPACK, archive::pack(files.path())?)?;
            }
            for (what, command) in [("installing the agent", &agent.install), ("the task's setup", &task.setup)] {
                if let Some(command) = command {
                    // In a shell of its own, so that later commands are still in the project.
                    step = job.prepare(&name, what, &format!("(\n{command}\n)"), Vec::new())?;
                }
            }
            // After the setup, which would not be run again for an edit.
            if let Some(overlay) = overlay {
                step = job.prepare(
                    &name,
                    "unpacking the workflow",
                    &in_folder(&project, archive::UNPACK),
                    overlay.to_vec(),
                )?;
            }
            job.call(&api::Pause::new(&name))?;
            Ok((step, project))
        })?;
        let mut job = *job;
        job.budget.time_ms = job.controls.budget.time_ms.or(task.extras.time_ms).or(job.budget.time_ms);
        let judge = job.branch(format!("{}.judge", task.name));
        let (rev, known) = (start.id.to_string(), job.ledger.get::<Vec<OsText>>(&hidden_key).unwrap_or_default());
        let newer = outputs.into_iter().map(OsText::from).filter(|path| !known.contains(path)).collect();
        let hidden = job.found_by(&rev, &judge, newer)?;
        let judge = Judge::new(&job, &task.check, judge, (&rev, start.id), &start, hidden.clone())?;
        Ok(Stage { job, name, task, start, project, judge, hidden })
    }

    /// Those of the host's paths that the task's branches would have, and can do without.
    fn seen_by(&self, task: &Task, agent: &Agent, paths: impl IntoIterator<Item = PathBuf>) -> BTreeSet<PathBuf> {
        // An image has nothing of the host's but the project, which may reach above the folder.
        let is_on_host = self.may_widen || task.image.is_none() && agent.sandbox.image.is_none();
        let is_seen = |path: &PathBuf| is_on_host || !task.dir.is_empty() && path.starts_with(&task.dir);
        paths.into_iter().filter(|path| is_seen(path) && !task.dir.path().starts_with(path)).collect()
    }

    fn first_step(
        &self,
        job: &Job,
        (task, outputs): (&Task, &BTreeSet<PathBuf>),
        agent: &Agent,
        name: &str,
    ) -> Result<api::Create> {
        let mut create = agent.sandbox.clone();
        create.whole_repository &= self.may_widen;
        (create.name, create.dir, create.program) = (name.to_owned(), task.dir.clone(), agent.program.clone());
        create.image = task.image.clone().or(create.image);
        match &mut create.image {
            None if task.dir.is_empty() => bail!(invalid("it has neither a folder nor an image")),
            // The agent must work where its check looks.
            Some(image) if !task.dir.is_empty() => _ = image.workdir.get_or_insert(task.dir.clone()),
            _ => {}
        }
        for (name, value) in &task.extras.env {
            create.env.entry(name.clone()).or_insert(harbor::resolve(value, &agent.sandbox.env)?);
        }

        let permissions = &mut create.permissions;
        if permissions.file.is_none() {
            permissions.hosts.get_or_insert_with(|| task.extras.hosts.clone());
        }
        let mut secrets = self.seen_by(task, agent, self.hidden.iter().cloned());
        // A hidden file in the project can't be read, which would fail a `git add -A` or a `cp -r` of an honest agent's.
        let (inside, outside): (Vec<_>, _) =
            outputs.iter().cloned().partition(|path| !task.dir.is_empty() && path.starts_with(&task.dir));
        create.left_out.extend(inside.into_iter().map(OsText::from));
        secrets.extend(outside);
        // Where the project lies among the check's files, the daemon refuses to hide them, and says why.
        let own = task.check.files.iter().filter_map(|files| files.path().canonicalize().ok());
        secrets.extend(own.filter(|files| task.dir.path().starts_with(files)));
        let secrets = hidden::beyond(secrets, &permissions.hidden, task.dir.path())?;
        permissions.hidden.extend(secrets);
        if permissions.file.is_some() && task.extras.memory.is_some() {
            let mut shown = api::ShowPolicy::new();
            shown.of_new = Some(create.clone());
            create.permissions.memory = job.client.call(&shown)?.policy.memory;
        }
        create.permissions.memory = create.permissions.memory.or(task.extras.memory);
        Ok(create)
    }
}

fn in_folder(folder: &OsText, command: &str) -> String {
    folder.to_str().map_or(command.to_owned(), |folder| format!("(cd {} && {command})", quoted(folder)))
}

pub struct Stage<'a> {
    /// With the task's budget.
    pub job: Job<'a>,
    /// Of the branch that keeps the start.
    pub name: String,
    pub task: &'a Task,
    pub start: api::Step,
    pub project: OsText,
    pub judge: Judge<'a>,
    /// The outputs that have appeared since the start was taken in. Each run must hide them itself.
    pub hidden: Vec<OsText>,
}

impl Stage<'_> {
    /// The task's folder, which is the project or a subfolder of that.
    pub fn dir(&self) -> &OsText {
        if self.task.dir.is_empty() { &self.project } else { &self.task.dir }
    }

    /// An image's working directory may be another.
    pub fn in_dir(&self, command: &str) -> String {
        in_folder(self.dir(), command)
    }
}
