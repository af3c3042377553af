//! The clients that follow a branch's agent, whichever sandbox it has at the time.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use anyhow::Result;
use parking_lot::Mutex;

use super::Bell;
use crate::api::Update;

/// With more updates unsent to some client, the agent's output waits in its pipes.
const MAX_QUEUED: usize = 64;

#[derive(Default)]
pub struct Audience(Mutex<Vec<Weak<Seat>>>);

pub struct Seat {
    bell: Arc<Bell>,
    wants_output: bool,
    news: Mutex<News>,
}

#[derive(Default)]
pub struct News {
    pub updates: Vec<Update>,
    /// The agent may have ended, paused or been replaced.
    pub has_changed: bool,
    pub is_dismissed: bool,
}

impl Seat {
    /// Readable when there is news.
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.0.as_fd()
    }

    pub fn take_news(&self) -> News {
        self.bell.silence();
        std::mem::take(&mut self.news.lock())
    }
}

impl Audience {
    pub fn join(&self, wants_output: bool) -> Result<Arc<Seat>> {
        let seat = Arc::new(Seat { bell: Bell::new()?, wants_output, news: Mutex::default() });
        self.0.lock().push(Arc::downgrade(&seat));
        Ok(seat)
    }

    fn post(&self, is_only_for_viewers: bool, change: impl Fn(&mut News)) {
        let mut seats = self.0.lock();
        seats.retain(|seat| seat.strong_count() > 0);
        for seat in seats.iter().filter_map(Weak::upgrade).filter(|seat| seat.wants_output || !is_only_for_viewers) {
            change(&mut seat.news.lock());
            seat.bell.ring();
        }
    }

    pub fn tell(&self, update: Update) {
        self.post(true, |news| news.updates.push(update.clone()));
    }

    /// An agent can cause any number of these, so a client that is far behind misses them.
    pub fn warn(&self, message: String) {
        let warning = Update::Warning { message };
        self.post(false, |news| news.updates.extend((news.updates.len() < 4 * MAX_QUEUED).then(|| warning.clone())));
    }

    pub fn note_change(&self) {
        self.post(false, |news| news.has_changed = true);
    }

    pub fn dismiss_viewers(&self) {
        self.post(true, |news| news.is_dismissed = true);
    }

    pub fn has_room(&self) -> bool {
        self.0.lock().iter().filter_map(Weak::upgrade).all(|seat| seat.news.lock().updates.len() < MAX_QUEUED)
    }
}
