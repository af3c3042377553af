//! Calls that can be answered only while their caller or the whole sandbox is stopped, which is for someone else to do.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::{HeldFolders, Reply, StaleMaps};

pub enum Reason {
    /// A seccomp or Landlock call, which must be noted and so made on the thread's behalf.
    Confining,
    Renaming(HeldFolders),
    /// An `rt_sigaction` that must go through a signal stub. With it comes the process's folder under `/proc`, if that
    /// has one thread and no handler, and is setting an action.
    SettingAction(Option<OwnedFd>),
    /// An `mmap` through a descriptor that may be from before its file was copied up.
    Mapping,
    /// A call that is about to change a file that may be mapped.
    Changing(StaleMaps),
    /// A call that sets something of which a step has to know. With it come the caller's process, as the host numbers
    /// it, and the inode of the socket or queue that it is about.
    Noting {
        process: i32,
        inode: Option<u64>,
    },
}

/// A call that waits. Dropping it fails the call.
pub struct Referred {
    pub(super) listener: Arc<OwnedFd>,
    pub(super) call: libc::seccomp_notif,
}

impl Referred {
    pub fn thread(&self) -> i32 {
        self.call.pid as i32
    }

    /// Where the call returns to.
    pub fn site(&self) -> u64 {
        self.call.data.instruction_pointer
    }

    pub fn number(&self) -> i64 {
        self.call.data.nr.into()
    }

    pub fn fail(self, errno: Errno) {
        super::reply(&self.listener, &self.call, Reply::Done(Err(errno)));
    }

    pub fn arguments(&self) -> [u64; 6] {
        self.call.data.args
    }

    pub fn restart(self) {
        const ERESTARTNOINTR: i32 = 513;
        self.fail(Errno::from_raw_os_error(ERESTARTNOINTR));
    }

    pub fn go_on(self) {
        super::reply(&self.listener, &self.call, Reply::GoOn);
    }
}

impl Drop for Referred {
    fn drop(&mut self) {
        // The kernel ignores a second answer.
        super::reply(&self.listener, &self.call, Reply::Done(Err(Errno::NOMEM)));
    }
}
