//! The paths that a check gets as they were at the start, whatever an agent did to them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_runtime::api::{self, Change, ChangeKind};
use coppice_runtime::{Error, ErrorKind, Id, Policy};
use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use regex::Regex;

use super::runners::{self, Runner};
use super::{Check, archive};
use crate::jobs::job::Job;

/// The most that is read of a script or of a runner's settings. Larger settings count as changed.
const MAX_FILE_BYTES: usize = 4 << 20;
/// How many of the scripts that a check names are searched for a runner.
const MAX_SCRIPTS: usize = 16;
/// Folders of installed code, which is no hook of the project's and is often the runner itself.
const INSTALLED: [&str; 4] = ["site-packages", "dist-packages", "node_modules", ".git"];

pub struct Protection {
    start: Id,
    project: PathBuf,
    /// The check's working directory, from which the user's patterns start.
    folder: PathBuf,
    patterns: Vec<String>,
    given: Gitignore,
    runners: Vec<&'static Runner>,
    hooks: Gitignore,
    /// The folders from which a Python runner imports its own modules first.
    import_folders: Vec<PathBuf>,
}

/// The changes to take back.
#[derive(Default)]
pub struct Restored {
    pub paths: BTreeSet<PathBuf>,
    /// The changed paths to tell the user of, relative to the project. Byte code is left out.
    pub names: Vec<String>,
}

/// Patterns are as in a `.gitignore`.
pub fn matcher(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Gitignore, Error> {
    let mut builder = GitignoreBuilder::new("");
    builder.allow_unclosed_class(false);
    for pattern in patterns {
        let pattern = pattern.as_ref();
        let fault = |cause: &dyn std::fmt::Display| Error::invalid(format!("cannot protect {pattern:?}: {cause}"));
        if pattern.trim().is_empty() || pattern.starts_with('#') || pattern.split('/').any(|part| part == "..") {
            return Err(fault(&"it names nothing in the task's folder"));
        }
        let anchored = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/'));
        builder.add_line(None, anchored.unwrap_or(pattern)).map_err(|error| fault(&error))?;
    }
    builder.build().map_err(|error| Error::invalid(error.to_string()))
}

/// A file of a step. None if it is missing, too large or no regular file.
fn text_at(job: &Job, rev: Id, path: &Path) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    let read = job.client.call_with(&api::Cat::new(rev.to_string(), path), |update| {
        if let api::Update::Stdout { data } = update {
            bytes.extend(data);
        }
        if bytes.len() <= MAX_FILE_BYTES { Ok(()) } else { Err(std::io::ErrorKind::FileTooLarge.into()) }
    });
    match read {
        Ok(_) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind != ErrorKind::Failed || bytes.len() > MAX_FILE_BYTES => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// A check's command, with the shell scripts and the makefile that it may run.
fn commands_of(job: &Job, check: &Check, start: Id, folder: &Path) -> Result<String> {
    let mut commands = check.command.clone();
    for (name, entry) in
        check.files.iter().map(|files| archive::entries(files.path())).next().transpose()?.unwrap_or_default()
    {
        if name.extension().is_some_and(|ending| ending == "sh") && entry.file_type().is_file() {
            commands = format!("{commands}\n{}", String::from_utf8_lossy(&std::fs::read(entry.path())?));
        }
    }
    let words = check.command.split(|c: char| c.is_whitespace() || ";&|()'\"".contains(c));
    let scripts = words.filter_map(|word| match word {
        "make" => Some("Makefile"),
        _ if word.starts_with(['/', '$']) => None,
        _ => (word.ends_with(".sh") || word.starts_with("./") || word.starts_with("scripts/")).then_some(word),
    });
    for script in scripts.take(MAX_SCRIPTS) {
        commands = format!("{commands}\n{}", text_at(job, start, &folder.join(script))?.unwrap_or_default());
    }
    Ok(commands)
}

/// A pattern that is given as a whole path in the folder means that path.
fn from_folder(pattern: &str, folder: &Path) -> String {
    let (sign, path) = pattern.split_at(pattern.starts_with('!').into());
    let rest = folder.to_str().and_then(|folder| path.strip_prefix(folder)).filter(|rest| rest.starts_with('/'));
    format!("{sign}{}", rest.unwrap_or(path))
}

fn is_link(mode: Option<u32>) -> bool {
    mode.is_some_and(|mode| mode & 0o170_000 == 0o120_000)
}

fn is_folder(change: &Change) -> bool {
    change.new_mode.or(change.old_mode).is_some_and(|mode| mode & 0o170_000 == 0o040_000)
}

/// The source that Python would load this byte code in place of.
fn source_of(path: &Path) -> Option<PathBuf> {
    let cache = path.parent().filter(|folder| folder.ends_with("__pycache__"))?;
    Some(cache.with_file_name(format!("{}.py", path.file_name()?.to_str()?.split('.').next()?)))
}

impl Protection {
    /// None if nothing is protected. `knows_runners` adds the files of the test runners that the check starts.
    pub fn new(job: &Job, check: &Check, (start, policy): (Id, &Policy), knows_runners: bool) -> Result<Option<Self>> {
        let (project, folder) = (policy.project.path().to_owned(), policy.start().to_owned());
        let patterns =
            Vec::from_iter(check.protect.iter().chain(&job.controls.protect).map(|it| from_folder(it, &folder)));
        let commands = if knows_runners { commands_of(job, check, start, &folder)? } else { String::new() };
        let runners = runners::started_by(&commands);
        if patterns.is_empty() && runners.is_empty() {
            return Ok(None);
        }
        let elsewhere = Regex::new(r#"(?:\bcd\s+|PYTHONPATH=)["']?([\w./:-]+)"#).expect("it is valid");
        let named = elsewhere.captures_iter(&commands).filter_map(|found| found.get(1));
        let import_folders =
            named.flat_map(|list| list.as_str().split(':')).chain([""]).map(|it| folder.join(it)).collect();
        let hooks = matcher(runners.iter().flat_map(|runner| runner.hooks).map(|name| format!("**/{name}")))?;
        Ok(Some(Self { start, given: matcher(&patterns)?, project, folder, patterns, runners, hooks, import_folders }))
    }

    pub fn without_runners(self) -> Option<Self> {
        (!self.patterns.is_empty()).then(|| Self { runners: Vec::new(), hooks: Gitignore::empty(), ..self })
    }

    /// What the user's patterns say of a path, if anything.
    fn is_given(&self, path: &Path, change: &Change) -> Option<bool> {
        let relative = path.strip_prefix(&self.folder).or(path.strip_prefix(&self.project)).ok()?;
        let may_be_folder = is_folder(change) || is_link(change.new_mode);
        match self.given.matched_path_or_any_parents(relative, may_be_folder) {
            Match::Ignore(_) => Some(true),
            Match::Whitelist(_) => Some(false),
            // A link in place of a folder would bring in any files under the protected names.
            Match::None => {
                let is_below = |pattern: &String| {
                    Path::new(pattern.trim_start_matches("./").trim_start_matches('/')).starts_with(relative)
                };
                (is_link(change.new_mode) && self.patterns.iter().any(is_below)).then_some(true)
            }
        }
    }

    /// The highest folder above a path that is protected with all that it holds, or else the path itself.
    fn whole_around(&self, path: &Path) -> PathBuf {
        let relative = path.strip_prefix(&self.folder).ok().filter(|_| self.given.num_whitelists() == 0);
        let folders = relative.into_iter().flat_map(Path::ancestors).skip(1).filter(|it| *it != Path::new(""));
        let highest = folders.filter(|folder| self.given.matched(folder, true).is_ignore()).last();
        highest.map_or(path.to_owned(), |folder| self.folder.join(folder))
    }

    fn is_hook(&self, path: &Path, change: &Change) -> bool {
        let is_cargos = || path.ends_with(".cargo") && self.hooks.matched(path.join("config"), false).is_ignore();
        self.hooks.matched(path, false).is_ignore() || is_link(change.new_mode) && is_cargos()
    }

    fn stands_in(&self, path: &Path, change: &Change) -> bool {
        let mut imported = self.import_folders.iter().filter_map(|folder| path.strip_prefix(folder).ok());
        change.change == ChangeKind::Added
            && self.runners.iter().any(|runner| runner.is_python)
            && imported.any(|path| runners::stands_in(path, is_link(change.new_mode)))
    }

    /// Whether a step has changed the part of a file that a runner reads.
    fn changes_settings(&self, job: &Job, step: Id, path: &Path, change: &Change) -> Result<bool> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let fits = |pattern: &str| match pattern.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => name == pattern,
        };
        let mut shared = self.runners.iter().flat_map(|runner| runner.shared);
        let Some((_, section)) = shared.find(|(pattern, _)| fits(pattern)).filter(|_| !is_folder(change)) else {
            return Ok(false);
        };
        let read = |rev, mode: Option<u32>| match mode {
            Some(_) if is_link(mode) => Ok(None),
            Some(_) => text_at(job, rev, path),
            None => Ok(Some(String::new())),
        };
        let (old, new) = (read(self.start, change.old_mode)?, read(step, change.new_mode)?);
        Ok(old.zip(new).is_none_or(|(old, new)| section(&old) != section(&new)))
    }

    pub fn changed_in(&self, job: &Job, step: Id) -> Result<Restored> {
        let (mut diff, mut restored) = (api::Diff::new(step.to_string()), Restored::default());
        (diff.from, diff.paths) = (Some(self.start.to_string()), vec![self.project.clone().into()]);
        for change in job.client.call(&diff).context("cannot find what has changed")? {
            let relative = change.exact_path();
            let path = self.project.join(relative);
            let source = source_of(&path);
            let judged = source.as_ref().unwrap_or(&path);
            let is_protected = match self.is_given(judged, &change) {
                Some(is_protected) => is_protected,
                None if relative.iter().any(|part| INSTALLED.iter().any(|name| part == *name)) => false,
                None => {
                    self.is_hook(judged, &change)
                        || self.stands_in(&path, &change)
                        || self.changes_settings(job, step, &path, &change)?
                }
            };
            if is_protected && path != self.project {
                restored.names.extend(source.is_none().then_some(change.path));
                restored.paths.insert(self.whole_around(&path));
            }
        }
        Ok(restored)
    }
}
