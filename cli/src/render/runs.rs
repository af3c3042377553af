//! The events of a run, its tokens, and what a replay found.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use coppice_runtime::Event;
use coppice_runtime::api::{Replayed, State};
use coppice_runtime::model::{
    Budget, Ending, ModelRequest, ModelResponse, Order, Response, Source, StopReason, ToolCall, Usage,
};
use indicatif::{HumanBytes, HumanCount};

use super::style::HEADING;
use super::{Out, counted, one_line};

const BRIEF_CHARS: usize = 100;

pub fn brief(text: &str) -> String {
    let line = one_line(text.trim());
    line.char_indices().nth(BRIEF_CHARS).map_or_else(|| line.clone(), |(end, _)| format!("{}...", &line[..end]))
}

pub fn tokens(usage: &Usage) -> String {
    let (input, output) = (counted(usage.input_tokens, "token"), HumanCount(usage.output_tokens));
    let written = Some(usage.cache_write_tokens).filter(|count| *count > 0);
    let written = written.map(|count| format!(", {} written to the cache", HumanCount(count))).unwrap_or_default();
    format!("{input} in ({:.1}% cached{written}), {output} out", 100.0 * usage.hit_rate())
}

fn outcome(response: &Response) -> String {
    let status = response.status.map(|status| format!("status {status}"));
    let ending = match &response.ending {
        Ending::Failed { cause } => Some(cause.clone()),
        Ending::Abandoned => Some("the agent hung up".to_owned()),
        _ => response.refusal().map(|reason| format!("refused: {reason}")),
    };
    Vec::from_iter(status.into_iter().chain(ending)).join(", ")
}

/// What the server said is wrong, on lines of its own. It is never shortened, since the cause is often at its end.
fn complaint(response: &Response) -> String {
    let words = response.error.iter().map(|words| format!("The server said: {words}"));
    String::from_iter(words.flat_map(|words| Vec::from_iter(words.lines().map(|line| format!("\n  {line}")))))
}

fn request(request: &ModelRequest) -> String {
    let ModelRequest { call, model, messages, body, retry_of, prefix_break, .. } = request;
    let mut text = format!("Request {call}");
    text.extend(model.iter().map(|model| format!(", naming {}", brief(model))));
    text += &format!(": {}, {}", counted(*messages, "message"), HumanBytes(body.size));
    text.extend(retry_of.map(|earlier| format!(", the same as request {earlier}")));
    text.extend(prefix_break.iter().map(|broken| {
        let (earlier, place, before, after) = (broken.earlier_call, &broken.place, &broken.before, &broken.after);
        format!(
            "\n  It breaks the prefix of request {earlier}, at {place}:\n  - {}\n  + {}",
            one_line(before),
            one_line(after)
        )
    }));
    text
}

pub fn response_heading(answer: &ModelResponse) -> String {
    let mut text = format!("Response {}: {}", answer.call, outcome(&answer.response));
    text += &match answer.source {
        Source::Supplied if answer.response.refusal().is_some() => String::new(),
        Source::Supplied => ", supplied".to_owned(),
        Source::Replayed => ", from the recording".to_owned(),
        _ => format!(" after {:.1?}", Duration::from_micros(answer.duration_us)),
    };
    text += match answer.stop_reason {
        Some(StopReason::CutOff) => ", cut off at the limit of its length",
        Some(StopReason::Refused) => ", the model refused",
        Some(StopReason::Overflow) => ", the model's context is full",
        Some(StopReason::Failed) => ", the model gave no answer",
        _ => "",
    };
    text.extend(answer.withheld.then_some(", withheld"));
    text.extend(answer.usage.iter().map(|usage| format!("; {}", tokens(usage))));
    text
}

fn response(answer: &ModelResponse, shorten: fn(&str) -> String) -> String {
    let text = String::from_iter(shorten(&answer.text).lines().map(|line| format!("\n  {line}")));
    response_heading(answer) + &text + &complaint(&answer.response)
}

/// A sole text, such as a command or a cell, without the JSON around it.
pub fn arguments_of(call: &ToolCall) -> String {
    let fields =
        serde_json::from_str::<BTreeMap<String, String>>(&call.arguments).ok().filter(|fields| fields.len() == 1);
    fields.and_then(|fields| fields.into_values().next()).unwrap_or_else(|| call.arguments.clone())
}

/// The argument that says most about a call, such as its command or its file.
pub fn gist_of(call: &ToolCall) -> String {
    let arguments: serde_json::Value = serde_json::from_str(&call.arguments).unwrap_or_default();
    let names = ["pattern", "query", "file_path", "filePath", "path", "command", "cmd", "url"];
    names.iter().find_map(|name| arguments[name].as_str()).map_or_else(|| arguments_of(call), str::to_owned)
}

fn order(order: &Order, shorten: fn(&str) -> String) -> Option<String> {
    Some(match order {
        Order::Say { text } => format!("Said: {}", shorten(text)),
        Order::Model { name } => format!("Model: {name}"),
        Order::Upstream { url } => format!("Upstream: {url}"),
        Order::Settings { fields, .. } => format!("Settings: {}", shorten(&serde_json::json!(fields).to_string())),
        Order::Headers { headers } => {
            let all = Vec::from_iter(headers.iter().map(|(name, value)| format!("{name}: {value}")));
            format!("Headers: {}", shorten(&all.join(", ")))
        }
        Order::FilesOnlySteps => "Its steps keep only their files".to_owned(),
        Order::Recall { rev, .. } => format!("Recalling the answers of {}", rev.short()),
        Order::Budget(Budget { steps, tokens, time_ms, .. }) => {
            let counts = [(steps, "step"), (tokens, "token")]
                .into_iter()
                .filter_map(|(most, noun)| Some(counted((*most)?, noun)));
            let limits: Vec<_> =
                counts.chain(time_ms.map(|most| format!("{:?}", Duration::from_millis(most)))).collect();
            format!("Budget: {}", if limits.is_empty() { "as much again".to_owned() } else { limits.join(", ") })
        }
        _ => return None,
    })
}

/// `shorten` is for what a person or a model wrote.
pub fn describe(event: &Event, shorten: fn(&str) -> String) -> Option<String> {
    Some(match event {
        Event::AgentStarted { program, upstream, profile, has_login } => {
            let words: Vec<_> = program.iter().map(ToString::to_string).collect();
            format!("Agent: {}", shorten(&words.join(" ")))
                + &profile.as_ref().map(|name| format!("\nProfile: {}", brief(name))).unwrap_or_default()
                + if *has_login { ", with your login" } else { "" }
                + &upstream.as_ref().map(|url| format!("\nUpstream: {url}")).unwrap_or_default()
        }
        Event::Prompt { text, .. } => format!("> {}", shorten(text).replace('\n', "\n> ")),
        Event::Rested => "Waiting for your input".to_owned(),
        Event::AgentExited { status } => format!("The agent exited with status {status}"),
        Event::ModelRequest(asked) => request(asked),
        Event::ModelResponse(answer) => response(answer, shorten),
        Event::ToolCall { call, .. } => format!("Call: {} {}", brief(&call.name), shorten(&call.arguments)),
        Event::ApiCall { method, path, response, .. } => {
            format!("{method} {}: {}{}", brief(path), outcome(response), complaint(response))
        }
        Event::Steered(given) => order(given, shorten)?,
        Event::Opened { paths } => {
            format!("Opened {}", shorten(&Vec::from_iter(paths.iter().map(ToString::to_string)).join(", ")))
        }
        Event::Decided { by, about, action } => format!("{by} on {about}: {}", super::jobs::action(action, shorten)),
        Event::Scored { by, reward, parts, status, output, restored, .. } => {
            let mut text = format!("Reward {reward}{}, from {by}", super::jobs::parts(parts));
            if !restored.is_empty() {
                text += &format!("\nKept from the check, as protected: {}", shorten(&restored.join(", ")));
            }
            match status {
                Some(status) if !output.is_empty() => {
                    text + &format!("\nThe check ended with status {status}, and printed: {}", shorten(output))
                }
                Some(status @ 1..) => text + &format!("\nThe check ended with status {status}"),
                _ => text,
            }
        }
        Event::Paused { reason } => format!("Paused: the run {reason}"),
        _ => super::sessions::describe(event, shorten)?,
    })
}

pub fn replayed(out: &mut Out, Replayed { branch, divergences, .. }: &Replayed) -> io::Result<()> {
    for divergence in divergences {
        out.line(HEADING, format!("Step {} differs in {}:", divergence.step, divergence.place))?;
        super::changes::unified(out, &divergence.diff)?;
    }
    let (name, step) = (&branch.name, branch.step);
    let verdict = if divergences.is_empty() { ", with no difference" } else { "" };
    writeln!(out, "Replayed {} as {name}{verdict}", counted(step, "step"))?;
    match branch.state {
        State::Paused => {
            writeln!(out, "Its agent is paused; `coppice resume {name}` lets it go on with the real model")
        }
        _ if branch.has_agent => writeln!(out, "Its agent goes on with the real model"),
        _ => Ok(()),
    }
}
