//! Every session of a store, and who is whose child.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use coppice_runtime::session::Sender;
use coppice_runtime::{Error, ErrorKind, Keys};
use parking_lot::Mutex;

use super::conversation::Conversation;
use super::record::{InboxMessage, Record};
use super::{Session, Status, Unread};

/// The most messages, spawns or edits of the harness that a whole family may make in a minute, of each kind.
const MAX_A_MINUTE: usize = 240;
const MAX_UNREAD: usize = 256;

pub struct SessionEntry {
    pub record: Record,
    /// Held while the record is written.
    pub file: Arc<Mutex<()>>,
    /// A root's are its whole family's. They are never stored.
    pub keys: Keys,
    pub has_worker: bool,
    /// Its worker only waits for a heartbeat.
    pub is_resting: bool,
    /// Until it is next addressed.
    pub is_suspended: bool,
    /// How many operations need it to stand still.
    pub holds: usize,
    /// The conversation, while a worker is ahead of the steps.
    pub scene: Option<Conversation>,
    /// It grows with each change to the conversation.
    pub changes: u64,
    pub activity: String,
    pub draft: String,
    recent: BTreeMap<&'static str, VecDeque<Instant>>,
}

impl SessionEntry {
    pub fn new(record: Record, keys: Keys) -> Self {
        let (file, has_worker, is_resting, is_suspended, holds, scene, changes, activity, draft, recent) =
            Default::default();
        Self {
            record,
            file,
            keys,
            has_worker,
            is_resting,
            is_suspended,
            holds,
            scene,
            changes,
            activity,
            draft,
            recent,
        }
    }

    pub fn is_running(&self) -> bool {
        self.has_worker && !self.is_resting
    }

    pub fn unread(&self) -> impl Iterator<Item = &InboxMessage> {
        self.record.inbox.iter().filter(|letter| !self.scene.as_ref().is_some_and(|scene| scene.has_read(&letter.id)))
    }
}

#[derive(Default)]
pub struct Table {
    pub sessions: BTreeMap<String, SessionEntry>,
    /// Why each of these records can't be read.
    pub faults: BTreeMap<String, Error>,
    pub is_loaded: bool,
    pub is_stopping: bool,
}

impl Table {
    pub fn entry(&mut self, name: &str) -> Result<&mut SessionEntry> {
        let unknown = || Error::new(ErrorKind::NotFound, format!("there is no session {name:?}"));
        match self.sessions.get_mut(name) {
            Some(entry) => Ok(entry),
            None => {
                bail!(self.faults.get(name).cloned().unwrap_or_else(|| unknown().hint("`coppice sessions` lists them")))
            }
        }
    }

    /// Whether it is to save a running cell, and not interrupt it.
    pub fn suspends(&self, name: &str) -> bool {
        self.is_stopping || self.sessions.get(name).is_some_and(|entry| entry.is_suspended)
    }

    pub fn parent(&self, name: &str) -> Option<&String> {
        Some(self.sessions.get_key_value(&self.sessions.get(name)?.record.kin()?.parent)?.0)
    }

    /// Itself first, and the root last.
    pub fn ancestry(&self, name: &str) -> Vec<String> {
        std::iter::successors(Some(name.to_owned()), |name| self.parent(name).cloned()).collect()
    }

    pub fn root(&mut self, name: &str) -> Result<&mut SessionEntry> {
        self.entry(&self.ancestry(name).pop().unwrap_or_default())
    }

    /// The session of each, by the name that its family has for it.
    pub fn children(&self, name: &str) -> BTreeMap<String, String> {
        let births = self.sessions.iter().filter_map(|(session, entry)| Some((entry.record.kin()?, session)));
        births
            .filter(|(birth, _)| birth.parent == name)
            .map(|(birth, child)| (birth.name.clone(), child.clone()))
            .collect()
    }

    /// Its children's sessions, with those that it has disowned.
    pub fn offspring(&self, name: &str) -> Vec<String> {
        let is_its = |entry: &SessionEntry| entry.record.birth.as_ref().is_some_and(|birth| birth.parent == name);
        self.sessions.iter().filter(|(_, entry)| is_its(entry)).map(|(child, _)| child.clone()).collect()
    }

    /// It and all below it, each before its children.
    pub fn family(&self, name: &str) -> Vec<String> {
        let mut children = BTreeMap::<&str, Vec<&str>>::new();
        for (child, birth) in self.sessions.iter().rev().filter_map(|(child, entry)| Some((child, entry.record.kin()?)))
        {
            children.entry(&birth.parent).or_default().push(child);
        }
        let (mut family, mut due) = (Vec::new(), vec![name]);
        while let Some(member) = due.pop() {
            family.push(member.to_owned());
            due.extend(children.remove(member).unwrap_or_default());
        }
        family
    }

    pub fn is_settled(&self, name: &str) -> bool {
        let is_still =
            |name: &str| self.sessions.get(name).is_none_or(|entry| !entry.record.has_work && !entry.is_running());
        is_still(name) && self.family(name).iter().all(|member| is_still(member))
    }

    /// Counts one more call of the kind `what`, and fails if the family makes those too fast.
    pub fn pace(&mut self, name: &str, what: &'static str) -> Result<()> {
        let recent = self.root(name)?.recent.entry(what).or_default();
        recent.retain(|time| time.elapsed() < Duration::from_secs(60));
        ensure!(recent.len() < MAX_A_MINUTE, "a session and its children may have {MAX_A_MINUTE} {what} a minute");
        recent.push_back(Instant::now());
        Ok(())
    }

    /// Puts a message in a session's inbox. A session that has stopped goes on only for a sender who `commands` it.
    pub fn deliver(&mut self, name: &str, letter: InboxMessage, commands: bool) -> Result<()> {
        let record = &mut self.entry(name)?.record;
        if record.inbox.len() >= MAX_UNREAD && letter.from == Sender::Agent && letter.report_of.is_none() {
            bail!("the receiver has {MAX_UNREAD} messages that it has yet to read");
        }
        record.stop.take_if(|_| commands);
        record.has_work |= record.stop.is_none() && letter.from != Sender::Notice;
        record.post(letter);
        Ok(())
    }

    pub fn describe(&mut self, name: &str) -> Result<Session> {
        let (parent, entry) = (self.parent(name).cloned(), &*self.entry(name)?);
        let unread = entry.unread().map(|letter| Unread { text: letter.text.clone(), is_queued: letter.is_queued });
        let Record { title, setup, has_work, stop, spent, counted_from, .. } = &entry.record;
        Ok(Session {
            name: name.to_owned(),
            parent,
            title: title.clone(),
            setup: setup.clone(),
            status: if entry.is_running() { Status::Running } else { Status::Idle },
            activity: if entry.is_running() { entry.activity.clone() } else { String::new() },
            has_work: *has_work,
            stop: stop.clone(),
            unread: unread.collect(),
            cost: *spent,
            time: counted_from.1,
        })
    }
}
