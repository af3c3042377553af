//! How the executable adds routes to the daemon without the daemon depending on their code.

use serde_json::Value;

use crate::api::Update;
use crate::{Error, Keys};

/// Serves the routes under `session/`. It runs in the daemon's process, and uses the daemon as any client does.
pub trait Extension: Send + Sync {
    fn perform(&self, route: &str, request: Value, requester: &dyn Requester) -> Result<Value, Error>;
    /// Whether the daemon must stay though it has no client.
    fn is_busy(&self) -> bool;
    fn note_discarded(&self, branch: &str);
    /// Prepares for the daemon's end, and returns once its work is in steps. The daemon answers until then.
    fn stop(&self);
    /// Goes on after [`Extension::stop`], since the daemon hasn't stopped after all.
    fn resume(&self);
}

/// The client whose request an [`Extension`] is serving.
pub trait Requester: Sync {
    /// Sends an update, and waits if the client is far behind.
    fn tell(&self, update: Update);
    fn has_left(&self) -> bool;
    fn keys(&self) -> Keys;
}
