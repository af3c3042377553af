use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use super::checked;

/// The words of a ring's header, and the bytes of each event after it.
const SLOTS: usize = 1;
const HEAD: usize = 2;
pub const RING_HEADER_BYTES: u64 = 32;
pub const EVENT_BYTES: u64 = 32;

/// A context of asynchronous I/O in this process, whose address is that of its ring of events. It is never destroyed.
pub struct AioContext {
    ring: *mut u32,
    slots: u32,
}

impl AioContext {
    pub fn new(requests: u32) -> io::Result<Self> {
        let mut ring = std::ptr::null_mut::<u32>();
        // SAFETY: the kernel maps a ring, which starts with its header, and writes its address.
        unsafe {
            checked(libc::syscall(libc::SYS_io_setup, requests, &raw mut ring))?;
            Ok(Self { ring, slots: ring.add(SLOTS).read_volatile() })
        }
    }

    pub fn slots(&self) -> u32 {
        self.slots
    }

    pub fn range(&self) -> Range<u64> {
        self.ring as u64..self.ring as u64 + RING_HEADER_BYTES + u64::from(self.slots) * EVENT_BYTES
    }

    /// Adds up to `count` events by reading nothing from a file, and says how many.
    pub fn add_events(&self, file: BorrowedFd, count: u32, pass: u64) -> io::Result<u32> {
        // An `iocb` whose opcode and length are zero.
        let request = [0, 0, (file.as_raw_fd() as u64) << 32, 0, 0, 0, 0, 0].map(std::cell::Cell::new);
        let requests = vec![request.as_ptr(); count as usize];
        // SAFETY: the kernel reads that many pointers, and writes only into the request that they point to.
        checked(unsafe { libc::syscall(libc::SYS_io_submit, self.ring, count, requests.as_ptr(), 0, 0, pass) })
            .map(|count| count as u32)
    }

    /// Takes the events before this slot as read.
    pub fn set_head(&self, slot: u32) {
        // SAFETY: the header is mapped, and this word is the process's to write.
        unsafe { self.ring.add(HEAD).write_volatile(slot) };
    }

    pub fn overwrite(&self, slot: u32, event: [u64; 4]) {
        assert!(slot < self.slots, "outside the ring");
        // SAFETY: the ring has that slot, after a header as long as one event.
        unsafe { self.ring.cast::<[u64; 4]>().add(1 + slot as usize).write_volatile(event) };
    }
}
