//! Reads the messages that wait in a Unix or UDP socket without taking them out.

use std::collections::HashMap;
use std::os::fd::{BorrowedFd, OwnedFd};

use anyhow::{Result, ensure};
use coppice_trace::Id;
use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::net::{RecvFlags, SocketAddrAny};

use super::options;
use crate::obstacle;
use crate::sys::{self, Envelope};

/// The kernel's limit for one message.
pub const MAX_FILES: usize = 253;

pub struct Peeked {
    pub bytes: Vec<u8>,
    pub sender: Option<SocketAddrAny>,
    pub files: Vec<OwnedFd>,
    /// The sender's pid, uid and gid, as we see them.
    pub credentials: Option<[u32; 3]>,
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
    credentials: Option<[u32; 3]>,
}

impl Seen {
    fn of(Peeked { bytes, sender, files, credentials }: &Peeked) -> Self {
        Self {
            hash: (!bytes.is_empty()).then(|| Id::of(bytes)),
            sender: sender.clone(),
            has_files: !files.is_empty(),
            credentials: *credentials,
        }
    }
}

/// Puts the empty messages back among those that a peek still shows, unless the queue no longer starts as it did.
fn with_empty_ones(earlier: &[Seen], shown: Vec<Peeked>) -> Option<Vec<Peeked>> {
    let mut shown = shown.into_iter();
    let again = |seen: &Seen| match seen.hash {
        Some(hash) => shown.next().filter(|message| Id::of(&message.bytes) == hash),
        None => (!seen.has_files).then(|| Peeked {
            bytes: Vec::new(),
            sender: seen.sender.clone(),
            files: Vec::new(),
            credentials: seen.credentials,
        }),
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
        let Envelope { length, is_cut, sender, files, credentials, has_more } = match sys::peek(socket, &mut buffer) {
            Ok(envelope) if envelope.length > 0 || !is_shut => envelope,
            Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => return Err(error.into()),
            _ => break,
        };
        ensure!(!has_more, obstacle::passing("held a socket with an unread message that has control data"));
        match messages.last_mut() {
            Some(message) if is_continued => message.bytes.extend(&buffer[..length]),
            // One that was sent while neither end asked for credentials has a pid of 0.
            _ => messages.push(Peeked {
                bytes: buffer[..length].to_vec(),
                sender,
                files,
                credentials: credentials.filter(|ids| ids[0] != 0),
            }),
        }
        is_continued = is_cut;
        left -= length;
    }
    Ok(messages)
}
