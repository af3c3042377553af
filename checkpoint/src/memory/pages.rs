//! Where the stored pages of each 2 MiB of an address space are.
//!
//! The pages that a step finds written become one blob. The others stay in the blobs of earlier steps, so a
//! step costs what was written and not what is resident.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use coppice_trace::codec::{Encoding, Format};
use coppice_trace::{Id, Objects, Writer};
use serde::{Deserialize, Serialize};

use crate::sys::page_size;

/// The unit in which memory is stored. A page of the kernel's may be several, which are then stored together.
pub const PAGE: u64 = coppice_trace::codec::PAGE as u64;
/// What a segment spans, and the least that a page table of the kernel's does.
pub const HUGE_PAGE: u64 = 2 << 20;
pub const PAGES: usize = (HUGE_PAGE / PAGE) as usize;
const PAGE_BYTES: usize = PAGE as usize;
/// Past either bound a segment is written afresh, which bounds what a restore reads and throws away.
const MAX_BLOBS: usize = 48;
const MAX_WASTED_PAGES: usize = PAGES;

/// A set of the pages of one segment.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct PageSet([u64; PAGES / 64]);

impl PageSet {
    pub fn insert(&mut self, pages: Range<usize>) {
        for word in pages.start / 64..pages.end.div_ceil(64) {
            let (low, high) = (pages.start.max(word * 64) - word * 64, pages.end.min(word * 64 + 64) - word * 64);
            self.0[word] |= (u64::MAX >> (64 - (high - low))) << low;
        }
    }

    pub fn contains(&self, page: usize) -> bool {
        self.0[page / 64] >> (page % 64) & 1 == 1
    }

    fn is_within(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).all(|(ours, theirs)| ours & !theirs == 0)
    }

    fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let start = (next..PAGES).find(|page| self.contains(*page))?;
            next = (start..PAGES).find(|page| !self.contains(*page)).unwrap_or(PAGES);
            Some(start..next)
        })
    }
}

/// What a scan found in one segment.
#[derive(Default)]
pub struct Findings {
    pub unchanged: PageSet,
    pub written: PageSet,
    /// Written pages with a file behind them, where a page of zeros is not the same as none.
    pub over_a_file: PageSet,
}

/// Calls `each` with the address of every segment that `range` touches, and its pages there.
pub fn by_segment(range: &Range<u64>, mut each: impl FnMut(u64, Range<usize>)) {
    for base in (range.start / HUGE_PAGE * HUGE_PAGE..range.end).step_by(HUGE_PAGE as usize) {
        each(base, within(base, range));
    }
}

/// The pages of the segment at `base` that lie in `range`.
pub fn within(base: u64, range: &Range<u64>) -> Range<usize> {
    let page = |address: u64| ((address.clamp(base, base + HUGE_PAGE) - base) / PAGE) as usize;
    page(range.start)..page(range.end)
}

pub fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Segment {
    /// Each blob with its length in pages.
    blobs: Vec<(Id, u16)>,
    pub extents: Vec<Extent>,
}

impl Format for Segment {
    const NAME: &'static str = "page table";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Binary(*b"CPpt");
}

/// The pages `first..first + count` of the segment are those from `at` onwards in the blob numbered `blob`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    pub first: u16,
    pub count: u16,
    pub blob: u16,
    pub at: u16,
}

impl Extent {
    pub fn addresses(&self, base: u64) -> Range<u64> {
        let start = base + u64::from(self.first) * PAGE;
        start..start + u64::from(self.count) * PAGE
    }
}

/// A stored segment, as it is kept from one step to the next.
#[derive(Clone)]
pub struct Stored {
    pub id: Id,
    pub segment: Arc<Segment>,
    covered: PageSet,
}

pub type PageIndex = BTreeMap<u64, Stored>;

/// For each page: its blob, that blob's length, and its place there.
type Table = Vec<Option<(Id, u16, u16)>>;

impl Segment {
    pub fn blobs(&self) -> impl Iterator<Item = Id> + use<'_> {
        self.blobs.iter().map(|(id, _)| *id)
    }

    pub fn stored_pages(&self) -> usize {
        self.extents.iter().map(|extent| usize::from(extent.count)).sum()
    }

    pub fn is_well_formed(&self) -> bool {
        self.extents.iter().all(|extent| {
            let end = |start: u16| usize::from(start) + usize::from(extent.count);
            let blob = self.blobs.get(usize::from(extent.blob));
            extent.count > 0 && end(extent.first) <= PAGES && blob.is_some_and(|blob| end(extent.at) <= blob.1.into())
        })
    }

    /// How many of its pages are in blobs that `other` uses too.
    pub fn pages_among(&self, other: &Self) -> usize {
        let is_shared = |extent: &&Extent| other.blobs.contains(&self.blobs[usize::from(extent.blob)]);
        self.extents.iter().filter(is_shared).map(|extent| usize::from(extent.count)).sum()
    }

    /// Reads one from the store.
    pub fn load(objects: &impl Objects, id: Id) -> Result<Self> {
        let segment: Self = objects.load(id)?;
        ensure!(segment.is_well_formed(), "page table {id} is malformed");
        Ok(segment)
    }

    pub fn table(&self, keep: &PageSet) -> Table {
        let mut table = vec![None; PAGES];
        for extent in &self.extents {
            let (id, length) = self.blobs[usize::from(extent.blob)];
            for n in (0..extent.count).filter(|n| keep.contains((extent.first + n).into())) {
                table[usize::from(extent.first + n)] = Some((id, length, extent.at + n));
            }
        }
        table
    }

    fn from_table(table: &Table) -> Self {
        let mut segment = Self::default();
        for (page, (id, length, at)) in (0..).zip(table).filter_map(|(page, entry)| Some((page, (*entry)?))) {
            let blob = segment.blobs.iter().position(|(known, _)| *known == id).unwrap_or_else(|| {
                segment.blobs.push((id, length));
                segment.blobs.len() - 1
            }) as u16;
            match segment.extents.last_mut() {
                Some(last) if (last.first + last.count, last.blob, last.at + last.count) == (page, blob, at) => {
                    last.count += 1
                }
                _ => segment.extents.push(Extent { first: page, count: 1, blob, at }),
            }
        }
        segment
    }

    fn is_fragmented(&self) -> bool {
        let in_blobs: usize = self.blobs.iter().map(|(_, length)| usize::from(*length)).sum();
        // Steps that wrote equal bytes share a blob, so it can hold fewer pages than it stands for.
        self.blobs.len() >= MAX_BLOBS || in_blobs > self.stored_pages() + MAX_WASTED_PAGES
    }
}

impl Stored {
    pub fn new(id: Id, segment: Segment) -> Self {
        let mut covered = PageSet::default();
        segment
            .extents
            .iter()
            .for_each(|extent| covered.insert(extent.first.into()..(extent.first + extent.count).into()));
        Self { id, segment: segment.into(), covered }
    }

    /// The segment as it is now, or `None` if it has no pages to store. `read` fills a buffer from a page onwards.
    pub fn update(
        earlier: Option<Self>,
        found: &Findings,
        buffer: &mut Vec<u8>,
        mut read: impl FnMut(usize, &mut [u8]) -> Result<()>,
        writer: &mut Writer,
    ) -> Result<Option<Self>> {
        if found.written == PageSet::default()
            && earlier.as_ref().is_none_or(|old| old.covered.is_within(&found.unchanged))
        {
            return Ok(earlier);
        }
        let mut table = earlier.map_or_else(|| vec![None; PAGES], |old| old.segment.table(&found.unchanged));
        let mut wanted = found.written;
        if Segment::from_table(&table).is_fragmented() {
            (0..PAGES).filter(|page| table[*page].is_some()).for_each(|page| wanted.insert(page..page + 1));
        }

        let (mut kept, together) = (Vec::new(), (page_size() / PAGE) as usize);
        for run in wanted.runs() {
            let start = kept.len() * PAGE_BYTES;
            let end = start + run.len() * PAGE_BYTES;
            buffer.resize(buffer.len().max(end), 0);
            read(run.start, &mut buffer[start..end])?;
            for (page, at) in run.zip((start..).step_by(PAGE_BYTES)).step_by(together) {
                let bytes = at..at + together * PAGE_BYTES;
                let matters = table[page].is_some() || found.over_a_file.contains(page);
                if matters || buffer[bytes.clone()].as_chunks().0.iter().any(|page| *page != [0; PAGE_BYTES]) {
                    if at != kept.len() * PAGE_BYTES {
                        buffer.copy_within(bytes, kept.len() * PAGE_BYTES);
                    }
                    kept.extend(page..page + together);
                }
            }
        }
        if !kept.is_empty() {
            let blob = writer.put(&buffer[..kept.len() * PAGE_BYTES])?;
            (0..).zip(&kept).for_each(|(at, page)| table[*page] = Some((blob, kept.len() as u16, at)));
        }
        let segment = Segment::from_table(&table);
        Ok(if segment.extents.is_empty() { None } else { Some(Self::new(writer.save(&segment)?, segment)) })
    }
}
