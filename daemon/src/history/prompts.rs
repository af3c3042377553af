//! Finds where a user's turn began in a history.

use anyhow::{Result, bail};
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_trace::{Commit, Event, Id, Objects, Store, directory};

use super::revisions::history;

/// The last thing that a user asked of a branch, and all that has come of it.
pub struct Turn {
    /// The step just before.
    pub before: Id,
    /// Whether an agent would go on from there by itself.
    pub is_at_work: bool,
    /// The prompts, commands and merges since, oldest first.
    pub asked: Vec<Event>,
}

/// With its number, the last step up to `tip` in which more happened than an agent's rest, its idle requests, and commands
/// beside it that left the project as it was.
pub fn last_work(store: &Store, tip: Id) -> Result<(Id, u64)> {
    use Event::*;
    let is_work = |event: &Event| {
        event.prompt().is_some()
            || event.is_of_session()
            || matches!(event, Merged { .. } | ToolCall { .. } | AgentStarted { .. } | AgentExited { .. })
    };
    let project_in = |commit: &Commit| {
        let project = store.load::<Policy>(commit.policy)?.project;
        anyhow::Ok(directory::find(store, commit.files, project.path())?.and_then(|folder| folder.entries()))
    };
    for found in history(store, tip) {
        let (id, commit) = found?;
        let parent = commit.parents.first().filter(|_| commit.events.iter().any(|it| matches!(it, Command { .. })));
        let has_edited = |parent: &Id| anyhow::Ok(project_in(&store.load(*parent)?)? != project_in(&commit)?);
        if commit.agent.is_none() || commit.events.iter().any(is_work) || parent.map_or(Ok(false), has_edited)? {
            return Ok((id, commit.step));
        }
    }
    Ok((tip, store.load::<Commit>(tip)?.step))
}

/// The last turn up to `tip`, or the last whose prompt or command has `words`. `name` is for messages.
pub fn last_turn(store: &Store, name: &str, tip: Id, words: Option<&str>) -> Result<Turn> {
    let fits = |event: &Event| event.asks_for(words.unwrap_or_default());
    // The number of the step to go back to, once that is known.
    let (mut asked, mut goal, mut next) = (Vec::new(), None, Some(tip));
    // Whether the agent has rested before any request that it made after this step.
    let mut rests_first = false;
    while let Some(id) = next {
        let commit: Commit = store.load(id)?;
        let starts_agent = commit.events.iter().any(|event| matches!(event, Event::AgentStarted { .. }));
        if goal.is_some_and(|goal| commit.step <= goal || starts_agent) {
            asked.reverse();
            let is_at_work = commit.agent.is_some() && !is_resting(store, &commit)?;
            return Ok(Turn { before: id, is_at_work, asked });
        }
        for event in commit.events.iter().rev().filter(|event| event.prompt().is_some()) {
            let before = commit.step.saturating_sub(1);
            let typed_after = match event {
                // One that the agent was started with leads back to its start.
                Event::Prompt { typed_after, .. } => typed_after.unwrap_or(0).min(before),
                _ => before,
            };
            goal = goal.or(fits(event).then_some(typed_after));
            asked.push(event.clone());
        }
        // A cell of the built-in agent's is no command of the user's.
        for event in commit.events.iter().filter(|_| !commit.events.iter().any(Event::is_of_session)) {
            match event {
                // One that was made beside an agent goes with that agent's turn.
                Event::Command { .. } | Event::Spawned(_) | Event::Edited { .. }
                    if commit.agent.is_none() && fits(event) =>
                {
                    goal = goal.or(Some(commit.step.saturating_sub(1)));
                    asked.push(event.clone());
                }
                Event::Command { .. } | Event::Spawned(_) | Event::Edited { .. } | Event::Merged { .. } => {
                    asked.push(event.clone())
                }
                Event::Rested | Event::ModelRequest(_) => rests_first = *event == Event::Rested,
                _ => {}
            }
        }
        if starts_agent && goal.is_none() && words.is_none() && id != tip {
            if rests_first {
                break;
            }
            // Its task wasn't recognised among its arguments.
            goal = Some(commit.step);
            continue;
        }
        next = commit.parents.first().copied();
    }
    let error = match words {
        Some(words) => Error::not_found(format!("{name} has no prompt or command with the words {words:?}")),
        None => Error::conflict(format!("{name} has no prompt or command to take back")),
    };
    bail!(error.hint(format!("`coppice log {name} --oneline` lists its steps")))
}

fn is_resting(store: &Store, commit: &Commit) -> Result<bool> {
    let record = commit.agent.map(|id| store.load::<coppice_machine::AgentRecord>(id)).transpose()?;
    Ok(record.is_some_and(|record| record.is_at_rest()))
}
