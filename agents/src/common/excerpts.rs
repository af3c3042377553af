//! Runs in few words, for a model or a person to read.

use coppice_runtime::model::{Ending, ModelCall, Response};
use serde_json::{Value, json};

const LAST_WORDS: usize = 2000;

/// The start and the end of a text.
pub fn brief(text: &str, most: usize) -> String {
    let (text, half) = (text.trim(), most / 2);
    if text.len() <= most {
        return text.to_owned();
    }
    format!("{} [...] {}", &text[..text.floor_char_boundary(half)], &text[text.ceil_char_boundary(text.len() - half)..])
}

/// The first line that isn't blank, shortened as by [`brief`].
pub fn first_line(text: &str, most: usize) -> String {
    brief(text.trim().lines().next().unwrap_or_default(), most)
}

/// A unified diff of one file. A side that lacks it is none.
pub fn patch(path: &str, [before, after]: [Option<&str>; 2]) -> String {
    let name = |side, text: Option<&str>| text.map_or("/dev/null".to_owned(), |_| format!("{side}/{path}"));
    let lines = coppice_trace::diff_lines(before.unwrap_or_default().as_bytes(), after.unwrap_or_default().as_bytes());
    lines.unified_diff().header(&name("a", before), &name("b", after)).to_string()
}

pub fn last_words(output: &[u8]) -> String {
    String::from_utf8_lossy(&output[output.len().saturating_sub(LAST_WORDS)..]).trim().to_owned()
}

pub fn outcome_of(response: &Response) -> String {
    let words = response.error.as_ref().map(|words| format!(": {}", brief(words, 400))).unwrap_or_default();
    match (&response.ending, response.status) {
        (Ending::Failed { cause }, _) => cause.clone(),
        (_, Some(status @ 300..)) => format!("status {status}{words}"),
        _ => "the agent gave up waiting".to_owned(),
    }
}

/// What the model was told in a call, and what it answered. As JSON, nothing that an agent wrote can pass for ours.
pub fn of_call(call: &ModelCall, most: usize) -> Value {
    let told = call.messages.iter().map(|message| {
        let role = if message.is_error { "error" } else { &message.role };
        json!({ role: brief(&message.text, most) })
    });
    let mut excerpt = json!({ "step": call.step, "was_told": Vec::from_iter(told) });
    let Some(answer) = &call.response else { return excerpt };
    let calls = call.tool_calls.iter().map(|call| brief(&format!("{} {}", call.name, call.arguments), most));
    let fields = [
        ("said", (!answer.text.trim().is_empty()).then(|| json!(brief(&answer.text, most)))),
        ("called", (!call.tool_calls.is_empty()).then(|| calls.collect())),
        ("was_refused", answer.withheld.then_some(true.into())),
        ("model_error", (!answer.response.is_success()).then(|| outcome_of(&answer.response).into())),
    ];
    fields.into_iter().filter_map(|(name, value)| Some((name, value?))).for_each(|(name, value)| excerpt[name] = value);
    excerpt
}
