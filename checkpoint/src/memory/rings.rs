//! Contexts of Linux's asynchronous I/O. A context's id is the address of its ring of events.
//!
//! The kernel doesn't tell of requests that are under way. So a step waits until there have been as many events as the
//! sandbox saw requests.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Backing, Region};
use crate::freeze::Task;
use crate::inject::Site;
use crate::obstacle;
use crate::script::Call;
use crate::sys::{AioContext, Arena, EVENT_BYTES, RING_HEADER_BYTES};

/// How long the processes stay stopped for a disk. Each further try of the step waits as long.
const COMPLETION_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ring {
    pub address: u64,
    slots: u32,
    head: u32,
    unread: Vec<[u64; 4]>,
}

/// `submitted` tells how many requests the context at an address was given.
pub fn capture(
    site: &Site,
    tasks: &mut [Task],
    regions: &[Region],
    submitted: impl Fn(u64) -> Option<u64>,
) -> Result<Vec<Ring>> {
    let mut rings = Vec::new();
    for Range { start: address, end } in regions.iter().filter(|it| it.backing == Backing::Ring).map(Region::range) {
        // A child inherits the ring and not the context.
        let is_own = site.call(tasks, Call::new(libc::SYS_io_submit, [address, 0, 0]))?.is_ok();
        ensure!(is_own, obstacle::passing("held the ring of another process's asynchronous I/O"));
        let (memory, start) = (tasks[0].tracee, Instant::now());
        let slots = ((end - address - RING_HEADER_BYTES) / EVENT_BYTES) as u32;
        let (head, tail) = loop {
            let [_id, its_slots, head, tail] = memory.read::<[u32; 4]>(address)?;
            ensure!(its_slots == slots, obstacle::held("part of a ring of asynchronous I/O"));
            if u64::from(tail) == submitted(address).unwrap_or(0) % u64::from(slots) {
                break (head % slots, tail);
            }
            let reason = "had asynchronous I/O that was unfinished, or that the kernel hadn't accepted";
            ensure!(start.elapsed() < COMPLETION_TIMEOUT, obstacle::passing(reason));
            std::thread::sleep(Duration::from_micros(100));
        };
        let event = |count| memory.read(address + RING_HEADER_BYTES + u64::from((head + count) % slots) * EVENT_BYTES);
        let unread = (0..(tail + slots - head) % slots).map(event).collect::<Result<_, _>>()?;
        rings.push(Ring { address, slots, head, unread });
    }
    Ok(rings)
}

impl Ring {
    pub fn length(&self) -> u64 {
        RING_HEADER_BYTES + u64::from(self.slots) * EVENT_BYTES
    }

    /// As many requests as bring a new context to where this one is.
    pub fn submitted(&self) -> u64 {
        u64::from(self.head) + self.unread.len() as u64
    }

    /// Runs in the new process, and leaves the ring at `parking` in its arena.
    pub fn restore(&self, arena: &Arena, parking: u64, null: BorrowedFd, pass: u64) -> Result<()> {
        // The kernel doubles what it is asked for, adds two, and rounds up to whole pages.
        let context = AioContext::new(self.slots.saturating_sub(2) / 2).context(
            "making a context of asynchronous I/O, whose requests fs.aio-max-nr bounds for the whole machine",
        )?;
        ensure!(
            context.slots() == self.slots,
            "a context of asynchronous I/O is larger on a machine with this many CPUs"
        );
        let mut done = 0;
        while done < self.submitted() as u32 {
            done += context.add_events(null, self.submitted() as u32 - done, pass)?;
            context.set_head(done.min(self.head));
        }
        for (slot, event) in (self.head..).zip(&self.unread) {
            context.overwrite(slot % self.slots, *event);
        }
        Ok(arena.take_in(context, parking)?)
    }
}

/// Each ring with its place in the arena, where the first is at `parking`.
pub fn parked(rings: &[Ring], mut parking: u64) -> impl Iterator<Item = (&Ring, u64)> {
    rings.iter().map(move |ring| {
        parking += ring.length();
        (ring, parking - ring.length())
    })
}
