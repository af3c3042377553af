//! Which of its events an edge-triggered epoll has reported.
//!
//! The kernel doesn't tell. So a capture has the process take the pending events and arm those interests again, which queues
//! them once more. A restore starts with every ready file queued, and does the same but for those that were reported.

use std::collections::{HashMap, HashSet};
use std::os::fd::RawFd;

use anyhow::{Result, ensure};

use super::epoll::{self, Interest};
use super::{Collector, Descriptor, Files, Kind};
use crate::arch::EpollEvent;
use crate::freeze::Task;
use crate::inject::{Batch, Site};
use crate::obstacle;
use crate::script::Call;

/// As many interests as a batch has room for.
const AT_ONCE: usize = 512;

/// An epoll, as a stopped process holds it.
struct Instance<'a> {
    site: &'a Site,
    tasks: &'a mut [Task],
    number: RawFd,
}

impl Instance<'_> {
    /// What `poll` says of each descriptor, for these events. The process asks, since a signalfd answers for whoever does.
    fn readiness(&mut self, asked: &[(RawFd, u32)]) -> Result<Vec<u32>> {
        let mut answers = Vec::new();
        for asked in asked.chunks(AT_ONCE) {
            let mut batch = Batch::new(self.site);
            let entries = Vec::from_iter(asked.iter().map(|(number, events)| [*number as u32, events & 0xffff]));
            let (list, no_wait) =
                (batch.script().bytes(bytemuck::cast_slice(&entries)), batch.script().value([0u64; 2]));
            let polled = batch.on_thread(0).call(Call::new(libc::SYS_ppoll, [list, asked.len() as u64, no_wait]));
            batch.run(self.tasks)?;
            batch.result(polled)?;
            answers.extend((0..asked.len() as u64).map(|place| batch.read::<[u32; 2]>(list + 8 * place)[1] >> 16));
        }
        Ok(answers)
    }

    /// The events of up to `most` interests, by their data.
    fn take_pending(&mut self, most: usize) -> Result<HashMap<u64, u32>> {
        let mut pending = HashMap::new();
        for _ in 0..most.div_ceil(AT_ONCE) {
            let (mut batch, room) = (Batch::new(self.site), most.min(AT_ONCE));
            let list = batch.script().bytes(&vec![0; room * size_of::<EpollEvent>()]);
            let call = Call::new(libc::SYS_epoll_pwait, [self.number as u64, list, room as u64]);
            let taken = batch.on_thread(0).call(call);
            batch.run(self.tasks)?;
            for place in 0..batch.result(taken)? {
                let EpollEvent { events, data, .. } = batch.read(list + place * size_of::<EpollEvent>() as u64);
                *pending.entry(data).or_default() |= events;
            }
        }
        Ok(pending)
    }

    /// Gives each interest these events, which queues it if its file is ready.
    fn arm<'a>(&mut self, interests: impl Iterator<Item = (&'a Interest, u32)>) -> Result<()> {
        for interests in Vec::from_iter(interests).chunks(AT_ONCE) {
            let (mut batch, mut tickets) = (Batch::new(self.site), Vec::new());
            for &(&Interest { number, data, .. }, events) in interests {
                let event = batch.script().value(EpollEvent::new(events, data));
                let operations: &[_] = match events & libc::EPOLLEXCLUSIVE as u32 {
                    0 => &[libc::EPOLL_CTL_MOD],
                    _ => &[libc::EPOLL_CTL_DEL, libc::EPOLL_CTL_ADD],
                };
                for operation in operations {
                    let arguments = [self.number as u64, *operation as u64, number as u64, event];
                    tickets.push(batch.on_thread(0).call(Call::new(libc::SYS_epoll_ctl, arguments)));
                }
            }
            batch.run(self.tasks)?;
            tickets.into_iter().try_for_each(|ticket| batch.result(ticket).map(drop))?;
        }
        Ok(())
    }
}

/// Whether a process can arm each interest that an event spends, which takes its file under its number.
fn can_arm(descriptors: &[Descriptor], interests: &[Interest]) -> bool {
    let held: HashSet<_> = descriptors.iter().map(|fd| (fd.number, fd.description)).collect();
    interests.iter().all(|it| !it.is_spent_by_an_event() || held.contains(&(it.number, it.description)))
}

/// Describes the epolls among a process's descriptors that have such interests, unless another holder has.
pub fn capture(site: &Site, tasks: &mut [Task], descriptors: &[Descriptor], all: &mut Collector) -> Result<()> {
    for &Descriptor { number, description, .. } in descriptors {
        if all.epolls.contains_key(&description) || !epoll::has_spendable_interests(&all.held[description].info) {
            continue;
        }
        // It may watch a file that only a later process holds.
        if let Ok(mut interests) = epoll::capture(all, description)
            && can_arm(descriptors, &interests)
        {
            if interests.iter().any(Interest::is_edge_triggered) {
                check_signals(tasks, all)?;
                note_reported(Instance { site, tasks, number }, &mut interests)?;
            }
            all.epolls.insert(description, interests);
        }
    }
    Ok(())
}

/// Fails while a signalfd would take a signal that is pending for a thread other than the first.
/// Looked at by the first thread, a signalfd has none of the others' own signals, and its epoll would forget them.
fn check_signals(tasks: &[Task], all: &Collector) -> Result<()> {
    let pending = tasks[1..].iter().try_fold(0, |set, task| anyhow::Ok(set | task.status.radix("SigPnd", 16)?))?;
    let takes_one = |held: &super::collector::Held| held.info.radix("sigmask", 16).is_ok_and(|set| set & pending != 0);
    ensure!(pending == 0 || !all.held.iter().any(takes_one), obstacle::passing("had yet to read a thread's signal"));
    Ok(())
}

fn note_reported(mut epoll: Instance, interests: &mut [Interest]) -> Result<()> {
    let asked = interests.iter().map(|it| (it.number, it.events)).chain([(epoll.number, libc::EPOLLIN as u32)]);
    let ready = epoll.readiness(&Vec::from_iter(asked))?;
    let are_ready = || interests.iter().zip(&ready).filter(|(_, ready)| **ready != 0).map(|(interest, _)| interest);
    if !are_ready().any(Interest::is_edge_triggered) {
        return Ok(());
    }
    let mut counts = HashMap::<_, usize>::new();
    are_ready().for_each(|interest| *counts.entry(interest.data).or_default() += 1);
    let is_vague = are_ready().any(|interest| interest.is_edge_triggered() && counts[&interest.data] > 1);
    ensure!(
        !is_vague || ready[interests.len()] == 0,
        obstacle::passing("had an epoll with unread events, and several edge-triggered files under one name")
    );
    let pending = epoll.take_pending(interests.len())?;
    let spent =
        interests.iter().filter(|it| it.is_armed() && it.is_spent_by_an_event() && pending.contains_key(&it.data));
    epoll.arm(spent.map(|interest| (interest, interest.events)))?;
    for (interest, ready) in interests.iter_mut().zip(ready) {
        interest.reported =
            if interest.is_edge_triggered() && !pending.contains_key(&interest.data) { ready } else { 0 };
    }
    Ok(())
}

/// Takes the reported events off a restored process's epolls, once all of its files are as they were.
pub fn restore(site: &Site, tasks: &mut [Task], descriptors: &[Descriptor], files: &Files) -> Result<()> {
    for descriptor in descriptors {
        if let Kind::Epoll(interests) = &files.descriptions[descriptor.description].kind
            && interests.iter().any(|interest| interest.reported != 0 || !interest.is_armed())
            && can_arm(descriptors, interests)
        {
            spend_reported(Instance { site, tasks, number: descriptor.number }, interests)?;
        }
    }
    Ok(())
}

fn spend_reported(mut epoll: Instance, interests: &[Interest]) -> Result<()> {
    // Only an event disarms a one-shot interest wholly, so that it hears of no hang-up either.
    let any = (libc::EPOLLIN | libc::EPOLLOUT) as u32;
    let disarmed = Vec::from_iter(interests.iter().filter(|interest| !interest.is_armed()));
    let ready = epoll.readiness(&Vec::from_iter(disarmed.iter().map(|interest| (interest.number, any))))?;
    epoll.arm(disarmed.into_iter().zip(ready).filter(|(_, ready)| *ready != 0).map(|(it, _)| (it, it.events | any)))?;

    let pending = epoll.take_pending(interests.len())?;
    // A restore can make a file ready in a new way, as when it resets a connection.
    let is_news = |interest: &&Interest| {
        let asked = interest.events | (libc::EPOLLERR | libc::EPOLLHUP) as u32;
        pending.get(&interest.data).is_some_and(|events| events & asked & !interest.reported != 0)
    };
    let spent = interests.iter().filter(|it| it.is_armed() && it.is_spent_by_an_event()).filter(is_news);
    epoll.arm(spent.map(|interest| (interest, interest.events)))
}
