//! All that differs between the protocols.
//!
//! A default is what most of them do. The methods that a gate or a budget relies on have none, so a new protocol has to
//! decide each of those.

use coppice_trace::model::{Protocol, Reply};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::ask::{Prompt, Tool};
use crate::conversation::Message;
use crate::endpoint::Vendor;
use crate::layout::{self, Edit, Fields, Layout};
use crate::reply::{Reading, Supplied, ToolResult};
use crate::{chat, gemini, messages, responses};

/// How a response is sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delivery {
    Whole,
    /// As server-sent events.
    Events,
    /// As the items of one JSON array.
    Array,
}

/// One protocol's paths and JSON. It has no state.
pub trait Codec {
    // Where a request goes.

    fn vendor(&self) -> Vendor;

    /// Where its vendor takes a request for a model's next message.
    fn path(&self, model: &str, is_streamed: bool) -> String;

    /// Whether a path, in [`segments`](crate::segments), ends as [`Codec::path`] does.
    fn is_at(&self, path: &[&str]) -> bool;

    /// The headers that its vendor demands, besides the key.
    fn headers(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    // Reading a request.

    /// The field that holds the messages.
    fn messages_field(&self) -> &'static str;

    /// The fields that may hold the system prompt.
    fn system_fields(&self) -> &'static [&'static str];

    fn model(&self, request: &Layout) -> Option<String> {
        layout::read(&request.fields, "model")
    }

    fn delivery(&self, request: &Layout) -> Delivery {
        if layout::read(&request.fields, "stream") == Some(true) { Delivery::Events } else { Delivery::Whole }
    }

    fn message(&self, message: &Value) -> Message;

    /// Whether a request asks for a response that has to be fetched later.
    fn is_in_background(&self, request: &Layout) -> bool;

    // Editing a request.

    /// The path and the edits with which a request asks another model.
    fn with_model(&self, request: &Layout, model: &str) -> (Option<String>, Vec<Edit>) {
        (None, request.with_model_field(model))
    }

    /// Sets a field such as `temperature`, wherever the protocol keeps it. Null takes it out.
    fn set(&self, fields: &mut Fields<Box<RawValue>>, name: &str, value: &Value) {
        layout::set(fields, name, value);
    }

    /// What to put around a string that stands for the whole list of messages, to make an item of it.
    fn around_sole_message(&self) -> [&'static str; 2] {
        ["", ""]
    }

    /// Whether a user's message may be added at a request's end.
    fn takes_user_message(&self, _request: &Layout) -> bool {
        true
    }

    /// Whether a user's message may come right after a system message.
    fn may_follow_instruction(&self) -> bool {
        true
    }

    /// The edits without which the server wouldn't cache a request.
    fn cache_marks(&self, _request: &Layout) -> Vec<Edit> {
        Vec::new()
    }

    // Reading a response.

    /// Gives each streamed call a place of its own, however the server numbered them. Returns whether all had one.
    fn tidy_stream(&self, events: &mut Vec<Value>) -> bool;

    /// Takes what it understands out of a whole response or its events, and raises a doubt about the rest.
    fn read(&self, reading: &mut Reading, values: &mut [Value], is_stream: bool);

    /// What one event of a stream adds to the reply's text.
    fn text_of_event(&self, event: &Value) -> String;

    // Writing messages.

    /// A response as the messages of a later request. `is_stored` says whether the server keeps its responses.
    fn turn(&self, whole: Option<Value>, events: &[Value], is_stored: bool) -> Vec<Value>;

    /// The top-level fields that a request needs if it answers the calls of this response.
    fn fields_after(&self, _values: &[Value]) -> Map<String, Value> {
        Map::new()
    }

    /// A turn of the model's that has no more than a reply does.
    fn plain_turn(&self, reply: &Reply, model: &str) -> Vec<Value>;

    fn user_message(&self, text: &str) -> Value;

    /// The answer to a call in the message `caller`. None if that call takes a kind of result that coppice can't write.
    fn tool_result(&self, result: &ToolResult, caller: &Value) -> Option<Value>;

    /// The messages that carry the results of one turn's calls.
    fn messages_with(&self, results: Vec<Value>) -> Vec<Value>;

    // Writing whole requests and responses.

    /// The JSON of a request's field `tools`.
    fn tools(&self, tools: &[Tool]) -> String;

    /// The body, without tools, that asks for the model's turn after `messages`: the prompt's history in this protocol.
    fn request(&self, prompt: &Prompt, model: &str, most_tokens: Option<u64>, messages: Vec<Value>) -> Value;

    /// The whole response, and the events that stream it. Null stands for `[DONE]`.
    fn response(&self, supplied: &Supplied) -> (Value, Vec<Value>);
}

pub fn codec(protocol: Protocol) -> &'static dyn Codec {
    protocol.select::<&dyn Codec>(&chat::Chat, &responses::Responses, &messages::Messages, &gemini::Gemini)
}
