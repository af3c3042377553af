//! Gemini's `generateContent`. The path names the model and says whether the answer is streamed.

mod read;
mod write;

use std::ops::Range;

use coppice_trace::model::Reply;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::ask::{Prompt, Tool};
use crate::codec::{Codec, Delivery};
use crate::conversation::{Message, Part};
use crate::endpoint::Vendor;
use crate::json::{list, list_of, object_with, text};
use crate::layout::{self, Edit, Fields, Layout};
use crate::reply::{Reading, Supplied, ToolResult};

/// What the server takes as the signature of a call that the model didn't make.
pub const NO_SIGNATURE: &str = "skip_thought_signature_validator";
const IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'@');
/// The fields at the top of a request. Every other setting belongs to the first.
const TOP_FIELDS: [&str; 10] = [
    "generationConfig",
    "cachedContent",
    "contents",
    "labels",
    "safetySettings",
    "serviceTier",
    "store",
    "systemInstruction",
    "toolConfig",
    "tools",
];

pub struct Gemini;

/// The server takes each field's name in snake case too.
fn camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let first = words.next().unwrap_or_default().to_owned();
    words.fold(first, |name, word| {
        let mut letters = word.chars();
        name + &String::from_iter(letters.next().map(|first| first.to_ascii_uppercase())) + letters.as_str()
    })
}

fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object.as_object()?.iter().find(|(known, value)| camel_case(known) == name && !value.is_null()).map(|it| it.1)
}

/// The id of a call or of its result. Without one they go by the function's name.
fn id_of(function: &Value) -> &Value {
    Some(&function["id"]).filter(|id| !text(id).is_empty()).unwrap_or(&function["name"])
}

fn part_of(part: &Value) -> Part {
    if let Some(call) = field(part, "functionCall") {
        return Part::call(id_of(call), &call["name"], call.get("args").unwrap_or(&json!({})));
    }
    let Some(result) = field(part, "functionResponse") else { return Part::text(part) };
    let response = &result["response"];
    let sole = response.as_object().filter(|fields| fields.len() == 1).and_then(|fields| fields.values().next());
    Part::result(id_of(result), sole.unwrap_or(response), !response["error"].is_null())
}

/// Where the model's name is in a path with its query.
fn place_of_model(target: &str) -> Option<Range<usize>> {
    let path = target.split('?').next()?.trim_end_matches('/');
    let start = path.rfind('/')? + 1;
    let colon = [":", "%3A", "%3a"].iter().filter_map(|colon| path[start..].rfind(colon)).max()?;
    Some(start..start + colon)
}

/// Without what clients put before a name, such as `models/`.
fn in_path(model: &str) -> String {
    utf8_percent_encode(model.rsplit('/').next().unwrap_or(model), IN_A_NAME).to_string()
}

impl Codec for Gemini {
    fn vendor(&self) -> Vendor {
        Vendor::Gemini
    }

    fn path(&self, model: &str, is_streamed: bool) -> String {
        let method = if is_streamed { "streamGenerateContent?alt=sse" } else { "generateContent" };
        let collection = if model.starts_with("tunedModels/") { "tunedModels" } else { "models" };
        format!("/v1beta/{collection}/{}:{method}", in_path(model))
    }

    fn is_at(&self, path: &[&str]) -> bool {
        let methods = [":generatecontent", ":streamgeneratecontent"];
        matches!(path, [.., "models" | "tunedmodels" | "endpoints", last] if methods.iter().any(|it| last.ends_with(it)))
    }

    fn messages_field(&self) -> &'static str {
        "contents"
    }

    fn system_fields(&self) -> &'static [&'static str] {
        &["systemInstruction", "system_instruction"]
    }

    fn model(&self, request: &Layout) -> Option<String> {
        let target = request.endpoint.path.as_ref()?;
        Some(percent_decode_str(&target[place_of_model(target)?]).decode_utf8_lossy().into_owned())
    }

    fn delivery(&self, request: &Layout) -> Delivery {
        let target = request.endpoint.target().to_ascii_lowercase();
        match (target.contains("streamgeneratecontent"), target.contains("alt=sse")) {
            (_, true) => Delivery::Events,
            (true, false) => Delivery::Array,
            (false, false) => Delivery::Whole,
        }
    }

    fn message(&self, content: &Value) -> Message {
        let parts = match &content["parts"] {
            Value::Null => vec![Part::text(content)],
            Value::Array(parts) => parts.iter().map(part_of).collect(),
            sole => vec![part_of(sole)],
        };
        Message { role: if content["role"] == "model" { "assistant" } else { "user" }.to_owned(), parts }
    }

    fn is_in_background(&self, _: &Layout) -> bool {
        false
    }

    fn with_model(&self, request: &Layout, model: &str) -> (Option<String>, Vec<Edit>) {
        let mut target = request.endpoint.target();
        let Some(place) = place_of_model(&target) else { return (None, Vec::new()) };
        target.replace_range(place, &in_path(model));
        // Some agents name it in the body too.
        (Some(target), request.with_model_field(&format!("models/{}", in_path(model))))
    }

    fn set(&self, fields: &mut Fields<Box<RawValue>>, name: &str, value: &Value) {
        let spelling = |name: String, fields: &Fields<_>| {
            fields.keys().find(|known| camel_case(known) == name).cloned().unwrap_or(name)
        };
        let name = camel_case(if ["max_tokens", "max_completion_tokens"].contains(&name) {
            "max_output_tokens"
        } else {
            name
        });
        if TOP_FIELDS.contains(&&*name) {
            return layout::set(fields, &spelling(name, fields), value);
        }
        let parent = spelling(TOP_FIELDS[0].to_owned(), fields);
        let config = fields.get(&parent).and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default();
        layout::set_within(fields, &parent, &spelling(name, &config), value);
    }

    fn tidy_stream(&self, _: &mut Vec<Value>) -> bool {
        true
    }

    fn read(&self, reading: &mut Reading, values: &mut [Value], is_stream: bool) {
        match values {
            [Value::Array(chunks)] if !is_stream => read::read(reading, chunks, true),
            values => read::read(reading, values, is_stream),
        }
    }

    fn text_of_event(&self, event: &Value) -> String {
        list(&event["candidates"][0]["content"]["parts"]).iter().map(read::spoken).collect()
    }

    fn turn(&self, whole: Option<Value>, events: &[Value], _: bool) -> Vec<Value> {
        match &whole {
            Some(Value::Array(chunks)) => write::turn(chunks),
            Some(whole) => write::turn(std::slice::from_ref(whole)),
            None => write::turn(events),
        }
    }

    fn plain_turn(&self, reply: &Reply, _: &str) -> Vec<Value> {
        vec![write::content(reply)]
    }

    fn user_message(&self, text: &str) -> Value {
        json!({ "role": "user", "parts": [{ "text": text }] })
    }

    fn tool_result(&self, ToolResult { call, text, is_error }: &ToolResult, caller: &Value) -> Option<Value> {
        let mut result = json!({ "name": call.name, "response": { if *is_error { "error" } else { "output" }: text } });
        if list(&caller["parts"]).iter().any(|part| part["functionCall"]["id"] == *call.id) {
            result["id"] = call.id.clone().into();
        }
        Some(json!({ "functionResponse": result }))
    }

    fn messages_with(&self, results: Vec<Value>) -> Vec<Value> {
        vec![json!({ "role": "user", "parts": results })]
    }

    fn tools(&self, tools: &[Tool]) -> String {
        let functions = list_of(tools, |Tool { name, description, schema }| {
            object_with(json!({ "name": name, "description": description }), "parametersJsonSchema", schema)
        });
        format!(r#"[{{"functionDeclarations":{functions}}}]"#)
    }

    fn request(&self, prompt: &Prompt, _: &str, most_tokens: Option<u64>, messages: Vec<Value>) -> Value {
        write::request(prompt, most_tokens, messages)
    }

    fn response(&self, supplied: &Supplied) -> (Value, Vec<Value>) {
        let whole = write::response(supplied);
        (whole.clone(), vec![whole])
    }
}
