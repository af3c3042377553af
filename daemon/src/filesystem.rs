//! Whether the store's filesystem can hold branches.

use std::path::Path;

use coppice_runtime::Error;

pub fn check_filesystem(store: &Path) -> Result<(), Error> {
    let Err(error) = coppice_sandbox::check_store(&store.join(format!("daemon.probe-{}", std::process::id()))) else {
        return Ok(());
    };
    let error = Error::from(error);
    // With a hint the disk is merely full, and what is in the store can still be read.
    if error.hint.is_some() {
        return Ok(());
    }
    let message = format!(
        "the store {} is on a filesystem ({}) that can't hold branches: {error}",
        store.display(),
        filesystem_of(store)
    );
    Err(Error::failed(message).hint("set COPPICE_HOME to a folder on a local filesystem such as ext4, XFS or Btrfs"))
}

pub fn filesystem_of(path: &Path) -> String {
    let mounts = procfs::process::Process::myself()
        .and_then(|process| process.mountinfo())
        .map(|mounts| mounts.0)
        .unwrap_or_default();
    let nearest = mounts
        .into_iter()
        .filter(|mount| path.starts_with(&mount.mount_point))
        .max_by_key(|mount| mount.mount_point.as_os_str().len());
    nearest.map_or_else(|| "unknown".to_owned(), |mount| mount.fs_type)
}
