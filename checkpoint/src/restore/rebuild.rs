//! The new init's part: forks the tree, opens the files, and sends each process off to run its calls.
//!
//! Until the files are open all of the processes share init's descriptor table. So the tree grows while init
//! opens files, and a file can refer to any process.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use anyhow::{Context, Result};
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use serde::{Deserialize, Serialize};

use super::tree::RestoreContext;
use super::{RestoreHost, Staged};
use crate::files::{HeldFile, Numbers, StandIns};
use crate::timers::TimeOffsets;
use crate::{confinement, sys};

/// What init has to pass on after a rebuild.
pub struct Rebuilt {
    pub pipes: Vec<(String, OwnedFd)>,
    pub held: Vec<HeldFile>,
    pub handover: Handover,
    /// Keep this until the processes are parked.
    pub scaffolding: Scaffolding,
}

/// What must exist until the restored processes hold it themselves.
pub struct Scaffolding {
    _segments: Vec<Option<sys::Attachment>>,
    _handover: (OwnedFd, BTreeMap<usize, OwnedFd>, Vec<OwnedFd>),
}

/// Init's descriptors for all that the tracer has to see to.
#[derive(Debug, Serialize, Deserialize)]
pub struct Handover {
    pub(super) time_offsets: RawFd,
    /// Those of [`crate::files::Files::attended`], by their place among the descriptions.
    pub(super) files: BTreeMap<usize, RawFd>,
    /// Those of [`crate::files::Files::late_seals`].
    pub(super) sealed: Vec<RawFd>,
}

impl Staged {
    /// Runs in a copy of the zygote that is init of a ready sandbox. Each process writes to `report` once it
    /// is ready for [`crate::Tracker::park`].
    pub fn rebuild(self, report: OwnedFd, outside: &mut impl RestoreHost) -> Result<Rebuilt> {
        let image = self.image();
        // A table that is shared waits for an RCU grace period whenever it grows.
        let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX) - 1;
        drop(rustix::io::fcntl_dupfd_cloexec(
            &report,
            most.min((image.files.most_descriptors() + 2 * image.processes.len()) as u64 + 32) as i32,
        )?);
        sys::set_signal_mask(!0);
        let restore_context = RestoreContext {
            staged: &self,
            born: pipe_with(PipeFlags::CLOEXEC)?,
            go: eventfd(0, EventfdFlags::CLOEXEC)?,
            numbers: rustix::fs::memfd_create("numbers", MemfdFlags::CLOEXEC)?,
            done: image
                .living()
                .any(|living| living.sharing.descriptors)
                .then(|| pipe_with(PipeFlags::CLOEXEC))
                .transpose()?,
            report,
            terminals: image.files.open_terminals()?,
            peers: image.files.open_peers()?,
        };
        restore_context.fork_first_generation(|| outside.wall_services_off())?;
        let mut unborn = self.births.walk().len() - 1;
        if image.files.refers_to_processes() || image.has_landlock_rules() || image.files.names_peers() {
            restore_context.await_births(&mut unborn)?;
        }

        let stand_ins = StandIns::new(&restore_context.peers, &restore_context.waiting_pids(), self.pass)?;
        let mut opened = image.files.open_all(&restore_context.terminals, stand_ins, self.pass, outside)?;
        let rulesets = image.confinement.rulesets().map(|(id, ruleset)| Ok((id, ruleset.restore(self.pass)?)));
        let rulesets = rulesets.collect::<Result<_>>()?;
        confinement::reopen_under_rules(image, &rulesets, &mut opened, self.pass)?;
        let _segments = image.segments.iter().map(|segment| segment.restore(outside)).collect::<Result<_>>()?;
        image.semaphores.iter().try_for_each(|set| set.restore(outside))?;
        image.message_queues.iter().try_for_each(|queue| queue.restore(outside))?;
        let mapped = self.plans.iter().flatten().flat_map(|plan| plan.table.mapped.keys().copied());
        let folders = image.living().flat_map(|living| living.root.into_iter().chain([living.directory]));
        let needed: BTreeSet<_> = mapped.chain(folders.map(|folder| (folder, false))).collect();
        let mut files = BTreeMap::new();
        // Those for writing come first. That copies them up, and a map of the lower file would miss the writes.
        for (is_writable, flags) in [(true, OFlags::RDWR), (false, OFlags::RDONLY)] {
            for key in needed.iter().filter(|key| key.1 == is_writable) {
                files.insert(*key, image.files.open_for_use(&opened, key.0, flags)?);
            }
        }
        let held =
            image.living().map(|living| HeldFile::all_of(living, &image.files, &opened)).collect::<Result<Vec<_>>>()?;
        let null = image.living().any(|living| !living.memory.rings.is_empty()).then(|| File::open("/dev/null"));
        let null = null.transpose()?.map(OwnedFd::from);
        // From here on, init's children would be in the new time namespace.
        let time_offsets = TimeOffsets::make()?;
        let clocks = File::open("/proc/self/ns/time_for_children")?.into();
        Numbers::of(&opened, &files, &rulesets, &clocks, null.as_ref()).publish(&restore_context.numbers)?;
        restore_context.await_births(&mut unborn)?;
        image.files.start_notifying(&opened)?;
        sys::unshare_descriptors()?;
        let sealed = image
            .files
            .late_seals()
            .map(|(file, _)| Ok(opened.substitute(file).context("a memfd is missing")?.try_clone()?));
        let sealed = sealed.collect::<Result<Vec<_>>>()?;
        let attended = image.files.attended().map(|index| Ok((index, opened.descriptions[index].try_clone()?)));
        let attended = attended.collect::<Result<BTreeMap<_, _>>>()?;
        let files = attended.iter().map(|(index, fd)| (*index, fd.as_raw_fd())).collect();
        let handover = Handover {
            time_offsets: time_offsets.as_raw_fd(),
            files,
            sealed: sealed.iter().map(AsRawFd::as_raw_fd).collect(),
        };
        rustix::io::write(&restore_context.go, &1u64.to_ne_bytes())?;
        restore_context.see_off(&self.births)?;
        sys::set_signal_mask(0);
        let scaffolding = Scaffolding { _segments, _handover: (time_offsets, attended, sealed) };
        Ok(Rebuilt { pipes: opened.outside_pipes, held: held.concat(), handover, scaffolding })
    }

    /// The pid that the sandbox gave out last. Restored threads are given theirs, which doesn't count.
    pub fn last_pid(&self) -> i32 {
        self.image().last_pid
    }
}
