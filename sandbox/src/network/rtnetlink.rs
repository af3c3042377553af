//! The few requests of rtnetlink(7) that set up a sandbox's network.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use libc::{IFLA_ADDRESS, IFLA_AF_SPEC, IFLA_IFNAME, IFLA_MTU, IFLA_NUM_RX_QUEUES, IFLA_NUM_TX_QUEUES};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// Its index in every namespace.
pub const LOOPBACK: u32 = 1;
const HEADER_BYTES: usize = 16;
const CREATE: i32 = libc::NLM_F_CREATE | libc::NLM_F_EXCL;

#[derive(Clone, Copy)]
pub struct Interface {
    pub name: &'static str,
    pub index: u32,
}

#[derive(Clone, Copy)]
pub struct Route {
    pub to: IpAddr,
    pub prefix: u8,
    pub kind: u8,
    pub table: u8,
    pub interface: u32,
    /// The lowest wins.
    pub metric: u32,
}

impl Route {
    /// Makes these addresses the namespace's own.
    pub const fn local(to: IpAddr, prefix: u8) -> Self {
        Self { to, prefix, kind: libc::RTN_LOCAL, table: libc::RT_TABLE_LOCAL, interface: LOOPBACK, metric: 1 }
    }

    fn message(&self) -> Vec<u8> {
        let (family, to) = family_and_bytes(self.to);
        let scope = if self.kind == libc::RTN_LOCAL { libc::RT_SCOPE_HOST } else { libc::RT_SCOPE_LINK };
        [
            vec![family, self.prefix, 0, 0, self.table, libc::RTPROT_BOOT, scope, self.kind, 0, 0, 0, 0],
            attribute(libc::RTA_DST, &to),
            number(libc::RTA_OIF, self.interface),
            number(libc::RTA_PRIORITY, self.metric),
        ]
        .concat()
    }
}

fn family_and_bytes(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, address.octets().into()),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets().into()),
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn number(kind: u16, value: u32) -> Vec<u8> {
    attribute(kind, &value.to_ne_bytes())
}

/// An `ifinfomsg` that turns these flags on.
fn interface_header(index: u32, flags: i32) -> Vec<u8> {
    [0, index, flags as u32, flags as u32].map(u32::to_ne_bytes).concat()
}

/// It stays with the namespace in which it was opened.
pub struct Rtnetlink(OwnedFd);

impl Rtnetlink {
    pub fn open() -> Result<Self> {
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None).map(Self)
    }

    fn request(&self, kind: u16, flags: i32, body: &[u8]) -> Result<()> {
        let (length, flags) =
            ((HEADER_BYTES + body.len()) as u32, (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16);
        let message = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        net::send(&self.0, &message, SendFlags::empty())?;
        loop {
            let mut reply = [0; HEADER_BYTES + 4];
            rustix::io::retry_on_intr(|| net::recv(&self.0, &mut reply, RecvFlags::empty()))?;
            if reply[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes() {
                let error: i32 = bytemuck::pod_read_unaligned(&reply[HEADER_BYTES..]);
                return if error == 0 { Ok(()) } else { Err(Errno::from_raw_os_error(-error)) };
            }
        }
    }

    pub fn add_route(&self, route: Route) -> Result<()> {
        self.request(libc::RTM_NEWROUTE, CREATE, &route.message())
    }

    pub fn remove_route(&self, route: Route) -> Result<()> {
        self.request(libc::RTM_DELROUTE, 0, &route.message())
    }

    /// One address, with no network around it.
    pub fn add_address(&self, interface: Interface, address: IpAddr) -> Result<()> {
        let (family, bytes) = family_and_bytes(address);
        let header = [family, 8 * bytes.len() as u8, libc::IFA_F_NODAD as u8, libc::RT_SCOPE_UNIVERSE];
        let body = [&header[..], &interface.index.to_ne_bytes(), &attribute(libc::IFA_LOCAL, &bytes)].concat();
        self.request(libc::RTM_NEWADDR, CREATE, &body)
    }

    /// Both ends have the same hardware address.
    pub fn add_veth(
        &self,
        own: Interface,
        (peer, namespace): (Interface, BorrowedFd),
        mac: [u8; 6],
        mtu: u32,
    ) -> Result<()> {
        const VETH_INFO_PEER: u16 = 1;
        let end = |Interface { name, index }, more| {
            let name = attribute(IFLA_IFNAME, format!("{name}\0").as_bytes());
            let queues = [IFLA_NUM_TX_QUEUES, IFLA_NUM_RX_QUEUES].map(|kind| number(kind, 1)).concat();
            [interface_header(index, 0), name, attribute(IFLA_ADDRESS, &mac), number(IFLA_MTU, mtu), queues, more]
                .concat()
        };
        let peer = attribute(VETH_INFO_PEER, &end(peer, number(libc::IFLA_NET_NS_FD, namespace.as_raw_fd() as u32)));
        let kind = [attribute(libc::IFLA_INFO_KIND, b"veth"), attribute(libc::IFLA_INFO_DATA, &peer)].concat();
        self.request(libc::RTM_NEWLINK, CREATE, &end(own, attribute(libc::IFLA_LINKINFO, &kind)))
    }

    fn configure(&self, interface: Interface, family: i32, settings: &[u8]) -> Result<()> {
        let settings = attribute(IFLA_AF_SPEC, &attribute(family as u16, settings));
        self.request(libc::RTM_SETLINK, 0, &[interface_header(interface.index, 0), settings].concat())
    }

    /// Has an interface take IPv4 packets from addresses that are the namespace's own too.
    pub fn accept_local_sources(&self, interface: Interface) -> Result<()> {
        const IFLA_INET_CONF: u16 = 1;
        const RP_FILTER: u16 = 8;
        const ACCEPT_LOCAL: u16 = 23;
        // The greater of this and the value for all interfaces counts, and a namespace inherits that from the host.
        const LOOSE: u32 = 2;
        let settings = [number(RP_FILTER, LOOSE), number(ACCEPT_LOCAL, 1)].concat();
        self.configure(interface, libc::AF_INET, &attribute(IFLA_INET_CONF, &settings))
    }

    /// Keeps the kernel from adding a link-local address, which it would do some time later.
    pub fn forgo_link_local_address(&self, interface: Interface) -> Result<()> {
        const IFLA_INET6_ADDR_GEN_MODE: u16 = 8;
        const NONE: u8 = 1;
        self.configure(interface, libc::AF_INET6, &attribute(IFLA_INET6_ADDR_GEN_MODE, &[NONE]))
    }

    /// Without ARP, it sends every frame to its own hardware address.
    pub fn bring_up_without_arp(&self, interface: Interface) -> Result<()> {
        self.request(libc::RTM_SETLINK, 0, &interface_header(interface.index, libc::IFF_UP | libc::IFF_NOARP))
    }

    /// The kernel acts on a new carrier some time later, or when it is asked about the interface.
    pub fn notice_carrier(&self, interface: Interface) -> Result<()> {
        self.request(libc::RTM_GETLINK, 0, &interface_header(interface.index, 0))
    }
}
