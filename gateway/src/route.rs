//! What a request is for, and whose key it may carry. Both are allow-lists: what isn't recognised may ask a model,
//! and gets no key.

use coppice_protocols::upstream::PLACEHOLDER_KEY;
use coppice_protocols::{Vendor, codec, segments};
use coppice_trace::model::Protocol;

use crate::http::Head;

/// The first segments of each API's paths, after any prefix. The last five are those of servers that imitate OpenAI's.
const OPENAIS: [&str; 23] = [
    "assistants",
    "audio",
    "batches",
    "completions",
    "containers",
    "conversations",
    "embeddings",
    "evals",
    "fine_tuning",
    "images",
    "moderations",
    "realtime",
    "responses",
    "threads",
    "uploads",
    "vector_stores",
    "videos",
    "voices",
    "apply-template",
    "detokenize",
    "props",
    "rerank",
    "tokenize",
];
const ANTHROPICS: [&str; 2] = ["complete", "messages"];
const GEMINIS: [&str; 2] = ["cachedcontents", "tunedmodels"];
const GEMINI_VERSIONS: [&str; 3] = ["v1beta", "v1beta1", "v1alpha"];
const SHARED: [&str; 3] = ["files", "models", "skills"];
/// The last segments of the paths by which a client learns that a server is there, and what it is.
const PROBES: [&str; 7] = ["health", "healthz", "hello", "info", "ping", "tags", "version"];
const ACCOUNT_DETAILS: [&str; 5] = ["accounts", "config", "rate-limit-reset-credits", "settings", "usage"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// It asks a model for its next message, in a protocol that can be read.
    Step(Protocol),
    /// Its response has no model output, as with a list of models.
    Metadata,
    /// Its response has only numbers, as with embeddings, and costs tokens.
    Scores,
    Unknown,
}

#[derive(Clone, Copy)]
pub struct Route {
    pub purpose: Purpose,
    /// The vendor whose protocol the request is in.
    pub vendor: Option<Vendor>,
    /// Whether the path is one that only another server than the vendor's could have.
    pub has_prefix: bool,
}

/// The prefix, and the rest from the first segment that is an API's own.
fn split<'a>(path: &'a [&'a str]) -> (&'a [&'a str], &'a [&'a str]) {
    let is_known = |name: &&str| [&OPENAIS[..], &ANTHROPICS, &GEMINIS, &SHARED].iter().any(|all| all.contains(name));
    let (prefix, rest) = path.split_at(path.iter().position(is_known).unwrap_or(path.len()));
    (prefix.strip_suffix(&["chat"]).unwrap_or(prefix), rest)
}

impl Purpose {
    fn of(method: &str, path: &[&str]) -> Self {
        // A server may take any other character for the end of the path.
        let is_plain = path.iter().flat_map(|name| name.chars()).all(|c| c.is_alphanumeric() || "-_.:@".contains(c));
        match (method, path, split(path).1) {
            ("POST", ..) if let Some(protocol) = Protocol::ALL.into_iter().find(|it| codec(*it).is_at(path)) => {
                Self::Step(protocol)
            }
            ("HEAD" | "OPTIONS", ..) => Self::Metadata,
            _ if !is_plain || path.iter().any(|name| name.contains("generatecontent")) => Self::Unknown,
            ("GET", [], _) | ("GET", _, ["models", ..] | ["props"]) => Self::Metadata,
            // What Codex asks about its account. The rest of that API has its cloud tasks, which hold a model's output.
            ("GET", ["backend-api", "wham", kind, ..], _) if ACCOUNT_DETAILS.contains(kind) => Self::Metadata,
            ("GET", ["backend-api", "ps", "plugins", ..], _) => Self::Metadata,
            ("GET", [.., last], []) if PROBES.contains(last) => Self::Metadata,
            ("POST", _, ["messages", "count_tokens"] | ["responses", "input_tokens"]) => Self::Metadata,
            ("POST", _, ["conversations"] | ["conversations", _, "items"]) => Self::Metadata,
            ("POST", _, ["tokenize" | "detokenize" | "apply-template" | "files"]) => Self::Metadata,
            ("POST", _, ["models", model]) if model.ends_with(":counttokens") => Self::Metadata,
            ("POST", _, ["embeddings" | "moderations" | "rerank"]) => Self::Scores,
            ("POST", _, ["models", model])
                if model.ends_with(":embedcontent") || model.ends_with(":batchembedcontents") =>
            {
                Self::Scores
            }
            _ => Self::Unknown,
        }
    }
}

/// Whether a request that was no step may have asked a model to write something.
pub fn may_ask_a_model(method: &str, path: &str) -> bool {
    let path = segments(path);
    let purpose = Purpose::of(method, &Vec::from_iter(path.iter().map(String::as_str)));
    !["GET", "DELETE"].contains(&method) && matches!(purpose, Purpose::Unknown | Purpose::Step(_))
}

/// The vendor whose API a request is in, if that request is no step.
fn vendor_of(head: &Head, path: &[&str]) -> Option<Vendor> {
    let (prefix, rest) = split(path);
    let has_header = |start: &str| head.headers.iter().any(|(name, _)| name.starts_with(start));
    let has_placeholder = |name| head.header(name).is_some_and(|value| value.ends_with(PLACEHOLDER_KEY));
    // Gemini's API has `models` and `files` too.
    let is_googles = has_header("x-goog-")
        || head.parameters().any(|name| name == "key")
        || prefix.iter().any(|name| GEMINI_VERSIONS.contains(name)) && !prefix.contains(&"openai")
        || path.iter().any(|name| name.contains("generatecontent"))
        || head.method == "POST" && rest.first() == Some(&"models");
    match rest.first() {
        Some(name) if GEMINIS.contains(name) || is_googles && ["models", "files"].contains(name) => {
            Some(Vendor::Gemini)
        }
        _ if is_googles => None,
        Some(name) if ANTHROPICS.contains(name) => Some(Vendor::Anthropic),
        Some(name) if SHARED.contains(name) && (has_header("anthropic-") || has_header("x-api-key")) => {
            Some(Vendor::Anthropic)
        }
        Some(_) => (prefix == ["v1"] || has_placeholder("authorization") || has_placeholder("api-key"))
            .then_some(Vendor::OpenAi),
        // Claude Code's probe has no header to go by.
        None => (has_header("anthropic-") || path == ["api", "hello"]).then_some(Vendor::Anthropic),
    }
}

impl Route {
    pub fn of(head: &Head, body: &[u8]) -> Self {
        let path = segments(head.path());
        let path = Vec::from_iter(path.iter().map(String::as_str));
        let may_be_another_method = head.headers.iter().any(|(name, _)| name.contains("-method"))
            || head.parameters().any(|name| name.ends_with("method") || name.ends_with("httpMethod"))
            || head.method != "POST" && !body.is_empty();
        let purpose = match Purpose::of(&head.method, &path) {
            Purpose::Metadata | Purpose::Scores if may_be_another_method => Purpose::Unknown,
            purpose => purpose,
        };
        let vendor = match purpose {
            Purpose::Step(protocol) => Some(codec(protocol).vendor()),
            _ => vendor_of(head, &path),
        };
        let (prefix, rest) = split(&path);
        let is_vendors = match prefix {
            [] | ["v1"] => true,
            [version] | ["upload", version] => vendor == Some(Vendor::Gemini) && GEMINI_VERSIONS.contains(version),
            _ => false,
        };
        Self { purpose, vendor, has_prefix: !rest.is_empty() && !is_vendors }
    }
}

#[cfg(test)]
mod tests {
    use Protocol::{Chat, Gemini, Messages, Responses};
    use Purpose::{Metadata, Scores, Step, Unknown};

    use super::*;
    use crate::http::{Arrival, Inbox};

    #[test]
    fn only_what_is_known_is_read_or_passed_unread_or_given_a_key() {
        let [openai, anthropic, gemini] = Vendor::ALL.map(Some);
        let bearer = &*format!("authorization: Bearer {PLACEHOLDER_KEY}");
        for (line, header, purpose, vendor) in [
            ("POST /api/paas/v4/chat/completions/", "", Step(Chat), openai),
            ("POST /openai/deployments/x/chat/completions?api-version=1", "", Step(Chat), openai),
            ("POST //v1/./Chat%2F%63ompletions", "anthropic-version: 1", Step(Chat), openai),
            ("POST /v1/chat/completions#/tokenize", "", Step(Chat), openai),
            ("POST /backend-api/codex/responses", "", Step(Responses), openai),
            ("POST /anthropic/v1/messages?beta=true", bearer, Step(Messages), anthropic),
            ("GET /v1/models?limit=1", "", Metadata, openai),
            ("GET /api/v1/models/org/name:8b", bearer, Metadata, openai),
            ("GET /v1/models", "x-api-key: x", Metadata, anthropic),
            ("HEAD /api/hello", "", Metadata, anthropic),
            ("GET /health", bearer, Metadata, None),
            ("POST /x/v1/messages/count_tokens", "", Metadata, anthropic),
            ("POST /v1/responses/input_tokens", "", Metadata, openai),
            ("POST /v1/embeddings", "anthropic-version: 1", Scores, openai),
            ("POST /v1/threads/t/messages", "", Unknown, openai),
            ("POST /v1/completions", "", Unknown, openai),
            ("POST /v1/complete", "", Unknown, anthropic),
            ("POST /v1/conversations", "", Metadata, openai),
            ("GET /v1/conversations/c/items", "", Unknown, openai),
            ("POST /v1/batches", "", Unknown, openai),
            ("POST /v1/messages/batches", "", Unknown, anthropic),
            ("POST /v1/responses/compact", "", Unknown, openai),
            ("GET /v1/responses/r", "", Unknown, openai),
            ("GET /v1/responses/r/models", "", Unknown, openai),
            ("GET /v1/files/f/content", "", Unknown, openai),
            ("PUT /v1/chat/completions", "", Unknown, openai),
            ("post /v1/chat/completions", "", Unknown, openai),
            ("POST /v1/chat/completions;/tokenize", "", Unknown, None),
            ("POST /generate%3F/tokenize", "", Unknown, None),
            ("HEAD /v1/chat/completions", "x-http-method-override: POST", Unknown, openai),
            ("OPTIONS /v1/chat/completions?_method=POST", "", Unknown, openai),
            ("POST /v1beta/models/g:generateContent", bearer, Step(Gemini), gemini),
            ("POST /v1/models/g:streamGenerateContent?alt=sse", "anthropic-version: 1", Step(Gemini), gemini),
            ("POST /v1/projects/p/publishers/google/models/g%3AgenerateContent", "", Step(Gemini), gemini),
            ("POST /v1internal:generateContent", "", Unknown, None),
            ("POST /v1beta/models/g:batchGenerateContent", "", Unknown, gemini),
            ("GET /v1/models/g:generateContent", "", Unknown, gemini),
            ("POST /v1beta/models/g:countTokens", "", Metadata, gemini),
            ("POST /v1beta/models/g:embedContent", "", Scores, gemini),
            ("POST /v1beta/cachedContents", "", Unknown, gemini),
            ("GET /v1beta/models", bearer, Metadata, gemini),
            ("GET /v1/models?key=own", "", Metadata, gemini),
            ("GET /v1/models", "x-goog-api-key: own", Metadata, gemini),
            ("GET /backend-api/wham/accounts/check", "", Metadata, None),
            ("GET /backend-api/wham/tasks/t", "", Unknown, None),
            ("POST /v1/chat", bearer, Unknown, None),
            ("POST /api/generate", bearer, Unknown, None),
            ("POST /model/m/converse", "x-api-key: x", Unknown, None),
            ("GET /v1/organization/admin_api_keys", bearer, Unknown, None),
        ] {
            let mut inbox = Inbox::default();
            inbox.bytes.extend(format!("{line} HTTP/1.1\r\n{header}\r\n\r\n").as_bytes());
            let Ok(Arrival::Whole(head, body)) = inbox.take_request() else { panic!("{line}") };
            let route = Route::of(&head, &body);
            assert_eq!((route.purpose, route.vendor), (purpose, vendor), "{line}");
        }
    }
}
