#![allow(unsafe_code)]

use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use coppice_trace::LogFailure;

const F_SETSIG: i32 = 10;

/// Has a program start in a session of its own, with default signal settings and only its three descriptors.
pub fn start_afresh(command: &mut Command) -> &mut Command {
    coppice_runtime::start_afresh(command, coppice_checkpoint::STUB_PASS)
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

/// Has a program start under `root` if one is given, and in this folder or else at the top.
pub fn change_root(command: &mut Command, root: Option<OwnedFd>, workdir: std::ffi::CString) {
    use rustix::process::{chdir, chroot, fchdir};
    // SAFETY: between fork and exec this makes only system calls, on values that it owns.
    unsafe {
        command.pre_exec(move || {
            root.iter().try_for_each(|root| fchdir(root).and_then(|()| chroot(c".")))?;
            Ok(chdir(&*workdir).or_else(|_| chdir(c"/"))?)
        })
    };
}

/// Whether a process is a child of this one, which may have ended.
pub fn is_child(pid: i32) -> bool {
    use rustix::process::{Pid, WaitId, WaitIdOptions as Options, waitid};
    Pid::from_raw(pid.max(0))
        .is_some_and(|pid| waitid(WaitId::Pid(pid), Options::EXITED | Options::NOHANG | Options::NOWAIT).is_ok())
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

/// For signals that have no name, such as the real-time ones.
pub fn kill(pid: i32, signal: i32) {
    // SAFETY: only numbers are passed.
    unsafe { libc::kill(pid, signal) };
}

/// Without root, the daemon's own programs inherit its capabilities. A user's must not.
pub fn pass_on_no_capabilities(command: &mut Command) {
    // SAFETY: between fork and exec this makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::thread::clear_ambient_capability_set()?)) };
}

/// While it is kept, the end of this process kills a program's whole process group.
pub struct KillOnExit {
    /// The kernel signals its owner once the pipe has no writer.
    theirs: PipeReader,
    _ours: PipeWriter,
}

impl KillOnExit {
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

impl Drop for KillOnExit {
    fn drop(&mut self) {
        rustix::fs::fcntl_setfl(&self.theirs, rustix::fs::OFlags::empty()).or_warn("let go of a hook's process group");
    }
}

/// Is added to an errno that comes from a program's working directory, and not from the program.
pub const OF_FOLDER: i32 = 1 << 16;

/// Has a program start in this folder, which its user must be able to enter.
pub fn enter_folder(command: &mut Command, folder: std::ffi::CString) {
    let marked = |errno: rustix::io::Errno| std::io::Error::from_raw_os_error(errno.raw_os_error() | OF_FOLDER);
    // SAFETY: between fork and exec this makes one system call, with a value that it owns.
    unsafe { command.pre_exec(move || rustix::process::chdir(&*folder).map_err(marked)) };
}

/// Has the child run `work` with its standard input, in place of a program. It has no other descriptor, and just the
/// capabilities that a program would. The caller must have only one thread.
pub fn run_instead(command: &mut Command, work: fn(OwnedFd) -> anyhow::Result<()>) {
    use rustix::thread::{self, CapabilitySet, CapabilitySets};
    // SAFETY: the parent has no other thread that could hold a lock, so the child may allocate. It never returns to the owners
    // of the descriptors that it closes, and nothing else owns its standard input.
    unsafe {
        command.pre_exec(move || {
            if !rustix::process::getuid().is_root() {
                let each = (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit));
                let kept = each.filter(|one| thread::capability_is_in_ambient_set(*one) == Ok(true)).collect();
                thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: kept })?;
            }
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
            libc::_exit(work(rustix::stdio::take_stdin()).is_err().into())
        })
    };
}
