//! An address space: its regions, the pages that only it has, and where its parts lie.

mod blueprint;
pub(crate) mod compaction;
mod kernel;
mod loaded;
mod maps;
pub(crate) mod pagemap;
pub(crate) mod pages;
mod regions;
pub(crate) mod remap;
pub(crate) mod rings;
pub(crate) mod shared;
mod untouched;
mod watch;

use std::ops::Range;

use anyhow::Result;
pub use blueprint::{Blueprint, Placement, Plan, Window};
use coppice_trace::{Id, OsText, codec};
pub use kernel::KernelPages;
pub use loaded::{Loaded, Refill, Relative};
pub use maps::{Mapping, Maps};
pub use pages::Segment;
pub use regions::{Backing, Region, check_segments};
use serde::{Deserialize, Serialize};
pub use watch::Watch;

use crate::arch::address_space_end;
use crate::files::{Collector, FileIndex};
use crate::proc::{self, Stat};
use crate::script::{Call, Script};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    pub regions: Vec<Region>,
    /// The address and page table of each 2 MiB that has stored pages.
    pub segments: Vec<(u64, Id)>,
    /// Pages that fault when touched, although their region doesn't say so.
    pub guards: Vec<Range<u64>>,
    /// The C library's code, then the program's own: where its system calls are made from.
    pub calling_code: Vec<Range<u64>>,
    pub executable: FileIndex,
    kernel_pages_at: u64,
    /// The addresses of the kernel's `prctl_mm_map`, in its order.
    landmarks: [u64; 11],
    #[serde(with = "serde_bytes")]
    auxiliary_vector: Vec<u8>,
    /// The marks of its [random generators](crate::generators). An image of version 1 doesn't say.
    #[serde(deserialize_with = "codec::since::<2, _, _>")]
    pub marks: Option<Vec<u64>>,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub rings: Vec<rings::Ring>,
    /// The anonymous regions that the process has named.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    names: Vec<(Range<u64>, OsText)>,
}

impl Memory {
    /// Everything but the pages, which [`Watch`] adds once all else is known to be capturable.
    pub fn capture(
        pid: i32,
        maps: &Maps,
        advice: &[u16],
        stat: &Stat,
        brk: u64,
        files: &mut Collector,
    ) -> Result<Self> {
        let mut landmarks = [brk; 11];
        for (landmark, field) in landmarks.iter_mut().zip([26, 27, 45, 46, 47, 0, 28, 48, 49, 50, 51]) {
            if field != 0 {
                *landmark = stat.field(field)?;
            }
        }
        Ok(Self {
            executable: files.add_link(&format!("/proc/{pid}/exe"))?,
            regions: regions::capture(pid, maps, advice, files)?,
            segments: Vec::new(),
            guards: Vec::new(),
            calling_code: maps.calling_code(landmarks[0]),
            kernel_pages_at: KernelPages::this()?.0.find_in(maps)?,
            landmarks,
            auxiliary_vector: proc::read_bytes(&format!("/proc/{pid}/auxv"))?,
            marks: None,
            rings: Vec::new(),
            names: maps.0.iter().filter_map(|mapping| Some((mapping.range.clone(), mapping.given_name()?))).collect(),
        })
    }

    /// Every address range that the process uses.
    pub fn occupied(&self, kernel: &KernelPages) -> impl Iterator<Item = Range<u64>> {
        let kernel_pages = self.kernel_pages_at..self.kernel_pages_at + kernel.length();
        self.regions.iter().map(Region::range).chain([kernel_pages])
    }

    pub fn vdso_end(&self, kernel: &KernelPages) -> u64 {
        self.kernel_pages_at + kernel.length()
    }

    /// Turns a copy of the zygote into this address space. All of the zygote goes but `arena`.
    pub fn restore(&self, from: &Source, script: &mut Script, calls: &mut Vec<Call>) -> Result<()> {
        let (kernel, kernel_pages_at) = KernelPages::this()?;
        let mut kept = [from.arena.clone(), *kernel_pages_at..kernel_pages_at + kernel.length()];
        kept.sort_by_key(|range| range.start);
        for (start, end) in [(0, kept[0].start), (kept[0].end, kept[1].start), (kept[1].end, address_space_end())] {
            if start < end {
                calls.push(Call::new(libc::SYS_munmap, [start, end - start]));
            }
        }
        // By way of a third place, since the two may overlap.
        kernel.relocate(*kernel_pages_at, from.parking, calls);
        kernel.relocate(from.parking, self.kernel_pages_at, calls);
        regions::restore(&self.regions, &self.guards, from, calls);
        for (ring, parking) in rings::parked(&self.rings, from.rings) {
            calls.push(regions::remap(parking, ring.address, ring.length()));
        }
        for (Range { start, end }, name) in &self.names {
            let name = script.bytes(&[name.bytes(), &[0]].concat());
            calls.push(Call::new(libc::SYS_prctl, [libc::PR_SET_VMA as u64, 0, *start, end - start, name]));
        }

        let vector = script.bytes(&self.auxiliary_vector);
        let sizes = self.auxiliary_vector.len() as u64 | ((from.number_of)(self.executable, false) as u64) << 32;
        let map = script.bytes(bytemuck::cast_slice(&[&self.landmarks[..], &[vector, sizes]].concat()));
        calls.push(Call::new(libc::SYS_prctl, [libc::PR_SET_MM as u64, libc::PR_SET_MM_MAP as u64, map, 13 * 8]));
        Ok(())
    }
}

/// What a process that is being rebuilt has to make its memory from.
pub struct Source<'a> {
    pub arena: Range<u64>,
    /// Free room in the arena for the kernel's pages.
    pub parking: u64,
    /// Where its rings of asynchronous I/O are in the arena.
    pub rings: u64,
    /// Lets a call through the sandbox's filters.
    pub pass: u64,
    /// The address from which placements are counted.
    pub staging: u64,
    pub placements: &'a [Placement],
    /// The descriptor under which a file is open, for writing or not.
    pub number_of: &'a dyn Fn(FileIndex, bool) -> i32,
}
