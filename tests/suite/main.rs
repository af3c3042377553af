//! End-to-end tests, one module for each topic. `src/lib.rs` describes the harness.

mod apply;
mod bad_input;
mod confinement;
mod daemon;
mod descriptors;
mod files;
mod hard_links;
mod history;
mod incomplete;
mod processes;
mod random_files;
mod resources;
mod self_checks;
mod servers;
mod shell;
mod sockets;
