//! x86-64.

pub mod code;
pub mod cpu;
pub mod detour;
mod registers;
pub mod stub;
pub mod thread;

use bytemuck::{Pod, Zeroable};
pub use registers::Registers;

/// The system calls that not every processor has, or has under one number.
pub mod calls {
    pub use libc::{SYS_arch_prctl, SYS_epoll_wait, SYS_poll, SYS_select, SYS_sendfile};
    pub const IO_PGETEVENTS: i64 = 333;
}

pub const INVENTORY: &str = include_str!("inventory.txt");
/// The protection of code that can be entered only at marked places.
pub const GUARDED_CODE: u8 = 0;
/// Leaf functions may keep data this far below the stack pointer.
const RED_ZONE: u64 = 128;

pub fn address_space_end() -> u64 {
    0x7fff_ffff_f000
}

/// The kernel's `epoll_event`, which only here has no padding.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct EpollEvent {
    pub events: u32,
    pub data: u64,
}

impl EpollEvent {
    pub fn new(events: u32, data: u64) -> Self {
        Self { events, data }
    }
}
