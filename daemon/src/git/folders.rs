//! Finds git folders and their work trees, as gitrepository-layout(5) describes them.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_trace::{OsText, directory};

use super::{Files, Git};

/// A path that a file in `folder` names, without `.` and `..`.
pub fn named_from(folder: &Path, name: &[u8]) -> PathBuf {
    let path = folder.join(OsText::from_bytes(name.trim_ascii()));
    directory::resolve(&path, |_| Ok(None)).unwrap_or(path)
}

/// What the text of a `.git` file names.
pub fn git_folder_named_in(dot_git: &Path, text: &[u8]) -> Option<PathBuf> {
    Some(named_from(dot_git.parent()?, text.strip_prefix(b"gitdir:")?))
}

/// The folder that has the `HEAD` and the index of the work tree at `top`.
pub fn git_folder_of(files: &dyn Files, top: &Path) -> Result<Option<PathBuf>> {
    let dot_git = top.join(".git");
    let named = files.read(&dot_git)?.and_then(|text| git_folder_named_in(&dot_git, &text));
    let folder = named.unwrap_or(dot_git);
    Ok(files.has(&folder.join("HEAD"))?.then_some(folder))
}

/// The folder that has the objects, refs and settings. It is another only for a linked work tree.
pub fn common_folder(files: &dyn Files, git_folder: &Path) -> Result<PathBuf> {
    Ok(files.read(&git_folder.join("commondir"))?.map_or(git_folder.to_owned(), |name| named_from(git_folder, &name)))
}

/// The folder of each of a repository's work trees, from the repository's. The main one's is empty, and comes last.
pub fn worktrees_of(files: &dyn Files, repository: &Path) -> Result<Vec<PathBuf>> {
    let linked = files.names(&repository.join("worktrees"))?.into_iter().map(|name| Path::new("worktrees").join(name));
    Ok(linked.chain([PathBuf::new()]).collect())
}

pub fn is_repository(files: &dyn Files, folder: &Path) -> Result<bool> {
    Ok(files.has(&folder.join("HEAD"))?
        && files.has_folder(&folder.join("objects"))?
        && files.has_folder(&folder.join("refs"))?)
}

/// The top of the work tree that a folder of the host's lies in, unless git ignores the folder there. A repository in
/// the home folder is of settings, and one of another user's isn't trusted.
pub fn repository_around(folder: &Path, home: Option<&Path>) -> Option<PathBuf> {
    let own = folder.metadata().ok()?;
    let is_alike = |path: &Path| path.metadata().is_ok_and(|it| (it.uid(), it.dev()) == (own.uid(), own.dev()));
    let top = folder.ancestors().find(|above| above.join(".git").exists())?;
    if top == folder || home.is_some_and(|home| home.starts_with(top)) || !is_alike(top) || !is_alike(&top.join(".git"))
    {
        return None;
    }
    // `check-ignore` refuses literal paths.
    let git = Git::plain().within(top).with("GIT_DIR", ".git").with("GIT_LITERAL_PATHSPECS", "0");
    let git = home.into_iter().fold(git, |git, home| git.with("HOME", home));
    let is_ignored = git.ask(&["check-ignore".as_ref(), "-q".as_ref(), folder]).ok()?.is_some();
    (!is_ignored).then(|| top.to_owned())
}
