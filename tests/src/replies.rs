//! A scripted model's replies in each protocol. Each prompt is 100 tokens, 60 of them cached, and each reply 7.

use serde_json::{Value, json};

use crate::{Asked, Line, judge};

/// What a model thinks, where its request lets it.
pub const THOUGHT: &str = "Let me see.";

/// A tool call's id, tool and arguments. The arguments of a free-form tool are a string.
pub type Call = Option<(String, &'static str, Value)>;

/// How a reply ends.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Finished,
    CutOff,
    Refused,
}

struct Reply<'a> {
    asked: &'a Asked,
    text: &'a str,
    call: Call,
    end: End,
}

impl Line {
    /// Has the agent run a command, or with none finish.
    pub fn answer(&mut self, asked: &Asked, command: Option<&str>) {
        let id = format!("call_{}_{}", asked.turn(), asked.number);
        let offers = |tool: &str| asked.body.contains(&format!(r#""name":"{tool}""#));
        let call = command.map(|command| match json!({ "cmd": command, "login": false }) {
            arguments if offers("exec") => {
                (id, "exec", format!("text((await tools.exec_command({arguments})).output)").into())
            }
            arguments if offers("exec_command") => (id, "exec_command", arguments),
            _ => {
                let tool = ["Bash", "run_shell_command"].into_iter().find(|tool| offers(tool));
                (id, tool.unwrap_or("bash"), json!({ "command": command }))
            }
        });
        self.reply(asked, "thinking", call, End::Finished);
    }

    pub fn reply(&mut self, asked: &Asked, text: &str, call: Call, end: End) {
        let (reply, path) = (Reply { asked, text, call, end }, asked.path.split('?').next().unwrap());
        let (whole, events) = match path.rsplit('/').next().unwrap() {
            "completions" => reply.chat(),
            "messages" => reply.messages(),
            "responses" => reply.responses(),
            _ => reply.gemini(),
        };
        if path.ends_with("responses") {
            judge::ask(&json!({ "server": asked.server, "path": asked.path, "body": asked.body, "answered": whole }));
        }
        if asked.json()["stream"] != true && !asked.path.contains("alt=sse") {
            let body = if path.ends_with(":streamGenerateContent") { events.into() } else { whole };
            return self.respond(200, "content-type: application/json\r\n", &body.to_string());
        }
        self.begin_stream();
        for event in events {
            let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
            self.chunk(&format!("{name}data: {}\n\n", event.as_str().map_or_else(|| event.to_string(), str::to_owned)));
        }
        self.chunk("");
    }
}

fn halves(value: &Value) -> [String; 2] {
    let text = value.to_string();
    <[_; 2]>::from(text.split_at(2)).map(str::to_owned)
}

impl Reply<'_> {
    /// The protocol's words for an end: with a call, without one, cut off, and refused.
    fn reason(&self, [called, finished, cut_off, refused]: [&'static str; 4]) -> &'static str {
        match self.end {
            End::Finished if self.call.is_some() => called,
            End::Finished => finished,
            End::CutOff => cut_off,
            End::Refused => refused,
        }
    }

    fn chat(&self) -> (Value, Vec<Value>) {
        let usage = json!({ "prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107, "prompt_tokens_details": { "cached_tokens": 60 } });
        let (mut message, mut deltas) = (json!({ "role": "assistant", "content": self.text }), Vec::new());
        deltas.push(message.clone());
        if let Some((id, name, arguments)) = &self.call {
            let mut call = json!({ "id": id, "type": "function", "function": { "name": name, "arguments": "" } });
            if self.asked.json()["model"].as_str().is_some_and(|model| model.starts_with("gemini")) {
                call["extra_content"] = json!({ "google": { "thought_signature": self.asked.seal } });
            }
            message["tool_calls"] = json!([call]);
            message["tool_calls"][0]["function"]["arguments"] = arguments.to_string().into();
            call["index"] = 0.into();
            deltas.push(json!({ "tool_calls": [call] }));
            let piece = |half| json!({ "tool_calls": [{ "index": 0, "function": { "arguments": half } }] });
            deltas.extend(halves(arguments).map(piece));
        }
        let reason = self.reason(["tool_calls", "stop", "length", "content_filter"]);
        let wrap = |object, choices, usage: &Value| json!({ "id": "r", "object": object, "created": 0, "model": "m", "choices": choices, "usage": usage });
        let chunk = |choices, usage| wrap("chat.completion.chunk", choices, usage);
        let mut events: Vec<_> =
            deltas.iter().map(|delta| chunk(json!([{ "index": 0, "delta": delta }]), &Value::Null)).collect();
        events.extend([
            chunk(json!([{ "index": 0, "delta": {}, "finish_reason": reason }]), &Value::Null),
            chunk(json!([]), &usage),
            json!("[DONE]"),
        ]);
        (wrap("chat.completion", json!([{ "index": 0, "message": message, "finish_reason": reason }]), &usage), events)
    }

    fn messages(&self) -> (Value, Vec<Value>) {
        let Self { asked, text, .. } = self;
        // Each block, what it is when it starts, and the deltas that fill it.
        let mut blocks = Vec::new();
        if ["enabled", "adaptive"].iter().any(|kind| asked.json()["thinking"]["type"] == *kind) {
            blocks.push((
                json!({ "type": "thinking", "thinking": THOUGHT, "signature": asked.seal }),
                json!({ "type": "thinking", "thinking": "", "signature": "" }),
                vec![
                    json!({ "type": "thinking_delta", "thinking": THOUGHT, "estimated_tokens": 50 }),
                    json!({ "type": "signature_delta", "signature": asked.seal }),
                ],
            ));
        }
        let delta = json!({ "type": "text_delta", "text": text });
        blocks.push((json!({ "type": "text", "text": text }), json!({ "type": "text", "text": "" }), vec![delta]));
        if let Some((id, name, input)) = &self.call {
            let block = |input| json!({ "type": "tool_use", "id": id, "name": name, "input": input });
            let deltas = halves(input).map(|half| json!({ "type": "input_json_delta", "partial_json": half }));
            blocks.push((block(input), block(&json!({})), deltas.into()));
        }
        let usage = json!({ "input_tokens": 10, "cache_creation_input_tokens": 30, "cache_read_input_tokens": 60, "output_tokens": 1 });
        // Claude Code joins replies that have the same id.
        let mut whole = json!({ "id": format!("r{}", asked.turn()), "type": "message", "role": "assistant", "model": asked.json()["model"], "content": [], "usage": usage });
        let mut events = vec![json!({ "type": "message_start", "message": whole })];
        for (index, (_, start, deltas)) in blocks.iter().enumerate() {
            events.push(json!({ "type": "content_block_start", "index": index, "content_block": start }));
            events
                .extend(deltas.iter().map(|it| json!({ "type": "content_block_delta", "index": index, "delta": it })));
            events.push(json!({ "type": "content_block_stop", "index": index }));
        }
        let reason = self.reason(["tool_use", "end_turn", "max_tokens", "refusal"]);
        events.extend([
            json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": { "output_tokens": 7 } }),
            json!({ "type": "message_stop" }),
        ]);
        (whole["content"], whole["stop_reason"], whole["usage"]["output_tokens"]) =
            (blocks.into_iter().map(|(block, ..)| block).collect(), reason.into(), 7.into());
        (whole, events)
    }

    fn responses(&self) -> (Value, Vec<Value>) {
        let (asked, id) = (self.asked, |prefix| format!("{prefix}_{}", self.asked.number));
        let mut items = Vec::new();
        if asked.body.contains("reasoning.encrypted_content") {
            items.push(json!({ "type": "reasoning", "id": id("rs"), "summary": [], "encrypted_content": asked.seal }));
        }
        let content = json!([{ "type": "output_text", "text": self.text, "annotations": [] }]);
        items.push(match &self.call {
            None => json!({ "type": "message", "id": id("msg"), "role": "assistant", "status": "completed", "content": content }),
            Some((call, name, Value::String(input))) => {
                json!({ "type": "custom_tool_call", "id": id("ctc"), "call_id": call, "name": name, "input": input })
            }
            Some((call, name, arguments)) => {
                json!({ "type": "function_call", "id": id("fc"), "call_id": call, "name": name, "arguments": arguments.to_string() })
            }
        });
        let usage = json!({ "input_tokens": 100, "output_tokens": 7, "total_tokens": 107, "input_tokens_details": { "cached_tokens": 60 } });
        let status = self.reason(["completed", "completed", "incomplete", "incomplete"]);
        let mut whole =
            json!({ "id": id("resp"), "object": "response", "status": status, "output": items, "usage": usage });
        if self.end != End::Finished {
            whole["incomplete_details"] =
                json!({ "reason": self.reason(["", "", "max_output_tokens", "content_filter"]) });
        }
        let done = |(index, item)| json!({ "type": "response.output_item.done", "output_index": index, "item": item });
        let mut events = vec![json!({ "type": "response.created", "response": { "id": id("resp"), "output": [] } })];
        events.extend(items.iter().enumerate().map(done));
        events.push(json!({ "type": format!("response.{status}"), "response": whole }));
        (whole, events)
    }

    fn gemini(&self) -> (Value, Vec<Value>) {
        let mut parts = vec![json!({ "text": THOUGHT, "thought": true }), json!({ "text": self.text })];
        parts.extend(self.call.iter().map(|(_, name, args)| json!({ "functionCall": { "name": name, "args": args } })));
        parts.last_mut().unwrap()["thoughtSignature"] = self.asked.seal.clone().into();
        let usage = json!({ "promptTokenCount": 100, "cachedContentTokenCount": 60, "candidatesTokenCount": 4, "thoughtsTokenCount": 3, "totalTokenCount": 107 });
        let chunk =
            |parts: &[Value]| json!({ "candidates": [{ "content": { "role": "model", "parts": parts }, "index": 0 }] });
        let ending = |parts| {
            let mut last = chunk(parts);
            last["candidates"][0]["finishReason"] = self.reason(["STOP", "STOP", "MAX_TOKENS", "SAFETY"]).into();
            last["usageMetadata"] = usage.clone();
            last
        };
        let (first, last) = parts.split_at(parts.len() - 1);
        (ending(&parts), first.chunks(1).map(chunk).chain([ending(last)]).collect())
    }
}
