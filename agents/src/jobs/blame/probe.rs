//! Asks a model's server directly, to learn whether a call failed through the server's fault or the conversation's.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use coppice_protocols::ask::{Prompt, Request};
use coppice_protocols::layout::Layout;
use coppice_protocols::{Endpoint, reply};

use super::is_sound;
use crate::common::calls::pause;
use crate::common::cost::Cost;
use crate::common::server::Server;
use crate::jobs::job::Job;

/// A failure must come back this often, with the server answering other requests each time, to be the conversation's.
const ROUNDS: usize = 2;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// After a stall, the least and the most time in which the server must answer another request.
const CONTROL_TIMEOUTS: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];
const PING: [&str; 2] = ["This is a test of the server.", "Say OK."];
/// The least that every protocol allows.
const PING_TOKENS: u64 = 16;

/// How a call failed.
#[derive(Clone, Copy, PartialEq)]
pub enum Symptom {
    Status(u16),
    /// With a status of success.
    ErrorInside,
    /// The server couldn't be reached, or broke off.
    NoResponse,
    /// The answer hadn't ended after this long.
    Stall(Duration),
}

impl Symptom {
    /// Whether the status says that to send the same request again is of no use.
    fn is_rejection(self) -> bool {
        matches!(self, Self::Status(status @ 300..500) if status != 408 && status != 429)
    }

    /// Whether the status tells of load, under which a server may still take a small request.
    fn is_overload(self) -> bool {
        matches!(self, Self::Status(429 | 503 | 529))
    }
}

/// Gives a request the model of another, for one that was recorded before the gateway put the job's model in it.
pub fn with_model_of(request: Request, other: &Request) -> Request {
    let Some(model) = Layout::of(&other.endpoint, other.body.as_bytes()).model() else { return request };
    let layout = Layout::of(&request.endpoint, request.body.as_bytes());
    let (path, edits) = layout.codec().with_model(&layout, &model);
    let body = String::from_utf8_lossy(&layout.edited(edits)).into_owned();
    Request { endpoint: Endpoint { path: path.or(request.endpoint.path), ..request.endpoint }, body }
}

/// A request of a few tokens to the same model, with nothing of the conversation.
fn ping(Request { endpoint, body }: &Request) -> Request {
    let (layout, [system, text]) = (Layout::of(endpoint, body.as_bytes()), PING);
    let prompt = Prompt { system: system.to_owned(), is_streamed: layout.is_streamed(), ..Prompt::default() };
    let (codec, model) = (layout.codec(), layout.model().unwrap_or_default());
    let body = codec.request(&prompt, &model, Some(PING_TOKENS), vec![codec.user_message(text)]);
    Request { endpoint: endpoint.clone(), body: body.to_string() }
}

pub struct Probe<'a> {
    pub job: &'a Job<'a>,
    pub upstream: Option<String>,
    /// The one that failed.
    pub request: Request,
    /// One that the server answered earlier in the run.
    pub known_good: Option<Request>,
}

impl Probe<'_> {
    /// Sends a request, and tells how it failed. None if it is answered, which the job pays for.
    fn send(&self, request: &Request, timeout: Option<Duration>) -> Result<Option<Symptom>> {
        let (outer, start) = (self.job.client.clone(), Instant::now());
        let is_overdue = move || timeout.is_some_and(|timeout| start.elapsed() > timeout);
        let client = self.job.client.clone().hanging_up_when(move || outer.is_cancelled() || is_overdue());
        let answer = Server::new(self.upstream.as_deref())?.send(&client, request.clone());
        ensure!(!self.job.client.is_cancelled(), "it was interrupted");
        Ok(Some(match answer {
            Err(_) if is_overdue() => Symptom::Stall(start.elapsed()),
            Err(_) => Symptom::NoResponse,
            Ok(answer) if answer.status >= 300 => Symptom::Status(answer.status),
            Ok(answer) if !is_sound(&answer.body) => Symptom::ErrorInside,
            Ok(answer) => {
                let usage = reply::read(request.endpoint.protocol, answer.body.as_bytes()).usage.unwrap_or_default();
                return self.job.spend(Cost::of_call(usage)).map(|()| None);
            }
        }))
    }

    /// How a request fails that the policy can't have spoiled. A ping costs least, but a server may dislike its form, so
    /// only the known-good request can count against the server.
    fn control(&self, symptom: Symptom, timeout: Option<Duration>) -> Result<Option<Symptom>> {
        let Some(known_good) = &self.known_good else { return self.send(&ping(&self.request), timeout) };
        if !symptom.is_overload() && self.send(&ping(known_good), timeout)?.is_none() {
            return Ok(None);
        }
        self.send(known_good, timeout)
    }

    /// The evidence that the server is at fault, if there is any.
    pub fn evidence(&self, symptom: Symptom, retry_after: Option<Duration>) -> Result<Option<&'static str>> {
        const OUTAGE: &str = "the server fails a known-good request too";
        if symptom.is_rejection() {
            return Ok((self.control(symptom, None)? == Some(symptom)).then_some(OUTAGE));
        }
        let (rounds, timeout, control_timeout) = match symptom {
            Symptom::Stall(waited) => {
                (1, Some(waited / 2), Some(waited.clamp(CONTROL_TIMEOUTS[0], CONTROL_TIMEOUTS[1])))
            }
            _ => (ROUNDS, None, None),
        };
        for round in 1..=rounds {
            match retry_after {
                Some(time) => pause(self.job.client, time.min(MAX_RETRY_AFTER))?,
                None => self.job.back_off(round)?,
            }
            match self.send(&self.request, timeout)? {
                None => return Ok(Some("the server answers the same request now")),
                // The agent's own headers aren't recorded, and the request may need them.
                Some(again) if again.is_rejection() => {
                    return Ok(timeout.is_none().then_some("the server accepted the request, and then failed"));
                }
                Some(_) if self.control(symptom, control_timeout)?.is_some() => return Ok(Some(OUTAGE)),
                Some(_) => {}
            }
        }
        Ok(None)
    }
}
