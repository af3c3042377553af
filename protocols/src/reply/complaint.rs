//! What a server says is wrong, in an error response or inside a successful one.

use std::time::Duration;

use serde_json::Value;

use super::body::values_in;
use crate::json::{list, string, text};

const MAX_WORDS_BYTES: usize = 2000;
/// How servers say that a conversation has outgrown the model, in lower case.
const OVERFLOWS: [&str; 21] = [
    // OpenAI, Azure, OpenRouter, vLLM, SGLang, Mistral, Ollama, LM Studio, DeepSeek
    "context_length_exceeded",
    "context length",
    "context window",
    // Anthropic, Bedrock
    "prompt is too long",
    "input is too long",
    "context limit",
    "context_window_exceeded",
    // Gemini, Copilot
    "input token count",
    "prompt token count",
    // llama-server
    "context size",
    // vLLM, SGLang, Hugging Face's
    "maximum model length",
    "maximum allowed length",
    "tokens + `max_new_tokens`",
    // xAI, Groq, Kimi, Z.ai, Qwen
    "maximum prompt length",
    "reduce the length of the messages",
    "model token limit",
    "prompt exceeds max length",
    "range of input length",
    // Proxies
    "prompt too long",
    "token limit exceeded",
    "too many tokens",
];
/// The kinds and codes of errors that the same request would meet again.
const LASTING: [&str; 8] =
    ["invalid", "policy", "authentication", "permission", "not_found", "insufficient_quota", "billing", "mismatch"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Complaint {
    /// The server's own message.
    pub words: String,
    /// The response's status, or the one that an error inside a successful response names.
    pub status: Option<u16>,
    /// Its type and code, in lower case.
    kind: String,
    /// How long to wait, which Gemini's server gives in the body.
    pub retry_after: Option<Duration>,
}

/// The error in a response, or in an event of a stream.
fn error_in(value: &Value) -> Option<&Value> {
    let places = [&value["error"], &value["response"]["error"], &value["choices"][0]["error"]];
    let is_error = ["error", "response.failed"].iter().any(|kind| value["type"] == *kind)
        || value["object"] == "error"
        || value["success"] == false;
    places.into_iter().find(|error| !error.is_null()).or(is_error.then_some(value))
}

fn words_of(error: &Value) -> String {
    let said = [&error["message"], &error["detail"], &error["msg"], error]
        .into_iter()
        .find(|said| !said.is_null())
        .map(string);
    // OpenRouter puts there what the server behind it said.
    let behind = Some(string(&error["metadata"]["raw"])).filter(|raw| !raw.is_empty());
    Vec::from_iter(said.into_iter().chain(behind)).join(": ")
}

impl Complaint {
    /// None if the response is a success that has no error in it.
    pub fn of(status: u16, body: &[u8]) -> Option<Self> {
        let has = |word: &str| memchr::memmem::find(body, word.as_bytes()).is_some();
        if status < 300 && !["\"error\"", "failed\"", "\"success\""].into_iter().any(has) {
            return None;
        }
        let values = values_in(body);
        let each = || values.iter().flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), |all| all));
        let mut complaint = match each().find_map(error_in).or(each().next().filter(|_| status >= 300)) {
            Some(error) => Self::in_error(error),
            None if status < 300 => return None,
            None => Self { words: String::from_utf8_lossy(body).trim().to_owned(), ..Self::default() },
        };
        complaint.status = Some(status).filter(|status| *status >= 300).or(complaint.status);
        complaint.words.truncate(complaint.words.floor_char_boundary(MAX_WORDS_BYTES));
        Some(complaint)
    }

    fn in_error(error: &Value) -> Self {
        let seconds = |detail: &Value| text(&detail["retryDelay"]).strip_suffix('s')?.parse().ok();
        let seconds = list(&error["details"]).iter().find_map(seconds);
        Self {
            words: words_of(error),
            status: error["code"].as_u64().filter(|code| (400..600).contains(code)).map(|code| code as u16),
            kind: ["type", "code", "status"].map(|name| text(&error[name])).join(" ").to_lowercase(),
            retry_after: seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
        }
    }

    /// Whether the conversation has outgrown the model. A limit on the rate of tokens is worded much alike.
    pub(crate) fn is_overflow(&self) -> bool {
        let said = format!("{} {}", self.kind, self.words.to_lowercase());
        let is_rate =
            self.status == Some(429) || ["rate limit", "rate_limit", "throttl"].iter().any(|it| said.contains(it));
        self.status == Some(413) || !is_rate && OVERFLOWS.iter().any(|words| said.contains(words))
    }

    /// Whether the same request may be answered later.
    pub fn may_pass(&self) -> bool {
        match self.status {
            Some(408 | 409 | 500..) => true,
            Some(429) => !self.kind.contains("insufficient_quota"),
            Some(_) => false,
            None => !LASTING.iter().any(|kind| self.kind.contains(kind)),
        }
    }
}
