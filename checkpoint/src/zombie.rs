//! Describes a process that has ended and that its parent has yet to wait for.
//!
//! Many kernels hide the status of one that wasn't dumpable from all but root, and `/proc` then gives 0. Its parent is
//! always told, so that is asked first.

use anyhow::{Result, ensure};

use crate::family::ProcessIds;
use crate::freeze::{Member, Task};
use crate::image::{Life, Process};
use crate::inject::{Batch, Site};
use crate::obstacle;
use crate::proc::{self, Stat};
use crate::script::Call;

const DUMPED_CORE: i32 = 0x80;

/// The status as `wait` would report it, without collecting it. `None` if the parent can't wait for it yet.
pub fn ask_parent(site: &Site, parent: &mut [Task], child: i32) -> Result<Option<i32>> {
    let options = libc::WEXITED | libc::WNOWAIT | libc::WNOHANG | libc::__WALL;
    let mut batch = Batch::new(site);
    let info = batch
        .on_thread(0)
        .ask::<[i32; 32]>(|info| Call::new(libc::SYS_waitid, [libc::P_PID.into(), child as u64, info, options as u64]));
    batch.run(parent)?;
    let [_signal, _errno, code, _padding, _pid, _uid, status, ..] = batch.answer(info);
    Ok(match code {
        libc::CLD_EXITED => Some(status << 8),
        libc::CLD_KILLED => Some(status),
        libc::CLD_DUMPED => Some(status | DUMPED_CORE),
        _ => None,
    })
}

pub fn describe(member: &Member, parent: i32, told_to_parent: Option<i32>) -> Result<Process> {
    let (fields, stat) = (proc::status(member.host_pid)?, Stat::of_process(member.host_pid)?);
    // `wchan` is 1 for a zombie, and is hidden whenever the status is.
    let is_known = told_to_parent.is_some() || stat.field::<u64>(35)? != 0;
    ensure!(fields.text("State")?.starts_with('Z') && is_known, obstacle::passing("was ending"));
    let status = told_to_parent.map_or_else(|| stat.field(52), Ok)?;
    // Only another dump would set that flag again.
    ensure!(!libc::WCOREDUMP(status), obstacle::passing("had dumped core, and its parent had yet to wait for it"));
    let life = Life::Zombie { status };
    Ok(Process { kin: ProcessIds::capture(parent, &fields, &stat)?, name: member.name.clone(), life })
}
