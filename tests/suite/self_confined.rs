//! Processes that confine themselves.
