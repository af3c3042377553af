//! What jobs, sessions and teams all use.

pub mod calls;
pub mod cost;
pub mod durable;
pub mod excerpts;
pub mod replies;
pub mod server;
pub mod text;
