//! `envd`'s plain HTTP routes: the bytes of files, and whether a sandbox is running.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use coppice_runtime::api::{self, Update};
use coppice_runtime::spawned::Edit;
use flate2::read::MultiGzDecoder;
use futures_util::{Stream, StreamExt};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::connect::Call;
use super::failure::{Failure, json_response};
use super::filesystem::{self, METADATA};
use super::guard::{Visit, query, text};
use super::{Reply, Server, blocking, sandboxes};

/// What a sandbox's umask gives.
const NEW_MODE: u32 = 0o644;

pub fn routes() -> Router<Arc<Server>> {
    Router::new().route("/health", get(health)).route("/files", get(download).post(upload))
}

/// A request's body, for a thread to read. One that breaks off is an error.
pub struct Incoming {
    /// None marks the end.
    chunks: mpsc::Receiver<io::Result<Option<Bytes>>>,
    unread: Option<Bytes>,
}

impl Incoming {
    pub fn of<E: std::error::Error>(body: impl Stream<Item = Result<Bytes, E>> + Send + 'static) -> Self {
        let (sender, chunks) = mpsc::channel(4);
        tokio::spawn(async move {
            let chunks = body.map(|chunk| chunk.map(Some).map_err(|cause| io::Error::other(cause.to_string())));
            let mut chunks = std::pin::pin!(chunks.chain(futures_util::stream::iter([Ok(None)])));
            while let Some(chunk) = chunks.next().await
                && sender.send(chunk).await.is_ok()
            {}
        });
        Self { chunks, unread: Some(Bytes::new()) }
    }
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.as_ref().is_some_and(Bytes::is_empty) {
            self.unread = self.chunks.blocking_recv().ok_or(io::ErrorKind::UnexpectedEof)??;
        }
        let Some(unread) = &mut self.unread else { return Ok(0) };
        let part = unread.split_to(buffer.len().min(unread.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}

async fn health(State(server): State<Arc<Server>>, Extension(visit): Extension<Visit>) -> Reply<StatusCode> {
    blocking(move || sandboxes::wake_for_traffic(&server, visit.sandbox).map(|_| StatusCode::NO_CONTENT)).await
}

async fn download(State(server): State<Arc<Server>>, Extension(visit): Extension<Visit>, uri: Uri) -> Reply<Response> {
    let mut request =
        api::ReadFile::new(&visit.sandbox.id, visit.path(query(&uri).get("path").map_or("", String::as_str)));
    request.actor = visit.file_actor();
    let ((call, chunks), (opened, is_open)) = (Call::new(server, visit, &HeaderMap::new()), oneshot::channel());
    let mut opened = Some(opened);
    let reading = tokio::spawn(blocking(move || {
        call.follow(&request, None, |update| match update {
            Update::Stdout { data } => call.send_bytes(data.into()),
            _ => opened.take().map_or(Ok(()), |opened| opened.send(()).map_err(|()| io::ErrorKind::BrokenPipe.into())),
        })
    }));
    let outcome = async { reading.await.map_err(anyhow::Error::from)? };
    if is_open.await.is_err() {
        return outcome.await.and(Err(Failure::gone()));
    }
    let chunks = futures_util::stream::unfold(chunks, |mut chunks| async { Some((Ok(chunks.recv().await?), chunks)) });
    // A failure breaks the answer off, so that no part of the file passes for the whole.
    let end = futures_util::stream::once(outcome)
        .map(|read| read.map(|()| Bytes::new()).map_err(|it| io::Error::other(it.message)));
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(chunks.chain(end))).into_response())
}

fn write(call: &Call, path: &str, metadata: BTreeMap<String, String>, input: Box<dyn Read + Send>) -> Reply<Value> {
    call.check_user()?;
    // A watch sees one change of a new file's attributes, as under `envd`: its owner, or else its mode.
    let owner = call.visit.owner();
    let mode = (owner.is_none() && filesystem::stat(call, path).is_err()).then_some(NEW_MODE);
    let path = call.visit.path(path).into();
    let write = Edit::Write { path, size: None, mode, attributes: Some(metadata), owner };
    let entry =
        filesystem::edit(call, write, Some(input))?.ok_or_else(|| Failure::not_found("the file has gone again"))?;
    let (name, metadata) = (filesystem::name_of(&entry), filesystem::metadata_of(&entry));
    let mut written = json!({ "name": name, "type": "file", "path": entry.path.to_string() });
    if !metadata.is_empty() {
        written["metadata"] = json!(metadata);
    }
    Ok(written)
}

async fn upload(
    State(server): State<Arc<Server>>,
    Extension(visit): Extension<Visit>,
    uri: Uri,
    headers: HeaderMap,
    body: Body,
) -> Reply<Response> {
    let (named, (call, _until_answered)) = (query(&uri).remove("path"), Call::new(server, visit, &headers));
    let of_header = |(name, value): (&axum::http::HeaderName, &axum::http::HeaderValue)| {
        Some((format!("{METADATA}{}", name.as_str().strip_prefix("x-metadata-")?), value.to_str().ok()?.to_owned()))
    };
    let (call, metadata) = (Arc::new(call), BTreeMap::from_iter(headers.iter().filter_map(of_header)));
    let encoding = text(&headers, "content-encoding");
    let save = |path: Option<String>, input: Incoming| {
        let (call, metadata, is_packed) = (call.clone(), metadata.clone(), encoding == Some("gzip"));
        blocking(move || {
            let path = path.ok_or_else(|| Failure::invalid("the path is missing"))?;
            write(
                &call,
                &path,
                metadata,
                if is_packed { Box::new(MultiGzDecoder::new(input)) } else { Box::new(input) },
            )
        })
    };
    let (boundary, mut written) =
        (text(&headers, "content-type").and_then(|it| multer::parse_boundary(it).ok()), Vec::new());
    match (boundary, encoding) {
        (None, None | Some("identity" | "gzip")) => {
            written.push(save(named, Incoming::of(body.into_data_stream())).await?);
        }
        (Some(boundary), None | Some("identity")) => {
            // The parser takes in all that is ready, so another task hands it a few pieces at a time.
            let mut chunks = Incoming::of(body.into_data_stream()).chunks;
            let pieces =
                futures_util::stream::poll_fn(move |context| chunks.poll_recv(context).map(|chunk| chunk?.transpose()));
            let mut parts = multer::Multipart::new(pieces, boundary);
            while let Some(part) = parts.next_field().await.map_err(|cause| Failure::invalid(cause.to_string()))? {
                if part.name() == Some("file") {
                    let path = named.clone().or(part.file_name().map(str::to_owned));
                    written.push(save(path, Incoming::of(part)).await?);
                }
            }
        }
        (_, Some(other)) => return Err(Failure::unsupported(format!("the encoding {other} here"))),
    }
    Ok(json_response(StatusCode::OK, &written.into()))
}
