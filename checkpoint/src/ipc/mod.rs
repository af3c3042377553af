//! The System V objects of a sandbox: shared memory, semaphores and message queues.

mod messages;
mod segments;
mod semaphores;

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use coppice_trace::{IdMap, Writer};
pub use messages::MessageQueue;
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
pub use segments::Segment;
pub use semaphores::{Adjustment, SemaphoreSet};
use serde::{Deserialize, Serialize};

use crate::impersonation::as_user;
use crate::memory::shared::SharedMemory;
use crate::restore::RestoreHost;
use crate::sys::{self, IpcKind};
use crate::{files, proc};

/// The listings under `/proc/sysvipc`, which stay with the namespace that they were opened in.
pub struct Listings([Option<File>; 3]);

/// What names an object, and who may use it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Permissions {
    key: i32,
    id: i32,
    mode: u32,
    uid: u32,
    gid: u32,
}

/// One line of a listing, with the heading that names its columns.
struct Row<'a> {
    heading: &'a str,
    line: &'a str,
    ids: IdMap,
}

impl Row<'_> {
    fn text(&self, column: &str) -> Result<&str> {
        let mut cells = self.heading.split_ascii_whitespace().zip(self.line.split_ascii_whitespace());
        Ok(cells.find(|(name, _)| *name == column).with_context(|| format!("/proc/sysvipc has no {column}"))?.1)
    }

    fn number<T: std::str::FromStr>(&self, column: &str) -> Result<T> {
        proc::parse(self.text(column)?)
    }

    fn permissions(&self, id: &str) -> Result<Permissions> {
        Ok(Permissions {
            key: self.number("key")?,
            id: self.number(id)?,
            mode: u32::from_str_radix(self.text("perms")?, 8)?,
            uid: self.ids.uid_inside(self.number("uid")?),
            gid: self.ids.gid_inside(self.number("gid")?),
        })
    }

    /// The uid and gid that made it, and that keep the owner's rights.
    fn creator(&self) -> Result<(u32, u32)> {
        Ok((self.ids.uid_inside(self.number("cuid")?), self.ids.gid_inside(self.number("cgid")?)))
    }
}

fn text_of(listing: &Option<File>) -> Result<String> {
    let (mut text, mut buffer) = (Vec::new(), [0; 4096]);
    while let Some(count @ 1..) =
        listing.as_ref().map(|file| file.read_at(&mut buffer, text.len() as u64)).transpose()?
    {
        text.extend(&buffer[..count]);
    }
    Ok(String::from_utf8(text)?)
}

/// Moves the calling thread into the IPC namespace of the sandbox with this init.
pub fn enter(init: i32) -> Result<()> {
    let kind = ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION;
    Ok(move_into_thread_name_spaces(files::process_handle(init)?.as_fd(), kind)?)
}

impl Listings {
    pub fn open() -> Self {
        Self(["shm", "sem", "msg"].map(|name| File::open(format!("/proc/sysvipc/{name}")).ok()))
    }

    /// This may move the calling thread into the sandbox's IPC namespace.
    pub fn capture(
        &self,
        (init, ids): (i32, IdMap),
        shared: &mut SharedMemory,
        writer: &mut Writer,
    ) -> Result<(Vec<Segment>, Vec<SemaphoreSet>, Vec<MessageQueue>)> {
        let texts = self.0.iter().map(text_of).collect::<Result<Vec<_>>>()?;
        let rows = |index: usize| {
            let heading = texts[index].lines().next().unwrap_or_default();
            texts[index].lines().skip(1).map(move |line| Row { heading, line, ids })
        };
        if (0..3).flat_map(rows).next().is_some() {
            enter(init)?;
        }
        Ok((
            rows(0).map(|row| Segment::capture(&row, shared, writer)).collect::<Result<_>>()?,
            rows(1).map(|row| SemaphoreSet::capture(&row)).collect::<Result<_>>()?,
            rows(2).map(|row| MessageQueue::capture(&row)).collect::<Result<_>>()?,
        ))
    }
}

impl Permissions {
    /// Makes an object that has these.
    fn make(
        &self,
        kind: IpcKind,
        size: usize,
        creator: Option<(u32, u32)>,
        outside: &mut impl RestoreHost,
    ) -> Result<()> {
        let (setting, what) = match kind {
            IpcKind::Memory => ("kernel/shm_next_id", "a shared memory segment"),
            IpcKind::Semaphores => ("kernel/sem_next_id", "a set of semaphores"),
            IpcKind::Messages => ("kernel/msg_next_id", "a message queue"),
        };
        outside.swap_setting(setting, &self.id.to_string())?;
        let id = as_user(creator, || sys::make_ipc(kind, self.key, size).with_context(|| format!("making {what}")))?;
        ensure!(id == self.id, "{what} got another id");
        sys::ipc_status(kind, id, |status| {
            (status.uid, status.gid, status.mode) = (self.uid, self.gid, self.mode & 0o777);
            true
        })?;
        Ok(())
    }
}
