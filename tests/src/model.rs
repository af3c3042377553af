//! A scripted model server on loopback. It shares no code with the gateway, which it is there to check.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::{Finished, Rig, await_that};

pub const KEY: &str = "sk-test-7f3a9c51d2e8";

#[derive(Clone)]
pub struct Asked {
    pub method: String,
    pub path: String,
    pub headers: HashMap<String, String>,
    pub body: String,
    /// How many requests came before it.
    pub number: usize,
}

/// The way back to whoever asked.
pub struct Line(pub TcpStream);

pub struct Model {
    pub url: String,
    requests: Arc<Mutex<Vec<Asked>>>,
}

impl Asked {
    fn read(reader: &mut impl BufRead) -> Option<Self> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            reader.read_until(b'\n', &mut head).ok().filter(|count| *count > 0)?;
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(&head).unwrap();
        let text = |header: &httparse::Header| {
            (header.name.to_lowercase(), String::from_utf8_lossy(header.value).into_owned())
        };
        let (headers, mut body): (HashMap<_, _>, _) = (parsed.headers.iter().map(text).collect(), String::new());
        reader
            .take(headers.get("content-length").map_or(0, |length| length.parse().unwrap()))
            .read_to_string(&mut body)
            .ok()?;
        Some(Self { method: parsed.method?.to_owned(), path: parsed.path?.to_owned(), headers, body, number: 0 })
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub fn messages(&self) -> Vec<Value> {
        let request = self.json();
        request.get("messages").unwrap_or(&request["input"]).as_array().unwrap().clone()
    }

    /// How many tool results it has.
    pub fn turn(&self) -> usize {
        let is_result = |message: &&Value| {
            message["role"] == "tool"
                || message["type"] == "function_call_output"
                || message["content"][0]["type"] == "tool_result"
        };
        self.messages().iter().filter(is_result).count()
    }
}

impl Line {
    pub fn send(&mut self, text: &str) {
        let _ = self.0.write_all(text.as_bytes());
    }

    pub fn respond(&mut self, status: u16, headers: &str, body: &str) {
        self.send(&format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n{body}", body.len()));
    }

    pub fn begin_stream(&mut self) {
        self.send("HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n");
    }

    /// An empty one ends the stream.
    pub fn chunk(&mut self, text: &str) {
        self.send(&format!("{:x}\r\n{text}\r\n", text.len()));
    }

    pub fn cut(&mut self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }

    /// Has the agent run a command, or with none finish. Each prompt is 100 tokens, 60 of them cached, and each reply 7.
    pub fn answer(&mut self, asked: &Asked, command: Option<&str>) {
        let id = format!("call_{}_{}", asked.turn(), asked.number);
        let call = command.map(|command| match asked.body.contains("\"exec_command\"") {
            true => (id, "exec_command", json!({ "cmd": command, "login": false })),
            false if asked.body.contains(r#""name":"Bash""#) => (id, "Bash", json!({ "command": command })),
            false => (id, "bash", json!({ "command": command })),
        });
        self.reply(asked, "thinking", call);
    }

    pub(crate) fn reply(&mut self, asked: &Asked, text: &str, call: Call) {
        let (whole, events) = match asked.path.split('?').next().unwrap().rsplit('/').next().unwrap() {
            "completions" => chat(text, call),
            "messages" => messages(asked.turn(), text, call),
            _ => responses(call),
        };
        if asked.json()["stream"] != true {
            return self.respond(200, "content-type: application/json\r\n", &whole.to_string());
        }
        self.begin_stream();
        for event in events {
            let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
            self.chunk(&format!("{name}data: {}\n\n", event.as_str().map_or_else(|| event.to_string(), str::to_owned)));
        }
        self.chunk("");
    }
}

type Call = Option<(String, &'static str, Value)>;

fn halves(value: &Value) -> [String; 2] {
    let text = value.to_string();
    <[_; 2]>::from(text.split_at(5)).map(str::to_owned)
}

fn chat(text: &str, call: Call) -> (Value, Vec<Value>) {
    let usage = json!({ "prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107, "prompt_tokens_details": { "cached_tokens": 60 } });
    let (mut message, mut deltas) = (json!({ "role": "assistant", "content": text }), Vec::new());
    deltas.push(message.clone());
    if let Some((id, name, arguments)) = &call {
        message["tool_calls"] =
            json!([{ "id": id, "type": "function", "function": { "name": name, "arguments": arguments.to_string() } }]);
        deltas.push(json!({ "tool_calls": [{ "index": 0, "id": id, "type": "function", "function": { "name": name, "arguments": "" } }] }));
        deltas.extend(
            halves(arguments).map(|half| json!({ "tool_calls": [{ "index": 0, "function": { "arguments": half } }] })),
        );
    }
    let reason = if call.is_some() { "tool_calls" } else { "stop" };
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

/// Claude Code joins replies that have the same id.
fn messages(id: usize, text: &str, call: Call) -> (Value, Vec<Value>) {
    let usage = json!({ "input_tokens": 10, "cache_creation_input_tokens": 30, "cache_read_input_tokens": 60, "output_tokens": 1 });
    let mut whole = json!({ "id": format!("r{id}"), "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage });
    let mut events = vec![
        json!({ "type": "message_start", "message": whole }),
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
        json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": text } }),
        json!({ "type": "content_block_stop", "index": 0 }),
    ];
    let mut content = vec![json!({ "type": "text", "text": text })];
    if let Some((id, name, input)) = &call {
        content.push(json!({ "type": "tool_use", "id": id, "name": name, "input": input }));
        events.push(json!({ "type": "content_block_start", "index": 1, "content_block": { "type": "tool_use", "id": id, "name": name, "input": {} } }));
        let delta = |half| json!({ "type": "content_block_delta", "index": 1, "delta": { "type": "input_json_delta", "partial_json": half } });
        events
            .extend(halves(input).map(delta).into_iter().chain([json!({ "type": "content_block_stop", "index": 1 })]));
    }
    let reason = if call.is_some() { "tool_use" } else { "end_turn" };
    events
        .push(json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": { "output_tokens": 7 } }));
    events.push(json!({ "type": "message_stop" }));
    (whole["content"], whole["stop_reason"], whole["usage"]["output_tokens"]) =
        (content.into(), reason.into(), 7.into());
    (whole, events)
}

fn responses(call: Call) -> (Value, Vec<Value>) {
    let item = call.map_or_else(
        || json!({ "type": "message", "id": "m", "role": "assistant", "content": [{ "type": "output_text", "text": "thinking" }] }),
        |(id, name, arguments)| json!({ "type": "function_call", "call_id": id, "name": name, "arguments": arguments.to_string() }),
    );
    let usage = json!({ "input_tokens": 100, "output_tokens": 7, "total_tokens": 107, "input_tokens_details": { "cached_tokens": 60 } });
    let whole = json!({ "id": "r", "object": "response", "status": "completed", "output": [item], "usage": usage });
    let events = vec![
        json!({ "type": "response.created", "response": { "id": "r", "output": [] } }),
        json!({ "type": "response.output_item.done", "output_index": 0, "item": item }),
        json!({ "type": "response.completed", "response": whole }),
    ];
    (whole, events)
}

impl Model {
    pub fn start(handle: impl Fn(&Asked, &mut Line) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let model = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let shared = Arc::new((handle, model.requests.clone()));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                stream.set_nodelay(true).unwrap();
                let (shared, mut reader, mut line) =
                    (shared.clone(), BufReader::new(stream.try_clone().unwrap()), Line(stream));
                std::thread::spawn(move || {
                    while let Some(asked) = Asked::read(&mut reader) {
                        let mut requests = shared.1.lock().unwrap();
                        let asked = Asked { number: requests.len(), ..asked };
                        requests.push(asked.clone());
                        drop(requests);
                        shared.0(&asked, &mut line);
                    }
                });
            }
        });
        model
    }

    /// Asks for these commands in turn. Once a request has the word `HINT`, `wrong` in a command becomes `right`.
    pub fn with_commands(commands: &[&str]) -> Self {
        let commands: Vec<_> = commands.iter().map(|command| command.to_string()).collect();
        Self::start(move |asked, line| {
            if asked.method != "POST" {
                return line.respond(404, "", "{}");
            }
            let word = if asked.body.contains("HINT") { "right" } else { "wrong" };
            line.answer(asked, commands.get(asked.turn()).map(|command| command.replace("wrong", word)).as_deref());
        })
    }

    pub fn requests(&self) -> Vec<Asked> {
        self.requests.lock().unwrap().clone()
    }

    /// The model requests that come during some work.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> Vec<Asked> {
        let before = self.requests.lock().unwrap().len();
        work();
        self.requests().split_off(before).into_iter().filter(|asked| asked.method == "POST").collect()
    }

    #[track_caller]
    pub fn await_requests(&self, count: usize) {
        await_that(&format!("{count} requests have come"), || self.requests.lock().unwrap().len() >= count);
    }
}

impl Rig {
    /// Runs `coppice run` with the words of `line`, which may use `programs/agent.py`.
    #[track_caller]
    pub fn try_record(&self, model: &Model, line: &str) -> Finished {
        self.add_program("agent.py");
        self.try_run(&format!("run --upstream {} {line}", model.url))
    }

    /// Records `programs/agent.py` as `main`.
    #[track_caller]
    pub fn record(&self, model: &Model) -> String {
        self.try_record(model, "main -- python3 agent.py").ok()
    }

    /// Records Python code as `main`, which may be indented and has all that `programs/agent.py` imports and defines.
    #[track_caller]
    pub fn record_python(&self, model: &Model, options: &str, code: &str) -> Finished {
        self.write("main.py", format!("from agent import *\n{}", crate::survival::dedent(code)));
        self.try_record(model, &format!("main {options} -- python3 -B main.py"))
    }

    /// Forks with the words of `line`, whose second is the name, and gives how its agent ends.
    #[track_caller]
    pub fn fork_and_wait(&self, line: &str) -> Finished {
        self.run(&format!("fork {line}"));
        self.try_run(&format!("wait {}", line.split(' ').nth(1).unwrap()))
    }

    /// The events of one type in a history, oldest first.
    #[track_caller]
    pub fn events(&self, rev: &str, kind: &str) -> Vec<Value> {
        let all =
            self.json(&format!("log {rev}")).into_iter().flat_map(|step| step["events"].as_array().unwrap().clone());
        all.filter(|event| event["type"] == kind).collect()
    }
}
