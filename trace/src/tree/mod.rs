//! File trees in the store: their folders, their differences and merges, and their way to and from a disk.

pub mod diff;
pub mod directory;
pub mod disk;
pub mod merge;
