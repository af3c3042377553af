//! Writes in a git folder as git would: objects first and for good, and all else under its lock files.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coppice_runtime::Error;
use coppice_trace::merge::Edit;
use coppice_trace::{Content, Kind, LogFailure, Meta, Node, OsText, Writer, disk};
use rustix::fs;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::folder::Folder;
use super::intent::Intent;
use crate::git::{Files, Write};

/// How long a lock of the user's own git is waited for. Editors take one briefly all the time.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The metadata of the nearest folder above, which new files and folders follow.
fn meta_above(folder: &Folder, path: &Path) -> Result<Meta> {
    for above in path.ancestors().skip(1) {
        if let Some((_, meta)) = folder.stat(above)? {
            return Ok(Meta { mode: meta.mode & 0o777 | 0o700, ..meta });
        }
    }
    bail!("the folder of {} is gone", path.display())
}

/// Adds the edits for these writes, after those for any folder that they lack.
pub fn add_edits(writer: &mut Writer, folder: &Folder, writes: &[Write], edits: &mut Vec<Edit>) -> Result<()> {
    let mut made: HashSet<_> =
        edits.iter().filter(|edit| edit.makes_a_folder()).map(|edit| edit.path.clone()).collect();
    for Write { path, new, .. } in writes {
        let (meta, mut missing) = (meta_above(folder, path)?, Vec::new());
        for above in path.ancestors().skip(1).take_while(|above| !made.contains(*above)) {
            if folder.has(above)? {
                break;
            }
            missing.push(above.to_owned());
        }
        made.extend(missing.iter().cloned());
        let new_folder = |path| Edit { path, old_mode: None, new: Some(Node::empty_folder(meta.clone())) };
        edits.extend(missing.into_iter().rev().map(new_folder));
        let old_mode = folder.stat_of(path)?.map(|stat| stat.st_mode);
        let meta = Meta { mode: old_mode.unwrap_or(meta.mode) & 0o666, ..meta };
        let content = new.as_ref().map(|bytes| Content::store(writer, bytes)).transpose()?;
        let new = content.map(|content| Node { meta, kind: Kind::File { content, link: None } });
        edits.push(Edit { path: path.clone(), old_mode, new });
    }
    Ok(())
}

/// Each object appears whole or not at all.
pub fn add_objects(folder: &Folder, objects: &[(PathBuf, PathBuf)]) -> Result<()> {
    for (path, source) in objects {
        add_object(folder, path, source).with_context(|| format!("writing {}", path.display()))?;
    }
    Ok(())
}

fn add_object(folder: &Folder, path: &Path, source: &Path) -> Result<()> {
    if folder.has(path)? {
        return Ok(());
    }
    let now = jiff::Timestamp::now();
    let meta = Meta { mtime: (now.as_second(), 0), ..meta_above(folder, path)? };
    let missing = path.ancestors().skip(1).take_while(|above| folder.folder(above).is_err_and(|it| it == Errno::NOENT));
    for above in Vec::from_iter(missing).into_iter().rev() {
        let (parent, name) = folder.parent(above)?;
        fs::mkdirat(&parent, name, Mode::from_raw_mode(meta.mode))?;
        disk::write_meta_at_for(folder.ids, parent.as_fd(), name, &meta, false)?;
    }
    // `git gc` removes a file of this name that a kill has left.
    let ((parent, name), draft) = (folder.parent(path)?, format!("tmp_coppice_{:x}", now.as_nanosecond()));
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(&parent, &draft, flags, Mode::RUSR)?);
    let mut write = || {
        std::io::copy(&mut File::open(source)?, &mut file)?;
        disk::write_meta_for(folder.ids, &file, &Meta { mode: meta.mode & 0o444, ..meta.clone() })?;
        if folder.is_real {
            file.sync_all()?;
        }
        anyhow::Ok(fs::renameat(&parent, &draft, &parent, name)?)
    };
    write().inspect_err(|_| fs::unlinkat(&parent, &draft, AtFlags::empty()).or_debug("remove a draft"))?;
    match folder.is_real.then(|| fs::fsync(&parent)) {
        None | Some(Ok(()) | Err(Errno::INVAL)) => Ok(()),
        Some(Err(errno)) => Err(errno.into()),
    }
}

pub fn locks_for(writes: &[Write]) -> Vec<OsText> {
    writes
        .iter()
        .map(|write| OsText::from_bytes([write.path.as_os_str().as_encoded_bytes(), b".lock"].concat()))
        .collect()
}

fn is_taken(folder: &Folder, lock: &Path) -> Error {
    let error = Error::conflict(format!("git is at work there, and has {}", folder.real_path(lock).display()));
    error.hint("try again when it is done; if no git is running, delete that file")
}

/// Returns once git has none of the locks for these writes.
pub fn await_locks(folder: &Folder, writes: &[Write]) -> Result<()> {
    // A sandbox's processes stand still meanwhile.
    let deadline = Instant::now() + if folder.is_real { LOCK_TIMEOUT } else { Duration::ZERO };
    for lock in locks_for(writes) {
        while folder.has(lock.path())? {
            if Instant::now() >= deadline {
                bail!(is_taken(folder, lock.path()));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
    Ok(())
}

/// Takes the intent's locks, and then checks that git has changed none of the files since they were read.
pub fn lock(folder: &Folder, intent: &Intent, writes: &[Write]) -> Result<()> {
    await_locks(folder, writes)?;
    for path in intent.locks.iter().map(OsText::path) {
        let Ok((parent, name)) = folder.parent(path) else { continue };
        // A link has its target even after a power cut, so the next daemon can tell it from a lock of git's.
        let made = match fs::symlinkat(&intent.name, &parent, name) {
            // Some filesystems, such as FAT, have no links.
            Err(Errno::PERM) => {
                fs::openat(&parent, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, Mode::RUSR)
                    .and_then(|file| rustix::io::write(file, intent.name.as_bytes()).map(drop))
            }
            made => made,
        };
        match made {
            Err(Errno::EXIST) => bail!(is_taken(folder, path)),
            made => made?,
        }
    }
    for write in writes {
        if folder.read(&write.path)? != write.old {
            bail!(Error::conflict(format!("git changed {} just now", write.path.display())).hint("try again"));
        }
    }
    Ok(())
}
