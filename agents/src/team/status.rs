//! A team from outside, whether or not it is running.

use std::path::{Path, PathBuf};

use coppice_runtime::{Client, Error, ErrorKind, Id};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::board::{BoardEntry, Query};
use super::log;
use super::state::{Member, Proposal, State, indented, name_of, worker_named};
use crate::common::cost::Cost;
use crate::common::durable;
use crate::jobs::check::Score;
use crate::jobs::job::{folder_of, list_jobs};

const POSTINGS: &str = "postings";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TeamWorker {
    pub name: String,
    /// `working`, `waiting` for a slot, `idle` or `done`.
    pub state: String,
    pub turns: u64,
    pub cost: Cost,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TeamStatus {
    pub name: String,
    pub goal: String,
    pub is_running: bool,
    /// Why it has come to its end.
    pub ended: Option<String>,
    /// The main line is the branch `NAME.main`.
    pub main: Id,
    /// The check's, at the start and on the main line.
    pub first_score: Score,
    pub score: Score,
    pub workers: Vec<TeamWorker>,
    pub claims: Vec<BoardEntry>,
    pub proposals: Vec<Proposal>,
    pub entries: usize,
    pub cost: Cost,
    pub elapsed_ms: u64,
}

impl TeamStatus {
    pub(super) fn of(name: &str, state: &State) -> Self {
        let worker = |(number, member): (usize, &Member)| {
            let state = [(member.is_in_turn, "working"), (member.is_due(), "waiting"), (member.is_done, "done")]
                .into_iter()
                .find(|(holds, _)| *holds);
            TeamWorker {
                name: name_of(number),
                state: state.map_or("idle", |(_, state)| state).to_owned(),
                turns: member.turns,
                cost: member.spent,
            }
        };
        Self {
            name: name.to_owned(),
            goal: state.goal.clone(),
            is_running: false,
            ended: state.ended.clone(),
            main: state.main(),
            first_score: state.first_score.clone(),
            score: state.score.clone(),
            workers: state.members.iter().enumerate().map(worker).collect(),
            claims: state.board.claims().cloned().collect(),
            proposals: state.proposals.clone(),
            entries: state.board.entries.len(),
            cost: state.spent,
            elapsed_ms: state.elapsed_ms,
        }
    }
}

pub fn state_of(client: &Client, name: &str) -> Result<State, Error> {
    let state = State::of(log::read(&folder_of(client, "team", name)?)?);
    state.ok_or_else(|| Error::new(ErrorKind::Conflict, format!("{name} is still being set up")))
}

/// A team's status, whether or not it is running.
pub fn team_status(client: &Client, name: &str) -> Result<TeamStatus, Error> {
    let is_running = list_jobs(client)?.iter().any(|job| job.name == name && job.is_running);
    Ok(TeamStatus { is_running, ..TeamStatus::of(name, &state_of(client, name)?) })
}

/// The board's entries that match a query as for a worker's `board_grep`, or without one all of them.
pub fn search_board(client: &Client, name: &str, query: Option<&str>) -> Result<Vec<BoardEntry>, Error> {
    let (query, board) = (
        query.map(Query::parse).transpose().map_err(|error| Error::invalid(error.to_string()))?,
        state_of(client, name)?.board,
    );
    Ok(query.map_or_else(|| board.entries.clone(), |query| board.search(&query).into_iter().cloned().collect()))
}

/// A user's message, until the team's process has taken it into the log.
#[derive(Serialize, Deserialize)]
pub struct UserMessage {
    pub key: String,
    pub to: Option<usize>,
    pub text: String,
}

/// The user's messages that wait in a team's folder, oldest first.
pub fn postings(folder: &Path) -> Vec<(PathBuf, UserMessage)> {
    let mut paths = Vec::from_iter(
        std::fs::read_dir(folder.join(POSTINGS)).into_iter().flatten().flatten().map(|file| file.path()),
    );
    paths.sort();
    paths
        .into_iter()
        .filter(|path| path.extension().is_some())
        .filter_map(|path| Some((path.clone(), durable::read(&path, log::VERSION).ok()?)))
        .collect()
}

/// Sends a message to one worker, or else to the channel. A team that isn't running gets it when it goes on.
pub fn tell_team(client: &Client, name: &str, to: Option<&str>, text: &str) -> Result<(), Error> {
    let state = state_of(client, name)?;
    let find = |to| {
        worker_named(to)
            .filter(|worker| *worker < state.members.len())
            .ok_or_else(|| Error::invalid(format!("{name} has no worker {to:?}")))
    };
    match &state.ended {
        Some(reason) => return Err(Error::new(ErrorKind::Conflict, format!("{name} has ended: {reason}"))),
        None if text.trim().is_empty() => return Err(Error::invalid("the message is empty")),
        None => {}
    }
    let (key, sender) = (
        format!("{}-{:08x}", Timestamp::now().as_nanosecond(), fastrand::u32(..)),
        if to.is_some() { "[dm from the user]" } else { "the user:" },
    );
    let path = folder_of(client, "team", name)?.join(POSTINGS).join(format!("{key}.json"));
    let posting = UserMessage { key, to: to.map(find).transpose()?, text: format!("{sender} {}", indented(text)) };
    Ok(durable::write(&path, serde_json::json!(posting).to_string().as_bytes())?)
}
