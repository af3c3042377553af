//! A sandbox's ways to the network, all of which the daemon serves from the host.
//!
//! Any program can look up an allowed name and connect to it, through the sandbox's link. One that heeds the proxy's variables
//! uses an HTTP proxy on the loopback instead. A port of the host's own loopback that the policy names is at the same address
//! inside. Each connection then goes through `traffic.rs`.

mod dns;
mod loopback;
mod names;
mod packet;
mod request;
mod resolver;
mod route;
mod router;
mod traffic;

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use coppice_policy::{HostRule, Policy};
use coppice_sandbox::{Link, Network};
use coppice_trace::LogFailure;
use loopback::Listener;
use parking_lot::Mutex;
use resolver::Resolver;
use router::Router;
use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};
use traffic::{Owner, Traffic};

use crate::agent::Agent;
use crate::events::EventLog;
use crate::host_threads::HostThreads;
use crate::init::Init;
use crate::proxy_env::{self, PROXY};
use crate::supervision::Supervisor;
use crate::wakeup::Wakeup;

/// How the note with a machine's names begins, among those of the descriptors that are lent to a capture.
const NAMES_NOTE: &[u8] = b"names\n";

enum LinkState {
    Unneeded,
    /// Packets wait until the machine is started.
    Ready(Link),
    /// A router has it, or it couldn't be made.
    Settled,
}

/// What any thread needs to let a machine reach more hosts.
#[derive(Clone)]
pub struct AllowedHosts {
    traffic: Arc<Traffic>,
    resolver: Arc<Resolver>,
    link: Arc<Mutex<LinkState>>,
    /// Wakes the router.
    news: Arc<Wakeup>,
    /// The pidfd of the sandbox's init.
    init: Arc<OwnedFd>,
    threads: HostThreads,
}

impl AllowedHosts {
    /// They can be reached when this returns, if the machine is started.
    pub fn add(&self, more: &[HostRule]) {
        let mut all = self.traffic.hosts.lock();
        let new = Vec::from_iter(more.iter().filter(|host| !all.contains(host)).cloned());
        all.extend(new);
        drop(all);
        let mut link = self.link.lock();
        if matches!(*link, LinkState::Unneeded) && !more.is_empty() {
            let init = self.init.clone();
            *link = self.state_of(self.threads.run("make a link", move || {
                move_into_thread_name_spaces(init.as_fd(), ThreadNameSpaceType::NETWORK)?;
                Link::make()
            }));
        }
        drop(link);
        self.start_router();
    }

    /// If that takes any away, every connection is closed.
    pub fn keep_only(&self, kept: &[HostRule]) {
        let mut all = self.traffic.hosts.lock();
        let is_loss = !all.iter().all(|host| kept.iter().any(|rule| rule.covers(host)));
        all.retain(|host| kept.contains(host));
        drop(all);
        if is_loss {
            self.traffic.close_all();
        }
    }

    fn state_of(&self, made: Result<Link>) -> LinkState {
        made.map(LinkState::Ready).unwrap_or_else(|error| {
            tracing::warn!("only the proxy leads to allowed hosts, since {error:#}");
            self.traffic.link_failure.get_or_init(|| format!("{error:#}"));
            LinkState::Settled
        })
    }

    fn start_router(&self) {
        let mut state = self.link.lock();
        if matches!(*state, LinkState::Ready(_))
            && self.traffic.owner.lock().is_some()
            && let LinkState::Ready(link) = std::mem::replace(&mut *state, LinkState::Settled)
        {
            let Self { traffic, resolver, threads, news, .. } = self.clone();
            let router = Router::new(link, traffic, resolver, threads, news);
            self.threads.spawn("router", move || router.run().or_warn("serve a sandbox's link"));
        }
    }
}

/// One machine's listeners and connections to the outside. Dropping it closes them all.
pub struct Egress {
    pub hosts: AllowedHosts,
    /// Each with its address.
    listeners: Vec<(SocketAddr, Arc<Listener>)>,
    /// How many of those are being served.
    started: usize,
    stray_lookups: Option<Arc<OwnedFd>>,
}

/// While this is held, no connection stays half open, and the names stay as the capture has them.
pub struct CaptureGuard {
    hosts: AllowedHosts,
    /// The note has the names. The descriptor only carries it, so that they are stored with the processes that know them.
    names: Option<(Vec<u8>, OwnedFd)>,
}

impl Egress {
    /// Connections wait until it is started.
    pub fn open(init: &Init, network: Network, policy: &Policy, threads: &HostThreads) -> Result<Self> {
        let (traffic, resolver, news) = Default::default();
        let link = Arc::new(Mutex::new(LinkState::Unneeded));
        let hosts = AllowedHosts { traffic, resolver, link, news, init: init.process(), threads: threads.clone() };
        if let Some(made) = network.link {
            *hosts.link.lock() = hosts.state_of(made);
        }
        let mut egress =
            Self { hosts, listeners: Vec::new(), started: 0, stray_lookups: network.stray_lookups.map(Arc::new) };
        egress.widen(init, policy).map(|()| egress)
    }

    /// Takes what a [`CaptureGuard`] lent out of the descriptors that a restore has handed back.
    pub fn restore(&self, lent: &mut Vec<(Vec<u8>, OwnedFd)>) -> Result<()> {
        for (note, _) in lent.extract_if(.., |(note, _)| note.starts_with(NAMES_NOTE)) {
            self.hosts
                .resolver
                .restore(&note[NAMES_NOTE.len()..])
                .context("reading the names that the step had looked up")?;
        }
        Ok(())
    }

    /// Adds a policy's hosts, and the listeners that it lacks for them.
    pub fn widen(&mut self, init: &Init, Policy { hosts, env, .. }: &Policy) -> Result<()> {
        let direct = hosts.iter().filter_map(|rule| Some((rule, rule.port()?)));
        let direct = direct.flat_map(|(rule, port)| {
            rule.loopback_addresses().map(move |ip| (SocketAddr::new(ip, port), Some(rule.clone())))
        });
        // Without hosts, it is there to tell what was refused.
        let has_proxy = !hosts.is_empty() || proxy_env::points_at_proxy(env);
        for (address, only) in has_proxy.then_some((PROXY, None)).into_iter().chain(direct) {
            if self.has_listener_at(address) {
                continue;
            }
            let socket = match init.listen(address) {
                // A kernel may have no IPv6.
                Err(_) if address.is_ipv6() => continue,
                socket => socket.with_context(|| format!("listening on {address}"))?,
            };
            let (traffic, resolver) = (self.hosts.traffic.clone(), self.hosts.resolver.clone());
            self.listeners.push((address, Arc::new(Listener { socket, only, traffic, resolver })));
        }
        self.hosts.add(hosts);
        Ok(())
    }

    /// Serves all that isn't served yet.
    pub fn start(&mut self, supervisor: &Supervisor, log: &Arc<EventLog>, agent: Option<Arc<Agent>>) {
        let of_profile = agent.as_ref().map(|agent| {
            let profile = &agent.io().profile;
            (profile.quiet_hosts[..].into(), profile.shared_hosts[..].into())
        });
        let ((quiet_hosts, shared_hosts), agent) =
            (of_profile.unwrap_or_default(), agent.as_ref().map(Arc::downgrade).unwrap_or_default());
        *self.hosts.traffic.owner.lock() =
            Some(Owner { supervisor: supervisor.clone(), log: log.clone(), agent, quiet_hosts, shared_hosts });
        for (address, listener) in self.listeners[self.started..].iter().cloned() {
            let stray_lookups = self.stray_lookups.clone().filter(|_| address == PROXY);
            self.hosts.threads.spawn("egress", move || listener.accept_all(stray_lookups));
        }
        self.started = self.listeners.len();
        self.hosts.start_router();
    }

    fn has_listener_at(&self, address: SocketAddr) -> bool {
        self.listeners.iter().any(|(known, _)| *known == address)
    }

    /// Whether the daemon has the other end of a connection to this address.
    pub fn is_exit(&self, address: SocketAddr) -> bool {
        self.has_listener_at(address) || coppice_sandbox::is_outside(address.ip())
    }

    pub fn is_in_use(&self) -> bool {
        self.hosts.traffic.is_in_use()
    }

    /// Call this before the log is read.
    pub fn begin_capture(&self) -> Result<CaptureGuard> {
        let AllowedHosts { traffic, resolver, news, .. } = &self.hosts;
        let mut guard = CaptureGuard { hosts: self.hosts.clone(), names: None };
        traffic.is_being_captured.set();
        news.set();
        if let Some(socket) = &self.stray_lookups {
            resolver.record_strays(traffic, socket);
        }
        if let Some(names) = resolver.names() {
            guard.names = Some(([NAMES_NOTE, names.as_bytes()].concat(), eventfd(0, EventfdFlags::CLOEXEC)?));
        }
        Ok(guard)
    }
}

impl CaptureGuard {
    pub fn lend(&self) -> Option<(Vec<u8>, BorrowedFd<'_>)> {
        self.names.as_ref().map(|(note, carrier)| (note.clone(), carrier.as_fd()))
    }
}

impl Drop for CaptureGuard {
    fn drop(&mut self) {
        self.hosts.traffic.is_being_captured.clear();
        self.hosts.resolver.forget_refusals();
        self.hosts.news.set();
    }
}

impl Drop for Egress {
    fn drop(&mut self) {
        self.hosts.traffic.end();
        self.hosts.news.set();
        for (_, listener) in &self.listeners {
            rustix::net::shutdown(&listener.socket, rustix::net::Shutdown::Both).or_debug("close the proxy");
        }
    }
}
