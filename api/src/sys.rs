#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Has a program start in a session of its own, with none of our signal settings and only its three descriptors.
/// `pass` is a further argument of `rt_sigaction`, by which the seccomp filter of a sandbox lets the call through.
pub fn start_afresh(command: &mut Command, pass: u64) -> &mut Command {
    // SAFETY: between fork and exec this makes only system calls, on values that live on its own stack.
    unsafe {
        command.pre_exec(move || {
            let (default_action, no_signals) = ([0u64; 4], 0u64);
            for signal in 1..=64 {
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
