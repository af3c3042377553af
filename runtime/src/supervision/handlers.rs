//! Clients that decide about effects.
//!
//! A branch keeps a handler until that is released, through forks and restarts. While its client isn't there, it
//! refuses.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};

use anyhow::{Result, bail};
use coppice_trace::Handler;
use coppice_trace::effect::{Reversibility, Verdict};
use parking_lot::Mutex;

use super::{LOOK, Patience, check_hook};
use crate::Error;
use crate::api::{Decide, Handle, Intent, Release, Update};
use crate::operations::check_name;
use crate::runtime::{Caller, Runtime, Teller};

struct Line {
    /// No later client of the same name has it.
    number: u64,
    tell: Teller,
    /// Dropping it ends the client's call.
    _open: Sender<()>,
    timeout_ms: Option<u64>,
}

pub struct Handlers {
    lines: Mutex<HashMap<String, Line>>,
    /// Each question that is open, with its line's number.
    open: Mutex<HashMap<u64, (u64, Sender<Verdict>)>>,
    count: AtomicU64,
}

impl Handlers {
    pub fn new() -> Self {
        // So that a verdict that was meant for an earlier daemon answers nothing.
        let count = AtomicU64::new(jiff::Timestamp::now().as_microsecond().unsigned_abs());
        Self { lines: Mutex::default(), open: Mutex::default(), count }
    }

    /// Fails with the reason to refuse, or with none if its client isn't there.
    pub fn ask(&self, name: &str, intent: &Intent, interrupt: &dyn Fn() -> bool) -> Result<Verdict, Option<String>> {
        let (question, (reply, verdict)) = (self.count.fetch_add(1, Ordering::Relaxed), mpsc::channel());
        let lines = self.lines.lock();
        let line = lines.get(name).ok_or(None)?;
        let mut patience = Patience::new(line.timeout_ms, interrupt);
        self.open.lock().insert(question, (line.number, reply));
        (line.tell)(Update::Question { question, intent: intent.clone().into() });
        drop(lines);
        let outcome = loop {
            match patience.next_spell().map(|spell| verdict.recv_timeout(spell)) {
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
        self.lines.lock().retain(|_, line| line.number != number);
        self.open.lock().retain(|_, (line, _)| *line != number);
    }
}

impl Runtime {
    pub fn handle(
        &self,
        Handle { name, branches, effects, timeout_ms, upcoming }: Handle,
        caller: &dyn Caller,
    ) -> Result<()> {
        check_name(&name, "a handler's name")?;
        if effects.is_empty() || timeout_ms == Some(0) {
            bail!(Error::invalid("a handler needs at least one kind of effect, and a timeout above 0"));
        }
        branches
            .iter()
            .try_for_each(|branch| if upcoming { self.check_free(branch) } else { self.branch(branch).map(drop) })?;
        if branches.is_empty() && !self.store.refs(|refs| refs.has_handler(&name))? {
            bail!(Error::invalid(format!("the handler {name} is new, so it needs a branch")));
        }
        let ((_open, closed), number) = (mpsc::channel(), self.handlers.count.fetch_add(1, Ordering::Relaxed));
        let mut lines = self.handlers.lines.lock();
        if lines.contains_key(&name) {
            bail!(Error::conflict(format!("a handler named {name} is connected already")));
        }
        let handler = Handler { name: name.clone(), effects };
        self.store.update_refs(|refs| branches.iter().try_for_each(|branch| refs.add_handler(branch, &handler)))?;
        caller.tell(Update::Handling);
        lines.insert(name, Line { number, tell: caller.teller(), _open, timeout_ms });
        drop(lines);

        let outcome = loop {
            match closed.recv_timeout(LOOK) {
                _ if caller.hung_up().has_rung() => break Ok(()),
                Ok(()) | Err(RecvTimeoutError::Disconnected) => break Ok(()),
                Err(_) if self.has_stopped() => {
                    break Err(Error::failed("the daemon has stopped")
                        .hint("connect again under the same name")
                        .into());
                }
                Err(_) => {}
            }
        };
        self.handlers.hang_up(number);
        outcome
    }

    /// Ends a handler's call once its last branch is gone.
    pub(crate) fn dismiss_if_unused(&self, name: &str) -> Result<()> {
        let mut lines = self.handlers.lines.lock();
        if !self.store.refs(|refs| refs.has_handler(name))? {
            lines.remove(name);
        }
        Ok(())
    }

    pub fn release(&self, Release { name }: Release, _: &dyn Caller) -> Result<Vec<String>> {
        let mut branches = Vec::new();
        self.store.update_refs(|refs| refs.remove_handler(&name).map(|found| branches = found))?;
        let number = self.handlers.lines.lock().get(&name).map(|line| line.number);
        if number.is_none() && branches.is_empty() {
            bail!(
                Error::not_found(format!("there is no handler {name:?}"))
                    .hint("`coppice policy BRANCH` lists a branch's")
            );
        }
        number.into_iter().for_each(|number| self.handlers.hang_up(number));
        Ok(branches)
    }
}
