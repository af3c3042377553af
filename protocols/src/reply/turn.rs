//! A response as messages of the conversation: the model's own turn, and what came of it.

use coppice_trace::model::{Protocol, Reply, ToolCall, Usage};
use serde_json::{Value, json};

use super::body::Body;
use super::json::absorb;
use super::read::{Reading, read};
use crate::conversation::{Message, Part};

pub struct ToolResult {
    pub call: ToolCall,
    pub text: String,
    pub is_error: bool,
}

pub fn user_message(protocol: Protocol, text: &str) -> String {
    let text = json!(text);
    match protocol {
        Protocol::Chat => format!(r#"{{"role":"user","content":{text}}}"#),
        Protocol::Messages => format!(r#"{{"role":"user","content":[{{"type":"text","text":{text}}}]}}"#),
        _ => format!(r#"{{"type":"message","role":"user","content":[{{"type":"input_text","text":{text}}}]}}"#),
    }
}

fn chat(whole: Option<Value>, events: &[Value]) -> Vec<Value> {
    let mut message =
        whole.map_or_else(|| json!({ "role": "assistant" }), |whole| whole["choices"][0]["message"].clone());
    let choices = events.iter().flat_map(|event| event["choices"].as_array()).flatten();
    choices
        .filter(|choice| choice["index"].as_u64().unwrap_or(0) == 0)
        .for_each(|choice| absorb(&mut message, &choice["delta"]));
    let Some(fields) = message.as_object_mut() else { return Vec::new() };
    fields.retain(|name, value| name == "content" || !value.is_null() && *value != json!([]));
    for call in fields
        .get_mut("tool_calls")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut)
    {
        call.remove("index");
        if let Some(arguments) =
            call.get_mut("function").and_then(|function| function.get_mut("arguments")).filter(|text| **text == "")
        {
            *arguments = "{}".into();
        }
    }
    vec![message]
}

fn messages(whole: Option<Value>, events: &[Value]) -> Vec<Value> {
    let mut blocks = whole.and_then(|whole| whole["content"].as_array().cloned()).unwrap_or_default();
    for event in events {
        match (event["type"].as_str(), event["index"].as_u64().and_then(|index| blocks.get_mut(index as usize))) {
            (Some("message_start"), _) => {
                blocks.extend(event["message"]["content"].as_array().into_iter().flatten().cloned());
            }
            (Some("content_block_start"), _) => blocks.push(event["content_block"].clone()),
            (Some("content_block_delta"), Some(block)) => absorb(block, &event["delta"]),
            _ => {}
        }
    }
    for block in blocks.iter_mut().filter_map(Value::as_object_mut) {
        let input = block.remove("partial_json").and_then(|text| serde_json::from_str(text.as_str()?).ok());
        block.extend(input.map(|input| ("input".to_owned(), input)));
        // These are fields of a delta, and the server refuses a block that has one.
        block.retain(|name, _| name != "citation" && name != "estimated_tokens");
    }
    blocks.retain(|block| block["text"].as_str().is_none_or(|text| !text.trim().is_empty()));
    Vec::from_iter((!blocks.is_empty()).then(|| json!({ "role": "assistant", "content": blocks })))
}

fn responses(whole: Option<Value>, events: &[Value], is_stored: bool) -> Vec<Value> {
    let mut items = whole.and_then(|whole| whole["output"].as_array().cloned()).unwrap_or_default();
    items.extend(
        events.iter().filter(|event| event["type"] == "response.output_item.done").map(|event| event["item"].clone()),
    );
    // A server that keeps nothing would look the thought up by its id, and fail.
    items.retain(|item| is_stored || item["type"] != "reasoning" || item["encrypted_content"].is_string());
    items
}

fn turn_in(protocol: Protocol, is_stored: bool, response: &[u8]) -> Vec<Value> {
    let Body { values: mut events, is_stream, .. } = Body::tidied(protocol, response);
    let whole = events.pop_if(|_| !is_stream);
    match protocol {
        Protocol::Chat => chat(whole, &events),
        Protocol::Messages => messages(whole, &events),
        _ => responses(whole, &events, is_stored),
    }
}

#[non_exhaustive]
pub struct ModelTurn {
    pub reply: Reply,
    pub usage: Option<Usage>,
    /// As a later request has them.
    pub messages: Vec<Value>,
}

/// Of a response's body, streamed or not. None if the model hadn't finished.
pub fn read_turn(protocol: Protocol, response: &[u8]) -> Option<ModelTurn> {
    let Reading { reply, usage, is_whole, .. } = read(protocol, response);
    is_whole.then(|| ModelTurn { reply, usage, messages: turn_in(protocol, false, response) })
}

/// The messages, joined by commas. `remark` is for a response that called no tool.
pub fn turn_with_results(
    protocol: Protocol,
    is_stored: bool,
    response: &[u8],
    results: &[ToolResult],
    remark: &str,
) -> String {
    let turn = turn_in(protocol, is_stored, response);
    let calls_in = |message| {
        Message::of(message).parts.into_iter().filter(|part| matches!(part, Part::Call(_))).map(move |_| message)
    };
    let callers: Vec<_> = turn.iter().flat_map(calls_in).collect();
    let result = |(ToolResult { call, text, is_error }, caller): (&ToolResult, &&Value)| match (
        protocol,
        caller["type"].as_str(),
    ) {
        _ if call.id.is_empty() => None,
        (Protocol::Chat, _) => Some(json!({ "role": "tool", "tool_call_id": call.id, "content": text })),
        (Protocol::Messages, _) => {
            Some(json!({ "type": "tool_result", "tool_use_id": call.id, "content": text, "is_error": is_error }))
        }
        (_, Some(kind @ ("function_call" | "custom_tool_call"))) => {
            Some(json!({ "type": format!("{kind}_output"), "call_id": call.id, "output": text }))
        }
        _ => None,
    };
    let written: Option<Vec<_>> = results.iter().zip(&callers).map(result).collect();
    // Servers refuse a conversation with a call whose arguments don't parse.
    let are_sound = read(protocol, response).into_calls().all(|call| call.fault.is_none());
    let outcome = match written.filter(|_| are_sound && callers.len() == results.len()) {
        Some(written) if written.is_empty() => vec![user_message(protocol, remark)],
        Some(blocks) if protocol == Protocol::Messages => {
            vec![json!({ "role": "user", "content": blocks }).to_string()]
        }
        Some(written) => written.iter().map(Value::to_string).collect(),
        // A call can't stand without its result, and these have none that we can write.
        None => {
            let told = results.iter().map(|ToolResult { call, text, .. }| {
                format!("You called {} with {}. {text}\n", call.name, call.arguments)
            });
            return user_message(protocol, &told.collect::<String>());
        }
    };
    Vec::from_iter(turn.iter().map(Value::to_string).chain(outcome)).join(",")
}
