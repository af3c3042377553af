//! Where the parts of a request's JSON lie, so that one can be edited and every other byte left as it is.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

/// A field that is smaller isn't worth a piece of its own.
const LEAST_PIECE: usize = 256;

pub type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub fn fields(value: &RawValue) -> Fields<'_> {
    serde_json::from_str(value.get()).unwrap_or_default()
}

pub fn items(value: &RawValue) -> Vec<&RawValue> {
    serde_json::from_str(value.get()).unwrap_or_default()
}

pub fn read<T: DeserializeOwned>(fields: &Fields, name: &str) -> Option<T> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}

pub fn is_string(value: &RawValue) -> bool {
    value.get().starts_with('"')
}

/// A body that is no JSON object has no fields.
pub struct Layout<'a> {
    pub body: &'a [u8],
    pub fields: Fields<'a>,
    /// The one message of a Responses request may be a string, and not in a list.
    pub messages: Vec<&'a RawValue>,
}

/// Bytes to put in the place of others.
pub type Edit = (Range<usize>, String);

impl<'a> Layout<'a> {
    pub fn of(body: &'a [u8]) -> Self {
        let fields: Fields = serde_json::from_slice(body).unwrap_or_default();
        let messages = match fields.get("messages").or(fields.get("input")) {
            Some(text) if is_string(text) => vec![*text],
            list => list.copied().map(items).unwrap_or_default(),
        };
        Self { body, fields, messages }
    }

    /// `part` is from this body.
    pub fn span(&self, part: &RawValue) -> Range<usize> {
        let start = part.get().as_ptr() as usize - self.body.as_ptr() as usize;
        start..start + part.get().len()
    }

    pub fn before(&self, part: &RawValue, text: String) -> Edit {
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
