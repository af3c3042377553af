//! Ends a trial that hangs: when one call gets no answer, or nothing at all is counted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::tally::Tally;

/// Only ever tells a hang from a slow machine.
pub const TIMEOUT: Duration = Duration::from_secs(90);

/// The route of each call that is open, by its start.
#[derive(Clone, Default)]
pub struct Watchdog(Arc<Mutex<BTreeMap<(Instant, u64), &'static str>>>);

impl Watchdog {
    pub fn start(tally: Arc<Tally>) -> Self {
        let watchdog = Self::default();
        let calls = watchdog.0.clone();
        std::thread::spawn(move || {
            let (mut total, mut last_counted) = (0, Instant::now());
            let what = loop {
                std::thread::sleep(Duration::from_secs(1));
                if std::mem::replace(&mut total, tally.total()) != total {
                    last_counted = Instant::now();
                }
                let calls = calls.lock();
                if calls.keys().next().is_some_and(|(start, _)| start.elapsed() > TIMEOUT)
                    || last_counted.elapsed() > 2 * TIMEOUT
                {
                    break Vec::from_iter(calls.values().copied());
                }
            };
            eprintln!("{tally}Error: the trial hangs. These calls are open, oldest first: {what:?}");
            std::process::exit(1);
        });
        watchdog
    }

    pub fn timing<T>(&self, route: &'static str, call: impl FnOnce() -> T) -> T {
        let key = (Instant::now(), fastrand::u64(..));
        self.0.lock().insert(key, route);
        let outcome = call();
        self.0.lock().remove(&key);
        outcome
    }
}
