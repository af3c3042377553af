use std::cmp::Ordering;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};

use super::checked;

fn owned(result: impl Into<i64>) -> io::Result<OwnedFd> {
    // SAFETY: every caller passes what the kernel just returned, which nothing else owns.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

fn compare(kind: i32, ours: BorrowedFd, other: u64) -> io::Result<Ordering> {
    let me = std::process::id();
    // SAFETY: the kernel only reads what `other` may point to.
    checked(unsafe { libc::syscall(libc::SYS_kcmp, me, me, kind, ours.as_raw_fd(), other) }).map(super::ordering)
}

/// Orders open files arbitrarily but consistently. They are equal when they share an offset and flags.
pub fn compare_files(a: BorrowedFd, b: BorrowedFd) -> io::Result<Ordering> {
    const KCMP_FILE: i32 = 0;
    compare(KCMP_FILE, a, b.as_raw_fd() as u64)
}

/// Orders `file` against the `nth` file that was added to `epoll` under the number `number`.
pub fn compare_with_epoll_target(file: BorrowedFd, epoll: BorrowedFd, number: i32, nth: i32) -> io::Result<Ordering> {
    const KCMP_EPOLL_TFD: i32 = 7;
    let slot = [epoll.as_raw_fd(), number, nth];
    compare(KCMP_EPOLL_TFD, file, slot.as_ptr() as u64)
}

/// Makes `to` a copy of `from`, in a process that is about to leave Rust and so will use no owner of `to` again.
pub fn place(from: RawFd, to: RawFd, close_on_exec: bool) -> io::Result<()> {
    // SAFETY: whatever `to` was is never used again.
    checked(unsafe { libc::dup3(from, to, if close_on_exec { libc::O_CLOEXEC } else { 0 }) }).map(drop)
}

pub fn epoll_add(epoll: RawFd, target: RawFd, events: u32, data: u64) -> io::Result<()> {
    let mut event = libc::epoll_event { events, u64: data };
    // SAFETY: `event` outlives the call.
    checked(unsafe { libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, target, &mut event) }).map(drop)
}

pub fn signalfd(mask: u64) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads eight bytes from `mask`.
    owned(unsafe { libc::syscall(libc::SYS_signalfd4, -1, &mask, size_of::<u64>(), libc::SFD_CLOEXEC) })
}

/// The requests that read or fill one plain value.
pub struct Request<T>(libc::c_ulong, std::marker::PhantomData<T>);

const fn request<T>(number: libc::c_ulong) -> Request<T> {
    Request(number, std::marker::PhantomData)
}

pub const UNSENT_BYTES: Request<i32> = request(libc::TIOCOUTQ);
pub const PIDFD_INFO: Request<[u64; 8]> = request(0xc040_ff0b);
pub const SET_TIMER_TICKS: Request<u64> = request(0x4008_5400);
pub(super) const UFFDIO_API: Request<[u64; 3]> = request(0xc018_aa3f);
pub(super) const UFFDIO_WRITEPROTECT: Request<[u64; 3]> = request(0xc018_aa06);
pub(super) const UFFDIO_REGISTER: Request<[u64; 4]> = request(0xc020_aa00);

pub fn ioctl<T: Pod>(fd: impl AsFd, request: Request<T>, mut value: T) -> io::Result<T> {
    // SAFETY: each `Request` is declared with the type that the kernel expects, and any bytes are a valid `T`.
    checked(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), request.0, &raw mut value) }).map(|_| value)
}

/// The file that a Unix socket is bound to.
pub fn bound_file(socket: impl AsFd) -> io::Result<OwnedFd> {
    const SIOCUNIXFILE: libc::c_ulong = 0x89e0;
    // SAFETY: this request takes no argument.
    owned(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), SIOCUNIXFILE) })
}

/// A descriptor that init opened in the table that it shared with this process.
pub fn inherited(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: nothing in this process owns the descriptor, so nothing closes it before the process leaves Rust.
    unsafe { BorrowedFd::borrow_raw(number) }
}

pub fn userfaultfd([flags, pass, ..]: [u64; 6]) -> io::Result<OwnedFd> {
    // SAFETY: only numbers are passed.
    owned(unsafe { libc::syscall(libc::SYS_userfaultfd, flags, pass) })
}

/// The kernel's `termios2`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable, Serialize, Deserialize)]
#[repr(C)]
pub struct Termios {
    pub input: u32,
    pub output: u32,
    pub control: u32,
    pub local: u32,
    pub discipline: u8,
    pub characters: [u8; 19],
    pub speeds: [u32; 2],
}

pub const GET_TERMIOS: Request<Termios> = request(libc::TCGETS2);
pub const SET_TERMIOS: Request<Termios> = request(libc::TCSETS2);
pub const GET_WINDOW_SIZE: Request<[u16; 4]> = request(libc::TIOCGWINSZ);
pub const SET_WINDOW_SIZE: Request<[u16; 4]> = request(libc::TIOCSWINSZ);
pub const GET_TERMINAL_LOCK: Request<i32> = request(libc::TIOCGPTLCK);
pub const SET_TERMINAL_LOCK: Request<i32> = request(libc::TIOCSPTLCK);
pub const GET_PACKET_MODE: Request<i32> = request(libc::TIOCGPKT);
pub const SET_PACKET_MODE: Request<i32> = request(libc::TIOCPKT);
pub const LEAVE_TERMINAL: Request<i32> = request(libc::TIOCNOTTY);
pub const GET_DISCIPLINE: Request<i32> = request(libc::TIOCGETD);
pub const GET_EXCLUSIVE: Request<i32> = request(libc::TIOCGEXCL);
pub const TERMINAL_DEVICE: Request<u32> = request(libc::TIOCGDEV);
pub const SET_FOREGROUND_GROUP: Request<i32> = request(libc::TIOCSPGRP);

pub fn set_next_watch(inotify: &OwnedFd, number: i32) -> io::Result<()> {
    const INOTIFY_IOC_SETNEXTWD: libc::c_ulong = 0x4004_4900;
    // SAFETY: this request takes its number by value.
    checked(unsafe { libc::ioctl(inotify.as_raw_fd(), INOTIFY_IOC_SETNEXTWD, i64::from(number)) }).map(drop)
}

const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;
pub const F_SETOWN_EX: i32 = 15;
const F_GETOWN_EX: i32 = 16;

/// The kind and id of whoever is signalled when a file is ready, and the signal.
pub fn signal_recipient(fd: &OwnedFd) -> io::Result<([i32; 2], i32)> {
    let mut owner = [0; 2];
    // SAFETY: `f_owner_ex` is two integers.
    unsafe {
        checked(libc::fcntl(fd.as_raw_fd(), F_GETOWN_EX, &mut owner))?;
        Ok((owner, checked(libc::fcntl(fd.as_raw_fd(), F_GETSIG))? as i32))
    }
}

pub fn set_signal_recipient(fd: &OwnedFd, owner: [i32; 2], signal: i32) -> io::Result<()> {
    // SAFETY: `f_owner_ex` is two integers.
    unsafe {
        checked(libc::fcntl(fd.as_raw_fd(), F_SETOWN_EX, &owner))?;
        checked(libc::fcntl(fd.as_raw_fd(), F_SETSIG, signal)).map(drop)
    }
}

pub fn set_lease(fd: &OwnedFd, kind: i32) -> io::Result<()> {
    // SAFETY: only numbers are passed.
    checked(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_SETLEASE, kind) }).map(drop)
}

/// Opens a POSIX message queue, by its name without the slash. With a capacity and a size, this makes it.
pub fn open_queue(name: &std::ffi::CStr, flags: i32, limits: Option<[i64; 2]>) -> io::Result<OwnedFd> {
    let [capacity, size] = limits.unwrap_or_default();
    let flags = flags | libc::O_CLOEXEC | if limits.is_some() { libc::O_CREAT | libc::O_EXCL } else { 0 };
    // SAFETY: the kernel reads a string and an `mq_attr`, which is eight words.
    owned(unsafe { libc::syscall(libc::SYS_mq_open, name.as_ptr(), flags, 0o600, &[0, capacity, size, 0, 0, 0, 0, 0]) })
}

/// Reads an open folder to its end. One that was removed has no entries.
pub fn read_entries(folder: &OwnedFd) -> io::Result<Vec<u8>> {
    let (mut entries, mut buffer) = (Vec::new(), vec![0u8; 32 << 10]);
    loop {
        // SAFETY: the kernel writes at most that many bytes to `buffer`.
        match checked(unsafe {
            libc::syscall(libc::SYS_getdents64, folder.as_raw_fd(), buffer.as_mut_ptr(), buffer.len())
        }) {
            Ok(count @ 1..) => entries.extend(&buffer[..count as usize]),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => return Ok(entries),
        }
    }
}

pub fn make_ruleset(attributes: &[u64], pass: u64) -> io::Result<OwnedFd> {
    let (start, size) = (attributes.as_ptr(), size_of_val(attributes));
    // SAFETY: the kernel reads `size` bytes from `start`.
    owned(unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, start, size, 0, 0, 0, pass) })
}

pub fn add_rule(ruleset: &OwnedFd, kind: u64, rule: [u64; 2], pass: u64) -> io::Result<()> {
    // SAFETY: the kernel only reads the rule, and no kind of rule is longer than this one.
    checked(unsafe { libc::syscall(libc::SYS_landlock_add_rule, ruleset.as_raw_fd(), kind, &rule, 0, 0, pass) })
        .map(drop)
}

/// Puts the calling thread alone under a Landlock ruleset.
pub fn restrict_thread(ruleset: &OwnedFd, pass: u64) -> io::Result<()> {
    // SAFETY: the call takes only numbers.
    checked(unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0, 0, 0, 0, pass) }).map(drop)
}
