//! OpenAI's Responses.

mod read;
pub mod stored;
mod write;

use coppice_trace::model::{Reply, ToolCall};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::ask::{Prompt, Tool};
use crate::codec::Codec;
use crate::conversation::{Message, Part, unlabelled};
use crate::endpoint::Vendor;
use crate::json::{list, list_of, object_with, string, text};
use crate::layout::{self, Fields, Layout};
use crate::reply::{Reading, Supplied, ToolResult};

pub struct Responses;

/// An item that is no message. Those that aren't known to be the agent's are the model's.
fn item_of(item: &Value) -> Message {
    let first = |names: &[&str]| names.iter().map(|name| &item[name]).find(|value| !value.is_null());
    let id = first(&["call_id", "approval_request_id", "id"]).unwrap_or(&Value::Null);
    let (role, part) = match text(&item["type"]) {
        "function_call" | "custom_tool_call" | "mcp_approval_request" => {
            ("assistant", Part::call(id, &item["name"], first(&["arguments", "input"]).unwrap_or(&Value::Null)))
        }
        "compaction" | "configuration_update" => ("developer", Part::text(item)),
        _ if item["execution"] == "server" => ("assistant", Part::text(item)),
        // The built-in tools that the agent runs, such as `shell_call`.
        kind if let (Some(name), true) = (kind.strip_suffix("_call"), item["call_id"].is_string()) => {
            let arguments = first(&["action", "operation", "arguments"]).map_or_else(|| unlabelled(item), string);
            ("assistant", Part::Call(ToolCall { id: string(id), name: name.to_owned(), arguments }))
        }
        "tool_search_output" => ("tool", Part::result(id, &item["tools"], false)),
        "mcp_approval_response" => {
            let verdict = if item["approve"] == true { "approved" } else { "declined" };
            let said = format!("{verdict} {}", text(&item["reason"])).trim_end().into();
            ("tool", Part::result(id, &said, item["approve"] != true))
        }
        kind if kind.ends_with("_call_output") => ("tool", Part::result(id, &item["output"], false)),
        _ => ("assistant", Part::text(item)),
    };
    Message::sole(role, part)
}

impl Codec for Responses {
    fn vendor(&self) -> Vendor {
        Vendor::OpenAi
    }

    fn path(&self, _: &str, _: bool) -> String {
        "/v1/responses".to_owned()
    }

    fn is_at(&self, path: &[&str]) -> bool {
        path.ends_with(&["responses"])
    }

    fn messages_field(&self) -> &'static str {
        "input"
    }

    fn system_fields(&self) -> &'static [&'static str] {
        &["instructions"]
    }

    fn message(&self, item: &Value) -> Message {
        if item.is_object() && !item["role"].is_string() {
            return item_of(item);
        }
        let mut message = Message::of_content(item, Part::text);
        // Codex offers its tools in an item of the conversation.
        message.parts.extend(list(&item["tools"]).iter().map(|tool| Part::Text(unlabelled(tool))));
        message
    }

    fn is_in_background(&self, request: &Layout) -> bool {
        request.fields.get("background").is_some_and(|value| !["false", "null"].contains(&value.get()))
    }

    /// It takes the names that Chat Completions has for two settings, which the server would refuse.
    fn set(&self, fields: &mut Fields<Box<RawValue>>, name: &str, value: &Value) {
        match name {
            "max_tokens" | "max_completion_tokens" => layout::set(fields, "max_output_tokens", value),
            "reasoning_effort" => layout::set_within(fields, "reasoning", "effort", value),
            name => layout::set(fields, name, value),
        }
    }

    fn around_sole_message(&self) -> [&'static str; 2] {
        [r#"{"role":"user","content":"#, "}"]
    }

    /// A request for a compaction brings no turn of the model's, and the message would be summarised unread.
    fn takes_user_message(&self, request: &Layout) -> bool {
        let kind = request.messages.last().and_then(|last| layout::read::<String>(&layout::fields(last), "type"));
        kind.as_deref() != Some("compaction_trigger")
    }

    fn tidy_stream(&self, _: &mut Vec<Value>) -> bool {
        true
    }

    fn read(&self, reading: &mut Reading, values: &mut [Value], is_stream: bool) {
        match values {
            [whole] if !is_stream => read::read_whole(reading, whole),
            events => read::read_stream(reading, events),
        }
    }

    fn text_of_event(&self, event: &Value) -> String {
        if event["type"] == "response.output_text.delta" { text(&event["delta"]).to_owned() } else { String::new() }
    }

    fn turn(&self, whole: Option<Value>, events: &[Value], is_stored: bool) -> Vec<Value> {
        write::turn(whole, events, is_stored)
    }

    fn plain_turn(&self, reply: &Reply, _: &str) -> Vec<Value> {
        write::plain_turn(reply)
    }

    fn user_message(&self, text: &str) -> Value {
        json!({ "type": "message", "role": "user", "content": [{ "type": "input_text", "text": text }] })
    }

    fn tool_result(&self, result: &ToolResult, caller: &Value) -> Option<Value> {
        write::tool_result(result, caller)
    }

    fn messages_with(&self, results: Vec<Value>) -> Vec<Value> {
        results
    }

    fn tools(&self, tools: &[Tool]) -> String {
        list_of(tools, |Tool { name, description, schema }| {
            let function = json!({ "type": "function", "name": name, "description": description, "strict": false });
            object_with(function, "parameters", schema)
        })
    }

    fn request(&self, prompt: &Prompt, model: &str, most_tokens: Option<u64>, messages: Vec<Value>) -> Value {
        write::request(prompt, model, most_tokens, messages)
    }

    fn response(&self, supplied: &Supplied) -> (Value, Vec<Value>) {
        write::response(supplied)
    }
}
