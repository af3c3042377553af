//! A host folder as bytes, for `tar` to unpack in a branch.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coppice_runtime::{Id, OsText};
use walkdir::{DirEntry, WalkDir};

const MAX_BYTES: u64 = 256 << 20;

/// What is in a folder, or a file alone, with the names that they have inside. Byte code and git's files are left out.
pub fn entries(root: &Path) -> Result<Vec<(PathBuf, DirEntry)>> {
    let is_kept =
        |entry: &DirEntry| entry.depth() == 0 || entry.file_name() != ".git" && entry.file_name() != "__pycache__";
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().min_depth(root.is_dir().into());
    let (mut all, mut bytes) = (Vec::new(), 0);
    for entry in walk.into_iter().filter_entry(is_kept) {
        let entry = entry?;
        let name = if entry.depth() == 0 { Path::new(entry.file_name()) } else { entry.path().strip_prefix(root)? };
        bytes += entry.metadata()?.len();
        ensure!(bytes <= MAX_BYTES, "{} holds more than {} MiB", root.display(), MAX_BYTES >> 20);
        ensure!(
            entry.file_type().is_dir() || entry.file_type().is_file(),
            "{} is no file or folder",
            entry.path().display()
        );
        all.push((name.to_owned(), entry));
    }
    Ok(all)
}

pub fn header(mode: u32, size: usize) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_mode(mode & 0o777);
    header.set_size(size as u64);
    header
}

/// The same files give the same bytes.
pub fn pack(root: &Path) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, entry) in entries(root)? {
        let is_folder = entry.file_type().is_dir();
        let read = || std::fs::read(entry.path()).with_context(|| format!("cannot read {}", entry.path().display()));
        let bytes = if is_folder { Vec::new() } else { read()? };
        let mut header = header(entry.metadata()?.mode() | if is_folder { 0o700 } else { 0 }, bytes.len());
        header.set_entry_type(if is_folder { tar::EntryType::Directory } else { tar::EntryType::Regular });
        archive.append_data(&mut header, name, &bytes[..])?;
    }
    Ok(archive.into_inner()?)
}

pub fn digest(root: &OsText) -> Result<Id> {
    pack(root.path()).map(|bytes| Id::of(&bytes))
}

/// The command that unpacks its input here.
pub const UNPACK: &str = "tar --extract --file - --touch --no-same-owner";
