//! Keeps a store's sessions in its daemon, each with a thread only while it has work.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use coppice_runtime::api::Operation;
use coppice_runtime::{Client, Error, ErrorKind, Extension, Keys, LogFailure, Requester};
use parking_lot::{Condvar, Mutex, MutexGuard};
use serde_json::{Value, json};

use super::record::{Record, VERSION};
use super::table::{SessionEntry, Table};
use super::worker::Worker;
use super::{Cause, Stop};
use crate::common::calls::POLL_INTERVAL;
use crate::common::durable;

/// A session may be waiting behind a command of its user's, which only the daemon's own stop ends.
const STOP_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Host {
    pub client: Client,
    table: Mutex<Table>,
    changed: Condvar,
    pub adopting: Mutex<()>,
}

struct Sessions(Arc<Host>);

/// The extension that serves sessions, for the daemon of the client's store.
pub fn host_sessions(client: &Client) -> Arc<dyn Extension> {
    let (client, (table, changed, adopting)) =
        (client.relayed(client.home().clone()).with_keys(Keys::default()), Default::default());
    Arc::new(Sessions(Arc::new(Host { client, table, changed, adopting })))
}

impl Extension for Sessions {
    fn perform(&self, route: &str, request: Value, requester: &dyn Requester) -> Result<Value, Error> {
        fn answer<O: Operation>(request: Value, perform: impl FnOnce(O) -> Result<O::Reply>) -> Result<Value, Error> {
            let request =
                serde_json::from_value(request).map_err(|error| Error::invalid(format!("malformed request: {error}")));
            Ok(json!(perform(request?)?))
        }
        let host = &self.0;
        match route {
            "open" => answer(request, |request| host.open(request, requester)),
            "instruct" => answer(request, |request| host.instruct(request, requester)),
            "follow" => answer(request, |request| host.follow(request, requester)),
            "list" => answer(request, |request| host.list(request, requester)),
            "tree" => answer(request, |request| host.tree(request)),
            _ => Err(Error::new(ErrorKind::NotFound, format!("the running daemon has no operation session/{route}"))),
        }
    }

    fn is_busy(&self) -> bool {
        self.0.table.lock().sessions.values().any(|entry| entry.has_worker)
    }

    fn note_discarded(&self, branch: &str) {
        if self.0.file_of(branch).exists() {
            self.0.forget(branch).or_warn("forget a discarded session");
        }
    }

    fn stop(&self) {
        self.0.table.lock().is_stopping = true;
        let since = Instant::now();
        self.0.await_that(|table| {
            (since.elapsed() > STOP_TIMEOUT || table.sessions.values().all(|entry| !entry.has_worker)).then_some(())
        });
    }

    fn resume(&self) {
        let mut table = self.0.table.lock();
        table.is_stopping = false;
        Vec::from_iter(table.sessions.keys().cloned()).iter().for_each(|name| self.0.wake_in(&mut table, name));
    }
}

/// Keeps a session from working until it is dropped.
pub struct Hold<'a>(&'a Arc<Host>, &'a str);

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        self.0.change(self.1, |entry| entry.holds = entry.holds.saturating_sub(1)).or_debug("release a session");
        self.0.wake(self.1);
    }
}

impl Host {
    fn shelf(&self) -> PathBuf {
        self.client.home().path().join("sessions")
    }

    fn file_of(&self, name: &str) -> PathBuf {
        self.shelf().join(format!("{name}.json"))
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        let mut table = self.table.lock();
        if !std::mem::replace(&mut table.is_loaded, true) {
            for file in std::fs::read_dir(self.shelf()).into_iter().flatten().flatten() {
                let Some(name) =
                    file.file_name().to_str().and_then(|name| name.strip_suffix(".json")).map(str::to_owned)
                else {
                    continue;
                };
                match durable::read(&file.path(), VERSION) {
                    Ok(record) => _ = table.sessions.insert(name, SessionEntry::new(record, Keys::default())),
                    Err(error) => _ = table.faults.insert(name, error.into()),
                }
            }
        }
        table
    }

    pub fn await_that<T>(&self, mut find: impl FnMut(&mut Table) -> Option<T>) -> T {
        let mut table = self.table.lock();
        loop {
            match find(&mut table) {
                Some(found) => return found,
                None => _ = self.changed.wait_for(&mut table, POLL_INTERVAL),
            }
        }
    }

    pub fn record(&self, name: &str) -> Result<Record> {
        Ok(self.table().entry(name)?.record.clone())
    }

    /// Changes a session's entry without saving it.
    pub fn change<T>(&self, name: &str, change: impl FnOnce(&mut SessionEntry) -> T) -> Result<T> {
        let changed = self.table().entry(name).map(change);
        self.changed.notify_all();
        changed
    }

    pub fn update<T>(&self, name: &str, change: impl FnOnce(&mut Record) -> T) -> Result<T> {
        let changed = self.change(name, |entry| change(&mut entry.record))?;
        self.save(name).map(|()| changed)
    }

    pub fn save(&self, name: &str) -> Result<()> {
        let file = self.table().entry(name)?.file.clone();
        let _writing = file.lock();
        let bytes = serde_json::to_vec(&self.table().entry(name)?.record)?;
        durable::write(&self.file_of(name), &bytes)
    }

    pub fn add(&self, name: &str, record: Record, keys: Keys) -> Result<()> {
        self.table().sessions.insert(name.to_owned(), SessionEntry::new(record, keys));
        self.save(name).inspect_err(|_| _ = self.table().sessions.remove(name))
    }

    /// Removes a session's entry and record. Its children stop, and are sessions of their own from then on.
    pub fn forget(&self, name: &str) -> Result<()> {
        let mut table = self.table();
        let (family, orphans, entry) = (table.family(name), table.offspring(name), table.sessions.remove(name));
        table.faults.remove(name);
        drop(table);
        let file = entry.map(|entry| entry.file).unwrap_or_default();
        let _writing = file.lock();
        durable::remove(&self.file_of(name))?;
        family[1..].iter().try_for_each(|member| self.halt(member, "its parent was discarded"))?;
        orphans.iter().try_for_each(|orphan| self.update(orphan, |record| record.birth = None))
    }

    /// Stops a session that has work or a heartbeat. Its worker ends soon, and isn't waited for.
    pub fn halt(&self, name: &str, reason: &str) -> Result<()> {
        self.update(name, |record| {
            if record.has_work || record.heartbeat.is_some() {
                record.halt(Stop::new(Cause::User, reason));
            }
        })
    }

    /// Keeps a session from working, and returns once it stands still.
    pub fn hold<'a>(self: &'a Arc<Self>, name: &'a str) -> Result<Hold<'a>> {
        self.change(name, |entry| entry.holds += 1)?;
        self.await_that(|table| table.sessions.get(name).is_none_or(|entry| !entry.has_worker).then_some(()));
        Ok(Hold(self, name))
    }

    /// Stops sessions, and returns once they all stand still.
    pub fn interrupt(self: &Arc<Self>, names: &[String], reason: &str) -> Result<()> {
        names.iter().try_for_each(|name| self.halt(name, reason))?;
        names.iter().try_for_each(|name| self.hold(name).map(drop))
    }

    /// Gives it a worker, if it needs one.
    pub fn wake(self: &Arc<Self>, name: &str) {
        self.wake_in(&mut self.table(), name);
    }

    fn wake_in(self: &Arc<Self>, table: &mut Table, name: &str) {
        self.changed.notify_all();
        let Some(entry) = table.sessions.get_mut(name).filter(|_| !table.is_stopping) else { return };
        let is_due = entry.record.has_work || entry.record.heartbeat.is_some();
        if entry.has_worker || entry.is_suspended || entry.holds > 0 || entry.record.stop.is_some() || !is_due {
            return;
        }
        let (host, own_name, file) = (self.clone(), name.to_owned(), entry.file.clone());
        let started = std::thread::Builder::new().name("session".into()).spawn(move || {
            Worker::run(&host, &own_name, &file);
            let mut table = host.table();
            if let Some(entry) = table.sessions.get_mut(&own_name).filter(|entry| Arc::ptr_eq(&entry.file, &file)) {
                (entry.has_worker, entry.is_resting, entry.scene) = (false, false, None);
                entry.draft.clear();
                entry.changes += 1;
            }
            // A message may have come as it was leaving.
            host.wake_in(&mut table, &own_name);
        });
        match started.context("the daemon cannot start a thread") {
            Ok(_) => entry.has_worker = true,
            Err(error) => entry.record.halt(Stop::new(Cause::Failure, format!("{error:#}"))),
        }
    }

    /// Takes the requester's keys, and takes up the work of its family that was cut short.
    pub fn revive(self: &Arc<Self>, name: &str, requester: &dyn Requester) -> Result<()> {
        let (mut table, keys) = (self.table(), requester.keys());
        table.entry(name)?;
        let root = table.root(name)?;
        root.keys = keys.or(&root.keys);
        let top = if root.record.stop.is_none() { table.ancestry(name).pop() } else { None };
        let members = top.map_or_else(|| vec![name.to_owned()], |root| table.family(&root));
        for member in &members {
            table.entry(member)?.is_suspended = false;
            self.wake_in(&mut table, member);
        }
        Ok(())
    }
}
