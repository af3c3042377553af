//! The one way in which a thread wakes or interrupts another.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Wake;
use std::time::Duration;

use coppice_trace::LogFailure;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

/// A flag that one thread sets, and that another can test or wait for with `poll`.
#[derive(Default)]
pub struct Wakeup(Mutex<State>);

#[derive(Default)]
struct State {
    is_set: bool,
    /// Made on first use, since most flags are never polled. It is readable exactly while the flag is set.
    fd: Option<Arc<OwnedFd>>,
}

impl Wakeup {
    pub fn set(&self) {
        let mut state = self.0.lock();
        if !std::mem::replace(&mut state.is_set, true)
            && let Some(fd) = &state.fd
        {
            rustix::io::write(fd, &1u64.to_ne_bytes()).or_warn("wake a thread");
        }
    }

    pub fn clear(&self) {
        let mut state = self.0.lock();
        if std::mem::take(&mut state.is_set)
            && let Some(fd) = &state.fd
        {
            rustix::io::read(fd, &mut [0; 8]).or_warn("clear a wakeup");
        }
    }

    pub fn is_set(&self) -> bool {
        self.0.lock().is_set
    }

    /// A descriptor that is readable while the flag is set.
    pub fn fd(&self) -> std::io::Result<Arc<OwnedFd>> {
        let mut state = self.0.lock();
        if let Some(fd) = &state.fd {
            return Ok(fd.clone());
        }
        let fd = eventfd(state.is_set.into(), EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(state.fd.insert(fd.into()).clone())
    }

    /// Waits until the flag is set, one of `others` is ready, or the timeout has passed. It may return early.
    pub fn wait(&self, others: &[PollFd], timeout: Option<Duration>) -> std::io::Result<()> {
        let fd = self.fd()?;
        let mut all = Vec::from_iter(others.iter().cloned().chain([PollFd::new(&fd, PollFlags::IN)]));
        match poll(&mut all, timeout.and_then(|time| time.try_into().ok()).as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.set();
    }
}

pub fn is_readable(fd: impl AsFd) -> bool {
    is_readable_within(fd, Duration::ZERO)
}

/// Waits up to `timeout` for a descriptor to be readable or hung up. A signal ends the wait early.
pub fn is_readable_within(fd: impl AsFd, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.try_into().ok().as_ref()) == Ok(1)
}

/// Waits until the process behind a pidfd has ended.
pub fn await_exit(process: &OwnedFd) {
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(process, PollFlags::IN)], None))
        .or_warn("wait for a process to end");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_descriptor_is_readable_exactly_while_it_is_set() {
        let wakeup = Wakeup::default();
        wakeup.set();
        let (first, second) = (wakeup.fd().unwrap(), wakeup.fd().unwrap());
        assert!(is_readable(&first) && is_readable(&second));
        wakeup.set();
        wakeup.clear();
        assert!(!wakeup.is_set() && !is_readable(&first));
        wakeup.set();
        assert!(wakeup.is_set() && is_readable(&first));
    }
}
