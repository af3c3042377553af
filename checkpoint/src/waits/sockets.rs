//! Timeouts that were set on a socket. A call that is made again would get the whole of its timeout each time, and
//! with steps that come more often it would never end. So it first waits in `poll`, for what is left.

use std::time::Duration;

use anyhow::Result;
use rustix::net::sockopt::{self, Timeout};

use super::with_prelude;
use crate::arch::{FollowUp, calls};
use crate::files;
use crate::freeze::Task;
use crate::inject::Site;

/// Which of a socket's timeouts bounds a call on it.
pub fn direction(number: i64) -> Option<Timeout> {
    match number {
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_accept
        | libc::SYS_accept4 => Some(Timeout::Recv),
        libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendmmsg
        | calls::SYS_sendfile => Some(Timeout::Send),
        _ => None,
    }
}

/// The timeout of a call on the descriptor `fd`, if that is a socket which has one.
pub fn timeout(pid: i32, number: i64, fd: u64) -> Option<Duration> {
    let direction = direction(number)?;
    sockopt::socket_timeout(files::borrow(pid, fd as i32).ok()?, direction).ok()?
}

/// Makes a call that is about to be made again fail with `EAGAIN` once its socket's timeout has passed.
pub fn keep_deadline(task: &mut Task, pid: i32, site: &Site, number: i64) -> Result<()> {
    let fd = task.registers.arguments()[0];
    let left = task.asleep.and_then(|asleep| Some(timeout(pid, number, fd)?.saturating_sub(asleep)));
    let Some(Ok(milliseconds)) = left.map(|left| i32::try_from(left.as_nanos().div_ceil(1_000_000))) else {
        return Ok(());
    };
    let events = if direction(number) == Some(Timeout::Recv) { libc::POLLIN } else { libc::POLLOUT };
    with_prelude(task, site, FollowUp::WhenReady, |registers, prelude| {
        registers.poll(prelude, u64::from(fd as u32) | (events as u64) << 32, milliseconds as u64)
    })
}
