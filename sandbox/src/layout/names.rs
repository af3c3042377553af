//! The files that a sandbox has in place of the host's, so that its programs ask the daemon for every name but the loopback's.

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;

use super::Layout;

/// Of a longer hosts file, the rest is left to the daemon, which looks names up on the host.
const MAX_READ_BYTES: usize = 64 << 10;

pub fn replace_files(layout: &mut Layout) {
    let hosts = read(layout, "/etc/hosts").and_then(|text| hosts_on_loopback(&text));
    let switch = read(layout, "/etc/nsswitch.conf").and_then(|text| switch_to_dns(&text));
    let resolver = Some(crate::resolv_conf());
    for (path, text) in [("/etc/resolv.conf", resolver), ("/etc/hosts", hosts), ("/etc/nsswitch.conf", switch)] {
        if let Some(text) = text.filter(|_| layout.shows_host(path.as_ref())) {
            layout.replaced.push((path.into(), text));
        }
    }
}

/// Up to a byte more than [`MAX_READ_BYTES`]. A link to what the sandbox doesn't see gives nothing.
fn read(layout: &mut Layout, path: &str) -> Option<String> {
    layout.stamps.note_contents(path.as_ref());
    let real = Path::new(path).canonicalize().ok().filter(|real| layout.shows_host(real))?;
    let mut bytes = Vec::new();
    File::open(real).ok()?.take(MAX_READ_BYTES as u64 + 1).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// A hosts file without other machines, unless it has none. A program that got such an address from it would connect to
/// that, and no rule for the name would apply.
fn hosts_on_loopback(text: &str) -> Option<String> {
    let is_kept = |line: &&str| {
        let address = line.split_whitespace().next().and_then(|word| word.parse::<IpAddr>().ok());
        address.is_none_or(|address| address.is_loopback() || address.is_unspecified() || address.is_multicast())
    };
    let whole_lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n') || text.len() <= MAX_READ_BYTES);
    let kept = String::from_iter(whole_lines.filter(is_kept));
    (kept != text || text.len() > MAX_READ_BYTES).then_some(kept)
}

/// An `nsswitch.conf` that finds hosts in files and by DNS, unless it does just that. Other sources need the host's services.
fn switch_to_dns(text: &str) -> Option<String> {
    let is_amiss = |line: &str| {
        line.trim_start().strip_prefix("hosts:").is_some_and(|sources| !sources.split_whitespace().eq(["files", "dns"]))
    };
    let lines = text.split_inclusive('\n').map(|line| if is_amiss(line) { "hosts: files dns\n" } else { line });
    Some(String::from_iter(lines)).filter(|new| new != text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_file_keeps_only_the_loopback() {
        let own = "# Mine\n127.0.1.1 box\n::1 localhost\nff02::1 ip6-allnodes\n0.0.0.0 ads.test";
        assert_eq!(hosts_on_loopback(own), None);
        assert_eq!(hosts_on_loopback(&format!(" 192.0.2.7\tdb\n2001:db8::7 db\n{own}")).unwrap(), own);
        let long = "127.0.0.1 a.test\n".repeat(MAX_READ_BYTES);
        assert!(hosts_on_loopback(&long[..=MAX_READ_BYTES]).unwrap().ends_with("a.test\n"));
    }
}
