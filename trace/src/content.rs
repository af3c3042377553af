//! The names by which events and trees refer to stored bytes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Id;

/// Up to 256 KiB, `id` names the bytes themselves. Beyond that it names a list of chunks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Content {
    pub size: u64,
    pub id: Id,
}

/// Bytes that are stored in pieces, so that a start which several have in common is stored once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Rope {
    pub size: u64,
    pub id: Id,
}
