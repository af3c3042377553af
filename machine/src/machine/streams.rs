//! A command's input and output.
//!
//! Each command gets FIFOs of its own, so that what an earlier job prints is never taken for its output.

use std::os::fd::OwnedFd;

use anyhow::Result;
use coppice_runtime::api::Update;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::caller::Caller;
use crate::recording::Recording;

pub struct Stream {
    /// None once every writer has closed it.
    pub pipe: Option<OwnedFd>,
    pub identity: (u64, u64),
    pub recording: Recording,
    wrap: fn(Vec<u8>) -> Update,
}

impl Stream {
    pub fn new(pipe: OwnedFd, wrap: fn(Vec<u8>) -> Update) -> Result<Self> {
        let stat = rustix::fs::fstat(&pipe)?;
        Ok(Self { pipe: Some(pipe), identity: (stat.st_dev, stat.st_ino), recording: Recording::default(), wrap })
    }

    pub fn fifo(control: &OwnedFd, name: &str, wrap: fn(Vec<u8>) -> Update) -> Result<Self> {
        make_fifo(control, name)?;
        Self::new(open(control, name, OFlags::RDONLY)?, wrap)
    }

    pub fn bytes_so_far(&self) -> u64 {
        self.recording.bytes.len() as u64 + self.recording.omitted
    }

    /// Passes on what is there now, and no more: a background job may never stop printing.
    pub fn relay(&mut self, caller: &dyn Caller) -> Result<()> {
        let Some(pipe) = &self.pipe else { return Ok(()) };
        let mut data = vec![0; rustix::io::ioctl_fionread(pipe)? as usize];
        if !data.is_empty() {
            let count = rustix::io::read(pipe, &mut data)?;
            data.truncate(count);
        }
        let mut polled = [PollFd::new(pipe, PollFlags::IN)];
        poll(&mut polled, Some(&Default::default()))?;
        if polled[0].revents() == PollFlags::HUP {
            self.pipe = None;
        }
        self.pass_on(data, caller);
        Ok(())
    }

    pub fn pass_on(&mut self, data: Vec<u8>, caller: &dyn Caller) {
        if !data.is_empty() {
            self.recording.add(&data);
            caller.tell((self.wrap)(data));
        }
    }
}

/// The client's input on its way to the command.
#[derive(Default)]
pub struct Feed {
    /// None once there is no more to pass on.
    source: Option<OwnedFd>,
    /// Can't be opened until the shell has opened the other end.
    fifo: Option<OwnedFd>,
    unsent: Vec<u8>,
    pub recording: Recording,
}

impl Feed {
    /// To the terminal if there is one, or else to a FIFO.
    pub fn new(control: &OwnedFd, source: Option<OwnedFd>, terminal: Option<OwnedFd>) -> Result<Self> {
        if let Some(source) = &source {
            rustix::fs::fcntl_setfl(source, OFlags::NONBLOCK)?;
            make_fifo(control, "stdin")?;
        }
        Ok(Self { source, fifo: terminal, ..Self::default() })
    }

    pub fn awaited(&self) -> Option<PollFd<'_>> {
        let (source, fifo) = self.source.as_ref().zip(self.fifo.as_ref())?;
        Some(if self.unsent.is_empty() {
            PollFd::new(source, PollFlags::IN)
        } else {
            PollFd::new(fifo, PollFlags::OUT)
        })
    }

    pub fn is_connecting(&self) -> bool {
        self.source.is_some() && self.fifo.is_none()
    }

    pub fn advance(&mut self, control: &OwnedFd) {
        if self.is_connecting() {
            self.fifo = open(control, "stdin", OFlags::WRONLY).ok();
        }
        let (Some(source), Some(fifo)) = (&self.source, &self.fifo) else { return };
        let moved = if self.unsent.is_empty() {
            self.unsent.reserve(64 << 10);
            rustix::io::read(source, rustix::buffer::spare_capacity(&mut self.unsent))
        } else {
            rustix::io::write(fifo, &self.unsent)
                .inspect(|count| self.recording.add(self.unsent.drain(..*count).as_slice()))
        };
        if !matches!(moved, Ok(1..) | Err(Errno::AGAIN | Errno::INTR)) {
            (self.source, self.fifo) = (None, None);
        }
    }
}

pub fn open(control: &OwnedFd, name: &str, flags: OFlags) -> rustix::io::Result<OwnedFd> {
    rustix::fs::openat(control, name, flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::from_raw_mode(0o444))
}

fn make_fifo(control: &OwnedFd, name: &str) -> Result<()> {
    rustix::fs::mknodat(control, name, FileType::Fifo, Mode::empty(), 0)?;
    // A program that has changed its user may open /dev/stdout again.
    Ok(rustix::fs::chmodat(control, name, Mode::from_raw_mode(0o666), AtFlags::empty())?)
}
