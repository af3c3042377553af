//! What programs have learnt from the kernel's hardware capabilities.

use super::vectors::lengths;
use crate::arch::Cpu;
use crate::proc;

/// No program picks its code by these.
const NOT_INSTRUCTIONS: [&str; 2] = ["evtstrm", "ssbs"];

pub fn read_cpu() -> Cpu {
    let text = proc::read("/proc/cpuinfo").unwrap_or_default();
    let listed = text.lines().find_map(|line| Some(line.strip_prefix("Features")?.split_once(':')?.1));
    let names = listed.unwrap_or_default().split_ascii_whitespace().filter(|name| !NOT_INSTRUCTIONS.contains(name));
    // Programs are fitted to the length of the vectors, so no other will do.
    let lengths = lengths().map(|(name, bytes)| format!("{name} of {} bits", 8 * bytes));
    // SAFETY: only a number is passed.
    let saved_state_bytes = unsafe { libc::getauxval(libc::AT_MINSIGSTKSZ) } as u32;
    Cpu { features: names.map(str::to_owned).chain(lengths).collect(), saved_state_bytes }
}
