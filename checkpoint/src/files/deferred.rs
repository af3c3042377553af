//! Descriptors of threads and namespaces, which don't exist yet when a restore opens its files.
//!
//! A stand-in keeps their numbers. The tracer opens each at the very end, and hands it to its holders.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_trace::OsText;
use rustix::fs::{OFlags, SeekFrom};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::{Files, Kind, named, rights};
use crate::family::INIT;
use crate::freeze::Member;
use crate::image::{Image, Living};
use crate::inject::{Batch, Site};
use crate::memory::remap;
use crate::script::Call;

const NAMESPACES: [&str; 8] = ["cgroup", "ipc", "mnt", "net", "pid", "time", "user", "uts"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Deferred {
    /// One that [is missing at first](is_missing_at_first).
    ThreadFile { path: OsText, position: u64 },
    /// A pidfd for a thread.
    Thread(i32),
    /// One of the sandbox's own, by its place in `NAMESPACES`.
    Namespace(usize),
}

/// The process and the thread that a path under `/proc` is about. They are the same unless it names a thread.
pub fn subject_of(path: &Path) -> Option<(i32, i32)> {
    let mut parts = path.strip_prefix("/proc").ok()?.iter();
    let pid = parts.next()?.to_str()?.parse().ok()?;
    let tid = parts.next().filter(|part| *part == "task").and_then(|_| parts.next()?.to_str()?.parse().ok());
    Some((pid, tid.unwrap_or(pid)))
}

/// Whether a path under `/proc` is about a thread other than the first, or about one of a process's descriptors.
pub fn is_missing_at_first(path: &Path) -> bool {
    subject_of(path)
        .is_some_and(|(pid, tid)| pid != tid || pid != INIT && path.parent().is_some_and(|it| it.ends_with("fdinfo")))
}

impl Deferred {
    /// For a descriptor whose link is such as `net:[4026531840]`, if its holder is in that namespace.
    pub fn of_namespace(link: &Path, holder: i32) -> Option<Self> {
        let is_own = |name: &&str| std::fs::read_link(format!("/proc/{holder}/ns/{name}")).is_ok_and(|own| own == link);
        NAMESPACES.iter().position(is_own).map(Self::Namespace)
    }

    fn open(&self, flags: OFlags, root: BorrowedFd, members: &[Member]) -> Result<OwnedFd> {
        let host_id = |tid: i32| {
            let mut tasks = members.iter().flat_map(|member| &member.tasks);
            let task = tasks.find(|task| task.status.number("NSpid").ok() == Some(tid));
            task.and_then(|task| Pid::from_raw(task.tracee.0)).with_context(|| format!("there is no thread {tid}"))
        };
        let fd = match self {
            Self::Thread(tid) => super::thread_handle(host_id(*tid)?)?,
            Self::Namespace(kind) => {
                let name = NAMESPACES.get(*kind).context("there is no such namespace")?;
                let member = members.iter().find(|member| !member.tasks.is_empty()).context("there is no process")?;
                super::open(format!("/proc/{}/ns/{name}", member.window()), flags.difference(OFlags::NOFOLLOW))?
            }
            Self::ThreadFile { path, position } => {
                // It is opened with our rights, and so must be of one of the image's own threads.
                host_id(subject_of(path.path()).context("it is no thread's file")?.1)?;
                ensure!(path.path().iter().all(|part| part != ".."), "it is no thread's file");
                let access = flags & (OFlags::ACCMODE | OFlags::PATH | OFlags::DIRECTORY);
                let open = || named::open_inside(root, path.path(), access).with_context(|| format!("opening {path}"));
                let fd = rights::without_administration(open)?;
                if *position != 0 {
                    rustix::fs::seek(&fd, SeekFrom::Start(*position))?;
                }
                fd
            }
        };
        if !flags.contains(OFlags::PATH) {
            rustix::fs::fcntl_setfl(&fd, flags)?;
        }
        Ok(fd)
    }
}

/// By their places among the descriptions.
pub struct DeferredFiles(Vec<(usize, OwnedFd)>);

impl DeferredFiles {
    pub fn open(Image { files, .. }: &Image, root: BorrowedFd, members: &[Member]) -> Result<Self> {
        let open = |(index, flags, deferred): (_, _, &Deferred)| Ok((index, deferred.open(flags, root, members)?));
        files.deferred().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn hand_to(&self, living: &Living, site: &Site, member: &mut Member) -> Result<()> {
        for (index, file) in &self.0 {
            for descriptor in living.descriptors.iter().filter(|descriptor| descriptor.description == *index) {
                let (number, mut batch) =
                    (remap::hand_over(site, &mut member.tasks, 0, file.as_fd())?, Batch::new(site));
                let flags = if descriptor.close_on_exec { libc::O_CLOEXEC as u64 } else { 0 };
                let placed =
                    batch.on_thread(0).call(Call::new(libc::SYS_dup3, [number, descriptor.number as u64, flags]));
                batch.call(Call::new(libc::SYS_close, [number]));
                batch.run(&mut member.tasks)?;
                batch.result(placed)?;
            }
        }
        Ok(())
    }
}

impl Files {
    pub(super) fn deferred(&self) -> impl Iterator<Item = (usize, OFlags, &Deferred)> {
        self.descriptions.iter().enumerate().filter_map(|(index, description)| match &description.kind {
            Kind::Deferred(deferred) => Some((index, OFlags::from_bits_retain(description.flags), deferred)),
            _ => None,
        })
    }
}
