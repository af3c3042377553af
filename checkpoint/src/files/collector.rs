//! Gathers what the processes hold, then describes each open file once.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use coppice_trace::disk::path_to;
use coppice_trace::{IdMap, Meta, OsText, Writer, disk};
use rustix::fs::{FileType, Mode, OFlags, Stat};

use super::deferred::{self, Deferred};
use super::leases::Lease;
use super::named::{self, Named};
use super::nameless::{self, Sources, Way};
use super::processes::{self, Departed, Recipient};
use super::terminal::{self, End, Terminal};
use super::{Description, File, FileIndex, Files, Kind, epoll, events, folders, inotify, pipe, queues, socket};
use crate::capture::CaptureContext;
use crate::confinement::Confinements;
use crate::freeze::Member;
use crate::memory::Mapping;
use crate::memory::shared::SharedMemory;
use crate::notes::Notes;
use crate::proc::Fields;
use crate::{Namespaces, obstacle, sys};

/// Our copy of an open file of the sandbox.
pub(super) struct Held {
    pub fd: OwnedFd,
    pub stat: Stat,
    pub info: Fields,
    /// The first process that was found holding it.
    pub holder: usize,
}

enum Found {
    Named(Named),
    Nameless(Sources),
    /// With the path that it had, and its device and inode number.
    RemovedFolder(OsText, (u64, u64), Meta),
}

/// A process of the capture.
pub(super) struct Ids {
    pub host_pid: i32,
    pub pid: i32,
}

pub struct Collector<'a> {
    pub(super) around: &'a CaptureContext<'a>,
    pub(super) namespaces: &'a Namespaces,
    pub notes: &'a Notes,
    /// The sandbox's init, as the host numbers it.
    pub init: i32,
    pub(super) members: Vec<Ids>,
    /// The process whose things are being added.
    pub holder: usize,
    pub(super) held: Vec<Held>,
    /// Places in `held` by inode number, each list in the order of `kcmp`.
    by_inode: HashMap<u64, Vec<usize>>,
    files: Vec<(Found, usize)>,
    by_name: HashMap<(OsText, u64), FileIndex>,
    /// By whether it was ever in a folder, and its inode number.
    nameless: HashMap<(bool, u64), Vec<FileIndex>>,
    mapped: HashSet<FileIndex>,
    /// The epolls that a process was made to look into, by their places in `held`.
    pub(super) epolls: HashMap<usize, Vec<epoll::Interest>>,
    pub(super) pipes: pipe::Pipes,
    pub(super) queues: queues::Queues,
}

impl<'a> Collector<'a> {
    pub fn new(
        around: &'a CaptureContext<'a>,
        namespaces: &'a Namespaces,
        notes: &'a Notes,
        init: i32,
        members: &[Member],
    ) -> Self {
        let members = members.iter().map(|member| Ids { host_pid: member.host_pid, pid: member.pid }).collect();
        let (by_inode, by_name, pipes, queues) = Default::default();
        Self {
            around,
            namespaces,
            init,
            members,
            holder: 0,
            held: Vec::new(),
            by_inode,
            files: Vec::new(),
            nameless: HashMap::new(),
            mapped: HashSet::new(),
            epolls: HashMap::new(),
            by_name,
            pipes,
            queues,
            notes,
        }
    }

    pub fn ids(&self) -> IdMap {
        self.around.ids
    }

    /// The pid inside of a process that the host calls so. None if it has ended.
    pub(super) fn pid_inside(&self, host_pid: i32) -> Option<i32> {
        self.members.iter().find(|member| member.host_pid == host_pid).map(|member| member.pid)
    }

    /// The nameless files with this inode number, each with a way to it.
    fn nameless_with(&self, was_a_path: bool, inode: u64) -> impl Iterator<Item = (FileIndex, Way<'_>)> {
        let known = self.nameless.get(&(was_a_path, inode)).into_iter().flatten();
        known.filter_map(|index| match &self.files[index.0].0 {
            Found::Nameless(sources) => Some((*index, sources.way()?)),
            _ => None,
        })
    }

    /// The file or folder that is in use and has no name, by its filesystem's device and its inode number.
    pub(super) fn find_deleted(&self, device: u64, inode: u64) -> Option<FileIndex> {
        let is_it =
            |(found, _): &(Found, _)| matches!(found, Found::RemovedFolder(_, its, _) if *its == (device, inode));
        let mut files = [true, false].into_iter().flat_map(|kind| self.nameless_with(kind, inode));
        let exact = files.find(|(_, way)| way.device().is_ok_and(|its| its == device)).map(|(index, _)| index);
        // A file of an overlay shows its layer's device.
        let of_overlay = || self.nameless_with(true, inode).next().map(|(index, _)| index);
        exact.or_else(|| self.files.iter().position(is_it).map(FileIndex)).or_else(of_overlay)
    }

    /// Whether a path under `/proc` is of something that a restore makes after it has opened its files.
    fn is_missing_at_first(&self, path: &Path) -> bool {
        let is_thread = |(pid, _)| pid != crate::family::INIT && self.members.iter().all(|member| member.pid != pid);
        deferred::is_missing_at_first(path) || deferred::subject_of(path).is_some_and(is_thread)
    }

    /// Whether a path under `/proc` is of a process or thread that has been reaped.
    fn is_of_the_departed(&self, name: &OsText) -> bool {
        let former = without_mark(name);
        deferred::subject_of(former.path()).is_some_and(|(pid, tid)| {
            let thread = format!("proc/{pid}/task/{tid}");
            former != *name || disk::stat(&self.namespaces.root, thread.as_ref()).is_ok_and(|found| found.is_none())
        })
    }

    /// Where a held file that compares as equal is in its inode's list, or else where it would go.
    fn search(
        &self,
        inode: u64,
        compare: impl Fn(BorrowedFd) -> std::io::Result<std::cmp::Ordering>,
    ) -> Result<Result<usize, usize>> {
        let mut failure = None;
        let found = self.by_inode.get(&inode).map_or(&[][..], Vec::as_slice).binary_search_by(|index| {
            compare(self.held[*index].fd.as_fd()).unwrap_or_else(|error| {
                failure = Some(error);
                std::cmp::Ordering::Equal
            })
        });
        failure.map_or(Ok(found), |error| Err(error.into()))
    }

    /// Adds an open file, unless it is known, and returns its place among the descriptions.
    pub(super) fn add_open(&mut self, fd: OwnedFd, info: Option<Fields>) -> Result<usize> {
        let info = info.map_or_else(|| Fields::of_descriptor(&fd), Ok)?;
        let inode = info.all("ino").next().map_or(Ok(0), crate::proc::parse)?;
        match self.search(inode, |known| sys::compare_files(known, fd.as_fd()))? {
            Ok(place) => Ok(self.by_inode[&inode][place]),
            Err(place) => {
                self.by_inode.entry(inode).or_default().insert(place, self.held.len());
                self.held.push(Held { stat: rustix::fs::fstat(&fd)?, fd, info, holder: self.holder });
                Ok(self.held.len() - 1)
            }
        }
    }

    pub(super) fn find_epoll_target(&self, epoll: usize, inode: u64, number: i32, nth: i32) -> Result<Option<usize>> {
        let compare =
            |known: BorrowedFd| sys::compare_with_epoll_target(known, self.held[epoll].fd.as_fd(), number, nth);
        Ok(self.search(inode, compare)?.ok().map(|place| self.by_inode[&inode][place]))
    }

    /// Adds the file that a link under `/proc` leads to.
    pub fn add_link(&mut self, link: &str) -> Result<FileIndex> {
        let handle = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let stat = rustix::fs::fstat(&handle)?;
        let name = named::target_of(link)?.into();
        let may_differ = self.may_be_mapped_as_another(&name, &handle, &stat);
        let inode = if may_differ { nameless::as_mapped(&handle)?.inode } else { stat.st_ino };
        let is_gone = || {
            self.is_of_the_departed(&name) || named::current_path(self.namespaces.root.as_fd(), &name, inode).is_none()
        };
        if FileType::from_raw_mode(stat.st_mode).is_dir() && is_gone() {
            return Ok(*self.by_name.entry((name.clone(), inode)).or_insert_with(|| {
                self.files.push((
                    Found::RemovedFolder(
                        without_mark(&name),
                        (stat.st_dev, inode),
                        self.around.ids.meta_inside(disk::basic_meta(&stat)),
                    ),
                    self.holder,
                ));
                FileIndex(self.files.len() - 1)
            }));
        }
        let index = self.add_file(name, inode, Some(Way::Handle(&handle)))?;
        if let Found::Nameless(sources) = &mut self.files[index.0].0 {
            sources.handle = Some(handle);
        }
        Ok(index)
    }

    /// Whether `maps` may know a deleted file by another inode number.
    /// Before Linux 6.8, `maps` shows an overlay's file by its number in the upper layer, and `stat` by its former one.
    /// That matters once the file has no name to be known by.
    fn may_be_mapped_as_another(&self, name: &OsText, handle: &OwnedFd, stat: &Stat) -> bool {
        named::before_deletion(name.bytes()).is_some()
            && FileType::from_raw_mode(stat.st_mode).is_file()
            && rustix::fs::fstatfs(handle).is_ok_and(|filesystem| filesystem.f_type == libc::OVERLAYFS_SUPER_MAGIC)
            && self.by_name.keys().any(|(known, inode)| known == name && *inode != stat.st_ino)
    }

    pub fn add_mapping(&mut self, pid: i32, mapping: &Mapping) -> Result<FileIndex> {
        let index = self.add_file(mapping.name.clone(), mapping.inode, Some(Way::Mapping(mapping)))?;
        self.mapped.insert(index);
        match &mut self.files[index.0].0 {
            Found::Nameless(sources) => sources.mappings.push((pid, mapping.clone())),
            Found::Named(named) => named.is_mapped_shared |= mapping.is_shared,
            Found::RemovedFolder(..) => {}
        }
        Ok(index)
    }

    fn add_file(&mut self, name: OsText, inode: u64, way: Option<Way>) -> Result<FileIndex> {
        let key = (name, inode);
        if let Some(index) = self.by_name.get(&key) {
            return Ok(*index);
        }
        let found = match named::current_path(self.namespaces.root.as_fd(), &key.0, inode) {
            Some(path) if self.is_missing_at_first(path.path()) => {
                bail!(obstacle::passing(format!("held {path}, which can't be captured")))
            }
            Some(path) => Found::Named(Named::new(path)),
            None => {
                let was_a_path = nameless::was_a_path(&key.0);
                // One file can have had several names.
                for (known, known_way) in self.nameless_with(was_a_path, inode) {
                    if way.map_or(Ok(false), |way| way.is_on_device_of(known_way))? {
                        return Ok(known);
                    }
                }
                self.nameless.entry((was_a_path, inode)).or_default().push(FileIndex(self.files.len()));
                Found::Nameless(Sources::new(key.clone()))
            }
        };
        self.files.push((found, self.holder));
        self.by_name.insert(key, FileIndex(self.files.len() - 1));
        Ok(FileIndex(self.files.len() - 1))
    }

    /// The same as [`Collector::add_link`], for a file that may have lost the name that it was opened by and kept another.
    fn add_linked(&mut self, link: &str, name: &OsText, stat: &Stat, flags: OFlags) -> Result<FileIndex> {
        // Overlayfs goes on counting a deleted name of a file that was never written.
        let other_names = stat.st_nlink.saturating_sub((flags & OFlags::RWMODE == OFlags::RDONLY).into());
        let root = self.namespaces.root.as_fd();
        if other_names == 0 || named::current_path(root, name, stat.st_ino).is_some() {
            return self.add_link(link);
        }
        let is_it = |path: &Path| {
            named::stat_inside(root, path).is_ok_and(|found| (found.st_dev, found.st_ino) == (stat.st_dev, stat.st_ino))
        };
        let path = named::search(self, stat.st_ino, is_it);
        let path = path.ok_or_else(|| obstacle::held(format!("{name}, a file that lives on under another name")))?;
        self.add_file(path.into(), stat.st_ino, None)
    }

    /// The inodes of all that is held.
    pub fn inodes(&self) -> &HashMap<u64, Vec<usize>> {
        &self.by_inode
    }

    /// Adds the message queues that have names, which no process need hold.
    pub fn add_queues(&mut self) -> Result<()> {
        queues::capture_linked(self)
    }

    /// Describes all that was added. Each error comes with the process that it is about.
    pub fn finish(
        &mut self,
        confinements: &mut Confinements,
        shared: &mut SharedMemory,
        writer: &mut Writer,
    ) -> Result<Files, Vec<(usize, anyhow::Error)>> {
        let (mut descriptions, mut errors) = (Vec::<Description>::new(), Vec::new());
        let mut sockets = socket::SocketIndex::default();

        // With no process there is nothing at their other ends.
        let lent = if self.files.is_empty() { &[] } else { self.around.lent };
        self.holder = 0;
        let lent =
            lent.iter().map(|(note, fd)| Ok((note.clone().into(), self.add_open(fd.try_clone_to_owned()?, None)?)));
        let lent = lent.collect::<Result<_>>().map_err(|error| vec![(0, error)])?;
        // Descriptors in flight inside a socket are added to the end as it is looked at.
        let mut index = 0;
        while let Some(held) = self.held.get(index) {
            self.holder = held.holder;
            if FileType::from_raw_mode(held.stat.st_mode).is_socket() && !is_path_only(held) {
                errors.extend(sockets.add(self, index).err().map(|error| (self.holder, error)));
            }
            index += 1;
        }
        if errors.is_empty() {
            errors
                .extend(sockets.open_backlogs(self).into_iter().map(|(index, error)| (self.held[index].holder, error)));
        }
        for index in 0..if errors.is_empty() { self.held.len() } else { 0 } {
            self.holder = self.held[index].holder;
            match self.describe(index, &mut sockets, confinements) {
                Ok(description) => descriptions.push(description),
                Err(error) => errors.push((self.holder, error)),
            }
        }
        for index in 0..if errors.is_empty() { descriptions.len() } else { 0 } {
            errors.extend(self.complete(&mut descriptions, index).err().map(|error| (self.held[index].holder, error)));
        }
        if !errors.is_empty() {
            return Err(errors);
        }
        confinements.rulesets.retain(self.held.iter().map(|held| &held.fd));
        let slave_of = |wanted| {
            descriptions
                .iter()
                .position(|each| matches!(each.kind, Kind::Terminal(End::Slave(number)) if number == wanted))
        };
        let mut terminals = BTreeMap::new();
        for (description, master) in descriptions.iter().zip(&self.held) {
            if let Kind::Terminal(End::Master(number)) = description.kind {
                let slave = slave_of(number).map(|index| self.held[index].fd.as_fd());
                terminals.insert(
                    number,
                    Terminal::capture(self, number, master.fd.as_fd(), slave)
                        .map_err(|error| vec![(master.holder, error)])?,
                );
            }
        }
        let found = std::mem::take(&mut self.files);
        let store = |(found, holder)| {
            match found {
                Found::Named(named) => {
                    named.backed_up(self.namespaces.root.as_fd(), self.around, writer).map(File::Named)
                }
                Found::Nameless(sources) => sources.capture(writer, self.around.ids, shared).map(File::Nameless),
                Found::RemovedFolder(path, _, meta) => Ok(File::Removed(path, meta)),
            }
            .map_err(|error| vec![(holder, error)])
        };
        let files = found.into_iter().map(store).collect::<Result<_, _>>()?;
        let (pipes, queues) =
            (std::mem::take(&mut self.pipes), self.queues.drain(..).map(|(_, queue)| queue).collect());
        Ok(Files { files, pipes: pipes.into_list(), terminals, descriptions, lent, queues })
    }

    /// The part of a description that depends on the others.
    fn complete(&self, descriptions: &mut [Description], index: usize) -> Result<()> {
        let is_deferred = |index: usize| matches!(descriptions[index].kind, Kind::Deferred(_));
        let Description { flags, lease, kind, .. } = &descriptions[index];
        if kind.refers_to().any(is_deferred) {
            bail!(obstacle::passing("had a descriptor of a thread or a namespace in an epoll or in flight"));
        }
        if let Some(lease) = lease {
            // Storing a file opens it, as does mapping it again, and either would break the lease.
            let is_plain = |file: &FileIndex| match &self.files[file.0].0 {
                Found::Named(named) => {
                    self.around.versioned.iter().any(|folder| named.path.path().starts_with(folder))
                        && !(lease.is_exclusive(OFlags::from_bits_retain(*flags)) && self.mapped.contains(file))
                }
                _ => false,
            };
            let reason = "a lease on a file that is mapped, deleted or the host's";
            ensure!(matches!(kind, Kind::File { file, .. } if is_plain(file)), obstacle::held(reason));
        }
        if let Kind::Inotify(watches) = &mut descriptions[index].kind {
            *watches = inotify::capture(self, index)?;
        }
        Ok(())
    }

    fn describe(
        &mut self,
        index: usize,
        sockets: &mut socket::SocketIndex,
        confinements: &mut Confinements,
    ) -> Result<Description> {
        let held = &self.held[index];
        let flags = OFlags::from_bits_retain(held.info.radix("flags", 8)? as u32).difference(OFlags::CLOEXEC);
        let (link, stat) = (path_to(&held.fd), held.stat);
        let target = named::target_of(&link)?;
        let recipient = if is_path_only(held) { None } else { Recipient::capture(self, &held.fd)? };
        let (lease, name) = (Lease::capture(&held.info)?, OsText::from(target.clone()));
        let device = (rustix::fs::major(stat.st_rdev), rustix::fs::minor(stat.st_rdev));
        let is_anonymous = !target.is_absolute();
        let kind = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Socket if !is_path_only(held) => Kind::Socket(sockets.describe(self, index)?),
            FileType::Fifo if !is_path_only(held) => Kind::Pipe(pipe::capture(self, index, flags, &target)?),
            _ if is_anonymous => match target.to_str().and_then(|name| name.strip_prefix("anon_inode:")) {
                Some("[eventpoll]") => Kind::Epoll(epoll::describe(self, index)?),
                Some("[eventfd]") => Kind::Counter(events::Counter::capture(&held.fd, &held.info)?),
                Some("[timerfd]") => Kind::Timer(events::Timer::capture(&held.fd, &held.info)?),
                Some("inotify") => Kind::Inotify(Vec::new()),
                Some("[pidfd]") => processes::capture_pidfd(self, index)?,
                Some("[signalfd]") => Kind::Signals(events::Signals::capture(&held.info)?),
                Some("[landlock-ruleset]")
                    if let Some(ruleset) = confinements.rulesets.find(held.fd.as_fd()).cloned() =>
                {
                    Kind::Ruleset(confinements.rulesets.describe(&ruleset, self.namespaces.root.as_fd())?)
                }
                Some(other) => {
                    bail!(obstacle::held(format!("a descriptor of the kind {}", other.trim_matches(['[', ']']))))
                }
                None => {
                    let namespace = Deferred::of_namespace(&target, self.members[held.holder].host_pid);
                    Kind::Deferred(namespace.ok_or_else(|| obstacle::held(target.display()))?)
                }
            },
            _ if self.is_of_the_departed(&name) => Kind::Departed(Departed::File(without_mark(&name))),
            _ if self.is_missing_at_first(&target) => {
                let is_there = named::open_inside(self.namespaces.root.as_fd(), &target, OFlags::PATH).is_ok();
                ensure!(is_there, obstacle::passing(format!("held {name}, which is about a closed descriptor")));
                Kind::Deferred(Deferred::ThreadFile { path: name, position: held.info.number("pos")? })
            }
            FileType::CharacterDevice if !is_path_only(held) && terminal::is_terminal(device) => {
                Kind::Terminal(End::capture(&held.fd, device)?)
            }
            // All but null, zero, full, random and urandom have state of their own.
            FileType::CharacterDevice | FileType::BlockDevice if !matches!(device, (1, 3 | 5 | 7 | 8 | 9)) => {
                bail!(obstacle::held(format!("the device {}", target.display())))
            }
            FileType::Directory if let position @ 1.. = held.info.number("pos")? => {
                let unread = self.around.observed.unread_entries(&held.fd);
                let unread = unread.map_or_else(|| folders::unread_entries(&held.fd, position), Ok)?;
                Kind::Folder { file: self.add_link(&link)?, unread: unread.into() }
            }
            _ => match rustix::fs::fstatfs(&held.fd)?.f_type {
                queues::FILESYSTEM if !target.starts_with("/dev/mqueue") => {
                    Kind::Queue(queues::capture_held(self, index, &name)?)
                }
                libc::HUGETLBFS_MAGIC => bail!(obstacle::held("memory from hugetlbfs")),
                _ => Kind::File {
                    position: held.info.number("pos")?,
                    file: self.add_linked(&link, &name, &stat, flags)?,
                },
            },
        };
        let ours = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let ids = self.around.ids;
        let owner = (ids.uid_inside(stat.st_uid), ids.gid_inside(stat.st_gid));
        let usual = if ids == IdMap::Same { ours } else { (0, 0) };
        let has_owner = is_anonymous && matches!(kind, Kind::Pipe(_) | Kind::Socket(_));
        Ok(Description {
            flags: flags.bits(),
            owner: (has_owner && owner != usual).then_some(owner),
            recipient,
            kind,
            lease,
        })
    }
}

/// A name without the mark that the kernel gives it once it is deleted.
fn without_mark(name: &OsText) -> OsText {
    OsText::from_bytes(named::before_deletion(name.bytes()).unwrap_or(name.bytes()))
}

fn is_path_only(held: &Held) -> bool {
    held.info.radix("flags", 8).is_ok_and(|flags| flags as i32 & libc::O_PATH != 0)
}
