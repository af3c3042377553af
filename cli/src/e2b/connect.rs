//! As much of the Connect protocol as `envd` has: calls and streams, with their messages in JSON.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use coppice_runtime::api::{self, Operation, Update};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::failure::{Failure, json_response, parse};
use super::guard::{Visit, text};
use super::transfer::Incoming;
use super::{MAX_MESSAGE_BYTES, Reply, Server, blocking, sandboxes, warn_of};

/// The flag of a stream's last envelope.
const END: u8 = 2;
const USUAL_KEEPALIVE: Duration = Duration::from_secs(50);

/// One call in a sandbox.
pub struct Call {
    pub server: Arc<Server>,
    pub visit: Visit,
    /// The client's deadline.
    pub timeout_ms: Option<u64>,
    /// Closed once the client has left.
    out: mpsc::Sender<Bytes>,
}

fn envelope(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}

/// None at the end of the stream.
pub fn next_message<T: DeserializeOwned>(input: &mut impl Read) -> Reply<Option<T>> {
    let (mut head, mut json) = (Vec::new(), Vec::new());
    let broken = |cause: io::Error| Failure::invalid(format!("the request broke off: {cause}"));
    input.take(5).read_to_end(&mut head).map_err(broken)?;
    let length = match head[..] {
        [] => return Ok(None),
        [0, a, b, c, d] if u32::from_be_bytes([a, b, c, d]) as usize <= MAX_MESSAGE_BYTES => {
            u32::from_be_bytes([a, b, c, d])
        }
        _ => return Err(Failure::invalid("a message is cut short, compressed or too large")),
    };
    input.take(length.into()).read_to_end(&mut json).map_err(broken)?;
    if json.len() != length as usize {
        return Err(Failure::invalid("a message is cut short"));
    }
    parse(&json.into()).map(Some)
}

fn error_of(failure: &Failure) -> Value {
    let code = match failure.status.as_u16() {
        400 => "invalid_argument",
        401 => "unauthenticated",
        403 => "permission_denied",
        404 => "not_found",
        409 => "already_exists",
        422 => "failed_precondition",
        501 => "unimplemented",
        502 => "unavailable",
        504 => "deadline_exceeded",
        507 => "resource_exhausted",
        _ => "internal",
    };
    json!({ "code": code, "message": failure.message })
}

impl Call {
    pub fn new(server: Arc<Server>, visit: Visit, headers: &HeaderMap) -> (Self, mpsc::Receiver<Bytes>) {
        let (timeout_ms, (out, sent)) =
            (text(headers, "connect-timeout-ms").and_then(|it| it.parse().ok()), mpsc::channel(4));
        (Self { server, visit, timeout_ms, out }, sent)
    }

    pub fn branch(&self) -> &str {
        &self.visit.sandbox.id
    }

    /// Fails if the call names a second user where an image has only one, who would act in that user's place.
    pub fn check_user(&self) -> Reply<()> {
        let Some(named) = &self.visit.actor.user else { return Ok(()) };
        let Some(lack) = self.ask(&api::Status::new())?.lack_of_users else { return Ok(()) };
        let own = &self.visit.sandbox.defaults.user;
        Err(Failure::unsupported(format!(
            "the user {named} beside {own} without subordinate ids ({lack}); see `coppice doctor`, or serve with --user {named}"
        )))
    }

    /// It is given up if the client leaves.
    pub fn follow<O: Operation>(
        &self,
        request: &O,
        input: Option<Box<dyn Read + Send>>,
        mut on_update: impl FnMut(Update) -> io::Result<()>,
    ) -> Reply<O::Reply> {
        let out = self.out.clone();
        let client = self.server.client.clone().hanging_up_when(move || out.is_closed());
        let reply = client.call_with_input(request, input.unwrap_or_else(|| Box::new(io::empty())), |update| {
            warn_of(&update);
            on_update(update)
        });
        reply.map_err(|error| sandboxes::blame(&self.server, self.branch(), error))
    }

    pub fn ask<O: Operation>(&self, request: &O) -> Reply<O::Reply> {
        self.follow(request, None, |_| Ok(()))
    }

    /// Waits while the client is behind. Updates come within the runtime of their call, where Tokio itself won't wait.
    pub fn send_bytes(&self, bytes: Bytes) -> io::Result<()> {
        let sent = futures_executor::block_on(tokio::task::unconstrained(self.out.send(bytes)));
        sent.map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    pub fn send(&self, message: &Value) -> io::Result<()> {
        self.send_bytes(envelope(0, message))
    }
}

fn check_codec(headers: &HeaderMap) -> Reply<()> {
    let is_json = text(headers, "content-type").is_some_and(|kind| kind.contains("json"));
    is_json.then_some(()).ok_or_else(|| Failure::unsupported("messages that aren't JSON"))
}

pub fn unary<Q: DeserializeOwned + 'static>(perform: fn(&Call, Q) -> Reply<Value>) -> MethodRouter<Arc<Server>> {
    post(move |State(server), Extension(visit), headers: HeaderMap, body: Bytes| async move {
        let (call, _until_answered) = Call::new(server, visit, &headers);
        match blocking(move || check_codec(&headers).and_then(|()| perform(&call, parse(&body)?))).await {
            Ok(reply) => json_response(StatusCode::OK, &reply),
            Err(failure) => json_response(failure.status, &error_of(&failure)),
        }
    })
}

/// `keepalive` is the message that is sent while there is no other.
pub fn streaming(
    perform: fn(&Call, &mut Incoming) -> Reply<()>,
    keepalive: Option<Value>,
) -> MethodRouter<Arc<Server>> {
    let keepalive = keepalive.map(|message| envelope(0, &message));
    post(move |State(server), Extension(visit), headers: HeaderMap, body: Body| async move {
        let ((call, sent), mut input) = (Call::new(server, visit, &headers), Incoming::of(body.into_data_stream()));
        let seconds = text(&headers, "keepalive-ping-interval").and_then(|it| it.parse::<u16>().ok());
        let interval = seconds.map_or(USUAL_KEEPALIVE, |seconds| Duration::from_secs(seconds.max(1).into()));
        check_codec(&headers)?;
        let work = move || {
            let end = perform(&call, &mut input)
                .map_or_else(|failure| json!({ "error": error_of(&failure) }), |()| json!({}));
            call.send_bytes(envelope(END, &end))
        };
        std::thread::Builder::new().spawn(work).map_err(anyhow::Error::from)?;
        let messages = futures_util::stream::unfold((sent, keepalive), move |(mut sent, keepalive)| async move {
            let next = match &keepalive {
                Some(keepalive) => tokio::time::timeout(interval, sent.recv()).await.unwrap_or(Some(keepalive.clone())),
                None => sent.recv().await,
            };
            Some((Ok::<_, io::Error>(next?), (sent, keepalive)))
        });
        // A client stops sending its request once it has the head of the answer.
        let mut messages = Box::pin(messages.fuse());
        let messages = futures_util::stream::iter(messages.next().await).chain(messages);
        Reply::<Response>::Ok(
            ([(header::CONTENT_TYPE, "application/connect+json")], Body::from_stream(messages)).into_response(),
        )
    })
}

/// The request of a call that streams only its answer. It is read to its end, or else the connection would be closed
/// under the client's next call.
pub fn only_message<T: DeserializeOwned>(input: &mut Incoming) -> Reply<T> {
    let message = next_message(input)?.ok_or_else(|| Failure::invalid("the request has no message"))?;
    next_message::<Value>(input)?.map_or(Ok(message), |_| Err(Failure::invalid("the request has a second message")))
}
