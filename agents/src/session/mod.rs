//! The built-in agent. Its loop runs in the daemon, on the public client, and its kernel in a branch.

mod autonomy;
mod calls;
mod cell;
mod children;
mod compaction;
mod conversation;
mod follow;
pub mod harness;
mod host;
mod instructions;
mod kernel;
mod provider;
mod record;
mod refine;
mod requests;
mod table;
mod timeline;
mod transcript;
mod tree;
mod worker;

pub(crate) use conversation::Conversation;
pub use host::host_sessions;
pub use provider::ping_model;
pub use requests::*;
pub use transcript::{export_session, model_calls};
