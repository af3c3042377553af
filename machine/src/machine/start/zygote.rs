//! The daemon's hold on a process that keeps one image's memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use coppice_checkpoint::{Loaded, Relative};
use coppice_trace::{Id, LogFailure, Owner, Store};
use parking_lot::Mutex;
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

use crate::helper::{Channel, HELPER_ARGUMENT, Spawn};
use crate::wakeup::is_readable;

/// A zygote that has no image yet. Dropping it ends the process.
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
    pub loaded: Option<Arc<Loaded>>,
    pub staging: u64,
    pub pass: u64,
    sole_user: Option<Owner>,
}

impl Zygote {
    /// It is a copy of whichever of `others` has most of its pages, or else `blank`.
    pub fn start(
        store: &Store,
        image: Option<Id>,
        is_the_hosts: &dyn Fn(&Path) -> bool,
        others: &[Arc<Self>],
        sole_user: Option<Owner>,
        blank: impl FnOnce() -> Result<Helper>,
    ) -> Result<Self> {
        let (zygotes, relatives): (Vec<_>, Vec<_>) = others
            .iter()
            .filter(|other| other.sole_user == sole_user && other.process.is_alive())
            .filter_map(|other| Some((other, Relative { loaded: other.loaded.as_ref()?, staging: other.staging })))
            .unzip();
        let (loaded, refill) = image.map(|id| Loaded::load(store, id, &relatives, is_the_hosts)).transpose()?.unzip();
        loaded.iter().zip(sole_user).try_for_each(|(loaded, user)| loaded.blueprint().image().check_sole_user(user))?;
        let process = match refill.as_ref().and_then(|refill| refill.relative) {
            Some(index) => zygotes[index].process.copy()?,
            None => blank()?,
        };
        let pass = u64::from_ne_bytes(super::random()?);
        let (staging, _) = process.ask(&(loaded.as_ref().map(Loaded::blueprint), pass), &[])?;
        refill.into_iter().try_for_each(|refill| refill.write(store, process.pid, staging))?;
        Ok(Self { process, loaded: loaded.map(Arc::new), staging, pass, sole_user })
    }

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
