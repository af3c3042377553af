//! One step, as plain text in blocks that the page sets out.

use anyhow::Result;
use coppice_protocols::reply::{thinking_in, values_in};
use coppice_runtime::api::{self, Shown};
use coppice_runtime::effect::Effect;
use coppice_runtime::model::{Message, ModelResponse, Order, Source, ToolCall};
use coppice_runtime::session::{Sender, StateUpdate};
use coppice_runtime::{Client, Event, Id};
use indicatif::HumanCount;
use serde::{Deserialize, Serialize};

use super::calls::{Readable, readable};
use super::files::{Files, files};
use super::text::clipped;
use crate::render::{self, one_line};
use crate::updates::output_of;

const MOST_BLOCKS: usize = 500;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AskStep {
    id: Id,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    /// What the model is told by anyone but a tool.
    Prompt,
    /// A message that no model is known to have read.
    Unread,
    Thinking,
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
    /// Of a call that edits a file.
    diff: Option<String>,
}

#[derive(Serialize)]
pub struct Details {
    blocks: Vec<Block>,
    gaps: Vec<String>,
    processes: Vec<(i32, String)>,
    files: Files,
}

fn block(kind: Kind, title: &str, text: &str) -> Block {
    Block { kind, title: render::brief(title), text: clipped(text), lines: text.lines().count(), diff: None }
}

fn call(call: &ToolCall) -> Block {
    let Readable { text, diff } = readable(call);
    Block { diff: diff.as_deref().map(clipped), ..block(Kind::Call, &format!("Call of {}", call.name), &text) }
}

fn thinking(text: &str) -> Option<Block> {
    (!text.is_empty()).then(|| block(Kind::Thinking, "Thinking", text))
}

/// A response's blocks, after the messages that were added to its request and what the model thought.
fn response(client: &Client, step: Id, answer: &ModelResponse) -> Result<Vec<Block>> {
    let has_failed = !answer.response.is_success() || answer.response.error.is_some();
    let said = |text: &String| match answer.source {
        Source::Supplied => block(Kind::Unread, "Added to a request that no model was asked", text),
        _ if has_failed => block(Kind::Unread, "Added to a request that failed", text),
        _ => block(Kind::Prompt, "Said", text),
    };
    let mut request = api::Body::new(step.to_string());
    (request.of_response, request.call) = (true, Some(answer.call));
    let body = if answer.source == Source::Supplied { Vec::new() } else { output_of(client, &request)?.1 };
    let own = match render::describe_whole(&Event::ModelResponse(answer.clone())).filter(|_| has_failed) {
        Some(failure) => block(Kind::Failure, "", &failure),
        None => block(Kind::Reply, &render::response_heading(answer), &answer.text),
    };
    Ok(answer.said.iter().map(said).chain(thinking(&thinking_in(&values_in(&body)))).chain([own]).collect())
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
        let (title, output) = render::output_in(shown);
        let both = [(Kind::Output, title, output), (Kind::Failure, "Standard error", &shown.stderr)];
        both.into_iter()
            .filter(|(.., text)| !text.is_empty() && !is_cell)
            .map(|(kind, title, text)| block(kind, title, text))
    };
    let (mut all, mut has_streams, mut has_messages) = (Vec::new(), false, false);
    let mut unread = Vec::new();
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
            Event::ModelRequest(request) => {
                if !std::mem::replace(&mut has_messages, true) {
                    all.extend(new_messages(client, shown)?.iter().flat_map(message));
                }
                let kind = if request.prefix_break.is_some() { Kind::Failure } else { Kind::Event };
                // The model is left out, since a substitute may be asked in its place. The page shows which one is.
                let mut request = request.clone();
                request.model = None;
                all.extend(render::describe_whole(&Event::ModelRequest(request)).map(|text| block(kind, "", &text)));
            }
            Event::ModelResponse(answer) => {
                for text in &answer.said {
                    unread.iter().position(|queued| *queued == text).map(|place| unread.remove(place));
                }
                all.extend(response(client, shown.step.id, answer)?)
            }
            Event::ToolCall { call: called, .. } => all.push(call(called)),
            Event::Steered(Order::Say { text }) => unread.push(text),
            // The request's messages have it.
            Event::Prompt { .. } if shown.step.commit.events.iter().any(|it| matches!(it, Event::ModelRequest(_))) => {}
            Event::Observation(told) if told.from == Sender::Cell => all.push(result(&told.text, told.is_error)),
            Event::Observation(told) => {
                all.push(block(Kind::Prompt, if told.from == Sender::User { "User" } else { "Message" }, &told.text));
            }
            Event::Action(action) => {
                all.extend(thinking(&thinking_in(action.native.as_slice())));
                all.push(block(Kind::Reply, &action.model, &action.text));
                all.extend(action.tool_calls.iter().map(call));
            }
            Event::StateUpdate(StateUpdate::Failed { .. }) => all.extend(described(Kind::Failure)),
            Event::StateUpdate(StateUpdate::Started { system, .. }) => all.push(block(Kind::Prompt, "System", system)),
            Event::Refused { effect: Effect::Step { .. }, by, reason } => {
                all.push(block(Kind::Refusal, &format!("Undone by {by}"), reason));
            }
            _ if event.is_expected_refusal() => all.extend(described(Kind::Event)),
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
    all.extend(unread.into_iter().map(|text| block(Kind::Unread, "Queued: no model had read it by this step", text)));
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

pub fn of_step(client: &Client, AskStep { id }: AskStep) -> Result<Details> {
    let mut request = api::Show::new(id.to_string());
    request.work_only = true;
    let shown = client.call(&request)?;
    Ok(Details {
        blocks: blocks(client, &shown)?,
        gaps: shown
            .step
            .commit
            .gaps
            .iter()
            .filter(|gap| !gap.is_deliberate())
            .map(|gap| one_line(&gap.to_string()))
            .collect(),
        processes: shown.programs.iter().map(|(pid, name)| (*pid, one_line(name))).collect(),
        files: files(shown.changes),
    })
}
