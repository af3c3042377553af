//! The policy's turns in one run, with their tokens exactly as its server saw and made them.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Result, bail};
use coppice_runtime::api::{self, Step};
use coppice_runtime::model::{ModelCall, Order, Sampled, Source, StopReason};
use coppice_runtime::{Error, Event, Id, LogFailure};
use serde::{Deserialize, Serialize};

use super::policy::Policy;
use super::tree::Tree;
use super::versions::{TELLS_VERSIONS, WEIGHTS_HEADER};
use crate::common::cost::events;
use crate::jobs::blame::is_answer;
use crate::jobs::episode::Ran;
use crate::jobs::job::Job;
use crate::session::{Conversation, model_calls};

/// In the ledger once the server has given token ids, so that no later answer can pass for a server that gives none.
const HAS_IDS: &str = "has-token-ids";

#[derive(Default, Serialize, Deserialize)]
pub struct TokenTrace {
    pub turns: Vec<Turn>,
    /// A turn extends one only if its prompt starts with that whole sequence. A chat template or an agent that rewrites
    /// the past makes a new one.
    pub sequences: Vec<Sequence>,
    #[serde(default)]
    pub policy: Option<Policy>,
    /// How many of the model's answers were no turn of the policy's.
    #[serde(default)]
    pub side_calls: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sequence {
    pub ids: Vec<u32>,
    /// 0 for a token that the model didn't make.
    pub logprobs: Vec<f64>,
}

/// One answer of the policy.
#[derive(Serialize, Deserialize)]
pub struct Turn {
    pub step: u64,
    pub rev: Id,
    pub answered_in: u64,
    pub is_forkable: bool,
    pub entropy: Option<f64>,
    /// Its sequence, and its tokens in that. None if the server's lists were short.
    pub place: Option<(usize, Range<usize>)>,
    #[serde(flatten)]
    pub source: Provenance,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Provenance {
    /// By the server's word, or else as it was asked for.
    pub model: Option<String>,
    /// By the server's word, or else the user's label.
    pub weights: Option<String>,
    pub stop_reason: Option<StopReason>,
}

/// A turn as a history has it. Its provenance lacks what the server says among the tokens.
struct Answered<'a> {
    asked: &'a Step,
    answered_in: u64,
    is_forkable: bool,
    source: Provenance,
    sampled: Sampled,
}

/// Whether a list of tokens agrees with the server's own count.
pub fn is_whole(ids: &[u32], count: Option<u64>) -> bool {
    !ids.is_empty() && count.is_none_or(|count| count == ids.len() as u64)
}

/// The calls that a model answered. An error inside a response is no answer, and is looked for where one can be: in a
/// response that has nothing else, and in those that end the run.
fn answers_among(job: &Job, log: &[Step], calls: Vec<ModelCall>) -> Result<Vec<ModelCall>> {
    let mut turns = Vec::new();
    for call in calls.into_iter().rev() {
        let (Some(answer), Some(step)) = (&call.response, call.answered_in) else { continue };
        let is_doubtful = turns.is_empty() || answer.text.is_empty() && call.tool_calls.is_empty();
        let is_sampled = answer.response.is_success() && answer.source != Source::Supplied;
        if is_sampled && (!is_doubtful || is_answer(job, &log[step as usize], answer)?) {
            turns.push(call);
        }
    }
    turns.reverse();
    Ok(turns)
}

/// The label of the weights that were asked, by the step of each response and its call's number.
fn labels_in(log: &[Step]) -> HashMap<(u64, u64), &String> {
    let (mut label, mut labels) = (None, HashMap::new());
    for step in log {
        for event in events(std::slice::from_ref(step)) {
            match event {
                Event::Steered(Order::Headers { headers }) => label = headers.get(WEIGHTS_HEADER).or(label),
                Event::ModelResponse(answer) => labels.extend(label.map(|it| ((step.commit.step, answer.call), it))),
                _ => {}
            }
        }
    }
    labels
}

impl Tree<'_> {
    /// The calls of a root that are its turns, for someone to read.
    pub(super) fn calls_of(&self, job: &Job, rev: Id, trail: &TokenTrace) -> Result<Vec<ModelCall>> {
        let log = job.call(&api::Log::new(rev.to_string()))?;
        if self.request.agent.is_built_in() {
            return Ok(model_calls(&log));
        }
        let mut calls = answers_among(job, &log, job.call(&api::Transcript::new(rev.to_string()))?)?;
        trail.policy.iter().for_each(|policy| policy.keep_turns(&mut calls, self.request.agent.model.as_deref()));
        Ok(calls)
    }

    fn of_program<'l>(&self, ran: &Ran<'l>, after_step: u64, trail: &mut TokenTrace) -> Result<Vec<Answered<'l>>> {
        let (Ran { job, log, .. }, named) = (*ran, self.request.agent.model.as_deref());
        let mut transcript = api::Transcript::new(log[log.len() - 1].id.to_string());
        (transcript.after_step, transcript.with_tokens) = (after_step, true);
        let mut calls = answers_among(job, log, job.call(&transcript)?)?;
        let (answers, labels) = (calls.len(), labels_in(log));
        let no_side_calls = self.request.agent.no_side_calls;
        let find_policy = if no_side_calls { Policy::of_every_call } else { Policy::of };
        trail.policy.get_or_insert_with(|| find_policy(&calls, named)).keep_turns(&mut calls, named);
        trail.side_calls = answers - calls.len();
        if !no_side_calls && Policy::may_have_side_calls(&calls) {
            let message = "the agent's calls offer no tools and start several conversations, so its turns can't be told \
                from a side call, as for a title";
            let hint = "if each call is a turn, pass --no-side-calls, or Agent(side_calls=False) in Python; \
                otherwise send the side calls to another model, and name the policy's with --model";
            bail!(Error::invalid(message).hint(hint));
        }
        let mut all = Vec::new();
        for ModelCall { step, answered_in, model, response, sampled, request, .. } in calls {
            let (Some(answer), Some(answered_in)) = (response, answered_in) else { continue };
            let (asked, mut sampled) = (&log[step as usize], sampled.unwrap_or_default());
            if let Some((server, request)) = self.server.as_ref().zip(request) {
                server.add_prompt_ids(job.client, &mut sampled, &request, &answer.response.headers)?;
            }
            let weights = labels.get(&(answered_in, answer.call)).map(|label| (*label).clone());
            let source = Provenance { model, weights, stop_reason: answer.stop_reason };
            let is_forkable = asked.complete && asked.commit.agent.is_some();
            all.push(Answered { asked, answered_in, is_forkable, source, sampled });
        }
        Ok(all)
    }

    /// Those of the built-in agent's own conversation. Its summaries and its sub-agents' turns aren't among them.
    fn of_session<'l>(log: &'l [Step], after_step: u64) -> Vec<Answered<'l>> {
        let (mut all, mut ids) = (Vec::new(), Vec::new());
        for entry in &Conversation::of(log, None).entries {
            let Event::Action(action) = &entry.event else { continue };
            let Some(sample) = &action.sample else { continue };
            sample.advance(&mut ids);
            if entry.step <= after_step {
                continue;
            }
            let (asked, mut sampled) = (&log[entry.step as usize - 1], sample.tokens.clone());
            sampled.prompt_ids = ids[..ids.len() - sampled.completion_ids.len()].to_vec();
            let source = Provenance {
                model: Some(action.model.clone()),
                weights: sample.headers.get(WEIGHTS_HEADER).cloned(),
                stop_reason: Some(if action.is_cut_off { StopReason::CutOff } else { StopReason::Finished }),
            };
            all.push(Answered { asked, answered_in: entry.step, is_forkable: asked.complete, source, sampled });
        }
        all
    }

    /// Of the turns that the steps after `after_step` hold. A sibling is given its root's `policy`.
    pub(super) fn read(&self, ran: Ran, after_step: u64, policy: Option<Policy>) -> Result<TokenTrace> {
        let mut trail = TokenTrace { policy, ..TokenTrace::default() };
        let all = match self.request.agent.is_built_in() {
            true => Self::of_session(ran.log, after_step),
            false => self.of_program(&ran, after_step, &mut trail)?,
        };
        let has_ids = all.iter().any(|it| !it.sampled.prompt_ids.is_empty() && !it.sampled.logprobs.is_empty());
        let tells_versions = all.iter().any(|it| it.sampled.weights.is_some());
        for Answered { asked, answered_in, is_forkable, mut source, mut sampled } in all {
            source.model = sampled.model.take().or(source.model);
            source.weights = sampled.weights.take().or(source.weights);
            let entropy = sampled.entropy;
            let place = self.server.as_ref().and_then(|_| trail.add(sampled));
            let (step, rev) = (asked.commit.step, asked.id);
            trail.turns.push(Turn { step, rev, answered_in, is_forkable, entropy, place, source });
        }
        if trail.turns.is_empty() && after_step == 0 && !ran.is_cut_short {
            bail!("no model answered the agent, so there is nothing to train on");
        }
        let ledger = self.stage.job.ledger;
        for (key, holds) in [(HAS_IDS, has_ids), (TELLS_VERSIONS, tells_versions)] {
            if holds && ledger.get::<bool>(key).is_none() {
                // Two runs may write it at once.
                ledger.put(key, &true).or_warn("note what the server gives");
            }
        }
        if self.server.is_some() && !has_ids && !trail.turns.is_empty() && ledger.get::<bool>(HAS_IDS).is_none() {
            let hint = "they need Chat Completions on vLLM, SGLang or llama-server; --no-token-ids exports each turn's advantage alone";
            bail!(Error::invalid("the model's server gave no token ids with their logprobs").hint(hint));
        }
        Ok(trail)
    }
}

impl TokenTrace {
    fn add(&mut self, sampled: Sampled) -> Option<(usize, Range<usize>)> {
        let Sampled {
            prompt_ids: prompt, completion_ids: completion, logprobs, prompt_count, completion_count, ..
        } = sampled;
        if !is_whole(&prompt, prompt_count)
            || !is_whole(&completion, completion_count)
            || logprobs.len() != completion.len()
        {
            return None;
        }
        let extended = self.sequences.iter().rposition(|sequence| prompt.starts_with(&sequence.ids));
        let index = extended.unwrap_or(self.sequences.len());
        self.sequences.extend(extended.is_none().then(Sequence::default));
        let (sequence, start) = (&mut self.sequences[index], prompt.len());
        sequence.ids = [prompt, completion].concat();
        sequence.logprobs.resize(start, 0.0);
        sequence.logprobs.extend(logprobs);
        Some((index, start..sequence.ids.len()))
    }
}
