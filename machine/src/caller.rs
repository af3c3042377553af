//! The other end of an operation.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coppice_profiles::Variables;
use coppice_runtime::Keys;
use coppice_runtime::api::Update;

use crate::wakeup::Wakeup;

/// The longest between two looks at whether a client has caught up.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Tells a caller something from any thread.
pub type UpdateSender = Box<dyn Fn(Update) + Send>;

/// Whoever asked for an operation: where its output goes, and where its input comes from.
pub trait Caller: Sync {
    /// Never waits, so a client that stops reading holds up no lock. Whoever has much to tell asks for room first.
    fn tell(&self, update: Update);
    /// Set once the caller has left, or its work is to be interrupted.
    fn hung_up(&self) -> &Arc<Wakeup>;
    /// Asks for a command's input, and returns a pipe that it will come through.
    fn open_input(&self) -> Result<OwnedFd>;

    /// Tells output without the cost of encoding it. No other thread may tell anything meanwhile.
    fn tell_raw(&self, data: Vec<u8>) {
        self.tell(Update::Stdout { data });
    }

    fn keys(&self) -> Keys {
        Keys::default()
    }

    /// Its environment, of which a profile says what to use.
    fn variables(&self) -> Variables {
        Variables::new()
    }

    fn update_sender(&self) -> UpdateSender {
        Box::new(drop)
    }

    /// Whether it has read enough of what it was told to be told more.
    fn has_room(&self) -> bool {
        true
    }

    /// Returns once it has room or has left. That may be never, so no lock may be held.
    fn await_room(&self) {
        let mut interval = Duration::from_micros(250);
        while !self.has_room() && !self.hung_up().is_set() {
            std::thread::sleep(interval);
            interval = MAX_POLL_INTERVAL.min(2 * interval);
        }
    }

    fn warn(&self, message: String) {
        self.tell(Update::Warning { message });
    }

    fn remark(&self, message: String) {
        self.tell(Update::Remark { message });
    }
}

/// For work that no client asked for.
#[derive(Default)]
pub struct Nobody(Arc<Wakeup>);

impl Caller for Nobody {
    fn tell(&self, _: Update) {}

    fn hung_up(&self) -> &Arc<Wakeup> {
        &self.0
    }

    fn open_input(&self) -> Result<OwnedFd> {
        bail!("there is nobody to send input")
    }
}

/// Returns a function to call with the work done so far, which tells the caller now and then.
pub fn progress(caller: &dyn Caller, task: &'static str) -> impl FnMut(u64, Option<u64>) {
    let mut due = Instant::now() + Duration::from_millis(200);
    move |done, total| {
        if Instant::now() >= due && caller.has_room() {
            caller.tell(Update::Progress { task: task.to_owned(), done, total });
            due = Instant::now() + Duration::from_millis(100);
        }
    }
}
