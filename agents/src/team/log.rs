//! All that has happened in a team, as lines that are only ever appended. No rollback of a branch reaches them.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coppice_runtime::{Id, LogFailure, OnConflict, OsText};
use serde::{Deserialize, Serialize};

use super::board::BoardEntry;
use super::state::{Cursors, Verdict};
use crate::common::cost::Cost;
use crate::jobs::check::Score;

pub const VERSION: u32 = 1;
const FILE: &str = "team.jsonl";

/// What is to be done with the step that holds a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    Evidence(usize),
    Proposal(usize),
    /// The main line's changes, or else those that a peer had at that step.
    Fetch {
        peer: Option<Id>,
        on_conflict: OnConflict,
    },
}

/// Workers count from 0. A `key` keeps a call that comes twice from counting twice, and a `ticket` finds its step.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Record {
    Began {
        version: u32,
        goal: String,
        workers: usize,
        project: OsText,
        git_head: Option<String>,
        start: Id,
        score: Score,
    },
    Posted {
        key: String,
        ticket: String,
        worker: usize,
        entry: BoardEntry,
    },
    Released {
        entry: usize,
        has_expired: bool,
    },
    /// To one worker, or else to the channel.
    Sent {
        key: String,
        to: Option<usize>,
        text: String,
        wakes: bool,
    },
    /// Each worker gets it within its turn, and nobody is woken.
    Alerted {
        text: String,
    },
    Proposed {
        ticket: String,
        worker: usize,
        title: String,
        evidence: Option<String>,
        is_draft: bool,
    },
    Commented {
        key: String,
        proposal: usize,
        worker: usize,
        text: String,
    },
    Asked {
        ticket: String,
        worker: usize,
        purpose: Purpose,
    },
    /// The worker's oldest open ticket is in this step, or in none.
    Bound {
        worker: usize,
        rev: Option<Id>,
    },
    /// Its oldest fetch is done.
    Fetched {
        worker: usize,
        words: String,
    },
    /// This is the moment at which the main line moves.
    Decided {
        proposal: usize,
        verdict: Verdict,
        score: Option<Score>,
    },
    /// A delivery, before it is made.
    Told {
        worker: usize,
        upto: Cursors,
        opens_turn: bool,
        forgets_board: bool,
    },
    /// `unheard` is the first of the turn's deliveries that its model never got.
    Rested {
        worker: usize,
        unheard: Option<u64>,
    },
    /// Its branch is lost, and it starts again.
    Reborn {
        worker: usize,
    },
    Done {
        worker: usize,
    },
    Spent {
        worker: usize,
        cost: Cost,
    },
    Clock {
        elapsed_ms: u64,
    },
    Ended {
        reason: String,
    },
}

pub struct Log(File);

/// The log's records, and the length of its whole lines. A crash may have cut the last short before it took effect.
fn parse(folder: &Path) -> Result<(Vec<Record>, usize)> {
    let path = folder.join(FILE);
    let bytes = if path.exists() { std::fs::read(&path)? } else { Vec::new() };
    let whole = &bytes[..bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1)];
    let mut records = Vec::new();
    for (number, line) in (1..).zip(whole.split_inclusive(|byte| *byte == b'\n')) {
        let record =
            serde_json::from_slice(line).with_context(|| format!("line {number} of {} is damaged", path.display()))?;
        ensure!(
            !matches!(record, Record::Began { version, .. } if version > VERSION),
            "a newer coppice wrote {}",
            path.display()
        );
        records.push(record);
    }
    Ok((records, whole.len()))
}

pub fn read(folder: &Path) -> Result<Vec<Record>> {
    Ok(parse(folder)?.0)
}

impl Log {
    pub fn open(folder: &Path) -> Result<(Self, Vec<Record>)> {
        let ((records, length), file) =
            (parse(folder)?, OpenOptions::new().create(true).append(true).open(folder.join(FILE))?);
        file.set_len(length as u64)?;
        folder.ancestors().take(3).try_for_each(|folder| File::open(folder)?.sync_all())?;
        Ok((Self(file), records))
    }

    /// Adds a record. No two threads may do so at once.
    pub fn append(&self, record: &Record) -> Result<()> {
        let (length, line) = (self.0.metadata()?.len(), serde_json::to_string(record)? + "\n");
        let written = (&self.0).write_all(line.as_bytes());
        written
            .inspect_err(|_| self.0.set_len(length).or_warn("cut back the team's log"))
            .context("cannot write the team's log")
    }

    pub fn sync(&self) -> Result<()> {
        self.0.sync_data().context("cannot write the team's log")
    }
}
