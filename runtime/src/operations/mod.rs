//! What the daemon does for each request of the API.

mod apply;
mod branches;
mod collect;
mod create;
mod diff;
mod exec;
mod history;
mod import;
mod ports;
mod reach;
mod revisions;
mod sleep;
mod verify;

pub use ports::Forward;
