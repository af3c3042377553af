//! The user namespace in which an ordinary user is an image's, such as root, and their subordinate ids are its other users.
//!
//! A restore needs capabilities over the sandbox's other namespaces, so those must be made from inside this one. No
//! thread of the daemon can enter it, and a process of its own makes them.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use coppice_trace::{IdMap, IdRange, Subordinates};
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

/// The daemon's namespace has these ids already, so this takes no set-uid program.
fn enter_range(range: IdRange) -> Result<()> {
    privileges::enter_mapped_by(|pid| {
        for (name, Subordinates { own, first, count }) in [("uid_map", range.uids), ("gid_map", range.gids)] {
            std::fs::write(format!("/proc/{pid}/{name}"), format!("0 {own} 1\n1 {first} {count}\n"))
                .with_context(|| format!("writing its {name}"))?;
        }
        Ok(())
    })
}

impl UserNamespace {
    /// Unless the ids are the same as this process has, it makes their namespace, and must have one thread.
    pub fn settle(ids: IdMap) -> Result<Self> {
        let entered = match ids {
            IdMap::Same => Ok(()),
            IdMap::Sole(user) => privileges::enter_user_namespace(user),
            IdMap::Range(range) => enter_range(range),
        };
        entered.context("making a user namespace for the image's users")?;
        Ok(Self { users: std::fs::File::open("/proc/self/ns/user")?.into(), own: move_on()? })
    }

    /// Makes a new set of mount, network, IPC and UTS namespaces, for a [`crate::PreparedNamespaces`].
    pub fn namespaces(&self) -> Result<Vec<OwnedFd>> {
        let made = move_on();
        mounts::join(&self.own).and(made)
    }
}
