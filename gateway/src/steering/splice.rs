//! Messages that the agent doesn't know of, and so have to be put into each of its later requests.

use std::cell::OnceCell;

use coppice_protocols::conversation::Message;
use coppice_protocols::layout::{Edit, Layout};
use coppice_protocols::reply::Withheld;
use coppice_trace::Id;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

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
    /// What its request went on from, if the server keeps the history. Only a request from there can lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    position: Option<String>,
    /// Whether the server has its request's own messages already, so that it takes their place.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    replaces_request: bool,
    /// Whether it went into a request that failed, or into one without tools, which may have been a side request. The next
    /// request with tools settles that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_be_unread: bool,
    /// The request whose failure would leave a user's message unread.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub carried_by: Option<u64>,
    /// The top-level fields that its request needs with it.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub fields: Map<String, Value>,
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
        self.1[index].get_or_init(|| Message::parse(self.0.codec(), self.0.messages[index]))
    }

    fn hash(&self, indices: impl Iterator<Item = usize>) -> Id {
        Id::of(indices.map(|index| self.at(index).render(true)).collect::<String>().as_bytes())
    }

    /// `count`, and a hash of that many messages from the start. Instructions are left out, as agents put the time there.
    fn opening(&self, count: usize) -> (usize, Id) {
        (count, self.hash((0..count.min(self.len())).filter(|index| !self.at(*index).is_instruction())))
    }

    /// The id of the last result in a message. None if it is only the tool's name, which other conversations have too.
    fn last_result_id(&self, index: usize) -> Option<String> {
        let is_name = |id: &str| index > 0 && self.at(index - 1).calls().any(|call| call.name == id);
        self.at(index).result_ids().last().filter(|id| !is_name(id)).map(str::to_owned)
    }

    /// Where each turn of the model starts.
    fn turns(&self) -> impl Iterator<Item = usize> {
        (0..self.len())
            .filter(|index| self.at(*index).is_the_models() && (*index == 0 || !self.at(index - 1).is_the_models()))
    }

    /// Where a new message goes: at the end, but before an answer that the agent has prefilled.
    fn end(&self) -> usize {
        (0..self.len()).rfind(|index| !self.at(*index).is_the_models()).map_or(0, |last| last + 1)
    }
}

impl Splice {
    /// A user's message. None if the request has no message to put it after.
    pub fn at_end(layout: &Layout, position: Option<String>, call: u64, text: &str) -> Option<Self> {
        Some(Self { carried_by: Some(call), ..Self::new(layout, position, call, text) })
            .filter(|splice| splice.place > 0)
    }

    fn new(layout: &Layout, position: Option<String>, call: u64, text: &str) -> Self {
        let messages = Messages::of(layout);
        let place = messages.end();
        let last = place.checked_sub(1);
        Self {
            text: text.to_owned(),
            is_turn: false,
            call,
            place,
            turns: messages.turns().filter(|start| *start < place).count(),
            anchor: messages.hash(last.into_iter()),
            result: last.and_then(|last| messages.last_result_id(last)),
            opening: messages.opening(messages.turns().next().unwrap_or(place)),
            position,
            replaces_request: false,
            may_be_unread: false,
            carried_by: None,
            fields: Map::new(),
        }
    }

    pub fn of_turn(
        layout: &Layout,
        position: Option<String>,
        call: u64,
        Withheld { turn, outcome, fields }: Withheld,
        replaces_request: bool,
    ) -> Self {
        let text = Vec::from_iter(turn.iter().chain(&outcome).map(Value::to_string)).join(",");
        Self { is_turn: true, replaces_request, fields, ..Self::new(layout, position, call, &text) }
    }

    /// How many messages go before it. None in another conversation, or one that was summarised past it.
    fn place_in(&self, messages: &Messages) -> Option<usize> {
        if self.place == 0 {
            return None;
        }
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

    /// Whether the server will have it in the conversation of this request.
    pub fn reaches(&self, layout: &Layout, position: &Option<String>) -> bool {
        position.is_some() || self.place_in(&Messages::of(layout)).is_some()
    }

    fn message(&self, layout: &Layout) -> String {
        if self.is_turn { self.text.clone() } else { layout.codec().user_message(&self.text).to_string() }
    }

    fn starts_with_the_model(&self, layout: &Layout) -> bool {
        let first = || serde_json::Deserializer::from_str(&self.text).into_iter::<&RawValue>().next()?.ok();
        self.is_turn && first().is_some_and(|first| Message::parse(layout.codec(), first).is_the_models())
    }
}

/// The edit that gives a request these messages in the place of its own, of which it may have no list at all.
fn with_messages(layout: &Layout, messages: impl Iterator<Item = String>) -> Option<Edit> {
    let (name, list) = (layout.codec().messages_field(), format!("[{}]", Vec::from_iter(messages).join(",")));
    match layout.fields.get(name) {
        Some(own) => Some((layout.span(own), list)),
        None => layout.fields.last().map(|(_, last)| layout.after(last, format!(r#","{name}":{list}"#))),
    }
}

/// The edits that put each splice into the request `call`, if it belongs there. That request goes on from `position`.
pub fn edits(splices: &[Splice], layout: &Layout, position: &Option<String>, call: u64) -> Vec<Edit> {
    let due = Vec::from_iter(splices.iter().filter(|splice| splice.position == *position || splice.call == call));
    let messages = Messages::of(layout);
    if let Some(start) = due.iter().rposition(|splice| splice.replaces_request) {
        // An agent whose request failed may go on with another, whose items the server has yet to get.
        let is_new = due[start].place_in(&messages).is_none();
        let lacking = due[start..].iter().map(|splice| splice.message(layout));
        return Vec::from_iter(with_messages(layout, lacking.chain(layout.items().filter(|_| is_new))));
    }
    // A request may have only a prompt that the server keeps.
    let mut at_start = due.iter().filter(|splice| splice.place == 0 && splice.call == call).peekable();
    if at_start.peek().is_some() {
        return Vec::from_iter(with_messages(layout, layout.items().chain(at_start.map(|it| it.message(layout)))));
    }
    // Where a user's message can't follow a system message, a turn of the model's still must, since its thoughts are bound
    // to all that came before them.
    let may_precede = |index: &usize| layout.codec().may_follow_instruction() || !messages.at(*index).is_instruction();
    let mut last_turn_place = None;
    let edit = |splice: &Splice| {
        let place = splice.place_in(&messages)?;
        if splice.starts_with_the_model(layout) {
            last_turn_place = Some(place);
        }
        let last = if last_turn_place == Some(place) { place - 1 } else { (0..place).rfind(may_precede)? };
        Some(layout.after(layout.messages[last], format!(",{}", splice.message(layout))))
    };
    let edits = Vec::from_iter(due.into_iter().filter_map(edit));
    match layout.as_list().filter(|_| !edits.is_empty()) {
        Some([first, rest @ ..]) => [first].into_iter().chain(edits).chain(rest).collect(),
        None => edits,
    }
}
