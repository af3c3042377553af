//! What a static executable must tell its C library.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int};

unsafe extern "C" {
    fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
}

/// Keeps it from loading the host's modules for names, which are built for another C library.
pub fn use_own_name_services() {
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")] {
        // SAFETY: both are C strings, which it copies.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}
