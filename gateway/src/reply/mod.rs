//! A model's reply, out of and into each protocol's response, streamed or not.

mod body;
mod chat;
mod exact;
mod json;
mod messages;
mod read;
mod responses;
#[cfg(test)]
mod tests;
mod tokens;
mod turn;
mod usage;
mod write;

pub(crate) use body::{check_syntax, end_of_events, is_json};
pub(crate) use exact::{Call, Exact, check_has_no_output, read_exactly};
pub(crate) use read::{Reading, read};
pub(crate) use tokens::sampled;
pub use turn::{ModelTurn, read_turn};
pub(crate) use turn::{ToolResult, turn_with_results, user_message};
pub(crate) use usage::cost_of_scores;
pub(crate) use write::write;
