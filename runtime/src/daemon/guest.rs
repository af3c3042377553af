//! Lets the executable keep something of its own in the daemon, which uses it as any client does.

use serde_json::Value;

use crate::api::Update;
use crate::runtime::Caller;
use crate::{Error, Keys};

/// Serves the routes under `session/`.
pub trait Guest: Send + Sync {
    fn perform(&self, route: &str, request: Value, visitor: &Visitor) -> Result<Value, Error>;
    /// Whether the daemon must stay though it has no client.
    fn is_busy(&self) -> bool;
    fn note_discarded(&self, branch: &str);
    /// Returns once it has put its work into steps. The daemon answers until then.
    fn stop(&self);
    /// The daemon hasn't stopped after all.
    fn resume(&self);
}

/// The client of one of a guest's routes.
pub struct Visitor<'a>(pub(super) &'a dyn Caller);

impl Visitor<'_> {
    /// Waits for a client that is far behind.
    pub fn tell(&self, update: Update) {
        self.0.tell(update);
        self.0.await_room();
    }

    pub fn has_left(&self) -> bool {
        self.0.hung_up().has_rung()
    }

    pub fn keys(&self) -> Keys {
        self.0.keys()
    }
}
