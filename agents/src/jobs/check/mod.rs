//! Scores a step in a throwaway fork, with files that no agent has seen.

pub mod archive;
mod lacking_users;
mod protected;
mod runners;
mod score;
mod verdict;
pub mod verifier;

use std::path::Path;
use std::sync::Once;

use anyhow::{Context, Result, bail, ensure};
use coppice_runtime::api::{self, Update};
use coppice_runtime::{Error, Event, Id, OnConflict, OsText};
use parking_lot::Mutex;
pub use protected::matcher;
use protected::{Protection, Restored};
use regex::Regex;
pub use score::Score;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use verifier::Verifier;

use crate::common::calls::{policy_at, scrap};
use crate::common::excerpts::{brief, last_words};
use crate::common::text::quoted;
use crate::jobs::job::Job;

const USUAL_TIMEOUT_MS: u64 = 600_000;
/// As for `git bisect run`.
const CANNOT_JUDGE: i32 = 125;
/// Of a check's output only the end is of use, and the agent's code may print without end.
const KEPT_OUTPUT_BYTES: usize = 64 << 10;
/// A shorter value of a check's variable is no secret, and could be any word of its output.
const MIN_SECRET_BYTES: usize = 8;
const MAX_RESTORED_NAMES: usize = 100;
/// The agent can't have taken a program from a check that sees only its project, so a missing one is the check's fault,
/// unless that has put more on the path. The handler runs in a subshell.
const BLAME_THE_CHECK: &str = r#"trap 'exit 125' USR2; coppice_path=$PATH
command_not_found_handle() { echo "$1: command not found" >&2; [[ $PATH != "$coppice_path" ]] || kill -USR2 $$; return 127; }"#;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Check {
    /// For bash, in the project. Status 0 is a reward of 1, and any other is 0. 125 says that it can't judge,
    /// which is a reward of 0 too unless it can't judge the untouched task either.
    pub command: String,
    /// With status 0, the reward is the last line of its output: a number, or a JSON object with a `reward` and its parts.
    pub prints_reward: bool,
    /// A file or folder of the host's. Agents can't see it, and the command finds it in the folder `$CHECKS`.
    pub files: Option<OsText>,
    pub sees: Sees,
    /// After this long the reward is 0. By default, ten minutes.
    pub timeout_ms: Option<u64>,
    /// The least reward that counts as a pass. By default the top of its range, or else 1.
    pub pass_at: Option<f64>,
    /// The lowest and the highest reward that it may print. Work on which it fails then has the lowest, in place of 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<[f64; 2]>,
    /// Patterns as in a `.gitignore`, for the paths that it gets as they were at the start. The files of a test runner
    /// that it starts are among those, unless a pattern with `!` names them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub protect: Vec<String>,
}

/// How much of an agent's work its check is given. The rest is as it was at the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Sees {
    #[default]
    Project,
    Files,
    Processes,
}

impl Check {
    /// A path under `$CHECKS` that the command spells out, and that isn't there.
    fn missing_from(&self, files: &Path) -> Option<&str> {
        let named = Regex::new(r#"\$\{?CHECKS\}?"?/([\w./-]+)(?:$|[\s;&|)]|::)"#).expect("it is valid");
        let is_there = |name: &str| {
            if files.is_file() { files.ends_with(name) } else { !files.exists() || files.join(name).exists() }
        };
        named.captures_iter(&self.command).filter_map(|found| Some(found.get(1)?.as_str())).find(|name| !is_there(name))
    }

    /// The check's part of a job's identity. Fails unless the check makes sense.
    pub(crate) fn identity(&self) -> Result<Value, Error> {
        matcher(&self.protect)?;
        let fault = match &self.files {
            _ if let Some(fault) = self.fault_in_range() => fault,
            _ if self.command.trim().is_empty() => "the check has no command".to_owned(),
            _ if self.pass_at.is_some_and(|least| !least.is_finite()) => {
                "the reward that passes is no number".to_owned()
            }
            _ if self.timeout_ms == Some(0) => "the check's timeout is 0".to_owned(),
            Some(files) if files.path().is_relative() => format!("the check's files, {files}, have no absolute path"),
            Some(files) if !self.command.contains("CHECKS") => {
                let error =
                    Error::invalid(format!("the check doesn't use its files, {files}, which are hidden at that path"));
                return Err(error.hint(
                    "they are in the folder $CHECKS, as in 'pytest $CHECKS'; keep your shell from expanding that",
                ));
            }
            Some(files) if let Some(name) = self.missing_from(files.path()) => {
                format!("the check names $CHECKS/{name}, which {files} doesn't have")
            }
            files => match files.as_ref().map(archive::digest).transpose() {
                Ok(digest) => return Ok(json!([self, digest])),
                Err(error) => format!("cannot read the check's files: {error}"),
            },
        };
        Err(Error::invalid(fault))
    }
}

/// A throwaway branch, which is discarded when this is dropped.
pub struct Scratch<'a> {
    job: Job<'a>,
    pub name: String,
}

impl<'a> Scratch<'a> {
    pub fn fork(job: &Job<'a>, request: &api::Fork) -> Result<Self> {
        job.anew(&request.name, || job.call(request))?;
        Ok(Self { job: *job, name: request.name.clone() })
    }

    fn keep(mut self) {
        self.name.clear();
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        if !self.name.is_empty() {
            self.job.call_regardless(&scrap(&self.name));
        }
    }
}

/// Runs one check on steps, each in a throwaway fork, and scores them.
pub struct Judge<'a> {
    job: Job<'a>,
    check: &'a Check,
    verifier: Option<Verifier>,
    /// The branch of the start, or of a separate verifier, with the check's files.
    base: String,
    /// By node: whether that branch is there.
    has_base: Vec<Mutex<bool>>,
    /// The step whose permissions it has, and the one that it starts from.
    steps: [Id; 2],
    /// Whether the start is forked without its processes, because it has an agent or is incomplete.
    is_bare: bool,
    /// Where the check's files are in a branch. The path is random, so that no agent can prepare anything there.
    folder: Option<String>,
    /// The host's paths to hide from the check, beyond what `steps` hide.
    hidden: Vec<OsText>,
    /// Whether a step was given up on while the check had judged no other.
    doubts: Mutex<bool>,
    /// The uid that its steps start as, if they are on an image, whose other users a branch may lack.
    image_user: Option<u32>,
    warned_of_users: Once,
    /// Whether its scores rank runs. If they only steer a job, a lack of users is a warning and stops nothing.
    pub gives_rewards: bool,
    /// The name of the task whose check it is.
    pub task: Option<String>,
    protection: Option<Protection>,
}

impl Drop for Judge<'_> {
    fn drop(&mut self) {
        let nodes = (0..).zip(&self.has_base).filter(|(_, has_base)| *has_base.lock());
        nodes.for_each(|(node, _)| self.job.at(node).call_regardless(&scrap(&self.base)));
    }
}

impl<'a> Judge<'a> {
    /// A judge for the steps after `start`. Their code runs in the check, so the check may do no more than `rev` may.
    pub fn new(
        job: &Job<'a>,
        (check, verifier): (&'a Check, Option<Verifier>),
        base: String,
        (rev, id): (&str, Id),
        start: &api::Step,
        hidden: Vec<OsText>,
    ) -> Result<Self> {
        let (is_bare, steps) = (start.commit.agent.is_some() || !start.complete, [id, start.id]);
        let folder = check.files.as_ref().map(|_| format!("/tmp/checks-{:032x}", fastrand::u128(..)));
        let has_base = (0..job.node_count()).map(|_| Mutex::default()).collect();
        let policy = job.call(&policy_at(start.id.to_string()))?.policy;
        // Such tests run no file of the agent's unasked.
        let is_separate = verifier.as_ref().is_some_and(|verifier| verifier.separate.is_some());
        let protection = Protection::new(job, check, (start.id, &policy), !is_separate)?;
        let image_user = policy.image.map(|image| image.uid);
        let judge = Self {
            job: *job,
            check,
            verifier,
            base,
            has_base,
            steps,
            is_bare,
            folder,
            hidden,
            doubts: Mutex::default(),
            image_user,
            warned_of_users: Once::new(),
            gives_rewards: true,
            task: None,
            protection,
        };
        judge.prepare(job, rev).map(|()| judge)
    }

    /// Adapts it to a search for a failure's cause. That may be in a test runner's file, so those aren't protected.
    pub fn for_diagnosis(mut self) -> Self {
        self.gives_rewards = false;
        self.protection = self.protection.take().and_then(Protection::without_runners);
        self
    }

    fn separate(&self) -> Option<Id> {
        self.verifier.as_ref()?.separate
    }

    fn prepare(&self, job: &Job, rev: &str) -> Result<()> {
        let (mut has_base, name) = (self.has_base[job.node].lock(), &self.base);
        if *has_base {
            return Ok(());
        }
        if job.node != self.job.node {
            job.bring(self.steps[0])?;
        }
        let base = if let Some(separate) = self.separate() {
            if job.node != self.job.node {
                job.bring(separate)?;
            }
            let mut fork = api::Fork::new(separate.to_string(), name);
            fork.paused = true;
            Scratch::fork(job, &fork)?
        } else {
            let mut fork = api::Fork::new(rev, name);
            (fork.files_only, fork.paused, fork.permissions.hidden) = (true, true, self.hidden.clone());
            let (base, mut rollback) =
                (Scratch::fork(job, &fork)?, api::Rollback::new(name, self.steps[1].to_string()));
            (rollback.force, rollback.files_only) = (true, self.is_bare);
            job.client.call(&rollback).map(|_| base)?
        };
        if let Some((files, folder)) = self.check.files.as_ref().zip(self.folder.as_ref()) {
            let command = format!("mkdir {folder} && {} --directory {folder}", archive::UNPACK);
            job.call(&api::Resume::new(name))?;
            job.prepare(name, "unpacking the check's files", &command, archive::pack(files.path())?)?;
        }
        base.keep();
        *has_base = true;
        Ok(())
    }

    fn arena<'j>(&self, job: &Job<'j>, name: &str, step: &api::Step, is_live: bool) -> Result<Scratch<'j>> {
        self.prepare(job, &self.steps[0].to_string())?;
        let fork = |rev: &str, name: &str, (files_only, paused), has_files: bool| {
            let mut fork = api::Fork::new(rev, name);
            (fork.files_only, fork.paused) = (files_only, paused);
            fork.permissions.read_only.extend(self.folder.as_deref().filter(|_| has_files).map(OsText::from));
            Scratch::fork(job, &fork)
        };
        let merge = |from: &str, into: &str, project_only: bool| {
            let mut merge = api::Merge::new(from, into);
            // The base's servers have written too, and that isn't wanted.
            merge.only.extend(self.folder.as_deref().filter(|_| !project_only).map(OsText::from));
            merge.project_only = project_only;
            copy(job, merge)
        };
        let id = step.id.to_string();
        // A paused agent asks no model.
        let manner = (!is_live, is_live && step.commit.agent.is_some());
        match self.check.sees {
            Sees::Project => {
                let arena = fork(&self.base, name, (self.is_bare, false), true)?;
                merge(&id, name, true).map(|()| arena)
            }
            _ if self.folder.is_none() || self.separate().is_some() => fork(&id, name, manner, false),
            _ => {
                let staging = fork(&id, &format!("{name}0"), manner, false)?;
                merge(&self.base, &staging.name, false)?;
                fork(&staging.name, name, manner, true)
            }
        }
    }

    /// The branch that the check runs in, and the events of what was done there so far.
    fn enter<'j>(
        &self,
        job: &Job<'j>,
        name: &str,
        (step, restored): (&api::Step, &Restored),
        is_live: bool,
        variables: &str,
    ) -> Result<(Scratch<'j>, Vec<Event>)> {
        let arena = || {
            let arena = self.arena(job, &format!("{name}.check"), step, is_live)?;
            if !restored.paths.is_empty() {
                let mut back = api::Merge::new(self.steps[1].to_string(), &arena.name);
                back.base = Some(step.id.to_string());
                back.only.extend(restored.paths.iter().cloned().map(OsText::from));
                copy(job, back)?;
            }
            anyhow::Ok(arena)
        };
        let Some(verifier) = &self.verifier else { return Ok((arena()?, Vec::new())) };
        let needs_own = self.separate().is_none() || !verifier.hooks.is_empty() || !restored.paths.is_empty();
        let own = needs_own.then(arena).transpose()?;
        let mut collected = verifier.collect(job, &own.as_ref().map_or(step.id.to_string(), |own| own.name.clone()))?;
        let arena = match own.filter(|_| self.separate().is_none()) {
            Some(own) => own,
            None => {
                self.prepare(job, &self.steps[0].to_string())?;
                Scratch::fork(job, &api::Fork::new(&self.base, format!("{name}.tests")))?
            }
        };
        verifier.prepare(job, &arena.name, &mut collected, variables).map(|()| (arena, collected.events))
    }

    /// Runs the check once, and fails if it doesn't judge. With `may_lack_processes`, it runs without those of a step that
    /// couldn't capture them.
    fn run(&self, job: &Job, name: &str, step: &api::Step, may_lack_processes: bool) -> Result<Score> {
        let wants_processes = self.check.sees == Sees::Processes;
        let gap = step.commit.gaps.first().filter(|_| wants_processes && may_lack_processes);
        let checks = String::from_iter(self.folder.iter().map(|folder| format!("\nexport CHECKS={folder}")));
        let mut restored = Restored::default();
        if let Some(protection) = &self.protection {
            self.prepare(job, &self.steps[0].to_string())?;
            restored = protection.changed_in(job, step.id)?;
        }
        let entered = self.enter(job, name, (step, &restored), wants_processes && gap.is_none(), &checks);
        let (arena, mut events) = entered.context("cannot prepare the check")?;
        if let Some(gap) = gap {
            job.warn(format!("the check of {name} has its files and none of its processes: {gap}"));
        }
        let mut script = String::from(if self.check.sees == Sees::Project { BLAME_THE_CHECK } else { "" });
        script += &checks;
        // As input, since a command is shown to watchers, gates and handlers.
        let variables = &self.job.controls.check_env;
        let input = String::from_iter(variables.iter().map(|(name, value)| format!("{name}={value}\0")));
        if !input.is_empty() {
            script += &format!(
                "\nwhile IFS= read -rd '' coppice_pair; do export \"$coppice_pair\" || exit {CANNOT_JUDGE}; done"
            );
        }
        // As a function, so that none of it runs unless all of it parses.
        let function = quoted(&format!("coppice_check() {{\n{}\n}}", self.check.command));
        let mut exec =
            api::Exec::new(&arena.name, format!("{script}\neval {function} || exit {CANNOT_JUDGE}\ncoppice_check"));
        (exec.timeout_ms, exec.has_input) = (self.check.timeout_ms.or(Some(USUAL_TIMEOUT_MS)), !input.is_empty());
        exec.user = self.verifier.as_ref().and_then(|verifier| verifier.user.clone());
        let (mut stdout, mut both) = (Vec::new(), Vec::new());
        let executed = job.client.call_with_input(&exec, std::io::Cursor::new(input), |update| {
            if let Update::Stdout { data } = &update {
                keep_end(&mut stdout, data);
            }
            if let Update::Stdout { data } | Update::Stderr { data } = update {
                keep_end(&mut both, &data);
            }
            Ok(())
        })?;
        let timed_out =
            executed.step.commit.events.iter().any(|event| matches!(event, Event::Outcome { timed_out: true, .. }));
        let without_secrets = |text: &str| {
            let secrets = variables.values().filter(|value| value.len() >= MIN_SECRET_BYTES);
            secrets.fold(text.to_owned(), |text, it| text.replace(it, "[hidden]"))
        };
        let both = without_secrets(&String::from_utf8_lossy(&both));
        let (output, stdout) = (last_words(both.as_bytes()), String::from_utf8_lossy(&stdout));
        let last_line = stdout.trim().lines().next_back().unwrap_or_default().trim();

        if let Some(refusal) = executed.refusal {
            bail!("the check was refused by {}: {}", refusal.by, refusal.reason);
        }
        ensure!(!executed.was_interrupted, "the check was interrupted");
        let (check, status) = (self.check, executed.status);
        let printed = if check.prints_reward {
            // The error quotes the line, and is noted on the step.
            check.read(last_line).map_err(|error| check.read(&without_secrets(last_line)).err().unwrap_or(error))
        } else {
            Ok((1.0, Default::default()))
        };
        let is_full = !check.prints_reward || printed.as_ref().is_ok_and(|(reward, _)| *reward >= check.full_reward());
        events.extend(executed.step.commit.events);
        self.check_users(job, step, &events, status == 0 && is_full)?;
        let (reward, parts) = match status {
            CANNOT_JUDGE => bail!("the check could not judge, and printed {:?}", brief(&output, 400)),
            0 => printed?,
            _ => (check.least_reward(), Default::default()),
        };
        let passed = status == 0 && reward >= check.passing_reward();
        restored.names.truncate(MAX_RESTORED_NAMES);
        Ok(Score { reward, parts, passed, timed_out, status, output, restored: restored.names })
    }
}

/// Carries out a merge that takes files as they are.
fn copy(job: &Job, mut merge: api::Merge) -> Result<()> {
    (merge.on_conflict, merge.verbatim) = (OnConflict::Take, true);
    let refusal = job.client.call(&merge)?.refusal;
    refusal.map_or(Ok(()), |refusal| bail!("the check was refused by {}: {}", refusal.by, refusal.reason))
}

fn keep_end(kept: &mut Vec<u8>, more: &[u8]) {
    kept.extend(more);
    kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT_BYTES));
}
