//! Brings an image back: staged in a zygote, rebuilt by a new init, and parked until the tracer lets it go.

mod adopt;
mod rebuild;
mod stage;
mod tree;

use std::os::fd::{BorrowedFd, OwnedFd};

pub use adopt::Parked;
use anyhow::Result;
use coppice_trace::Content;
pub use rebuild::{Handover, Rebuilt, Scaffolding};
pub use stage::Staged;
pub(crate) use stage::arena_around;

/// How long to wait for another process to do its part.
pub(crate) const PEER_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

/// What a new init needs done for it.
pub trait RestoreHost {
    /// Writes stored bytes into an empty file.
    fn fill(&mut self, file: &OwnedFd, content: Content) -> Result<()>;
    /// The root of an empty filesystem that is mounted nowhere, for an image that [has deleted files](crate::Image::has_deleted_files).
    fn shadow(&self) -> Result<BorrowedFd<'_>>;
    /// The processes that init makes from now on are to be kept from those of services, which it has made.
    fn wall_services_off(&mut self) -> Result<()>;
    /// Changes one of the sandbox's own settings under `/proc/sys`, and returns what it was.
    fn swap_setting(&mut self, name: &str, value: &str) -> Result<String>;
}
