//! The user namespace in which an ordinary user is an image's, such as root.
//!
//! A restore needs capabilities over the sandbox's other namespaces, so those must be made from inside this one. No
//! thread of the daemon can enter it, and a process of its own makes them.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use coppice_trace::Owner;
use rustix::thread::UnshareFlags;

use crate::{mounts, namespaces, privileges, sys};

pub struct UserNamespace {
    pub users: OwnedFd,
    /// It returns to these, so that it keeps no sandbox's alive.
    own: Vec<OwnedFd>,
}

fn move_on() -> Result<Vec<OwnedFd>> {
    sys::unshare(UnshareFlags::NEWNS | namespaces::OTHER_NAMESPACES).context("making namespaces")?;
    namespaces::current_namespaces()
}

impl UserNamespace {
    /// With a user, this process makes the namespace, and must have one thread. Otherwise it is in one already.
    pub fn settle(user: Option<Owner>) -> Result<Self> {
        user.into_iter()
            .try_for_each(privileges::enter_user_namespace)
            .context("making a user namespace for the image's user")?;
        Ok(Self { users: std::fs::File::open("/proc/self/ns/user")?.into(), own: move_on()? })
    }

    /// For a [`crate::PreparedNamespaces`].
    pub fn namespaces(&self) -> Result<Vec<OwnedFd>> {
        let made = move_on();
        mounts::join(&self.own).and(made)
    }
}
