//! What an epoll instance watches.

use std::collections::HashMap;
use std::os::fd::{OwnedFd, RawFd};

use anyhow::{Context, Result, bail, ensure};
use coppice_trace::codec;
use rustix::event::epoll;
use serde::{Deserialize, Serialize};

use super::Collector;
use crate::proc::Fields;
use crate::{obstacle, proc, sys};

/// An interest with one of these isn't queued again after its event.
const SPENDABLE: u32 = (libc::EPOLLET | libc::EPOLLONESHOT) as u32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interest {
    /// An interest is known by its file and the number that the file had when it was added.
    pub description: usize,
    pub number: RawFd,
    pub(super) events: u32,
    pub(super) data: u64,
    /// For an edge-triggered one: the events that its file has, and that the program has been told of.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub(super) reported: u32,
}

pub fn has_spendable_interests(info: &Fields) -> bool {
    let events = |line: &str| u32::from_str_radix(line.split_ascii_whitespace().nth(2)?, 16).ok();
    info.all("tfd").filter_map(events).any(|events| events & SPENDABLE != 0)
}

/// The interests of an epoll.
/// One that has edge-triggered interests was [looked at](super::edges::capture) by a process that holds it.
pub fn describe(all: &mut Collector, index: usize) -> Result<Vec<Interest>> {
    if let Some(interests) = all.epolls.remove(&index) {
        return Ok(interests);
    }
    let interests = capture(all, index)?;
    let reason = "had an edge-triggered epoll watch under a descriptor that it has closed";
    ensure!(!interests.iter().any(Interest::is_edge_triggered), obstacle::passing(reason));
    Ok(interests)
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
        interests.push(Interest { description, number, events: hex(events)? as u32, data: hex(data)?, reported: 0 });
    }
    Ok(interests)
}

pub fn create() -> Result<OwnedFd> {
    Ok(epoll::create(epoll::CreateFlags::CLOEXEC)?)
}

impl Interest {
    /// Whether it can report anything. Every interest hears of errors, except a one-shot one after its event.
    pub(super) fn is_armed(&self) -> bool {
        self.events & libc::EPOLLERR as u32 != 0
    }

    pub(super) fn is_spent_by_an_event(&self) -> bool {
        self.events & SPENDABLE != 0
    }

    /// An armed one-shot interest is queued whenever its file is ready, whichever way it is triggered.
    pub(super) fn is_edge_triggered(&self) -> bool {
        self.events & SPENDABLE == libc::EPOLLET as u32
    }

    /// Runs in the process that holds the epoll, since a signalfd reports to whoever added it.
    pub fn restore(&self, epoll: RawFd, file: RawFd) -> Result<()> {
        sys::place(file, self.number, true)?;
        sys::epoll_add(epoll, self.number, self.events, self.data).context("adding to an epoll")
    }
}
