//! Takes an image of a running sandbox, leaving its processes as they were.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use coppice_trace::{Architecture, Gap, IdMap, LogFailure, Writer};

use crate::arch::Cpu;
use crate::family::{self, INIT};
use crate::files::{Backups, Collector, OutsidePipe, Unwatched, Witness};
use crate::freeze::{self, Member, Task};
use crate::freezer::{Freezer, Records};
use crate::host_mappings::HostMapping;
use crate::image::{Image, Life};
use crate::inject::Site;
use crate::memory::shared::SharedMemory;
use crate::memory::{self, KernelPages, Maps, Watch};
use crate::obstacle::{self, Obstacle};
use crate::reader::Reader;
use crate::script::Call;
use crate::sys::{self, Resource};
use crate::timers::{ClockOffsets, Clocks};
use crate::{Namespaces, Observations, proc, sharing, zombie};

/// When something passing is in the way: how many milliseconds processes run before each further try, and which.
/// A server that is behind catches up only while its clients stay stopped.
const RETRIES: [(u64, Runners); 8] = {
    use Runners::{All, Culprits};
    [(1, Culprits), (2, All), (2, Culprits), (5, Culprits), (10, All), (10, Culprits), (30, Culprits), (60, Culprits)]
};

#[derive(Clone, Copy, PartialEq)]
enum Runners {
    All,
    /// With their descendants.
    Culprits,
}

/// What a capture needs to know about the sandbox.
pub struct CaptureContext<'a> {
    pub pipes: &'a [OutsidePipe],
    /// The caller's own ends of the sandbox's sockets, pipes and terminals, which it mustn't use meanwhile. They are
    /// captured as if a process held them, and a restore hands each back with its note.
    pub lent: &'a [(Vec<u8>, BorrowedFd<'a>)],
    /// Where TCP connections from outside come from. A restored process finds them closed.
    pub forwarded: &'a HashSet<SocketAddr>,
    /// Whether a TCP connection to an address leads outside. A restored process finds it reset, so it can't take a part
    /// for the whole.
    pub is_exit: &'a (dyn Fn(SocketAddr) -> bool + Sync),
    /// The folders whose files are all part of each step.
    pub versioned: &'a [PathBuf],
    pub ids: IdMap,
    pub backups: &'a Backups,
    pub observed: &'a dyn Observations,
    /// The pid that the sandbox gave out last.
    pub last_pid: &'a (dyn Fn() -> Result<i32> + Sync),
    /// Has a process inside [ask](Witness::ask) a socket for a pid.
    pub ask_inside: &'a (dyn Fn(Witness, BorrowedFd) -> Result<i32> + Sync),
}

/// An image, or else everything that stood in its way.
pub type Capture = Result<Image, Vec<Gap>>;

/// Follows one sandbox from step to step, so that each capture stores only what changed.
pub struct Tracker {
    pub(crate) freezer: Arc<Freezer>,
    namespaces: Namespaces,
    /// By pid on the host.
    pub(crate) watches: HashMap<i32, Watch>,
    shared: SharedMemory,
    /// Whether the capture that is under way has moved a watch on.
    has_stored_pages: bool,
    pub(crate) lead: ClockOffsets,
    /// The host's files that its processes were given mappings of.
    pub(crate) host_mappings: Vec<HostMapping>,
}

/// An error, and the place among the members of the process that it is about.
type Failure = (Option<usize>, anyhow::Error);

impl Tracker {
    pub fn new(freezer: Arc<Freezer>, namespaces: Namespaces) -> Self {
        let (watches, shared, lead, host_mappings) = Default::default();
        Self { freezer, namespaces, watches, shared, has_stored_pages: false, lead, host_mappings }
    }

    /// Has the next capture read all memory again.
    /// Call this when a captured image was not committed, since later ones would build on its pages.
    pub fn forget(&mut self) {
        self.watches.values_mut().for_each(Watch::forget_pages);
        self.shared.forget();
    }

    /// The files that some process has open or mapped for writing just now.
    pub fn files_being_written(&self) -> Vec<PathBuf> {
        let mut found = Unwatched::default();
        for pid in crate::running(self.freezer.init).into_iter().map(|process| process.host_pid) {
            Maps::read(pid).into_iter().for_each(|maps| found.add(self.namespaces.root.as_fd(), pid, &maps));
        }
        [found.open, found.mapped].concat()
    }

    /// Stops the processes, captures them, calls `meanwhile`, and lets them go on.
    pub fn capture<T: Send>(
        &mut self,
        around: &CaptureContext,
        writer: &mut Writer,
        mut meanwhile: impl FnMut(&mut Writer, Unwatched) -> Result<T> + Send,
    ) -> Result<(Capture, T)> {
        let freezer = self.freezer.clone();
        freeze::as_tracer(|| {
            let (mut retries, mut members, records) = (RETRIES.into_iter(), Vec::new(), &mut *freezer.records.lock());
            loop {
                members = freezer.freeze(records, members);
                // Init reaps its own at once.
                members.retain(|member| {
                    !member.tasks.is_empty() || member.trouble.is_some() || member.host_parent != freezer.init
                });
                let mut unwatched = Unwatched::default();
                let capture =
                    match (self.describe(&mut members, records, &mut unwatched, around, writer), retries.next()) {
                        (Ok(image), _) => Ok(image),
                        (Err(failures), Some((pause, runners)))
                            if failures.iter().all(|(_, error)| may_pass(error)) =>
                        {
                            let_run(&mut members, &failures, runners);
                            std::thread::sleep(Duration::from_millis(pause));
                            continue;
                        }
                        (Err(failures), _) => Err(gaps(failures, &members)?),
                    };
                match &capture {
                    Ok(image) => self.shared.note_captured(&image.contents().collect()),
                    // No commit will name what was stored on the way.
                    Err(_) if self.has_stored_pages => self.forget(),
                    Err(_) => self.shared.forget(),
                }
                self.has_stored_pages = false;
                return Ok((capture, meanwhile(writer, unwatched)?));
            }
        })?
    }

    /// Calls `meanwhile` with the processes stopped, and captures none of them. A later capture is whole all the same.
    pub fn hold<T: Send>(&mut self, meanwhile: impl FnOnce(Unwatched) -> Result<T> + Send) -> Result<T> {
        freeze::as_tracer(|| {
            let (records, mut unwatched) = (&mut *self.freezer.records.lock(), Unwatched::default());
            let mut members = self.freezer.freeze(records, Vec::new());
            for member in &mut members {
                // One that is ending has no maps, and no wait to keep.
                let Ok(mut maps) = Maps::read(member.window()) else { continue };
                unwatched.add(self.namespaces.root.as_fd(), member.window(), &maps);
                self.freezer.settle(member, &mut maps, &mut records.waits).or_debug("keep a process's waits");
            }
            meanwhile(unwatched)
        })?
    }

    fn describe(
        &mut self,
        members: &mut [Member],
        records: &mut Records,
        unwatched: &mut Unwatched,
        around: &CaptureContext,
        writer: &mut Writer,
    ) -> Result<Image, Vec<Failure>> {
        let whole = |error| vec![(None, error)];
        let init = proc::status(self.freezer.init).map_err(|error| whole(error.into()))?;
        let pids: HashMap<_, _> = members.iter().map(|member| (member.host_pid, member.pid)).collect();
        self.watches.retain(|_, watch| watch.is_current());
        for adviser in around.observed.take_advisers() {
            self.watches.entry(adviser).and_modify(Watch::forget_advice);
        }
        let root = self.namespaces.root.as_fd();
        let replaced: Vec<_> =
            self.host_mappings.iter().filter(|host_mapping| !host_mapping.is_still_inside(root)).collect();

        self.freezer.notes.lock().keep_processes(|pid| pids.contains_key(&pid));
        let notes = self.freezer.notes.lock().clone();
        let mut files = Collector::new(around, &self.namespaces, &notes, self.freezer.init, members);
        let (mut sites, mut continued) = (HashMap::new(), HashSet::new());
        let (mut processes, mut failures, mut undumpable) = (Vec::new(), Vec::new(), Vec::new());
        let mut shared_mappings = Vec::new();
        let (mut zombies, mut statuses) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for zombie in members.iter().filter(|member| member.tasks.is_empty()) {
            zombies.entry(zombie.host_parent).or_default().push(zombie.pid);
        }
        for (index, member) in members.iter_mut().enumerate() {
            files.holder = index;
            let parent = pids.get(&member.host_parent).copied().unwrap_or(INIT);
            let settled = Maps::read(member.window()).and_then(|mut maps| {
                unwatched.add(root, member.window(), &maps);
                Ok((self.freezer.settle(member, &mut maps, &mut records.waits)?, maps))
            });
            let process = member.trouble.take().map_or(settled, Err).and_then(|(settled, mut maps)| {
                let Some(settled) = settled else {
                    return zombie::describe(member, parent, statuses.remove(&member.pid).flatten());
                };
                replaced.iter().for_each(|host_mapping| host_mapping.mark_deleted(&mut maps));
                let writable = maps.0.iter().filter(|mapping| mapping.may_write(member.window()));
                shared_mappings.extend(writable.map(|mapping| (member.host_pid, mapping.clone())));
                sharing::check_threads(member)?;
                records.confinements.check(&member.tasks, &init)?;
                for child in zombies.remove(&member.host_pid).unwrap_or_default() {
                    statuses.insert(child, zombie::ask_parent(&settled.site, &mut member.tasks, child)?);
                }
                sites.insert(index, settled.site.clone());
                let mut reader =
                    Reader { member, settled, maps, watches: &mut self.watches, continued: &mut continued };
                reader.describe(parent, &mut files, || undumpable.push(index))
            });
            match process {
                Ok(process) => processes.push(process),
                Err(error) => failures.push((Some(index), error)),
            }
        }
        let of_holders =
            |errors: Vec<(usize, _)>| errors.into_iter().map(|(index, error)| (Some(index), error)).collect();
        failures.extend(failures.is_empty().then(|| files.add_queues().err()).flatten().map(|error| (None, error)));
        let described = if failures.is_empty() {
            self.shared.survey(shared_mappings, &self.watches, &around.observed.take_aliasing());
            unwatched.unwritten.extend(self.shared.unwritten().map(|(name, _)| name.path().to_owned()));
            files.finish(&mut records.confinements, &mut self.shared, writer).map_err(of_holders)
        } else {
            Err(failures)
        };

        if described.is_ok() {
            self.freezer.notes.lock().keep_sockets(|inode| files.inodes().contains_key(&inode));
        }

        let image = described.and_then(|files| {
            let (kernel, last_pid) =
                (KernelPages::this().map_err(whole)?.0.clone(), (around.last_pid)().map_err(whole)?);
            let (segments, semaphores, message_queues) = self
                .namespaces
                .ipc
                .capture((self.freezer.init, around.ids), &mut self.shared, writer)
                .map_err(whole)?;
            // After every timer, or those would seem to go off early.
            let clocks = Clocks::capture(self.lead);
            let (cpu, confinement) = (Cpu::this().clone(), Default::default());
            let taken = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
            let mut image = Image {
                cpu,
                kernel,
                clocks,
                last_pid,
                files,
                segments,
                confinement,
                processes,
                taken,
                semaphores,
                message_queues,
                architecture: Architecture::HOST,
            };
            image.map_ids(around.ids);
            records.confinements.capture(&mut image, root).map_err(|(index, error)| vec![(Some(index), error)])?;
            relate(&mut image, members, &sites, self.freezer.init).map_err(|failure| vec![failure])?;
            self.has_stored_pages = true;
            for (index, (process, member)) in image.processes.iter_mut().zip(&*members).enumerate() {
                if let (Life::Running(living), Some(watch)) =
                    (&mut process.life, self.watches.get_mut(&member.host_pid))
                {
                    watch
                        .store_pages(member.window(), &mut living.memory, writer)
                        .map_err(|error| vec![(Some(index), error)])?;
                }
            }
            Ok(image)
        });
        for index in undumpable {
            set_dumpable(&sites[&index], &mut members[index].tasks, false)
                .map_err(|error| vec![(Some(index), error)])?;
        }
        image
    }
}

/// Adds what processes have in common, and checks that their tree can be made again.
fn relate(image: &mut Image, members: &mut [Member], sites: &HashMap<usize, Site>, init: i32) -> Result<(), Failure> {
    let reason = "was in a session or process group that can't be made again";
    let births =
        family::plan(&image.family(), &image.ids_in_use()).map_err(|index| (Some(index), obstacle::lasting(reason)))?;
    for (index, (process, sharing)) in image.processes.iter_mut().zip(sharing::capture(members)?).enumerate() {
        let Life::Running(living) = &mut process.life else { continue };
        if sharing.directory && !births.made_by_parents().contains(&process.kin.pid) {
            return Err((Some(index), sharing::strange_directory()));
        }
        living.sharing = sharing;
        let size_of = |id| image.segments.iter().find(|segment| segment.id() == id).map(|segment| segment.content.size);
        memory::check_segments(&living.memory.regions, size_of).map_err(|error| (Some(index), error))?;
        let mut find_adjustments = || {
            // Like init, a process that has never asked for an undo nor made a thread has no list.
            if image.semaphores.is_empty()
                || sys::shared_between(Resource::SemaphoreUndo, members[index].window(), init)?
            {
                return Ok(());
            }
            for set in &image.semaphores {
                living.adjustments.extend(set.adjustments(&sites[&index], &mut members[index].tasks)?);
            }
            if living.adjustments.is_empty() { Ok(()) } else { sharing::check_undo_list(members, index) }
        };
        find_adjustments().map_err(|error| (Some(index), error))?;
    }
    Ok(())
}

fn let_run(members: &mut Vec<Member>, failures: &[Failure], runners: Runners) {
    let culprits: Option<Vec<_>> = failures.iter().map(|(index, _)| Some(members[(*index)?].host_pid)).collect();
    let Some(mut running) = culprits.filter(|_| runners == Runners::Culprits) else { return members.clear() };
    members.retain(|member| {
        let runs = running.contains(&member.host_pid) || running.contains(&member.host_parent);
        running.extend(runs.then_some(member.host_pid));
        !runs && !member.tasks.is_empty()
    });
}

/// Whether another try may succeed. Errors that nobody foresaw mostly come from a process that was ending.
fn may_pass(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Obstacle>().map_or(!error.is::<coppice_trace::Error>(), |obstacle| obstacle.is_passing)
}

/// Turns failures into the gaps of a step. A failure of the store is no gap: it fails the step.
fn gaps(failures: Vec<Failure>, members: &[Member]) -> Result<Vec<Gap>> {
    let mut gaps: Vec<Gap> = Vec::new();
    for (index, error) in failures {
        let reason = match error.downcast_ref::<Obstacle>() {
            Some(obstacle) => obstacle.reason.clone(),
            None if error.is::<coppice_trace::Error>() => return Err(error),
            None => format!("couldn't be captured: {error:#}"),
        };
        let member = index.map(|index| &members[index]);
        let gap =
            Gap { pid: member.map(|m| m.pid), program: member.map_or_else(String::new, |m| m.name.clone()), reason };
        if !gaps.contains(&gap) {
            gaps.push(gap);
        }
    }
    Ok(gaps)
}

pub(crate) fn set_dumpable(site: &Site, tasks: &mut [Task], is_dumpable: bool) -> Result<()> {
    site.call(tasks, Call::prctl(libc::PR_SET_DUMPABLE, is_dumpable.into())).map(drop)
}
