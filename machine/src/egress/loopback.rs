//! The listeners on a sandbox's loopback: the HTTP proxy, and each port of the host's own loopback that the policy names.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use coppice_policy::HostRule;
use coppice_trace::LogFailure;
use rustix::event::{PollFd, PollFlags, poll};

use super::request::{self, Request};
use super::resolver::Resolver;
use super::traffic::{Slot, Traffic};

/// After a failure that may pass, such as a lack of descriptors.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

pub struct Listener {
    pub socket: TcpListener,
    /// Where all connections go, unless this is the proxy.
    pub only: Option<HostRule>,
    pub traffic: Arc<Traffic>,
    pub resolver: Arc<Resolver>,
}

impl Listener {
    /// Returns once the socket is shut down. The same thread sees to stray lookups, so that those cost a fork no other.
    pub fn accept_all(self: Arc<Self>, stray_lookups: Option<Arc<OwnedFd>>) {
        while !self.traffic.has_ended.is_set() {
            let mut polled = vec![PollFd::new(&self.socket, PollFlags::IN)];
            polled.extend(stray_lookups.iter().map(|socket| PollFd::new(socket, PollFlags::IN)));
            poll(&mut polled, None).or_debug("wait for a connection");
            if let Some(socket) = &stray_lookups {
                self.resolver.record_strays(&self.traffic, socket);
            }
            if polled[0].revents().is_empty() {
                continue;
            }
            let Some(slot) = self.traffic.slot() else { return };
            match self.socket.accept() {
                Ok((client, _)) => {
                    let (listener, span) = (self.clone(), tracing::Span::current());
                    let serve = move || {
                        span.in_scope(|| listener.serve(&slot, &slot.hold(client)).or_debug("serve a connection"))
                    };
                    std::thread::Builder::new()
                        .name("connection".into())
                        .spawn(serve)
                        .or_warn("start a thread for a connection");
                }
                Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                Err(_) => std::thread::sleep(RETRY_INTERVAL),
            }
        }
    }

    fn serve(&self, slot: &Slot, client: &TcpStream) -> Result<()> {
        let mut request =
            match self.only.as_ref().map_or_else(|| Request::read(client), |rule| Ok(Request::direct(rule))) {
                Ok(request) => request,
                Err(error) => return request::respond(client, 400, &format!("coppice: {error:#}\n")),
            };
        // A program may look a name up, and then ask the proxy for the address.
        let hosts = self.traffic.hosts.lock().clone();
        if let Some(name) = request.target.address().and_then(|address| self.resolver.name_at(address, &hosts)) {
            request.target = HostRule::only(&name, request.destination().port)?;
        }
        match slot.connect(&request) {
            Ok(upstream) => upstream.relay(client),
            Err(decision) => request.turn_down(client, &decision),
        }
    }
}
