use coppice_trace::Id;
use coppice_trace::model::{Protocol, Reply, ToolCall};
use serde_json::{Value, json};

use crate::layout::{self, Layout};

/// The content type and body with which a server would give this reply to a request. It counts no tokens.
pub fn write(protocol: Protocol, request: &[u8], reply: &Reply) -> (&'static str, String) {
    let fields = Layout::of(request).fields;
    let (model, tools): (_, Option<Vec<Value>>) = (layout::read(&fields, "model"), layout::read(&fields, "tools"));
    let stem = Id::of(format!("{} {reply:?}", Id::of(request)).as_bytes()).to_string()[..20].to_owned();
    let mut reply = reply.clone();
    for (index, call) in reply.tool_calls.iter_mut().enumerate().filter(|(_, call)| call.id.is_empty()) {
        call.id = format!("call_{stem}{index}");
    }
    let writer = Writer { stem, model: model.unwrap_or_default(), reply, tools: tools.unwrap_or_default() };
    let (whole, events) = match protocol {
        Protocol::Chat => writer.chat(),
        Protocol::Messages => writer.messages(),
        _ => writer.responses(),
    };
    if layout::read(&fields, "stream") != Some(true) {
        return ("application/json", whole.to_string());
    }
    let encode = |event: &Value| match event["type"].as_str() {
        Some(kind) => format!("event: {kind}\ndata: {event}\n\n"),
        None => format!("data: {event}\n\n"),
    };
    let last = if protocol == Protocol::Chat { "data: [DONE]\n\n" } else { "" };
    ("text/event-stream", events.iter().map(encode).collect::<String>() + last)
}

fn with(base: &Value, more: Value) -> Value {
    Value::Object([base, &more].into_iter().filter_map(Value::as_object).flat_map(Clone::clone).collect())
}

/// Each method gives the whole response, and the events that stream it.
struct Writer {
    /// What its ids are made from.
    stem: String,
    model: String,
    reply: Reply,
    tools: Vec<Value>,
}

impl Writer {
    fn text(&self) -> Option<&str> {
        Some(&*self.reply.text).filter(|text| !text.is_empty() || self.reply.tool_calls.is_empty())
    }

    fn chat(&self) -> (Value, Vec<Value>) {
        let call = |call: &ToolCall| json!({ "id": call.id, "type": "function", "function": { "name": call.name, "arguments": call.arguments } });
        let calls: Vec<_> = self.reply.tool_calls.iter().map(call).collect();
        let message = |calls: Vec<Value>| {
            let calls = if calls.is_empty() { json!({}) } else { json!({ "tool_calls": calls }) };
            with(&json!({ "role": "assistant", "content": self.text() }), calls)
        };
        let base = json!({ "id": format!("chatcmpl-{}", self.stem), "created": 0, "model": self.model });
        let wrap = |object: &str, choice| {
            with(&base, json!({ "object": object, "choices": [with(&json!({ "index": 0 }), choice)] }))
        };
        let reason = if calls.is_empty() { "stop" } else { "tool_calls" };
        let usage = json!({ "usage": { "prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0 } });
        let numbered = calls.iter().enumerate().map(|(index, call)| with(call, json!({ "index": index }))).collect();
        let events = vec![
            wrap("chat.completion.chunk", json!({ "delta": message(numbered), "finish_reason": null })),
            with(&wrap("chat.completion.chunk", json!({ "delta": {}, "finish_reason": reason })), usage.clone()),
        ];
        (with(&wrap("chat.completion", json!({ "message": message(calls), "finish_reason": reason })), usage), events)
    }

    fn messages(&self) -> (Value, Vec<Value>) {
        // Each block, what it is when it starts, and the delta that fills it.
        let text = self.text().map(|text| {
            [
                json!({ "type": "text", "text": text }),
                json!({ "text": "" }),
                json!({ "type": "text_delta", "text": text }),
            ]
        });
        let call = |call: &ToolCall| {
            let input = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!({ "input": call.arguments }));
            let delta = json!({ "type": "input_json_delta", "partial_json": Value::to_string(&input) });
            [
                json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": input }),
                json!({ "input": {} }),
                delta,
            ]
        };
        let blocks: Vec<_> = text.into_iter().chain(self.reply.tool_calls.iter().map(call)).collect();
        let usage = json!({ "input_tokens": 0, "output_tokens": 0 });
        let empty = json!({
            "id": format!("msg_{}", self.stem), "type": "message", "role": "assistant", "model": self.model,
            "content": [], "stop_reason": null, "stop_sequence": null, "usage": usage,
        });
        let reason = if self.reply.tool_calls.is_empty() { "end_turn" } else { "tool_use" };
        let mut events = vec![json!({ "type": "message_start", "message": empty })];
        for (index, [block, emptied, delta]) in blocks.iter().enumerate() {
            events.extend([
                json!({ "type": "content_block_start", "index": index, "content_block": with(block, emptied.clone()) }),
                json!({ "type": "content_block_delta", "index": index, "delta": delta }),
                json!({ "type": "content_block_stop", "index": index }),
            ]);
        }
        events.extend([
            json!({ "type": "message_delta", "delta": { "stop_reason": reason, "stop_sequence": null }, "usage": usage }),
            json!({ "type": "message_stop" }),
        ]);
        let content: Vec<_> = blocks.iter().map(|[block, ..]| block).collect();
        (with(&empty, json!({ "content": content, "stop_reason": reason })), events)
    }

    fn responses(&self) -> (Value, Vec<Value>) {
        // Each item, what it is when it starts, and the events that fill it.
        let text = self.text().map(|text| {
            let part = |text: &str| json!({ "type": "output_text", "text": text, "annotations": [] });
            let item = json!({ "type": "message", "id": format!("msg_{}", self.stem), "role": "assistant", "content": [part(text)] });
            let filling = [
                json!({ "type": "response.content_part.added", "part": part("") }),
                json!({ "type": "response.output_text.delta", "delta": text, "logprobs": [] }),
                json!({ "type": "response.output_text.done", "text": text, "logprobs": [] }),
                json!({ "type": "response.content_part.done", "part": part(text) }),
            ];
            (item, json!({ "content": [] }), filling.map(|event| with(&event, json!({ "content_index": 0 }))).to_vec())
        });
        let call = |call: &ToolCall| {
            let is_free_form = self.tools.iter().any(|tool| tool["type"] == "custom" && tool["name"] == *call.name);
            let (kind, field, prefix) =
                if is_free_form { ("custom_tool_call", "input", "ctc") } else { ("function_call", "arguments", "fc") };
            let id = format!("{prefix}_{}", call.id.trim_start_matches("call_"));
            let item = json!({ "type": kind, "id": id, "call_id": call.id, "name": call.name, field: call.arguments });
            let filling = vec![
                json!({ "type": format!("response.{kind}_{field}.delta"), "delta": call.arguments }),
                json!({ "type": format!("response.{kind}_{field}.done"), "name": call.name, field: call.arguments }),
            ];
            (item, json!({ field: "" }), filling)
        };
        let empty = json!({
            "id": format!("resp_{}", self.stem), "object": "response", "created_at": 0, "model": self.model,
            "status": "in_progress", "output": [], "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
        });
        let (mut events, mut output) = (vec![json!({ "type": "response.created", "response": empty })], Vec::new());
        for (item, emptied, filling) in text.into_iter().chain(self.reply.tool_calls.iter().map(call)) {
            let place = json!({ "output_index": output.len(), "item_id": item["id"] });
            let started = with(&with(&item, emptied), json!({ "status": "in_progress" }));
            let done = output.push_mut(with(&item, json!({ "status": "completed" })));
            let added = json!({ "type": "response.output_item.added", "item": started });
            let all = [added]
                .into_iter()
                .chain(filling)
                .chain([json!({ "type": "response.output_item.done", "item": done })]);
            events.extend(all.map(|event| with(&place, event)));
        }
        let usage = json!({
            "input_tokens": 0, "input_tokens_details": { "cached_tokens": 0 },
            "output_tokens": 0, "output_tokens_details": { "reasoning_tokens": 0 }, "total_tokens": 0,
        });
        let whole = with(&empty, json!({ "status": "completed", "output": output, "usage": usage }));
        events.push(json!({ "type": "response.completed", "response": whole }));
        (
            whole,
            events
                .iter()
                .enumerate()
                .map(|(number, event)| with(event, json!({ "sequence_number": number })))
                .collect(),
        )
    }
}
