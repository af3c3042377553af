//! OpenAI's Chat Completions, which most other servers speak too.

mod read;
mod tokens;
mod write;

use coppice_trace::model::Reply;
use serde_json::{Value, json};
pub use tokens::{has_substitutes, sampled, substitution};

use crate::ask::{Prompt, Tool};
use crate::codec::Codec;
use crate::conversation::{Message, Part};
use crate::endpoint::Vendor;
use crate::json::{list, list_of, object_with, text};
use crate::layout::Layout;
use crate::reply::{Reading, Supplied, ToolResult};

pub struct Chat;

fn call_of(id: &Value, tool: &Value) -> Part {
    Part::call(id, &tool["name"], tool.get("arguments").unwrap_or(&tool["input"]))
}

impl Codec for Chat {
    fn vendor(&self) -> Vendor {
        Vendor::OpenAi
    }

    fn path(&self, _: &str, _: bool) -> String {
        "/v1/chat/completions".to_owned()
    }

    fn is_at(&self, path: &[&str]) -> bool {
        path.ends_with(&["chat", "completions"])
    }

    fn messages_field(&self) -> &'static str {
        "messages"
    }

    fn system_fields(&self) -> &'static [&'static str] {
        &[]
    }

    fn message(&self, message: &Value) -> Message {
        if message["role"] == "tool" {
            return Message::sole("tool", Part::result(&message["tool_call_id"], &message["content"], false));
        }
        let mut read = Message::of_content(message, Part::text);
        let calls = list(&message["tool_calls"]).iter();
        read.parts.extend(calls.map(|call| call_of(&call["id"], call.get("function").unwrap_or(&call["custom"]))));
        let legacy = Some(&message["function_call"]).filter(|call| call.is_object());
        read.parts.extend(legacy.map(|call| call_of(&Value::Null, call)));
        read
    }

    fn is_in_background(&self, _: &Layout) -> bool {
        false
    }

    fn tidy_stream(&self, events: &mut Vec<Value>) -> bool {
        read::join_calls(events)
    }

    fn read(&self, reading: &mut Reading, values: &mut [Value], is_stream: bool) {
        read::read(reading, values, is_stream)
    }

    fn text_of_event(&self, event: &Value) -> String {
        text(&event["choices"][0]["delta"]["content"]).to_owned()
    }

    fn turn(&self, whole: Option<Value>, events: &[Value], _: bool) -> Vec<Value> {
        write::turn(whole, events)
    }

    fn plain_turn(&self, reply: &Reply, model: &str) -> Vec<Value> {
        vec![write::message(reply, model, &[])]
    }

    fn user_message(&self, text: &str) -> Value {
        json!({ "role": "user", "content": text })
    }

    fn tool_result(&self, ToolResult { call, text, .. }: &ToolResult, _: &Value) -> Option<Value> {
        Some(json!({ "role": "tool", "tool_call_id": call.id, "content": text }))
    }

    fn messages_with(&self, results: Vec<Value>) -> Vec<Value> {
        results
    }

    fn tools(&self, tools: &[Tool]) -> String {
        list_of(tools, |Tool { name, description, schema }| {
            let function = object_with(json!({ "name": name, "description": description }), "parameters", schema);
            object_with(json!({ "type": "function" }), "function", &function)
        })
    }

    fn request(&self, prompt: &Prompt, model: &str, most_tokens: Option<u64>, messages: Vec<Value>) -> Value {
        write::request(prompt, model, most_tokens, messages)
    }

    fn response(&self, supplied: &Supplied) -> (Value, Vec<Value>) {
        write::response(supplied)
    }
}
