//! The model that a meta-agent itself asks. It answers in JSON, which any chat model can be asked for.

use anyhow::Result;
use coppice_protocols::ask::{Asker, Item, Prompt, Turn};
use coppice_runtime::{Error, ErrorKind, LogFailure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::common::cost::Cost;
use crate::common::excerpts::brief;
use crate::common::replies::object_in;
use crate::common::server::{Progress, Server};
use crate::jobs::agent::Agent;
use crate::jobs::job::Job;

/// How often one question is put.
const TRIES: usize = 3;

/// The model that a meta-agent itself asks, in the protocol that the built-in agent would choose.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MetaModel {
    /// By default, the agent's.
    pub model: Option<String>,
    pub upstream: Option<String>,
}

pub struct Advisor {
    pub model: String,
    server: Server,
}

pub struct Dialogue<'a> {
    advisor: &'a Advisor,
    job: &'a Job<'a>,
    asker: Asker,
    prompt: Prompt,
}

impl Advisor {
    pub fn new(MetaModel { model, upstream }: &MetaModel, agent: &Agent) -> Result<Self, Error> {
        let Some(model) = model.clone().or(agent.model.clone()).filter(|name| !name.trim().is_empty()) else {
            return Err(
                Error::invalid("the meta-agent has no model to ask").hint("pass --model, or --meta-model for it alone")
            );
        };
        let server = Server::new(upstream.as_deref().or(agent.upstream.as_deref()))?;
        Ok(Self { model, server })
    }

    pub fn talk<'a>(&'a self, job: &'a Job, brief: &str) -> Dialogue<'a> {
        let retries = job.controls.retries as u32;
        let asker = Asker::new(self.model.clone(), (None, &self.server.upstreams), Default::default(), retries);
        Dialogue { advisor: self, job, asker, prompt: Prompt { system: brief.to_owned(), ..Prompt::default() } }
    }
}

impl Dialogue<'_> {
    fn reply(&mut self) -> Result<Turn> {
        let spend = |usage| self.job.spend(Cost::of_call(usage));
        let turn = self.advisor.server.ask(self.job.client, &mut self.asker, &self.prompt, &|progress| {
            if let Progress::Wasted(usage) = progress {
                spend(usage).or_warn("count a job's tokens");
            }
        })?;
        spend(turn.usage.unwrap_or_default()).map(|()| turn)
    }

    /// Asks until the reply is a `T` that `accept` takes. The model is told what was wrong with the one before.
    pub fn ask<T: DeserializeOwned, U>(
        &mut self,
        question: &Value,
        accept: impl Fn(T) -> Result<U, String>,
    ) -> Result<U, Error> {
        let (mut text, mut complaint) = (question.to_string(), String::new());
        for _ in 0..TRIES {
            self.prompt.history.push(Item::User(text));
            let mut turn = self.reply()?;
            let (reply, is_cut_off) = (turn.reply.text.clone(), turn.is_cut_off);
            // It was offered no tool, and a call couldn't go back without its result.
            if !std::mem::take(&mut turn.reply.tool_calls).is_empty() {
                turn.native = None;
            }
            self.prompt.history.push(Item::Model(turn, Vec::new()));
            let read = if is_cut_off {
                Err("it was cut off at the limit of its length".to_owned())
            } else {
                object_in(&reply)
            };
            let fault = match read.and_then(&accept) {
                Ok(answer) => return Ok(answer),
                Err(fault) => fault,
            };
            text = format!("That reply can't be used: {fault}. Answer again, with one JSON object.");
            complaint = format!("{fault}, in {:?}", brief(&reply, 200));
        }
        let message = format!("{} gave {TRIES} malformed replies; of the last, {complaint}", self.advisor.model);
        Err(Error::new(ErrorKind::Conflict, message))
    }
}
