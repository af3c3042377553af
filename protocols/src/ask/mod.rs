//! How coppice's own agents ask a model: what they send, and what they make of each answer or failure.
//!
//! An [`Asker`] does no I/O. So the built-in agent and the meta-model can send its requests straight to the server, and a
//! [task](task::advance) from inside its branch, where each is a step.

mod prompt;
pub mod task;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use coppice_trace::model::{Protocol, Reply, StopReason, Usage};
pub use prompt::{Item, Prompt, Tool, Turn};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::codec::codec;
use crate::endpoint::Endpoint;
use crate::layout::Layout;
use crate::reply::{self, Complaint, Reading, arguments_of, turn_in};
use crate::upstream::Upstreams;

pub const USUAL_RETRIES: u32 = 8;
/// How many answers in a row may be cut off before an agent gives up.
pub const MAX_CUTS: usize = 3;
/// What a model is told after an answer that was cut off.
pub const GO_ON: &str = "[coppice] Your reply reached the limit of its length and was cut off, and no call in it was run. \
    Go on from where it ends, in smaller parts.";
const EXCERPT_CHARS: usize = 200;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const LAST_BACKOFF: Duration = Duration::from_secs(60);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);
/// For a server that speaks Anthropic's protocol, and allows less than Anthropic does.
const MODEST_TOKENS: u64 = 8192;
/// The first of OpenAI's models that takes tools only in Responses while it reasons.
const FIRST_WITHOUT_CHAT: (u32, u32) = (5, 4);

/// A model, and how it is asked.
#[derive(Clone, Serialize, Deserialize)]
pub struct Asker {
    pub model: String,
    protocol: Protocol,
    /// Whether the user chose the protocol.
    is_protocol_fixed: bool,
    settings: BTreeMap<String, Value>,
    retries: u32,
    /// The cap on a reply's tokens, if the server has rejected the usual one.
    most_tokens: Option<u64>,
    /// How often the present request has failed.
    failures: u32,
}

#[derive(Clone)]
pub struct Request {
    pub endpoint: Endpoint,
    pub body: String,
}

/// A server's whole response.
#[derive(Clone, Serialize, Deserialize)]
pub struct Answer {
    pub status: u16,
    /// With their names in lower case.
    pub headers: Vec<(String, String)>,
    pub body: String,
}

/// What follows from an answer.
pub enum Next {
    Done(Turn),
    /// Send the request that the asker gives now, after this pause.
    Again {
        pause: Duration,
        why: String,
    },
    Failed(Failure),
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureKind {
    /// The conversation has outgrown the model.
    Overflow,
    /// The model or a filter declined to answer.
    Refused,
    /// The server won't take the request.
    Rejected,
    /// It may be answered later.
    Passing,
}

/// `gpt-5.6-sol` is 5.6.
fn gpt_version(model: &str) -> Option<(u32, u32)> {
    let number = model.strip_prefix("gpt-")?.split('-').next()?;
    let (major, minor) = number.split_once('.').unwrap_or((number, "0"));
    // Azure's name for 3.5 is `gpt-35`.
    Some((major.parse().ok().filter(|major| *major != 35)?, minor.parse().ok()?))
}

fn usual_protocol(model: &str, upstreams: &Upstreams) -> Protocol {
    let lacks_chat = |version| version >= FIRST_WITHOUT_CHAT || model.contains("-codex") || model.contains("-pro");
    match model {
        _ if let Some(protocol) = upstreams.named_protocol() => protocol,
        _ if model.starts_with("claude") => Protocol::Messages,
        _ if model.starts_with("gemini") && upstreams.speaks_gemini() => Protocol::Gemini,
        _ if gpt_version(model).is_some_and(lacks_chat) => Protocol::Responses,
        _ => Protocol::Chat,
    }
}

/// How long a response's headers say to wait before the next try.
pub fn retry_after(headers: &[(String, String)]) -> Option<Duration> {
    let header = |name| headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.trim());
    let number = |name, per_second| Duration::try_from_secs_f64(header(name)?.parse::<f64>().ok()? / per_second).ok();
    let date = || {
        let time = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(header("retry-after")?).ok()?;
        Some(time.duration_since(jiff::Timestamp::now()).try_into().unwrap_or_default())
    };
    number("retry-after-ms", 1000.0).or_else(|| number("retry-after", 1.0)).or_else(date)
}

fn failed(kind: FailureKind, message: String) -> Next {
    Next::Failed(Failure { kind, message })
}

impl Asker {
    /// Without a protocol, the model's name and its server decide. `settings` are top-level fields of each request.
    pub fn new(
        model: String,
        (protocol, upstreams): (Option<Protocol>, &Upstreams),
        settings: BTreeMap<String, Value>,
        retries: u32,
    ) -> Self {
        let (is_protocol_fixed, usual) = (protocol.is_some(), usual_protocol(&model, upstreams));
        Self {
            model,
            protocol: protocol.unwrap_or(usual),
            is_protocol_fixed,
            settings,
            retries,
            most_tokens: None,
            failures: 0,
        }
    }

    pub fn request(&self, prompt: &Prompt) -> Request {
        let (codec, mut settings) = (codec(self.protocol), self.settings.clone());
        // A reply as long as Messages' cap takes longer than its server keeps a silent connection.
        let is_usual = prompt.is_streamed || self.protocol == Protocol::Messages;
        let is_streamed = settings.remove("stream").map_or(is_usual, |is_streamed| is_streamed == true);
        let endpoint = Endpoint::new(self.protocol, &codec.path(&self.model, is_streamed));
        let opening = Prompt { system: prompt.system.clone(), is_streamed, ..Prompt::default() };
        let messages = prompt.messages(self.protocol, &self.model);
        let body = codec.request(&opening, &self.model, self.most_tokens, messages).to_string();
        let body = Layout::of(&endpoint, body.as_bytes()).rewritten(|fields| {
            let tools = RawValue::from_string(codec.tools(&prompt.tools)).ok().filter(|_| !prompt.tools.is_empty());
            fields.extend(tools.map(|tools| ("tools".to_owned(), tools)));
            settings.iter().for_each(|(name, value)| codec.set(fields, name, value));
        });
        Request { body: String::from_utf8_lossy(&body).into_owned(), endpoint }
    }

    /// Takes the answer to its last request, or the reason why none came. `server` is a name for messages. Also gives the
    /// tokens of an answer that is of no use.
    pub fn take(&mut self, server: &str, answer: Result<Answer, String>) -> (Next, Option<Usage>) {
        let (next, usage) = match answer {
            Ok(answer) => self.read(server, &answer),
            Err(cause) => (self.again(cause, None), None),
        };
        if !matches!(next, Next::Again { .. }) {
            self.failures = 0;
        }
        // The server may take the usual cap by now, if it was the conversation that left no room.
        if matches!(&next, Next::Done(turn) if turn.is_cut_off) {
            self.most_tokens = None;
        }
        let wasted = usage.filter(|_| !matches!(next, Next::Done(_)));
        (next, wasted)
    }

    fn read(&mut self, server: &str, answer: &Answer) -> (Next, Option<Usage>) {
        let body = answer.body.as_bytes();
        let reading = if answer.status < 300 { reply::read(self.protocol, body) } else { Reading::default() };
        let usage = reading.usage;
        if let Some(complaint) = Complaint::of(answer.status, body) {
            return (self.complained(server, answer, &complaint), usage);
        }
        let (reason, word) = reading.stop.clone().unwrap_or((StopReason::Finished, String::new()));
        let next = match reason {
            StopReason::Refused => {
                let said = Some(reading.refusal.trim()).filter(|said| !said.is_empty()).map(|said| format!(": {said}"));
                failed(
                    FailureKind::Refused,
                    format!("{} refused to answer ({word}){}", self.model, said.unwrap_or_default()),
                )
            }
            StopReason::Overflow => {
                failed(FailureKind::Overflow, format!("the context of {} is full ({word})", self.model))
            }
            StopReason::Finished | StopReason::CutOff => match self.turn(reading, body, reason == StopReason::CutOff) {
                Some(turn) => Next::Done(turn),
                None => {
                    let start = String::from_iter(answer.body.trim().chars().take(EXCERPT_CHARS));
                    self.again(
                        format!("the reply from {server} was cut short, or is in another protocol: {start:?}"),
                        None,
                    )
                }
            },
            _ => self.again(format!("{} stopped without an answer ({word})", self.model), None),
        };
        (next, usage)
    }

    /// None unless the model had come to an end.
    fn turn(&self, Reading { reply, usage, is_whole, .. }: Reading, body: &[u8], is_cut_off: bool) -> Option<Turn> {
        let (protocol, native) = (self.protocol, turn_in(self.protocol, false, body));
        if !is_whole || native.is_empty() && usage.is_none() && !is_cut_off {
            return None;
        }
        // The last call of an answer that was cut off may parse and yet lack its end.
        let mut reply = if is_cut_off { Reply::new(reply.text, Vec::new()) } else { reply };
        let can_go_back = !is_cut_off
            && reply.tool_calls.iter().all(|call| !call.id.is_empty() && arguments_of(call).is_some())
            && !(reply.tool_calls.is_empty() && reply.text.trim().is_empty());
        for call in reply.tool_calls.iter_mut().filter(|call| call.id.is_empty()) {
            call.id = format!("call_{:016x}", fastrand::u64(..));
        }
        let native = can_go_back.then_some(native).filter(|it| *it != prompt::plain(protocol, &reply, &self.model));
        Some(Turn { protocol, reply, native, usage, is_cut_off })
    }

    fn complained(&mut self, server: &str, answer: &Answer, complaint: &Complaint) -> Next {
        let (words, status) = (&complaint.words, answer.status);
        let message = match status {
            ..300 => format!("{server} sent an error inside its response: {words}"),
            _ if let Some((_, place)) = answer.headers.iter().find(|(name, _)| name == "location") => {
                format!("{server} answered with status {status}, and points to {place}; a key never follows a redirect")
            }
            _ => format!("{server} answered with status {status}: {words}"),
        };
        let has_own_cap = self.most_tokens.is_some() || self.settings.contains_key("max_tokens");
        let is_about_cap = ["max_tokens", "output tokens", "completion"].iter().any(|word| words.contains(word));
        let is_about_thoughts = words.to_lowercase().contains("encrypted content is not supported");
        let is_final = answer.headers.iter().any(|(name, value)| name == "x-should-retry" && value == "false");
        match self.protocol {
            _ if complaint.may_pass() && !complaint.is_overflow() && !is_final => {
                return self.again(message, retry_after(&answer.headers).or(complaint.retry_after));
            }
            // A deployment's name needn't say which model it has.
            Protocol::Chat if !self.is_protocol_fixed && words.contains("/responses") => {
                self.protocol = Protocol::Responses
            }
            Protocol::Chat
                if let Some((rejected, wanted)) = crate::substitution(complaint)
                    && let Some(value) = self.settings.remove(rejected) =>
            {
                self.settings.extend(wanted.iter().map(|name| ((*name).to_owned(), value.clone())));
            }
            // A model that doesn't reason has no thoughts to encrypt.
            Protocol::Responses if is_about_thoughts && !self.settings.contains_key("include") => {
                self.settings.insert("include".to_owned(), Value::Null);
            }
            Protocol::Messages if !has_own_cap && is_about_cap => self.most_tokens = Some(MODEST_TOKENS),
            _ if complaint.is_overflow() => return failed(FailureKind::Overflow, message),
            _ => return failed(FailureKind::Rejected, message),
        }
        Next::Again { pause: Duration::ZERO, why: message }
    }

    fn again(&mut self, cause: String, retry_after: Option<Duration>) -> Next {
        // Sub-agents that failed together mustn't come back together.
        let backoff =
            LAST_BACKOFF.min(FIRST_BACKOFF * (1 << self.failures.min(10))).mul_f64(0.75 + fastrand::f64() / 2.0);
        let pause = retry_after.unwrap_or(backoff);
        self.failures = self.failures.saturating_add(1);
        match self.failures {
            _ if pause > MAX_RETRY_AFTER => {
                failed(FailureKind::Passing, format!("{cause} (try again in {} s)", pause.as_secs()))
            }
            failures if failures > self.retries => failed(FailureKind::Passing, cause),
            failures => {
                Next::Again { pause, why: format!("retry {failures} of {} in {pause:.1?}: {cause}", self.retries) }
            }
        }
    }
}
