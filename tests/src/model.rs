//! A scripted model server on loopback, which rejects what a vendor's would. It shares no code with the gateway, which it
//! is there to check.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::{Finished, Rig, await_that, judge};

pub const KEY: &str = "sk-test-7f3a9c51d2e8";

#[derive(Clone)]
pub struct Asked {
    pub method: String,
    pub path: String,
    pub headers: HashMap<String, String>,
    pub body: String,
    /// How many requests came before it.
    pub number: usize,
    pub(crate) server: usize,
    /// The judge's signature for the thoughts of a reply, which binds them to this request.
    pub seal: String,
}

/// The way back to whoever asked.
pub struct Line(pub TcpStream);

/// A server. Dropping it fails the test if it has rejected a request that [`Model::take_rejections`] hasn't taken.
///
/// A panic in its handler only closes that connection, so assert on [`Model::requests`] instead.
pub struct Model {
    pub url: String,
    requests: Arc<Mutex<Vec<Asked>>>,
    rejections: Arc<Mutex<Vec<String>>>,
    is_strict: Arc<AtomicBool>,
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
        let (method, path) = (parsed.method?.to_owned(), parsed.path?.to_owned());
        Some(Self { method, path, headers, body, number: 0, server: 0, seal: String::new() })
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    pub fn messages(&self) -> Vec<Value> {
        let request = self.json();
        ["messages", "input", "contents"].iter().find_map(|name| request[name].as_array()).unwrap().clone()
    }

    /// How many tool results it has.
    pub fn turn(&self) -> usize {
        let is_result = |message: &&Value| {
            message["role"] == "tool"
                || message["type"].as_str().is_some_and(|kind| kind.ends_with("_call_output"))
                || message["parts"][0]["functionResponse"].is_object()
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

    /// Sends a chunk of a stream. An empty one ends the stream.
    pub fn chunk(&mut self, text: &str) {
        self.send(&format!("{:x}\r\n{text}\r\n", text.len()));
    }

    pub fn cut(&mut self) {
        let _ = self.0.shutdown(std::net::Shutdown::Both);
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        let rejections = self.take_rejections();
        assert!(rejections.is_empty() || std::thread::panicking(), "a vendor would have rejected: {rejections:#?}");
    }
}

impl Model {
    /// `handle` gets each request that a vendor would take.
    pub fn start(handle: impl Fn(&Asked, &mut Line) + Send + Sync + 'static) -> Self {
        static SERVERS: AtomicUsize = AtomicUsize::new(0);
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), SERVERS.fetch_add(1, Ordering::Relaxed));
        let url = format!("http://{}", listener.local_addr().unwrap());
        let is_strict = Arc::new(AtomicBool::new(true));
        let model = Self { url, requests: Arc::default(), rejections: Arc::default(), is_strict: is_strict.clone() };
        let (requests, rejections) = (model.requests.clone(), model.rejections.clone());
        let take = Arc::new(move |asked: Asked, line: &mut Line| {
            let Asked { path, headers, body, .. } = &asked;
            let verdict = match is_strict.load(Ordering::Relaxed) && asked.method == "POST" {
                true => judge::ask(&json!({ "server": server, "path": path, "headers": headers, "body": body })),
                false => Value::Null,
            };
            let (mut requests, seal) = (requests.lock().unwrap(), verdict["seal"].as_str().unwrap_or_default().into());
            let asked = Asked { number: requests.len(), server, seal, ..asked };
            requests.push(asked.clone());
            drop(requests);
            let Some(status) = verdict["status"].as_u64() else { return handle(&asked, line) };
            rejections.lock().unwrap().push(format!("{} for {} {:.3000}", verdict["body"], asked.path, asked.body));
            line.respond(status as u16, "content-type: application/json\r\n", &verdict["body"].to_string());
        });
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                stream.set_nodelay(true).unwrap();
                let (take, mut reader, mut line) =
                    (take.clone(), BufReader::new(stream.try_clone().unwrap()), Line(stream));
                std::thread::spawn(move || {
                    while let Some(asked) = Asked::read(&mut reader) {
                        take(asked, &mut line);
                    }
                });
            }
        });
        model
    }

    /// A server that rejects nothing, for requests that are malformed on purpose or aren't model requests.
    pub fn lax(handle: impl Fn(&Asked, &mut Line) + Send + Sync + 'static) -> Self {
        Self::start(handle).unjudged()
    }

    /// Takes any request. The trials need that, since they run apart from the checkout that has the judge.
    pub fn unjudged(self) -> Self {
        self.is_strict.store(false, Ordering::Relaxed);
        self
    }

    /// Removes the rejections so far, and gives each as the vendor's answer and the request.
    pub fn take_rejections(&self) -> Vec<String> {
        std::mem::take(&mut self.rejections.lock().unwrap())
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
