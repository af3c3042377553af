//! A session's loop: it reads its inbox, asks its model and runs the cells, and commits all of that as steps.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coppice_protocols::ask::{GO_ON, MAX_CUTS};
use coppice_runtime::api::{self, Step};
use coppice_runtime::model::Usage;
use coppice_runtime::session::{Action, Observation, Sender, StateUpdate};
use coppice_runtime::{Client, Error, ErrorKind, Event, Id, LogFailure};
use parking_lot::Mutex;

use super::autonomy::Stalls;
use super::cell::Cell;
use super::conversation::{Conversation, observation};
use super::host::Host;
use super::provider::Provider;
use super::record::{InboxMessage, Record};
use super::refine::Planning;
use super::table::Table;
use super::{Cause, Entry, Stop};
use crate::common::cost::Cost;
use crate::common::server::{Overflow, Progress};

const MAX_DRAFT_BYTES: usize = 16 << 10;
/// A review may undo a step for what a job did meanwhile.
const RECORDING_TRIES: usize = 3;
/// How often in a row a conversation that has outgrown its model is compacted.
const MAX_OVERFLOWS: usize = 3;

pub fn started(depth: u32) -> Event {
    Event::StateUpdate(StateUpdate::Started { system: include_str!("system.md").trim_end().to_owned(), depth })
}

/// Something else took the branch away from the step that the session was at.
#[derive(Debug, thiserror::Error)]
#[error("its branch was rolled back or ended from outside")]
pub struct Displaced;

/// A session, for any thread that works for it.
#[derive(Clone)]
pub struct Handle {
    pub host: Arc<Host>,
    pub name: String,
    /// Tells its entry from that of a later session with the same name.
    file: Arc<Mutex<()>>,
}

impl Handle {
    fn is_halted_in(&self, table: &mut Table) -> bool {
        let entry = table.sessions.get(&self.name).filter(|entry| Arc::ptr_eq(&entry.file, &self.file));
        entry.is_none_or(|entry| entry.holds > 0 || entry.record.stop.is_some()) || table.suspends(&self.name)
    }

    /// Whether the session is halted or its time is up.
    fn must_stop_in(&self, table: &mut Table) -> bool {
        self.is_halted_in(table) || table.root(&self.name).is_ok_and(|root| root.record.overtime().is_some())
    }

    pub fn must_stop(&self) -> bool {
        self.must_stop_in(&mut self.host.table())
    }

    pub fn record(&self) -> Result<Record> {
        self.host.record(&self.name)
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut Record) -> T) -> Result<T> {
        self.host.update(&self.name, change)
    }

    /// A client with the session's keys, whose calls end when the session must stop.
    pub fn hasty_client(&self) -> Result<Client> {
        let (keys, handle) = (self.host.table().root(&self.name)?.keys.clone(), self.clone());
        Ok(self.host.client.clone().with_keys(keys).hanging_up_when(move || handle.must_stop()))
    }

    pub fn check_limits(&self) -> Result<()> {
        self.host.table().root(&self.name)?.record.limit_reached().map_or(Ok(()), |stop| bail!(stop))
    }

    pub fn spend(&self, usage: Usage) -> Result<()> {
        let (cost, ancestry) = (Cost::of_call(usage), self.host.table().ancestry(&self.name));
        ancestry
            .iter()
            .try_for_each(|name| self.host.update(name, |record| record.spent = [record.spent, cost].into_iter().sum()))
    }

    pub fn show_activity(&self, activity: &str) {
        let _ =
            self.host.change(&self.name, |entry| (entry.activity, entry.draft) = (activity.to_owned(), String::new()));
    }

    pub fn show_draft(&self, more: &str) {
        if let Ok(entry) = self.host.table().entry(&self.name) {
            entry.draft += more;
            entry.draft.drain(..entry.draft.ceil_char_boundary(entry.draft.len().saturating_sub(MAX_DRAFT_BYTES)));
        }
    }
}

pub struct Worker {
    pub me: Handle,
    pub client: Client,
    pub conversation: Conversation,
    /// How many of its entries the branch's steps have.
    pub saved: usize,
    pub tip: (Id, u64),
    /// The cell that the last step is in the middle of.
    pub begun: Option<Cell>,
    /// Until that cell takes another step: the call that it waits in may have been carried out already.
    pub is_recovering: bool,
    pub planning: Option<Planning>,
    pub stalls: Stalls,
    pub late_output: String,
    /// How often in a row the conversation has outgrown the model.
    overflows: usize,
    provider: Option<Arc<Provider>>,
    /// Its sandbox starts while its model is first asked.
    waking: Option<JoinHandle<Result<api::Branch, Error>>>,
}

impl Worker {
    pub fn run(host: &Arc<Host>, name: &str, file: &Arc<Mutex<()>>) {
        let me = Handle { host: host.clone(), name: name.to_owned(), file: file.clone() };
        let error = loop {
            let worked = Self::load(me.clone()).and_then(|mut worker| {
                let worked = worker.work();
                if worked.as_ref().is_err_and(|error| error.is::<Displaced>()) {
                    return worked;
                }
                let flushed = worker.flush();
                worked.and(flushed)
            });
            match worked.and_then(|()| me.rest()) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => break error,
            }
        };
        let mut table = host.table();
        if me.is_halted_in(&mut table) {
            return;
        }
        let stop =
            table.root(name).ok().and_then(|root| root.record.overtime()).or_else(|| error.downcast_ref().cloned());
        drop(table);
        let cause = if error.is::<Displaced>() { Cause::User } else { Cause::Failure };
        let stop = stop.unwrap_or_else(|| Stop::new(cause, Error::from(error).message));
        host.report(name, Sender::Agent, &format!("stopped: {stop}"))
            .or_warn("tell a session's parent that it stopped");
        me.update(|record| record.halt(stop)).or_warn("record that a session stopped");
    }

    fn load(me: Handle) -> Result<Self> {
        me.show_activity("waking");
        let (client, record) = (me.host.client.clone(), me.record()?);
        let (waker, resume) = (client.clone(), api::Resume::new(&me.name));
        let waking = Some(std::thread::Builder::new().name("waking".into()).spawn(move || waker.call(&resume))?);
        let log = me.host.log(&me.name)?;
        me.host.review_children(&me.name, &log)?;
        let (conversation, last) = (Conversation::of(&log, Some(record.depth)), &log[log.len() - 1]);
        let (saved, tip) = (conversation.entries.len(), (last.id, last.commit.step));
        let begun = Cell::begun_in(&client, &conversation, &log)?;
        let mut worker = Self {
            me,
            client,
            conversation,
            saved,
            tip,
            is_recovering: begun.is_some(),
            begun,
            planning: None,
            stalls: Stalls::default(),
            late_output: String::new(),
            overflows: 0,
            provider: None,
            waking,
        };
        worker.empty_inbox()?;
        if saved == 0 {
            worker.push(started(record.depth));
            record.birth.into_iter().for_each(|birth| worker.push(observation(Sender::Agent, birth.prompt)));
        }
        worker.publish();
        worker.keep_goal_budget().map(|()| worker)
    }

    /// Returns when it has nothing to do, or must stop.
    fn work(&mut self) -> Result<()> {
        loop {
            while let Some(call) = self.conversation.next_call().cloned() {
                if self.me.host.table().suspends(&self.me.name) {
                    return Ok(());
                }
                self.run_cell(&call)?;
            }
            self.tell_late_output();
            if self.me.must_stop() {
                return if self.me.is_halted_in(&mut self.me.host.table()) { Ok(()) } else { self.me.check_limits() };
            }
            self.tend_refinement()?;
            self.compact_if_due()?;
            self.read_inbox(false)?;
            if !self.conversation.is_at_rest() {
                self.take_turn()?;
            } else if !self.carry_on()? {
                return self.report_reply();
            }
        }
    }

    pub fn provider(&mut self) -> Result<Arc<Provider>> {
        let setup = self.me.record()?.setup;
        match self.provider.clone().filter(|provider| provider.setup == setup) {
            Some(provider) => Ok(provider),
            None => Ok(self.provider.insert(Provider::new(&setup)?.into()).clone()),
        }
    }

    pub fn ask(&mut self, activity: &str, prompt: (&str, bool), events: &[&Event]) -> Result<Action> {
        let (provider, me) = (self.provider()?, self.me.clone());
        me.check_limits()?;
        let last_ids = (provider.setup.is_sampled == Some(true)).then(|| self.conversation.last_ids());
        let events = events.iter().copied();
        let asked =
            provider.ask(&me.hasty_client()?, prompt, events, last_ids.as_deref(), &|progress| match progress {
                Progress::Asking => me.show_activity(activity),
                Progress::Wrote(text) => me.show_draft(text),
                Progress::Waiting(why) => me.show_activity(&why),
                Progress::Wasted(usage) => me.spend(usage).or_warn("count a session's tokens"),
            });
        if let Some(error) = asked.as_ref().err().filter(|_| !me.must_stop()) {
            self.push(Event::StateUpdate(StateUpdate::Failed { reason: error.to_string() }));
        }
        let action = asked?;
        me.spend(self.conversation.cost_of(&action)).map(|()| action)
    }

    fn take_turn(&mut self) -> Result<()> {
        self.tell_harness()?;
        if self.provider()?.setup.is_sampled == Some(true) {
            self.flush()?;
        }
        let conversation = self.conversation.clone();
        match self.ask(
            "thinking",
            (conversation.system().unwrap_or_default(), true),
            &Vec::from_iter(conversation.context()),
        ) {
            Ok(action) => {
                self.overflows = 0;
                let is_cut_off = action.is_cut_off;
                self.push(Event::Action(action));
                if is_cut_off {
                    self.go_on_after_cut()?;
                }
            }
            Err(error) if error.is::<Overflow>() && self.overflows < MAX_OVERFLOWS => {
                self.overflows += 1;
                self.compact("", true)?;
            }
            Err(error) => return Err(error),
        }
        self.me.show_activity("working");
        Ok(())
    }

    /// Tells the model to go on with a reply that was cut off, and stops if that keeps happening.
    fn go_on_after_cut(&mut self) -> Result<()> {
        self.push(observation(Sender::Prompt, GO_ON.to_owned()));
        let cuts = self.conversation.actions().rev().take_while(|action| action.is_cut_off).count();
        if cuts % (MAX_CUTS + 1) == 0 {
            bail!("{cuts} replies in a row were cut off at the limit of their length");
        }
        Ok(())
    }

    /// Reads the messages that steer, or else with `is_done` the first that is queued. Tells whether there was any.
    pub fn read_inbox(&mut self, is_done: bool) -> Result<bool> {
        let mut letters: Vec<InboxMessage> =
            self.me.host.change(&self.me.name, |entry| entry.unread().cloned().collect())?;
        match letters.iter().all(|letter| letter.is_queued) && is_done {
            true => letters.truncate(1),
            false => letters.retain(|letter| !letter.is_queued),
        }
        if letters.is_empty() {
            return Ok(false);
        }
        self.tell_harness()?;
        self.stalls = Stalls::default();
        for InboxMessage { id, from, text, goal, .. } in letters {
            if let Some(goal) = goal {
                self.me.update(|record| record.goal_budget = None)?;
                self.push(Event::StateUpdate(StateUpdate::Goal(goal)));
            }
            self.push(Event::Observation(Observation::new(from, id, text, false)));
        }
        self.keep_goal_budget().map(|()| true)
    }

    pub fn push(&mut self, event: Event) {
        self.conversation.entries.push(Arc::new(Entry { step: self.tip.1 + 1, event }));
        self.publish();
    }

    pub fn publish(&self) {
        self.me
            .host
            .change(&self.me.name, |entry| {
                entry.scene = Some(self.conversation.clone());
                entry.changes += 1;
            })
            .or_debug("publish a conversation");
    }

    fn unsaved(&self) -> Vec<Event> {
        self.conversation.events().skip(self.saved).filter(|event| event.is_of_session()).cloned().collect()
    }

    /// Moves the tip to a new step. That has all the unsaved entries, unless a review undid it.
    pub fn note_step(&mut self, step: &Step) -> Result<()> {
        (self.tip, self.is_recovering) = ((step.id, step.commit.step), false);
        let is_kept = step.commit.events.iter().any(Event::is_of_session);
        for entry in self.conversation.entries[self.saved..].iter_mut() {
            Arc::make_mut(entry).step = step.commit.step + u64::from(!is_kept);
        }
        if is_kept {
            self.saved = self.conversation.entries.len();
        }
        self.publish();
        self.empty_inbox()
    }

    fn empty_inbox(&self) -> Result<()> {
        let saved = Conversation { entries: self.conversation.entries[..self.saved].to_vec() };
        if self.me.record()?.inbox.iter().any(|letter| saved.has_read(&letter.id)) {
            self.me.update(|record| record.inbox.retain(|letter| !saved.has_read(&letter.id)))?;
        }
        Ok(())
    }

    /// Makes a request that holds only at its tip. Steps that a user has taken meanwhile are no obstacle.
    pub fn at_tip<T>(&mut self, mut request: impl FnMut(&mut Self) -> Result<Result<T, Error>>) -> Result<T> {
        self.await_sandbox()?;
        loop {
            let error = match request(self)? {
                Err(error) if error.kind == ErrorKind::Conflict => error,
                done => return Ok(done?),
            };
            let log = self.me.host.log(&self.me.name)?;
            let Some(place) = log.iter().position(|step| step.id == self.tip.0) else { bail!(Displaced) };
            match log[place + 1..].last() {
                None => bail!(error),
                Some(_) if crate::common::cost::events(&log[place + 1..]).any(Event::is_of_session) => bail!(Displaced),
                Some(last) => self.tip = (last.id, last.commit.step),
            }
        }
    }

    /// A command at its tip, with all that is unsaved.
    pub fn exec(&self, command: &str) -> api::Exec {
        let mut exec = api::Exec::new(&self.me.name, command);
        (exec.events, exec.at) = (self.unsaved(), Some(self.tip.0));
        exec
    }

    fn await_sandbox(&mut self) -> Result<()> {
        let woken =
            self.waking.take().map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        Ok(woken.transpose().map(drop)?)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.await_sandbox()?;
        for _ in 0..RECORDING_TRIES {
            if self.unsaved().is_empty() {
                return Ok(());
            }
            let step = self.at_tip(|worker| {
                let mut record = api::Record::new(&worker.me.name, worker.unsaved());
                record.at = Some(worker.tip.0);
                Ok(worker.client.call(&record))
            })?;
            self.note_step(&step)?;
        }
        anyhow::ensure!(self.unsaved().is_empty(), "a review undoes each of its steps");
        Ok(())
    }

    /// Waits until there is something to read or to do, or `is_over` holds. Tells whether it was the latter.
    pub fn await_news(&self, activity: &str, mut is_over: impl FnMut(&mut Table) -> bool) -> bool {
        self.me.show_activity(activity);
        self.me.host.await_that(|table| {
            let must_stop = self.me.must_stop_in(table);
            let entry = table.sessions.get(&self.me.name).filter(|_| !must_stop);
            let has_news = entry.is_none_or(|entry| {
                let has_refinement =
                    self.planning.as_ref().map_or(entry.record.refinement.is_some(), Planning::is_done);
                entry.unread().next().is_some() || entry.record.compaction.is_some() || has_refinement
            });
            if has_news { Some(false) } else { is_over(table).then_some(true) }
        })
    }
}

impl Handle {
    /// Waits for its next heartbeat, if it has one. Tells whether there is work again.
    fn rest(&self) -> Result<bool> {
        let (name, since) = (&self.name, Instant::now());
        let mut table = self.host.table();
        if self.is_halted_in(&mut table) {
            return Ok(false);
        }
        let entry = table.entry(name)?;
        let record = &mut entry.record;
        if !record.inbox.is_empty() || record.compaction.is_some() || record.refinement.is_some() {
            return Ok(true);
        }
        (record.has_work, entry.scene) = (false, None);
        drop(table);
        self.host.save(name)?;
        self.host.await_that(|table| {
            let is_halted = self.is_halted_in(table);
            let Some(entry) = table.sessions.get_mut(name).filter(|_| !is_halted) else { return Some(Ok(false)) };
            let Some(heartbeat) = &entry.record.heartbeat else { return Some(Ok(false)) };
            if !entry.record.has_work && since.elapsed() >= Duration::from_millis(heartbeat.every_ms) {
                entry.record.inbox.push(InboxMessage::new(Sender::Prompt, heartbeat.words()));
                entry.record.has_work = true;
            }
            entry.is_resting = !entry.record.has_work;
            entry.record.has_work.then_some(Ok(true))
        })
    }
}
