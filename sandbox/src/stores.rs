//! The list of a user's stores, so that a branch of one can't read another, wherever that is.
//!
//! It is a folder of links, with a subfolder for each home folder that a store was used from. It lies outside those,
//! since coppice writes nothing to a home folder that doesn't hold the store.

use std::fs::{self, DirBuilder};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use coppice_trace::{Id, LogFailure};

fn list() -> PathBuf {
    format!("/var/tmp/coppice-stores-{}", rustix::process::geteuid().as_raw()).into()
}

fn name_for(path: &Path) -> String {
    Id::of(path.as_os_str().as_bytes()).short()
}

/// Anyone could have made a folder of that name.
fn is_ours(folder: &Path) -> bool {
    folder.symlink_metadata().is_ok_and(|found| found.is_dir() && found.uid() == rustix::process::geteuid().as_raw())
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The part of the list for the stores that were used from this home folder.
pub(crate) fn part_for(home: Option<&Path>) -> PathBuf {
    list().join(name_for(home.unwrap_or("/".as_ref())))
}

/// Whether this folder is a store, or a remote one.
pub fn is_store(folder: &Path) -> bool {
    folder.join("packs").is_dir() && ["index.db", "coppice-remote"].iter().any(|name| folder.join(name).exists())
}

/// Adds a store to the list, and takes off those that are gone.
pub fn note_store(store: &Path, home: Option<&Path>) -> std::io::Result<()> {
    let (list, part) = (list(), part_for(home));
    let link = part.join(name_for(store));
    let make = |folder: &Path| DirBuilder::new().recursive(true).mode(0o700).create(folder);
    make(&list)?;
    if !is_ours(&list) {
        return Err(std::io::Error::other(format!("{} belongs to another user", list.display())));
    }
    if link.is_symlink() {
        return Ok(());
    }
    // Or another daemon could remove the new part while that is still empty.
    let lock = fs::File::open(&list)?;
    lock.lock()?;
    for other in entries(&list) {
        entries(&other)
            .filter(|link| !link.exists())
            .for_each(|link| fs::remove_file(link).or_debug("forget a store that is gone"));
        if other != part {
            fs::remove_dir(other).or_debug("remove an unused list of stores");
        }
    }
    make(&part)?;
    symlink(store, &link).or_else(|error| if link.is_symlink() { Ok(()) } else { Err(error) })
}

pub(crate) fn noted() -> Vec<PathBuf> {
    let parts = Some(list()).filter(|list| is_ours(list)).into_iter().flat_map(|list| entries(&list));
    let stores = parts.flat_map(|part| entries(&part)).filter_map(|link| link.read_link().ok());
    stores.filter(|store| is_store(store)).collect()
}
