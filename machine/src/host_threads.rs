use std::sync::mpsc;

use anyhow::{Context, Result};
use coppice_trace::LogFailure;

type Work = Box<dyn FnOnce() + Send>;

/// Starts threads that have the host's namespaces and root. A thread inherits those from the one that starts it, and many
/// of the daemon's have entered a sandbox's.
#[derive(Clone)]
pub struct HostThreads(mpsc::Sender<(&'static str, Work)>);

impl HostThreads {
    /// Starts the thread that starts the others. It lasts as long as the process.
    pub(crate) fn start() -> Result<Self> {
        let (sender, queue) = mpsc::channel::<(&str, Work)>();
        std::thread::Builder::new().name("host threads".into()).spawn(move || {
            for (name, work) in queue {
                std::thread::Builder::new().name(name.into()).spawn(work).or_warn("start a thread");
            }
        })?;
        Ok(Self(sender))
    }

    /// Does some work on a new thread. If there is no thread to be had, the work is dropped.
    pub(crate) fn spawn(&self, name: &'static str, work: impl FnOnce() + Send + 'static) {
        let span = tracing::Span::current();
        self.0.send((name, Box::new(move || span.in_scope(work)))).or_warn("start a thread");
    }

    /// Does some work on a new thread, and waits for it.
    pub(crate) fn run<T: Send + 'static>(
        &self,
        name: &'static str,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = mpsc::channel();
        self.spawn(name, move || done.send(work()).or_warn("hand a result back"));
        outcome.recv().context("the daemon cannot start a thread")?
    }
}
