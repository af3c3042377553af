//! Pages that are mapped into a process for code of ours.

use std::io;

use anyhow::{Result, ensure};

use crate::freeze::Task;
use crate::memory::{Mapping, Maps};
use crate::script::Call;
use crate::sys::page_size;
use crate::sys::ptrace::Tracee;

const PROTECTION: i32 = libc::PROT_READ | libc::PROT_EXEC;
/// Neighbours merge into one mapping. A longer one is a compiler's.
const MOST_PAGES: u64 = 16;

/// The pages that may hold code of ours.
pub fn candidates(maps: &Maps) -> impl Iterator<Item = u64> {
    let may_be_ours = |mapping: &&Mapping| {
        mapping.is_named("")
            && i32::from(mapping.protection) == PROTECTION
            && mapping.range.end - mapping.range.start <= MOST_PAGES * page_size()
    };
    maps.0.iter().filter(may_be_ours).flat_map(|mapping| mapping.range.clone().step_by(page_size() as usize))
}

/// Has a thread that is stopped in a system call map one.
pub fn map(task: &mut Task, hint: u64, pass: u64) -> Result<u64> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    let call = Call::new(libc::SYS_mmap, [hint, page_size(), PROTECTION as u64, flags as u64]);
    let page = task.make_call(call.with_pass(pass))?;
    ensure!(page > 0, "it has no room for one more page");
    task.has_mapped = true;
    Ok(page as u64)
}

/// Writes code to such a page. The first word goes last, since another thread's call may be looking for it.
pub fn write(tracee: Tracee, address: u64, code: &[u8]) -> io::Result<()> {
    let mut words = code.as_chunks().0.iter().enumerate().rev();
    words.try_for_each(|(index, word)| tracee.poke(address + 8 * index as u64, u64::from_ne_bytes(*word)))
}
