//! Where the parts of a request's JSON lie, so that one can be edited and every other byte left as it is.

use std::ops::Range;

use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use crate::codec::{Codec, Delivery, codec};
use crate::endpoint::Endpoint;

/// A field that is smaller isn't worth a piece of its own.
const LEAST_PIECE: usize = 256;

/// An object's fields, in their order.
pub type Fields<V> = IndexMap<String, V>;

pub(crate) fn fields(value: &RawValue) -> Fields<&RawValue> {
    serde_json::from_str(value.get()).unwrap_or_default()
}

pub(crate) fn items(value: &RawValue) -> Vec<&RawValue> {
    serde_json::from_str(value.get()).unwrap_or_default()
}

pub(crate) fn read<T: DeserializeOwned>(fields: &Fields<&RawValue>, name: &str) -> Option<T> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}

/// Whether a body has a field of this name, as any client writes it. An agent could hide one with an escape, so no guard
/// may go by this.
pub fn mentions(body: &[u8], name: &str) -> bool {
    memchr::memmem::find(body, format!("\"{name}\"").as_bytes()).is_some()
}

pub(crate) fn is_string(value: &RawValue) -> bool {
    value.get().starts_with('"')
}

pub fn raw(value: &impl serde::Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("its keys are strings")
}

/// Sets a field, or with null takes it out.
pub(crate) fn set(fields: &mut Fields<Box<RawValue>>, name: &str, value: &Value) {
    match value {
        Value::Null => drop(fields.shift_remove(name)),
        value => drop(fields.insert(name.to_owned(), raw(value))),
    }
}

/// Sets a field of the object `parent`, which is made if there is none.
pub(crate) fn set_within(fields: &mut Fields<Box<RawValue>>, parent: &str, name: &str, value: &Value) {
    let mut inner = fields.get(parent).and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default();
    set(&mut inner, name, value);
    fields.insert(parent.to_owned(), raw(&inner));
}

/// A request for a model's next message. A body that is no JSON object has no fields.
pub struct Layout<'a> {
    pub endpoint: &'a Endpoint,
    pub body: &'a [u8],
    pub fields: Fields<&'a RawValue>,
    /// A sole one may stand in no list.
    pub messages: Vec<&'a RawValue>,
}

/// Bytes to put in the place of others.
pub type Edit = (Range<usize>, String);

impl<'a> Layout<'a> {
    pub fn of(endpoint: &'a Endpoint, body: &'a [u8]) -> Self {
        let fields: Fields<&RawValue> = serde_json::from_slice(body).unwrap_or_default();
        let messages = match fields.get(codec(endpoint.protocol).messages_field()) {
            Some(sole) if sole.get().starts_with(['"', '{']) => vec![*sole],
            list => list.copied().map(items).unwrap_or_default(),
        };
        Self { endpoint, body, fields, messages }
    }

    pub fn codec(&self) -> &'static dyn Codec {
        codec(self.endpoint.protocol)
    }

    pub fn model(&self) -> Option<String> {
        self.codec().model(self)
    }

    pub fn is_streamed(&self) -> bool {
        self.codec().delivery(self) != Delivery::Whole
    }

    /// The edit that puts another name in the field `model`, if the body has that field.
    pub(crate) fn with_model_field(&self, model: &str) -> Vec<Edit> {
        Vec::from_iter(self.fields.get("model").map(|old| (self.span(old), Value::from(model).to_string())))
    }

    /// The body with other top-level fields. Those that stay keep their values' bytes and their order.
    pub fn rewritten(&self, change: impl FnOnce(&mut Fields<Box<RawValue>>)) -> Vec<u8> {
        let mut fields = self.fields.iter().map(|(name, value)| (name.clone(), (*value).to_owned())).collect();
        change(&mut fields);
        raw(&fields).get().into()
    }

    /// Each of its messages as JSON that can stand in a list.
    pub fn items(&self) -> impl Iterator<Item = String> {
        let [before, after] = self.codec().around_sole_message();
        self.messages
            .iter()
            .map(move |raw| if is_string(raw) { format!("{before}{raw}{after}") } else { raw.to_string() })
    }

    /// The edits that make a list of a sole message. The first comes before what else is put after that message.
    pub fn as_list(&self) -> Option<[Edit; 3]> {
        let sole = self.fields.get(self.codec().messages_field()).filter(|field| !field.get().starts_with('['))?;
        let [before, after] = if is_string(sole) { self.codec().around_sole_message() } else { ["", ""] };
        Some([self.after(sole, after.into()), self.before(sole, format!("[{before}")), self.after(sole, "]".into())])
    }

    /// `part` is from this body.
    pub fn span(&self, part: &RawValue) -> Range<usize> {
        let start = part.get().as_ptr() as usize - self.body.as_ptr() as usize;
        start..start + part.get().len()
    }

    fn before(&self, part: &RawValue, text: String) -> Edit {
        (self.span(part).start..self.span(part).start, text)
    }

    pub fn after(&self, part: &RawValue, text: String) -> Edit {
        (self.span(part).end..self.span(part).end, text)
    }

    /// Edits at one place keep their order.
    pub fn edited(&self, mut edits: Vec<Edit>) -> Vec<u8> {
        edits.sort_by_key(|(range, _)| (range.start, range.end));
        let (mut bytes, mut done) = (Vec::with_capacity(self.body.len() + 1024), 0);
        for (range, text) in edits {
            bytes.extend(&self.body[done..range.start]);
            bytes.extend(text.as_bytes());
            done = range.end;
        }
        bytes.extend(&self.body[done..]);
        bytes
    }

    /// The body in pieces that the next request will have too: a strand of messages, and one for each large field.
    pub fn strands(&self) -> Vec<Vec<&'a [u8]>> {
        let messages: Vec<_> = self.messages.iter().map(|message| self.span(message)).collect();
        let of_messages = messages.first().map(|first| (first.start, messages.iter().map(|each| each.end).collect()));
        let others = self.fields.values().map(|value| self.span(value)).filter(|span| {
            span.len() >= LEAST_PIECE && messages.first().is_none_or(|first| !span.contains(&first.start))
        });
        let mut cuts: Vec<(usize, Vec<usize>)> =
            others.map(|span| (span.start, vec![span.end])).chain(of_messages).collect();
        cuts.sort();
        let mut done = 0;
        let mut up_to = |end| &self.body[std::mem::replace(&mut done, end)..end];
        let mut strands = Vec::new();
        for (start, ends) in cuts {
            strands.push(vec![up_to(start)]);
            strands.push(ends.into_iter().map(&mut up_to).collect());
        }
        strands.push(vec![up_to(self.body.len())]);
        strands
    }
}
