//! `envd`'s processes, which are a branch's spawned commands.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use coppice_runtime::OsText;
use coppice_runtime::api::{self, Following, Joined, Operation, Update};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{Call, next_message, only_message, streaming, unary};
use super::failure::Failure;
use super::transfer::Incoming;
use super::{Reply, Server};

pub fn routes() -> Router<Arc<Server>> {
    let keepalive = || Some(json!({ "event": { "keepalive": {} } }));
    Router::new()
        .route("/process.Process/Start", streaming(start, keepalive()))
        .route("/process.Process/Connect", streaming(connect, keepalive()))
        .route("/process.Process/StreamInput", streaming(stream_input, None))
        .route("/process.Process/List", unary(list))
        .route("/process.Process/Update", unary(send))
        .route("/process.Process/SendInput", unary(send))
        .route("/process.Process/SendSignal", unary(send))
        .route("/process.Process/CloseStdin", unary(|call, sent| send(call, Sent { ends_input: true, ..sent })))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u16,
    cols: u16,
}

impl From<Pty> for api::Size {
    fn from(Pty { size: Size { rows, cols } }: Pty) -> Self {
        Self { rows, columns: cols }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Selector {
    pid: Option<i32>,
    tag: Option<String>,
}

/// Any request about a process that is running.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Sent {
    process: Selector,
    /// In base64, under `stdin` or `pty`.
    input: BTreeMap<String, String>,
    pty: Option<Pty>,
    signal: Option<Value>,
    #[serde(skip)]
    ends_input: bool,
}

fn id_of(call: &Call, Selector { pid, tag }: &Selector) -> Reply<String> {
    let running = call.ask(&api::ListSpawned::new(call.branch()))?;
    let found = running.into_iter().rfind(|it| Some(it.pid) == *pid || tag.is_some() && it.tag == *tag);
    let name = pid.map_or_else(|| format!("tag {}", tag.as_deref().unwrap_or_default()), |pid| format!("pid {pid}"));
    Ok(found.ok_or_else(|| Failure::not_found(format!("process with {name} not found")))?.id)
}

fn relay(call: &Call, request: &impl Operation<Reply = Joined>) -> Reply<()> {
    let (event, mut output) = (|event: Value| call.send(&json!({ "event": event })), None);
    let joined = OnceCell::new();
    let mut pass_on = |update| {
        let (name, data) = match update {
            Update::Joined { id, pid, has_terminal, .. } => {
                if joined.set(id).is_err() {
                    return Ok(());
                }
                output = Some(if has_terminal { "pty" } else { "stdout" });
                return event(json!({ "start": { "pid": pid } }));
            }
            Update::Stdout { data } => (output, data),
            Update::Stderr { data } => (Some("stderr"), data),
            _ => return Ok(()),
        };
        // A gate has answered in its place.
        if name.is_none() {
            output = Some("stdout");
            event(json!({ "start": { "pid": 0 } }))?;
        }
        event(json!({ "data": { name.unwrap_or("stdout"): BASE64_STANDARD.encode(data) } }))
    };
    let mut ended = call.follow(request, None, &mut pass_on);
    // A rollback, as after a review's refusal, may have brought the command back.
    while let (Err(Failure { status: StatusCode::UNPROCESSABLE_ENTITY, .. }), Some(id)) = (&ended, joined.get())
        && call.ask(&api::ListSpawned::new(call.branch())).is_ok_and(|running| running.iter().any(|it| it.id == *id))
    {
        let mut join = api::Join::new(call.branch(), id);
        join.only_new = true;
        ended = call.follow(&join, None, &mut pass_on);
    }
    let Joined { status, timed_out, refusal, .. } = ended.map_err(|failure| match failure.status {
        StatusCode::UNPROCESSABLE_ENTITY | StatusCode::BAD_GATEWAY if output.is_some() => {
            let cause = "the sandbox was killed or reached its end of life, or was paused or rolled back";
            Failure::new(StatusCode::BAD_GATEWAY, format!("{}: {cause}", failure.message))
        }
        _ => failure,
    })?;
    if let Some(refusal) = refusal {
        return Err(Failure::refused(&refusal));
    }
    if timed_out {
        return Err(Failure::new(StatusCode::GATEWAY_TIMEOUT, "the command has timed out"));
    }
    let (code, words) = (status.unwrap_or_default(), format!("exit status {}", status.unwrap_or_default()));
    let mut end = json!({ "exitCode": code, "exited": true, "status": words });
    if code != 0 {
        end["error"] = words.into();
    }
    Ok(event(json!({ "end": end })).map_err(anyhow::Error::from)?)
}

fn start(call: &Call, input: &mut Incoming) -> Reply<()> {
    let (Start { process: Config { cmd, args, envs, cwd }, pty, tag, stdin }, sandbox) =
        (only_message(input)?, &call.visit.sandbox);
    call.check_user()?;
    let own = [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &sandbox.id), ("E2B_TEMPLATE_ID", &sandbox.template_id)];
    let env =
        own.map(|(name, value)| (name.to_owned(), value.to_owned())).into_iter().chain(sandbox.defaults.env.clone());
    let mut spawn = api::Spawn::new(call.branch());
    spawn.program = [cmd].into_iter().chain(args).map(OsText::from).collect();
    spawn.env = env.chain(envs).map(|(name, value)| (name, value.into())).collect();
    spawn.cwd = cwd.filter(|cwd| !cwd.is_empty()).map(|cwd| call.visit.path(&cwd).into());
    (spawn.user, spawn.terminal, spawn.tag) = (call.visit.actor.user.clone(), pty.map(Into::into), tag);
    // As under `envd`, the deadline of the call is that of the process, and old SDKs always have input.
    (spawn.timeout_ms, spawn.has_input, spawn.following) = (call.timeout_ms, stdin != Some(false), Following::Joined);
    relay(call, &spawn)
}

fn connect(call: &Call, input: &mut Incoming) -> Reply<()> {
    let mut join = api::Join::new(call.branch(), id_of(call, &only_message::<Sent>(input)?.process)?);
    join.only_new = true;
    relay(call, &join)
}

fn send_to(call: &Call, id: &str, Sent { input, pty, signal, ends_input, .. }: Sent) -> Reply<Value> {
    let mut request = api::SendTo::new(call.branch(), id);
    request.signal = match signal {
        None => None,
        Some(signal) if signal == "SIGNAL_SIGKILL" || signal == 9 => Some(9),
        Some(signal) if signal == "SIGNAL_SIGTERM" || signal == 15 => Some(15),
        Some(other) => return Err(Failure::unsupported(format!("the signal {other}"))),
    };
    (request.input, request.size, request.ends_input) =
        (input.into_values().next().unwrap_or_default(), pty.map(Into::into), ends_input);
    call.ask(&request).map(|()| json!({}))
}

fn send(call: &Call, sent: Sent) -> Reply<Value> {
    send_to(call, &id_of(call, &sent.process)?, sent)
}

fn stream_input(call: &Call, input: &mut Incoming) -> Reply<()> {
    let mut id = None;
    while let Some(mut event) = next_message::<BTreeMap<String, Sent>>(input)? {
        id = event.get("start").map(|start| id_of(call, &start.process)).transpose()?.or(id);
        if let Some(data) = event.remove("data") {
            send_to(
                call,
                id.as_ref().ok_or_else(|| Failure::invalid("input came before its process was named"))?,
                data,
            )?;
        }
    }
    Ok(call.send(&json!({})).map_err(anyhow::Error::from)?)
}

fn list(call: &Call, _: Value) -> Reply<Value> {
    let describe = |it: coppice_runtime::spawned::Spawned| {
        let words = if it.program.is_empty() { vec!["bash".into(), "-c".into(), it.command] } else { it.program };
        let words = Vec::from_iter(words.iter().map(OsText::to_string));
        json!({ "pid": it.pid, "tag": it.tag, "config": { "cmd": words[0], "args": words[1..], "cwd": it.cwd.map(|cwd| cwd.to_string()) } })
    };
    Ok(
        json!({ "processes": Vec::from_iter(call.ask(&api::ListSpawned::new(call.branch()))?.into_iter().map(describe)) }),
    )
}
