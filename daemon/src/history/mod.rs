//! Questions about stored histories. All of these need only the store, and take no lock of a branch's.

pub mod bases;
pub mod changes;
pub mod compaction;
pub mod marks;
mod patch;
pub mod policies;
pub mod prompts;
pub mod reach;
pub mod revisions;
pub mod services;
pub mod spawned;
