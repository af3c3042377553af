//! Answers a handler's questions. An effect is waiting, so each finds a thread that is connected already.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};

use parking_lot::Mutex;

use super::{Call, Client};
use crate::api::{Decide, Handle, Intent, Update};
use crate::effect::Verdict;
use crate::{Error, LogFailure};

type Question = (u64, Box<Intent>);
/// The way to each thread that has nothing to do. None once the handler has ended.
type Idle = Mutex<Option<Vec<Sender<Question>>>>;

impl Client {
    /// Decides about effects, several at once, until the handler is [released](crate::api::Release) or has no branch
    /// left. `on_ready` is called once none can pass it by. A panic refuses.
    pub fn handle(
        &self,
        request: &Handle,
        on_ready: impl FnOnce(),
        decide: impl Fn(Intent) -> Verdict + Sync,
    ) -> Result<(), Error> {
        let (mut on_ready, decide, idle) = (Some(on_ready), &decide, &Idle::new(Some(Vec::new())));
        std::thread::scope(|scope| {
            let handled = self.call_with(request, |update| {
                let Update::Question { question, intent } = update else {
                    on_ready.take().into_iter().for_each(|on_ready| on_ready());
                    return Ok(());
                };
                match idle.lock().as_mut().and_then(Vec::pop) {
                    Some(thread) => drop(thread.send((question, intent))),
                    None => drop(
                        std::thread::Builder::new()
                            .spawn_scoped(scope, move || self.answer_all((question, intent), decide, idle))?,
                    ),
                }
                Ok(())
            });
            idle.lock().take();
            handled
        })
    }

    fn answer_all(&self, first: Question, decide: &impl Fn(Intent) -> Verdict, idle: &Idle) {
        let (mut next, dial) = (Some(first), || self.try_connect().map_err(Into::into).and_then(Call::on));
        let mut call = dial();
        while let Some((question, intent)) = next {
            let send = |call: anyhow::Result<Call>, verdict| {
                self.converse(call?, &Decide { question, verdict }, None, |_| Ok(()))
            };
            let verdict = catch_unwind(AssertUnwindSafe(|| decide(*intent)));
            if let Err(error) =
                send(call, verdict.unwrap_or_else(|_| Verdict::Refuse { reason: "the handler panicked".to_owned() }))
            {
                send(dial(), Verdict::Refuse { reason: format!("{error:#}") }).or_debug("send a refusal");
            }
            call = dial();
            let (sender, receiver) = mpsc::channel();
            idle.lock().iter_mut().zip([sender]).for_each(|(threads, sender)| threads.push(sender));
            next = receiver.recv().ok();
        }
    }
}
