//! Logs a failure that its finder can do nothing about, so that none goes unseen.

use std::fmt::Display;

pub trait LogFailure {
    /// For a failure that shouldn't happen. `what` completes "cannot".
    fn or_warn(self, what: &str);
    /// For a failure that is part of normal life, such as closing a connection whose peer has gone.
    fn or_debug(self, what: &str);
}

impl<T, E: Display> LogFailure for Result<T, E> {
    fn or_warn(self, what: &str) {
        if let Err(error) = self {
            tracing::warn!("cannot {what}: {error:#}");
        }
    }

    fn or_debug(self, what: &str) {
        if let Err(error) = self {
            tracing::debug!("cannot {what}: {error:#}");
        }
    }
}
