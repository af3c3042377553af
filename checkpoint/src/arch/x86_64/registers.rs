//! The general registers.

use bytemuck::{Pod, Zeroable};

/// The kernel's `user_regs_struct`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Registers([u64; 27]);

const CODE_SEGMENT_64: u64 = 0x33;
pub const SYSCALL_BYTES: u64 = 2;

const R12: usize = 3;
const RBX: usize = 5;
const RAX: usize = 10;
const RCX: usize = 11;
const ORIG_RAX: usize = 15;
const RIP: usize = 16;
const CS: usize = 17;
const EFLAGS: usize = 18;
const RSP: usize = 19;
/// rdi, rsi, rdx, r10, r8, r9
const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];

impl Registers {
    pub fn ip(&self) -> u64 {
        self.0[RIP]
    }

    pub fn set_ip(&mut self, ip: u64) {
        self.0[RIP] = ip;
    }

    pub fn sp(&self) -> u64 {
        self.0[RSP]
    }

    pub fn is_64_bit(&self) -> bool {
        self.0[CS] == CODE_SEGMENT_64
    }

    /// The system call that the thread was stopped on its way out of.
    pub fn syscall(&self) -> Option<i64> {
        Some(self.0[ORIG_RAX] as i64).filter(|number| *number >= 0)
    }

    pub fn set_syscall(&mut self, number: i64) {
        self.0[ORIG_RAX] = number as u64;
    }

    pub fn result(&self) -> i64 {
        self.0[RAX] as i64
    }

    pub fn set_result(&mut self, result: i64) {
        self.0[RAX] = result as u64;
    }

    /// Ends the system call with this result, whatever would have become of it.
    pub fn finish_call(&mut self, result: i64) {
        self.set_result(result);
        self.set_syscall(-1);
    }

    pub fn arguments(&self) -> [u64; 6] {
        ARGUMENTS.map(|register| self.0[register])
    }

    pub fn set_argument(&mut self, index: usize, value: u64) {
        self.0[ARGUMENTS[index]] = value;
    }

    /// Whether its call was answered with `ERESTARTNOINTR`.
    pub fn is_sent_back(&self) -> bool {
        self.result() == -513
    }

    /// These registers, changed to run the calls at `calls` with the runner in `code`.
    pub fn running(mut self, code: u64, calls: u64) -> Self {
        const TRAP_FLAG: u64 = 1 << 8;
        self.0[RIP] = code + super::code::DETOUR_BYTES;
        self.0[RBX] = calls;
        self.0[R12] = 0;
        self.0[EFLAGS] &= !TRAP_FLAG;
        self.set_syscall(-1);
        self
    }

    /// These registers of a thread in a system call, changed to make another from the same instruction.
    pub fn calling(mut self, number: i32, arguments: [u64; 6]) -> Self {
        self.0[RIP] -= SYSCALL_BYTES;
        self.0[RAX] = number as u64;
        ARGUMENTS.into_iter().zip(arguments).for_each(|(register, value)| self.0[register] = value);
        self.set_syscall(-1);
        self
    }

    /// Has a thread in `rt_sigaction` make that call through a stub instead.
    pub fn divert_to(&mut self, stub: u64) {
        self.0[RCX] = self.ip();
        self.set_ip(stub + super::stub::FROM_DIVERSION);
        self.set_syscall(-1);
    }

    pub(super) fn push(&mut self, bytes: u64) {
        self.0[RSP] -= bytes;
    }
}
