//! The tracer's part. It takes over processes that have their memory and files, which can then wait while no clock
//! of theirs runs. In the end it takes the scaffolding away, gives each thread its registers, and lets go.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_trace::LogFailure;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{RecvFlags, SendFlags};

use super::{Handover, PEER_TIMEOUT, stage};
use crate::capture::Tracker;
use crate::confinement::Confinements;
use crate::family::{self, ProcessIds};
use crate::files::{self, DeferredFiles, Table, edges};
use crate::freeze::{self, Member, Task};
use crate::generators::{self, Subject};
use crate::image::Living;
use crate::inject::{Batch, Site};
use crate::memory::{Loaded, Region, Watch};
use crate::script::Call;
use crate::sys::ptrace::Tracee;
use crate::timers::TimeOffsets;
use crate::{proc, sys};

/// Tells a process that has a handler for it to draw a new seed.
const RESEED: i32 = 62;

/// Restored processes that have run none of their own code. After an error their sandbox must be ended.
pub struct Parked {
    loaded: Arc<Loaded>,
    staging: u64,
    report: OwnedFd,
    time_offsets: TimeOffsets,
    timers: Vec<OwnedFd>,
    /// By process; none for a zombie.
    tables: Vec<Option<Table>>,
    /// Each folder that is half read, and the entries that its reader must be given from outside.
    pub listings: Vec<(OwnedFd, Vec<u8>)>,
    /// What was [lent](crate::CaptureContext::lent) to the capture.
    pub lent: Vec<(Vec<u8>, OwnedFd)>,
}

impl Parked {
    /// Whether the processes can stay parked for long, as those of a standby do.
    pub fn can_wait(&self) -> bool {
        self.loaded.blueprint().image().files.can_wait()
    }
}

impl Tracker {
    /// Takes over what an init has rebuilt of `loaded`, whose zygote has its pages at `staging`.
    pub fn park(&mut self, loaded: Arc<Loaded>, staging: u64, report: OwnedFd, handover: Handover) -> Result<Parked> {
        let (image, placements) = (loaded.blueprint().image(), &loaded.blueprint().plan.placements);
        let freezer = &self.freezer;
        let time_offsets = TimeOffsets::new(files::borrow(freezer.init, handover.time_offsets)?)?;
        let borrow = |index| files::borrow(freezer.init, handover.files[&index]);
        let timers = image.files.timers().map(|(index, _)| borrow(index)).collect::<Result<_>>()?;
        let listings = image.files.listings().map(|(index, unread)| Ok((borrow(index)?, unread.to_vec())));
        let listings = listings.collect::<Result<_>>()?;
        let lent = image.files.lent.iter().map(|(note, index)| Ok((note.to_vec(), borrow(*index)?)));
        let lent = lent.collect::<Result<_>>()?;
        let sealed = image.files.late_seals().zip(&handover.sealed);
        let sealed = sealed.map(|((_, seals), number)| Ok((files::borrow(freezer.init, *number)?, seals)));
        let sealed = sealed.collect::<Result<Vec<_>>>()?;
        let tables: Vec<_> = stage::tables(loaded.blueprint()).collect();
        sockopt::set_socket_timeout(&report, Timeout::Recv, Some(PEER_TIMEOUT))?;
        await_reports(&report, image.living().count())?;

        sealed.into_iter().try_for_each(|(memfd, seals)| rustix::fs::fcntl_add_seals(memfd, seals))?;

        let host_pids: HashMap<_, _> =
            proc::running(freezer.init).iter().map(|each| (each.pid, each.host_pid)).collect();
        for (index, (process, table)) in image.processes.iter().zip(&tables).enumerate() {
            let (Some(living), Some(table)) = (process.living(), table) else { continue };
            let mut watch = || {
                let pid = *host_pids.get(&process.kin.pid).context("it ended")?;
                let mut watch =
                    Watch::new(pid, table.userfaultfd.map(|number| files::borrow(pid, number)).transpose()?)?;
                let rings = living.memory.rings.iter().map(|ring| ((pid, ring.address), ring.submitted()));
                freezer.notes.lock().submitted.extend(rings);
                let filled: Vec<_> = placements[index].iter().map(|placement| placement.target.clone()).collect();
                let (regions, marks) = (&living.memory.regions, living.memory.marks.as_deref().unwrap_or_default());
                watch.start_from(regions, loaded.pages[index].clone(), marks, &filled)?;
                let (tracee, memory, files) = (Tracee(pid), watch.contents(), &image.files);
                Subject { pid: process.kin.pid, tracee, memory, regions, files }.refresh(marks)?;
                anyhow::Ok(self.watches.insert(pid, watch))
            };
            watch().with_context(|| format!("restoring pid {} ({})", process.kin.pid, process.name))?;
        }
        let mut confinements = Confinements::restored(&image.confinement, freezer.root.as_fd())?;
        for (index, ruleset) in image.files.rulesets() {
            let ruleset = confinements.rulesets.take_in(ruleset, freezer.root.as_fd())?;
            confinements.rulesets.note(borrow(index)?, ruleset);
        }
        freezer.records.lock().confinements = confinements;
        self.host_mappings = loaded.host_mappings();
        Ok(Parked { loaded, staging, report, time_offsets, timers, tables, listings, lent })
    }

    /// Starts the clocks and the processes. With `reseed` they are told to seed their other generators anew.
    pub fn release(&mut self, parked: Parked, reseed: bool) -> Result<()> {
        let Parked { loaded, staging, report, time_offsets, timers, tables, .. } = parked;
        let image = loaded.blueprint().image();
        generators::await_stale_buffers(image);
        self.lead = time_offsets.set(image.clocks)?;
        image.files.timers().zip(&timers).try_for_each(|((_, timer), fd)| timer.arm(fd))?;
        for _ in image.living() {
            rustix::net::send(&report, &[0], SendFlags::NOSIGNAL).context("the restored processes ended")?;
        }
        freeze::as_tracer(|| {
            await_reports(&report, image.living().map(|living| living.threads.len()).sum())?;
            let (freezer, records) = (&self.freezer, &mut *self.freezer.records.lock());
            let mut members = freezer.freeze(records, Vec::new());
            // A first thread that had exited does so again, and reports nothing.
            let has_no_leader = |living: &Living, pid| living.threads.first().is_some_and(|thread| thread.tid != pid);
            let leaderless =
                image.processes.iter().filter(|it| it.living().is_some_and(|living| has_no_leader(living, it.kin.pid)));
            let (leaderless, start) = (Vec::from_iter(leaderless.map(|process| process.kin.pid)), Instant::now());
            let is_early = |member: &Member| {
                leaderless.contains(&member.pid) && member.tasks.iter().any(|task| task.tracee.0 == member.host_pid)
            };
            while members.iter().any(is_early) && start.elapsed() < PEER_TIMEOUT {
                members.retain(|member| !is_early(member));
                std::thread::sleep(Duration::from_millis(1));
                members = freezer.freeze(records, members);
            }
            let deferred = DeferredFiles::open(image, freezer.root.as_fd(), &members);
            // Children first, since a parent waits for its stopped ones.
            for (process, table) in image.processes.iter().zip(&tables).rev() {
                let (Some(living), Some(table)) = (process.living(), table) else { continue };
                let member = members.iter_mut().find(|member| member.pid == process.kin.pid);
                let finished = member.context("it ended").and_then(|member| {
                    let deferred = deferred.as_ref().map_err(|error| anyhow!("{error:#}"))?;
                    finish(member, (process.kin, living), (table, deferred), &loaded, (staging, freezer.pass), reseed)
                });
                if let Err(error) = finished {
                    // Nothing may run half restored.
                    sys::kill(freezer.init, libc::SIGKILL).or_debug("end a half-restored sandbox");
                    members
                        .iter_mut()
                        .flat_map(|member| &mut member.tasks)
                        .for_each(|task| task.deferred.push(libc::SIGKILL));
                    return Err(error.context(format!("restoring pid {} ({})", process.kin.pid, process.name)));
                }
            }
            Ok(())
        })?
    }
}

fn await_reports(report: &OwnedFd, count: usize) -> Result<()> {
    let mut message = [0; 1024];
    for _ in 0..count {
        let received = rustix::io::retry_on_intr(|| rustix::net::recv(report, &mut message, RecvFlags::empty()));
        match received.context("waiting for restored processes")?.0 {
            1 => {}
            0 => bail!("the restored processes ended"),
            length if length == size_of::<Call>() => {
                let call: Call = bytemuck::pod_read_unaligned(&message[..length]);
                let error = std::io::Error::from_raw_os_error(-call.result as i32);
                bail!("a restored process's system call {} with {:x?} failed: {error}", call.number, call.arguments);
            }
            length => bail!("{}", String::from_utf8_lossy(&message[..length]).trim_end()),
        }
    }
    Ok(())
}

fn finish(
    member: &mut Member,
    (kin, living): (ProcessIds, &Living),
    (table, deferred): (&Table, &DeferredFiles),
    loaded: &Loaded,
    (staging, pass): (u64, u64),
    reseed: bool,
) -> Result<()> {
    member.trouble.take().map_or(Ok(()), Err)?;
    ensure!(member.tasks.len() == living.threads.len(), "it has lost threads");
    let (blueprint, regions) = (loaded.blueprint(), &living.memory.regions);
    let stack = regions.iter().rfind(|region| region.is_stack()).context("it has no stack")?;
    let site =
        Site::prepare(member.tasks[0].tracee, living.memory.vdso_end(&blueprint.image().kernel), stack.range(), pass)?;

    deferred.hand_to(living, &site, member)?;
    let arena = stage::arena_around(staging, &blueprint.plan);
    let mut batch = Batch::new(&site);
    let calls = [
        Call::new(libc::SYS_munmap, [arena.start, arena.end - arena.start]),
        Call::prctl(libc::PR_SET_DUMPABLE, living.attributes.is_dumpable.into()),
    ];
    let last = table.finish(kin.pid, living, &blueprint.image().files, batch.script());
    // That is how BoringSSL's and AWS-LC's generators notice a copy.
    let wipes = regions.iter().filter_map(Region::wipe);
    let mut tickets: Vec<_> =
        calls.into_iter().chain(last).chain(wipes).map(|call| batch.on_thread(0).call(call)).collect();
    for child in blueprint.image().processes.iter().filter(|child| child.kin.parent == member.pid) {
        let stop = child.living().and_then(|child| child.attributes.stop);
        stop.into_iter().for_each(|stop| stop.await_in_parent(child.kin.pid, &living.attributes, &mut batch));
    }
    for (index, task) in member.tasks.iter().enumerate() {
        let thread = living.thread_of(task)?;
        tickets.extend(thread.ask_for_parent_death_signal().map(|call| batch.on_thread(index).call(call)));
    }
    batch.run(&mut member.tasks)?;
    tickets.into_iter().try_for_each(|ticket| batch.result(ticket).map(drop))?;
    edges::restore(&site, &mut member.tasks, &living.descriptors, &blueprint.image().files)?;

    if reseed && member.tasks[0].status.radix("SigCgt", 16)? >> (RESEED - 1) & 1 == 1 {
        sys::kill(member.host_pid, RESEED)?;
    }
    for task in &mut member.tasks {
        living.thread_of(task)?.hand_over(task, &site)?;
    }
    if let Some(stop) = living.attributes.stop {
        stop_again(member, stop.signal(|| family::is_orphaned(&blueprint.image().family(), kin.group)))?;
    }
    Ok(())
}

/// Lets a process go early, as it stops before it runs any of its own code.
///
/// A thread takes its own signals before those of its process. So one thread is sent the stop and goes first, and the
/// signals that were pending stay so.
fn stop_again(member: &mut Member, signal: i32) -> Result<()> {
    let takes = |task: &Task| task.signal_mask >> (signal - 1) & 1 == 0;
    let (place, signal) = member.tasks.iter().position(takes).map_or((0, libc::SIGSTOP), |place| (place, signal));
    let (tid, start) = (member.tasks[place].tracee.0, Instant::now());
    sys::signal_thread(member.host_pid, tid, signal)?;
    drop(member.tasks.remove(place));
    while !member.tasks.is_empty()
        && !proc::status(tid)?.text("State")?.starts_with('T')
        && start.elapsed() < PEER_TIMEOUT
    {
        std::thread::sleep(Duration::from_micros(50));
    }
    member.tasks.clear();
    Ok(())
}
