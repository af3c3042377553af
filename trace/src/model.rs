//! What the events of a model call are made of.

use std::collections::BTreeMap;
use std::iter::Sum;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::effect::Reversibility;
use crate::{Content, Id, Rope};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub enum Protocol {
    #[serde(rename = "openai_chat")]
    Chat,
    #[serde(rename = "openai_responses")]
    Responses,
    #[serde(rename = "anthropic_messages")]
    Messages,
    #[serde(rename = "gemini_generate_content")]
    Gemini,
}

#[doc(hidden)]
impl Protocol {
    pub const ALL: [Self; 4] = [Self::Chat, Self::Responses, Self::Messages, Self::Gemini];

    /// An exhaustive match for the other crates, in which a new protocol then doesn't compile until it is handled.
    pub fn select<T>(self, chat: T, responses: T, messages: T, gemini: T) -> T {
        match self {
            Self::Chat => chat,
            Self::Responses => responses,
            Self::Messages => messages,
            Self::Gemini => gemini,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ModelRequest {
    /// Counts the agent's requests from 1.
    pub call: u64,
    pub protocol: Protocol,
    /// Where the agent sent it, unless that is the protocol's one usual path. Gemini's names the model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    pub model: Option<String>,
    pub messages: u64,
    /// As the agent sent it.
    pub body: Rope,
    /// The earlier call that had the same conversation.
    pub retry_of: Option<u64>,
    pub prefix_break: Option<PrefixBreak>,
}

#[doc(hidden)]
impl ModelRequest {
    pub fn new(call: u64, protocol: Protocol, model: Option<String>, messages: u64, body: Rope) -> Self {
        Self { call, protocol, path: None, model, messages, body, retry_of: None, prefix_break: None }
    }
}

/// Where a request stops being an extension of an earlier one, which costs it the cache from there on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PrefixBreak {
    pub earlier_call: u64,
    /// Such as "the tools" or "message 7".
    pub place: String,
    /// The text around the first difference.
    pub before: String,
    pub after: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ModelResponse {
    pub call: u64,
    pub source: Source,
    /// The request as it went upstream, if that isn't as the agent sent it.
    pub sent: Option<Rope>,
    /// The request's path, if that was changed to name another model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sent_to: Option<String>,
    /// The messages that were first added to this request.
    pub said: Vec<String>,
    #[serde(flatten)]
    pub response: Response,
    /// What the model wrote, apart from its tool calls.
    pub text: String,
    /// None if the server didn't say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<StopReason>,
    /// By the server's own count.
    pub usage: Option<Usage>,
    pub first_byte_us: Option<u64>,
    /// Of a recalled answer, the time that the original took.
    pub duration_us: u64,
    /// A supervisor refused or answered one of its tool calls, so the agent never saw it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub withheld: bool,
    #[serde(flatten)]
    pub mark: Reversibility,
}

#[doc(hidden)]
impl ModelResponse {
    pub fn new(call: u64, source: Source, response: Response, text: String, usage: Option<Usage>) -> Self {
        let mark = if source == Source::Upstream { Reversibility::Irreversible } else { Reversibility::Reversible };
        let (sent, sent_to, said, stop_reason, first_byte_us, duration_us, withheld) = Default::default();
        Self {
            call,
            source,
            sent,
            sent_to,
            said,
            response,
            text,
            stop_reason,
            usage,
            first_byte_us,
            duration_us,
            withheld,
            mark,
        }
    }
}

/// Why a model stopped writing, in no protocol's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// It ended its turn, or waits for the results of its calls.
    Finished,
    /// It reached a limit on its output.
    CutOff,
    /// It or a filter declined.
    Refused,
    /// Its context was full.
    Overflow,
    /// The server gave up, or found the output malformed.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Source {
    Upstream,
    /// Whoever forked the step gave the answer.
    Supplied,
    Replayed,
}

/// An HTTP response, as far as it came.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Response {
    pub status: Option<u16>,
    pub headers: Vec<(String, String)>,
    pub body: Content,
    /// What the server said is wrong, in its own words. A response with status 200 may have an error too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(flatten)]
    pub ending: Ending,
}

#[doc(hidden)]
impl Response {
    /// It has the reason, in a response that the gateway gave in place of the server's.
    pub const REFUSAL_HEADER: &str = "coppice-refusal";
}

impl Response {
    /// Why the gateway refused the request, or the server's response to it.
    pub fn refusal(&self) -> Option<&str> {
        self.headers.iter().find(|(name, _)| name == Self::REFUSAL_HEADER).map(|(_, reason)| &**reason)
    }

    pub fn is_success(&self) -> bool {
        self.status.is_some_and(|status| status < 300) && self.ending == Ending::Complete
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "ending", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ending {
    Complete,
    /// The server couldn't be reached, or broke off.
    Failed {
        cause: String,
    },
    /// The agent hung up first.
    Abandoned,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Usage {
    /// The whole prompt, whether or not it came from the cache.
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub cache_write_tokens: u64,
    pub output_tokens: u64,
}

impl Usage {
    pub fn total_tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }

    /// What it has more than `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        self.combined(earlier, u64::saturating_sub)
    }

    fn combined(&self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            input_tokens: combine(self.input_tokens, other.input_tokens),
            cached_tokens: combine(self.cached_tokens, other.cached_tokens),
            cache_write_tokens: combine(self.cache_write_tokens, other.cache_write_tokens),
            output_tokens: combine(self.output_tokens, other.output_tokens),
        }
    }

    /// The share of the prompt that came from the cache.
    pub fn hit_rate(&self) -> f64 {
        self.cached_tokens as f64 / self.input_tokens.max(1) as f64
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, more| sum.combined(&more, u64::saturating_add))
    }
}

/// What a model answers, in no protocol's words.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Reply {
    #[serde(default)]
    pub text: String,
    #[serde(default)]
    pub tool_calls: Vec<ToolCall>,
}

impl Reply {
    pub fn new(text: impl Into<String>, tool_calls: Vec<ToolCall>) -> Self {
        Self { text: text.into(), tool_calls }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ToolCall {
    /// One is made up for a supplied answer that has none.
    #[serde(default)]
    pub id: String,
    pub name: String,
    /// JSON, or for a free-form tool any text.
    pub arguments: String,
}

/// One message of a conversation, in no protocol's words. Each tool result is a message of its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant` or `tool`.
    pub role: String,
    pub text: String,
    pub tool_calls: Vec<ToolCall>,
    /// The id of the call whose result it is.
    pub result_of: Option<String>,
    pub is_error: bool,
}

/// The tokens of a Chat Completions call, as far as the server gave them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Sampled {
    pub prompt_ids: Vec<u32>,
    pub completion_ids: Vec<u32>,
    pub logprobs: Vec<f64>,
    /// The mean over its tokens, in nats. All that the server didn't list counts as one more alternative.
    pub entropy: Option<f64>,
    /// How many there were by the server's own count, which its lists may fall short of.
    pub prompt_count: Option<u64>,
    pub completion_count: Option<u64>,
    /// The model that answered, by the server's own word.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The version of its weights, where the server says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
}

/// One time that a model was asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ModelCall {
    /// A fork of this step asks it again.
    pub step: u64,
    /// The step that holds the response.
    pub answered_in: Option<u64>,
    pub protocol: Protocol,
    /// As it was named to the server.
    pub model: Option<String>,
    /// What is new to the model since its last turn in that conversation.
    pub messages: Vec<Message>,
    pub response: Option<ModelResponse>,
    pub tool_calls: Vec<ToolCall>,
    pub sampled: Option<Sampled>,
    /// As it was sent. It comes only with tokens that lack the prompt's ids.
    pub request: Option<String>,
    #[serde(default)]
    pub has_tools: bool,
    /// A digest of its instructions and its first message, which the calls of one conversation share.
    #[serde(default)]
    pub opening: Option<Id>,
    /// Whether the request has an earlier turn of the model's.
    #[serde(default)]
    pub follows_a_turn: bool,
}

#[doc(hidden)]
impl ModelCall {
    pub fn unanswered(step: u64, protocol: Protocol, model: Option<String>, messages: Vec<Message>) -> Self {
        Self {
            step,
            answered_in: None,
            protocol,
            model,
            messages,
            response: None,
            tool_calls: Vec::new(),
            sampled: None,
            request: None,
            has_tools: false,
            opening: None,
            follows_a_turn: false,
        }
    }
}

/// How far a run may go before it pauses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Budget {
    /// Model calls.
    pub steps: Option<u64>,
    pub tokens: Option<u64>,
    pub time_ms: Option<u64>,
}

impl Budget {
    pub const fn new(steps: Option<u64>, tokens: Option<u64>, time_ms: Option<u64>) -> Self {
        Self { steps, tokens, time_ms }
    }

    /// With those limits of `other` that it lacks.
    pub fn or(self, other: Self) -> Self {
        Self::new(self.steps.or(other.steps), self.tokens.or(other.tokens), self.time_ms.or(other.time_ms))
    }
}

/// A change to how a run goes on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "order", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Order {
    /// Adds a user's message to the next request, and keeps it there.
    Say { text: String },
    /// Asks another model, in place of the one that the next request names.
    Model { name: String },
    /// Answers the next request without asking.
    Answer(Reply),
    /// Asks other servers: `URL` or `NAME=URL`, or several of those with spaces between them.
    Upstream { url: String },
    /// Starts counting afresh. Limits that aren't given stay as they were.
    Budget(Budget),
    /// Sets these top-level fields, such as `temperature`, in every request from here on. Null takes one out.
    Settings {
        fields: BTreeMap<String, Value>,
        /// Only in requests of this protocol.
        protocol: Option<Protocol>,
    },
    /// Sets these HTTP headers in every model request from here on, such as for a router. Their names start with `x-`.
    Headers { headers: BTreeMap<String, String> },
    /// The steps at its model requests keep the files and not the processes, for a run that nobody will fork. A fork
    /// doesn't inherit this, and a branch whose steps are reviewed ignores it.
    FilesOnlySteps,
    /// Answers from that history's record each request that it has too, settings included. Each answer is given once,
    /// and costs the budget what it did then. A fork doesn't inherit this.
    Recall {
        rev: Id,
        /// Only the answers that later steps hold.
        after_step: u64,
        /// As in a replay.
        masks: Vec<String>,
    },
}
