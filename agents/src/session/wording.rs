//! A conversation in each protocol's words. An event's message never changes, so a request extends the one before it.

use coppice_runtime::Event;
use coppice_runtime::model::{Protocol, ToolCall};
use coppice_runtime::session::{Action, Observation, Sender};
use serde_json::{Value, json};

use crate::common::server::MAX_REPLY_TOKENS;

pub const TOOL: &str = "ipython";
const ABOUT_TOOL: &str = "Runs one cell in your Python kernel, and returns what it printed and its last value.";

/// Servers refuse a conversation that has any other.
pub fn arguments_of(call: &ToolCall) -> Option<Value> {
    serde_json::from_str(&call.arguments).ok().filter(Value::is_object)
}

/// With no more than an action has in any protocol.
pub fn plain(protocol: Protocol, Action { text, tool_calls, .. }: &Action) -> Value {
    let text = match text.trim() {
        "" if tool_calls.is_empty() => Some("(nothing)"),
        "" => None,
        _ => Some(&**text),
    };
    if protocol == Protocol::Messages {
        let calls = tool_calls.iter().map(|call| {
            json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call).unwrap_or(json!({})) })
        });
        let blocks = text.map(|text| json!({ "type": "text", "text": text })).into_iter().chain(calls);
        return json!({ "role": "assistant", "content": Vec::from_iter(blocks) });
    }
    let calls = tool_calls.iter().map(|call| {
        let arguments = arguments_of(call).map_or("{}", |_| &call.arguments);
        json!({ "id": call.id, "type": "function", "function": { "name": call.name, "arguments": arguments } })
    });
    let mut message = json!({ "role": "assistant", "content": text });
    if !tool_calls.is_empty() {
        message["tool_calls"] = calls.collect();
    }
    message
}

fn told(protocol: Protocol, Observation { from, id, text, is_error, .. }: &Observation) -> Value {
    let block = match (protocol, from) {
        (Protocol::Messages, Sender::Cell) => {
            json!({ "type": "tool_result", "tool_use_id": id, "content": text, "is_error": is_error })
        }
        (Protocol::Messages, _) => json!({ "type": "text", "text": text }),
        (_, Sender::Cell) => return json!({ "role": "tool", "tool_call_id": id, "content": text }),
        _ => return json!({ "role": "user", "content": text }),
    };
    json!({ "role": "user", "content": [block] })
}

fn messages<'a>(protocol: Protocol, events: impl Iterator<Item = &'a Event>) -> Vec<Value> {
    let (mut messages, mut unanswered) = (Vec::<Value>::new(), [].iter());
    for event in events {
        let is_result = matches!(event, Event::Observation(Observation { from: Sender::Cell, .. }));
        if is_result && unanswered.next().is_none() || !matches!(event, Event::Observation(_) | Event::Action(_)) {
            continue;
        }
        // Only a step that failed to be stored leaves these.
        for ToolCall { id, .. } in unanswered.by_ref().take(if is_result { 0 } else { usize::MAX }) {
            let text = "The result was lost.".to_owned();
            messages.push(told(protocol, &Observation::new(Sender::Cell, id.clone(), text, true)));
        }
        match event {
            Event::Observation(observation) => messages.push(told(protocol, observation)),
            Event::Action(action) => {
                let native = action.native.clone().filter(|_| action.protocol == protocol);
                messages.push(native.unwrap_or_else(|| plain(protocol, action)));
                unanswered = action.tool_calls.iter();
            }
            _ => {}
        }
    }
    // The results of one reply must be in one message.
    let is_result = |message: &Value| message["content"][0]["type"] == "tool_result";
    messages.dedup_by(|later, first| {
        let blocks = (is_result(later) && is_result(first)).then(|| first["content"].as_array_mut()).flatten();
        blocks.map(|blocks| blocks.push(later["content"][0].take())).is_some()
    });
    messages
}

/// The path and the body.
pub fn request<'a>(
    (protocol, model): (Protocol, &str),
    system: &str,
    events: impl Iterator<Item = &'a Event>,
    has_tool: bool,
) -> (&'static str, Value) {
    let schema = json!({ "type": "object", "properties": { "code": { "type": "string" } }, "required": ["code"] });
    let (mut body, mut messages) = (json!({ "model": model, "stream": true }), messages(protocol, events));
    let (path, tool) = if protocol == Protocol::Messages {
        let mark = json!({ "type": "ephemeral" });
        // The mark after the system prompt is the one that children and compacted conversations share.
        body["system"] = json!([{ "type": "text", "text": system, "cache_control": mark }]);
        body["max_tokens"] = MAX_REPLY_TOKENS.into();
        let previous_end = messages.iter().rposition(|message| message["role"] == "assistant").unwrap_or(0);
        for end in [previous_end, messages.len()].into_iter().filter_map(|end| end.checked_sub(1)) {
            let last = messages[end]["content"].as_array_mut().and_then(|blocks| blocks.last_mut());
            last.into_iter().for_each(|block| block["cache_control"] = mark.clone());
        }
        ("/v1/messages", json!({ "name": TOOL, "description": ABOUT_TOOL, "input_schema": schema }))
    } else {
        messages.insert(0, json!({ "role": "system", "content": system }));
        body["stream_options"] = json!({ "include_usage": true });
        let function = json!({ "name": TOOL, "description": ABOUT_TOOL, "parameters": schema });
        ("/v1/chat/completions", json!({ "type": "function", "function": function }))
    };
    body["messages"] = messages.into();
    if has_tool {
        body["tools"] = json!([tool]);
    }
    (path, body)
}
