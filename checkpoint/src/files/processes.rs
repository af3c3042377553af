//! Open files that refer to a process: pidfds, and files that signal an owner when they are ready.

use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::proc::{self, Fields};
use crate::{obstacle, sys};

/// None for a process that has been reaped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Handle(Option<i32>);

impl Handle {
    pub fn capture(info: &Fields, flags: OFlags) -> Result<Self> {
        // Threads other than the first don't exist yet when files are opened again.
        ensure!(!flags.contains(OFlags::EXCL), obstacle::held("a pidfd for a thread"));
        Ok(Self(Some(info.number("NSpid")?).filter(|pid| *pid > 0)))
    }

    pub fn restore(&self) -> Result<OwnedFd> {
        self.0.map_or_else(|| Ok(sys::pidfd_of_the_dead()?), super::process_handle)
    }
}

/// Who is sent `SIGIO`, or another signal of the program's choice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipient {
    /// `F_OWNER_PID` or `F_OWNER_PGRP`.
    kind: i32,
    id: i32,
    signal: i32,
}

impl Recipient {
    pub fn capture(fd: &OwnedFd) -> Result<Option<Self>> {
        const THREAD: i32 = 0;
        let ([kind, host_id], signal) = sys::signal_recipient(fd)?;
        if host_id == 0 {
            return Ok(None);
        }
        let status = proc::status(host_id)
            .map_err(|_| obstacle::held("a file that signals a process group without its leader"))?;
        let is_of_a_leader = kind != THREAD || status.number::<i32>("Tgid")? == host_id;
        ensure!(is_of_a_leader, obstacle::held("a file that signals one thread"));
        Ok(Some(Self { kind, id: status.number("NSpid")?, signal }))
    }

    /// After the queues are refilled, which would signal it.
    pub fn restore(&self, fd: &OwnedFd) -> Result<()> {
        Ok(sys::set_signal_recipient(fd, [self.kind, self.id], self.signal)?)
    }
}
