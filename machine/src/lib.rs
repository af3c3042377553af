//! One running sandbox, a [`Machine`]: how it starts from a step, runs commands and an agent, and is captured.
//!
//! This crate knows nothing of branches or of the daemon. Whoever owns a machine gives it an [`EventLog`] to write to and a
//! [`Supervisor`] to ask, and takes a [`Snapshot`] from it to commit.
//!
//! Each module uses only those that are declared above it here.
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

mod control;
mod host_threads;
mod port_forwarder;
pub mod proxy_env;
mod pty;
mod recording;
mod relay;
mod stdio;
mod sys;
mod wakeup;

mod caller;
mod cleaner;
mod drain;
mod events;
mod helper;

mod init;
mod supervision;

mod agent;
mod egress;
mod spawned;

mod machine;

pub use agent::{
    Agent, AgentIo, AgentRecord, GATEWAY_ADDRESS, Life, MAX_UNSENT_BYTES, Need, Screen, Turns, login_path,
};
pub use caller::{Caller, Nobody, UpdateSender, progress};
pub use cleaner::Cleaner;
pub use egress::AllowedHosts;
pub use events::{Audience, EventLog, Journal, Subscribers, Subscription};
pub use helper::{Channel, FileJob, FileReport, HELPER_ARGUMENT, LoneCommand, Program, User, serve_as_helper};
pub use init::InitHandle;
pub use machine::{
    CaptureOptions, Captured, CommandIo, Ending, Engine, IN_A_CGROUP, Lag, MEMORY_WATCH, Machine, MachineHandle,
    Outcome, Recorder, STACK_BYTES, Snapshot, StartPoint, cgroups, check_pid_max, left_out,
};
pub use port_forwarder::PortForwarder;
pub use pty::Pty;
pub use recording::Recording;
pub use relay::relay;
pub use spawned::{Follower, Followers, Pause, SpawnedCommands, SpawnedContext};
pub use supervision::{Handlers, Supervision, Supervisor, check_hook};
pub use sys::{pass_on_no_capabilities, start_afresh};
pub use wakeup::{Wakeup, is_readable};
