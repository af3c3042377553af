//! Thin wrappers around the kernel interfaces that no safe crate offers.

#![allow(unsafe_code)]

mod aio;
mod arena;
mod descriptors;
mod ipc;
mod pages;
mod processes;
pub mod ptrace;
mod sockets;

use std::io;

pub use aio::*;
pub use arena::Arena;
pub use descriptors::*;
pub use ipc::*;
pub use pages::*;
pub use processes::*;
pub use sockets::*;

/// From what `kcmp` returns.
fn ordering(order: i64) -> std::cmp::Ordering {
    match order {
        0 => std::cmp::Ordering::Equal,
        1 => std::cmp::Ordering::Less,
        _ => std::cmp::Ordering::Greater,
    }
}

pub fn checked(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}
