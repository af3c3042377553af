//! eventfd, timerfd and signalfd.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, bail};
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};
use serde::{Deserialize, Serialize};

use super::{Files, Kind};
use crate::proc::Fields;
use crate::{obstacle, sys};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Counter {
    count: u64,
    is_semaphore: bool,
}

impl Counter {
    pub fn capture(fd: &OwnedFd, info: &Fields) -> Result<Self> {
        let count = info.radix("eventfd-count", 16)?;
        let is_semaphore =
            info.text("eventfd-semaphore").map_or_else(|_| gives_one(fd, count), |mode| Ok(mode == "1"))?;
        Ok(Self { count, is_semaphore })
    }

    pub fn restore(&self) -> Result<OwnedFd> {
        let mode = if self.is_semaphore { EventfdFlags::SEMAPHORE } else { EventfdFlags::empty() };
        let fd = eventfd(0, mode | EventfdFlags::CLOEXEC)?;
        rustix::io::write(&fd, &self.count.to_ne_bytes())?;
        Ok(fd)
    }
}

/// Before Linux 6.5 only a read tells the mode: from a count above one, a semaphore gives just one. The count is put back.
fn gives_one(fd: &OwnedFd, count: u64) -> Result<bool> {
    let add = |amount: u64| rustix::io::write(fd, &amount.to_ne_bytes());
    let take = || {
        let mut bytes = [0; 8];
        rustix::io::read(fd, &mut bytes).map(|_| u64::from_ne_bytes(bytes))
    };
    let lent = 2u64.saturating_sub(count);
    add(lent)?;
    let is_semaphore = take()? == 1;
    match (is_semaphore, lent) {
        (true, 2) => _ = take()?,
        (true, _) => _ = add(1 - lent)?,
        (false, _) => _ = add(count)?,
    }
    Ok(is_semaphore)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timer {
    clock: i32,
    ticks: u64,
    interval: Duration,
    /// From now, or from the epoch where the flags make it absolute.
    value: Duration,
    flags: u32,
}

impl Timer {
    pub fn capture(fd: &OwnedFd, info: &Fields) -> Result<Self> {
        let clock = info.number("clockid")?;
        // This also counts the periods that passed unread, so the ticks are read after it.
        let setting = rustix::time::timerfd_gettime(fd)?;
        let ticks = Fields::of_descriptor(fd)?.number("ticks")?;
        let (interval, mut value) = (setting.it_interval.try_into()?, Duration::try_from(setting.it_value)?);
        let mut flags = info.radix("settime flags", 8)? as u32;
        // Only a moment on the wall clock stays put. The other clocks stand still until the fork.
        if clock == libc::CLOCK_REALTIME && flags & TimerfdTimerFlags::ABSTIME.bits() != 0 && !value.is_zero() {
            value += std::time::UNIX_EPOCH.elapsed()?;
        } else {
            flags = 0;
        }
        if ![libc::CLOCK_REALTIME, libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME].contains(&clock) {
            bail!(obstacle::held("a timer that wakes the machine"));
        }
        Ok(Self { clock, ticks, interval, value, flags })
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_zero()
    }

    /// It stands still until it is armed.
    pub fn restore(&self) -> Result<OwnedFd> {
        let clock = match self.clock {
            libc::CLOCK_REALTIME => TimerfdClockId::Realtime,
            libc::CLOCK_BOOTTIME => TimerfdClockId::Boottime,
            _ => TimerfdClockId::Monotonic,
        };
        Ok(rustix::time::timerfd_create(clock, TimerfdFlags::CLOEXEC)?)
    }

    pub fn arm(&self, fd: &OwnedFd) -> Result<()> {
        let setting = Itimerspec { it_interval: self.interval.try_into()?, it_value: self.value.try_into()? };
        rustix::time::timerfd_settime(fd, TimerfdTimerFlags::from_bits_retain(self.flags), &setting)?;
        if self.ticks != 0 {
            sys::ioctl(fd, sys::SET_TIMER_TICKS, self.ticks)?;
        }
        Ok(())
    }
}

impl Files {
    /// Each with its place among the descriptions.
    pub fn timers(&self) -> impl Iterator<Item = (usize, &Timer)> {
        self.descriptions.iter().enumerate().filter_map(|(index, description)| match &description.kind {
            Kind::Timer(timer) => Some((index, timer)),
            _ => None,
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Signals(u64);

impl Signals {
    pub fn capture(info: &Fields) -> Result<Self> {
        info.radix("sigmask", 16).map(Self)
    }

    pub fn restore(&self) -> Result<OwnedFd> {
        Ok(sys::signalfd(self.0)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_read_tells_the_mode_and_the_count_is_put_back() {
        for is_semaphore in [false, true] {
            for count in [0, 1, 2, 3, u64::MAX - 1] {
                let fd = Counter { count, is_semaphore }.restore().unwrap();
                assert_eq!(gives_one(&fd, count).unwrap(), is_semaphore);
                let info = Fields::of_descriptor(&fd).unwrap();
                assert_eq!(info.radix("eventfd-count", 16).unwrap(), count);
            }
        }
    }
}
