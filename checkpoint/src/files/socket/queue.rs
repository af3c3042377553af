//! Reads the messages that wait in a Unix or UDP socket without taking them out.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SocketAddrAny};

use super::options;
use crate::obstacle;

/// The kernel's limit for one message.
pub const MAX_FILES: usize = 253;

pub struct Peeked {
    pub bytes: Vec<u8>,
    pub sender: Option<SocketAddrAny>,
    pub files: Vec<OwnedFd>,
}

pub fn peek_all(socket: BorrowedFd, is_stream: bool) -> Result<Vec<Peeked>> {
    let ready = super::readiness(socket)?;
    // Reading a socket that has an error pending would clear the error, except while stream data comes first.
    ensure!(is_stream || !ready.contains(PollFlags::ERR), obstacle::passing("held a socket with an unread error"));
    ensure!(!ready.contains(PollFlags::PRI), obstacle::passing("held a socket with unread urgent data"));
    if !ready.contains(PollFlags::IN) {
        return Ok(Vec::new());
    }
    let offset = options::number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF)?;
    options::set_number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, 0)?;
    let messages = peek_onwards(socket, is_stream, ready.contains(PollFlags::RDHUP));
    options::set_number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, offset)?;
    messages
}

fn peek_onwards(socket: BorrowedFd, is_stream: bool, is_shut: bool) -> Result<Vec<Peeked>> {
    let mut left = if is_stream { rustix::io::ioctl_fionread(socket)? as usize } else { usize::MAX };
    let mut messages: Vec<Peeked> = Vec::new();
    let mut buffer = vec![0; 64 << 10];
    let mut is_continued = false;
    while left > 0 {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES), ScmCredentials(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let received = match rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut buffer)], &mut control, flags) {
            Ok(received) if received.bytes > 0 || !is_shut => received,
            Ok(_) | Err(Errno::AGAIN) => break,
            Err(errno) => return Err(errno.into()),
        };
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        let (bytes, files) = (&buffer[..received.bytes], files.collect());
        match messages.last_mut() {
            Some(message) if is_continued => message.bytes.extend(bytes),
            _ => messages.push(Peeked { bytes: bytes.to_vec(), sender: received.address, files }),
        }
        is_continued = received.flags.contains(ReturnFlags::TRUNC);
        left -= received.bytes;
    }
    Ok(messages)
}
