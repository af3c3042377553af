//! Reads the messages that wait in a Unix or UDP socket without taking them out.

use std::collections::HashMap;
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use coppice_trace::Id;
use parking_lot::Mutex;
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

/// The queues in which a capture saw an empty message, by their socket's inode. A peek at an offset shows such a message
/// only once, so later captures have to know of it.
#[derive(Default)]
pub struct EmptyMessages(Mutex<HashMap<u64, Vec<Seen>>>);

#[derive(Clone)]
struct Seen {
    /// None for an empty one.
    hash: Option<Id>,
    sender: Option<SocketAddrAny>,
    has_files: bool,
}

impl Seen {
    fn of(Peeked { bytes, sender, files }: &Peeked) -> Self {
        Self { hash: (!bytes.is_empty()).then(|| Id::of(bytes)), sender: sender.clone(), has_files: !files.is_empty() }
    }
}

/// Puts the empty messages back among those that a peek still shows, unless the queue no longer starts as it did.
fn with_empty_ones(earlier: &[Seen], shown: Vec<Peeked>) -> Option<Vec<Peeked>> {
    let mut shown = shown.into_iter();
    let again = |seen: &Seen| match seen.hash {
        Some(hash) => shown.next().filter(|message| Id::of(&message.bytes) == hash),
        None => (!seen.has_files).then(|| Peeked { bytes: Vec::new(), sender: seen.sender.clone(), files: Vec::new() }),
    };
    let known: Vec<_> = earlier.iter().map(again).collect::<Option<_>>()?;
    Some(known.into_iter().chain(shown).collect())
}

pub fn peek_all(socket: BorrowedFd, is_stream: bool, empty: &EmptyMessages) -> Result<Vec<Peeked>> {
    let (inode, mut queues) = (rustix::fs::fstat(socket)?.st_ino, empty.0.lock());
    let ready = super::readiness(socket)?;
    // Reading a socket that has an error pending would clear the error, except while stream data comes first.
    ensure!(is_stream || !ready.contains(PollFlags::ERR), obstacle::passing("held a socket with an unread error"));
    ensure!(!ready.contains(PollFlags::PRI), obstacle::passing("held a socket with unread urgent data"));
    if !ready.contains(PollFlags::IN) {
        queues.remove(&inode);
        return Ok(Vec::new());
    }
    let offset = options::number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF)?;
    options::set_number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, 0)?;
    let messages = peek_onwards(socket, is_stream, ready.contains(PollFlags::RDHUP));
    // Without an offset, a peek shows the first message whatever it is.
    let starts_empty = queues.contains_key(&inode)
        && options::set_number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, -1).is_ok()
        && matches!(rustix::net::recv(socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT), Ok((0, _)));
    options::set_number(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, offset)?;
    let mut messages = messages?;
    if let Some(earlier) = queues.get(&inode) {
        let whole = with_empty_ones(earlier, messages).filter(|_| starts_empty == earlier[0].hash.is_none());
        messages = whole.ok_or_else(|| obstacle::passing("held a socket with an empty message that stayed unread"))?;
    }
    if messages.iter().any(|message| message.bytes.is_empty()) {
        queues.insert(inode, messages.iter().map(Seen::of).collect());
    }
    Ok(messages)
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
