//! Batches of system calls for another process to make by itself, since stepping each by ptrace is slow.

use bytemuck::{Pod, Zeroable};

/// Not system calls: operations of the runner in `arch`.
pub const COPY: i32 = -2;
pub const STOP: i32 = -1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Call {
    pub number: i32,
    may_fail: u32,
    pub arguments: [u64; 6],
    pub result: i64,
}

impl Call {
    pub fn new<const N: usize>(number: libc::c_long, given: [u64; N]) -> Self {
        let mut arguments = [0; 6];
        arguments[..N].copy_from_slice(&given);
        Self { number: number as i32, may_fail: 0, arguments, result: 0 }
    }

    pub fn prctl(option: i32, value: u64) -> Self {
        Self::new(libc::SYS_prctl, [option as u64, value])
    }

    pub fn copy(to: u64, from: u64, bytes: u64) -> Self {
        Self::new(COPY.into(), [to, from, bytes])
    }

    /// Ends a batch by sending the thread `signal`, for its tracer to see.
    pub fn stop(signal: i32) -> Self {
        Self::new(STOP.into(), [0, signal as u64])
    }

    /// Lets it through a sandbox's filters. The pass is the sixth argument. `mmap` needs that, so it has the pass's
    /// high word above its descriptor, where the kernel doesn't look.
    pub fn with_pass(mut self, pass: u64) -> Self {
        const LOW: u64 = u32::MAX as u64;
        match self.number.into() {
            libc::SYS_mmap => self.arguments[4] = pass & !LOW | self.arguments[4] & LOW,
            _ => self.arguments[5] = pass,
        }
        self
    }

    pub fn may_fail(self) -> Self {
        Self { may_fail: 1, ..self }
    }
}

/// The bytes of calls and their data, laid out for the address `base` of the process that will make them.
pub struct Script {
    base: u64,
    bytes: Vec<u8>,
}

impl Script {
    pub fn new(base: u64) -> Self {
        Self { base, bytes: Vec::new() }
    }

    /// Adds bytes and returns their address.
    pub fn bytes(&mut self, bytes: &[u8]) -> u64 {
        self.bytes.resize(self.bytes.len().next_multiple_of(16), 0);
        let address = self.base + self.bytes.len() as u64;
        self.bytes.extend_from_slice(bytes);
        address
    }

    pub fn value<T: Pod>(&mut self, value: T) -> u64 {
        self.bytes(bytemuck::bytes_of(&value))
    }

    pub fn calls(&mut self, calls: &[Call]) -> u64 {
        self.bytes(bytemuck::cast_slice(calls))
    }

    pub fn read<T: Pod>(&self, address: u64) -> T {
        bytemuck::pod_read_unaligned(&self.bytes[(address - self.base) as usize..][..size_of::<T>()])
    }

    pub fn base(&self) -> u64 {
        self.base
    }

    pub fn contents(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}
