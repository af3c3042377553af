//! The IP packets that the daemon reads from a sandbox's link, and those that it writes there.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail};
use etherparse::{
    Icmpv4Type, Icmpv6Type, IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TcpHeader,
    TransportSlice, icmpv4, icmpv6,
};

const HOPS: u8 = 64;
/// How much of a datagram an ICMP error quotes. The kernel needs its headers.
const QUOTED_BYTES: usize = 128;

/// The ends of a connection or a datagram.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Flow {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

pub enum Packet<'a> {
    Tcp(Flow, TcpHeader),
    Udp(Flow, &'a [u8]),
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ip(bytes).ok()?;
        let (from, to): (IpAddr, IpAddr) = match packet.net? {
            NetSlice::Ipv4(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
            NetSlice::Ipv6(ip) => (ip.header().source_addr().into(), ip.header().destination_addr().into()),
            NetSlice::Arp(_) => return None,
        };
        let flow = |source, destination| Flow { from: (from, source).into(), to: (to, destination).into() };
        match packet.transport? {
            TransportSlice::Tcp(tcp) => {
                Some(Self::Tcp(flow(tcp.source_port(), tcp.destination_port()), tcp.to_header()))
            }
            TransportSlice::Udp(udp) => Some(Self::Udp(flow(udp.source_port(), udp.destination_port()), udp.payload())),
            _ => None,
        }
    }
}

impl Flow {
    pub fn reversed(self) -> Self {
        Self { from: self.to, to: self.from }
    }

    fn builder(self) -> Result<PacketBuilderStep<IpHeaders>> {
        Ok(match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), HOPS),
            (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), HOPS),
            _ => bail!("{} and {} are of different families", self.from, self.to),
        })
    }

    /// A segment without data. It gets a checksum, which the kernel leaves out on a virtual link.
    pub fn segment(self, header: TcpHeader) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.builder()?.tcp_header(header).write(&mut bytes, &[])?;
        Ok(bytes)
    }

    pub fn datagram(self, payload: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.builder()?.udp(self.from.port(), self.to.port()).write(&mut bytes, payload)?;
        Ok(bytes)
    }

    /// The answer to this flow's SYN that makes `connect` fail with `ECONNREFUSED`.
    pub fn refusal_of_syn(self, syn: &TcpHeader) -> Result<Vec<u8>> {
        let mut reset = TcpHeader::new(self.to.port(), self.from.port(), 0, 0);
        (reset.rst, reset.ack, reset.acknowledgment_number) = (true, true, syn.sequence_number.wrapping_add(1));
        self.reversed().segment(reset)
    }

    /// The like for a whole packet of UDP.
    pub fn refusal_of_datagram(self, packet: &[u8]) -> Result<Vec<u8>> {
        let (builder, quoted, mut bytes) =
            (self.reversed().builder()?, &packet[..packet.len().min(QUOTED_BYTES)], Vec::new());
        if self.to.is_ipv4() {
            builder
                .icmpv4(Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::Port))
                .write(&mut bytes, quoted)?;
        } else {
            builder
                .icmpv6(Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Port))
                .write(&mut bytes, quoted)?;
        }
        Ok(bytes)
    }
}
