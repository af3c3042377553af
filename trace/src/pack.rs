//! Append-only files of objects. The index says how much of each is committed.

use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::{Error, Id, Result, codec};

const TAG: &[u8; 4] = b"CPpk";
const VERSION: u32 = 1;
const FLUSH_AT: usize = 1 << 20;
/// An id and two lengths.
pub(crate) const RECORD_HEAD: u64 = 40;

/// Where an object's bytes lie.
#[derive(Clone, Copy)]
pub(crate) struct Location {
    pub pack: u32,
    pub offset: u64,
    pub stored: u32,
    /// Larger than `stored` when the bytes are compressed.
    pub size: u32,
}

impl Location {
    pub fn record(&self) -> Range<u64> {
        self.offset - RECORD_HEAD..self.offset + u64::from(self.stored)
    }

    pub fn record_bytes(&self) -> u64 {
        RECORD_HEAD + u64::from(self.stored)
    }

    pub fn unpack(&self, id: Id, stored: Vec<u8>) -> Result<Vec<u8>> {
        let bytes = match self.stored == self.size {
            true => stored,
            false => zstd::bulk::decompress(&stored, self.size as usize).map_err(|_| Error::Damaged(id))?,
        };
        if Id::of(&bytes) == id { Ok(bytes) } else { Err(Error::Damaged(id)) }
    }
}

pub(crate) fn path_of(folder: &Path, number: u32) -> PathBuf {
    folder.join(format!("{number:08}.pack"))
}

pub(crate) fn open_for_reading(folder: &Path, number: u32) -> Result<File> {
    let path = path_of(folder, number);
    let open = || {
        let file = File::open(&path)?;
        let mut header = [[0; 4]; 2];
        file.read_exact_at(header.as_flattened_mut(), 0)?;
        if header[0] != *TAG {
            return Err(Error::malformed("pack", format!("{} doesn't start with its tag", path.display())));
        }
        codec::check_version("pack", u32::from_le_bytes(header[1]), VERSION)?;
        Ok(file)
    };
    open().map_err(|error| error.at(&path))
}

/// The end of a pack, which one writer at a time adds to.
pub(crate) struct Tail {
    pub number: u32,
    path: PathBuf,
    file: File,
    committed: u64,
    flushed: u64,
    buffer: Vec<u8>,
}

impl Tail {
    /// Opens or creates a pack, and cuts off what a crash left beyond `committed`.
    pub fn open(folder: &Path, number: u32, committed: u64) -> Result<Self> {
        let path = path_of(folder, number);
        let open = || -> Result<File> {
            let file =
                OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path)?;
            if file.metadata()?.len() > committed {
                file.set_len(committed)?;
            }
            File::open(folder)?.sync_all()?;
            Ok(file)
        };
        let file = open().map_err(|error| error.at(&path))?;
        Ok(Self { number, path, file, committed, flushed: committed, buffer: Vec::new() })
    }

    pub fn length(&self) -> u64 {
        self.flushed + self.buffer.len() as u64
    }

    pub fn append(&mut self, id: Id, stored: &[u8], size: usize) -> Result<Location> {
        let size = u32::try_from(size).map_err(|_| Error::malformed("object", "it is larger than 4 GiB"))?;
        if self.length() == 0 {
            self.buffer.extend([*TAG, VERSION.to_le_bytes()].as_flattened());
        }
        self.buffer.extend(id.0);
        self.buffer.extend([(stored.len() as u32).to_le_bytes(), size.to_le_bytes()].as_flattened());
        let location = Location { pack: self.number, offset: self.length(), stored: stored.len() as u32, size };
        self.buffer.extend_from_slice(stored);
        if self.buffer.len() >= FLUSH_AT {
            self.flush()?;
        }
        Ok(location)
    }

    /// Reads back what was appended but isn't committed yet.
    pub fn read(&self, location: Location) -> Result<Vec<u8>> {
        let mut bytes = vec![0; location.stored as usize];
        match location.offset.checked_sub(self.flushed) {
            Some(start) => bytes.copy_from_slice(&self.buffer[start as usize..][..location.stored as usize]),
            None => self.file.read_exact_at(&mut bytes, location.offset)?,
        }
        Ok(bytes)
    }

    fn flush(&mut self) -> Result<()> {
        self.file.write_all_at(&self.buffer, self.flushed).map_err(|error| Error::from(error).at(&self.path))?;
        self.flushed = self.length();
        self.buffer.clear();
        Ok(())
    }

    pub fn sync(&mut self) -> Result<()> {
        self.flush()?;
        self.file.sync_data().map_err(|error| Error::from(error).at(&self.path))
    }

    pub fn mark_committed(&mut self) {
        self.committed = self.flushed;
    }

    /// Gives back the space of everything uncommitted.
    pub fn abandon(&mut self) -> Result<()> {
        if self.length() != self.committed {
            self.buffer.clear();
            self.flushed = self.committed;
            self.file.set_len(self.committed)?;
        }
        Ok(())
    }
}
