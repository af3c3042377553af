//! Descriptors, and the open files behind them, which several processes may share.

mod collector;
mod epoll;
mod events;
mod folders;
mod inotify;
pub(crate) mod locks;
mod named;
mod nameless;
mod numbers;
mod pipe;
mod processes;
mod socket;
mod table;
mod terminal;
mod unwatched;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
pub use collector::Collector;
use coppice_trace::Content;
pub use folders::HeldFolders;
pub use named::{Backups, current_path, open_inside};
pub use numbers::Numbers;
pub use pipe::OutsidePipe;
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use serde::{Deserialize, Serialize};
pub use socket::{Diagnostics, EmptyMessages, Peers, check_tcp_repair};
pub use table::{Descriptor, HeldFile, Table};
pub use terminal::{Controlling, Terminals};
pub use unwatched::Unwatched;

use crate::confinement::Ruleset;
use crate::obstacle;
use crate::restore::RestoreHost;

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
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum File {
    Named(named::Named),
    Nameless(nameless::Nameless),
    RemovedFolder,
}

/// An open file description: what `dup` and `fork` share.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Description {
    flags: u32,
    /// Of a pipe or socket, which is owned by whoever made it.
    owner: Option<(u32, u32)>,
    recipient: Option<processes::Recipient>,
    kind: Kind,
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

pub fn path_to(fd: &impl std::os::fd::AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Opens with the flags of an earlier open, without waiting for the other end of a FIFO.
fn open(path: impl AsRef<Path>, flags: OFlags) -> Result<OwnedFd> {
    let flags = flags.difference(OFlags::CREATE | OFlags::EXCL | OFlags::TRUNC | OFlags::TMPFILE);
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    rustix::fs::open(path.as_ref(), flags, Mode::empty())
        .with_context(|| format!("opening {}", path.as_ref().display()))
}

/// The files of an image, open again in the new sandbox's init.
pub struct Opened {
    /// For files that have no name to be opened by.
    substitutes: Vec<Option<OwnedFd>>,
    pub descriptions: Vec<OwnedFd>,
    pub outside_pipes: Vec<(String, OwnedFd)>,
}

impl Files {
    pub fn has(&self, file: FileIndex) -> bool {
        file.0 < self.files.len()
    }

    pub fn has_description(&self, place: usize) -> bool {
        place < self.descriptions.len()
    }

    /// Whether it has all that its descriptions refer to. A socket's peer is looked up with care instead.
    pub fn is_closed(&self) -> bool {
        let has_all = |description: &Description| match &description.kind {
            Kind::File { file, .. } | Kind::Folder { file, .. } => self.has(*file),
            Kind::Pipe(pipe) => *pipe < self.pipes.len(),
            Kind::Epoll(interests) => interests.iter().all(|interest| self.has_description(interest.description)),
            _ => true,
        };
        self.descriptions.iter().all(has_all) && self.lent.iter().all(|(_, place)| self.has_description(*place))
    }

    pub fn contents(&self) -> impl Iterator<Item = Content> {
        self.files.iter().filter_map(|file| match file {
            File::Named(named) => named.content(),
            File::Nameless(nameless) => Some(nameless.content),
            File::RemovedFolder => None,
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
            File::RemovedFolder => None,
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
            || self.descriptions.iter().any(|each| matches!(each.kind, Kind::Process(_) | Kind::Ruleset(_)))
    }

    /// More descriptors than opening all of this takes.
    pub fn most_descriptors(&self) -> usize {
        3 * (self.files.len() + self.pipes.len() + self.descriptions.len())
    }

    pub fn open_terminals(&self) -> Result<Terminals> {
        Terminals::restore(&self.terminals).context("restoring terminals")
    }

    pub fn open_all(
        &self,
        terminals: &Terminals,
        peers: &Peers,
        pass: u64,
        outside: &mut impl RestoreHost,
    ) -> Result<Opened> {
        let prepare = |file: &File| match file {
            File::Named(named) => named.prepare(outside),
            File::Nameless(nameless) => nameless.restore(outside).map(Some),
            File::RemovedFolder => nameless::removed_folder().map(Some),
        };
        let substitutes = self.files.iter().map(prepare).collect::<Result<_>>()?;
        let mut opened = Opened { substitutes, descriptions: Vec::new(), outside_pipes: Vec::new() };
        let mut pipes = self.pipes.iter().map(pipe::Pipe::restore).collect::<Result<Vec<_>>>()?;
        let mut sockets = socket::restore(&self.descriptions, peers, outside)?;

        for (index, description) in self.descriptions.iter().enumerate() {
            let flags = OFlags::from_bits_retain(description.flags);
            let fd = match &description.kind {
                Kind::File { file, position } => {
                    let fd = self.open(&opened, *file, flags)?;
                    if *position != 0 {
                        rustix::fs::seek(&fd, rustix::fs::SeekFrom::Start(*position))?;
                    }
                    fd
                }
                Kind::Folder { file, .. } => {
                    let fd = self.open(&opened, *file, flags)?;
                    crate::sys::read_entries(&fd)?;
                    fd
                }
                Kind::Ruleset(ruleset) => ruleset.restore(pass)?,
                Kind::Pipe(pipe) => pipes[*pipe].open(flags)?,
                Kind::Socket(_) => sockets.take(index)?,
                Kind::Epoll(_) => epoll::create()?,
                Kind::Counter(counter) => counter.restore()?,
                Kind::Timer(timer) => timer.restore()?,
                Kind::Signals(signals) => signals.restore()?,
                Kind::Terminal(end) => terminals.open(*end, flags)?,
                Kind::Inotify(_) => inotify::create()?,
                Kind::Process(process) => process.restore()?,
            };
            if !flags.contains(OFlags::PATH) {
                rustix::fs::fcntl_setfl(&fd, flags)?;
            }
            if let Some((uid, gid)) = description.owner {
                rustix::fs::fchown(&fd, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
            }
            opened.descriptions.push(fd);
        }
        sockets.finish(&self.descriptions, &opened.descriptions)?;
        opened.outside_pipes = pipes.into_iter().filter_map(pipe::Ends::into_outside).collect();
        Ok(opened)
    }

    /// Whether a description is of a file that is open for writing.
    pub fn is_written(&self, index: usize) -> bool {
        let Description { flags, kind, .. } = &self.descriptions[index];
        matches!(kind, Kind::File { .. }) && OFlags::from_bits_retain(*flags) & OFlags::RWMODE != OFlags::RDONLY
    }

    /// Another description like one of a file that is open already.
    pub fn open_again(&self, opened: &Opened, index: usize) -> Result<OwnedFd> {
        let (old, flags) = (&opened.descriptions[index], OFlags::from_bits_retain(self.descriptions[index].flags));
        let new = open(path_to(old), flags.difference(OFlags::NOFOLLOW))?;
        rustix::fs::seek(&new, rustix::fs::SeekFrom::Start(rustix::fs::tell(old)?))?;
        rustix::fs::fcntl_setfl(&new, flags)?;
        Ok(new)
    }

    /// Once every process exists and every file is open: what would otherwise have noticed the restore itself.
    pub fn start_notifying(&self, opened: &Opened) -> Result<()> {
        for (description, fd) in self.descriptions.iter().zip(&opened.descriptions) {
            if let Kind::Inotify(watches) = &description.kind {
                watches.iter().try_for_each(|watch| watch.restore(fd))?;
            }
            description.recipient.iter().try_for_each(|recipient| recipient.restore(fd))?;
        }
        Ok(())
    }

    pub fn open(&self, opened: &Opened, file: FileIndex, flags: OFlags) -> Result<OwnedFd> {
        match (&opened.substitutes[file.0], &self.files[file.0]) {
            (Some(substitute), _) => open(path_to(substitute), flags.difference(OFlags::NOFOLLOW | OFlags::DIRECT)),
            (None, File::Named(named)) => open(&named.path, flags),
            (None, _) => unreachable!("files without a name always get a substitute"),
        }
    }
}
