//! What a run has spent of its budget.

use std::time::{Duration, Instant};

use coppice_trace::model::Budget;
use serde::{Deserialize, Serialize};

/// How often in a row one request may be refused.
const MAX_REFUSALS: usize = 5;
const REMEMBERED_REFUSALS: usize = 256;

/// A budget, and how much of it is spent.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Allowance {
    budget: Budget,
    steps: u64,
    tokens: u64,
    time: Duration,
    /// The calls that were lately refused, once for each time.
    #[serde(default)]
    refused: Vec<u64>,
    /// None while the run is held.
    #[serde(skip)]
    running_since: Option<Instant>,
}

impl Allowance {
    pub fn renew(&mut self, limits: Budget) {
        let budget = limits.or(self.budget);
        *self = Self { budget, running_since: self.running_since.map(|_| Instant::now()), ..Self::default() };
    }

    pub fn has_limits(&self) -> bool {
        self.budget != Budget::default() || self.is_refused_too_often()
    }

    /// Whether it limits calls or tokens, which can be counted only in what can be read.
    pub fn counts_calls(&self) -> bool {
        self.budget.steps.is_some() || self.budget.tokens.is_some()
    }

    /// None if it has no limit on tokens.
    pub fn tokens_left(&self) -> Option<u64> {
        self.budget.tokens.map(|most| most.saturating_sub(self.tokens))
    }

    pub fn note_refusal(&mut self, call: u64) {
        self.refused.push(call);
        self.refused.drain(..self.refused.len().saturating_sub(REMEMBERED_REFUSALS));
    }

    pub fn is_refused_too_often(&self) -> bool {
        self.refused.iter().filter(|call| Some(*call) == self.refused.last()).count() >= MAX_REFUSALS
    }

    /// Adds up the time so far, and starts or stops the clock.
    pub fn set_running(&mut self, is_running: bool) {
        self.time = self.elapsed();
        self.running_since = is_running.then(Instant::now);
    }

    pub fn add_step(&mut self) {
        self.steps += 1;
    }

    /// Takes back the step of a request that will be asked again, and counted then.
    pub fn refund_step(&mut self) {
        self.steps = self.steps.saturating_sub(1);
    }

    pub fn add_tokens(&mut self, tokens: u64) {
        self.tokens = self.tokens.saturating_add(tokens);
    }

    pub fn add_time(&mut self, time: Duration) {
        self.time += time;
    }

    /// None while it is held, or has no limit on time.
    pub fn time_left(&self) -> Option<Duration> {
        self.running_since
            .and(self.budget.time_ms)
            .map(|most| Duration::from_millis(most).saturating_sub(self.elapsed()))
    }

    fn elapsed(&self) -> Duration {
        self.time + self.running_since.map(|since| since.elapsed()).unwrap_or_default()
    }

    /// Why the model may not be asked again. None while the budget lasts.
    pub fn why_spent(&self) -> Option<String> {
        match self.budget {
            Budget { time_ms: Some(most), .. } if self.elapsed() >= Duration::from_millis(most) => {
                Some(format!("has run for its budget of {:?}", Duration::from_millis(most)))
            }
            Budget { steps: Some(most), .. } if self.steps >= most => {
                Some(format!("has used its budget of steps, {most}"))
            }
            Budget { tokens: Some(most), .. } if self.tokens >= most => {
                Some(format!("has used {} tokens, of a budget of {most}", self.tokens))
            }
            _ => self.is_refused_too_often().then(|| format!("was refused {MAX_REFUSALS} times in a row")),
        }
    }
}
