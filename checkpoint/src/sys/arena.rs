use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use crate::arch::{self, PAGE};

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
            mm::mprotect(arena.0.start as _, PAGE as usize, MprotectFlags::READ | MprotectFlags::WRITE)?;
            std::ptr::copy_nonoverlapping(arch::code().as_ptr(), arena.0.start as _, arch::CODE_BYTES);
            mm::mprotect(arena.0.start as _, PAGE as usize, MprotectFlags::READ | MprotectFlags::EXEC)?;
        }
        Ok(arena)
    }

    pub fn range(&self) -> Range<u64> {
        self.0.clone()
    }

    fn check(&self, start: u64, end: u64) {
        assert!(self.0.start + PAGE <= start && start <= end && end <= self.0.end, "outside the arena");
    }

    fn replace(&self, range: Range<u64>, protection: ProtFlags, file: Option<(&OwnedFd, u64)>) -> io::Result<()> {
        self.check(range.start, range.end);
        let (start, length) = (range.start as _, (range.end - range.start) as usize);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the range is inside the arena, whose contents no Rust value depends on.
        let mapped = unsafe {
            match file {
                Some((file, offset)) => mm::mmap(start, length, protection, flags, file, offset),
                None => mm::mmap_anonymous(start, length, protection, flags | MapFlags::NORESERVE),
            }
        };
        Ok(mapped.map(drop)?)
    }

    /// Replaces what is in `range` with writable zeros, of which the first become `bytes`.
    pub fn map(&self, range: Range<u64>, bytes: &[u8]) -> io::Result<()> {
        assert!(bytes.len() as u64 <= range.end - range.start, "more bytes than room");
        self.replace(range.clone(), ProtFlags::READ | ProtFlags::WRITE, None)?;
        // SAFETY: that many bytes were just mapped for writing, and nothing refers to them.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), range.start as _, bytes.len()) };
        Ok(())
    }

    /// Replaces what is in `range` with a private, writable view of a file.
    pub fn map_file(&self, range: Range<u64>, file: &OwnedFd, offset: u64) -> io::Result<()> {
        self.replace(range, ProtFlags::READ | ProtFlags::WRITE, Some((file, offset)))
    }

    pub fn clear(&self, range: Range<u64>) -> io::Result<()> {
        self.replace(range, ProtFlags::empty(), None)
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
