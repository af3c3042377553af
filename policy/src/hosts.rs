//! The hosts that a branch may reach.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use url::Host;

/// Metadata services of clouds that aren't link-local.
const METADATA: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)), IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254))];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Pattern {
    Any,
    /// With its first dot.
    Under(String),
    Exactly(Host),
}

/// `HOST[:PORT]`, where the host is a name, an address, `*.NAME` or `*`. Without a port, any is allowed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct HostRule {
    pattern: Pattern,
    port: Option<u16>,
}

/// One spelling for each host: in lower case and ASCII, and an address however it was written.
fn parse_host(text: &str) -> Result<Host> {
    // Curly quotes and long dashes would pass for part of an international name.
    if let Some(mark) = text.chars().find(|c| matches!(c, '«' | '»' | '\u{2010}'..='\u{2027}')) {
        anyhow::bail!("it has {mark:?}, which no name has");
    }
    Ok(match Host::parse(text.strip_suffix('.').unwrap_or(text))? {
        Host::Ipv6(address) => address.to_ipv4_mapped().map_or(Host::Ipv6(address), Host::Ipv4),
        Host::Domain(name) => {
            ensure!(
                name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
                "it has a character that no name has"
            );
            Host::Domain(name)
        }
        address => address,
    })
}

impl FromStr for HostRule {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |text: &str| {
            ensure!(!text.contains('/'), "it has a scheme or a path");
            let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
                _ if text.parse::<Ipv6Addr>().is_ok() => (&*format!("[{text}]"), None),
                Some((host, port)) => {
                    (host, Some(port.parse().ok().filter(|port| *port > 0).context("its port is not from 1 to 65535")?))
                }
                None => (text, None),
            };
            let pattern = match host.strip_prefix("*.").map(parse_host).transpose()? {
                _ if host == "*" => Pattern::Any,
                Some(Host::Domain(name)) => Pattern::Under(format!(".{name}")),
                _ => Pattern::Exactly(parse_host(host)?),
            };
            Ok(Self { pattern, port })
        };
        parse(text.trim()).map_err(|cause| anyhow::anyhow!("{text:?} is no HOST[:PORT], such as pypi.org:443: {cause}"))
    }
}

impl TryFrom<String> for HostRule {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<HostRule> for String {
    fn from(rule: HostRule) -> Self {
        rule.to_string()
    }
}

impl fmt::Display for HostRule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.host(), self.port.map(|port| format!(":{port}")).unwrap_or_default())
    }
}

#[doc(hidden)]
impl HostRule {
    /// The rule for just one destination.
    pub fn only(host: &str, port: u16) -> Result<Self> {
        Ok(Self { pattern: Pattern::Exactly(parse_host(host)?), port: Some(port) })
    }

    /// The rule for every port of one host.
    pub fn named(host: &str) -> Result<Self> {
        Ok(Self { pattern: Pattern::Exactly(parse_host(host)?), port: None })
    }

    /// Its host, if that is one name.
    pub fn name(&self) -> Option<&str> {
        if let Pattern::Exactly(Host::Domain(name)) = &self.pattern { Some(name) } else { None }
    }

    /// Its host, if that is one address.
    pub fn address(&self) -> Option<IpAddr> {
        self.addresses().first().copied().filter(|_| self.name().is_none())
    }

    pub fn host(&self) -> String {
        match &self.pattern {
            Pattern::Any => "*".to_owned(),
            Pattern::Under(suffix) => format!("*{suffix}"),
            Pattern::Exactly(host) => host.to_string(),
        }
    }

    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// The addresses that it names outright.
    fn addresses(&self) -> Vec<IpAddr> {
        match &self.pattern {
            Pattern::Exactly(Host::Ipv4(address)) => vec![(*address).into()],
            Pattern::Exactly(Host::Ipv6(address)) => vec![(*address).into()],
            Pattern::Exactly(Host::Domain(name)) if name == "localhost" => {
                vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
            }
            _ => Vec::new(),
        }
    }

    pub fn loopback_addresses(&self) -> impl Iterator<Item = IpAddr> + use<> {
        self.addresses().into_iter().filter(IpAddr::is_loopback)
    }

    /// Whether it allows all that `other` does. No pattern stands for a local address.
    pub fn covers(&self, other: &Self) -> bool {
        let is_named = |address: &IpAddr| self.addresses().contains(address);
        let has_host = match (&self.pattern, &other.pattern) {
            (Pattern::Any, _) => !other.addresses().into_iter().any(is_local),
            (Pattern::Under(suffix), Pattern::Under(name) | Pattern::Exactly(Host::Domain(name))) => {
                name.ends_with(suffix)
            }
            (ours, theirs) => ours == theirs || !other.addresses().is_empty() && other.addresses().iter().all(is_named),
        };
        has_host && self.port.is_none_or(|port| other.port == Some(port))
    }

    /// Whether it allows a connection to `target`, or for one without a port the lookup of its name.
    pub fn admits(&self, target: &Self) -> bool {
        self.covers(&Self { port: target.port.or(self.port), ..target.clone() })
    }

    /// What both allow.
    pub(crate) fn shared_with(&self, other: &Self) -> Option<Self> {
        let candidates = [self, other].map(|rule| Self { port: self.port.or(other.port), ..rule.clone() });
        candidates.into_iter().find(|rule| self.covers(rule) && other.covers(rule))
    }

    /// Whether an allowed name may lead to this address.
    pub fn may_lead_to(rules: &[Self], address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        !is_local(ip)
            || rules
                .iter()
                .any(|rule| rule.addresses().contains(&ip) && rule.port.is_none_or(|port| port == address.port()))
    }
}

/// Whether it belongs to the host itself, or to the machinery around it.
fn is_local(address: IpAddr) -> bool {
    METADATA.contains(&address)
        || address.is_multicast()
        || match address {
            IpAddr::V4(address) => {
                address.is_loopback() || address.is_link_local() || address.is_broadcast() || address.octets()[0] == 0
            }
            IpAddr::V6(address) => {
                // NAT64 and the older ways to spell an IPv4 address. `::` and `::1` are among those.
                let is_translated =
                    address.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] || address.to_ipv4().is_some();
                address.is_unicast_link_local()
                    || is_translated && is_local(Ipv4Addr::from_bits(address.to_bits() as u32).into())
            }
        }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rule(text: &str) -> HostRule {
        text.parse().unwrap()
    }

    #[test]
    fn each_host_has_one_spelling() {
        for (written, kept) in [
            (" Example.ORG.:443\r", "example.org:443"),
            ("bücher.example", "xn--bcher-kva.example"),
            ("0x7f.1", "127.0.0.1"),
            ("[::ffff:127.0.0.1]:80", "127.0.0.1:80"),
            ("::1", "[::1]"),
        ] {
            assert_eq!(rule(written).to_string(), kept);
        }
        for wrong in ["https://example.org", "example.org:0", "“example.org”", "a*.example.org", ""] {
            assert!(wrong.parse::<HostRule>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_pattern_covers_whole_labels_and_no_local_address() {
        assert!(rule("*.example.org").covers(&rule("a.b.example.org:443")));
        assert!(rule("localhost").covers(&rule("127.0.0.1:80")));
        for (wide, narrow) in [
            ("*.example.org", "badexample.org"),
            ("*.example.org", "example.org"),
            ("example.org:443", "example.org"),
            ("*", "localhost"),
            ("*", "[fe80::1]"),
            ("*", "[64:ff9b::7f00:1]"),
        ] {
            assert!(!rule(wide).covers(&rule(narrow)), "{wide} covers {narrow}");
        }
    }

    #[test]
    fn a_name_leads_to_a_local_address_only_if_a_rule_names_that() {
        let leads = |rules: &str, address: &str| HostRule::may_lead_to(&[rule(rules)], address.parse().unwrap());
        assert!(leads("*", "192.0.2.1:80") && leads("localhost:80", "[::ffff:127.0.0.1]:80"));
        assert!(!leads("*", "127.0.0.1:80") && !leads("localhost:80", "127.0.0.1:81"));
    }
}
