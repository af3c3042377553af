//! Pipes and FIFOs, with their unread bytes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_trace::disk::path_to;
use coppice_trace::{Meta, OsText, codec, disk};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with, tee};
use serde::{Deserialize, Serialize};

use super::{Collector, deleted, named};
use crate::obstacle;
use crate::restore::RestoreHost;
use crate::sys::page_size;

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
    /// The lengths of the packets that `unread` is made of, if it is.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    packets: Vec<usize>,
    /// Of a FIFO that has been deleted.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    former: Option<(OsText, Meta)>,
    /// A FIFO whose readers have seen no writer come, and so none go.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    awaits_writer: bool,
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
    let held = &all.held[index];
    let identity = (held.stat.st_dev, held.stat.st_ino);
    let place = *all.pipes.by_identity.entry(identity).or_insert(all.pipes.list.len());
    if place == all.pipes.list.len() {
        let outside = all.around.pipes.iter().find(|pipe| pipe.identity == identity);
        let path =
            outside.is_none().then(|| named::current_path(all.namespaces.root.as_fd(), &name.into(), identity.1));
        let outside = outside.map(|pipe| (pipe.label.clone(), pipe.is_read_outside));
        let former = named::before_deletion(name.as_os_str().as_bytes()).filter(|_| path == Some(None));
        let former = former.map(|name| (OsText::from_bytes(name), all.ids().meta_inside(disk::basic_meta(&held.stat))));
        let awaits_writer = matches!(path, Some(Some(_))) || former.is_some();
        all.pipes.list.push(Pipe {
            awaits_writer,
            path: path.flatten(),
            capacity: 0,
            unread: Vec::new(),
            outside,
            packets: Vec::new(),
            former,
        });
    }
    let pipe = &mut all.pipes.list[place];
    pipe.capacity = fcntl_getpipe_size(&held.fd)?;
    if pipe.awaits_writer {
        let mut polled = [PollFd::new(&held.fd, PollFlags::empty())];
        pipe.awaits_writer =
            flags & OFlags::RWMODE == OFlags::RDONLY && poll(&mut polled, Some(&Timespec::default()))? == 0;
    }
    let count = rustix::io::ioctl_fionread(&held.fd)? as usize;
    if count > pipe.unread.len() && pipe.outside.is_none() {
        // A FIFO keeps its bytes for the next reader.
        let is_writer = flags & OFlags::RWMODE == OFlags::WRONLY;
        let reader = is_writer.then(|| super::open(path_to(&held.fd), OFlags::RDONLY)).transpose()?;
        pipe.copy_unread(reader.as_ref().unwrap_or(&held.fd), count)?;
    }
    Ok(place)
}

impl Pipe {
    fn copy_unread(&mut self, pipe: &OwnedFd, count: usize) -> Result<()> {
        let copy = || {
            let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
            fcntl_setpipe_size(&writer, self.capacity)?;
            ensure!(tee(pipe, &writer, count, SpliceFlags::NONBLOCK)? == count, "a pipe gave less than it holds");
            Ok(File::from(reader))
        };
        // A read stops at the end of a packet, and drops the rest of one that it has no room for.
        let (mut whole, mut unread, mut lengths, mut done) = (copy()?, vec![0; count], Vec::new(), 0);
        while done < count {
            let length = whole.read(&mut unread[done..])?;
            ensure!(length > 0, "a pipe gave less than it holds");
            lengths.push(length);
            done += length;
        }
        let (mut probed, mut dropped) = (copy()?, Vec::new());
        for length in &lengths {
            let before = rustix::io::ioctl_fionread(&probed)? as usize;
            probed.read_exact(&mut vec![0; if lengths.len() == 1 { (*length - 1).max(1) } else { 1 }])?;
            dropped.push(before - rustix::io::ioctl_fionread(&probed)? as usize);
        }
        let is_stream = lengths.len() == 1 && (count == 1 || dropped[0] < count);
        let is_packets = dropped == lengths && lengths.iter().all(|length| *length <= page_size() as usize);
        ensure!(is_stream || is_packets, obstacle::passing("held a pipe with both packets and plain bytes"));
        (self.unread, self.packets) = (unread, if is_stream { Vec::new() } else { lengths });
        Ok(())
    }

    pub fn is_deleted(&self) -> bool {
        self.former.is_some()
    }
}

/// A restored pipe while its descriptions are being opened.
pub struct Ends<'a> {
    pipe: &'a Pipe,
    /// For reading and for writing, each with whether a description has taken it.
    ends: [(OwnedFd, bool); 2],
}

impl Pipe {
    pub fn restore(&self, outside: &impl RestoreHost) -> Result<Ends<'_>> {
        let open = |path: &Path| anyhow::Ok((super::open(path, OFlags::RDONLY)?, super::open(path, OFlags::WRONLY)?));
        let (reader, writer) = match (&self.path, &self.former) {
            (Some(path), _) => open(path.path())?,
            (None, Some((path, meta))) => deleted::make_deleted(outside.shadow()?, path.path(), |folder, name| {
                rustix::fs::mkfifoat(folder, name, Mode::RUSR | Mode::WUSR)?;
                let ends = open(&Path::new(&path_to(&folder)).join(name))?;
                disk::write_meta(&ends.0, meta)?;
                Ok(ends)
            })?,
            (None, None) => pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?,
        };
        if fcntl_getpipe_size(&writer)? != self.capacity {
            fcntl_setpipe_size(&writer, self.capacity)?;
        }
        let mut writer = File::from(writer);
        let mut rest = &self.unread[..];
        for length in &self.packets {
            rustix::fs::fcntl_setfl(&writer, OFlags::NONBLOCK | OFlags::DIRECT)?;
            writer.write_all(rest.split_off(..*length).context("a packet is longer than its pipe's bytes")?)?;
        }
        writer.write_all(rest)?;
        if self.awaits_writer {
            // Its readers are opened afresh, now that no writer is left to go.
            drop(writer);
            return Ok(Ends { pipe: self, ends: [(reader.try_clone()?, true), (reader, true)] });
        }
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
