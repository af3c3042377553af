//! Sub-agents, and the messages between a session and its family.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use coppice_runtime::session::{Action, Sender, StateUpdate};
use coppice_runtime::{Event, HostRule, Id, LogFailure, OsText, api};
use serde::Deserialize;
use serde_json::{Value, json};

use super::calls::{Answer, StepCall};
use super::conversation::Conversation;
use super::host::Host;
use super::record::{Birth, InboxMessage, Record};
use super::timeline::child_names;
use super::worker::Worker;
use crate::common::excerpts::{brief, first_line};
use crate::common::text::CURLY_QUOTES;
use crate::session::harness::{EntryKind, front_matter, items};

const MAX_FAMILY: usize = 256;
const MAX_NAME_BYTES: usize = 24;
const MAX_MESSAGE_BYTES: usize = 1 << 20;
/// How much of a child's last reply comes as a message. `wait` gives all of it.
const MAX_REPORT_BYTES: usize = 16 << 10;

/// A kernel's request for a sub-agent. It has no gates or reviews, which would run on the host.
#[derive(Deserialize)]
pub struct Spawn {
    prompt: String,
    name: Option<String>,
    model: Option<String>,
    agent: Option<String>,
    read_only: Vec<OsText>,
    writable: Vec<OsText>,
    hidden: Vec<OsText>,
    hosts: Option<Vec<String>>,
    files_only: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Parent,
    Sibling,
    Child,
}

impl Spawn {
    /// Takes in a sub-agent's definition.
    fn follow(&mut self, definition: &str) -> Result<()> {
        let (fields, role) = front_matter(definition);
        ensure!(!fields.is_empty() || !role.starts_with("---"), "its front matter has no closing line of ---");
        self.prompt = format!("{role}\n\n{}", self.prompt);
        for (key, value) in &fields {
            let list = items(value);
            match *key {
                "name" | "description" => {}
                _ if items(value).any(|item| item.starts_with(CURLY_QUOTES)) => bail!("its {key} has curly quotes"),
                "model" => _ = self.model.get_or_insert(value.to_owned()),
                "read_only" => self.read_only.extend(list.map(OsText::from)),
                "writable" => self.writable.extend(list.map(OsText::from)),
                "hidden" => self.hidden.extend(list.map(OsText::from)),
                "hosts" => _ = self.hosts.get_or_insert(list.map(str::to_owned).collect()),
                _ => bail!("it has the key {key:?}; use description, model, read_only, writable, hidden or hosts"),
            }
        }
        Ok(())
    }

    fn permissions(&self) -> Result<api::Permissions> {
        let rule = |host: &String| host.parse::<HostRule>().map_err(|error| anyhow!("{host:?}: {error}"));
        let mut permissions = api::Permissions::default();
        (permissions.read_only, permissions.writable) = (self.read_only.clone(), self.writable.clone());
        permissions.hidden = self.hidden.clone();
        permissions.hosts = self.hosts.as_ref().map(|hosts| hosts.iter().map(rule).collect()).transpose()?;
        Ok(permissions)
    }
}

fn post(host: &Arc<Host>, receiver: &str, letter: InboxMessage, commands: bool) -> Result<()> {
    host.table().deliver(receiver, letter, commands)?;
    let saved = host.save(receiver);
    host.wake(receiver);
    saved
}

impl Host {
    /// Tells a session's parent how its turn ended. A notice doesn't wake the parent.
    pub fn report(self: &Arc<Self>, name: &str, from: Sender, words: &str) -> Result<()> {
        let Some(birth) = self.record(name)?.kin().cloned() else { return Ok(()) };
        let letter = InboxMessage {
            report_of: Some(name.to_owned()),
            ..InboxMessage::new(from, format!("[child {}] {words}", birth.name))
        };
        post(self, &birth.parent, letter, false)
    }
}

impl Worker {
    pub fn report_reply(&self) -> Result<()> {
        let (Some(birth), Some((step, _))) = (self.me.record()?.birth, self.conversation.last_action()) else {
            return Ok(());
        };
        if birth.reported == Some(step) {
            return Ok(());
        }
        self.me.host.report(
            &self.me.name,
            Sender::Agent,
            &brief(&Action::last_text(self.conversation.actions()), MAX_REPORT_BYTES),
        )?;
        self.me.update(|record| record.birth.iter_mut().for_each(|birth| birth.reported = Some(step)))
    }

    /// The session of one of its children.
    pub fn child(&self, name: &str) -> Result<String> {
        self.me.host.table().children(&self.me.name).remove(name).with_context(|| format!("you have no child {name:?}"))
    }

    /// A child's last reply, or none while it is at work. The parent's unread reports of that child are dropped.
    pub fn outcome_of(&self, child: &str) -> Option<Result<Value>> {
        let host = &self.me.host;
        let is_settled = host.table().is_settled(child);
        is_settled.then(|| {
            self.me.update(|record| record.inbox.retain(|letter| letter.report_of.as_deref() != Some(child)))?;
            if let Some(stop) = host.record(child)?.stop {
                bail!("the child stopped: {stop}");
            }
            Ok(Action::last_text(Conversation::of(&host.log(child)?, None).actions()).into())
        })
    }

    /// Checks a spawn as far as it can before a step is taken for it.
    pub fn consider_spawn(&mut self, mut spawn: Spawn) -> Result<Answer> {
        let (record, host, name) = (self.me.record()?, self.me.host.clone(), self.me.name.clone());
        let children = host.table().children(&name);
        // The cell is taken up again at the very step that the child is a fork of.
        let is_this_one = |session: &String| {
            host.record(session).is_ok_and(|child| child.birth.is_some_and(|birth| birth.step == self.tip.0))
        };
        if let Some((known, session)) = children.iter().find(|(_, session)| self.is_recovering && is_this_one(session))
        {
            self.is_recovering = false;
            self.append(Event::StateUpdate(StateUpdate::Spawned { name: known.clone(), session: session.clone() }))?;
            return Ok(Answer::Now(known.clone().into()));
        }
        let most = record.setup.max_depth();
        ensure!(record.depth < most, "sub-agents may go only {most} deep, so you can't start one");
        ensure!(!spawn.prompt.trim().is_empty(), "the prompt is empty");
        ensure!(
            spawn.prompt.len() <= MAX_MESSAGE_BYTES,
            "a prompt has at most {} MiB; the child has your variables",
            MAX_MESSAGE_BYTES >> 20
        );
        if let Some(agent) = spawn.agent.clone() {
            let definition = record.setup.harness().read()?.entry(EntryKind::Subagent, &agent);
            let definition = definition.with_context(|| format!("the harness has no subagent {agent:?}"))?;
            spawn.follow(&definition.text).with_context(|| format!("cannot use subagents/{agent}.md"))?;
        }
        spawn.permissions()?;
        let given = spawn.name.get_or_insert_with(|| {
            (1..).map(|number| format!("sub{number}")).find(|name| !children.contains_key(name)).unwrap_or_default()
        });
        let is_plain = given.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        ensure!(
            is_plain && (1..=MAX_NAME_BYTES).contains(&given.len()),
            "a child's name has up to {MAX_NAME_BYTES} letters, digits, '-' and '_'"
        );
        ensure!(
            !children.contains_key(given),
            "you have a child {given:?} already; send it a message, or choose another name"
        );
        let mut table = host.table();
        let root = table.ancestry(&name).pop().unwrap_or_default();
        ensure!(
            table.family(&root).len() <= MAX_FAMILY,
            "a session has at most {MAX_FAMILY} sub-agents, theirs included"
        );
        table.pace(&name, "new sub-agents")?;
        Ok(Answer::AtStep(StepCall::Spawn(spawn.into())))
    }

    /// Forks the last step, and gives the child's name.
    pub fn spawn(&mut self, spawn: Spawn) -> Result<String> {
        let (host, parent, own) = (self.me.host.clone(), self.me.name.clone(), self.me.record()?);
        let (name, permissions) = (spawn.name.clone().unwrap_or_default(), spawn.permissions()?);
        let forked = host.first_free(child_names(&parent, &name), |session| {
            let mut fork = api::Fork::new(format!("{parent}@{}", self.tip.1), session);
            // The child wakes itself, unless its permissions may not fit what the processes hold.
            (fork.permissions, fork.files_only, fork.paused) =
                (permissions.clone(), spawn.files_only, permissions == api::Permissions::default());
            self.client.call(&fork)
        });
        let (session, _) = forked.map_err(|error| match error.downcast_ref::<coppice_runtime::Error>() {
            Some(own) if own.hint.as_ref().is_some_and(|hint| hint.contains("--files-only")) => {
                anyhow!("{error}; with files_only=True the child gets your files and no variables")
            }
            _ => error,
        })?;
        let inherited = if spawn.files_only { "files" } else { "variables, files and servers" };
        let prompt = format!(
            "[coppice] You are the sub-agent {name}, with your own copy of your parent's {inherited}. Your parent gets your last reply.\n\n[parent] {}",
            spawn.prompt
        );
        let mut record = Record::new(own.setup, own.depth + 1);
        (record.setup.gate, record.setup.model) = (None, spawn.model.or(record.setup.model));
        record.title = first_line(&spawn.prompt, 200);
        record.may_edit_harness = own.may_edit_harness && permissions == api::Permissions::default();
        record.birth =
            Some(Birth { parent, name: name.clone(), step: self.tip.0, prompt, is_disowned: false, reported: None });
        record.has_work = true;
        host.add(&session, record, Default::default())
            .inspect_err(|_| self.client.call(&api::Discard::new(&session)).or_warn("discard a child's branch"))?;
        host.wake(&session);
        self.push(Event::StateUpdate(StateUpdate::Spawned { name: name.clone(), session }));
        Ok(name)
    }

    /// Sends a message within the family, and gives the names of those who got it.
    pub fn send(&self, call: u64, text: String, role: Role, name: Option<String>) -> Result<Vec<String>> {
        ensure!(
            (1..=MAX_MESSAGE_BYTES).contains(&text.len()),
            "a message has from 1 byte to {} MiB",
            MAX_MESSAGE_BYTES >> 20
        );
        let (host, own) = (&self.me.host, self.me.record()?.kin().cloned());
        let mut table = host.table();
        let (about, sender, mut receivers) = match (role, own) {
            (Role::Child, _) => ("child", "parent".to_owned(), table.children(&self.me.name)),
            (Role::Parent, Some(own)) => {
                ("parent", format!("child {}", own.name), [("parent".to_owned(), own.parent)].into())
            }
            (Role::Sibling, Some(own)) => ("sibling", format!("sibling {}", own.name), table.children(&own.parent)),
            (_, None) => bail!("you have no parent, and so no siblings"),
        };
        let name = name.filter(|_| !matches!(role, Role::Parent));
        receivers.retain(|known, session| *session != self.me.name && name.as_ref().is_none_or(|name| name == known));
        ensure!(
            !receivers.is_empty(),
            "you have no {about}{}",
            name.map(|name| format!(" {name:?}")).unwrap_or_default()
        );
        table.pace(&self.me.name, "messages")?;
        // The same again if a crash has the cell make this call again.
        let id = Id::of(
            json!([self.me.name, self.tip.0, call, text, table.root(&self.me.name)?.record.counted_from.1])
                .to_string()
                .as_bytes(),
        );
        drop(table);
        for session in receivers.values() {
            post(
                host,
                session,
                InboxMessage { id: id.short(), ..InboxMessage::new(Sender::Agent, format!("[{sender}] {text}")) },
                matches!(role, Role::Child),
            )?;
        }
        Ok(receivers.into_keys().collect())
    }
}
