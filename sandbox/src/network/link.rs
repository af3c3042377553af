//! A sandbox's `eth0`: a veth pair whose far end is in an empty namespace that only the daemon uses.
//!
//! Every address is local there, so a listener can stand in for any server, on a port that the sandbox's own servers may use
//! too. Only a socket that is bound to the far end has a route back. So the kernel's reset for a SYN that finds no listener
//! is lost on the loopback, and the client waits until the daemon, which has a copy of the SYN, admits or refuses it.

use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use coppice_trace::LogFailure;
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_RET};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use super::rtnetlink::{Interface, LOOPBACK, Route, Rtnetlink};
use super::{OWN_IPV4, OWN_IPV6, RESOLVER, RESOLVER_ON_LOOPBACK, sys};

/// The urgent pointer of a SYN that a listener is to take. It means nothing else in a segment without urgent data.
pub const ADMITTED: u16 = 0xc0bb;

/// The indexes are the same in every fork, and above those of the tunnels that some kernels put in each namespace.
const NEAR: Interface = Interface { name: "eth0", index: 100 };
const FAR: Interface = Interface { name: "far", index: 101 };
const MAC: [u8; 6] = [2, 0, 192, 0, 0, 2];
const MTU: u32 = 65_520;
const ANY_IPV4: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);
const ANY_IPV6: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);
/// Room for a burst of SYNs, as far as the host allows.
const QUEUE_BYTES: usize = 2 << 20;

const SYN: u32 = 0x02;
const RST: u32 = 0x04;
const ACK: u32 = 0x10;
/// Offsets in a TCP header.
const FLAGS: u32 = 13;
const URGENT_POINTER: u32 = 18;

fn step(code: u32, k: u32) -> libc::sock_filter {
    libc::sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

/// Skips `jt` steps if the value is `k`, and otherwise `jf`.
fn skip(k: u32, jt: u8, jf: u8) -> libc::sock_filter {
    libc::sock_filter { jt, jf, ..step(BPF_JMP | BPF_JEQ, k) }
}

/// A packet socket that gets what an interface sends: UDP, and TCP with just this flag among SYN, RST and ACK.
fn tap(interface: u32, flag: u32) -> Result<OwnedFd> {
    let filter = [
        step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32),
        skip(libc::PACKET_OUTGOING.into(), 0, 13),
        step(BPF_LD | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_PROTOCOL) as u32),
        skip(libc::ETH_P_IP as u32, 0, 3),
        // For each version of IP: the length of its header, and the protocol after that.
        step(BPF_LDX | BPF_B | libc::BPF_MSH, 0),
        step(BPF_LD | BPF_B | BPF_ABS, 9),
        step(BPF_JMP | libc::BPF_JA, 2),
        step(BPF_LDX | BPF_IMM, 40),
        step(BPF_LD | BPF_B | BPF_ABS, 6),
        skip(libc::IPPROTO_UDP as u32, 4, 0),
        skip(libc::IPPROTO_TCP as u32, 0, 4),
        step(BPF_LD | BPF_B | BPF_IND, FLAGS),
        step(BPF_ALU | BPF_AND, SYN | RST | ACK),
        skip(flag, 0, 1),
        step(BPF_RET, u32::MAX),
        step(BPF_RET, 0),
    ];
    let socket =
        net::socket_with(AddressFamily::PACKET, SocketType::DGRAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
            .context("making a packet socket")?;
    sys::attach_filter(&socket, &filter)?;
    sockopt::set_socket_recv_buffer_size(&socket, QUEUE_BYTES)?;
    net::bind(&socket, &sys::link_address(interface, libc::ETH_P_ALL, MAC))?;
    Ok(socket)
}

fn send(socket: &OwnedFd, from: Interface, packet: &[u8]) -> Result<()> {
    let ether_type = if packet.first().is_some_and(|byte| byte >> 4 == 6) { libc::ETH_P_IPV6 } else { libc::ETH_P_IP };
    Ok(net::sendto(socket, packet, SendFlags::empty(), &sys::link_address(from.index, ether_type, MAC)).map(drop)?)
}

/// For a listener whose clients are on this machine. Where BBR is the default, its timers would take a third of a
/// download's time, and a connection keeps them if it is changed later.
pub fn forgo_pacing(listener: impl AsFd) {
    sockopt::set_tcp_congestion(listener, "reno").or_debug("turn pacing off");
}

fn default_route(to: IpAddr, Interface { index, .. }: Interface) -> Route {
    Route { to, prefix: 0, kind: libc::RTN_UNICAST, table: libc::RT_TABLE_MAIN, interface: index, metric: 100 }
}

fn this_namespace() -> Result<OwnedFd> {
    Ok(File::open("/proc/thread-self/ns/net")?.into())
}

/// The daemon's end of a sandbox's `eth0`. All packets are IP packets.
pub struct Link {
    /// The far end's.
    namespace: OwnedFd,
    /// On the near end, and on the far end's loopback.
    taps: Vec<OwnedFd>,
}

impl Link {
    /// Gives one to the calling thread's network namespace.
    pub fn make() -> Result<Self> {
        let made = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().spawn_scoped(scope, Self::make_on_a_spare_thread)?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        made.context("the branch has no network interface")
    }

    fn make_on_a_spare_thread() -> Result<Self> {
        let (near, sandbox) = (Rtnetlink::open()?, this_namespace()?);
        crate::sys::unshare(UnshareFlags::NEWNET).context("making a network namespace")?;
        crate::namespaces::start_loopback()?;
        let (far, namespace) = (Rtnetlink::open()?, this_namespace()?);
        far.add_veth(FAR, (NEAR, sandbox.as_fd()), MAC, MTU).context("making a veth pair")?;
        far.accept_local_sources(FAR)?;
        for (netlink, end) in [(&far, FAR), (&near, NEAR)] {
            netlink.forgo_link_local_address(end).or_debug("set IPv6 up");
            netlink.bring_up_without_arp(end)?;
        }
        far.notice_carrier(FAR)?;
        near.notice_carrier(NEAR)?;
        let resets = tap(LOOPBACK, RST)?;
        move_into_link_name_space(sandbox.as_fd(), Some(LinkNameSpaceType::Network))?;
        let taps = vec![tap(NEAR.index, SYN)?, resets];

        let route = |any, own| {
            far.add_route(Route { table: libc::RT_TABLE_MAIN, ..Route::local(any, 0) })?;
            far.add_route(default_route(any, FAR))?;
            near.add_address(NEAR, own)?;
            near.add_route(default_route(any, NEAR))
        };
        far.add_address(FAR, RESOLVER.into())?;
        route(ANY_IPV4, OWN_IPV4.into()).context("adding routes")?;
        // A kernel may have no IPv6.
        route(ANY_IPV6, OWN_IPV6.into()).or_debug("add routes for IPv6");
        near.remove_route(RESOLVER_ON_LOOPBACK).context("routing lookups")?;
        Ok(Self { namespace, taps })
    }

    /// Has a copy of each SYN and each datagram that the sandbox sends.
    pub fn sent(&self) -> BorrowedFd<'_> {
        self.taps[0].as_fd()
    }

    /// Has the far end's resets for connections that it doesn't know. They reach the sandbox only by [`Link::reply`].
    pub fn lost_resets(&self) -> BorrowedFd<'_> {
        self.taps[1].as_fd()
    }

    /// Sends a packet to the far end, as if the sandbox had.
    pub fn resend(&self, packet: &[u8]) -> Result<()> {
        send(&self.taps[0], NEAR, packet)
    }

    /// Sends a packet to the sandbox.
    pub fn reply(&self, packet: &[u8]) -> Result<()> {
        send(&self.taps[1], FAR, packet)
    }

    /// Moves the calling thread to the far end for good.
    pub fn enter(&self) -> Result<()> {
        Ok(move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    /// After [`Link::enter`], makes a listener that doesn't block, and takes only SYNs that are marked [`ADMITTED`].
    pub fn listen(&self, address: SocketAddr) -> Result<TcpListener> {
        let filter = [
            step(BPF_LD | BPF_B | BPF_ABS, FLAGS),
            step(BPF_ALU | BPF_AND, SYN),
            skip(0, 2, 0),
            step(BPF_LD | BPF_H | BPF_ABS, URGENT_POINTER),
            skip(ADMITTED.into(), 0, 1),
            step(BPF_RET, u32::MAX),
            step(BPF_RET, 0),
        ];
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
        sys::attach_filter(&socket, &filter)?;
        sys::bind_to_interface(&socket, FAR.index)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        sockopt::set_ip_freebind(&socket, true)?;
        net::bind(&socket, &address)?;
        forgo_pacing(&socket);
        net::listen(&socket, i32::MAX)?;
        Ok(socket.into())
    }
}

impl Drop for Link {
    /// Closing a packet socket waits for an RCU grace period, which is longer than a fork.
    fn drop(&mut self) {
        let taps = std::mem::take(&mut self.taps);
        std::thread::Builder::new().name("close a link".into()).spawn(|| drop(taps)).or_debug("start a thread");
    }
}
