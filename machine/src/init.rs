//! The daemon's hold on a sandbox's init. Dropping it ends the sandbox.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coppice_sandbox::Overlay;
use coppice_trace::LogFailure;
use parking_lot::Mutex;
use rustix::process::{Signal, pidfd_send_signal};

use crate::cleaner::Cleaner;
use crate::helper::{Channel, FromInit, ToInit};
use crate::wakeup::is_readable;

pub struct Init {
    /// As the host numbers it.
    pub pid: i32,
    /// Those that have the host under them.
    pub overlays: Vec<Overlay>,
    process: Arc<OwnedFd>,
    channel: Channel,
    shell_exit: Mutex<Option<i32>>,
    folder: PathBuf,
    cleaner: Cleaner,
}

impl Init {
    pub fn new((pid, process): (i32, OwnedFd), channel: Channel, folder: PathBuf, cleaner: Cleaner) -> Self {
        let (overlays, shell_exit) = Default::default();
        Self { pid, overlays, process: Arc::new(process), channel, shell_exit, folder, cleaner }
    }

    /// From now on, each name that no process holds leads to what the host has at present.
    pub fn look_at_the_host_afresh(&self) -> Result<()> {
        self.overlays.iter().try_for_each(Overlay::forget_names)
    }

    /// Its pidfd.
    pub fn process(&self) -> Arc<OwnedFd> {
        self.process.clone()
    }

    pub fn is_alive(&self) -> bool {
        !is_readable(&self.process)
    }

    /// Readable when init has news.
    pub fn news(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    pub fn send(&self, message: &impl serde::Serialize, files: &[BorrowedFd]) -> Result<()> {
        self.channel.send(message, files).context("the sandbox has ended")
    }

    /// `None` for news that has been put by.
    fn receive(&self) -> Result<Option<(FromInit, Vec<OwnedFd>)>> {
        match self.channel.receive()?.context("the sandbox was killed from outside")? {
            (FromInit::Failed(cause), _) => bail!(cause),
            (FromInit::ShellExited(status), _) => *self.shell_exit.lock() = Some(status),
            reply => return Ok(Some(reply)),
        }
        Ok(None)
    }

    pub fn next_reply(&self) -> Result<(FromInit, Vec<OwnedFd>)> {
        loop {
            if let Some(reply) = self.receive()? {
                return Ok(reply);
            }
        }
    }

    pub fn take_shell_exit(&self) -> Result<Option<i32>> {
        while is_readable(&self.channel) {
            self.receive()?;
        }
        Ok(self.shell_exit.lock().take())
    }

    /// On the sandbox's loopback.
    pub fn listen(&self, address: std::net::SocketAddr) -> Result<std::net::TcpListener> {
        self.send(&ToInit::Listen(address), &[])?;
        let (FromInit::Listening, mut files) = self.next_reply()? else { bail!("the sandbox spoke out of turn") };
        Ok(files.pop().context("the daemon has run out of descriptors")?.into())
    }

    pub fn ask_for_pid(&self, question: &ToInit, files: &[BorrowedFd]) -> Result<i32> {
        self.send(question, files)?;
        let (FromInit::Pid(pid), _) = self.next_reply()? else { bail!("the sandbox spoke out of turn") };
        Ok(pid)
    }
}

impl Drop for Init {
    fn drop(&mut self) {
        // Or this thread might be the last to hold them, and wait for them to be taken down.
        self.overlays.clear();
        pidfd_send_signal(&self.process, Signal::KILL).or_debug("kill a sandbox");
        self.cleaner.remove(std::mem::take(&mut self.folder), Some(self.process.clone()));
    }
}
