//! Asks a session's model, and tries again after whatever may pass.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use coppice_protocols::reply::{end_of_events, read_turn, values_in};
use coppice_runtime::model::Protocol;
use coppice_runtime::session::{Action, Sender};
use coppice_runtime::{Client, Error, ErrorKind, Event};

use super::conversation::observation;
use super::{Setup, wording};
use crate::common::replies::has_error;
use crate::common::server::{Answer, Server};

const USUAL_RETRIES: u32 = 8;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LAST_BACKOFF: Duration = Duration::from_secs(60);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

/// How servers say that a conversation has outgrown the model. This only decides whether to compact it.
const OVERFLOWS: [&str; 5] = ["context", "too long", "too large", "too many tokens", "maximum allowed length"];

fn is_overflow(status: u16, body: &str) -> bool {
    [400, 413, 422].contains(&status) && OVERFLOWS.iter().any(|words| body.to_lowercase().contains(words))
}

/// Fails unless a session's model answers a request in the session's own form that has no conversation in it.
pub fn ping_model(client: &Client, setup: &Setup) -> Result<Action> {
    let question = observation(Sender::Prompt, "Say OK.".to_owned());
    let provider = Provider::new(&Setup { retries: Some(0), ..setup.clone() })?;
    provider.ask(client, ("This is a test of the server.", true), [&question].into_iter(), &|_| {})
}

/// The conversation has outgrown the model.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Overflow(Error);

pub enum Progress<'a> {
    Asking,
    Wrote(&'a str),
    Waiting(String),
}

pub struct Provider {
    pub setup: Setup,
    model: String,
    protocol: Protocol,
    server: Server,
}

/// Passes on the text in each whole event of a stream, and leaves the rest.
fn take_text(unread: &mut Vec<u8>, show: &dyn Fn(Progress)) {
    for event in values_in(unread.drain(..end_of_events(unread)).as_slice()) {
        if let Some(text) = event["choices"][0]["delta"]["content"].as_str().or(event["delta"]["text"].as_str()) {
            show(Progress::Wrote(text));
        }
    }
}

impl Provider {
    pub fn new(setup: &Setup) -> Result<Self> {
        let model = setup.model.clone().unwrap_or_default();
        let protocol =
            setup.protocol.unwrap_or(if model.starts_with("claude") { Protocol::Messages } else { Protocol::Chat });
        let server = Server::new(setup.upstream.as_deref(), protocol == Protocol::Messages)?;
        Ok(Self { setup: setup.clone(), model, protocol, server })
    }

    fn action_in(&self, answer: &Answer, duration: Duration) -> Option<Action> {
        let is_sound = answer.status.is_success() && !has_error(&answer.body);
        let mut turn = read_turn(self.protocol, answer.body.as_bytes()).filter(|_| is_sound)?;
        let (native, mut tool_calls) = (turn.messages.pop(), turn.reply.tool_calls);
        if native.is_none() && turn.usage.is_none() {
            return None;
        }
        let can_go_back = tool_calls.iter().all(|call| !call.id.is_empty() && wording::arguments_of(call).is_some())
            && !(tool_calls.is_empty() && turn.reply.text.trim().is_empty());
        for call in tool_calls.iter_mut().filter(|call| call.id.is_empty()) {
            call.id = format!("call_{:016x}", fastrand::u64(..));
        }
        let mut action = Action::new(self.model.clone(), self.protocol, turn.reply.text, tool_calls);
        (action.usage, action.duration_us) = (turn.usage, duration.as_micros() as u64);
        action.native = native.filter(|native| can_go_back && *native != wording::plain(self.protocol, &action));
        Some(action)
    }

    /// It gives up when the client hangs up.
    pub fn ask<'a>(
        &self,
        client: &Client,
        (system, has_tool): (&str, bool),
        events: impl Iterator<Item = &'a Event>,
        show: &dyn Fn(Progress),
    ) -> Result<Action> {
        let (path, mut body) = wording::request((self.protocol, &self.model), system, events, has_tool);
        if let Some(fields) = body.as_object_mut() {
            fields.extend(self.setup.settings.clone());
            let is_streamed = fields["stream"] == true;
            fields.retain(|name, value| !value.is_null() && (is_streamed || name != "stream_options"));
        }
        let (body, retries) = (body.to_string(), self.setup.retries.unwrap_or(USUAL_RETRIES));
        for failed in 0.. {
            show(Progress::Asking);
            let (start, mut unread) = (Instant::now(), Vec::new());
            let answer = self.server.send(client, path, body.clone(), |bytes| {
                unread.extend(bytes);
                if bytes.contains(&b'\n') {
                    take_text(&mut unread, show);
                }
            });
            let (error, retry_after) = match answer {
                Ok(answer) => match self.action_in(&answer, start.elapsed()) {
                    Some(action) => return Ok(action),
                    None if is_overflow(answer.status.as_u16(), &answer.body) => {
                        bail!(Overflow(self.server.refusal(&answer)))
                    }
                    None if answer.status.is_success() && !has_error(&answer.body) => {
                        (anyhow!("the server's reply was cut short, or is in another protocol").into(), None)
                    }
                    None => (self.server.refusal(&answer), answer.retry_after),
                },
                Err(error) => (Error::from(error), None),
            };
            if error.kind != ErrorKind::Failed || failed == retries || client.is_cancelled() {
                bail!(error);
            }
            // Children that failed together mustn't come back together.
            let backoff = LAST_BACKOFF.min(FIRST_BACKOFF * (1 << failed.min(10))).mul_f64(0.75 + fastrand::f64() / 2.0);
            let pause = retry_after.unwrap_or(backoff).min(MAX_RETRY_AFTER);
            show(Progress::Waiting(format!("retry {} of {retries} in {pause:.1?}: {error}", failed + 1)));
            crate::common::calls::pause(client, pause)?;
        }
        unreachable!("the retries are counted")
    }
}
