//! Opens an image's files again, in the new sandbox's init.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use coppice_trace::disk::path_to;
use rustix::fs::{Gid, OFlags, Uid};

use super::processes::StandIns;
use super::{File, FileIndex, Files, Kind, Terminals, deleted, epoll, inotify, open, pipe, queues, rights, socket};
use crate::restore::RestoreHost;

pub struct Opened {
    /// For files that have no name to be opened by.
    substitutes: Vec<Option<OwnedFd>>,
    pub descriptions: Vec<OwnedFd>,
    pub outside_pipes: Vec<(String, OwnedFd)>,
}

impl Opened {
    pub fn substitute(&self, file: FileIndex) -> Option<&OwnedFd> {
        self.substitutes[file.0].as_ref()
    }

    /// The description that `memfd_create` gave. It alone can write to the file without keeping it from being run.
    fn original_memfd(&self, file: FileIndex, flags: OFlags) -> Option<&OwnedFd> {
        let is_writable = |flags: OFlags| flags & (OFlags::RWMODE | OFlags::PATH) == OFlags::RDWR;
        self.substitute(file).filter(|fd| is_writable(flags) && rustix::fs::fcntl_getfl(fd).is_ok_and(is_writable))
    }
}

impl Files {
    pub fn open_terminals(&self) -> Result<Terminals> {
        Terminals::restore(&self.terminals).context("restoring terminals")
    }

    pub fn open_all(
        &self,
        terminals: &Terminals,
        mut stand_ins: StandIns,
        pass: u64,
        outside: &mut impl RestoreHost,
    ) -> Result<Opened> {
        let prepare = |file: &File| match file {
            File::Named(named) => named.prepare(outside),
            File::Nameless(nameless) => nameless.restore(outside).map(Some),
            File::RemovedFolder => {
                deleted::removed_folder("/dev/shm/removed".as_ref(), None, outside.shadow()?).map(Some)
            }
            File::Removed(path, meta) => deleted::removed_folder(path.path(), Some(meta), outside.shadow()?).map(Some),
        };
        let substitutes = self.files.iter().map(prepare).collect::<Result<_>>()?;
        let mut opened = Opened { substitutes, descriptions: Vec::new(), outside_pipes: Vec::new() };
        let mut pipes = self.pipes.iter().map(|pipe| pipe.restore(outside)).collect::<Result<Vec<_>>>()?;
        let mut sockets = socket::restore(&self.descriptions, stand_ins.peers, outside)?;
        let (queues, mut memfds) = (queues::restore(&self.queues)?, BTreeSet::new());

        for (index, description) in self.descriptions.iter().enumerate() {
            let flags = OFlags::from_bits_retain(description.flags);
            let fd = match &description.kind {
                Kind::File { file, position } => {
                    let original = opened.original_memfd(*file, flags).filter(|_| memfds.insert(*file));
                    let fd = original.map_or_else(|| self.open(&opened, *file, flags), |fd| Ok(fd.try_clone()?))?;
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
                Kind::Process(process) => process.restore(flags, &mut stand_ins)?,
                Kind::Departed(departed) => departed.restore(flags, &mut stand_ins)?,
                Kind::Queue(queue) => open(path_to(&queues[*queue]), flags & OFlags::RWMODE)?,
                Kind::Deferred(_) => open("/dev/null", OFlags::RDONLY)?,
            };
            if !flags.contains(OFlags::PATH) {
                // A lease sets that flag by itself.
                rustix::fs::fcntl_setfl(&fd, if description.lease.is_some() { flags - OFlags::ASYNC } else { flags })?;
            }
            if let Some((uid, gid)) = description.owner {
                rustix::fs::fchown(&fd, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
            }
            opened.descriptions.push(fd);
        }
        sockets.finish(&self.descriptions, &opened.descriptions, outside)?;
        terminals.make_exclusive(&self.terminals)?;
        opened.outside_pipes = pipes.into_iter().filter_map(pipe::Ends::into_outside).collect();
        Ok(opened)
    }

    /// Another description like one of a file that is open already.
    pub fn open_again(&self, opened: &Opened, index: usize) -> Result<OwnedFd> {
        let (old, flags) = (&opened.descriptions[index], OFlags::from_bits_retain(self.descriptions[index].flags));
        let new = open(path_to(old), flags.difference(OFlags::NOFOLLOW))?;
        rustix::fs::seek(&new, rustix::fs::SeekFrom::Start(rustix::fs::tell(old)?))?;
        rustix::fs::fcntl_setfl(&new, flags)?;
        Ok(new)
    }

    /// Sets up leases, inotify watches and the recipients of signals. Call this once every process exists and every
    /// file is open, or they would notice the restore itself.
    pub fn start_notifying(&self, opened: &Opened) -> Result<()> {
        let all = || self.descriptions.iter().zip(&opened.descriptions);
        let leases = || all().filter_map(|(description, fd)| Some((description.lease?, fd, description.flags)));
        leases().try_for_each(|(lease, fd, flags)| lease.take(fd, OFlags::from_bits_retain(flags)))?;
        leases().try_for_each(|(lease, fd, _)| lease.begin_break(fd))?;
        for (description, fd) in all() {
            if let Kind::Inotify(watches) = &description.kind {
                watches.iter().try_for_each(|watch| watch.restore(fd, opened))?;
            }
            description.recipient.iter().try_for_each(|recipient| recipient.restore(fd))?;
        }
        Ok(())
    }

    /// A descriptor by which to map a file, run it, or work in it.
    pub fn open_for_use(&self, opened: &Opened, file: FileIndex, flags: OFlags) -> Result<OwnedFd> {
        opened.original_memfd(file, flags).map_or_else(|| self.open(opened, file, flags), |fd| Ok(fd.try_clone()?))
    }

    fn open(&self, opened: &Opened, file: FileIndex, flags: OFlags) -> Result<OwnedFd> {
        match (opened.substitute(file), &self.files[file.0]) {
            (Some(substitute), _) => open(path_to(substitute), flags.difference(OFlags::NOFOLLOW | OFlags::DIRECT)),
            // A descriptor of a link can be opened again through one of a descriptor, which leaves no flag that says so.
            (None, File::Named(named)) if flags.contains(OFlags::PATH) && named.path.path().is_symlink() => {
                open(&named.path, flags | OFlags::NOFOLLOW)
            }
            (None, File::Named(named)) => rights::open_as_branch(named.path.path(), flags, || open(&named.path, flags)),
            (None, _) => unreachable!("files without a name always get a substitute"),
        }
    }
}
