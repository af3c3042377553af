//! The entries of git's index, as gitformat-index(5) has them. Only their `stat` fields are ever changed here, in place.

use std::path::Path;

use anyhow::Result;
use ring::digest;

use super::Files;

const HEADER: usize = 12;
/// The fields from `ctime` to the size, of four bytes each.
const STAT_FIELDS: usize = 10;
const IS_EXTENDED: u16 = 0x4000;

/// The places of some of those fields. Each time has its nanoseconds in the next.
pub const CTIME: usize = 0;
pub const MTIME: usize = 2;
pub const INODE: usize = 5;
pub const UID: usize = 7;
pub const GID: usize = 8;
pub const SIZE: usize = 9;

#[derive(Clone, Copy, PartialEq)]
pub enum Hash {
    Sha1,
    Sha256,
}

impl Hash {
    /// The hash that a repository's settings name. `repository` is the git folder that has its objects.
    pub fn of(files: &dyn Files, repository: &Path) -> Result<Self> {
        let settings = files.read(&repository.join("config"))?.unwrap_or_default();
        let text = String::from_utf8_lossy(&settings).to_lowercase();
        let is_named = |line: &str| line.trim_start().starts_with("objectformat") && line.contains("sha256");
        Ok(if text.lines().any(is_named) { Self::Sha256 } else { Self::Sha1 })
    }

    pub fn algorithm(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => &digest::SHA256,
        }
    }

    pub fn bytes(self) -> usize {
        self.algorithm().output_len()
    }
}

pub struct Entry {
    /// Empty in a split index, where it replaces an entry of the shared one.
    pub path: Vec<u8>,
    offset: usize,
}

impl Entry {
    pub fn get(&self, index: &[u8], field: usize) -> u32 {
        u32::from_be_bytes(std::array::from_fn(|byte| index[self.offset + 4 * field + byte]))
    }

    pub fn set(&self, index: &mut [u8], field: usize, value: u32) {
        index[self.offset + 4 * field..][..4].copy_from_slice(&value.to_be_bytes());
    }
}

/// `None` unless it is an index of a known version.
pub fn entries(index: &[u8], hash: Hash) -> Option<Vec<Entry>> {
    let number = |at: usize| Some(u32::from_be_bytes(*index.get(at..)?.first_chunk()?));
    let version = number(4).filter(|version| index.starts_with(b"DIRC") && (2..=4).contains(version))?;
    let (mut entries, mut offset) = (Vec::<Entry>::new(), HEADER);
    for _ in 0..number(8)? {
        let mut at = offset + 4 * STAT_FIELDS + hash.bytes();
        let flags = u16::from_be_bytes(*index.get(at..)?.first_chunk()?);
        at += if flags & IS_EXTENDED == 0 { 2 } else { 4 };
        let mut path = Vec::new();
        if version == 4 {
            let last = entries.last().map_or(&[][..], |entry| &entry.path);
            let kept = last.len().checked_sub(varint(index, &mut at)?)?;
            path.extend(last.get(..kept).filter(|start| start.len() < libc::PATH_MAX as usize)?);
        }
        let length = memchr::memchr(0, index.get(at..)?)?;
        path.extend(&index[at..][..length]);
        entries.push(Entry { path, offset });
        at += length + 1;
        offset = if version == 4 { at } else { offset + (at - offset).next_multiple_of(8) };
    }
    (offset + hash.bytes() <= index.len()).then_some(entries)
}

fn varint(bytes: &[u8], at: &mut usize) -> Option<usize> {
    let mut value = 0usize;
    loop {
        let byte = *bytes.get(*at)?;
        *at += 1;
        value = value.checked_mul(128)? | usize::from(byte & 127);
        if byte < 128 {
            return Some(value);
        }
        value = value.checked_add(1)?;
    }
}

/// Writes the checksum anew, unless git left that out.
pub fn seal(index: &mut [u8], hash: Hash) {
    let (body, checksum) = index.split_at_mut(index.len() - hash.bytes());
    if checksum.iter().any(|byte| *byte != 0) {
        checksum.copy_from_slice(digest::digest(hash.algorithm(), body).as_ref());
    }
}

/// Git rereads each file that is as new as the index, which it could not tell from a later copy of that. A size of 0
/// has it reread them anyway.
pub fn smudge_racy_entries(index: &mut [u8], hash: Hash, written: i64) {
    for entry in entries(index, hash).unwrap_or_default() {
        if i64::from(entry.get(index, MTIME)) >= written {
            entry.set(index, SIZE, 0);
        }
    }
}

/// Whether an entry of a git folder is its index, or the shared part of that.
pub fn is_index(name: &coppice_trace::OsText) -> bool {
    name.bytes() == b"index" || name.bytes().starts_with(b"sharedindex.")
}
