//! Reads a response of any protocol as far as it can be read.
//!
//! Each protocol's reader takes the calls that it understands out of the JSON, and raises a doubt about what it doesn't.
//! A record uses what was found. A gate also needs there to be no doubt, and no call in what is left.

use coppice_trace::model::{Protocol, Reply, StopReason, ToolCall, Usage};
use serde_json::Value;

use super::body::Body;
use crate::codec::codec;

/// The longest name of a kind that a doubt quotes.
const MAX_KIND: usize = 60;

/// What a response holds, as far as it came.
#[derive(Default)]
pub struct Reading {
    pub reply: Reply,
    pub usage: Option<Usage>,
    /// Whether the model had finished.
    pub is_whole: bool,
    /// Why it stopped, with the server's own word for that.
    pub stop: Option<(StopReason, String)>,
    /// What the model or its server said in place of an answer that was refused.
    pub refusal: String,
    /// The id under which the server keeps it.
    pub id: Option<String>,
    /// For each call, the form of its arguments and its tool's namespace.
    pub(crate) details: Vec<(Form, Option<String>)>,
    /// The first reason to think that an agent could find other calls than `reply` has.
    pub(crate) doubt: Option<String>,
    /// The server's own sum of tokens, which may count more than its parts.
    pub(crate) stated_total: u64,
    /// How much the model wrote, thoughts and arguments included.
    pub(crate) written_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    /// A JSON object.
    Object,
    Free,
}

pub fn read(protocol: Protocol, bytes: &[u8]) -> Reading {
    let mut reading = Reading::take_from(protocol, &mut Body::tidied(protocol, bytes));
    if reading.written_bytes == 0 && (reading.doubt.is_some() || !reading.is_whole) {
        reading.written_bytes = bytes.len();
    }
    reading
}

impl Reading {
    pub(crate) fn take_from(protocol: Protocol, Body { values, is_stream, .. }: &mut Body) -> Self {
        let mut reading = Self { is_whole: !*is_stream && !values.is_empty(), ..Self::default() };

        codec(protocol).read(&mut reading, values, *is_stream);
        reading
    }

    pub(crate) fn add_call(&mut self, mut call: ToolCall, form: Form, namespace: Option<String>) {
        if form == Form::Object && call.arguments.is_empty() {
            call.arguments = "{}".to_owned();
        }
        self.reply.tool_calls.push(call);
        self.details.push((form, namespace));
    }

    /// Notes why the model stopped, if `word` says so. Once it has refused, that stands.
    pub(crate) fn stop_for(&mut self, word: &Value, meaning: impl Fn(&str) -> StopReason) {
        let has_refused = matches!(self.stop, Some((StopReason::Refused, _)));
        if let Some(word) = word.as_str().filter(|word| !word.is_empty() && !has_refused) {
            self.stop = Some((meaning(word), word.to_owned()));
        }
    }

    /// Adds to the words with which the model refuses, in a protocol that has a place for those.
    pub(crate) fn refuse_with(&mut self, words: &Value) {
        if let Some(words) = words.as_str().filter(|words| !words.is_empty()) {
            self.refusal += words;
            self.stop = Some((StopReason::Refused, "refusal".to_owned()));
        }
    }

    pub(crate) fn doubt(&mut self, why: &str) {
        self.doubt.get_or_insert_with(|| why.to_owned());
    }

    /// `what` is such as "an event".
    pub(crate) fn doubt_kind(&mut self, what: &str, kind: &Value) {
        let is_name = |kind: &&str| kind.len() <= MAX_KIND && kind.bytes().all(|byte| byte.is_ascii_graphic());
        match kind.as_str().filter(is_name) {
            Some(kind) => self.doubt(&format!("it has {what} of the unknown type {kind}")),
            None => self.doubt(&format!("it has {what} of no known type")),
        }
    }

    /// Raises a doubt unless a whole response has this list, or is an error.
    pub(crate) fn expect_list(&mut self, response: &Value, name: &str) {
        if !response[name].is_array() && (response["error"].is_null() || !response[name].is_null()) {
            self.doubt(&format!("it has no list of {name}, so it isn't in its request's protocol"));
        }
    }
}

/// Whether an event only keeps the connection open, or reports a failure.
pub(crate) fn is_ping_or_error(event: &Value) -> bool {
    match event["type"].as_str() {
        _ if !event["choices"].is_null() => false,
        Some(kind) => ["ping", "keepalive", "error"].contains(&kind),
        None => !event["error"].is_null() || event.as_object().is_some_and(|fields| fields.is_empty()),
    }
}

/// Whether two texts are the same arguments, however they are spaced.
pub(crate) fn are_alike(one: &str, other: &str) -> bool {
    one == other || crate::json::parse(one).is_ok_and(|one| crate::json::parse(other) == Ok(one))
}
