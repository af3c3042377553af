//! The variables that send a sandbox's programs to its egress proxy.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use coppice_policy::HostRule;
use coppice_trace::OsText;

pub const PROXY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 26775);
pub const VARIABLES: [&str; 6] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY", "no_proxy", "NO_PROXY"];

/// The variables that send programs to the proxy. A loopback name that is allowed on every port means the host's.
pub fn environment(hosts: &[HostRule]) -> impl Iterator<Item = (&'static str, String)> {
    let is_the_hosts =
        |name: &str| hosts.iter().any(|rule| rule.port().is_none() && rule.host().trim_matches(['[', ']']) == name);
    let interface = coppice_sandbox::OWN_IPV4.to_string();
    let own = ["localhost", "127.0.0.1", "::1", "0.0.0.0", ".localhost", &interface];
    let own = own.into_iter().filter(|name| !is_the_hosts(name));
    let own = own.collect::<Vec<_>>().join(",");
    let value =
        move |name: &str| if name.eq_ignore_ascii_case("no_proxy") { own.clone() } else { format!("http://{PROXY}") };
    VARIABLES.into_iter().map(move |name| (name, value(name))).chain([("NODE_USE_ENV_PROXY", "1".to_owned())])
}

pub fn points_at_proxy(env: &BTreeMap<String, OsText>) -> bool {
    env.get(VARIABLES[0]).is_some_and(|proxy| proxy.to_string() == format!("http://{PROXY}"))
}

/// What an agent gets in place of these variables. Its gateway is at 127.0.0.1, which the proxy would take for the host.
pub fn exemption_for_gateway(env: &BTreeMap<String, OsText>) -> impl Iterator<Item = (&String, String)> {
    let lists = env.iter().filter(|(name, _)| name.eq_ignore_ascii_case("no_proxy"));
    lists
        .filter(|(_, direct)| !direct.to_string().split(',').any(|host| host == "127.0.0.1"))
        .map(|(name, direct)| (name, format!("{direct},127.0.0.1").trim_start_matches(',').to_owned()))
}
