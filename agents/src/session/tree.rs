//! Lays out every step that a session, its forks and its rollbacks have taken.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use coppice_runtime::api::Step;
use coppice_runtime::session::{Sender, StateUpdate};
use coppice_runtime::{Event, Id};

use super::cell::code_of;
use super::host::Host;
use super::{ShowTree, TreeNode};
use crate::common::excerpts::first_line;

fn summary(step: &Step) -> String {
    let line = |text: &str| first_line(text, 120);
    let parts = step.commit.events.iter().filter_map(|event| match event {
        Event::Observation(told) if matches!(told.from, Sender::User | Sender::Agent) => {
            Some(format!("> {}", line(&told.text)))
        }
        Event::Action(action) => Some(match action.tool_calls.first() {
            Some(call) => format!(">>> {}", line(&code_of(call).unwrap_or_default())),
            None => line(&action.text),
        }),
        Event::StateUpdate(StateUpdate::Started { .. }) => Some("(started)".to_owned()),
        Event::StateUpdate(StateUpdate::Compacted { .. }) => Some("(compacted)".to_owned()),
        Event::StateUpdate(StateUpdate::Refined { .. }) => Some("(refined)".to_owned()),
        Event::StateUpdate(StateUpdate::Spawned { name, .. }) => Some(format!("(spawned {name})")),
        Event::Evaluation(verdict) => Some(format!("(gate {})", if verdict.passed { "passed" } else { "failed" })),
        Event::Merged { .. } => Some("(merged)".to_owned()),
        _ => None,
    });
    let command = || {
        let found = step.commit.events.iter().find_map(|event| match event {
            Event::Command { command, .. } => Some(format!("$ {}", line(&command.to_string()))),
            _ => None,
        });
        found.unwrap_or_default()
    };
    Some(Vec::from_iter(parts).join("  ")).filter(|text| !text.is_empty()).unwrap_or_else(command)
}

impl Host {
    pub fn tree(&self, ShowTree { session }: ShowTree) -> Result<Vec<TreeNode>> {
        let (record, own) = (self.record(&session)?, self.log(&session)?);
        let (mut names, mut due) = (Vec::new(), Vec::<Id>::new());
        for (name, entry) in self.table().sessions.iter().filter(|(_, entry)| entry.record.tree == record.tree) {
            names.push(name.clone());
            due.extend(&entry.record.abandoned);
        }
        let (mut steps, mut tips) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        let mut logs = Vec::new();
        for name in names {
            let log = if name == session { own.clone() } else { self.log(&name)? };
            tips.entry(log[log.len() - 1].id).or_default().push(name);
            logs.push(log);
        }
        // What `gc` has freed is left out.
        while let Some(log) = logs.pop().or_else(|| Some(self.log(&due.pop()?.to_string()).unwrap_or_default())) {
            for step in log {
                let (id, is_new) = (step.id, !steps.contains_key(&step.id));
                due.extend(step.commit.events.iter().filter(|_| is_new).filter_map(|event| match event {
                    Event::RolledBack { from, .. } => Some(*from),
                    _ => None,
                }));
                steps.insert(id, step);
            }
        }
        let mut later = HashMap::<_, Vec<&Step>>::new();
        steps.values().for_each(|step| later.entry(step.commit.parents.first().copied()).or_default().push(step));
        let own = HashSet::<_>::from_iter(own.iter().map(|step| step.id));
        // The line that goes on at the same level comes last: the session's own, or else the newest.
        later.values_mut().for_each(|steps| steps.sort_by_key(|step| (own.contains(&step.id), step.commit.time)));
        let first = record.birth.map(|birth| birth.step).filter(|step| own.contains(step));
        let (mut nodes, mut stack) = (Vec::new(), Vec::<(&Step, usize)>::new());
        let mut parent = Some((first, 0));
        while let Some((id, level)) = parent {
            let next = later.get(&id).into_iter().flatten().rev().enumerate();
            stack.extend(next.map(|(place, step)| (*step, level + usize::from(place > 0))));
            parent = stack.pop().map(|(step, level)| {
                let (id, tips) = (step.id, tips.remove(&step.id).unwrap_or_default());
                nodes.push(TreeNode {
                    id,
                    step: step.commit.step,
                    level,
                    summary: summary(step),
                    tips,
                    is_own: own.contains(&id),
                });
                (Some(id), level)
            });
        }
        Ok(nodes)
    }
}
