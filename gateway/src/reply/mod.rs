//! A model's reply, out of and into each protocol's response, streamed or not.

mod read;
mod write;

pub(crate) use read::{Reading, read};
pub use write::write;
