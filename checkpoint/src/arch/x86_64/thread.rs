//! Reads and writes a stopped thread's state, all of which the kernel shows as it is.

use std::io;

use anyhow::{Result, ensure};
use bytemuck::Zeroable;

use super::Registers;
use crate::freeze::Task;
use crate::inject::Site;
use crate::obstacle;
use crate::sys::checked;
use crate::sys::ptrace::Tracee;

/// The register set that holds floating-point, vector and protection-key state.
const NT_X86_XSTATE: u32 = 0x202;
/// The largest register save area of any current CPU, with room to spare.
const MAX_EXTENDED_BYTES: usize = 16 << 10;

impl Tracee {
    pub fn registers(self) -> io::Result<Registers> {
        let mut registers = Registers::zeroed();
        // SAFETY: the kernel fills a `user_regs_struct`.
        checked(unsafe { libc::ptrace(libc::PTRACE_GETREGS, self.0, 0, &raw mut registers) }).map(|_| registers)
    }

    pub fn set_registers(self, registers: Registers) -> io::Result<()> {
        // SAFETY: the kernel reads a `user_regs_struct`.
        checked(unsafe { libc::ptrace(libc::PTRACE_SETREGS, self.0, 0, &raw const registers) }).map(drop)
    }
}

/// What injected calls would destroy, besides the general registers.
#[derive(Default)]
pub struct Kept {}

pub fn take_over(_: &mut Task, _: Option<&str>) -> Result<()> {
    Ok(())
}

pub fn confirm_call(_: &mut Task, _: &Site) -> Result<()> {
    Ok(())
}

pub fn put_back(task: &mut Task) -> Result<()> {
    Ok(task.tracee.set_registers(task.registers)?)
}

/// Floating-point and vector registers, without trailing zeros.
pub fn extended_registers(task: &Task) -> Result<Vec<u8>> {
    let features = task.status.text("x86_Thread_features").unwrap_or_default();
    ensure!(!features.contains("shstk"), obstacle::held("a shadow stack"));
    let mut bytes = [0; MAX_EXTENDED_BYTES];
    let used = task.tracee.register_set(NT_X86_XSTATE, &mut bytes)?;
    Ok(bytes[..bytes[..used].iter().rposition(|byte| *byte != 0).map_or(0, |last| last + 1)].to_vec())
}

pub fn set_extended_registers(task: &mut Task, trimmed: &[u8]) -> Result<()> {
    let mut bytes = trimmed.to_vec();
    bytes.resize(MAX_EXTENDED_BYTES, 0);
    Ok(task.tracee.set_register_set(NT_X86_XSTATE, &bytes)?)
}
