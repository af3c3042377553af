//! `--memory`, `--pids` and the output limit.
