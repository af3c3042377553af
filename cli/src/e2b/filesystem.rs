//! `envd`'s calls on files and folders, but for their bytes.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::{Arc, mpsc};

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use coppice_runtime::api::{self, FileChange, FileEntry, FileKind, Update};
use coppice_runtime::spawned::Edit;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{Call, only_message, streaming, unary};
use super::failure::Failure;
use super::transfer::Incoming;
use super::{Reply, Server};
use crate::loopback::random_hex;

/// What comes before a metadata key in a file's attribute.
pub const METADATA: &str = "e2b.";
const MAX_UNREAD_EVENTS: usize = 100_000;

/// The watches that clients poll, by their sandboxes and ids.
pub type Watchers = HashMap<(String, String), Watcher>;

pub struct Watcher {
    /// A failure is the last.
    events: Arc<Mutex<Vec<Reply<Value>>>>,
    /// The folder, if each event is to have its entry. That is looked up at the poll, since it waits for any step.
    described: Option<String>,
    /// Dropping it ends the watch.
    _client: tokio::sync::mpsc::Receiver<axum::body::Bytes>,
}

pub fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/filesystem.Filesystem/Stat", unary(|call, it: Asked| Ok(entry_reply(call, &stat(call, &it.path)?))))
        .route("/filesystem.Filesystem/ListDir", unary(list))
        .route("/filesystem.Filesystem/MakeDir", unary(make_folder))
        .route("/filesystem.Filesystem/Move", unary(rename))
        .route("/filesystem.Filesystem/Remove", unary(remove))
        .route("/filesystem.Filesystem/WatchDir", streaming(stream_changes, Some(json!({ "keepalive": {} }))))
        .route("/filesystem.Filesystem/CreateWatcher", unary(add_watcher))
        .route("/filesystem.Filesystem/GetWatcherEvents", unary(poll_watcher))
        .route("/filesystem.Filesystem/RemoveWatcher", unary(remove_watcher))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Asked {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

pub fn name_of(entry: &FileEntry) -> String {
    entry.path.path().file_name().unwrap_or("/".as_ref()).to_string_lossy().into_owned()
}

pub fn metadata_of(entry: &FileEntry) -> BTreeMap<&str, &String> {
    entry.attributes.iter().filter_map(|(name, value)| Some((name.strip_prefix(METADATA)?, value))).collect()
}

fn describe(call: &Call, entry: &FileEntry) -> Value {
    let FileEntry { path, kind, target, size, mode, user, group, modified_ns, .. } = entry;
    let (kind, letter) = match kind {
        FileKind::File => ("FILE_TYPE_FILE", '-'),
        FileKind::Folder => ("FILE_TYPE_DIRECTORY", 'd'),
        FileKind::Other => ("FILE_TYPE_UNSPECIFIED", '-'),
    };
    let bits =
        "rwxrwxrwx".chars().enumerate().map(|(place, letter)| if mode & (0o400 >> place) == 0 { '-' } else { letter });
    // On the host's files, the one user goes by E2B's name.
    let defaults = &call.visit.sandbox.defaults;
    let is_own = !defaults.is_on_image && entry.uid == rustix::process::geteuid().as_raw();
    let mut described = json!({
        "name": name_of(entry),
        "type": kind,
        "path": path.to_string(),
        "size": size.to_string(),
        "mode": mode & 0o777,
        "permissions": String::from_iter([if target.is_some() { 'L' } else { letter }].into_iter().chain(bits)),
        "owner": if is_own { &defaults.user } else { user },
        "group": if is_own { &defaults.user } else { group },
        "modifiedTime": jiff::Timestamp::from_nanosecond((*modified_ns).into()).unwrap_or_default(),
        "metadata": metadata_of(entry),
    });
    if let Some(target) = target {
        let whole = std::path::PathBuf::from_iter(path.path().with_file_name("").join(target.path()).components());
        (described["isSymlink"], described["symlinkTarget"]) = (true.into(), whole.to_string_lossy().into());
    }
    described
}

fn entry_reply(call: &Call, entry: &FileEntry) -> Value {
    json!({ "entry": describe(call, entry) })
}

fn entries(call: &Call, path: &str, depth: u32) -> Reply<Vec<FileEntry>> {
    let mut request = api::ListFiles::new(call.branch(), call.visit.path(path));
    (request.depth, request.actor) = (depth, call.visit.file_actor());
    call.ask(&request)
}

pub fn stat(call: &Call, path: &str) -> Reply<FileEntry> {
    entries(call, path, 0)?.pop().ok_or_else(|| Failure::not_found(format!("{path} doesn't exist")))
}

pub fn edit(call: &Call, edit: Edit, input: Option<Box<dyn io::Read + Send>>) -> Reply<Option<FileEntry>> {
    let mut request = api::EditFiles::new(call.branch(), vec![edit]);
    request.actor = call.visit.file_actor();
    let mut done = call.follow(&request, input, |_| Ok(()))?;
    done.refusal.map_or(Ok(done.entries.pop()), |refusal| Err(Failure::refused(&refusal)))
}

fn edit_reply(call: &Call, change: Edit) -> Reply<Value> {
    Ok(edit(call, change, None)?.map_or(json!({}), |entry| entry_reply(call, &entry)))
}

fn list(call: &Call, Asked { path, depth, .. }: Asked) -> Reply<Value> {
    Ok(json!({ "entries": Vec::from_iter(entries(call, &path, depth.max(1))?.iter().map(|it| describe(call, it))) }))
}

fn make_folder(call: &Call, Asked { path, .. }: Asked) -> Reply<Value> {
    call.check_user()?;
    if stat(call, &path).is_ok_and(|found| found.kind == FileKind::Folder) {
        return Err(Failure::new(StatusCode::CONFLICT, format!("directory already exists: {path}")));
    }
    edit_reply(call, Edit::MakeFolder { path: call.visit.path(&path).into(), owner: call.visit.owner() })
}

fn rename(call: &Call, Asked { path, destination, .. }: Asked) -> Reply<Value> {
    edit_reply(call, Edit::Move { path: call.visit.path(&path).into(), to: call.visit.path(&destination).into() })
}

fn remove(call: &Call, Asked { path, .. }: Asked) -> Reply<Value> {
    if path.is_empty() {
        return Err(Failure::invalid("the path is empty"));
    }
    edit_reply(call, Edit::Remove { path: call.visit.path(&path).into() })
}

fn with_entry(call: &Call, folder: Option<&String>, mut event: Value) -> Value {
    let path = folder.zip(event["name"].as_str()).map(|(folder, name)| format!("{folder}/{name}"));
    if let Some(Ok(entry)) = path.map(|path| stat(call, &path)) {
        event["entry"] = describe(call, &entry);
    }
    event
}

/// `tell` is given None once the watch has begun, and then each event.
fn watch(call: &Call, asked: &Asked, mut tell: impl FnMut(Option<Value>) -> io::Result<()>) -> Reply<()> {
    let top = call.visit.path(&asked.path);
    let mut request = api::WatchFiles::new(call.branch(), &*top);
    (request.is_recursive, request.actor) = (asked.recursive, call.visit.file_actor());
    // A call can't be made from within another, so this one has a thread.
    let (updates, received) = mpsc::sync_channel(64);
    std::thread::scope(|scope| {
        let follow = move || call.follow(&request, None, |update| updates.send(update).map_err(io::Error::other));
        let watching = std::thread::Builder::new().spawn_scoped(scope, follow).map_err(anyhow::Error::from)?;
        let told = received.into_iter().try_for_each(|update| {
            let Update::FileChanged { path, change } = update else { return tell(None) };
            let kind = match change {
                FileChange::Created => "CREATE",
                FileChange::Written => "WRITE",
                FileChange::Removed => "REMOVE",
                FileChange::MovedAway => "RENAME",
                FileChange::Retouched => "CHMOD",
            };
            let event = json!({ "name": path.to_string(), "type": format!("EVENT_TYPE_{kind}") });
            tell(Some(with_entry(call, asked.include_entry.then_some(&top), event)))
        });
        let watched = watching.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        told.map_err(|cause| Failure::new(StatusCode::INSUFFICIENT_STORAGE, cause.to_string())).and(watched)
    })
}

fn stream_changes(call: &Call, input: &mut Incoming) -> Reply<()> {
    watch(call, &only_message(input)?, |event| {
        call.send(&event.map_or(json!({ "start": {} }), |it| json!({ "filesystem": it })))
    })
}

fn add_watcher(call: &Call, mut asked: Asked) -> Reply<Value> {
    let described = std::mem::take(&mut asked.include_entry).then(|| call.visit.path(&asked.path));
    let (own, client) = Call::new(call.server.clone(), call.visit.clone(), &HeaderMap::new());
    let (events, (begun, has_begun)) = (Arc::new(Mutex::new(Vec::new())), mpsc::channel());
    let (id, watcher) = (random_hex(20)?, Watcher { events: events.clone(), described, _client: client });
    let work = move || {
        let watched = watch(&own, &asked, |event| match event {
            None => begun.send(()).map_err(io::Error::other),
            Some(_) if events.lock().len() >= MAX_UNREAD_EVENTS => Err(io::Error::other("too many events are unread")),
            Some(event) => {
                events.lock().push(Ok(event));
                Ok(())
            }
        });
        events.lock().extend(watched.err().map(Err));
    };
    std::thread::Builder::new().spawn(work).map_err(anyhow::Error::from)?;
    if has_begun.recv().is_err() {
        return watcher.events.lock().pop().unwrap_or(Err(Failure::gone()));
    }
    let mut watchers = call.server.watchers.lock();
    watchers.retain(|(sandbox, _), _| call.server.sandboxes.get(sandbox).is_some());
    watchers.insert((call.branch().to_owned(), id.clone()), watcher);
    Ok(json!({ "watcherId": id }))
}

fn no_watcher(id: &str) -> Failure {
    Failure::not_found(format!("watcher with id {id} not found"))
}

fn poll_watcher(call: &Call, Asked { watcher_id, .. }: Asked) -> Reply<Value> {
    let (events, described) = {
        let watchers = call.server.watchers.lock();
        let watcher =
            watchers.get(&(call.branch().to_owned(), watcher_id.clone())).ok_or_else(|| no_watcher(&watcher_id))?;
        let mut events = watcher.events.lock();
        if let Some(Err(failure)) = events.first() {
            return Err(Failure::new(failure.status, &failure.message));
        }
        (Vec::from_iter(events.extract_if(.., |event| event.is_ok()).flatten()), watcher.described.clone())
    };
    Ok(json!({ "events": Vec::from_iter(events.into_iter().map(|event| with_entry(call, described.as_ref(), event))) }))
}

fn remove_watcher(call: &Call, Asked { watcher_id, .. }: Asked) -> Reply<Value> {
    let removed = call.server.watchers.lock().remove(&(call.branch().to_owned(), watcher_id.clone()));
    removed.map(|_| json!({})).ok_or_else(|| no_watcher(&watcher_id))
}
