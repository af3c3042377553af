//! `coppice view`: serves the page in `page/`, and answers its calls as a client of the daemon.

mod actions;
mod calls;
mod contents;
mod details;
mod feed;
mod files;
mod guard;
mod text;

use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use contents::{Contents, Find};
use coppice_runtime::{Client, Error, ErrorKind};
use feed::Feed;
use guard::Token;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::arguments::Format;
use crate::graph::id_of;
use crate::output::print;

macro_rules! files {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &files!(
    "index.html" "style.css" "icon.svg" "main.js" "actions.js" "address.js" "branches.js" "compare.js" "details.js"
    "dom.js" "find.js" "graph.js" "job.js" "list.js" "marks.js" "model.js" "server.js"
);

struct Viewer {
    client: Client,
    feed: Mutex<Feed>,
    contents: Contents,
}

/// Prints the page's address, and serves it until the process is ended.
pub fn serve(client: Client, rev: Option<String>, port: u16, format: Format) -> Result<()> {
    let start = rev.map(|rev| id_of(&client, rev)).transpose()?;
    let feed = Mutex::new(Feed::read(&client, start)?);
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).map_err(|cause| {
        Error::new(ErrorKind::Failed, format!("cannot listen on port {port}: {cause}"))
            .hint("without --port, any free one is taken")
    })?;
    listener.set_nonblocking(true)?;
    let token = Token::new()?;
    let url = format!(
        "http://{}/{token}/{}",
        listener.local_addr()?,
        start.map(|id| format!("#step={id}")).unwrap_or_default()
    );
    let router = Router::new()
        .route("/{token}", get(|Path(token): Path<String>| async move { Redirect::to(&format!("/{token}/")) }))
        .route("/{token}/", get(|| async { file("index.html") }))
        .route("/{token}/{name}", get(|Path((_, name)): Path<(String, String)>| async move { file(&name) }))
        .route("/{token}/api/{name}", post(call))
        .layer(axum::middleware::from_fn_with_state(Arc::new(token), guard::admit))
        .with_state(Arc::new(Viewer { client, feed, contents: Contents::default() }));
    print(format, &[serde_json::json!({ "url": url })], |out, _| writeln!(out, "{url}"))?;
    if !format.json {
        writeln!(
            io::stderr(),
            "Open that in a browser. Whoever has it can read and change every branch, until Ctrl-C ends this."
        )?;
    }
    let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(threads.block_on(async { axum::serve(tokio::net::TcpListener::from_std(listener)?, router).await })?)
}

fn file(name: &str) -> Response {
    let Some((_, text)) = FILES.iter().find(|(known, _)| *known == name) else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    ([(header::CONTENT_TYPE, kind)], *text).into_response()
}

async fn call(State(viewer): State<Arc<Viewer>>, Path((_, name)): Path<(String, String)>, body: Bytes) -> Response {
    let answer = tokio::task::spawn_blocking(move || viewer.answer(&name, &body)).await;
    let (status, json) = match answer.context("the viewer hit a fault of its own").flatten().map_err(Error::from) {
        Ok(json) => (StatusCode::OK, json),
        Err(error) => {
            let status = match error.kind {
                ErrorKind::Invalid => StatusCode::BAD_REQUEST,
                ErrorKind::NotFound => StatusCode::NOT_FOUND,
                ErrorKind::Conflict => StatusCode::CONFLICT,
                _ => StatusCode::INTERNAL_SERVER_ERROR,
            };
            (status, serde_json::json!(error).to_string())
        }
    };
    (status, [(header::CONTENT_TYPE, "application/json")], json).into_response()
}

impl Viewer {
    /// A client that starts no daemon: reading mustn't undo `daemon stop`.
    fn reader(&self) -> Result<Client, Error> {
        match self.client.is_daemon_running() {
            true => Ok(self.client.relayed(self.client.home().clone())),
            false => {
                Err(Error::conflict("the daemon has stopped, so no step can be read").hint("press Start the daemon"))
            }
        }
    }

    fn answer(&self, name: &str, body: &[u8]) -> Result<String> {
        fn by<Q: DeserializeOwned, R: Serialize>(body: &[u8], perform: impl FnOnce(Q) -> Result<R>) -> Result<String> {
            let malformed = |cause| Error::invalid(format!("malformed request: {cause}"));
            Ok(serde_json::to_string(&perform(serde_json::from_slice(body).map_err(malformed)?)?)?)
        }
        let client = &self.client;
        match name {
            "graph" => {
                let mut feed = self.feed.lock();
                let feed = &mut *feed;
                by(body, |request| feed.news(client, request))
            }
            "step" => by(body, |request| details::of_step(&self.reader()?, request)),
            "diff" => by(body, |request| files::between(&self.reader()?, request)),
            "changed" => by(body, |steps| self.contents.changed(&self.reader()?, steps)),
            "find" => by(body, |request: Find| {
                let steps = self.feed.lock().steps_from(request.from);
                self.contents.find(&self.reader()?, request, &steps)
            }),
            "start" => by(body, |_: IgnoredAny| Ok(client.ensure_daemon()?)),
            "resume" => by(body, |request| actions::resume(client, request)),
            "fork" => by(body, |request| actions::fork(client, request)),
            "rollback" => by(body, |request| actions::roll_back(client, request)),
            "say" => by(body, |request| actions::say(client, request)),
            _ => Err(Error::new(ErrorKind::NotFound, format!("the viewer has no call {name:?}")).into()),
        }
    }
}
