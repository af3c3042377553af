//! Moves an index from one commit to another, with what is staged in it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use coppice_trace::merge;

use super::Git;
use super::command::{records, split_at};

/// Beyond this many, the whole index is listed.
const MAX_PATHS_NAMED: usize = 100;

/// A file's mode and id, as git prints them. A mode of zeros stands for no file.
#[derive(Clone, PartialEq)]
pub struct Version {
    pub mode: String,
    pub id: String,
}

impl Version {
    pub fn is_absent(&self) -> bool {
        self.mode == "000000"
    }

    fn is_file(&self) -> bool {
        self.mode.starts_with("100")
    }

    /// A record for `update-index -z --index-info`.
    pub fn at(&self, path: &[u8]) -> Vec<u8> {
        [format!("{} {}\t", self.mode, self.id).as_bytes(), path, b"\0"].concat()
    }
}

pub struct Difference {
    pub path: Vec<u8>,
    pub old: Version,
    pub new: Version,
}

fn words(text: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(text).trim_start_matches(':').split(' ').map(str::to_owned).collect()
}

/// Between two commits. `None` is the empty tree.
pub fn differences(git: &Git, commits: [Option<&String>; 2]) -> Result<Vec<Difference>> {
    let tree = |commit: Option<&String>| {
        commit.cloned().map_or_else(|| git.line(&["hash-object", "-ttree", "--stdin"], &[]), Ok)
    };
    let listed = git.run(&["diff-tree", "-r", "-z", "--no-renames", &tree(commits[0])?, &tree(commits[1])?], &[])?;
    let parts = Vec::from_iter(records(&listed, 0));
    let read = |pair: &[&[u8]]| {
        let [old_mode, new_mode, old_id, new_id, _] = words(pair[0]).try_into().ok()?;
        let (old, new) = (Version { mode: old_mode, id: old_id }, Version { mode: new_mode, id: new_id });
        Some(Difference { path: pair[1].to_vec(), old, new })
    };
    Ok(parts.chunks_exact(2).filter_map(read).collect())
}

struct Staged {
    version: Version,
    is_unmerged: bool,
    skips_work_tree: bool,
}

fn staged(git: &Git, changed: &[Difference]) -> Result<HashMap<Vec<u8>, Staged>> {
    let named = changed.iter().filter(|_| changed.len() <= MAX_PATHS_NAMED).map(|it| OsStr::from_bytes(&it.path));
    let listed = git.run(&Vec::from_iter(["ls-files", "-stz", "--"].map(OsStr::new).into_iter().chain(named)), &[])?;
    let read = |record| {
        let (about, path) = split_at(record, b'\t');
        let [tag, mode, id, stage] = words(about).try_into().ok()?;
        Some((
            path.to_vec(),
            Staged { version: Version { mode, id }, is_unmerged: stage != "0", skips_work_tree: tag == "S" },
        ))
    };
    Ok(records(&listed, 0).filter_map(read).collect())
}

/// The staged edit of a file, made on its new version.
fn carried_over(git: &Git, versions @ [old, staged, new]: [&Version; 3]) -> Result<Option<Version>> {
    if !versions.iter().all(|version| version.is_file()) {
        return Ok(None);
    }
    let read = |version: &Version| git.run(&["cat-file", "blob", &version.id], &[]);
    let Some(merged) = merge::lines(&read(old)?, &read(staged)?, &read(new)?) else { return Ok(None) };
    let mode = if staged.mode == old.mode { &new.mode } else { &staged.mode };
    Ok(Some(Version { mode: mode.clone(), id: git.line(&["hash-object", "-w", "--stdin"], &merged)? }))
}

pub struct Move<'a> {
    pub from: Option<&'a String>,
    pub to: Option<&'a String>,
    /// Whether a staged version may be dropped, as in a branch, whose history has it.
    pub may_unstage: bool,
    /// Whether the work tree lacks a new path, which is hidden or outside a sparse checkout.
    pub is_left_out: &'a dyn Fn(&[u8]) -> Result<bool>,
}

/// Returns the path whose staged version is in the way, if there is one. The index is then as it was.
pub fn move_index(git: &Git, Move { from, to, may_unstage, is_left_out }: Move) -> Result<Option<Vec<u8>>> {
    let changed = differences(git, [from, to])?;
    let entries = staged(git, &changed)?;
    let (mut removed, mut added, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
    for Difference { path, old, new } in changed {
        let entry = entries.get(&path);
        let is_at =
            |version: &Version| entry.map_or(version.is_absent(), |it| !it.is_unmerged && it.version == *version);
        let version = match entry.filter(|entry| !entry.is_unmerged) {
            _ if is_at(&new) => continue,
            _ if is_at(&old) => Some(new.clone()),
            Some(entry) => carried_over(git, [&old, &entry.version, &new])?,
            None => None,
        };
        let Some(version) = version.or(may_unstage.then_some(new)) else { return Ok(Some(path)) };
        if !version.is_absent() && entry.map_or_else(|| is_left_out(&path), |entry| Ok(entry.skips_work_tree))? {
            skipped.extend([&path[..], b"\0"].concat());
        }
        if version.is_absent() { &mut removed } else { &mut added }.extend(version.at(&path));
    }
    // This also writes the checksum of an index that was smudged.
    git.run(&["update-index", "--force-write-index", "-z", "--index-info"], &[removed, added].concat())?;
    if !skipped.is_empty() {
        git.run(&["update-index", "--skip-worktree", "-z", "--stdin"], &skipped)?;
    }
    Ok(None)
}
