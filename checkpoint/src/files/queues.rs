//! POSIX message queues. Their messages can't be peeked at, so a capture takes them out and puts them back.

use std::ffi::CString;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use coppice_trace::disk::path_to;
use coppice_trace::{Meta, OsText, disk};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::{Collector, named};
use crate::notes::Notification;
use crate::script::{Call, Script};
use crate::{ipc, obstacle, proc, sys};

pub const FILESYSTEM: i64 = 0x1980_0202;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Queue {
    name: OsText,
    is_unlinked: bool,
    meta: Meta,
    /// How many messages it has room for, and how long each may be.
    limits: [i64; 2],
    /// Each with its priority.
    messages: Vec<(u32, serde_bytes::ByteBuf)>,
    /// The process that has asked to be told of the next message.
    listener: Option<(i32, Notification)>,
}

/// Each queue with its inode.
pub type Queues = Vec<(u64, Queue)>;

/// Adds those that have a name. This may move the calling thread into the sandbox's IPC namespace.
pub fn capture_linked(all: &mut Collector) -> Result<()> {
    for name in disk::names(disk::open_directory(&all.namespaces.root, "dev/mqueue".as_ref())?)? {
        ipc::enter(all.init)?;
        let queue = sys::open_queue(&CString::new(name.bytes())?, libc::O_RDWR | libc::O_NONBLOCK, None)?;
        add(all, &queue, name, false)?;
    }
    Ok(())
}

/// The place of the queue that is held, once those with a name are known.
pub fn capture_held(all: &mut Collector, index: usize, link: &OsText) -> Result<usize> {
    let held = &all.held[index];
    if let Some(place) = all.queues.iter().position(|(inode, _)| *inode == held.stat.st_ino) {
        return Ok(place);
    }
    let name = named::before_deletion(link.bytes()).and_then(|name| name.strip_prefix(b"/"));
    let name = OsText::from_bytes(name.context("a message queue has no name")?);
    add(all, &super::open(path_to(&held.fd), OFlags::RDWR)?, name, true)?;
    Ok(all.queues.len() - 1)
}

fn add(all: &mut Collector, queue: &OwnedFd, name: OsText, is_unlinked: bool) -> Result<()> {
    let (stat, [capacity, size, count]) = (rustix::fs::fstat(queue)?, sys::queue_status(queue)?);
    let mut status = [0; 128];
    let length = rustix::io::pread(queue, &mut status, 0)?;
    let status = str::from_utf8(&status[..length])?.rsplit_once("NOTIFY_PID:").context("a queue has no status")?;
    let listener = match proc::parse(status.1.trim())? {
        0 => None,
        host_pid => {
            // Putting the first one back would tell it.
            ensure!(
                count == 0,
                obstacle::passing(format!("awaited word of a message on the queue /{name}, which had some"))
            );
            let noted = all.pid_inside(host_pid).zip(all.notes.notifications.get(&(stat.st_ino, host_pid)).copied());
            Some(noted.ok_or_else(|| obstacle::held(format!("a notification of the queue /{name}")))?)
        }
    };
    let taken: Vec<_> = (0..count).map(|_| sys::dequeue(queue, size as usize)).collect();
    for (priority, bytes) in taken.iter().flatten() {
        sys::enqueue(queue, *priority, bytes).context("putting a message back")?;
    }
    let messages = taken.into_iter().map(|message| message.map(|(priority, bytes)| (priority, bytes.into())));
    let (meta, messages) = (all.ids().meta_inside(disk::basic_meta(&stat)), messages.collect::<Result<_, _>>()?);
    all.queues.push((stat.st_ino, Queue { name, is_unlinked, meta, limits: [capacity, size], messages, listener }));
    Ok(())
}

/// Makes all of them, and gives a descriptor of each.
pub fn restore(queues: &[Queue]) -> Result<Vec<OwnedFd>> {
    let mut made = Vec::new();
    // One that is unlinked first, since another may have its name.
    for is_unlinked in [true, false] {
        for (place, queue) in queues.iter().enumerate().filter(|(_, queue)| queue.is_unlinked == is_unlinked) {
            made.push((place, queue.restore().with_context(|| format!("making the message queue /{}", queue.name))?));
        }
    }
    made.sort_by_key(|(place, _)| *place);
    Ok(made.into_iter().map(|(_, fd)| fd).collect())
}

impl Queue {
    fn restore(&self) -> Result<OwnedFd> {
        let name = CString::new(self.name.bytes())?;
        let queue = sys::open_queue(&name, libc::O_RDWR | libc::O_NONBLOCK, Some(self.limits))
            .context("`ulimit -q` bounds the queues of all of a user's branches together")?;
        self.messages.iter().try_for_each(|(priority, bytes)| sys::enqueue(&queue, *priority, bytes))?;
        disk::write_meta(&queue, &self.meta)?;
        if self.is_unlinked {
            sys::unlink_queue(&name)?;
        }
        Ok(queue)
    }

    /// The call by which `pid` asks again to be told, through its descriptor `number`. Closing any would cancel that.
    pub fn listening(&self, pid: i32, number: i32, script: &mut Script) -> Option<Call> {
        let (_, Notification { event: [value, how], cookie }) =
            self.listener.filter(|(listener, _)| *listener == pid)?;
        let value = cookie.map_or(value, |cookie| script.value(cookie));
        Some(Call::new(libc::SYS_mq_notify, [number as u64, script.value([value, how, 0, 0, 0, 0, 0, 0])]))
    }
}
