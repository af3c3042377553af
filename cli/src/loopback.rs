//! What keeps other sites and other users out of the servers that listen on loopback.

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};

/// A request's `Host`, if that names loopback. Another site can point its own name at loopback. The port may be that of a tunnel.
pub fn host(headers: &HeaderMap) -> Result<Authority, &'static str> {
    let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    host.filter(|host| ["127.0.0.1", "localhost", "[::1]"].contains(&host.host()) && !host.as_str().contains('@'))
        .ok_or("the Host header must name 127.0.0.1 or localhost")
}

/// For a key, a token or an id that nobody can guess.
pub fn random_hex(digits: usize) -> anyhow::Result<String> {
    let mut bytes = vec![0; digits / 2];
    getrandom::fill(&mut bytes)?;
    Ok(hex::encode(bytes))
}
