//! What the daemon does for each request of the API.

mod apply;
mod branches;
mod create;
mod diff;
mod exec;
mod history;
mod import;
mod revisions;
mod verify;
