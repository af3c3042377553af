use std::cmp::Ordering;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bytemuck::Pod;

use super::checked;

fn owned(result: impl Into<i64>) -> io::Result<OwnedFd> {
    // SAFETY: every caller passes what the kernel just returned, which nothing else owns.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

fn compare(kind: i32, ours: BorrowedFd, other: u64) -> io::Result<Ordering> {
    let me = std::process::id();
    // SAFETY: the kernel only reads what `other` may point to.
    checked(unsafe { libc::syscall(libc::SYS_kcmp, me, me, kind, ours.as_raw_fd(), other) }).map(|order| match order {
        0 => Ordering::Equal,
        1 => Ordering::Less,
        _ => Ordering::Greater,
    })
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
    // SAFETY: as above, whatever `to` was is never used again.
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
pub const SET_TIMER_TICKS: Request<u64> = request(0x4008_5400);
pub(super) const UFFDIO_API: Request<[u64; 3]> = request(0xc018_aa3f);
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

pub fn socket_option(socket: impl AsFd, level: i32, name: i32) -> io::Result<Vec<u8>> {
    let mut value = [0u8; 256];
    let mut length = value.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    checked(unsafe {
        libc::getsockopt(socket.as_fd().as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length)
    })?;
    Ok(value[..length as usize].to_vec())
}

pub fn set_socket_option(socket: impl AsFd, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let (fd, length) = (socket.as_fd().as_raw_fd(), value.len() as libc::socklen_t);
    // SAFETY: the kernel reads `length` bytes from `value`.
    checked(unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), length) }).map(drop)
}

/// A socket's peer as a `sockaddr`. Unlike `getpeername`, this answers after the connection has ended.
pub fn last_peer(socket: impl AsFd, length: usize) -> io::Result<Vec<u8>> {
    let (fd, mut value, mut length) = (socket.as_fd().as_raw_fd(), vec![0u8; length], length as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes to `value`.
    checked(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERNAME, value.as_mut_ptr().cast(), &mut length)
    })?;
    Ok(value)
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
