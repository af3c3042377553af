//! An image as the owner of the store keeps it beside a zygote, and the writing of its pages into that zygote.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_trace::{Id, Objects, Store};

use super::Blueprint;
use super::blueprint::{Plan, join_neighbours};
use super::pages::{self, HUGE_PAGE, PAGE, PageIndex, PageSet, Segment, Stored};
use crate::generators;
use crate::host_mappings::{HostFiles, HostMapping};
use crate::image::{Image, Life};
use crate::probes::KERNEL;
use crate::sys::ptrace::Tracee;

/// A block of the staging area this full goes on a huge page, which a fork copies as one entry.
const DENSE_BYTES: u64 = HUGE_PAGE / 2;
/// Fewer aren't worth it: under a hypervisor, touching a fresh huge page can take milliseconds.
const MIN_DENSE_BLOCKS: usize = 32;
/// Less than this isn't worth a thread.
const MIN_SHARE_BYTES: u64 = 2 << 20;

/// The kernel's work for a `fork` grows with a process's ancestors. Each of a zygote's costs a restore as much as so many pages.
const PAGES_PER_ANCESTOR: usize = 48;

pub struct Loaded {
    blueprint: Blueprint,
    /// How many zygotes its own descends from.
    ancestors: usize,
    pub(crate) pages: Vec<Arc<PageIndex>>,
    host_files: HostFiles,
}

/// A zygote that a new one could be a copy of.
#[derive(Clone, Copy)]
pub struct Relative<'a> {
    pub loaded: &'a Loaded,
    pub staging: u64,
}

/// The pages that a new zygote lacks.
pub struct Refill {
    /// Which of the relatives the zygote is to be a copy of, if any.
    pub relative: Option<usize>,
    blobs: RunsByBlob,
}

/// Bytes of a blob, and their offset in the staging area.
struct Run {
    bytes: Range<u64>,
    offset: u64,
}

/// The pages of each 2 MiB that lie in each window, by the window's offset and the address of the 2 MiB.
type Blocks<'a> = BTreeMap<(u64, u64), (&'a Stored, PageSet)>;

type RunsByBlob = Vec<(Id, Vec<Run>)>;

impl Loaded {
    /// `is_the_hosts` tells whether the sandbox will see the host's own file at a path.
    pub fn load(
        objects: &impl Objects,
        id: Id,
        relatives: &[Relative],
        is_the_hosts: &dyn Fn(&Path) -> bool,
    ) -> Result<(Self, Refill)> {
        let mut image: Image = objects.load(id)?;
        image.check_machine()?;
        let pages = load_pages(objects, &image, relatives)?;
        for (process, pages) in image.processes.iter_mut().zip(&pages) {
            if let Life::Running(living) = &mut process.life
                && living.memory.marks.is_none()
            {
                living.memory.marks = Some(find_marks(objects, pages)?);
            }
        }
        let host_files = HostFiles::behind(&image.files);
        let mapping_of =
            |file| host_files.mapping_of(file).filter(|host_mapping| is_the_hosts(host_mapping.path.path()));

        let shared = relatives.iter().map(|relative| relative.loaded.pages_shared_with(&image, &pages)).enumerate();
        let saving = |(index, shared): &(usize, usize)| {
            *shared as i64 - (relatives[*index].loaded.ancestors * PAGES_PER_ANCESTOR) as i64
        };
        let least = count(&pages) / 8;
        let closest = shared.filter(|(_, shared)| *shared > least).max_by_key(saving);
        let mut derived = None;
        if let Some((index, _)) = closest {
            let Relative { loaded, staging } = relatives[index];
            let plan = Plan::new(&image, &pages, Some(&loaded.blueprint.plan), &mapping_of)?;
            let arena = crate::restore::arena_around(staging, &plan);
            let mut occupied = image.living().flat_map(|living| living.memory.occupied(&image.kernel));
            let fits = plan.used <= plan.capacity && occupied.all(|range| pages::overlap(&range, &arena).is_empty());
            derived = fits.then_some((Some(index), plan));
        }
        let (relative, plan) =
            derived.map_or_else(|| Plan::new(&image, &pages, None, &mapping_of).map(|p| (None, p)), Ok)?;

        let blueprint =
            Blueprint { image, plan, dense: Vec::new(), surplus: Vec::new(), watches_writes: KERNEL.watches_writes };
        let earlier = relative.map(|index| relatives[index].loaded);
        let ancestors = earlier.map_or(0, |earlier| earlier.ancestors + 1);
        let mut loaded = Self { blueprint, ancestors, pages, host_files };
        let (blobs, surplus) = loaded.differences(earlier);
        (loaded.blueprint.dense, loaded.blueprint.surplus) = (loaded.dense_blocks(&blobs, earlier), surplus);
        Ok((loaded, Refill { relative, blobs }))
    }

    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    pub fn resident_bytes(&self) -> u64 {
        count(&self.pages) as u64 * PAGE
    }

    /// False once the host has changed a file that the processes hold.
    pub fn is_current(&self) -> bool {
        self.host_files.are_unchanged()
    }

    pub(crate) fn host_mappings(&self) -> Vec<HostMapping> {
        let mut host_mappings: Vec<_> =
            self.blueprint.plan.windows.iter().filter_map(|w| Some(w.file.clone()?.0)).collect();
        host_mappings.sort_by(|a, b| a.path.cmp(&b.path));
        host_mappings.dedup();
        host_mappings
    }

    fn pages_of(&self, pid: i32) -> Option<&PageIndex> {
        Some(&self.pages[self.blueprint.image.processes.iter().position(|process| process.kin.pid == pid)?])
    }

    /// How many pages an image shares with this one. It is an estimate, which goes by the blobs that both use.
    fn pages_shared_with(&self, image: &Image, pages: &[Arc<PageIndex>]) -> usize {
        let processes = image.processes.iter().zip(pages);
        let pairs = processes.filter_map(|(process, theirs)| Some((self.pages_of(process.kin.pid)?, theirs)));
        let shared = |(ours, theirs): (&PageIndex, &Arc<PageIndex>)| -> usize {
            theirs.iter().filter_map(|(base, stored)| Some(stored.segment.pages_among(&ours.get(base)?.segment))).sum()
        };
        pairs.map(shared).sum()
    }

    fn blocks(&self) -> Blocks<'_> {
        let (plan, mut blocks) = (&self.blueprint.plan, Blocks::new());
        for (placements, index) in plan.placements.iter().zip(&self.pages) {
            for placement in placements {
                let (window, target) = (plan.window_at(placement.offset).offset, &placement.target);
                for (base, stored) in index.range(target.start / HUGE_PAGE * HUGE_PAGE..target.end) {
                    let (_, set) = blocks.entry((window, *base)).or_insert((stored, PageSet::default()));
                    set.insert(pages::within(*base, target));
                }
            }
        }
        blocks
    }

    /// What to write into a copy of the zygote of `earlier`, and what to drop from it.
    fn differences(&self, earlier: Option<&Self>) -> (RunsByBlob, Vec<Range<u64>>) {
        let (plan, new) = (&self.blueprint.plan, self.blocks());
        let mut old = earlier.map(Self::blocks).unwrap_or_default();
        let windows: HashSet<_> = plan.windows.iter().map(|window| window.offset).collect();
        old.retain(|(window, _), _| windows.contains(window));
        let (mut blobs, mut surplus) = (HashMap::<Id, Vec<Run>>::new(), Vec::new());
        for key @ (window, base) in new.keys().chain(old.keys().filter(|key| !new.contains_key(key))) {
            let [old, new] = [&old, &new].map(|blocks| blocks.get(key));
            if old.map(|(stored, set)| (stored.id, set)) == new.map(|(stored, set)| (stored.id, set)) {
                continue;
            }
            let table = |(stored, set): &(&Stored, PageSet)| stored.segment.table(set);
            let [old, new] = [old, new].map(|block| block.map(table).unwrap_or_default());
            let (span_start, file) = (plan.window_at(*window).span.start, &plan.window_at(*window).file);
            for page in 0..pages::PAGES {
                let (old, new) = (old.get(page).and_then(Option::as_ref), new.get(page).and_then(Option::as_ref));
                let offset = || window + (base + page as u64 * PAGE - span_start);
                match new {
                    _ if old == new => {}
                    None => surplus.push(offset()..offset() + PAGE),
                    Some((blob, _, at)) => {
                        // Or the kernel would copy the relative's page, only for that to be written over.
                        surplus.extend((old.is_some() && file.is_none()).then(|| offset()..offset() + PAGE));
                        extend(blobs.entry(*blob).or_default(), u64::from(*at) * PAGE, offset())
                    }
                }
            }
        }
        join_neighbours(&mut surplus);
        let mut blobs: Vec<_> = blobs.into_iter().collect();
        blobs.sort_by_key(|(_, runs)| runs[0].offset);
        (blobs, surplus)
    }

    /// The blocks that go on huge pages. They are only in new anonymous windows, where there are no pages to copy.
    fn dense_blocks(&self, blobs: &[(Id, Vec<Run>)], earlier: Option<&Self>) -> Vec<Range<u64>> {
        let mut filled = BTreeMap::<u64, u64>::new();
        for run in blobs.iter().flat_map(|(_, runs)| runs) {
            let window = self.blueprint.plan.window_at(run.offset);
            if window.file.is_none() && !earlier.is_some_and(|earlier| earlier.blueprint.plan.has(window)) {
                pages::by_segment(&(run.offset..run.offset + run.length()), |block, pages| {
                    *filled.entry(block).or_default() += pages.len() as u64 * PAGE
                });
            }
        }
        filled.retain(|_, bytes| *bytes >= DENSE_BYTES);
        let blocks = filled.keys().filter(|_| filled.len() >= MIN_DENSE_BLOCKS);
        let mut dense = blocks.map(|block| *block..block + HUGE_PAGE).collect();
        join_neighbours(&mut dense);
        dense
    }
}

/// Searches stored pages for the marks of random generators, which an image of version 1 doesn't list.
fn find_marks(objects: &impl Objects, pages: &PageIndex) -> Result<Vec<u64>> {
    let mut marks = Vec::new();
    for (base, Stored { segment, .. }) in pages {
        let blobs = segment.blobs().map(|id| objects.get(id)).collect::<coppice_trace::Result<Vec<_>>>()?;
        for extent in &segment.extents {
            let [start, length] = [extent.at, extent.count].map(|pages| usize::from(pages) * PAGE as usize);
            let bytes = blobs[usize::from(extent.blob)].get(start..start + length);
            generators::find_marks(
                extent.addresses(*base).start,
                bytes.context("a blob of pages is too short")?,
                &mut marks,
            );
        }
    }
    Ok(marks)
}

fn count(pages: &[Arc<PageIndex>]) -> usize {
    pages.iter().flat_map(|index| index.values()).map(|stored| stored.segment.stored_pages()).sum()
}

/// Adds one page to the runs.
fn extend(runs: &mut Vec<Run>, at: u64, offset: u64) {
    match runs.last_mut() {
        Some(last) if (last.bytes.end, last.offset + last.length()) == (at, offset) => last.bytes.end += PAGE,
        _ => runs.push(Run { bytes: at..at + PAGE, offset }),
    }
}

fn load_pages(objects: &impl Objects, image: &Image, relatives: &[Relative]) -> Result<Vec<Arc<PageIndex>>> {
    let mut pages = Vec::new();
    for process in &image.processes {
        let known: Vec<_> = relatives.iter().filter_map(|each| each.loaded.pages_of(process.kin.pid)).collect();
        let mut index = PageIndex::new();
        for (base, id) in process.living().iter().flat_map(|living| &living.memory.segments) {
            let stored = match known.iter().filter_map(|index| index.get(base)).find(|stored| stored.id == *id) {
                Some(stored) => stored.clone(),
                None => Stored::new(*id, Segment::load(objects, *id)?),
            };
            index.insert(*base, stored);
        }
        pages.push(Arc::new(index));
    }
    Ok(pages)
}

impl Run {
    fn length(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }
}

impl Refill {
    pub fn bytes(&self) -> u64 {
        self.blobs.iter().flat_map(|(_, runs)| runs).map(Run::length).sum()
    }

    /// Writes the pages into a zygote whose staging area starts at `staging`.
    pub fn write(self, store: &Store, zygote: i32, staging: u64) -> Result<()> {
        let write_all = |blobs: &[(Id, Vec<Run>)]| -> Result<()> {
            for (id, runs) in blobs {
                let mut wanted = PageSet::default();
                runs.iter().for_each(|run| wanted.insert(pages::within(0, &run.bytes)));
                let blob = store.get_pages(*id, |page| page < pages::PAGES && wanted.contains(page))?;
                let blob = blob.as_ref();
                let part = |run: &Run| {
                    Some((staging + run.offset, blob.get(run.bytes.start as usize..run.bytes.end as usize)?))
                };
                let parts: Vec<_> =
                    runs.iter().map(part).collect::<Option<_>>().context("a blob of pages is too short")?;
                Tracee(zygote).write_parts(&parts).context("filling a zygote's memory")?;
            }
            Ok(())
        };
        let workers = match self.bytes() / MIN_SHARE_BYTES {
            0 | 1 => 1,
            most => std::thread::available_parallelism().map_or(1, usize::from).min(most.min(8) as usize),
        };
        std::thread::scope(|scope| {
            let mut shares = self.blobs.chunks(self.blobs.len().div_ceil(workers).max(1));
            let own = shares.next().unwrap_or_default();
            let helpers: Vec<_> = shares.map(|share| scope.spawn(move || write_all(share))).collect();
            write_all(own)?;
            helpers
                .into_iter()
                .try_for_each(|helper| helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}
