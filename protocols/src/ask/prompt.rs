//! A conversation in no protocol's words. An item's messages never change, so each request extends the one before it.

use coppice_trace::model::{Protocol, Reply, Usage};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::codec::codec;
use crate::reply::{ToolResult, arguments_of, outcome_of};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Prompt {
    pub system: String,
    pub tools: Vec<Tool>,
    pub history: Vec<Item>,
    /// Whether the reply is wanted as it is written.
    #[serde(default)]
    pub is_streamed: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Tool {
    pub name: String,
    pub description: String,
    /// JSON as its author wrote it, since a model fills in a schema's fields in their order.
    pub schema: String,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Item {
    User(String),
    /// With a result for each of its calls.
    Model(Turn, Vec<ToolResult>),
}

/// One reply of the model.
#[derive(Clone, Serialize, Deserialize)]
pub struct Turn {
    pub protocol: Protocol,
    pub reply: Reply,
    /// Its messages as the server wrote them, where those hold more, such as thoughts that must go back unchanged.
    pub native: Option<Vec<Value>>,
    pub usage: Option<Usage>,
    /// Whether it reached the limit of its length. Then it has no calls.
    pub is_cut_off: bool,
}

/// A reply in a form that every server takes back.
pub fn plain(protocol: Protocol, reply: &Reply, model: &str) -> Vec<Value> {
    let mut reply = reply.clone();
    if reply.tool_calls.is_empty() && reply.text.trim().is_empty() {
        reply.text = "(nothing)".to_owned();
    }
    for call in reply.tool_calls.iter_mut().filter(|call| arguments_of(call).is_none()) {
        call.arguments = "{}".to_owned();
    }
    codec(protocol).plain_turn(&reply, model)
}

impl Prompt {
    pub(super) fn messages(&self, protocol: Protocol, model: &str) -> Vec<Value> {
        let with_outcome = |turn: Vec<Value>, results: &[ToolResult]| {
            let outcome = outcome_of(protocol, &turn, results).unwrap_or_default();
            [turn, outcome].concat()
        };
        let messages = |(place, item): (usize, &Item)| match item {
            Item::User(text) => vec![codec(protocol).user_message(text)],
            Item::Model(turn, results) if turn.protocol == protocol => {
                with_outcome(turn.native.clone().unwrap_or_else(|| plain(protocol, &turn.reply, model)), results)
            }
            // Another protocol's ids may repeat, or have characters that this one refuses.
            Item::Model(turn, results) => {
                let (mut reply, mut results) = (turn.reply.clone(), results.clone());
                for (index, (call, result)) in reply.tool_calls.iter_mut().zip(&mut results).enumerate() {
                    call.id = format!("call_{place}_{index}");
                    result.call.id.clone_from(&call.id);
                }
                with_outcome(plain(protocol, &reply, model), &results)
            }
        };
        self.history.iter().enumerate().flat_map(messages).collect()
    }
}
