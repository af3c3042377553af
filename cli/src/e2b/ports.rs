//! Sorts connections by their first request. One for `PORT-SANDBOX.TOKEN.localhost` is joined to that port, whatever it goes
//! on to speak, and the rest are for the API.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use coppice_runtime::api::{self, Actor, Update};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;

use super::connect::Call;
use super::failure::Failure;
use super::guard::{Visit, is_secret};
use super::transfer::Incoming;
use super::{Reply, Server, blocking, sandboxes};

const MAX_HEAD_BYTES: usize = 32 << 10;
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to wait for the rest of a head, or after a failure to accept.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Those that are for the API.
pub struct Connections(mpsc::Receiver<(TcpStream, SocketAddr)>, SocketAddr);

impl axum::serve::Listener for Connections {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        self.0.recv().await.expect("connections are accepted for ever")
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.1)
    }
}

/// Whom a request is for.
struct Addressee {
    port: u16,
    sandbox: String,
    domain_token: String,
    traffic_token: Option<String>,
}

/// Reads no byte away. None for all that names no sandbox's port.
async fn addressee(client: &TcpStream) -> io::Result<Option<Addressee>> {
    let mut head = vec![0; MAX_HEAD_BYTES];
    loop {
        let (length, mut headers) = (client.peek(&mut head).await?, [httparse::EMPTY_HEADER; 128]);
        let mut request = httparse::Request::new(&mut headers);
        if request.parse(&head[..length]).is_ok_and(|it| it.is_partial()) && (1..MAX_HEAD_BYTES).contains(&length) {
            tokio::time::sleep(RETRY_INTERVAL).await;
            continue;
        }
        let header = |name: &str| {
            let found = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
            std::str::from_utf8(found.value).ok()
        };
        return Ok(header("host").and_then(|host| {
            let (label, token) = host.split(':').next()?.strip_suffix(".localhost")?.split_once('.')?;
            let ((port, sandbox), traffic_token) =
                (label.split_once('-')?, header("e2b-traffic-access-token").map(str::to_owned));
            Some(Addressee {
                port: port.parse().ok()?,
                sandbox: sandbox.to_owned(),
                domain_token: token.to_owned(),
                traffic_token,
            })
        }));
    }
}

async fn join(server: Arc<Server>, to: Addressee, client: TcpStream) -> io::Result<()> {
    let (reader, mut writer) = client.into_split();
    let input = Incoming::of(futures_util::stream::unfold(reader, |mut reader| async {
        let mut chunk = Vec::with_capacity(64 << 10);
        match reader.read_buf(&mut chunk).await {
            Ok(0) => None,
            read => Some((read.map(|_| Bytes::from(chunk)), reader)),
        }
    }));
    let mut has_answered = false;
    let joined: Reply<()> = async {
        let sandbox =
            server.sandboxes.get(&to.sandbox).filter(|it| is_secret(Some(&to.domain_token), &it.domain_token));
        let sandbox = sandbox.ok_or_else(Failure::gone)?;
        if sandbox.network.allow_public_traffic == Some(false)
            && !is_secret(to.traffic_token.as_deref(), &sandbox.traffic_token)
        {
            return Err(Failure::new(StatusCode::FORBIDDEN, "this needs the header e2b-traffic-access-token"));
        }
        let (call, mut output) = Call::new(server, Visit { sandbox, actor: Actor::default() }, &HeaderMap::new());
        let talk = tokio::spawn(blocking(move || {
            let sandbox = &call.visit.sandbox;
            sandbox.is_paused.then(|| sandboxes::wake_for_traffic(&call.server, sandbox.clone())).transpose()?;
            call.follow(&api::Connect::new(call.branch(), to.port), Some(Box::new(input)), |update| match update {
                Update::Stdout { data } => call.send_bytes(data.into()),
                _ => Ok(()),
            })
        }));
        while let Some(chunk) = output.recv().await {
            has_answered = true;
            writer.write_all(&chunk).await.map_err(anyhow::Error::from)?;
        }
        talk.await.map_err(anyhow::Error::from)?.map_err(|failure| match failure.status {
            StatusCode::BAD_REQUEST => {
                Failure::new(StatusCode::BAD_GATEWAY, "The sandbox is running but port is not open")
            }
            _ => failure,
        })
    }
    .await;
    let (Err(failure), false) = (joined, has_answered) else { return Ok(()) };
    let mut body = failure.to_json();
    (body["sandboxId"], body["port"]) = (to.sandbox.into(), to.port.into());
    let (status, body) = (failure.status, body.to_string());
    let head = format!(
        "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {}\r\nconnection: close",
        body.len()
    );
    writer.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await
}

impl Connections {
    pub fn accept(listener: TcpListener, server: Arc<Server>) -> Self {
        let ((for_api, accepted), address) = (mpsc::channel(64), server.address);
        tokio::spawn(async move {
            loop {
                let Ok((client, from)) = listener.accept().await else {
                    tokio::time::sleep(RETRY_INTERVAL).await;
                    continue;
                };
                let (server, for_api) = (server.clone(), for_api.clone());
                // A connection that fails is only its own client's concern.
                tokio::spawn(async move {
                    client.set_nodelay(true)?;
                    match tokio::time::timeout(HEAD_TIMEOUT, addressee(&client)).await?? {
                        Some(to) => join(server, to, client).await,
                        None => for_api.send((client, from)).await.map_err(io::Error::other),
                    }
                });
            }
        });
        Self(accepted, address)
    }
}
