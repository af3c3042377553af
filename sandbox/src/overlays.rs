//! Has a sandbox look at the host's files afresh.
//!
//! Overlayfs takes its lower layers for constant, and remembers what each name led to, or that it led nowhere. After
//! the host has replaced some files, a sandbox would see the old ones that it had looked up among the new ones.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, StatVfsMountFlags};
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fsconfig_set_flag, fspick};

/// A handle on an overlay that has the host under it. It keeps the overlay mounted.
pub struct Overlay {
    context: OwnedFd,
    pub is_read_only: bool,
}

impl Overlay {
    /// Only a process that may mount can get a handle, but it can pass that on.
    pub(crate) fn at(mount: &Path) -> Result<Self> {
        let context = fspick(CWD, mount, FsPickFlags::FSPICK_CLOEXEC).context("getting hold of an overlay")?;
        Ok(Self::new(context, rustix::fs::statvfs(mount)?.f_flag.contains(StatVfsMountFlags::RDONLY)))
    }

    pub fn new(context: OwnedFd, is_read_only: bool) -> Self {
        Self { context, is_read_only }
    }

    /// Forgets each name that no process is using. The kernel does so whenever a filesystem is configured anew.
    pub fn forget_names(&self) -> Result<()> {
        if self.is_read_only {
            fsconfig_set_flag(&self.context, "ro")?;
        }
        fsconfig_reconfigure(&self.context).context("having an overlay look at the host afresh")
    }
}

impl AsFd for Overlay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.context.as_fd()
    }
}
