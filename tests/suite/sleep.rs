//! Idle and paused branches.
