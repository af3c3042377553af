//! A sandbox's network: its loopback and, if it may reach any host, a [`Link`] whose far end the daemon holds.

mod link;
mod rtnetlink;
mod sys;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use coppice_policy::Service;
use coppice_trace::LogFailure;
pub use link::{ADMITTED, Link, forgo_pacing};
use rtnetlink::{Route, Rtnetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, ipproto};

use crate::Settings;

/// The name server that a sandbox is told of. This and its own address are of 192.0.0.0/29, which no network routes.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 1);
/// The address of a sandbox's `eth0`.
pub const OWN_IPV4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 2);
const OWN_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd63, 0x6f70, 0x7069, 0, 0, 0, 0, 2);
/// Without a link, lookups go to the loopback.
const RESOLVER_ON_LOOPBACK: Route = Route::local(IpAddr::V4(RESOLVER), 32);

/// What a sandbox has as `/etc/resolv.conf`. It has no search domains: the host applies its own to an allowed name.
pub fn resolv_conf() -> String {
    format!("nameserver {RESOLVER}\n")
}

/// Whether a connection to this address leaves the sandbox.
pub fn is_outside(address: IpAddr) -> bool {
    let is_a_services = (0..Service::MOST).any(|index| address.to_canonical() == Service::address(index));
    !(is_a_services || address.is_loopback() || address.is_unspecified() || address == OWN_IPV4 || address == OWN_IPV6)
}

/// The daemon's hold on a sandbox's network namespace.
#[derive(Default)]
pub struct Network {
    /// A raw socket that gets a copy of each lookup while there is no link. It takes no port from the sandbox's servers.
    pub stray_lookups: Option<OwnedFd>,
    /// `None` if the policy needs none. The proxy works without it, so a failure is kept for whoever misses it.
    pub link: Option<Result<Link>>,
}

impl Network {
    /// Call this in the sandbox's namespace, once its loopback is up.
    pub(crate) fn prepare(has_link: bool) -> Self {
        let stray_lookups = watch_lookups();
        stray_lookups.as_ref().or_debug("watch a sandbox's lookups");
        Self { stray_lookups: stray_lookups.ok(), link: has_link.then(Link::make) }
    }
}

/// Makes the services' addresses those of the calling thread's namespace.
pub(crate) fn route_services() -> Result<()> {
    let block = Route::local(Service::FIRST_ADDRESS.into(), 32 - Service::MOST.ilog2() as u8);
    Rtnetlink::open()?.add_route(block).context("giving the services their addresses")
}

fn watch_lookups() -> Result<OwnedFd> {
    Rtnetlink::open()?.add_route(RESOLVER_ON_LOOPBACK)?;
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::INET, SocketType::RAW, flags, Some(ipproto::UDP))?;
    rustix::net::bind(&socket, &SocketAddr::from((RESOLVER, 0)))?;
    Ok(socket)
}

/// While this lasts, every address is the sandbox's own. A restore needs that, since it makes both ends of each connection,
/// also of one that led outside.
pub struct EveryAddress {
    netlink: Rtnetlink,
    has_ipv6: bool,
}

impl EveryAddress {
    const IPV4: Route = Route::local(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);
    const IPV6: Route = Route::local(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0);
    /// For IPv6, a route alone doesn't let a socket bind.
    const NONLOCAL_BIND: &str = "net/ipv6/ip_nonlocal_bind";

    pub fn claim(settings: &Settings) -> Result<Self> {
        let netlink = Rtnetlink::open()?;
        netlink.add_route(Self::IPV4).context("routing every address to the loopback")?;
        let has_ipv6 = netlink.add_route(Self::IPV6).is_ok();
        if has_ipv6 {
            settings.set(Self::NONLOCAL_BIND, "1")?;
        }
        Ok(Self { netlink, has_ipv6 })
    }

    pub fn give_up(self, settings: &Settings) -> Result<()> {
        if self.has_ipv6 {
            settings.set(Self::NONLOCAL_BIND, "0")?;
            self.netlink.remove_route(Self::IPV6)?;
        }
        Ok(self.netlink.remove_route(Self::IPV4)?)
    }
}
