//! What a replay has to do again, out of a history's events.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_runtime::api::{Exec, Merge, Step};
use coppice_trace::effect::Effect;
use coppice_trace::model::Order;
use coppice_trace::{Commit, Content, Event, Id, Objects, Output, Store};

use super::beside;
use crate::history::policies::{keep, policy_at, policy_of};

/// What was done to the branch, or happened to it, apart from model calls.
pub enum Act {
    Command {
        request: Exec,
        is_interactive: bool,
        stdin: Content,
        outcome: (i32, [Output; 2]),
    },
    Input {
        bytes: Content,
        typing: Vec<(u64, u64)>,
        is_last: bool,
    },
    Beside(beside::Act),
    Exit(i32),
    Rest,
    /// With the policy that it gave.
    Allow {
        policy: Id,
        replaces_hosts: bool,
    },
    /// One that matters only if the replay goes on live.
    Steer(Order),
    /// With a narrower policy, or else without its processes.
    Restart(Option<Id>),
    /// With the commit on which it was first made.
    Merge(Merge, Option<Id>),
    /// A handler's, which comes after the rest of its step.
    Amend(Event),
}

pub fn acts_in(history: &[Step]) -> Result<VecDeque<(u64, Act)>> {
    let (mut acts, mut spawned) = (VecDeque::new(), beside::Reader::default());
    for Step { id, commit: commit @ Commit { step, events, parents, .. }, .. } in history {
        let [mut first, last] =
            spawned.acts_in(*id, commit).map(|all| all.into_iter().map(|act| (*step, Act::Beside(act))));
        for (event, next) in events.iter().zip(events.iter().skip(1).map(Some).chain([None])) {
            if let Event::Outcome { stdin, .. }
            | Event::AgentStreams { stdin, .. }
            | Event::SpawnedStreams { stdin, .. } = event
                && stdin.omitted > 0
            {
                bail!(Error::conflict(format!("step {step} had more input than is recorded, so it can't be replayed")));
            }
            let act = match (event, next) {
                (
                    Event::Command { command, timeout_ms, interactive, spares_children, user, service, mark },
                    Some(Event::Outcome { status, stdin, stdout, stderr, .. }),
                ) => {
                    let has_input = stdin.content.size > 0;
                    let request = Exec {
                        timeout_ms: *timeout_ms,
                        mark: Some(mark.clone()),
                        has_input,
                        spares_children: *spares_children,
                        user: user.clone(),
                        service: service.clone(),
                        ..Exec::new("", command.clone())
                    };
                    Act::Command {
                        request,
                        is_interactive: *interactive,
                        stdin: stdin.content,
                        outcome: (*status, [*stdout, *stderr]),
                    }
                }
                (Event::StateUpdate(_), _) => {
                    let error = Error::conflict(format!("step {step} is a session's, which can't be replayed"));
                    bail!(error.hint(
                        "fork any of its steps, and `coppice agent --name NAME --model MODEL` goes on from there"
                    ))
                }
                (Event::Command { .. }, _) => {
                    bail!(Error::conflict(format!(
                        "step {step} has a command whose outcome was lost, so it can't be replayed"
                    )))
                }
                (Event::AgentStreams { stdin, stdin_ended, typing, .. }, _) => {
                    Act::Input { bytes: stdin.content, typing: typing.clone(), is_last: *stdin_ended }
                }
                (
                    Event::Steered(order @ (Order::Model { .. } | Order::Upstream { .. } | Order::Settings { .. })),
                    _,
                ) => Act::Steer(order.clone()),
                (Event::Rested, _) => Act::Rest,
                (Event::Allowed { policy, replaces_hosts, .. }, _) => {
                    Act::Allow { policy: *policy, replaces_hosts: *replaces_hosts }
                }
                (Event::AgentExited { status }, _) => Act::Exit(*status),
                (Event::Forked { files_only: true, .. } | Event::RolledBack { files_only: true, .. }, _) => {
                    Act::Restart(None)
                }
                (Event::ProcessesLost { .. }, _) => Act::Restart(None),
                (Event::Narrowed { policy }, _) => Act::Restart(Some(*policy)),
                (
                    Event::Merged {
                        from,
                        project_only,
                        on_conflict,
                        first_made_on,
                        base,
                        left_out,
                        keep,
                        take,
                        no_git,
                        verbatim,
                        only,
                        ..
                    },
                    _,
                ) => Act::Merge(
                    Merge {
                        project_only: *project_only,
                        on_conflict: *on_conflict,
                        base: base.map(|base| base.to_string()),
                        leave_out: left_out.clone(),
                        keep: keep.clone(),
                        take: take.clone(),
                        no_git: *no_git,
                        verbatim: *verbatim,
                        only: only.clone(),
                        ..Merge::new(from.to_string(), "")
                    },
                    first_made_on.or(Event::interim_in(events)).or(parents.first().copied()),
                ),
                (Event::Answered { effect: Effect::Step { .. }, .. }, _) => Act::Amend(event.clone()),
                _ => continue,
            };
            if !matches!(act, Act::Restart(_) | Act::Allow { .. }) {
                acts.extend(&mut first);
            }
            acts.push_back((*step, act));
        }
        acts.extend(first.chain(last));
    }
    Ok(acts)
}

/// Takes the grants, upstreams and undo actions out of a pulled step, since a replay does again what its events say.
pub fn disarm(store: &Store, rev: &str, step: &mut Step) -> Result<()> {
    if !store.is_pulled(step.id)? {
        return Ok(());
    }
    let Commit { policy: granted, events, .. } = &mut step.commit;
    let mut own: Policy = store.load(policy_of(store, step.id)?)?;
    own.granted_upstream = store.load::<Policy>(policy_at(store, rev, step.id)?)?.granted_upstream;
    *granted = keep(store, &own)?;
    events.retain(|event| !matches!(event, Event::Allowed { .. } | Event::Steered(Order::Upstream { .. })));
    for event in events {
        match event {
            Event::Narrowed { policy } => *policy = *granted,
            Event::Command { .. } | Event::Spawned(_) | Event::Edited { .. } => *event = event.clone().without_undo(),
            _ => {}
        }
    }
    Ok(())
}
