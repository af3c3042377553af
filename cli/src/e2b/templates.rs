//! The REST routes of templates, and of snapshots, which are templates taken of a sandbox.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri};
use axum::response::Response;
use axum::routing::{MethodFilter, put};
use coppice_runtime::api;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::failure::{Failure, json_response, parse};
use super::records::{Build, BuildStatus, Defaults, Folder, Template, branch_of};
use super::sandboxes::{self, Asked, by, done};
use super::transfer::Incoming;
use super::{ENVD_VERSION, Reply, Server, blocking, build, guard, pages};
use crate::loopback::random_hex;

pub const USUAL_TAG: &str = "default";

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v3/templates", by(MethodFilter::POST, request_build))
        .route("/v2/templates/{id}/builds/{build}", by(MethodFilter::POST, build::start))
        .route("/templates/{id}/builds/{build}/status", by(MethodFilter::GET, show_build))
        .route("/templates/{id}/files/{hash}", by(MethodFilter::GET, offer_upload))
        .route("/templates/aliases/{name}", by(MethodFilter::GET, show_alias))
        .route("/templates/{id}/tags", by(MethodFilter::GET, list_tags))
        .route("/templates/tags", by(MethodFilter::POST, assign_tags).merge(by(MethodFilter::DELETE, remove_tags)))
        .route("/templates/{id}", by(MethodFilter::DELETE, remove))
        .route("/templates", by(MethodFilter::GET, list))
        .route("/v2/templates", by(MethodFilter::GET, list))
        .route("/snapshots", by(MethodFilter::GET, list_snapshots))
}

/// Its URL is signed, since the SDKs send no key there.
pub fn upload_route() -> Router<Arc<Server>> {
    Router::new().route("/uploads/{hash}", put(upload))
}

/// By its id or name, with the tag that follows those.
fn find<'a>(server: &Server, reference: &'a str) -> Reply<(Template, &'a str)> {
    let (name, tag) = reference.split_once(':').unwrap_or((reference, USUAL_TAG));
    let found = server.templates.matching(|it| it.id == name || it.name.as_deref() == Some(name)).pop();
    Ok((found.ok_or_else(|| Failure::not_found(format!("template '{name}' not found")))?, tag))
}

/// With the id of the build that the reference names.
pub fn ready(server: &Server, reference: &str) -> Reply<(Template, String)> {
    let (template, tag) = find(server, reference)?;
    let id = template.tags.get(tag).map_or(tag, String::as_str).to_owned();
    match template.builds.get(&id) {
        Some(Build { status: BuildStatus::Ready, .. }) => Ok((template, id)),
        _ => Err(Failure::not_found(format!("tag '{tag}' does not exist for template '{reference}'"))),
    }
}

fn check_name(name: &str) -> Reply<()> {
    let is_plain =
        (1..=128).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
    is_plain.then_some(()).ok_or_else(|| Failure::invalid(format!("{name:?} can't name a template or a tag")))
}

/// Adds a build to the template of that name, or to a new one. Returns the template's id and the build's.
pub fn add_build(server: &Server, reference: Option<&str>, mut build: Build) -> Reply<(String, String)> {
    let (name, tag) =
        reference.map(|it| it.split_once(':').map_or((it, None), |(name, tag)| (name, Some(tag)))).unzip();
    build.tags.extend(tag.flatten().map(str::to_owned));
    build.tags.extend(build.tags.is_empty().then(|| USUAL_TAG.to_owned()));
    name.into_iter().chain(build.tags.iter().map(String::as_str)).try_for_each(check_name)?;
    let (id, created_at) = (random_hex(20)?, Timestamp::now());
    let fresh = Template { id: id.clone(), name: name.map(str::to_owned), created_at, ..Template::default() };
    let id = server.templates.find_or_add(|it| name.is_some() && it.name.as_deref() == name, &id, fresh)?.id;
    // The SDKs parse it as a UUID.
    let build_id = [8, 4, 4, 4, 12].map(random_hex).into_iter().collect::<Result<Vec<_>, _>>()?.join("-");
    server.templates.change(&id, |it| it.builds.insert(build_id.clone(), Build { created_at, ..build }))?;
    Ok((id, build_id))
}

/// Changes a template, and then drops the builds that no tag names any more.
fn retag(server: &Server, id: &str, change: impl FnOnce(&mut Template)) -> Reply<()> {
    let unused = server.templates.change(id, |template| {
        change(template);
        let Template { builds, tags, .. } = template;
        let is_unused =
            |id: &String, it: &mut Build| it.status == BuildStatus::Ready && tags.values().all(|tagged| tagged != id);
        Vec::from_iter(builds.extract_if(.., is_unused).map(|(id, _)| id))
    });
    let unused = unused?.ok_or_else(|| Failure::not_found("the template has been deleted"))?;
    for branch in unused.iter().map(|id| branch_of(id)) {
        sandboxes::discard(server, &branch)?;
        remove_image(server, &branch)?;
    }
    Ok(())
}

/// Removes an image that a build has named, if there is one. Sandboxes that are on it keep their files.
fn remove_image(server: &Server, name: &str) -> Reply<()> {
    match server.call(&api::RemoveImage::new(api::Image::new(name))) {
        Err(error) if error.kind != coppice_runtime::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

/// A template that a client may change.
fn find_changeable(server: &Server, reference: &str) -> Reply<Template> {
    let template = find(server, reference)?.0;
    if template.name.as_deref() == Some(build::BASE) {
        return Err(Failure::invalid("the template base is the server's own"));
    }
    Ok(template)
}

/// Call this once a build has its branch.
pub fn publish(server: &Server, id: &str, build_id: &str, defaults: Defaults) -> Reply<()> {
    retag(server, id, |Template { builds, tags, .. }| {
        if let Some(build) = builds.get_mut(build_id) {
            (build.status, build.defaults) = (BuildStatus::Ready, defaults);
            tags.extend(build.tags.iter().map(|tag| (tag.clone(), build_id.to_owned())));
        }
    })
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Naming {
    name: Option<String>,
    alias: Option<String>,
    target: String,
    tags: Vec<String>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    /// For a snapshot, whether it has the processes.
    memory: Option<bool>,
}

fn request_build(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let Naming { name, alias, tags, memory_mb, .. } = parse(&asked.body)?;
    let name = name.or(alias).ok_or_else(|| Failure::invalid("a template needs a name"))?;
    if name.split(':').next() == Some(build::BASE) {
        return Err(Failure::invalid("the template base is the server's own; choose it with --image"));
    }
    let defaults = Defaults { memory_mb: memory_mb.map(u64::from), ..Defaults::default() };
    let (id, build_id) = add_build(server, Some(&name), Build { tags, defaults, ..Build::default() })?;
    let Template { name, builds, .. } = find(server, &id)?.0;
    let tags = builds.get(&build_id).map(|build| &build.tags);
    let reply = json!({ "templateID": id, "buildID": build_id, "public": false, "names": [name], "aliases": [name], "tags": tags });
    Ok(json_response(StatusCode::ACCEPTED, &reply))
}

impl BuildStatus {
    fn word(&self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Building => "building",
            Self::Ready => "ready",
            Self::Failed { .. } => "error",
        }
    }
}

pub fn build_in(server: &Server, Asked { path, .. }: &Asked) -> Reply<Build> {
    let build = server.templates.get(&path[0]).and_then(|mut template| template.builds.remove(&path[1]));
    build.ok_or_else(|| Failure::not_found("the build was not found"))
}

fn show_build(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let Build { status, log, .. } = build_in(server, &asked)?;
    let lines = log.iter().skip(asked.query.get("logsOffset").and_then(|it| it.parse().ok()).unwrap_or(0));
    let entries =
        Vec::from_iter(lines.map(|(time, line)| json!({ "timestamp": time, "message": line, "level": "info" })));
    let (id, build_id) = (&asked.path[0], &asked.path[1]);
    let mut reply =
        json!({ "templateID": id, "buildID": build_id, "status": status.word(), "logs": [], "logEntries": entries });
    if let BuildStatus::Failed { step, message } = status {
        reply["reason"] = json!({ "step": step, "message": message });
    }
    Ok(json_response(StatusCode::OK, &reply))
}

/// The archive with the files of a `COPY`.
pub fn upload_at(server: &Server, hash: &str) -> Reply<PathBuf> {
    if !(1..=128).contains(&hash.len()) || !hash.chars().all(|c| c.is_ascii_hexdigit()) {
        return Err(Failure::invalid(format!("{hash:?} is no hash")));
    }
    Ok(Folder::path_in(server.client.home()).join("uploads").join(hash))
}

fn signature_of(server: &Server, hash: &str) -> String {
    guard::sha256(&format!("upload:{hash}:{}", server.key)).replace(['+', '/'], "-")
}

fn offer_upload(server: &Arc<Server>, Asked { path, headers, .. }: Asked) -> Reply<Response> {
    let (host, hash) = (guard::text(&headers, "host").unwrap_or_default(), &path[1]);
    let url = format!("http://{host}/uploads/{hash}?signature={}", signature_of(server, hash));
    Ok(json_response(StatusCode::CREATED, &json!({ "present": upload_at(server, hash)?.exists(), "url": url })))
}

async fn upload(State(server): State<Arc<Server>>, Path(hash): Path<String>, uri: Uri, body: Body) -> Reply<()> {
    if !guard::is_secret(guard::query(&uri).get("signature").map(String::as_str), &signature_of(&server, &hash)) {
        return Err(Failure::new(StatusCode::UNAUTHORIZED, "invalid signature"));
    }
    let (path, mut input) = (upload_at(&server, &hash)?, Incoming::of(body.into_data_stream()));
    let mut save = move || {
        let folder = path.parent().context("it is in a folder")?;
        std::fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        std::io::copy(&mut input, &mut draft)?;
        anyhow::Ok(draft.persist(&path).map(drop)?)
    };
    blocking(move || Ok(save()?)).await
}

fn show_alias(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (template, _) = if asked.path[0].contains(':') {
        ready(server, &asked.path[0])?
    } else {
        find(server, &asked.path[0]).map(|(it, _)| (it, String::new()))?
    };
    Ok(json_response(StatusCode::OK, &json!({ "templateID": template.id, "public": false })))
}

fn list_tags(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let Template { tags, builds, .. } = find(server, &asked.path[0])?.0;
    let describe =
        |(tag, id)| json!({ "tag": tag, "buildID": id, "createdAt": builds.get::<String>(id).map(|it| it.created_at) });
    Ok(json_response(StatusCode::OK, &tags.iter().map(describe).collect()))
}

fn assign_tags(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let Naming { target, tags, .. } = parse(&asked.body)?;
    let (template, build_id) = ready(server, &target)?;
    tags.iter().try_for_each(|tag| check_name(tag))?;
    retag(server, &template.id, |it| it.tags.extend(tags.iter().map(|tag| (tag.clone(), build_id.clone()))))?;
    Ok(json_response(StatusCode::CREATED, &json!({ "tags": tags, "buildID": build_id })))
}

fn remove_tags(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let Naming { name, tags, .. } = parse(&asked.body)?;
    let template = find_changeable(server, name.as_deref().unwrap_or_default())?;
    retag(server, &template.id, |it| it.tags.retain(|tag, _| !tags.contains(tag))).and_then(|()| done())
}

fn remove(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let template = find_changeable(server, &asked.path[0])?;
    retag(server, &template.id, |it| it.tags.clear())?;
    remove_image(server, &build::image_of(&template.id))?;
    server.templates.remove(&template.id).map_err(Into::into).and_then(|_| done())
}

fn list(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let describe = |Template { id, name, created_at, builds, .. }| {
        let (build_id, last) = builds.iter().max_by_key(|(_, build)| build.created_at)?;
        let names = Vec::from_iter(name);
        let template = json!({
            "templateID": id, "buildID": build_id, "buildStatus": last.status.word(), "buildCount": builds.len(),
            "names": names, "aliases": names, "public": false, "createdAt": created_at, "updatedAt": last.created_at,
            "cpuCount": std::thread::available_parallelism().map_or(1, usize::from),
            "memoryMB": last.defaults.memory_mb.unwrap_or_default(), "diskSizeMB": 0, "envdVersion": ENVD_VERSION,
            "createdBy": null, "lastSpawnedAt": null, "spawnCount": 0,
        });
        Some((created_at, id, template))
    };
    pages::page(&asked.query, server.templates.matching(|it| it.snapshot_of.is_none()).into_iter().filter_map(describe))
}

fn snapshot_json(Template { id, name, tags, builds, .. }: &Template) -> Value {
    let newest = tags.iter().max_by_key(|(_, build)| builds.get(*build).map(|it| it.created_at));
    let tag = newest.map_or(USUAL_TAG, |(tag, _)| tag);
    let names = Vec::from_iter(name.iter().map(|name| format!("{name}:{tag}")));
    json!({ "snapshotID": format!("{}:{tag}", name.as_ref().unwrap_or(id)), "names": names })
}

pub fn take_snapshot(server: &Arc<Server>, asked: Asked) -> Reply<Response> {
    let (sandbox, Naming { name, memory, .. }) = (sandboxes::find(server, &asked.path[0])?, parse(&asked.body)?);
    if name.as_ref().is_some_and(|name| find(server, name).is_ok_and(|(it, _)| it.snapshot_of.is_none())) {
        return Err(Failure::invalid("a template has that name"));
    }
    let (id, build_id) = add_build(server, name.as_deref(), Build::default())?;
    server.templates.change(&id, |it| it.snapshot_of = Some(sandbox.id.clone()))?;
    let mut fork = api::Fork::new(&sandbox.id, branch_of(&build_id));
    (fork.paused, fork.files_only) = (true, memory == Some(false));
    if let Err(error) = server.call(&fork) {
        let is_empty = server.templates.change(&id, |it| {
            it.builds.remove(&build_id);
            it.builds.is_empty()
        })?;
        if is_empty == Some(true) {
            server.templates.remove(&id)?;
        }
        return Err(error.into());
    }
    publish(server, &id, &build_id, sandbox.defaults)?;
    Ok(json_response(StatusCode::CREATED, &snapshot_json(&find(server, &id)?.0)))
}

fn list_snapshots(server: &Arc<Server>, Asked { query, .. }: Asked) -> Reply<Response> {
    let is_wanted = |it: &Template| {
        it.snapshot_of.as_ref().is_some_and(|sandbox| query.get("sandboxID").is_none_or(|wanted| wanted == sandbox))
            && !it.tags.is_empty()
            && query.get("name").is_none_or(|name| it.name.as_deref() == name.split(':').next())
    };
    let all = server.templates.matching(is_wanted);
    pages::page(&query, all.iter().map(|it| (it.created_at, it.id.clone(), snapshot_json(it))))
}
