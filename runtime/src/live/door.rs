//! The way into a sandbox's loopback for forwarded connections.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

/// A step waits for a connection that is being made, so a busy server is tried in short spells.
const SPELL: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Door {
    init: Arc<OwnedFd>,
    /// Where each open connection comes from, as the sandbox sees it.
    visitors: Mutex<HashSet<SocketAddr>>,
}

impl Door {
    pub fn new(init: Arc<OwnedFd>) -> Arc<Self> {
        Arc::new(Self { init, visitors: Mutex::default() })
    }

    /// Nobody comes or goes while this is held.
    pub fn visitors(&self) -> MutexGuard<'_, HashSet<SocketAddr>> {
        self.visitors.lock()
    }

    /// Gives `talk` a connection to a port of the sandbox. The calling thread stays in its network namespace.
    pub fn visit(&self, port: u16, talk: impl FnOnce(&TcpStream)) -> Result<()> {
        move_into_thread_name_spaces(self.init.as_fd(), ThreadNameSpaceType::NETWORK)?;
        let (stream, from) = self
            .connect(Ipv4Addr::LOCALHOST.into(), port)
            .or_else(|_| self.connect(Ipv6Addr::LOCALHOST.into(), port))?;
        talk(&stream);
        let mut visitors = self.visitors();
        drop(stream);
        visitors.remove(&from);
        Ok(())
    }

    fn connect(&self, address: IpAddr, port: u16) -> Result<(TcpStream, SocketAddr)> {
        let start = Instant::now();
        loop {
            let mut visitors = self.visitors();
            match TcpStream::connect_timeout(&(address, port).into(), SPELL) {
                Err(error) if error.kind() == ErrorKind::TimedOut && start.elapsed() < PATIENCE => {
                    MutexGuard::unlock_fair(visitors)
                }
                connected => {
                    let stream = connected?;
                    let from = stream.local_addr()?;
                    visitors.insert(from);
                    return Ok((stream, from));
                }
            }
        }
    }
}
