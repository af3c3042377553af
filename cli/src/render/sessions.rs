//! The built-in agent's sessions, events and harness.

use std::io::{self, Write};

use coppice_agents::{HarnessEntry, Refinement, Session, Status, TreeNode};
use coppice_runtime::Event;
use coppice_runtime::session::{Evaluation, GoalState, Sender, StateUpdate};
use indicatif::HumanCount;

use super::changes::unified;
use super::runs::{brief, tokens};
use super::status::since;
use super::style::HEADING;
use super::{Out, counted, one_line};

pub fn update(update: &StateUpdate) -> Option<String> {
    Some(match update {
        StateUpdate::Compacted { tokens_before, .. } => format!("Compacted {}", counted(*tokens_before, "token")),
        StateUpdate::Refined { refinement: Some(id), reason, .. } => format!("Refinement {id}: {reason}"),
        StateUpdate::Refined { reason, .. } => format!("No refinement. {reason}"),
        StateUpdate::Spawned { session, .. } => format!("Spawned {session}"),
        StateUpdate::Goal(goal) if goal.state == GoalState::Complete => "The goal is complete".to_owned(),
        _ => return None,
    })
}

/// `shorten` is for what a person or a model wrote.
pub fn describe(event: &Event, shorten: fn(&str) -> String) -> Option<String> {
    Some(match event {
        Event::Observation(told) if told.from == Sender::User => format!("User: {}", shorten(&told.text)),
        Event::Observation(told) if told.from == Sender::Cell => format!("Result: {}", shorten(&told.text)),
        Event::Observation(told) => shorten(&told.text),
        Event::Action(action) => {
            let usage = action.usage.map(|usage| format!("; {}", tokens(&usage))).unwrap_or_default();
            let text = Some(shorten(&action.text)).filter(|text| !text.is_empty()).map(|text| format!("\n  {text}"));
            format!("Reply of {}{usage}{}", brief(&action.model), text.unwrap_or_default())
        }
        Event::StateUpdate(StateUpdate::Started { .. }) => "A conversation began".to_owned(),
        Event::StateUpdate(StateUpdate::Failed { reason }) => format!("The model call failed: {reason}"),
        Event::StateUpdate(changed) => shorten(&update(changed)?),
        Event::Evaluation(Evaluation { command, passed, .. }) => {
            format!("The gate {}: {}", if *passed { "passed" } else { "failed" }, shorten(command))
        }
        Event::Feedback { text, score } => {
            format!("Feedback{}: {}", score.map(|score| format!(" ({score})")).unwrap_or_default(), shorten(text))
        }
        _ => return None,
    })
}

pub fn status(session: &Session) -> &'static str {
    match session.status {
        Status::Running => "running",
        Status::Idle => "idle",
        _ => "inactive",
    }
}

/// What it is doing, or why it isn't.
pub fn remark(session: &Session) -> String {
    match &session.stop {
        _ if session.status == Status::Running => session.activity.clone(),
        Some(stop) => format!("stopped: {stop}"),
        None if session.has_work => "goes on when it is addressed".to_owned(),
        None => String::new(),
    }
}

pub fn list(out: &mut Out, sessions: &[Session]) -> io::Result<()> {
    let row = |session: &Session| {
        let (turns, tokens) =
            (session.cost.calls.to_string(), HumanCount(session.cost.usage.total_tokens()).to_string());
        let about =
            Some(remark(session)).filter(|remark| !remark.is_empty()).map(|remark| format!(" ({})", brief(&remark)));
        [
            session.name.clone(),
            status(session).to_owned(),
            turns,
            tokens,
            format!("{} ago", since(session.time)),
            brief(&session.title) + &about.unwrap_or_default(),
        ]
    };
    out.table(["SESSION", "STATE", "TURNS", "TOKENS", "ADDRESSED", "TASK"], sessions.iter().map(row))
}

pub fn tree_line(TreeNode { id, step, level, summary, tips, is_own, .. }: &TreeNode) -> String {
    let tips: String = tips.iter().map(|name| format!(" [{name}]")).collect();
    one_line(&format!(
        "{}{} {} @{step}{tips} {summary}",
        "| ".repeat(*level),
        if *is_own { '*' } else { 'o' },
        id.short()
    ))
}

pub fn tree(out: &mut Out, nodes: &[TreeNode]) -> io::Result<()> {
    nodes.iter().try_for_each(|node| writeln!(out, "{}", tree_line(node)))
}

pub fn harness(out: &mut Out, entries: &[HarnessEntry]) -> io::Result<()> {
    out.table(
        ["KIND", "NAME", "DESCRIPTION"],
        entries.iter().map(|entry| [entry.kind.to_string(), entry.name.clone(), brief(&entry.description)]),
    )
}

pub fn refinements(out: &mut Out, refinements: &[Refinement]) -> io::Result<()> {
    let row = |Refinement { id, time, by, reason, .. }: &Refinement| {
        [id.to_string(), format!("{} ago", since(*time)), by.clone(), reason.clone()]
    };
    out.table(["REFINEMENT", "MADE", "BY", "REASON"], refinements.iter().map(row))
}

pub fn refinement(out: &mut Out, refinements: &[Refinement]) -> io::Result<()> {
    refinements.iter().try_for_each(|Refinement { id, by, reason, diff, .. }| {
        out.line(HEADING, one_line(&format!("Refinement {id}, by {by}: {reason}")))?;
        unified(out, diff)
    })
}
