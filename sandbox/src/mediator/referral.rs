//! Calls that can be answered only while the whole sandbox is stopped, which is for someone else to do.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::io::Errno;

use super::{HeldFolders, Reply};

pub enum Matter {
    /// A seccomp or Landlock call, which must be noted and so made on the thread's behalf.
    Confining,
    Renaming(HeldFolders),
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

    pub fn restart(self) {
        const ERESTARTNOINTR: i32 = 513;
        super::reply(&self.listener, &self.call, Reply::Done(Err(Errno::from_raw_os_error(ERESTARTNOINTR))));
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
