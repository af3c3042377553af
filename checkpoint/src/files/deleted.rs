//! Makes things that have been deleted, under the paths that they had.
//!
//! That is done in the *shadow*: an empty filesystem that is mounted nowhere, so that a file in it has the same path as one
//! in the sandbox's tree and never meets that one.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use coppice_trace::{Meta, disk};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, mkdirat, openat, unlinkat};

use super::named::keeping_times;

/// Calls `work` with the folder of `path` under `base`, and its last name. The folders on the way exist only meanwhile.
pub fn in_new_folders<T>(
    base: BorrowedFd,
    path: &Path,
    work: impl FnOnce(BorrowedFd, &OsStr) -> Result<T>,
) -> Result<T> {
    let mut parts = path.components().skip_while(|part| matches!(part, Component::RootDir | Component::CurDir));
    let Some(Component::Normal(name)) = parts.next() else { anyhow::bail!("{} names no file", path.display()) };
    let rest = std::path::PathBuf::from_iter(parts);
    if rest.as_os_str().is_empty() {
        return work(base, name);
    }
    let outcome = in_new_folders(make_folder(base, name)?.as_fd(), &rest, work);
    unlinkat(base, name, AtFlags::REMOVEDIR)?;
    outcome
}

/// `make` makes the entry, which is then unlinked.
pub fn make_deleted<T>(
    shadow: BorrowedFd,
    path: &Path,
    make: impl FnOnce(BorrowedFd, &OsStr) -> Result<T>,
) -> Result<T> {
    let made = in_new_folders(shadow, path, |folder, name| {
        let made = make(folder, name)?;
        unlinkat(folder, name, AtFlags::empty())?;
        Ok(made)
    });
    made.with_context(|| format!("making the deleted {}", path.display()))
}

fn make_folder(parent: BorrowedFd, name: &OsStr) -> Result<OwnedFd> {
    mkdirat(parent, name, Mode::from_raw_mode(0o755))?;
    Ok(openat(parent, name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
}

/// Where it can, this makes the folder in the sandbox's own tree, so that `..` leads where it did.
pub fn removed_folder(path: &Path, meta: Option<&Meta>, shadow: BorrowedFd) -> Result<OwnedFd> {
    let make_removed = |parent: BorrowedFd, name: &OsStr| {
        let folder = make_folder(parent, name)?;
        let written = meta.map_or(Ok(()), |meta| disk::write_meta(&folder, meta));
        unlinkat(parent, name, AtFlags::REMOVEDIR)?;
        Ok(written.map(|()| folder)?)
    };
    let in_place = || {
        let base = path.ancestors().skip(1).find(|base| base.symlink_metadata().is_ok_and(|found| found.is_dir()));
        let base = base.context("it has no parent")?;
        let (rest, is_taken) = (path.strip_prefix(base)?, path.symlink_metadata().is_ok());
        // Nothing can make a second entry under a name that is in use again.
        let rest = if is_taken { Path::new(".coppice-removed") } else { rest };
        ensure!(base.is_absolute(), "it has no place");
        let folder = openat(CWD, base, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        keeping_times(base, || in_new_folders(folder.as_fd(), rest, make_removed))
    };
    in_place().or_else(|_| in_new_folders(shadow, path, make_removed))
}
