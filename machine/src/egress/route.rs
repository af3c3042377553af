//! The way to an allowed host: straight there, or through the proxy that the daemon was started with.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::ensure;
use coppice_policy::HostRule;
use hyper_util::client::proxy::matcher::Matcher;

use super::request::{Form, Request, TUNNEL_IS_OPEN};

/// For each of a name's addresses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For the host's own proxy, which must reach the server first.
const TUNNEL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: usize = 64 << 10;
static HOSTS_PROXIES: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);

pub struct Failure {
    pub is_forbidden: bool,
    pub reason: String,
}

/// What each side is sent before their bytes are relayed.
pub struct Opening {
    pub for_client: &'static [u8],
    pub for_server: Vec<u8>,
}

fn resolve(host: &str, port: u16) -> std::io::Result<Vec<SocketAddr>> {
    Ok((host.trim_matches(['[', ']']), port).to_socket_addrs()?.collect())
}

/// Asks the host's own proxy for a tunnel, on behalf of a client that knows of none.
fn open_tunnel(mut proxy: &TcpStream, request: &[u8]) -> anyhow::Result<()> {
    proxy.write_all(request)?;
    proxy.set_read_timeout(Some(TUNNEL_TIMEOUT))?;
    // Byte by byte, since the server's greeting may follow at once.
    let (mut head, mut byte) = (Vec::new(), [0]);
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        ensure!(head.len() < MAX_HEAD_BYTES && proxy.read(&mut byte)? == 1, "its answer is cut, or too long");
        head.extend(byte);
    }
    let head = String::from_utf8_lossy(&head);
    let status = head.lines().next().and_then(|line| line.split_once(' ')).map_or("", |(_, status)| status);
    ensure!(status.starts_with('2'), "it answers {status:?}");
    Ok(proxy.set_read_timeout(None)?)
}

/// Also gives the address that it has connected to.
pub fn connect(
    Request { target, form, rest, .. }: &Request,
    hosts: &[HostRule],
) -> Result<(TcpStream, SocketAddr, Opening), Failure> {
    // Once, so that the address that is checked is the one that is used.
    let mut addresses = resolve(&target.host(), target.port().unwrap_or_default());
    if let Ok(all) = &mut addresses
        && let Some(first) = all.first().copied()
    {
        all.retain(|address| HostRule::may_lead_to(hosts, *address));
        if all.is_empty() {
            return Err(Failure {
                is_forbidden: true,
                reason: format!("{target} leads to {first}, a local address that is not allowed"),
            });
        }
    }
    let is_http = matches!(form, Form::Plain { .. }) || matches!(form, Form::Direct) && target.port() == Some(80);
    let scheme = if is_http { "http" } else { "https" };
    let is_loopback = addresses.as_ref().is_ok_and(|all| all.iter().any(|address| address.ip().is_loopback()));
    let proxy = format!("{scheme}://{target}")
        .parse()
        .ok()
        .and_then(|uri| HOSTS_PROXIES.intercept(&uri))
        .filter(|_| !is_loopback);
    let unreachable = |cause: &dyn std::fmt::Display| Failure {
        is_forbidden: false,
        reason: format!("cannot reach {target}: {cause}"),
    };
    let (mut root, mut login) = (String::new(), String::new());
    if let Some(proxy) = &proxy {
        if proxy.uri().scheme_str() != Some("http") {
            return Err(unreachable(&"the host's own proxy is not an http:// one"));
        }
        addresses = resolve(proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(80));
        root = format!("http://{target}");
        login.extend(
            proxy.basic_auth().and_then(|value| Some(format!("Proxy-Authorization: {}\r\n", value.to_str().ok()?))),
        );
    }
    let tunnel = proxy.map(|_| format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{login}\r\n").into_bytes());
    let (for_client, head) = match form {
        Form::Tunnel if tunnel.is_some() => (&[][..], tunnel.clone().unwrap_or_default()),
        Form::Tunnel => (TUNNEL_IS_OPEN, Vec::new()),
        Form::Plain { method, path, version, headers } => {
            (&[][..], [format!("{method} {root}{path} HTTP/1.{version}\r\n{login}").as_bytes(), headers].concat())
        }
        Form::Direct => Default::default(),
    };
    let mut outcome = Err(std::io::Error::other("it has no address"));
    for address in addresses.map_err(|error| unreachable(&error))? {
        outcome = outcome.or_else(|_| Ok((TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?, address)));
    }
    let (server, address) = outcome.map_err(|error| unreachable(&error))?;
    if let (Form::Direct, Some(request)) = (form, tunnel) {
        open_tunnel(&server, &request)
            .map_err(|error| unreachable(&format!("the host's own proxy opens no tunnel: {error}")))?;
    }
    Ok((server, address, Opening { for_client, for_server: [&head[..], rest].concat() }))
}
