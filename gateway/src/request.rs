use bytes::Bytes;
use coppice_trace::Id;
use coppice_trace::model::Protocol;

use crate::http::{Head, Refusal};

/// A whole request of the agent's.
pub struct Request {
    pub head: Head,
    pub body: Bytes,
    /// None unless it asks a model for its next message.
    pub protocol: Option<Protocol>,
}

impl Request {
    pub fn new(mut head: Head, body: Bytes) -> Result<Self, Refusal> {
        let protocol = match head.path().trim_start_matches("/v1").trim_matches('/') {
            _ if head.method != "POST" => None,
            "chat/completions" => Some(Protocol::Chat),
            "responses" => Some(Protocol::Responses),
            "messages" => Some(Protocol::Messages),
            _ => None,
        };
        let body = if protocol.is_some() { head.decompress(body)? } else { body };
        Ok(Self { head, body, protocol })
    }

    pub fn is_for_anthropic(&self) -> bool {
        let seems_so =
            || self.head.path().starts_with("/v1/messages") || self.head.header("anthropic-version").is_some();
        self.protocol.map_or_else(seems_so, |protocol| protocol == Protocol::Messages)
    }

    pub fn digest(&self) -> Id {
        Id::of(format!("{} {}", self.head.target, Id::of(&self.body)).as_bytes())
    }
}
