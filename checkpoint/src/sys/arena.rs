use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use super::page_size;
use crate::arch;
use crate::memory::pages::HUGE_PAGE;

/// Addresses kept at a chosen place, to which Rust holds no references. The first page is the runner.
pub struct Arena(Range<u64>);

impl Arena {
    pub fn reserve(range: Range<u64>) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        let length = (range.end - range.start) as usize;
        // SAFETY: `FIXED_NOREPLACE` fails rather than touch an existing mapping.
        unsafe { mm::mmap_anonymous(range.start as _, length, ProtFlags::empty(), flags) }?;
        let arena = Self(range);
        // SAFETY: the first page was mapped above, and nothing refers to it.
        unsafe {
            mm::mprotect(arena.0.start as _, page_size() as usize, MprotectFlags::READ | MprotectFlags::WRITE)?;
            std::ptr::copy_nonoverlapping(arch::code().as_ptr(), arena.0.start as _, arch::CODE_BYTES);
            mm::mprotect(arena.0.start as _, page_size() as usize, MprotectFlags::READ | MprotectFlags::EXEC)?;
        }
        Ok(arena)
    }

    pub fn range(&self) -> Range<u64> {
        self.0.clone()
    }

    fn check(&self, start: u64, end: u64) {
        assert!(self.0.start + page_size() <= start && start <= end && end <= self.0.end, "outside the arena");
    }

    fn replace(
        &self,
        range: Range<u64>,
        protection: ProtFlags,
        file: Option<(&OwnedFd, u64)>,
        also: MapFlags,
    ) -> io::Result<()> {
        self.check(range.start, range.end);
        let (start, length) = (range.start as _, (range.end - range.start) as usize);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | also;
        // SAFETY: the range is inside the arena, whose contents no Rust value depends on.
        let mapped = unsafe {
            match file {
                Some((file, offset)) => mm::mmap(start, length, protection, flags, file, offset),
                None => mm::mmap_anonymous(start, length, protection, flags),
            }
        };
        Ok(mapped.map(drop)?)
    }

    /// Replaces what is in `range` with writable zeros, of which the first become `bytes`.
    pub fn map(&self, range: Range<u64>, bytes: &[u8]) -> io::Result<()> {
        assert!(bytes.len() as u64 <= range.end - range.start, "more bytes than room");
        self.map_zeros(range.clone(), false)?;
        // SAFETY: that many bytes were just mapped for writing, and nothing refers to them.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), range.start as _, bytes.len()) };
        Ok(())
    }

    /// Without `is_reserved` the mapping is one of `MAP_NORESERVE`.
    pub fn map_zeros(&self, range: Range<u64>, is_reserved: bool) -> io::Result<()> {
        let flags = if is_reserved { MapFlags::empty() } else { MapFlags::NORESERVE };
        self.replace(range, ProtFlags::READ | ProtFlags::WRITE, None, flags)
    }

    /// Puts writable zeros on huge pages. Unlike advice, this leaves no flag on the mapping.
    pub fn make_huge(&self, range: Range<u64>) -> io::Result<()> {
        // The kernel collapses only where there is a page already.
        for block in range.clone().step_by(HUGE_PAGE as usize) {
            self.advise(block..block + page_size(), Advice::LinuxPopulateWrite)?;
        }
        // SAFETY: the range was checked above, and this changes none of its bytes.
        super::checked(unsafe {
            libc::madvise(range.start as _, (range.end - range.start) as usize, libc::MADV_COLLAPSE)
        })
        .map(drop)
    }

    /// Moves the ring of a context to this address.
    pub fn take_in(&self, context: super::AioContext, to: u64) -> io::Result<()> {
        let (from, length) = (context.range().start, context.range().end - context.range().start);
        self.check(to, to + length);
        let flags = mm::MremapFlags::MAYMOVE;
        // SAFETY: the context that referred to the ring is given up, and the target is inside the arena.
        Ok(unsafe { mm::mremap_fixed(from as _, length as usize, length as usize, flags, to as _) }.map(drop)?)
    }

    /// Replaces what is in `range` with a private, writable view of a file.
    pub fn map_file(&self, range: Range<u64>, file: &OwnedFd, offset: u64) -> io::Result<()> {
        self.replace(range, ProtFlags::READ | ProtFlags::WRITE, Some((file, offset)), MapFlags::empty())
    }

    pub fn clear(&self, range: Range<u64>) -> io::Result<()> {
        self.replace(range, ProtFlags::empty(), None, MapFlags::NORESERVE)
    }

    pub fn advise(&self, range: Range<u64>, advice: Advice) -> io::Result<()> {
        self.check(range.start, range.end);
        // SAFETY: the range is inside the arena, whose contents no Rust value depends on.
        Ok(unsafe { mm::madvise(range.start as _, (range.end - range.start) as usize, advice) }?)
    }

    /// Hands this process over to calls that were written into the arena.
    pub fn run(&self, calls: u64, on_failure: u64) -> ! {
        self.check(calls.min(on_failure), calls.max(on_failure));
        // SAFETY: the first page holds the runner, and no Rust code runs afterwards.
        unsafe { arch::enter(self.0.start, calls, on_failure) }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        // SAFETY: `reserve` made this range, and nothing refers to it.
        let _ = unsafe { mm::munmap(self.0.start as _, (self.0.end - self.0.start) as usize) };
    }
}
