//! Asks a session's model, with the session's events as its conversation.

use std::time::Instant;

use anyhow::Result;
use coppice_protocols::ask::{Asker, Item, Prompt, Tool, Turn, USUAL_RETRIES};
use coppice_protocols::reply::ToolResult;
use coppice_runtime::model::{Reply, ToolCall};
use coppice_runtime::session::{Action, Observation, Sample, Sender};
use coppice_runtime::{Client, Event};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Setup;
use super::conversation::observation;
use crate::common::server::{Progress, Server};

pub const TOOL: &str = "ipython";
const ABOUT_TOOL: &str = "Runs one cell in your Python kernel, and returns what it printed and its last value.";

/// Fails unless a session's model answers a request in the session's own form that has no conversation in it.
pub fn ping_model(client: &Client, setup: &Setup) -> Result<Action> {
    let question = observation(Sender::Prompt, "Say OK.".to_owned());
    let provider = Provider::new(&Setup { retries: Some(0), ..setup.clone() })?;
    provider.ask(client, ("This is a test of the server.", true), [&question].into_iter(), None, &|_| {})
}

pub struct Provider {
    pub setup: Setup,
    server: Server,
    /// With what it has learned of the server.
    asker: Mutex<Asker>,
}

fn turn_of(action: &Action) -> Turn {
    let native = action.native.clone().map(|native| match native {
        Value::Array(items) => items,
        message => vec![message],
    });
    let reply = Reply::new(&action.text, action.tool_calls.clone());
    Turn { protocol: action.protocol, reply, native, usage: action.usage, is_cut_off: action.is_cut_off }
}

fn action_of(model: String, Turn { protocol, reply, native, usage, is_cut_off }: Turn) -> Action {
    let mut action = Action::new(model, protocol, reply.text, reply.tool_calls);
    (action.usage, action.is_cut_off) = (usage, is_cut_off);
    action.native = native.map(|messages| <[_; 1]>::try_from(messages).map_or_else(Value::from, |[message]| message));
    action
}

fn history_of<'a>(events: impl Iterator<Item = &'a Event>) -> Vec<Item> {
    // Only a step that failed to be stored leaves one of these.
    let lost =
        |call: &ToolCall| ToolResult { call: call.clone(), text: "The result was lost.".to_owned(), is_error: true };
    let (mut history, mut answered) = (Vec::new(), 0);
    for event in events {
        match (event, history.last_mut()) {
            (Event::Observation(Observation { from: Sender::Cell, text, is_error, .. }), last) => {
                if let Some(Item::Model(_, results)) = last
                    && let Some(result) = results.get_mut(answered)
                {
                    (result.text, result.is_error) = (text.clone(), *is_error);
                    answered += 1;
                }
            }
            (Event::Observation(told), _) => history.push(Item::User(told.text.clone())),
            (Event::Action(action), _) => {
                history.push(Item::Model(turn_of(action), action.tool_calls.iter().map(lost).collect()));
                answered = 0;
            }
            _ => {}
        }
    }
    history
}

impl Provider {
    pub fn new(setup: &Setup) -> Result<Self> {
        let server = Server { headers: setup.headers.clone(), ..Server::new(setup.upstream.as_deref())? };
        let model = setup.model.clone().unwrap_or_default();
        let retries = setup.retries.unwrap_or(USUAL_RETRIES);
        let asker = Asker::new(model, (setup.protocol, &server.upstreams), setup.settings.clone(), retries).into();
        Ok(Self { setup: setup.clone(), server, asker })
    }

    /// Asks for the model's next reply, and gives up when the client hangs up. With `last_ids`, the token ids of the
    /// last sample, the reply is a sample too.
    pub fn ask<'a>(
        &self,
        client: &Client,
        (system, has_tool): (&str, bool),
        events: impl Iterator<Item = &'a Event>,
        last_ids: Option<&[u32]>,
        show: &dyn Fn(Progress),
    ) -> Result<Action> {
        let schema = json!({ "type": "object", "properties": { "code": { "type": "string" } }, "required": ["code"] })
            .to_string();
        let tools =
            Vec::from_iter(has_tool.then(|| Tool { name: TOOL.into(), description: ABOUT_TOOL.into(), schema }));
        let prompt = Prompt { system: system.to_owned(), tools, history: history_of(events), is_streamed: true };
        let (mut asker, start) = (self.asker.lock().clone(), std::cell::Cell::new(Instant::now()));
        let show = &|progress: Progress| {
            if matches!(progress, Progress::Asking) {
                start.set(Instant::now());
            }
            show(progress)
        };
        let (turn, sample) = match last_ids {
            Some(last) => {
                let (turn, tokens) = self.server.sample(client, &mut asker, &prompt, show)?;
                (turn, Some(Sample::new(tokens, last, self.setup.headers.clone()).into()))
            }
            None => (self.server.ask(client, &mut asker, &prompt, show)?, None),
        };
        let mut action = action_of(asker.model.clone(), turn);
        action.sample = sample;
        action.duration_us = start.get().elapsed().as_micros() as u64;
        *self.asker.lock() = asker;
        Ok(action)
    }
}
