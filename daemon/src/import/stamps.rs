//! Tells from `stat` alone that a real file is as it was when it was last read.

use std::fs;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use coppice_trace::codec::{self, Encoding, Format};
use coppice_trace::{Id, LogFailure, Node, OsText, Store, disk};
use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

/// A file changed this recently could change again within the same tick of its filesystem's clock.
const FINE_TICK: Duration = Duration::from_millis(20);
const COARSE_TICK: Duration = Duration::from_secs(2);
/// After this long a page has been written back. Until then, more writes to it through a map change no time.
const WRITEBACK: Duration = Duration::from_secs(60);

/// For each file, a hash of its inode, its change time and what it then held. They are in order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stamps(Vec<u64>);

/// None unless the node is a regular file.
pub(super) fn stamp_of(stat: &Stat, node: &Node) -> Option<u64> {
    let time = |seconds: i64, nanoseconds: u64| (seconds as u64).wrapping_mul(1_000_000_000).wrapping_add(nanoseconds);
    let xattrs = if node.meta.xattrs.is_empty() { 0 } else { Id::of(&codec::pack(&node.meta.xattrs)).prefix() };
    let (changed, modified) = (time(stat.st_ctime, stat.st_ctime_nsec), time(stat.st_mtime, stat.st_mtime_nsec));
    // That fits one block of the hash.
    let facts = [stat.st_dev, stat.st_ino, stat.st_size as u64, changed, modified, node.content()?.id.prefix(), xattrs];
    Some(Id::of(facts.map(u64::to_le_bytes).as_flattened()).prefix())
}

/// Whether any change to a file from now on is sure to show in its `stat`. Ask this before reading it.
pub(super) fn is_settled(parent: BorrowedFd, name: &OsText, stat: &Stat) -> bool {
    let changed = disk::changed_at(stat);
    let age = SystemTime::now().duration_since(changed).unwrap_or_default();
    let has_no_writer = || disk::open_file(parent, name).is_ok_and(|file| !crate::sys::has_writer(file));
    disk::file_type(stat).is_file()
        && (age > WRITEBACK || age > if stat.st_ctime_nsec == 0 { COARSE_TICK } else { FINE_TICK } && has_no_writer())
}

impl Stamps {
    pub(super) fn contains(&self, stamp: u64) -> bool {
        self.0.binary_search(&stamp).is_ok()
    }

    pub(super) fn of(mut stamps: Vec<u64>) -> Self {
        stamps.sort_unstable();
        Self(stamps)
    }
}

/// The last time that a folder was taken in. It is a cache, which lasts as long as its commit.
#[derive(Serialize, Deserialize)]
pub struct LastImport {
    pub commit: Id,
    pub stamps: Stamps,
}

impl Format for LastImport {
    const NAME: &'static str = "import";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Binary(*b"CPli");
}

fn cache(store: &Store) -> PathBuf {
    store.folder().join("imports")
}

impl LastImport {
    fn path(store: &Store, folder: &Path) -> PathBuf {
        cache(store).join(Id::of(OsText::from(folder).bytes()).to_string())
    }

    /// Also gives its commit's tree.
    fn read(store: &Store, path: &Path) -> Option<(Self, Id)> {
        let last: Self = codec::decode(&fs::read(path).ok()?).ok()?;
        store.refs(|refs| refs.lineage(last.commit)).ok().map(|commit| (last, commit.files))
    }

    /// Also gives its commit's tree. There is none while the store has damage, which reading a file again may mend.
    pub fn of(store: &Store, folder: &Path) -> Option<(Self, Id)> {
        Self::read(store, &Self::path(store, folder)).filter(|_| !store.has_damage())
    }

    pub fn keep(&self, store: &Store, folder: &Path) {
        let write = || -> Result<()> {
            fs::create_dir_all(cache(store))?;
            // In place, since ext4 would sync a file that replaced another. One that is torn has wrong stamps, which match nothing.
            let file = fs::File::options().write(true).create(true).truncate(false).open(Self::path(store, folder))?;
            let bytes = codec::encode(self);
            std::os::unix::fs::FileExt::write_all_at(&file, &bytes, 0)?;
            Ok(file.set_len(bytes.len() as u64)?)
        };
        write().or_debug("keep a folder's stamps");
    }

    /// Removes those whose commits are gone.
    pub fn sweep(store: &Store) {
        let paths = fs::read_dir(cache(store)).into_iter().flatten().flatten().map(|entry| entry.path());
        paths
            .filter(|path| Self::read(store, path).is_none())
            .for_each(|path| fs::remove_file(path).or_warn("remove a folder's stamps"));
    }
}
