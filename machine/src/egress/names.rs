//! The addresses that stand for allowed names in a sandbox.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use coppice_policy::HostRule;
use coppice_trace::Id;

/// 240.0.0.0/5, which is reserved, and so no real host's.
const FIRST: u32 = 240 << 24;
const COUNT: u32 = 1 << 27;
/// Each step has them all.
pub const MAX_NAMES: usize = 16_384;

/// The names that a sandbox has been given addresses for. None is ever taken back, since a program may keep it.
#[derive(Default)]
pub struct Names {
    by_address: BTreeMap<Ipv4Addr, String>,
    by_name: HashMap<String, Ipv4Addr>,
}

/// The addresses that a name may get, best first. They follow from the name, so that branches agree without asking each other.
fn candidates(name: &str) -> impl Iterator<Item = Ipv4Addr> + use<> {
    let hash = Id::of(name.as_bytes()).prefix() as u32;
    let all = (0..COUNT).map(move |tries| Ipv4Addr::from_bits(FIRST + hash.wrapping_add(tries) % COUNT));
    // Some programs take these for a network's own address, or its broadcast.
    all.filter(|address| !matches!(address.octets()[3], 0 | 255))
}

pub fn stands_for_a_name(address: IpAddr) -> bool {
    matches!(address, IpAddr::V4(address) if (FIRST..FIRST + COUNT).contains(&address.to_bits()))
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub fn address_of(&self, name: &str) -> Option<Ipv4Addr> {
        self.by_name.get(name).copied()
    }

    /// A name that one of the rules spells out needn't have been looked up here: a file may have kept its address.
    pub fn name_at(&self, address: IpAddr, rules: &[HostRule]) -> Option<String> {
        let IpAddr::V4(address) = address else { return None };
        let spelled_out = || {
            let mut names = rules.iter().filter_map(HostRule::name);
            names.find(|name| candidates(name).next() == Some(address)).map(str::to_owned)
        };
        self.by_address.get(&address).cloned().or_else(spelled_out)
    }

    /// Gives a new name its address, unless there are too many.
    pub fn add(&mut self, name: &str) -> Option<Ipv4Addr> {
        let free = candidates(name).find(|address| !self.by_address.contains_key(address));
        free.filter(|_| self.by_name.len() < MAX_NAMES).inspect(|address| self.insert(*address, name))
    }

    fn insert(&mut self, address: Ipv4Addr, name: &str) {
        self.by_address.insert(address, name.to_owned());
        self.by_name.insert(name.to_owned(), address);
    }

    /// As the lines of a hosts file.
    pub fn to_text(&self) -> String {
        self.by_address.iter().map(|(address, name)| format!("{address} {name}\n")).collect()
    }

    /// The text may be another store's. It grants nothing, since each connection is checked against the policy.
    pub fn from_text(text: &[u8]) -> Result<Self> {
        let mut names = Self::default();
        for line in str::from_utf8(text)?.lines() {
            let (address, name) = line.split_once(' ').context("a line has no name")?;
            let address: Ipv4Addr = address.parse()?;
            ensure!(stands_for_a_name(address.into()), "{address} can't stand for a name");
            ensure!(HostRule::named(name)?.name() == Some(name), "{name:?} is no name");
            ensure!(names.by_address.len() < MAX_NAMES, "there are more than {MAX_NAMES}");
            names.insert(address, name);
        }
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_with_one_hash_keep_addresses_of_their_own() {
        let mut seen = HashMap::new();
        let mut all = (0..).map(|number| format!("{number}.example.org"));
        let (first, second) =
            all.find_map(|name| Some((seen.insert(candidates(&name).next(), name.clone())?, name))).unwrap();
        let mut names = Names::default();
        let addresses = [&first, &second].map(|name| names.add(name).unwrap());
        let restored = Names::from_text(names.to_text().as_bytes()).unwrap();
        let rules = [second.parse().unwrap()];
        assert_eq!(addresses.map(|address| restored.name_at(address.into(), &rules)), [Some(first), Some(second)]);
    }

    #[test]
    fn a_stored_table_has_only_names_at_reserved_addresses() {
        for wrong in ["192.0.2.7 a.test", "240.0.0.1 127.0.0.1", "240.0.0.1 *", "240.0.0.1"] {
            assert!(Names::from_text(wrong.as_bytes()).is_err(), "{wrong}");
        }
    }
}
