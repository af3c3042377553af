//! The layers that are made with a sandbox's namespaces: the mask over the host's folders, which has a whiteout for each secret
//! and a folder for each mount, and the skeleton under the steps, which has the mount points in private folders.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_trace::{OsText, disk};
use rustix::fs::{CWD, FileType, Mode};

use crate::layout::{Area, Layout};
use crate::mounts::relative;
use crate::namespaces::Folders;

/// A folder in which entries are made at the host's paths.
struct Mirror {
    root: PathBuf,
    /// Those that are to look like the host's.
    made: Vec<PathBuf>,
}

impl Mirror {
    fn place(&self, path: &Path) -> PathBuf {
        self.root.join(relative(path)).components().collect()
    }

    /// Makes a folder and its parents.
    fn folder(&mut self, path: &Path) -> Result<()> {
        if !self.made.iter().rev().any(|known| known == path) && !self.place(path).is_dir() {
            path.parent().map_or(Ok(()), |parent| self.folder(parent))?;
            fs::create_dir(self.place(path))?;
            self.made.push(path.to_owned());
        }
        Ok(())
    }

    /// Makes an entry that is empty and can't be opened, unless there is one. A device is a whiteout.
    fn blank(&mut self, path: &Path, kind: FileType) -> Result<()> {
        path.parent().map_or(Ok(()), |parent| self.folder(parent))?;
        let made = match kind {
            FileType::Directory => rustix::fs::mkdir(self.place(path), Mode::empty()),
            kind => rustix::fs::mknodat(CWD, self.place(path), kind, Mode::empty(), 0),
        };
        Ok(made.or_else(|errno| if errno == rustix::io::Errno::EXIST { Ok(()) } else { Err(errno) })?)
    }

    fn copy(&mut self, path: &Path) -> Result<()> {
        let (Ok(metadata), Err(_)) = (path.symlink_metadata(), self.place(path).symlink_metadata()) else {
            return Ok(());
        };
        self.folder(if metadata.is_dir() { path } else { path.parent().unwrap_or(path) })?;
        if metadata.is_symlink() {
            symlink(fs::read_link(path)?, self.place(path))?;
        } else if metadata.is_file() && is_readable(path) && fs::copy(path, self.place(path)).is_ok() {
            self.made.push(path.to_owned());
        }
        Ok(())
    }

    fn write(&mut self, path: &Path, text: &str) -> Result<()> {
        path.parent().map_or(Ok(()), |parent| self.folder(parent))?;
        Ok(fs::write(self.place(path), text)?)
    }

    fn finish(self) -> Result<()> {
        for path in &self.made {
            if let Ok(stat) = rustix::fs::stat(path) {
                disk::write_meta_at(CWD, self.place(path).as_os_str(), &disk::basic_meta(&stat), true)?;
            }
        }
        Ok(())
    }
}

fn is_readable(path: &Path) -> bool {
    let stat = rustix::fs::lstat(path);
    stat.and_then(|stat| disk::check_access(CWD, path.as_os_str(), &stat, rustix::fs::Access::READ_OK)).is_ok()
}

pub fn build(layout: &Layout, folders: &Folders) -> Result<()> {
    let mut mask = Mirror { root: folders.mask("/".as_ref()), made: Vec::new() };
    for (path, area) in &layout.areas {
        let is_a_file = matches!(area, Area::Host(_)) && path.path().is_file();
        if *area != Area::Hidden && !is_a_file {
            mask.folder(path.path())?;
        }
    }
    layout.volumes.iter().try_for_each(|volume| mask.folder(volume.path.path()))?;
    for path in layout.masked.iter().map(OsText::path) {
        let Some(parent) = path.parent().filter(|parent| layout.shows_host(parent)) else { continue };
        if layout.area_of(path) == (path, Area::Hidden) {
            mask.blank(path, if path.is_dir() { FileType::Directory } else { FileType::RegularFile })?;
        } else if !layout.has_mount_within(path) && parent.is_dir() {
            mask.blank(path, FileType::CharacterDevice)?;
        }
    }
    layout.replaced.iter().try_for_each(|(path, text)| mask.write(path, text))?;
    layout.copied.iter().try_for_each(|path| mask.copy(path))?;
    layout.bound.iter().try_for_each(|path| mask.blank(path.path(), FileType::RegularFile))?;
    mask.finish()
}

pub fn build_skeleton(layout: &Layout, folders: &Folders) -> Result<()> {
    let mut skeleton = Mirror { root: folders.skeleton(), made: Vec::new() };
    for path in layout.skeleton.iter().map(OsText::path) {
        if path.is_file() { skeleton.blank(path, FileType::RegularFile) } else { skeleton.folder(path) }?;
    }
    skeleton.finish()
}
