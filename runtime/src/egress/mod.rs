//! A sandbox's only way to the network: a proxy on its loopback, which the daemon serves from the host.
//!
//! A port of the host's own loopback that the policy names is at the same address inside, since programs ask no proxy
//! for such addresses.

mod request;
mod route;

use std::collections::{BTreeMap, HashMap};
use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_sandbox::HostRule;
use coppice_trace::effect::{Effect, Reversibility, Verdict};
use coppice_trace::{Decision, Event, OsText};
use parking_lot::Mutex;
use request::Request;

use crate::live::{Alarm, Init};
use crate::relay::relay;
use crate::supervision::Supervisor;

pub const PROXY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 26775);
pub const VARIABLES: [&str; 6] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "no_proxy", "NO_PROXY"];
/// Further ones wait to be accepted.
const MAX_CONNECTIONS: usize = 256;
/// In one step. No connection is made that can't be recorded.
const MAX_EVENTS: usize = 50_000;

/// The variables that send programs to the proxy. A loopback name that is allowed on every port means the host's.
pub fn environment(hosts: &[HostRule]) -> impl Iterator<Item = (&'static str, String)> {
    let is_the_hosts =
        |name: &str| hosts.iter().any(|rule| rule.port().is_none() && rule.host().trim_matches(['[', ']']) == name);
    let own = ["localhost", "127.0.0.1", "::1"].into_iter().filter(|name| !is_the_hosts(name));
    let own = own.collect::<Vec<_>>().join(",");
    let value =
        move |name: &str| if name.eq_ignore_ascii_case("no_proxy") { own.clone() } else { format!("http://{PROXY}") };
    VARIABLES.into_iter().map(move |name| (name, value(name))).chain([("NODE_USE_ENV_PROXY", "1".to_owned())])
}

/// What an agent gets in place of these variables. Its gateway is at 127.0.0.1, which the proxy would take for the host.
pub fn exemption_for_gateway(env: &BTreeMap<String, OsText>) -> impl Iterator<Item = (&String, String)> {
    let lists = env.iter().filter(|(name, _)| name.eq_ignore_ascii_case("no_proxy"));
    lists
        .filter(|(_, direct)| !direct.to_string().split(',').any(|host| host == "127.0.0.1"))
        .map(|(name, direct)| (name, format!("{direct},127.0.0.1").trim_start_matches(',').to_owned()))
}

/// Dropping it closes every connection.
#[derive(Default)]
pub struct Egress {
    /// Where the listeners are.
    pub exits: Vec<SocketAddr>,
    listeners: Vec<(Arc<TcpListener>, Option<HostRule>)>,
    traffic: Arc<Traffic>,
}

#[derive(Default)]
struct Traffic {
    /// What no commit records.
    events: Mutex<Vec<Event>>,
    /// By the client's descriptor: that connection, and the server's once there is one.
    open: Mutex<HashMap<RawFd, Vec<Arc<TcpStream>>>>,
    has_ended: Alarm,
}

impl Egress {
    /// Connections wait until it is started.
    pub fn open(init: &Init, hosts: &[HostRule]) -> Result<Self> {
        let direct = hosts.iter().filter_map(|rule| Some((rule, rule.port()?)));
        let direct = direct.flat_map(|(rule, port)| {
            rule.loopback_addresses().map(move |ip| (SocketAddr::new(ip, port), Some(rule.clone())))
        });
        let mut egress = Self::default();
        for (address, rule) in hosts.first().map(|_| (PROXY, None)).into_iter().chain(direct) {
            match init.listen(address) {
                // Two rules may name it, and a kernel may have no IPv6.
                Err(_) if address.is_ipv6() || egress.exits.contains(&address) => continue,
                listener => {
                    egress.listeners.push((listener.with_context(|| format!("listening on {address}"))?.into(), rule))
                }
            }
            egress.exits.push(address);
        }
        Ok(egress)
    }

    pub fn start(&self, supervisor: &Supervisor) {
        for (listener, only) in self.listeners.iter().cloned() {
            let porter = Arc::new(Porter { supervisor: supervisor.clone(), traffic: self.traffic.clone(), only });
            supervisor.runtime.outside.spawn("egress", move || porter.accept_all(&listener));
        }
    }

    pub fn is_in_use(&self) -> bool {
        !self.traffic.open.lock().is_empty()
    }

    pub fn take_events(&self) -> Vec<Event> {
        std::mem::take(&mut self.traffic.events.lock())
    }
}

impl Drop for Egress {
    fn drop(&mut self) {
        self.traffic.has_ended.ring();
        self.listeners
            .iter()
            .for_each(|(listener, _)| _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both));
        self.traffic.open.lock().values().flatten().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
    }
}

struct Porter {
    supervisor: Supervisor,
    traffic: Arc<Traffic>,
    /// Where all connections go, unless this is the proxy.
    only: Option<HostRule>,
}

impl Porter {
    fn accept_all(self: Arc<Self>, listener: &TcpListener) {
        while !self.traffic.has_ended.has_rung() {
            let has_room = self.traffic.open.lock().len() < MAX_CONNECTIONS;
            let client = match has_room.then(|| listener.accept()) {
                Some(Ok((client, _))) => Arc::new(client),
                Some(Err(error)) if error.kind() == ErrorKind::InvalidInput => return,
                _ => {
                    std::thread::sleep(Duration::from_millis(10));
                    continue;
                }
            };
            let (porter, key) = (self.clone(), client.as_raw_fd());
            self.traffic.open.lock().insert(key, vec![client.clone()]);
            let serve = move || {
                let _ = porter.serve(&client);
                porter.traffic.open.lock().remove(&key);
            };
            if std::thread::Builder::new().name("connection".into()).spawn(serve).is_err() {
                self.traffic.open.lock().remove(&key);
            }
        }
    }

    fn record(&self, event: Event) {
        let mut events = self.traffic.events.lock();
        let is_too_much = events.len() >= MAX_EVENTS && matches!(event, Event::Refused { .. });
        if !is_too_much && !self.traffic.has_ended.has_rung() {
            self.supervisor.announce(event.clone());
            events.push(event);
        }
    }

    fn serve(&self, mut client: &TcpStream) -> Result<()> {
        let request = match self.only.as_ref().map_or_else(|| Request::read(client), |rule| Ok(Request::direct(rule))) {
            Ok(request) => request,
            Err(error) => return request::respond(client, 400, &format!("coppice: {error:#}\n")),
        };
        let (to, hosts) = (request.destination(), &self.supervisor.policy.hosts);

        let mut decision = if !hosts.iter().any(|rule| rule.covers(&request.target)) {
            Decision::refusal("policy", format!("{} is not an allowed host", request.target))
        } else if self.traffic.events.lock().len() >= MAX_EVENTS {
            Decision::refusal("policy", format!("the step has {MAX_EVENTS} events of connections already"))
        } else {
            self.supervisor.decide(Effect::Connection(to.clone()), None, &self.traffic.has_ended)
        };
        if matches!(decision.verdict, Verdict::Allow { .. }) && !self.traffic.has_ended.has_rung() {
            match route::connect(&request, hosts) {
                Err(failure) => {
                    decision =
                        Decision::refusal(if failure.is_forbidden { "policy" } else { "network" }, failure.reason)
                }
                Ok((server, opening)) => {
                    let (address, server) = (server.peer_addr()?, Arc::new(server));
                    self.traffic.open.lock().entry(client.as_raw_fd()).or_default().push(server.clone());
                    anyhow::ensure!(!self.traffic.has_ended.has_rung(), "the sandbox has ended");
                    self.record(Event::Connection {
                        to: to.clone(),
                        address,
                        mark: decision.mark().unwrap_or(Reversibility::Irreversible),
                    });
                    client.write_all(opening.for_client).and_then(|()| (&*server).write_all(&opening.for_server))?;
                    let (sent, received) = relay(client, &server, request.most - request.rest.len() as u64);
                    self.record(Event::ConnectionClosed {
                        host: to.host,
                        port: to.port,
                        sent: sent + opening.for_server.len() as u64,
                        received,
                    });
                    return Ok(());
                }
            }
        }
        decision.event(Effect::Connection(to)).into_iter().for_each(|event| self.record(event));
        request.turn_down(client, &decision)
    }
}
