//! Renames folders of the lower layers, which overlayfs refuses with `EXDEV` unless root mounted it.
//!
//! Such a folder is first replaced by one in the upper layer, into which all of its files are moved. The rename
//! itself is left to the kernel, so the caller's own rights and Landlock rules decide it.

use std::ffi::OsString;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_trace::{IdMap, LogFailure, MAX_DEPTH, disk};
use rustix::fs::{Access, AtFlags, CWD, RenameFlags, StatxFlags};
use rustix::io::Errno;

use super::caller::{MediatorContext, Route};
use super::links::{self, Links, TEMPORARY};
use super::listings::Listings;
use super::uppers::{Layer, Uppers};
use super::{Caller, Reason, Reply};
use crate::Layout;
use crate::arch;

const COPYING_THREADS: usize = 4;
/// Fewer files aren't worth a thread.
const MIN_SHARE: usize = 256;

/// One side of a rename.
struct Side {
    folder: OwnedFd,
    name: OsString,
}

impl Side {
    fn find(route: &Route) -> Result<Self> {
        let name = route.path.file_name().context("the path ends in no name")?;
        ensure!(!route.path.as_os_str().as_encoded_bytes().ends_with(b"/."), "the path ends in no name");
        let parent = route.path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Ok(Self { folder: route.open(parent, true)?, name: name.to_owned() })
    }

    fn exists(&self) -> bool {
        rustix::fs::statat(&self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW).is_ok()
    }

    fn is_writable(&self) -> bool {
        rustix::fs::accessat(&self.folder, ".", Access::WRITE_OK, AtFlags::EACCESS).is_ok()
    }

    fn mount(&self) -> Result<u64> {
        Ok(rustix::fs::statx(&self.folder, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?.stx_mnt_id)
    }
}

pub fn answer(
    caller: &Caller,
    layout: &Layout,
    links: &mut Links,
    uppers: &Uppers,
    listings: &Listings,
) -> Result<Reply> {
    let places =
        if caller.number() == arch::SYS_rename { [(None, 0), (None, 1)] } else { [(Some(0), 1), (Some(2), 3)] };
    let flags = if caller.number() == libc::SYS_renameat2 { caller.call.data.args[4] as u32 } else { 0 };
    let flags = RenameFlags::from_bits_retain(flags);
    let moving = if flags.contains(RenameFlags::EXCHANGE) { 2 } else { 1 };

    let mut folders = Vec::new();
    for (side, (folder, path)) in places.into_iter().enumerate() {
        let file = match caller.route(folder, Some(path))?.into_file(false) {
            Err(_) if side >= moving => continue,
            file => file?,
        };
        match rustix::fs::fstat(&file)? {
            stat if disk::file_type(&stat).is_dir() => {
                folders.extend((side < moving).then(|| caller.context.path_of(&file)).transpose()?)
            }
            stat if stat.st_nlink > 1 => links.join(&caller.context.path_of(&file)?),
            _ => {}
        }
    }
    if folders.is_empty() {
        return Ok(Reply::GoOn);
    }
    // The folders above a protected path are pinned, as the kernel pins a lower one.
    let holds_a_volume =
        |folder: &Path| layout.volume_mounts.iter().any(|mount| mount.target.path().starts_with(folder));
    if folders.iter().any(|folder| layout.has_mount_within(folder) || holds_a_volume(folder)) {
        return Ok(Reply::Done(Err(Errno::XDEV)));
    }
    let mut lower = Vec::new();
    for folder in folders {
        if matches!(uppers.layer_of(&folder)?, Some(Layer::Lower | Layer::CopiedUp)) {
            lower.push(folder);
        }
    }
    let folders = lower;
    if folders.is_empty() {
        return Ok(Reply::GoOn);
    }

    // Nothing is copied for a rename that is sure to fail.
    let [from, to] = places.map(|(folder, path)| caller.route(folder, Some(path)));
    let (from, to) = (from?, to?);
    let may_succeed = || {
        let (from, to) = (Side::find(&from)?, Side::find(&to)?);
        let is_in_the_way = flags.contains(RenameFlags::NOREPLACE) && to.exists();
        anyhow::Ok(from.mount()? == to.mount()? && from.is_writable() && to.is_writable() && !is_in_the_way)
    };
    if !caller.with_its_rights(&caller.status()?, may_succeed)?? {
        return Ok(Reply::GoOn);
    }
    let stored = Vec::from_iter(folders.iter().map(|folder| layout.stored_path(folder)));
    let is_there = |target: &Path| stored.iter().any(|folder| layout.stored_path(target).starts_with(folder));
    if caller.context.has_seen_chroot.get() && super::is_held(|link, target| link.ends_with("root") && is_there(target))
    {
        return Ok(Reply::GoOn);
    }
    if listings.folders().any(|folder| caller.context.path_of(folder).is_ok_and(|path| is_there(&path))) {
        return Ok(Reply::GoOn);
    }
    // A process that works in a folder there, or has one open, must be moved to the new one.
    let is_held = super::is_held(|link, target| is_there(target) && link.is_dir()) || super::has_hidden_descriptors();
    // Its holders are found by their paths, which differ between services.
    if is_held && folders.iter().any(|folder| layout.in_shared_volume(folder).is_some()) {
        return Ok(Reply::GoOn);
    }
    let ids = caller.context.ids;
    for folder in &folders {
        if let Err(error) =
            copy_files_up(folder, links).and_then(|()| if is_held { Ok(()) } else { replace(folder, ids) })
        {
            return Ok(Reply::Done(Err(error.downcast_ref().and_then(Errno::from_io_error).unwrap_or(Errno::XDEV))));
        }
    }
    Ok(match is_held {
        true => Reply::Refer(Reason::Renaming(HeldFolders { folders, root: fs::File::open("/")?.into(), ids })),
        false => Reply::GoOn,
    })
}

/// Folders that can be renamed once they are replaced.
pub struct HeldFolders {
    pub folders: Vec<PathBuf>,
    root: OwnedFd,
    ids: IdMap,
}

impl HeldFolders {
    pub fn replace(&self) -> Result<()> {
        let inside = || {
            MediatorContext::take_up(self.root.try_clone()?, self.ids)
                .and_then(|_| self.folders.iter().try_for_each(|folder| replace(folder, self.ids)))
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, inside)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}

/// Each with whether it is a folder.
fn entries(folder: &Path) -> std::io::Result<Vec<(PathBuf, bool)>> {
    fs::read_dir(folder)?.map(|entry| entry.and_then(|entry| Ok((entry.path(), entry.file_type()?.is_dir())))).collect()
}

fn add_files(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, "the folder is too deep");
    for (path, is_folder) in entries(folder)? {
        if is_folder { add_files(&path, depth + 1, files)? } else { files.push(path) }
    }
    Ok(())
}

/// Copies up every file under a folder. All that needs space happens here, where a failure leaves nothing to undo.
fn copy_files_up(folder: &Path, links: &mut Links) -> Result<()> {
    let mut files = Vec::new();
    add_files(folder, 0, &mut files)?;
    files.iter().for_each(|file| links.join(file));
    let copy = |files: &[PathBuf]| files.iter().try_for_each(|file| links::copy_up(file));
    // A new thread has this one's root and rights.
    std::thread::scope(|scope| {
        let mut shares = files.chunks(files.len().div_ceil(COPYING_THREADS).max(MIN_SHARE));
        let own = shares.next().unwrap_or_default();
        let spawn = |share| std::thread::Builder::new().spawn_scoped(scope, move || copy(share));
        let helpers = shares.map(spawn).collect::<std::io::Result<Vec<_>>>()?;
        copy(own)?;
        helpers.into_iter().try_for_each(|it| Ok(it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?))
    })
}

fn replace(folder: &Path, ids: IdMap) -> Result<()> {
    let temporary = folder.with_file_name(TEMPORARY);
    ensure!(temporary.symlink_metadata().is_err(), "{} is in the way", temporary.display());
    let replaced = move_contents(folder, &temporary, ids).and_then(|()| Ok(fs::rename(&temporary, folder)?));
    if replaced.is_err() && move_contents(&temporary, folder, ids).is_ok() {
        fs::remove_dir(&temporary).or_debug("remove a temporary folder");
    }
    replaced
}

fn move_contents(from: &Path, to: &Path, ids: IdMap) -> Result<()> {
    let old = disk::open_directory(CWD, from.as_os_str())?;
    let meta = disk::read_meta(&old, &rustix::fs::fstat(&old)?)?;
    fs::create_dir_all(to)?;
    let moved = move_entries(from, to, ids);
    // Also after a failure, or moving them back would give the old folder the metadata of a new one.
    disk::write_meta_for(ids, disk::open_directory(CWD, to.as_os_str())?, &ids.meta_inside(meta))?;
    moved
}

fn move_entries(from: &Path, to: &Path, ids: IdMap) -> Result<()> {
    for (path, is_folder) in entries(from)? {
        let target = to.join(path.file_name().unwrap_or_default());
        match fs::rename(&path, &target) {
            Err(_) if is_folder => {
                move_contents(&path, &target, ids)?;
                fs::remove_dir(&path)?;
            }
            moved => moved?,
        }
    }
    Ok(())
}
