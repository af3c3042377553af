//! What the project leads to in private folders.
//!
//! Its author may be anyone, so a link is followed only to an install. One that git tracks came with the clone, and
//! is followed only to an install that is known to be nothing else.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::installs::{PROGRAM_FOLDERS, interpreter_in, is_executable, sources_named_in};
use super::{Survey, Syntax, name_of, read_small, read_start, scrub};

/// Only scripts this near the top are read for their interpreter.
const MAX_SCRIPT_DEPTH: usize = 3;
const MAX_SCRIPTS: usize = 2000;
const PACKAGE_MARKS: [&str; 3] = ["package.json", "pyproject.toml", "setup.py"];

/// The folder that a worktree's or a submodule's `.git` file names.
fn git_folder(dot_git: &Path) -> Option<PathBuf> {
    let text = read_small(dot_git)?;
    Some(dot_git.with_file_name(text.strip_prefix("gitdir:")?.trim()))
}

/// Each repository's index, by its `.git`.
#[derive(Default)]
struct Indexes(HashMap<PathBuf, Vec<u8>>);

impl Indexes {
    fn may_track(&mut self, path: &Path) -> bool {
        let Some(top) = path.ancestors().skip(1).find(|folder| folder.join(".git").exists()) else { return false };
        let index = self.0.entry(top.join(".git")).or_insert_with_key(|dot_git| {
            let index = git_folder(dot_git).unwrap_or_else(|| dot_git.clone()).join("index");
            index.is_file().then(|| std::fs::read(index).ok()).flatten().unwrap_or_default()
        });
        let name = [path.strip_prefix(top).unwrap_or(path).as_os_str().as_bytes(), b"\0"].concat();
        // Version 4 doesn't spell its paths out.
        index.starts_with(b"DIRC\0\0\0\x04") || memchr::memmem::find(index, &name).is_some()
    }
}

impl Survey<'_> {
    pub(super) fn walk_project(&mut self) {
        let (project, mut indexes, mut scripts) = (self.hints.project, Indexes::default(), 0);
        let mut walk = walkdir::WalkDir::new(project).min_depth(1).into_iter();
        while let Some(entry) = walk.next() {
            let Ok(entry) = entry else { continue };
            let (path, name, kind) = (entry.path(), entry.file_name(), entry.file_type());
            let mut targets = Vec::new();
            if kind.is_dir() && name == ".git" {
                walk.skip_current_dir();
                self.note_alternates(path);
            } else if kind.is_dir() && (self.hints.hides(path) || self.folders.is_private(path)) {
                walk.skip_current_dir();
            } else if kind.is_symlink() {
                targets.push(path.to_owned());
            } else if name == ".git" {
                self.show_repository(path);
            } else if name == "index.db" || name == "coppice-remote" {
                self.stores.extend(
                    path.parent()
                        .filter(|folder| *folder != project && coppice_sandbox::is_store(folder))
                        .map(Into::into),
                );
            } else if name == "pyvenv.cfg" {
                targets.extend(scrub::values(&read_small(path).unwrap_or_default(), "home").map(PathBuf::from));
            } else if name.as_bytes().starts_with(b"__editable__") || name.as_bytes().ends_with(b".pth") {
                targets = sources_named_in(path);
            } else if entry.depth() <= MAX_SCRIPT_DEPTH && scripts < MAX_SCRIPTS && kind.is_file() {
                scripts += 1;
                let script = is_executable(path).then(|| read_start(path)).flatten();
                targets.extend(script.as_deref().and_then(interpreter_in).map(Path::to_owned));
            }
            for target in targets.iter().filter(|target| target.is_absolute()) {
                self.follow_from_project(target, || indexes.may_track(path));
            }
        }
        if !project.join(".git").exists() {
            let top = project.ancestors().find(|folder| folder.join(".git").exists());
            self.withheld.extend(top.filter(|top| !self.is_general(top)).map(Path::to_owned));
        }
    }

    fn follow_from_project(&mut self, target: &Path, may_be_tracked: impl FnOnce() -> bool) {
        let Some(trail) = self.trail(target).filter(|trail| !self.is_in_project(&trail.end)) else { return };
        let (end, is_folder) = (&trail.end, trail.end.is_dir());
        if !self.folders.is_private(end) {
            return self.links.extend(trail.links);
        }
        let bin = [end.join("bin"), end.clone()].into_iter().chain(end.parent().map(Path::to_owned));
        let mut bin = bin.filter(|bin| bin.is_dir() && PROGRAM_FOLDERS.contains(&&*name_of(bin)));
        let prefix =
            bin.next().and_then(|bin| Some(bin.parent()?.to_owned())).filter(|prefix| !self.is_general(prefix));
        let is_a_program = is_folder || is_executable(end);
        let is_known = |prefix: &PathBuf| {
            let is_python = || super::entries(&prefix.join("lib")).any(|folder| folder.join("os.py").exists());
            self.is_marked(prefix)
                || prefix.join("pyvenv.cfg").exists()
                || prefix.join("include/node").exists()
                || is_python()
        };
        let is_a_package = is_folder
            && (!target.starts_with(self.hints.project) || target.iter().any(|name| name == "node_modules"))
            && end
                .ancestors()
                .take(3)
                .any(|up| !self.is_general(up) && PACKAGE_MARKS.iter().any(|mark| up.join(mark).exists()));
        let is_sure = self.is_shown(end) || self.usual_around(end).is_some() || prefix.as_ref().is_some_and(is_known);
        let is_local = (prefix.is_some() && is_a_program || is_a_package) && !may_be_tracked();
        if self.credentials.is_private(end) || !is_sure && !is_local {
            self.withheld.insert(trail.end);
            return;
        }
        self.show_usual_around(end);
        match prefix {
            _ if is_a_package && is_local && !self.is_shown(end) => self.show_source(end, true),
            Some(prefix) if is_folder => self.show_install(&prefix),
            _ => self.show_program(target),
        }
        self.links.extend(trail.links);
    }

    /// A worktree's or a submodule's repository is taken in only if that names the project in turn, which no clone can
    /// bring about.
    fn show_repository(&mut self, dot_git: &Path) {
        let Some(trail) = git_folder(dot_git).and_then(|folder| self.trail(&folder)) else { return };
        let own = trail.end;
        let read = |name: &str| read_small(&own.join(name));
        let names = |path: &str, wanted: &Path| own.join(path.trim()).canonicalize().is_ok_and(|path| path == wanted);
        let is_a_worktree = read("gitdir").is_some_and(|path| names(&path, dot_git));
        let is_a_submodule = read("config").is_some_and(|config| {
            scrub::values(&config, "worktree").any(|path| dot_git.parent().is_some_and(|top| names(path, top)))
        });
        if own.starts_with(self.hints.project) {
            return;
        }
        if !is_a_worktree && !is_a_submodule {
            self.withheld.insert(own);
            return;
        }
        let common =
            read("commondir").and_then(|path| own.join(path.trim()).canonicalize().ok()).unwrap_or(own.clone());
        // Git keeps a linked work tree's folder in the repository's, and anything else could name any folder.
        let is_its_own = common == own || own.parent() == Some(&common.join("worktrees"));
        if !is_its_own
            || self.credentials.is_private(&common)
            || self.hints.hides(&common)
            || self.hints.store.starts_with(&common)
        {
            self.withheld.insert(own);
            return;
        }
        self.links.extend(trail.links);
        self.shown.insert(common.clone());
        self.repositories.insert(common.clone());
        let submodules = super::entries(&common.join("modules"));
        for folder in [common.clone(), own].into_iter().chain(submodules) {
            for name in ["config", "config.worktree"] {
                self.copy_settings(&folder.join(name), Syntax::Git, true);
            }
        }
        self.note_alternates(&common);
    }

    /// Withholds the folders that a repository borrows objects from, since nothing in those says that they agree.
    fn note_alternates(&mut self, repository: &Path) {
        let objects = repository.join("objects");
        let list = read_small(&objects.join("info/alternates")).unwrap_or_default();
        self.withheld.extend(list.lines().filter_map(|folder| objects.join(folder).canonicalize().ok()));
    }
}
