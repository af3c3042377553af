//! Reads steps and their files.

use std::collections::HashMap;
use std::io;
use std::io::Write;

use anyhow::{Result, bail};
use coppice_checkpoint::Image;
use coppice_gateway::Detail;
use coppice_machine::{AgentRecord, Caller};
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_runtime::api::{Body, Cat, Change, Diff, Log, Note, Pack, Show, Shown, Step, Tokens, Transcript, Update};
use coppice_trace::model::{ModelCall, Source};
use coppice_trace::{Commit, Event, Id, Kind, Node, Objects, OsText, Output, Root, Store, directory};

use crate::daemon::Daemon;
use crate::history::changes::changes_since;
use crate::history::policies::policy_at;
use crate::history::revisions::{branch_in, commit_at, files_of, history, resolve};
use crate::history::services::files_of_service;
use crate::merge::applied::snapshot_in;

pub fn log(daemon: &Daemon, request: Log, _: &dyn Caller) -> Result<Vec<Step>> {
    let (mut history, mut steps) = (history(&daemon.store, resolve(&daemon.store, &request.rev)?), Vec::<Step>::new());
    let limit = request.limit.map_or(usize::MAX, |limit| limit as usize);
    // The totals of a run or a session need its earlier steps too.
    let (is_of_run, mut is_session) = (|step: &Step| step.commit.agent.is_some() || step.tokens.is_some(), false);
    while (steps.len() < limit || is_session || steps.last().is_some_and(is_of_run))
        && let Some((id, commit)) = history.next().transpose()?
    {
        if commit.saved_after().is_some() {
            continue;
        }
        is_session |= commit.events.iter().any(Event::is_of_session);
        steps.push(with_notes(&daemon.store, id, commit)?);
    }
    steps.reverse();
    let mut totals = HashMap::<_, Option<Tokens>>::new();
    for step in &mut steps {
        let total = totals.entry(step.commit.branch.clone()).or_default();
        *total = Tokens::sum(total.iter().chain(&step.tokens).map(|tokens| tokens.usage));
        step.branch_tokens = *total;
    }
    Ok(steps.split_off(steps.len().saturating_sub(limit)))
}

pub fn with_notes(store: &Store, id: Id, commit: Commit) -> Result<Step> {
    Ok(Step { notes: store.refs(|refs| refs.notes(id))?, ..Step::new(id, commit) })
}

pub fn note(daemon: &Daemon, Note { rev, event }: Note, _: &dyn Caller) -> Result<()> {
    let (id, commit) = commit_at(&daemon.store, &rev)?;
    let branch = match &event {
        Event::Decided { about, .. } => about.clone(),
        Event::Scored { .. } | Event::Feedback { .. } => {
            branch_in(&daemon.store, &rev)?.map_or(commit.branch, |branch| branch.name)
        }
        _ => bail!(Error::invalid("only a `decided`, a `scored` or a `feedback` event can be a note")),
    };
    match event {
        // No program could make it again.
        Event::Feedback { .. } => daemon.store.update_refs(|refs| refs.add_note(id, &event))?,
        _ => daemon.store.update_refs_lazily(|refs| refs.add_note(id, &event))?,
    }
    daemon.journal.publish_note(&branch, id, event);
    Ok(())
}

pub fn transcript(
    daemon: &Daemon,
    Transcript { rev, after_step, with_tokens }: Transcript,
    _: &dyn Caller,
) -> Result<Vec<ModelCall>> {
    let mut commits =
        history(&daemon.store, resolve(&daemon.store, &rev)?).map(|found| Ok(found?.1)).collect::<Result<Vec<_>>>()?;
    commits.reverse();
    coppice_gateway::transcript(&commits, Detail { after_step, with_tokens }, &*daemon.store)
}

pub fn body(daemon: &Daemon, Body { rev, of_response, call }: Body, caller: &dyn Caller) -> Result<()> {
    let read = |event: &Event| match event {
        Event::ModelRequest(request) if !of_response && call.is_none_or(|call| call == request.call) => {
            Some(request.body.read(&*daemon.store))
        }
        Event::ModelResponse(answer) if of_response && call.is_none_or(|call| call == answer.call) => {
            Some(answer.response.body.read(&*daemon.store))
        }
        Event::ModelResponse(answer) if call == Some(answer.call) => answer.sent.map(|it| it.read(&*daemon.store)),
        _ => None,
    };
    let in_use = daemon.store.in_use();
    let events = commit_at(&daemon.store, &rev)?.1.events;
    let bodies: Result<Vec<_>, _> = match call {
        // The server's response comes before one that the gateway put in its place.
        Some(_) => {
            let is_supplied =
                |event: &&Event| matches!(event, Event::ModelResponse(it) if it.source == Source::Supplied);
            let newest = || events.iter().flat_map(Event::with_undone).rev();
            newest().filter(|event| !is_supplied(event)).chain(newest()).find_map(read).into_iter().collect()
        }
        None => events.iter().filter_map(read).collect(),
    };
    drop(in_use);
    let bodies = bodies?;
    if bodies.is_empty() {
        let error =
            Error::not_found(format!("{rev} has no model {}", if of_response { "response" } else { "request" }));
        bail!(error.hint("step N of a run has its Nth request, and the step after it the response"));
    }
    Ok(bodies
        .join(&b'\n')
        .chunks(256 << 10)
        .try_for_each(|chunk| ToCaller(caller, |data| Update::Stdout { data }).write_all(chunk))?)
}

pub fn show(daemon: &Daemon, request: Show, _: &dyn Caller) -> Result<Shown> {
    let (id, commit) = commit_at(&daemon.store, &request.rev)?;
    let text = |pick: fn(&Event) -> Option<Output>| -> Result<String> {
        let mut bytes = Vec::new();
        commit
            .events
            .iter()
            .flat_map(Event::with_undone)
            .filter_map(pick)
            .try_for_each(|output| output.content.copy_to(&*daemon.store, &mut bytes))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    let (stdout, stderr) =
        (text(|event| event.outputs().get(1).copied())?, text(|event| event.outputs().get(2).copied())?);
    let mut tool_results = Vec::new();
    for event in &commit.events {
        if let Event::ToolResult { id, output, .. } = event {
            tool_results.push((id.clone(), String::from_utf8_lossy(&output.read(&*daemon.store)?).into_owned()));
        }
    }
    let background_output =
        text(|event| if let Event::BackgroundOutput { output } = event { Some(*output) } else { None })?;
    let image = commit.processes.map(|image| daemon.store.load::<Image>(image)).transpose()?;
    let programs = image.iter().flat_map(Image::programs).map(|(pid, name)| (pid, name.to_owned())).collect();
    let changes = match commit.parents.first() {
        Some(parent) => {
            let mut asked = Diff::new("");
            (asked.with_patches, asked.work_only) = (true, request.work_only);
            changes_since(&daemon.store, daemon.store.refs(|refs| refs.lineage(*parent))?.files, (id, &commit), &asked)?
        }
        None => Vec::new(),
    };
    Ok(Shown {
        screen: screen_after(&daemon.store, &commit, &stdout)?,
        step: with_notes(&daemon.store, id, commit)?,
        stdout,
        stderr,
        background_output,
        tool_results,
        programs,
        changes,
    })
}

/// What an agent's terminal shows after a step, if the step's output is the agent's alone and has escape sequences.
fn screen_after(store: &Store, commit: &Commit, stdout: &str) -> Result<Option<String>> {
    let is_of_another = |event: &Event| event.outputs().len() > 1 && !matches!(event, Event::AgentStreams { .. });
    if !stdout.contains('\x1b') || commit.events.iter().any(is_of_another) {
        return Ok(None);
    }
    let earlier = commit.parents.first().map(|parent| store.load::<Commit>(*parent)).transpose()?;
    let Some(record) = earlier.and_then(|earlier| earlier.agent).or(commit.agent) else { return Ok(None) };
    Ok(store.load::<AgentRecord>(record)?.screen().map(|screen| screen.text_after(stdout.as_bytes())))
}

pub fn cat(daemon: &Daemon, request: Cat, caller: &dyn Caller) -> Result<()> {
    let in_use = daemon.store.in_use();
    let (id, commit) = daemon.branches.files_at(&request.rev)?;
    let policy: Policy = daemon.store.load(policy_at(&daemon.store, &request.rev, id)?)?;
    let (rev, path) = (&request.rev, &request.path);
    let whole = match directory::follow(&*daemon.store, commit.files, &policy.start().join(path))? {
        (_, Some(_)) => policy.start().join(path),
        _ => policy.project.path().join(path),
    };
    let (resolved, node) = match directory::find(&*daemon.store, commit.files, &whole)? {
        Some(node) if request.no_follow => (whole, Some(node)),
        _ => directory::follow(&*daemon.store, commit.files, &whole)?,
    };
    // The client may read slowly, which mustn't hold up `gc`.
    let content = node.as_ref().and_then(Node::content);
    let _pin = content.map(|content| in_use.pin(Root::Content(content)));
    drop(in_use);
    match node.map(|node| node.kind) {
        _ if policy.hides(&resolved) => {
            bail!(Error::not_found(format!("{path} is hidden from {rev}")))
        }
        Some(Kind::File { content, .. }) => Ok(content.copy_to(
            &*daemon.store,
            &mut io::BufWriter::with_capacity(256 << 10, ToCaller(caller, |data| Update::Stdout { data })),
        )?),
        Some(Kind::Symlink(target)) => Ok(ToCaller(caller, |data| Update::Stdout { data }).write_all(target.bytes())?),
        Some(Kind::Directory { .. }) => bail!(Error::conflict(format!("{path} is a folder in {rev}"))),
        Some(Kind::Fifo | Kind::Socket) => bail!(Error::conflict(format!("{path} is not a regular file in {rev}"))),
        None if policy.image.is_none() && !resolved.starts_with(&policy.project) => {
            bail!(
                Error::not_found(format!("{rev} has no file {path}"))
                    .hint("outside the project, a step holds only what the branch wrote")
            )
        }
        _ => bail!(Error::not_found(format!("{rev} has no file {path}"))),
    }
}

pub fn pack(daemon: &Daemon, Pack { rev, path, service, exclude }: Pack, caller: &dyn Caller) -> Result<()> {
    let in_use = daemon.store.in_use();
    let (id, commit) = daemon.branches.files_at(&rev)?;
    let policy: Policy = daemon.store.load(policy_at(&daemon.store, &rev, id)?)?;
    let mut writer = daemon.store.writer();
    let files = files_of_service(&mut writer, &policy, commit.files, service.as_deref())?;
    let (resolved, node) = directory::follow(&writer, files, &policy.workdir().join(&path))?;
    let Some(node) = node.filter(|_| !policy.hides(&resolved)) else {
        bail!(Error::not_found(format!("{rev} has no {path}")))
    };
    if let Some(hidden) = policy.hidden.iter().find(|hidden| hidden.path().starts_with(&resolved)) {
        bail!(Error::conflict(format!("{path} holds {hidden}, which is hidden from {rev}")));
    }
    let name = OsText::from(path.path().file_name().unwrap_or(".".as_ref()));
    let export = coppice_images::Export::of(&writer, (name.path(), node), &exclude)?;
    // The client may read slowly, which mustn't hold up `gc`.
    let _pin = in_use.pin(Root::Tree(commit.files));
    drop((writer, in_use));
    export.write(
        &*daemon.store,
        io::BufWriter::with_capacity(256 << 10, ToCaller(caller, |data| Update::Stdout { data })),
    )
}

/// Sends bytes as one kind of update, no faster than the caller reads.
pub(super) struct ToCaller<'a>(pub &'a dyn Caller, pub fn(Vec<u8>) -> Update);

impl Write for ToCaller<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.await_room();
        if self.0.hung_up().is_set() {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        if !bytes.is_empty() {
            self.0.tell(self.1(bytes.to_vec()));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn diff(daemon: &Daemon, request: Diff, _: &dyn Caller) -> Result<Vec<Change>> {
    let (id, to) = daemon.branches.files_at(&request.to)?;
    let from = match &request.from {
        Some(rev) => daemon.branches.files_at(rev)?.1.files,
        None => files_of(&daemon.store, snapshot_in(&daemon.store, &[id])?)?,
    };
    changes_since(&daemon.store, from, (id, &to), &request)
}
