//! What a request says to the model, whichever protocol it is in.

use std::fmt::Write;

use coppice_trace::model::{PrefixBreak, ToolCall};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::codec::Codec;
use crate::json::{list, string};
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

/// An image, a thought or the like, without what only labels it.
pub(crate) fn unlabelled(block: &Value) -> String {
    let mut block = block.clone();
    if let Some(fields) = block.as_object_mut() {
        fields.retain(|name, _| !["id", "status", "cache_control"].contains(&&**name) && !name.contains("metadata"));
    }
    string(&block)
}

fn text_of_block(block: &Value) -> String {
    block["text"].as_str().map_or_else(|| unlabelled(block), str::to_owned)
}

/// Of a string, or of a list of blocks.
pub(crate) fn text_of(content: &Value) -> String {
    content.as_array().map_or_else(|| string(content), |all| Vec::from_iter(all.iter().map(text_of_block)).join("\n"))
}

impl Part {
    /// A block that is neither a call nor a result.
    pub(crate) fn text(block: &Value) -> Self {
        Self::Text(text_of_block(block))
    }

    pub(crate) fn call(id: &Value, name: &Value, arguments: &Value) -> Self {
        Self::Call(ToolCall { id: string(id), name: string(name), arguments: string(arguments) })
    }

    pub(crate) fn result(id: &Value, content: &Value, is_error: bool) -> Self {
        Self::Result { id: string(id), text: text_of(content), is_error }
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
    pub fn parse(codec: &dyn Codec, raw: &RawValue) -> Self {
        codec.message(&parse(raw))
    }

    pub(crate) fn sole(role: &str, part: Part) -> Self {
        Self { role: role.to_owned(), parts: vec![part] }
    }

    /// Of a message with a `role`, and a `content` that is a string or a list of blocks.
    pub(crate) fn of_content(message: &Value, part_of: impl Fn(&Value) -> Part) -> Self {
        let mut parts = match &message["content"] {
            Value::Array(blocks) => blocks.iter().map(part_of).collect(),
            content => vec![Part::Text(string(content))],
        };
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        match message["role"].as_str() {
            Some(role) => Self { role: role.to_owned(), parts },
            None => Self::sole("user", Part::text(message)),
        }
    }

    pub fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.parts.iter().filter_map(|part| if let Part::Call(call) = part { Some(call) } else { None })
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
        let (codec, field) = (layout.codec(), |name: &str| layout.fields.get(name).map(|raw| parse(raw)));
        // A line for each, though Gemini has all of its functions in one tool.
        let lines = |tool: &Value| {
            let functions =
                tool.get("functionDeclarations").filter(|_| tool.as_object().is_some_and(|it| it.len() == 1));
            String::from_iter(
                functions.map_or(std::slice::from_ref(tool), list).iter().map(|each| unlabelled(each) + "\n"),
            )
        };
        let tools = field("tools").map(|tools| list(&tools).iter().map(lines).collect());
        let system = codec.system_fields().iter().find_map(|name| field(name));
        let system = system.map(|system| text_of(system.get("parts").unwrap_or(&system)));
        let unreadable = || layout.fields.is_empty().then(|| String::from_utf8_lossy(layout.body).into_owned());
        Self {
            model: layout.model(),
            tools: tools.unwrap_or_default(),
            system: system.or_else(unreadable).unwrap_or_default(),
            messages: layout.messages.iter().map(|raw| Message::parse(codec, raw)).collect(),
        }
    }

    pub fn has_tools(&self) -> bool {
        !self.tools.is_empty()
    }

    /// Its instructions and its first message.
    pub fn opening(&self) -> String {
        let instructions = self.messages.iter().take_while(|message| message.is_instruction()).count();
        self.messages.iter().take(instructions + 1).fold(self.system.clone(), |all, each| all + &each.render(false))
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
