//! How a sandbox's init starts. It mounts the step, confines itself, and rebuilds the processes, which inherit all
//! of that.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, bail};
use coppice_checkpoint::{Blueprint, Handover, HeldFile, RestoreHost, Staged};
use coppice_policy::Policy;
use coppice_sandbox::{Entered, Entry, EveryAddress, Rules, ServiceRoots, Settings};
use coppice_trace::{Content, LogFailure};
use serde::{Deserialize, Serialize};

use super::channel::MAX_FILES;
use super::services::Services;
use super::{Channel, FromInit, ToInit, describe, init};

/// Asks a zygote for an init. With it go the init's channel, the report socket, and the namespaces.
#[derive(Serialize, Deserialize)]
pub struct Spawn {
    pub entry: Entry,
    pub rules: Rules,
    pub policy: Policy,
    pub shell: Option<i32>,
    /// A limit on processes and threads that no cgroup sees to.
    pub pids: Option<u32>,
    /// Whether the zygote has another image than the step's. Init is then sent the step's blueprint first.
    pub is_of_relative: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Startup {
    /// It has taken in a blueprint, so the daemon can write the pages while it mounts.
    Staged,
    /// With some of the overlays on the host's files. It says of each whether it is read-only.
    Overlays(Vec<bool>),
    /// With the seccomp listener and the root folder, and the areas that weren't mounted. Init waits for `Proceed`.
    Confined(Vec<usize>),
    /// With the file to fill. Init waits for `Proceed`.
    Fill(Content),
    /// With the outside end of a restored pipe.
    Pipe(String),
    /// If it restored an image, init waits for `Proceed`, which says that the processes are parked.
    Ready(Vec<HeldFile>, Option<Handover>),
}

pub fn run(spawn: Spawn, files: Vec<OwnedFd>, staged: Option<Staged>) -> ! {
    let mut files = files.into_iter();
    if let (Some(channel), Some(report)) = (files.next().map(Channel::from), files.next())
        && let Err(error) = set_up(&channel, &spawn, report, files.collect(), staged)
            .map(|roots| roots.map(|roots| Services::new(&spawn.policy, roots, spawn.rules.pass)))
            .and_then(|services| init::serve(&channel, &spawn.policy, spawn.shell, services))
    {
        channel.send(&FromInit::Failed(describe(&error)), &[]).or_debug("tell of a failure");
    }
    std::process::exit(0)
}

struct Daemon<'a> {
    channel: &'a Channel,
    settings: Settings,
    shadow: Option<OwnedFd>,
    services: Option<ServiceRoots>,
    pass: u64,
}

impl Daemon<'_> {
    fn await_go_ahead(&self) -> Result<()> {
        match self.channel.receive()? {
            Some((ToInit::Proceed, _)) => Ok(()),
            _ => bail!("the daemon gave up"),
        }
    }
}

impl RestoreHost for Daemon<'_> {
    fn fill(&mut self, file: &OwnedFd, content: Content) -> Result<()> {
        self.channel.send(&FromInit::Startup(Startup::Fill(content)), &[file.as_fd()])?;
        self.await_go_ahead()
    }

    fn shadow(&self) -> Result<BorrowedFd<'_>> {
        self.shadow.as_ref().map(AsFd::as_fd).context("the sandbox has no place for deleted files")
    }

    fn wall_services_off(&mut self) -> Result<()> {
        self.services.iter_mut().try_for_each(|roots| roots.raise_wall(self.pass))
    }

    fn swap_setting(&mut self, name: &str, value: &str) -> Result<String> {
        let former = self.settings.get(name)?;
        self.settings.set(name, value).map(|()| former)
    }
}

fn set_up(
    channel: &Channel,
    spawn: &Spawn,
    report: OwnedFd,
    namespaces: Vec<OwnedFd>,
    mut staged: Option<Staged>,
) -> Result<Option<ServiceRoots>> {
    if spawn.is_of_relative {
        let (blueprint, _) = channel.receive::<Blueprint>()?.context("the daemon gave up")?;
        staged = Some(Staged::new(blueprint, staged, coppice_sandbox::capability_ceiling(), spawn.rules.pass)?);
        channel.send(&FromInit::Startup(Startup::Staged), &[])?;
    }
    rustix::process::setsid()?;
    rustix::thread::set_name(c"coppice-init")?;
    let Entered { settings, layout, left_out, overlays, shadow, services } =
        coppice_sandbox::enter(&spawn.entry, &namespaces)?;
    for some in overlays.chunks(MAX_FILES) {
        let (are_read_only, files): (_, Vec<_>) = some.iter().map(|each| (each.is_read_only, each.as_fd())).unzip();
        channel.send(&FromInit::Startup(Startup::Overlays(are_read_only)), &files)?;
    }
    drop((namespaces, overlays));
    let mut daemon = Daemon { channel, settings, shadow, services, pass: spawn.rules.pass };
    if let Some(most) = spawn.pids {
        // The kernel gives out pids from this one onwards, and comes round to it again.
        const LOWEST_REUSED: u32 = 300;
        daemon.settings.set("kernel/pid_max", &(LOWEST_REUSED + most).to_string())?;
        daemon.settings.set("kernel/ns_last_pid", &LOWEST_REUSED.to_string())?;
    }
    let listener = coppice_sandbox::confine(&layout, daemon.shadow.as_ref(), daemon.services.as_mut(), &spawn.rules)?;
    channel.send(&FromInit::Startup(Startup::Confined(left_out)), &[listener.as_fd(), File::open("/")?.as_fd()])?;
    drop(listener);
    daemon.await_go_ahead()?;

    let (mut held, mut handover, mut scaffolding) = (Vec::new(), None, None);
    if let Some(mut staged) = staged {
        staged.settle();
        let last_pid = staged.last_pid();
        let every_address = spawn.policy.has_interface().then(|| EveryAddress::claim(&daemon.settings)).transpose()?;
        let rebuilt = staged.rebuild(report, &mut daemon)?;
        every_address.map(|claimed| claimed.give_up(&daemon.settings)).transpose()?;
        daemon.settings.set("kernel/ns_last_pid", &last_pid.to_string())?;
        rebuilt
            .pipes
            .into_iter()
            .try_for_each(|(label, pipe)| channel.send(&FromInit::Startup(Startup::Pipe(label)), &[pipe.as_fd()]))?;
        (held, handover, scaffolding) = (rebuilt.held, Some(rebuilt.handover), Some(rebuilt.scaffolding));
    }
    // Raising the wall takes a capability, which no process that it starts meanwhile can have.
    if !daemon.services.as_ref().is_some_and(ServiceRoots::has_wall_to_raise) {
        coppice_sandbox::give_up_privileges()?;
    }
    channel.send(&FromInit::Startup(Startup::Ready(held, handover)), &[])?;
    scaffolding.map_or(Ok(()), |_until_parked| daemon.await_go_ahead()).map(|()| daemon.services)
}
