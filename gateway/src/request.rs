//! A request that has arrived whole, and what it is for.

use bytes::Bytes;
use coppice_protocols::Endpoint;
use coppice_protocols::layout::Layout;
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
    pub endpoint: Option<Endpoint>,
}

impl Request {
    pub fn new(mut head: Head, body: Bytes) -> Result<Self, Refusal> {
        let route = Route::of(&head, &body);
        let Purpose::Step(protocol) = route.purpose else { return Ok(Self { head, body, route, endpoint: None }) };
        let (endpoint, body) = (Some(Endpoint::new(protocol, &head.target)), head.decompress(body)?);
        Ok(Self { head, body, route, endpoint })
    }

    pub fn protocol(&self) -> Option<Protocol> {
        self.endpoint.as_ref().map(|endpoint| endpoint.protocol)
    }

    pub fn layout(&self) -> Option<Layout<'_>> {
        self.endpoint.as_ref().map(|endpoint| Layout::of(endpoint, &self.body))
    }

    /// Its path and query. `path` takes the place of its own path, but not of its query.
    pub fn target_with(&self, path: Option<&str>) -> String {
        let Some(path) = path.and_then(|path| path.split('?').next()) else { return self.head.target.clone() };
        format!("{path}{}", &self.head.target[self.head.path().len()..])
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
