//! A history's model calls as one conversation would read, whichever protocol they were in.

use std::collections::BTreeMap;

use anyhow::Result;
use coppice_protocols::conversation::{Conversation, Message, Part};
use coppice_protocols::layout::Layout;
use coppice_protocols::{Endpoint, reply, sampled};
use coppice_trace::model::{self, ModelCall, ModelRequest, ModelResponse, Protocol};
use coppice_trace::{Commit, Event, Id, Objects};

use crate::record::MAX_THREADS;

#[derive(Clone, Copy)]
pub struct Detail {
    /// Leaves out the calls that this step or an earlier one has the response to.
    pub after_step: u64,
    pub with_tokens: bool,
}

struct Open<'a> {
    step: u64,
    request: &'a ModelRequest,
    /// Whether its messages are told already, with a response that didn't stand.
    was_answered: bool,
}

struct Reader<'a, O> {
    objects: &'a O,
    detail: Detail,
    /// The latest request of each conversation.
    threads: Vec<Conversation>,
    calls: Vec<ModelCall>,
}

/// `history` is oldest first. The calls are in the order of their responses.
pub fn transcript(history: &[Commit], detail: Detail, objects: &impl Objects) -> Result<Vec<ModelCall>> {
    let (mut reader, mut open) = (Reader { objects, detail, threads: Vec::new(), calls: Vec::new() }, BTreeMap::new());
    for Commit { step, events, .. } in history {
        for event in events {
            match event {
                Event::ModelRequest(request) => {
                    open.insert(request.call, Open { step: *step, request, was_answered: false });
                }
                Event::AgentStarted { .. } => {
                    reader.add_unanswered(std::mem::take(&mut open))?;
                    reader.threads.clear();
                }
                _ => {}
            }
            for inner in event.with_undone() {
                let Event::ModelResponse(response) = inner else { continue };
                let Some(asked) = open.remove(&response.call) else { continue };
                if *step > detail.after_step {
                    reader.add(&asked, Some((*step, response)))?;
                }
                if response.withheld || matches!(event, Event::Refused { .. }) {
                    open.insert(response.call, Open { step: *step, was_answered: true, ..asked });
                }
            }
        }
    }
    reader.add_unanswered(open).map(|()| reader.calls)
}

impl<O: Objects> Reader<'_, O> {
    fn add_unanswered(&mut self, open: BTreeMap<u64, Open>) -> Result<()> {
        let first = self.detail.after_step;
        open.values()
            .filter(|asked| !asked.was_answered && asked.step >= first)
            .try_for_each(|asked| self.add(asked, None))
    }

    fn add(&mut self, asked: &Open, answered: Option<(u64, &ModelResponse)>) -> Result<()> {
        let (protocol, response) = (asked.request.protocol, answered.map(|(_, response)| response));
        let sent = response.and_then(|response| response.sent).unwrap_or(asked.request.body).read(self.objects)?;
        let success = response.map(|answer| &answer.response).filter(|response| response.is_success());
        let body = success.map(|response| response.body.read(self.objects)).transpose()?;
        let sampled = body.as_deref().filter(|_| self.detail.with_tokens && protocol == Protocol::Chat).map(sampled);
        let lacks_prompt = sampled.as_ref().is_some_and(|sampled| sampled.prompt_ids.is_empty());
        let conversation = Conversation::of(&Layout::of(&Endpoint::of(asked.request, response), &sent));
        let mut call = ModelCall::unanswered(asked.step, protocol, conversation.model.clone(), Vec::new());
        call.has_tools = conversation.has_tools();
        call.opening = Some(Id::of(conversation.opening().as_bytes()));
        call.follows_a_turn = conversation.messages.iter().any(Message::is_the_models);
        call.messages = self.news_in(conversation);
        (call.answered_in, call.response, call.sampled) = (answered.map(|(step, _)| step), response.cloned(), sampled);
        call.tool_calls = body.map(|body| reply::read(protocol, &body).reply.tool_calls).unwrap_or_default();
        call.request = lacks_prompt.then(|| String::from_utf8_lossy(&sent).into_owned());
        self.calls.push(call);
        Ok(())
    }

    fn news_in(&mut self, new: Conversation) -> Vec<model::Message> {
        let after_last_turn = new.messages.iter().rposition(Message::is_the_models).map(|last| last + 1);
        let extended = self.threads.iter().rposition(|earlier| new.extends(earlier));
        let earlier = extended.or_else(|| self.threads.iter().rposition(|earlier| new.follows(earlier)));
        let known = match earlier.map(|place| self.threads.remove(place)) {
            Some(earlier) if extended.is_some() => Some(earlier.messages.len()),
            None if self.detail.after_step == 0 => None,
            _ => after_last_turn,
        };
        let system = (known.is_none() && !new.system.is_empty()).then(|| said("system", &new.system));
        let fresh =
            new.messages[known.unwrap_or(0)..].iter().skip_while(|each| known.is_some() && each.is_the_models());
        let news = system.into_iter().chain(fresh.flat_map(flattened)).collect();
        self.threads.push(new);
        self.threads.drain(..self.threads.len().saturating_sub(MAX_THREADS));
        news
    }
}

fn said(role: &str, text: &str) -> model::Message {
    let mut message = model::Message::default();
    (message.role, message.text) = (role.to_owned(), text.to_owned());
    message
}

fn flattened(message: &Message) -> Vec<model::Message> {
    let (mut all, mut texts, mut own) = (Vec::new(), Vec::new(), said(&message.role, ""));
    for part in &message.parts {
        match part {
            Part::Text(text) => texts.push(&**text),
            Part::Call(call) => own.tool_calls.push(call.clone()),
            Part::Result { id, text, is_error } => {
                let result = all.push_mut(said("tool", text));
                (result.result_of, result.is_error) = (Some(id.clone()), *is_error);
            }
        }
    }
    own.text = texts.join("\n");
    all.extend((!texts.is_empty() || !own.tool_calls.is_empty()).then_some(own));
    all
}
