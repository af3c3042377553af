//! Tells a run that went badly from one that never had its chance.
//!
//! A run is scored as it stands unless there is evidence that its model's server failed. No error's wording is evidence,
//! since a policy that can provoke an excuse is never penalised.

mod probe;

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use coppice_protocols::Endpoint;
use coppice_protocols::ask::{Request, retry_after};
use coppice_protocols::reply::{Complaint, values_in};
use coppice_protocols::upstream::joined;
use coppice_runtime::api::Step;
use coppice_runtime::model::{ModelResponse, Order, Source};
use coppice_runtime::{Event, api, model};
use probe::{Probe, Symptom, with_model_of};
use serde_json::Value;

use crate::common::calls::{output_of, policy_at};
use crate::common::cost::{events, responses};
use crate::common::excerpts::{brief, last_words, outcome_of};
use crate::jobs::episode::{Ending, milliseconds};
use crate::jobs::job::Job;

/// An agent that hangs up sooner than this didn't do so because its server was slow.
const SHORTEST_STALL: Duration = Duration::from_secs(1);

/// A failure that a change to the agent itself could have caused.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Suspect(pub String);

/// Whether the body of a successful response is a model's, and neither an error nor a proxy's page.
fn is_sound(body: &str) -> bool {
    let is_chunk = |value: &Value| value.is_object() || value[0].is_object();
    values_in(body.as_bytes()).iter().any(is_chunk) && Complaint::of(200, body.as_bytes()).is_none()
}

fn body_of(job: &Job, holder: &Step, call: u64, of_response: bool) -> Result<String> {
    let mut request = api::Body::new(holder.id.to_string());
    (request.call, request.of_response) = (Some(call), of_response);
    Ok(String::from_utf8_lossy(&output_of(job.client, &request)?.1).into_owned())
}

/// Whether a response that this step holds is the model's answer.
pub fn is_answer(job: &Job, holder: &Step, answer: &ModelResponse) -> Result<bool> {
    Ok(answer.response.is_success() && is_sound(&body_of(job, holder, answer.call, true)?))
}

/// A history in which an agent has ended.
pub struct Diagnosis<'a> {
    pub job: &'a Job<'a>,
    pub log: &'a [Step],
    /// The place in the log at which that agent started or was forked.
    pub first: usize,
    /// Whether the agent itself is what is being tried, so that it matters whose fault a first call is.
    pub is_on_trial: bool,
}

/// A model call that brought no answer, and was the agent's last.
struct FailedCall<'a> {
    call: u64,
    /// The place in the log of its response, or of its request if it has none.
    place: usize,
    response: Option<&'a ModelResponse>,
    symptom: Symptom,
    description: String,
}

impl<'a> Diagnosis<'a> {
    /// The agent's own responses with their places in the log, newest first.
    fn responses(&self) -> impl Iterator<Item = (usize, &'a ModelResponse)> + use<'a> {
        let log = self.log;
        (self.first..log.len())
            .rev()
            .flat_map(move |place| responses(&log[place..=place]).rev().map(move |answer| (place, answer)))
    }

    /// The model's last answer to this agent, with its place in the log.
    pub fn last_answer(&self) -> Result<Option<(usize, &'a ModelResponse)>> {
        for (place, answer) in self.responses() {
            if is_answer(self.job, &self.log[place], answer)? {
                return Ok(Some((place, answer)));
            }
        }
        Ok(None)
    }

    fn last_request(&self) -> Option<(usize, u64)> {
        let call = |event: &Event| if let Event::ModelRequest(request) = event { Some(request.call) } else { None };
        (0..self.log.len())
            .rev()
            .find_map(|place| Some((place, events(&self.log[place..=place]).rev().find_map(call)?)))
    }

    /// The call during which time ran out, if that was a fork's first or took most of the time.
    fn stalled_call(&self, ending: &Ending) -> Option<FailedCall<'a>> {
        let (Ending::Stopped { reason }, Some((place, call))) = (ending, self.last_request()) else { return None };
        let later = &self.log[place + 1..];
        let waited = milliseconds(self.log[place].commit.time, later.last()?.commit.time);
        let is_long = place < self.first || Some(2 * waited) > self.job.budget.time_ms;
        (is_long && responses(later).next().is_none()).then(|| FailedCall {
            call,
            place,
            response: None,
            symptom: Symptom::Stall(Duration::from_millis(waited)),
            description: format!("it {reason}, waiting for its model"),
        })
    }

    fn failed_call(&self) -> Result<Option<FailedCall<'a>>> {
        let Some((place, last)) = self.responses().next() else { return Ok(None) };
        // Where the gateway has refused the server's response, that one tells how the server did.
        let mut of_call = self.responses().take_while(|(_, answer)| answer.call == last.call);
        let (place, last) = of_call.find(|(_, answer)| answer.source != Source::Supplied).unwrap_or((place, last));
        let (body, response) = (body_of(self.job, &self.log[place], last.call, true)?, &last.response);
        let symptom = match (&response.ending, response.status) {
            (_, Some(status @ 300..)) => Symptom::Status(status),
            _ if last.withheld && is_sound(&body) => return Ok(None),
            (model::Ending::Abandoned, _) => Symptom::Stall(Duration::from_micros(last.duration_us)),
            _ if !response.is_success() => Symptom::NoResponse,
            _ if is_sound(&body) => return Ok(None),
            _ => Symptom::ErrorInside,
        };
        let cause = match (&response.error, response.is_success()) {
            (Some(words), true) => format!("an error in its response: {}", brief(words, 400)),
            (None, true) => format!("an error in its response {}", brief(&last_words(body.as_bytes()), 400)),
            (_, false) => outcome_of(response) + &String::from_iter(response.refusal().map(|why| format!(": {why}"))),
        };
        let description = format!("its last model call failed: {}", cause.trim_end());
        Ok(Some(FailedCall { call: last.call, place, response: Some(last), symptom, description }))
    }

    /// A call's request as it went upstream, or as the agent sent it if it had no response by `place`.
    fn request(&self, place: usize, call: u64, response: Option<&ModelResponse>) -> Result<Request> {
        let find = |step: &'a Step| {
            events(std::slice::from_ref(step)).find_map(|event| match event {
                Event::ModelRequest(request) if request.call == call => Some((step, Endpoint::of(request, response))),
                _ => None,
            })
        };
        let (asked, endpoint) = self.log[..=place].iter().rev().find_map(find).context("a call has no request")?;
        let holder = if response.is_some_and(|answer| answer.sent.is_some()) { &self.log[place] } else { asked };
        Ok(Request { endpoint, body: body_of(self.job, holder, call, false)? })
    }

    /// The agent's server. Earlier steps may be from another store, whose word on that must not lead a key anywhere.
    fn upstream(&self) -> Result<Option<String>> {
        let is_start = |event: &&Event| matches!(event, Event::AgentStarted { .. });
        let own = Vec::from_iter(events(&self.log[self.first..]));
        let start = own.iter().rposition(is_start);
        let earliest = match start.map(|start| own[start]) {
            Some(Event::AgentStarted { upstream, .. }) => upstream.clone(),
            _ => self.upstream_at_last_step()?,
        };
        Ok(own[start.unwrap_or(0)..].iter().fold(earliest, |earlier, event| match event {
            Event::Steered(Order::Upstream { url }) => Some(joined(earlier.as_deref(), url)),
            _ => earlier,
        }))
    }

    fn upstream_at_last_step(&self) -> Result<Option<String>> {
        let step = self.log.iter().rfind(|step| step.complete && step.commit.agent.is_some());
        let show = policy_at(step.context("no step has its agent")?.id.to_string());
        Ok(self.job.client.call(&show)?.upstream)
    }

    /// The evidence that the server is at fault for a call, if there is any.
    fn evidence(&self, failed: &FailedCall, answered: Option<(usize, &ModelResponse)>) -> Result<Option<&'static str>> {
        let mut request = self.request(failed.place, failed.call, failed.response)?;
        let known_good = answered.map(|(place, answer)| self.request(place, answer.call, Some(answer))).transpose()?;
        if let (None, Some(known_good)) = (failed.response, &known_good) {
            request = with_model_of(request, known_good);
        }
        let retry_after = failed.response.and_then(|answer| retry_after(&answer.response.headers));
        Probe { job: self.job, upstream: self.upstream()?, request, known_good }.evidence(failed.symptom, retry_after)
    }

    /// Why the run's result says nothing about its policy, if that is so.
    pub fn excuse(&self, ending: &Ending) -> Result<Option<anyhow::Error>> {
        let failed = match self.stalled_call(ending) {
            Some(stalled) => Some(stalled),
            None => self.failed_call()?,
        };
        let Some(failed) = failed else { return self.early_exit(ending) };
        let description = &failed.description;
        Ok(match (self.last_answer()?, failed.symptom) {
            // The policy never acted, so there is nothing to score.
            (None, _) if self.is_on_trial && self.evidence(&failed, None)?.is_none() => {
                Some(Suspect(failed.description).into())
            }
            (None, _) => Some(anyhow!("{description}")),
            // An agent that is done may leave a side request behind.
            (_, Symptom::Stall(waited)) if waited < SHORTEST_STALL || *ending == (Ending::Exited { status: 0 }) => None,
            (answered, _) => self.evidence(&failed, answered)?.map(|evidence| anyhow!("{description} ({evidence})")),
        })
    }

    fn early_exit(&self, ending: &Ending) -> Result<Option<anyhow::Error>> {
        let (Ending::Exited { status: status @ 1.. }, None) = (ending, self.last_request()) else { return Ok(None) };
        let shown = self.job.client.call(&api::Show::new(self.log[self.log.len() - 1].id.to_string()))?;
        let said = brief(&last_words((shown.stdout + &shown.stderr).as_bytes()), 600);
        Ok(Some(Suspect(format!("the agent exited before it asked its model, with status {status}: {said}")).into()))
    }
}
