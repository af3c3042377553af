//! The tokens of one run, exactly as its server saw and made them.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use coppice_runtime::api::{self, Step};
use coppice_runtime::model::{ModelCall, Sampled, Source};
use coppice_runtime::{Error, ErrorKind, LogFailure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::common::calls::invalid;
use crate::common::server::Server;
use crate::jobs::blame::is_answer;
use crate::jobs::episode::Ran;
use crate::jobs::job::Job;

/// In the ledger once the server has given token ids, so that no later answer can pass for a server that gives none.
const HAS_IDS: &str = "has-token-ids";

#[derive(Default, Serialize, Deserialize)]
pub struct TokenTrace {
    pub turns: Vec<Turn>,
    /// A turn extends one only if its prompt starts with that whole sequence. A chat template or an agent that rewrites
    /// the past makes a new one.
    pub sequences: Vec<Sequence>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sequence {
    pub ids: Vec<u32>,
    /// 0 for a token that the model didn't make.
    pub logprobs: Vec<f64>,
}

/// One answer of the model.
#[derive(Serialize, Deserialize)]
pub struct Turn {
    pub step: u64,
    pub rev: coppice_runtime::Id,
    pub answered_in: u64,
    pub is_forkable: bool,
    pub entropy: Option<f64>,
    /// Its sequence, and its tokens in that. None if the server's lists were short.
    pub place: Option<(usize, Range<usize>)>,
}

/// Whether a list of tokens agrees with the server's own count.
pub fn is_whole(ids: &[u32], count: Option<u64>) -> bool {
    !ids.is_empty() && count.is_none_or(|count| count == ids.len() as u64)
}

/// The calls that the policy answered. An error inside a response is no answer, and is looked for where one can be: in a
/// response that has nothing else, and in those that end the run.
pub fn turns_among(job: &Job, log: &[Step], calls: Vec<ModelCall>) -> Result<Vec<ModelCall>> {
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

/// llama-server doesn't send a prompt's ids, but gives what its own template and tokenizer make of the same request.
fn ask_for_prompt(job: &Job, server: &Server, call: &ModelCall) -> Result<Option<Vec<u32>>> {
    let is_llama = call
        .response
        .iter()
        .flat_map(|answer| &answer.response.headers)
        .any(|(name, value)| name == "server" && value == "llama.cpp");
    let Some(request) = call.request.clone().filter(|_| is_llama) else { return Ok(None) };
    let text = server.post(job.client, "/apply-template", request)?["prompt"].take();
    let body = json!({ "model": call.model, "content": text, "add_special": true, "parse_special": true });
    serde_json::from_value(server.post(job.client, "/tokenize", body.to_string())?["tokens"].take())
        .context("llama-server gave no tokens")
}

impl TokenTrace {
    /// Of the turns that the steps after `after_step` hold. Without a server, it has no tokens.
    pub fn read(Ran { job, log, is_cut_short, .. }: Ran, after_step: u64, server: Option<&Server>) -> Result<Self> {
        let (mut transcript, mut trail) = (api::Transcript::new(log[log.len() - 1].id.to_string()), Self::default());
        (transcript.after_step, transcript.with_tokens) = (after_step, true);
        let mut has_ids = false;
        for call in turns_among(job, log, job.call(&transcript)?)? {
            let mut sampled = call.sampled.clone().unwrap_or_default();
            if let Some(server) = server.filter(|_| sampled.prompt_ids.is_empty() && !sampled.completion_ids.is_empty())
            {
                sampled.prompt_ids = match ask_for_prompt(job, server, &call) {
                    // The server rejects this conversation. That costs the turn its tokens, and never the run its reward.
                    Err(error) if error.downcast_ref().is_some_and(|it: &Error| it.kind == ErrorKind::Conflict) => None,
                    ids => ids?,
                }
                .unwrap_or_default();
            }
            has_ids |= !sampled.prompt_ids.is_empty() && !sampled.logprobs.is_empty();
            let (asked, entropy) = (&log[call.step as usize], sampled.entropy);
            let place = server.and_then(|_| trail.add(sampled));
            let is_forkable = asked.complete && asked.commit.agent.is_some();
            trail.turns.push(Turn {
                step: call.step,
                rev: asked.id,
                answered_in: call.answered_in.unwrap_or_default(),
                is_forkable,
                entropy,
                place,
            });
        }
        if trail.turns.is_empty() && after_step == 0 && !is_cut_short {
            bail!("no model answered the agent, so there is nothing to train on");
        }
        let had_ids = job.ledger.get::<bool>(HAS_IDS).is_some();
        if has_ids && !had_ids {
            // Two runs may write it at once.
            job.ledger.put(HAS_IDS, &true).or_warn("note that the server gives token ids");
        }
        if server.is_some() && !has_ids && !had_ids && !trail.turns.is_empty() {
            let hint = "they need Chat Completions on vLLM, SGLang or llama-server; --no-token-ids exports each turn's advantage alone";
            bail!(invalid("the model's server gave no token ids with their logprobs").hint(hint));
        }
        Ok(trail)
    }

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
