//! What becomes of a connection, however it was asked for: the policy, the gates, the way to its server, and the record.

use std::collections::HashMap;
use std::io::Write;
use std::net::{IpAddr, Shutdown, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyhow::Result;
use coppice_policy::HostRule;
use coppice_trace::effect::{Effect, Reversibility, Verdict};
use coppice_trace::{Decision, Event, LogFailure};
use parking_lot::{Condvar, Mutex};

use super::request::Request;
use super::route::{self, Opening};
use crate::agent::Agent;
use crate::events::EventLog;
use crate::relay::relay;
use crate::supervision::Supervisor;
use crate::wakeup::Wakeup;

/// Further ones wait.
const MAX_CONNECTIONS: usize = 256;
/// In one step. No connection is made that can't be recorded.
const MAX_EVENTS: usize = 50_000;

/// What a machine's connections need of the branch that runs it.
#[derive(Clone)]
pub struct Owner {
    pub supervisor: Supervisor,
    pub log: Arc<EventLog>,
    pub agent: Weak<Agent>,
    /// Those of the agent's profile, which can't be read during a capture.
    pub quiet_hosts: Arc<[HostRule]>,
    pub shared_hosts: Arc<[HostRule]>,
}

/// One machine's connections to the outside.
#[derive(Default)]
pub struct Traffic {
    pub hosts: Mutex<Vec<HostRule>>,
    /// None before the machine is started, and once it has ended, so that no late event goes into the step of its successor.
    pub owner: Mutex<Option<Owner>>,
    pub has_ended: Wakeup,
    pub is_being_captured: Wakeup,
    /// Why it has no link, though it should.
    pub link_failure: OnceLock<String>,
    /// The sockets of each [`Slot`].
    open: Mutex<HashMap<u64, Vec<Arc<TcpStream>>>>,
    has_room: Condvar,
    slots: AtomicU64,
}

/// One connection's place among those that a machine may have at once.
pub struct Slot {
    traffic: Arc<Traffic>,
    key: u64,
}

/// A connection to a server, which is recorded. Dropping it records its end.
pub struct Upstream<'a> {
    slot: &'a Slot,
    request: &'a Request,
    server: Arc<TcpStream>,
    opening: Opening,
    sent: u64,
    received: u64,
}

impl Traffic {
    /// Waits for one. `None` once the machine has ended.
    pub fn slot(self: &Arc<Self>) -> Option<Slot> {
        let mut open = self.open.lock();
        self.has_room.wait_while(&mut open, |open| open.len() >= MAX_CONNECTIONS && !self.has_ended.is_set());
        (!self.has_ended.is_set()).then(|| {
            let key = self.slots.fetch_add(1, Ordering::Relaxed);
            open.insert(key, Vec::new());
            Slot { traffic: self.clone(), key }
        })
    }

    pub fn is_in_use(&self) -> bool {
        !self.open.lock().is_empty()
    }

    /// Closes every connection, and lets no other be made.
    pub fn end(&self) {
        self.has_ended.set();
        self.owner.lock().take();
        self.close_all();
    }

    pub fn close_all(&self) {
        for stream in self.open.lock().values().flatten() {
            stream.shutdown(Shutdown::Both).or_debug("close a connection");
        }
        self.has_room.notify_all();
    }

    /// The policy's, unless that allows the target. One without a port is a name, which is allowed if any of its ports is.
    pub fn refusal_of(&self, target: &HostRule) -> Option<Decision> {
        let is_among = |rules: &[HostRule]| rules.iter().any(|rule| rule.admits(target));
        if is_among(&self.hosts.lock()) {
            return None;
        }
        let Some(owner) = self.owner.lock().clone() else { return Some(ended()) };
        let reason =
            format!("{target} is not an allowed host; `{}` allows it", target.command_for(&owner.supervisor.branch));
        // During a tool call it may be the tool that asks, and the user needs to know.
        let is_expected = owner.agent.upgrade().is_some_and(|agent| {
            is_among(&owner.quiet_hosts) || is_among(&owner.shared_hosts) && !self.is_in_tool_call(&agent)
        });
        Some(Decision::refusal(if is_expected { Decision::BY_PROFILE } else { "policy" }, reason))
    }

    /// This never waits for a capture, which holds the agent's lock and may be waiting for the caller. An agent is
    /// captured between its tool calls.
    fn is_in_tool_call(&self, agent: &Agent) -> bool {
        loop {
            match agent.io_within(Duration::from_millis(1)) {
                Some(io) => return io.gateway.has_open_calls(),
                None if self.is_being_captured.is_set() => return false,
                None => {}
            }
        }
    }

    pub fn lack_of_link(&self) -> Option<Decision> {
        self.link_failure
            .get()
            .map(|cause| Decision::refusal("resolver", format!("only the proxy works, since {cause}")))
    }

    /// Whether a rule has this very address, and no pattern.
    pub fn names_outright(&self, address: IpAddr) -> bool {
        self.hosts.lock().iter().any(|rule| rule.address() == Some(address))
    }

    pub fn record_refusal(&self, request: &Request, decision: &Decision) {
        if let Some(event) = decision.event(Effect::Connection(request.destination()))
            && !(self.is_log_full() && matches!(event, Event::Refused { .. }))
        {
            self.record(event);
        }
    }

    fn record(&self, event: Event) {
        if let Some(owner) = &*self.owner.lock() {
            owner.log.record_and_publish(event);
        }
    }

    fn is_log_full(&self) -> bool {
        self.owner.lock().as_ref().is_some_and(|owner| owner.log.pending_count() >= MAX_EVENTS)
    }

    fn decide(&self, request: &Request) -> Decision {
        if let Some(refusal) = self.refusal_of(&request.target) {
            return refusal;
        }
        if self.is_log_full() {
            return Decision::refusal("policy", format!("the step has {MAX_EVENTS} events of connections already"));
        }
        let Some(Owner { supervisor, .. }) = self.owner.lock().clone() else { return ended() };
        let decision = supervisor.decide(Effect::Connection(request.destination()), None, &|| self.has_ended.is_set());
        if self.has_ended.is_set() { ended() } else { decision }
    }
}

fn ended() -> Decision {
    Decision::refusal("network", "the sandbox has ended".to_owned())
}

impl Slot {
    /// Has a socket closed when the machine ends.
    pub fn hold(&self, stream: TcpStream) -> Arc<TcpStream> {
        let (stream, mut open) = (Arc::new(stream), self.traffic.open.lock());
        open.entry(self.key).or_default().push(stream.clone());
        if self.traffic.has_ended.is_set() {
            stream.shutdown(Shutdown::Both).or_debug("close a connection");
        }
        stream
    }

    /// Connects to a request's server, or gives the decision that stands in for that. Either is recorded.
    pub fn connect<'a>(&'a self, request: &'a Request) -> Result<Upstream<'a>, Decision> {
        let mut decision = self.traffic.decide(request);
        if matches!(decision.verdict, Verdict::Allow { .. }) {
            let hosts = self.traffic.hosts.lock().clone();
            match route::connect(request, &hosts) {
                Ok((server, address, opening)) => {
                    let mark = decision.mark().unwrap_or(Reversibility::Irreversible);
                    self.traffic.record(Event::Connection { to: request.destination(), address, mark });
                    return Ok(Upstream {
                        slot: self,
                        request,
                        server: self.hold(server),
                        opening,
                        sent: 0,
                        received: 0,
                    });
                }
                Err(failure) => {
                    decision =
                        Decision::refusal(if failure.is_forbidden { "policy" } else { "network" }, failure.reason)
                }
            }
        }
        self.traffic.record_refusal(request, &decision);
        Err(decision)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.traffic.open.lock().remove(&self.key);
        self.traffic.has_room.notify_one();
    }
}

impl Upstream<'_> {
    /// Passes bytes both ways until both ends are done.
    pub fn relay(mut self, mut client: &TcpStream) -> Result<()> {
        client.write_all(self.opening.for_client).and_then(|()| (&*self.server).write_all(&self.opening.for_server))?;
        let (sent, received) = relay(client, &self.server, self.request.most - self.request.rest.len() as u64);
        (self.sent, self.received) = (sent + self.opening.for_server.len() as u64, received);
        Ok(())
    }
}

impl Drop for Upstream<'_> {
    fn drop(&mut self) {
        let (to, Self { sent, received, .. }) = (self.request.destination(), &*self);
        self.slot.traffic.record(Event::ConnectionClosed {
            host: to.host,
            port: to.port,
            sent: *sent,
            received: *received,
        });
    }
}
