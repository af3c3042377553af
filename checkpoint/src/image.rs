use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coppice_trace::codec::{self, Encoding, Format};
use coppice_trace::{Architecture, Content, Id, IdMap, Objects};
use serde::{Deserialize, Serialize};

use crate::arch::Cpu;
use crate::confinement::Layers;
use crate::family::ProcessIds;
use crate::files::{Controlling, Descriptor, FileIndex, Files};
use crate::freeze::Task;
use crate::ipc::{Adjustment, MessageQueue, Segment, SemaphoreSet};
use crate::memory::{Backing, KernelPages, Memory};
use crate::process::Attributes;
use crate::sharing::Sharing;
use crate::thread::Thread;
use crate::timers::Clocks;
use crate::tuning::{ProcFiles, Setting};

/// Every process of a sandbox at one instant. Pages and file contents are objects of their own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Image {
    pub(crate) cpu: Cpu,
    pub(crate) kernel: KernelPages,
    pub(crate) clocks: Clocks,
    pub(crate) last_pid: i32,
    pub(crate) files: Files,
    pub(crate) segments: Vec<Segment>,
    pub(crate) confinement: Layers,
    /// Parents come before their children.
    pub(crate) processes: Vec<Process>,
    /// When it was taken, from the Unix epoch.
    #[serde(deserialize_with = "codec::since::<2, _, _>")]
    pub(crate) taken: Duration,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub(crate) semaphores: Vec<SemaphoreSet>,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub(crate) message_queues: Vec<MessageQueue>,
    #[serde(deserialize_with = "codec::since::<4, _, _>")]
    pub(crate) architecture: Architecture,
}

impl Format for Image {
    const NAME: &'static str = "process image";
    const VERSION: u32 = 4;
    const ENCODING: Encoding = Encoding::Binary(*b"CPim");

    fn decode_older(version: u32, body: &[u8]) -> coppice_trace::Result<Self> {
        codec::unpack_version(version, body)
    }

    fn fault(&self) -> Option<&'static str> {
        let has_all = |living: &Living| {
            let mapped = living.memory.regions.iter().filter_map(|region| match region.backing {
                Backing::Private { file, .. } | Backing::Shared { file, .. } => Some(file),
                _ => None,
            });
            mapped
                .chain([living.directory, living.memory.executable])
                .chain(living.root)
                .all(|file| self.files.has(file))
                && living.descriptors.iter().all(|descriptor| self.files.has_description(descriptor.description))
        };
        (!self.files.is_closed() || !self.living().all(has_all)).then_some("it refers to a file that it doesn't have")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Process {
    pub kin: ProcessIds,
    pub name: String,
    pub life: Life,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Life {
    Running(Box<Living>),
    Zombie { status: i32 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Living {
    pub attributes: Attributes,
    /// The leader comes first, unless it has exited.
    pub threads: Vec<Thread>,
    pub memory: Memory,
    pub descriptors: Vec<Descriptor>,
    pub directory: FileIndex,
    pub terminal: Option<Controlling>,
    /// Where `chroot` has changed it.
    #[serde(deserialize_with = "codec::since::<2, _, _>")]
    pub root: Option<FileIndex>,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub sharing: Sharing,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub settings: Vec<Setting>,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub proc_files: ProcFiles,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub adjustments: Vec<Adjustment>,
    /// After a stop, and its parent has yet to be told by `wait`.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub was_continued: bool,
    /// It has no controlling terminal, whether or not its session has.
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    pub lacks_terminal: bool,
}

impl Living {
    pub fn thread_of(&self, task: &Task) -> Result<&Thread> {
        let tid: i32 = task.status.number("NSpid")?;
        self.threads.iter().find(|thread| thread.tid == tid).context("it has a strange thread")
    }
}

impl Process {
    pub fn living(&self) -> Option<&Living> {
        match &self.life {
            Life::Running(living) => Some(living),
            Life::Zombie { .. } => None,
        }
    }
}

impl Image {
    /// The pid and name of each process that hasn't ended.
    pub fn programs(&self) -> impl Iterator<Item = (i32, &str)> {
        self.processes
            .iter()
            .filter(|process| process.living().is_some())
            .map(|process| (process.kin.pid, &*process.name))
    }

    /// Whether there is nothing to restore.
    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
            && self.segments.is_empty()
            && self.semaphores.is_empty()
            && self.message_queues.is_empty()
            && !self.files.has_queues()
    }

    /// Whether a restore needs [a shadow](crate::RestoreHost::shadow).
    pub fn has_deleted_files(&self) -> bool {
        self.files.has_deleted()
    }

    pub(crate) fn family(&self) -> Vec<ProcessIds> {
        self.processes.iter().map(|process| process.kin).collect()
    }

    pub(crate) fn living(&self) -> impl Iterator<Item = &Living> {
        self.processes.iter().filter_map(Process::living)
    }

    pub(crate) fn ids_in_use(&self) -> HashSet<i32> {
        let threads = self.living().flat_map(|living| &living.threads).map(|thread| thread.tid);
        self.processes.iter().map(|process| process.kin.pid).chain(threads).collect()
    }

    /// Fails, naming the cause, if these processes can't go on on this machine.
    pub fn check_machine(&self) -> Result<()> {
        if self.architecture != Architecture::HOST {
            bail!("its programs started on {}, and this machine is {}", self.architecture, Architecture::HOST);
        }
        if let Some(obstacle) = self.cpu.obstacle_on(Cpu::this()) {
            bail!(obstacle);
        }
        if self.kernel != KernelPages::this()?.0 {
            bail!("its programs started under another kernel, whose vDSO they still call into");
        }
        Ok(())
    }

    /// Fails, naming a process, unless a sandbox with these ids has the users and groups of all.
    pub fn check_ids(&self, ids: IdMap) -> Result<()> {
        for Process { kin, name, life } in &self.processes {
            if let Life::Running(living) = life
                && let Some(other) = living.threads.iter().find_map(|thread| thread.credentials.lacked_by(ids))
            {
                bail!("pid {} ({name}) ran as {}", kin.pid, ids.explain(other));
            }
        }
        Ok(())
    }

    /// Ids are read from outside, and stored as the processes know them.
    pub(crate) fn map_ids(&mut self, ids: IdMap) {
        for process in &mut self.processes {
            if let Life::Running(living) = &mut process.life {
                living.threads.iter_mut().for_each(|thread| thread.credentials.map_ids(ids));
            }
        }
    }

    /// The code from which processes that hold files call `stat`. See [`crate::HeldFile`].
    pub fn code_of_file_holders(&self) -> Vec<Range<u64>> {
        let holders = self.living().filter(|living| living.descriptors.iter().any(|fd| fd.apparent.is_some()));
        let mut ranges: Vec<_> = holders.flat_map(|living| living.memory.calling_code.clone()).collect();
        ranges.sort_by_key(|range| (range.start, range.end));
        ranges.dedup();
        ranges
    }

    pub(crate) fn has_landlock_rules(&self) -> bool {
        self.confinement.rulesets().next().is_some()
    }

    /// Whether a process has begun to read a folder and not reached its end.
    pub fn has_unread_entries(&self) -> bool {
        self.files.listings().next().is_some()
    }

    /// The files that its processes have descriptors for, or shared maps of.
    pub fn open_paths(&self) -> impl Iterator<Item = &std::path::Path> {
        self.files.open_paths()
    }

    /// All that its processes have open or mapped, or work in.
    pub fn named_paths(&self) -> impl Iterator<Item = &std::path::Path> {
        self.files.named_paths()
    }

    pub fn page_tables(&self) -> impl Iterator<Item = Id> {
        self.living().flat_map(|living| &living.memory.segments).map(|(_, id)| *id)
    }

    /// The objects that hold the pages of one of [`Image::page_tables`].
    pub fn pages_in(objects: &impl Objects, table: Id) -> coppice_trace::Result<Vec<Id>> {
        Ok(objects.load::<crate::memory::Segment>(table)?.blobs().collect())
    }

    /// The contents of the files and shared memory that it needs.
    pub fn contents(&self) -> impl Iterator<Item = Content> {
        self.files.contents().chain(self.segments.iter().map(|segment| segment.content))
    }
}
