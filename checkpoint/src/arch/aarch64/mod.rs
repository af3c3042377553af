//! arm64.

pub mod code;
pub mod cpu;
pub mod detour;
mod registers;
pub mod stub;
pub mod thread;
mod vectors;

use bytemuck::{Pod, Zeroable};
pub use registers::Registers;

/// The system calls that not every processor has, or has under one number. Those that arm64 lacks have numbers that no
/// call has.
#[allow(non_upper_case_globals)]
pub mod calls {
    pub const SYS_arch_prctl: i64 = -101;
    pub const SYS_epoll_wait: i64 = -102;
    pub const SYS_poll: i64 = -103;
    pub const SYS_select: i64 = -104;
    pub const SYS_sendfile: i64 = 71;
    pub const IO_PGETEVENTS: i64 = 292;
}

pub const INVENTORY: &str = include_str!("inventory.txt");
/// The protection of code that can be entered only at marked places.
pub const GUARDED_CODE: u8 = libc::PROT_BTI as u8;

const INSTRUCTION_BYTES: u64 = 4;
/// `svc #0`
const SVC: u32 = 0xd400_0001;
/// Go keeps a frame pointer below the stack pointer.
const RED_ZONE: u64 = 16;

/// A kernel is built for 36 to 48 bits of addresses that it gives out unasked, and puts the stack at their end.
pub fn address_space_end() -> u64 {
    (rustix::param::linux_execfn().as_ptr() as u64).next_power_of_two()
}

/// The instruction `b`, unless `to` is out of its reach.
fn branch(from: u64, to: u64) -> Option<u32> {
    const REACH: i64 = 128 << 20;
    let distance = to.wrapping_sub(from) as i64;
    (-REACH..REACH).contains(&distance).then_some(0x1400_0000 | (distance >> 2) as u32 & 0x03ff_ffff)
}

/// Makes the instruction at `offset` of code for the address `base` a branch to `to`.
fn link(code: &mut [u8], base: u64, offset: u64, to: u64) -> Option<()> {
    let instruction = branch(base + offset, to)?.to_le_bytes();
    code[offset as usize..][..instruction.len()].copy_from_slice(&instruction);
    Some(())
}

/// The kernel's `epoll_event`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct EpollEvent {
    pub events: u32,
    padding: u32,
    pub data: u64,
}

impl EpollEvent {
    pub fn new(events: u32, data: u64) -> Self {
        Self { events, padding: 0, data }
    }
}
