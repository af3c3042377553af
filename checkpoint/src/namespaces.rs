use std::os::fd::OwnedFd;

use anyhow::Result;

use crate::files::{Diagnostics, EmptyMessages};
use crate::ipc::Listings;

/// Ways to look into a sandbox's namespaces from outside.
pub struct Namespaces {
    pub(crate) root: OwnedFd,
    pub(crate) sockets: Diagnostics,
    pub(crate) empty_messages: EmptyMessages,
    pub(crate) ipc: Listings,
}

impl Namespaces {
    /// Opens all but the root, which the returned function takes.
    /// Call this on a thread that is in the sandbox's network and IPC namespaces.
    pub fn probes() -> Result<impl FnOnce(OwnedFd) -> Self + Send + use<>> {
        let (sockets, ipc) = (Diagnostics::open()?, Listings::open());
        Ok(move |root| Self { root, sockets, empty_messages: EmptyMessages::default(), ipc })
    }
}
