//! A gateway at the instant of a step, and back.
//!
//! It is kept in two places. The bytes of each connection, whose headers may hold an agent's own login, go with its
//! socket into the process image, where that agent's memory is anyway. The rest is a [`State`].

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::Waker;

use anyhow::{Context, Result};
use coppice_trace::model::{Order, Protocol, Source};
use coppice_trace::{Event, Id, Rope, Store, Writer, codec};
use serde::{Deserialize, Serialize};

use crate::answer::Answer;
use crate::connection::{Connection, Wire};
use crate::exchange::{Asking, Exchange};
use crate::gateway::Gateway;
use crate::http::Head;
use crate::network::Network;
use crate::record::{Entry, Threads, store_body};
use crate::request::Request;
use crate::screen::Clearance;
use crate::steering::{Edits, Steering};

/// What goes with a socket.
#[derive(Serialize, Deserialize)]
enum Note {
    Listener,
    Connection { key: u64, wire: Wire, head: Option<Head> },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct State {
    pub(crate) steering: Steering,
    pub(crate) calls: u64,
    threads: Threads,
    pub(crate) open: Vec<Open>,
}

/// An exchange that isn't over.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Open {
    connection: u64,
    pub body: Rope,
    pub call: Option<u64>,
    pub protocol: Option<Protocol>,
    awaits_step: bool,
    is_asked_again: bool,
    /// None if the agent has nothing of an answer. A restore then asks again.
    pub begun: Option<Begun>,
}

/// The agent has the start of an answer, so only the rest of that same one will do.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Begun {
    answer: Id,
    delivered: usize,
    source: Source,
    said: Vec<String>,
    /// Whether a gate had allowed its calls. If not, a fork that has one must ask it before the rest is delivered.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_allowed: bool,
}

impl State {
    /// The state of a gateway that has seen nothing yet.
    pub fn new(adds_cache_marks: bool, orders: impl IntoIterator<Item = Order>) -> Self {
        let mut state = Self::default();
        state.steering.adds_cache_marks = adds_cache_marks;
        orders.into_iter().for_each(|order| state.steering.order(order));
        state
    }

    pub fn ropes(&self) -> impl Iterator<Item = Rope> {
        self.threads.0.iter().map(|thread| thread.body).chain(self.open.iter().map(|open| open.body))
    }

    /// How many model requests the agent has made.
    pub fn calls(&self) -> u64 {
        self.calls
    }

    pub fn upstream(&self) -> Option<&str> {
        self.steering.upstream.as_deref()
    }

    pub fn awaits_upstream(&self) -> bool {
        self.steering.awaits_upstream
    }

    /// Replaces the upstream of a state from another store, since that upstream would receive this user's keys.
    pub fn redirect(&mut self, upstream: Option<String>) {
        let steering = &mut self.steering;
        steering.awaits_upstream = upstream.is_none() && (steering.awaits_upstream || steering.upstream.is_some());
        (steering.upstream, steering.recall) = (upstream, None);
        steering.headers.clear();
    }

    pub fn has_budget(&self) -> bool {
        self.steering.allowance.has_limits()
    }
}

/// A gateway's state and journal at one instant. It is cheap to take, so the agent needn't wait while it is stored.
pub struct Snapshot {
    state: State,
    open: Vec<(u64, Exchange)>,
    journal: Vec<Arc<Entry>>,
}

/// A [`Snapshot`] whose bodies are in the store.
pub struct Stored {
    pub state: State,
    pub events: Vec<Event>,
    /// The answers that were half delivered. A restore needs them whole.
    pub answers: Vec<Arc<Answer>>,
    entries: usize,
}

impl Snapshot {
    pub fn store(self, writer: &mut Writer) -> Result<Stored> {
        let (Self { mut state, open, journal }, mut events, mut answers) = (self, Vec::new(), Vec::new());
        for entry in &journal {
            events.extend(state.threads.events(entry, writer)?);
        }
        for (connection, Exchange { request, call, awaits_step, is_asked_again, asking, delivered, .. }) in open {
            let known = state.threads.0.iter().find(|thread| Some(thread.call) == call).map(|thread| thread.body);
            let body = known.map_or_else(|| store_body(writer, request.endpoint.as_ref(), &request.body), Ok)?;
            // The agent has none of this answer, so a restore will ask for it again.
            if let Some(unseen) = asking.as_ref().filter(|it| call.is_some() && !it.is_free && delivered.is_none()) {
                state.steering.allowance.refund_step();
                if let Some(recall) = &mut state.steering.recall {
                    recall.take_back(unseen.answer.name);
                }
            }
            let begun =
                asking.zip(delivered).map(|(Asking { answer, source, edits, clearance, .. }, delivered)| Begun {
                    answer: answers.push_mut(answer).name,
                    delivered,
                    source,
                    said: edits.said,
                    is_allowed: matches!(clearance, Clearance::Given(marks) if !marks.is_empty()),
                });
            state.open.push(Open {
                connection,
                body,
                call,
                protocol: request.protocol(),
                awaits_step,
                is_asked_again,
                begun,
            });
        }
        Ok(Stored { state, events, answers, entries: journal.len() })
    }
}

impl Gateway {
    /// Its sockets, each with a note for [`Gateway::restore`].
    pub fn lend(&self) -> Vec<(Vec<u8>, BorrowedFd<'_>)> {
        let connections = self.connections.iter().map(|Connection { key, socket, wire, exchange, .. }| {
            let head = exchange.as_ref().map(|exchange| exchange.request.head.clone());
            (Note::Connection { key: *key, wire: wire.clone(), head }, socket.as_fd())
        });
        let listener = self.listener.iter().map(|listener| (Note::Listener, listener.as_fd()));
        listener.chain(connections).map(|(note, fd)| (codec::pack(&note), fd)).collect()
    }

    /// Call this once the sandbox is captured. With `is_for_request`, that was the step of the earliest request which
    /// awaited one.
    pub fn snapshot(&mut self, is_for_request: bool) -> Snapshot {
        let exchanges = self.connections.iter_mut().filter_map(|connection| connection.exchange.as_mut());
        if let Some(first) = exchanges.filter(|each| is_for_request && each.awaits_step).min_by_key(|each| each.call) {
            Self::note_request(&mut self.journal, first);
            self.waker.wake_by_ref();
        }
        self.fresh.clear();
        self.steering.allowance.set_running(self.keys.is_some());
        let (steering, threads) = (self.steering.clone(), self.threads.clone());
        Snapshot {
            state: State { steering, calls: self.calls, threads, open: Vec::new() },
            open: self.connections.iter().filter_map(|each| Some((each.key, each.exchange.clone()?))).collect(),
            journal: self.journal.clone(),
        }
    }

    /// Call this once a snapshot is committed. Until then, the next one has its events too.
    pub fn acknowledge(&mut self, stored: Stored) {
        self.journal.drain(..stored.entries);
        self.threads = stored.state.threads;
    }

    /// A gateway that is held. `find_answer` gives one of [`Stored::answers`] by its name.
    pub fn restore(
        State { steering, calls, threads, open }: State,
        sockets: Vec<(Vec<u8>, OwnedFd)>,
        (network, waker): (Arc<Network>, Waker),
        store: &Arc<Store>,
        find_answer: impl Fn(Id) -> Result<Option<Arc<Answer>>>,
    ) -> Result<Self> {
        let (listener, connections, journal, keys, warnings, held, fresh) = Default::default();
        let mut gateway = Self {
            listener,
            connections,
            steering,
            calls,
            threads,
            journal,
            network,
            store: store.clone(),
            waker,
            keys,
            login: Default::default(),
            warnings,
            held,
            fresh,
            has_told_of_unknown_protocol: false,
        };
        let mut open: HashMap<_, _> = open.into_iter().map(|open| (open.connection, open)).collect();
        for (note, socket) in sockets {
            let Note::Connection { key, wire, head } = codec::unpack("connection", &note)? else {
                gateway.listen(socket.into())?;
                continue;
            };
            let connection = gateway.connections.push_mut(Connection::new(key, socket.into(), wire));
            let Some((head, Open { body, call, awaits_step, is_asked_again, begun, .. })) = head.zip(open.remove(&key))
            else {
                continue;
            };
            let body = body.read(&**store)?.into();
            let request =
                head.check().and_then(|()| Request::new(head, body)).ok().context("a stored request is malformed")?;
            let (mut asking, delivered) = (None, begun.as_ref().map(|begun| begun.delivered));
            if let Some(Begun { answer, source, said, is_allowed, .. }) = begun {
                let lost = || Answer::failed("the rest of its answer was lost when the daemon ended".to_owned());
                let answer = find_answer(answer)?.unwrap_or_else(lost);
                answer.tell(&gateway.waker);
                let clearance = if is_allowed { Clearance::Given(Vec::new()) } else { Clearance::Unknown };
                asking = Some(Asking { clearance, ..Asking::new(answer, source, Edits { said, ..Edits::default() }) });
            }
            connection.exchange = Some(Exchange {
                request: request.into(),
                call,
                awaits_step,
                is_asked_again,
                is_restored: true,
                asking,
                delivered,
            });
        }
        Ok(gateway)
    }
}
