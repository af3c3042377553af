//! What is in each step beyond its row: the text that Find searches, and the names of the files that it changed.
//!
//! A step is read when it is first needed, and a search goes on over many calls, so that no size of store holds the page up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_runtime::api::{self, Patch, Shown};
use coppice_runtime::{Client, ErrorKind, Event, Id};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::calls::readable;
use crate::render::{self, one_line};

const TIME_FOR_A_CALL: Duration = Duration::from_millis(100);
/// Beyond this, steps are read anew for each search.
const MOST_KEPT_BYTES: usize = 256 << 20;
const MOST_NAMES: usize = 8;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Find {
    text: String,
    /// How many steps have been searched.
    pub from: usize,
}

#[derive(Serialize)]
pub struct Found {
    hits: Vec<Id>,
    /// Where to go on, unless all have been searched.
    next: Option<usize>,
}

#[derive(Clone, Default, Serialize)]
pub struct Changed {
    count: usize,
    first: Vec<String>,
}

#[derive(Default)]
struct Content {
    /// In lower case.
    text: String,
    changed: Changed,
    notes: usize,
}

/// The steps that have been read, with the bytes that their texts take.
#[derive(Default)]
pub struct Contents(Mutex<(HashMap<Id, Arc<Content>>, usize)>);

fn text_of(event: &Event) -> Vec<String> {
    let of_call = |call| {
        let shown = readable(call);
        [call.name.clone(), shown.text].into_iter().chain(shown.diff)
    };
    match event {
        Event::ToolCall { call, .. } => of_call(call).collect(),
        Event::Action(action) => action.tool_calls.iter().flat_map(of_call).chain([action.text.clone()]).collect(),
        Event::Observation(told) => vec![told.text.clone()],
        Event::ModelResponse(answer) => {
            answer.said.iter().chain([&answer.text]).chain(&answer.response.error).cloned().collect()
        }
        _ => Vec::from_iter(event.prompt().map(str::to_owned).or_else(|| render::describe_whole(event))),
    }
}

impl From<Shown> for Content {
    fn from(Shown { step, stdout, stderr, background_output, tool_results, mut changes, .. }: Shown) -> Self {
        changes.retain(|change| change.left_out.is_none());
        let mut texts = vec![stdout, stderr, background_output];
        texts.extend(step.commit.events.iter().flat_map(Event::with_undone).chain(&step.notes).flat_map(text_of));
        texts.extend(tool_results.into_iter().map(|(_, text)| text));
        for change in &changes {
            texts.push(change.path.clone());
            if let Some(Patch::Text { hunks, .. }) = &change.patch {
                // Lines of context are left out, or a word would be found in each step that changed a line near it.
                texts.extend(hunks.to_string().lines().filter_map(|it| it.strip_prefix(['+', '-'])).map(str::to_owned));
            }
        }
        let first = changes.iter().take(MOST_NAMES).map(|change| one_line(&change.path)).collect();
        Self {
            text: texts.join("\n").to_lowercase(),
            changed: Changed { count: changes.len(), first },
            notes: step.notes.len(),
        }
    }
}

impl Contents {
    /// A step's content. It is read again if it was cached with fewer than `notes` notes.
    fn of(&self, client: &Client, id: Id, notes: usize) -> Result<Arc<Content>> {
        if let Some(known) = self.0.lock().0.get(&id).filter(|known| known.notes >= notes) {
            return Ok(known.clone());
        }
        let mut request = api::Show::new(id.to_string());
        request.work_only = true;
        let content = Arc::new(match client.call(&request) {
            // `gc` has just removed it.
            Err(error) if error.kind == ErrorKind::NotFound => Content::default(),
            shown => shown?.into(),
        });
        let (all, bytes) = &mut *self.0.lock();
        if *bytes < MOST_KEPT_BYTES {
            *bytes += content.text.len();
            all.insert(id, content.clone());
        }
        Ok(content)
    }

    /// `steps` are those still to be searched, each with the number of its notes.
    pub fn find(&self, client: &Client, Find { text, from }: Find, steps: &[(Id, usize)]) -> Result<Found> {
        let (text, start, mut hits) = (text.to_lowercase(), Instant::now(), Vec::new());
        for (place, (id, notes)) in (from..).zip(steps) {
            if start.elapsed() > TIME_FOR_A_CALL {
                return Ok(Found { hits, next: Some(place) });
            }
            hits.extend(self.of(client, *id, *notes)?.text.contains(&text).then_some(*id));
        }
        Ok(Found { hits, next: None })
    }

    /// The files that these steps changed, for as many of them as there is time for.
    pub fn changed(&self, client: &Client, steps: Vec<Id>) -> Result<Vec<(Id, Changed)>> {
        let start = Instant::now();
        let in_time = steps.into_iter().take_while(|_| start.elapsed() < TIME_FOR_A_CALL);
        in_time.map(|id| Ok((id, self.of(client, id, 0)?.changed.clone()))).collect()
    }
}
