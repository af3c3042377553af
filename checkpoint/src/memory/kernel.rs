//! The vDSO and its data pages. They can't be made, so the zygote's are moved to where the process had its own.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use coppice_trace::Id;
use serde::{Deserialize, Serialize};

use super::{Mapping, Maps};
use crate::arch::{self, CODE_BYTES};
use crate::obstacle;
use crate::script::Call;

pub(super) fn owns(mapping: &Mapping) -> bool {
    mapping.is_named("[vdso]") || mapping.name.bytes().starts_with(b"[vvar")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelPages {
    /// The offset and length of each mapping. The vDSO is the last.
    parts: Vec<(u64, u64)>,
    code: Id,
}

fn parts_of(maps: &Maps) -> (u64, Vec<(u64, u64)>) {
    let ranges: Vec<_> = maps.0.iter().filter(|mapping| owns(mapping)).map(|mapping| &mapping.range).collect();
    let start = ranges.first().map_or(0, |range| range.start);
    (start, ranges.iter().map(|range| (range.start - start, range.end - range.start)).collect())
}

impl KernelPages {
    /// This kernel's, and where this process has them.
    pub fn this() -> Result<&'static (Self, u64)> {
        static THIS: OnceLock<(KernelPages, u64)> = OnceLock::new();
        if let Some(known) = THIS.get() {
            return Ok(known);
        }
        let maps = Maps::read(std::process::id() as i32)?;
        let vdso = maps.named("[vdso]").context("the kernel provides no vDSO")?;
        let mut code = vec![0; (vdso.end - vdso.start) as usize - CODE_BYTES];
        File::open("/proc/self/mem")?.read_exact_at(&mut code, vdso.start)?;
        let (start, parts) = parts_of(&maps);
        Ok(THIS.get_or_init(|| (Self { parts, code: Id::of(&code) }, start)))
    }

    /// Puts the code for injected calls into this process's vDSO.
    pub fn install_code() -> Result<()> {
        let (pages, start) = Self::this()?;
        let memory = File::options().write(true).open("/proc/self/mem")?;
        Ok(memory.write_all_at(arch::code(), start + pages.length() - CODE_BYTES as u64)?)
    }

    pub fn find_in(&self, maps: &Maps) -> Result<u64> {
        let (start, parts) = parts_of(maps);
        ensure!(parts == self.parts, obstacle::lasting("had moved or unmapped part of its vDSO"));
        Ok(start)
    }

    pub fn length(&self) -> u64 {
        self.parts.last().map_or(0, |(offset, length)| offset + length)
    }

    pub fn relocate(&self, from: u64, to: u64, calls: &mut Vec<Call>) {
        calls.extend(
            self.parts.iter().map(|(offset, length)| super::regions::remap(from + offset, to + offset, *length)),
        );
    }
}
