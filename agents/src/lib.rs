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

mod advisor;
mod agent;
mod atif;
mod bisect;
mod blame;
mod check;
mod durable;
mod episode;
mod evolve;
mod excerpts;
mod explore;
mod harness;
mod job;
mod optimize;
mod rollout;
mod server;
mod session;
mod supervise;
mod task;
mod team;
mod text;

use std::time::{Duration, Instant};

pub use advisor::MetaModel;
pub use agent::Agent;
pub use atif::export;
pub use bisect::{Bisect, Bisected, Probe, bisect};
pub use check::{Check, Score, Sees};
use coppice_runtime::{Client, Error, ErrorKind, api};
pub use episode::{Cost, Ending};
pub use evolve::{Candidate, Evolve, Evolved, Pair, evolve};
pub use explore::{Explore, Explored, Strategy, Trial, explore};
pub use harness::{EntryKind, Harness, HarnessEntry, Refinement};
#[doc(hidden)]
pub use job::{Cluster, Node};
pub use job::{Controls, Failure, Listener, News, Standing, StoredJob, list_jobs, remove_job};
pub use optimize::{Optimize, Optimized, Savings, Variant, optimize};
pub use rollout::{ForkAt, RolledOut, Rollout, rollout};
#[doc(hidden)]
pub use session::host_sessions;
pub use session::{
    Cause, Entry, Follow, Instruct, Instruction, ListSessions, OpenSession, Session, SessionNews, Setup, ShowTree,
    Status, Stop, TreeNode, Unread, export_session,
};
pub use supervise::{Decision, Supervise, Supervised, Worker, supervise};
pub use task::{Task, Tasks};
pub use team::{
    BoardEntry, EntryType, Proposal, Team, TeamStatus, TeamWorker, Teamed, Verdict, search_board, team, team_status,
    team_to_git, tell_team,
};
#[doc(hidden)]
pub use text::typed_text;

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

fn branch_named(client: &Client, name: &str) -> Result<Option<api::Branch>, Error> {
    let mut list = api::ListBranches::new();
    list.name = Some(name.to_owned());
    Ok(client.call(&list)?.pop())
}

/// With all that it printed.
fn output_of<O: api::Operation>(client: &Client, request: &O) -> Result<(O::Reply, Vec<u8>), Error> {
    output_given(client, request, Vec::new())
}

/// The same, for a request that may have input.
fn output_given<O: api::Operation>(client: &Client, request: &O, input: Vec<u8>) -> Result<(O::Reply, Vec<u8>), Error> {
    let mut output = Vec::new();
    let reply = client.call_with_input(request, std::io::Cursor::new(input), |update| {
        if let api::Update::Stdout { data } | api::Update::Stderr { data } = update {
            output.extend(data);
        }
        Ok(())
    });
    Ok((reply?, output))
}

/// Fails soon after the client hangs up.
fn pause(client: &Client, time: Duration) -> anyhow::Result<()> {
    let since = Instant::now();
    while since.elapsed() < time {
        anyhow::ensure!(!client.is_cancelled(), "it was interrupted");
        std::thread::sleep(job::LOOK.min(time));
    }
    Ok(())
}

fn reworded(mut error: Error, reword: impl FnOnce(&str) -> String) -> Error {
    error.message = reword(&error.message);
    error
}

/// What a request's number must lie in.
fn within(what: &str, value: usize, range: std::ops::RangeInclusive<usize>) -> Result<usize, Error> {
    let fault = || invalid(format!("{what} must be from {} to {}, and is {value}", range.start(), range.end()));
    range.contains(&value).then_some(value).ok_or_else(fault)
}

/// Discards a scratch branch without saving it: all that counts of it is in its steps, and a full disk mustn't keep it running.
fn scrap(name: impl Into<String>) -> coppice_runtime::api::Discard {
    let mut request = coppice_runtime::api::Discard::new(name);
    request.force = true;
    request
}
