//! The far end of a sandbox's link. It answers DNS at any address, refuses other UDP, and stands in for every TCP server.
//!
//! A SYN is held until the daemon has reached the server, so that `connect` fails where it would on the host. A capture can't
//! take a half-open socket, so during one every SYN is admitted, and a refusal that comes later is a reset.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_policy::HostRule;
use coppice_sandbox::{ADMITTED, Link, RESOLVER};
use coppice_trace::effect::Verdict;
use coppice_trace::{Decision, LogFailure};
use etherparse::TcpHeader;
use rustix::event::{PollFd, PollFlags};

use super::dns::{self, Query};
use super::names;
use super::packet::{Flow, Packet};
use super::request::Request;
use super::resolver::Resolver;
use super::traffic::Traffic;
use crate::host_threads::HostThreads;
use crate::wakeup::Wakeup;

/// Connections that are open or wait for their turn, each of which has a thread. Further ones are refused.
const MAX_THREADS: usize = 2048;
/// Queries that wait for the end of a capture. A further one is dropped, and asked again.
const MAX_DEFERRED: usize = 256;
/// How many packets are read before anything else gets its turn.
const BATCH: usize = 64;
/// A client that hasn't finished its handshake by then had given up.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection that the sandbox has begun, and no listener has given to its thread yet.
struct Attempt {
    syn: TcpHeader,
    /// Its thread's decision on whether the handshake is to be finished.
    is_welcome: Arc<OnceLock<bool>>,
    admitted: Option<Instant>,
    thread: mpsc::Sender<TcpStream>,
}

pub struct Router {
    link: Link,
    traffic: Arc<Traffic>,
    resolver: Arc<Resolver>,
    threads: HostThreads,
    /// Set when an attempt is decided, a capture begins or ends, or the machine ends.
    news: Arc<Wakeup>,
    attempts: HashMap<Flow, Attempt>,
    /// One for each address that an admitted attempt goes to.
    listeners: HashMap<SocketAddr, TcpListener>,
    deferred: Vec<(Flow, Vec<u8>)>,
    /// Each connection's thread has a share.
    thread_count: Arc<()>,
}

impl Router {
    pub fn new(
        link: Link,
        traffic: Arc<Traffic>,
        resolver: Arc<Resolver>,
        threads: HostThreads,
        news: Arc<Wakeup>,
    ) -> Self {
        let (attempts, listeners, deferred, thread_count) = Default::default();
        Self { link, traffic, resolver, threads, news, attempts, listeners, deferred, thread_count }
    }

    /// Returns when the machine has ended. The calling thread is of no use afterwards.
    pub fn run(mut self) -> Result<()> {
        self.link.enter()?;
        let mut buffer = vec![0; 64 << 10];
        while !self.traffic.has_ended.is_set() {
            let taps =
                [self.link.sent(), self.link.lost_resets()].map(|tap| PollFd::from_borrowed_fd(tap, PollFlags::IN));
            let listeners = self.listeners.values().map(|listener| PollFd::new(listener, PollFlags::IN));
            let timeout = (!self.listeners.is_empty()).then_some(HANDSHAKE_TIMEOUT);
            self.news.wait(&Vec::from_iter(taps.into_iter().chain(listeners)), timeout)?;
            self.news.clear();
            for _ in 0..BATCH {
                let Ok(length) = rustix::io::read(self.link.sent(), &mut buffer[..]) else { break };
                self.take(&buffer[..length]).or_debug("answer a packet");
            }
            for _ in 0..BATCH {
                let Ok(length) = rustix::io::read(self.link.lost_resets(), &mut buffer[..]) else { break };
                if let Some(Packet::Tcp(flow, reset)) = Packet::parse(&buffer[..length]) {
                    flow.segment(reset).and_then(|reset| self.link.reply(&reset)).or_debug("pass on a reset");
                }
            }
            for (flow, message) in std::mem::take(&mut self.deferred) {
                self.answer(flow, &message).or_debug("answer a query");
            }
            self.settle_attempts();
            self.accept_all();
        }
        Ok(())
    }

    fn take(&mut self, packet: &[u8]) -> Result<()> {
        match Packet::parse(packet) {
            Some(Packet::Tcp(flow, syn)) => self.begin(flow, syn),
            Some(Packet::Udp(flow, _)) if flow.to.ip().is_multicast() => Ok(()),
            Some(Packet::Udp(flow, message)) if flow.to.port() == dns::PORT => self.answer(flow, message),
            Some(Packet::Udp(flow, _)) => self.link.reply(&flow.refusal_of_datagram(packet)?),
            None => Ok(()),
        }
    }

    fn answer(&mut self, flow: Flow, message: &[u8]) -> Result<()> {
        let Some(query) = Query::parse(message) else {
            let Some(error) = dns::not_implemented(message) else { return Ok(()) };
            return self.link.reply(&flow.reversed().datagram(&error)?);
        };
        match self.resolver.answer(&self.traffic, &query) {
            Some(answer) => self.link.reply(&flow.reversed().datagram(&query.reply(answer)?)?)?,
            None if self.deferred.len() < MAX_DEFERRED => self.deferred.push((flow, message.to_owned())),
            None => {}
        }
        Ok(())
    }

    fn begin(&mut self, flow: Flow, syn: TcpHeader) -> Result<()> {
        if let Some(attempt) = self.attempts.get_mut(&flow) {
            (attempt.syn, attempt.admitted) = (syn, None);
            return Ok(());
        }
        let (address, hosts) = (flow.to.ip(), self.traffic.hosts.lock().clone());
        let name = self.resolver.name_at(address, &hosts);
        let literal = if address.is_ipv4() { address.to_string() } else { format!("[{address}]") };
        let request = Request::direct(&HostRule::only(name.as_ref().unwrap_or(&literal), flow.to.port())?);
        let refusal = if address == RESOLVER {
            Some(Decision::refusal("resolver", "the branch's name server takes only UDP".to_owned()))
        } else if name.is_none() && names::stands_for_a_name(address) && !self.traffic.names_outright(address) {
            Some(Decision::refusal("resolver", format!("{address} stands for no name that the branch has looked up")))
        } else if Arc::strong_count(&self.thread_count) > MAX_THREADS {
            Some(Decision::refusal("policy", format!("{MAX_THREADS} connections are open or waiting already")))
        } else {
            self.traffic.refusal_of(&request.target)
        };
        if let Some(refusal) = refusal {
            self.traffic.record_refusal(&request, &refusal);
            return self.link.reply(&flow.refusal_of_syn(&syn)?);
        }

        let ((thread, clients), is_welcome) = (mpsc::channel(), Arc::new(OnceLock::new()));
        self.attempts.insert(flow, Attempt { syn, is_welcome: is_welcome.clone(), admitted: None, thread });
        let (traffic, share) = (self.traffic.clone(), self.thread_count.clone());
        let admission = Admission { is_welcome, news: self.news.clone() };
        self.threads.spawn("connection", move || {
            serve(&traffic, &request, admission, &clients).or_debug("serve a connection");
            drop(share);
        });
        Ok(())
    }

    /// Admits or refuses those that are due, and forgets those whose clients have left.
    fn settle_attempts(&mut self) {
        let Self { link, attempts, listeners, traffic, .. } = self;
        let is_urgent = traffic.is_being_captured.is_set();
        attempts.retain(|flow, attempt| {
            let is_admitted = match (attempt.admitted, attempt.is_welcome.get()) {
                (Some(since), _) => return since.elapsed() < HANDSHAKE_TIMEOUT,
                (None, None) if !is_urgent => return true,
                (None, Some(false)) => false,
                (None, _) => admit(link, listeners, *flow, attempt.syn.clone())
                    .inspect_err(|error| tracing::warn!("cannot admit a connection to {}: {error:#}", flow.to))
                    .is_ok(),
            };
            attempt.admitted = Some(Instant::now());
            if !is_admitted {
                flow.refusal_of_syn(&attempt.syn).and_then(|reset| link.reply(&reset)).or_debug("refuse a connection");
            }
            is_admitted
        });
    }

    /// Gives each finished handshake to its thread, and closes the listeners that wait for no other.
    fn accept_all(&mut self) {
        let Self { attempts, listeners, .. } = self;
        listeners.retain(|to, listener| {
            loop {
                match listener.accept() {
                    Ok((client, from)) => {
                        if let Some(attempt) = attempts.remove(&Flow { from, to: *to }) {
                            attempt.thread.send(client).or_debug("hand a connection to its thread");
                        }
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    // Such as a lack of descriptors. Closing the listener resets its clients.
                    Err(error) => {
                        tracing::warn!("cannot accept a connection to {to}: {error}");
                        attempts.retain(|flow, attempt| flow.to != *to || attempt.admitted.is_none());
                        break;
                    }
                }
            }
            attempts.iter().any(|(flow, attempt)| flow.to == *to && attempt.admitted.is_some())
        });
    }
}

fn admit(link: &Link, listeners: &mut HashMap<SocketAddr, TcpListener>, flow: Flow, syn: TcpHeader) -> Result<()> {
    if let Entry::Vacant(place) = listeners.entry(flow.to) {
        place.insert(link.listen(flow.to)?);
    }
    link.resend(&flow.segment(TcpHeader { urgent_pointer: ADMITTED, ..syn })?)
}

/// How a connection's thread tells the router what to do with the SYN. Dropping it unused refuses.
struct Admission {
    is_welcome: Arc<OnceLock<bool>>,
    news: Arc<Wakeup>,
}

impl Admission {
    fn decide(self, is_welcome: bool) {
        self.is_welcome.get_or_init(|| is_welcome);
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        self.is_welcome.get_or_init(|| false);
        self.news.set();
    }
}

fn serve(
    traffic: &Arc<Traffic>,
    request: &Request,
    admission: Admission,
    clients: &mpsc::Receiver<TcpStream>,
) -> Result<()> {
    let Some(slot) = traffic.slot() else { return Ok(()) };
    let outcome = slot.connect(request);
    admission.decide(!matches!(outcome, Err(Decision { verdict: Verdict::Refuse { .. }, .. })));
    let Ok(client) = clients.recv().map(|client| slot.hold(client)) else { return Ok(()) };
    match outcome {
        Ok(upstream) => upstream.relay(&client),
        Err(decision) => request.turn_down(&client, &decision),
    }
}
