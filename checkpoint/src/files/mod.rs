//! Descriptors, and the open files behind them, which several processes may share.

mod collector;
mod deferred;
mod deleted;
pub(crate) mod edges;
mod epoll;
mod events;
mod folders;
mod inotify;
mod leases;
pub(crate) mod locks;
mod named;
mod nameless;
mod numbers;
mod pipe;
mod processes;
mod queues;
mod reopen;
pub(crate) mod rights;
mod socket;
mod table;
mod terminal;
mod unwatched;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
pub use collector::Collector;
use coppice_trace::{Content, Meta, OsText, codec};
pub use deferred::DeferredFiles;
pub use folders::HeldFolders;
pub use named::{Backups, current_path, open_inside};
pub use numbers::Numbers;
pub use pipe::OutsidePipe;
pub use processes::StandIns;
pub use reopen::Opened;
use rustix::fs::{Mode, OFlags, SealFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use serde::{Deserialize, Serialize};
pub use socket::{Diagnostics, EmptyMessages, Peers, Witness, check_tcp_repair};
pub use table::{Descriptor, HeldFile, Table, TablePlanner};
pub use terminal::{Controlling, Terminals};
pub use unwatched::Unwatched;

use crate::confinement::Ruleset;
use crate::obstacle;

/// A place in [`Files::files`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileIndex(usize);

/// Everything that the processes of an image hold open or mapped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Files {
    files: Vec<File>,
    pipes: Vec<pipe::Pipe>,
    terminals: BTreeMap<u32, terminal::Terminal>,
    descriptions: Vec<Description>,
    /// Those that were held from outside: a note, and a place among the descriptions.
    pub(crate) lent: Vec<(serde_bytes::ByteBuf, usize)>,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    queues: Vec<queues::Queue>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum File {
    Named(named::Named),
    Nameless(nameless::Nameless),
    /// An image of version 1 doesn't say where it was.
    RemovedFolder,
    /// A folder, with the path that it had.
    Removed(OsText, Meta),
}

/// An open file description: what `dup` and `fork` share.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Description {
    flags: u32,
    /// Of a pipe or socket, which is owned by whoever made it.
    owner: Option<(u32, u32)>,
    recipient: Option<processes::Recipient>,
    kind: Kind,
    #[serde(deserialize_with = "codec::since::<3, _, _>")]
    lease: Option<leases::Lease>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Kind {
    File {
        file: FileIndex,
        position: u64,
    },
    /// One that has been read from, with the entries that are to come.
    Folder {
        file: FileIndex,
        unread: serde_bytes::ByteBuf,
    },
    Pipe(usize),
    Socket(socket::Socket),
    Epoll(Vec<epoll::Interest>),
    Counter(events::Counter),
    Timer(events::Timer),
    Signals(events::Signals),
    Terminal(terminal::End),
    Inotify(Vec<inotify::Watch>),
    Process(processes::Handle),
    Ruleset(Ruleset),
    Queue(usize),
    Deferred(deferred::Deferred),
    Departed(processes::Departed),
}

impl Kind {
    /// The descriptions that it watches or carries.
    fn refers_to(&self) -> impl Iterator<Item = usize> {
        match self {
            Self::Epoll(interests) => interests.iter().map(|interest| interest.description).collect(),
            Self::Socket(socket) => socket.in_flight(),
            _ => Vec::new(),
        }
        .into_iter()
    }
}

/// A copy of another process's descriptor.
pub fn borrow(pid: i32, number: i32) -> Result<OwnedFd> {
    Ok(pidfd_getfd(process_handle(pid)?, number, PidfdGetfdFlags::empty())?)
}

pub fn process_handle(pid: i32) -> Result<OwnedFd> {
    let pid = Pid::from_raw(pid).context("no such process")?;
    match pidfd_open(pid, PidfdFlags::empty()) {
        Err(Errno::INVAL | Errno::NOENT) => thread_handle(pid).map_err(|errno| match errno {
            Errno::INVAL => {
                obstacle::passing("had outlived its first thread, which can't be captured before Linux 6.9")
            }
            errno => errno.into(),
        }),
        opened => Ok(opened?),
    }
}

pub fn thread_handle(tid: Pid) -> rustix::io::Result<OwnedFd> {
    pidfd_open(tid, PidfdFlags::from_bits_retain(OFlags::EXCL.bits()))
}

/// Opens with the flags of an earlier open, without waiting for the other end of a FIFO.
fn open(path: impl AsRef<Path>, flags: OFlags) -> Result<OwnedFd> {
    let flags = flags.difference(OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC | OFlags::TMPFILE);
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    rustix::fs::open(path.as_ref(), flags, Mode::empty())
        .with_context(|| format!("opening {}", path.as_ref().display()))
}

impl Files {
    pub fn has(&self, file: FileIndex) -> bool {
        file.0 < self.files.len()
    }

    pub fn has_description(&self, place: usize) -> bool {
        place < self.descriptions.len()
    }

    /// Whether it has all that its descriptions refer to. A socket's peer is checked where it is used.
    pub fn is_closed(&self) -> bool {
        let has_all = |description: &Description| match &description.kind {
            Kind::File { file, .. } | Kind::Folder { file, .. } => self.has(*file),
            Kind::Pipe(pipe) => *pipe < self.pipes.len(),
            Kind::Queue(queue) => *queue < self.queues.len(),
            Kind::Inotify(watches) => watches.iter().filter_map(|watch| watch.deleted).all(|file| self.has(file)),
            kind => kind.refers_to().all(|place| self.has_description(place)),
        };
        self.descriptions.iter().all(has_all) && self.lent.iter().all(|(_, place)| self.has_description(*place))
    }

    pub fn contents(&self) -> impl Iterator<Item = Content> {
        self.files.iter().filter_map(|file| match file {
            File::Named(named) => named.content(),
            File::Nameless(nameless) => Some(nameless.content),
            File::RemovedFolder | File::Removed(..) => None,
        })
    }

    pub fn has_queues(&self) -> bool {
        !self.queues.is_empty()
    }

    /// Whether a restore has to make something under a path that it no longer has.
    pub fn has_deleted(&self) -> bool {
        let is_deleted = |file: &File| match file {
            File::Named(_) => false,
            File::Nameless(nameless) => nameless.is_deleted,
            File::RemovedFolder | File::Removed(..) => true,
        };
        self.files.iter().any(is_deleted)
            || self.pipes.iter().any(pipe::Pipe::is_deleted)
            || self.has_former_socket_name()
    }

    /// The memfds that have seals which a restore adds last.
    pub fn late_seals(&self) -> impl Iterator<Item = (FileIndex, SealFlags)> {
        self.files.iter().enumerate().filter_map(|(index, file)| match file {
            File::Nameless(nameless) => Some((FileIndex(index), nameless.late_seals()?)),
            _ => None,
        })
    }

    pub fn open_paths(&self) -> impl Iterator<Item = &Path> {
        let open = self.descriptions.iter().filter_map(|description| match &description.kind {
            Kind::File { file, .. } if let File::Named(named) = &self.files[file.0] => Some(named.path.path()),
            _ => None,
        });
        open.chain(self.files.iter().filter_map(|file| match file {
            File::Named(named) if named.is_mapped_shared => Some(named.path.path()),
            _ => None,
        }))
    }

    pub fn named_paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().filter_map(|file| if let File::Named(named) = file { Some(named.path.path()) } else { None })
    }

    /// Its path, or the one that it had.
    pub fn last_path(&self, file: FileIndex) -> Option<&Path> {
        match &self.files[file.0] {
            File::Named(named) => Some(named.path.path()),
            File::Nameless(nameless) => Some(nameless.name.path()),
            File::RemovedFolder | File::Removed(..) => None,
        }
    }

    /// The unread entries of open folders, each with its place among the descriptions.
    pub fn listings(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.descriptions.iter().enumerate().filter_map(|(index, description)| match &description.kind {
            Kind::Folder { unread, .. } if !unread.is_empty() => Some((index, &unread[..])),
            _ => None,
        })
    }

    /// The Landlock rulesets that are open, each with its place among the descriptions.
    pub fn rulesets(&self) -> impl Iterator<Item = (usize, &Ruleset)> {
        self.descriptions.iter().enumerate().filter_map(|(index, description)| match &description.kind {
            Kind::Ruleset(ruleset) => Some((index, ruleset)),
            _ => None,
        })
    }

    /// The places of the descriptions that a restore's tracer needs a copy of.
    pub fn attended(&self) -> impl Iterator<Item = usize> {
        self.timers()
            .map(|each| each.0)
            .chain(self.listings().map(|each| each.0))
            .chain(self.rulesets().map(|each| each.0))
            .chain(self.lent.iter().map(|each| each.1))
    }

    /// Whether opening these needs the processes to exist.
    pub fn refers_to_processes(&self) -> bool {
        let is_in_proc = |file: &File| matches!(file, File::Named(named) if named.path.path().starts_with("/proc"));
        self.files.iter().any(is_in_proc)
            || self
                .descriptions
                .iter()
                .any(|each| matches!(each.kind, Kind::Process(_) | Kind::Departed(_) | Kind::Ruleset(_)))
    }

    /// More descriptors than opening all of this takes.
    pub fn most_descriptors(&self) -> usize {
        3 * (self.files.len() + self.pipes.len() + self.queues.len() + self.descriptions.len())
    }

    /// Whether a description is of a file that is open for writing.
    pub fn is_written(&self, index: usize) -> bool {
        let Description { flags, kind, .. } = &self.descriptions[index];
        matches!(kind, Kind::File { .. }) && OFlags::from_bits_retain(*flags) & OFlags::RWMODE != OFlags::RDONLY
    }
}
