//! Takes a project folder into the store.

mod stamps;

use std::collections::HashMap;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_machine::{Caller, progress};
use coppice_policy::{Policy, Visibility};
use coppice_runtime::Error;
use coppice_trace::{HardLink, Id, Kind, MAX_DEPTH, Meta, Node, OsText, Writer, directory, disk};
use rustix::fs::{CWD, Stat};
pub use stamps::{LastImport, Stamps};
use stamps::{is_settled, stamp_of};

use crate::wording::first_few;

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
const MAX_UNREADABLE_NAMED: usize = 5;

/// A tree that is like the folder. A file of it isn't read again if the folder's has a stamp for the same bytes.
#[derive(Clone, Copy)]
pub struct Earlier<'a> {
    pub tree: Id,
    pub stamps: &'a Stamps,
}

/// Paths are those that the branch has.
pub struct Import<'a> {
    pub policy: &'a Policy,
    /// By the host's paths.
    pub visibility: &'a Visibility,
    /// It is also told whether the path is a folder.
    pub is_left_out: &'a dyn Fn(&Path, bool) -> Result<bool>,
    pub earlier: Option<Earlier<'a>>,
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
    pub stamps: Stamps,
    /// Whether the earlier tree has some names of a file and not its others, so that a layer over that would part them.
    pub parts_links: bool,
}

impl Imported {
    pub fn nothing(tree: Id) -> Self {
        let (files, bytes, unread, work_trees, stamps, parts_links) = Default::default();
        Self { tree, files, bytes, unread, work_trees, stamps, parts_links }
    }
}

struct Importer<'a, 'store> {
    import: &'a Import<'a>,
    writer: &'a mut Writer<'store>,
    folder: &'a Path,
    progress: &'a mut dyn FnMut(u64, Option<u64>),
    imported: Imported,
    stamps: Vec<u64>,
    unreadable: Vec<String>,
    /// Names the place that its hard links are of.
    origin: Id,
    /// Whether the first name of each was in the earlier tree.
    links: HashMap<HardLink, bool>,
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    parent: BorrowedFd<'a>,
    name: &'a OsText,
    path: &'a Path,
    earlier: Option<&'a Node>,
    /// Whether it is in a folder on which no rule bears.
    is_plain: bool,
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
        let (origin, (stamps, unreadable, links)) = (Id::of(self.policy.project.bytes()), Default::default());
        let mut importer =
            Importer { import: self, writer, folder, progress, imported, stamps, unreadable, origin, links };
        let project = self.policy.project.path();
        for root in self.policy.roots().rev().filter(|root| has_repositories || *root == project) {
            let (name, earlier) = (if root == project { folder } else { root }, self.earlier.map(|it| it.tree));
            let earlier = earlier.and_then(|tree| directory::find(importer.writer, tree, root).ok()?);
            let entry =
                Entry { parent: CWD, name: &name.into(), path: root, earlier: earlier.as_ref(), is_plain: false };
            let node = importer.read_existing(entry).context("cannot take in the project")?;
            let Some(node) = node else { bail!(Error::not_found(format!("the folder {} is gone", name.display()))) };
            let node = Node { meta: node.meta.owned_by(self.policy.user()), ..node };
            importer.imported.tree = directory::graft(importer.writer, importer.imported.tree, root, node, meta_of)?;
        }
        if !importer.unreadable.is_empty() {
            let named = first_few(importer.unreadable.iter().cloned(), MAX_UNREADABLE_NAMED);
            self.caller.warn(format!("left out what you may not read: {named}"));
        }
        Ok(Imported { stamps: Stamps::of(importer.stamps), ..importer.imported })
    }
}

impl Importer<'_, '_> {
    /// `None` for what is left out, or was deleted meanwhile.
    fn read(&mut self, entry: Entry) -> Result<Option<Node>> {
        let path = entry.path;
        let error = match self.read_existing(entry) {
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

    /// Where the host has it.
    fn real(&self, path: &Path) -> PathBuf {
        path.strip_prefix(&self.import.policy.project).map_or(path.to_owned(), |inside| self.folder.join(inside))
    }

    fn is_ruled_out(&self, path: &Path) -> bool {
        let (Import { policy, visibility, .. }, real) = (self.import, self.real(path));
        let is_in_repository = policy.repositories.iter().any(|folder| path.parent() == Some(folder.path()));
        let is_of_git = || {
            GIT_ENTRIES.iter().any(|name| path.ends_with(name))
                || path.file_stem().is_some_and(|it| it == "sharedindex")
        };
        path != policy.project.path() && is_in_repository && !is_of_git()
            || visibility.is_private(&real) && !visibility.shows_within(&real)
    }

    /// Whether no rule bears on anything in a folder.
    fn is_plain(&self, folder: &Path) -> bool {
        let Import { policy, visibility, .. } = self.import;
        let real = self.real(folder);
        !visibility.is_private(&real)
            && !visibility.has_rule_under(&real)
            && policy.hidden.iter().chain(&policy.repositories).all(|path| !path.path().starts_with(folder))
    }

    fn read_leaf(&mut self, entry: Entry, stat: &Stat) -> Result<Option<Node>> {
        let (Entry { parent, name, earlier, .. }, origin) = (entry, self.origin);
        let stamps = self.import.earlier.map(|earlier| earlier.stamps);
        let known = earlier.and_then(|node| Some((node, node.content()?, stamp_of(stat, node)?)));
        let (node, stamp) = match known.filter(|(.., stamp)| stamps.is_some_and(|stamps| stamps.contains(*stamp))) {
            Some((node, content, stamp)) => {
                let meta = Meta { xattrs: node.meta.xattrs.clone(), ..disk::basic_meta(stat) };
                (Some(Node { meta, kind: Kind::File { content, link: disk::hard_link(stat, origin) } }), Some(stamp))
            }
            None => {
                let is_settled = is_settled(parent, name, stat);
                let node = disk::read_leaf(self.writer, parent, name, stat, origin, earlier)?;
                let stamp = node.as_ref().filter(|_| is_settled).and_then(|node| stamp_of(stat, node));
                (node, stamp)
            }
        };
        self.stamps.extend(stamp);
        if node.is_none() {
            self.import.caller.warn(format!("left out the device {}", entry.path.display()));
        }
        self.imported.files += 1;
        self.imported.bytes += node.as_ref().and_then(Node::content).map_or(0, |content| content.size);
        (self.progress)(self.imported.files, None);
        Ok(node)
    }

    fn read_existing(&mut self, entry: Entry) -> Result<Option<Node>> {
        let Entry { parent, name, path, earlier, is_plain } = entry;
        let (Import { policy, caller, .. }, of_disk) = (self.import, coppice_trace::Error::from);
        if caller.hung_up().is_set() {
            bail!(std::io::Error::from(ErrorKind::Interrupted));
        }
        let Some(stat) = disk::stat(parent, name).map_err(of_disk)? else { return Ok(None) };
        let is_folder = disk::file_type(&stat).is_dir();
        if !is_plain && self.is_ruled_out(path) || (self.import.is_left_out)(path, is_folder)? {
            self.imported.unread.push(path.to_owned());
            return Ok(None);
        }
        // Only something to mount over goes into the store.
        if !is_plain && policy.hidden.iter().any(|hidden| hidden.path() == path) {
            let kind = match is_folder {
                true => Kind::Directory { entries: directory::empty(), opaque: false },
                false => Kind::File { content: coppice_trace::Content::store(self.writer, &[])?, link: None },
            };
            return Ok(Some(Node { meta: Meta { mode: 0, ..disk::basic_meta(&stat) }, kind }));
        }
        disk::check_access(parent, name, &stat, rustix::fs::Access::READ_OK).map_err(of_disk)?;
        if name.bytes() == b".git" {
            self.imported.work_trees.extend(path.parent().map(Path::to_owned));
        }
        if !is_folder {
            return self.read_leaf(entry, &stat);
        }
        if directory::names(path).count() > MAX_DEPTH {
            bail!(coppice_trace::Error::TooDeep(path.to_owned()));
        }
        let (folder, is_plain) =
            (disk::open_directory(parent, name).map_err(of_disk)?, is_plain || self.is_plain(path));
        // One that is damaged is of no help.
        let listed = earlier.and_then(Node::entries).and_then(|id| Some((id, directory::list(self.writer, id).ok()?)));
        let (before, mut known) = listed.unwrap_or_else(|| (directory::empty(), Default::default()));
        let mut edits = Vec::new();
        for name in disk::names(&folder).map_err(of_disk)? {
            let (path, old) = (path.join(&name), known.remove(&name));
            let node =
                self.read(Entry { parent: folder.as_fd(), name: &name, path: &path, earlier: old.as_ref(), is_plain })?;
            if let Some(Node { kind: Kind::File { link: Some(link), .. }, .. }) = &node {
                self.imported.parts_links |= *self.links.entry(*link).or_insert(node == old) != (node == old);
            }
            edits.extend((node != old).then_some((name, node)));
        }
        edits.extend(known.into_keys().map(|name| (name, None)));
        let entries = directory::update(self.writer, before, edits)?;
        Ok(Some(Node { meta: disk::read_meta(&folder, &stat)?, kind: Kind::Directory { entries, opaque: false } }))
    }
}
