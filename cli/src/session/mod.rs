//! The built-in agent on the command line.

mod arguments;
mod plain;
mod slash;
mod tui;

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use arguments::{AgentArguments, HarnessCommand, SessionsCommand};
pub use arguments::{SessionCommand, SetupOptions, harness_here};
use coppice_agents::{Harness, Instruct, Instruction, ListSessions, OpenSession, Session, export_session, typed_text};
use coppice_runtime::{Client, Error, ErrorKind, Event, api};
pub use plain::wait;

use crate::arguments::Format;
use crate::options::milliseconds;
use crate::output::{print, save_or_print};
use crate::render::{printable, printable_json, sessions};
use crate::updates::call;

/// None if there is no such session, and the name is left to the branches.
pub fn if_known<T>(outcome: Result<T>) -> Result<Option<T>> {
    let is_unknown =
        |error: &Error| error.kind == ErrorKind::NotFound && error.message.starts_with("there is no session");
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(is_unknown) => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn find(client: &Client, name: &str) -> Result<Session> {
    let found = client.call(&ListSessions::new())?.into_iter().find(|session| session.name == name);
    let unknown = || Error::new(ErrorKind::NotFound, format!("there is no session {name:?}"));
    Ok(found.ok_or_else(|| unknown().hint("`coppice sessions` lists them"))?)
}

/// Sends a message to a session, or else to a branch's recorded agent.
pub fn say(client: &Client, name: String, text: String) -> Result<()> {
    let to_session = Instruct::new(&name, Instruction::Say { text: text.clone() });
    if_known(call(client, &to_session))?.map_or_else(|| call(client, &api::Say::new(name, text)).map(drop), |_| Ok(()))
}

fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

pub fn attach(client: &Client, name: &str) -> Result<u8> {
    find(client, name)?;
    if has_terminal() { tui::run(client, name, None) } else { plain::follow(client, name, plain::Output::Reply, 0) }
}

fn latest_here(client: &Client, dir: &Path) -> Result<String> {
    let (dir, branches) = (dir.canonicalize()?, client.call(&api::ListBranches::new())?);
    let top = dir.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(&dir);
    let is_of_dir = |branch: &api::Branch| [&dir, top].contains(&branch.project.path());
    let is_here = |session: &Session| branches.iter().any(|branch| branch.name == session.name && is_of_dir(branch));
    let here =
        client.call(&ListSessions::new())?.into_iter().filter(|session| session.parent.is_none() && is_here(session));
    let unknown = || Error::new(ErrorKind::NotFound, format!("{} has no session to go on with", dir.display()));
    Ok(here.max_by_key(|session| session.time).ok_or_else(unknown)?.name)
}

fn agent(client: &Client, arguments: AgentArguments) -> Result<u8> {
    let AgentArguments { mut prompt, name, latest, from, print, json, detach, setup, autonomy, options } = arguments;
    let (is_plain, is_new) = (print || json || detach || !has_terminal(), name.is_none() && !latest);
    if is_plain && prompt.is_none() && autonomy.goal.is_none() && crate::terminal::is_input_piped() {
        prompt =
            Some(typed_text(io::stdin()).context("cannot read the prompt")?).filter(|text| !text.trim().is_empty());
    }
    if is_plain
        && is_new
        && !detach
        && prompt.as_deref().or(autonomy.goal.as_deref()).is_none_or(|text| text.trim().is_empty())
    {
        bail!(Error::invalid("there is no prompt").hint("give one, or run it in a terminal without -p"));
    }
    let request = prompt.as_deref().map(slash::parse).transpose()?;
    let mut open = OpenSession::default();
    (open.branch, open.from, open.setup) = (options.create(name.unwrap_or_default())?, from, setup.read()?);
    open.setup.limits = autonomy.limits();
    if latest {
        open.branch.name = latest_here(client, open.branch.dir.path())?;
    }
    let name = call(client, &open)?.name;
    let mut log = api::Log::new(&name);
    log.limit = Some(1);
    let first_step = client.call(&log)?[0].commit.step + 1;
    if let Some(every) = autonomy.heartbeat {
        let every_ms = Some(milliseconds(every)).filter(|every| *every > 0);
        Instruction::Heartbeat { every_ms, text: String::new() }.give(client, &name)?;
    }
    let request = match (autonomy.goal, request) {
        (Some(text), None) => {
            Some(slash::Request::Instruct(Instruction::Goal { text, budget_tokens: autonomy.goal_tokens }))
        }
        (_, request) => request,
    };
    if !is_plain {
        return tui::run(client, &name, request);
    }
    if is_new && !detach {
        eprintln!("Session {name}");
    }
    let (sets_going, is_bare) = (request.as_ref().is_none_or(slash::Request::sets_going), request.is_none());
    let said = request.map(|request| request.perform(client, &name, Format { json })).transpose()?.unwrap_or_default();
    said.warnings.iter().for_each(|warning| eprintln!("warning: {}", printable(warning)));
    if !sets_going || detach {
        let text = if sets_going { format!("{name}\n") } else { said.text };
        return Ok(write!(io::stdout(), "{text}").map(|()| 0)?);
    }
    let output = if json { plain::Output::Events } else { plain::Output::Reply };
    plain::follow(client, &name, output, if is_bare { 0 } else { first_step })
}

fn export(client: &Client, rev: &str, out: Option<&Path>) -> Result<()> {
    let text: String = export_session(client, rev)?.iter().map(|line| printable_json(&format!("{line}\n"))).collect();
    save_or_print(out, &text)
}

fn give_feedback(client: &Client, rev: String, text: String, score: Option<f64>) -> Result<()> {
    if score.is_some_and(|score| !score.is_finite()) || score.is_none() && text.trim().is_empty() {
        bail!(Error::invalid("feedback needs a text, or a score that is a number"));
    }
    call(client, &api::Note::new(rev, Event::Feedback { text, score }))
}

fn harness_of(client: &Client, session: &str) -> Result<Harness> {
    Ok(Harness::at(find(client, session)?.setup.harness.unwrap_or_default().path()))
}

pub fn run(client: &Client, command: SessionCommand) -> Result<u8> {
    let tell_each = |names: Vec<String>, instruction: Instruction| {
        names.iter().try_for_each(|name| instruction.clone().give(client, name).map(drop)).map(|()| 0)
    };
    match command {
        SessionCommand::Agent(arguments) => agent(client, *arguments),
        SessionCommand::Sessions { change, format } => match change {
            None => print(format, &call(client, &ListSessions::new())?, sessions::list),
            Some(SessionsCommand::Export { rev, out }) => export(client, &rev, out.as_deref()).map(|()| 0),
            Some(SessionsCommand::Stop { names }) => {
                Ok(tell_each(names, Instruction::Interrupt { with_children: true })?)
            }
            Some(SessionsCommand::Remove { names }) => Ok(tell_each(names, Instruction::Remove)?),
        },
        SessionCommand::Feedback { rev, text, score } => {
            give_feedback(client, rev, text.unwrap_or_default(), score).map(|()| 0)
        }
        SessionCommand::Harness { change, harness, session, json } => {
            let (format, harness) = match (harness, session) {
                (Some(folder), _) => (Format { json }, Harness::at(std::path::absolute(folder)?)),
                (_, Some(session)) => (Format { json }, harness_of(client, &session)?),
                _ => (Format { json }, harness_here(client.home())?),
            };
            match change {
                None => print(format, &harness.entries()?, sessions::harness),
                Some(HarnessCommand::Log) => print(format, &harness.refinements()?, sessions::refinements),
                Some(HarnessCommand::Show { id }) => print(format, &[harness.refinement(id)?], sessions::refinement),
                Some(HarnessCommand::Rollback { id }) => {
                    print(format, &[harness.roll_back(id, "user")?], sessions::refinement)
                }
                Some(HarnessCommand::Path) => {
                    // The store must be there before anything is put in it.
                    call(client, &api::Status::new())?;
                    let path = harness.folder();
                    print(format, &[serde_json::json!({ "path": path })], |out, _| writeln!(out, "{}", path.display()))
                }
            }
        }
    }
}
