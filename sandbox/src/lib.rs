//! A policy in, a jail out: namespaces, overlayfs, Landlock, seccomp and capabilities.
//!
//! The daemon prepares a [`PreparedNamespaces`] ahead of time. A new init [`enter`]s it with the [`Layers`] of a step, and
//! [`confine`]s itself and so everything that it starts. [`Changes`] then reads what was written, and a
//! [`Mediator`] answers the few system calls in which overlayfs would give a fork away.

mod arch;
mod assemble;
mod cgroup;
mod devices;
mod files;
mod filter;
mod landlock;
mod layout;
mod mask;
mod mediator;
mod mounts;
mod namespaces;
mod network;
mod overlays;
mod privileges;
pub mod probes;
mod services;
mod shadow;
mod stamps;
mod stores;
mod subordinate;
mod sys;
mod userns;

use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
pub use assemble::{CONTROL_FOLDER, Entered, Entry, Settings, enter};
pub use cgroup::Cgroups;
pub use files::{Changes, Layers, Stack, Suspects, Watcher};
pub use filter::{Rules, Unnoted};
pub use layout::Layout;
pub use mediator::{Alias, HeldFolders, Mediator, Reason, Referred, StaleMaps};
pub use namespaces::{PreparedNamespaces, check_store};
pub use network::{ADMITTED, EveryAddress, Link, Network, OWN_IPV4, RESOLVER, forgo_pacing, is_outside, resolv_conf};
pub use overlays::Overlay;
pub use privileges::{capability_ceiling, gain_privileges, give_up_privileges, is_rootless, lack_of_other_users};
pub use services::ServiceRoots;
pub use stores::{is_store, note_store};
pub use subordinate::advice_on_subordinate_ids;
pub use userns::UserNamespace;

/// Confines this process and all that it will start, or fails. Returns the descriptor for a [`Mediator`].
///
/// The process keeps its own capabilities until [`give_up_privileges`], but can pass on none beyond the ceiling.
pub fn confine(
    layout: &Layout,
    shadow: Option<&OwnedFd>,
    services: Option<&mut ServiceRoots>,
    rules: &Rules,
) -> Result<OwnedFd> {
    services.filter(|_| rules.has_sidecars).map(ServiceRoots::prepare_wall).transpose()?;
    privileges::lower_ceiling().context("dropping capabilities")?;
    landlock::restrict(layout, shadow).context("applying Landlock rules")?;
    filter::install(rules).context("installing the seccomp filter")
}
