//! End-to-end tests, one module for each topic. `src/lib.rs` describes the harness.

mod access;
mod apply;
mod bad_input;
mod collection;
mod confinement;
mod daemon;
mod descriptors;
mod files;
mod hard_links;
mod history;
mod incomplete;
mod limits;
mod processes;
mod random_files;
mod real_programs;
mod resources;
mod self_checks;
mod self_confined;
mod servers;
mod shell;
mod sleep;
mod sockets;
mod warm;
