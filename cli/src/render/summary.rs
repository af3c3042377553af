//! A branch in a few lines, with the commands that are likely to come next.

use std::io::{self, Write};

use coppice_runtime::api::{Branch, Inspected, Profile, Refused, State, Undone};
use coppice_runtime::{Event, Grants};

use super::style::HEADING;
use super::{Out, brief, counted, history, name_status, one_line, supervision};

const MAX_LISTED: usize = 10;

fn doing(Inspected { branch, agent, at_work_on, awaits_model, .. }: &Inspected) -> String {
    let agent = agent.as_deref().map_or("its agent".to_owned(), one_line);
    let work = at_work_on.as_ref().and_then(|event| history::describe(event, brief)).map(|text| brief(&text));
    match (branch.state, &branch.paused_because, branch.exit_status, work) {
        (State::Paused, Some(reason), ..) => format!("paused, since the run {reason}"),
        (State::Paused, ..) => "paused".to_owned(),
        (State::Busy, .., Some(command)) => format!("running {command}"),
        (State::Busy, ..) => "running a command".to_owned(),
        (_, _, Some(status), _) => format!("{agent} exited with status {status}"),
        _ if !branch.has_agent => "waiting for a command".to_owned(),
        (.., Some(call)) if branch.awaits_user => {
            format!("{agent} is waiting for you, about {}", call.trim_start_matches("Call: "))
        }
        _ if branch.awaits_user => format!("{agent} is waiting for your input"),
        (State::Stored, ..) => format!("{agent} is on disk, and goes on when you attach"),
        _ if *awaits_model => format!("{agent} is waiting for the model"),
        (.., Some(call)) => format!("{agent} is at work on {}", call.trim_start_matches("Call: ")),
        _ => format!("{agent} is at work"),
    }
}

/// The commands that are likely to come next, each with what it is for.
fn next_commands(inspected: &Inspected) -> Vec<(String, &'static str)> {
    let Inspected { branch: Branch { name, state, has_agent, .. }, changes, is_applied, .. } = inspected;
    let (has_changes, has_exited) = (!changes.is_empty(), !has_agent && inspected.agent.is_some());
    let is_new = has_changes && !is_applied;
    let retry = inspected.retry_from.filter(|_| has_exited);
    let all = [
        (*state == State::Paused, format!("resume {name}"), "let it go on"),
        (*has_agent, format!("attach {name}"), "join the agent"),
        (has_changes, format!("diff {name}"), "review the changes"),
        (is_new, format!("apply {name}"), "put them into your folder"),
        (is_new && inspected.is_in_git, format!("apply {name} --branch {name}"), "or on a git branch"),
        (*has_agent && inspected.last_prompt.is_some(), format!("undo {name}"), "take the last prompt back"),
        (
            retry.is_some(),
            format!("fork {name}@{} {name}-retry", retry.unwrap_or_default()),
            "retry, with the agent as it was",
        ),
        (
            has_exited && inspected.has_transcripts,
            format!("transcript {name}"),
            "let the agent resume it outside coppice",
        ),
        (!has_changes && inspected.agent.is_none(), format!("exec {name} COMMAND"), "run something in it"),
    ];
    all.into_iter().filter(|(is_due, ..)| *is_due).map(|(_, command, purpose)| (command, purpose)).collect()
}

fn more(out: &mut Out, count: usize) -> io::Result<()> {
    if count > MAX_LISTED { writeln!(out, "  and {} more", count - MAX_LISTED) } else { Ok(()) }
}

fn refusals(out: &mut Out, refused: &[Refused]) -> io::Result<()> {
    for Refused { event, times, remedy, .. } in refused.iter().take(MAX_LISTED) {
        let Event::Refused { effect, by, reason } = event else { continue };
        let times = if *times > 1 { format!(", {times} times") } else { String::new() };
        write!(out, "Refused {}{times}", supervision::effect(effect, brief))?;
        match remedy {
            Some(command) => writeln!(out, "; to allow it: {command}"),
            None => writeln!(out, ", by {}: {}", brief(by), brief(reason)),
        }?;
    }
    more(out, refused.len())
}

pub fn summary(out: &mut Out, inspected: &Inspected) -> io::Result<()> {
    let Inspected { branch, last_prompt, changes, is_applied, refused, .. } = inspected;
    out.line(HEADING, format!("{} is at step {}: {}", branch.name, branch.step, doing(inspected)))?;
    if let Some(prompt) = last_prompt.as_ref().filter(|_| branch.has_agent) {
        writeln!(out, "Last prompt: {}", brief(prompt))?;
    }
    match (changes.len(), is_applied) {
        (0, _) => writeln!(out, "It has changed no file of the project"),
        (count, true) => writeln!(out, "It has made {}, which your folder has been given:", counted(count, "change")),
        (count, false) => {
            writeln!(out, "It has made {}, which your folder doesn't have yet:", counted(count, "change"))
        }
    }?;
    for change in changes.chunks(1).take(MAX_LISTED) {
        write!(out, "  ")?;
        name_status(out, change)?;
    }
    more(out, changes.len())?;
    refusals(out, refused)?;
    let next = next_commands(inspected);
    let width = next.iter().map(|(command, _)| command.chars().count()).max().unwrap_or(0);
    for (index, (command, purpose)) in next.iter().enumerate() {
        writeln!(out, "{} coppice {command:width$}  # {purpose}", if index == 0 { "Next:" } else { "     " })?;
    }
    Ok(())
}

pub fn undone(out: &mut Out, Undone { rollback, undone, .. }: &Undone) -> io::Result<()> {
    for event in undone {
        let text = event.prompt().map_or_else(|| history::describe(event, brief), |prompt| Some(prompt.to_owned()));
        writeln!(out, "Took back: {}", brief(&text.unwrap_or_default()))?;
    }
    super::status::new_place(out, rollback)?;
    writeln!(out, "To undo this: coppice redo {}", rollback.branch.name)
}

pub fn allowed(out: &mut Out, name: &str, Grants { hosts, env, read_only, writable, .. }: &Grants) -> io::Result<()> {
    let lists = [
        ("may now reach", Vec::from_iter(hosts.iter().map(ToString::to_string))),
        ("gives its later commands", env.keys().cloned().collect()),
        ("now sees", read_only.iter().chain(writable).map(ToString::to_string).collect()),
    ];
    let mut lists = lists.iter().filter(|(_, items)| !items.is_empty());
    lists.try_for_each(|(verb, items)| writeln!(out, "{name} {verb} {}", one_line(&items.join(", "))))
}

pub fn profiles(out: &mut Out, profiles: &[Profile]) -> io::Result<()> {
    let row = |Profile { name, title, programs, file, is_built_in, .. }: &Profile| {
        let from = if *is_built_in { "built in".to_owned() } else { file.to_string() };
        [name.clone(), title.clone(), programs.join(" "), from]
    };
    out.table(["PROFILE", "AGENT", "PROGRAMS", "FROM"], profiles.iter().map(row))
}
