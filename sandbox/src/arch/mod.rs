//! What the filter and the mediator know of a processor: its name in seccomp, and the system calls that not every one has.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod native;

pub use native::*;
