//! Starts an agent in a new branch, and sends it messages.

use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Result, bail};
use coppice_machine::{AgentRecord, Audience, Caller, Life, MAX_UNSENT_BYTES, Turns};
use coppice_profiles::Setup;
use coppice_protocols::upstream::Upstreams;
use coppice_runtime::api::{Ended, Run, Say};
use coppice_runtime::{Error, api};
use coppice_trace::model::Order;
use coppice_trace::{Content, Event, OsText, Writer};
use rustix::event::{PollFd, PollFlags, poll};

use super::attach::Following;
use super::create::NewAgent;
use crate::daemon::Daemon;
use crate::history::revisions::check_free;
use crate::operations::attach::follow_agent;
use crate::operations::branches::describe;
use crate::operations::create::{create_on, create_with};
use crate::operations::start::{checked, checked_upstream, note_if_resting};
use crate::permissions::{AgentRequest, Prepared};

/// Input that comes without so long a gap is part of step 0, so that a fork of any step has it.
const INPUT_GAP: Duration = Duration::from_millis(30);
/// The gap for a detached run, which gets no input after step 0.
const LAST_INPUT_GAP: Duration = Duration::from_secs(1);
/// In input that the client has whole, a gap only means that the machine is busy.
const WHOLE_INPUT_GAP: Duration = Duration::from_secs(60);

const MAX_TRACED_FILES: usize = 10_000;

/// Reads the input up to its first gap. Also tells whether it has ended.
fn read_ahead(input: &OwnedFd, gap: Duration) -> Result<(Vec<u8>, bool)> {
    let mut bytes = Vec::new();
    while bytes.len() < MAX_UNSENT_BYTES && poll(&mut [PollFd::new(input, PollFlags::IN)], Some(&gap.try_into()?))? == 1
    {
        bytes.reserve(64 << 10);
        if rustix::io::read(input, rustix::buffer::spare_capacity(&mut bytes))? == 0 {
            return Ok((bytes, true));
        }
    }
    Ok((bytes, false))
}

/// What a made-up name starts with: the program's own, as far as a branch can have that.
fn stem_for(program: &OsText) -> String {
    let name = program.path().file_stem().unwrap_or_default().to_string_lossy();
    let stem = String::from_iter(name.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).take(40));
    Some(stem).filter(|stem| stem.starts_with(char::is_alphanumeric)).unwrap_or_else(|| "run".to_owned())
}

pub fn run(daemon: &Daemon, request: Run, caller: &dyn Caller) -> Result<Ended> {
    let Run {
        mut branch,
        program,
        launcher,
        from,
        upstream,
        budget,
        orders,
        traced_files,
        no_cache_marks,
        terminal,
        has_screen,
        detach,
        has_input,
        is_input_whole,
    } = request;
    let mut orders: Vec<_> = orders.into_iter().map(checked).collect::<Result<_, _>>()?;
    if traced_files.len() > MAX_TRACED_FILES || traced_files.iter().any(|file| file.path().is_relative()) {
        bail!(Error::invalid(format!("a run can trace {MAX_TRACED_FILES} files, each by its absolute path")));
    }
    if program.first().is_none_or(|name| name.is_empty())
        || program.iter().chain(&launcher).any(|word| word.bytes().contains(&0))
    {
        bail!(Error::invalid("an agent needs a program, and no argument can contain a NUL byte"));
    }
    let upstream = upstream.as_deref().map(checked_upstream).transpose()?;
    let keys = Upstreams::parse(upstream.as_deref())?.keys_among(&caller.keys());
    if let Some((name, _)) = branch.env.iter().find(|(_, value)| keys.appear_in(value.bytes())) {
        let error = Error::invalid(format!("--env {name} would put your key into the sandbox and the store"));
        bail!(error.hint("leave it out: the agent gets a placeholder, and the gateway adds the key"));
    }
    let made_up = branch.name.is_empty().then(|| daemon.branches.get_unused(&stem_for(&program[0]))).transpose()?;
    if let Some(made_up) = &made_up {
        branch.name = made_up.name().to_owned();
        caller.tell(api::Update::Named { branch: branch.name.clone() });
    }
    check_free(&daemon.store, &branch.name)?;
    branch.program.clone_from(&program);
    let request = AgentRequest::new(&branch, upstream.clone(), terminal.is_some());
    for order in &mut orders {
        if let Order::Recall { masks, .. } = order {
            masks.extend(request.masks(caller)?);
        }
    }

    let (name, mut input) = (branch.name.clone(), has_input.then(|| caller.open_input()).transpose()?);
    let subscription = daemon.branches.get(&name).subscribers.subscribe(match (detach, has_screen) {
        (true, _) => Audience::Waiter,
        (false, true) => Audience::Screen,
        (false, false) => Audience::Reader,
    });
    // Before any lock is taken, since the client decides how long this lasts.
    let piped = input.as_ref().filter(|_| terminal.is_none());
    let gap = match (is_input_whole, detach) {
        (true, _) => WHOLE_INPUT_GAP,
        (false, true) => LAST_INPUT_GAP,
        (false, false) => INPUT_GAP,
    };
    let ahead = piped.map(|input| read_ahead(input, gap));
    let (bytes, has_ended) = ahead.transpose()?.unwrap_or((Vec::new(), terminal.is_none()));
    if detach && !has_ended && terminal.is_none() {
        caller.warn(format!("the input had not ended, and a detached agent gets only its first {} bytes", bytes.len()));
    }
    input.take_if(|_| has_ended);
    let mut store_agent = |writer: &mut Writer, prepared: Option<Prepared>| {
        let (profile, setup) = prepared.map(|prepared| (prepared.name, prepared.setup)).unzip();
        let setup = setup.unwrap_or_else(|| Setup { program: program.clone(), ..Setup::default() });
        let upstream = setup.upstream.or(upstream.clone());
        let record = AgentRecord {
            program: [launcher.clone(), setup.program].concat(),
            profile: setup.applied,
            turns: Turns::new(&program, &bytes),
            picture: None,
            terminal,
            life: Life::Unborn,
            input: Content::store(writer, &bytes)?,
            unopened: traced_files.clone(),
            is_input_open: terminal.is_some() || !has_ended && !detach,
            gateway: coppice_gateway::State::new(
                !no_cache_marks,
                upstream.clone().map(|url| Order::Upstream { url }).into_iter().chain([Order::Budget(budget)]),
            ),
        };
        Ok((
            writer.save(&record)?,
            Event::AgentStarted { program: program.clone(), upstream, profile, has_login: setup.has_login },
        ))
    };
    let (in_use, agent) = (daemon.store.in_use(), NewAgent { request, store: &mut store_agent, orders });
    match from {
        Some(rev) => create_on(daemon, &rev, branch, agent, caller)?,
        None => create_with(daemon, branch, Some(agent), caller)?,
    };
    drop(in_use);
    if detach {
        return Ok(Ended { status: None });
    }
    caller.tell(api::Update::Attached { has_terminal: terminal.is_some() });
    follow_agent(daemon, Following { name, subscription, input, owns_agent: true }, caller)
}

pub fn say(daemon: &Daemon, Say { branch, text }: Say, caller: &dyn Caller) -> Result<api::Branch> {
    let order = checked(Order::Say { text })?;
    let guard = daemon.branches.lock(&branch)?;
    guard.branch().check_agent(&guard.head()?)?;
    guard.steer(vec![order])?;
    describe(daemon, &guard.head()?).inspect(|branch| note_if_resting(branch, caller))
}
