//! What a request says to the model, whichever protocol it is in. Their field names don't clash, so one reader does.

use std::fmt::Write;

use coppice_trace::model::{PrefixBreak, ToolCall};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::layout::{self, Layout};

/// How many characters are shown on either side of a difference.
const EXCERPT: usize = 40;

#[derive(PartialEq)]
pub enum Part {
    Text(String),
    Call(ToolCall),
    Result { id: String, text: String, is_error: bool },
}

#[derive(PartialEq)]
pub struct Message {
    pub role: String,
    pub parts: Vec<Part>,
}

pub fn string(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

/// An image, a thought or the like, without what only labels it.
fn other(block: &Value) -> String {
    let mut block = block.clone();
    if let Some(fields) = block.as_object_mut() {
        fields.retain(|name, _| !["id", "status", "cache_control"].contains(&&**name) && !name.contains("metadata"));
    }
    string(&block)
}

fn text_of(content: &Value) -> String {
    let text = |block: &Value| block["text"].as_str().map_or_else(|| other(block), str::to_owned);
    content.as_array().map_or_else(|| string(content), |blocks| blocks.iter().map(text).collect::<Vec<_>>().join("\n"))
}

fn tool_and_arguments(call: &Value) -> (&Value, &Value) {
    (&call["name"], call.get("arguments").unwrap_or(&call["input"]))
}

fn part_of(block: &Value) -> Part {
    let call = |id: &str, tool: &Value| {
        let (name, arguments) = tool_and_arguments(tool);
        Part::Call(ToolCall { id: string(&block[id]), name: string(name), arguments: string(arguments) })
    };
    let result = |id: &str, content: &str| Part::Result {
        id: string(&block[id]),
        text: text_of(&block[content]),
        is_error: block["is_error"] == true,
    };
    match block["type"].as_str().unwrap_or_default() {
        _ if block["role"] == "tool" => result("tool_call_id", "content"),
        _ if let Some(tool) = block.get("function").or(block.get("custom")) => call("id", tool),
        "tool_use" => call("id", block),
        "tool_result" => result("tool_use_id", "content"),
        "function_call" | "custom_tool_call" => call("call_id", block),
        // The built-in tools that the agent runs, such as `shell_call`.
        kind if let (Some(name), Some(id)) = (kind.strip_suffix("_call"), block["call_id"].as_str()) => {
            let arguments = ["action", "operation", "arguments"]
                .iter()
                .find_map(|name| block.get(name))
                .map_or_else(|| other(block), string);
            Part::Call(ToolCall { id: id.to_owned(), name: name.to_owned(), arguments })
        }
        kind if kind.ends_with("_call_output") => result("call_id", "output"),
        _ => Part::Text(block["text"].as_str().map_or_else(|| other(block), str::to_owned)),
    }
}

/// What isn't quite JSON, such as a string with half of a surrogate pair, counts as its own text.
fn parse(raw: &RawValue) -> Value {
    serde_json::from_str(raw.get()).unwrap_or_else(|_| {
        let field = |(name, raw): (_, &RawValue)| (name, serde_json::from_str(raw.get()).unwrap_or(raw.get().into()));
        Some(layout::fields(raw))
            .filter(|all| !all.is_empty())
            .map_or(raw.get().into(), |all| Value::Object(all.into_iter().map(field).collect()))
    })
}

impl Message {
    pub fn parse(raw: &RawValue) -> Self {
        Self::of(&parse(raw))
    }

    pub fn of(message: &Value) -> Self {
        let Some(role) = message["role"].as_str().filter(|role| *role != "tool") else {
            let part = part_of(message);
            let role = match part {
                Part::Result { .. } => "tool",
                _ if message.is_string() => "user",
                _ => "assistant",
            };
            return Self { role: role.to_owned(), parts: vec![part] };
        };
        let mut parts = match &message["content"] {
            Value::Array(blocks) => blocks.iter().map(part_of).collect(),
            content => vec![Part::Text(string(content))],
        };
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        parts.extend(message["tool_calls"].as_array().into_iter().flatten().map(part_of));
        // Codex offers its tools in an item of the conversation.
        parts.extend(message["tools"].as_array().into_iter().flatten().map(|tool| Part::Text(other(tool))));
        let legacy = Some(&message["function_call"]).filter(|call| call.is_object());
        parts.extend(legacy.map(|call| part_of(&serde_json::json!({ "function": call }))));
        Self { role: role.to_owned(), parts }
    }

    pub fn is_the_models(&self) -> bool {
        self.role == "assistant"
    }

    pub fn is_instruction(&self) -> bool {
        self.role == "system" || self.role == "developer"
    }

    pub fn result_ids(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| if let Part::Result { id, .. } = part { Some(&**id) } else { None })
    }

    pub fn render(&self, with_ids: bool) -> String {
        let label = |id: &str| if with_ids { format!(" {id}") } else { String::new() };
        let mut out = format!("{}:\n", self.role);
        for part in &self.parts {
            let _ = match part {
                Part::Text(text) => writeln!(out, "{text}"),
                Part::Call(call) => writeln!(out, "call{} of {}: {}", label(&call.id), call.name, call.arguments),
                Part::Result { id, text, is_error } => {
                    writeln!(out, "{}{}:\n{text}", if *is_error { "error" } else { "result" }, label(id))
                }
            };
        }
        out
    }
}

#[derive(PartialEq)]
pub struct Conversation {
    pub model: Option<String>,
    tools: String,
    pub system: String,
    pub messages: Vec<Message>,
}

impl Conversation {
    pub fn of(layout: &Layout) -> Self {
        let field = |name| layout.fields.get(name).map(|raw| parse(raw));
        let tools =
            field("tools").and_then(|tools| Some(tools.as_array()?.iter().map(|tool| other(tool) + "\n").collect()));
        let system = field("system").or_else(|| field("instructions")).map(|system| text_of(&system));
        let unreadable = || layout.fields.is_empty().then(|| String::from_utf8_lossy(layout.body).into_owned());
        Self {
            model: layout::read(&layout.fields, "model"),
            tools: tools.unwrap_or_default(),
            system: system.or_else(unreadable).unwrap_or_default(),
            messages: layout.messages.iter().map(|raw| Message::parse(raw)).collect(),
        }
    }

    /// Its parts in the order that a cache matches them, each with its name.
    pub fn sections(&self, with_ids: bool) -> impl Iterator<Item = (String, String)> {
        let opening = [("the tools", &self.tools), ("the system prompt", &self.system)];
        let numbered = (1..).zip(&self.messages).map(move |(n, each)| (format!("message {n}"), each.render(with_ids)));
        opening.into_iter().map(|(name, text)| (name.to_owned(), text.clone())).chain(numbered)
    }

    pub fn extends(&self, earlier: &Self) -> bool {
        (&self.model, &self.tools, &self.system) == (&earlier.model, &earlier.tools, &earlier.system)
            && self.messages.starts_with(&earlier.messages)
    }

    /// Whether it goes on from another, however edited, and isn't a sub-agent's or a side request.
    pub fn follows(&self, earlier: &Self) -> bool {
        let answers = |conversation: &Self| conversation.messages.iter().filter(|each| each.is_the_models()).count();
        let shared = || earlier.messages.iter().filter(|each| !each.is_instruction() && self.messages.contains(each));
        match (answers(self), answers(earlier)) {
            (0, _) => false,
            (_, 0) => self.tools == earlier.tools || shared().next().is_some(),
            _ => shared().next().is_some(),
        }
    }

    pub fn break_from(&self, earlier: &Self, earlier_call: u64) -> Option<PrefixBreak> {
        let model = |of: &Self| [("the model".to_owned(), of.model.clone().unwrap_or_default())];
        let ours = model(self).into_iter().chain(self.sections(true)).map(|(_, text)| text);
        let mut pairs = model(earlier).into_iter().chain(earlier.sections(true)).zip(ours.chain([String::new()]));
        let ((place, before), after) = pairs.find(|((_, before), after)| before != after)?;
        let same = before.chars().zip(after.chars()).take_while(|(a, b)| a == b).count();
        let excerpt = |text: String| text.chars().take(same + EXCERPT).skip(same.saturating_sub(EXCERPT)).collect();
        Some(PrefixBreak { earlier_call, place, before: excerpt(before), after: excerpt(after) })
    }
}
