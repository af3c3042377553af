//! Thin wrappers around the kernel interfaces that no safe crate offers.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::thread::UnshareFlags;

fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: the descriptor table stays shared, so every owned descriptor stays valid on every thread.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Makes a child in a new user namespace, which does nothing, and ends once the pipe with these ends has no writer.
pub fn start_idle_in_user_namespace(reader: BorrowedFd, writer: BorrowedFd) -> io::Result<rustix::process::Pid> {
    // SAFETY: without a stack this is a `fork`. The child makes only system calls, on its own copies, and never returns.
    let pid = unsafe {
        let pid = libc::syscall(libc::SYS_clone, libc::CLONE_NEWUSER | libc::SIGCHLD, 0, 0, 0, 0);
        if pid == 0 {
            libc::close(writer.as_raw_fd());
            libc::read(reader.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
            libc::_exit(0);
        }
        pid
    };
    rustix::process::Pid::from_raw(checked(pid)? as i32).ok_or(io::ErrorKind::InvalidData.into())
}

/// `pass` lets the call through a sandbox's filter.
pub fn enter_landlock_domain(ruleset: BorrowedFd, pass: u64) -> io::Result<()> {
    // SAFETY: only numbers are passed.
    checked(unsafe {
        libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0u64, 0u64, 0u64, 0u64, pass)
    })
    .map(drop)
}

pub fn landlock_abi() -> io::Result<i64> {
    const ASK_FOR_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads nothing.
    checked(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, ASK_FOR_VERSION) })
}

/// Makes one mount read-only, or with `recursive` all that are under it too.
pub fn make_read_only(mount: impl AsFd, recursive: bool) -> io::Result<()> {
    let attributes = [libc::MOUNT_ATTR_RDONLY, 0, 0, 0];
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_fd().as_raw_fd(), size_of_val(&attributes));
    // SAFETY: `attributes` has the layout of `mount_attr`, and its true size is passed.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &attributes, size) }).map(drop)
}

pub fn bring_up_loopback(socket: impl AsFd) -> io::Result<()> {
    let mut request = [0u8; size_of::<libc::ifreq>()];
    request[..2].copy_from_slice(b"lo");
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&((libc::IFF_UP | libc::IFF_RUNNING) as u16).to_ne_bytes());
    // SAFETY: the kernel reads an `ifreq`, and `request` is as long as one.
    checked(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCSIFFLAGS, &request) }).map(drop)
}

/// Returns the descriptor on which the filter's notifications arrive.
pub fn install_filter(code: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_ptr().cast_mut() };
    // The last flag keeps older kernels from slowing the sandbox with mitigations that the host doesn't run.
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: the kernel copies the program, which outlives the call.
    let fd = checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })?;
    // SAFETY: the kernel just returned this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

/// Has caller and mediator hand the CPU straight to each other.
pub fn wake_in_step(listener: &OwnedFd) -> io::Result<()> {
    const SET_FLAGS: libc::c_ulong = 0x4008_2104;
    // SAFETY: this request takes its flags by value.
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS, 1u64) }).map(drop)
}

pub fn receive_notification(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut notification = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the request's number encodes the size of this very structure.
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification) })?;
    Ok(notification)
}

/// Whether the caller still waits, and so whether its pid is still its own.
pub fn is_waiting(listener: &OwnedFd, id: u64) -> bool {
    // SAFETY: the kernel reads one id.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &id) == 0 }
}

pub fn send_response(listener: &OwnedFd, response: &libc::seccomp_notif_resp) -> io::Result<()> {
    // SAFETY: the request's number encodes the size of this very structure.
    checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, response) }).map(drop)
}

/// Sets the ids by which this thread alone opens files.
pub fn set_filesystem_ids(uid: u32, gid: u32) {
    // SAFETY: only numbers are passed.
    unsafe {
        libc::syscall(libc::SYS_setfsgid, gid);
        libc::syscall(libc::SYS_setfsuid, uid);
    }
}

/// The kernel's `stat`, as words.
pub fn raw_stat(file: impl AsFd) -> io::Result<[u64; size_of::<libc::stat>() / 8]> {
    let mut words = [0; _];
    // SAFETY: with 64 bits, the C library's `stat` is the kernel's.
    checked(unsafe { libc::syscall(libc::SYS_fstat, file.as_fd().as_raw_fd(), &mut words) }).map(|_| words)
}

/// The kernel's `statx`, as words.
pub fn raw_statx(file: impl AsFd, mask: u32) -> io::Result<[u64; 32]> {
    let (fd, mut words) = (file.as_fd().as_raw_fd(), [0; 32]);
    // SAFETY: `statx` is 256 bytes.
    checked(unsafe { libc::syscall(libc::SYS_statx, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, mask, &mut words) })
        .map(|_| words)
}

/// Whether two descriptors share their offset.
pub fn is_same_open_file(a: &OwnedFd, b: &OwnedFd) -> bool {
    const KCMP_FILE: i32 = 0;
    let me = std::process::id();
    // SAFETY: only numbers are passed.
    unsafe { libc::syscall(libc::SYS_kcmp, me, me, KCMP_FILE, a.as_raw_fd(), b.as_raw_fd()) == 0 }
}
