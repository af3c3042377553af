//! HTTP in, operations out. Each operation runs on a thread of its own and streams its lines back.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{post, put};
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::StreamExt;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncWriteExt;

use super::guest::{Guest, Visitor};
use super::idle::Clients;
use super::outbox::Outbox;
use super::workers::Workers;
use crate::api::{self, Line, Operation, Update};
use crate::live::Alarm;
use crate::runtime::{Caller, Runtime, Teller};
use crate::{Error, ErrorKind, Keys};

const MAX_REQUEST_BYTES: usize = 64 << 20;

#[derive(Clone)]
struct Shared {
    runtime: Arc<Runtime>,
    guest: Arc<dyn Guest>,
    clients: Arc<Clients>,
    workers: Workers,
    /// The writing ends of commands' inputs, by token, until a client takes them up.
    inputs: Arc<Mutex<HashMap<u64, OwnedFd>>>,
}

pub fn router(runtime: Arc<Runtime>, guest: Arc<dyn Guest>, clients: Arc<Clients>) -> Router {
    /// For an operation that may wait long, and so says itself when it uses the store's objects.
    fn add<O: Operation>(router: Router<Shared>, perform: impl Perform<O>) -> Router<Shared> {
        add_shared(router, move |shared, request, caller| perform(&shared.runtime, request, caller))
    }
    fn add_shared<O: Operation>(
        router: Router<Shared>,
        perform: impl Fn(&Shared, O, &dyn Caller) -> Result<O::Reply> + Copy + Send + Sync + 'static,
    ) -> Router<Shared> {
        router.route(
            &format!("/v1/{}", O::ROUTE),
            post(move |State(shared), headers, body| handle(shared, headers, body, perform)),
        )
    }
    fn add_user<O: Operation>(router: Router<Shared>, perform: impl Perform<O>) -> Router<Shared> {
        add(router, move |runtime: &Runtime, request: O, caller: &dyn Caller| {
            let _in_use = runtime.store.in_use();
            perform(runtime, request, caller)
        })
    }
    let mut router = Router::new().route("/v1/input/{token}", put(receive_input)).route("/v1/decide", post(decide));
    router = add_user(router, Runtime::create);
    router = add_user(router, Runtime::fork);
    router = add_user(router, Runtime::rollback);
    router = add_shared(router, |Shared { runtime, guest, .. }, request: api::Discard, caller| {
        let in_use = runtime.store.in_use();
        let discarded = runtime.discard(request, caller);
        drop(in_use);
        discarded.inspect(|branch| guest.note_discarded(&branch.name))
    });
    router = add_user(router, Runtime::list_branches);
    router = add_user(router, Runtime::log);
    router = add_user(router, Runtime::graph);
    router = add_user(router, Runtime::show);
    router = add_user(router, Runtime::diff);
    router = add(router, Runtime::cat);
    router = add_user(router, Runtime::apply);
    router = add_user(router, Runtime::make_git_branch);
    router = add(router, Runtime::sync);
    router = add(router, Runtime::checkout);
    router = add_user(router, Runtime::verify);
    router = add(router, Runtime::body);
    router = add_user(router, Runtime::transcript);
    router = add_user(router, Runtime::note);
    router = add_user(router, Runtime::show_policy);
    router = add_user(router, Runtime::add_image);
    router = add_user(router, Runtime::remove_image);
    router = add_user(router, Runtime::list_images);
    router = add_user(router, Runtime::push);
    router = add_user(router, Runtime::pull);
    router = add(router, Runtime::list_remote);
    router = add(router, Runtime::run);
    router = add(router, Runtime::merge);
    router = add(router, Runtime::watch);
    router = add(router, Runtime::handle);
    router = add(router, Runtime::release);
    router = add(router, Runtime::attach);
    router = add(router, Runtime::detach);
    router = add(router, Runtime::wait);
    router = add(router, Runtime::say);
    router = add(router, Runtime::replay);
    router = add(router, Runtime::exec);
    router = add(router, Runtime::record);
    router = add(router, Runtime::append);
    router = add(router, Runtime::shell);
    router = add(router, Runtime::resize);
    router = add(router, Runtime::pause);
    router = add(router, Runtime::resume);
    router = add(router, Runtime::list_processes);
    router = add(router, Runtime::forward_port);
    router = add(router, Runtime::close_port);
    router = add(router, Runtime::list_ports);
    router = add(router, Runtime::collect);
    router = add(router, Runtime::configure);
    router = add(router, |runtime: &Runtime, _: api::Status, _: &dyn Caller| Ok(runtime.status()));
    router = router.route(
        "/v1/session/{route}",
        post(|State(shared), Path(route): Path<String>, headers, body| {
            handle(shared, headers, body, move |shared, request, caller| {
                Ok(shared.guest.perform(&route, request, &Visitor(caller))?)
            })
        }),
    );
    router = add_shared(router, |Shared { runtime, guest, .. }, request: api::Stop, caller| {
        let status = runtime.status();
        super::stop(runtime, &**guest, request.force, &|warning| caller.warn(warning))?;
        runtime.stopped.notify_one();
        Ok(status)
    });
    let unknown = || async {
        let error = Error::not_found("the running daemon has no such operation");
        respond(
            StatusCode::NOT_FOUND,
            encode(&Line::<()>::Error(error.hint("it may be an older one: run `coppice daemon stop`"))).into(),
        )
    };
    router.fallback(unknown).layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES)).with_state(Shared {
        runtime,
        guest,
        clients,
        workers: Workers::default(),
        inputs: Arc::default(),
    })
}

trait Perform<O: Operation>: Fn(&Runtime, O, &dyn Caller) -> Result<O::Reply> + Copy + Send + Sync + 'static {}

impl<O: Operation, F: Fn(&Runtime, O, &dyn Caller) -> Result<O::Reply> + Copy + Send + Sync + 'static> Perform<O>
    for F
{
}

fn encode(line: &Line<impl Serialize>) -> Bytes {
    let mut bytes = serde_json::to_vec(line).expect("replies have only string keys");
    bytes.push(b'\n');
    bytes.into()
}

fn respond(status: StatusCode, body: Body) -> Response {
    (status, [(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response()
}

struct Connection {
    outbox: Outbox,
    hung_up: Arc<Alarm>,
    shared: Shared,
    token: u64,
    headers: HeaderMap,
}

impl Caller for Connection {
    fn tell(&self, update: Update) {
        self.outbox.send((StatusCode::OK, encode(&Line::<()>::Update(update))));
    }

    fn hung_up(&self) -> &Arc<Alarm> {
        &self.hung_up
    }

    fn teller(&self) -> Teller {
        let outbox = self.outbox.clone();
        Box::new(move |update| outbox.send((StatusCode::OK, encode(&Line::<()>::Update(update)))))
    }

    fn has_room(&self) -> bool {
        self.outbox.has_room()
    }

    fn keys(&self) -> Keys {
        let decoded = self.headers.get(api::KEYS_HEADER).and_then(|keys| BASE64_STANDARD.decode(keys).ok());
        decoded.and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }

    fn open_input(&self) -> Result<OwnedFd> {
        let (reader, writer) = std::io::pipe()?;
        self.shared.inputs.lock().insert(self.token, writer.into());
        self.outbox.send((StatusCode::OK, encode(&Line::<()>::Input { token: self.token })));
        Ok(reader.into())
    }
}

/// Is dropped when the answer has been sent, or the client has left.
struct Parting(Arc<Alarm>, Workers);

impl Drop for Parting {
    fn drop(&mut self) {
        self.0.ring();
        let workers = self.1.clone();
        // As a task, so that the last of the answer goes out first.
        tokio::spawn(async move { workers.restock() });
    }
}

async fn handle<Q: DeserializeOwned, R: Serialize>(
    shared: Shared,
    headers: HeaderMap,
    body: Bytes,
    perform: impl FnOnce(&Shared, Q, &dyn Caller) -> Result<R> + Send + 'static,
) -> Response {
    static TOKENS: AtomicU64 = AtomicU64::new(1);
    let (outbox, mut outgoing) = Outbox::new();
    let hung_up = Arc::new(Alarm::default());
    // The client counts as present until both the work is done and its answer is read.
    let (guard, presence) =
        ((Parting(hung_up.clone(), shared.workers.clone()), shared.clients.arrive()), shared.clients.arrive());
    let started = shared.workers.clone().run(move || {
        let _present = presence;
        let connection = Connection { outbox, hung_up, shared, headers, token: TOKENS.fetch_add(1, Ordering::Relaxed) };
        let untold = std::mem::take(&mut *connection.shared.runtime.untold.lock());
        untold.into_iter().for_each(|warning| connection.warn(warning));
        let last = answer(&body, |request| Ok(perform(&connection.shared, request, &connection)?));
        connection.shared.inputs.lock().remove(&connection.token);
        connection.outbox.send(last);
    });
    if let Err(error) = started {
        let error = Error::failed(format!("the daemon cannot start a thread: {error}"));
        return respond(StatusCode::SERVICE_UNAVAILABLE, encode(&Line::<()>::Error(error)).into());
    }
    let Some((status, first)) = std::future::poll_fn(|context| outgoing.poll_next(context)).await else {
        let error = Error::failed("the daemon hit a fault of its own").hint("daemon.log in the store has the details");
        return respond(StatusCode::INTERNAL_SERVER_ERROR, encode(&Line::<()>::Error(error)).into());
    };
    let rest = futures_util::stream::poll_fn(move |context| {
        let _rings_when_the_client_leaves = &guard;
        outgoing.poll_next(context).map(|line| line.map(|(_, bytes)| bytes))
    });
    let lines = futures_util::stream::iter([first]).chain(rest).map(Ok::<_, std::convert::Infallible>);
    respond(status, Body::from_stream(lines))
}

/// The last line, with its status.
fn answer<Q: DeserializeOwned, R: Serialize>(
    body: &[u8],
    perform: impl FnOnce(Q) -> Result<R, Error>,
) -> (StatusCode, Bytes) {
    let request = serde_json::from_slice(body).map_err(|error| Error::invalid(format!("malformed request: {error}")));
    match request.and_then(perform) {
        Ok(result) => (StatusCode::OK, encode(&Line::Done { result })),
        Err(error) => (status_for(error.kind), encode(&Line::<()>::Error(error))),
    }
}

/// An effect is waiting, and this never blocks, so it gets no thread of its own.
async fn decide(State(shared): State<Shared>, body: Bytes) -> Response {
    let (status, line) = answer(&body, |request: api::Decide| shared.runtime.handlers.decide(request));
    respond(status, line.into())
}

fn status_for(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Conflict => StatusCode::CONFLICT,
        ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

async fn receive_input(State(shared): State<Shared>, Path(token): Path<u64>, body: Body) -> StatusCode {
    let pipe = shared.inputs.lock().remove(&token);
    let Some(Ok(mut pipe)) = pipe.map(tokio::net::unix::pipe::Sender::from_owned_fd) else { return StatusCode::GONE };
    let mut chunks = body.into_data_stream();
    while let Some(Ok(chunk)) = chunks.next().await {
        if pipe.write_all(&chunk).await.is_err() {
            return StatusCode::GONE;
        }
    }
    StatusCode::NO_CONTENT
}
