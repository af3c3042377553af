//! Copies of the files that the host's `ssh_config` includes.
//!
//! `ssh` refuses one that belongs to neither root nor its user, and in a user namespace root's files seem to be nobody's. A copy
//! is the user's.

use std::path::{Path, PathBuf};

use super::Layout;

const FOLDER: &str = "/etc/ssh";
const MAX_FILES: usize = 64;

pub fn copy_included_files(layout: &mut Layout) {
    let mut files = vec![Path::new(FOLDER).join("ssh_config")];
    for index in 0..MAX_FILES {
        let Some(file) = files.get(index) else { break };
        layout.stamps.note_contents(file);
        for pattern in included_by(&std::fs::read_to_string(file).unwrap_or_default()) {
            for found in expand(layout, &pattern).into_iter().filter_map(|path| path.canonicalize().ok()) {
                if found.is_file() && layout.shows_host(&found) && !files.contains(&found) {
                    files.push(found);
                }
            }
        }
    }
    layout.copied.extend(files.into_iter().take(MAX_FILES).skip(1));
}

fn included_by(config: &str) -> Vec<PathBuf> {
    let patterns_in = |line: &str| {
        let mut words = line.split([' ', '\t', '=', '"']).filter(|word| !word.is_empty());
        let is_include = words.next().is_some_and(|keyword| keyword.eq_ignore_ascii_case("include"));
        let patterns = words.take_while(|word| is_include && !word.starts_with('#'));
        Vec::from_iter(patterns.map(|word| Path::new(FOLDER).join(word)))
    };
    config.lines().flat_map(patterns_in).collect()
}

/// For a name with wildcards, this is all that its folder has: a copy of a file that `ssh` doesn't read does no harm.
fn expand(layout: &mut Layout, pattern: &Path) -> Vec<PathBuf> {
    let has_wildcards = pattern.file_name().is_some_and(|name| name.to_string_lossy().contains(['*', '?', '[']));
    let Some(folder) = pattern.parent().filter(|_| has_wildcards) else { return vec![pattern.to_owned()] };
    layout.stamps.note_contents(folder);
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}
