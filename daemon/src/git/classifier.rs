//! Tells a branch's work from what lies around it. `diff`, `apply`, `merge` and `push` all go by this.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_policy::Policy;

use super::Stored;
use super::folders::is_repository;
use super::ignore::Ignores;

/// What a path is. The paths here are the highest of that class at or above it.
#[derive(Clone, PartialEq)]
pub enum Class {
    Work,
    /// A git folder, or a `.git` file.
    Git(PathBuf),
    Ignored(PathBuf),
    Outside,
}

/// Classifies the paths that change from one tree to another.
pub struct Classifier<'a> {
    trees: [Stored<'a>; 2],
    ignores: [Ignores<'a>; 2],
    policy: &'a Policy,
    /// The classes of folders: by path, and by whether the change in question is a deletion.
    known: HashMap<(PathBuf, bool), Class>,
}

impl<'a> Classifier<'a> {
    /// The user's and the repository's own lists of what is ignored are read from `origin`.
    pub fn new(origin: Stored<'a>, trees: [Stored<'a>; 2], policy: &'a Policy) -> Self {
        Self { trees, ignores: trees.map(|tree| Ignores::new(tree, origin, policy)), policy, known: HashMap::new() }
    }

    pub fn class_of(&mut self, path: &Path, is_folder: bool, is_deleted: bool) -> Result<Class> {
        let key = (path.to_owned(), is_deleted);
        if let Some(known) = self.known.get(&key).filter(|_| is_folder) {
            return Ok(known.clone());
        }
        let class = self.work_out(path, is_folder, is_deleted)?;
        if is_folder {
            self.known.insert(key, class.clone());
        }
        Ok(class)
    }

    fn work_out(&mut self, path: &Path, is_folder: bool, is_deleted: bool) -> Result<Class> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok(if path == self.policy.project.path() { Class::Work } else { Class::Outside });
        };
        if path == self.policy.project.path() {
            return Ok(Class::Work);
        }
        let around = self.class_of(parent, true, is_deleted)?;
        if let Class::Git(_) = around {
            return Ok(around);
        }
        // Some filesystems take `.GIT` for `.git`.
        if name.eq_ignore_ascii_case(".git") || self.policy.repositories.iter().any(|it| it.path() == path) {
            return Ok(Class::Git(path.to_owned()));
        }
        let is_bare = is_folder && (is_repository(&self.trees[1], path)? || is_repository(&self.trees[0], path)?);
        if is_bare && (around == Class::Outside || !self.is_tracked(path)?) {
            return Ok(Class::Git(path.to_owned()));
        }
        if around != Class::Work {
            return Ok(around);
        }
        // The rule that named a deleted file may have gone with it.
        let is_named =
            self.ignores[1].matches(path, is_folder)? || is_deleted && self.ignores[0].matches(path, is_folder)?;
        Ok(if is_named && !self.is_tracked(path)? { Class::Ignored(path.to_owned()) } else { Class::Work })
    }

    /// Whether either tree's index has this path of the project, or one under it.
    pub fn is_tracked(&mut self, path: &Path) -> Result<bool> {
        Ok(self.ignores[1].tracks(path)? || self.ignores[0].tracks(path)?)
    }
}
