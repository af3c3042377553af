//! Answers that a step caught half delivered. Each is fetched to its end and stored, whatever becomes of its agent,
//! since a fork of that step can go on with no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_gateway::Answer;
use coppice_trace::Id;
use parking_lot::{Condvar, Mutex};

use crate::runtime::Runtime;

const PATIENCE: Duration = Duration::from_hours(1);
const PATIENCE_AT_THE_END: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Answers {
    arriving: Mutex<HashMap<Id, Arc<Answer>>>,
    one_is_stored: Condvar,
}

impl Answers {
    /// Gives them a little longer, and cuts them off.
    pub fn finish(&self) {
        let mut arriving = self.arriving.lock();
        self.one_is_stored.wait_while_until(&mut arriving, |all| !all.is_empty(), Instant::now() + PATIENCE_AT_THE_END);
        arriving.values().for_each(|answer| answer.cut("the daemon stopped"));
        self.one_is_stored.wait_while_for(&mut arriving, |all| !all.is_empty(), PATIENCE_AT_THE_END);
    }
}

impl Runtime {
    /// It is kept for as long as the commit `after`.
    pub(crate) fn keep_answer(&self, answer: Arc<Answer>, after: Id) -> Result<()> {
        let (runtime, mut arriving) = (self.shared(), self.answers.arriving.lock());
        if arriving.contains_key(&answer.name) {
            return Ok(());
        }
        let kept = answer.clone();
        std::thread::Builder::new().name("answer".into()).spawn(move || {
            kept.await_end(PATIENCE);
            kept.cut("the server took more than an hour");
            let (_in_use, mut writer) = (runtime.store.in_use(), runtime.store.writer());
            let response = kept.store(&mut writer);
            if let Err(error) =
                response.and_then(|response| Ok(writer.commit(|refs| refs.add_answer(kept.name, after, &response))?))
            {
                eprintln!("warning: an answer that forks may need was not stored: {error:#}");
            }
            runtime.answers.arriving.lock().remove(&kept.name);
            runtime.answers.one_is_stored.notify_all();
        })?;
        arriving.insert(answer.name, answer);
        Ok(())
    }

    pub(super) fn find_answer(&self, name: Id) -> Result<Option<Arc<Answer>>> {
        if let Some(answer) = self.answers.arriving.lock().get(&name) {
            return Ok(Some(answer.clone()));
        }
        let stored = self.store.refs(|refs| refs.answer(name))?;
        stored.map(|response| Answer::recorded(Some(name), &response, &*self.store)).transpose()
    }
}
