//! Pid 1 of a running sandbox. It reaps orphans and starts shells. When the daemon goes, it goes, and the sandbox
//! with it.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use coppice_sandbox::Policy;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, WaitOptions};

use super::holder::describe;
use super::{Channel, FromInit, ToInit};
use crate::sys;

/// The daemon's own limit is as high as can be, which slows programs that close every possible descriptor.
const OPEN_FILES: u64 = 65_536;

pub fn serve(channel: &Channel, policy: &Policy, mut shell: Option<i32>) -> Result<()> {
    let children = Children::watch()?;
    loop {
        children.reap_until_readable(channel, |pid, status| match shell.take_if(|shell| *shell == pid) {
            Some(_) => channel.send(&FromInit::ShellExited(status), &[]),
            None => Ok(()),
        })?;
        match channel.receive()? {
            None => return Ok(()),
            Some((ToInit::StartShell, files)) => {
                let started = start_shell(policy, files);
                shell = started.as_ref().ok().copied();
                channel.send(
                    &started.map_or_else(|error| FromInit::Failed(describe(&error)), FromInit::ShellStarted),
                    &[],
                )?;
            }
            Some((ToInit::Signal { pids, signal }, _)) => pids.into_iter().for_each(|pid| sys::kill(pid, signal)),
            Some((ToInit::TellLastPid, _)) => {
                let pid = std::fs::read_to_string("/proc/sys/kernel/ns_last_pid")?.trim().parse()?;
                channel.send(&FromInit::LastPid(pid), &[])?;
            }
            Some((ToInit::Proceed, _)) => {}
        }
    }
}

fn start_shell(policy: &Policy, files: Vec<OwnedFd>) -> Result<i32> {
    let [input, output] = <[OwnedFd; 2]>::try_from(files).ok().context("a shell needs its input and output")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(policy.umask));
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit { current: maximum.map(|most| most.min(OPEN_FILES)), maximum },
    )?;
    let folders = policy.env.get("PATH").into_iter().flat_map(|path| std::env::split_paths(&**path));
    let bash =
        folders.filter(|folder| folder.is_absolute()).map(|folder| folder.join("bash")).find(|bash| bash.is_file());
    let mut command = Command::new(bash.unwrap_or_else(|| "/bin/bash".into()));
    // Interactive, because only then does a failed expansion or an interrupt leave the shell alive.
    command.arg0("bash").args(["--norc", "--noprofile", "--noediting", "+H", "+o", "history", "-i"]);
    command.env_clear().envs(policy.env.iter().map(|(name, value)| (name, &**value))).current_dir(&policy.project);
    command.stdin(input).stdout(output).stderr(Stdio::null());
    Ok(sys::start_afresh(&mut command).spawn().context("starting bash")?.id() as i32)
}

/// Reaps this process's children as they end.
pub struct Children(SignalFd);

impl Children {
    pub fn watch() -> Result<Self> {
        let signals = SigSet::from(Signal::SIGCHLD);
        signals.thread_block()?;
        Ok(Self(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?))
    }

    /// `ended` is given each pid with its status as a shell would report it.
    pub fn reap_until_readable(&self, channel: &Channel, mut ended: impl FnMut(i32, i32) -> Result<()>) -> Result<()> {
        let mut is_readable = false;
        loop {
            while let Ok(Some(_)) = self.0.read_signal() {}
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                ended(
                    pid.as_raw_pid(),
                    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(0),
                )?;
            }
            if is_readable {
                return Ok(());
            }
            let mut polled = [PollFd::new(channel, PollFlags::IN), PollFd::new(&self.0, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
            is_readable = !polled[0].revents().is_empty();
        }
    }
}
