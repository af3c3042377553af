//! The frames of a detour, whose code lies in the vDSO with the runner's.

use anyhow::Result;
use bytemuck::{Pod, Zeroable};

use super::code::{AFTER_POLL, AFTER_TRANSFER};
use super::registers::SYSCALL_BYTES;
use super::{RED_ZONE, Registers};
use crate::arch::FollowUp;
use crate::freeze::Task;
use crate::inject::Site;

/// The address of a detour for the thread's call.
pub fn detour_for(_: &mut Task, site: &Site) -> Result<u64> {
    Ok(site.code)
}

impl Registers {
    /// Whether the thread is in a system call that it made from the detour in `code`.
    pub fn is_on_detour(&self, code: u64) -> bool {
        self.ip() == code + SYSCALL_BYTES
    }

    /// Moves an interrupted system call to the detour. The returned frame belongs at the new stack pointer.
    pub fn take_detour(&mut self, code: u64) -> DetourFrame {
        let [a, b, c, d, ..] = self.arguments();
        let frame = DetourFrame { operand: [0; 2], done: 0, arguments: [a, b, c, d], return_to: self.ip() };
        self.push(RED_ZONE + size_of::<DetourFrame>() as u64);
        self.set_ip(code + SYSCALL_BYTES);
        frame
    }

    /// Of a thread on the detour: makes its call the sequel of another. The prelude belongs at the new stack pointer.
    pub fn take_prelude(&mut self, code: u64, sequel: FollowUp, prelude: &mut Prelude) {
        let (offset, expected) = match sequel {
            FollowUp::AfterAllOf(bytes) => (AFTER_TRANSFER, bytes.min(i32::MAX as u64)),
            // No call transfers that many.
            FollowUp::Never => (AFTER_TRANSFER, i32::MAX as u64),
            FollowUp::WhenReady => (AFTER_POLL, 0),
        };
        let frame = DetourFrame { return_to: code + offset, ..self.take_detour(code) };
        *prelude = Prelude { frame, expected, number: self.syscall().unwrap_or(-1) as u64, ..*prelude };
    }

    /// Makes the prelude that was just taken wait for one `pollfd`.
    pub fn poll(&mut self, prelude: &mut Prelude, pollfd: u64, milliseconds: u64) {
        prelude.frame.operand[0] = pollfd;
        self.set_syscall(libc::SYS_poll);
        [self.sp(), 1, milliseconds].into_iter().enumerate().for_each(|(index, it)| self.set_argument(index, it));
    }

    /// The address of one of the headers of the prelude that was just taken.
    pub fn prelude_header(&self, index: usize) -> u64 {
        self.sp() + (size_of::<DetourFrame>() + index * size_of::<[u64; 7]>()) as u64
    }
}

/// Lets a system call be made again with other arguments, and then puts the original ones back.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DetourFrame {
    /// Room for a `timespec`, `iovec` or `pollfd` that an argument can point to.
    pub operand: [u64; 2],
    /// Bytes already transferred, which are added to the result.
    pub done: u64,
    pub arguments: [u64; 4],
    return_to: u64,
}

/// A second frame below a detour's, for a call that is made first. The rest fills the red zone between the two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Prelude {
    pub frame: DetourFrame,
    /// Room for a `msghdr` for each call.
    pub headers: [[u64; 7]; 2],
    expected: u64,
    /// The sequel's system call.
    number: u64,
}

impl Prelude {
    /// How far below the frame of its sequel it starts.
    pub const DEPTH: u64 = size_of::<Self>() as u64;
}

const _: () = assert!(size_of::<Prelude>() == size_of::<DetourFrame>() + RED_ZONE as usize);
