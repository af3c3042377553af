use std::path::PathBuf;

/// What the sandbox has seen its processes do that the kernel won't tell afterwards.
pub trait Observations: Sync {
    /// The processes, by their pids on the host, that have given advice about memory since the last call.
    fn take_advisers(&self) -> Vec<i32>;
    /// Whether any process has put Landlock rules on itself.
    fn has_seen_landlock(&self) -> bool;
    /// The paths under which a file with this inode number was given an inotify watch.
    fn watched_paths(&self, inode: u64) -> Vec<PathBuf>;
    fn note_watched(&self, inode: u64, path: PathBuf);
    /// The device and inode number that `stat` reports to a call from the address `code`.
    fn apparent_identity(&self, code: u64, real: (u64, u64)) -> (u64, u64);
}
