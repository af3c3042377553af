//! Takes a project folder into the store.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_machine::{Caller, progress};
use coppice_policy::{Policy, Visibility};
use coppice_runtime::Error;
use coppice_trace::{Id, Kind, MAX_DEPTH, Meta, Node, OsText, Writer, directory, disk};
use jiff::Timestamp;
use rustix::fs::{CWD, Stat};

/// What is taken of a repository outside the project. A bare one may have its work trees inside.
const GIT_ENTRIES: [&str; 15] = [
    "HEAD",
    "config",
    "config.worktree",
    "hooks",
    "index",
    "info",
    "lfs",
    "logs",
    "modules",
    "objects",
    "packed-refs",
    "refs",
    "reftable",
    "shallow",
    "worktrees",
];
/// Filesystems keep times no finer than this, in seconds.
const TIME_GRAIN: i64 = 2;
const MAX_UNREADABLE_NAMED: usize = 5;

/// The same folder as it was read at an earlier time. A file that hasn't changed since isn't read again.
#[derive(Clone, Copy)]
pub struct Earlier {
    pub tree: Id,
    pub time: Timestamp,
}

/// Paths are those that the branch has.
pub struct Import<'a> {
    pub policy: &'a Policy,
    /// By the host's paths.
    pub visibility: &'a Visibility,
    /// It is also told whether the path is a folder.
    pub is_left_out: &'a dyn Fn(&Path, bool) -> Result<bool>,
    pub earlier: Option<Earlier>,
    pub caller: &'a dyn Caller,
}

pub struct Imported {
    pub tree: Id,
    pub files: u64,
    pub bytes: u64,
    /// What is there, and was left out.
    pub unread: Vec<PathBuf>,
    /// The folders that have a `.git`.
    pub work_trees: Vec<PathBuf>,
}

impl Imported {
    pub fn nothing(tree: Id) -> Self {
        Self { tree, files: 0, bytes: 0, unread: Vec::new(), work_trees: Vec::new() }
    }
}

struct Importer<'a, 'store> {
    import: &'a Import<'a>,
    writer: &'a mut Writer<'store>,
    folder: &'a Path,
    progress: &'a mut dyn FnMut(u64, Option<u64>),
    imported: Imported,
    unreadable: Vec<String>,
}

impl Import<'_> {
    /// Puts a folder into a tree as its project, and with `has_repositories` also those of the policy.
    pub fn add_to(
        &self,
        writer: &mut Writer,
        tree: Id,
        (folder, has_repositories): (&Path, bool),
        meta_of: &dyn Fn(&Path) -> Meta,
    ) -> Result<Imported> {
        let (progress, imported) = (&mut progress(self.caller, "taking in files"), Imported::nothing(tree));
        let mut importer = Importer { import: self, writer, folder, progress, imported, unreadable: Vec::new() };
        let project = self.policy.project.path();
        for root in self.policy.roots().rev().filter(|root| has_repositories || *root == project) {
            let (name, earlier) = (if root == project { folder } else { root }, self.earlier.map(|it| it.tree));
            let earlier = earlier.map(|tree| directory::find(importer.writer, tree, root)).transpose()?.flatten();
            let node =
                importer.read_existing(CWD, &name.into(), root, earlier).context("cannot take in the project")?;
            let Some(node) = node else { bail!(Error::not_found(format!("the folder {} is gone", name.display()))) };
            let node = Node { meta: node.meta.owned_by(self.policy.user()), ..node };
            importer.imported.tree = directory::graft(importer.writer, importer.imported.tree, root, node, meta_of)?;
        }
        if let count @ 1.. = importer.unreadable.len() {
            let more = count
                .checked_sub(MAX_UNREADABLE_NAMED + 1)
                .map_or(String::new(), |more| format!(" and {} more", more + 1));
            let named = importer.unreadable[..count.min(MAX_UNREADABLE_NAMED)].join(", ");
            self.caller.warn(format!("left out what you may not read: {named}{more}"));
        }
        Ok(importer.imported)
    }
}

impl Importer<'_, '_> {
    /// `None` for what is left out, or was deleted meanwhile.
    fn read(&mut self, parent: BorrowedFd, name: &OsText, path: &Path, earlier: Option<Node>) -> Result<Option<Node>> {
        let error = match self.read_existing(parent, name, path, earlier) {
            Ok(node) => {
                return Ok(node.map(|node| Node { meta: node.meta.owned_by(self.import.policy.user()), ..node }));
            }
            Err(error) => error.downcast::<coppice_trace::Error>()?,
        };
        match &error {
            coppice_trace::Error::Io(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            coppice_trace::Error::Io(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                self.unreadable
                    .push(path.strip_prefix(&self.import.policy.project).unwrap_or(path).display().to_string());
                self.imported.unread.push(path.to_owned());
                Ok(None)
            }
            _ => Err(error.at(path).into()),
        }
    }

    fn is_left_out(&self, path: &Path, is_folder: bool) -> Result<bool> {
        let Import { policy, visibility, is_left_out, .. } = self.import;
        let real = path.strip_prefix(&policy.project).map_or(path.to_owned(), |inside| self.folder.join(inside));
        let is_in_repository = policy.repositories.iter().any(|folder| path.parent() == Some(folder.path()));
        let is_of_git = || {
            GIT_ENTRIES.iter().any(|name| path.ends_with(name))
                || path.file_stem().is_some_and(|it| it == "sharedindex")
        };
        Ok(path != policy.project.path() && is_in_repository && !is_of_git()
            || visibility.is_private(&real) && !visibility.shows_within(&real)
            || is_left_out(path, is_folder)?)
    }

    fn is_as_it_was(&self, stat: &Stat, node: &Node) -> bool {
        self.import.earlier.is_some_and(|earlier| stat.st_ctime + TIME_GRAIN < earlier.time.as_second())
            && node.content().is_some_and(|content| content.size == stat.st_size as u64)
            && (node.st_mode(), node.meta.mtime) == (stat.st_mode, disk::basic_meta(stat).mtime)
    }

    fn read_existing(
        &mut self,
        parent: BorrowedFd,
        name: &OsText,
        path: &Path,
        earlier: Option<Node>,
    ) -> Result<Option<Node>> {
        let (Import { policy, caller, .. }, of_disk) = (self.import, coppice_trace::Error::from);
        if caller.hung_up().is_set() {
            bail!(std::io::Error::from(ErrorKind::Interrupted));
        }
        let Some(stat) = disk::stat(parent, name).map_err(of_disk)? else { return Ok(None) };
        let is_folder = disk::file_type(&stat).is_dir();
        if self.is_left_out(path, is_folder)? {
            self.imported.unread.push(path.to_owned());
            return Ok(None);
        }
        // Only something to mount over goes into the store.
        if policy.hidden.iter().any(|hidden| hidden.path() == path) {
            let kind = match is_folder {
                true => Kind::Directory { entries: directory::empty(), opaque: false },
                false => Kind::File { content: coppice_trace::Content::store(self.writer, &[])?, link: None },
            };
            return Ok(Some(Node { meta: Meta { mode: 0, ..disk::basic_meta(&stat) }, kind }));
        }
        if name.bytes() == b".git" {
            self.imported.work_trees.extend(path.parent().map(Path::to_owned));
        }
        if !is_folder {
            let node = match earlier.filter(|node| self.is_as_it_was(&stat, node)) {
                None => disk::read_leaf(self.writer, parent, name, &stat, Id::of(policy.project.bytes()))?,
                same => same,
            };
            if node.is_none() {
                caller.warn(format!("left out the device {}", path.display()));
            }
            self.imported.files += 1;
            self.imported.bytes += node.as_ref().and_then(Node::content).map_or(0, |content| content.size);
            (self.progress)(self.imported.files, None);
            return Ok(node);
        }
        if directory::names(path).count() > MAX_DEPTH {
            bail!(coppice_trace::Error::TooDeep(path.to_owned()));
        }
        let folder = disk::open_directory(parent, name).map_err(of_disk)?;
        let known = earlier.and_then(|node| node.entries()).map(|entries| directory::list(self.writer, entries));
        let (mut known, mut edits) = (known.transpose()?.unwrap_or_default(), Vec::new());
        for name in disk::names(&folder).map_err(of_disk)? {
            let node = self.read(folder.as_fd(), &name, &path.join(&name), known.remove(&name))?;
            edits.push((name, node));
        }
        let entries = directory::update(self.writer, directory::empty(), edits)?;
        Ok(Some(Node { meta: disk::read_meta(&folder, &stat)?, kind: Kind::Directory { entries, opaque: false } }))
    }
}
