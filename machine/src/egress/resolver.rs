//! A sandbox's name server: it gives each allowed name an address, and records the refusal of any other.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;

use anyhow::Result;
use coppice_policy::HostRule;
use coppice_trace::Decision;
use parking_lot::Mutex;

use super::dns::{self, Answer, Query, Subject};
use super::names::{self, MAX_NAMES, Names};
use super::packet::Packet;
use super::request::Request;
use super::traffic::Traffic;

/// In one step. Further ones are refused without a record.
const MAX_REFUSED_NAMES: usize = 1000;
/// How many lookups are read from a raw socket in one go, so that a flood of them holds up no step.
const MAX_STRAYS: usize = 1000;

/// One for each machine.
#[derive(Default)]
pub struct Resolver {
    names: Mutex<Names>,
    /// Since the last capture. A lookup is several queries, and one record does for them all.
    refused: Mutex<BTreeSet<String>>,
    /// Held from the reading of a stray lookup until its record, so that no capture comes in between.
    reading: Mutex<()>,
}

impl Resolver {
    pub fn restore(&self, text: &[u8]) -> Result<()> {
        Names::from_text(text).map(|names| *self.names.lock() = names)
    }

    /// The names, if there are any. None is added during a capture, which would have a process that knows its address and
    /// a table that doesn't.
    pub fn names(&self) -> Option<String> {
        Some(self.names.lock()).filter(|names| !names.is_empty()).map(|names| names.to_text())
    }

    /// From now on, a name that was refused is recorded again.
    pub fn forget_refusals(&self) {
        self.refused.lock().clear();
    }

    /// The name that an address stands for, if it does.
    pub fn name_at(&self, address: IpAddr, rules: &[HostRule]) -> Option<String> {
        names::stands_for_a_name(address).then(|| self.names.lock().name_at(address, rules)).flatten()
    }

    /// `None` if the query must wait for the end of a capture.
    pub fn answer(&self, traffic: &Traffic, query: &Query) -> Option<Answer> {
        let host = match query.subject() {
            Subject::Host(host) => host,
            Subject::Loopback if query.wants_address() => return Some(Answer::Address(Ipv4Addr::LOCALHOST)),
            Subject::Loopback => return Some(Answer::NoRecord),
            Subject::Nothing => return Some(Answer::NoSuchName),
        };
        let refusal = match traffic.refusal_of(&host) {
            Some(refusal) => refusal,
            None if !query.wants_address() => return Some(Answer::NoRecord),
            None => {
                let (name, mut names) = (host.host(), self.names.lock());
                let known = names.address_of(&name);
                if known.is_none() && traffic.is_being_captured.is_set() {
                    return None;
                }
                match known.or_else(|| names.add(&name)) {
                    Some(address) => return Some(Answer::Address(address)),
                    None => Decision::refusal("policy", format!("the branch has looked up {MAX_NAMES} names already")),
                }
            }
        };
        self.record_once(traffic, host, &refusal);
        Some(Answer::NoSuchName)
    }

    /// Records the lookups that a sandbox without a link has tried. They have failed by themselves.
    pub fn record_strays(&self, traffic: &Traffic, socket: &OwnedFd) {
        let (_reading, mut packet) = (self.reading.lock(), [0; 1500]);
        for _ in 0..MAX_STRAYS {
            let Ok(length) = rustix::io::read(socket, &mut packet) else { break };
            if let Some(Packet::Udp(flow, message)) = Packet::parse(&packet[..length])
                && flow.to.port() == dns::PORT
                && let Some(Subject::Host(host)) = Query::parse(message).map(|query| query.subject())
                && let Some(refusal) = traffic.refusal_of(&host).or_else(|| traffic.lack_of_link())
            {
                self.record_once(traffic, host, &refusal);
            }
        }
    }

    /// A program with search domains of its own tries a refused name again with each of those. A name of one label is the
    /// start of too many others to stand for them.
    fn record_once(&self, traffic: &Traffic, host: HostRule, refusal: &Decision) {
        let (name, mut refused) = (host.host(), self.refused.lock());
        let is_retry = name.match_indices('.').skip(1).any(|(end, _)| refused.contains(&name[..end]));
        if !is_retry && refused.len() < MAX_REFUSED_NAMES && refused.insert(name) {
            traffic.record_refusal(&Request::direct(&host), refusal);
        }
    }
}
