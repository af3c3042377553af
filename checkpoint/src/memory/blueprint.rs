//! How a holder lays out an image's pages, so that forks of it can move them into place and share them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use coppice_trace::{Id, Objects};
use serde::{Deserialize, Serialize};

use super::Region;
use super::pages::{self, PageIndex, Segment, Stored};
use crate::arch::{HUGE_PAGE, PAGE};
use crate::family::{self, Birth};
use crate::image::Image;
use crate::sys::ptrace::Tracee;

/// Empty regions up to this size move with their neighbours, so that the kernel can merge them again later.
const MAX_BRIDGED: u64 = 64 << 20;
/// A block of the staging area this full goes on a huge page, which a fork copies as one entry.
const DENSE_BYTES: u64 = HUGE_PAGE / 2;
/// Fewer aren't worth it: under a hypervisor, touching a fresh huge page can take milliseconds.
const MIN_DENSE_BLOCKS: usize = 32;

/// Where one range of a process lies in the holder.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    pub target: Range<u64>,
    pub offset: u64,
    /// For a region that can't be moved into place: its stored pages.
    pub copied: Vec<Range<u64>>,
}

/// All that a holder needs, except the bytes of the pages.
#[derive(Serialize, Deserialize)]
pub struct Blueprint {
    pub(crate) image: Image,
    /// By process. Offsets rise in the order of birth, so a process and its descendants have one range.
    pub(crate) placements: Vec<Vec<Placement>>,
    pub(crate) staging_bytes: u64,
    /// The offsets that go on huge pages.
    pub(crate) dense: Vec<Range<u64>>,
}

/// An image with its page tables, as the owner of the store keeps it beside a holder.
pub struct Loaded {
    blueprint: Blueprint,
    pub(crate) pages: Vec<Arc<PageIndex>>,
}

impl Blueprint {
    pub fn image(&self) -> &Image {
        &self.image
    }
}

impl Image {
    pub(crate) fn births(&self) -> Result<Birth> {
        let family: Vec<_> = self.processes.iter().map(|process| process.kin).collect();
        family::plan(&family, &self.ids_in_use())
            .map_err(|index| anyhow!("pid {} has no place in the tree", family[index].pid))
    }
}

impl Loaded {
    pub fn load(objects: &impl Objects, id: Id) -> Result<Self> {
        let image: Image = objects.load(id)?;
        image.check_machine()?;
        let mut pages = Vec::new();
        for process in &image.processes {
            let mut index = PageIndex::new();
            for (base, id) in process.living().iter().flat_map(|living| &living.memory.segments) {
                let segment: Segment = objects.load(*id)?;
                ensure!(segment.is_well_formed(), "page table {id} is malformed");
                index.insert(*base, Stored::new(*id, segment));
            }
            pages.push(Arc::new(index));
        }
        let (mut placements, mut staging_bytes) = (vec![Vec::new(); pages.len()], 0);
        for index in image.births()?.walk().iter().filter_map(|birth| birth.process) {
            if let Some(living) = image.processes[index].living() {
                placements[index] = place(&living.memory.regions, &pages[index], &mut staging_bytes);
            }
        }
        let (dense, staging_bytes) = (dense_blocks(&placements, &pages), staging_bytes.next_multiple_of(HUGE_PAGE));
        Ok(Self { blueprint: Blueprint { image, placements, staging_bytes, dense }, pages })
    }

    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    pub fn resident_bytes(&self) -> u64 {
        self.pages
            .iter()
            .flat_map(|index| index.values())
            .map(|stored| stored.segment.stored_pages() as u64 * PAGE)
            .sum()
    }

    /// Writes the pages into a holder whose staging area starts at `staging`.
    pub fn fill(&self, objects: &(impl Objects + Sync), holder: i32, staging: u64) -> Result<()> {
        let processes = self.pages.iter().zip(&self.blueprint.placements);
        let segments: Vec<_> =
            processes.flat_map(|(index, placed)| index.iter().map(move |each| (each, placed))).collect();
        let fill_all = |segments: &[((&u64, &Stored), &Vec<Placement>)]| {
            segments.iter().try_for_each(|((base, stored), placements)| {
                fill_segment(objects, **base, &stored.segment, placements, |offset, bytes| {
                    Tracee(holder).write_bytes(staging + offset, bytes).context("filling a holder's memory")
                })
            })
        };
        let workers = std::thread::available_parallelism().map_or(1, usize::from).min(8);
        std::thread::scope(|scope| {
            let mut shares = segments.chunks(segments.len().div_ceil(workers).max(4));
            let own = shares.next().unwrap_or_default();
            let helpers: Vec<_> = shares.map(|share| scope.spawn(move || fill_all(share))).collect();
            fill_all(own)?;
            helpers
                .into_iter()
                .try_for_each(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

fn fill_segment(
    objects: &impl Objects,
    base: u64,
    segment: &Segment,
    placements: &[Placement],
    write: impl Fn(u64, &[u8]) -> Result<()>,
) -> Result<()> {
    for (number, id) in (0..).zip(segment.blobs()) {
        let blob = objects.get(id)?;
        for extent in segment.extents.iter().filter(|extent| extent.blob == number) {
            let range = extent.addresses(base);
            let first = placements.partition_point(|placement| placement.target.end <= range.start);
            for placement in placements[first..].iter().take_while(|placement| placement.target.start < range.end) {
                let part = overlap(&range, &placement.target);
                let in_blob = |address: u64| (u64::from(extent.at) * PAGE + address - range.start) as usize;
                let bytes = blob.get(in_blob(part.start)..in_blob(part.end)).context("a blob of pages is too short")?;
                write(placement.offset + (part.start - placement.target.start), bytes)?;
            }
        }
    }
    Ok(())
}

fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The stored pages inside `range`.
fn stored_in(pages: &PageIndex, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let segments = pages.range(range.start / HUGE_PAGE * HUGE_PAGE..range.end);
    let extents =
        segments.flat_map(|(base, stored)| stored.segment.extents.iter().map(|extent| extent.addresses(*base)));
    extents.map(move |extent| overlap(&extent, &range)).filter(|part| !part.is_empty())
}

fn dense_blocks(placements: &[Vec<Placement>], indexes: &[Arc<PageIndex>]) -> Vec<Range<u64>> {
    let mut filled = BTreeMap::<u64, u64>::new();
    for (placement, index) in
        placements.iter().zip(indexes).flat_map(|(all, index)| all.iter().map(move |each| (each, index)))
    {
        let offset = |address: u64| placement.offset + (address - placement.target.start);
        for part in stored_in(index, placement.target.clone()) {
            pages::by_segment(&(offset(part.start)..offset(part.end)), |block, pages| {
                *filled.entry(block).or_default() += pages.len() as u64 * PAGE
            });
        }
    }
    let mut dense: Vec<_> = filled
        .into_iter()
        .filter(|(_, bytes)| *bytes >= DENSE_BYTES)
        .map(|(block, _)| block..block + HUGE_PAGE)
        .collect();
    if dense.len() < MIN_DENSE_BLOCKS {
        dense.clear();
    }
    join_neighbours(&mut dense);
    dense
}

fn join_neighbours(ranges: &mut Vec<Range<u64>>) {
    ranges.dedup_by(|next, last| (last.end == next.start).then(|| last.end = next.end).is_some());
}

fn place(regions: &[Region], pages: &PageIndex, used: &mut u64) -> Vec<Placement> {
    let can_move = |region: &Region| {
        region.is_plain()
            && (region.end - region.start <= MAX_BRIDGED || stored_in(pages, region.range()).next().is_some())
    };
    let mut placements = Vec::new();
    for run in regions.chunk_by(|a, b| a.end == b.start && can_move(a) && can_move(b)) {
        let target = run[0].start..run[run.len() - 1].end;
        let mut stored: Vec<_> = stored_in(pages, target.clone()).collect();
        if stored.is_empty() {
            continue;
        }
        // At the same place within a huge page, whole page tables move instead of their entries.
        if target.end - target.start >= 4 * HUGE_PAGE {
            *used = used.next_multiple_of(HUGE_PAGE) + target.start % HUGE_PAGE;
        }
        join_neighbours(&mut stored);
        let copied = if run[0].is_plain() { Vec::new() } else { stored };
        let offset = *used;
        *used += target.end - target.start;
        placements.push(Placement { target, offset, copied });
    }
    placements
}
