//! Messages that the agent doesn't know of, and so have to be put into each of its later requests.

use std::cell::OnceCell;

use coppice_protocols::conversation::Message;
use coppice_protocols::layout::{self, Edit, Layout};
use coppice_protocols::reply::user_message;
use coppice_trace::Id;
use coppice_trace::model::Protocol;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

#[derive(Clone, Serialize, Deserialize)]
pub struct Splice {
    pub text: String,
    /// Whether the text is JSON, of a turn that the agent never saw and what came of it, and not a user's words.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_turn: bool,
    /// The request that had it first.
    pub call: u64,
    /// How many messages came before it there, and how many turns of the model.
    place: usize,
    turns: usize,
    /// The message before it, and the last tool result in that.
    anchor: Id,
    result: Option<String>,
    /// The messages before the model's first, which tell one conversation from another: their number and hash.
    opening: (usize, Id),
}

/// Reads each message only when it is asked for.
struct Messages<'a>(&'a Layout<'a>, Vec<OnceCell<Message>>);

impl<'a> Messages<'a> {
    fn of(layout: &'a Layout) -> Self {
        Self(layout, layout.messages.iter().map(|_| OnceCell::new()).collect())
    }

    fn len(&self) -> usize {
        self.1.len()
    }

    fn at(&self, index: usize) -> &Message {
        self.1[index].get_or_init(|| Message::parse(self.0.messages[index]))
    }

    fn hash(&self, indices: impl Iterator<Item = usize>) -> Id {
        Id::of(indices.map(|index| self.at(index).render(true)).collect::<String>().as_bytes())
    }

    /// Without instructions, in which agents put the time.
    fn opening(&self, count: usize) -> (usize, Id) {
        (count, self.hash((0..count.min(self.len())).filter(|index| !self.at(*index).is_instruction())))
    }

    /// Where each turn of the model starts.
    fn turns(&self) -> impl Iterator<Item = usize> {
        (0..self.len())
            .filter(|index| self.at(*index).is_the_models() && (*index == 0 || !self.at(index - 1).is_the_models()))
    }

    /// After all but the start of an answer that the agent has put in the model's mouth.
    fn end(&self) -> usize {
        (0..self.len()).rfind(|index| !self.at(*index).is_the_models()).map_or(0, |last| last + 1)
    }
}

impl Splice {
    /// None if the request has no message to put it after.
    pub fn at_end(layout: &Layout, text: &str, call: u64) -> Option<Self> {
        let messages = Messages::of(layout);
        let place = messages.end();
        let last = place.checked_sub(1)?;
        Some(Self {
            text: text.to_owned(),
            is_turn: false,
            call,
            place,
            turns: messages.turns().filter(|start| *start < place).count(),
            anchor: messages.hash(last..place),
            result: messages.at(last).result_ids().last().map(str::to_owned),
            opening: messages.opening(messages.turns().next().unwrap_or(place)),
        })
    }

    /// How many messages go before it. None in another conversation, or one that was summarised past it.
    fn place_in(&self, messages: &Messages) -> Option<usize> {
        let is_same_conversation = messages.opening(self.opening.0) == self.opening;
        let is_after_anchor = |place: &usize| messages.hash(place - 1..*place) == self.anchor;
        let is_in_place = self.place <= messages.len() && is_after_anchor(&self.place);
        let nearest = |is_it: &dyn Fn(&usize) -> bool| {
            (1..=messages.len()).filter(is_it).min_by_key(|place| place.abs_diff(self.place))
        };
        let place = match (&self.result, is_same_conversation) {
            (Some(_), _) | (_, true) if is_in_place => self.place,
            // The agent has dropped early messages, or shortened old results.
            (Some(id), true) => nearest(&|place| messages.at(place - 1).result_ids().any(|each| each == id))?,
            (Some(_), false) => nearest(&is_after_anchor)?,
            (None, true) => nearest(&is_after_anchor).or_else(|| {
                // The message was for that one request, as a reminder is.
                let mut starts = messages.turns().chain([messages.end()]);
                starts.nth(self.turns).filter(|start| *start > 0)
            })?,
            (None, false) => return None,
        };
        // Nothing may come between a call and its results.
        (place..=messages.len())
            .find(|place| *place == messages.len() || messages.at(*place).result_ids().next().is_none())
    }

    fn message(&self, protocol: Protocol) -> String {
        if self.is_turn { self.text.clone() } else { user_message(protocol, &self.text) }
    }

    fn starts_with_the_model(&self) -> bool {
        let first = || serde_json::Deserializer::from_str(&self.text).into_iter::<&RawValue>().next()?.ok();
        self.is_turn && first().is_some_and(|first| Message::parse(first).is_the_models())
    }

    pub fn into_turn(self) -> Self {
        Self { is_turn: true, ..self }
    }
}

pub fn edits(splices: &[Splice], layout: &Layout, protocol: Protocol) -> Vec<Edit> {
    let messages = Messages::of(layout);
    // Anthropic refuses a user's message that follows a system message. A turn of the model's must follow it, since its
    // thoughts are bound to all that came before them.
    let may_precede = |index: &usize| protocol != Protocol::Messages || !messages.at(*index).is_instruction();
    let mut last_turn_place = None;
    let edit = |splice: &Splice| {
        let place = splice.place_in(&messages)?;
        if splice.starts_with_the_model() {
            last_turn_place = Some(place);
        }
        let last = if last_turn_place == Some(place) { place - 1 } else { (0..place).rfind(may_precede)? };
        Some(layout.after(layout.messages[last], format!(",{}", splice.message(protocol))))
    };
    let mut edits: Vec<_> = splices.iter().filter_map(edit).collect();
    if let Some(text) = layout.fields.get("input").filter(|input| layout::is_string(input) && !edits.is_empty()) {
        edits.insert(0, layout.after(text, "}".to_owned()));
        edits.extend([
            layout.before(text, r#"[{"role":"user","content":"#.to_owned()),
            layout.after(text, "]".to_owned()),
        ]);
    }
    edits
}
