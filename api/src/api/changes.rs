//! Comparing files, and moving them between branches and real folders.

use std::collections::BTreeMap;
use std::path::Path;

use coppice_trace::{OnConflict, OsText};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Refusal, Step};

const MAX_IGNORED_NAMED: usize = 5;

request! {
    /// Lists every change, and marks those that are no part of the work.
    Diff {
        to: String,
        ..
        /// By default the project folder as `to` last took it in: at step 0, or in a sync.
        from: Option<String>,
        with_patches: bool,
        /// Changes that are left out get no patch.
        work_only: bool,
        /// With patches: also those that `git apply` needs for binary files.
        with_binary_patches: bool,
        /// Only the changes at or under these. One that names what is left out makes that count as work.
        paths: Vec<OsText>,
    }
}

request! {
    /// Merges a revision's changes into the real project folder: all of them or none.
    Apply {
        rev: String,
        ..
        dry_run: bool,
        /// In place of the project's folder. It is needed where that was in an image, or another store's.
        dir: Option<OsText>,
        /// Takes back what other branches of its history have applied there.
        replace: bool,
        /// The caller's variables that git reads, as [`git_variables`] gives them. They lead to the settings that name hooks.
        env: BTreeMap<String, OsText>,
        on_conflict: OnConflict,
        /// Paths from the project, at and under which a conflict leaves the folder's file.
        keep: Vec<OsText>,
        /// Those at and under which it takes the revision's.
        take: Vec<OsText>,
        /// Leaves git's folders as they are.
        no_git: bool,
    }
}

request! {
    /// Merges a revision's files into a branch, as one step. A conflict changes nothing.
    Merge {
        from: String,
        into: String,
        ..
        /// Leaves out what it changed elsewhere, such as in the home folder.
        project_only: bool,
        on_conflict: OnConflict,
        /// Paths from the project, at and under which a conflict leaves the branch's file.
        keep: Vec<OsText>,
        /// Those at and under which it takes the revision's.
        take: Vec<OsText>,
        /// Leaves git's folders as they are.
        no_git: bool,
        /// Treats git's folders, ignored files and databases as any other files. It is for a branch that has no work of
        /// its own, and is to be a copy.
        verbatim: bool,
        /// With `verbatim`: only the changes at or under these absolute paths, with the folders that they need.
        only: Vec<OsText>,
        dry_run: bool,
        /// Merges what has changed in the project from this revision to `from`, and doesn't make `from` a parent.
        base: Option<String>,
        /// With a base: paths from the project, with all under them.
        leave_out: Vec<OsText>,
    }
}

request! {
    /// Merges what has changed in the real project folder into a branch, as one step. A conflict changes nothing.
    SyncFolder {
        branch: String,
        ..
        dry_run: bool,
        /// In place of the project's folder, as for an [`Apply`].
        dir: Option<OsText>,
        on_conflict: OnConflict,
        /// Paths from the project, at and under which a conflict leaves the branch's file.
        keep: Vec<OsText>,
        /// Those at and under which it takes the folder's.
        take: Vec<OsText>,
        /// Leaves git's folders as they are.
        no_git: bool,
    }
}

request! {
    /// Sends a file or folder of a revision as a tar archive, under its own name. The archive is safe to unpack:
    /// it has no owners, set-id bits or special files, and no link that leads out of it.
    Pack {
        rev: String,
        /// Absolute, or from the working directory.
        path: OsText,
        ..
        /// The path is as this service sees it.
        service: Option<String>,
        /// Patterns, as for tar's `--exclude`.
        exclude: Vec<String>,
    }
}

request! {
    /// Writes a revision's project to a new or empty folder.
    Checkout {
        rev: String,
        dir: OsText,
        ..
        /// Until the client hangs up, the folder keeps up with the branch, and what is saved there goes into that.
        follow: bool,
    }
}

request! {
    /// Makes a branch in the project's git repository: a revision's commits, and one more for the rest of its work. The
    /// user's files, index and `HEAD` stay as they are.
    MakeGitBranch {
        rev: String,
        name: String,
        ..
        /// In place of the project's folder, as for an [`Apply`].
        dir: Option<OsText>,
        /// Paths from the project that it may change though git would run them as hooks.
        take: Vec<OsText>,
        /// Of the last commit.
        message: Option<String>,
        /// The caller's variables that git reads, as [`git_variables`] gives them.
        env: BTreeMap<String, OsText>,
        /// In place of the revision's commits and the rest: one for each of these.
        commits: Vec<GitCommit>,
        /// The commit of git's that those start from.
        parent: Option<String>,
    }
}

/// Those of this process's variables that git reads, such as `HOME`.
pub fn git_variables() -> BTreeMap<String, OsText> {
    let is_read = |name: &str| {
        ["HOME", "PATH", "EMAIL", "TZ", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"].contains(&name)
            || name.starts_with("GIT_AUTHOR_")
            || name.starts_with("GIT_COMMITTER_")
    };
    let variables = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into())));
    variables.filter(|(name, _)| is_read(name)).collect()
}

request! {
    /// The work between two revisions, at the time of the second.
    GitCommit {
        from: String,
        to: String,
        author: String,
        message: String,
        ..
        /// Only that at or under these paths from the project.
        paths: Vec<OsText>,
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct GitBranch {
    pub name: String,
    /// Git's id of its last commit.
    pub commit: String,
    /// How many it has that the user's `HEAD` lacks.
    pub commits: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Merged {
    /// None for a dry run, or if the branch has that revision already.
    pub step: Option<Step>,
    pub changes: Vec<Change>,
    pub refusal: Option<Refusal>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[cfg_attr(not(feature = "daemon"), non_exhaustive)]
pub struct Change {
    /// Relative inside the project, else absolute. Bytes that aren't UTF-8 are replaced.
    pub path: String,
    /// The exact path, where `path` isn't.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path_bytes: Option<OsText>,
    pub change: ChangeKind,
    /// Type and permission bits, as `stat` gives them.
    pub old_mode: Option<u32>,
    pub new_mode: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch: Option<Patch>,
    /// For a binary file of up to 100 MiB, git's lines from `index` on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub binary_patch: Option<String>,
    /// Why it is no part of the branch's work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_out: Option<LeftOut>,
    /// For an ignored one, the highest folder above it that is ignored whole, or else its own path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ignored_as: Option<OsText>,
}

impl Change {
    /// Its path, also where that isn't UTF-8.
    pub fn exact_path(&self) -> &Path {
        self.path_bytes.as_ref().map_or(Path::new(&self.path), OsText::path)
    }

    /// `None` if there is nothing on either side.
    #[doc(hidden)]
    pub fn new(project: &Path, path: &Path, old_mode: Option<u32>, new_mode: Option<u32>) -> Option<Self> {
        let change = match (old_mode, new_mode) {
            (None, None) => return None,
            (None, Some(_)) => ChangeKind::Added,
            (Some(_), None) => ChangeKind::Deleted,
            (Some(_), Some(_)) => ChangeKind::Modified,
        };
        let path = path
            .strip_prefix(project)
            .map_or(path, |inside| if inside.as_os_str().is_empty() { Path::new(".") } else { inside });
        let path_bytes = path.to_str().is_none().then(|| path.into());
        let (path, (patch, binary_patch, left_out, ignored_as)) =
            (path.to_string_lossy().into_owned(), Default::default());
        Some(Self { path, path_bytes, change, old_mode, new_mode, patch, binary_patch, left_out, ignored_as })
    }

    /// Takes out the changes that are no part of the work, and says in a line what they were.
    pub fn keep_work(changes: &mut Vec<Self>) -> Option<String> {
        let others = Vec::from_iter(changes.extract_if(.., |change| change.left_out.is_some()));
        let mut roots = Vec::from_iter(others.iter().filter_map(|it| Some(format!("{:?}", it.ignored_as.as_ref()?))));
        roots.dedup();
        let more = if roots.len() > MAX_IGNORED_NAMED { ", …" } else { "" };
        let ignored = format!("that git ignores ({}{more})", roots[..roots.len().min(MAX_IGNORED_NAMED)].join(", "));
        let kinds = [
            (LeftOut::Ignored, &*ignored),
            (LeftOut::Git, "in git's own folder"),
            (LeftOut::Outside, "outside the project"),
        ];
        let count = |(kind, words): (LeftOut, &str)| match others.iter().filter(|it| it.left_out == Some(kind)).count()
        {
            0 => None,
            count => Some(format!("{count} change{} {words}", if count == 1 { "" } else { "s" })),
        };
        (!others.is_empty())
            .then(|| format!("Left out: {}", Vec::from_iter(kinds.into_iter().filter_map(count)).join(", ")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum LeftOut {
    /// In a git folder.
    Git,
    Ignored,
    /// Outside the project.
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Patch {
    /// The hunks of a unified diff.
    Text { hunks: OsText, insertions: u64, deletions: u64 },
    /// One side isn't text, or is larger than 8 MiB.
    Binary,
}
