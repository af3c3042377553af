//! Steps, as git prints commits.

use std::io::{self, Write};
use std::time::Duration;

use coppice_runtime::api::{Shown, Step};
use coppice_runtime::effect::{Effect, EffectKind};
use coppice_runtime::spawned::{Edit, Exited, Spawned};
use coppice_runtime::{Commit, Event};
use indicatif::HumanBytes;

use super::style::{BAD, HEADING, ID};
use super::{Out, counted, one_line, runs, supervision, work};

/// What a person would want to know of an event, if anything.
pub(super) fn describe(event: &Event, shorten: fn(&str) -> String) -> Option<String> {
    let bare = |files_only: &bool| if *files_only { ", files only" } else { "" };
    Some(match event {
        Event::Created { image: Some(image), project, .. } => {
            format!("Started on the image {image}, with the project {project}")
        }
        Event::Created { project, files, bytes, .. } => {
            format!("Started on {project} ({}, {})", counted(*files, "file"), HumanBytes(*bytes))
        }
        Event::Forked { from, files_only, .. } => format!("Forked from {}{}", from.short(), bare(files_only)),
        Event::RolledBack { from, files_only, .. } => format!("Rolled back from {}{}", from.short(), bare(files_only)),
        Event::ProcessesLost { reason } => format!("Came back without its processes: {reason}"),
        Event::LimitReached { reason } | Event::UserLacking { reason } => format!("The branch {reason}"),
        Event::Merged { of_folder: true, .. } => "Merged your edits".to_owned(),
        Event::Merged { from, .. } => format!("Merged {}", from.short()),
        Event::Saved => "Saved between steps".to_owned(),
        Event::ShellExited { status } => format!("The shell exited with status {status}"),
        Event::Command { command, .. } => format!("$ {}", command.to_string().trim_end().replace('\n', "\n  ")),
        Event::Outcome { status, timed_out, duration_us, .. } => {
            let how = if *timed_out { "Timed out".to_owned() } else { format!("Status {status}") };
            format!("{how} after {:.1?}", Duration::from_micros(*duration_us))
        }
        Event::Spawned(Spawned { command, pid, .. }) => {
            format!("$ {} (pid {pid})", command.to_string().trim_end().replace('\n', "\n  "))
        }
        Event::Exited(Exited { command, status, timed_out, duration_us, .. }) => {
            let how = if *timed_out { "timed out".to_owned() } else { format!("ended with status {status}") };
            format!("`{}` {how} after {:.1?}", runs::brief(&command.to_string()), Duration::from_micros(*duration_us))
        }
        Event::Edited { edits, .. } => {
            let first = edits.first().map(|edit| match edit {
                Edit::Write { path, .. } => format!("Wrote {path}"),
                Edit::MakeFolder { path, .. } => format!("Made the folder {path}"),
                Edit::Link { path, target } => format!("Linked {path} to {target}"),
                Edit::Remove { path } => format!("Removed {path}"),
                Edit::Move { path, to } => format!("Moved {path} to {to}"),
            });
            first? + &if edits.len() > 1 { format!(", with {} more", edits.len() - 1) } else { String::new() }
        }
        Event::FilesChanged { added, modified, deleted, .. } => {
            let counts = [(added, "added"), (modified, "modified"), (deleted, "deleted")];
            let counts: Vec<_> =
                counts.iter().filter(|(count, _)| **count > 0).map(|(count, verb)| format!("{count} {verb}")).collect();
            format!("Files: {}", counts.join(", "))
        }
        _ => supervision::describe(event, shorten).or_else(|| runs::describe(event, shorten))?,
    })
}

pub(super) fn write_step(out: &mut Out, step: &Step, shorten: fn(&str) -> String) -> io::Result<()> {
    let commit = &step.commit;
    out.line(ID, format!("commit {} ({}@{})", step.id, commit.branch, commit.step))?;
    writeln!(
        out,
        "Date:   {}",
        commit.time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%a %b %-d %H:%M:%S %Y %z")
    )?;
    commit.gaps.iter().try_for_each(|gap| out.line(BAD, format!("Incomplete: {}", one_line(&gap.to_string()))))?;
    writeln!(out)?;
    commit
        .events
        .iter()
        .chain(&step.notes)
        .flat_map(Event::with_undone)
        .filter_map(|event| supervision::with_undo(event, shorten))
        .try_for_each(|text| indented(out, &text))
}

fn indented(out: &mut Out, text: &str) -> io::Result<()> {
    text.lines().try_for_each(|line| writeln!(out, "    {line}"))
}

pub fn log(out: &mut Out, steps: &[Step]) -> io::Result<()> {
    steps.iter().rev().enumerate().try_for_each(|(index, step)| {
        if index > 0 {
            writeln!(out)?;
        }
        write_step(out, step, runs::brief)
    })?;
    write_totals(out, steps)
}

/// The total tokens of each branch that the steps were taken on.
fn write_totals(out: &mut Out, steps: &[Step]) -> io::Result<()> {
    let lasts = steps.chunk_by(|a, b| a.commit.branch == b.commit.branch).filter_map(<[_]>::last);
    for (index, (step, total)) in lasts.rev().filter_map(|step| Some((step, step.branch_tokens?))).enumerate() {
        let Commit { branch, step, .. } = &step.commit;
        writeln!(
            out,
            "{}{branch}, up to step {step}: {}",
            if index == 0 { "\n" } else { "" },
            runs::tokens(&total.usage)
        )?;
    }
    Ok(())
}

/// What a step did, in one line.
pub fn subject(step: &Step) -> String {
    let weight = |event: &&Event| match event {
        Event::Refused { effect, .. } | Event::Answered { effect, .. } if effect.kind() != EffectKind::Connection => 6,
        Event::Action(_) | Event::Prompt { .. } => 5,
        Event::ModelResponse(answer) if answer.response.error.is_some() => 4,
        Event::ToolCall { .. } => 4,
        Event::Command { .. } | Event::Edited { .. } | Event::AgentExited { .. } | Event::Merged { .. } => 3,
        Event::Spawned(_) => 2,
        Event::Exited(_) => 1,
        Event::ModelResponse(answer) if !answer.text.trim().is_empty() => 2,
        Event::ModelRequest(_) | Event::Created { .. } | Event::Rested | Event::Allowed { .. } => 1,
        _ => 0,
    };
    let subject = step.commit.events.iter().max_by_key(weight).and_then(|event| match event {
        Event::Action(action) => Some(
            action
                .tool_calls
                .first()
                .map_or(action.text.clone(), |call| format!(">>> {}", runs::arguments_of(call).trim())),
        ),
        Event::ToolCall { call, .. } => Some(format!("{}: {}", call.name, runs::gist_of(call).trim())),
        Event::ModelResponse(answer) if let Some(words) = &answer.response.error => {
            Some(format!("The server said: {words}"))
        }
        Event::ModelResponse(answer) if !answer.text.trim().is_empty() => Some(answer.text.clone()),
        Event::Refused { effect: Effect::Step { events, .. }, by, .. } => {
            let undone = events.iter().max_by_key(weight).and_then(|event| describe(event, runs::brief));
            Some(format!("Refused by {by}: {}", undone.unwrap_or_default()))
        }
        Event::Refused { .. } => describe(event, runs::brief)?.lines().next().map(str::to_owned),
        _ => describe(event, runs::brief),
    });
    let subject = subject.unwrap_or_default();
    runs::brief(&subject.trim().split_once('\n').map_or_else(|| subject.clone(), |(first, _)| format!("{first} ...")))
}

pub fn failure(step: &Step) -> Option<String> {
    step.commit.events.iter().find_map(|event| match event {
        Event::Outcome { status: status @ 1.., .. }
        | Event::Exited(Exited { status: status @ 1.., .. })
        | Event::AgentExited { status: status @ 1.., .. } => Some(format!("status {status}")),
        Event::ModelRequest(request) => Some(format!("prefix broken at {}", request.prefix_break.as_ref()?.place)),
        _ => None,
    })
}

pub fn log_in_brief(out: &mut Out, steps: &[Step]) -> io::Result<()> {
    for step in steps.iter().rev() {
        let tokens = step.tokens.map(|tokens| format!("; {}", runs::tokens(&tokens.usage))).unwrap_or_default();
        out.span(ID, step.id.short())?;
        write!(out, " @{} {}{tokens}", step.commit.step, subject(step))?;
        let lack = step.commit.gaps.first().map(|gap| if gap.is_thinning() { "thinned" } else { "incomplete" });
        let faults = failure(step).into_iter().chain(lack.map(str::to_owned));
        out.line(BAD, String::from_iter(faults.map(|fault| format!(" ({fault})"))))?;
    }
    write_totals(out, steps)
}

pub fn unrecorded(step: &Step) -> Option<String> {
    let omitted: u64 = step.commit.events.iter().flat_map(Event::outputs).map(|output| output.omitted).sum();
    (omitted > 0).then(|| format!("A further {} passed through and was not recorded.", HumanBytes(omitted)))
}

/// A step's standard output as a person can read it, with its title.
pub fn output_in(shown: &Shown) -> (&'static str, &String) {
    shown.screen.as_ref().map_or(("Standard output", &shown.stdout), |screen| ("The agent's terminal", screen))
}

pub fn show(out: &mut Out, shown: &Shown) -> io::Result<()> {
    write_step(out, &shown.step, str::to_owned)?;
    let programs: String = shown.programs.iter().map(|(pid, name)| format!("{pid} {name}\n")).collect();
    let sections = [
        output_in(shown),
        ("Standard error", &shown.stderr),
        ("Output of earlier jobs", &shown.background_output),
        ("Processes", &programs),
    ];
    let results = shown.tool_results.iter().map(|(id, text)| (format!("Result of {}", one_line(id)), text));
    for (title, text) in
        results.chain(sections.map(|(title, text)| (title.to_owned(), text))).filter(|(_, text)| !text.is_empty())
    {
        writeln!(out)?;
        out.line(HEADING, format!("{title}:"))?;
        indented(out, text)?;
    }
    unrecorded(&shown.step).iter().try_for_each(|remark| writeln!(out, "\n{remark}"))?;
    if !shown.changes.is_empty() {
        writeln!(out)?;
    }
    work(out, &shown.changes)
}
