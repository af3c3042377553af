//! What the page can change. Each answer is the text that the command line would print.

use std::io::{self, Write};

use anyhow::{Result, bail};
use coppice_agents::{Instruct, Instruction};
use coppice_runtime::api::{self, Operation, Update};
use coppice_runtime::model::Order;
use coppice_runtime::{Client, Error, ErrorKind, Event, Id};
use serde::{Deserialize, Serialize};

use crate::graph::id_of;
use crate::render::{self, Out};
use crate::session::{self, if_known};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fork {
    id: Id,
    /// A branch that has the step, whose permissions and handlers the fork inherits.
    through: Option<(String, u64)>,
    name: String,
    say: String,
    files_only: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    id: Id,
    branch: String,
    files_only: bool,
}

#[derive(Serialize)]
pub struct RolledBack {
    told: String,
    /// The rollback that takes this one back, with the work since the branch's last step.
    undo: Option<Rollback>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resume {
    branch: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Say {
    branch: String,
    text: String,
}

/// Its reply as `tell` words it, and then its warnings.
fn perform<O: Operation>(
    client: &Client,
    request: &O,
    tell: impl FnOnce(&mut Out, O::Reply) -> io::Result<()>,
) -> Result<String> {
    let (mut text, mut warnings) = (Vec::new(), Vec::new());
    let reply = client.call_with(request, |update| match update {
        Update::Warning { message } => writeln!(warnings, "Warning: {}", render::printable(&message)),
        _ => Ok(()),
    })?;
    tell(&mut Out::plain(&mut text), reply)?;
    Ok(String::from_utf8([text, warnings].concat())?)
}

/// A session takes its children and its record along, which an operation on its branch wouldn't.
fn instruct(client: &Client, session: &str, instruction: Instruction, done: String) -> Result<Option<String>> {
    if_known(perform(client, &Instruct::new(session, instruction), |out, _| writeln!(out, "{done}")))
}

pub fn fork(client: &Client, Fork { id, through, name, say, files_only }: Fork) -> Result<String> {
    let rev = through.as_ref().map_or_else(|| id.to_string(), |(branch, step)| format!("{branch}@{step}"));
    if id_of(client, rev.clone())? != id {
        bail!(
            Error::new(ErrorKind::Conflict, format!("{rev} is no longer {}", id.short())).hint("choose the step again")
        );
    }
    let say = Some(say).filter(|text| !text.trim().is_empty());
    if let Some((session, _)) = through.filter(|_| !files_only) {
        let fork = Instruction::Fork { rev: Some(rev.clone()), name: Some(name.clone()) };
        if let Some(done) = instruct(client, &session, fork, format!("Forked the session {name} from {rev}"))? {
            return say.map_or(Ok(()), |text| session::say(client, name, text)).map(|()| done);
        }
    }
    let mut request = api::Fork::new(rev, name);
    (request.files_only, request.orders) = (files_only, Vec::from_iter(say.map(|text| Order::Say { text })));
    perform(client, &request, |out, forks| render::forked(out, &forks))
}

/// What the latest rollback of a branch after this cursor has left behind.
fn abandoned_since(client: &Client, cursor: u64, branch: &str) -> Result<Option<Id>> {
    let (mut watch, mut abandoned) = (api::Watch::new(), None);
    (watch.branches, watch.from, watch.no_follow) = (vec![branch.to_owned()], Some(cursor), true);
    client.call_with(&watch, |update| {
        if let Update::Notice { notice } = update
            && let Event::RolledBack { from, .. } = notice.event
        {
            abandoned = Some(from);
        }
        Ok(())
    })?;
    Ok(abandoned)
}

pub fn roll_back(client: &Client, Rollback { id, branch, files_only }: Rollback) -> Result<RolledBack> {
    let (back, done) = (Instruction::Rollback { rev: id.to_string() }, format!("{branch} is now at {}", id.short()));
    let cursor = super::feed::cursor_now(client)?.cursor;
    let undo = |id, files_only| Rollback { id, branch: branch.clone(), files_only };
    if !files_only && let Some(told) = instruct(client, &branch, back, done)? {
        return Ok(RolledBack { told, undo: abandoned_since(client, cursor, &branch)?.map(|id| undo(id, false)) });
    }
    let (mut request, mut back) = (api::Rollback::new(&branch, id.to_string()), None);
    request.files_only = files_only;
    let told = perform(client, &request, |out, mut done| {
        back = (done.abandoned != done.branch.id).then(|| undo(done.abandoned, !done.abandoned_complete));
        // This keeps "To undo this" out of the text, since the page has a button for that.
        done.abandoned = done.branch.id;
        render::rolled_back(out, &done)
    })?;
    Ok(RolledBack { told, undo: back })
}

pub fn resume(client: &Client, Resume { branch }: Resume) -> Result<String> {
    let done = format!("{branch} is running");
    instruct(client, &branch, Instruction::Resume, done)?
        .map_or_else(|| perform(client, &api::Resume::new(&branch), |out, it| render::states(out, &[it])), Ok)
}

pub fn say(client: &Client, Say { branch, text }: Say) -> Result<String> {
    session::say(client, branch.clone(), text).map(|()| format!("The model of {branch} reads that at its next request"))
}
