//! One process's descriptor table.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};

use anyhow::{Context, Result};
use coppice_trace::disk::path_to;
use rustix::fs::{FileType, OFlags};
use rustix::process::{PidfdGetfdFlags, pidfd_getfd};
use serde::{Deserialize, Serialize};

use super::locks::{self, Lock};
use super::{Collector, Description, File, FileIndex, Files, Kind, Numbers, Opened};
use crate::confinement::LayerId;
use crate::freeze::Task;
use crate::image::Living;
use crate::inject::{Batch, Site};
use crate::memory::Blueprint;
use crate::proc::{self, Fields};
use crate::script::{Call, Script};
use crate::sys;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Descriptor {
    pub(super) number: RawFd,
    pub description: usize,
    pub(super) close_on_exec: bool,
    locks: Vec<Lock>,
    /// For a file, a folder or a pidfd: the device and inode number that the process knows it by.
    pub apparent: Option<(u64, u64)>,
}

/// A file that a restored process holds. Its numbers have changed, and programs such as SQLite compare them with
/// the ones that they remember, so `stat` calls from `code` should go on answering with the `apparent` ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldFile {
    pub code: Range<u64>,
    pub real: (u64, u64),
    pub apparent: (u64, u64),
    /// Whether the other files of its device were on the apparent device too.
    pub speaks_for_device: bool,
}

impl Descriptor {
    /// `code` is an address from which the process makes system calls.
    pub fn capture_all(site: &Site, tasks: &mut [Task], code: u64, all: &mut Collector) -> Result<Vec<Self>> {
        let pid = tasks[0].tracee.0;
        let process = super::process_handle(pid)?;
        let (mut descriptors, mut batch, mut doubts) = (Vec::new(), Batch::new(site), Vec::new());
        for number in proc::numbers_in(&format!("/proc/{pid}/fd"))? {
            let info = Fields::read(&format!("/proc/{pid}/fdinfo/{number}"))?;
            let (close_on_exec, locks) =
                (info.radix("flags", 8)? as i32 & libc::O_CLOEXEC != 0, locks::capture(&info)?);
            let description = all.add_open(pidfd_getfd(&process, number, PidfdGetfdFlags::empty())?, Some(info))?;
            let held = &all.held[description];
            // Some ways of opening leave that flag on the file, and `fdinfo` then shows it for every descriptor.
            if close_on_exec && rustix::fs::fcntl_getfl(&held.fd)?.contains(OFlags::CLOEXEC) {
                let ask = Call::new(libc::SYS_fcntl, [number as u64, libc::F_GETFD as u64]);
                doubts.push((descriptors.len(), batch.on_thread(0).call(ask)));
            }
            // Descriptors such as an epoll claim to be regular files on some kernels, but have no path.
            let is_file = !matches!(
                FileType::from_raw_mode(held.stat.st_mode),
                FileType::Fifo | FileType::Socket | FileType::CharacterDevice
            ) && std::fs::read_link(path_to(&held.fd))
                .map(|link| link.is_absolute() || link == *"anon_inode:[pidfd]")?;
            let apparent =
                is_file.then(|| all.around.observed.apparent_identity(code, (held.stat.st_dev, held.stat.st_ino)));
            descriptors.push(Self { number, description, close_on_exec, locks, apparent });
        }
        if !doubts.is_empty() {
            batch.run(tasks)?;
        }
        for (index, ticket) in doubts {
            descriptors[index].close_on_exec = batch.result(ticket)? != 0;
        }
        super::edges::capture(site, tasks, &descriptors, all)?;
        Ok(descriptors)
    }
}

/// How a process gets its descriptors, and the ones that it needs only while it is rebuilt.
pub struct Table {
    /// Each file to map, with whether it is for writing.
    pub mapped: BTreeMap<(FileIndex, bool), RawFd>,
    pub report: RawFd,
    pub userfaultfd: Option<RawFd>,
    /// The time namespace that it is to join.
    pub clocks: RawFd,
    /// The Landlock rulesets that its threads are under.
    pub rulesets: BTreeMap<LayerId, RawFd>,
    /// The descriptions that no earlier process holds, each with the first number that it has here.
    firsts: Vec<(usize, RawFd)>,
    /// Where several processes share the table: whether this is the one that sees to it.
    pub keeps_shared: Option<bool>,
}

/// Plans the tables of an image's processes, in their order.
#[derive(Default)]
pub struct TablePlanner {
    claimed: BTreeSet<usize>,
    /// The lowest number in the shared table that no process has been given.
    shared_from: Option<RawFd>,
}

impl TablePlanner {
    pub fn plan(&mut self, living: &Living, blueprint: &Blueprint) -> Table {
        let confinement = &blueprint.image.confinement;
        let rulesets: BTreeSet<_> =
            living.threads.iter().flat_map(|thread| confinement.rulesets_under(thread.confinement)).collect();
        let own: BTreeSet<_> = living.descriptors.iter().map(|descriptor| descriptor.number).collect();
        let is_shared = living.sharing.descriptors;
        let mut spare = (self.shared_from.filter(|_| is_shared).unwrap_or(0)..).filter(|number| !own.contains(number));
        let mut next = || spare.next().expect("numbers never run out");
        let needed = living.memory.regions.iter().filter_map(|region| region.file());
        let needed: BTreeSet<_> = needed.chain([(living.memory.executable, false)]).collect();
        let held = living.descriptors.iter().map(|descriptor| (descriptor.description, descriptor.number));
        let table = Table {
            report: next(),
            userfaultfd: blueprint.watches_writes.then(&mut next),
            clocks: next(),
            rulesets: rulesets.into_iter().map(|id| (id, next())).collect(),
            mapped: needed.into_iter().map(|file| (file, next())).collect(),
            firsts: held.filter(|(description, _)| self.claimed.insert(*description)).collect(),
            keeps_shared: is_shared.then_some(self.shared_from.is_none()),
        };
        if is_shared {
            self.shared_from = Some(next());
        }
        table
    }
}

/// Calls that close every descriptor but these.
fn closing_all_but(kept: impl Iterator<Item = RawFd>) -> Vec<Call> {
    let (mut calls, mut first) = (Vec::new(), 0);
    for next in BTreeSet::from_iter(kept).into_iter().chain([RawFd::MAX]) {
        if first < next {
            calls.push(Call::new(libc::SYS_close_range, [first as u64, next as u64 - 1]));
        }
        first = next.saturating_add(1);
    }
    calls
}

fn locking(living: &Living, script: &mut Script) -> Vec<Call> {
    let locks = living.descriptors.iter().flat_map(|fd| fd.locks.iter().map(|lock| (fd.number, lock)));
    locks.map(|(number, lock)| lock.restore(number, script)).collect()
}

impl Table {
    /// Runs in the new process, which has a copy of init's table and will soon leave Rust.
    /// `extra` pairs further files with the numbers that they should get.
    pub fn arrange(
        &self,
        living: &Living,
        files: &Files,
        numbers: &Numbers,
        extra: &[(BorrowedFd, RawFd)],
    ) -> Result<()> {
        let description = |index: usize| numbers.description(index);
        let own = living.descriptors.iter().map(|fd| (description(fd.description), fd.number, fd.close_on_exec));
        let moves: Vec<_> = own.chain(extra.iter().map(|(file, number)| (*file, *number, true))).collect();
        let interests = self.firsts.iter().flat_map(|(epoll, _)| match &files.descriptions[*epoll].kind {
            Kind::Epoll(interests) => interests.iter().map(|interest| (description(*epoll), interest)).collect(),
            _ => Vec::new(),
        });
        let interests: Vec<_> = interests.collect();

        // A file that sits under a wanted number steps aside first.
        let wanted: BTreeSet<_> =
            moves.iter().map(|each| each.1).chain(interests.iter().map(|each| each.1.number)).collect();
        let sources = interests.iter().flat_map(|(epoll, interest)| [*epoll, description(interest.description)]);
        let (mut moved, mut lowest) = (HashMap::new(), 0);
        for source in sources.chain(moves.iter().map(|each| each.0)) {
            let mut number = *moved.get(&source.as_raw_fd()).unwrap_or(&source.as_raw_fd());
            while wanted.contains(&number) {
                lowest = (lowest..).find(|number| !wanted.contains(number)).unwrap_or(lowest);
                number = rustix::io::fcntl_dupfd_cloexec(source, lowest)
                    .context("making room for descriptors")?
                    .into_raw_fd();
                lowest = number + 1;
            }
            moved.insert(source.as_raw_fd(), number);
        }
        let now = |file: BorrowedFd| moved[&file.as_raw_fd()];
        for (epoll, interest) in interests {
            interest.restore(now(epoll), now(description(interest.description)))?;
        }
        moves.into_iter().try_for_each(|(file, number, close_on_exec)| {
            sys::place(now(file), number, close_on_exec).with_context(|| format!("placing descriptor {number}"))
        })
    }

    /// Once memory is mapped: closes what the process never had, and takes its locks. In a shared table that waits for
    /// [`Table::finish`], since others still need theirs, and closing a file drops its locks.
    pub fn restore(&self, living: &Living, script: &mut Script, calls: &mut Vec<Call>) {
        if self.keeps_shared.is_none() {
            let scaffolding =
                [self.report, self.clocks].into_iter().chain(self.userfaultfd).chain(self.rulesets.values().copied());
            calls.extend(closing_all_but(living.descriptors.iter().map(|fd| fd.number).chain(scaffolding)));
            calls.extend(locking(living, script));
        }
    }

    /// Only the owner of a file, or the host's root, may ask for a lease. So these are tried before and after the process has
    /// its own credentials.
    pub fn claim_leases(&self, files: &Files) -> impl Iterator<Item = Call> {
        let claim = |(description, number): &(usize, RawFd)| files.descriptions[*description].lease?.claim(*number);
        self.firsts.iter().filter_map(claim).map(Call::may_fail)
    }

    /// The last calls of the process `pid`, once every thread exists and has its credentials.
    pub fn finish(&self, pid: i32, living: &Living, files: &Files, script: &mut Script) -> Vec<Call> {
        let mut calls = match self.keeps_shared {
            Some(false) => Vec::new(),
            _ => closing_all_but(living.descriptors.iter().map(|fd| fd.number)),
        };
        if self.keeps_shared == Some(true) {
            calls.extend(locking(living, script));
        }
        for &(description, number) in &self.firsts {
            let Description { flags, recipient, lease, .. } = &files.descriptions[description];
            // A signal names the descriptor through which it was asked for.
            let set_flags =
                |flags: u32| Call::new(libc::SYS_fcntl, [number as u64, libc::F_SETFL as u64, flags.into()]);
            if flags & libc::O_ASYNC as u32 != 0 && lease.is_none() {
                calls.extend([set_flags(flags & !libc::O_ASYNC as u32), set_flags(*flags)]);
            }
            calls.extend(recipient.iter().map(|recipient| recipient.claim(number, script)));
        }
        let queues = living.descriptors.iter().filter_map(|fd| match files.descriptions[fd.description].kind {
            Kind::Queue(queue) => Some((queue, fd.number)),
            _ => None,
        });
        for (queue, number) in BTreeMap::from_iter(queues) {
            calls.extend(files.queues[queue].listening(pid, number, script));
        }
        calls
    }

    /// With the process's own credentials: calls that make it the owner of what init made for it.
    pub fn claim(living: &Living, files: &Files) -> impl Iterator<Item = Call> {
        living.descriptors.iter().filter_map(|descriptor| match &files.descriptions[descriptor.description].kind {
            Kind::Socket(socket) => socket.claim(descriptor.number),
            _ => None,
        })
    }
}

impl HeldFile {
    pub(crate) fn all_of(living: &Living, files: &Files, opened: &Opened) -> Result<Vec<Self>> {
        let mut held = Vec::new();
        for descriptor in &living.descriptors {
            let (file, apparent) = match (&files.descriptions[descriptor.description].kind, descriptor.apparent) {
                (Kind::File { file, .. } | Kind::Folder { file, .. }, Some(apparent)) => (Some(*file), apparent),
                (Kind::Process(_) | Kind::Departed(_), Some(apparent)) => (None, apparent),
                _ => continue,
            };
            let stat = rustix::fs::fstat(&opened.descriptions[descriptor.description])?;
            let speaks_for_device = file
                .is_some_and(|file| matches!(files.files[file.0], File::Named(_)) && opened.substitute(file).is_none());
            let for_code = |code: &Range<u64>| Self {
                code: code.clone(),
                real: (stat.st_dev, stat.st_ino),
                apparent,
                speaks_for_device,
            };
            held.extend(living.memory.calling_code.iter().map(for_code));
        }
        Ok(held)
    }
}
