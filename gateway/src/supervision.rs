//! Keeps a response from the agent until its tool calls are decided, and tells the model what was refused or undone.

use std::sync::Arc;

use anyhow::Result;
use coppice_protocols::layout::Layout;
use coppice_protocols::reply::{self, Call, ToolResult};
use coppice_trace::effect::{Effect, Verdict};
use coppice_trace::model::{ModelResponse, Order, ToolCall};
use coppice_trace::{Decision, Event, Objects};

use crate::answer::Answer;
use crate::gateway::Gateway;
use crate::http::Refusal;
use crate::record::Entry;
use crate::screen::{Clearance, WILL_RECUR};
use crate::snapshot::State;

const BYSTANDER: &str =
    "This call was not run, since another call of the same turn was intercepted. Repeat it if you still need it.";

/// A whole response that the agent hasn't seen.
pub struct Held {
    pub(crate) answer: Arc<Answer>,
    pub(crate) calls: Vec<Call>,
}

impl Held {
    pub fn effects(&self) -> impl Iterator<Item = Effect> {
        self.calls.iter().map(|call| call.effect.clone())
    }

    /// The namespace of each call's tool, if it is in one.
    pub fn namespaces(&self) -> impl Iterator<Item = Option<String>> {
        self.calls.iter().map(|call| call.namespace.clone())
    }
}

fn result_of(call: ToolCall, verdict: &Verdict) -> ToolResult {
    let (text, is_error) = match verdict {
        Verdict::Refuse { reason } => (format!("This call was refused, and did not run: {reason}"), true),
        Verdict::Answer { answer } => (answer.output.clone(), answer.status.is_some_and(|status| status != 0)),
        _ => (BYSTANDER.to_owned(), true),
    };
    ToolResult { call, text, is_error }
}

impl Gateway {
    /// The responses whose calls await a decision. Each must be [settled](Gateway::settle).
    pub fn take_held(&mut self) -> Vec<Held> {
        std::mem::take(&mut self.held)
    }

    /// Delivers the response if all of its calls are allowed. Otherwise the model is asked again, after a step.
    pub fn settle(&mut self, held: &Held, decisions: Vec<Decision>) {
        let mut exchanges = self.connections.iter_mut().filter_map(|connection| connection.exchange.as_mut());
        let found =
            exchanges.find(|each| each.asking.as_ref().is_some_and(|asking| Arc::ptr_eq(&asking.answer, &held.answer)));
        let Some(exchange) = found else { return };
        let events: Vec<_> =
            decisions.iter().zip(held.effects()).filter_map(|(decision, effect)| decision.event(effect)).collect();
        let request = exchange.request.clone();
        let Some((endpoint, call)) = request.endpoint.as_ref().zip(exchange.call).filter(|_| !events.is_empty()) else {
            let marks =
                Clearance::Given(decisions.iter().map(|decision| decision.mark().unwrap_or_default()).collect());
            return exchange.asking.iter_mut().for_each(|asking| asking.clearance = marks.clone());
        };
        if exchange.delivered.is_some() {
            let reason = "a call in it wasn't allowed, and the agent had its start before there was a gate";
            let withheld = exchange.refuse_response(&Refusal(WILL_RECUR, reason.to_owned()), &mut self.warnings);
            return withheld.into_iter().chain(events.into_iter().map(Entry::Event)).for_each(|entry| self.note(entry));
        }
        let results: Vec<_> = held
            .calls
            .iter()
            .map(|call| call.call.clone())
            .zip(&decisions)
            .map(|(call, decision)| result_of(call, &decision.verdict))
            .collect();
        self.steering.rebut(&Layout::of(endpoint, &request.body), call, &held.answer.progress().body, &results, "");
        if events.iter().any(|event| matches!(event, Event::Refused { .. })) {
            self.steering.allowance.note_refusal(call);
        }
        let withheld = exchange.clone().into_entry(true);
        (exchange.asking, exchange.awaits_step, exchange.is_asked_again, exchange.is_restored) =
            (None, true, true, false);
        [withheld].into_iter().chain(events.into_iter().map(Entry::Event)).for_each(|entry| self.note(entry));
    }

    /// The state of an earlier step, with all that the run has been told and has spent since. `undone` are the events
    /// after that step. With a reason, the model learns what became of its turn.
    pub fn rewind(
        &mut self,
        mut earlier: State,
        undone: &[Event],
        reason: Option<&str>,
        objects: &impl Objects,
    ) -> Result<State> {
        self.steering.allowance.set_running(false);
        let before = std::mem::replace(&mut earlier.steering, self.steering.clone()).stored;
        let Some(reason) = reason else {
            // The model isn't told, so the agent will ask again for turns that the server's conversations have.
            if earlier.steering.stored != before {
                earlier.steering.stored = before;
                earlier.steering.stored.begin_fork();
            }
            return Ok(earlier);
        };
        let remark = format!("The last step was refused, and all of its changes were undone: {reason}");
        let mut told = None;
        for event in undone {
            let Event::ModelResponse(ModelResponse { call, response, withheld: false, .. }) = event else { continue };
            let open = earlier.open.iter().find(|open| open.call == Some(*call) && open.begun.is_none());
            let Some((body, protocol)) = open.and_then(|open| Some((open.body, open.protocol?))) else { continue };
            if response.status.is_some_and(|status| status < 300) {
                let response = response.body.read(objects)?;
                let calls = reply::read(protocol, &response).reply.tool_calls.into_iter();
                let results: Vec<_> =
                    calls.map(|call| ToolResult { call, text: remark.clone(), is_error: true }).collect();
                let (endpoint, body) = (protocol.into(), body.read(objects)?);
                earlier.steering.rebut(&Layout::of(&endpoint, &body), *call, &response, &results, &remark);
                told = Some(*call);
            }
        }
        if told.is_none() {
            earlier.steering.order(Order::Say { text: remark });
        }
        earlier.steering.allowance.note_refusal(told.unwrap_or(earlier.calls));
        Ok(earlier)
    }
}
