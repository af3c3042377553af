//! Writes Anthropic's Messages.

use coppice_trace::model::{Reply, ToolCall};
use serde_json::{Value, json};

use crate::ask::Prompt;
use crate::json::{absorb, items, list, text, with};
use crate::reply::{Supplied, arguments_of, text_in};

/// The API demands a cap, which counts thoughts too. Each of Anthropic's current models allows this much.
const MOST_TOKENS: u64 = 64_000;
/// The fields of a delta that are pieces of its block. The server refuses a block that has any other of a delta's.
const PIECES: [&str; 6] = ["text", "thinking", "signature", "partial_json", "content", "encrypted_content"];

fn add_delta(block: &mut Value, delta: &Value) {
    let pieces = PIECES.iter().filter_map(|name| Some(((*name).to_owned(), delta.get(name)?.clone())));
    absorb(block, &Value::Object(pieces.collect()));
    if let Some(citation) = delta.get("citation") {
        absorb(block, &json!({ "citations": [citation] }));
    }
}

/// What a model wrote before it declined and another took over doesn't go back, but for its text and what has run.
fn drop_declined(blocks: &mut Vec<Value>) {
    let Some(boundary) = blocks.iter().rposition(|block| block["type"] == "fallback") else { return };
    let answered = Vec::from_iter(blocks.iter().map(|block| block["tool_use_id"].clone()));
    let is_void = |block: &mut Value| match text(&block["type"]) {
        "thinking" | "redacted_thinking" | "tool_use" => true,
        "server_tool_use" => !answered.contains(&block["id"]),
        _ => false,
    };
    blocks.extract_if(..boundary, is_void).for_each(drop);
}

pub fn turn(whole: Option<Value>, events: &[Value]) -> Vec<Value> {
    let mut blocks = whole.map(|whole| list(&whole["content"]).to_vec()).unwrap_or_default();
    for event in events {
        match (text(&event["type"]), event["index"].as_u64().and_then(|index| blocks.get_mut(index as usize))) {
            ("message_start", _) => blocks.extend_from_slice(list(&event["message"]["content"])),
            ("content_block_start", _) => blocks.push(event["content_block"].clone()),
            ("content_block_delta", Some(block)) if block.is_object() => add_delta(block, &event["delta"]),
            _ => {}
        }
    }
    for block in blocks.iter_mut().filter_map(Value::as_object_mut) {
        let input = block.remove("partial_json").and_then(|text| serde_json::from_str(text.as_str()?).ok());
        block.extend(input.map(|input| ("input".to_owned(), input)));
    }
    drop_declined(&mut blocks);
    blocks.retain(|block| block["text"].as_str().is_none_or(|text| !text.trim().is_empty()));
    Vec::from_iter((!blocks.is_empty()).then(|| json!({ "role": "assistant", "content": blocks })))
}

pub fn blocks(reply: &Reply) -> Vec<Value> {
    let call = |call: &ToolCall| {
        let input = arguments_of(call).unwrap_or_else(|| json!({ "input": call.arguments }));
        json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": input })
    };
    let text = text_in(reply).map(|text| json!({ "type": "text", "text": text }));
    text.into_iter().chain(reply.tool_calls.iter().map(call)).collect()
}

pub fn request(prompt: &Prompt, model: &str, most_tokens: Option<u64>, mut messages: Vec<Value>) -> Value {
    let mark = json!({ "type": "ephemeral" });
    let previous_end = messages.iter().rposition(|message| message["role"] == "assistant").unwrap_or(0);
    for end in [previous_end, messages.len()].into_iter().filter_map(|end| end.checked_sub(1)) {
        if let Some(block) = items(&mut messages[end], "content").last().filter(|block| block.is_object()) {
            block["cache_control"] = mark.clone();
        }
    }
    json!({
        "model": model, "messages": messages,
        // This mark is the one that sub-agents and compacted conversations share.
        "system": [{ "type": "text", "text": prompt.system, "cache_control": mark }],
        "max_tokens": most_tokens.unwrap_or(MOST_TOKENS),
        "stream": prompt.is_streamed,
    })
}

pub fn response(Supplied { stem, model, reply, .. }: &Supplied) -> (Value, Vec<Value>) {
    let (content, usage) = (blocks(reply), json!({ "input_tokens": 0, "output_tokens": 0 }));
    let empty = json!({
        "id": format!("msg_{stem}"), "type": "message", "role": "assistant", "model": model,
        "content": [], "stop_reason": null, "stop_sequence": null, "usage": usage,
    });
    let reason = if reply.tool_calls.is_empty() { "end_turn" } else { "tool_use" };
    let mut events = vec![json!({ "type": "message_start", "message": empty })];
    for (index, block) in content.iter().enumerate() {
        let (emptied, delta) = match block.get("input") {
            Some(input) => {
                (json!({ "input": {} }), json!({ "type": "input_json_delta", "partial_json": input.to_string() }))
            }
            None => (json!({ "text": "" }), json!({ "type": "text_delta", "text": block["text"] })),
        };
        events.extend([
            json!({ "type": "content_block_start", "index": index, "content_block": with(block, emptied) }),
            json!({ "type": "content_block_delta", "index": index, "delta": delta }),
            json!({ "type": "content_block_stop", "index": index }),
        ]);
    }
    events.extend([
        json!({ "type": "message_delta", "delta": { "stop_reason": reason, "stop_sequence": null }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ]);
    (with(&empty, json!({ "content": content, "stop_reason": reason })), events)
}
