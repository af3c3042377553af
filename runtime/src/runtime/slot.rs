//! A branch's place in the daemon, and the right to change it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_gateway::Keys;
use coppice_trace::{Event, Id};
use parking_lot::{ArcMutexGuard, Mutex, RawMutex};

use crate::agent::{Agent, Audience};
use crate::live::{Alarm, Door, Live, Pty, Recorder};
use crate::operations::Forward;

/// How often one who waits for a turn looks at what its holder is doing.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A branch name's place in the daemon, whether or not such a branch exists.
#[derive(Default)]
pub struct Slot {
    /// Held for the whole of any operation that changes the branch.
    pub(super) live: Arc<Mutex<Option<Live>>>,
    /// What others may ask without waiting for that.
    pub glance: Mutex<Glance>,
    pub audience: Arc<Audience>,
    /// The events that the journal has, and no commit yet.
    pub announced: Mutex<VecDeque<Event>>,
}

#[derive(Default)]
pub struct Glance {
    /// The sandbox's init, as the host numbers it.
    pub init: Option<i32>,
    /// Ends the command that is running.
    pub interrupt: Option<Arc<Alarm>>,
    /// While a command runs: what a session has added to its step.
    pub appended: Option<Vec<Event>>,
    pub terminal: Option<Arc<Pty>>,
    pub recorder: Option<Arc<Mutex<Recorder>>>,
    pub door: Option<Arc<Door>>,
    pub ports: Vec<Forward>,
    pub agent: Option<Arc<Agent>>,
    /// They are never stored.
    pub keys: Keys,
    /// The commit that the sandbox started from, which its later steps are worked out against.
    pub origin: Option<Id>,
    pub(super) last_turn: Option<Instant>,
}

/// The sole right to change a branch.
pub struct Turn {
    pub slot: Arc<Slot>,
    pub live: ArcMutexGuard<RawMutex, Option<Live>>,
    /// What a replay repeats was allowed when it was recorded.
    pub is_replay: bool,
}

impl Turn {
    pub(super) fn new(slot: Arc<Slot>, live: ArcMutexGuard<RawMutex, Option<Live>>) -> Self {
        Self { slot, live, is_replay: false }
    }

    pub fn of(slot: Arc<Slot>) -> Self {
        let live = slot.live.lock_arc();
        Self::new(slot, live)
    }

    /// Ends any command that is running, rather than wait for it.
    pub fn interrupting(slot: Arc<Slot>) -> Self {
        loop {
            if let Some(interrupt) = &slot.glance.lock().interrupt {
                interrupt.ring();
            }
            if let Some(live) = slot.live.try_lock_arc_for(POLL_INTERVAL) {
                return Self::new(slot, live);
            }
        }
    }

    pub(super) fn unless_busy(slot: Arc<Slot>) -> Option<Self> {
        while slot.glance.lock().interrupt.is_none() {
            if let Some(live) = slot.live.try_lock_arc_for(POLL_INTERVAL) {
                return Some(Self::new(slot, live));
            }
        }
        None
    }

    pub fn live(&mut self) -> Result<&mut Live> {
        self.live.as_mut().context("the branch isn't running")
    }

    /// Whoever needs the branch urgently meanwhile rings the alarm.
    pub fn interruptibly<T>(&self, alarm: &Arc<Alarm>, work: impl FnOnce() -> T) -> T {
        self.slot.glance.lock().interrupt = Some(alarm.clone());
        let result = work();
        self.slot.glance.lock().interrupt = None;
        result
    }

    pub fn agent(&self) -> Option<Arc<Agent>> {
        Some(self.live.as_ref()?.agent.as_ref()?.0.clone())
    }

    /// Ends the sandbox that was there.
    pub fn replace(&mut self, live: Option<Live>) {
        let mut glance = self.slot.glance.lock();
        glance.init = live.as_ref().map(Live::init_pid);
        glance.door = live.as_ref().map(|live| live.door.clone());
        glance.recorder = live.as_ref().map(|live| live.recorder.clone());
        glance.origin = live.as_ref().map(|live| live.origin);
        glance.agent = live.as_ref().and_then(|live| Some(live.agent.as_ref()?.0.clone()));
        drop(glance);
        *self.live = live;
        self.slot.audience.note_change();
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.slot.glance.lock().last_turn = Some(Instant::now());
    }
}
