//! One request, from its arrival until its answer is delivered.

use std::sync::Arc;

use coppice_protocols::reply::{self, Reading};
use coppice_trace::model::{Ending, Source};

use crate::answer::{Answer, Progress};
use crate::http::Refusal;
use crate::record::{Entry, Outcome};
use crate::request::Request;
use crate::route::Purpose;
use crate::screen::Clearance;
use crate::steering::Edits;

#[derive(Clone)]
pub struct Exchange {
    pub request: Arc<Request>,
    /// Its number among the agent's model requests. None for a request that is no step.
    pub call: Option<u64>,
    /// Nothing is delivered before the request's step, so that a fork of that finds the agent still waiting.
    pub awaits_step: bool,
    /// Whether a response to it was withheld, so that it is on record already.
    pub is_asked_again: bool,
    /// Whether it was waiting when its sandbox was captured.
    pub is_restored: bool,
    pub asking: Option<Asking>,
    /// How much of the answer's body has been passed on, once its head has.
    pub delivered: Option<usize>,
}

/// The answer that a request is getting, and how much of it the agent may have.
#[derive(Clone)]
pub struct Asking {
    pub answer: Arc<Answer>,
    pub source: Source,
    pub edits: Edits,
    pub clearance: Clearance,
    /// Whether it has taken no step of the budget, though it answers a model request.
    pub is_free: bool,
}

impl Asking {
    pub fn new(answer: Arc<Answer>, source: Source, edits: Edits) -> Self {
        Self { answer, source, edits, clearance: Clearance::Unknown, is_free: false }
    }

    /// The gateway's own refusal of a request, of which the user is warned too.
    pub fn refusal(request: &Request, refusal: &Refusal, warnings: &mut Vec<String>) -> Self {
        warnings.push(format!("the agent's {} was refused: {}", request.title(), refusal.1));
        let (answer, clearance) = (Answer::refusal(refusal, &request.head.method), Clearance::Given(Vec::new()));
        Self { clearance, ..Self::new(answer, Source::Supplied, Edits::default()) }
    }
}

impl Exchange {
    /// Whether it counts against a budget of tokens.
    pub fn takes_tokens(&self) -> bool {
        self.call.is_some() || self.request.route.purpose == Purpose::Scores
    }

    /// The length of the request as it was sent.
    fn sent_bytes(&self) -> usize {
        self.asking.as_ref().and_then(|asking| asking.edits.body.as_ref()).unwrap_or(&self.request.body).len()
    }

    /// What it will cost a budget at least, if it has been sent.
    pub fn least_cost(&self) -> u64 {
        if self.takes_tokens() && self.asking.is_some() { Reading::default().cost(self.sent_bytes()) } else { 0 }
    }

    /// What a request for embeddings or the like has cost. A step's cost is in its entry.
    pub fn cost_of_scores(&self) -> u64 {
        let is_paid =
            |asking: &&Asking| asking.source == Source::Upstream && self.call.is_none() && self.takes_tokens();
        let Some(progress) = self.asking.as_ref().filter(is_paid).map(|asking| asking.answer.progress()) else {
            return 0;
        };
        if is_billed(&progress) { reply::cost_of_scores(self.sent_bytes(), &progress.body) } else { 0 }
    }

    /// Puts a refusal in the place of its response, or of the rest if the agent has the start. Returns the entry of a
    /// model's response that is so withheld.
    pub fn refuse_response(&mut self, refusal: &Refusal, warnings: &mut Vec<String>) -> Option<Entry> {
        let withheld = self.call.map(|_| self.clone().into_entry(true));
        let mut refused = Asking::refusal(&self.request, refusal, warnings);
        if let Some((asking, delivered)) = self.asking.take().zip(self.delivered) {
            let mut progress = asking.answer.so_far();
            progress.body.truncate(delivered);
            if progress.head.as_ref().is_some_and(|head| head.length().is_none()) && !reply::is_json(&progress.body) {
                progress.body.extend(format!("\n\nevent: error\ndata: {}\n\n", refusal.body()).as_bytes());
            }
            progress.ending = Some(Ending::Failed { cause: refusal.1.clone() });
            refused.answer = Answer::new(None, progress);
        }
        self.asking = Some(refused);
        withheld
    }

    /// Its entry in the journal, with the answer as far as it has come.
    pub fn into_entry(self, is_withheld: bool) -> Entry {
        let mut progress = self.asking.as_ref().map_or_else(Progress::default, |asking| asking.answer.so_far());
        let read = |progress: &Progress| {
            let protocol = self.request.protocol().filter(|_| self.call.is_some() && progress.is_success());
            protocol.map_or_else(Reading::default, |protocol| reply::read(protocol, &progress.body))
        };
        let mut reading = read(&progress);
        let tokens = if self.asking.is_some() && is_billed(&progress) { reading.cost(self.sent_bytes()) } else { 0 };
        // A replay gives the agent all that is recorded, so that mustn't be more than was cleared.
        let is_cleared = self.asking.as_ref().is_some_and(|asking| matches!(asking.clearance, Clearance::Given(_)));
        match self.delivered {
            None if !is_withheld && progress.head.is_some() => {
                progress = Progress { duration: progress.duration, ..Progress::default() };
                reading = Reading::default();
            }
            Some(delivered) if !is_withheld && !is_cleared && delivered < progress.body.len() => {
                progress.body.truncate(delivered);
                progress.ending = None;
                reading = read(&progress);
            }
            _ => {}
        }
        let Some(call) = self.call else { return Entry::ApiCall { request: self.request, progress, fetched: None } };
        // Many agents hang up at the model's last word, before the stream has ended.
        progress.ending = progress.ending.or(reading.is_whole.then_some(Ending::Complete));
        let (source, edits, marks) = match self.asking {
            Some(Asking { source, edits, clearance: Clearance::Given(marks), .. }) => (source, edits, marks),
            Some(Asking { source, edits, .. }) => (source, edits, Vec::new()),
            None => (Source::Upstream, Edits::default(), Vec::new()),
        };
        Entry::Response(Outcome {
            call,
            endpoint: self.request.endpoint.clone(),
            source,
            edits,
            progress,
            reading,
            tokens,
            marks,
            is_withheld,
        })
    }
}

/// Whether the server has taken the request on, or may have. An agent that hangs up early has spent tokens too.
fn is_billed(progress: &Progress) -> bool {
    progress.head.as_ref().map_or(progress.ending.is_none(), |head| head.status < 300)
}
