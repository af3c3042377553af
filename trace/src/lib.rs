//! The record of a run: typed events in commits, file trees, and the content-addressed store that holds them.
//!
//! `docs/format.md` gives the bytes.
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

#![forbid(unsafe_code)]

pub mod codec;
mod commit;
mod content;
mod decision;
pub mod diff;
pub mod directory;
pub mod disk;
pub mod effect;
mod error;
mod event;
mod id;
mod index;
pub mod merge;
pub mod model;
mod node;
mod pack;
mod refs;
mod revision;
mod rope;
pub mod session;
mod sources;
mod store;
mod text;

pub use commit::{Commit, Gap};
pub use content::Content;
pub use decision::Decision;
pub use error::{Error, Result};
pub use event::{Action, Event, Output};
pub use id::Id;
pub use node::{HardLink, Kind, MAX_DEPTH, Meta, Node, Owner};
pub use refs::{Application, Branch, Handler, Lineage, Refs};
pub use revision::{Revision, fault_in_name};
pub use rope::{Knot, Rope};
pub use sources::{KnownImage, Receipt, Terms};
pub use store::{Checked, InUse, Objects, Pin, Retired, Root, Store, Sweep, Writer};
pub use text::OsText;
