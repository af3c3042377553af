//! Pid 1 of a running sandbox. It reaps orphans, and starts what the daemon asks for. When the daemon goes, it goes, and the
//! sandbox with it.

use std::collections::VecDeque;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use coppice_policy::Policy;
use coppice_trace::LogFailure;

use super::children::Children;
use super::services::Services;
use super::{Channel, FromInit, ToInit, describe, launch};
use crate::sys;

const MAX_UNWATCHED: usize = 4096;

fn tell_exit(pipe: OwnedFd, status: i32) {
    rustix::io::write(pipe, &[status as u8]).or_debug("tell of an exit");
}

/// Answers on a request's own channel. Gives that back with the child's pid, for its status.
fn tell_start(report: Option<OwnedFd>, started: Result<i32>) -> Option<(i32, OwnedFd)> {
    let (report, started) = (Channel::from(report?), started.map_err(coppice_runtime::Error::from));
    report.send(&serde_json::to_string(&started).ok()?, &[]).or_debug("tell of a start");
    Some((started.ok()?, report.into()))
}

pub fn serve(channel: &Channel, policy: &Policy, mut shell: Option<i32>, mut services: Option<Services>) -> Result<()> {
    // Each child whose status goes to a pipe.
    let (children, mut watched) = (Children::watch()?, Vec::<(i32, OwnedFd)>::new());
    let reply =
        |reply: Result<FromInit>| channel.send(&reply.unwrap_or_else(|it| FromInit::Failed(describe(&it))), &[]);
    // The first round reaps without waiting, since a child may have ended before `SIGCHLD` was watched for.
    let mut has_message = false;
    // A restored process may end before the request to watch it is read.
    let mut unwatched = VecDeque::<(i32, i32)>::new();
    loop {
        for (pid, status) in children.reap() {
            match watched.extract_if(.., |(child, _)| *child == pid).next() {
                Some((_, pipe)) => tell_exit(pipe, status),
                None => unwatched.push_front((pid, status)),
            }
            unwatched.truncate(MAX_UNWATCHED);
            services.iter_mut().for_each(|services| services.note_exit(pid, status));
            shell
                .take_if(|shell| *shell == pid)
                .map_or(Ok(()), |_| channel.send(&FromInit::ShellExited(status), &[]))?;
        }
        let message = if has_message { channel.receive()? } else { Some((ToInit::Proceed, Vec::new())) };
        let Some(message) = message else { return Ok(()) };
        match message {
            (ToInit::StartShell, files) => {
                let started = launch::start_shell(policy, files);
                shell = started.as_ref().ok().copied();
                reply(started.map(FromInit::Pid))?;
            }
            (ToInit::StartAgent(agent), mut files) => {
                let (pipe, started) = (files.pop(), launch::start_agent(policy, agent, files));
                watched.extend(started.as_ref().ok().copied().zip(pipe));
                reply(started.map(FromInit::Pid))?;
            }
            (ToInit::StartCommand(command), mut files) => {
                let started = launch::start_command(policy, command, services.as_ref().map(Services::roots));
                watched.extend(started.as_ref().ok().copied().zip(files.pop()));
                reply(started.map(FromInit::Pid))?;
            }
            (ToInit::Spawn(program), mut files) => {
                let (report, roots) = (files.pop(), services.as_ref().map(Services::roots));
                watched.extend(tell_start(report, launch::start_program(policy, program, files, roots)));
            }
            (ToInit::ServeFiles(place), mut files) => {
                let (report, roots) = (files.pop(), services.as_ref().map(Services::roots));
                watched.extend(tell_start(report, launch::start_file_job(policy, place, files, roots)));
            }
            (ToInit::RunServices { afresh }, _) => services.iter_mut().for_each(|services| services.begin(afresh)),
            (ToInit::Watch(pid), mut files) => match unwatched.iter().find(|(child, _)| *child == pid) {
                Some((_, status)) => files.into_iter().for_each(|pipe| tell_exit(pipe, *status)),
                None => watched.extend(files.pop().map(|pipe| (pid, pipe))),
            },
            (ToInit::Signal { pids, signal }, _) => pids.into_iter().for_each(|pid| sys::kill(pid, signal)),
            (ToInit::TellLastPid, _) => {
                reply(Ok(FromInit::Pid(std::fs::read_to_string("/proc/sys/kernel/ns_last_pid")?.trim().parse()?)))?;
            }
            (ToInit::Ask(witness), mut files) => {
                let pid = files.pop().context("the socket is missing").and_then(|socket| witness.ask(socket.as_fd()));
                reply(pid.map(FromInit::Pid))?;
            }
            (ToInit::Listen(address), _) => match TcpListener::bind(address) {
                Ok(listener) => {
                    coppice_sandbox::forgo_pacing(&listener);
                    channel.send(&FromInit::Listening, &[listener.as_fd()])?;
                }
                Err(error) => reply(Err(error.into()))?,
            },
            (ToInit::Proceed, _) => {}
        }
        if let Some(outcome) = services.as_mut().and_then(Services::advance) {
            reply(outcome.map(|()| FromInit::ServicesUp))?;
        }
        let outputs = Vec::from_iter(services.iter().flat_map(Services::outputs));
        has_message = children.await_news(channel, &outputs, services.as_ref().and_then(Services::next_due))?;
    }
}
