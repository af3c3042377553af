//! The built-in agent, and the meta-agents that start, fork and score agents' runs. They use the daemon's public client
//! alone.
//!
//! A meta-agent is a function, such as [`rollout()`]. It takes a request that starts from its `Default`, blocks until it is
//! done, and pauses its agents if the client [hangs up](coppice_runtime::Client::hanging_up_when). The same request then
//! goes on from there.
//!
//! The built-in agent runs in the daemon. [`OpenSession`], [`Instruct`], [`Follow`], [`ListSessions`] and [`ShowTree`] are
//! requests for [`Client::call`].

#![forbid(unsafe_code)]

// Each module uses only those that are declared above it.
mod common;

mod session;

mod jobs;

mod team;

pub use common::cost::Cost;
#[doc(hidden)]
pub use common::text::typed_text;
pub use jobs::advisor::MetaModel;
pub use jobs::agent::Agent;
pub use jobs::atif::export;
pub use jobs::bisect::{Bisect, Bisected, Probe, bisect};
pub use jobs::check::{Check, Score, Sees};
pub use jobs::episode::Ending;
pub use jobs::evolve::{Candidate, Evolve, Evolved, Pair, evolve};
pub use jobs::explore::{Explore, Explored, Strategy, Summary, Trial, explore};
#[doc(hidden)]
pub use jobs::job::{Cluster, Node};
pub use jobs::job::{Controls, Failure, Listener, News, Standing, StoredJob, list_jobs, remove_job};
pub use jobs::optimize::{Optimize, Optimized, Savings, Variant, optimize};
pub use jobs::rollout::{ForkAt, RolledOut, Rollout, rollout};
#[doc(hidden)]
pub use jobs::rollout::{Pool, PoolOrder, pool};
pub use jobs::supervise::{Decision, Supervise, Supervised, Worker, supervise};
pub use jobs::task::{Task, Tasks};
pub use jobs::vet::{Soundness, Vet, Vetted, vet};
pub use session::harness::{EntryKind, Harness, HarnessEntry, Refinement};
pub use session::{
    Cause, Entry, Follow, Instruct, Instruction, ListSessions, OpenSession, Session, SessionNews, Setup, ShowTree,
    Status, Stop, TreeNode, Unread, export_session,
};
#[doc(hidden)]
pub use session::{api_schema, host_sessions};
pub use team::{
    BoardEntry, EntryType, Proposal, Team, TeamStatus, TeamWorker, Teamed, Verdict, search_board, team, team_status,
    team_to_git, tell_team,
};
