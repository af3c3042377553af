//! The record of a run: typed events in commits, file trees, and the content-addressed store that holds them.
//!
//! `docs/format.md` gives the bytes. Without the feature `store` this has only the types, which is all that a client needs.
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

#![forbid(unsafe_code)]

mod architecture;
pub mod codec;
mod commit;
mod conflict;
mod content;
mod decision;
pub mod effect;
mod error;
mod event;
mod failures;
mod id;
mod id_map;
mod id_range;
pub mod model;
mod node;
pub mod nominal_owner;
mod revision;
pub mod session;
pub mod spawned;
mod text;
mod xattr_ids;

pub use architecture::Architecture;
pub use commit::{Commit, Gap};
pub use conflict::OnConflict;
pub use content::{Content, Rope};
pub use decision::Decision;
pub use error::{Error, Result};
pub use event::{Action, Event, Output};
pub use failures::LogFailure;
pub use id::Id;
pub use id_map::{AnyId, IdMap, OVERFLOW_ID};
pub use id_range::{IdRange, Subordinates};
pub use node::{HardLink, Kind, MAX_DEPTH, Meta, Node, Owner, SERVICES_FOLDER, has_other_users};
pub use revision::{Revision, fault_in_name};
pub use text::OsText;

#[cfg(feature = "lines")]
mod lines;
#[cfg(feature = "lines")]
pub use lines::diff_lines;
#[cfg(feature = "store")]
mod store;
#[cfg(feature = "store")]
pub use store::{
    Application, BranchRef, Checked, Compaction, Handler, InUse, Knot, KnownImage, Lineage, Objects, PageOrigin, Pin,
    Receipt, Refs, Root, Store, StoredDelta, Sweep, Terms, Writer,
};
#[cfg(feature = "store")]
mod tree;
#[cfg(feature = "store")]
pub use tree::{diff, directory, disk, merge};
