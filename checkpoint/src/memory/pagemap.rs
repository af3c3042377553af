//! Finds a process's own pages where the kernel has no `PAGEMAP_SCAN`, from the eight bytes that `pagemap` has for
//! every page of an address space.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::sys::page_size;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const OF_A_FILE: u64 = 1 << 61;
const ENTRIES_AT_ONCE: u64 = 32 << 10;

/// Fills `entries` with those of the pages from `address` onwards.
pub fn read(pagemap: &File, address: u64, entries: &mut [u64]) -> io::Result<()> {
    pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), address / page_size() * size_of::<u64>() as u64)
}

pub fn is_own(entry: u64) -> bool {
    entry & (PRESENT | SWAPPED) != 0 && entry & OF_A_FILE == 0
}

/// Calls `found` with each run of own pages.
pub fn own_pages(pagemap: &File, range: Range<u64>, mut found: impl FnMut(Range<u64>)) -> io::Result<()> {
    let mut entries = Vec::new();
    for first in range.clone().step_by((ENTRIES_AT_ONCE * page_size()) as usize) {
        entries.resize(ENTRIES_AT_ONCE.min((range.end - first) / page_size()) as usize, 0);
        read(pagemap, first, &mut entries)?;
        let mut start = first;
        for run in entries.chunk_by(|a, b| is_own(*a) == is_own(*b)) {
            let end = start + run.len() as u64 * page_size();
            if is_own(run[0]) {
                found(start..end);
            }
            start = end;
        }
    }
    Ok(())
}
