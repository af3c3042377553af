//! `coppice serve e2b`: E2B's API, as a client of the daemon. A sandbox is a branch, and a template or snapshot a paused one.
//!
//! One port has both E2B's REST API and that of `envd`, which in E2B runs inside each sandbox.

mod build;
mod connect;
mod failure;
mod filesystem;
mod guard;
mod network;
mod pages;
mod ports;
mod process;
mod records;
mod sandboxes;
mod templates;
mod transfer;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::{HeaderValue, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use coppice_runtime::api::{self, Operation, Update};
use coppice_runtime::{Client, Error, HostRule};
use failure::Failure;
use futures_util::StreamExt;
use parking_lot::Mutex;
use records::{Records, Sandbox, Template};
use tokio::time::timeout;

/// The SDKs go by this to tell what they may ask for.
const ENVD_VERSION: &str = "0.6.4";
const MAX_MESSAGE_BYTES: usize = 32 << 20;
/// How often to look for sandboxes whose time is up.
const REAPING_INTERVAL: Duration = Duration::from_millis(100);
const DRAINING_TIME: Duration = Duration::from_secs(1);

type Reply<T> = Result<T, Failure>;

pub struct Settings {
    pub port: u16,
    /// Of the template `base`, which otherwise has the host's files.
    pub image: Option<String>,
    /// Takes the place of the user that a template on an image ends with.
    pub user: Option<String>,
    /// For every template. No sandbox gets other hosts than these.
    pub permissions: api::Permissions,
}

struct Server {
    client: Client,
    address: SocketAddr,
    key: String,
    settings: Settings,
    /// All that a sandbox may be allowed.
    most_hosts: Vec<HostRule>,
    sandboxes: Records<Sandbox>,
    templates: Records<Template>,
    watchers: Mutex<filesystem::Watchers>,
}

impl Server {
    /// Warnings go to the server's own user, since E2B's API has no place for them.
    fn call<O: Operation>(&self, request: &O) -> Result<O::Reply, Error> {
        self.client.call_with(request, |update| {
            warn_of(&update);
            Ok(())
        })
    }
}

fn warn_of(update: &Update) {
    if let Update::Warning { message } = update {
        warn(message);
    }
}

fn warn(message: &str) {
    let _ = writeln!(io::stderr(), "warning: {}", crate::render::printable(message));
}

/// Does work that waits on a thread of its own. A pool's threads could all be taken by calls that never end.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Reply<T> + Send + 'static) -> Reply<T> {
    let (done, outcome) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || done.send(work()).is_ok()).context("cannot start a thread")?;
    outcome.await.context("the server hit a fault of its own")?
}

async fn unsupported(request: Request) -> Failure {
    Failure::unsupported(format!("{} {}", request.method(), request.uri().path()))
}

/// Reads on in a request that has failed. One that is left unread ends its connection, under the client's next call.
async fn drain_after_failure(request: Request, next: Next) -> Response {
    let (head, body) = request.into_parts();
    let body = Arc::new(Mutex::new(body.into_data_stream().fuse()));
    let shared = || {
        let body = body.clone();
        futures_util::stream::poll_fn(move |context| body.lock().poll_next_unpin(context))
    };
    let mut response = next.run(Request::from_parts(head, Body::from_stream(shared()))).await;
    if !response.status().is_success()
        && timeout(DRAINING_TIME, shared().all(|chunk| std::future::ready(chunk.is_ok()))).await != Ok(true)
    {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

fn router(server: &Arc<Server>) -> Router {
    let rest =
        sandboxes::routes().merge(templates::routes()).fallback(unsupported).method_not_allowed_fallback(unsupported);
    let envd = process::routes().merge(filesystem::routes()).merge(transfer::routes());
    rest.layer(from_fn_with_state(server.clone(), guard::check_key))
        .merge(envd.route_layer(from_fn_with_state(server.clone(), guard::find_sandbox)))
        .merge(templates::upload_route())
        .layer(axum::middleware::from_fn(guard::check_host))
        .layer(axum::middleware::from_fn(drain_after_failure))
        .layer(DefaultBodyLimit::max(MAX_MESSAGE_BYTES))
        .with_state(server.clone())
}

/// Prints the variables that point E2B's SDKs here, and serves until the process is ended.
pub fn serve(client: Client, settings: Settings) -> Result<()> {
    // The daemon makes the store, and takes no folder for one that holds anything else.
    client.call(&api::Status::new())?;
    let folder = records::Folder::claim(client.home())?;
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, settings.port)).map_err(|cause| {
        Error::failed(format!("cannot listen on port {}: {cause}", settings.port))
            .hint("without --port, any free one is taken")
    })?;
    listener.set_nonblocking(true)?;
    let server = Arc::new(Server {
        address: listener.local_addr()?,
        key: folder.key()?,
        most_hosts: network::most_hosts(&client, &settings)?,
        sandboxes: folder.records("sandboxes")?,
        templates: folder.records("templates")?,
        watchers: Mutex::default(),
        client,
        settings,
    });
    let base = build::make_base(&server)?;
    let reaper = server.clone();
    std::thread::Builder::new().spawn(move || {
        loop {
            sandboxes::reap(&reaper);
            std::thread::sleep(REAPING_INTERVAL);
        }
    })?;

    let (url, key) = (format!("http://{}", server.address), &server.key);
    write!(io::stdout(), "export E2B_API_URL={url}\nexport E2B_SANDBOX_URL={url}\nexport E2B_API_KEY={key}\n")?;
    io::stdout().flush()?;
    writeln!(io::stderr(), "{base} Ctrl-C ends this, and the sandboxes stay for the next time.")?;
    let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    threads.block_on(async {
        let connections = ports::Connections::accept(tokio::net::TcpListener::from_std(listener)?, server.clone());
        Ok(axum::serve(connections, router(&server)).await?)
    })
}
