use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::WaitOptions;

use super::Channel;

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
