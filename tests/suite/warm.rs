//! What is kept ready for forks never shows in one.
