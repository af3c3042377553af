use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::net::SocketAddrAny;

use super::checked;

/// The bytes of one instruction of a socket filter.
const INSTRUCTION_BYTES: usize = size_of::<libc::sock_filter>();

fn get_option(socket: impl AsFd, level: i32, name: i32, value: &mut [u8], length: usize) -> io::Result<usize> {
    let (fd, mut length) = (socket.as_fd().as_raw_fd(), length as libc::socklen_t);
    // SAFETY: each caller gives a length, in the unit that this option takes, for which `value` has room.
    checked(unsafe { libc::getsockopt(fd, level, name, value.as_mut_ptr().cast(), &mut length) })?;
    Ok(length as usize)
}

/// A filter is given as its instructions, and as none where there is no filter.
pub fn socket_option(socket: impl AsFd, level: i32, name: i32) -> io::Result<Vec<u8>> {
    if (level, name) == (libc::SOL_SOCKET, libc::SO_GET_FILTER) {
        let count = get_option(&socket, level, name, &mut [], 0)?;
        let mut program = vec![0; count * INSTRUCTION_BYTES];
        return get_option(socket, level, name, &mut program, count).map(|_| program);
    }
    let mut value = [0u8; 256];
    let length = get_option(socket, level, name, &mut value, 256)?;
    Ok(value[..length.min(256)].to_vec())
}

/// Takes a filter as [`socket_option`] gives it.
pub fn set_socket_option(socket: impl AsFd, level: i32, name: i32, value: &[u8]) -> io::Result<()> {
    let program = [(value.len() / INSTRUCTION_BYTES) as u64, value.as_ptr() as u64];
    let (name, value) = match (level, name) == (libc::SOL_SOCKET, libc::SO_ATTACH_FILTER) {
        true if value.is_empty() => (libc::SO_DETACH_FILTER, &[0; 4][..]),
        true => (name, bytemuck::bytes_of(&program)),
        false => (name, value),
    };
    let fd = socket.as_fd().as_raw_fd();
    // SAFETY: the kernel only reads `value`, and the instructions that a filter's points to.
    checked(unsafe { libc::setsockopt(fd, level, name, value.as_ptr().cast(), value.len() as _) }).map(drop)
}

/// A socket's peer as a `sockaddr`. Unlike `getpeername`, this answers after the connection has ended.
pub fn last_peer(socket: impl AsFd, length: usize) -> io::Result<Vec<u8>> {
    let mut value = vec![0; length];
    get_option(socket, libc::SOL_SOCKET, libc::SO_PEERNAME, &mut value, length).map(|_| value)
}

/// Of a UDP socket, where no call tells it. The kernel checks that before it reads a datagram's bytes, so this tries to send
/// bytes that can't be read.
pub fn is_shut_for_writing(socket: BorrowedFd, to: &SocketAddrAny) -> bool {
    let (fd, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
    // SAFETY: the kernel reads the address, and fails to read the null pointer.
    let sent =
        checked(unsafe { libc::sendto(fd, std::ptr::null(), 1, flags, to.as_ptr().cast(), to.addr_len()) } as i64);
    sent.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// What came with the bytes of a message.
#[derive(Default)]
pub struct Envelope {
    pub length: usize,
    pub is_cut: bool,
    pub sender: Option<SocketAddrAny>,
    pub files: Vec<OwnedFd>,
    /// The pid, uid and gid of `SCM_CREDENTIALS`.
    pub credentials: Option<[u32; 3]>,
    /// Whether it has control data of another kind, which a restore can't give it.
    pub has_more: bool,
}

/// Peeks without waiting. rustix drops the control data that it doesn't know, and has no type for a pid of 0.
pub fn peek(socket: BorrowedFd, bytes: &mut [u8]) -> io::Result<Envelope> {
    const SCM_PIDFD: i32 = 4;
    let mut control = [0u64; 256];
    let mut part = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: all zeros is valid for both structures. The kernel writes within the lengths that the header gives, and the
    // macros walk only what it wrote. Each descriptor that it passes is new, so nothing else owns it.
    unsafe {
        let (mut header, mut address): (libc::msghdr, libc::sockaddr_storage) = std::mem::zeroed();
        (header.msg_iov, header.msg_iovlen) = (&mut part, 1);
        (header.msg_name, header.msg_namelen) = ((&raw mut address).cast(), size_of_val(&address) as _);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(&control) as _);
        let flags = libc::MSG_PEEK | libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
        let mut envelope = Envelope {
            length: checked(libc::recvmsg(socket.as_raw_fd(), &mut header, flags) as i64)? as usize,
            is_cut: header.msg_flags & libc::MSG_TRUNC != 0,
            has_more: header.msg_flags & libc::MSG_CTRUNC != 0,
            sender: (header.msg_namelen > 0).then(|| SocketAddrAny::read(header.msg_name.cast(), header.msg_namelen)),
            ..Envelope::default()
        };
        let mut next = libc::CMSG_FIRSTHDR(&header);
        while let Some(message) = next.as_ref() {
            let count = (message.cmsg_len - libc::CMSG_LEN(0) as usize) / size_of::<i32>();
            let words = std::slice::from_raw_parts(libc::CMSG_DATA(next).cast::<i32>(), count);
            let files = words.iter().filter(|fd| **fd >= 0).map(|fd| OwnedFd::from_raw_fd(*fd));
            match (message.cmsg_level, message.cmsg_type, words) {
                (libc::SOL_SOCKET, libc::SCM_RIGHTS, _) => envelope.files.extend(files),
                (libc::SOL_SOCKET, libc::SCM_CREDENTIALS, &[pid, uid, gid]) => {
                    envelope.credentials = Some([pid, uid, gid].map(|id| id as u32))
                }
                (libc::SOL_SOCKET, SCM_PIDFD, _) => envelope.has_more |= files.count() > 0,
                _ => envelope.has_more = true,
            }
            next = libc::CMSG_NXTHDR(&header, next);
        }
        Ok(envelope)
    }
}
