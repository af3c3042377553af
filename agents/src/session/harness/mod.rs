//! The notes, skills, memories and sub-agents that sessions share: a folder of text, with a history of refinements.

mod contents;
mod front_matter;

use std::fs;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
pub use contents::{Contents, Edit, EntryKind, HarnessEntry, Rewrites};
use contents::{MAX_FILE_BYTES, MAX_FILES, owner_of};
use coppice_runtime::{Error, ErrorKind, Home, Id, LogFailure};
pub use front_matter::{front_matter, items};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::common::durable;
use crate::common::text::typed_file;

const VERSION: u32 = 1;
const HISTORY: &str = ".refinements";
/// A refinement that is decided, and whose files may not all be written yet.
const PENDING: &str = "pending.json";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Refinement {
    version: u32,
    /// From 1.
    pub id: u64,
    pub time: Timestamp,
    /// A session, a job, or `user`.
    pub by: String,
    pub reason: String,
    pub diff: String,
    pub(crate) before: Rewrites,
    pub(crate) after: Rewrites,
}

#[derive(Clone, Debug)]
pub struct Harness(PathBuf);

pub fn patch(before: &Contents, after: &Contents) -> String {
    let paths = before.rewrites_to(after).into_keys();
    paths
        .map(|path| {
            crate::common::excerpts::patch(&path, [before, after].map(|side| side.0.get(&path).map(|text| &**text)))
        })
        .collect()
}

impl Harness {
    /// The folder needn't exist yet.
    pub fn at(folder: impl Into<PathBuf>) -> Self {
        Self(folder.into())
    }

    /// The one that the store keeps for a project's sessions.
    pub fn of_project(home: &Home, project: &Path) -> Self {
        Self(home.path().join("harnesses").join(Id::of(project.as_os_str().as_encoded_bytes()).short()))
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn entries(&self) -> Result<Vec<HarnessEntry>, Error> {
        Ok(self.read()?.entries())
    }

    /// Oldest first.
    pub fn refinements(&self) -> Result<Vec<Refinement>, Error> {
        Ok(self.locked(|| self.ids().into_iter().map(|id| self.load(&format!("{id}.json"))).collect())?)
    }

    pub fn refinement(&self, id: u64) -> Result<Refinement, Error> {
        if !self.locked(|| Ok(self.ids().contains(&id)))? {
            let error = Error::new(ErrorKind::NotFound, format!("there is no refinement {id}"));
            return Err(error.hint("`coppice harness log` lists them"));
        }
        Ok(self.load(&format!("{id}.json"))?)
    }

    /// Undoes a refinement by another, unless its files have changed since.
    pub fn roll_back(&self, id: u64, by: &str) -> Result<Refinement, Error> {
        let Refinement { before, after, .. } = self.refinement(id)?;
        Ok(self.replace(by, &format!("Rolled back refinement {id}"), &after, &before)?)
    }

    pub(crate) fn read(&self) -> Result<Contents> {
        self.locked(|| self.read_files())
    }

    /// Makes the changes that lead from `before` to `after`, unless one of those files has changed since `before`.
    pub(crate) fn apply(&self, by: &str, reason: &str, before: &Contents, after: &Contents) -> Result<Refinement> {
        self.replace(by, reason, &after.rewrites_to(before), &before.rewrites_to(after))
    }

    /// Writes `rewrites`, unless a file differs from what `expected` has for it.
    fn replace(&self, by: &str, reason: &str, expected: &Rewrites, rewrites: &Rewrites) -> Result<Refinement> {
        self.change(by, reason, |now| match expected.iter().find(|(path, text)| now.0.get(*path) != text.as_ref()) {
            Some((path, _)) => bail!(Error::new(ErrorKind::Conflict, format!("{path} has been changed since"))),
            None => Ok(now.with(rewrites)),
        })
    }

    /// Edits the files as one refinement. All of it is made or none, whatever crashes.
    pub(crate) fn change(
        &self,
        by: &str,
        reason: &str,
        edit: impl FnOnce(&Contents) -> Result<Contents>,
    ) -> Result<Refinement> {
        fs::create_dir_all(self.0.join(HISTORY)).with_context(|| format!("cannot write to {}", self.0.display()))?;
        self.locked(|| {
            let old = self.read_files()?;
            let new = edit(&old)?;
            new.check()?;
            ensure!(new != old, "that changes nothing");
            let refinement = Refinement {
                version: VERSION,
                id: self.ids().last().unwrap_or(&0) + 1,
                time: Timestamp::now(),
                by: by.to_owned(),
                reason: reason.to_owned(),
                diff: patch(&old, &new),
                before: new.rewrites_to(&old),
                after: old.rewrites_to(&new),
            };
            durable::write(&self.0.join(HISTORY).join(PENDING), &serde_json::to_vec(&refinement)?)?;
            self.finish(&refinement).map(|()| refinement)
        })
    }

    fn finish(&self, refinement: &Refinement) -> Result<()> {
        for (name, text) in &refinement.after {
            ensure!(owner_of(name).is_some(), "{name:?} has no place in a harness");
            let path = self.0.join(name);
            match text {
                Some(text) => durable::write(&path, text.as_bytes())?,
                None => {
                    durable::remove(&path)?;
                    let folders = path.ancestors().skip(1).take_while(|folder| *folder != self.0);
                    folders.for_each(|folder| fs::remove_dir(folder).or_debug("remove a folder of the harness"));
                }
            }
        }
        let history = self.0.join(HISTORY);
        fs::rename(history.join(PENDING), history.join(format!("{}.json", refinement.id)))?;
        Ok(File::open(history)?.sync_all()?)
    }

    fn locked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let lock = File::open(self.0.join(HISTORY)).ok();
        lock.iter().try_for_each(File::lock)?;
        if self.0.join(HISTORY).join(PENDING).exists() {
            self.finish(&self.load(PENDING)?)?;
        }
        work()
    }

    fn ids(&self) -> Vec<u64> {
        let files = fs::read_dir(self.0.join(HISTORY)).into_iter().flatten().flatten();
        let mut ids =
            Vec::from_iter(files.filter_map(|file| file.file_name().to_str()?.strip_suffix(".json")?.parse().ok()));
        ids.sort();
        ids
    }

    fn load(&self, name: &str) -> Result<Refinement> {
        durable::read(&self.0.join(HISTORY).join(name), VERSION)
    }

    fn read_files(&self) -> Result<Contents> {
        let read = || {
            ensure!(!self.0.exists() || self.0.is_dir(), "it is no folder");
            let mut contents = Contents::default();
            let folders =
                EntryKind::ALL.map(|kind| self.0.join(kind.folder())).into_iter().filter(|path| path.is_dir());
            for file in folders.flat_map(|folder| walkdir::WalkDir::new(folder).follow_links(true)) {
                let file = file?;
                let path = file.path().strip_prefix(&self.0)?.to_string_lossy();
                if file.file_type().is_file() && owner_of(&path).is_some() && contents.0.len() <= MAX_FILES {
                    let is_small = file.metadata()?.len() <= 2 * MAX_FILE_BYTES as u64;
                    ensure!(is_small, "{path} is larger than {} KiB", MAX_FILE_BYTES >> 10);
                    let text = typed_file(file.path()).with_context(|| path.to_string())?;
                    contents.0.insert(path.into_owned(), text);
                }
            }
            contents.check().map(|()| contents)
        };
        read().with_context(|| format!("cannot read the harness {}", self.0.display()))
    }
}
