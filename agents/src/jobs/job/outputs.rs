//! The files that jobs write. They hold earlier runs' answers, so no agent may read them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_runtime::{Client, ErrorKind, LogFailure, OsText, api};

use super::ledger::{append_line, lines_in, shelf};
use super::{Controls, Job};
use crate::jobs::check::Scratch;

/// How many files of earlier rollouts' rows are hidden. Each is a mount in every fork.
const MAX_EARLIER_ROWS: usize = 64;

/// The list of the files that the store's rollouts have written. No job can have such a name.
fn rows_list(client: &Client) -> PathBuf {
    shelf(client).join(".rows.jsonl")
}

/// What every job keeps from its agents: earlier rollouts' rows, the files that this process prints to, and a cluster's folder.
pub(super) fn usual(client: &Client, controls: &Controls) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for path in lines_in::<OsText>(&rows_list(client)).iter().rev().map(|path| path.path().to_owned()) {
        if paths.len() < MAX_EARLIER_ROWS && !paths.contains(&path) && path.is_file() {
            paths.push(path);
        }
    }
    let printed_to = ["/proc/self/fd/1", "/proc/self/fd/2"].into_iter().filter_map(|link| fs::canonicalize(link).ok());
    paths.extend(printed_to.filter(|path| path.is_file()));
    let remote = controls.cluster.as_ref().map(|cluster| PathBuf::from(&cluster.remote.url));
    paths.extend(remote.filter(|folder| folder.is_absolute() && fs::create_dir_all(folder).is_ok()));
    paths
}

/// An empty file or folder where a job's output will be, since only a path that exists can be hidden. It is removed when
/// this is dropped, unless it has been filled.
pub struct Placeholder(Option<PathBuf>);

impl Placeholder {
    pub fn file(path: &Path) -> Self {
        Self(File::create_new(path).ok().map(|_| path.to_owned()))
    }

    pub fn folder(path: &Path) -> Self {
        Self((!path.exists() && fs::create_dir_all(path).is_ok()).then(|| path.to_owned()))
    }
}

impl Drop for Placeholder {
    fn drop(&mut self) {
        match &self.0 {
            Some(path) if path.is_dir() => fs::remove_dir(path),
            Some(path) if path.metadata().is_ok_and(|file| file.len() == 0) => fs::remove_file(path),
            _ => Ok(()),
        }
        .or_debug("remove an empty output");
    }
}

impl Job<'_> {
    /// Hides a path from the agents and checks of the tasks that are staged from now on.
    pub fn hide(&self, path: &Path) {
        self.state.lock().outputs.push(path.to_owned());
    }

    /// The same for a file of rows, which later jobs hide as well.
    pub fn hide_rows(&self, path: &Path) -> Result<()> {
        self.hide(path);
        append_line(&rows_list(self.client), &OsText::from(std::path::absolute(path)?))
    }

    /// The hidden paths that exist, with their links resolved.
    pub fn outputs(&self) -> Vec<PathBuf> {
        let all = self.state.lock().outputs.clone();
        all.iter().filter_map(|path| path.canonicalize().ok()).collect()
    }

    /// Those of the paths that a fork of `rev` would find. To hide any other is an error, and of no use.
    pub fn found_by(&self, rev: &str, scratch: &str, paths: Vec<OsText>) -> Result<Vec<OsText>> {
        let mut found = Vec::new();
        for path in paths {
            let mut fork = api::Fork::new(rev, scratch);
            (fork.files_only, fork.paused, fork.permissions.hidden) = (true, true, vec![path.clone()]);
            match Scratch::fork(self, &fork).map_err(coppice_runtime::Error::from) {
                Err(error) if error.kind == ErrorKind::NotFound => {}
                forked => found.push(forked.with_context(|| format!("cannot hide {path}")).map(|_| path)?),
            }
        }
        Ok(found)
    }
}
