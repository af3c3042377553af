//! A branch's lock, and the ways to wait for it.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use coppice_machine::Wakeup;
use parking_lot::{ArcMutexGuard, Mutex, RawMutex};

/// How often a thread that waits for the lock looks at what its holder is doing.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A wait this long is logged, so that a hang leaves a trace.
const LONG_WAIT: Duration = Duration::from_secs(30);

/// A mutex whose holder can say that it is busy with work that may never end, such as a command or the wait for a verdict.
/// Others can then give up, or interrupt that work.
#[derive(Default)]
pub struct BranchLock<T> {
    value: Arc<Mutex<T>>,
    usage: Arc<Mutex<Usage>>,
}

#[derive(Default)]
struct Usage {
    /// What interrupts each piece of such work.
    interrupts: Vec<Arc<Wakeup>>,
    last_released: Option<Instant>,
}

pub struct LockGuard<T> {
    value: ArcMutexGuard<RawMutex, T>,
    usage: Arc<Mutex<Usage>>,
}

/// Marks a branch as busy until it is dropped. Several can exist at once.
pub struct Busy {
    interrupt: Arc<Wakeup>,
    usage: Arc<Mutex<Usage>>,
}

impl<T> BranchLock<T> {
    fn guard(&self, value: ArcMutexGuard<RawMutex, T>) -> LockGuard<T> {
        LockGuard { value, usage: self.usage.clone() }
    }

    /// Waits for as long as it takes.
    pub fn lock(&self) -> LockGuard<T> {
        let value = self.value.try_lock_arc_for(LONG_WAIT).unwrap_or_else(|| {
            tracing::info!(is_busy = self.is_busy(), "has waited {LONG_WAIT:?} for the branch's lock");
            self.value.lock_arc()
        });
        self.guard(value)
    }

    /// Waits, unless the holder is or becomes busy.
    pub fn lock_unless_busy(&self) -> Option<LockGuard<T>> {
        while !self.is_busy() {
            if let Some(value) = self.value.try_lock_arc_for(POLL_INTERVAL) {
                return Some(self.guard(value));
            }
        }
        None
    }

    pub fn try_lock_for(&self, timeout: Duration) -> Option<LockGuard<T>> {
        self.value.try_lock_arc_for(timeout).map(|value| self.guard(value))
    }

    /// Waits, and meanwhile interrupts all that the holder is busy with.
    pub fn lock_interrupting(&self) -> LockGuard<T> {
        loop {
            self.usage.lock().interrupts.iter().for_each(|interrupt| interrupt.set());
            if let Some(value) = self.value.try_lock_arc_for(POLL_INTERVAL) {
                return self.guard(value);
            }
        }
    }

    /// Takes it without waiting, if nobody has held it for `time` and `is_wanted` holds of its value.
    pub fn try_lock_unused(&self, time: Duration, is_wanted: impl FnOnce(&T) -> bool) -> Option<LockGuard<T>> {
        let value = self.value.try_lock_arc()?;
        let is_unused = self.usage.lock().last_released.is_none_or(|last| last.elapsed() >= time);
        (is_unused && is_wanted(&value)).then(|| self.guard(value))
    }

    pub fn is_busy(&self) -> bool {
        !self.usage.lock().interrupts.is_empty()
    }
}

impl<T> LockGuard<T> {
    /// Says that the holder is busy with work which ends soon after `interrupt` is set.
    pub fn busy(&self, interrupt: &Arc<Wakeup>) -> Busy {
        self.usage.lock().interrupts.push(interrupt.clone());
        Busy { interrupt: interrupt.clone(), usage: self.usage.clone() }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let interrupts = &mut self.usage.lock().interrupts;
        if let Some(place) = interrupts.iter().position(|each| Arc::ptr_eq(each, &self.interrupt)) {
            interrupts.swap_remove(place);
        }
    }
}

impl<T> Drop for LockGuard<T> {
    fn drop(&mut self) {
        self.usage.lock().last_released = Some(Instant::now());
    }
}

impl<T> Deref for LockGuard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for LockGuard<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_gives_up_once_the_holder_becomes_busy() {
        let lock = BranchLock::<u8>::default();
        let guard = lock.lock();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| lock.lock_unless_busy().is_some());
            let _busy = guard.busy(&Arc::default());
            assert!(!waiter.join().unwrap());
        });
        drop(guard);
        assert!(lock.lock_unless_busy().is_some());
    }

    #[test]
    fn an_urgent_waiter_interrupts_all_that_the_holder_does() {
        let lock = BranchLock::<u8>::default();
        let mut guard = lock.lock();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| *lock.lock_interrupting());
            let interrupts: [Arc<Wakeup>; 2] = Default::default();
            let work = interrupts.each_ref().map(|interrupt| guard.busy(interrupt));
            while !interrupts.iter().all(|interrupt| interrupt.is_set()) {
                std::thread::yield_now();
            }
            *guard = 7;
            drop((work, guard));
            assert_eq!(waiter.join().unwrap(), 7);
        });
    }

    #[test]
    fn it_is_busy_until_the_last_piece_of_work_ends() {
        let (lock, interrupt) = (BranchLock::<u8>::default(), Arc::default());
        let guard = lock.lock();
        let (replay, command) = (guard.busy(&interrupt), guard.busy(&interrupt));
        drop(command);
        assert!(lock.is_busy());
        drop(replay);
        assert!(!lock.is_busy());
    }

    #[test]
    fn looking_whether_it_is_unused_is_no_use_of_it() {
        let (lock, hour) = (BranchLock::<u8>::default(), Duration::from_hours(1));
        assert!(lock.try_lock_unused(hour, |_| false).is_none());
        let guard = lock.try_lock_unused(hour, |_| true).unwrap();
        assert!(lock.try_lock_unused(Duration::ZERO, |_| true).is_none());
        drop(guard);
        assert!(lock.try_lock_unused(hour, |_| true).is_none());
        assert!(lock.try_lock_unused(Duration::ZERO, |_| true).is_some());
    }
}
