//! What a branch may see and do, as plain data. `coppice-sandbox` has the kernel enforce it.
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

#![forbid(unsafe_code)]

mod access;
mod account;
mod credentials;
mod grants;
mod hosts;
mod policy;
mod registries;
mod seatbelt;
mod services;
mod view;

pub use access::Access;
pub use account::{Account, account};
pub use credentials::credentials_in;
pub use grants::Grants;
pub use hosts::HostRule;
pub use policy::{Image, Policy};
pub use services::{Condition, HealthCheck, Restart, Service, VolumeMount};
pub use view::{View, Visibility};
