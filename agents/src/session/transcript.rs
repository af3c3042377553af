//! A session's history for other readers.

use coppice_runtime::api::{self, Step};
use coppice_runtime::model::{Ending, Message, ModelCall, ModelResponse, Response, Source};
use coppice_runtime::session::{Sender, StateUpdate};
use coppice_runtime::{Client, Content, Error, ErrorKind, Event, Id};
use serde_json::{Value, json};

use super::conversation::Conversation;

/// The lines of a JSONL file: one about the session, and then each of its events with its step.
pub fn export_session(client: &Client, rev: &str) -> Result<Vec<Value>, Error> {
    let log = client.call(&api::Log::new(rev))?;
    let (conversation, tip) = (Conversation::of(&log, None), &log[log.len() - 1]);
    if conversation.system().is_none() {
        return Err(
            Error::new(ErrorKind::NotFound, format!("{rev} is no session's")).hint("`coppice sessions` lists them")
        );
    }
    let lines = conversation.entries.iter().map(|entry| {
        let (mut line, step) = (json!(entry), &log[entry.step as usize]);
        (line["rev"], line["time"]) = (json!(step.id), json!(step.commit.time));
        line
    });
    Ok([json!({ "type": "session", "version": 1, "name": rev, "rev": tip.id })].into_iter().chain(lines).collect())
}

/// The model calls of the last conversation in a history, as a transcript gives a run's.
pub fn model_calls(log: &[Step]) -> Vec<ModelCall> {
    let (mut calls, mut messages) = (Vec::new(), Vec::new());
    for entry in &Conversation::of(log, None).entries {
        let mut message = Message::default();
        match &entry.event {
            Event::StateUpdate(StateUpdate::Started { system, .. }) => {
                (message.role, message.text) = ("system".into(), system.clone())
            }
            Event::Observation(told) => {
                message.result_of = (told.from == Sender::Cell).then(|| told.id.clone());
                message.role = if told.from == Sender::Cell { "tool" } else { "user" }.into();
                (message.text, message.is_error) = (told.text.clone(), told.is_error);
            }
            Event::Action(action) => {
                let body = Content { size: 0, id: Id::of(b"") };
                let whole =
                    Response { status: Some(200), headers: Vec::new(), body, error: None, ending: Ending::Complete };
                let (number, model) = (calls.len() as u64 + 1, Some(action.model.clone()));
                let mut response =
                    ModelResponse::new(number, Source::Upstream, whole, action.text.clone(), action.usage);
                response.duration_us = action.duration_us;
                let mut call = ModelCall::unanswered(entry.step, action.protocol, model, std::mem::take(&mut messages));
                (call.answered_in, call.response, call.tool_calls) =
                    (Some(entry.step), Some(response), action.tool_calls.clone());
                calls.push(call);
            }
            _ => {}
        }
        messages.extend(Some(message).filter(|message| !message.role.is_empty()));
    }
    calls
}
