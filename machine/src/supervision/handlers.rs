//! Clients that decide about effects.
//!
//! A branch keeps a handler until that is released, through forks and restarts. While its client isn't there, it
//! refuses.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};

use anyhow::{Result, bail};
use coppice_runtime::Error;
use coppice_runtime::api::{Decide, Intent, Update};
use coppice_trace::effect::{Reversibility, Verdict};
use coppice_trace::{Handler, Store};
use parking_lot::Mutex;

use super::{Deadline, POLL_INTERVAL, check_hook};
use crate::caller::{Caller, UpdateSender};

/// A handler's client, while that is connected.
struct Connection {
    /// Tells this connection from a later one of the same name.
    number: u64,
    tell: UpdateSender,
    /// Dropping it ends the client's call.
    _open: Sender<()>,
    timeout_ms: Option<u64>,
}

/// The handlers that are connected, and the questions that they have yet to answer. The daemon owns the only one.
pub struct Handlers {
    connections: Mutex<HashMap<String, Connection>>,
    /// Each question that is open, with the number of its connection.
    open: Mutex<HashMap<u64, (u64, Sender<Verdict>)>>,
    count: AtomicU64,
}

/// Keeps a handler connected until it is dropped.
pub struct Connected<'a> {
    handlers: &'a Handlers,
    number: u64,
    closed: Receiver<()>,
}

impl Connected<'_> {
    /// Waits a moment, and returns whether the handler has been released or has no branch left.
    pub fn is_dismissed(&self) -> bool {
        self.closed.recv_timeout(POLL_INTERVAL) != Err(RecvTimeoutError::Timeout)
    }
}

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.handlers.hang_up(self.number);
    }
}

impl Handlers {
    pub(super) fn new() -> Self {
        // So that a verdict that was meant for an earlier daemon answers nothing.
        let count = AtomicU64::new(jiff::Timestamp::now().as_microsecond().unsigned_abs());
        Self { connections: Mutex::default(), open: Mutex::default(), count }
    }

    /// Gives a handler to some more branches, and sends its questions to the caller from now on.
    pub fn connect(
        &self,
        store: &Store,
        handler: Handler,
        branches: &[String],
        timeout_ms: Option<u64>,
        caller: &dyn Caller,
    ) -> Result<Connected<'_>> {
        let ((_open, closed), number) = (mpsc::channel(), self.count.fetch_add(1, Ordering::Relaxed));
        let mut connections = self.connections.lock();
        if connections.contains_key(&handler.name) {
            bail!(Error::conflict(format!("a handler named {} is connected already", handler.name)));
        }
        store.update_refs(|refs| branches.iter().try_for_each(|branch| refs.add_handler(branch, &handler)))?;
        caller.tell(Update::Handling);
        connections.insert(handler.name, Connection { number, tell: caller.update_sender(), _open, timeout_ms });
        Ok(Connected { handlers: self, number, closed })
    }

    /// Ends a handler's call if its last branch is gone.
    pub fn dismiss_if_unused(&self, store: &Store, name: &str) -> Result<()> {
        let mut connections = self.connections.lock();
        if !store.refs(|refs| refs.has_handler(name))? {
            connections.remove(name);
        }
        Ok(())
    }

    /// Ends a handler's call. Returns whether it was connected.
    pub fn disconnect(&self, name: &str) -> bool {
        let number = self.connections.lock().get(name).map(|connection| connection.number);
        number.inspect(|number| self.hang_up(*number)).is_some()
    }

    /// Waits for a handler's verdict. Fails with the reason to refuse, or with none if its client isn't there.
    pub(super) fn ask(
        &self,
        name: &str,
        intent: &Intent,
        interrupt: &dyn Fn() -> bool,
    ) -> Result<Verdict, Option<String>> {
        let (question, (reply, verdict)) = (self.count.fetch_add(1, Ordering::Relaxed), mpsc::channel());
        let connections = self.connections.lock();
        let connection = connections.get(name).ok_or(None)?;
        let mut timeout = Deadline::new(connection.timeout_ms, interrupt);
        self.open.lock().insert(question, (connection.number, reply));
        (connection.tell)(Update::Question { question, intent: intent.clone().into() });
        drop(connections);
        let outcome = loop {
            match timeout.next_wait().map(|wait| verdict.recv_timeout(wait)) {
                Ok(Ok(verdict)) => break Ok(verdict),
                Ok(Err(RecvTimeoutError::Timeout)) => {}
                Ok(Err(RecvTimeoutError::Disconnected)) => break Err(None),
                Err(reason) => break Err(Some(reason)),
            }
        };
        self.open.lock().remove(&question);
        outcome
    }

    pub fn decide(&self, Decide { question, verdict }: Decide) -> Result<(), Error> {
        if let Verdict::Allow { mark: Some(Reversibility::Compensable { undo }) } = &verdict {
            check_hook(undo, "undo action")?;
        }
        let asker = self.open.lock().remove(&question).and_then(|(_, reply)| reply.send(verdict).ok());
        asker.ok_or_else(|| Error::conflict(format!("question {question} isn't open; it may have timed out")))
    }

    fn hang_up(&self, number: u64) {
        self.connections.lock().retain(|_, connection| connection.number != number);
        self.open.lock().retain(|_, (connection, _)| *connection != number);
    }
}
