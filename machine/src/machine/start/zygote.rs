//! The daemon's hold on a process that keeps one image's memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use coppice_checkpoint::{Loaded, Refill, Relative};
use coppice_trace::{Id, IdMap, LogFailure, Store};
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

use crate::helper::{Channel, HELPER_ARGUMENT, Spawn};
use crate::wakeup::is_readable;

/// Pages that are written into an init are shared with no other fork, and written again for the next.
const MAX_UNSHARED_BYTES: u64 = 64 << 20;

/// A process that works for the daemon: a zygote's, with or without an image, or a user-namespace helper. Dropping it ends
/// the process.
pub struct Helper {
    pid: i32,
    process: OwnedFd,
    channel: Mutex<Channel>,
}

impl Helper {
    /// `users` is the user namespace to start in, unless that is the daemon's.
    pub fn start(role: Option<&str>, users: Option<Arc<OwnedFd>>) -> Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        let mut command = Command::new("/proc/self/exe");
        // A restartable sequence of the zygote's would outlive its memory in restored processes.
        command
            .arg0("coppice")
            .arg(HELPER_ARGUMENT)
            .args(role)
            .env_clear()
            .env("GLIBC_TUNABLES", "glibc.pthread.rseq=0");
        users.into_iter().for_each(|users| crate::sys::start_among(&mut command, users));
        let pid = Pid::from_child(&command.stdin(theirs).stdout(Stdio::null()).spawn().context("starting a zygote")?);
        let process = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        Ok(Self { pid: pid.as_raw_pid(), process, channel: channel.into() })
    }

    pub fn is_alive(&self) -> bool {
        !is_readable(&self.process)
    }

    pub fn ask<T: serde::de::DeserializeOwned>(
        &self,
        message: &impl serde::Serialize,
        files: &[BorrowedFd],
    ) -> Result<(T, Vec<OwnedFd>)> {
        let channel = self.channel.lock();
        channel.send(message, files).context("a zygote has ended")?;
        let (reply, files) = channel.receive::<Result<T, String>>()?.context("a zygote has ended")?;
        Ok((reply.map_err(|cause| anyhow!(cause))?, files))
    }

    /// Returns the child's pid and pidfd.
    fn fork(&self, spawn: Option<&Spawn>, files: &[BorrowedFd]) -> Result<(i32, OwnedFd)> {
        let (pid, files) = self.ask(&spawn, files)?;
        Ok((pid, super::only(files)?))
    }

    fn copy(&self) -> Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        let (pid, process) = self.fork(None, &[theirs.as_fd()])?;
        Ok(Self { pid, process, channel: channel.into() })
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        rustix::process::pidfd_send_signal(&self.process, Signal::KILL).or_debug("kill a helper");
        rustix::io::retry_on_intr(|| {
            rustix::process::waitid(WaitId::PidFd(self.process.as_fd()), WaitIdOptions::EXITED)
        })
        .or_debug("reap a helper");
    }
}

pub struct Zygote {
    process: Helper,
    loaded: Option<Arc<Loaded>>,
    pub staging: u64,
    pass: u64,
    ids: IdMap,
}

/// The zygote that an init is forked from, and the image that the init is to restore.
pub struct Origin {
    pub zygote: Arc<Zygote>,
    pub loaded: Option<Arc<Loaded>>,
    pub pass: u64,
    /// What to write into init, if the zygote is only a relative's.
    pub refill: Option<Refill>,
}

impl From<Arc<Zygote>> for Origin {
    fn from(zygote: Arc<Zygote>) -> Self {
        Self { loaded: zygote.loaded.clone(), pass: zygote.pass, refill: None, zygote }
    }
}

/// An image that has no zygote yet.
pub struct Draft {
    image: Option<(Loaded, Refill)>,
    relative: Option<Arc<Zygote>>,
    ids: IdMap,
}

fn new_pass() -> Result<u64> {
    super::random().map(u64::from_ne_bytes)
}

impl Draft {
    pub fn load(
        store: &Store,
        image: Option<Id>,
        is_the_hosts: &dyn Fn(&Path) -> bool,
        others: &[Arc<Zygote>],
        ids: IdMap,
    ) -> Result<Self> {
        let (zygotes, relatives): (Vec<_>, Vec<_>) = others
            .iter()
            .filter(|other| other.ids == ids && other.process.is_alive())
            .filter_map(|other| Some((other, Relative { loaded: other.loaded.as_ref()?, staging: other.staging })))
            .unzip();
        let image = image.map(|id| Loaded::load(store, id, &relatives, is_the_hosts)).transpose()?;
        image.iter().try_for_each(|(loaded, _)| loaded.blueprint().image().check_ids(ids))?;
        let relative = image.as_ref().and_then(|(_, refill)| refill.relative).map(|index| zygotes[index].clone());
        Ok(Self { image, relative, ids })
    }

    /// The zygote that has most of its pages.
    pub fn relative(&self) -> Option<&Arc<Zygote>> {
        self.relative.as_ref()
    }

    /// Whether it has a relative that lacks little.
    pub fn is_close(&self) -> bool {
        self.relative.is_some() && self.image.as_ref().is_some_and(|(_, refill)| refill.bytes() <= MAX_UNSHARED_BYTES)
    }

    /// Has init forked from the relative, and the pages that differ written into init. That saves making a zygote, and lets
    /// init mount the files meanwhile.
    pub fn into_origin(self) -> Result<Origin> {
        let (zygote, (loaded, refill)) = self.relative.zip(self.image).context("the image has no relative")?;
        Ok(Origin { zygote, loaded: Some(loaded.into()), pass: new_pass()?, refill: Some(refill) })
    }

    /// Makes the image's own zygote, from a copy of the relative, or else from `blank`.
    pub fn into_zygote(self, store: &Store, blank: impl FnOnce() -> Result<Helper>) -> Result<Zygote> {
        let process = self.relative.map_or_else(blank, |relative| relative.process.copy())?;
        let ((loaded, refill), pass) = (self.image.unzip(), new_pass()?);
        let (staging, _) = process.ask(&(loaded.as_ref().map(Loaded::blueprint), pass), &[])?;
        refill.into_iter().try_for_each(|refill| refill.write(store, process.pid, staging))?;
        Ok(Zygote { process, loaded: loaded.map(Arc::new), staging, pass, ids: self.ids })
    }
}

impl Zygote {
    pub fn is_usable(&self) -> bool {
        self.process.is_alive() && self.loaded.as_ref().is_none_or(|loaded| loaded.is_current())
    }

    pub fn resident_bytes(&self) -> u64 {
        self.loaded.as_ref().map_or(0, |loaded| loaded.resident_bytes())
    }

    /// Returns the new init's pid and pidfd.
    pub fn spawn(&self, spawn: &Spawn, files: &[BorrowedFd]) -> Result<(i32, OwnedFd)> {
        self.process.fork(Some(spawn), files)
    }
}
