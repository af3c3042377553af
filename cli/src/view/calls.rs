//! A tool call's arguments for a person to read. Agents' tools for editing differ only in the names of their fields.

use coppice_runtime::model::ToolCall;
use coppice_trace::diff_lines;
use serde_json::Value;

use super::text::with_line_endings;
use crate::render;

const REPLACEMENTS: [[&str; 2]; 4] =
    [["old_string", "new_string"], ["oldString", "newString"], ["old_str", "new_str"], ["oldText", "newText"]];
const WHOLE_FILES: [&str; 2] = ["content", "file_text"];

pub struct Readable {
    /// A line or more for each argument that the diff doesn't show.
    pub text: String,
    pub diff: Option<String>,
}

fn diff(old: &str, new: &str) -> String {
    let lines = diff_lines(old.as_bytes(), new.as_bytes());
    let signed = lines
        .iter_all_changes()
        .map(|line| format!("{}{}\n", line.tag(), line.to_string_lossy().trim_end_matches('\n')));
    with_line_endings(&String::from_iter(signed)).0
}

/// Takes the fields that describe an edit out of some arguments.
fn take_edit(arguments: &mut Value) -> Option<String> {
    let fields = arguments.as_object_mut()?;
    let (names, edit) =
        if let Some(pair) = REPLACEMENTS.iter().find(|pair| pair.iter().all(|it| fields.contains_key(*it))) {
            (&pair[..], diff(fields[pair[0]].as_str()?, fields[pair[1]].as_str()?))
        } else if let Some(Value::Array(edits)) = fields.get("edits") {
            let all = edits.clone().iter_mut().map(take_edit).collect::<Option<Vec<_>>>()?;
            (&["edits"][..], all.join("@@\n"))
        } else {
            let has_path = fields.keys().any(|name| name.to_lowercase().ends_with("path"));
            let name = WHOLE_FILES.iter().find(|name| has_path && fields.contains_key(**name))?;
            (std::slice::from_ref(name), diff("", fields[*name].as_str()?))
        };
    fields.retain(|name, _| !names.contains(&&**name));
    Some(edit)
}

pub fn readable(call: &ToolCall) -> Readable {
    let sole = render::arguments_of(call);
    if sole.trim_start().starts_with("*** Begin Patch") {
        return Readable { text: String::new(), diff: Some(sole) };
    }
    let mut arguments = serde_json::from_str(&call.arguments).unwrap_or_default();
    let diff = take_edit(&mut arguments);
    let field = |(name, value): (&String, &Value)| match value.as_str() {
        Some(text) => format!("{name}: {}\n", text.trim_end().replace('\n', "\n  ")),
        None => format!("{name}: {value}\n"),
    };
    match arguments.as_object().filter(|_| sole == call.arguments) {
        Some(fields) => Readable { text: fields.iter().map(field).collect(), diff },
        None => Readable { text: sole, diff },
    }
}
