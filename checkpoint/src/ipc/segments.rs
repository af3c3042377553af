//! System V shared memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::Result;
use coppice_trace::{Content, Writer, codec};
use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};

use super::{Permissions, Row};
use crate::memory::shared::{Access, SharedMemory, segment_key};
use crate::restore::RestoreHost;
use crate::sys::page_size;
use crate::sys::ptrace::Tracee;
use crate::sys::{self, Attachment, IpcKind};

/// In a segment's mode: it goes when the last process detaches, and it is kept from swap.
const REMOVED: u32 = 0o1000;
const LOCKED: u32 = 0o2000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    permissions: Permissions,
    pub content: Content,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    creator: Option<(u32, u32)>,
    /// The rest of its last page, which can be written like any other byte.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    tail: serde_bytes::ByteBuf,
}

impl Segment {
    pub(super) fn capture(row: &Row, shared: &mut SharedMemory, writer: &mut Writer) -> Result<Self> {
        let (permissions, size): (_, usize) = (row.permissions("shmid")?, row.number("size")?);
        let (attachment, ourselves) = (Attachment::new(permissions.id, size)?, Tracee(std::process::id() as i32));
        let (start, key) = (attachment.address(), segment_key(permissions.id as u64));
        let read = |offset, bytes: &mut [u8]| ourselves.read_bytes(start + offset, bytes);
        let earlier = shared.earlier(&key, Access::Segment).and_then(|(content, written)| Some((content, written?)));
        let content = Content::store_memory(writer, size as u64, &read, earlier)?;
        shared.note_stored(key, Access::Segment, content);
        let mut tail = vec![0; size.next_multiple_of(page_size() as usize) - size];
        read(size as u64, &mut tail)?;
        Ok(Self { permissions, content, creator: Some(row.creator()?), tail: tail.into() })
    }

    pub fn id(&self) -> u64 {
        self.permissions.id as u64
    }

    /// A segment that was marked for removal lasts only while it is attached, so it is returned attached.
    pub fn restore(&self, outside: &mut impl RestoreHost) -> Result<Option<Attachment>> {
        let Permissions { id, mode, .. } = self.permissions;
        let mut bytes = vec![0; self.content.size as usize];
        self.permissions.make(IpcKind::Memory, bytes.len(), self.creator, outside)?;
        let staged = rustix::fs::memfd_create("segment", MemfdFlags::CLOEXEC)?;
        outside.fill(&staged, self.content)?;
        File::from(staged).read_exact_at(&mut bytes, 0)?;
        let attachment = Attachment::new(id, bytes.len())?;
        bytes.extend(self.tail.iter());
        attachment.write(&bytes);
        if mode & LOCKED != 0 {
            sys::control_segment(id, libc::SHM_LOCK)?;
        }
        (mode & REMOVED != 0).then(|| Ok(sys::control_segment(id, libc::IPC_RMID).map(|()| attachment)?)).transpose()
    }
}
