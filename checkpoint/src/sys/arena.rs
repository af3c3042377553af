use std::io;
use std::ops::Range;

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use crate::arch::{self, PAGE};

/// Anonymous memory at a chosen address, to which Rust holds no references. Its first page is the runner.
pub struct Arena(Range<u64>);

impl Arena {
    pub fn map(range: Range<u64>) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED_NOREPLACE;
        let length = (range.end - range.start) as usize;
        // SAFETY: `FIXED_NOREPLACE` fails rather than touch an existing mapping.
        unsafe { mm::mmap_anonymous(range.start as _, length, ProtFlags::READ | ProtFlags::WRITE, flags) }?;
        let arena = Self(range);
        // SAFETY: the first page was mapped above, and nothing refers to it.
        unsafe {
            std::ptr::copy_nonoverlapping(arch::code().as_ptr(), arena.0.start as _, arch::CODE_BYTES);
            mm::mprotect(arena.0.start as _, PAGE as usize, MprotectFlags::READ | MprotectFlags::EXEC)?;
        }
        Ok(arena)
    }

    pub fn range(&self) -> Range<u64> {
        self.0.clone()
    }

    pub fn writable(&self) -> Range<u64> {
        self.0.start + PAGE..self.0.end
    }

    fn check(&self, start: u64, end: u64) {
        assert!(self.0.start + PAGE <= start && start <= end && end <= self.0.end, "outside the arena");
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.check(address, address + bytes.len() as u64);
        // SAFETY: the range is inside the writable part, which nothing refers to.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), address as _, bytes.len()) }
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
        // SAFETY: `map` made this range, and nothing refers to it.
        let _ = unsafe { mm::munmap(self.0.start as _, (self.0.end - self.0.start) as usize) };
    }
}
