use bytes::Bytes;
use coppice_trace::Id;
use coppice_trace::model::Protocol;

use crate::http::{Head, Refusal};
use crate::route::{Purpose, Route};

/// The most of a path that a message shows.
const MAX_SHOWN: usize = 200;

/// A whole request of the agent's.
pub struct Request {
    pub head: Head,
    pub body: Bytes,
    pub route: Route,
    /// None unless it asks a model for its next message.
    pub protocol: Option<Protocol>,
}

impl Request {
    pub fn new(mut head: Head, body: Bytes) -> Result<Self, Refusal> {
        let route = Route::of(&head, &body);
        let protocol = if let Purpose::Step(protocol) = route.purpose { Some(protocol) } else { None };
        let body = if protocol.is_some() { head.decompress(body)? } else { body };
        Ok(Self { head, body, route, protocol })
    }

    pub fn digest(&self) -> Id {
        Id::of(format!("{} {}", self.head.target, Id::of(&self.body)).as_bytes())
    }

    pub fn title(&self) -> String {
        title(&self.head.method, self.head.path())
    }
}

/// A request's name in a message. It leaves out the query, which may hold a key.
pub fn title(method: &str, path: &str) -> String {
    format!("{method} {path}").escape_default().take(MAX_SHOWN).collect()
}
