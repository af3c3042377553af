use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, eventfd};

/// A flag that one thread raises and another can wait for with `poll`.
#[derive(Default)]
pub struct Alarm(Mutex<(bool, Option<Arc<OwnedFd>>)>);

impl Alarm {
    pub fn ring(&self) {
        let mut state = self.0.lock();
        state.0 = true;
        if let Some(bell) = &state.1 {
            let _ = rustix::io::write(bell, &1u64.to_ne_bytes());
        }
    }

    pub fn has_rung(&self) -> bool {
        self.0.lock().0
    }

    /// Readable once the alarm has rung.
    pub fn bell(&self) -> std::io::Result<Arc<OwnedFd>> {
        let mut state = self.0.lock();
        let bell = Arc::new(eventfd(state.0.into(), EventfdFlags::CLOEXEC)?);
        Ok(state.1.insert(bell).clone())
    }
}
