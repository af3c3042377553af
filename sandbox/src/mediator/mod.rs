//! Answers the system calls that the filter sends out of a sandbox.
//!
//! In a fork every file is in a lower layer. Left to itself, overlayfs would then refuse to rename a folder, split
//! hard links on the first write, leave shared maps on the file as it was, and give files new inode numbers. The
//! mediator hides those differences, and notes a few facts that a step needs. It enforces nothing: a call that it can't
//! make sense of goes on to the kernel.

mod addresses;
mod caller;
mod identity;
mod links;
mod listings;
mod maps;
mod owners;
mod referral;
mod rename;
mod signals;
mod strangers;
mod uppers;

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use caller::{Caller, MediatorContext};
use coppice_trace::{IdMap, LogFailure, disk};
pub use identity::Alias;
use identity::Views;
use links::Links;
use listings::Listings;
use maps::SharedMaps;
pub use maps::StaleMaps;
use parking_lot::{Mutex, RwLock};
pub use referral::{Reason, Referred};
pub use rename::HeldFolders;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use uppers::Uppers;

use crate::arch;
use crate::{Layout, PreparedNamespaces, Stack, filter, sys};

#[derive(Default)]
pub struct Mediator {
    advisers: Mutex<HashSet<i32>>,
    aliasers: Mutex<HashSet<i32>>,
    has_mapped: AtomicBool,
    touched: Mutex<HashSet<PathBuf>>,
    watched: Mutex<HashMap<u64, Vec<PathBuf>>>,
    is_restored: AtomicBool,
    lack_of_user: Mutex<Option<String>>,
    views: RwLock<Views>,
    listings: Mutex<Listings>,
}

enum Reply {
    GoOn,
    Done(rustix::io::Result<i64>),
    Refer(Reason),
}

fn reply(listener: &OwnedFd, call: &libc::seccomp_notif, reply: Reply) {
    let (val, error, flags) = match reply {
        Reply::Done(Ok(value)) => (value, 0, 0),
        Reply::Done(Err(errno)) => (0, -errno.raw_os_error(), 0),
        _ => (0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
    };
    sys::send_response(listener, &libc::seccomp_notif_resp { id: call.id, val, error, flags })
        .or_debug("answer a mediated call");
}

impl Mediator {
    /// Serves on a thread of its own until the sandbox's last process has ended.
    ///
    /// `held` are the files that restored processes are about to open.
    pub fn start(
        listener: OwnedFd,
        root: OwnedFd,
        namespaces: &PreparedNamespaces,
        stack: &Stack,
        held: Vec<PathBuf>,
        refer: impl Fn(Referred, Reason) + Send + 'static,
    ) -> Result<Arc<Self>> {
        let mediator = Arc::new(Self::default());
        let (shared, (ready, is_ready)) = (mediator.clone(), std::sync::mpsc::sync_channel(1));
        let mut links = Links::new(stack, namespaces.layout().clone());
        let (layout, uppers) = (namespaces.layout().clone(), Uppers::of(namespaces)?);
        let serve = move || match MediatorContext::take_up(root, layout.ids) {
            Ok(context) => {
                held.iter().for_each(|path| links.join(path));
                let shared_files = held.iter().filter_map(|path| layout.in_shared_volume(path));
                shared_files.for_each(|path| links::copy_up(&path).or_debug("copy a shared file up"));
                let maps = SharedMaps::default();
                ready.send(Ok(())).or_debug("report that the mediator is ready");
                Server { mediator: shared, layout, uppers, links, maps }.serve(&context, listener.into(), refer);
            }
            Err(error) => drop(ready.send(Err(error))),
        };
        std::thread::Builder::new().name("mediator".into()).stack_size(16 << 20).spawn(serve)?;
        is_ready.recv()?.context("starting the mediator")?;
        Ok(mediator)
    }

    /// The processes, by their pids on the host, that have given lasting advice about memory since the last call.
    pub fn take_advisers(&self) -> Vec<i32> {
        self.advisers.lock().drain().collect()
    }

    /// Since the last call: the processes that may have reached their shared memory by another way than their mappings,
    /// and whether any has mapped a file for writing or attached a segment.
    pub fn take_aliasing(&self) -> (HashSet<i32>, bool) {
        (std::mem::take(&mut self.aliasers.lock()), self.has_mapped.swap(false, Ordering::SeqCst))
    }

    /// The files that were given a further name, or mapped for writing, since the last call.
    pub fn take_touched(&self) -> Vec<PathBuf> {
        self.touched.lock().drain().collect()
    }

    /// The first attempt since the last call to use a user or group that the sandbox lacks.
    pub fn take_lack_of_user(&self) -> Option<String> {
        self.lack_of_user.lock().take()
    }

    /// The paths under which a file with this inode number was given an inotify watch.
    pub fn watched_paths(&self, inode: u64) -> Vec<PathBuf> {
        self.watched.lock().get(&inode).cloned().unwrap_or_default()
    }

    pub fn note_watched(&self, inode: u64, path: PathBuf) {
        let mut watched = self.watched.lock();
        let paths = watched.entry(inode).or_default();
        if !paths.contains(&path) {
            paths.push(path);
        }
    }

    /// The restored processes have their memory, so later calls are the programs' own.
    pub fn note_restored(&self) {
        self.is_restored.store(true, Ordering::SeqCst);
    }

    /// Each open folder with the entries that its reader is to be given.
    pub fn set_listings(&self, listings: Vec<(OwnedFd, Vec<u8>)>) {
        *self.listings.lock() = Listings(listings);
    }

    pub fn unread_entries(&self, folder: &OwnedFd) -> Option<Vec<u8>> {
        self.listings.lock().rest_of(folder).cloned()
    }

    pub fn set_aliases(&self, aliases: impl IntoIterator<Item = Alias>) {
        *self.views.write() = Views::new(aliases);
    }

    /// The device and inode number that `stat` reports to a call from the address `code`.
    pub fn apparent_identity(&self, code: u64, real: (u64, u64)) -> (u64, u64) {
        self.views.read().apparent(code, real)
    }
}

/// Each working directory, root and descriptor of the sandbox's processes: its link under `/proc`, and where that leads.
fn held() -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let listing = |path: PathBuf| std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_process = |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes()[0].is_ascii_digit());
    let links_of =
        move |process: PathBuf| listing(process.join("fd")).chain([process.join("cwd"), process.join("root")]);
    listing("/proc".into())
        .filter(is_process)
        .flat_map(links_of)
        .filter_map(|link| link.read_link().ok().map(|target| (link, target)))
}

fn is_held(is_wanted: impl Fn(&Path, &Path) -> bool) -> bool {
    held().any(|(link, target)| is_wanted(&link, &target))
}

/// Whether [`held`] may have missed a descriptor: without root, those of a process that isn't dumpable can't be listed.
fn has_hidden_descriptors() -> bool {
    let is_hidden = |pid: u32| {
        // Init holds nothing of the programs', and a zombie, which has no root, holds nothing at all.
        pid != 1
            && std::fs::read_dir(format!("/proc/{pid}/fd")).is_err()
            && std::fs::read_link(format!("/proc/{pid}/root")).is_ok()
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).any(is_hidden)
}

fn noting(caller: &Caller) -> Reply {
    // Only a caller that has been killed has no status.
    let process = caller.status().map_or(0, |status| status.pid);
    let has_file = matches!(caller.number(), libc::SYS_setsockopt | libc::SYS_mq_notify);
    let inode = || Some(rustix::fs::fstat(caller.descriptor(caller.call.data.args[0] as i32).ok()?).ok()?.st_ino);
    Reply::Refer(Reason::Noting { process, inode: has_file.then(inode).flatten() })
}

struct Server {
    mediator: Arc<Mediator>,
    layout: Arc<Layout>,
    uppers: Uppers,
    links: Links,
    maps: SharedMaps,
}

impl Server {
    fn serve(mut self, context: &MediatorContext, listener: Arc<OwnedFd>, refer: impl Fn(Referred, Reason)) {
        sys::wake_in_step(&listener).or_debug("ask for synchronous wake-ups");
        loop {
            let mut polled = [PollFd::new(&listener, PollFlags::IN)];
            match poll(&mut polled, None) {
                Err(Errno::INTR) => continue,
                Ok(_) if polled[0].revents().contains(PollFlags::IN) => {}
                _ => return,
            }
            // A caller that was interrupted has withdrawn its call.
            let Ok(call) = sys::receive_notification(&listener) else { continue };
            match self.answer(context, &listener, &call).unwrap_or(Reply::GoOn) {
                Reply::Refer(reason) => refer(Referred { listener: listener.clone(), call }, reason),
                answer => reply(&listener, &call, answer),
            }
        }
    }

    fn answer(&mut self, context: &MediatorContext, listener: &OwnedFd, call: &libc::seccomp_notif) -> Result<Reply> {
        let caller = Caller::new(context, listener, call);
        if let Some(reply) = self.stand_in_for_users(&caller)? {
            return Ok(reply);
        }
        match i64::from(call.data.nr) {
            number if filter::STATS.contains(&number) => return identity::answer(&caller, &self.mediator.views.read()),
            arch::SYS_rename | arch::SYS_renameat | libc::SYS_renameat2 => {
                return rename::answer(
                    &caller,
                    &self.layout,
                    &mut self.links,
                    &self.uppers,
                    &self.mediator.listings.lock(),
                );
            }
            // A restore gives each socket the address that it had.
            libc::SYS_bind | libc::SYS_connect if !self.mediator.is_restored.load(Ordering::SeqCst) => {}
            libc::SYS_bind | libc::SYS_connect => return addresses::answer(&caller, &self.layout),
            libc::SYS_chroot => context.has_seen_chroot.set(true),
            libc::SYS_getdents64 => return self.mediator.listings.lock().answer(&caller),
            libc::SYS_inotify_add_watch => {
                let file = caller.subject()?;
                let path = context.path_of(&file)?;
                // The watch would stay behind on a name that a later join replaces.
                self.links.join(&path);
                self.mediator.note_watched(path.symlink_metadata()?.ino(), path);
            }
            libc::SYS_mmap
                if call.data.args[3] as i32 & (libc::MAP_SHARED | libc::MAP_ANONYMOUS) == libc::MAP_SHARED =>
            {
                return self.map_shared(&caller);
            }
            libc::SYS_rt_sigaction => return signals::answer_action(&caller),
            libc::SYS_restart_syscall => {
                let data = libc::seccomp_data { nr: call.data.args[5] as i32, ..call.data };
                let interrupted = libc::seccomp_notif { data, ..*call };
                let answer = signals::is_interruptible(&Caller::new(context, listener, &interrupted));
                return Ok(Reply::Done(Ok(answer.unwrap_or(false).into())));
            }
            libc::SYS_prctl if call.data.args[0] as i32 != libc::PR_SET_SECCOMP => return Ok(noting(&caller)),
            libc::SYS_setsockopt | libc::SYS_fcntl | arch::SYS_arch_prctl => return Ok(noting(&caller)),
            number if filter::NOTED.contains(&number) => return Ok(noting(&caller)),
            libc::SYS_mlockall => {
                self.mediator.advisers.lock().insert(caller.status()?.pid);
                return Ok(noting(&caller));
            }
            libc::SYS_seccomp
            | libc::SYS_prctl
            | libc::SYS_landlock_create_ruleset
            | libc::SYS_landlock_add_rule
            | libc::SYS_landlock_restrict_self => return Ok(Reply::Refer(Reason::Confining)),
            libc::SYS_shmat => self.mediator.has_mapped.store(true, Ordering::SeqCst),
            libc::SYS_madvise if call.data.args[2] as i32 == libc::MADV_REMOVE => self.note_aliaser(&caller)?,
            libc::SYS_clone | arch::SYS_fork | libc::SYS_mremap => self.note_aliaser(&caller)?,
            libc::SYS_process_madvise => {
                self.note_aliaser(&caller)?;
                self.mediator.advisers.lock().insert(caller.status()?.pid);
            }
            libc::SYS_mmap
            | libc::SYS_madvise
            | libc::SYS_mlock
            | libc::SYS_mlock2
            | libc::SYS_munlock
            | libc::SYS_munlockall
            | filter::SYS_MSEAL => _ = self.mediator.advisers.lock().insert(caller.status()?.pid),
            libc::SYS_openat2 if caller.open_flags()? & filter::WRITING == 0 => {}
            _ => return self.change_file(&caller),
        }
        Ok(Reply::GoOn)
    }

    /// None unless the call is about a user that the sandbox lacks, or a nominal owner.
    fn stand_in_for_users(&mut self, caller: &Caller) -> Result<Option<Reply>> {
        let ids = self.layout.ids;
        if ids == IdMap::Same {
            return Ok(None);
        }
        let reply = strangers::answer(caller, ids)?.map(|strangers::Attempt { reply, reason }| {
            let mut noted = self.mediator.lack_of_user.lock();
            *noted = noted.take().or(reason);
            reply
        });
        let IdMap::Sole(user) = ids else { return Ok(reply) };
        match filter::ID_CHANGES.iter().find(|(number, ..)| *number == caller.number()) {
            Some((number, [uid], [gid])) if user.uid == 0 && filter::FILE_CHANGES.contains(number) => {
                Ok(Some(match self.change_file(caller)? {
                    Reply::GoOn => Reply::Done(owners::change(caller, [*uid, *gid])?),
                    other => other,
                }))
            }
            _ if owners::touches_the_attribute(caller)? => Ok(Some(Reply::Done(Ok(0)))),
            _ => Ok(reply),
        }
    }

    fn note_aliaser(&self, caller: &Caller) -> Result<()> {
        // Where the caller can't be told, this stands for every process.
        let pid = caller.status().map(|status| status.pid);
        self.mediator.aliasers.lock().insert(*pid.as_ref().unwrap_or(&0));
        pid.map(drop)
    }

    fn map_shared(&mut self, caller: &Caller) -> Result<Reply> {
        let [_, _, _, flags, number, _] = caller.call.data.args;
        if flags as u32 & filter::LASTING_FLAGS != 0 {
            self.mediator.advisers.lock().insert(caller.status()?.pid);
        }
        let file = caller.borrow(number as i32);
        if !file.as_ref().is_ok_and(|file| maps::is_read_only(file).unwrap_or(false)) {
            self.mediator.has_mapped.store(true, Ordering::SeqCst);
        }
        let file = file?;
        let is_restoring = !self.mediator.is_restored.load(Ordering::SeqCst);
        if maps::is_read_only(&file)? {
            return self.maps.answer(caller, &file, (&self.uppers, &mut self.links), is_restoring);
        }
        // Whatever its protection, since `mprotect` can change that.
        self.mediator.touched.lock().insert(caller.context.path_of(&file)?);
        Ok(Reply::GoOn)
    }

    /// Answers a call that opens a file for writing, or changes its names or attributes.
    fn change_file(&mut self, caller: &Caller) -> Result<Reply> {
        let file = caller.subject()?;
        let stat = rustix::fs::fstat(&file)?;
        let is_link = matches!(caller.number(), arch::SYS_link | libc::SYS_linkat);
        if is_link {
            self.mediator.touched.lock().insert(caller.context.path_of(&file)?);
        }
        if !disk::file_type(&stat).is_file() {
            return Ok(Reply::GoOn);
        }
        // Without root, a lower file's first link gives it another inode number. A local `git clone` checks that number
        // and dies, but it copies what it can't link.
        if is_link
            && crate::is_rootless()
            && self.uppers.layer_of(&caller.context.path_of(&file)?)?.is_some_and(|layer| layer != uppers::Layer::Upper)
            && caller.status()?.name == "git"
        {
            return Ok(Reply::Done(Err(Errno::XDEV)));
        }
        if stat.st_nlink > 1 {
            self.links.join(&caller.context.path_of(&file)?);
        }
        let is_removal = matches!(caller.number(), arch::SYS_unlink | libc::SYS_unlinkat);
        if !is_removal && let Some(reason) = self.maps.before_change(caller, &file, &stat)? {
            return Ok(Reply::Refer(reason));
        }
        if is_link && stat.st_nlink <= 1 && crate::is_rootless() {
            let path = caller.context.path_of(&file)?;
            drop(file);
            links::settle_number(&path)?;
        }
        Ok(Reply::GoOn)
    }
}
