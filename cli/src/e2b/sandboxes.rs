//! The REST routes of sandboxes, and their timeouts.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{RawPathParams, State};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, on};
use coppice_runtime::{Error, ErrorKind, HostRule, api};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::failure::{Failure, json_response, parse, refuse_rest};
use super::network::Network;
use super::records::{Sandbox, branch_of};
use super::{ENVD_VERSION, Reply, Server, blocking, guard, pages, templates, warn};
use crate::loopback::random_hex;

const USUAL_TIMEOUT_SECONDS: u32 = 300;
const MAX_FORKS: u32 = 100;

/// A request to the REST API.
pub struct Asked {
    /// The variable parts of its path.
    pub path: Vec<String>,
    pub query: BTreeMap<String, String>,
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// The route that has `perform` answer one method.
pub fn by(method: MethodFilter, perform: fn(&Arc<Server>, Asked) -> Reply<Response>) -> MethodRouter<Arc<Server>> {
    on(
        method,
        move |State(server): State<Arc<Server>>, path: RawPathParams, uri: Uri, headers: HeaderMap, body: Bytes| {
            let path = path.iter().map(|(_, part)| part.to_owned()).collect();
            blocking(move || perform(&server, Asked { path, query: guard::query(&uri), headers, body }))
        },
    )
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/sandboxes", by(MethodFilter::POST, create).merge(by(MethodFilter::GET, list)))
        .route("/v2/sandboxes", by(MethodFilter::POST, create).merge(by(MethodFilter::GET, list)))
        .route("/sandboxes/{id}", by(MethodFilter::GET, show).merge(by(MethodFilter::DELETE, delete)))
        .route("/sandboxes/{id}/connect", by(MethodFilter::POST, connect))
        .route("/v2/sandboxes/{id}/connect", by(MethodFilter::POST, connect))
        .route("/sandboxes/{id}/resume", by(MethodFilter::POST, connect))
        .route("/sandboxes/{id}/pause", by(MethodFilter::POST, pause))
        .route("/sandboxes/{id}/timeout", by(MethodFilter::POST, set_timeout))
        .route("/sandboxes/{id}/fork", by(MethodFilter::POST, fork))
        .route("/sandboxes/{id}/snapshots", by(MethodFilter::POST, templates::take_snapshot))
        .route("/sandboxes/{id}/network", by(MethodFilter::PUT, set_network))
        .route("/sandboxes/{id}/paused-retention", by(MethodFilter::PUT, set_retention))
}

pub fn done() -> Reply<Response> {
    Ok(StatusCode::NO_CONTENT.into_response())
}

fn after(seconds: u32) -> Timestamp {
    Timestamp::now() + SignedDuration::from_secs(seconds.into())
}

fn no_such(id: &str) -> Failure {
    Failure::not_found(format!("sandbox {id:?} doesn't exist"))
}

/// Its record, in step with its branch, which the user may have paused, resumed or discarded.
pub fn find(server: &Server, id: &str) -> Reply<Sandbox> {
    let sandbox = server.sandboxes.get(id).ok_or_else(|| no_such(id))?;
    let mut request = api::ListBranches::new();
    request.name = Some(sandbox.id.clone());
    match server.call(&request) {
        Err(error) if error.kind == ErrorKind::NotFound => catch_up(server, sandbox, None),
        listed => catch_up(server, sandbox, listed?.first()),
    }
}

fn catch_up(server: &Server, sandbox: Sandbox, branch: Option<&api::Branch>) -> Reply<Sandbox> {
    match branch.map(|branch| branch.state == api::State::Paused) {
        None => server.sandboxes.remove(&sandbox.id).map_err(Into::into).and(Err(no_such(&sandbox.id))),
        Some(is_paused) if is_paused == sandbox.is_paused => Ok(sandbox),
        Some(is_paused) => change(server, &sandbox.id, |it| it.note_pause(is_paused)),
    }
}

fn change(server: &Server, id: &str, change: impl FnOnce(&mut Sandbox)) -> Reply<Sandbox> {
    let changed = server.sandboxes.change(id, |sandbox| {
        change(sandbox);
        sandbox.clone()
    });
    changed?.ok_or_else(|| no_such(id))
}

/// What a failed call in a sandbox means to a client of `envd`.
pub fn blame(server: &Server, id: &str, error: Error) -> Failure {
    match error.errno {
        None if find(server, id).map_or_else(|it| it.status == StatusCode::NOT_FOUND, |it| it.is_paused) => {
            Failure::gone()
        }
        None if error.message.contains("has no user") => Failure::new(StatusCode::UNAUTHORIZED, error.message),
        _ => error.into(),
    }
}

impl Sandbox {
    fn note_pause(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.end_at = after(if is_paused { 0 } else { self.timeout_seconds });
    }

    fn expires_at(&self) -> Option<Timestamp> {
        Some(self.end_at + SignedDuration::from_secs(self.retention_seconds.filter(|_| self.is_paused)?.into()))
    }

    /// The same but for its id, its tokens and its clock.
    fn renewed(&self, id: String, timeout_seconds: u32) -> anyhow::Result<Self> {
        let (access_token, traffic_token, domain_token) = (random_hex(64)?, random_hex(64)?, random_hex(32)?);
        let (started_at, end_at) = (Timestamp::now(), after(timeout_seconds));
        let clock = Self { started_at, end_at, timeout_seconds, is_paused: false, ..self.clone() };
        Ok(Self { id, access_token, traffic_token, domain_token, ..clock })
    }

    /// With the fields of every route that gives a sandbox.
    fn to_json(&self, server: &Server) -> Value {
        let of_host = || rustix::system::sysinfo().totalram >> 20;
        let mut all = json!({
            "sandboxID": self.id,
            "templateID": self.template_id,
            "alias": self.alias,
            "clientID": "coppice",
            "envdVersion": ENVD_VERSION,
            "envdAccessToken": self.access_token,
            "trafficAccessToken": (self.network.allow_public_traffic == Some(false)).then_some(&self.traffic_token),
            "domain": format!("{}.localhost:{}", self.domain_token, server.address.port()),
            "startedAt": self.started_at,
            "endAt": self.end_at,
            "state": if self.is_paused { "paused" } else { "running" },
            "cpuCount": std::thread::available_parallelism().map_or(1, usize::from),
            "memoryMB": self.defaults.memory_mb.unwrap_or_else(of_host),
            "diskSizeMB": 0,
            "metadata": self.metadata,
            "network": self.network,
            "allowInternetAccess": self.network.allow_internet_access,
            "lifecycle": { "autoResume": self.resumes, "onTimeout": if self.pauses.is_some() { "pause" } else { "kill" } },
        });
        all.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        (all["pausedRetentionSeconds"], all["expiresAt"]) = (json!(self.retention_seconds), json!(self.expires_at()));
        all
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct New {
    #[serde(rename = "templateID")]
    template_id: String,
    timeout: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<Value>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Clients cut an id off at its first hyphen.
fn new_id() -> anyhow::Result<String> {
    Ok(format!("e2b{}", random_hex(16)?))
}

fn give_hosts(server: &Server, id: &str, hosts: &[HostRule]) -> Result<(), Error> {
    let mut allow = api::Allow::new(id);
    (allow.hosts, allow.replaces_hosts) = (hosts.to_vec(), true);
    server.call(&allow).map(drop)
}

pub fn discard(server: &Server, branch: &str) -> Result<(), Error> {
    let mut request = api::Discard::new(branch);
    request.force = true;
    match server.call(&request) {
        Err(error) if error.kind != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

fn create(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let new: New = parse(&asked.body)?;
    refuse_rest(&new.rest, &["secure", "cpuCount"])?;
    let (template, build_id) = templates::ready(server, &new.template_id)?;
    let mut defaults = template.builds[&build_id].defaults.clone();
    let mut network = new.network.unwrap_or_default();
    network.allow_internet_access = new.allow_internet_access;
    let (hosts, id) = (network.hosts(server, defaults.is_on_image)?, new_id()?);

    let mut fork = api::Fork::new(branch_of(&build_id), &id);
    // Its processes run at once, so they start with no host that they aren't to have.
    let has_other_hosts = hosts != std::mem::replace(&mut defaults.hosts, hosts.clone());
    fork.permissions.hosts = has_other_hosts.then(Vec::new);
    fork.permissions.memory = new.memory_mb.map(|size| u64::from(size) << 20);
    defaults.memory_mb = new.memory_mb.map(u64::from).or(defaults.memory_mb);
    defaults.env.extend(new.env_vars.unwrap_or_default());
    let sandbox = Sandbox {
        template_id: template.id,
        alias: template.name,
        defaults,
        metadata: new.metadata.unwrap_or_default(),
        network,
        pauses: (new.auto_pause == Some(true)).then(|| new.auto_pause_memory != Some(false)),
        resumes: new.auto_resume.is_some_and(|it| it["enabled"] == true),
        retention_seconds: new.paused_retention_seconds,
        idempotency_key: guard::text(&asked.headers, "idempotency-key").map(str::to_owned),
        ..Sandbox::default()
    };
    server.call(&fork)?;
    let added = (|| {
        (has_other_hosts && !hosts.is_empty()).then(|| give_hosts(server, &id, &hosts)).transpose()?;
        let is_same =
            |known: &Sandbox| known.idempotency_key.is_some() && known.idempotency_key == sandbox.idempotency_key;
        server.sandboxes.find_or_add(
            is_same,
            &id,
            sandbox.renewed(id.clone(), new.timeout.unwrap_or(USUAL_TIMEOUT_SECONDS))?,
        )
    })();
    if !added.as_ref().is_ok_and(|added| added.id == id) {
        discard(server, &id)?;
    }
    Ok(json_response(StatusCode::CREATED, &added?.to_json(server)))
}

fn list(server: &Arc<Server>, Asked { query, .. }: Asked) -> Reply<Response> {
    // The SDKs encode each part twice.
    let decoded = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = url::form_urlencoded::parse(query.get("metadata").map_or(&b""[..], String::as_bytes));
    let metadata = Vec::from_iter(pairs.map(|(name, value)| (decoded(&name), decoded(&value))));
    let since = query.get("startedAfter").map(|time| time.parse::<Timestamp>()).transpose();
    let since = since.map_err(|cause| Failure::invalid(format!("startedAfter: {cause}")))?;
    let is_wanted = |it: &Sandbox| {
        metadata.iter().all(|(name, value)| it.metadata.get(name) == Some(value))
            && query.get("state").is_none_or(|states| states.contains(if it.is_paused { "paused" } else { "running" }))
            && query.get("template").is_none_or(|name| *name == it.template_id || it.alias.as_ref() == Some(name))
            && since.is_none_or(|since| it.started_at >= since)
    };
    // In this order, so that no record is newer than the list of branches.
    let (all, branches) = (server.sandboxes.matching(|_| true), server.call(&api::ListBranches::new())?);
    let branches = BTreeMap::from_iter(branches.iter().map(|branch| (&branch.name, branch)));
    let current = all.into_iter().filter_map(|it| catch_up(server, it.clone(), branches.get(&it.id).copied()).ok());
    pages::page(&query, current.filter(is_wanted).map(|it| (it.started_at, it.id.clone(), it.to_json(server))))
}

fn show(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    Ok(json_response(StatusCode::OK, &find(server, &asked.path[0])?.to_json(server)))
}

fn kill(server: &Server, id: &str) -> Reply<()> {
    server.sandboxes.get(id).ok_or_else(|| no_such(id))?;
    discard(server, id)?;
    Ok(server.sandboxes.remove(id).map(drop)?)
}

fn delete(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    kill(server, &asked.path[0]).and_then(|()| done())
}

/// The fields of the routes that change one sandbox.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Change {
    timeout: Option<u32>,
    /// Whether its processes are kept.
    memory: Option<bool>,
    count: Option<u32>,
    paused_retention_seconds: Option<u32>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

fn change_in(server: &Server, asked: &Asked) -> Reply<(Sandbox, Change)> {
    let change: Change = parse(&asked.body)?;
    refuse_rest(&change.rest, &["cpuCount", "requireHealthyGuest"])?;
    Ok((find(server, &asked.path[0])?, change))
}

/// Pauses or resumes it.
fn switch(server: &Server, id: &str, is_paused: bool, keeps_processes: bool) -> Reply<Sandbox> {
    if !keeps_processes {
        let mut request = api::Rollback::new(id, id);
        (request.files_only, request.paused) = (true, is_paused);
        server.call(&request)?;
    } else if is_paused {
        server.call(&api::Pause::new(id))?;
    } else {
        server.call(&api::Resume::new(id))?;
    }
    change(server, id, |it| it.note_pause(is_paused))
}

pub fn wake_for_traffic(server: &Server, sandbox: Sandbox) -> Reply<Sandbox> {
    match find(server, &sandbox.id).map_err(|_| Failure::gone())? {
        sandbox if !sandbox.is_paused => Ok(sandbox),
        sandbox if sandbox.resumes => switch(server, &sandbox.id, false, true),
        _ => Err(Failure::gone()),
    }
}

/// It never shortens the time of one that is running.
fn connect(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (Sandbox { id, is_paused, .. }, Change { timeout, memory, .. }) = change_in(server, &asked)?;
    is_paused.then(|| switch(server, &id, false, memory != Some(false))).transpose()?;
    let end = after(timeout.unwrap_or(USUAL_TIMEOUT_SECONDS));
    let sandbox = change(server, &id, |it| it.end_at = if is_paused { end } else { end.max(it.end_at) })?;
    Ok(json_response(if is_paused { StatusCode::CREATED } else { StatusCode::OK }, &sandbox.to_json(server)))
}

fn pause(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (sandbox, Change { memory, .. }) = change_in(server, &asked)?;
    if sandbox.is_paused {
        return Err(Failure::new(StatusCode::CONFLICT, "the sandbox is paused already"));
    }
    switch(server, &sandbox.id, true, memory != Some(false)).and_then(|_| done())
}

fn running(sandbox: Sandbox) -> Reply<Sandbox> {
    if sandbox.is_paused { Err(Failure::new(StatusCode::CONFLICT, "the sandbox is paused")) } else { Ok(sandbox) }
}

fn set_timeout(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (sandbox, Change { timeout, .. }) = change_in(server, &asked)?;
    let seconds = timeout.ok_or_else(|| Failure::invalid("the timeout is missing"))?;
    change(server, &running(sandbox)?.id, |it| it.end_at = after(seconds)).and_then(|_| done())
}

fn set_retention(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (sandbox, Change { paused_retention_seconds, .. }) = change_in(server, &asked)?;
    change(server, &sandbox.id, |it| it.retention_seconds = paused_retention_seconds).and_then(|_| done())
}

fn set_network(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (sandbox, mut network) = (running(find(server, &asked.path[0])?)?, parse::<Network>(&asked.body)?);
    let hosts = network.hosts(server, sandbox.defaults.is_on_image)?;
    give_hosts(server, &sandbox.id, &hosts)?;
    network.allow_public_traffic = sandbox.network.allow_public_traffic;
    change(server, &sandbox.id, |it| (it.network, it.defaults.hosts) = (network, hosts)).and_then(|_| done())
}

fn fork(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (mut source, Change { timeout, count, .. }) = change_in(server, &asked)?;
    if count.is_some_and(|count| !(1..=MAX_FORKS).contains(&count)) {
        return Err(Failure::invalid(format!("the count must be from 1 to {MAX_FORKS}")));
    }
    source.idempotency_key = None;
    let add = |id: String| {
        let fork = source.renewed(id.clone(), timeout.unwrap_or(USUAL_TIMEOUT_SECONDS))?;
        Reply::Ok(json!({ "sandbox": server.sandboxes.find_or_add(|_| false, &id, fork)?.to_json(server) }))
    };
    // The first stands still while the rest are forked from it, so that all start at one moment.
    let mut first = api::Fork::new(&source.id, new_id()?);
    first.paused = count > Some(1);
    server.call(&first)?;
    let another = |_| {
        let id = new_id()?;
        server.call(&api::Fork::new(&first.name, &id))?;
        add(id)
    };
    let mut forks = Vec::from_iter((1..count.unwrap_or(1)).map(another));
    let started = first.paused.then(|| server.call(&api::Resume::new(&first.name))).transpose();
    if started.is_err() {
        discard(server, &first.name)?;
    }
    forks.push(started.map_err(Into::into).and_then(|_| add(first.name)));
    let forks = forks.into_iter().map(|fork| fork.unwrap_or_else(|failure| json!({ "error": failure.to_json() })));
    Ok(json_response(StatusCode::CREATED, &forks.collect()))
}

/// Kills or pauses those whose time is up. One that can't be paused runs on, and is tried again later.
pub fn reap(server: &Server) {
    const RETRY_SECONDS: u32 = 60;
    let is_due = |it: &Sandbox| {
        if it.is_paused { it.expires_at() } else { Some(it.end_at) }.is_some_and(|end| end <= Timestamp::now())
    };
    for Sandbox { id, .. } in server.sandboxes.matching(is_due) {
        let ended = find(server, &id).and_then(|sandbox| match sandbox.pauses {
            _ if !is_due(&sandbox) => Ok(()),
            Some(keeps_processes) if !sandbox.is_paused => switch(server, &id, true, keeps_processes).map(drop),
            _ => kill(server, &id),
        });
        if let Err(failure) = ended
            && change(server, &id, |it| it.end_at = after(RETRY_SECONDS)).is_ok()
        {
            warn(&format!("{id} outlasts its timeout: {}", failure.message));
        }
    }
}
