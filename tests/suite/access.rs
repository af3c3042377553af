//! `shell` and `port`.
