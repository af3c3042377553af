//! Freezes the processes of a sandbox into an [`Image`], and brings them back in another.
//!
//! Each kind of kernel resource has one module, with its capture and its restore side by side.
//!
//! A restore involves three processes. A *zygote* keeps the image's memory ready ([`Staged`]). A copy of it
//! becomes the new sandbox's init and rebuilds the tree ([`Staged::rebuild`]). The process that owns the
//! store takes that over ([`Tracker::park`]), and at once or later lets it run ([`Tracker::release`]).

mod arch;
mod barriers;
mod capture;
mod confinement;
mod credentials;
mod family;
mod files;
mod freeze;
mod freezer;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod generators;
mod host_mappings;
mod image;
mod impersonation;
mod inject;
mod inventory;
mod ipc;
mod memory;
mod namespaces;
mod notes;
mod observations;
mod obstacle;
pub mod probes;
mod proc;
mod process;
mod reader;
mod restore;
mod script;
mod sharing;
mod signals;
mod stubs;
mod sys;
mod thread;
mod timers;
mod tuning;
mod waits;
mod zombie;

pub use capture::{Capture, CaptureContext, Tracker};
pub use files::{Backups, HeldFile, OutsidePipe, Unwatched, Witness};
pub use freeze::declare_thread_short_lived;
pub use freezer::{Freezer, Referral};
pub use image::Image;
pub use inventory::{Unnoted, unnoted};
pub use memory::compaction::compact;
pub use memory::shared::Aliasing;
pub use memory::{Blueprint, Loaded, Refill, Relative};
pub use namespaces::Namespaces;
pub use notes::Heard;
pub use observations::Observations;
pub use proc::{Running, children, cpu_time, running};
pub use restore::{Handover, Parked, Rebuilt, RestoreHost, Scaffolding, Staged};
pub use stubs::patch_sigaction;
pub use sys::{Forked, fork_init, fork_sibling};

/// The sandbox lets `userfaultfd` through only with this in an unused argument: a program's own can't be captured.
pub const USERFAULTFD_PASS: u64 = 0x636f_7070_6963_6521;

/// The fifth argument of a signal stub's calls. It keeps `rt_sigaction` from the mediator, and makes `restart_syscall`
/// a question: whether a signal interrupts the call whose number is the sixth argument. Stored steps hold stubs, so
/// neither can change.
pub const STUB_PASS: u64 = 0x636f_7070_7374_7562;
