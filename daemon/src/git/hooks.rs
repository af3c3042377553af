//! Finds the files of a work tree that the user's git runs as hooks or reads as settings.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_trace::{OsText, directory};

use super::Git;
use super::command::split_at;

/// The paths of a project at which its user's git finds hooks or settings.
#[derive(Default)]
pub struct Hooks(Vec<PathBuf>);

impl Hooks {
    /// Those of each repository that has one of the `changed` paths. `folder` is the real one that stands for `project`, and
    /// `env` has the user's variables.
    pub fn around<'a>(
        changed: impl Iterator<Item = &'a Path>,
        project: &Path,
        folder: &Path,
        env: &BTreeMap<String, OsText>,
    ) -> Result<Self> {
        let changed = changed.filter_map(|path| path.strip_prefix(project).ok());
        let inner = BTreeSet::from_iter(changed.flat_map(|path| path.ancestors().skip(1)));
        let tops =
            inner.into_iter().map(|path| folder.join(path)).chain(folder.ancestors().skip(1).map(Path::to_owned));
        let home = env.get("HOME").map(|home| home.path().to_owned()).or_else(std::env::home_dir);
        let mut hooks = Vec::new();
        for top in tops.filter(|top| top.join(".git").exists()) {
            let git = home.iter().fold(Git::of_user(&top, env), |git, home| git.with("HOME", home));
            let found = hooks_and_settings(&git, &top, home.as_deref())
                .with_context(|| format!("cannot tell which files git runs as hooks in {}", top.display()))?;
            hooks.extend(found.iter().filter_map(|path| Some(project.join(path.strip_prefix(folder).ok()?))));
        }
        hooks.retain(|path| path != project);
        Ok(Self(hooks))
    }

    /// Whether a change to a path could change what git runs. A link there could also lead to other hooks.
    pub fn are_touched_by(&self, path: &Path, is_link: bool) -> bool {
        self.0.iter().any(|hook| path.starts_with(hook) || is_link && hook.starts_with(path))
    }
}

/// The host's paths of one repository's hooks and settings, with each link on the way to them, whether or not they
/// exist. `git` is at the top of the work tree.
fn hooks_and_settings(git: &Git, top: &Path, home: Option<&Path>) -> Result<BTreeSet<PathBuf>> {
    // Listing runs nothing, so another user's repository is safe to read.
    let words = ["-c", "safe.directory=*", "config", "--list", "-z", "--show-scope", "--show-origin"];
    let listed = git.run(&words, &[])?;
    let named = |start: &Path, value: &[u8]| match value.strip_prefix(b"~/").zip(home) {
        Some((rest, home)) => home.join(OsText::from_bytes(rest)),
        None => start.join(OsText::from_bytes(value)),
    };
    let (mut paths, mut folders, mut own) = (BTreeSet::new(), Vec::new(), None);
    for [scope, origin, setting] in Vec::from_iter(listed.split(|byte| *byte == 0)).as_chunks().0 {
        let Some(file) = origin.strip_prefix(b"file:").map(|name| top.join(OsText::from_bytes(name))) else { continue };
        let (around, (key, value)) = (file.parent().unwrap_or(top), split_at(setting, b'\n'));
        if *scope == b"local" {
            own.get_or_insert_with(|| around.join("hooks"));
        }
        if key == b"core.hookspath" {
            folders.push(named(top, value));
        } else if key.starts_with(b"include") && key.ends_with(b".path") {
            paths.insert(named(around, value));
        }
        paths.insert(file);
    }
    for folder in folders.into_iter().chain(own) {
        paths.extend(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
        // Husky's hooks in `_` run those of the same names beside that.
        paths.extend(folder.parent().filter(|_| folder.ends_with("_")).map(Path::to_owned));
        paths.insert(folder);
    }
    let mut found = BTreeSet::new();
    for path in paths {
        let end = directory::resolve(&path, |step| {
            Ok(step.read_link().ok().inspect(|_| _ = found.insert(step.to_owned())).map(Into::into))
        });
        // A loop of links leads to nothing that could run.
        found.extend(end);
    }
    found.retain(|path| !top.starts_with(path));
    Ok(found)
}
