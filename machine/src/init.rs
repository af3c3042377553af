//! The daemon's hold on a sandbox's init. Dropping it ends the sandbox.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coppice_sandbox::Overlay;
use coppice_trace::LogFailure;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, pidfd_send_signal};

use crate::cleaner::Cleaner;
use crate::helper::{Channel, FileJob, FileReport, FromInit, LoneCommand, ToInit};
use crate::wakeup::{Wakeup, is_readable};

/// How long init may take to tell of an exit that has happened.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a child that works for the daemon is told to go on, in case a program has stopped it.
const NUDGE_INTERVAL: Duration = Duration::from_millis(100);

/// Lets any thread have init start a process or send a signal. Only the machine's owner reads init's channel.
#[derive(Clone)]
pub struct InitHandle {
    /// As the host numbers it.
    pub pid: i32,
    channel: Arc<Channel>,
    /// A message takes several writes.
    sending: Arc<Mutex<()>>,
}

impl InitHandle {
    pub(crate) fn send(&self, message: &impl serde::Serialize, files: &[BorrowedFd]) -> Result<()> {
        let _sending = self.sending.lock();
        self.channel.send(message, files).context("the sandbox has ended")
    }

    pub(crate) fn signal(&self, pids: Vec<i32>, signal: i32) -> Result<()> {
        self.send(&ToInit::Signal { pids, signal }, &[])
    }

    /// Returns the child's pid, and a socket through which its status comes as one byte.
    pub(crate) fn start(&self, message: &ToInit, files: &[BorrowedFd]) -> Result<(i32, OwnedFd)> {
        let (report, theirs) = Channel::pair()?;
        self.send(message, &[files, &[theirs.as_fd()]].concat())?;
        drop(theirs);
        let (started, _) = report.receive::<String>()?.context("the sandbox has ended")?;
        Ok((serde_json::from_str::<Result<i32, coppice_runtime::Error>>(&started)??, report.into()))
    }

    /// Has a child do a job, and returns once that has gone, so that no capture finds it. It is killed if `hung_up` is set.
    pub fn do_file_job(
        &self,
        place: LoneCommand,
        job: &FileJob,
        given: Option<BorrowedFd>,
        hung_up: &Wakeup,
    ) -> Result<(FileReport, Option<OwnedFd>)> {
        let (channel, theirs) = Channel::pair()?;
        let (pid, exit) = self.start(&ToInit::ServeFiles(place), &[theirs.as_fd()])?;
        drop(theirs);
        let job = serde_json::to_string(job)?;
        std::thread::scope(|scope| {
            let talk = std::thread::Builder::new().spawn_scoped(scope, || {
                channel.send(&job, given.as_slice()).and_then(|()| channel.receive::<String>())
            })?;
            let timeout = NUDGE_INTERVAL.try_into()?;
            while poll(&mut [PollFd::new(&exit, PollFlags::IN)], Some(&timeout)) != Ok(1) {
                self.signal(vec![pid], if hung_up.is_set() { libc::SIGKILL } else { libc::SIGCONT })?;
            }
            let answer = talk.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            let (report, mut files) = answer.ok().flatten().context("the process that does it was killed")?;
            Ok((serde_json::from_str(&report)?, files.pop()))
        })
    }
}

pub struct Init {
    /// As the host numbers it.
    pub pid: i32,
    /// The sandbox's overlays that have the host's files under them.
    pub overlays: Vec<Overlay>,
    process: Arc<OwnedFd>,
    pub handle: InitHandle,
    shell_exit: Mutex<Option<i32>>,
    folder: PathBuf,
    cleaner: Cleaner,
}

impl Init {
    pub fn new((pid, process): (i32, OwnedFd), channel: Channel, folder: PathBuf, cleaner: Cleaner) -> Self {
        let (overlays, shell_exit) = Default::default();
        let handle = InitHandle { pid, channel: Arc::new(channel), sending: Arc::default() };
        Self { pid, overlays, process: Arc::new(process), handle, shell_exit, folder, cleaner }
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
        self.handle.channel.as_fd()
    }

    pub fn send(&self, message: &impl serde::Serialize, files: &[BorrowedFd]) -> Result<()> {
        self.handle.send(message, files)
    }

    /// Init's next message. `None` if that tells of the shell's exit, which is kept for [`Init::take_shell_exit`].
    fn receive(&self) -> Result<Option<(FromInit, Vec<OwnedFd>)>> {
        match self.handle.channel.receive()?.context("the sandbox was killed from outside")? {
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
        while is_readable(self.news()) {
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

    /// Sends a request that init answers with a pid, such as that of the child which it has started.
    pub fn ask_for_pid(&self, request: &ToInit, files: &[BorrowedFd]) -> Result<i32> {
        self.send(request, files)?;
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
