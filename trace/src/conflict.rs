use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What to do about a path whose changes can't be joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OnConflict {
    #[default]
    Refuse,
    /// Leave the target's file as it is.
    Keep,
    /// Take the source's whole file. What only the target has is never deleted.
    Take,
    /// Write both versions of the lines, between git's markers. What isn't text on both sides is refused.
    Markers,
}
