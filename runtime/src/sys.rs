#![allow(unsafe_code)]

use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

const F_SETSIG: i32 = 10;

/// Has a program start in a session of its own, with none of our signal settings and only its three descriptors.
pub fn start_afresh(command: &mut Command) -> &mut Command {
    // SAFETY: between fork and exec this makes only system calls, on values that live on its own stack.
    unsafe {
        command.pre_exec(|| {
            let (default_action, no_signals) = ([0u64; 4], 0u64);
            for signal in 1..=64 {
                let pass = coppice_checkpoint::STUB_PASS;
                libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0, size_of::<u64>(), pass);
            }
            libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, &no_signals, 0, size_of::<u64>());
            if libc::setsid() == -1
                || libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) == -1
            {
                return Err(std::io::Error::last_os_error());
            }
            Ok(())
        })
    }
}

/// After [`start_afresh`], makes the program's input its controlling terminal.
pub fn take_terminal(command: &mut Command) {
    // SAFETY: between fork and exec this makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)) };
}

/// Has a helper start in a user namespace, with every capability there. Entering it later would leave the helper's
/// memory in ours, and a restored process could not look into its init.
pub fn start_among(command: &mut Command, users: Arc<OwnedFd>) {
    use rustix::thread::{self, CapabilitySet, CapabilitySets};
    // SAFETY: between fork and exec this makes only system calls, on a descriptor that it keeps open.
    unsafe {
        command.pre_exec(move || {
            thread::move_into_link_name_space(users.as_fd(), None)?;
            let held = thread::capabilities(None)?;
            thread::set_capabilities(None, CapabilitySets { inheritable: held.permitted, ..held })?;
            let each = (0..64)
                .map(|bit| CapabilitySet::from_bits_retain(1 << bit))
                .filter(|one| held.permitted.contains(*one));
            Ok(each.into_iter().try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))?)
        })
    };
}

pub fn become_user(command: &mut Command, uid: u32, gid: u32, groups: &[u32]) {
    let groups = groups.to_vec();
    // SAFETY: between fork and exec this makes only system calls, with numbers and a list that it owns.
    unsafe {
        command.pre_exec(move || {
            let is_done = libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) == 0
                && libc::syscall(libc::SYS_setgid, gid) == 0
                && libc::syscall(libc::SYS_setuid, uid) == 0;
            if is_done { Ok(()) } else { Err(std::io::Error::last_os_error()) }
        })
    };
}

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

/// For signals that have no name, such as the real-time ones.
pub fn kill(pid: i32, signal: i32) {
    // SAFETY: only numbers are passed.
    unsafe { libc::kill(pid, signal) };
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

/// Without root, the daemon's own programs inherit its capabilities. A user's must not.
pub fn pass_on_no_capabilities(command: &mut Command) {
    // SAFETY: between fork and exec this makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::thread::clear_ambient_capability_set()?)) };
}

/// While it is kept, the end of this process kills a program's whole process group.
pub struct Leash {
    /// The kernel signals its owner once the pipe has no writer.
    theirs: PipeReader,
    _ours: PipeWriter,
}

impl Leash {
    /// After [`start_afresh`].
    pub fn on(command: &mut Command) -> std::io::Result<Self> {
        let (theirs, _ours) = std::io::pipe()?;
        let number = theirs.as_raw_fd();
        // SAFETY: between fork and exec this makes only system calls, with numbers.
        unsafe {
            command.pre_exec(move || {
                let settings = [
                    (libc::F_SETFD, 0),
                    (libc::F_SETOWN, -libc::getpid()),
                    (F_SETSIG, libc::SIGKILL),
                    (libc::F_SETFL, libc::O_ASYNC),
                ];
                let is_set = settings.iter().all(|(what, value)| libc::fcntl(number, *what, *value) != -1);
                if is_set { Ok(()) } else { Err(std::io::Error::last_os_error()) }
            })
        };
        Ok(Self { theirs, _ours })
    }
}

impl Drop for Leash {
    fn drop(&mut self) {
        let _ = rustix::fs::fcntl_setfl(&self.theirs, rustix::fs::OFlags::empty());
    }
}
