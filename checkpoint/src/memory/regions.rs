//! The mappings of a process, with their protection and advice.

use std::ops::Range;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::pages::overlap;
use super::{Mapping, Maps, Source, kernel};
use crate::files::{Collector, FileIndex};
use crate::obstacle;
use crate::script::Call;
use crate::sys::page_size;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    pub start: u64,
    pub end: u64,
    pub protection: u8,
    pub advice: u16,
    pub backing: Backing,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Backing {
    Anonymous,
    /// The pages that the process has written are stored; the rest are the file's.
    Private {
        file: FileIndex,
        offset: u64,
    },
    Shared {
        file: FileIndex,
        offset: u64,
        may_write: bool,
    },
    SystemV {
        id: u64,
        may_write: bool,
    },
    /// One of [`super::Memory::rings`].
    Ring,
    /// More of the System V segment of the region before it.
    SystemVRest {
        may_write: bool,
    },
}

pub mod advice {
    pub const GROWS_DOWN: u16 = 1;
    pub const DONT_FORK: u16 = 1 << 1;
    pub const WIPE_ON_FORK: u16 = 1 << 2;
    pub const DROPPABLE: u16 = 1 << 3;
    pub const SEALED: u16 = 1 << 4;
    pub const LOCKED: u16 = 1 << 5;
    pub const DONT_DUMP: u16 = 1 << 6;
    pub const HUGE: u16 = 1 << 7;
    pub const NOT_HUGE: u16 = 1 << 8;
    pub const LOCKED_ON_FAULT: u16 = 1 << 9;
    pub const SEQUENTIAL: u16 = 1 << 10;
    pub const RANDOM: u16 = 1 << 11;
    pub const MERGEABLE: u16 = 1 << 12;
    /// It was mapped without `MAP_NORESERVE`.
    pub const RESERVED: u16 = 1 << 13;
    /// It is code that can be entered only at marked places.
    pub const GUARDED: u16 = 1 << 14;
    /// These change no result of a sound program.
    pub const HINTS: u16 = HUGE | NOT_HUGE | SEQUENTIAL | RANDOM | MERGEABLE | RESERVED | GUARDED;

    /// From a flag in `smaps`.
    pub fn from_flag(flag: &str) -> u16 {
        let flags = ["gd", "dc", "wf", "dp", "sl", "lo", "dd", "hg", "nh", "lf", "sr", "rr", "mg", "", "bt"];
        flags.iter().position(|known| *known == flag).map_or(0, |bit| 1 << bit)
    }
}

impl Region {
    pub fn range(&self) -> Range<u64> {
        self.start..self.end
    }

    /// Whether it can be made by moving plain anonymous memory into place.
    pub fn is_plain(&self) -> bool {
        self.backing == Backing::Anonymous && self.advice & (advice::GROWS_DOWN | advice::DROPPABLE) == 0
    }

    /// Whether a restore maps it, with `length` bytes of room, without `MAP_NORESERVE`. The kernel refuses that for more
    /// than the machine has.
    pub fn is_reserved(&self, length: u64) -> bool {
        static MEMORY: LazyLock<u64> = LazyLock::new(|| rustix::system::sysinfo().totalram);
        self.advice & advice::RESERVED != 0 && length <= *MEMORY
    }

    pub fn is_executable(&self) -> bool {
        self.protection & libc::PROT_EXEC as u8 != 0
    }

    /// Whether the process can write to it, and no other sees that.
    pub fn is_writable(&self) -> bool {
        self.protection & libc::PROT_WRITE as u8 != 0
            && matches!(self.backing, Backing::Anonymous | Backing::Private { .. })
    }

    /// The call that empties it, if its process has asked for that to happen in a child.
    pub fn wipe(&self) -> Option<Call> {
        let arguments = [self.start, self.end - self.start, libc::MADV_DONTNEED_LOCKED as u64];
        // The kernel refuses that for memory that is sealed and read-only, where no generator can be.
        let is_fixed = self.advice & advice::SEALED != 0 && !self.is_writable();
        (self.advice & advice::WIPE_ON_FORK != 0 && !is_fixed).then(|| Call::new(libc::SYS_madvise, arguments))
    }

    pub fn is_stack(&self) -> bool {
        self.advice & advice::GROWS_DOWN != 0
    }

    /// The file that must be open to map it, and whether for writing.
    pub fn file(&self) -> Option<(FileIndex, bool)> {
        match self.backing {
            Backing::Anonymous | Backing::SystemV { .. } | Backing::SystemVRest { .. } | Backing::Ring => None,
            Backing::Private { file, .. } => Some((file, false)),
            Backing::Shared { file, may_write, .. } => Some((file, may_write)),
        }
    }
}

pub fn capture(pid: i32, maps: &Maps, advice: &[u16], files: &mut Collector) -> Result<Vec<Region>> {
    let mut regions = Vec::new();
    for (mapping, advice) in maps.0.iter().zip(advice).filter(|(mapping, _)| !kernel::owns(mapping)) {
        let offset = mapping.offset;
        let backing = match mapping.name.bytes() {
            b"" | b"[heap]" | b"[stack]" | b"/dev/zero" if !mapping.is_shared => Backing::Anonymous,
            name if name.starts_with(b"[anon:") => Backing::Anonymous,
            name if name.starts_with(b"/[aio]") => Backing::Ring,
            name if name.starts_with(b"/SYSV") && offset == 0 => {
                Backing::SystemV { id: mapping.inode, may_write: mapping.may_write(pid) }
            }
            name if name.starts_with(b"/SYSV") => {
                let leads_up = |other: &Mapping| {
                    (other.range.end, other.inode, &other.name) == (mapping.range.start, mapping.inode, &mapping.name)
                        && other.offset + (other.range.end - other.range.start) == offset
                };
                ensure!(maps.0.iter().any(leads_up), obstacle::held(PART_OF_A_SEGMENT));
                Backing::SystemVRest { may_write: mapping.may_write(pid) }
            }
            name if !name.starts_with(b"/") && !name.starts_with(b"[anon_shmem:") => {
                bail!(obstacle::held(format!("the mapping {}", mapping.name)))
            }
            _ if mapping.is_shared => {
                Backing::Shared { file: files.add_mapping(pid, mapping)?, offset, may_write: mapping.may_write(pid) }
            }
            _ => Backing::Private { file: files.add_mapping(pid, mapping)?, offset },
        };
        let Range { start, end } = mapping.range;
        regions.push(Region { start, end, protection: mapping.protection, advice: *advice, backing });
    }
    Ok(regions)
}

const PART_OF_A_SEGMENT: &str = "part of a System V segment";

/// A segment can only be attached whole. `size_of` gives the size of the one with an id.
pub fn check_segments(regions: &[Region], size_of: impl Fn(u64) -> Option<u64>) -> Result<()> {
    for run in regions.chunk_by(|_, next| matches!(next.backing, Backing::SystemVRest { .. })) {
        if let Backing::SystemV { id, .. } = run[0].backing {
            let length = run[run.len() - 1].end - run[0].start;
            ensure!(
                size_of(id).is_some_and(|size| size.next_multiple_of(page_size()) == length),
                obstacle::held(PART_OF_A_SEGMENT)
            );
        }
    }
    Ok(())
}

pub fn remap(from: u64, to: u64, length: u64) -> Call {
    Call::new(libc::SYS_mremap, [from, length, length, (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64, to])
}

pub fn restore(regions: &[Region], guards: &[Range<u64>], from: &Source, calls: &mut Vec<Call>) {
    const WRITABLE: u8 = (libc::PROT_READ | libc::PROT_WRITE) as u8;
    const MADV_GUARD_INSTALL: u64 = 102;
    let mut placements = from.placements.iter().peekable();
    for region in regions.iter().filter(|region| region.backing != Backing::Ring) {
        while placements.next_if(|placement| placement.target.end <= region.start).is_some() {}
        let (start, length) = (region.start, region.end - region.start);
        let protection = match placements.peek().filter(|placement| placement.target.start <= start) {
            None => {
                calls.extend(map(region, region.protection, from));
                match region.backing {
                    Backing::SystemV { may_write, .. } | Backing::SystemVRest { may_write } => {
                        if may_write {
                            WRITABLE
                        } else {
                            libc::PROT_READ as u8
                        }
                    }
                    _ => region.protection,
                }
            }
            Some(placement) if placement.copied.is_empty() => {
                if placement.target.start == start {
                    calls.push(remap(from.staging + placement.offset, start, placement.target.end - start));
                }
                WRITABLE
            }
            Some(placement) => {
                calls.extend(map(region, WRITABLE, from));
                let source = |address: u64| from.staging + placement.offset + (address - start);
                calls.extend(
                    placement.copied.iter().map(|run| Call::copy(run.start, source(run.start), run.end - run.start)),
                );
                WRITABLE
            }
        };
        let later = &guards[guards.partition_point(|guard| guard.end <= start)..];
        for guard in later.iter().take_while(|guard| guard.start < region.end) {
            let Range { start, end } = overlap(guard, &region.range());
            calls.push(Call::new(libc::SYS_madvise, [start, end - start, MADV_GUARD_INSTALL]));
        }
        let wanted =
            region.protection | if region.advice & advice::GUARDED == 0 { 0 } else { crate::arch::GUARDED_CODE };
        if protection != wanted {
            calls.push(Call::new(libc::SYS_mprotect, [start, length, wanted.into()]));
        }
        calls.extend(advise(region.range(), region.advice).map(|call| call.with_pass(from.pass)));
    }
}

/// The calls that give a new mapping this advice.
pub fn advise(range: Range<u64>, bits: u16) -> impl Iterator<Item = Call> {
    const SYS_MSEAL: libc::c_long = 462;
    let (start, length) = (range.start, range.end - range.start);
    let advise = |advice: i32| Call::new(libc::SYS_madvise, [start, length, advice as u64]);
    let follow_ups = [
        (advice::DONT_FORK, advise(libc::MADV_DONTFORK)),
        (advice::WIPE_ON_FORK, advise(libc::MADV_WIPEONFORK)),
        (advice::DONT_DUMP, advise(libc::MADV_DONTDUMP)),
        (advice::HUGE, advise(libc::MADV_HUGEPAGE).may_fail()),
        (advice::NOT_HUGE, advise(libc::MADV_NOHUGEPAGE).may_fail()),
        (advice::SEQUENTIAL, advise(libc::MADV_SEQUENTIAL)),
        (advice::RANDOM, advise(libc::MADV_RANDOM)),
        (advice::MERGEABLE, advise(libc::MADV_MERGEABLE).may_fail()),
        (advice::LOCKED, Call::new(libc::SYS_mlock2, [start, length, libc::MLOCK_ONFAULT.into()])),
        // This sets the flag even where there are pages that it can't bring in.
        (
            if bits & advice::LOCKED_ON_FAULT == 0 { advice::LOCKED } else { 0 },
            Call::new(libc::SYS_mlock, [start, length]).may_fail(),
        ),
        (advice::SEALED, Call::new(SYS_MSEAL, [start, length])),
    ];
    follow_ups.into_iter().filter(move |(bit, _)| bits & bit != 0).map(|(_, call)| call)
}

/// The call that maps a region. None for a ring, and for the rest of a segment that is attached as a whole.
fn map(region: &Region, protection: u8, from: &Source) -> Option<Call> {
    const MAP_DROPPABLE: i32 = 8;
    let (kind, offset) = match region.backing {
        Backing::Anonymous if region.advice & advice::DROPPABLE != 0 => (MAP_DROPPABLE | libc::MAP_ANONYMOUS, 0),
        Backing::Anonymous if region.is_stack() => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_GROWSDOWN, 0),
        Backing::Anonymous => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, 0),
        Backing::Ring | Backing::SystemVRest { .. } => return None,
        Backing::Private { offset, .. } => (libc::MAP_PRIVATE, offset),
        Backing::Shared { offset, .. } => (libc::MAP_SHARED, offset),
        Backing::SystemV { id, may_write } => {
            return Some(Call::new(
                libc::SYS_shmat,
                [id, region.start, if may_write { 0 } else { libc::SHM_RDONLY as u64 }],
            ));
        }
    };
    let number = region.file().map_or(-1, |(file, writable)| (from.number_of)(file, writable));
    // Only what can be written is counted.
    let counted = if protection & libc::PROT_WRITE as u8 != 0 { region.end - region.start } else { 0 };
    let reserve = if region.is_reserved(counted) { 0 } else { libc::MAP_NORESERVE };
    let flags = (kind | reserve | libc::MAP_FIXED_NOREPLACE) as u64;
    Some(Call::new(
        libc::SYS_mmap,
        [region.start, region.end - region.start, protection.into(), flags, number as u64, offset],
    ))
}
