//! The typed client of the coppice daemon, with its requests, replies and errors.
//!
//! ```no_run
//! use coppice_runtime::{Client, Home, api};
//!
//! # fn main() -> Result<(), coppice_runtime::Error> {
//! let client = Client::new(Home::from_env()?, "coppice");
//! client.call(&api::Create::new("main", "."))?;
//! client.call(&api::Exec::new("main", "python3 -m http.server &"))?;
//! client.call(&api::Fork::new("main@1", "retry"))?;
//! # Ok(())
//! # }
//! ```
//!
//! Each request in [`api`] is made by its `new`, and its other fields are then set. A step's record is a [`Commit`] of
//! [`Event`]s.
//!
//! What these pages show is supported. What they hide is for coppice's own crates, and can change in any release. Events
//! gain kinds and fields as their JSON does, so match a variant that has named fields with `..`.

pub mod api;
mod client;
mod error;
mod extension;
mod home;
mod keys;
mod sys;
mod units;

pub use client::Client;
pub use coppice_policy::{Access, Grants, HostRule, Image as PolicyImage, Policy};
#[doc(hidden)]
pub use coppice_trace::LogFailure;
pub use coppice_trace::{
    Action, Commit, Content, Event, Gap, Id, OnConflict, OsText, Output, Rope, effect, model, session, spawned,
};
pub use error::{Error, ErrorKind};
pub use home::Home;
pub use keys::Keys;
// For coppice's own crates.
#[doc(hidden)]
pub use {
    coppice_trace::Revision,
    extension::{Extension, Requester},
    sys::start_afresh,
    units::{parse_duration, parse_size},
};
