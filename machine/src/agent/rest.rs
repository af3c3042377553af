//! When an agent on a terminal has come to rest at its prompt, which is a step.
//!
//! That is noticed once its screen is still, or else at the user's first key, which then waits for the step.

use std::time::{Duration, Instant};

use super::AgentIo;
use super::keyboard::Key;
use super::turns::Work;

/// An agent that is at work draws more often than this.
const STILL_TIME: Duration = Duration::from_millis(400);
/// After this long its servers and jobs may have moved on, so the first key of a prompt gets another step.
const STALE_TIME: Duration = Duration::from_secs(10);
/// A key waits no longer for its step, as it would behind a command.
const HOLD_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Rest {
    /// When it last rested, or was restored.
    since: Instant,
    /// When a model request was last in flight.
    last_asked: Instant,
    held: Option<Held>,
}

/// Input that waits for the step.
struct Held {
    since: Instant,
    bytes: Vec<u8>,
    keys: Vec<Key>,
}

impl Default for Rest {
    fn default() -> Self {
        Self { since: Instant::now(), last_asked: Instant::now(), held: None }
    }
}

impl AgentIo {
    fn work(&self) -> Work {
        Work { calls: self.gateway.calls(), has_open_calls: self.gateway.has_open_calls() }
    }

    fn is_still(&self) -> bool {
        self.console.last_used().max(self.rest.last_asked).elapsed() >= STILL_TIME
    }

    /// Whether it may yet come to rest without a key, so that the pump has to look again.
    fn may_rest(&self) -> bool {
        let work = self.work();
        self.console.terminal.is_some()
            && !work.has_open_calls
            && self.turns.is_rest_due(work)
            && !self.gateway.is_asking()
    }

    pub(super) fn awaits_rest_step(&self) -> bool {
        !self.gateway.is_held() && (self.rest.held.is_some() || self.may_rest() && self.seems_at_rest())
    }

    /// Whether its screen is still, and it is ready for keys.
    pub fn seems_at_rest(&self) -> bool {
        self.is_still() && self.console.awaits_keys()
    }

    /// Whether it is at its prompt, or asks about a tool call. One that runs a call keeps drawing.
    pub fn awaits_user(&self) -> bool {
        self.is_at_rest() || self.gateway.has_open_calls() && !self.gateway.is_asking() && self.seems_at_rest()
    }

    /// Whether it has had its step at its prompt, and has been given nothing to do since.
    fn is_at_rest(&self) -> bool {
        !self.turns.is_rest_due(self.work())
    }

    /// Lets go of keys that have waited too long. Returns how soon to call this again.
    pub(super) fn watch_for_rest(&mut self) -> Option<Duration> {
        if self.gateway.is_asking() {
            self.rest.last_asked = Instant::now();
        }
        if self.rest.held.as_ref().is_some_and(|held| held.since.elapsed() > HOLD_TIMEOUT) {
            self.release_keys();
        }
        (self.rest.held.is_some() || self.may_rest()).then_some(STILL_TIME / 4)
    }

    /// Gives the agent some input, after a step if it is the start of a prompt.
    pub fn type_in(&mut self, bytes: &[u8]) {
        let keys = self.console.terminal.map(|_| self.keyboard.keys_in(bytes)).unwrap_or_default();
        // These agents would wait for a shell's `fg`, and there is no shell.
        if keys == [Key::Suspend] && self.profile.is_chosen {
            return self
                .console
                .subscribers
                .remark("Ctrl-Z has no shell to return to; Ctrl-] leaves the agent running".to_owned());
        }
        let work = self.work();
        let is_due = self.turns.is_rest_due(work) || self.rest.since.elapsed() > STALE_TIME;
        let starts_line = is_due
            && keys.iter().any(|key| matches!(key, Key::Text(_) | Key::Other))
            && self.turns.is_before_a_line()
            && !self.gateway.is_held()
            && !self.gateway.is_asking()
            && (!work.has_open_calls || self.is_still())
            && self.console.awaits_keys();
        let is_first = self.rest.held.is_none();
        let held =
            self.rest.held.get_or_insert_with(|| Held { since: Instant::now(), bytes: Vec::new(), keys: Vec::new() });
        held.bytes.extend(bytes);
        held.keys.extend(keys);
        if is_first && !starts_line {
            self.release_keys();
        }
    }

    pub(super) fn release_keys(&mut self) {
        let Some(Held { bytes, keys, .. }) = self.rest.held.take() else { return };
        let work = self.work();
        keys.into_iter().for_each(|key| self.turns.press(key, work));
        self.console.feed(&bytes);
    }

    /// Call this at the capture of a step. One for a command counts as a rest too, if the agent was resting.
    pub(crate) fn note_step(&mut self, step: u64, is_for_rest: bool) {
        if is_for_rest || self.is_at_rest() && self.turns.is_before_a_line() {
            self.turns.note_rest(step, self.work());
            self.rest.since = Instant::now();
        }
    }
}
