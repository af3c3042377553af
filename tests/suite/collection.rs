//! `gc` and the store's limits.
