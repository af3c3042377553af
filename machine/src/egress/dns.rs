//! DNS towards the sandbox. No question is passed on: a name is looked up outside only once a connection to it is allowed.

use std::net::Ipv4Addr;

use coppice_policy::HostRule;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

pub const PORT: u16 = 53;
const TTL_SECONDS: u32 = 300;

pub enum Answer {
    Address(Ipv4Addr),
    /// The name exists, and has no such record.
    NoRecord,
    NoSuchName,
}

/// What a query is about.
pub enum Subject {
    /// Without a port.
    Host(HostRule),
    Loopback,
    /// A reverse lookup, or what is no host's name.
    Nothing,
}

/// A query with one question.
pub struct Query<'a>(Packet<'a>);

impl<'a> Query<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let packet = Packet::parse(message).ok()?;
        let is_query = !packet.has_flags(PacketFlag::RESPONSE) && packet.opcode() == OPCODE::StandardQuery;
        (is_query && packet.questions.len() == 1).then_some(Self(packet))
    }

    pub fn wants_address(&self) -> bool {
        self.0.questions[0].qtype == QTYPE::TYPE(TYPE::A)
    }

    /// A question about a service, as apt's about `_http._tcp.NAME`, is about its host.
    pub fn subject(&self) -> Subject {
        let question = &self.0.questions[0];
        let is_for_service = question.qtype == QTYPE::TYPE(TYPE::SRV);
        let labels = question.qname.as_bytes().skip_while(|label| is_for_service && label.starts_with(b"_"));
        let name = Vec::from_iter(labels.map(String::from_utf8_lossy)).join(".").to_ascii_lowercase();
        match HostRule::named(&name) {
            _ if name == "localhost" || name.ends_with(".localhost") => Subject::Loopback,
            _ if [".in-addr.arpa", ".ip6.arpa", ".invalid"].iter().any(|zone| name.ends_with(zone)) => Subject::Nothing,
            Ok(host) if host.name() == Some(&name) => Subject::Host(host),
            _ => Subject::Nothing,
        }
    }

    pub fn reply(self, answer: Answer) -> simple_dns::Result<Vec<u8>> {
        let mut reply = Packet::new_reply(self.0.id());
        reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_AVAILABLE);
        if self.0.has_flags(PacketFlag::RECURSION_DESIRED) {
            reply.set_flags(PacketFlag::RECURSION_DESIRED);
        }
        match answer {
            Answer::Address(address) => {
                let name = self.0.questions[0].qname.clone();
                reply.answers.push(ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, RData::A(address.into())));
            }
            Answer::NoRecord => {}
            Answer::NoSuchName => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.questions = self.0.questions;
        reply.build_bytes_vec_compressed()
    }
}
