//! The general registers.

use bytemuck::{Pod, Zeroable};

use super::INSTRUCTION_BYTES;
use crate::waits::RESTART;

/// The kernel's `user_pt_regs`, then the system call that the thread is in, and that call's first argument.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Registers([u64; 36]);

const NUMBER: usize = 8;
const CALLS: usize = 19;
const ON_FAILURE: usize = 20;
const SP: usize = 31;
const PC: usize = 32;
const PSTATE: usize = 33;
const CALL: usize = 34;
/// x0 holds the result by then.
const FIRST_ARGUMENT: usize = 35;

const IS_32_BIT: u64 = 1 << 4;

impl Registers {
    pub(super) const KERNEL_BYTES: usize = 8 * CALL;

    /// From the kernel's set, which for a 32-bit program is shorter.
    pub(super) fn from_kernel(bytes: &[u8]) -> Self {
        let mut registers = Self::zeroed();
        bytemuck::bytes_of_mut(&mut registers)[..bytes.len()].copy_from_slice(bytes);
        registers.0[PSTATE] |= if bytes.len() < Self::KERNEL_BYTES { IS_32_BIT } else { 0 };
        registers.set_syscall(-1);
        registers
    }

    pub fn ip(&self) -> u64 {
        self.0[PC]
    }

    pub fn set_ip(&mut self, ip: u64) {
        const BRANCH_TYPE: u64 = 3 << 10;
        self.0[PC] = ip;
        self.0[PSTATE] &= !BRANCH_TYPE;
    }

    pub fn sp(&self) -> u64 {
        self.0[SP]
    }

    pub fn is_64_bit(&self) -> bool {
        self.0[PSTATE] & IS_32_BIT == 0
    }

    /// The system call that the thread was stopped on its way out of.
    pub fn syscall(&self) -> Option<i64> {
        Some(self.0[CALL] as i64).filter(|number| *number >= 0)
    }

    pub fn set_syscall(&mut self, number: i64) {
        self.0[CALL] = number as u64;
        if number >= 0 {
            self.0[NUMBER] = number as u64;
        }
    }

    pub fn result(&self) -> i64 {
        self.0[0] as i64
    }

    pub fn set_result(&mut self, result: i64) {
        self.0[0] = result as u64;
    }

    /// Ends the system call with this result, whatever would have become of it.
    pub fn finish_call(&mut self, result: i64) {
        self.set_result(result);
        self.set_syscall(-1);
    }

    pub fn arguments(&self) -> [u64; 6] {
        std::array::from_fn(|index| self.0[if index == 0 { FIRST_ARGUMENT } else { index }])
    }

    pub fn set_argument(&mut self, index: usize, value: u64) {
        self.0[if index == 0 { FIRST_ARGUMENT } else { index }] = value;
    }

    /// Whether its call may have been answered with `ERESTARTNOINTR`, which looks like any plain restart.
    pub fn is_sent_back(&self) -> bool {
        self.syscall().is_some() && self.result() == RESTART
    }

    /// These registers, changed to run the calls at `calls` with the runner in `code`.
    pub fn running(mut self, code: u64, calls: u64) -> Self {
        self.set_ip(code);
        self.0[CALLS] = calls;
        self.0[ON_FAILURE] = 0;
        self.set_syscall(-1);
        self
    }

    /// These registers of a thread in a system call, changed to make another from the same instruction.
    pub fn calling(mut self, number: i32, arguments: [u64; 6]) -> Self {
        self.0[PC] -= INSTRUCTION_BYTES;
        self.0[NUMBER] = number as u64;
        self.0[..arguments.len()].copy_from_slice(&arguments);
        self.set_syscall(-1);
        self
    }

    /// Has a thread in `rt_sigaction` make that call through a stub instead.
    pub fn divert_to(&mut self, stub: u64) {
        *self = self.rewound();
        self.set_ip(stub + super::stub::STAND_IN);
    }

    /// The call that an `svc` makes with these registers.
    pub(super) fn number(&self) -> i64 {
        self.0[NUMBER] as i64
    }

    /// Declares that the instruction before the next has made a call with this first argument.
    pub(super) fn after_call(mut self, first_argument: u64) -> Self {
        (self.0[CALL], self.0[FIRST_ARGUMENT]) = (self.0[NUMBER], first_argument);
        self
    }

    /// These registers of a thread in a system call, as they were just before it.
    pub(super) fn rewound(self) -> Self {
        self.calling(self.number() as i32, self.arguments())
    }

    /// All that a signal's frame has of them, but the flags.
    pub(super) fn saved_bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0[..=PC])
    }

    pub(super) fn push(&mut self, bytes: u64) {
        self.0[SP] -= bytes;
    }
}
