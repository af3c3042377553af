//! Anthropic's Messages.

mod marks;
mod read;
mod write;

use coppice_trace::model::Reply;
use serde_json::{Map, Value, json};

use crate::ask::{Prompt, Tool};
use crate::codec::Codec;
use crate::conversation::{Message, Part};
use crate::endpoint::Vendor;
use crate::json::{list, list_of, object_with, text};
use crate::layout::{Edit, Layout};
use crate::reply::{Reading, Supplied, ToolResult};

pub struct Messages;

fn part_of(block: &Value) -> Part {
    match text(&block["type"]) {
        "tool_use" => Part::call(&block["id"], &block["name"], &block["input"]),
        "tool_result" => Part::result(&block["tool_use_id"], &block["content"], block["is_error"] == true),
        _ => Part::text(block),
    }
}

/// Whether a call comes from code that the server is running, which waits for the result.
fn is_programmatic(block: &Value) -> bool {
    block["type"] == "tool_use" && text(&block["caller"]["type"]).starts_with("code_execution")
}

impl Codec for Messages {
    fn vendor(&self) -> Vendor {
        Vendor::Anthropic
    }

    fn path(&self, _: &str, _: bool) -> String {
        "/v1/messages".to_owned()
    }

    fn is_at(&self, path: &[&str]) -> bool {
        // OpenAI's threads have messages too.
        matches!(path, [.., "messages"]) && !matches!(path, [.., "threads", _, _])
    }

    fn headers(&self) -> &'static [(&'static str, &'static str)] {
        &[("anthropic-version", "2023-06-01")]
    }

    fn messages_field(&self) -> &'static str {
        "messages"
    }

    fn system_fields(&self) -> &'static [&'static str] {
        &["system"]
    }

    fn message(&self, message: &Value) -> Message {
        Message::of_content(message, part_of)
    }

    fn is_in_background(&self, _: &Layout) -> bool {
        false
    }

    /// Nothing but results may answer a programmatic call.
    fn takes_user_message(&self, request: &Layout) -> bool {
        let mut latest = request.messages.iter().rev().filter_map(|raw| serde_json::from_str::<Value>(raw.get()).ok());
        let last_turn = latest.find(|message| message["role"] == "assistant");
        last_turn.is_none_or(|turn| !list(&turn["content"]).iter().any(is_programmatic))
    }

    fn may_follow_instruction(&self) -> bool {
        false
    }

    fn cache_marks(&self, request: &Layout) -> Vec<Edit> {
        marks::edits(request)
    }

    fn tidy_stream(&self, events: &mut Vec<Value>) -> bool {
        read::renumber(events)
    }

    fn read(&self, reading: &mut Reading, values: &mut [Value], is_stream: bool) {
        match values {
            [whole] if !is_stream => read::read_whole(reading, whole),
            events => read::read_stream(reading, events),
        }
    }

    fn text_of_event(&self, event: &Value) -> String {
        text(&event["delta"]["text"]).to_owned()
    }

    fn turn(&self, whole: Option<Value>, events: &[Value], _: bool) -> Vec<Value> {
        write::turn(whole, events)
    }

    /// The result of a programmatic call goes to the container whose code made it.
    fn fields_after(&self, values: &[Value]) -> Map<String, Value> {
        let holders = values.iter().flat_map(|value| [value, &value["message"], &value["delta"]]);
        let container = holders.map(|holder| &holder["container"]["id"]).rfind(|id| id.is_string());
        Map::from_iter(container.map(|id| ("container".to_owned(), id.clone())))
    }

    fn plain_turn(&self, reply: &Reply, _: &str) -> Vec<Value> {
        vec![json!({ "role": "assistant", "content": write::blocks(reply) })]
    }

    fn user_message(&self, text: &str) -> Value {
        json!({ "role": "user", "content": [{ "type": "text", "text": text }] })
    }

    fn tool_result(&self, ToolResult { call, text, is_error }: &ToolResult, _: &Value) -> Option<Value> {
        Some(json!({ "type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": is_error }))
    }

    fn messages_with(&self, results: Vec<Value>) -> Vec<Value> {
        vec![json!({ "role": "user", "content": results })]
    }

    fn tools(&self, tools: &[Tool]) -> String {
        list_of(tools, |Tool { name, description, schema }| {
            object_with(json!({ "name": name, "description": description }), "input_schema", schema)
        })
    }

    fn request(&self, prompt: &Prompt, model: &str, most_tokens: Option<u64>, messages: Vec<Value>) -> Value {
        write::request(prompt, model, most_tokens, messages)
    }

    fn response(&self, supplied: &Supplied) -> (Value, Vec<Value>) {
        write::response(supplied)
    }
}
