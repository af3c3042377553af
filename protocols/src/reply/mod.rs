//! A model's reply, out of and into each protocol's response, streamed or not.

pub(crate) mod body;
mod complaint;
mod exact;
pub(crate) mod read;
#[cfg(test)]
mod tests;
mod thinking;
mod turn;
#[cfg(test)]
mod turn_tests;
pub(crate) mod usage;
mod write;

pub use body::{check_syntax, end_of_events, is_json, values_in};
pub use complaint::Complaint;
pub use exact::{Call, Exact, check_has_no_output, read_exactly};
pub use read::{Reading, read};
pub use thinking::thinking_in;
pub use turn::{ToolResult, Withheld, arguments_of, outcome_of, turn_in};
pub use usage::cost_of_scores;
pub(crate) use write::text_in;
pub use write::{Supplied, write};
