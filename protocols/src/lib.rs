//! The protocols of model servers: reading and editing requests, reading and writing replies, and the one client that
//! asks a server. The gateway and the built-in agents share all of it.
//!
//! Each protocol has a module of its own, behind [`Codec`].
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

#![forbid(unsafe_code)]

pub mod ask;
mod chat;
mod client;
mod codec;
pub mod conversation;
mod endpoint;
mod gemini;
mod headers;
mod json;
pub mod layout;
mod messages;
pub mod reply;
mod responses;
pub mod upstream;

pub use chat::{has_substitutes, sampled, substitution};
pub use client::{ModelClient, ModelResponse, Outgoing};
pub use codec::{Codec, codec};
pub use endpoint::{Endpoint, Vendor, leaves_its_root, segments};
pub use headers::check_headers;
pub use responses::stored;
