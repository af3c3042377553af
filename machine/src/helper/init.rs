//! Pid 1 of a running sandbox. It reaps orphans, and starts shells and agents. When the daemon goes, it goes, and the
//! sandbox with it.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use coppice_policy::Policy;
use coppice_trace::{AnyId, LogFailure, OsText};
use rustix::process::{Resource, Rlimit};

use super::children::Children;
use super::{Channel, FromInit, Launch, ToInit, describe};
use crate::{proxy_env, sys};

/// The daemon's own limit is as high as can be, which slows programs that close every possible descriptor.
const OPEN_FILES: u64 = 65_536;

pub fn serve(channel: &Channel, policy: &Policy, mut shell: Option<i32>) -> Result<()> {
    let (children, mut agent) = (Children::watch()?, None::<(i32, OwnedFd)>);
    loop {
        children.reap_until_readable(channel, |pid, status| {
            if let Some((_, pipe)) = agent.take_if(|(agent, _)| *agent == pid) {
                rustix::io::write(pipe, &[status as u8]).or_debug("tell of an exit");
            }
            shell.take_if(|shell| *shell == pid).map_or(Ok(()), |_| channel.send(&FromInit::ShellExited(status), &[]))
        })?;
        match channel.receive()? {
            None => return Ok(()),
            Some((ToInit::StartShell, files)) => {
                let started = start_shell(policy, files);
                shell = started.as_ref().ok().copied();
                channel
                    .send(&started.map_or_else(|error| FromInit::Failed(describe(&error)), FromInit::Started), &[])?;
            }
            Some((ToInit::StartAgent(launch), mut files)) => match (files.pop(), start_agent(policy, launch, files)) {
                (pipe, Ok(pid)) => {
                    agent = pipe.map(|pipe| (pid, pipe));
                    channel.send(&FromInit::Started(pid), &[])?;
                }
                (_, Err(error)) => channel.send(&FromInit::Failed(describe(&error)), &[])?,
            },
            Some((ToInit::Watch(pid), mut files)) => agent = files.pop().map(|pipe| (pid, pipe)),
            Some((ToInit::Signal { pids, signal }, _)) => pids.into_iter().for_each(|pid| sys::kill(pid, signal)),
            Some((ToInit::TellLastPid, _)) => {
                let pid = std::fs::read_to_string("/proc/sys/kernel/ns_last_pid")?.trim().parse()?;
                channel.send(&FromInit::Pid(pid), &[])?;
            }
            Some((ToInit::Ask(witness), mut files)) => {
                let pid = files.pop().context("the socket is missing").and_then(|socket| witness.ask(socket.as_fd()));
                channel.send(&pid.map_or_else(|error| FromInit::Failed(describe(&error)), FromInit::Pid), &[])?;
            }
            Some((ToInit::Listen(address), _)) => {
                match TcpListener::bind(address).inspect(|it| coppice_sandbox::forgo_pacing(it)) {
                    Ok(listener) => channel.send(&FromInit::Listening, &[listener.as_fd()])?,
                    Err(error) => channel.send(&FromInit::Failed(error.to_string()), &[])?,
                }
            }
            Some((ToInit::Proceed, _)) => {}
        }
    }
}

pub fn bash(env: &BTreeMap<String, OsText>) -> PathBuf {
    let folders = env.get("PATH").into_iter().flat_map(|path| std::env::split_paths(&**path));
    let mut places = folders.filter(|folder| folder.is_absolute()).map(|folder| folder.join("bash"));
    places.find(|bash| bash.is_file()).unwrap_or_else(|| "/bin/bash".into())
}

/// Bash, or on an image without it, `sh`.
fn shell(policy: &Policy) -> PathBuf {
    Some(bash(&policy.env)).filter(|bash| policy.image.is_none() || bash.is_file()).unwrap_or_else(|| "/bin/sh".into())
}

fn prepare(command: &mut Command, policy: &Policy, has_terminal: bool) -> std::io::Result<()> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(policy.umask));
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit { current: maximum.map(|most| most.min(OPEN_FILES)), maximum },
    )?;
    // Without it, tmux and the like fall back on the account's shell, and a service account has none.
    command.env("SHELL", shell(policy));
    let env = policy.env.iter().chain(&policy.granted.env);
    sys::start_afresh(command.envs(env.map(|(name, value)| (name, &**value))));
    if has_terminal {
        sys::take_terminal(command);
    }
    if let Some(image) = policy.image.as_ref().filter(|_| coppice_trace::has_other_users()) {
        sys::become_user(command, image.uid, image.gid, &image.groups);
    }
    // Unlike a project on the host, an image's folder can be deleted.
    let workdir = Some(policy.workdir()).filter(|folder| folder.is_dir()).unwrap_or("/".as_ref());
    command.current_dir(workdir).env("PWD", workdir);
    Ok(())
}

/// Or its programs couldn't open a pipe or terminal again, as `/dev/stdout` does.
pub fn give_to_user(policy: &Policy, files: &[impl AsFd]) -> Result<()> {
    let Some(user) = policy.user().filter(|user| user.uid != 0) else { return Ok(()) };
    let [uid, gid] = [AnyId::User(user.uid), AnyId::Group(user.gid)].map(|id| policy.ids().outside(id));
    Ok(files.iter().filter(|_| uid.is_some()).try_for_each(|file| std::os::unix::fs::fchown(file, uid, gid))?)
}

fn start_shell(policy: &Policy, files: Vec<OwnedFd>) -> Result<i32> {
    give_to_user(policy, &files)?;
    let program = shell(policy);
    anyhow::ensure!(
        policy.image.is_none() || program.is_file(),
        "its image has no bash and no /bin/sh, which commands need"
    );
    let [input, output] = <[OwnedFd; 2]>::try_from(files).ok().context("a shell needs its input and output")?;
    let mut command = Command::new(&program);
    // Interactive, because only then does a failed expansion or an interrupt leave the shell alive.
    match program.ends_with("bash") {
        true => command.arg0("bash").args(["--norc", "--noprofile", "--noediting", "+H", "+o", "history", "-i"]),
        false => command.arg0("sh").args(["-i", "+m"]),
    };
    prepare(command.env_clear().stdin(input).stdout(output).stderr(Stdio::null()), policy, false)?;
    Ok(command.spawn().context("starting the shell")?.id() as i32)
}

fn start_agent(policy: &Policy, launch: Launch, files: Vec<OwnedFd>) -> Result<i32> {
    give_to_user(policy, &files)?;
    let [input, output, errors] = <[OwnedFd; 3]>::try_from(files).ok().context("an agent needs its three streams")?;
    let (program, arguments) = launch.program.split_first().context("an agent needs a program")?;

    let mut command = Command::new(&**program);
    command.args(arguments.iter().map(|argument| &**argument)).stdin(input).stdout(output).stderr(errors);
    command.env_clear().envs(launch.env);
    prepare(&mut command, policy, launch.has_terminal)?;
    command.envs(
        proxy_env::exemption_for_gateway(&policy.env).chain(proxy_env::exemption_for_gateway(&policy.granted.env)),
    );
    Ok(command.spawn().with_context(|| format!("cannot run {program}"))?.id() as i32)
}
