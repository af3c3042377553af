//! The meta-agents, which start, fork and score agents' runs, and the `job` that each of them is.

pub mod advisor;
pub mod agent;
pub mod atif;
pub mod bisect;
pub mod blame;
pub mod check;
pub mod episode;
pub mod evolve;
pub mod explore;
pub mod job;
pub mod optimize;
pub mod rollout;
pub mod session_run;
pub mod supervise;
pub mod task;
pub mod vet;
