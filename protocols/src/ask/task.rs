//! The [`Asker`] of a typed task. The task's agent runs in its branch on Python's standard library alone, so it asks its
//! gateway what to do next, and hands the state back each time. That state is then in its memory, and so in each step.

use coppice_trace::model::{Protocol, ToolCall};
use serde::{Deserialize, Serialize};

use super::{Answer, Asker, GO_ON, Item, MAX_CUTS, Next, Prompt, Request};
use crate::codec::codec;
use crate::reply::ToolResult;
use crate::upstream::Upstreams;

/// Where the gateway takes these requests.
pub const PATH: &str = "/coppice/task";

#[derive(Serialize, Deserialize)]
pub struct State {
    asker: Asker,
    prompt: Prompt,
}

/// What the agent has to tell.
#[derive(Deserialize)]
#[serde(tag = "news", rename_all = "snake_case")]
enum News {
    Start {
        model: String,
        protocol: Option<Protocol>,
        retries: u32,
        prompt: Prompt,
    },
    Said {
        state: State,
        text: String,
    },
    /// One for each call of the model's last turn.
    Results {
        state: State,
        results: Vec<String>,
    },
    Answer {
        state: State,
        answer: Answer,
    },
    NoAnswer {
        state: State,
        cause: String,
    },
}

/// What the agent is to do.
#[derive(Serialize)]
#[serde(tag = "do", rename_all = "snake_case")]
enum Instruction {
    Send {
        state: State,
        after_seconds: f64,
        path: String,
        headers: &'static [(&'static str, &'static str)],
        body: String,
    },
    /// Run these calls. With none, the model has ended its turn.
    Call {
        state: State,
        calls: Vec<ToolCall>,
    },
    Fail {
        message: String,
    },
}

impl State {
    fn send(self, after_seconds: f64) -> Instruction {
        let Request { endpoint, body } = self.asker.request(&self.prompt);
        let (path, headers) = (endpoint.target(), codec(endpoint.protocol).headers());
        Instruction::Send { state: self, after_seconds, path, headers, body }
    }

    fn take(mut self, answer: Result<Answer, String>) -> Instruction {
        let turn = match self.asker.take("the model's server", answer).0 {
            Next::Done(turn) => turn,
            Next::Again { pause, .. } => return self.send(pause.as_secs_f64()),
            Next::Failed(failure) => return Instruction::Fail { message: failure.message },
        };
        let (history, calls, is_cut_off) = (&mut self.prompt.history, turn.reply.tool_calls.clone(), turn.is_cut_off);
        history.push(Item::Model(turn, Vec::new()));
        let turns =
            history.iter().rev().filter_map(|item| if let Item::Model(turn, _) = item { Some(turn) } else { None });
        if turns.take_while(|turn| turn.is_cut_off).count() > MAX_CUTS {
            let message = format!("{} replies in a row were cut off at the limit of their length", MAX_CUTS + 1);
            return Instruction::Fail { message };
        }
        history.extend(is_cut_off.then(|| Item::User(GO_ON.to_owned())));
        if is_cut_off { self.send(0.0) } else { Instruction::Call { state: self, calls } }
    }
}

/// Reads what a task's agent tells, and gives what it is to do next. Both are JSON.
pub fn advance(news: &[u8], upstreams: &Upstreams) -> serde_json::Result<String> {
    serde_json::to_string(&match serde_json::from_slice(news)? {
        News::Start { model, protocol, retries, prompt } => {
            State { asker: Asker::new(model, (protocol, upstreams), Default::default(), retries), prompt }.send(0.0)
        }
        News::Said { mut state, text } => {
            state.prompt.history.push(Item::User(text));
            state.send(0.0)
        }
        News::Results { mut state, results: texts } => {
            if let Some(Item::Model(turn, results)) = state.prompt.history.last_mut() {
                let calls = turn.reply.tool_calls.iter().cloned().zip(texts);
                *results = calls.map(|(call, text)| ToolResult { call, text, is_error: false }).collect();
            }
            state.send(0.0)
        }
        News::Answer { state, answer } => state.take(Ok(answer)),
        News::NoAnswer { state, cause } => state.take(Err(cause)),
    })
}
