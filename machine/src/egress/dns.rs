//! DNS towards the sandbox. No question is passed on: a name is looked up outside only once a connection to it is allowed.

use std::net::Ipv4Addr;

use coppice_policy::HostRule;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, Question, RCODE, ResourceRecord, TYPE};

pub const PORT: u16 = 53;
const HEADER_BYTES: usize = 12;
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
pub struct Query {
    id: u16,
    wants_recursion: bool,
    question: Question<'static>,
}

/// The header and the question alone. The sandbox writes the message, so the parser gets no more of it than is needed.
fn bare(message: &[u8]) -> Option<Vec<u8>> {
    let mut end = HEADER_BYTES;
    while let length @ 1..=63 = *message.get(end)? {
        end += 1 + length as usize;
    }
    // The name's last byte, the type and the class.
    let mut bare = message.get(..end + 5).filter(|_| message[end] == 0)?.to_vec();
    // The counts of the other sections.
    bare[6..HEADER_BYTES].fill(0);
    Some(bare)
}

/// The reply to a query that [`Query::parse`] doesn't take, as one for a rare type of record.
pub fn not_implemented(message: &[u8]) -> Option<Vec<u8>> {
    const IS_REPLY: u8 = 0x80;
    let mut reply = bare(message).filter(|query| query[2] & IS_REPLY == 0)?;
    (reply[2], reply[3]) = (reply[2] | IS_REPLY, RCODE::NotImplemented as u8);
    Some(reply)
}

impl Query {
    pub fn parse(message: &[u8]) -> Option<Self> {
        let bare = bare(message).filter(|bare| bare[4..6] == [0, 1])?;
        let mut packet = Packet::parse(&bare).ok()?;
        let is_query = !packet.has_flags(PacketFlag::RESPONSE) && packet.opcode() == OPCODE::StandardQuery;
        let question = packet.questions.pop().filter(|_| is_query)?.into_owned();
        Some(Self { id: packet.id(), wants_recursion: packet.has_flags(PacketFlag::RECURSION_DESIRED), question })
    }

    pub fn wants_address(&self) -> bool {
        self.question.qtype == QTYPE::TYPE(TYPE::A)
    }

    /// A question about a service, as apt's about `_http._tcp.NAME`, is about its host.
    pub fn subject(&self) -> Subject {
        let question = &self.question;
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
        let mut reply = Packet::new_reply(self.id);
        reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER | PacketFlag::RECURSION_AVAILABLE);
        if self.wants_recursion {
            reply.set_flags(PacketFlag::RECURSION_DESIRED);
        }
        match answer {
            Answer::Address(address) => {
                let name = self.question.qname.clone();
                reply.answers.push(ResourceRecord::new(name, CLASS::IN, TTL_SECONDS, RData::A(address.into())));
            }
            Answer::NoRecord => {}
            Answer::NoSuchName => *reply.rcode_mut() = RCODE::NameError,
        }
        reply.questions.push(self.question);
        reply.build_bytes_vec_compressed()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\0";

    #[test]
    fn a_query_that_is_not_understood_gets_an_error_or_nothing() {
        let unknown_type = [HEADER, b"\x02db\x04test\0\xff\x01\0\x01"].concat();
        assert!(Query::parse(&unknown_type).is_none());
        assert_eq!(not_implemented(&unknown_type).unwrap(), [b"id\x81\x04", &unknown_type[4..]].concat());
        let circle = [HEADER, b"\xc0\x0c\0\x01\0\x01"].concat();
        assert!(Query::parse(&circle).is_none() && not_implemented(&circle).is_none());
    }

    #[test]
    fn a_damaged_query_is_answered_or_dropped() {
        let (mut random, mut answered) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut message = [HEADER, b"\x02db\x04test\0\0\x01\0\x01"].concat();
            for _ in 0..random.u8(1..4) {
                let place = random.usize(..message.len());
                message[place] = random.u8(..) >> random.u8(..8);
            }
            message.truncate(random.usize(..100));
            if let Some(query) = Query::parse(&message).filter(|query| matches!(query.subject(), Subject::Host(_))) {
                let reply = query.reply(Answer::Address(Ipv4Addr::LOCALHOST)).unwrap();
                answered += Packet::parse(&reply).unwrap().answers.len();
            }
        }
        assert!(answered > 1000);
    }
}
