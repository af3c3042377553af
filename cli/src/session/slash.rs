//! What a user can type to a session: a message, or a command that starts with a slash.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use coppice_agents::{Instruct, Instruction, ListSessions, OpenSession, ShowTree};
use coppice_runtime::api::{self, Update};
use coppice_runtime::{Client, Error, parse_duration};
use serde::Serialize;

use super::{export, give_feedback, harness_of};
use crate::arguments::Format;
use crate::options::milliseconds;
use crate::output::write_items;
use crate::render::{self, Out, sessions};

const HELP: &str = "\
/tree                    every step, fork and abandoned line
/rollback STEP           back to a step: conversation, kernel and files
/fork [STEP] [NAME]      a new session from a step, by default the last
/agents                  every session
/diff                    what has changed in the files
/queue TEXT              a message for when it has finished
/unqueue                 drop the messages that it has yet to read
/stop                    interrupt it and its children
/resume                  go on after a stop
/goal [--tokens N] TEXT  work until that is reached; without TEXT, drop the goal
/heartbeat [TIME TEXT]   wake it whenever it has been idle that long, or never
/compact [TEXT]          summarize the conversation
/refine [TEXT]           plan an edit to the harness from this session
/harness [ID]            the harness and its refinements, or one's diff
/unrefine ID             roll a refinement back
/feedback TEXT           what you think of the last step
/model NAME              ask another model from now on
/export FILE             write the history as JSONL
/quit                    leave it running
";

pub enum Request {
    Instruct(Instruction),
    Tree,
    Agents,
    Diff,
    Harness(Option<u64>),
    Unrefine(u64),
    Feedback(String),
    Model(String),
    Export(PathBuf),
    Help,
    Quit,
}

#[derive(Default)]
pub struct Said {
    pub text: String,
    pub warnings: Vec<String>,
    /// A fork, which the user is to go on in.
    pub session: Option<String>,
}

fn first_word(text: &str) -> (&str, &str) {
    text.trim().split_once(char::is_whitespace).map_or((text.trim(), ""), |(word, rest)| (word, rest.trim_start()))
}

/// A text that starts with a path is a message.
pub fn parse(line: &str) -> Result<Request> {
    let (word, rest) = first_word(line);
    let Some(command) =
        word.strip_prefix('/').filter(|name| !name.is_empty() && name.chars().all(|c| c.is_ascii_lowercase()))
    else {
        return Ok(Request::Instruct(Instruction::Say { text: line.to_owned() }));
    };
    let usage = HELP.lines().find(|usage| first_word(usage).0 == word).and_then(|usage| usage.split("  ").next());
    let wrong = || Error::invalid(format!("expected {}", usage.unwrap_or(word)));
    let (number, text) = (|word: &str| word.parse::<u64>().map_err(|_| wrong()), rest.to_owned());
    Ok(Request::Instruct(match (command, first_word(rest)) {
        ("tree", ("", _)) => return Ok(Request::Tree),
        ("agents", ("", _)) => return Ok(Request::Agents),
        ("diff", ("", _)) => return Ok(Request::Diff),
        ("help", _) => return Ok(Request::Help),
        ("quit" | "exit", ("", _)) => return Ok(Request::Quit),
        ("harness", ("", _)) => return Ok(Request::Harness(None)),
        ("harness", _) => return Ok(Request::Harness(Some(number(rest)?))),
        ("unrefine", _) => return Ok(Request::Unrefine(number(rest)?)),
        ("stop", ("", _)) => Instruction::Interrupt { with_children: true },
        ("resume", ("", _)) => Instruction::Resume,
        ("unqueue", ("", _)) => Instruction::Unqueue,
        ("compact", _) => Instruction::Compact { instructions: text },
        ("refine", _) => Instruction::Refine { instructions: text },
        ("goal", ("--tokens", rest)) => {
            let (tokens, text) = first_word(rest);
            Instruction::Goal {
                text: Some(text).filter(|text| !text.is_empty()).ok_or_else(wrong)?.to_owned(),
                budget_tokens: Some(number(tokens)?),
            }
        }
        ("goal", _) => Instruction::Goal { text, budget_tokens: None },
        ("heartbeat", ("", _)) => Instruction::Heartbeat { every_ms: None, text },
        ("heartbeat", (time, text)) => {
            let every = parse_duration(time).map_err(|_| wrong())?;
            Instruction::Heartbeat { every_ms: Some(milliseconds(every)), text: text.to_owned() }
        }
        ("fork", (first, second)) => {
            let is_step = !second.is_empty() || first.contains('@') || first.parse::<u64>().is_ok();
            let [rev, name] = (if is_step { [first, second] } else { ["", first] })
                .map(|word| (!word.is_empty()).then(|| word.to_owned()));
            Instruction::Fork { rev, name }
        }
        (_, ("", _)) if usage.is_some() => bail!(wrong()),
        ("rollback", (_, "")) => Instruction::Rollback { rev: text },
        ("queue", _) => Instruction::Queue { text },
        ("feedback", _) => return Ok(Request::Feedback(text)),
        ("model", (_, "")) => return Ok(Request::Model(text)),
        ("export", _) => return Ok(Request::Export(text.into())),
        _ if usage.is_some() => bail!(wrong()),
        _ => bail!(
            Error::invalid(format!("there is no command {word}"))
                .hint("/help lists them; put a word before it to send it")
        ),
    }))
}

fn shown<T: Serialize>(
    format: Format,
    items: &[T],
    for_people: impl FnOnce(&mut Out, &[T]) -> io::Result<()>,
) -> Result<String> {
    let mut bytes = Vec::new();
    write_items(&mut Out::plain(&mut bytes), format, items, for_people)?;
    Ok(render::printable(&String::from_utf8_lossy(&bytes)))
}

impl Request {
    pub fn sets_going(&self) -> bool {
        use Instruction::*;
        matches!(
            self,
            Self::Instruct(Say { .. } | Queue { .. } | Goal { .. } | Compact { .. } | Refine { .. } | Resume)
        )
    }

    pub fn perform(self, client: &Client, name: &str, format: Format) -> Result<Said> {
        let mut said = Said::default();
        said.text = match self {
            Self::Instruct(instruction) => {
                let request = Instruct::new(name, instruction);
                let session = client.call_with(&request, |update| {
                    if let Update::Warning { message } = update {
                        said.warnings.push(message);
                    }
                    Ok(())
                })?;
                said.session = Some(session.name.clone()).filter(|other| other != name);
                shown(format, &[&session], |out, _| match (&request.instruction, &session.stop) {
                    (Instruction::Fork { .. } | Instruction::Rollback { .. }, Some(stop)) => {
                        writeln!(out, "{}: {stop}", session.name)
                    }
                    _ => Ok(()),
                })?
            }
            Self::Tree => shown(format, &client.call(&ShowTree::new(name))?, sessions::tree)?,
            Self::Agents => shown(format, &client.call(&ListSessions::new())?, sessions::list)?,
            Self::Diff => {
                let mut diff = api::Diff::new(name);
                (diff.with_patches, diff.work_only) = (!format.json, true);
                shown(format, &client.call(&diff)?, render::work)?
            }
            Self::Harness(Some(id)) => {
                shown(format, &[harness_of(client, name)?.refinement(id)?], sessions::refinement)?
            }
            Self::Harness(None) => {
                let harness = harness_of(client, name)?;
                shown(format, &harness.entries()?, sessions::harness)?
                    + &shown(format, &harness.refinements()?, sessions::refinements)?
            }
            Self::Unrefine(id) => {
                shown(format, &[harness_of(client, name)?.roll_back(id, "user")?], sessions::refinement)?
            }
            Self::Feedback(text) => give_feedback(client, name.to_owned(), text, None).map(|()| String::new())?,
            Self::Model(model) => {
                let mut open = OpenSession::default();
                (open.branch.name, open.setup.model) = (name.to_owned(), Some(model));
                client.call(&open).map(|_| String::new())?
            }
            Self::Export(path) => export(client, name, Some(&path)).map(|()| String::new())?,
            Self::Help => HELP.to_owned(),
            Self::Quit => String::new(),
        };
        Ok(said)
    }
}
