//! Reads a stopped sandbox's upper layers into a file tree, at a cost that follows what changed since the last time.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coppice_trace::{Error, Id, Kind, MAX_DEPTH, Meta, Node, OsText, Result, Writer, directory, disk};
use rustix::fs::{CWD, FileType, Stat};

use super::Watcher;
use crate::layout::{Layout, Upper};
use crate::namespaces::{Folders, PreparedNamespaces};

/// A file changed this recently could change again within the same tick of the filesystem's clock.
pub(super) const CLOCK_TICK: Duration = Duration::from_millis(20);

/// Size and change time.
type Stamp = (i64, i64, u64);

/// The paths to look at, as a tree.
#[derive(Default)]
struct Dirty {
    /// Look at everything under it.
    is_whole: bool,
    /// Read it, even if its size and times are as before.
    is_written: bool,
    entries: BTreeMap<OsText, Dirty>,
}

impl Dirty {
    fn mark(&mut self, path: &Path) -> &mut Self {
        directory::names(path).fold(self, |dirty, name| dirty.entries.entry(name.into()).or_default())
    }
}

/// The files that the sandbox's processes can change without any event under their name.
#[derive(Default)]
pub struct Suspects {
    pub mapped: Vec<PathBuf>,
    /// Those of `mapped` that nothing has been written to that way since the last capture.
    pub unwritten: Vec<PathBuf>,
    pub open: Vec<PathBuf>,
    /// There are more than these.
    pub is_partial: bool,
}

struct Known {
    stamp: Stamp,
    node: Node,
    /// Whether it was mapped for writing. Its stamp then says nothing of what was written through the map.
    was_mapped: bool,
}

pub struct Changes {
    watcher: Arc<Watcher>,
    layout: Arc<Layout>,
    folder: PathBuf,
    /// The tree that the lower layers show.
    base: Id,
    tree: Id,
    watched: HashMap<i32, PathBuf>,
    /// The watcher's count of overflows when everything was last known to be watched.
    overflows: Option<u64>,
    /// Files by inode number, so that moving a folder or walking everything doesn't read them again.
    known: HashMap<u64, Known>,
    /// The names of files that have several. A write through one gives no event for the others.
    names: HashMap<u64, BTreeSet<PathBuf>>,
    inodes: BTreeMap<PathBuf, u64>,
    suspects: Suspects,
}

impl Changes {
    pub fn new(watcher: Arc<Watcher>, namespaces: &PreparedNamespaces, base: Id) -> Self {
        let (watched, known, names, inodes, suspects) = Default::default();
        let (layout, folder) = (namespaces.layout.clone(), namespaces.folder.clone());
        Self { watcher, layout, folder, base, tree: base, watched, overflows: None, known, names, inodes, suspects }
    }

    /// Has the next capture walk everything.
    /// Call this when a captured tree was not committed. `committed` is the last one that was.
    pub fn forget(&mut self, committed: Id) {
        (self.tree, self.overflows) = (committed, None);
        self.known.clear();
    }

    /// Stores the files as they are now, and returns their tree.
    /// `touched` are the files that were given a further name, or mapped for writing, since the last capture.
    pub fn capture(&mut self, writer: &mut Writer, mut suspects: Suspects, mut touched: Vec<PathBuf>) -> Result<Id> {
        for path in
            [&mut suspects.mapped, &mut suspects.unwritten, &mut suspects.open, &mut touched].into_iter().flatten()
        {
            *path = self.layout.stored_path(path);
        }
        let (noted, overflows) = self.watcher.take(|watch| self.watched.contains_key(&watch));
        let mut dirty = Dirty { is_whole: self.overflows.replace(overflows) != Some(overflows), ..Dirty::default() };
        for (watch, noted) in noted {
            let folder = dirty.mark(&self.watched[&watch]);
            folder.is_whole |= noted.is_overfull;
            for (name, is_replaced) in noted.names {
                let entry = folder.entries.entry(name).or_default();
                (entry.is_written, entry.is_whole) = (true, entry.is_whole || is_replaced);
            }
        }
        // What was closed or unmapped since the last step may have been written before that.
        for suspects in [&std::mem::replace(&mut self.suspects, suspects), &self.suspects] {
            dirty.is_whole |= suspects.is_partial;
            suspects.open.iter().for_each(|path| _ = dirty.mark(path));
            for path in &suspects.mapped {
                dirty.mark(path).is_written |= !self.suspects.unwritten.contains(path);
            }
        }
        touched.iter().for_each(|path| dirty.mark(path).is_written = true);

        let origin = self.tree;
        let mut pass = Pass {
            changes: self,
            writer,
            origin,
            upper: None,
            read: HashMap::new(),
            seen: HashSet::new(),
            touched: Vec::new(),
        };
        while dirty.is_whole || !dirty.entries.is_empty() {
            pass.read_uppers(&dirty)?;
            dirty = Dirty::default();
            for inode in std::mem::take(&mut pass.touched) {
                for name in pass.changes.names.get(&inode).into_iter().flatten() {
                    if pass.seen.insert(name.clone()) {
                        dirty.mark(name).is_written = true;
                    }
                }
            }
        }
        Ok(self.tree)
    }
}

struct Pass<'a, 'store> {
    changes: &'a mut Changes,
    writer: &'a mut Writer<'store>,
    origin: Id,
    upper: Upper,
    /// Files with several names that this pass has read, the names that it has seen them by, and their inodes.
    read: HashMap<u64, Node>,
    seen: HashSet<PathBuf>,
    touched: Vec<u64>,
}

/// One folder, in the tree so far and in the lower layers.
#[derive(Clone, Copy)]
struct Place<'a> {
    path: &'a Path,
    depth: usize,
    current: Id,
    base: Id,
    shows_host: bool,
}

impl Pass<'_, '_> {
    fn read_uppers(&mut self, dirty: &Dirty) -> Result<()> {
        let layout = self.changes.layout.clone();
        let hosts = (0..layout.volumes.len()).filter(|index| layout.volumes[*index].is_writable);
        for upper in [None].into_iter().chain(hosts.map(Some)).collect::<Vec<_>>() {
            let path = layout.root_of(upper);
            let whole = Dirty { is_whole: true, ..Dirty::default() };
            let inner = directory::names(path).try_fold(dirty, |dirty, name| dirty.entries.get(&name.into()));
            let Some(dirty) = inner.or(Some(&whole).filter(|_| dirty.is_whole)).map(|inner| (inner, dirty.is_whole))
            else {
                continue;
            };
            let folder = disk::open_directory(CWD, Folders(&self.changes.folder).upper(upper).as_os_str())?;
            let node_in = |root| directory::find(self.writer, root, path);
            let entries_in = |root| -> Result<Id> {
                Ok(if path.parent().is_none() {
                    root
                } else {
                    node_in(root)?.and_then(|node| node.entries()).unwrap_or_else(directory::empty)
                })
            };
            let (current, base) = (entries_in(self.changes.tree)?, entries_in(self.changes.base)?);
            self.upper = upper;
            let place =
                Place { path, depth: directory::names(path).count(), current, base, shows_host: upper.is_some() };
            let entries = self.read_folder(folder.as_fd(), place, dirty.0, dirty.1)?;
            let old = directory::find(self.writer, self.changes.tree, path)?;
            // Of a volume in a private folder, only some parts are mounted.
            let is_mounted = upper.is_none() || layout.upper_of(path) == Some(upper);
            let meta = match &old {
                Some(old) if !is_mounted => old.meta.clone(),
                _ => layout.ids.meta_inside(disk::read_meta(&folder, &rustix::fs::fstat(&folder)?)?),
            };
            let node = Node { meta, kind: Kind::Directory { entries, opaque: false } };
            if old.as_ref() != Some(&node) && (is_mounted || entries != current) {
                let unknown = |_: &Path| Meta { mode: 0o755, ..Meta::default() };
                self.changes.tree = directory::graft(self.writer, self.changes.tree, path, node, &unknown)?;
            }
        }
        Ok(())
    }

    fn read_folder(&mut self, folder: BorrowedFd, place: Place, dirty: &Dirty, is_whole: bool) -> Result<Id> {
        if place.depth > MAX_DEPTH {
            return Err(Error::TooDeep(place.path.to_owned()));
        }
        let is_whole = is_whole || dirty.is_whole;
        let mut names: BTreeSet<OsText> = dirty.entries.keys().cloned().collect();
        if is_whole {
            match self.changes.watcher.watch(folder) {
                Some(watch) => drop(self.changes.watched.insert(watch, place.path.to_owned())),
                None => self.changes.overflows = None,
            }
            names.extend(disk::names(folder)?);
            names.extend(
                directory::differences(self.writer, place.base, place.current)?.into_iter().map(|(name, ..)| name),
            );
        }
        let listed =
            |id| -> Result<_> { (is_whole || names.len() > 64).then(|| directory::list(self.writer, id)).transpose() };
        let (mut current, mut base) = (listed(place.current)?, listed(place.base)?);
        let mut edits = Vec::new();
        for name in names {
            let look_up = |listing: &mut Option<directory::Listing>, id| match listing {
                Some(listing) => Ok(listing.remove(&name)),
                None => directory::lookup(self.writer, id, &name),
            };
            let (old, below) = (look_up(&mut current, place.current)?, look_up(&mut base, place.base)?);
            let path = place.path.join(&name);
            let entry = Entry {
                folder,
                name: &name,
                path: &path,
                old: old.as_ref(),
                below,
                dirty: dirty.entries.get(&name),
                is_whole,
            };
            let new = self.read_entry(entry, place).map_err(|error| error.at(&path))?;
            if new != old {
                edits.push((name, new));
            }
        }
        directory::update(self.writer, place.current, edits)
    }

    fn read_entry(&mut self, entry: Entry, parent: Place) -> Result<Option<Node>> {
        let layout = self.changes.layout.clone();
        let is_ours = layout.upper_of(entry.path) == Some(self.upper) && !layout.access.is_read_only(entry.path);
        let leads_to_a_mount = layout.has_mount_within(entry.path);
        if is_ours {
            let is_replaced = entry.is_whole || entry.dirty.is_some_and(|dirty| dirty.is_whole);
            self.forget_names(entry.path, is_replaced && !leads_to_a_mount);
        }
        match disk::stat(entry.folder, entry.name)? {
            Some(stat) if disk::file_type(&stat).is_dir() && (is_ours || leads_to_a_mount) => {
                self.read_directory(entry, &stat, parent, is_ours)
            }
            // A file that is shown by itself is its own mount point.
            Some(stat) if is_ours && disk::file_type(&stat).is_file() => self.read_leaf(&entry, &stat),
            _ if !is_ours || leads_to_a_mount => Ok(entry.old.cloned()),
            None => Ok(entry.below),
            Some(stat) if disk::file_type(&stat) == FileType::CharacterDevice => {
                Ok(parent.shows_host.then(Node::whiteout))
            }
            Some(stat) => self.read_leaf(&entry, &stat),
        }
    }

    /// A name that is looked at again may be gone, after a write through it. So its file's other names are due too.
    fn forget_names(&mut self, path: &Path, with_all_under_it: bool) {
        let from_here = self.changes.inodes.range(path.to_owned()..).map(|(name, _)| name);
        let due: Vec<_> = from_here
            .take_while(|name| *name == path || with_all_under_it && name.starts_with(path))
            .cloned()
            .collect();
        for (name, inode) in due.iter().filter_map(|name| self.changes.inodes.remove_entry(name)) {
            self.changes.names.entry(inode).or_default().remove(&name);
            self.touched.push(inode);
        }
    }

    fn read_directory(&mut self, entry: Entry, stat: &Stat, parent: Place, is_ours: bool) -> Result<Option<Node>> {
        let folder = disk::open_directory(entry.folder, entry.name)?;
        let mut value = [0];
        let hides = rustix::fs::fgetxattr(&folder, super::OPAQUE, &mut value).is_ok() && value == *b"y";
        // Over anything but a directory, overlayfs has no need to mark it. A merged layer will.
        let is_covered = entry.below.as_ref().is_some_and(|below| below.is_opaque() || below.entries().is_none());
        let opaque = match entry.old {
            Some(old) if !is_ours => old.is_opaque(),
            _ => parent.shows_host && (hides || is_covered),
        };
        let entries = |node: Option<&Node>| node.and_then(Node::entries).unwrap_or_else(directory::empty);
        let (current, base) = (entries(entry.old), entries(entry.below.as_ref().filter(|_| !hides)));
        let place = Place {
            path: entry.path,
            depth: parent.depth + 1,
            current,
            base,
            shows_host: parent.shows_host && !opaque,
        };
        let entries =
            self.read_folder(folder.as_fd(), place, entry.dirty.unwrap_or(&Dirty::default()), entry.is_whole)?;
        let meta = match entry.old {
            Some(old) if !is_ours => old.meta.clone(),
            // It was only made to be mounted on.
            None if !is_ours && entries == directory::empty() => return Ok(None),
            _ => self.changes.layout.ids.meta_inside(disk::read_meta(&folder, stat)?),
        };
        Ok(Some(Node { meta, kind: Kind::Directory { entries, opaque } }))
    }

    fn read_leaf(&mut self, entry: &Entry, stat: &Stat) -> Result<Option<Node>> {
        let (inode, stamp) = (stat.st_ino, (stat.st_size, stat.st_ctime, stat.st_ctime_nsec));
        let is_among = |paths: &[PathBuf]| paths.iter().any(|path| path == entry.path);
        let known = self.changes.known.remove(&inode).filter(|known| {
            known.stamp == stamp
                && entry.dirty.is_none_or(|dirty| !dirty.is_written)
                && (!known.was_mapped || stat.st_nlink == 1 && is_among(&self.changes.suspects.unwritten))
        });
        let mut node = match self.read.get(&inode).cloned().or(known.map(|known| known.node)) {
            Some(node) => node,
            None => match disk::read_leaf(self.writer, entry.folder, entry.name, stat, self.origin, entry.old)? {
                Some(node) => Node { meta: self.changes.layout.ids.meta_inside(node.meta), ..node },
                None => return Ok(None),
            },
        };
        // Every name gets a new group, so that a layer has either all of a file's names or none.
        if let Kind::File { link, .. } = &mut node.kind {
            *link = disk::hard_link(stat, self.origin);
            if link.is_some() {
                self.changes.names.entry(inode).or_default().insert(entry.path.to_owned());
                self.changes.inodes.insert(entry.path.to_owned(), inode);
                self.seen.insert(entry.path.to_owned());
                self.touched.push(inode);
                self.read.insert(inode, node.clone());
            }
        }
        let changed = disk::changed_at(stat);
        if changed.elapsed().is_ok_and(|age| age > CLOCK_TICK) {
            let was_mapped = is_among(&self.changes.suspects.mapped);
            self.changes.known.insert(inode, Known { stamp, node: node.clone(), was_mapped });
        }
        Ok(Some(node))
    }
}

struct Entry<'a> {
    folder: BorrowedFd<'a>,
    name: &'a OsText,
    path: &'a Path,
    old: Option<&'a Node>,
    below: Option<Node>,
    dirty: Option<&'a Dirty>,
    is_whole: bool,
}
