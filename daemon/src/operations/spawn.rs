//! Starts commands that run side by side, follows them, and passes on what clients send them.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytesize::ByteSize;
use coppice_machine::{Caller, Follower, Pause, Program, Recording, check_hook};
use coppice_runtime::Error;
use coppice_runtime::api::{Actor, Following, Join, Joined, ListSpawned, SendTo, Spawn, Step, Update};
use coppice_trace::effect::Reversibility;
use coppice_trace::spawned::{Exited, Sent, Spawned};
use coppice_trace::{AnyId, Event, Id, OsText, Output};
use rustix::event::{PollFd, PollFlags};

use super::gate::{self, Passage};
use super::read::ToCaller;
use crate::branch::{Beside, REFUSED_STATUS, warnings_about};
use crate::daemon::Daemon;
use crate::history::services::place_of;
use crate::history::spawned::Past;

/// How often to look whether a client, or a command's input, has caught up.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
const HIGHEST_SIGNAL: i32 = 64;

/// A program's words as one line. That of a shell which only runs a line is that line.
fn line_of(words: &[OsText]) -> Result<OsText> {
    let text = Vec::from_iter(words.iter().map(OsText::to_string));
    Ok(match Vec::from_iter(text.iter().map(String::as_str))[..] {
        ["bash" | "/bin/bash" | "sh" | "/bin/sh", "-c" | "-lc", _] | ["bash" | "/bin/bash", "-l", "-c", _] => {
            words[words.len() - 1].clone()
        }
        ref words => shlex::try_join(words.iter().copied())?.into(),
    })
}

fn check(Spawn { command, program, cwd, env, mark, .. }: &Spawn) -> Result<()> {
    if command.is_some() != program.is_empty() {
        bail!(Error::invalid("give either a command or a program"));
    }
    if command.iter().chain(program).chain(cwd).chain(env.values()).any(|text| text.bytes().contains(&0)) {
        bail!(Error::invalid("a command, its folder and its variables can't contain a NUL byte"));
    }
    if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
        bail!(Error::invalid(format!("{name:?} can't name a variable")));
    }
    match mark {
        Some(Reversibility::Compensable { undo }) => Ok(check_hook(undo, "undo action")?),
        _ => Ok(()),
    }
}

/// Starts what `spawned` describes, but for its pid.
pub(super) fn start(
    daemon: &Daemon,
    beside: &Beside,
    spawned: Spawned,
    own_variables: BTreeMap<String, OsText>,
) -> Result<(Spawned, Arc<Follower>)> {
    let (machine, actor) = (&beside.machine, Actor { user: spawned.user.clone(), service: spawned.service.clone() });
    let (place, workdir) = place_of(&daemon.store, machine, &actor)?;
    let (ids, is_a_line) = (machine.policy.ids(), spawned.program.is_empty());
    if let Some(user) = place.user.as_ref().map(|user| AnyId::User(user.uid)).filter(|user| ids.lacks(*user)) {
        beside.record(Event::UserLacking { reason: format!("had a command try to become {}", ids.explain(user)) });
    }
    let program = Program {
        place,
        words: if is_a_line { vec![spawned.command.clone()] } else { spawned.program.clone() },
        is_a_line,
        cwd: spawned.cwd.as_ref().map(|cwd| workdir.join(cwd).into()),
        granted_variables: machine.policy.granted.env.clone(),
        own_variables,
        has_terminal: spawned.terminal.is_some(),
    };
    machine.spawned.spawn(spawned, program)
}

pub fn spawn(daemon: &Daemon, request: Spawn, caller: &dyn Caller) -> Result<Joined> {
    check(&request)?;
    let Spawn {
        branch,
        command,
        program,
        cwd,
        env,
        user,
        service,
        timeout_ms,
        terminal,
        has_input,
        tag,
        mark,
        following,
    } = request;
    let command = command.map_or_else(|| line_of(&program), Ok)?;
    let mark = match gate::ask(daemon, &branch, command.clone(), caller)? {
        Passage::Allowed(of_gates) => Reversibility::strongest(mark.into_iter().chain(of_gates)).unwrap_or_default(),
        Passage::Refused(refusal, step) => {
            return Ok(Joined { status: Some(REFUSED_STATUS), step, refusal: Some(refusal), ..Joined::default() });
        }
        Passage::Answered(answer, _, step) => {
            caller.tell(Update::Stdout { data: answer.output.into() });
            return Ok(Joined {
                status: Some(answer.status.unwrap_or_default().min(255).into()),
                step,
                ..Joined::default()
            });
        }
    };
    let mut seed = [0; 16];
    rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
    let (id, variables) = (Id::of(&seed).short(), env.keys().cloned().collect());
    let terminal = terminal.map(|size| (size.rows, size.columns));
    let spawned = Spawned {
        id,
        pid: 0,
        command,
        program,
        cwd,
        variables,
        user,
        service,
        timeout_ms,
        terminal,
        has_input,
        tag,
        after_ms: 0,
        mark,
    };
    daemon.branches.look_at_the_host_afresh(&branch)?;
    let (spawned, follower) = daemon.branches.beside(&branch, caller, |beside| start(daemon, &beside, spawned, env))?;
    announce(&spawned, caller);
    match following {
        Following::Background => Ok(Joined { id: spawned.id, pid: spawned.pid, ..Joined::default() }),
        _ => follow(daemon, &branch, &spawned, follower, following == Following::Foreground, caller),
    }
}

fn announce(Spawned { id, pid, terminal, tag, .. }: &Spawned, caller: &dyn Caller) {
    caller.tell(Update::Joined { id: id.clone(), pid: *pid, has_terminal: terminal.is_some(), tag: tag.clone() });
}

fn ended(spawned: &Spawned, Exited { status, timed_out, .. }: Exited, step: Option<Step>) -> Joined {
    let refusal = step.as_ref().and_then(Step::refusal).filter(|refusal| refusal.was_undone);
    let status = Some(if refusal.is_some() { REFUSED_STATUS } else { status });
    Joined { id: spawned.id.clone(), pid: spawned.pid, status, timed_out, step, refusal }
}

fn lost(name: &str, id: &str) -> Error {
    Error::conflict(format!("the command {id} is gone, since {name} has been put back or ended without it"))
        .hint("if the step that it went back to has the command, join that again")
}

/// Sends a command's output until it ends. It holds no lock while the client is behind.
fn follow(
    daemon: &Daemon,
    name: &str,
    spawned: &Spawned,
    follower: Arc<Follower>,
    is_foreground: bool,
    caller: &dyn Caller,
) -> Result<Joined> {
    let (id, branch, hung_up) = (&spawned.id, daemon.branches.get(name), caller.hung_up().fd()?);
    let limit = daemon.settings.lock().output_limit.filter(|_| is_foreground && spawned.terminal.is_none());
    let (end, mut printed) = (|| branch.machine().inspect(|machine| machine.spawned.end(id)), 0);
    let _running = branch.keep_running();
    let exited = loop {
        follower.news.wait(&[PollFd::new(&hung_up, PollFlags::IN)], None)?;
        caller.await_room();
        if caller.hung_up().is_set() {
            is_foreground.then(end);
            bail!(Error::conflict("the client has left"));
        }
        let (output, pause) = follower.take();
        for update in output {
            if let Update::Stdout { data } | Update::Stderr { data } = &update {
                printed += data.len() as u64;
            }
            caller.tell(update);
        }
        if let Some(most) = limit.filter(|most| printed > *most) {
            end();
            let error = Error::failed(format!("the command was ended at the output limit of {}", ByteSize(most)));
            bail!(error.hint("send its output to a file, or raise `coppice config output-limit`"));
        }
        match pause {
            None => {}
            Some(Pause::Exited(exited)) => break exited,
            Some(Pause::FellBehind) => {
                bail!(Error::conflict("this client fell too far behind another of that command"))
            }
            Some(Pause::Suspended) => {
                let is_back =
                    |beside: Beside| Ok(beside.machine.spawned.printed(id).is_some() || follower.news.is_set());
                ensure!(daemon.branches.beside(name, caller, is_back)?, lost(name, id));
            }
            Some(Pause::Lost) => bail!(lost(name, id)),
        }
    };
    let step = branch.step_of_exit(id, caller).map_err(|error| {
        let status = exited.status;
        error.context(format!(
            "the command ended with status {status}, but its step could not be stored (the next one will hold its work)"
        ))
    })?;
    step.iter().flat_map(|step| warnings_about(&step.commit, |_| true)).for_each(|warning| caller.warn(warning));
    Ok(ended(spawned, exited, step))
}

pub fn join(daemon: &Daemon, Join { branch: name, id, only_new }: Join, caller: &dyn Caller) -> Result<Joined> {
    // One whose exit is in a step needs no running branch.
    let (mut past, mut recent, mut follower) =
        (daemon.branches.existing(&name)?.past_of(&id, false)?, Default::default(), None);
    if past.step.is_none() {
        (past, (recent, follower)) = daemon.branches.beside(&name, caller, |beside| {
            let live = beside.machine.spawned.follow(&id)?;
            Ok((beside.past_of(&id, false)?, live))
        })?;
    }
    let Past { spawned, printed, exited, step } = past;
    let spawned = spawned.ok_or_else(|| Error::not_found(format!("{name} has no command {id}")))?;
    announce(&spawned, caller);
    if !only_new {
        let wraps: [fn(Vec<u8>) -> Update; 2] = [|data| Update::Stdout { data }, |data| Update::Stderr { data }];
        let mut unrecorded = 0;
        for (Output { content, omitted }, wrap) in
            printed.into_iter().flat_map(|streams| streams.into_iter().zip(wraps))
        {
            content.copy_to(&*daemon.store, &mut ToCaller(caller, wrap))?;
            unrecorded += omitted;
        }
        for (Recording { bytes, omitted }, wrap) in recent.into_iter().zip(wraps) {
            ToCaller(caller, wrap).write_all(&bytes)?;
            unrecorded += omitted;
        }
        if unrecorded > 0 {
            caller.warn(format!("{} of what the command has printed weren't recorded", ByteSize(unrecorded)));
        }
    }
    match (follower, exited) {
        (Some(follower), _) => follow(daemon, &name, &spawned, follower, false, caller),
        (_, Some(exited)) if step.is_some() => Ok(ended(&spawned, exited, step)),
        (_, Some(exited)) => Ok(ended(&spawned, exited, daemon.branches.get(&name).step_of_exit(&id, caller)?)),
        _ => bail!(lost(&name, &id)),
    }
}

pub fn send(daemon: &Daemon, request: SendTo, caller: &dyn Caller) -> Result<()> {
    let SendTo { branch, id, size, input, ends_input, signal } = request;
    let input =
        BASE64_STANDARD.decode(input).map_err(|error| Error::invalid(format!("the input is no base64: {error}")))?;
    if let Some(signal) = signal.filter(|signal| !(1..=HIGHEST_SIGNAL).contains(signal)) {
        bail!(Error::invalid(format!("{signal} is no signal")));
    }
    let size = size.map(|size| (size.rows, size.columns));
    let sent = Sent { ends_input, size, signal, ..Sent::default() };
    while !daemon.branches.beside(&branch, caller, |beside| beside.machine.spawned.send(&id, sent, &input))? {
        ensure!(!caller.hung_up().is_set(), "the client left while the command didn't read");
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}

pub fn list(daemon: &Daemon, ListSpawned { branch }: ListSpawned, caller: &dyn Caller) -> Result<Vec<Spawned>> {
    daemon.branches.beside(&branch, caller, |beside| Ok(beside.machine.spawned.list()))
}
