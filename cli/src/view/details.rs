//! One step, or the difference between two, as plain text in blocks that the page sets out.

use anyhow::Result;
use coppice_runtime::api::{self, Change, ChangeKind, Patch, Shown};
use coppice_runtime::effect::Effect;
use coppice_runtime::model::{Message, ModelRequest, Order, ToolCall};
use coppice_runtime::session::{Sender, StateUpdate};
use coppice_runtime::{Client, Event, Id};
use indicatif::{HumanBytes, HumanCount};
use serde::{Deserialize, Serialize};

use crate::render::{self, one_line, printable};

/// Of one text, and of one file's patch.
const MOST_BYTES: usize = 64 << 10;
const MOST_FILES: usize = 500;
const MOST_BLOCKS: usize = 500;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AskStep {
    id: Id,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AskDiff {
    from: Id,
    to: Id,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// What the model is told by anyone but a tool.
    Prompt,
    Reply,
    Call,
    Output,
    Failure,
    Refusal,
    Note,
    Event,
}

#[derive(Serialize)]
struct Block {
    kind: Kind,
    title: String,
    text: String,
    /// Before the text was clipped.
    lines: usize,
}

#[derive(Serialize)]
struct File {
    path: String,
    change: ChangeKind,
    insertions: u64,
    deletions: u64,
    patch: String,
}

#[derive(Serialize)]
pub struct Files {
    count: usize,
    /// A line on the changes that are no part of the work.
    left_out: Option<String>,
    first: Vec<File>,
}

#[derive(Serialize)]
pub struct Details {
    blocks: Vec<Block>,
    gaps: Vec<String>,
    processes: Vec<(i32, String)>,
    files: Files,
}

/// With both its ends, which is where a long output says most.
fn clipped(text: &str) -> String {
    let text = text.trim_end_matches(['\r', '\n']);
    let shown = |part: &str| printable(&part.replace("\r\n", "\n"));
    if text.len() <= MOST_BYTES {
        return shown(text);
    }
    let (head, tail) = (text.floor_char_boundary(MOST_BYTES / 2), text.ceil_char_boundary(text.len() - MOST_BYTES / 2));
    let left_out = HumanBytes((tail - head) as u64);
    format!(
        "{}\n[{left_out} left out here, which the command line prints]\n{}",
        shown(&text[..head]),
        shown(&text[tail..])
    )
}

fn block(kind: Kind, title: &str, text: &str) -> Block {
    Block { kind, title: render::brief(title), text: clipped(text), lines: text.lines().count() }
}

fn call(call: &ToolCall) -> Block {
    block(Kind::Call, &format!("Call of {}", call.name), &render::arguments_of(call))
}

fn result(text: &str, is_error: bool) -> Block {
    if is_error { block(Kind::Failure, "Tool error", text) } else { block(Kind::Output, "Tool result", text) }
}

fn message(message: &Message) -> Vec<Block> {
    let said = match &*message.role {
        "tool" => result(&message.text, message.is_error),
        "assistant" => block(Kind::Reply, "Model", &message.text),
        "user" => block(Kind::Prompt, "User", &message.text),
        _ => block(Kind::Prompt, "System", &message.text),
    };
    [said].into_iter().chain(message.tool_calls.iter().map(call)).collect()
}

/// What is new to the model in the step's request.
fn new_messages(client: &Client, shown: &Shown) -> Result<Vec<Message>> {
    let (step, mut request) = (shown.step.commit.step, api::Transcript::new(shown.step.id.to_string()));
    request.after_step = step.saturating_sub(1);
    Ok(client.call(&request)?.into_iter().filter(|call| call.step == step).flat_map(|call| call.messages).collect())
}

fn blocks(client: &Client, shown: &Shown) -> Result<Vec<Block>> {
    let events = Vec::from_iter(shown.step.commit.events.iter().flat_map(Event::with_undone));
    // A cell's command and streams are the session's plumbing.
    let is_cell = events.iter().any(|event| matches!(event, Event::Action(_) | Event::Observation(_)));
    let streams = || {
        let both = [(Kind::Output, "Standard output", &shown.stdout), (Kind::Failure, "Standard error", &shown.stderr)];
        both.into_iter()
            .filter(|(.., text)| !text.is_empty() && !is_cell)
            .map(|(kind, title, text)| block(kind, title, text))
    };
    let (mut all, mut has_streams, mut has_messages) = (Vec::new(), false, false);
    for event in events.into_iter().chain(&shown.step.notes) {
        let described = |kind| render::describe_whole(event).map(|text| block(kind, "", &text));
        match event {
            Event::Command { .. } | Event::Outcome { .. } if is_cell => {}
            Event::Command { command, .. } => all.push(block(Kind::Call, "Command", &command.to_string())),
            Event::Spawned(spawned) => all.push(block(Kind::Call, "Command", &spawned.command.to_string())),
            Event::Outcome { .. } | Event::AgentStreams { .. } | Event::SpawnedStreams { .. } => {
                let unrecorded = render::unrecorded(&shown.step).map(|remark| block(Kind::Event, "", &remark));
                all.extend(streams().chain(unrecorded).filter(|_| !has_streams).chain(described(Kind::Event)));
                has_streams = true;
            }
            Event::BackgroundOutput { .. } => {
                all.push(block(Kind::Output, "Output of earlier jobs", &shown.background_output))
            }
            Event::ModelRequest(ModelRequest { prefix_break, .. }) => {
                if !std::mem::replace(&mut has_messages, true) {
                    all.extend(new_messages(client, shown)?.iter().flat_map(message));
                }
                all.extend(described(if prefix_break.is_some() { Kind::Failure } else { Kind::Event }));
            }
            Event::ModelResponse(answer) if !answer.response.is_success() || answer.response.error.is_some() => {
                all.extend(described(Kind::Failure))
            }
            Event::ModelResponse(answer) => {
                all.push(block(Kind::Reply, &render::response_heading(answer), &answer.text))
            }
            Event::ToolCall { call: called, .. } => all.push(call(called)),
            Event::Steered(Order::Say { text }) => all.push(block(Kind::Prompt, "Said", text)),
            Event::Observation(told) if told.from == Sender::Cell => all.push(result(&told.text, told.is_error)),
            Event::Observation(told) => {
                all.push(block(Kind::Prompt, if told.from == Sender::User { "User" } else { "Message" }, &told.text));
            }
            Event::Action(action) => {
                all.push(block(Kind::Reply, &action.model, &action.text));
                all.extend(action.tool_calls.iter().map(call));
            }
            Event::StateUpdate(StateUpdate::Failed { .. }) => all.extend(described(Kind::Failure)),
            Event::StateUpdate(StateUpdate::Started { system, .. }) => all.push(block(Kind::Prompt, "System", system)),
            Event::Refused { effect: Effect::Step { .. }, by, reason } => {
                all.push(block(Kind::Refusal, &format!("Undone by {by}"), reason));
            }
            Event::Refused { .. } | Event::Answered { .. } | Event::LimitReached { .. } | Event::UserLacking { .. } => {
                all.extend(described(Kind::Refusal))
            }
            Event::Scored { status, output, .. } => {
                let mut summary = event.clone();
                if let Event::Scored { output, .. } = &mut summary {
                    output.clear();
                }
                all.extend(render::describe_whole(&summary).map(|text| block(Kind::Note, "", &text)));
                let kind = if *status == Some(0) { Kind::Output } else { Kind::Failure };
                all.extend((!output.is_empty()).then(|| block(kind, "The check's output", output)));
            }
            Event::Decided { .. } | Event::Feedback { .. } => all.extend(described(Kind::Note)),
            Event::FilesChanged { .. } => {}
            _ => all.extend(described(Kind::Event)),
        }
    }
    if let Some(excess) = all.len().checked_sub(MOST_BLOCKS).filter(|excess| *excess > 0) {
        let gap = block(
            Kind::Event,
            "",
            &format!("[{} events left out: `coppice show` prints all]", HumanCount(excess as u64)),
        );
        all.splice(MOST_BLOCKS / 2..MOST_BLOCKS / 2 + excess, [gap]);
    }
    Ok(all)
}

fn files(mut changes: Vec<Change>) -> Files {
    let left_out = Change::keep_work(&mut changes).map(|line| one_line(&line));
    let file = |change: &Change| {
        let (insertions, deletions, mut patch) = match &change.patch {
            Some(Patch::Text { hunks, insertions, deletions }) => {
                (*insertions, *deletions, clipped(&hunks.to_string()))
            }
            _ => (0, 0, "Binary, or too large to compare".to_owned()),
        };
        if let Some((old, new)) = change.old_mode.zip(change.new_mode).filter(|(old, new)| old != new) {
            patch.insert_str(0, &format!("Mode {old:o}, now {new:o}\n"));
        }
        File { path: one_line(&change.path), change: change.change, insertions, deletions, patch }
    };
    Files { count: changes.len(), left_out, first: changes.iter().take(MOST_FILES).map(file).collect() }
}

pub fn of_step(client: &Client, AskStep { id }: AskStep) -> Result<Details> {
    let mut request = api::Show::new(id.to_string());
    request.work_only = true;
    let shown = client.call(&request)?;
    Ok(Details {
        blocks: blocks(client, &shown)?,
        gaps: shown.step.commit.gaps.iter().map(|gap| one_line(&gap.to_string())).collect(),
        processes: shown.programs.iter().map(|(pid, name)| (*pid, one_line(name))).collect(),
        files: files(shown.changes),
    })
}

pub fn between(client: &Client, AskDiff { from, to }: AskDiff) -> Result<Files> {
    let mut request = api::Diff::new(to.to_string());
    (request.from, request.with_patches, request.work_only) = (Some(from.to_string()), true, true);
    Ok(files(client.call(&request)?))
}
