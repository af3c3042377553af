//! Pipes and FIFOs, with their unread bytes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Result, ensure};
use coppice_trace::OsText;
use rustix::fs::OFlags;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with, tee};
use serde::{Deserialize, Serialize};

use super::{Collector, named, path_to};
use crate::obstacle;

/// A pipe with one end outside the sandbox. A restore hands that end back under the same label.
#[derive(Clone, Debug)]
pub struct OutsidePipe {
    pub label: String,
    /// Device and inode number.
    pub identity: (u64, u64),
    pub is_read_outside: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pipe {
    path: Option<OsText>,
    capacity: usize,
    #[serde(with = "serde_bytes")]
    unread: Vec<u8>,
    /// The label, and whether it is the reading end that is outside.
    outside: Option<(String, bool)>,
}

#[derive(Default)]
pub struct Pipes {
    list: Vec<Pipe>,
    by_identity: HashMap<(u64, u64), usize>,
}

impl Pipes {
    pub fn into_list(self) -> Vec<Pipe> {
        self.list
    }
}

pub fn capture(all: &mut Collector, index: usize, flags: OFlags, name: &Path) -> Result<usize> {
    ensure!(!flags.contains(OFlags::DIRECT), obstacle::held("a pipe in packet mode"));
    let held = &all.held[index];
    let identity = (held.stat.st_dev, held.stat.st_ino);
    let place = *all.pipes.by_identity.entry(identity).or_insert(all.pipes.list.len());
    if place == all.pipes.list.len() {
        let outside = all.around.pipes.iter().find(|pipe| pipe.identity == identity);
        let path =
            outside.is_none().then(|| named::current_path(all.namespaces.root.as_fd(), &name.into(), identity.1));
        let outside = outside.map(|pipe| (pipe.label.clone(), pipe.is_read_outside));
        all.pipes.list.push(Pipe { path: path.flatten(), capacity: 0, unread: Vec::new(), outside });
    }
    let pipe = &mut all.pipes.list[place];
    pipe.capacity = fcntl_getpipe_size(&held.fd)?;
    let count = rustix::io::ioctl_fionread(&held.fd)? as usize;
    if count > pipe.unread.len() && pipe.outside.is_none() && flags & OFlags::RWMODE != OFlags::WRONLY {
        let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setpipe_size(&writer, pipe.capacity)?;
        ensure!(tee(&held.fd, &writer, count, SpliceFlags::NONBLOCK)? == count, "a pipe gave less than it holds");
        pipe.unread.resize(count, 0);
        File::from(reader).read_exact(&mut pipe.unread)?;
    }
    Ok(place)
}

/// A restored pipe while its descriptions are being opened.
pub struct Ends<'a> {
    pipe: &'a Pipe,
    /// For reading and for writing, each with whether a description has taken it.
    ends: [(OwnedFd, bool); 2],
}

impl Pipe {
    pub fn restore(&self) -> Result<Ends<'_>> {
        let (reader, writer) = match &self.path {
            Some(path) => (super::open(path, OFlags::RDONLY)?, super::open(path, OFlags::WRONLY)?),
            None => pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?,
        };
        if fcntl_getpipe_size(&writer)? != self.capacity {
            fcntl_setpipe_size(&writer, self.capacity)?;
        }
        let mut writer = File::from(writer);
        writer.write_all(&self.unread)?;
        Ok(Ends { pipe: self, ends: [(reader, false), (writer.into(), false)] })
    }
}

impl Ends<'_> {
    pub fn open(&mut self, flags: OFlags) -> Result<OwnedFd> {
        let mode = flags & OFlags::RWMODE;
        let (end, is_taken) = &mut self.ends[usize::from(mode == OFlags::WRONLY)];
        if mode == OFlags::RDWR || std::mem::replace(is_taken, true) {
            super::open(path_to(end), mode)
        } else {
            Ok(end.try_clone()?)
        }
    }

    pub fn into_outside(self) -> Option<(String, OwnedFd)> {
        let (label, is_read_outside) = self.pipe.outside.clone()?;
        let [(reader, _), (writer, _)] = self.ends;
        Some((label, if is_read_outside { reader } else { writer }))
    }
}
