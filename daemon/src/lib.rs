//! The one process that owns a store and its branches. `docs/architecture.md` follows a request through it.
//!
//! Each module uses only those that are declared above it here.
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

mod sys;

mod attributes;
mod filesystem;
mod log;
mod reserve;
mod wording;

mod doctor;
mod git;
mod import;

mod permissions;

mod history;

mod merge;
mod space;

mod settings;

mod branch;

mod daemon;

mod operations;

mod server;

pub use coppice_machine::HELPER_ARGUMENT;
pub use doctor::{Finding, Health, examine};
pub use log::read_log;
pub use server::serve;

/// Runs one of the daemon's helper processes. The executable calls this when its first argument is [`HELPER_ARGUMENT`].
pub fn run_helper() -> ! {
    let arguments = Vec::from_iter(std::env::args().skip(2));
    let served = match &arguments[..] {
        [role] if role == attributes::ARGUMENT => attributes::serve(),
        [role, feature] if role == doctor::probe::ARGUMENT => doctor::probe::serve(feature),
        _ => coppice_machine::serve_as_helper(&arguments),
    };
    if let Err(error) = served {
        eprintln!("helper: {error:#}");
    }
    std::process::exit(0)
}
