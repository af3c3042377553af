//! Thin wrappers around the kernel interfaces that no safe crate offers.

#![allow(unsafe_code)]

mod arena;
mod descriptors;
mod pages;
mod processes;
pub mod ptrace;
mod segments;

use std::io;

pub use arena::Arena;
pub use descriptors::*;
pub use pages::*;
pub use processes::*;
pub use segments::*;

fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
