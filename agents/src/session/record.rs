//! What the store keeps of a session outside its steps, and so outside any rollback.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coppice_protocols::upstream::check_upstream;
use coppice_runtime::model::Budget;
use coppice_runtime::session::{Goal, Sender};
use coppice_runtime::{Error, Id};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Cause, Setup, Stop};
use crate::common::calls::within;
use crate::common::cost::Cost;
use crate::session::harness::Harness;

pub const VERSION: u32 = 1;
const MIN_HEARTBEAT: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub setup: Setup,
    pub title: String,
    /// A random number that the session shares with its forks.
    pub tree: u64,
    /// The tips that its rollbacks left.
    pub abandoned: Vec<Id>,
    pub depth: u32,
    pub birth: Option<Birth>,
    /// A child with narrower permissions mustn't leave code or orders for those with wider ones.
    pub may_edit_harness: bool,
    /// Each message stays until a step has it.
    pub inbox: Vec<InboxMessage>,
    pub spent: Cost,
    /// What it had spent when its limits last began to count, and when that was.
    pub counted_from: (Cost, Timestamp),
    /// A goal's tokens, and the session's when they began to count.
    pub goal_budget: Option<(u64, u64)>,
    pub heartbeat: Option<Heartbeat>,
    /// The instructions of each, while it is asked for and not done.
    pub compaction: Option<String>,
    pub refinement: Option<String>,
    pub has_work: bool,
    pub stop: Option<Stop>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Birth {
    pub parent: String,
    /// As its family calls it.
    pub name: String,
    /// The parent's step that it is a fork of.
    pub step: Id,
    pub prompt: String,
    /// That step is no longer in the parent's history.
    pub is_disowned: bool,
    /// The step of the last reply that the parent was sent.
    pub reported: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct InboxMessage {
    pub id: String,
    pub from: Sender,
    pub text: String,
    pub is_queued: bool,
    /// The child whose last reply it is.
    pub report_of: Option<String>,
    pub goal: Option<Goal>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Heartbeat {
    pub every_ms: u64,
    pub text: String,
}

impl InboxMessage {
    pub fn new(from: Sender, text: String) -> Self {
        let id = format!("{:016x}", fastrand::u64(..));
        Self { id, from, text, is_queued: false, report_of: None, goal: None }
    }
}

impl Heartbeat {
    pub fn new(every_ms: u64, text: String) -> Result<Self> {
        if Duration::from_millis(every_ms) < MIN_HEARTBEAT {
            bail!(Error::invalid(format!("heartbeats must be at least {MIN_HEARTBEAT:?} apart")));
        }
        Ok(Self { every_ms, text })
    }

    pub fn words(&self) -> String {
        format!("[coppice] Heartbeat. {}", self.text).trim_end().to_owned()
    }
}

impl Stop {
    pub(super) fn new(cause: Cause, reason: impl Into<String>) -> Self {
        Self { cause, reason: reason.into() }
    }
}

impl Record {
    pub fn new(setup: Setup, depth: u32) -> Self {
        Self {
            version: VERSION,
            setup,
            title: String::new(),
            tree: fastrand::u64(..1 << 53),
            abandoned: Vec::new(),
            depth,
            birth: None,
            may_edit_harness: true,
            inbox: Vec::new(),
            spent: Cost::default(),
            counted_from: (Cost::default(), Timestamp::now()),
            goal_budget: None,
            heartbeat: None,
            compaction: None,
            refinement: None,
            has_work: false,
            stop: None,
        }
    }

    pub fn check_may_edit_harness(&self) -> Result<()> {
        ensure!(self.may_edit_harness, "a sub-agent with narrower permissions can't change the harness");
        ensure!(self.setup.freezes_harness != Some(true), "this session's harness is read-only");
        Ok(())
    }

    /// Adds a message unless the inbox has its id. One that the conversation has is dropped when the inbox is read.
    pub fn post(&mut self, letter: InboxMessage) {
        if self.inbox.iter().all(|unread| unread.id != letter.id) {
            self.inbox.push(letter);
        }
    }

    pub fn kin(&self) -> Option<&Birth> {
        self.birth.as_ref().filter(|birth| !birth.is_disowned)
    }

    pub fn goal_tokens_left(&self) -> Option<u64> {
        self.goal_budget.map(|(most, from)| most.saturating_sub(self.spent.usage.total_tokens() - from))
    }

    pub fn overtime(&self) -> Option<Stop> {
        let most = Duration::from_millis(self.setup.limits.time_ms?);
        let is_over = Timestamp::now().duration_since(self.counted_from.1).unsigned_abs() >= most;
        is_over.then(|| Stop::new(Cause::Limit, format!("it reached its time limit of {most:?}")))
    }

    /// Why no model may be asked.
    pub fn limit_reached(&self) -> Option<Stop> {
        let (Budget { steps, tokens, .. }, from) = (self.setup.limits, self.counted_from.0);
        let reason = match (steps, tokens, self.goal_budget) {
            (Some(most), ..) if self.spent.calls - from.calls >= most => {
                format!("it reached its limit of turns, {most}")
            }
            (_, Some(most), _) if self.spent.usage.total_tokens() - from.usage.total_tokens() >= most => {
                format!("it reached its limit of {most} tokens")
            }
            (.., Some((most, _))) if self.goal_tokens_left() == Some(0) => {
                format!("its goal's budget of {most} tokens is spent")
            }
            _ => return self.overtime(),
        };
        Some(Stop::new(Cause::Limit, reason))
    }

    /// Its limits count afresh, and a goal whose budget is spent gets as much again.
    pub fn renew(&mut self) {
        self.counted_from = (self.spent, Timestamp::now());
        if self.goal_tokens_left() == Some(0) {
            self.goal_budget = self.goal_budget.map(|(most, _)| (most, self.spent.usage.total_tokens()));
        }
    }

    pub fn halt(&mut self, stop: Stop) {
        (self.stop, self.has_work) = (Some(stop), false);
    }
}

impl Setup {
    pub(crate) fn over(self, earlier: &Self) -> Self {
        let earlier = earlier.clone();
        Self {
            model: self.model.or(earlier.model),
            upstream: self.upstream.or(earlier.upstream),
            protocol: self.protocol.or(earlier.protocol),
            settings: earlier.settings.into_iter().chain(self.settings).collect(),
            python: self.python.or(earlier.python),
            harness: self.harness.or(earlier.harness),
            freezes_harness: self.freezes_harness.or(earlier.freezes_harness),
            gate: self.gate.or(earlier.gate).filter(|command| !command.trim().is_empty()),
            limits: self.limits.or(earlier.limits),
            max_depth: self.max_depth.or(earlier.max_depth),
            compact_at: self.compact_at.or(earlier.compact_at),
            cell_timeout_ms: self.cell_timeout_ms.or(earlier.cell_timeout_ms),
            retries: self.retries.or(earlier.retries),
            headers: earlier.headers.into_iter().chain(self.headers).collect(),
            is_sampled: self.is_sampled.or(earlier.is_sampled),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.upstream.as_deref().map(check_upstream).transpose().map_err(|error| Error::invalid(error.to_string()))?;
        coppice_protocols::check_headers(&self.headers).map_err(|error| Error::invalid(error.to_string()))?;
        within("the depth", self.max_depth() as usize, 0..=8)?;
        within("the number of retries", self.retries.unwrap_or(0) as usize, 0..=1000)?;
        let own = ["model", "system", "instructions", "messages", "input", "contents", "tools"]
            .into_iter()
            .find(|field| self.settings.contains_key(*field));
        Err(match own {
            _ if self.model.as_ref().is_none_or(|name| name.trim().is_empty()) => {
                Error::invalid("the session has no model to ask")
                    .hint("pass --model, and --upstream for a server of your own")
            }
            Some(field) => Error::invalid(format!("the session writes the field {field:?} itself")),
            None if self.harness.as_ref().is_some_and(|path| path.path().is_relative()) => {
                Error::invalid("the harness has no absolute path")
            }
            None if self.cell_timeout_ms == Some(0) => Error::invalid("the timeout of a cell is 0"),
            None => return Ok(()),
        })
    }

    pub(super) fn harness(&self) -> Harness {
        Harness::at(self.harness.clone().unwrap_or_default().path())
    }

    pub(super) fn max_depth(&self) -> u32 {
        self.max_depth.unwrap_or(3)
    }

    pub(super) fn compact_at(&self) -> u64 {
        self.compact_at.unwrap_or(150_000)
    }

    pub(super) fn cell_timeout_ms(&self) -> u64 {
        self.cell_timeout_ms.unwrap_or(30 * 60_000)
    }
}
