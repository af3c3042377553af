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

    /// Each pid that has ended, with its status as a shell would report it.
    pub fn reap(&self) -> impl Iterator<Item = (i32, i32)> {
        while let Ok(Some(_)) = self.0.read_signal() {}
        std::iter::from_fn(|| rustix::process::wait(WaitOptions::NOHANG).ok()?).map(|(pid, status)| {
            let by_signal = status.terminating_signal().map(|signal| 128 + signal);
            (pid.as_raw_pid(), status.exit_status().or(by_signal).unwrap_or(0))
        })
    }

    pub fn reap_until_readable(&self, channel: &Channel) -> Result<()> {
        loop {
            let is_readable = self.await_news(channel, &[], None)?;
            self.reap().for_each(drop);
            if is_readable {
                return Ok(());
            }
        }
    }

    /// Waits for the end of a child, a message, one of `others` or the deadline. Returns whether the channel is readable.
    pub fn await_news(
        &self,
        channel: &Channel,
        others: &[std::os::fd::BorrowedFd],
        deadline: Option<std::time::Instant>,
    ) -> Result<bool> {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(std::time::Instant::now()));
        let timeout = left.map(TryInto::try_into).transpose()?;
        let mut polled = vec![PollFd::new(channel, PollFlags::IN), PollFd::new(&self.0, PollFlags::IN)];
        polled.extend(others.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        rustix::io::retry_on_intr(|| poll(&mut polled, timeout.as_ref()))?;
        Ok(!polled[0].revents().is_empty())
    }
}
