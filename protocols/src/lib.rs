//! The protocols of model servers: reading and editing requests, reading and writing replies, and the one client that
//! asks a server. The gateway and the built-in agents share all of it.
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

#![forbid(unsafe_code)]

mod client;
pub mod conversation;
pub mod layout;
pub mod reply;

pub use client::{ModelClient, ModelResponse, check_upstream, redact, vendor_root};
