//! Forwards ports of the host's loopback to a branch, whichever machine it has at the time.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_machine::relay;
use coppice_runtime::api::Port;
use coppice_trace::LogFailure;

use super::Branch;

/// How long to wait after a failure to accept, such as for lack of descriptors.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Listens on the host for one of a branch's ports. Dropping it stops that, and open connections go on.
pub(super) struct Listener {
    port: u16,
    address: SocketAddr,
    socket: Arc<TcpListener>,
}

fn forward(branch: &Weak<Branch>, port: u16, client: TcpStream) {
    let Some(machine) = branch.upgrade().and_then(|branch| branch.machine()) else { return };
    let forwarder = machine.port_forwarder;
    let connect = move || {
        forwarder.with_connection(port, |server| _ = relay(&client, server, u64::MAX)).or_debug("forward a connection")
    };
    std::thread::Builder::new().spawn(connect).or_warn("start a thread for a forwarded connection");
}

impl Listener {
    fn start(branch: Weak<Branch>, port: u16, host_port: u16) -> std::io::Result<Self> {
        let socket = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, host_port))?);
        let listener = Self { port, address: socket.local_addr()?, socket: socket.clone() };
        std::thread::Builder::new().name("port".into()).spawn(move || {
            for client in socket.incoming() {
                match client {
                    Ok(client) => forward(&branch, port, client),
                    Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                    failed => {
                        failed.or_debug("accept a connection");
                        std::thread::sleep(RETRY_INTERVAL);
                    }
                }
            }
        })?;
        Ok(listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        rustix::net::shutdown(&*self.socket, rustix::net::Shutdown::Both).or_warn("close a forwarded port");
    }
}

impl Branch {
    fn describe_port(&self, listener: &Listener) -> Port {
        Port { branch: self.name.clone(), port: listener.port, address: listener.address }
    }

    /// Forwards a port of the host's, or any free one, unless that is forwarded already.
    pub fn forward_port(self: &Arc<Self>, port: u16, host_port: Option<u16>) -> Result<Port> {
        let mut ports = self.ports.lock();
        let is_it = |known: &&Listener| known.port == port && host_port.is_none_or(|it| it == known.address.port());
        if let Some(known) = ports.iter().find(is_it) {
            return Ok(self.describe_port(known));
        }
        let host_port = host_port.unwrap_or(0);
        let listener = Listener::start(Arc::downgrade(self), port, host_port)
            .with_context(|| format!("cannot listen on port {host_port} of the host"))?;
        Ok(self.describe_port(ports.push_mut(listener)))
    }

    /// Stops forwarding to one of its ports, and returns what was forwarded there.
    pub fn close_port(&self, port: u16) -> Vec<Port> {
        self.ports.lock().extract_if(.., |known| known.port == port).map(|it| self.describe_port(&it)).collect()
    }

    pub fn ports(&self) -> Vec<Port> {
        self.ports.lock().iter().map(|listener| self.describe_port(listener)).collect()
    }
}
