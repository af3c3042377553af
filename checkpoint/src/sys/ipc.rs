use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use super::checked;

/// Makes a System V object. `size` counts a segment's bytes, or a set's semaphores.
pub fn make_ipc(kind: IpcKind, key: i32, size: usize) -> io::Result<i32> {
    let flags = libc::IPC_CREAT | libc::IPC_EXCL | 0o600;
    // SAFETY: only numbers are passed.
    let made = unsafe {
        match kind {
            IpcKind::Memory => libc::shmget(key, size, flags),
            IpcKind::Semaphores => libc::semget(key, size as i32, flags),
            IpcKind::Messages => libc::msgget(key, flags),
        }
    };
    checked(made).map(|id| id as i32)
}

#[derive(Clone, Copy)]
pub enum IpcKind {
    Memory,
    Semaphores,
    Messages,
}

/// Room for any of `shmid_ds`, `semid_ds` and `msqid_ds`, each of which starts with an `ipc_perm`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct IpcStatus {
    _key: i32,
    pub uid: u32,
    pub gid: u32,
    _creator: [u32; 2],
    pub mode: u32,
    _middle: [u64; 8],
    /// Of a message queue.
    pub capacity: u64,
    _rest: [u64; 4],
}

/// Reads an object's status, lets `change` alter it, and sets it if that returns true.
pub fn ipc_status(kind: IpcKind, id: i32, change: impl FnOnce(&mut IpcStatus) -> bool) -> io::Result<IpcStatus> {
    let control = |command: i32, status: &mut IpcStatus| {
        // SAFETY: the kernel reads or fills a structure that is no longer than `status`.
        checked(unsafe {
            match kind {
                IpcKind::Memory => libc::syscall(libc::SYS_shmctl, id, command, status),
                IpcKind::Semaphores => libc::syscall(libc::SYS_semctl, id, 0, command, status),
                IpcKind::Messages => libc::syscall(libc::SYS_msgctl, id, command, status),
            }
        })
    };
    let mut status = IpcStatus::default();
    control(libc::IPC_STAT, &mut status)?;
    if change(&mut status) {
        control(libc::IPC_SET, &mut status)?;
    }
    Ok(status)
}

/// The most semaphores that a set can have.
const MAX_SEMAPHORES: usize = 1 << 16;

/// With `new` it sets a set's values first. Only the first `count` are returned.
pub fn semaphore_values(id: i32, count: usize, new: Option<&[u16]>) -> io::Result<Vec<u16>> {
    let mut values = new.unwrap_or_default().to_vec();
    values.resize(MAX_SEMAPHORES, 0);
    let command = if new.is_some() { libc::SETALL } else { libc::GETALL };
    // SAFETY: the kernel reads or writes a value for each semaphore, and no set has more than there is room for.
    checked(unsafe { libc::syscall(libc::SYS_semctl, id, 0, command, values.as_mut_ptr()) })?;
    values.truncate(count);
    Ok(values)
}

/// Each operation is a `sembuf`: the semaphore, the change and flags.
pub fn operate(id: i32, operations: &[[i16; 3]]) -> io::Result<()> {
    // SAFETY: the kernel reads that many `sembuf`s.
    checked(unsafe { libc::syscall(libc::SYS_semop, id, operations.as_ptr(), operations.len()) }).map(drop)
}

/// A copy of one message of a System V queue: its type as eight bytes, and then its text, of at most `most` bytes.
pub fn copy_message(id: i32, place: usize, most: usize) -> io::Result<Vec<u8>> {
    const MSG_COPY: i32 = 0o40000;
    let mut message = vec![0u8; 8 + most];
    // SAFETY: the kernel writes a type and at most `most` bytes.
    let length =
        unsafe { libc::msgrcv(id, message.as_mut_ptr().cast(), most, place as _, MSG_COPY | libc::IPC_NOWAIT) };
    message.truncate(8 + checked(length as i64)? as usize);
    Ok(message)
}

pub fn send_message(id: i32, message: &[u8]) -> io::Result<()> {
    let length = message.len().checked_sub(8).ok_or(io::ErrorKind::InvalidData)?;
    // SAFETY: the kernel reads a type and `length` bytes.
    checked(unsafe { libc::msgsnd(id, message.as_ptr().cast(), length, libc::IPC_NOWAIT) }).map(drop)
}

/// Of a POSIX queue: how many messages it has room for, how long each may be, and how many it has.
pub fn queue_status(queue: &OwnedFd) -> io::Result<[i64; 3]> {
    let mut status = [0i64; 8];
    // SAFETY: the kernel fills an `mq_attr`, which is eight words.
    checked(unsafe { libc::syscall(libc::SYS_mq_getsetattr, queue.as_raw_fd(), 0, &raw mut status) })?;
    Ok([status[1], status[2], status[3]])
}

/// Takes a message of at most `most` bytes out of a POSIX queue, and gives it with its priority.
pub fn dequeue(queue: &OwnedFd, most: usize) -> io::Result<(u32, Vec<u8>)> {
    let (fd, mut priority, mut bytes) = (queue.as_raw_fd(), 0u32, vec![0u8; most]);
    // SAFETY: the kernel writes at most `most` bytes, and the priority.
    let length =
        unsafe { libc::syscall(libc::SYS_mq_timedreceive, fd, bytes.as_mut_ptr(), most, &raw mut priority, 0) };
    bytes.truncate(checked(length)? as usize);
    Ok((priority, bytes))
}

pub fn enqueue(queue: &OwnedFd, priority: u32, bytes: &[u8]) -> io::Result<()> {
    // SAFETY: the kernel reads the bytes.
    checked(unsafe {
        libc::syscall(libc::SYS_mq_timedsend, queue.as_raw_fd(), bytes.as_ptr(), bytes.len(), priority, 0)
    })
    .map(drop)
}

pub fn unlink_queue(name: &std::ffi::CStr) -> io::Result<()> {
    // SAFETY: the kernel reads a string.
    checked(unsafe { libc::syscall(libc::SYS_mq_unlink, name.as_ptr()) }).map(drop)
}

/// For the commands that take no buffer.
pub fn control_segment(id: i32, command: i32) -> io::Result<()> {
    // SAFETY: the kernel is given nowhere to write.
    checked(unsafe { libc::shmctl(id, command, std::ptr::null_mut()) }).map(drop)
}

/// A System V segment in this process. Others can write to it, so its bytes are only ever copied.
pub struct Attachment {
    start: *mut u8,
    size: usize,
}

impl Attachment {
    /// Fails if the segment is smaller than `size`.
    pub fn new(id: i32, size: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks a free address, and fills a `shmid_ds` for which all zeros is valid.
        unsafe {
            let attached = Self { start: checked(libc::shmat(id, std::ptr::null(), 0) as i64)? as *mut u8, size };
            let mut settings: libc::shmid_ds = std::mem::zeroed();
            checked(libc::shmctl(id, libc::IPC_STAT, &mut settings))?;
            if settings.shm_segsz < size { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(attached) }
        }
    }

    pub fn address(&self) -> u64 {
        self.start as u64
    }

    pub fn write(&self, bytes: &[u8]) {
        let room = self.size.next_multiple_of(super::page_size() as usize);
        // SAFETY: whole pages for `size` bytes are attached at `start`, and no more than that are written.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), self.start, room.min(bytes.len())) };
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the attached memory.
        unsafe { libc::shmdt(self.start.cast()) };
    }
}
