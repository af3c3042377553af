//! How init starts a program: with the variables, the user and the folder that it is to have.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use coppice_policy::{Policy, Service};
use coppice_runtime::{Error, ErrorKind};
use coppice_sandbox::{CONTROL_FOLDER, ServiceRoots};
use coppice_trace::{AnyId, OsText, SERVICES_FOLDER};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit};

use super::{Launch, LoneCommand, Program, User};
use crate::{proxy_env, sys};

/// The daemon's own limit is as high as can be, which slows programs that close every possible descriptor.
const OPEN_FILES: u64 = 65_536;

pub fn bash(env: &BTreeMap<String, OsText>) -> PathBuf {
    let folders = env.get("PATH").into_iter().flat_map(|path| std::env::split_paths(&**path));
    let mut places = folders.filter(|folder| folder.is_absolute()).map(|folder| folder.join("bash"));
    places.find(|bash| bash.is_file()).unwrap_or_else(|| "/bin/bash".into())
}

/// Bash, or on an image without it, `sh`.
fn shell(policy: &Policy) -> PathBuf {
    Some(bash(&policy.env)).filter(|bash| policy.image.is_none() || bash.is_file()).unwrap_or_else(|| "/bin/sh".into())
}

/// For this process, from which its children have them.
fn set_limits(policy: &Policy) -> std::io::Result<()> {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(policy.umask));
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit { current: maximum.map(|most| most.min(OPEN_FILES)), maximum },
    )?)
}

/// As `user`, or else as the service's own.
pub fn prepare_in_service(
    command: &mut Command,
    policy: &Policy,
    (service, roots): (&Service, &ServiceRoots),
    user: Option<&User>,
) -> Result<()> {
    set_limits(policy)?;
    let of_branch = policy.env.iter().filter(|_| service.is_main).map(|(name, value)| (name, &**value));
    sys::start_afresh(command.env_clear().envs(&service.env).envs(of_branch));
    let place = service.root().strip_prefix(SERVICES_FOLDER).ok().map(Path::to_owned);
    let root = place.map(|place| rustix::fs::openat(roots, place, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()));
    sys::change_root(command, root.transpose()?, std::ffi::CString::new(&*service.workdir)?);
    let (uid, gid, groups) =
        user.map_or((service.uid, service.gid, &service.groups), |it| (it.uid, it.gid, &it.groups));
    if coppice_trace::has_other_users() {
        sys::become_user(command, uid, gid, groups);
    }
    Ok(())
}

/// As `user`, or else as the branch's own.
fn prepare(command: &mut Command, policy: &Policy, has_terminal: bool, user: Option<&User>) -> std::io::Result<()> {
    set_limits(policy)?;
    // Without it, tmux and the like fall back on the account's shell, and a service account has none.
    command.env("SHELL", shell(policy));
    let env = policy.env.iter().chain(&policy.granted.env);
    sys::start_afresh(command.envs(env.map(|(name, value)| (name, &**value))));
    if has_terminal {
        sys::take_terminal(command);
    }
    if let Some(image) = policy.image.as_ref().filter(|_| coppice_trace::has_other_users()) {
        let (uid, gid, groups) = user.map_or((image.uid, image.gid, &image.groups), |it| (it.uid, it.gid, &it.groups));
        sys::become_user(command, uid, gid, groups);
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

pub fn start_shell(policy: &Policy, files: Vec<OwnedFd>) -> Result<i32> {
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
    prepare(command.env_clear().stdin(input).stdout(output).stderr(Stdio::null()), policy, false, None)?;
    Ok(command.spawn().context("starting the shell")?.id() as i32)
}

pub fn start_agent(policy: &Policy, launch: Launch, files: Vec<OwnedFd>) -> Result<i32> {
    give_to_user(policy, &files)?;
    let [input, output, errors] = <[OwnedFd; 3]>::try_from(files).ok().context("an agent needs its three streams")?;
    let (program, arguments) = launch.program.split_first().context("an agent needs a program")?;

    let mut command = Command::new(&**program);
    command.args(arguments.iter().map(|argument| &**argument)).stdin(input).stdout(output).stderr(errors);
    command.env_clear().envs(launch.env);
    prepare(&mut command, policy, launch.has_terminal, None)?;
    command.envs(
        proxy_env::exemption_for_gateway(&policy.env).chain(proxy_env::exemption_for_gateway(&policy.granted.env)),
    );
    Ok(command.spawn().with_context(|| format!("cannot run {program}"))?.id() as i32)
}

/// Runs the control folder's `command` in a shell of its own, with the FIFOs beside that.
pub fn start_command(policy: &Policy, lone: LoneCommand, roots: Option<&ServiceRoots>) -> Result<i32> {
    let open = |name: &str, access| {
        let fifo = rustix::fs::open(
            Path::new(CONTROL_FOLDER).join(name),
            access | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        rustix::fs::fcntl_setfl(&fifo, OFlags::empty()).map(|()| Stdio::from(fifo))
    };
    let mut command = Command::new(shell_at(policy, &lone));
    command.args(["-c", &format!(". {CONTROL_FOLDER}/command")]);
    command.stdin(if lone.has_input { open("stdin", OFlags::RDONLY)? } else { Stdio::null() });
    command.stdout(open("stdout", OFlags::WRONLY)?).stderr(open("stderr", OFlags::WRONLY)?);
    prepare_at(&mut command, policy, lone, roots)?;
    Ok(command.spawn().context("starting a shell")?.id() as i32)
}

/// Another service may have only `sh`.
fn shell_at(policy: &Policy, place: &LoneCommand) -> PathBuf {
    if place.service.is_some() { "sh".into() } else { shell(policy) }
}

fn prepare_at(command: &mut Command, policy: &Policy, place: LoneCommand, roots: Option<&ServiceRoots>) -> Result<()> {
    match place.service.and_then(|index| policy.services().get(index)).zip(roots) {
        Some(service) => prepare_in_service(command.env_clear(), policy, service, place.user.as_ref())?,
        None => prepare(command.env_clear(), policy, false, place.user.as_ref())?,
    }
    command.envs(place.user.into_iter().flat_map(|user| user.env));
    Ok(())
}

pub fn start_program(
    policy: &Policy,
    program: Program,
    files: Vec<OwnedFd>,
    roots: Option<&ServiceRoots>,
) -> Result<i32> {
    let Program { place, mut words, is_a_line, cwd, granted_variables, own_variables, has_terminal } = program;
    let of_service = place.service.and_then(|index| policy.services().get(index)).map(|it| (it.uid, it.gid));
    let owner =
        place.user.as_ref().map(|it| (it.uid, it.gid)).or(of_service).or(policy.user().map(|it| (it.uid, it.gid)));
    if let Some((uid, gid)) = owner.filter(|_| coppice_trace::has_other_users()) {
        // Or it couldn't open them again, as `/dev/stdout` does.
        files.iter().try_for_each(|file| std::os::unix::fs::fchown(file, Some(uid), Some(gid)))?;
    }
    if is_a_line {
        words.splice(..0, [shell_at(policy, &place).into(), "-c".into()]);
    }
    let (name, arguments) = words.split_first().context("a command needs a program")?;
    let [input, output, errors] = <[OwnedFd; 3]>::try_from(files).ok().context("a command needs its three streams")?;
    let (mut command, is_main) = (Command::new(&**name), place.service.is_none());
    command.args(arguments.iter().map(|argument| &**argument)).stdin(input).stdout(output).stderr(errors);
    prepare_at(&mut command, policy, place, roots)?;
    if let Some(folder) = &cwd {
        sys::enter_folder(command.env("PWD", &**folder), std::ffi::CString::new(folder.bytes())?);
    }
    if has_terminal {
        sys::take_terminal(&mut command);
    }
    let variables = granted_variables.iter().filter(|_| is_main).chain(&own_variables);
    let started = command.envs(variables.map(|(name, value)| (name, &**value))).spawn();
    let child = started.map_err(|error| match (error.raw_os_error(), &cwd) {
        (Some(marked), Some(folder)) if marked & sys::OF_FOLDER != 0 => {
            let cause = std::io::Error::from_raw_os_error(marked & !sys::OF_FOLDER);
            Error { kind: ErrorKind::Invalid, ..Error::of_io(&format!("cannot start in {folder}"), &cause) }
        }
        _ => Error::of_io(&format!("cannot run {name}"), &error),
    })?;
    Ok(child.id() as i32)
}

pub fn start_file_job(
    policy: &Policy,
    place: LoneCommand,
    mut files: Vec<OwnedFd>,
    roots: Option<&ServiceRoots>,
) -> Result<i32> {
    let mut command = Command::new("/");
    prepare_at(command.stdin(files.pop().context("a job needs its channel")?), policy, place, roots)?;
    sys::run_instead(&mut command, super::files::serve);
    Ok(command.spawn().context("starting a process")?.id() as i32)
}
