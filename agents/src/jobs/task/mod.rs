//! A folder, a prompt and a check, and the step from which agents start on them.

mod container;
mod file;
mod harbor;
mod hidden;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use container::Container;
use coppice_runtime::{Error, Event, HostRule, Id, OsText, api};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::common::calls::{policy_at, reworded, scrap};
use crate::common::text::quoted;
use crate::jobs::agent::Agent;
use crate::jobs::check::verifier::{ROOT, Verifier};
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
    /// A command that solves it, for `vet`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub solution: Option<String>,
    /// Whether `optimize` and `evolve` keep it for scoring the winner.
    pub held_out: bool,
    /// Variables for its setup, its agents and its check, over the agent's own. They are in its rows too.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// Anything that its rows are to have. No agent sees it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, Value>,
    #[serde(skip)]
    pub(crate) extras: Option<Extras>,
}

impl Task {
    /// A folder that its solution finds as `/solution`.
    pub(crate) fn solution_files(&self) -> Result<Option<&OsText>> {
        let folder = self.extras.as_ref().and_then(|extras| extras.solution.as_ref());
        folder.iter().try_for_each(|folder| harbor::check_script(folder.path(), "solve.sh")).map(|()| folder)
    }
}

/// What only Harbor's tasks have.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Extras {
    container: Container,
    /// The agent's, if not the image's own.
    user: Option<String>,
    /// The hosts that the agent may reach.
    hosts: Vec<HostRule>,
    time_ms: Option<u64>,
    /// The values that its check is given. Each may name a variable, as those of a container may.
    check_env: Vec<String>,
    verifier: Verifier,
    /// Where the tests run, unless that is where the agent did.
    separate: Option<Container>,
    /// A digest of the tests that such a container is built with.
    tests: Option<Id>,
    solution: Option<OsText>,
}

/// Tasks that can't run, each with the cause.
type Unfit = Vec<(String, String)>;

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

fn is_variable(name: &str, value: &str) -> bool {
    !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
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
    pub unfit: Unfit,
    pub identity: Value,
    /// The host's paths that are hidden from every task's agents.
    hidden: BTreeSet<PathBuf>,
    /// Whether the repository around a folder may come with it. That of a task may have its checks and its answers.
    may_widen: bool,
}

impl Suite {
    /// Reads the tasks, and fails unless all can run.
    pub fn load(given: &Tasks) -> Result<Self, Error> {
        let suite = Self::load_what_fits(given)?;
        if suite.unfit.is_empty() { Ok(suite) } else { Err(suite.complaint(given)) }
    }

    /// The error for a suite with tasks that can't run.
    pub fn complaint(&self, given: &Tasks) -> Error {
        let place = if let Tasks::File(path) = given { format!(" in {path}") } else { String::new() };
        let faults = Vec::from_iter(self.unfit.iter().map(|(task, cause)| format!("the task {task}: {cause}")));
        Error::invalid(format!("cannot read the tasks{place}: {}", faults.join("; ")))
    }

    /// Reads the tasks. Those of Harbor's that can't run are set aside, which may leave none.
    pub fn load_what_fits(given: &Tasks) -> Result<Self, Error> {
        let ((mut tasks, mut unfit), mut hidden) = match given {
            Tasks::List(tasks) => ((tasks.clone(), Unfit::new()), BTreeSet::new()),
            Tasks::File(path) => {
                let of_file = || file::read(path.path()).map(|tasks| (tasks, Unfit::new()));
                let tasks = harbor::folder_of(path.path()).map_or_else(of_file, harbor::read);
                let tasks =
                    tasks.map_err(|error| Error::invalid(format!("cannot read the tasks in {path}: {error:#}")));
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
                _ if let Some((name, _)) = task.env.iter().find(|(name, value)| !is_variable(name, value)) => {
                    format!("{name:?} can't be a variable of that value")
                }
                _ if !names.insert(name.clone()) => "another has the same name".to_owned(),
                Err(error) => format!("cannot reach its folder {dir}: {error}"),
                Ok(dir) => match task.check.identity() {
                    Ok(check) => {
                        let mut whole = json!(task);
                        whole["extras"] = json!(task.extras);
                        identity.push(json!([whole, check]));
                        task.dir = dir.into();
                        continue;
                    }
                    Err(error) if task.extras.is_some() => error.message,
                    Err(error) => return Err(about(error)),
                },
            };
            if task.extras.is_none() {
                return Err(about(Error::invalid(fault)));
            }
            unfit.push((std::mem::take(&mut task.name), fault));
        }
        tasks.retain(|task| !task.name.is_empty());
        if tasks.len() + unfit.len() == 0 {
            return Err(Error::invalid("there are no tasks"));
        }
        hidden.extend(tasks.iter().filter_map(|task| task.check.files.as_ref()?.path().canonicalize().ok()));
        Ok(Self { tasks, unfit, identity: identity.into(), hidden: hidden::gathered(hidden), may_widen: false })
    }

    /// For work on the user's own project, which is taken in as any branch takes it.
    pub fn of_project(task: Task) -> Result<Self, Error> {
        Ok(Self { may_widen: true, ..Self::load(&Tasks::List(vec![task]))? })
    }

    /// Takes the task's folder in, once for the whole job. `overlay` is an archive of files to lay over it.
    pub fn stage<'a>(&self, job: &Job<'a>, task: &'a Task, agent: &Agent, overlay: Option<&[u8]>) -> Result<Stage<'a>> {
        self.stage_as(job, (task, &task.name), agent, overlay)
    }

    /// The same, with `label` in place of the task's name in those of its branches.
    pub fn stage_as<'a>(
        &self,
        job: &Job<'a>,
        (task, label): (&'a Task, &str),
        agent: &Agent,
        overlay: Option<&[u8]>,
    ) -> Result<Stage<'a>> {
        if let Some(Extras { container, check_env, .. }) = &task.extras {
            let is_given = |name: &str| {
                job.controls.check_env.contains_key(name)
                    || agent.sandbox.env.contains_key(name)
                    || container.env.contains_key(name)
            };
            check_env.iter().try_for_each(|value| harbor::check_given(value, is_given))?;
        }
        let name = job.branch(format!("{label}.start"));
        let (outputs, hidden_key) = (self.seen_by(task, agent, job.outputs()), format!("{name}.hidden"));
        // If the user names hosts or a policy file, those hold in each phase, in place of the task's own.
        let has_phases = agent.sandbox.permissions.hosts.is_none() && agent.sandbox.permissions.file.is_none();
        let (start, project, usual): (api::Step, OsText, String) = job.once(&name, || {
            let mut create = self.first_step(job, (task, &outputs), agent, &name)?;
            let usual = task.extras.as_ref().map_or(Ok(String::new()), |_| container::usual_user(job, &create))?;
            let user = task.extras.as_ref().map(|extras| extras.user.clone().unwrap_or(usual.clone()));
            if let Some(image) = create.image.as_mut().filter(|_| user.is_some()) {
                // With one user that has to be root, who can pretend to be another.
                image.user = if job.call(&api::Status::new())?.lack_of_users.is_some() {
                    Some(ROOT.to_owned())
                } else {
                    user.clone()
                };
            }
            job.ledger.put(&hidden_key, &Vec::from_iter(outputs.iter().cloned().map(OsText::from)))?;
            let mut step = job.anew(&name, || job.call(&create))?;
            let project = step.commit.events.iter().find_map(|event| match event {
                Event::Created { project, .. } => Some(project.clone()),
                _ => None,
            });
            let project = project.context("its first step has no project")?;
            if let Some(extras) = &task.extras {
                step = extras.container.furnish(job, &name, &usual)?;
            }
            for (what, command) in [("installing the agent", &agent.install), ("the task's setup", &task.setup)] {
                if let Some(command) = command {
                    // In a shell of its own, so that later commands are still in the project.
                    step = job.prepare_as(
                        user.as_ref().and(Some(ROOT)),
                        &name,
                        what,
                        &format!("(\n{command}\n)"),
                        Vec::new(),
                    )?;
                }
            }
            if let Some(extras) = &task.extras {
                if has_phases && extras.hosts != extras.container.hosts {
                    job.set_hosts(&name, &extras.hosts)?;
                }
                // This records the new hosts, and the lack of that user.
                step = job.prepare_as(user.as_deref(), &name, "becoming the agent's user", "true", Vec::new())?;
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
            Ok((step, project, usual))
        })?;
        let mut job = *job;
        job.budget.time_ms = job
            .controls
            .budget
            .time_ms
            .or(task.extras.as_ref().and_then(|extras| extras.time_ms))
            .or(job.budget.time_ms);
        let judge = job.branch(format!("{label}.judge"));
        let (rev, known) = (start.id.to_string(), job.ledger.get::<Vec<OsText>>(&hidden_key).unwrap_or_default());
        let newer = outputs.into_iter().map(OsText::from).filter(|path| !known.contains(path)).collect();
        let hidden = job.found_by(&rev, &judge, newer)?;
        let tests = job.branch(format!("{label}.tests"));
        let verifier =
            task.extras.as_ref().map(|extras| extras.verifier_on(&job, (&tests, &rev), agent, (usual, has_phases)));
        let judge = verifier.transpose().and_then(|verifier| {
            Judge::new(&job, (&task.check, verifier), judge, (&rev, start.id), &start, hidden.clone())
        });
        if task.extras.as_ref().is_some_and(|extras| extras.separate.is_some()) {
            job.call_regardless(&scrap(&tests));
        }
        let mut judge = judge?;
        judge.task = Some(task.name.clone());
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
        create.env.extend(task.env.iter().map(|(name, value)| (name.clone(), value.as_str().into())));
        match &mut create.image {
            None if task.dir.is_empty() => bail!(Error::invalid("it has neither a folder nor an image")),
            // The agent must work where its check looks.
            Some(image) if !task.dir.is_empty() => _ = image.workdir.get_or_insert(task.dir.clone()),
            _ => {}
        }
        task.extras.iter().try_for_each(|extras| extras.container.describe(job, &mut create))?;

        let permissions = &mut create.permissions;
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
        Ok(create)
    }
}

impl Extras {
    /// The verifier with its users filled in. A separate one starts as the branch `name`, beside the agent's `start`.
    fn verifier_on(
        &self,
        job: &Job,
        (name, start): (&str, &str),
        agent: &Agent,
        (mut usual, has_phases): (String, bool),
    ) -> Result<Verifier> {
        let mut verifier = self.verifier.clone();
        verifier
            .hooks
            .iter_mut()
            .filter(|hook| hook.service.is_none())
            .for_each(|hook| _ = hook.user.get_or_insert(usual.clone()));
        let before = self.separate.as_ref().map_or(&self.hosts, |container| &container.hosts);
        verifier.hosts.take_if(|hosts| !has_phases || hosts == before);
        if let Some(container) = &self.separate {
            let mut create = api::Create::default();
            (create.name, create.home, create.env) =
                (name.to_owned(), agent.sandbox.home.clone(), agent.sandbox.env.clone());
            if !has_phases {
                create.permissions.hosts = Some(job.call(&policy_at(start))?.policy.hosts);
            }
            container.describe(job, &mut create)?;
            usual = container::usual_user(job, &create).context("the verifier's environment")?;
            create.image.iter_mut().for_each(|image| image.user = Some(ROOT.to_owned()));
            job.anew(name, || job.call(&create)).context("the verifier's environment")?;
            verifier.separate = Some(container.furnish(job, name, &usual)?.id);
        }
        verifier.user.get_or_insert(usual);
        Ok(verifier)
    }
}

fn in_folder(folder: &OsText, command: &str) -> String {
    folder.to_str().map_or(command.to_owned(), |folder| format!("(cd {} && {command})", quoted(folder)))
}

/// A task that is set up: the step from which its agents start, and its judge.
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
    /// Forgets a stage that no more runs start from, and lets go of the copies that other nodes have.
    pub fn release(self) {
        self.job.release(self.start.id);
        [self.name.clone(), format!("{}.hidden", self.name)].iter().for_each(|key| self.job.ledger.forget(key));
    }

    /// The task's folder, which is the project or a subfolder of that.
    pub fn dir(&self) -> &OsText {
        if self.task.dir.is_empty() { &self.project } else { &self.task.dir }
    }

    /// Makes a command run in the task's folder, since an image's working directory may be another.
    pub fn in_dir(&self, command: &str) -> String {
        in_folder(self.dir(), command)
    }
}
