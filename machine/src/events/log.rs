use std::collections::VecDeque;
use std::sync::Arc;

use coppice_trace::{Commit, Event, Id};
use parking_lot::Mutex;

use super::Journal;

/// The events of one branch that no commit has yet, in the order in which they happened. The branch owns it, and any
/// thread may add to it.
///
/// It also sees to it that watchers get each event exactly once: some as they happen, and the rest with their commit.
pub struct EventLog {
    branch: String,
    journal: Arc<Journal>,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// What the next capture takes.
    pending: Vec<Event>,
    /// What watchers have had ahead of its commit.
    published: VecDeque<Event>,
}

impl EventLog {
    pub fn new(branch: String, journal: Arc<Journal>) -> Self {
        Self { branch, journal, entries: Mutex::default() }
    }

    /// Adds an event for the next commit. Watchers get it with that.
    pub fn record(&self, event: Event) {
        self.entries.lock().pending.push(event);
    }

    /// Adds an event for the next commit, and tells watchers now.
    pub fn record_and_publish(&self, event: Event) {
        let mut entries = self.entries.lock();
        self.journal.publish(&self.branch, [event.clone()]);
        entries.published.push_back(event.clone());
        entries.pending.push(event);
    }

    /// Tells watchers of an event that reaches the next commit by another way, as the gateway's do.
    pub fn publish(&self, event: Event) {
        let mut entries = self.entries.lock();
        self.journal.publish(&self.branch, [event.clone()]);
        entries.published.push_back(event);
    }

    pub fn pending(&self) -> Vec<Event> {
        self.entries.lock().pending.clone()
    }

    pub fn pending_count(&self) -> usize {
        self.entries.lock().pending.len()
    }

    /// Drops the first `count` pending events, which a commit now has.
    pub fn acknowledge(&self, count: usize) {
        self.entries.lock().pending.drain(..count);
    }

    /// Removes the pending events, since the machine whose commit would have had them has ended.
    pub fn take_pending(&self) -> Vec<Event> {
        std::mem::take(&mut self.entries.lock().pending)
    }

    /// Removes the events that watchers have had and that no commit will have. Their effects did happen.
    pub fn take_published(&self) -> Vec<Event> {
        std::mem::take(&mut self.entries.lock().published).into()
    }

    /// Tells watchers those of a commit's events that they haven't had, and then of the step, if it is one. `carried` is
    /// what the branch's ref had brought along, which they have had too.
    pub fn publish_commit(&self, carried: &[Event], step: Option<Id>, commit: &Commit) {
        // An interim commit is nothing that happened in the branch.
        let is_news = |event: &&Event| !matches!(event, Event::Interim { .. });
        let (published, mut carried) = (&mut self.entries.lock().published, carried.iter().filter(is_news).peekable());
        let mut is_known = |event: &Event| {
            carried.next_if_eq(&event).is_some()
                || published.iter().position(|each| each == event).and_then(|place| published.remove(place)).is_some()
        };
        let committed = step.map(|id| Event::Committed { id, step: commit.step, complete: commit.is_complete() });
        let unknown = commit.events.iter().filter(is_news).filter(|event| !is_known(event));
        self.journal.publish(&self.branch, unknown.cloned().chain(committed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(pid: i32) -> Event {
        Event::ShellStarted { pid }
    }

    fn with_log(test: impl FnOnce(&EventLog)) -> Vec<Event> {
        let folder = tempfile::tempdir().unwrap();
        let journal = Arc::new(Journal::open(folder.path().to_owned()));
        test(&EventLog::new("main".to_owned(), journal.clone()));
        let mut watched = Vec::new();
        let note = |notice: coppice_runtime::api::Notice| {
            watched.push(notice.event);
            Ok(())
        };
        journal.read(&mut journal.start(), note).unwrap();
        watched
    }

    #[test]
    fn watchers_get_each_event_once_however_it_reaches_its_commit() {
        let id = Id::of(b"step");
        let watched = with_log(|log| {
            log.record(started(1));
            log.record_and_publish(started(2));
            log.record(started(2));
            log.publish(started(3));
            let mut commit = Commit::new("main".to_owned(), id, id);
            commit.events = [vec![Event::Interim { id }, Event::Resumed, started(3)], log.pending()].concat();
            log.publish_commit(&[Event::Resumed], Some(id), &commit);
            assert_eq!(log.take_published(), []);
        });
        let committed = Event::Committed { id, step: 0, complete: true };
        assert_eq!(watched, [started(2), started(3), started(1), started(2), committed]);
    }

    #[test]
    fn what_happens_during_a_commit_is_left_for_the_next() {
        with_log(|log| {
            log.record(started(1));
            let captured = log.pending();
            log.record_and_publish(started(2));
            log.acknowledge(captured.len());
            assert_eq!(log.pending(), [started(2)]);
        });
    }

    #[test]
    fn an_effect_stays_known_after_its_machine_has_ended() {
        with_log(|log| {
            log.record_and_publish(started(1));
            assert_eq!(log.take_pending(), [started(1)]);
            assert_eq!((log.pending(), log.take_published()), (vec![], vec![started(1)]));
        });
    }
}
