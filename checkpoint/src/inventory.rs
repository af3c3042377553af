//! Reads `inventory.txt`, the table of all that a process can set and of what a step makes of it.

use std::collections::HashMap;
use std::sync::LazyLock;

/// Those of the table's lists that the engine acts on. A list of socket options is known by its level.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum List {
    Options(i32),
    Prctl,
    ArchPrctl,
    Fcntl,
    /// Whole system calls, which the sandbox's filter lists.
    Calls,
    Mapping,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Always,
    Noted,
    Replayed,
    /// Nothing has to be done for it.
    Harmless,
    Privileged,
    Refused,
    Absent,
}

pub struct Entry {
    pub list: List,
    pub fate: Fate,
    pub name: &'static str,
    pub number: u32,
}

/// In the table's order.
pub static ENTRIES: LazyLock<Vec<Entry>> = LazyLock::new(|| {
    include_str!("inventory.txt").lines().chain(crate::arch::INVENTORY.lines()).flat_map(parse).collect()
});

fn parse(line: &'static str) -> Vec<Entry> {
    let mut words = line.split_ascii_whitespace();
    let list = match words.next() {
        Some("socket") => List::Options(libc::SOL_SOCKET),
        Some("ip") => List::Options(libc::IPPROTO_IP),
        Some("ipv6") => List::Options(libc::IPPROTO_IPV6),
        Some("tcp") => List::Options(libc::IPPROTO_TCP),
        Some("udp") => List::Options(libc::IPPROTO_UDP),
        Some("netlink") => List::Options(libc::SOL_NETLINK),
        Some("prctl") => List::Prctl,
        Some("arch_prctl") => List::ArchPrctl,
        Some("fcntl") => List::Fcntl,
        Some("mapping") => List::Mapping,
        _ => return Vec::new(),
    };
    let fate = match words.next() {
        Some("always") => Fate::Always,
        Some("noted") => Fate::Noted,
        Some("replayed") => Fate::Replayed,
        Some("covered" | "stateless" | "transient") => Fate::Harmless,
        Some("privileged") => Fate::Privileged,
        Some("refused") => Fate::Refused,
        Some("absent") => Fate::Absent,
        _ => panic!("the inventory has no such fate: {line}"),
    };
    let entry = |word: &'static str| {
        let (name, number) = word.split_once('=').unwrap_or((word, "0"));
        let number = number.strip_prefix("0x").map_or_else(|| number.parse(), |hex| u32::from_str_radix(hex, 16));
        Entry { list, fate, name, number: number.expect("the inventory has only numbers after a name") }
    };
    words.map(entry).collect()
}

pub fn fate_of(list: List, number: u32) -> Fate {
    static FATES: LazyLock<HashMap<(List, u32), Fate>> =
        LazyLock::new(|| ENTRIES.iter().map(|entry| ((entry.list, entry.number), entry.fate)).collect());
    match FATES.get(&(list, number)) {
        Some(fate) => *fate,
        // Only a socket that is refused as a whole takes options of another level.
        None if ENTRIES.iter().all(|entry| entry.list != list) => Fate::Harmless,
        None => Fate::Absent,
    }
}

pub fn is_mapping_flag_captured(flag: &str) -> bool {
    static CAPTURED: LazyLock<Vec<&str>> = LazyLock::new(|| {
        let captured = ENTRIES.iter().filter(|entry| entry.list == List::Mapping && entry.fate != Fate::Refused);
        captured.map(|entry| entry.name).collect()
    });
    CAPTURED.contains(&flag)
}

/// The arguments with which a call needn't be noted. With any other, a sandbox must tell its [`crate::Freezer`] of it.
pub struct Unnoted {
    /// By level.
    pub socket_options: Vec<(u32, Vec<u32>)>,
    pub prctl: Vec<u32>,
    pub arch_prctl: Vec<u32>,
    pub fcntl: Vec<u32>,
}

pub fn unnoted() -> Unnoted {
    let numbers = |list, fates: &[Fate]| {
        let chosen = ENTRIES.iter().filter(|entry| entry.list == list && fates.contains(&entry.fate));
        chosen.map(|entry| entry.number).collect()
    };
    let quiet = |list| numbers(list, &[Fate::Always, Fate::Harmless]);
    // The other harmless options are seldom set, and each would lengthen the filter.
    let options = |level: i32| {
        let mut names: Vec<_> = numbers(List::Options(level), &[Fate::Always]);
        names.extend((level == libc::IPPROTO_TCP).then_some(libc::TCP_QUICKACK as u32));
        (level as u32, names)
    };
    Unnoted {
        socket_options: [libc::SOL_SOCKET, libc::IPPROTO_TCP, libc::IPPROTO_IP, libc::IPPROTO_IPV6].map(options).into(),
        prctl: quiet(List::Prctl),
        arch_prctl: quiet(List::ArchPrctl),
        fcntl: quiet(List::Fcntl),
    }
}
