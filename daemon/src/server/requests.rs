//! Serves one request: on a thread of its own and in a span of the log, with its lines streamed back as they come.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;
use axum::body::{Body, Bytes};
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_machine::{Caller, UpdateSender, Wakeup};
use coppice_profiles::Variables;
use coppice_runtime::api::{self, Line, Update};
use coppice_runtime::{Error, ErrorKind, Keys, Requester};
use coppice_trace::LogFailure;
use futures_util::StreamExt;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;

use super::Server;
use super::outbox::Outbox;

const INPUT_PIPE_BYTES: usize = 256 << 10;

/// Reads a request's body, performs it, and gives the last line of the answer.
pub type Work = Box<dyn FnOnce(&Server, &[u8], &dyn Caller) -> Result<Bytes, Error> + Send>;

fn encode(line: &Line<impl Serialize>) -> Bytes {
    let mut bytes = serde_json::to_vec(line).expect("replies have only string keys");
    bytes.push(b'\n');
    bytes.into()
}

pub fn respond(status: StatusCode, body: Body) -> Response {
    (status, [(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response()
}

pub fn refuse(status: StatusCode, error: Error) -> Response {
    respond(status, line_for(error).1.into())
}

pub fn line_for(error: Error) -> (StatusCode, Bytes) {
    let status = match error.kind {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Conflict => StatusCode::CONFLICT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, encode(&Line::<()>::Error(error)))
}

/// Parses a request, and gives the line with its result.
pub fn answer<Q: DeserializeOwned, R: Serialize>(
    body: &[u8],
    perform: impl FnOnce(Q) -> Result<R, Error>,
) -> Result<Bytes, Error> {
    let request =
        serde_json::from_slice(body).map_err(|error| Error::invalid(format!("malformed request: {error}")))?;
    Ok(encode(&Line::Done { result: perform(request)? }))
}

/// The client of one request.
struct Connection {
    outbox: Outbox,
    hung_up: Arc<Wakeup>,
    server: Arc<Server>,
    /// The request's number, which is also the token for its input.
    number: u64,
    keys: Keys,
    variables: Variables,
}

impl Caller for Connection {
    fn tell(&self, update: Update) {
        self.outbox.send((StatusCode::OK, encode(&Line::<()>::Update(update))));
    }

    fn tell_raw(&self, data: Vec<u8>) {
        self.outbox.send((StatusCode::OK, encode(&Line::<()>::Raw { size: data.len() })));
        self.outbox.send((StatusCode::OK, data.into()));
    }

    fn hung_up(&self) -> &Arc<Wakeup> {
        &self.hung_up
    }

    fn update_sender(&self) -> UpdateSender {
        let outbox = self.outbox.clone();
        Box::new(move |update| outbox.send((StatusCode::OK, encode(&Line::<()>::Update(update)))))
    }

    fn has_room(&self) -> bool {
        self.outbox.has_room()
    }

    fn keys(&self) -> Keys {
        self.keys.clone()
    }

    fn variables(&self) -> Variables {
        let keys = self.keys.all().map(|(name, key)| (Keys::variable(name), key.to_owned()));
        self.variables.clone().into_iter().chain(keys).collect()
    }

    fn open_input(&self) -> Result<OwnedFd> {
        let (reader, writer) = std::io::pipe()?;
        rustix::pipe::fcntl_setpipe_size(&writer, INPUT_PIPE_BYTES).or_debug("enlarge a pipe");
        self.server.inputs.lock().insert(self.number, (writer.into(), self.hung_up.clone()));
        self.outbox.send((StatusCode::OK, encode(&Line::<()>::Input { token: self.number })));
        Ok(reader.into())
    }
}

/// A caller as the extension sees it. That holds no lock of the daemon's, so it may wait for a slow client.
pub struct BlockingRequester<'a>(pub &'a dyn Caller);

impl Requester for BlockingRequester<'_> {
    fn tell(&self, update: Update) {
        self.0.tell(update);
        self.0.await_room();
    }

    fn has_left(&self) -> bool {
        self.0.hung_up().is_set()
    }

    fn keys(&self) -> Keys {
        self.0.keys()
    }
}

/// Tells the operation that its client has hung up, once it is dropped: when the answer has been sent, or the client has left.
struct HangUp(Arc<Wakeup>, Arc<Server>);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.set();
        let server = self.1.clone();
        // As a task, so that the last of the answer goes out first.
        tokio::spawn(async move { server.workers.restock() });
    }
}

/// The branch or revision that a request is about, for the log. Nothing else of a request goes there.
fn subject_of(body: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Named {
        Name(String),
        New { name: String },
        Other(IgnoredAny),
    }
    #[derive(Deserialize)]
    struct Subject {
        branch: Option<Named>,
        into: Option<Named>,
        name: Option<Named>,
        rev: Option<Named>,
    }
    let Subject { branch, into, name, rev } = serde_json::from_slice(body).ok()?;
    match branch.or(into).or(name).or(rev)? {
        Named::Name(name) | Named::New { name } => Some(name.chars().take(80).collect()),
        Named::Other(_) => None,
    }
}

fn perform(connection: Connection, route: &str, body: &[u8], work: Work) {
    let (server, start) = (&*connection.server, Instant::now());
    let _span = tracing::info_span!("request", id = connection.number, route, branch = subject_of(body)).entered();
    tracing::debug!("begun");
    let warnings = std::mem::take(&mut *server.daemon.startup_warnings.lock());
    warnings.into_iter().for_each(|warning| connection.warn(warning));
    let outcome = work(server, body, &connection);
    let took = start.elapsed();
    // A refusal may quote the request, and a session's failure may quote a model's server.
    match &outcome {
        Ok(_) => tracing::debug!(?took, "done"),
        Err(error) if error.kind != ErrorKind::Failed => tracing::debug!(?took, kind = ?error.kind, "refused"),
        Err(error) if error.message.starts_with("the client left") => tracing::debug!(?took, "the client left"),
        Err(_) if route.starts_with("session/") => tracing::warn!(?took, "failed"),
        Err(error) => tracing::warn!(?took, error = error.message, "failed"),
    }
    server.inputs.lock().remove(&connection.number);
    connection.outbox.send(outcome.map_or_else(line_for, |line| (StatusCode::OK, line)));
}

/// The error leaves out the parser's own, which could quote a key.
fn object_in<T: DeserializeOwned + Default>(headers: &HeaderMap, name: &str) -> Result<T, Error> {
    let Some(header) = headers.get(name) else { return Ok(T::default()) };
    let object = BASE64_STANDARD.decode(header).ok().and_then(|json| serde_json::from_slice(&json).ok());
    object.ok_or_else(|| {
        Error::invalid(format!("malformed request: the header {name} is not a JSON object of texts in base64"))
    })
}

pub async fn handle(server: Arc<Server>, route: String, headers: HeaderMap, body: Bytes, work: Work) -> Response {
    static REQUESTS: AtomicU64 = AtomicU64::new(1);
    let (keys, variables) = match (object_in(&headers, api::KEYS_HEADER), object_in(&headers, api::VARIABLES_HEADER)) {
        (Ok(keys), Ok(variables)) => (keys, variables),
        (Err(error), _) | (_, Err(error)) => return refuse(StatusCode::BAD_REQUEST, error),
    };
    let ((outbox, mut outgoing), hung_up) = (Outbox::new(), Arc::new(Wakeup::default()));
    // The client counts as present until both the work is done and its answer is read.
    let while_answered = (HangUp(hung_up.clone(), server.clone()), server.clients.arrive());
    let while_at_work = server.clients.arrive();
    let number = REQUESTS.fetch_add(1, Ordering::Relaxed);
    let connection = Connection { outbox, hung_up, server: server.clone(), number, keys, variables };
    let started = server.workers.run(move || {
        perform(connection, &route, &body, work);
        drop(while_at_work);
    });
    if let Err(error) = started {
        tracing::error!("cannot start a thread for a request: {error}");
        return refuse(
            StatusCode::SERVICE_UNAVAILABLE,
            Error::failed(format!("the daemon cannot start a thread: {error}")),
        );
    }
    let first = std::future::poll_fn(|context| outgoing.poll_next(context)).await;
    let (status, first) = first.expect("every operation sends a last line");
    let rest = futures_util::stream::poll_fn(move |context| {
        let _kept = &while_answered;
        outgoing.poll_next(context).map(|line| line.map(|(_, bytes)| bytes))
    });
    let lines = futures_util::stream::iter([first]).chain(rest).map(Ok::<_, std::convert::Infallible>);
    respond(status, Body::from_stream(lines))
}

/// An input on its way. One that breaks off interrupts its request before it ends, so that no part passes for the whole.
struct Input {
    pipe: Sender,
    unfinished: Option<Arc<Wakeup>>,
}

impl Drop for Input {
    fn drop(&mut self) {
        self.unfinished.iter().for_each(|hung_up| hung_up.set());
    }
}

/// Passes the body of `PUT /v1/input/TOKEN` to the operation that asked for it.
pub async fn receive_input(State(server): State<Arc<Server>>, Path(token): Path<u64>, body: Body) -> StatusCode {
    let Some((pipe, hung_up)) = server.inputs.lock().remove(&token) else { return StatusCode::GONE };
    let Ok(pipe) = Sender::from_owned_fd(pipe) else { return StatusCode::GONE };
    let (mut input, mut chunks) = (Input { pipe, unfinished: Some(hung_up) }, body.into_data_stream());
    while let Some(chunk) = chunks.next().await {
        let Ok(chunk) = chunk else { return StatusCode::BAD_REQUEST };
        // The operation needn't read all of it.
        if input.pipe.write_all(&chunk).await.is_err() {
            input.unfinished = None;
            return StatusCode::GONE;
        }
    }
    input.unfinished = None;
    StatusCode::NO_CONTENT
}
