//! What an epoll instance watches.

use std::collections::HashMap;
use std::os::fd::{OwnedFd, RawFd};

use anyhow::{Context, Result, bail};
use rustix::event::epoll;
use serde::{Deserialize, Serialize};

use super::Collector;
use crate::{obstacle, proc, sys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interest {
    /// An interest is known by its file and the number that the file had when it was added.
    pub description: usize,
    pub number: RawFd,
    events: u32,
    data: u64,
}

pub fn capture(all: &Collector, index: usize) -> Result<Vec<Interest>> {
    let mut seen = HashMap::<RawFd, i32>::new();
    let mut interests = Vec::new();
    for line in all.held[index].info.all("tfd") {
        let words: Vec<_> = line.split([' ', ':']).filter(|word| !word.is_empty()).collect();
        let [number, "events", events, "data", data, "pos", _, "ino", inode, ..] = words[..] else {
            bail!("unexpected epoll entry: {line}");
        };
        let hex = |text| u64::from_str_radix(text, 16);
        let number = proc::parse(number)?;
        let nth = *seen.entry(number).and_modify(|nth| *nth += 1).or_default();
        let description = all.find_epoll_target(index, hex(inode)?, number, nth)?;
        let description =
            description.ok_or_else(|| obstacle::held("an epoll watch on a file that no process has open"))?;
        interests.push(Interest { description, number, events: hex(events)? as u32, data: hex(data)? });
    }
    Ok(interests)
}

pub fn create() -> Result<OwnedFd> {
    Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?)
}

impl Interest {
    /// Runs in the process that holds the epoll, since a signalfd reports to whoever added it.
    pub fn restore(&self, epoll: RawFd, file: RawFd) -> Result<()> {
        sys::place(file, self.number, true)?;
        sys::epoll_add(epoll, self.number, self.events, self.data).context("adding to an epoll")
    }
}
