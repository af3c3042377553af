//! The clients that follow a branch's spawned commands. The branch owns the list, so they outlast a suspended machine.

use std::sync::{Arc, Weak};

use coppice_runtime::api::Update;
use coppice_trace::spawned::Exited;
use parking_lot::Mutex;

use crate::wakeup::Wakeup;

/// A command waits while each of its followers is this far behind.
const BEHIND_BYTES: usize = 1 << 20;
/// One that is this far behind another is dropped.
const MAX_BYTES: usize = 64 << 20;

/// Why a follower's output has stopped.
#[derive(Clone)]
pub enum Pause {
    Exited(Exited),
    /// The machine was saved whole, so the command goes on in the next.
    Suspended,
    /// The machine has ended with the command.
    Lost,
    FellBehind,
}

#[derive(Default)]
struct Queue {
    output: Vec<Update>,
    bytes: usize,
    pause: Option<Pause>,
}

pub struct Follower {
    id: String,
    queue: Mutex<Queue>,
    /// Set while there is something to take.
    pub news: Wakeup,
}

impl Follower {
    /// The output that has come, and what came after it.
    pub fn take(&self) -> (Vec<Update>, Option<Pause>) {
        let mut queue = self.queue.lock();
        self.news.clear();
        let Queue { output, pause, .. } = std::mem::take(&mut *queue);
        (output, pause)
    }

    fn change(&self, change: impl FnOnce(&mut Queue)) {
        let mut queue = self.queue.lock();
        if matches!(queue.pause, None | Some(Pause::Suspended)) {
            change(&mut queue);
            self.news.set();
        }
    }
}

#[derive(Default)]
pub struct Followers(Mutex<Vec<Weak<Follower>>>);

impl Followers {
    /// It follows until it is dropped.
    pub(super) fn add(&self, id: &str) -> Arc<Follower> {
        let follower = Arc::new(Follower { id: id.to_owned(), queue: Mutex::default(), news: Wakeup::default() });
        self.0.lock().push(Arc::downgrade(&follower));
        follower
    }

    /// Those of one command, or of all.
    fn of(&self, id: Option<&str>) -> Vec<Arc<Follower>> {
        let mut all = self.0.lock();
        all.retain(|follower| follower.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).filter(|follower| id.is_none_or(|id| id == follower.id)).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.of(None).is_empty()
    }

    pub fn pause(&self, id: Option<&str>, pause: &Pause) {
        self.of(id).iter().for_each(|follower| follower.change(|queue| queue.pause = Some(pause.clone())));
    }

    pub(super) fn have_room(&self, id: &str) -> bool {
        let all = self.of(Some(id));
        all.is_empty() || all.iter().any(|follower| follower.queue.lock().bytes < BEHIND_BYTES)
    }

    pub(super) fn tell(&self, id: &str, update: &Update, bytes: usize) {
        for follower in self.of(Some(id)) {
            follower.change(|queue| match queue.bytes + bytes {
                ..=MAX_BYTES => {
                    queue.output.push(update.clone());
                    queue.bytes += bytes;
                }
                _ => *queue = Queue { pause: Some(Pause::FellBehind), ..Queue::default() },
            });
        }
    }
}
