//! System V message queues.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Permissions, Row};
use crate::restore::RestoreHost;
use crate::sys::{self, IpcKind};

/// The kernel's `MSGMAX`, which no sandbox can change.
const MAX_MESSAGE_BYTES: usize = 8192;
/// Its `MSGMNB`. Only a restore has the capability to go beyond that.
const MAX_CAPACITY: u64 = 16_384;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MessageQueue {
    permissions: Permissions,
    creator: (u32, u32),
    capacity: u64,
    /// Each is its type and then its text.
    messages: Vec<serde_bytes::ByteBuf>,
}

impl MessageQueue {
    pub(super) fn capture(row: &Row) -> Result<Self> {
        let permissions = row.permissions("msqid")?;
        let copy = |place| sys::copy_message(permissions.id, place, MAX_MESSAGE_BYTES).map(Into::into);
        Ok(Self {
            permissions,
            creator: row.creator()?,
            capacity: sys::ipc_status(IpcKind::Messages, permissions.id, |_| false)?.capacity,
            messages: (0..row.number("qnum")?).map(copy).collect::<Result<_, _>>().context("copying a message")?,
        })
    }

    pub fn restore(&self, outside: &mut impl RestoreHost) -> Result<()> {
        let id = self.permissions.id;
        ensure!(self.capacity <= MAX_CAPACITY, "a message queue is larger than a branch may have it");
        self.permissions.make(IpcKind::Messages, 0, Some(self.creator), outside)?;
        self.messages.iter().try_for_each(|message| sys::send_message(id, message)).context("refilling a queue")?;
        // Last, since it may have been made less than what the queue holds.
        sys::ipc_status(IpcKind::Messages, id, |status| {
            std::mem::replace(&mut status.capacity, self.capacity) != self.capacity
        })?;
        Ok(())
    }
}
