//! Files that have no path: deleted ones, memfds and shared anonymous memory, which comes back as a memfd.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use coppice_trace::disk::path_to;
use coppice_trace::{Content, IdMap, LogFailure, Meta, OsText, Writer, codec, disk};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags, SeekFrom};
use serde::{Deserialize, Serialize};

use super::{deleted, named};
use crate::memory::shared::{Access, Key, SharedMemory};
use crate::memory::{Mapping, Maps, pagemap};
use crate::obstacle;
use crate::restore::RestoreHost;
use crate::sys::page_size;
use crate::sys::ptrace::Tracee;

/// Without a descriptor the only way in is through a mapping, and reading a hole that way fills it.
const MAX_MAPPED_ONLY: u64 = 4 << 30;
/// Memory that is read in place comes back with fewer holes, which matters less the larger it is.
const MIN_READ_IN_PLACE: u64 = 4 << 20;
/// The store keeps the holes of a larger file by itself.
const MAX_WITHOUT_HOLES: u64 = 256 << 10;
const PAGES_AT_ONCE: usize = 256;
const MAX_MEMFD_NAME: usize = 249;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nameless {
    pub name: OsText,
    pub content: Content,
    meta: Option<Meta>,
    seals: u32,
    /// Whether `name` is a path that it had.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub is_deleted: bool,
    /// The holes of a small file. Those of a larger one are part of its content.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    holes: Vec<Range<u64>>,
}

/// These would keep a restore from mapping the file as it was mapped, so they are added once it has.
const LATE_SEALS: SealFlags = SealFlags::FUTURE_WRITE.union(SealFlags::SEAL);

/// Whether the kernel's name for a nameless file is a path that it had, and not that of some shared memory.
pub fn was_a_path(name: &OsText) -> bool {
    name.bytes().starts_with(b"/") && !name.bytes().starts_with(b"/memfd:") && name.bytes() != b"/dev/zero (deleted)"
}

fn holes_of(file: &File, size: u64) -> Result<Vec<Range<u64>>> {
    let (mut holes, mut end) = (Vec::new(), 0);
    while end < size
        && let start = rustix::fs::seek(file, SeekFrom::Hole(end))?
        && start < size
    {
        end = rustix::fs::seek(file, SeekFrom::Data(start)).unwrap_or(size.next_multiple_of(page_size()));
        holes.push(start..end);
    }
    rustix::fs::seek(file, SeekFrom::Start(0))?;
    Ok(holes)
}

/// The ways to a nameless file's bytes.
pub struct Sources {
    key: Key,
    name: OsText,
    pub handle: Option<OwnedFd>,
    pub mappings: Vec<(i32, Mapping)>,
}

/// How a file was come by. `stat` and `maps` can each give an overlay's file another device.
#[derive(Clone, Copy)]
pub enum Way<'a> {
    Handle(&'a OwnedFd),
    Mapping(&'a Mapping),
}

impl Way<'_> {
    pub fn device(self) -> Result<u64> {
        match self {
            Self::Handle(handle) => Ok(rustix::fs::fstat(handle)?.st_dev),
            Self::Mapping(mapping) => Ok(mapping.device),
        }
    }

    pub fn is_on_device_of(self, other: Self) -> Result<bool> {
        match (self, other) {
            (Self::Handle(handle), Self::Mapping(mapping)) | (Self::Mapping(mapping), Self::Handle(handle)) => {
                let is_file = disk::file_type(&rustix::fs::fstat(handle)?).is_file();
                Ok(is_file && as_mapped(handle)?.device == mapping.device)
            }
            _ => Ok(self.device()? == other.device()?),
        }
    }
}

/// How `maps` shows a file.
pub fn as_mapped(handle: &OwnedFd) -> Result<Mapping> {
    crate::sys::while_mapped(&super::open(path_to(handle), OFlags::RDONLY)?, |address| {
        let maps = Maps::read(std::process::id() as i32)?;
        maps.0.into_iter().find(|mapping| mapping.range.contains(&address)).context("a mapping is missing")
    })?
}

impl Sources {
    pub fn way(&self) -> Option<Way<'_>> {
        self.handle.as_ref().map(Way::Handle).or(self.mappings.first().map(|(_, mapping)| Way::Mapping(mapping)))
    }

    pub fn new(key: Key) -> Self {
        let name = named::before_deletion(key.0.bytes()).unwrap_or(key.0.bytes());
        Self {
            name: OsText::from_bytes(name.strip_prefix(b"/memfd:").unwrap_or(name)),
            key,
            handle: None,
            mappings: Vec::new(),
        }
    }

    pub fn capture(self, writer: &mut Writer, ids: IdMap, shared: &mut SharedMemory) -> Result<Nameless> {
        let is_deleted = was_a_path(&self.key.0);
        let Some(handle) = &self.handle else {
            let content = self.store_mapped(writer, shared)?;
            return Ok(Nameless { is_deleted, ..Nameless::standing_in_for(&self.name, content) });
        };
        let file = File::from(super::open(path_to(handle), OFlags::RDONLY)?);
        let stat = rustix::fs::fstat(&file)?;
        let seals = rustix::fs::fcntl_get_seals(&file).unwrap_or(SealFlags::SEAL);
        let size = stat.st_size as u64;
        let holes = if size <= MAX_WITHOUT_HOLES { holes_of(&file, size)? } else { Vec::new() };
        let content = match shared.earlier(&self.key, Access::Descriptor(&stat)) {
            Some((content, Some([]))) => content,
            earlier => Content::store_file(writer, &file, size, earlier.map(|(content, _)| content))?,
        };
        shared.note_stored(self.key, Access::Descriptor(&stat), content);
        let meta = Some(ids.meta_inside(disk::read_meta(&file, &stat)?));
        Ok(Nameless { name: self.name, content, meta, seals: seals.bits(), is_deleted, holes })
    }

    /// Large memory is read in place if one mapping has all of it, and otherwise from a copy.
    fn store_mapped(&self, writer: &mut Writer, shared: &mut SharedMemory) -> Result<Content> {
        let end_of = |mapping: &Mapping| mapping.offset + (mapping.range.end - mapping.range.start);
        let size = self.mappings.iter().map(|(_, mapping)| end_of(mapping)).max().unwrap_or(0);
        let is_whole = |(_, mapping): &&(i32, Mapping)| {
            (mapping.is_shared, mapping.offset, end_of(mapping)) == (true, 0, size)
                && (MIN_READ_IN_PLACE..=MAX_MAPPED_ONLY).contains(&size)
        };
        if let Some((pid, mapping)) = self.mappings.iter().find(is_whole) {
            let read = |offset, bytes: &mut [u8]| Tracee(*pid).read_bytes(mapping.range.start + offset, bytes);
            let earlier =
                shared.earlier(&self.key, Access::None).and_then(|(content, written)| Some((content, written?)));
            match Content::store_memory(writer, size, &read, earlier) {
                // It is protected, or reaches beyond the end of its file.
                Err(coppice_trace::Error::Io(_)) => {}
                stored => {
                    return Ok(stored.inspect(|content| shared.note_stored(self.key.clone(), Access::None, *content))?);
                }
            }
        }
        let copy = self.assemble()?;
        Ok(Content::store_file(writer, &copy, copy.metadata()?.len(), None)?)
    }

    fn assemble(&self) -> Result<File> {
        let copy = File::from(rustix::fs::memfd_create("copy", MemfdFlags::CLOEXEC)?);
        let (mut size, mut whole) = (0, Vec::new());
        let (mut buffer, mut entries) = (vec![0; PAGES_AT_ONCE * page_size() as usize], [0u64; PAGES_AT_ONCE]);
        for (pid, mapping) in &self.mappings {
            let length = mapping.range.end - mapping.range.start;
            ensure!(length <= MAX_MAPPED_ONLY, obstacle::held("more than 4 GiB of shared memory in one mapping"));
            if whole.contains(&(mapping.offset, length)) {
                continue;
            }
            let (memory, pagemap) =
                (File::open(format!("/proc/{pid}/mem"))?, File::open(format!("/proc/{pid}/pagemap"))?);
            let (mut done, mut is_whole) = (0, true);
            while done < length {
                let (address, wanted) = (mapping.range.start + done, buffer.len().min((length - done) as usize));
                // Pages beyond the end of the file can't be read.
                let Ok(count @ 1..) = memory.read_at(&mut buffer[..wanted], address) else { break };
                pagemap::read(&pagemap, address, &mut entries[..count / page_size() as usize])?;
                for (page, entry) in buffer[..count].chunks(page_size() as usize).zip(entries) {
                    if !mapping.is_shared && pagemap::is_own(entry) {
                        is_whole = false;
                    } else if page.iter().any(|byte| *byte != 0) {
                        copy.write_all_at(page, mapping.offset + done)?;
                    }
                    done += page_size();
                }
                size = size.max(mapping.offset + done);
            }
            whole.extend(is_whole.then_some((mapping.offset, length)));
        }
        copy.set_len(size)?;
        Ok(copy)
    }
}

impl Nameless {
    pub fn standing_in_for(path: &OsText, content: Content) -> Self {
        Self {
            name: path.clone(),
            content,
            meta: None,
            seals: SealFlags::SEAL.bits(),
            is_deleted: false,
            holes: Vec::new(),
        }
    }

    pub fn late_seals(&self) -> Option<SealFlags> {
        Some(SealFlags::from_bits_retain(self.seals))
            .filter(|seals| seals.contains(SealFlags::FUTURE_WRITE))
            .map(|seals| seals & LATE_SEALS)
    }

    /// A new file in the same folder, if `O_TMPFILE` made this one. The kernel calls those `#` and a number.
    fn make_temporary(&self) -> Option<OwnedFd> {
        let path = Some(self.name.path()).filter(|path| path.is_absolute())?;
        path.file_name()?.to_str()?.strip_prefix('#')?.parse::<u64>().ok()?;
        rustix::fs::open(path.parent()?, OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR).ok()
    }

    pub fn restore(&self, outside: &mut impl RestoreHost) -> Result<OwnedFd> {
        let create = |folder: BorrowedFd, name: &OsStr| {
            let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            Ok(rustix::fs::openat(folder, name, flags, Mode::from_raw_mode(0o700))?)
        };
        let (file, is_memfd) = match self.meta.as_ref().and_then(|_| self.make_temporary()) {
            Some(file) => (file, false),
            None if self.is_deleted => (deleted::make_deleted(outside.shadow()?, self.name.path(), create)?, false),
            None => {
                let name = &self.name.bytes()[..self.name.len().min(MAX_MEMFD_NAME)];
                (rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?, true)
            }
        };
        outside.fill(&file, self.content)?;
        for hole in &self.holes {
            let punching = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(&file, punching, hole.start, hole.end.saturating_sub(hole.start))
                .or_debug("make a hole");
        }
        if let Some(meta) = &self.meta {
            disk::write_meta(&file, meta)?;
        }
        if !is_memfd {
            // While a file is open for writing it can't be run, nor leased.
            return super::open(path_to(&file), OFlags::PATH);
        }
        rustix::fs::fcntl_add_seals(
            &file,
            SealFlags::from_bits_retain(self.seals) - self.late_seals().unwrap_or(SealFlags::empty()),
        )?;
        Ok(file)
    }
}
