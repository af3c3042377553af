//! One agent's gateway: takes its requests, asks for their answers and delivers them.

use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use coppice_protocols::Vendor;
use coppice_protocols::ask::task;
use coppice_protocols::layout::mentions;
use coppice_protocols::upstream::PLACEHOLDER_KEY;
use coppice_runtime::Keys;
use coppice_trace::effect::EffectKind;
use coppice_trace::model::{Ending, Order, Source};
use coppice_trace::{Event, Store, Writer};
use rustix::event::PollFlags;

use crate::answer::Answer;
use crate::connection::{Connection, Wire};
use crate::exchange::{Asking, Exchange};
use crate::http::Refusal;
use crate::login::LoginState;
use crate::network::Network;
use crate::record::{Entry, Threads};
use crate::request::Request;
use crate::screen::{Clearance, WILL_RECUR};
use crate::steering::{Edits, Steering};
use crate::supervision::Held;

/// The variables by which each vendor's clients find their server, and what those want after its root.
const BASE_URLS: [(&str, &str); 5] = [
    ("OPENAI_BASE_URL", "/v1"),
    ("OPENAI_API_BASE", "/v1"),
    ("ANTHROPIC_BASE_URL", ""),
    ("GOOGLE_GEMINI_BASE_URL", ""),
    ("GEMINI_API_BASE", "/v1beta"),
];
/// Further connections wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
const MAX_HELD_BYTES: usize = 1 << 30;
/// Requests that are no steps are recorded only while a step has fewer entries than this.
const MAX_ENTRIES: usize = 1000;

/// One agent's model server: its connections, its open requests and its orders. The agent's `AgentIo` owns it, and it
/// moves only when that tells it to.
pub struct Gateway {
    pub(crate) listener: Option<Arc<TcpListener>>,
    /// Oldest first.
    pub(crate) connections: Vec<Connection>,
    pub(crate) steering: Steering,
    pub(crate) calls: u64,
    pub(crate) threads: Threads,
    /// What no commit records yet.
    pub(crate) journal: Vec<Arc<Entry>>,
    pub(crate) network: Arc<Network>,
    pub(crate) store: Arc<Store>,
    pub(crate) waker: Waker,
    /// With none the gateway is held: it takes requests and asks nobody.
    pub(crate) keys: Option<Keys>,
    pub(crate) login: LoginState,
    pub(crate) warnings: Vec<String>,
    pub(crate) held: Vec<Held>,
    /// What the journal has gained since the last snapshot, and nobody has taken as news.
    pub(crate) fresh: Vec<Arc<Entry>>,
    pub(crate) has_told_of_unknown_protocol: bool,
}

/// A request that waits in a gateway that is held.
pub struct Unanswered {
    pub(crate) request: Arc<Request>,
}

impl PartialEq for Unanswered {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.request, &other.request)
    }
}

impl Gateway {
    pub fn listen(&mut self, listener: TcpListener) -> std::io::Result<()> {
        self.listener.insert(listener.into()).set_nonblocking(true)
    }

    /// The variables that point an agent at it, if it listens at `root`, with a placeholder for each key.
    pub fn variables(&self, root: &str) -> anyhow::Result<Vec<(String, String)>> {
        let upstreams = self.steering.upstreams()?;
        let vendors = BASE_URLS.map(|(variable, path)| (variable.to_owned(), format!("{root}{path}")));
        let custom = upstreams.custom_names().flat_map(|name| {
            let variable = |(end, path)| (format!("{}_{end}", name.to_uppercase()), format!("{root}/{name}{path}"));
            [("BASE_URL", "/v1"), ("API_BASE", "/v1"), ("ENDPOINT", "")].map(variable)
        });
        let names = Vendor::ALL.map(Vendor::name).into_iter().chain(upstreams.custom_names());
        let keys = names.map(|name| (Keys::variable(name), PLACEHOLDER_KEY.to_owned()));
        Ok(vendors.into_iter().chain(custom).chain(keys).collect())
    }

    /// Lets it ask the model with these keys, or with `None` holds it.
    pub fn set_keys(&mut self, keys: Option<Keys>) {
        self.steering.allowance.set_running(keys.is_some());
        self.keys = keys;
        self.login.start_afresh();
    }

    pub fn is_held(&self) -> bool {
        self.keys.is_none()
    }

    pub fn order(&mut self, order: Order) {
        self.steering.order(order);
    }

    /// Drops the orders that a fork doesn't inherit, and keeps it out of the conversations that the server has for its parent.
    pub fn begin_fork(&mut self) {
        (self.steering.recall, self.steering.has_files_only_steps) = (None, false);
        self.steering.stored.begin_fork();
    }

    pub fn has_files_only_steps(&self) -> bool {
        self.steering.has_files_only_steps
    }

    /// What to poll before advancing again.
    pub fn interests(&self) -> Vec<(Arc<dyn AsFd + Send + Sync>, PollFlags)> {
        let listener = self.listener.iter().filter(|_| self.connections.len() < MAX_CONNECTIONS);
        let listener = listener.map(|listener| (listener.clone() as _, PollFlags::IN));
        listener.chain(self.connections.iter().map(|each| (each.socket.clone() as _, each.interest()))).collect()
    }

    /// How long until the budget of time is spent.
    pub fn time_left(&self) -> Option<Duration> {
        self.steering.allowance.time_left()
    }

    pub fn is_budget_spent(&self) -> bool {
        self.steering.allowance.why_spent().is_some()
    }

    /// What went wrong that the agent may not show.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    pub(crate) fn exchanges(&self) -> impl Iterator<Item = &Exchange> {
        self.connections.iter().filter_map(|connection| connection.exchange.as_ref())
    }

    pub fn awaits_step(&self) -> bool {
        self.exchanges().any(|exchange| exchange.awaits_step)
    }

    /// How many model requests the agent has made.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    /// Whether the agent waits for its model.
    pub fn is_asking(&self) -> bool {
        self.exchanges().any(|exchange| exchange.call.is_some())
    }

    /// The tool call that the model has made since the last step, unless the agent has asked again.
    pub fn open_call(&self) -> Option<Event> {
        let call = self.journal.iter().rev().find_map(|entry| match &**entry {
            Entry::Response(outcome) if !outcome.is_withheld => outcome.reading.reply.tool_calls.last().cloned(),
            _ => None,
        });
        call.filter(|_| !self.is_asking()).map(|call| Event::ToolCall { call, mark: Default::default() })
    }

    pub fn has_open_calls(&self) -> bool {
        self.steering.has_open_calls
    }

    /// Why the run is to pause now. Answers that are paid for come first, unless it is time that has run out.
    pub fn reason_to_pause(&self) -> Option<String> {
        if self.steering.awaits_upstream && !self.is_held() && self.exchanges().any(|each| each.asking.is_none()) {
            return Some("came from another store, and needs a fork with --upstream to go on".to_owned());
        }
        if self.login.lapse.is_some() && self.exchanges().all(|each| each.asking.is_none()) {
            return self.login.lapse.clone();
        }
        // An agent whose rest is refused starts over without a request.
        let is_at_end = self.exchanges().any(Exchange::takes_tokens) || self.steering.allowance.is_refused_too_often();
        let is_stuck = is_at_end && self.exchanges().all(|each| each.asking.is_none());
        let is_due = !self.is_held() && (is_stuck || self.time_left() == Some(Duration::ZERO));
        self.steering.allowance.why_spent().filter(|_| is_due)
    }

    /// Does all that can be done without waiting.
    pub fn advance(&mut self, is_supervised: impl Fn(EffectKind) -> bool) {
        while self.connections.len() < MAX_CONNECTIONS
            && let Some(Ok((socket, _))) = self.listener.as_ref().map(|listener| listener.accept())
        {
            let key = self.connections.last().map_or(0, |last| last.key + 1);
            self.connections.push(Connection::new(key, socket, Wire::default()));
        }
        loop {
            self.connections.iter_mut().for_each(Connection::receive);
            let is_full = self.connections.iter().map(Connection::held_bytes).sum::<usize>() > MAX_HELD_BYTES;
            (0..self.connections.len()).for_each(|index| self.take_request(index, is_full));
            self.ask_for_all(&is_supervised);
            // After asking, since an answer may be there before it knows whom to wake.
            while self.take_back_unauthorized() | self.adapt_settings() {
                self.ask_for_all(&is_supervised);
            }
            self.screen(|| is_supervised(EffectKind::ToolCall));
            let mut finished: Vec<_> = self.connections.iter_mut().filter_map(Connection::deliver).collect();
            finished.extend(self.connections.extract_if(.., |each| each.is_gone).filter_map(|gone| gone.exchange));
            // A connection that has become free may have its next request already.
            if finished.is_empty() {
                return;
            }
            finished.into_iter().for_each(|exchange| self.finish(exchange));
        }
    }

    fn take_request(&mut self, index: usize, is_full: bool) {
        let connection = &mut self.connections[index];
        let request = match connection.next_request() {
            Ok(None) if is_full && connection.exchange.is_none() && connection.held_bytes() > 0 => {
                Err(Refusal(503, format!("requests of more than {} GiB are waiting", MAX_HELD_BYTES >> 30)))
            }
            request => request,
        };
        match request {
            Ok(Some(request)) if request.head.method == "POST" && request.head.target == task::PATH => {
                match self.steering.upstreams().and_then(|upstreams| Ok(task::advance(&request.body, &upstreams)?)) {
                    Ok(instruction) => connection.respond(&request, &instruction),
                    Err(error) => connection.refuse(&Refusal(WILL_RECUR, format!("the task is malformed: {error}"))),
                }
            }
            Ok(Some(request)) if !connection.is_gone => {
                self.calls += u64::from(request.endpoint.is_some());
                let call = request.protocol().map(|_| self.calls);
                let (request, awaits_step) = (request.into(), call.is_some());
                connection.exchange = Some(Exchange {
                    request,
                    call,
                    awaits_step,
                    is_asked_again: false,
                    is_restored: false,
                    asking: None,
                    delivered: None,
                });
            }
            Ok(_) => {}
            Err(refusal) => {
                connection.refuse(&refusal);
                self.warnings.push(format!("a request of the agent's was refused: {}", refusal.1));
            }
        }
    }

    /// Adds a request that awaits its step to the journal, unless it is there already, and ends its wait.
    pub(crate) fn note_request(journal: &mut Vec<Arc<Entry>>, exchange: &mut Exchange) {
        if let (true, Some(call), Some(endpoint)) = (exchange.awaits_step, exchange.call, &exchange.request.endpoint) {
            journal.extend(
                (!exchange.is_asked_again)
                    .then(|| Entry::Request(call, endpoint.clone(), exchange.request.body.clone()).into()),
            );
            exchange.awaits_step = false;
        }
    }

    fn finish(&mut self, mut exchange: Exchange) {
        Self::note_request(&mut self.journal, &mut exchange);
        self.steering.allowance.add_tokens(exchange.cost_of_scores());
        let (request, mut entry) = (exchange.request.clone(), exchange.into_entry(false));
        self.note_stored(&request, &mut entry);
        if let Entry::Response(outcome) = &entry {
            let has_calls = !outcome.reading.reply.tool_calls.is_empty();
            if has_calls || self.steering.has_open_calls && mentions(&request.body, "tools") {
                self.steering.has_open_calls = has_calls;
            }
            if !outcome.progress.is_success() {
                self.steering.note_failure(outcome.call);
            }
        }
        self.note(entry);
    }

    pub(crate) fn note(&mut self, entry: Entry) {
        if let Entry::Response(outcome) = &entry {
            // A run gets no further on a record than it would with its model.
            let is_recalled = outcome.source == Source::Replayed && self.steering.recall.is_some();
            if is_recalled {
                self.steering.allowance.add_time(outcome.progress.duration);
            }
            if is_recalled || outcome.source == Source::Upstream {
                self.steering.allowance.add_tokens(outcome.tokens);
            }
            if let Some(Ending::Failed { cause }) = &outcome.progress.ending
                && outcome.source != Source::Supplied
                && !outcome.is_withheld
            {
                self.warnings.push(format!("model call {} failed: {cause}", outcome.call));
            }
        }
        if self.journal.len() < MAX_ENTRIES || !matches!(entry, Entry::ApiCall { fetched: None, .. }) {
            let entry = self.journal.push_mut(entry.into());
            self.fresh.push(entry.clone());
        }
    }

    /// The events that the next step will have for what has just happened. Nothing that `scratch` is given need be kept.
    pub fn take_news<'a>(&mut self, scratch: impl FnOnce() -> Writer<'a>) -> Vec<Event> {
        if self.fresh.is_empty() {
            return Vec::new();
        }
        let mut writer = scratch();
        self.fresh.drain(..).flat_map(|entry| self.threads.events(&entry, &mut writer).unwrap_or_default()).collect()
    }

    /// Hangs up on everyone.
    pub fn close(&mut self) {
        self.listener = None;
        let open = std::mem::take(&mut self.connections).into_iter().filter_map(|connection| connection.exchange);
        open.for_each(|exchange| self.finish(exchange));
    }

    /// The requests that have had their steps and have no answer, earliest first.
    pub fn unanswered(&self) -> Vec<Unanswered> {
        let mut all: Vec<_> = self.exchanges().filter(|each| each.asking.is_none() && !each.awaits_step).collect();
        all.sort_by_key(|exchange| exchange.call);
        all.into_iter().map(|exchange| Unanswered { request: exchange.request.clone() }).collect()
    }

    /// Gives a recorded answer. What was `said` for it stays in the conversation, should the run go on live.
    pub fn answer(&mut self, waiting: &Unanswered, answer: Arc<Answer>, said: Vec<String>) {
        let mut exchanges = self.connections.iter_mut().filter_map(|connection| connection.exchange.as_mut());
        let Some(exchange) = exchanges.find(|exchange| Arc::ptr_eq(&exchange.request, &waiting.request)) else {
            return;
        };
        if let Some((call, endpoint)) = exchange.call.zip(exchange.request.endpoint.as_ref()) {
            said.iter().for_each(|text| self.steering.order(Order::Say { text: text.clone() }));
            self.steering.steer(endpoint, &exchange.request.body, call, true);
        }
        exchange.asking = Some(Asking {
            answer,
            source: Source::Replayed,
            edits: Edits { said, ..Edits::default() },
            clearance: Clearance::Given(Vec::new()),
            is_free: false,
        });
        self.waker.wake_by_ref();
    }
}
