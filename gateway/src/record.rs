//! Turns what has passed through into events. This runs while the model thinks, off the path of the bytes.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use coppice_protocols::Endpoint;
use coppice_protocols::conversation::{Conversation, Part};
use coppice_protocols::layout::Layout;
use coppice_protocols::reply::Reading;
use coppice_trace::effect::Reversibility;
use coppice_trace::model::{ModelRequest, ModelResponse, Response, Source, Usage};
use coppice_trace::{Content, Event, Objects, Pin, Rope, Writer};
use serde::{Deserialize, Serialize};

use crate::answer::Progress;
use crate::request::Request;
use crate::steering::Edits;

/// How many conversations are followed at once. An agent with sub-agents keeps several going.
pub const MAX_THREADS: usize = 8;

pub enum Entry {
    Request(u64, Endpoint, Bytes),
    Response(Outcome),
    ApiCall {
        request: Arc<Request>,
        progress: Progress,
        /// The model's response that it was the first to fetch from the background.
        fetched: Option<Reading>,
    },
    Event(Event),
    /// An API call whose response is in the store already.
    Stored {
        event: Event,
        _body: Pin,
    },
}

pub struct Outcome {
    pub call: u64,
    pub endpoint: Option<Endpoint>,
    pub source: Source,
    pub edits: Edits,
    pub progress: Progress,
    pub reading: Reading,
    /// What it costs the budget.
    pub tokens: u64,
    /// Of its tool calls, if they were decided.
    pub marks: Vec<Reversibility>,
    pub is_withheld: bool,
}

pub fn api_call(request: &Request, response: Response, usage: Option<Usage>) -> Event {
    let (method, path) = (request.head.method.clone(), request.head.path().to_owned());
    Event::ApiCall { method, path, digest: request.digest(), usage, response, mark: Reversibility::Irreversible }
}

/// `endpoint` is None for a request that is no step.
pub fn store_body(writer: &mut Writer, endpoint: Option<&Endpoint>, body: &[u8]) -> Result<Rope> {
    let strands = endpoint.map_or_else(|| vec![vec![body]], |endpoint| Layout::of(endpoint, body).strands());
    Ok(Rope::store(writer, &strands)?)
}

/// The latest request of one conversation.
#[derive(Clone, Serialize, Deserialize)]
pub struct Thread {
    pub call: u64,
    pub body: Rope,
    /// None in a store of version 1. It is then taken to be that of the request which is compared with it.
    #[serde(default)]
    endpoint: Option<Endpoint>,
    #[serde(skip)]
    conversation: Option<Arc<Conversation>>,
}

/// The agent's recent conversations. The latest is last.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Threads(pub Vec<Thread>);

impl Threads {
    pub fn events(&mut self, entry: &Entry, writer: &mut Writer) -> Result<Vec<Event>> {
        Ok(match entry {
            Entry::Request(call, endpoint, body) => self.request_events(*call, endpoint, body, writer)?,
            Entry::Response(outcome) => response_events(outcome, writer)?,
            Entry::Event(event) | Entry::Stored { event, .. } => vec![event.clone()],
            Entry::ApiCall { request, progress, fetched } => {
                let fetching = api_call(request, progress.store(writer)?, fetched.as_ref().and_then(|it| it.usage));
                [fetching].into_iter().chain(fetched.iter().flat_map(|reading| tool_calls(reading, &[]))).collect()
            }
        })
    }

    /// Takes out the thread that a request goes on from.
    fn take_earlier(
        &mut self,
        new: &Conversation,
        endpoint: &Endpoint,
        objects: &impl Objects,
    ) -> Result<Option<(u64, Arc<Conversation>)>> {
        for is_it in [Conversation::extends, Conversation::follows] {
            for index in (0..self.0.len()).rev() {
                let thread = &mut self.0[index];
                let earlier = match &thread.conversation {
                    Some(known) => known,
                    None => {
                        let (endpoint, body) =
                            (thread.endpoint.as_ref().unwrap_or(endpoint), thread.body.read(objects)?);
                        thread.conversation.insert(Conversation::of(&Layout::of(endpoint, &body)).into())
                    }
                };
                if is_it(new, earlier) {
                    let thread = self.0.remove(index);
                    return Ok(thread.conversation.map(|earlier| (thread.call, earlier)));
                }
            }
        }
        Ok(None)
    }

    fn request_events(
        &mut self,
        call: u64,
        endpoint: &Endpoint,
        body: &[u8],
        writer: &mut Writer,
    ) -> Result<Vec<Event>> {
        let layout = Layout::of(endpoint, body);
        let (new, body) = (Conversation::of(&layout), Rope::store(writer, &layout.strands())?);
        let earlier = self.take_earlier(&new, endpoint, writer)?;
        let extended = earlier.as_ref().filter(|(_, earlier)| new.extends(earlier));

        // Some servers give every call the same id, so ids decide only where places can't.
        let known: HashSet<_> = match (&earlier, extended) {
            (Some((_, earlier)), None) => earlier.messages.iter().flat_map(|message| message.result_ids()).collect(),
            _ => HashSet::new(),
        };
        let mut events = Vec::new();
        let fresh = &new.messages[extended.map_or(0, |(_, earlier)| earlier.messages.len())..];
        for part in fresh.iter().flat_map(|message| &message.parts) {
            if let Part::Result { id, text, is_error } = part
                && !known.contains(&**id)
            {
                let output = Content::store(writer, text.as_bytes())?;
                events.push(Event::ToolResult { id: id.clone(), is_error: *is_error, output });
            }
        }
        let broken = earlier.as_ref().filter(|_| extended.is_none());
        let mut request =
            ModelRequest::new(call, endpoint.protocol, new.model.clone(), new.messages.len() as u64, body);
        request.path.clone_from(&endpoint.path);
        request.retry_of = extended.filter(|_| fresh.is_empty()).map(|(call, _)| *call);
        request.prefix_break = broken.and_then(|(call, earlier)| new.break_from(earlier, *call));
        events.push(Event::ModelRequest(request));
        self.0.push(Thread { call, body, endpoint: Some(endpoint.clone()), conversation: Some(new.into()) });
        self.0.drain(..self.0.len().saturating_sub(MAX_THREADS));
        Ok(events)
    }
}

/// A call that has no mark is reversible.
fn tool_calls(reading: &Reading, marks: &[Reversibility]) -> impl Iterator<Item = Event> {
    let marks = marks.iter().cloned().chain(std::iter::repeat(Reversibility::Reversible));
    reading.reply.tool_calls.iter().cloned().zip(marks).map(|(call, mark)| Event::ToolCall { call, mark })
}

fn response_events(outcome: &Outcome, writer: &mut Writer) -> Result<Vec<Event>> {
    let Outcome { call, endpoint, source, edits, progress, reading, marks, is_withheld, .. } = outcome;
    let usage = reading.usage.filter(|_| *source == Source::Upstream);
    let text = [&reading.reply.text, &reading.refusal].into_iter().filter(|text| !text.is_empty());
    let text = Vec::from_iter(text.map(String::as_str)).join("\n");
    let mut response = ModelResponse::new(*call, *source, progress.store(writer)?, text, usage);
    response.sent = edits.body.as_ref().map(|body| store_body(writer, endpoint.as_ref(), body)).transpose()?;
    (response.sent_to, response.said, response.withheld) = (edits.path.clone(), edits.said.clone(), *is_withheld);
    response.stop_reason = reading.stop.as_ref().map(|(reason, _)| *reason);
    response.first_byte_us = progress.first_byte.map(|time| time.as_micros() as u64);
    response.duration_us = progress.duration.as_micros() as u64;
    let calls = tool_calls(reading, marks).filter(|_| !is_withheld);
    Ok([Event::ModelResponse(response)].into_iter().chain(calls).collect())
}
