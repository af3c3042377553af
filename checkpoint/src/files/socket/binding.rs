//! Gives TCP and UDP sockets their addresses again, whatever the order and the options in which they first got them.

use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use libc::{IP_BIND_ADDRESS_NO_PORT, IP_FREEBIND, IPPROTO_IP, SO_INCOMING_CPU, SOL_SOCKET};
use rustix::io::Errno;
use rustix::net::{self, SocketType, sockopt};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::options::{self, Options};
use crate::obstacle;

/// A new socket that shares ports freely. It gets its own options back at the end.
pub fn create(address: SocketAddr, kind: SocketType, options: Option<&Options>) -> Result<OwnedFd> {
    let family = if address.is_ipv4() { net::AddressFamily::INET } else { net::AddressFamily::INET6 };
    let socket = super::create(family, kind)?;
    options.map_or(Ok(()), |options| options.restore_before_binding(&socket))?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    Ok(socket)
}

/// Runs `work` with an option on that is off until then.
fn with_option<T>(socket: &OwnedFd, (level, name): (i32, i32), work: impl FnOnce() -> Result<T>) -> Result<T> {
    options::set_number(socket, level, name, 1)?;
    let outcome = work();
    options::set_number(socket, level, name, 0).and(outcome)
}

pub fn bind(socket: &OwnedFd, mut address: SocketAddr) -> Result<()> {
    // Binding to an address of IPv6 turns `IPV6_V6ONLY` on for good. A socket that has it off got its address from a
    // connection, as it will again.
    if address.ip().to_canonical().is_ipv6() && !sockopt::ipv6_v6only(socket)? {
        address.set_ip(Ipv6Addr::UNSPECIFIED.into());
    }
    let bind = || match net::bind(socket, &address) {
        Err(Errno::ADDRNOTAVAIL) => with_option(socket, (IPPROTO_IP, IP_FREEBIND), || Ok(net::bind(socket, &address)?)),
        bound => Ok(bound?),
    };
    match (address.port(), address.ip().is_unspecified()) {
        (0, true) => Ok(()),
        (0, false) => with_option(socket, (IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT), bind),
        _ => bind(),
    }
    .with_context(|| format!("binding {address}"))
}

/// Fails for a socket that has its address from a connection of IPv6 which it no longer has.
pub fn check_address(socket: &OwnedFd, local: SocketAddr, remote: Option<SocketAddr>) -> Result<()> {
    let is_six = |address: SocketAddr| address.ip().to_canonical().is_ipv6();
    let is_left_over =
        is_six(local) && !local.ip().is_unspecified() && !remote.is_some_and(is_six) && !sockopt::ipv6_v6only(socket)?;
    ensure!(!is_left_over, obstacle::passing("held a socket whose address was left from an earlier connection"));
    Ok(())
}

/// Sockets that may share a port get what is theirs if each is given it as it joins, and those for any address join first.
pub fn order_of_joining(address: SocketAddr) -> impl Ord {
    (!address.ip().to_canonical().is_unspecified(), address.is_ipv4())
}

/// Runs `work` while a socket gets all that this thread sends to its group of `SO_REUSEPORT`. The kernel would go by a
/// hash that differs from one sandbox to the next, but prefers a socket that has asked for the sender's CPU.
pub fn while_chosen<T>(socket: &OwnedFd, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if !sockopt::socket_reuseport(socket)? {
        return work();
    }
    let (allowed, usual) = (sched_getaffinity(None)?, options::number(socket, SOL_SOCKET, SO_INCOMING_CPU)?);
    let (cpu, mut only) = (sched_getcpu(), CpuSet::new());
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    let outcome = options::set_number(socket, SOL_SOCKET, SO_INCOMING_CPU, cpu as i32).and_then(|()| work());
    sched_setaffinity(None, &allowed)?;
    options::set_number(socket, SOL_SOCKET, SO_INCOMING_CPU, usual).and(outcome)
}
