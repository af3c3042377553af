use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT, checked, ioctl};

pub const PAGE_IS_WATCHED: u64 = 1;
pub const PAGE_IS_WRITTEN: u64 = 2;
pub const PAGE_IS_FILE: u64 = 4;
const PAGE_IS_PRESENT: u64 = 8;
pub const PAGE_IS_SWAPPED: u64 = 16;
pub const PAGE_IS_GUARD: u64 = 256;

/// The kernel's, which is 4, 16 or 64 KiB.
pub fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// Which pages `PAGEMAP_SCAN` reports, of those that are present or swapped out.
#[derive(Clone, Copy, Default)]
pub struct Scan {
    pub with: u64,
    pub without: u64,
    pub report: u64,
    /// Also marks them unwritten.
    pub protect: bool,
}

/// Calls `found` with each run of matching pages and the categories that were asked for.
pub fn scan_pages(pagemap: &File, range: Range<u64>, scan: Scan, found: impl FnMut(Range<u64>, u64)) -> io::Result<()> {
    scan_among(pagemap, range, (scan, PAGE_IS_PRESENT | PAGE_IS_SWAPPED), found)
}

/// Calls `found` with each run of entries in a page table that aren't marked unwritten. The kernel has a quick loop for just
/// this question.
pub fn scan_unmarked(pagemap: &File, range: Range<u64>, mut found: impl FnMut(Range<u64>)) -> io::Result<()> {
    let scan = Scan { with: PAGE_IS_WRITTEN, report: PAGE_IS_WRITTEN, ..Scan::default() };
    scan_among(pagemap, range, (scan, 0), |run, _| found(run))
}

/// Whether [`scan_unmarked`] finds a page that was dropped, and not its unwritten neighbours. The userfaultfd is a new one.
pub fn finds_dropped_pages(userfaultfd: &OwnedFd) -> io::Result<bool> {
    let page = page_size();
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::POPULATE);
    // SAFETY: the kernel picks a free address.
    let start = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), 3 * page as usize, access, flags) }? as u64;
    let (all, middle, mut found) = (start..start + 3 * page, start + page..start + 2 * page, Vec::new());
    let mut look = || {
        enable_write_watching(userfaultfd).and_then(|()| watch_writes(userfaultfd, &all))?;
        mark_unwritten(userfaultfd, &all)?;
        // SAFETY: this is a page that was mapped above, to which nothing refers.
        unsafe { mm::madvise(middle.start as _, page as usize, mm::Advice::LinuxDontNeed) }?;
        scan_unmarked(&File::open("/proc/self/pagemap")?, all.clone(), |run| found.push(run))
    };
    let looked = look();
    // SAFETY: likewise.
    unsafe { mm::munmap(start as _, 3 * page as usize) }?;
    looked.map(|()| found == [middle])
}

/// A page must also have one of the categories `any_of`, if there are any.
fn scan_among(
    pagemap: &File,
    range: Range<u64>,
    (scan, any_of): (Scan, u64),
    mut found: impl FnMut(Range<u64>, u64),
) -> io::Result<()> {
    const PAGEMAP_SCAN: libc::c_ulong = 0xc060_6610;
    let mut runs = [[0u64; 3]; 256];
    let mut start = range.start;
    while start < range.end {
        // The kernel's `pm_scan_arg`; it writes where it stopped to the fifth word.
        let mut request: [u64; 12] = [
            size_of::<[u64; 12]>() as u64,
            scan.protect.into(),
            start,
            range.end,
            0,
            runs.as_mut_ptr() as u64,
            (runs.len() as u64).min((range.end - start).div_ceil(page_size())),
            0,
            scan.without,
            scan.with | scan.without,
            any_of,
            scan.report,
        ];
        // SAFETY: `request` has the kernel's layout, and names a buffer with its true length.
        let count = checked(unsafe { libc::ioctl(pagemap.as_raw_fd(), PAGEMAP_SCAN, &raw mut request) })?;
        runs[..count as usize].iter().for_each(|&[start, end, categories]| found(start..end, categories));
        start = request[4];
    }
    Ok(())
}

/// Gives `look` the address of a mapping of the file's first page, which can't be accessed.
pub fn while_mapped<T>(file: &OwnedFd, look: impl FnOnce(u64) -> T) -> io::Result<T> {
    // SAFETY: the kernel picks a free address.
    let start = unsafe { mm::mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::PRIVATE, file, 0) }?;
    let seen = look(start as u64);
    // SAFETY: this is the page that was mapped above, to which nothing refers.
    unsafe { mm::munmap(start, 1) }?;
    Ok(seen)
}

/// Sets up a new userfaultfd so that the kernel notes writes by itself, and never blocks the writer.
pub fn enable_write_watching(userfaultfd: &OwnedFd) -> io::Result<()> {
    const API: u64 = 0xaa;
    const WP_UNPOPULATED: u64 = 1 << 13;
    const WP_ASYNC: u64 = 1 << 15;
    // A kernel that was built without the feature may leave it out of its answer, and not fail.
    let [_, features, _] = ioctl(userfaultfd, UFFDIO_API, [API, WP_UNPOPULATED | WP_ASYNC, 0])?;
    if features & WP_ASYNC == 0 { Err(io::ErrorKind::Unsupported.into()) } else { Ok(()) }
}

/// Unlike a scan, this also marks the pages that aren't mapped in yet.
pub fn mark_unwritten(userfaultfd: &OwnedFd, range: &Range<u64>) -> io::Result<()> {
    const MODE_WP: u64 = 1;
    ioctl(userfaultfd, UFFDIO_WRITEPROTECT, [range.start, range.end - range.start, MODE_WP]).map(drop)
}

pub fn watch_writes(userfaultfd: &OwnedFd, range: &Range<u64>) -> io::Result<()> {
    const MODE_WP: u64 = 2;
    ioctl(userfaultfd, UFFDIO_REGISTER, [range.start, range.end - range.start, MODE_WP, 0]).map(drop)
}
