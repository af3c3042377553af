//! Describes one stopped process.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};

use crate::capture::set_dumpable;
use crate::family::ProcessIds;
use crate::files::{self, Collector, Controlling, Descriptor};
use crate::freeze::{Member, Task};
use crate::freezer::Settled;
use crate::image::{Life, Living, Process};
use crate::inject::{Batch, Site};
use crate::memory::{Maps, Memory, Watch, rings};
use crate::probes::KERNEL;
use crate::proc::{self, Stat};
use crate::process::Attributes;
use crate::script::Call;
use crate::sharing::Sharing;
use crate::thread::Thread;
use crate::tuning::{self, ProcFiles, Setting};
use crate::{obstacle, waits};

/// As many threads' calls as fit in the 128 KiB that every main stack has.
const THREADS_PER_BATCH: usize = 64;

pub struct Reader<'a> {
    pub member: &'a mut Member,
    pub settled: Settled,
    pub maps: Maps,
    pub watches: &'a mut HashMap<i32, Watch>,
    /// The processes that were continued, and whose parents have yet to be told by `wait`. Parents add their children.
    pub continued: &'a mut HashSet<i32>,
}

/// Asks whether a child has been continued, without collecting that. The answer is a `siginfo_t`.
fn asking_for_continued(child: Option<i32>, info: u64) -> Call {
    let options = libc::WCONTINUED | libc::WNOWAIT | libc::WNOHANG | libc::__WALL;
    let (kind, id) = child.map_or((libc::P_ALL, 0), |pid| (libc::P_PID, pid as u64));
    Call::new(libc::SYS_waitid, [kind.into(), id, info, options as u64])
}

impl Reader<'_> {
    pub fn describe(&mut self, parent: i32, files: &mut Collector, made_dumpable: impl FnOnce()) -> Result<Process> {
        let (leader, pid, notes) = (self.member.host_pid, self.member.window(), files.notes);
        let (tasks, site) = (&mut self.member.tasks, &self.settled.site);
        let is_connecting = tasks.iter().any(|task| waits::connecting(task, pid).is_some());
        ensure!(!is_connecting, obstacle::passing("was still opening a TCP connection"));
        let mut batch = Batch::new(site);
        let attributes = Attributes::ask(batch.on_thread(0), tasks)?;
        let continued = batch.ask::<[i32; 32]>(|info| asking_for_continued(None, info));
        let mut threads = Vec::new();
        for (start, share) in (0..).step_by(THREADS_PER_BATCH).zip(self.settled.waits.chunks(THREADS_PER_BATCH)) {
            let mut later = Batch::new(site);
            let batch = if start == 0 { &mut batch } else { &mut later };
            let asked: Vec<_> =
                (start..).zip(share).map(|(index, wait)| Thread::ask(batch.on_thread(index), *wait, notes)).collect();
            batch.run(tasks)?;
            for (thread, task) in asked.into_iter().zip(&tasks[start..]) {
                threads.push(thread(batch, task)?);
            }
        }
        let attributes = attributes(&batch, &tasks[0])?;
        if batch.answer(continued)[0] != 0 {
            self.continued.extend(continued_children(site, tasks)?);
        }

        // Its files under /proc belong to root until then.
        if !attributes.is_dumpable && !rustix::process::geteuid().is_root() {
            made_dumpable();
            set_dumpable(site, tasks, true)?;
        }
        let watch = match self.watches.entry(leader) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(begin_watch(pid, site, tasks)?),
        };
        let settings = tuning::of_process(site, tasks, leader, notes)?;
        // These give each new mapping a flag, with no call that would tell of it.
        if settings.iter().any(|setting| matches!(setting, Setting::LocksFuture { .. } | Setting::MergesMemory)) {
            watch.forget_advice();
        }

        let stat = Stat::read(pid)?;
        let advice = watch.advice(pid, &self.maps, stat.field(24)?)?;
        let mut memory = Memory::capture(pid, &self.maps, &advice, &stat, attributes.brk, files)?;
        memory.rings =
            rings::capture(site, tasks, &memory.regions, |ring| notes.submitted.get(&(leader, ring)).copied())?;
        let descriptors =
            Descriptor::capture_all(site, tasks, memory.calling_code.first().map_or(0, |code| code.start), files)?;
        let directory = files.add_link(&format!("/proc/{pid}/cwd"))?;
        let root = format!("/proc/{pid}/root");
        let root = (std::fs::read_link(&root)? != *"/").then(|| files.add_link(&root)).transpose()?;
        let of_leader = (leader != pid).then(|| Stat::read(leader)).transpose()?;
        let kin = ProcessIds::capture(parent, &tasks[0].status, of_leader.as_ref().unwrap_or(&stat))?;
        let living = Living {
            terminal: Controlling::capture(files.init, &kin, &stat)?,
            proc_files: ProcFiles::capture(pid, kin.session == kin.pid, files.ids())?,
            was_continued: self.continued.contains(&kin.pid),
            lacks_terminal: stat.field::<i64>(7)? == 0,
            sharing: Sharing::default(),
            adjustments: Vec::new(),
            attributes,
            threads,
            memory,
            descriptors,
            directory,
            root,
            settings,
        };
        Ok(Process { kin, name: self.member.name.clone(), life: Life::Running(Box::new(living)) })
    }
}

fn continued_children(site: &Site, tasks: &mut [Task]) -> Result<Vec<i32>> {
    let mut continued = Vec::new();
    for child in Vec::from_iter(tasks.iter().flat_map(|task| proc::children(task.tracee.0))) {
        let (child, mut batch) = (proc::status(child)?.number("NStgid")?, Batch::new(site));
        let info = batch.on_thread(0).ask::<[i32; 32]>(|info| asking_for_continued(Some(child), info));
        batch.run(tasks)?;
        continued.extend((batch.answer(info)[0] != 0).then_some(child));
    }
    Ok(continued)
}

fn begin_watch(pid: i32, site: &Site, tasks: &mut [Task]) -> Result<Watch> {
    if !KERNEL.watches_writes {
        return Watch::new(pid, None);
    }
    let number = match site.call(tasks, Watch::opening_call())? {
        // Such as `sshd` before a login, which allows itself no further descriptor. Each step reads all of its memory.
        Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Watch::new(pid, None),
        opened => opened.context("opening a userfaultfd")?,
    };
    let userfaultfd = files::borrow(pid, number as i32);
    site.call(tasks, Call::new(libc::SYS_close, [number]))??;
    Watch::new(pid, Some(userfaultfd?))
}
