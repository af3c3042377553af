//! A policy in, a jail out: namespaces, overlayfs, Landlock, seccomp and capabilities.
//!
//! The daemon prepares a [`Room`] ahead of time. A new init [`enter`]s it with the [`Layers`] of a step, and
//! [`confine`]s itself and so everything that it starts. [`Changes`] then reads what was written, and a
//! [`Mediator`] answers the few system calls in which overlayfs would give a fork away.

mod access;
mod assemble;
mod cgroup;
mod credentials;
mod devices;
mod files;
mod filter;
mod hosts;
mod landlock;
mod landlord;
mod layout;
mod mask;
mod mediator;
mod mounts;
mod overlays;
mod policy;
mod privileges;
pub mod probes;
mod room;
mod seatbelt;
mod stamps;
mod stores;
mod sys;
mod view;

use std::os::fd::OwnedFd;

pub use access::Access;
use anyhow::{Context, Result};
pub use assemble::{CONTROL_FOLDER, Entered, Entry, Settings, enter};
pub use cgroup::Cgroups;
pub use credentials::credentials_in;
pub use files::{Changes, Layers, Stack, Suspects, Watcher};
pub use filter::Rules;
pub use hosts::HostRule;
pub use landlord::Landlord;
pub use layout::Layout;
pub use mediator::{Alias, HeldFolders, Matter, Mediator, Referred, StaleMaps};
pub use overlays::Overlay;
pub use policy::{Image, Policy};
pub use privileges::{capability_ceiling, gain_privileges, give_up_privileges, is_rootless};
pub use room::{Room, check_store};
pub use stores::{is_store, note_store};
pub use view::{View, Visibility};

/// Confines this process and all that it will start, or fails. Returns the descriptor for a [`Mediator`].
///
/// The process keeps its own capabilities until [`give_up_privileges`], but can pass on none beyond the ceiling.
pub fn confine(layout: &Layout, rules: &Rules) -> Result<OwnedFd> {
    privileges::lower_ceiling().context("dropping capabilities")?;
    landlock::restrict(layout).context("applying Landlock rules")?;
    filter::install(rules).context("installing the seccomp filter")
}
