//! Tells the journal of events as they happen, and sends it to clients.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use coppice_trace::{Branch, Commit, Event, Id};

use crate::Error;
use crate::api::{Update, Watch, Watched};
use crate::runtime::{Caller, Runtime};

/// How often to look whether the client has left.
const LOOK: Duration = Duration::from_millis(100);

impl Runtime {
    /// For an event that a later commit will hold.
    pub(crate) fn announce(&self, branch: &str, event: Event) {
        let slot = self.slot(branch);
        let mut announced = slot.announced.lock();
        self.journal.publish(branch, [event.clone()]);
        announced.push_back(event);
    }

    /// Tells the rest of a commit's events. `before` is the branch as it was, whose pending ones have been told.
    pub(super) fn announce_commit(&self, before: &Branch, step: Option<Id>, commit: &Commit) {
        let slot = self.slot(&before.name);
        // An interim commit is nothing that happened in the branch.
        let is_news = |event: &&Event| !matches!(event, Event::Interim { .. });
        let (mut announced, mut pending) = (slot.announced.lock(), before.pending.iter().filter(is_news).peekable());
        let mut is_told = |event: &Event| {
            pending.next_if_eq(&event).is_some()
                || announced.iter().position(|each| each == event).and_then(|place| announced.remove(place)).is_some()
        };
        let committed = step.map(|id| Event::Committed { id, step: commit.step, complete: commit.is_complete() });
        self.journal.publish(
            &before.name,
            commit.events.iter().filter(is_news).filter(|event| !is_told(event)).cloned().chain(committed),
        );
    }

    pub fn watch(&self, Watch { branches, from, only_new, no_follow }: Watch, caller: &dyn Caller) -> Result<Watched> {
        let starts = branches
            .iter()
            .filter(|_| from.is_none())
            .map(|name| Ok(self.branch(name)?.since))
            .collect::<Result<Vec<_>>>()?;
        let mut cursor = match (from, starts.iter().min()) {
            (Some(0), _) => self.journal.start(),
            (Some(cursor), _) => cursor,
            (None, Some(first)) if !only_new => self.journal.start().max(*first),
            (None, _) => self.journal.end(),
        };
        caller.tell(Update::Watching { cursor });
        let mut may_be_over = true;
        loop {
            // Before the read, which then has all that they ever did.
            let is_gone =
                |name: &String| self.store.refs(|refs| refs.branch(name)).is_ok_and(|branch| branch.is_none());
            let is_over =
                no_follow || std::mem::take(&mut may_be_over) && !branches.is_empty() && branches.iter().all(is_gone);
            let has_stopped = self.has_stopped();
            self.journal.read(&mut cursor, |notice| {
                ensure!(!caller.hung_up().has_rung(), "the client left");
                let place = branches.iter().position(|name| *name == notice.branch);
                // An earlier branch may have had the same name.
                if branches.is_empty() || place.is_some_and(|place| starts.get(place) < Some(&notice.cursor)) {
                    may_be_over |= notice.event == Event::Discarded;
                    caller.tell(Update::Notice { notice: notice.into() });
                    caller.await_room();
                }
                Ok(())
            })?;
            if is_over || caller.hung_up().has_rung() {
                return Ok(Watched { cursor });
            }
            if has_stopped {
                bail!(Error::failed("the daemon has stopped").hint(format!("--from {cursor} goes on from here")));
            }
            self.journal.await_more(cursor, LOOK);
        }
    }
}
