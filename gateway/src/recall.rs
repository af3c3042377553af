//! Answers a request from another history's record, where that has the very same one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coppice_protocols::layout::Layout;
use coppice_trace::model::{ModelResponse, Source};
use coppice_trace::{Commit, Event, Id, Objects, Store};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::answer::Answer;
use crate::replay::Masks;

/// The conversation is compared as a replay does it, and the others only label a request.
const UNCOMPARED: [&str; 8] =
    ["messages", "input", "tools", "system", "instructions", "user", "prompt_cache_key", "safety_identifier"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Recall {
    rev: Id,
    after_step: u64,
    masks: Vec<String>,
    /// Those that were given: their places among the record's answers, and the names that they then had.
    given: Vec<(usize, Id)>,
    #[serde(skip)]
    record: Option<Arc<Record>>,
}

struct Record {
    masks: Masks,
    /// Oldest first, each with the key of its request.
    answers: Vec<(Id, ModelResponse)>,
}

fn key_of(body: &[u8], masks: &Masks) -> Id {
    let mut fields = Layout::of(body).fields;
    fields.retain(|name, _| !UNCOMPARED.contains(&&**name) && !name.contains("metadata"));
    let tidy = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
    let settings: Vec<_> = fields.iter().map(|(name, value)| (name, tidy(value.get()))).collect();
    Id::of(serde_json::json!([settings, masks.sections(body)]).to_string().as_bytes())
}

impl Recall {
    pub fn new(rev: Id, after_step: u64, masks: Vec<String>) -> Self {
        Self { rev, after_step, masks, given: Vec::new(), record: None }
    }

    fn read(&self, store: &Store) -> Result<Record> {
        let (mut commits, mut next) = (Vec::<Commit>::new(), Some(self.rev));
        while let Some(id) = next {
            next = commits.push_mut(store.load(id)?).parents.first().copied();
        }
        let (masks, mut requests, mut answers) = (Masks::new(&self.masks)?, HashMap::new(), Vec::new());
        for commit in commits.into_iter().rev() {
            for event in commit.events {
                match event {
                    Event::ModelRequest(request) => drop(requests.insert(request.call, request.body)),
                    Event::ModelResponse(answer)
                        if commit.step > self.after_step
                            && answer.response.is_success()
                            && answer.source != Source::Supplied =>
                    {
                        let Some(sent) = answer.sent.or(requests.get(&answer.call).copied()) else { continue };
                        answers.push((key_of(&sent.read(store)?, &masks), answer));
                    }
                    _ => {}
                }
            }
        }
        Ok(Record { masks, answers })
    }

    /// For an answer that the agent hasn't seen, and that a fork will ask for again.
    pub fn take_back(&mut self, name: Id) {
        self.given.retain(|(_, given)| *given != name);
    }

    /// `body` is as it would be sent.
    pub fn answer(&mut self, body: &[u8], store: &Store) -> Result<Option<Arc<Answer>>> {
        let record = match &self.record {
            Some(record) => record.clone(),
            None => self.record.insert(self.read(store)?.into()).clone(),
        };
        let key = key_of(body, &record.masks);
        let mut answers = record.answers.iter().enumerate();
        let Some((place, (_, recorded))) =
            answers.find(|(place, (of, _))| *of == key && self.given.iter().all(|(given, _)| given != place))
        else {
            return Ok(None);
        };
        let answer = Answer::recorded(None, &recorded.response, store)?;
        answer.progress().duration = Duration::from_micros(recorded.duration_us);
        self.given.push((place, answer.name));
        Ok(Some(answer))
    }
}
