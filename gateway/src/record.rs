//! Turns what has passed through into events. This runs while the model thinks, off the path of the bytes.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use coppice_protocols::conversation::{Conversation, Part};
use coppice_protocols::layout::Layout;
use coppice_protocols::reply::Reading;
use coppice_trace::effect::Reversibility;
use coppice_trace::model::{ModelRequest, ModelResponse, Protocol, Response, Source};
use coppice_trace::{Content, Event, Objects, Pin, Rope, Writer};
use serde::{Deserialize, Serialize};

use crate::answer::Progress;
use crate::request::Request;

/// An agent with sub-agents keeps several conversations going.
pub const MAX_THREADS: usize = 8;

pub enum Entry {
    Request(u64, Protocol, Bytes),
    Response(Outcome),
    ApiCall(Arc<Request>, Progress),
    Event(Event),
    /// An API call whose response is in the store already.
    Stored {
        event: Event,
        _body: Pin,
    },
}

pub struct Outcome {
    pub call: u64,
    pub source: Source,
    pub edited: Option<Bytes>,
    pub said: Vec<String>,
    pub progress: Progress,
    pub reading: Reading,
    /// What it costs the budget.
    pub tokens: u64,
    /// Of its tool calls, if they were decided.
    pub marks: Vec<Reversibility>,
    pub is_withheld: bool,
}

pub fn api_call(request: &Request, response: Response) -> Event {
    let (method, path) = (request.head.method.clone(), request.head.path().to_owned());
    Event::ApiCall { method, path, digest: request.digest(), response, mark: Reversibility::Irreversible }
}

pub fn store_body(writer: &mut Writer, body: &[u8]) -> Result<Rope> {
    Ok(Rope::store(writer, &Layout::of(body).strands())?)
}

/// The latest request of one conversation.
#[derive(Clone, Serialize, Deserialize)]
pub struct Thread {
    pub call: u64,
    pub body: Rope,
    #[serde(skip)]
    conversation: Option<Arc<Conversation>>,
}

/// The latest is last.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Threads(pub Vec<Thread>);

impl Threads {
    pub fn events(&mut self, entry: &Entry, writer: &mut Writer) -> Result<Vec<Event>> {
        Ok(match entry {
            Entry::Request(call, protocol, body) => self.request_events(*call, *protocol, body, writer)?,
            Entry::Response(outcome) => response_events(outcome, writer)?,
            Entry::Event(event) | Entry::Stored { event, .. } => vec![event.clone()],
            Entry::ApiCall(request, progress) => vec![api_call(request, progress.store(writer)?)],
        })
    }

    /// Takes out the thread that a request goes on from.
    fn take_earlier(&mut self, new: &Conversation, objects: &impl Objects) -> Result<Option<(u64, Arc<Conversation>)>> {
        for is_it in [Conversation::extends, Conversation::follows] {
            for index in (0..self.0.len()).rev() {
                let thread = &mut self.0[index];
                let earlier = match &thread.conversation {
                    Some(known) => known,
                    None => {
                        thread.conversation.insert(Conversation::of(&Layout::of(&thread.body.read(objects)?)).into())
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
        protocol: Protocol,
        body: &[u8],
        writer: &mut Writer,
    ) -> Result<Vec<Event>> {
        let layout = Layout::of(body);
        let (new, body) = (Conversation::of(&layout), Rope::store(writer, &layout.strands())?);
        let earlier = self.take_earlier(&new, writer)?;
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
        let mut request = ModelRequest::new(call, protocol, new.model.clone(), new.messages.len() as u64, body);
        request.retry_of = extended.filter(|_| fresh.is_empty()).map(|(call, _)| *call);
        request.prefix_break = broken.and_then(|(call, earlier)| new.break_from(earlier, *call));
        events.push(Event::ModelRequest(request));
        self.0.push(Thread { call, body, conversation: Some(new.into()) });
        self.0.drain(..self.0.len().saturating_sub(MAX_THREADS));
        Ok(events)
    }
}

fn response_events(outcome: &Outcome, writer: &mut Writer) -> Result<Vec<Event>> {
    let Outcome { call, source, edited, said, progress, reading, marks, is_withheld, .. } = outcome;
    let usage = reading.usage.filter(|_| *source == Source::Upstream);
    let mut response = ModelResponse::new(*call, *source, progress.store(writer)?, reading.reply.text.clone(), usage);
    response.sent = edited.as_ref().map(|body| store_body(writer, body)).transpose()?;
    (response.said, response.withheld) = (said.clone(), *is_withheld);
    response.first_byte_us = progress.first_byte.map(|time| time.as_micros() as u64);
    response.duration_us = progress.duration.as_micros() as u64;
    let marks = marks.iter().cloned().chain(std::iter::repeat(Reversibility::Reversible));
    let calls = reading
        .reply
        .tool_calls
        .iter()
        .filter(|_| !is_withheld)
        .cloned()
        .zip(marks)
        .map(|(call, mark)| Event::ToolCall { call, mark });
    Ok([Event::ModelResponse(response)].into_iter().chain(calls).collect())
}
