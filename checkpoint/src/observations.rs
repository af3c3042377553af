use std::os::fd::OwnedFd;
use std::path::PathBuf;

/// What the sandbox has seen its processes do that the kernel won't tell afterwards.
pub trait Observations: Sync {
    /// The processes, by their pids on the host, that have given advice about memory since the last call.
    fn take_advisers(&self) -> Vec<i32>;
    /// What could have written to shared memory unseen, since the last call.
    fn take_aliasing(&self) -> crate::Aliasing;
    /// The entries that a process is still to be given of a folder which it had open at the restore.
    fn unread_entries(&self, folder: &OwnedFd) -> Option<Vec<u8>>;
    /// The paths under which a file with this inode number was given an inotify watch.
    fn watched_paths(&self, inode: u64) -> Vec<PathBuf>;
    fn note_watched(&self, inode: u64, path: PathBuf);
    /// The device and inode number that `stat` reports to a call from the address `code`.
    fn apparent_identity(&self, code: u64, real: (u64, u64)) -> (u64, u64);
}
