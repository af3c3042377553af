//! Sums a branch up: what it is doing, what it has changed, and what it was refused.

use anyhow::Result;
use coppice_machine::Caller;
use coppice_policy::{HostRule, Policy};
use coppice_runtime::api::{Change, Diff, Inspect, Inspected, Refused, State};
use coppice_trace::effect::Effect;
use coppice_trace::{Event, Objects, directory};

use super::branches::{describe, with_exit};
use super::read::diff;
use super::transcripts::Found;
use crate::daemon::Daemon;
use crate::history::changes::changes_since;
use crate::history::revisions::{self, files_of, history, origin_of};

const MAX_STEPS: usize = 1000;
const MAX_REFUSED: usize = 100;

/// Adds a refusal, or counts it with an equal one that came later.
fn note_refusal(all: &mut Vec<Refused>, event: &Event, name: &str, policy: &Policy) {
    let Event::Refused { effect, by, .. } = event else { return };
    let mut remedy = None;
    if let Effect::Connection(to) = effect {
        let rule = if to.port == 0 { HostRule::named(&to.host) } else { HostRule::only(&to.host, to.port) }.ok();
        let is_allowed = rule.as_ref().is_some_and(|rule| policy.hosts.iter().any(|allowed| allowed.admits(rule)));
        if event.is_expected_refusal() || by == "network" || by == "policy" && is_allowed {
            return;
        }
        remedy = rule.filter(|_| by == "policy").map(|rule| rule.command_for(name));
    }
    let is_like = |known: &&mut Refused| match (&known.event, effect) {
        (Event::Refused { effect: Effect::Connection(known), .. }, Effect::Connection(to)) => {
            (&known.host, known.port) == (&to.host, to.port)
        }
        (known, _) => known == event,
    };
    if let Some(known) = all.iter_mut().find(is_like) {
        known.times += 1;
    } else if all.len() < MAX_REFUSED {
        all.push(Refused { event: event.clone(), times: 1, remedy });
    }
}

pub fn inspect(daemon: &Daemon, Inspect { branch: name }: Inspect, caller: &dyn Caller) -> Result<Inspected> {
    let store = &*daemon.store;
    let (head, branch) = (revisions::branch(store, &name)?, daemon.branches.get(&name));
    let (policy, (tip, now)) = (store.load::<Policy>(head.policy)?, daemon.branches.files_at(&name)?);
    let mut changes = diff(daemon, Diff { work_only: true, ..Diff::new(&name) }, caller)?;
    Change::keep_work(&mut changes);
    let origin = origin_of(store, tip)?.id;
    let applications = store.refs(|refs| refs.applications(origin))?;
    let applied = applications.iter().find(|it| it.branch.as_ref() == Some(&name) && !it.folder.is_empty());
    let since_applied = applied.map(|it| changes_since(store, files_of(store, it.id)?, (tip, &now), &Diff::default()));
    let (awaits_model, call) = branch.agent().map_or((false, None), |agent| {
        let io = agent.io();
        (io.gateway.is_asking(), io.gateway.open_call())
    });
    let mut inspected = Inspected {
        branch: with_exit(daemon, describe(daemon, &head)?, MAX_STEPS),
        agent: None,
        at_work_on: call,
        awaits_model,
        last_prompt: None,
        retry_from: None,
        changes,
        is_applied: since_applied.transpose()?.is_some_and(|changes| changes.iter().all(|it| it.left_out.is_some())),
        is_in_git: directory::find(store, now.files, &policy.project.path().join(".git"))?.is_some(),
        has_transcripts: false,
        refused: Vec::new(),
    };
    let pending = [head.pending.clone(), branch.pending_events()].concat();
    if inspected.branch.state == State::Busy {
        inspected.at_work_on = pending.iter().rfind(|event| matches!(event, Event::Command { .. })).cloned();
    }
    pending.iter().rev().for_each(|event| note_refusal(&mut inspected.refused, event, &name, &policy));
    for (count, found) in history(store, tip).enumerate() {
        let (_, commit) = found?;
        for event in commit.events.iter().rev() {
            if count < MAX_STEPS {
                note_refusal(&mut inspected.refused, event, &name, &policy);
            }
            match event {
                Event::Prompt { text, typed_after } if inspected.last_prompt.is_none() => {
                    (inspected.last_prompt, inspected.retry_from) =
                        (Some(text.clone()), typed_after.or(Some(commit.step)));
                }
                Event::AgentStarted { program, profile, .. } if inspected.agent.is_none() => {
                    let program = program.first().and_then(|program| program.path().file_name());
                    inspected.agent = program.map(|name| name.to_string_lossy().into_owned());
                    inspected.retry_from.get_or_insert((commit.step + 1).min(now.step));
                    let transcripts = profile.as_ref().map(|profile| Found::at(store, &now, profile, caller));
                    inspected.has_transcripts = transcripts.transpose()?.is_some_and(|found| found.seem_new());
                }
                _ => {}
            }
        }
        if count >= MAX_STEPS && (inspected.agent.is_some() || commit.agent.is_none()) {
            break;
        }
    }
    Ok(inspected)
}
