//! Gives each service an address of its own in the one network, so that two can use the same port.
//!
//! Where a service binds every address or the loopback's, it binds its own instead, and where it connects to the loopback, it
//! reaches that. The branch's own programs keep both, but for a port that a service has: there they get only the loopback.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::Result;
use coppice_policy::Service;
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::{self, SocketType, sockopt};

use super::{Caller, Reply};
use crate::Layout;

/// The address that the call is given, unless that is of another family.
fn named_by(caller: &Caller) -> Result<Option<SocketAddr>> {
    let [_, address, length, ..] = caller.call.data.args;
    let bytes = caller.read_bytes(address, (length as usize).min(size_of::<libc::sockaddr_in6>()))?;
    let Some((&[family, port], rest)) = bytes.as_chunks::<2>().0.split_first_chunk() else { return Ok(None) };
    let (port, rest) = (u16::from_be_bytes(port), rest.as_flattened());
    Ok(match (i32::from(u16::from_ne_bytes(family)), rest.len()) {
        (libc::AF_INET, 12..) => Some(SocketAddr::from((<[u8; 4]>::try_from(&rest[..4])?, port))),
        (libc::AF_INET6, 20..) => Some(SocketAddr::from((<[u8; 16]>::try_from(&rest[4..20])?, port))),
        _ => None,
    })
}

/// An IPv4 address, in the family of another.
fn like(other: SocketAddr, address: Ipv4Addr) -> SocketAddr {
    SocketAddr::new(if other.is_ipv4() { address.into() } else { address.to_ipv6_mapped().into() }, other.port())
}

fn done(outcome: rustix::io::Result<()>) -> Reply {
    Reply::Done(outcome.map(|()| 0))
}

pub fn answer(caller: &Caller, layout: &Layout) -> Result<Reply> {
    let is_local = |asked: &SocketAddr| {
        let address = asked.ip().to_canonical();
        address.is_unspecified() || address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST
    };
    let Some(asked) = named_by(caller)?.filter(is_local) else { return Ok(Reply::GoOn) };
    let (own, is_binding) =
        (layout.service_at(&caller.root()?).map(Service::address), caller.number() == libc::SYS_bind);
    let socket = || caller.borrow(caller.call.data.args[0] as i32);
    let is_everywhere = asked.ip().to_canonical().is_unspecified();
    match own {
        // No other has a port that the kernel chooses, and a client needs every address.
        _ if is_binding && is_everywhere && asked.port() == 0 => Ok(Reply::GoOn),
        Some(own) if is_binding => bind_for_service(&socket()?, asked, own),
        Some(own) => connect_for_service(&socket()?, asked, own),
        None if is_binding && is_everywhere => {
            let socket = socket()?;
            let loopback = match asked.is_ipv6() && sockopt::ipv6_v6only(&socket)? {
                true => SocketAddr::new(Ipv6Addr::LOCALHOST.into(), asked.port()),
                false => like(asked, Ipv4Addr::LOCALHOST),
            };
            Ok(done(match net::bind(&socket, &asked) {
                Err(Errno::ADDRINUSE) => net::bind(&socket, &loopback),
                bound => bound,
            }))
        }
        None => Ok(Reply::GoOn),
    }
}

fn bind_for_service(socket: &OwnedFd, asked: SocketAddr, own: Ipv4Addr) -> Result<Reply> {
    if asked.is_ipv4() || asked.ip() != Ipv6Addr::LOCALHOST && !sockopt::ipv6_v6only(socket)? {
        return Ok(done(net::bind(socket, &like(asked, own))));
    }
    // As in Docker's default network, nothing reaches a service by IPv6.
    sockopt::set_ip_freebind(socket, true)?;
    let unrouted = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, own.octets()[3].into());
    Ok(done(net::bind(socket, &SocketAddr::new(unrouted.into(), asked.port()))))
}

fn connect_for_service(socket: &OwnedFd, asked: SocketAddr, own: Ipv4Addr) -> Result<Reply> {
    if asked.is_ipv6() && sockopt::ipv6_v6only(socket)? {
        return Ok(done(Err(Errno::CONNREFUSED)));
    }
    // Servers trust a client that comes from the loopback.
    if SocketAddr::try_from(net::getsockname(socket)?)?.port() == 0 {
        let source = like(asked, Ipv4Addr::LOCALHOST).ip();
        net::bind(socket, &SocketAddr::new(source, 0))?;
    }
    let flags = rustix::fs::fcntl_getfl(socket)?;
    rustix::fs::fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
    let begun = net::connect(socket, &like(asked, own));
    rustix::fs::fcntl_setfl(socket, flags)?;
    // On a socket that is connecting, the caller's own call only waits.
    let waits = !flags.contains(OFlags::NONBLOCK) && sockopt::socket_type(socket)? == SocketType::STREAM;
    Ok(if waits && matches!(begun, Err(Errno::INPROGRESS | Errno::ALREADY)) { Reply::GoOn } else { done(begun) })
}
