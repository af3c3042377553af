//! Real programs, caught at work.
