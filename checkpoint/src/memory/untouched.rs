//! Finds the segments of a large heap in which nothing has happened, at a fraction of the cost of a full scan.
//!
//! The kernel has a quick scan for the pages that aren't marked unwritten. It passes over a missing page table, and
//! doesn't tell whether a mapping is watched. So each segment's first page is also looked at in the full way.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;

use super::pages::{self, HUGE_PAGE, PAGES, PageIndex};
use crate::probes::KERNEL;
use crate::sys::{self, PAGE_IS_WATCHED, PAGE_IS_WRITTEN, Scan};

/// With fewer, the full scan is as quick.
const MIN_SEGMENTS: usize = 4;

/// The whole segments of one anonymous mapping whose pages are all there and unwritten, by address.
pub fn untouched_segments(pagemap: &File, mapping: Range<u64>, baseline: &PageIndex) -> io::Result<Vec<u64>> {
    let inside = baseline.range(mapping.clone()).filter(|(base, _)| **base + HUGE_PAGE <= mapping.end);
    let dense = Vec::from_iter(inside.filter(|(_, it)| it.segment.stored_pages() > PAGES / 2).map(|(base, _)| *base));
    let mut untouched = Vec::new();
    if dense.len() < MIN_SEGMENTS || !KERNEL.scans_quickly {
        return Ok(untouched);
    }
    for run in dense.chunk_by(|a, b| a + HUGE_PAGE == *b) {
        let mut touched = BTreeSet::new();
        sys::scan_unmarked(pagemap, run[0]..run[run.len() - 1] + HUGE_PAGE, |found| {
            pages::by_segment(&found, |base, _| _ = touched.insert(base))
        })?;
        let scan = Scan { with: PAGE_IS_WATCHED, without: PAGE_IS_WRITTEN, ..Scan::default() };
        for base in run.iter().filter(|base| !touched.contains(base)) {
            sys::scan_pages(pagemap, *base..base + sys::page_size(), scan, |_, _| untouched.push(*base))?;
        }
    }
    Ok(untouched)
}
