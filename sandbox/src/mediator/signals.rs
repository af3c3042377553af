//! The mediator's part in keeping signals from failing its calls with `EINTR`.
//!
//! A handler without `SA_RESTART` would do that, so it has to be installed through a signal stub, which sets the flag.
//! The stub then asks, of each call that the kernel is about to restart, whether the handler should have ended it.

use std::os::fd::OwnedFd;

use anyhow::Result;
use coppice_trace::disk;
use libc::*;
use rustix::fs::{FileType, OFlags};

use super::{Caller, Reason, Reply};
use crate::arch;

const SYS_FUTEX_WAITV: c_long = 449;
const SYS_FUTEX_WAIT: c_long = 455;
/// Calls that wait on the descriptor that is their first argument, unless a signal comes.
const INTERRUPTIBLE_TRANSFERS: [c_long; 12] = [
    SYS_read,
    SYS_readv,
    SYS_pread64,
    SYS_preadv,
    SYS_preadv2,
    SYS_write,
    SYS_writev,
    SYS_pwritev2,
    SYS_vmsplice,
    SYS_accept,
    SYS_accept4,
    SYS_connect,
];

/// Answers an `rt_sigaction` that no stub made.
pub fn answer_action(caller: &Caller) -> Result<Reply> {
    let (is_setting, status) = (caller.call.data.args[1] != 0, caller.status()?);
    // A process with no handler has none to unwrap.
    if !is_setting && !status.has_handlers {
        return Ok(Reply::GoOn);
    }
    // A program that sets one action sets more, so it gets a stub even if this one needs none.
    let is_fresh = status.threads == 1 && !status.has_handlers;
    Ok(Reply::Refer(Reason::SettingAction(is_fresh.then(|| caller.folder()).transpose()?)))
}

/// Whether this is a call that waits for something that a signal may cut short, as signal(7) has them.
///
/// The call may not have begun, which a stub can't tell. So this goes by its arguments, and a call that never waits
/// is never failed.
pub fn is_interruptible(caller: &Caller) -> Result<bool> {
    let arguments = caller.call.data.args;
    let lacks = |index: usize, flag: c_int| arguments[index] as c_int & flag == 0;
    let may_block = |index: usize| may_block(&caller.borrow(arguments[index] as c_int)?);
    let is_fifo = || anyhow::Ok(disk::file_type(&rustix::fs::fstat(caller.subject()?)?) == FileType::Fifo);
    match caller.number() {
        libc::SYS_wait4 => Ok(lacks(2, WNOHANG)),
        libc::SYS_waitid => Ok(lacks(3, WNOHANG)),
        libc::SYS_flock => Ok(lacks(1, LOCK_NB | LOCK_UN)),
        libc::SYS_fcntl => Ok([F_SETLKW, F_OFD_SETLKW].contains(&(arguments[1] as c_int))),
        libc::SYS_futex => Ok([FUTEX_WAIT, FUTEX_WAIT_BITSET].contains(&(arguments[1] as c_int & FUTEX_CMD_MASK))),
        SYS_FUTEX_WAIT | SYS_FUTEX_WAITV | libc::SYS_mq_timedsend | libc::SYS_mq_timedreceive => Ok(true),
        libc::SYS_ioctl => Ok(rustix::termios::isatty(caller.borrow(arguments[0] as c_int)?)),
        arch::SYS_open | libc::SYS_openat | libc::SYS_openat2 | arch::SYS_creat => {
            Ok(caller.open_flags()? & O_NONBLOCK == 0 && is_fifo()?)
        }
        libc::SYS_sendmsg | libc::SYS_recvmsg => Ok(lacks(2, MSG_DONTWAIT) && may_block(0)?),
        libc::SYS_sendto | libc::SYS_recvfrom | libc::SYS_sendmmsg | libc::SYS_recvmmsg => {
            Ok(lacks(3, MSG_DONTWAIT) && may_block(0)?)
        }
        arch::SYS_sendfile | libc::SYS_tee => Ok(may_block(0)? || may_block(1)?),
        libc::SYS_splice => Ok(may_block(0)? || may_block(2)?),
        number => Ok(INTERRUPTIBLE_TRANSFERS.contains(&number) && may_block(0)?),
    }
}

fn may_block(file: &OwnedFd) -> Result<bool> {
    const ANON_INODE_FS_MAGIC: i64 = 0x0904_1934;
    let is_blocking = !rustix::fs::fcntl_getfl(file)?.contains(OFlags::NONBLOCK);
    Ok(match disk::file_type(&rustix::fs::fstat(file)?) {
        FileType::Fifo | FileType::Socket => is_blocking,
        // A terminal interrupts a background job's call with a signal of its own, blocking or not.
        FileType::CharacterDevice => rustix::termios::isatty(file),
        // An eventfd, timerfd, signalfd or inotify instance.
        _ => is_blocking && rustix::fs::fstatfs(file)?.f_type == ANON_INODE_FS_MAGIC,
    })
}
