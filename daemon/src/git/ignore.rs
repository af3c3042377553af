//! What git ignores and tracks in a stored tree.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Result;
use coppice_policy::Policy;
use coppice_trace::LogFailure;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::folders::{common_folder, git_folder_of};
use super::index::{self, Hash};
use super::{Files, Stored};

const MAX_PATTERN_BYTES: u64 = 1 << 20;

/// What holds for the entries of a folder.
struct Rules {
    /// Each list with the folder that its patterns start at. A later one overrides.
    lists: Vec<(PathBuf, Rc<Gitignore>)>,
    /// The top of the work tree, and its git folder.
    repository: Option<(PathBuf, PathBuf)>,
    /// Whether the folder is ignored, and so all in it.
    is_ignored: bool,
}

pub struct Ignores<'a> {
    files: Stored<'a>,
    /// The lists that no diff shows are read from this tree, so that a branch can't use them to hide its work.
    trusted: Stored<'a>,
    policy: &'a Policy,
    by_folder: HashMap<PathBuf, Rc<Rules>>,
    /// The sorted paths in the index of each git folder.
    indexes: HashMap<PathBuf, Vec<Vec<u8>>>,
}

fn patterns(files: Stored, path: &Path) -> Result<Option<Rc<Gitignore>>> {
    let content = files.node(path)?.and_then(|node| node.content()).filter(|it| it.size <= MAX_PATTERN_BYTES);
    let Some(content) = content else { return Ok(None) };
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(&content.read(files.store)?).trim_start_matches('\u{feff}').lines() {
        // Git has no alternatives in braces, and passes over a pattern that it can't read.
        builder
            .add_line(None, &line.replace('{', "[{]").replace('}', "[}]"))
            .or_debug("read a pattern, which git passes over too");
    }
    Ok(builder.build().ok().map(Rc::new))
}

impl Rules {
    fn ignore(&self, path: &Path, is_folder: bool) -> bool {
        let verdict = |(start, list): &(PathBuf, Rc<Gitignore>)| {
            let verdict = list.matched(path.strip_prefix(start).ok()?, is_folder);
            (!verdict.is_none()).then_some(verdict.is_ignore())
        };
        self.is_ignored || self.lists.iter().rev().find_map(verdict).unwrap_or(false)
    }
}

impl<'a> Ignores<'a> {
    pub fn new(files: Stored<'a>, trusted: Stored<'a>, policy: &'a Policy) -> Self {
        Self { files, trusted, policy, by_folder: HashMap::new(), indexes: HashMap::new() }
    }

    fn rules_in(&mut self, folder: &Path) -> Result<Rc<Rules>> {
        if let Some(known) = self.by_folder.get(folder) {
            return Ok(known.clone());
        }
        let mut rules = match folder.parent().filter(|_| folder != self.policy.project.path()) {
            Some(parent) => {
                let outer = self.rules_in(parent)?;
                let is_ignored = outer.ignore(folder, true);
                Rules { lists: outer.lists.clone(), repository: outer.repository.clone(), is_ignored }
            }
            None => Rules { lists: Vec::new(), repository: None, is_ignored: false },
        };
        if !rules.is_ignored {
            self.add_lists_of(folder, &mut rules)?;
        }
        Ok(self.by_folder.entry(folder.to_owned()).or_insert(Rc::new(rules)).clone())
    }

    fn add_lists_of(&self, folder: &Path, rules: &mut Rules) -> Result<()> {
        if let Some(git_folder) = git_folder_of(&self.files, folder)? {
            // The copies of the user's settings have whichever file `core.excludesFile` names.
            let copies = self.policy.view.iter().flat_map(|view| &view.copied).map(|path| path.path().to_owned());
            let is_a_list = |path: &PathBuf| {
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                name.contains("ignore") || name.contains("exclude")
            };
            rules.lists.clear();
            for file in copies.filter(is_a_list).chain([common_folder(&self.files, &git_folder)?.join("info/exclude")])
            {
                rules.lists.extend(patterns(self.trusted, &file)?.map(|list| (folder.to_owned(), list)));
            }
            rules.repository = Some((folder.to_owned(), git_folder));
        }
        if let Some(list) = patterns(self.files, &folder.join(".gitignore"))? {
            // A virtual environment or a cache ignores itself, with `*`.
            let has_all = list.num_whitelists() == 0 && list.matched("\u{1}", false).is_ignore();
            rules.is_ignored = has_all && folder != self.policy.project.path();
            rules.lists.push((folder.to_owned(), list));
        }
        Ok(())
    }

    /// Whether a pattern names this path of the project, or a folder above it.
    pub fn matches(&mut self, path: &Path, is_folder: bool) -> Result<bool> {
        match path.parent().filter(|_| path != self.policy.project.path()) {
            Some(_) if is_folder => Ok(self.rules_in(path)?.is_ignored),
            Some(parent) => Ok(self.rules_in(parent)?.ignore(path, false)),
            None => Ok(false),
        }
    }

    /// Whether the index has this path of the project, or one under it.
    pub fn tracks(&mut self, path: &Path) -> Result<bool> {
        let Some(parent) = path.parent().filter(|_| path != self.policy.project.path()) else { return Ok(true) };
        let rules = self.rules_in(parent)?;
        let Some((top, git_folder)) = &rules.repository else { return Ok(false) };
        if !self.indexes.contains_key(git_folder) {
            self.indexes.insert(git_folder.clone(), self.read_index(git_folder)?);
        }
        let (paths, name) = (&self.indexes[git_folder], path.strip_prefix(top)?.as_os_str().as_bytes());
        let first_from = |start: &[u8]| paths.get(paths.partition_point(|path| &path[..] < start));
        let inside = [name, b"/"].concat();
        Ok(first_from(name).is_some_and(|path| path == name)
            || first_from(&inside).is_some_and(|path| path.starts_with(&inside)))
    }

    fn read_index(&self, git_folder: &Path) -> Result<Vec<Vec<u8>>> {
        let hash = Hash::of(&self.files, &common_folder(&self.files, git_folder)?)?;
        let mut paths = Vec::new();
        for name in self.files.names(git_folder)?.iter().filter(|name| index::is_index(name)) {
            let bytes = self.files.read(&git_folder.join(name))?.unwrap_or_default();
            paths.extend(index::entries(&bytes, hash).into_iter().flatten().map(|entry| entry.path));
        }
        paths.sort();
        Ok(paths)
    }
}
