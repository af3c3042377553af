//! The socket interfaces that rustix lacks.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::SocketAddrAny;

/// # Safety
///
/// Any pointer in `value` must be valid for what the option reads through it.
unsafe fn set_option<T>(socket: &OwnedFd, name: i32, value: &T) -> io::Result<()> {
    let (value, size) = (std::ptr::from_ref(value).cast(), size_of::<T>() as u32);
    // SAFETY: the value's true size is passed, and the caller answers for its contents.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, name, value, size) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub fn attach_filter(socket: &OwnedFd, code: &[libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog { len: code.len() as u16, filter: code.as_ptr().cast_mut() };
    // SAFETY: the kernel copies the program, which outlives the call.
    unsafe { set_option(socket, libc::SO_ATTACH_FILTER, &program) }
}

pub fn bind_to_interface(socket: &OwnedFd, index: u32) -> io::Result<()> {
    const SO_BINDTOIFINDEX: i32 = 62;
    // SAFETY: the value is a number.
    unsafe { set_option(socket, SO_BINDTOIFINDEX, &index) }
}

/// The address of a packet(7) socket.
pub fn link_address(interface: u32, ether_type: i32, [a, b, c, d, e, f]: [u8; 6]) -> SocketAddrAny {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (ether_type as u16).to_be(),
        sll_ifindex: interface as i32,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [a, b, c, d, e, f, 0, 0],
    };
    // SAFETY: this is a whole socket address without padding, and its true size is passed.
    unsafe { SocketAddrAny::read((&raw const address).cast(), size_of_val(&address) as u32) }
}
