//! `flock`, POSIX and open-file-description locks.

use std::os::fd::RawFd;
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::obstacle;
use crate::proc::{self, Fields};
use crate::script::{Call, Script};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lock {
    kind: Kind,
    is_exclusive: bool,
    start: u64,
    /// Zero reaches to the end of the file, however far that grows.
    length: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Kind {
    WholeFile,
    Process,
    Description,
}

pub fn capture(info: &Fields) -> Result<Vec<Lock>> {
    let parse = |line: &str| {
        let [_, kind, _, access, _, _, start, end] = line.split_ascii_whitespace().collect::<Vec<_>>()[..] else {
            bail!("unexpected lock: {line}");
        };
        let kind = match kind {
            "FLOCK" => Kind::WholeFile,
            "POSIX" => Kind::Process,
            "OFDLCK" => Kind::Description,
            _ => bail!(obstacle::held(format!("a lock of the kind {kind}"))),
        };
        let start = proc::parse(start)?;
        let length = if end == "EOF" { 0 } else { proc::parse::<u64>(end)? - start + 1 };
        Ok(Lock { kind, is_exclusive: access == "WRITE", start, length })
    };
    info.all("lock").filter(|line| !line.contains(" LEASE ")).map(parse).collect()
}

/// A process's POSIX locks on a file, each with the descriptor through which it was taken.
pub fn of_process_on(pid: i32, path: &Path) -> Result<Vec<(RawFd, Lock)>> {
    let mut locks = Vec::new();
    for number in proc::numbers_in(&format!("/proc/{pid}/fd"))? {
        let info = Fields::read(&format!("/proc/{pid}/fdinfo/{number}"))?;
        // It may be open under another name, and taking a lock that is held changes nothing.
        let has_other_names =
            || rustix::fs::stat(format!("/proc/{pid}/fd/{number}")).is_ok_and(|its| its.st_nlink != 1);
        if std::fs::read_link(format!("/proc/{pid}/fd/{number}"))? == path || has_other_names() {
            let own = capture(&info)?.into_iter().filter(|lock| matches!(lock.kind, Kind::Process));
            locks.extend(own.map(|lock| (number, lock)));
        }
    }
    Ok(locks)
}

impl Lock {
    pub fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    /// The call that takes the lock again.
    /// The process must close no other descriptor of the file afterwards: that would drop its POSIX locks.
    pub fn restore(&self, number: i32, script: &mut Script) -> Call {
        let command = match self.kind {
            Kind::WholeFile => {
                let operation = if self.is_exclusive { libc::LOCK_EX } else { libc::LOCK_SH };
                return Call::new(libc::SYS_flock, [number as u64, (operation | libc::LOCK_NB) as u64]);
            }
            Kind::Process => libc::F_SETLK,
            Kind::Description => libc::F_OFD_SETLK,
        };
        let access = if self.is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK };
        let flock = script.value([access as u64, self.start, self.length, 0]);
        Call::new(libc::SYS_fcntl, [number as u64, command as u64, flock])
    }
}
