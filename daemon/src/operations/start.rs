//! What forks and rollbacks check before they start from a commit.

use anyhow::{Result, bail};
use coppice_gateway::Masks;
use coppice_machine::{Caller, StartPoint};
use coppice_protocols::upstream::check_upstream;
use coppice_runtime::{Error, api};
use coppice_trace::model::{Budget, Order};
use coppice_trace::{Commit, Id, Objects, Store};

/// Without these as it sent them, an agent would get an answer that it can't read, or to another question.
const AGENTS_OWN_FIELDS: [&str; 4] = ["messages", "input", "contents", "stream"];

pub(super) fn checked_upstream(url: &str) -> Result<String, Error> {
    check_upstream(url).map_err(|error| Error::invalid(error.to_string()))
}

pub(super) fn checked(order: Order) -> Result<Order, Error> {
    let fault = match &order {
        Order::Upstream { url } => return checked_upstream(url).map(|url| Order::Upstream { url }),
        Order::Say { text } if text.trim().is_empty() => "the message is empty".to_owned(),
        Order::Model { name } if name.trim().is_empty() => "the model's name is empty".to_owned(),
        Order::Answer(reply) if reply.tool_calls.iter().any(|call| call.name.is_empty()) => {
            "a tool call has no name".to_owned()
        }
        Order::Settings { fields, .. }
            if let Some(name) = AGENTS_OWN_FIELDS.iter().find(|name| fields.contains_key(**name)) =>
        {
            format!("{name:?} is the agent's own to set")
        }
        Order::Headers { headers } if let Err(error) = coppice_protocols::check_headers(headers) => error.to_string(),
        Order::Recall { masks, .. } if let Err(error) = Masks::new(masks) => format!("{error:#}"),
        _ => return Ok(order),
    };
    Err(Error::invalid(fault))
}

/// For a branch whose agent has been given a message.
pub(super) fn note_if_resting(api::Branch { name, awaits_user, .. }: &api::Branch, caller: &dyn Caller) {
    if *awaits_user {
        caller.remark(format!(
            "{name} rests at its prompt, so the message goes with what you next type there: coppice attach {name}"
        ));
    }
}

pub(super) fn cannot(action: &str, error: anyhow::Error, commit: &Commit, files_only: bool) -> Error {
    let error = Error::from(error.context(format!("cannot {action}")));
    let fallback = (commit.processes.is_some() && !files_only)
        .then(|| "--files-only starts from the step's files alone".to_owned());
    Error { hint: error.hint.clone().or(fallback), ..error }
}

pub fn check_upstream_is_known(store: &Store, rev: &str, origin: StartPoint, orders: &[Order]) -> Result<()> {
    if !orders.iter().any(|order| matches!(order, Order::Upstream { .. }))
        && origin.agent(store)?.is_some_and(|record| record.gateway.awaits_upstream())
    {
        let error =
            Error::conflict(format!("{rev} came from another store, and its agent's upstream didn't come along"));
        bail!(error.hint("name a server that may have your key with --upstream URL"));
    }
    Ok(())
}

/// The orders for a branch that starts at a commit. Unless it is to keep counting, it gets the run's budget afresh.
pub fn orders_for(
    store: &Store,
    (rev, id, commit): (&str, Id, &Commit),
    files_only: bool,
    (given, keeps_counting): (Vec<Order>, bool),
) -> Result<Vec<Order>> {
    let mut orders = given.into_iter().map(checked).collect::<Result<Vec<_>, _>>()?;
    match (StartPoint { files_only, ..StartPoint::at(id, commit) }).agent(store)? {
        Some(record)
            if record.gateway.has_budget()
                && !keeps_counting
                && !orders.iter().any(|order| matches!(order, Order::Budget(_))) =>
        {
            orders.push(Order::Budget(Budget::default()));
        }
        None if !orders.is_empty() => {
            let error = Error::conflict(format!("a fork of {rev} would have no agent to steer"));
            bail!(error.hint("fork a step of a run from before its agent's exit, and without --files-only"));
        }
        _ => {}
    }
    Ok(orders)
}

pub fn check_restorable(store: &Store, action: &str, id: Id, commit: &Commit, files_only: bool) -> Result<()> {
    let Some(gap) = commit.gaps.first().filter(|_| !files_only) else { return Ok(()) };
    let is_complete = |id| store.load::<Commit>(id).is_ok_and(|commit| commit.is_complete());
    let earlier = store.refs(|refs| refs.ancestor(id, |commit| is_complete(commit.id)))?;
    let earlier = earlier
        .map(|commit| format!("use the last complete step before it, @{}, or ", commit.step))
        .unwrap_or_default();
    bail!(Error::conflict(format!("cannot {action}: {gap}")).hint(format!("{earlier}pass --files-only")))
}
