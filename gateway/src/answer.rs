//! A response that is arriving, or has arrived. Several forks may be reading it.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use coppice_protocols::reply::Complaint;
use coppice_trace::model::{Ending, Response};
use coppice_trace::{Content, Id, Objects, Writer};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::task::AbortHandle;

use crate::http::{Refusal, ResponseHead};

/// What has arrived of a response.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    pub head: Option<ResponseHead>,
    pub body: Vec<u8>,
    pub ending: Option<Ending>,
    pub first_byte: Option<Duration>,
    pub duration: Duration,
}

/// The response to one request, which the thread that fetches it adds to. Dropping it hangs up on the server.
pub struct Answer {
    /// Unique to this answer. A snapshot refers to the answer by it.
    pub name: Id,
    asked: Instant,
    progress: Mutex<Progress>,
    has_ended: Condvar,
    wakers: Mutex<Vec<Waker>>,
    pub(crate) fetching: Mutex<Option<AbortHandle>>,
}

impl Answer {
    pub(crate) fn new(name: Option<Id>, progress: Progress) -> Arc<Self> {
        static COUNT: Mutex<u64> = Mutex::new(0);
        let name = name.unwrap_or_else(|| {
            let mut count = COUNT.lock();
            *count += 1;
            Id::of(format!("{:?} {} {count}", SystemTime::now(), std::process::id()).as_bytes())
        });
        let (has_ended, wakers, fetching) = Default::default();
        Arc::new(Self { name, asked: Instant::now(), progress: progress.into(), has_ended, wakers, fetching })
    }

    pub(crate) fn whole(status: u16, kind: &str, body: String) -> Arc<Self> {
        let (head, ending) = (Some(ResponseHead::of_whole(status, kind, &body)), Some(Ending::Complete));
        Self::new(None, Progress { head, body: body.into(), ending, ..Progress::default() })
    }

    /// The gateway's own error response, in place of the server's answer.
    pub(crate) fn refusal(refusal: &Refusal, method: &str) -> Arc<Self> {
        let body = if method == "HEAD" { Vec::new() } else { refusal.body().into() };
        Self::new(
            None,
            Progress { head: Some(refusal.head()), body, ending: Some(Ending::Complete), ..Progress::default() },
        )
    }

    pub(crate) fn failed(cause: String) -> Arc<Self> {
        Self::new(None, Progress { ending: Some(Ending::Failed { cause }), ..Progress::default() })
    }

    /// The answer that a record holds. If the agent abandoned it, it never ends, as it didn't then.
    pub fn recorded(name: Option<Id>, response: &Response, objects: &impl Objects) -> Result<Arc<Self>> {
        let head = response.status.map(|status| ResponseHead { status, headers: response.headers.clone() });
        let ending = Some(response.ending.clone()).filter(|ending| *ending != Ending::Abandoned);
        Ok(Self::new(name, Progress { head, body: response.body.read(objects)?, ending, ..Progress::default() }))
    }

    /// Has this waker woken at each later change.
    pub(crate) fn tell(&self, waker: &Waker) {
        self.wakers.lock().push(waker.clone());
    }

    pub(crate) fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock()
    }

    /// A copy of what has arrived, with the time that it has taken so far.
    pub(crate) fn so_far(&self) -> Progress {
        let progress = self.progress().clone();
        if progress.ending.is_some() { progress } else { Progress { duration: self.asked.elapsed(), ..progress } }
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut Progress)) {
        let mut progress = self.progress();
        if progress.ending.is_some() {
            return;
        }
        change(&mut progress);
        progress.duration = self.asked.elapsed();
        progress.first_byte = progress.first_byte.or((!progress.body.is_empty()).then_some(progress.duration));
        if progress.ending.is_some() {
            self.has_ended.notify_all();
        }
        drop(progress);
        self.wakers.lock().iter().for_each(Waker::wake_by_ref);
    }

    /// Ends it, unless it has ended.
    pub fn cut(&self, cause: &str) {
        self.update(|progress| progress.ending = Some(Ending::Failed { cause: cause.to_owned() }));
    }

    pub fn await_end(&self, timeout: Duration) {
        self.has_ended.wait_while_for(&mut self.progress(), |progress| progress.ending.is_none(), timeout);
    }

    pub fn store(&self, writer: &mut Writer) -> Result<Response> {
        self.so_far().store(writer)
    }
}

impl Progress {
    pub fn is_success(&self) -> bool {
        self.head.as_ref().is_some_and(|head| head.status < 300)
    }

    pub fn complaint(&self) -> Option<Complaint> {
        Complaint::of(self.head.as_ref()?.status, &self.body)
    }

    pub fn store(&self, writer: &mut Writer) -> Result<Response> {
        let headers = self.head.iter().flat_map(|head| &head.headers).filter(|(name, _)| name != "set-cookie");
        let is_own = headers.clone().any(|(name, _)| name == Response::REFUSAL_HEADER);
        Ok(Response {
            error: self.complaint().map(|complaint| complaint.words).filter(|words| !words.is_empty() && !is_own),
            status: self.head.as_ref().map(|head| head.status),
            headers: headers.cloned().collect(),
            body: Content::store(writer, &self.body)?,
            ending: self.ending.clone().unwrap_or(Ending::Abandoned),
        })
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        self.fetching.get_mut().iter().for_each(AbortHandle::abort);
    }
}
