//! HTTP towards the sandbox: the head that says where a connection is to go, and the answers of the proxy's own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coppice_policy::HostRule;
use coppice_trace::Decision;
use coppice_trace::effect::{Destination, Verdict};
use hyper::{StatusCode, Uri};

const MAX_HEAD_BYTES: u64 = 64 << 10;
const MAX_HEADERS: usize = 200;
const MAX_RECORDED_CHARS: usize = 8 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(30);
pub const TUNNEL_IS_OPEN: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

pub struct Request {
    pub target: HostRule,
    pub form: Form,
    /// What came after the head.
    pub rest: Vec<u8>,
    /// How many bytes after the head belong to it.
    pub most: u64,
}

pub enum Form {
    /// The client knows of no proxy.
    Direct,
    Tunnel,
    /// The headers are those to send on, with the line that ends them.
    Plain {
        method: String,
        path: String,
        version: u8,
        headers: Vec<u8>,
    },
}

impl Request {
    pub fn direct(rule: &HostRule) -> Self {
        Self { target: rule.clone(), form: Form::Direct, rest: Vec::new(), most: u64::MAX }
    }

    pub fn read(client: &TcpStream) -> Result<Self> {
        client.set_read_timeout(Some(READ_TIMEOUT))?;
        let (mut reader, mut head) = (BufReader::new(client.take(MAX_HEAD_BYTES)), Vec::new());
        // Garbage fails at its first line, and the rest needn't be parsed again for each.
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            let is_first = head.is_empty();
            ensure!(reader.read_until(b'\n', &mut head)? > 0, "the head is cut, or over {} KiB", MAX_HEAD_BYTES >> 10);
            if is_first {
                httparse::Request::new(&mut []).parse(&head).context("this is an HTTP proxy")?;
            }
        }
        client.set_read_timeout(None)?;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(&head)?;
        let (method, uri) = (parsed.method.unwrap_or_default(), parsed.path.unwrap_or_default().parse::<Uri>()?);
        let is_tunnel = method == "CONNECT";
        let port =
            uri.port_u16().or((!is_tunnel).then_some(80)).filter(|_| is_tunnel || uri.scheme_str() == Some("http"));
        let (host, port) = uri.host().zip(port).context("a proxy takes CONNECT HOST:PORT, or a whole http:// URL")?;
        let (target, mut rest) = (HostRule::only(host, port)?, reader.buffer().to_vec());
        if is_tunnel {
            return Ok(Self { target, form: Form::Tunnel, rest, most: u64::MAX });
        }

        // One request for each connection, since the next might be for another host.
        let value = |name| {
            parsed
                .headers
                .iter()
                .find(|header| header.name.eq_ignore_ascii_case(name))
                .map(|header| String::from_utf8_lossy(header.value))
        };
        let is_upgrade = value("upgrade").is_some_and(|to| to.eq_ignore_ascii_case("websocket"));
        let length =
            value("content-length").map_or(Ok(0), |length| length.trim().parse()).context("its length is no number")?;
        let most = if is_upgrade || value("transfer-encoding").is_some() { u64::MAX } else { length };
        rest.truncate(most as usize);
        let authority = if uri.port().is_some() { target.to_string() } else { target.host() };
        let mut headers =
            format!("Host: {authority}\r\nConnection: {}\r\n", if is_upgrade { "upgrade, close" } else { "close" })
                .into_bytes();
        for header in parsed.headers.iter() {
            let name = header.name.to_ascii_lowercase();
            if !["host", "connection", "keep-alive"].contains(&&*name)
                && !name.starts_with("proxy-")
                && (is_upgrade || name != "upgrade")
            {
                headers.extend([header.name.as_bytes(), b": ", header.value, b"\r\n"].concat());
            }
        }
        headers.extend(b"\r\n");
        let path = uri.path().to_owned() + &uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        Ok(Self {
            target,
            form: Form::Plain { method: method.to_owned(), path, version: parsed.version.unwrap_or(1), headers },
            most,
            rest,
        })
    }

    pub fn destination(&self) -> Destination {
        let request = match &self.form {
            Form::Plain { method, path, .. } => {
                Some(format!("{method} {path}").chars().take(MAX_RECORDED_CHARS).collect())
            }
            _ => None,
        };
        Destination::new(self.target.host(), self.target.port().unwrap_or_default(), request)
    }

    /// Gives the client a refusal, or what stands in for the server.
    pub fn turn_down(&self, client: &TcpStream, Decision { by, verdict }: &Decision) -> Result<()> {
        match (verdict, &self.form) {
            (Verdict::Answer { answer }, Form::Plain { .. }) => {
                respond(client, answer.status.unwrap_or(200), &answer.output)
            }
            (Verdict::Answer { answer }, Form::Tunnel) => {
                finish(client, &[TUNNEL_IS_OPEN, answer.output.as_bytes()].concat())
            }
            (Verdict::Answer { answer }, Form::Direct) => finish(client, answer.output.as_bytes()),
            (Verdict::Refuse { reason }, Form::Plain { .. } | Form::Tunnel) => {
                respond(client, if by == "network" { 502 } else { 403 }, &format!("coppice: {reason}\n"))
            }
            _ => Ok(rustix::net::sockopt::set_socket_linger(client, Some(Duration::ZERO))?),
        }
    }
}

pub fn respond(client: &TcpStream, status: u16, body: &str) -> Result<()> {
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    finish(
        client,
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes(),
    )
}

/// Closing on unread bytes would lose the client these.
fn finish(mut client: &TcpStream, bytes: &[u8]) -> Result<()> {
    client.write_all(bytes).and_then(|()| client.shutdown(Shutdown::Write))?;
    client.set_read_timeout(Some(READ_TIMEOUT))?;
    Ok(std::io::copy(&mut client, &mut std::io::sink()).map(drop)?)
}
