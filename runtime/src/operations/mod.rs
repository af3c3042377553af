//! What the daemon does for each request of the API.

mod apply;
mod attach;
mod branches;
mod collect;
mod create;
mod diff;
mod exec;
mod history;
mod import;
mod ports;
mod reach;
mod replay;
mod revisions;
mod run;
mod sleep;
mod steps;
mod verify;

pub use ports::Forward;
