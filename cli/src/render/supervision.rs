//! Effects, verdicts and permissions.

use std::io::{self, Write};

use coppice_runtime::api::{Notice, PastEffect, Refusal, RolledBack, ShownPolicy};
use coppice_runtime::effect::{Destination, Effect, Reversibility};
use coppice_runtime::{Event, Policy};
use indicatif::HumanBytes;

use super::style::ID;
use super::{Out, counted, history, one_line, runs};

fn destination(Destination { host, port, request, .. }: &Destination) -> String {
    format!("{host}:{port}")
        + &request.as_ref().map(|request| format!(" ({})", runs::brief(request))).unwrap_or_default()
}

pub(super) fn effect(effect: &Effect, shorten: fn(&str) -> String) -> String {
    match effect {
        Effect::Command { command } => format!("$ {}", shorten(&command.to_string())),
        Effect::ToolCall { tool, arguments, .. } => {
            format!("the call {} {}", runs::brief(tool), shorten(&arguments.to_string()))
        }
        Effect::Connection(to) if to.port == 0 => format!("a lookup of {}", to.host),
        Effect::Connection(to) => format!("a connection to {}", destination(to)),
        Effect::Step { id, .. } => format!("the step {}", id.short()),
        _ => "an effect".to_owned(),
    }
}

pub fn describe(event: &Event, shorten: fn(&str) -> String) -> Option<String> {
    Some(match event {
        Event::Narrowed { .. } => "Narrowed its permissions".to_owned(),
        Event::Allowed { hosts, replaces_hosts: true, .. } => {
            format!(
                "Its hosts are now: {}",
                if hosts.is_empty() { "none".to_owned() } else { one_line(&hosts.join(", ")) }
            )
        }
        Event::Allowed { hosts, variables, paths, .. } => {
            let all = hosts.iter().chain(variables).cloned().chain(paths.iter().map(ToString::to_string));
            format!("Allowed by the owner: {}", one_line(&Vec::from_iter(all).join(", ")))
        }
        Event::Connection { to, .. } => format!("Connected to {}", destination(to)),
        Event::ConnectionClosed { host, port, sent, received } => {
            format!("Closed {host}:{port}: {} sent, {} received", HumanBytes(*sent), HumanBytes(*received))
        }
        Event::Refused { effect: refused, .. } if event.is_expected_refusal() => {
            format!("The agent did without {}", effect(refused, shorten))
        }
        Event::Refused { effect: refused, by, reason } => {
            format!("Refused by {by}: {}\n  {}", effect(refused, shorten), shorten(reason).replace('\n', "\n  "))
        }
        Event::Answered { effect: answered, by, .. } => format!("Answered by {by}: {}", effect(answered, shorten)),
        Event::Committed { id, step, complete } => {
            format!("Step {step} is {}{}", id.short(), if *complete { "" } else { " (incomplete)" })
        }
        Event::Discarded => "Discarded".to_owned(),
        _ => return None,
    })
}

/// Any event, with its undo action.
pub fn with_undo(event: &Event, shorten: fn(&str) -> String) -> Option<String> {
    let text = history::describe(event, shorten)?;
    let Some(Reversibility::Compensable { undo }) = event.mark() else { return Some(text) };
    Some(format!("{text}\n  To undo: {}", shorten(&undo.command)))
}

pub fn describe_whole(event: &Event) -> Option<String> {
    with_undo(event, str::to_owned)
}

pub fn notice(out: &mut Out, Notice { time, branch, event, .. }: &Notice) -> io::Result<()> {
    let Some(text) = with_undo(event, runs::brief) else { return Ok(()) };
    let time = time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%H:%M:%S").to_string();
    text.lines().try_for_each(|line| {
        write!(out, "{time} ")?;
        out.span(ID, branch)?;
        writeln!(out, " {line}")
    })
}

pub fn refusal(Refusal { by, reason, was_undone, .. }: &Refusal) -> String {
    format!("{} by {by}: {reason}", if *was_undone { "undone" } else { "refused" })
}

pub fn aftermath(
    out: &mut Out,
    RolledBack { compensated, not_undone, applied, branch, .. }: &RolledBack,
) -> io::Result<()> {
    // A GET has left nothing to undo.
    let is_a_read = |each: &&PastEffect| matches!(&each.effect, Event::ApiCall { method, .. } if method == "GET");
    let (calls, others): (Vec<_>, Vec<_>) = not_undone
        .iter()
        .filter(|each| !is_a_read(each))
        .partition(|each| matches!(each.effect, Event::ModelResponse(_)));
    let line = |each: &PastEffect| {
        each.step.map_or("after the last step".to_owned(), |step| format!("step {step}"))
            + ": "
            + &one_line(&each.to_string())
    };
    for (title, lines) in [
        ("Undone", Vec::from_iter(compensated.iter().map(line))),
        ("Not undone", others.into_iter().map(line).collect()),
    ] {
        for same in lines.chunk_by(PartialEq::eq) {
            writeln!(
                out,
                "{title}, {}{}",
                same[0],
                if same.len() > 1 { format!(", {} times", same.len()) } else { String::new() }
            )?;
        }
    }
    if !calls.is_empty() {
        writeln!(out, "Not undone: {}", counted(calls.len(), "model call"))?;
    }
    applied.iter().try_for_each(|step| {
        writeln!(
            out,
            "Not undone, step {step}: it was applied to the folder, which `coppice apply {}` puts back",
            branch.name
        )
    })
}

pub fn policy(out: &mut Out, ShownPolicy { policy, handlers, .. }: &ShownPolicy) -> io::Result<()> {
    fn texts<T: ToString>(items: impl IntoIterator<Item = T>) -> Vec<String> {
        items.into_iter().map(|item| item.to_string()).collect()
    }
    let Policy { project, access, volumes, hidden, hosts, memory, pids, gates, reviews, image, obstacle, .. } = policy;
    let mut view = policy.view.clone().unwrap_or_default();
    view.shown.retain(|path| path != project && !policy.repositories.contains(path));
    view.private.retain(|path| !view.copied.contains(path) && path.path().symlink_metadata().is_ok());
    // A history from before home folders were private.
    view.shown.extend(policy.home.clone().filter(|_| policy.view.is_none() && image.is_none()));
    let rules = [
        ("project", texts([project])),
        ("starts in", texts(&policy.subfolder)),
        ("repository", texts(&policy.repositories)),
        ("image", texts(image.iter().map(|image| format!("{} as {}:{}", image.source, image.uid, image.gid)))),
        ("can't run", texts(obstacle)),
        ("private", texts(&view.private)),
        ("shown", texts(&view.shown)),
        ("copied", texts(&view.copied)),
        ("read-only", texts(&access.read_only)),
        ("writable", texts(access.writable.iter().chain(volumes))),
        ("hidden", texts(hidden)),
        ("host", texts(hosts)),
        ("variable", texts(policy.granted.env.keys())),
        ("memory", texts(memory.map(HumanBytes))),
        ("pids", texts(pids)),
        ("gate", texts(gates.iter().map(|hook| &hook.command))),
        ("review", texts(reviews.iter().map(|hook| &hook.command))),
        ("handler", texts(handlers)),
    ];
    out.table(
        ["RULE", "VALUE"],
        rules.into_iter().flat_map(|(rule, values)| values.into_iter().map(move |value| [rule.to_owned(), value])),
    )
}
