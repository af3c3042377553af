use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coppice_gateway::Answer;
use coppice_trace::{Id, LogFailure, Store};
use parking_lot::{Condvar, Mutex};

const ANSWER_TIMEOUT: Duration = Duration::from_hours(1);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Models' answers that a step caught half delivered. Each is fetched to its end and stored, whatever becomes of its
/// agent, since a fork of that step can go on with no other. The engine owns them.
pub struct Answers {
    store: Arc<Store>,
    arriving: Mutex<HashMap<Id, Arc<Answer>>>,
    one_is_stored: Condvar,
}

impl Answers {
    pub(crate) fn new(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self { store, arriving: Mutex::default(), one_is_stored: Condvar::new() })
    }

    /// Before the daemon ends: gives those that are still arriving a little longer, and then cuts them off.
    pub fn finish(&self) {
        let mut arriving = self.arriving.lock();
        self.one_is_stored.wait_while_for(&mut arriving, |all| !all.is_empty(), STOP_TIMEOUT);
        arriving.values().for_each(|answer| answer.cut("the daemon stopped"));
        self.one_is_stored.wait_while_for(&mut arriving, |all| !all.is_empty(), STOP_TIMEOUT);
    }

    /// Stores an answer once it has ended. The store keeps it for as long as the commit `after`.
    pub(super) fn keep(self: &Arc<Self>, answer: Arc<Answer>, after: Id) -> Result<()> {
        let mut arriving = self.arriving.lock();
        if arriving.contains_key(&answer.name) {
            return Ok(());
        }
        let (answers, kept) = (self.clone(), answer.clone());
        std::thread::Builder::new().name("answer".into()).spawn(move || {
            kept.await_end(ANSWER_TIMEOUT);
            kept.cut("the server took more than an hour");
            answers.write(&kept, after).or_warn("store an answer that forks may need");
            answers.arriving.lock().remove(&kept.name);
            answers.one_is_stored.notify_all();
        })?;
        arriving.insert(answer.name, answer);
        Ok(())
    }

    fn write(&self, answer: &Answer, after: Id) -> Result<()> {
        let (_in_use, mut writer) = (self.store.in_use(), self.store.writer());
        let response = answer.store(&mut writer)?;
        Ok(writer.commit(|refs| refs.add_answer(answer.name, after, &response))?)
    }

    pub(super) fn find(&self, name: Id) -> Result<Option<Arc<Answer>>> {
        if let Some(answer) = self.arriving.lock().get(&name) {
            return Ok(Some(answer.clone()));
        }
        let stored = self.store.refs(|refs| refs.answer(name))?;
        stored.map(|response| Answer::recorded(Some(name), &response, &*self.store)).transpose()
    }
}
