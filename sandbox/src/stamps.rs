//! What a layout has taken from the host as it was at one moment, so that a later change there is noticed.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// An inode's number, and its change time if its contents matter too.
type Stamp = Option<(u64, Option<(i64, u64)>)>;

fn stamp(path: &Path, with_contents: bool) -> Stamp {
    let stat = rustix::fs::lstat(path).ok()?;
    Some((stat.st_ino, with_contents.then_some((stat.st_ctime, stat.st_ctime_nsec))))
}

/// Counts the times that the host's mounts were found to have changed.
fn mounts_version() -> u64 {
    static TABLE: LazyLock<Mutex<(Option<File>, u64)>> =
        LazyLock::new(|| Mutex::new((File::open("/proc/self/mountinfo").ok(), 0)));
    let (table, version) = &mut *TABLE.lock();
    let is_unchanged =
        |table: &File| poll(&mut [PollFd::new(table, PollFlags::PRI)], Some(&Timespec::default())) == Ok(0);
    *version += u64::from(!table.as_ref().is_some_and(is_unchanged));
    *version
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Stamps {
    paths: Vec<(PathBuf, bool, Stamp)>,
    mounts: Option<u64>,
}

impl Stamps {
    /// Call this before the mounts are read.
    pub fn note_mounts(&mut self) {
        self.mounts = Some(mounts_version());
    }

    /// For a path that is mounted, or that had to be missing.
    pub fn note_identity(&mut self, path: &Path) {
        self.note(path, false);
    }

    /// Call this before the file is copied, or the folder is listed.
    pub fn note_contents(&mut self, path: &Path) {
        self.note(path, true);
    }

    fn note(&mut self, path: &Path, with_contents: bool) {
        self.paths.push((path.to_owned(), with_contents, stamp(path, with_contents)));
    }

    pub fn have_same_files(&self) -> bool {
        self.paths.iter().all(|(path, with_contents, then)| stamp(path, *with_contents) == *then)
    }

    pub fn have_same_mounts(&self) -> bool {
        self.mounts.is_none_or(|then| then == mounts_version())
    }
}
