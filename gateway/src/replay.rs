//! Matches an agent's requests with those of a recording.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_protocols::Endpoint;
use coppice_protocols::conversation::Conversation;
use coppice_protocols::layout::Layout;
use coppice_trace::model::{ModelResponse, Response};
use coppice_trace::{Event, Id, Objects, Rope, diff_lines};
use regex::Regex;

use crate::answer::Answer;
use crate::gateway::Unanswered;

/// Requests that were in flight together may come in another order, so this many of the next ones are tried.
const WINDOW: usize = 32;
const MAX_DIFF_BYTES: usize = 16 << 10;
const DATES: &str = r"(?x)
    \d{4}-\d\d-\d\d (?: [T\x20] \d\d:\d\d (?: :\d\d (?:[.,]\d+)? )? (?: Z | \x20?[+-]\d\d:?\d\d )? )?
  | (?: \b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,?\x20+ )? \b(?: \d\d?\x20 )?
    (?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\x20+ \d{1,4}\b (?: ,?\x20\d{4}\b | \x20\d\d:\d\d(?::\d\d)? )?
  | \b\d\d?:\d\d:\d\d (?:[.,]\d+)?";
const DURATIONS: &str =
    r"\b(?:\d+[hm] ?)*\d+(?:\.\d+)?(?:e-?\d+)? ?(?:[nuµm]?s|secs?|(?:milli)?seconds?|mins?|minutes?)\b";

/// Patterns whose matches don't count as differences.
#[derive(Clone, Default)]
pub struct Masks(Vec<Regex>);

/// Where a replay and its recording part.
pub struct Difference {
    pub place: String,
    /// A unified diff.
    pub diff: String,
}

impl Masks {
    /// Each is `dates`, `durations` or a regular expression.
    pub fn new(patterns: &[String]) -> Result<Self> {
        let compile = |pattern: &String| {
            let expression = match &**pattern {
                "dates" => DATES,
                "durations" => DURATIONS,
                own => own,
            };
            Regex::new(expression).with_context(|| format!("the mask {pattern:?} is no regular expression"))
        };
        patterns.iter().map(compile).collect::<Result<_>>().map(Self)
    }

    fn apply(&self, text: String) -> String {
        self.0.iter().fold(text, |text, mask| mask.replace_all(&text, "(masked)").into_owned())
    }

    /// Bytes that aren't text are compared as escapes.
    pub fn compare(&self, place: &str, recorded: &[u8], replayed: &[u8]) -> Option<Difference> {
        let text = |bytes: &[u8]| {
            self.apply(
                bytes
                    .utf8_chunks()
                    .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
                    .collect(),
            )
        };
        Difference::between(place, &text(recorded), &text(replayed))
    }

    pub(crate) fn sections(&self, request: &Layout) -> Vec<(String, String)> {
        Conversation::of(request).sections(false).map(|(name, text)| (name, self.apply(text))).collect()
    }
}

impl Difference {
    pub fn between(place: &str, recorded: &str, replayed: &str) -> Option<Self> {
        (recorded != replayed).then(|| {
            let lines = diff_lines(recorded.as_bytes(), replayed.as_bytes());
            let mut diff = lines.unified_diff().missing_newline_hint(false).header("recorded", "replayed").to_string();
            if diff.len() > MAX_DIFF_BYTES {
                diff.truncate(diff.floor_char_boundary(MAX_DIFF_BYTES));
                diff += "\n(and more)\n";
            }
            Self { place: place.to_owned(), diff }
        })
    }
}

struct Call {
    number: u64,
    step: u64,
    endpoint: Endpoint,
    body: Rope,
    /// With the step that holds it.
    response: Option<(u64, ModelResponse)>,
    is_made: bool,
}

struct ApiCall {
    route: (String, String),
    digest: Id,
    response: Response,
    is_made: bool,
}

/// The model calls of a recording, and which of them the replay has made.
pub struct Script {
    masks: Masks,
    calls: Vec<Call>,
    api_calls: Vec<ApiCall>,
    /// The hashes of the differences that were reported. Every later request repeats them.
    told: HashSet<Id>,
}

/// The recorded call that a request stands for.
pub struct Match {
    pub step: u64,
    pub differences: Vec<Difference>,
    /// None if the recording ends before it.
    pub answer: Option<Recorded>,
}

pub struct Recorded {
    /// The step that holds it.
    pub step: u64,
    pub answer: Arc<Answer>,
    pub said: Vec<String>,
}

impl Script {
    /// `events` are a history's, oldest first, each with its step.
    pub fn new<'a>(events: impl Iterator<Item = (u64, &'a Event)>, masks: Masks) -> Self {
        let mut script = Self { masks, calls: Vec::new(), api_calls: Vec::new(), told: HashSet::new() };
        for (step, event) in events {
            match event {
                Event::ModelRequest(request) => {
                    script.calls.push(Call {
                        number: request.call,
                        step,
                        endpoint: Endpoint::of(request, None),
                        body: request.body,
                        response: None,
                        is_made: false,
                    });
                }
                Event::ModelResponse(response) if !response.withheld => {
                    let call = script.calls.iter_mut().rfind(|call| call.number == response.call);
                    call.into_iter().for_each(|call| call.response = Some((step, response.clone())));
                }
                Event::ApiCall { method, path, digest, response, .. } => script.api_calls.push(ApiCall {
                    route: (method.clone(), path.clone()),
                    digest: *digest,
                    response: response.clone(),
                    is_made: false,
                }),
                _ => {}
            }
        }
        script
    }

    /// The step of the earliest call that is still to be made.
    pub fn next_step(&self) -> Option<u64> {
        self.calls.iter().find(|call| !call.is_made).map(|call| call.step)
    }

    /// The answer to a request that is no step, if that is what it is.
    pub fn api_answer(&mut self, waiting: &Unanswered, objects: &impl Objects) -> Result<Option<Arc<Answer>>> {
        let request = &waiting.request;
        let (route, digest) = ((request.head.method.clone(), request.head.path().to_owned()), request.digest());
        // What is a step is for the recording to say.
        if request.endpoint.is_some() && self.api_calls.iter().all(|call| call.route != route) {
            return Ok(None);
        }
        let alike = self.api_calls.iter_mut().filter(|call| call.route == route);
        let Some(call) = alike.min_by_key(|call| (call.digest != digest, call.is_made)) else {
            let error = serde_json::json!({ "error": { "message": "coppice: the recording has no such request" } });
            return Ok(Some(Answer::whole(404, "application/json", error.to_string())));
        };
        call.is_made = true;
        Answer::recorded(None, &call.response, objects).map(Some)
    }

    /// None if every recorded call has been made.
    pub fn take_match(&mut self, waiting: &Unanswered, objects: &impl Objects) -> Result<Option<Match>> {
        let replayed = waiting.request.layout().map(|request| self.masks.sections(&request)).unwrap_or_default();
        let mut nearest = None::<(usize, usize, Vec<_>)>;
        for (index, call) in self.calls.iter().enumerate().filter(|(_, call)| !call.is_made).take(WINDOW) {
            let recorded = self.masks.sections(&Layout::of(&call.endpoint, &call.body.read(objects)?));
            let same = recorded.iter().zip(&replayed).filter(|(a, b)| a == b).count();
            let distance = recorded.len().max(replayed.len()) - same;
            if nearest.as_ref().is_none_or(|(least, ..)| distance < *least) {
                nearest = Some((distance, index, recorded));
            }
            if distance == 0 {
                break;
            }
        }
        let Some((_, index, recorded)) = nearest else { return Ok(None) };
        let longer = if recorded.len() > replayed.len() { &recorded } else { &replayed };
        let compare = |(index, (place, _)): (usize, &(String, String))| {
            let [recorded, replayed] =
                [&recorded, &replayed].map(|sections| sections.get(index).map_or("", |each| &each.1));
            let is_new = recorded != replayed && self.told.insert(Id::of([recorded, replayed].join("\0").as_bytes()));
            is_new.then(|| Difference::between(place, recorded, replayed)).flatten()
        };
        let differences = longer.iter().enumerate().filter_map(compare).collect();
        let call = &mut self.calls[index];
        call.is_made = true;
        let answer = call.response.as_ref().map(|(step, recorded)| {
            Answer::recorded(None, &recorded.response, objects).map(|answer| Recorded {
                step: *step,
                answer,
                said: recorded.said.clone(),
            })
        });
        Ok(Some(Match { step: call.step, differences, answer: answer.transpose()? }))
    }
}
