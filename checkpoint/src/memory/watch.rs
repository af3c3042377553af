//! Finds the pages that a process has written since the last step.
//!
//! A userfaultfd in asynchronous write-protect mode has the kernel note each first write, and `PAGEMAP_SCAN`
//! reads those notes. Only regions that have pages of their own are registered, since registration slows faults.
//! On a kernel that lacks either, all of a process's own pages count as written at every step.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_trace::{LogFailure, Writer};

use super::pages::{Findings, HUGE_PAGE, PAGE, PageIndex, Stored};
use super::regions::advice;
use super::untouched::untouched_segments;
use super::{Backing, Mapping, Maps, Memory, Region, kernel, pagemap, pages};
use crate::probes::KERNEL;
use crate::script::Call;
use crate::sys::{PAGE_IS_FILE, PAGE_IS_GUARD, PAGE_IS_SWAPPED, PAGE_IS_WATCHED, PAGE_IS_WRITTEN, Scan};
use crate::{generators, sys};

/// The resident bytes below which `smaps` is read whenever there is a new mapping.
const MAX_CHEAPLY_READ: u64 = 64 << 20;

/// What is known about one address space from earlier steps.
pub struct Watch {
    userfaultfd: Option<OwnedFd>,
    pagemap: File,
    /// Unlike `process_vm_readv`, this reads protected pages, and leaves copy-on-write pages shared.
    contents: File,
    /// The pages as they were when last marked unwritten. Without it, every page counts as written.
    baseline: Option<Arc<PageIndex>>,
    /// The marks of random generators in those pages.
    marks: BTreeSet<u64>,
    /// Advice by start address, for the regions that have any.
    advice: Option<HashMap<u64, u16>>,
    maps: Maps,
}

impl Watch {
    /// The call by which a process makes the userfaultfd that [`Watch::new`] takes.
    pub fn opening_call() -> Call {
        const USER_MODE_ONLY: i32 = 1;
        Call::new(libc::SYS_userfaultfd, [(libc::O_CLOEXEC | USER_MODE_ONLY) as u64, crate::USERFAULTFD_PASS])
    }

    pub fn open_own() -> Result<OwnedFd> {
        sys::userfaultfd(Self::opening_call().arguments).context("opening a userfaultfd")
    }

    pub fn new(pid: i32, userfaultfd: Option<OwnedFd>) -> Result<Self> {
        userfaultfd.iter().try_for_each(sys::enable_write_watching).context("watching for written pages")?;
        let (pagemap, contents) =
            (File::open(format!("/proc/{pid}/pagemap"))?, File::open(format!("/proc/{pid}/mem"))?);
        let (marks, maps) = Default::default();
        Ok(Self { userfaultfd, pagemap, contents, baseline: None, marks, advice: None, maps })
    }

    /// False once the process has ended or called `exec`.
    pub fn is_current(&self) -> bool {
        self.pagemap.read_exact_at(&mut [0; 8], 0).is_ok()
    }

    pub fn contents(&self) -> &File {
        &self.contents
    }

    pub fn forget_pages(&mut self) {
        self.baseline = None;
    }

    pub fn forget_advice(&mut self) {
        self.advice = None;
    }

    /// Declares that the stopped process has exactly these regions and pages, with these marks in them.
    pub fn start_from(
        &mut self,
        regions: &[Region],
        pages: Arc<PageIndex>,
        marks: &[u64],
        filled: &[Range<u64>],
    ) -> Result<()> {
        for range in filled {
            self.register(range);
            self.protect(range.clone(), regions[regions.partition_point(|region| region.end <= range.start)].backing)?;
        }
        self.baseline = Some(pages);
        self.marks = marks.iter().copied().collect();
        let known = |region: &Region| Mapping { range: region.range(), ..Mapping::default() };
        self.maps = Maps(regions.iter().map(known).collect());
        self.advice = Some(regions.iter().filter(|region| region.advice != 0).map(|r| (r.start, r.advice)).collect());
        Ok(())
    }

    /// The advice of each mapping. Reading it takes time for each resident page, so in a large process it is read afresh only if
    /// any that matters could have moved.
    pub fn advice(&mut self, pid: i32, maps: &Maps, resident_pages: u64) -> Result<Vec<u16>> {
        let is_new = |mapping: &Mapping| {
            !mapping.is_named("[stack]")
                && !kernel::owns(mapping)
                && self.maps.0.binary_search_by_key(&mapping.range.start, |known| known.range.start).is_err()
        };
        let is_worth_reading = || resident_pages * sys::page_size() < MAX_CHEAPLY_READ && maps.0.iter().any(is_new);
        let matters = |bits: &u16| bits & !(advice::HINTS | advice::GROWS_DOWN) != 0;
        let is_valid = |known: &&HashMap<u64, u16>| {
            let stacks = known.values().filter(|bits| *bits & advice::GROWS_DOWN != 0).count();
            self.maps == *maps || (stacks <= 1 && !known.values().any(matters) && !is_worth_reading())
        };
        let all = match self.advice.as_ref().filter(is_valid) {
            Some(known) if self.maps == *maps => {
                maps.0.iter().map(|m| *known.get(&m.range.start).unwrap_or(&0)).collect()
            }
            Some(known) => {
                let hints = |start| known.get(&start).map_or(0, |bits| bits & advice::HINTS);
                let stack = |is_stack| if is_stack { advice::GROWS_DOWN } else { 0 };
                maps.0.iter().map(|mapping| hints(mapping.range.start) | stack(mapping.is_named("[stack]"))).collect()
            }
            None => maps.advice(pid)?,
        };
        let starts = maps.0.iter().map(|mapping| mapping.range.start);
        self.advice = Some(starts.zip(all.iter().copied()).filter(|(_, bits)| *bits != 0).collect());
        self.maps.clone_from(maps);
        Ok(all)
    }

    /// Stores the pages written since the last call, and gives `memory` the page tables of the whole process.
    pub fn store_pages(&mut self, pid: i32, memory: &mut Memory, writer: &mut Writer) -> Result<()> {
        let baseline = self.baseline.take();
        let findings = match KERNEL.scans_pages {
            true => {
                let baseline = baseline.as_deref().filter(|_| self.userfaultfd.is_some());
                self.scan(&memory.regions, baseline, &mut memory.guards)?
            }
            false => self.list(pid, &memory.regions)?,
        };
        let mut earlier = Arc::unwrap_or_clone(baseline.unwrap_or_default());
        let (mut index, mut buffer) = (PageIndex::new(), Vec::new());
        self.marks.retain(|mark| {
            let found = findings.get(&(mark / HUGE_PAGE * HUGE_PAGE));
            found.is_some_and(|found| found.unchanged.contains((mark % HUGE_PAGE / PAGE) as usize))
        });
        for (base, found) in findings {
            let read = |page: usize, bytes: &mut [u8]| {
                let address = base + page as u64 * PAGE;
                self.contents
                    .read_exact_at(bytes, address)
                    .with_context(|| format!("reading its memory at {address:#x}"))?;
                generators::find_marks(address, bytes, &mut self.marks);
                Ok(())
            };
            index.extend(
                Stored::update(earlier.remove(&base), &found, &mut buffer, read, writer)?.map(|new| (base, new)),
            );
        }
        memory.segments = index.iter().map(|(base, stored)| (*base, stored.id)).collect();
        memory.marks = Some(self.marks.iter().copied().collect());
        self.baseline = Some(Arc::new(index));
        Ok(())
    }

    /// The parts of a shared mapping that may have been written through it since the last call. None if it can't be watched.
    pub fn take_written(&self, range: &Range<u64>) -> Option<Vec<Range<u64>>> {
        let userfaultfd = self.userfaultfd.as_ref().filter(|_| KERNEL.scans_pages)?;
        // A page that was written and then dropped leaves nothing, so the scan is for the others.
        let (mut written, mut end) = (Vec::new(), range.start);
        let scan = Scan { with: PAGE_IS_WATCHED, without: PAGE_IS_WRITTEN, ..Scan::default() };
        let mut take = || {
            sys::scan_pages(&self.pagemap, range.clone(), scan, |clean, _| {
                written.push(std::mem::replace(&mut end, clean.end)..clean.start)
            })?;
            if end == range.start {
                sys::watch_writes(userfaultfd, range)?;
            }
            written.push(end..range.end);
            written.retain(|part| !part.is_empty());
            written.iter().try_for_each(|part| sys::mark_unwritten(userfaultfd, part))
        };
        let taken = take();
        taken.as_ref().or_debug("watch shared memory");
        taken.ok().map(|()| written)
    }

    /// Reads the kernel's notes and resets them.
    fn scan(
        &self,
        regions: &[Region],
        baseline: Option<&PageIndex>,
        guards: &mut Vec<Range<u64>>,
    ) -> Result<BTreeMap<u64, Findings>> {
        let mut findings = BTreeMap::<u64, Findings>::new();
        let guard = guard_category();
        let same_kind =
            |a: &Region, b: &Region| std::mem::discriminant(&a.backing) == std::mem::discriminant(&b.backing);
        for run in regions.chunk_by(|a, b| a.end == b.start && same_kind(a, b)) {
            let backing = run[0].backing;
            let Some(over_a_file) = is_over_a_file(backing) else { continue };
            let (mut written, mut unwatched) = (Vec::<Range<u64>>::new(), Vec::new());
            let report = PAGE_IS_WATCHED | PAGE_IS_WRITTEN | PAGE_IS_SWAPPED | guard;
            let scan = Scan { report, ..own_pages(backing) };
            let (mut rest, mut end) = (Vec::new(), run[0].start);
            for (region, baseline) in run.iter().filter(|_| !over_a_file).filter_map(|it| Some((it, baseline?))) {
                for base in untouched_segments(&self.pagemap, region.range(), baseline)? {
                    note(&mut findings, &(base..base + HUGE_PAGE), false, true);
                    rest.push(std::mem::replace(&mut end, base + HUGE_PAGE)..base);
                }
            }
            rest.push(end..run[run.len() - 1].end);
            let mut take = |range: Range<u64>, categories| {
                if categories & guard != 0 {
                    return guards.push(range);
                }
                // A dropped copy of a file's page leaves a marker that looks swapped out and unwritten.
                let is_unchanged = baseline.is_some()
                    && categories & (PAGE_IS_WATCHED | PAGE_IS_WRITTEN) == PAGE_IS_WATCHED
                    && !(over_a_file && categories & PAGE_IS_SWAPPED != 0);
                note(&mut findings, &range, over_a_file, is_unchanged);
                if categories & PAGE_IS_WATCHED == 0 {
                    unwatched
                        .extend(run.iter().filter(|r| r.start < range.end && range.start < r.end).map(Region::range));
                }
                match written.last_mut() {
                    _ if is_unchanged => {}
                    Some(last) if range.start - last.end < HUGE_PAGE => last.end = range.end,
                    _ => written.push(range),
                }
            };
            rest.into_iter().try_for_each(|part| sys::scan_pages(&self.pagemap, part, scan, &mut take))?;
            unwatched.dedup();
            unwatched.iter().for_each(|region| self.register(region));
            written.into_iter().try_for_each(|range| self.protect(range, backing))?;
        }
        Ok(findings)
    }

    /// Finds all of the process's own pages without `PAGEMAP_SCAN`.
    /// This takes time for each page of a mapping, so it passes over those with nothing to find.
    fn list(&self, pid: i32, regions: &[Region]) -> Result<BTreeMap<u64, Findings>> {
        let mut findings = BTreeMap::new();
        for mapping in Maps::with_own_pages(pid)? {
            let later = &regions[regions.partition_point(|region| region.end <= mapping.start)..];
            for region in later.iter().take_while(|region| region.start < mapping.end) {
                let Some(over_a_file) = is_over_a_file(region.backing) else { continue };
                let range = pages::overlap(&mapping, &region.range());
                pagemap::own_pages(&self.pagemap, range, |run| note(&mut findings, &run, over_a_file, false))?;
            }
        }
        Ok(findings)
    }

    /// A range that can't be watched is stored whole at every step, which is slower but right.
    fn register(&self, range: &Range<u64>) {
        self.userfaultfd
            .iter()
            .for_each(|userfaultfd| sys::watch_writes(userfaultfd, range).or_debug("watch memory for writes"));
    }

    fn protect(&self, range: Range<u64>, backing: Backing) -> Result<()> {
        if self.userfaultfd.is_none() {
            return Ok(());
        }
        let without = own_pages(backing).without | guard_category();
        let scan = Scan { with: PAGE_IS_WRITTEN, without, protect: true, ..Scan::default() };
        Ok(sys::scan_pages(&self.pagemap, range, scan, |_, _| {})?)
    }
}

fn note(findings: &mut BTreeMap<u64, Findings>, range: &Range<u64>, over_a_file: bool, is_unchanged: bool) {
    pages::by_segment(range, |base, pages| {
        let found = findings.entry(base).or_default();
        if over_a_file {
            found.over_a_file.insert(pages.clone());
        }
        if is_unchanged { &mut found.unchanged } else { &mut found.written }.insert(pages);
    });
}

/// `None` for shared memory, which has no pages of the process's own.
fn is_over_a_file(backing: Backing) -> Option<bool> {
    match backing {
        Backing::Anonymous => Some(false),
        Backing::Private { .. } => Some(true),
        Backing::Shared { .. } | Backing::SystemV { .. } | Backing::SystemVRest { .. } | Backing::Ring => None,
    }
}

fn guard_category() -> u64 {
    if KERNEL.shows_guards { PAGE_IS_GUARD } else { 0 }
}

/// Asking whether a page is a file's costs a look at each page, so anonymous regions don't ask.
fn own_pages(backing: Backing) -> Scan {
    Scan { without: if backing == Backing::Anonymous { 0 } else { PAGE_IS_FILE }, ..Scan::default() }
}
