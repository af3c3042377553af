//! The daemon's ends of a program's standard streams: three pipes, or a terminal.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::Result;
use coppice_runtime::api::{Size, Update};
use rustix::event::PollFlags;
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::pty::Pty;

const READ_BYTES: usize = 64 << 10;
/// More reads than it takes to empty the largest pipe. A job may never stop printing, so a reader has to.
pub const LAST_READS: usize = 64;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum End {
    Input,
    Output,
    Errors,
    Master,
    /// Without one that is open, the master would seem hung up.
    Slave,
}

impl End {
    /// Its place among input, output and error.
    pub fn stream(self) -> usize {
        if self == Self::Errors { 2 } else { 1 }
    }

    pub fn update(self, data: Vec<u8>) -> Update {
        if self == Self::Errors { Update::Stderr { data } } else { Update::Stdout { data } }
    }
}

#[derive(Default)]
pub struct Stdio {
    ends: Vec<(End, Arc<OwnedFd>)>,
    /// Input that the program has no room for yet.
    pub unsent: Vec<u8>,
    /// Whether more may come.
    pub is_input_open: bool,
}

impl Stdio {
    pub fn add(&mut self, end: End, fd: OwnedFd) -> Result<()> {
        if end != End::Slave {
            rustix::fs::fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        }
        self.ends.push((end, fd.into()));
        Ok(())
    }

    /// Returns the program's three streams.
    pub fn open(&mut self, init: i32, terminal: Option<Size>) -> Result<[OwnedFd; 3]> {
        if let Some(size) = terminal {
            let Pty { master, slave, .. } = Pty::open(init, size)?;
            let theirs = [slave.try_clone()?, slave.try_clone()?, slave.try_clone()?];
            return self.add(End::Master, master).and_then(|()| self.add(End::Slave, slave)).map(|()| theirs);
        }
        let [input, output, errors] = [(); 3].map(|()| rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC));
        let (input, output, errors) = (input?, output?, errors?);
        [(End::Input, input.1), (End::Output, output.0), (End::Errors, errors.0)]
            .into_iter()
            .try_for_each(|(end, fd)| self.add(end, fd))?;
        Ok([input.0, output.1, errors.1])
    }

    pub fn ends(&self) -> impl Iterator<Item = (End, BorrowedFd<'_>)> {
        self.ends.iter().map(|(end, fd)| (*end, fd.as_fd()))
    }

    /// Whether a pipe of its output has yet to end.
    pub fn has_writers(&self) -> bool {
        self.ends().any(|(end, _)| matches!(end, End::Output | End::Errors))
    }

    pub fn master(&self) -> Option<BorrowedFd<'_>> {
        self.ends().find(|(end, _)| *end == End::Master).map(|(_, master)| master)
    }

    pub fn interests(&self, may_read: bool) -> impl Iterator<Item = (Arc<dyn AsFd + Send + Sync>, PollFlags)> {
        let when = |holds, flags| if holds { flags } else { PollFlags::empty() };
        self.ends.iter().filter_map(move |(end, fd)| {
            let flags = when(may_read && matches!(end, End::Output | End::Errors | End::Master), PollFlags::IN)
                | when(!self.unsent.is_empty() && matches!(end, End::Input | End::Master), PollFlags::OUT);
            (!flags.is_empty()).then(|| (fd.clone() as _, flags))
        })
    }

    /// Passes on as much input as the program has room for.
    pub fn send(&mut self) {
        let Some(place) = self.ends.iter().position(|(end, _)| matches!(end, End::Input | End::Master)) else { return };
        match rustix::io::write(&self.ends[place].1, &self.unsent) {
            Ok(count) => drop(self.unsent.drain(..count)),
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(_) => (self.unsent, self.is_input_open) = (Vec::new(), false),
        }
        if !self.is_input_open && self.unsent.is_empty() {
            self.ends.retain(|(end, _)| *end != End::Input);
        }
    }

    /// Gives `take` some of what the program has printed. Returns whether there was any.
    pub fn read(&mut self, mut take: impl FnMut(End, Vec<u8>)) -> bool {
        let mut has_read = false;
        self.ends.retain(|(end, fd)| {
            if matches!(end, End::Input | End::Slave) {
                return true;
            }
            let mut data = Vec::with_capacity(READ_BYTES);
            let read = rustix::io::read(fd, rustix::buffer::spare_capacity(&mut data));
            if !data.is_empty() {
                has_read = true;
                data.shrink_to_fit();
                take(*end, data);
            }
            *end == End::Master || read != Ok(0)
        });
        has_read
    }

    /// Returns the pipes that still have writers.
    pub fn close(&mut self) -> Vec<OwnedFd> {
        let pipes = self.ends.drain(..).filter(|(end, _)| matches!(end, End::Output | End::Errors));
        pipes.filter_map(|(_, pipe)| pipe.try_clone().ok()).collect()
    }
}
