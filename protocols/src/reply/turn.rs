//! A response as messages of the conversation: the model's own turn, and what came of it.

use coppice_trace::model::{Protocol, ToolCall};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::body::Body;
use super::read::read;
use crate::codec::codec;

#[derive(Clone, Serialize, Deserialize)]
pub struct ToolResult {
    pub call: ToolCall,
    pub text: String,
    pub is_error: bool,
}

/// A call's arguments, if they are a JSON object. Servers refuse a conversation with a function's call that has any other.
pub fn arguments_of(call: &ToolCall) -> Option<Value> {
    serde_json::from_str(&call.arguments).ok().filter(Value::is_object)
}

/// A response's body, streamed or not, as a later request has it. `is_stored` says whether the server keeps it.
pub fn turn_in(protocol: Protocol, is_stored: bool, response: &[u8]) -> Vec<Value> {
    let Body { values: mut events, is_stream, .. } = Body::tidied(protocol, response);
    let whole = events.pop_if(|_| !is_stream);
    codec(protocol).turn(whole, &events, is_stored)
}

/// The messages that give each call of a turn its result. None if one of them has none that can be written.
pub fn outcome_of(protocol: Protocol, turn: &[Value], results: &[ToolResult]) -> Option<Vec<Value>> {
    let (codec, mut unused, mut written) = (codec(protocol), Vec::from_iter(results), Vec::new());
    for caller in turn {
        for call in codec.message(caller).calls() {
            let result = unused.remove(unused.iter().position(|result| result.call.id == call.id)?);
            written.push(codec.tool_result(result, caller).filter(|_| !call.id.is_empty())?);
        }
    }
    (!written.is_empty()).then(|| codec.messages_with(written))
}

/// A response that the agent never saw, as it goes back to the model.
pub struct Withheld {
    /// Empty if no server would take it back.
    pub turn: Vec<Value>,
    /// What came of it.
    pub outcome: Vec<Value>,
    /// What the request that has these needs beside them.
    pub fields: Map<String, Value>,
}

impl Withheld {
    /// `remark` is for a response that called no tool.
    pub fn new(protocol: Protocol, is_stored: bool, response: &[u8], results: &[ToolResult], remark: &str) -> Self {
        let (codec, turn) = (codec(protocol), turn_in(protocol, is_stored, response));
        if results.is_empty() {
            return Self { turn, outcome: vec![codec.user_message(remark)], fields: Map::new() };
        }
        // Servers refuse a conversation with a call whose arguments don't parse.
        let are_sound = read(protocol, response).into_calls().all(|call| call.fault.is_none());
        if let Some(outcome) = outcome_of(protocol, &turn, results).filter(|_| are_sound) {
            return Self { turn, outcome, fields: codec.fields_after(&Body::parse(response).values) };
        }
        // A call can't stand without its result.
        let told = results
            .iter()
            .map(|ToolResult { call, text, .. }| format!("You called {} with {}. {text}\n", call.name, call.arguments));
        Self { turn: Vec::new(), outcome: vec![codec.user_message(&told.collect::<String>())], fields: Map::new() }
    }
}
