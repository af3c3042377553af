//! Branches and their operations, the daemon that owns them, and its typed client.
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

mod agent;
pub mod api;
mod client;
mod daemon;
mod doctor;
mod egress;
mod error;
mod git;
mod helper;
mod home;
mod journal;
mod live;
mod operations;
mod outside;
mod relay;
mod runtime;
mod settings;
mod supervision;
mod sys;

pub use client::Client;
pub use coppice_gateway::Keys;
pub use coppice_sandbox::{Access, HostRule, Image as PolicyImage, Policy};
pub use coppice_trace::merge::OnConflict;
pub use coppice_trace::{Action, Commit, Content, Event, Gap, Id, OsText, Output, Rope, effect, model, session};
pub use error::{Error, ErrorKind};
pub use home::Home;
// For the executable and for `coppice-agents`.
#[doc(hidden)]
pub use {
    coppice_gateway::{check_upstream, read_turn},
    coppice_trace::Revision,
    daemon::{Guest, Visitor, serve},
    doctor::{Finding, Health, examine},
    helper::{HELPER_ARGUMENT, run_helper},
    settings::{parse_duration, parse_size},
};
