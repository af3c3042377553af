//! Gives a process a stub without stopping it. Nearly every program sets an action as it starts, and on a busy machine
//! the stops of a diversion would take longer than the rest of that start.
//!
//! This stub goes into the padding that ends the C library's code, so nothing has to be mapped.

use std::fs::File;
use std::io::Read;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use bytemuck::Pod;
use rustix::fs::{Mode, OFlags};

use super::Header;
use crate::STUB_PASS;
use crate::arch::stub;
use crate::memory::{Mapping, Maps};
use crate::signals::Action;

/// Installs a stub for a process that waits in its first `rt_sigaction`, and wraps the action at `new`. The kernel can
/// then go on with the call. After a failure, the call must be diverted.
///
/// `process` is its folder under `/proc`. It must have one thread and no handler. `site` is where the call returns to.
pub fn patch_sigaction(process: BorrowedFd, site: u64, new: u64) -> Result<()> {
    let open = |name, flags| rustix::fs::openat(process, name, flags | OFlags::CLOEXEC, Mode::empty()).map(File::from);
    let (memory, mut text) = (open("mem", OFlags::RDWR)?, Vec::with_capacity(8192));
    open("maps", OFlags::RDONLY)?.read_to_end(&mut text)?;
    let maps = Maps::parse(&text)?;
    // A C library passes a copy of the program's action, so no one sees that change.
    let code = maps.0.iter().find(|mapping| mapping.range.contains(&site) && mapping.is_libc_code());
    let code = code.context("the call is not the C library's")?;
    let (stub, before_site) = (place_in(code), site - 8);
    ensure!(end_of_code(&memory, &maps, code, site)? <= stub, "there is too little padding");
    ensure!(read::<Header>(&memory, stub)?.signature != STUB_PASS, "another call site has the padding");

    let (bytes, action) = (read(&memory, before_site)?, read::<Action>(&memory, new)?);
    let patch =
        stub::patched(bytes, site, stub).filter(|_| stub::is_patchable(bytes)).context("it can't be patched")?;
    let header = Header { signature: STUB_PASS, site, restorer: stub::restorer(action) };
    memory.write_all_at(&stub::code(header, stub).context("the padding is out of reach")?, stub)?;
    memory.write_all_at(&patch, before_site)?;
    Ok(memory.write_all_at(bytemuck::bytes_of(&stub::wrapped(action, stub)), new)?)
}

/// Where this mapping of a C library's code would have a stub.
pub fn place_in(code: &Mapping) -> u64 {
    code.range.end - stub::BYTES as u64
}

fn read<T: Pod>(memory: &File, address: u64) -> Result<T> {
    let mut value = T::zeroed();
    memory.read_exact_at(bytemuck::bytes_of_mut(&mut value), address)?;
    Ok(value)
}

/// The address at which the ELF segment ends that `site` is in.
fn end_of_code(memory: &File, maps: &Maps, code: &Mapping, site: u64) -> Result<u64> {
    const MOST_SEGMENTS: u16 = 64;
    let is_start = |mapping: &&Mapping| mapping.name == code.name && mapping.offset == 0 && mapping.range.start <= site;
    let base = maps.0.iter().rfind(is_start).context("its ELF header isn't mapped")?.range.start;
    let table = base.wrapping_add(read(memory, base + std::mem::offset_of!(libc::Elf64_Ehdr, e_phoff) as u64)?);
    let count: u16 = read(memory, base + std::mem::offset_of!(libc::Elf64_Ehdr, e_phnum) as u64)?;
    for index in 0..u64::from(count.min(MOST_SEGMENTS)) {
        let entry = table.wrapping_add(index * size_of::<libc::Elf64_Phdr>() as u64);
        let [kind_and_flags, _, address, _, _, size, _]: [u64; 7] = read(memory, entry)?;
        let start = base.saturating_add(address);
        if kind_and_flags as u32 == libc::PT_LOAD && (start..start.saturating_add(size)).contains(&site) {
            return Ok(start.saturating_add(size));
        }
    }
    anyhow::bail!("no segment has the call")
}
