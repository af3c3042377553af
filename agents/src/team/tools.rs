//! The team's tools, as the words of a command and over MCP.

use anyhow::{Context, Result, bail, ensure};
use coppice_runtime::Error;
use serde::Deserialize;
use serde_json::{Map, Value, json};

const MCP_VERSIONS: [&str; 4] = ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"];

/// Each with its parameters and what it does. One that may be left out ends with `?`, or starts with `--`.
const TOOLS: [(&str, &str, &str); 18] = [
    ("status", "", "Your name, the main line, the budget, and the claims that hold"),
    ("board", "count?", "The latest entries"),
    ("board_grep", "query", "Searches all entries: words and \"phrases\", with AND and OR"),
    ("read", "entry", "An entry such as e12, with its detail and evidence"),
    (
        "post",
        "type text --detail --evidence",
        "Adds one line of type OBSERVED, FACT, FAIL or PATCH_SUMMARY (files= | idea= | evidence=). Evidence is a command that shows it on your files.",
    ),
    (
        "claim",
        "text --files",
        "Says what you are working on. Files are paths with commas between. Claim it again before it expires.",
    ),
    ("release", "entry?", "Gives up one of your claims, or all"),
    ("say", "text", "Writes to the channel, which each worker reads at the start of a turn"),
    ("dm", "worker text", "Reaches one worker, such as w3, at once"),
    ("propose", "title --evidence", "Has your changes merged into the main line, if the check allows"),
    ("draft", "title --evidence", "Shows your changes to your peers without merging them"),
    ("show", "proposal?", "A proposal such as p7 with its diff and comments, or a list of the latest"),
    ("comment", "proposal text", "Comments on a proposal, and tells its author"),
    (
        "try",
        "target command?",
        "Runs a command in a throwaway fork of main, a proposal or an entry. Without one it runs that evidence again, or else the check.",
    ),
    ("cat", "target path", "A file as main, a proposal or an entry has it"),
    (
        "sync",
        "--conflicts",
        "Merges the main line into your files. With conflicts as main or mine, such a file becomes the main line's or stays yours.",
    ),
    (
        "take",
        "target --conflicts",
        "Merges the work that a proposal or an entry's evidence has into your files, to go on from there",
    ),
    ("done", "", "Says that nothing is left for you to do"),
];

#[derive(Deserialize)]
#[serde(tag = "tool", rename_all = "snake_case", deny_unknown_fields)]
pub enum Tool {
    Help,
    Status,
    Board { count: Option<String> },
    BoardGrep { query: String },
    Read { entry: String },
    Post { r#type: String, text: String, detail: Option<String>, evidence: Option<String> },
    Claim { text: String, files: Option<String> },
    Release { entry: Option<String> },
    Say { text: String },
    Dm { worker: String, text: String },
    Propose { title: String, evidence: Option<String> },
    Draft { title: String, evidence: Option<String> },
    Show { proposal: Option<String> },
    Comment { proposal: String, text: String },
    Try { target: String, command: Option<String> },
    Cat { target: String, path: String },
    Sync { conflicts: Option<String> },
    Take { target: String, conflicts: Option<String> },
    Done,
}

fn bare(parameter: &str) -> &str {
    parameter.trim_matches(['-', '?'])
}

fn usage(name: &str, parameters: &str) -> String {
    parameters.split_whitespace().fold(format!("team {name}"), |text, parameter| match bare(parameter).to_uppercase() {
        value if parameter.starts_with('-') => format!("{text} [{parameter} {value}]"),
        value if parameter.ends_with('?') => format!("{text} [{value}]"),
        value => format!("{text} {value}"),
    })
}

pub fn help() -> String {
    Vec::from_iter(TOOLS.iter().map(|(name, parameters, about)| format!("{}\n    {about}", usage(name, parameters))))
        .join("\n")
}

fn from_arguments(name: &str, mut arguments: Map<String, Value>) -> Result<Tool> {
    arguments.insert("tool".to_owned(), name.into());
    Ok(serde_json::from_value(arguments.into())?)
}

/// Reads the words of a `team` command. The last parameter takes the words that are left over.
pub fn from_words(words: &[&str]) -> Result<Tool> {
    let [name, rest @ ..] = words else { return Ok(Tool::Help) };
    if ["help", "--help", "-h"].contains(name) || rest == ["--help"] {
        return Ok(Tool::Help);
    }
    let (_, parameters, _) = TOOLS
        .iter()
        .find(|tool| tool.0 == *name)
        .with_context(|| format!("there is no tool {name:?}; see `team help`"))?;
    let (options, places): (Vec<_>, Vec<_>) =
        parameters.split_whitespace().partition(|parameter| parameter.starts_with('-'));
    let read = || {
        let (mut arguments, mut loose, mut rest) = (Map::new(), Vec::new(), rest.iter().copied());
        while let Some(word) = rest.next() {
            let (option, value) = word.split_once('=').map_or((word, None), |(option, value)| (option, Some(value)));
            if options.contains(&option) {
                arguments.insert(
                    bare(option).to_owned(),
                    value.or_else(|| rest.next()).with_context(|| format!("{option} needs a value"))?.into(),
                );
            } else if word.starts_with("--") && !word.contains(' ') && *name != "try" {
                bail!("there is no option {option}");
            } else {
                loose.push(word);
            }
        }
        ensure!(loose.is_empty() || !places.is_empty(), "it takes no words");
        let mut values =
            Vec::from_iter(loose.drain(..loose.len().min(places.len().saturating_sub(1))).map(str::to_owned));
        values.extend((!loose.is_empty()).then(|| loose.join(" ")));
        arguments.extend(places.iter().zip(values).map(|(place, value)| (bare(place).to_owned(), value.into())));
        from_arguments(name, arguments)
    };
    read().with_context(|| format!("expected {}", usage(name, parameters)))
}

/// The answer to one line of MCP. It is empty for a notification.
pub fn answer_mcp(line: &str, perform: impl FnOnce(Tool) -> Result<String>) -> String {
    let failure = |id: &Value, code: i32, message: &str| {
        json!({ "jsonrpc": "2.0", "id": id, "error": { "code": code, "message": message } }).to_string()
    };
    let Ok(message) = serde_json::from_str::<Value>(line) else {
        return if line.trim().is_empty() { String::new() } else { failure(&Value::Null, -32700, "that is no JSON") };
    };
    let (id, parameters) = (&message["id"], &message["params"]);
    let result = match message["method"].as_str().filter(|_| !id.is_null()) {
        None => return String::new(),
        Some("ping") => json!({}),
        Some("initialize") => {
            let version = MCP_VERSIONS
                .into_iter()
                .find(|version| parameters["protocolVersion"] == *version)
                .unwrap_or(MCP_VERSIONS[0]);
            let server = json!({ "name": "team", "version": env!("CARGO_PKG_VERSION") });
            json!({ "protocolVersion": version, "capabilities": { "tools": {} }, "serverInfo": server })
        }
        Some("tools/list") => {
            let tools = TOOLS.iter().map(|(name, parameters, about)| {
                let properties = Value::from_iter(parameters.split_whitespace().map(|each| (bare(each), json!({ "type": "string" }))));
                let required = Vec::from_iter(parameters.split_whitespace().filter(|each| bare(each) == *each));
                json!({ "name": name, "description": about, "inputSchema": { "type": "object", "properties": properties, "required": required } })
            });
            json!({ "tools": Vec::from_iter(tools) })
        }
        Some("tools/call") => {
            let (name, arguments) =
                (parameters["name"].as_str().unwrap_or_default(), parameters["arguments"].as_object());
            let outcome = from_arguments(name, arguments.cloned().unwrap_or_default()).and_then(perform);
            let (is_error, text) = (outcome.is_err(), outcome.unwrap_or_else(|error| Error::from(error).message));
            json!({ "content": [{ "type": "text", "text": text }], "isError": is_error })
        }
        Some(_) => return failure(id, -32601, "there is no such method"),
    };
    json!({ "jsonrpc": "2.0", "id": id, "result": result }).to_string()
}
