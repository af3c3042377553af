//! Chooses the paths of the host's that a task's agents must not see.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use coppice_runtime::{Error, OsText};

/// Each hidden path is a mount in every fork. With more, a folder that holds nothing else is hidden in their place.
const FEW: usize = 64;
const MOST: usize = 512;

fn is_covered(path: &Path, paths: &BTreeSet<PathBuf>) -> bool {
    path.ancestors().skip(1).any(|folder| paths.contains(folder))
}

/// Few paths that hide just what these do.
pub fn gathered(mut paths: BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    loop {
        paths = paths.iter().filter(|path| !is_covered(path, &paths)).cloned().collect();
        if paths.len() <= FEW {
            return paths;
        }
        let is_all_hidden = |folder: &&Path| {
            folder
                .read_dir()
                .is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(|it| paths.contains(&it.path()))))
        };
        let parents = BTreeSet::from_iter(paths.iter().filter_map(|path| path.parent()));
        let whole = Vec::from_iter(parents.into_iter().filter(is_all_hidden).map(Path::to_owned));
        if whole.is_empty() {
            return paths;
        }
        paths.extend(whole);
    }
}

/// The paths that the user's own list leaves to be hidden from a task in `project`.
pub fn beyond(paths: BTreeSet<PathBuf>, listed: &[OsText], project: &Path) -> Result<Vec<OsText>, Error> {
    let listed = BTreeSet::from_iter(listed.iter().filter_map(|path| project.join(path).canonicalize().ok()));
    let is_left = |path: &&PathBuf| !is_covered(path, &paths) && !is_covered(path, &listed);
    let left = Vec::from_iter(paths.iter().filter(is_left).cloned().map(OsText::from));
    if left.len() > MOST {
        let error = Error::invalid(format!("the checks' files lie in {} places, and {MOST} can be hidden", left.len()));
        return Err(error.hint("put them under one folder that holds nothing else, or that you pass to --hide"));
    }
    Ok(left)
}
