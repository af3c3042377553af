//! How a zygote lays out an image's pages, so that forks of it can move them into place and share them.
//!
//! Pages lie in *windows*, each a piece of one process's address space with room to grow. So the zygote of another
//! step can be a copy of this one, in which only the pages that differ are written.

use std::ops::Range;

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};

use super::pages::{HUGE_PAGE, PAGE, PageIndex, overlap};
use super::regions::advice;
use super::{Backing, Region};
use crate::family::{self, ForkPlan};
use crate::files::FileIndex;
use crate::host_mappings::HostMapping;
use crate::image::Image;

/// Empty regions up to this size move with their neighbours, so that the kernel can merge them again later.
const MAX_BRIDGED: u64 = 64 << 20;
/// The least room that a window has on either side. It costs addresses alone.
const MIN_SLACK: u64 = 64 << 20;
/// The addresses that a new zygote keeps for the windows of its descendants, beyond thrice its own.
const SPARE_ADDRESSES: u64 = 16 << 30;
/// Fewer written pages of a file are copied into each fork, which is cheaper than a mapping.
const MIN_MAPPED_PAGES: u64 = 4;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub pid: i32,
    pub span: Range<u64>,
    /// Where the span starts in the staging area.
    pub offset: u64,
    /// The host file behind it, and the place in that file. Without one it is anonymous memory.
    pub file: Option<(HostMapping, u64)>,
    /// Whether anonymous memory is mapped without `MAP_NORESERVE`. What is moved out of it keeps that.
    pub is_reserved: bool,
}

/// Where one range of a process lies in the zygote.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    pub target: Range<u64>,
    pub offset: u64,
    /// For a region that can't be moved into place: its stored pages.
    pub copied: Vec<Range<u64>>,
}

/// All that a zygote needs, except the bytes of the pages.
#[derive(Serialize, Deserialize)]
pub struct Blueprint {
    pub(crate) image: Image,
    pub(crate) plan: Plan,
    /// The offsets that go on huge pages.
    pub(crate) dense: Vec<Range<u64>>,
    /// The offsets at which the zygote that this one is a copy of has pages too many.
    pub(crate) surplus: Vec<Range<u64>>,
    /// Whether each process is to open a userfaultfd for its tracer.
    pub(crate) watches_writes: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    /// By offset.
    pub windows: Vec<Window>,
    /// By process.
    pub placements: Vec<Vec<Placement>>,
    /// No offset is used twice, even after its window has gone.
    pub used: u64,
    pub capacity: u64,
}

impl Blueprint {
    pub fn image(&self) -> &Image {
        &self.image
    }
}

impl Image {
    pub(crate) fn births(&self) -> Result<ForkPlan> {
        let family = self.family();
        family::plan(&family, &self.ids_in_use())
            .map_err(|index| anyhow!("pid {} has no place in the tree", family[index].pid))
    }
}

impl Window {
    pub fn offsets(&self) -> Range<u64> {
        self.offset..self.offset + (self.span.end - self.span.start)
    }
}

impl Plan {
    /// Keeps the windows of `earlier` that still serve. `mapping_of` tells which files may be mapped from the host.
    pub fn new(
        image: &Image,
        pages: &[impl AsRef<PageIndex>],
        earlier: Option<&Self>,
        mapping_of: &dyn Fn(FileIndex) -> Option<HostMapping>,
    ) -> Result<Self> {
        let mut plan = Self { used: earlier.map_or(0, |earlier| earlier.used), ..Self::default() };
        plan.placements.resize(pages.len(), Vec::new());
        let kept = earlier.map_or(&[][..], |earlier| &earlier.windows);
        for index in image.births()?.walk().iter().filter_map(|birth| birth.process) {
            let (process, pages) = (&image.processes[index], pages[index].as_ref());
            let Some(living) = process.living() else { continue };
            let mut pieces = pieces(&living.memory.regions, pages, mapping_of);
            // The small windows of files go side by side, where they share page tables.
            pieces.sort_by_key(|piece| piece.file.is_some());
            let kept: Vec<_> = kept.iter().filter(|window| window.pid == process.kin.pid).collect();
            let first = plan.windows.len();
            let mut placed: Vec<_> = pieces.into_iter().map(|p| plan.place(process.kin.pid, p, first, &kept)).collect();
            placed.sort_by_key(|placement| placement.target.start);
            plan.placements[index] = placed;
        }
        plan.windows.sort_by_key(|window| window.offset);
        let own_capacity = (3 * plan.used + SPARE_ADDRESSES).next_multiple_of(HUGE_PAGE);
        Ok(Self { capacity: earlier.map_or(own_capacity, |earlier| earlier.capacity), ..plan })
    }

    /// The process's windows so far are those from `first` onwards.
    fn place(&mut self, pid: i32, piece: Piece, first: usize, kept: &[&Window]) -> Placement {
        let Piece { target, file, copied, is_reserved } = piece;
        let serves = |window: &&Window| match file {
            Some(_) => window.file == file && window.span == target,
            None => {
                window.file.is_none()
                    && (window.is_reserved == is_reserved || !copied.is_empty())
                    && overlap(&window.span, &target) == target
            }
        };
        // An earlier window first, as it may have the pages already.
        let found = kept.iter().copied().find(serves).or_else(|| self.windows[first..].iter().find(serves));
        let window = found.cloned().unwrap_or_else(|| {
            // At the same place within a huge page, whole page tables move instead of their entries.
            let (slack, unit) = if file.is_some() {
                (0, crate::sys::page_size())
            } else {
                (MIN_SLACK.max((target.end - target.start) / 2), HUGE_PAGE)
            };
            let span = target.start.saturating_sub(slack) / unit * unit..(target.end + slack).next_multiple_of(unit);
            // The gap keeps the kernel from merging two windows.
            let window = Window { pid, span, offset: (self.used + PAGE).next_multiple_of(unit), file, is_reserved };
            self.used = window.offsets().end;
            window
        });
        let offset = window.offset + (target.start - window.span.start);
        if !self.windows[first..].contains(&window) {
            self.windows.push(window);
        }
        Placement { target, offset, copied }
    }

    pub fn window_at(&self, offset: u64) -> &Window {
        &self.windows[self.windows.partition_point(|window| window.offset <= offset) - 1]
    }

    pub fn has(&self, window: &Window) -> bool {
        self.windows.binary_search_by_key(&window.offset, |own| own.offset).is_ok()
    }

    /// The fewest ranges of offsets that hold the windows of some processes, and none of the others'.
    pub fn offsets_of(&self, is_wanted: impl Fn(i32) -> bool) -> Vec<Range<u64>> {
        let runs = self.windows.chunk_by(|a, b| is_wanted(a.pid) == is_wanted(b.pid));
        runs.filter(|run| is_wanted(run[0].pid)).map(|run| run[0].offset..run[run.len() - 1].offsets().end).collect()
    }
}

/// Regions with stored pages that are restored together.
struct Piece {
    target: Range<u64>,
    file: Option<(HostMapping, u64)>,
    copied: Vec<Range<u64>>,
    is_reserved: bool,
}

fn pieces(regions: &[Region], pages: &PageIndex, mapping_of: &dyn Fn(FileIndex) -> Option<HostMapping>) -> Vec<Piece> {
    let can_move = |region: &Region| {
        region.is_plain()
            && (region.end - region.start <= MAX_BRIDGED || stored_in(pages, region.range()).next().is_some())
    };
    let mut pieces = Vec::new();
    let are_alike = |a: &Region, b: &Region| a.is_reserved(0) == b.is_reserved(0);
    for run in regions.chunk_by(|a, b| a.end == b.start && can_move(a) && can_move(b) && are_alike(a, b)) {
        let (region, target) = (&run[0], run[0].start..run[run.len() - 1].end);
        let mut stored: Vec<_> = stored_in(pages, target.clone()).collect();
        // The vDSO keeps its random state in droppable memory, and two forks must never draw the same from that.
        if stored.is_empty() || region.advice & advice::DROPPABLE != 0 {
            continue;
        }
        join_neighbours(&mut stored);
        let is_worth_mapping = stored.iter().map(|run| run.end - run.start).sum::<u64>() >= MIN_MAPPED_PAGES * PAGE;
        let file = match region.backing {
            // The host's mount may forbid running what the sandbox's allows.
            Backing::Private { file, offset } if is_worth_mapping && !region.is_executable() => {
                mapping_of(file).map(|host_mapping| (host_mapping, offset))
            }
            _ => None,
        };
        let copied = if region.is_plain() || file.is_some() { Vec::new() } else { stored };
        // With the room that its window has to grow.
        let is_reserved = region.is_reserved(2 * (target.end - target.start + MIN_SLACK + HUGE_PAGE));
        pieces.push(Piece { target, file, copied, is_reserved });
    }
    pieces
}

/// The stored pages inside `range`.
fn stored_in(pages: &PageIndex, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let segments = pages.range(range.start / HUGE_PAGE * HUGE_PAGE..range.end);
    let extents =
        segments.flat_map(|(base, stored)| stored.segment.extents.iter().map(|extent| extent.addresses(*base)));
    extents.map(move |extent| overlap(&extent, &range)).filter(|part| !part.is_empty())
}

pub fn join_neighbours(ranges: &mut Vec<Range<u64>>) {
    ranges.dedup_by(|next, last| (last.end == next.start).then(|| last.end = next.end).is_some());
}
