//! Answers a request from another history's record, where that has the very same one.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coppice_protocols::Endpoint;
use coppice_protocols::layout::Layout;
use coppice_trace::model::{ModelResponse, Source};
use coppice_trace::{Commit, Event, Id, Objects, Store};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::answer::Answer;
use crate::replay::Masks;

/// The fields that only label a request.
const LABELS: [&str; 4] = ["user", "prompt_cache_key", "safety_identifier", "labels"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Recall {
    rev: Id,
    after_step: u64,
    masks: Vec<String>,
    /// The answers that were given: each one's place in the record, and its [`Answer::name`].
    given: Vec<(usize, Id)>,
    #[serde(skip)]
    record: Option<Arc<Record>>,
}

struct Record {
    masks: Masks,
    /// Oldest first, each with the key of its request.
    answers: Vec<(Id, ModelResponse)>,
}

/// A hash of all that makes two requests the same. The conversation is compared as a replay does it.
fn key_of(endpoint: &Endpoint, body: &[u8], masks: &Masks) -> Id {
    let request = Layout::of(endpoint, body);
    let codec = request.codec();
    let is_setting = |name: &str| {
        let is_said = name == "tools" || name == codec.messages_field() || codec.system_fields().contains(&name);
        !is_said && !LABELS.contains(&name) && !name.contains("metadata")
    };
    let tidy = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
    let settings = request.fields.iter().filter(|(name, _)| is_setting(name));
    let settings = Value::from_iter(settings.map(|(name, value)| (name, tidy(value.get()))));
    let manner = format!("{:?} {:?}", request.model(), codec.delivery(&request));
    Id::of(serde_json::json!([manner, settings, masks.sections(&request)]).to_string().as_bytes())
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
                    Event::ModelRequest(request) => drop(requests.insert(request.call, request)),
                    Event::ModelResponse(answer)
                        if commit.step > self.after_step
                            && answer.response.is_success()
                            && answer.source != Source::Supplied =>
                    {
                        let Some(request) = requests.get(&answer.call) else { continue };
                        let sent = answer.sent.unwrap_or(request.body).read(store)?;
                        answers.push((key_of(&Endpoint::of(request, Some(&answer)), &sent, &masks), answer));
                    }
                    _ => {}
                }
            }
        }
        Ok(Record { masks, answers })
    }

    /// Lets an answer be given again, since the agent hasn't seen it and a fork will ask for it.
    pub fn take_back(&mut self, name: Id) {
        self.given.retain(|(_, given)| *given != name);
    }

    /// The oldest recorded answer to this request that hasn't been given yet. The request is as it would be sent.
    pub fn answer(&mut self, endpoint: &Endpoint, body: &[u8], store: &Store) -> Result<Option<Arc<Answer>>> {
        let record = match &self.record {
            Some(record) => record.clone(),
            None => self.record.insert(self.read(store)?.into()).clone(),
        };
        let key = key_of(endpoint, body, &record.masks);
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
