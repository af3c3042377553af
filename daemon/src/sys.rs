#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

const F_SETSIG: i32 = 10;

/// Has the allocator keep freed buffers of a few MiB. Faulting them in again would double the cost of a step's pages.
pub fn keep_buffers() {
    // SAFETY: these calls only set numbers, under the allocator's own lock.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 8 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 16 << 20);
        // Each arena keeps that much, and by default there are eight for every processor.
        libc::mallopt(
            libc::M_ARENA_MAX,
            std::thread::available_parallelism().map_or(1, |count| count.get().min(8) as i32),
        );
    }
}

/// Gives the kernel back what is free between the allocator's blocks.
pub fn release_buffers() {
    // SAFETY: this touches only free memory, under the allocator's own locks.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Whether some process has a file open for writing, which is when the kernel refuses a read lease. It can't tell for a
/// file of another user's.
pub fn has_writer(file: impl AsFd) -> bool {
    let number = file.as_fd().as_raw_fd();
    // SAFETY: only numbers are passed.
    unsafe {
        // A writer that comes during the lease would otherwise end this process with `SIGIO`.
        libc::fcntl(number, F_SETSIG, libc::SIGURG);
        if libc::fcntl(number, libc::F_SETLEASE, libc::F_RDLCK) == 0 {
            libc::fcntl(number, libc::F_SETLEASE, libc::F_UNLCK);
            return false;
        }
    }
    std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
}
