use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use coppice_trace::codec;
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub const MAX_FILES: usize = 32;

/// Messages with descriptors, between processes of this executable.
pub struct Channel(UnixStream);

impl Channel {
    /// Our end, and the other's.
    pub fn pair() -> Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self(ours), theirs.into()))
    }

    pub fn send(&self, message: &impl Serialize, files: &[BorrowedFd]) -> Result<()> {
        let body = codec::pack(message);
        let bytes = [&(body.len() as u64).to_ne_bytes()[..], &body].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        ensure!(files.is_empty() || control.push(SendAncillaryMessage::ScmRights(files)), "too many descriptors");
        let sent = retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
        })?;
        Ok((&self.0).write_all(&bytes[sent..])?)
    }

    /// `None` once the other end has closed.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let (mut control, mut length) = (RecvAncillaryBuffer::new(&mut space), [0; 8]);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
        match retry_on_intr(|| rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, flags))
        {
            Ok(received) if received.bytes == length.len() => {}
            Ok(_) | Err(rustix::io::Errno::CONNRESET) => return Ok(None),
            Err(errno) => return Err(errno.into()),
        }
        let files = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(files) => files.collect(),
            _ => Vec::new(),
        });
        let (files, mut body) = (files.collect(), vec![0; u64::from_ne_bytes(length) as usize]);
        (&self.0).read_exact(&mut body)?;
        Ok(Some((codec::unpack("message", &body)?, files)))
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0.into()
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
