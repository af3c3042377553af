use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

/// A step waits for a connection that is being made, so a busy server gets many short attempts.
const ATTEMPT_TIMEOUT: Duration = Duration::from_millis(20);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// Connects clients on the host to ports on one machine's loopback.
pub struct PortForwarder {
    init: Arc<OwnedFd>,
    /// Those of the branch's services, which are tried in turn after the loopback's.
    services: Vec<Ipv4Addr>,
    /// Where each open connection comes from, as the sandbox sees it.
    clients: Mutex<HashSet<SocketAddr>>,
}

impl PortForwarder {
    pub fn new(init: Arc<OwnedFd>, services: Vec<Ipv4Addr>) -> Arc<Self> {
        Arc::new(Self { init, services, clients: Mutex::default() })
    }

    /// The open connections. None is made or closed while this is held.
    pub fn clients(&self) -> MutexGuard<'_, HashSet<SocketAddr>> {
        self.clients.lock()
    }

    /// Gives `talk` a connection to a port of the sandbox. The calling thread stays in its network namespace.
    pub fn with_connection(&self, port: u16, talk: impl FnOnce(&TcpStream)) -> Result<()> {
        move_into_thread_name_spaces(self.init.as_fd(), ThreadNameSpaceType::NETWORK)?;
        let others = [Ipv6Addr::LOCALHOST.into()].into_iter().chain(self.services.iter().map(|it| IpAddr::V4(*it)));
        let first = self.connect(Ipv4Addr::LOCALHOST.into(), port);
        let (stream, from) = others.fold(first, |so_far, address| so_far.or_else(|_| self.connect(address, port)))?;
        talk(&stream);
        let mut clients = self.clients();
        drop(stream);
        clients.remove(&from);
        Ok(())
    }

    fn connect(&self, address: IpAddr, port: u16) -> Result<(TcpStream, SocketAddr)> {
        let start = Instant::now();
        loop {
            let mut clients = self.clients();
            match TcpStream::connect_timeout(&(address, port).into(), ATTEMPT_TIMEOUT) {
                Err(error) if error.kind() == ErrorKind::TimedOut && start.elapsed() < CONNECT_TIMEOUT => {
                    MutexGuard::unlock_fair(clients)
                }
                connected => {
                    let stream = connected?;
                    let from = stream.local_addr()?;
                    clients.insert(from);
                    return Ok((stream, from));
                }
            }
        }
    }
}
