//! File leases, with those that another open has begun to break.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail};
use coppice_trace::disk::path_to;
use libc::{F_RDLCK, F_UNLCK, F_WRLCK};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::impersonation::as_user;
use crate::proc::Fields;
use crate::script::Call;
use crate::{obstacle, sys};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lease {
    /// As `F_GETLEASE` gives it: for one that is breaking, what it is to become.
    kind: i32,
    is_breaking: bool,
}

impl Lease {
    pub fn capture(info: &Fields) -> Result<Option<Self>> {
        let mut lines = info.all("lock").map(|line| Vec::from_iter(line.split_ascii_whitespace().skip(1).take(3)));
        let (state, kind) = match lines.find(|words| matches!(words.first(), Some(&("LEASE" | "DELEG")))).as_deref() {
            None => return Ok(None),
            Some(&["LEASE", state, kind]) => (state, kind),
            Some(_) => bail!(obstacle::held("a delegation")),
        };
        let kind = [("READ", F_RDLCK), ("WRITE", F_WRLCK)].iter().find(|it| it.0 == kind).map_or(F_UNLCK, |it| it.1);
        Ok(Some(Self { kind, is_breaking: state == "BREAKING" }))
    }

    /// Whether no other description of its file may exist as it is taken.
    pub fn is_exclusive(self, flags: OFlags) -> bool {
        self.kind == F_WRLCK || self.is_breaking && (self.kind == F_RDLCK || flags & OFlags::RWMODE != OFlags::RDONLY)
    }

    /// Takes the lease again, once nothing more is to be opened. The file is left with no owner to signal.
    pub fn take(self, fd: &OwnedFd, flags: OFlags) -> Result<()> {
        let (kind, stat) = (if self.is_exclusive(flags) { F_WRLCK } else { F_RDLCK }, rustix::fs::fstat(fd)?);
        as_user(Some((stat.st_uid, stat.st_gid)), || sys::set_lease(fd, kind).context("taking a lease"))?;
        Ok(sys::set_signal_recipient(fd, [0, 0], 0)?)
    }

    /// Starts the break of a lease that was breaking. Call this once every lease is taken, and before the file has its
    /// owner, who has had the signal already.
    pub fn begin_break(self, fd: &OwnedFd) -> Result<()> {
        let access = if self.kind == F_RDLCK { OFlags::RDONLY } else { OFlags::WRONLY };
        if self.is_breaking && super::open(path_to(fd), access).is_ok() {
            bail!("an open didn't break a lease");
        }
        Ok(())
    }

    /// The call by which a process asks for the lease itself.
    /// A signal names the descriptor through which the lease was last asked for.
    pub fn claim(self, number: i32) -> Option<Call> {
        let call = Call::new(libc::SYS_fcntl, [number as u64, libc::F_SETLEASE as u64, self.kind as u64]);
        (!self.is_breaking).then_some(call)
    }
}
