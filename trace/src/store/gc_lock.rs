//! Keeps `gc` from removing what is in use. A writer holds this lock shared, and a removal needs it alone.
//!
//! It is no `RwLock`, since its guards move between threads, and a holder may take it again while `gc` waits.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::Store;
use crate::{Content, Id};

#[derive(Default)]
pub(super) struct GcLock {
    state: Mutex<State>,
    changed: Condvar,
    pins: Mutex<Vec<Weak<Root>>>,
}

#[derive(Default)]
struct State {
    phase: Phase,
    users: usize,
    /// They become users when the sweep ends, so that the next sweep can't overtake them.
    waiting: usize,
    sweeps: u64,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Phase {
    #[default]
    Open,
    SweepWanted,
    Sweeping,
}

/// No object or layer is removed while this exists.
pub struct InUse<'a> {
    lock: &'a GcLock,
    _taker: Arc<()>,
}

thread_local! {
    /// Each [`InUse`] that this thread took has a copy.
    static TAKER: Arc<()> = Arc::default();
}

/// The sole use of the store: no [`InUse`] or writer exists meanwhile.
pub struct Sweep<'a>(&'a GcLock);

/// Something stored that no ref need reach.
#[derive(Clone, Copy)]
pub enum Root {
    Commit(Id),
    /// A process image.
    Image(Id),
    Tree(Id),
    Content(Content),
}

/// `gc` keeps its root for as long as it exists, without being held up.
pub type Pin = Arc<Root>;

impl GcLock {
    fn share(&self, waits_from: Phase) -> InUse<'_> {
        let mut state = self.state.lock();
        if state.phase >= waits_from {
            let sweeps = state.sweeps;
            state.waiting += 1;
            self.changed.wait_while(&mut state, |state| state.sweeps == sweeps);
        } else {
            state.users += 1;
        }
        self.guard()
    }

    fn guard(&self) -> InUse<'_> {
        InUse { lock: self, _taker: TAKER.with(Arc::clone) }
    }

    /// For a writer, whose maker mostly has the lock already and so would only wait for itself.
    pub(super) fn share_again(&self) -> InUse<'_> {
        self.share(Phase::Sweeping)
    }
}

impl InUse<'_> {
    /// This must have been held since the root was stored or found.
    pub fn pin(&self, root: Root) -> Pin {
        let (pin, mut pins) = (Arc::new(root), self.lock.pins.lock());
        if pins.len() == pins.capacity() {
            pins.retain(|pin| pin.strong_count() > 0);
        }
        pins.push(Arc::downgrade(&pin));
        pin
    }
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        let mut state = self.lock.state.lock();
        state.users -= 1;
        if state.users == 0 && state.phase == Phase::SweepWanted {
            self.lock.changed.notify_all();
        }
    }
}

impl Drop for Sweep<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.users += std::mem::take(&mut state.waiting);
        (state.phase, state.sweeps) = (Phase::Open, state.sweeps + 1);
        self.0.changed.notify_all();
    }
}

impl Store {
    /// For all that reads objects or layers, or stores some that no ref names yet. It lets a sweep that waits go first,
    /// unless that sweep is waiting for this very thread.
    pub fn in_use(&self) -> InUse<'_> {
        let is_user = TAKER.with(|taker| Arc::strong_count(taker) > 1);
        self.gc_lock.share(if is_user { Phase::Sweeping } else { Phase::SweepWanted })
    }

    /// Like [`Store::in_use`], unless that would have to wait.
    pub fn try_in_use(&self) -> Option<InUse<'_>> {
        let mut state = self.gc_lock.state.lock();
        (state.phase == Phase::Open).then(|| {
            state.users += 1;
            self.gc_lock.guard()
        })
    }

    /// Holds new users up for at most `timeout`, while it waits for the present ones to finish.
    pub fn try_sweep(&self, timeout: Duration) -> Option<Sweep<'_>> {
        let mut state = self.gc_lock.state.lock();
        if state.phase != Phase::Open {
            return None;
        }
        state.phase = Phase::SweepWanted;
        self.gc_lock.changed.wait_while_for(&mut state, |state| state.users > 0, timeout);
        let is_alone = state.users == 0;
        if is_alone {
            state.phase = Phase::Sweeping;
        }
        drop(state);
        // Dropping it lets in those who waited.
        Some(Sweep(&self.gc_lock)).filter(|_| is_alone)
    }

    pub fn pinned(&self) -> Vec<Root> {
        self.gc_lock.pins.lock().iter().filter_map(Weak::upgrade).map(|pin| *pin).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    fn await_state(store: &Store, holds: impl Fn(&State) -> bool) {
        while !holds(&store.gc_lock.state.lock()) {
            thread::yield_now();
        }
    }

    fn with_store(test: impl FnOnce(&Store)) {
        let folder = tempfile::tempdir().unwrap();
        test(&Store::open(folder.path()).unwrap());
    }

    #[test]
    fn a_user_can_go_on_while_a_sweep_waits_for_it() {
        with_store(|store| {
            let user = store.in_use();
            thread::scope(|scope| {
                let sweeper = scope.spawn(|| store.try_sweep(LONG).is_some());
                await_state(store, |state| state.phase == Phase::SweepWanted);
                assert!(store.try_in_use().is_none());
                drop((store.in_use(), store.writer()));
                drop(user);
                assert!(sweeper.join().unwrap());
            });
        });
    }

    #[test]
    fn one_who_waited_gets_in_before_the_next_sweep() {
        with_store(|store| {
            let sweep = store.try_sweep(LONG).unwrap();
            thread::scope(|scope| {
                let waiter = scope.spawn(|| store.in_use());
                await_state(store, |state| state.waiting == 1);
                drop(sweep);
                assert!(store.try_sweep(Duration::ZERO).is_none());
                drop(waiter.join().unwrap());
            });
            assert!(store.try_sweep(Duration::ZERO).is_some());
        });
    }

    #[test]
    fn a_sweep_that_gives_up_holds_nobody_up() {
        with_store(|store| {
            let _user = store.in_use();
            assert!(store.try_sweep(Duration::from_millis(1)).is_none());
            assert!(store.try_in_use().is_some());
        });
    }
}
