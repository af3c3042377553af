//! How a sandbox starts from a step.

mod holders;
mod rooms;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coppice_checkpoint::Tracker;
use coppice_sandbox::{Alias, Changes, Layout, Mediator, Policy, Rules};
use coppice_trace::{Commit, Id, Objects};
use holders::Holders;
use rooms::Rooms;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::drain::{self, Background};
use super::{Init, Janitor, Limits, Live, Shell};
use crate::Home;
use crate::helper::{Birth, Channel, FromInit, Spawn, ToInit};
use crate::runtime::{Caller, Runtime};

/// What a sandbox starts from.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    /// The commit's, once it has one.
    pub id: Option<Id>,
    pub commit: &'a Commit,
    pub files_only: bool,
    /// Whether its processes are to draw fresh random numbers.
    #[expect(dead_code)]
    pub reseed: bool,
}

/// All that is kept ready so that a sandbox starts sooner.
pub struct Warm {
    holders: Arc<Holders>,
    rooms: Arc<Rooms>,
}

impl Warm {
    pub fn start(home: &Home, janitor: Janitor) -> Result<Self> {
        let holders = Arc::new(Holders::new());
        Ok(Self { rooms: Rooms::start(home, janitor, holders.clone())?, holders })
    }

    pub fn attach(&self, _runtime: &Arc<Runtime>) {}

    /// A fork or a rollback has started from here.
    pub fn note_use(&self, _origin: Origin) {}

    /// A step was committed.
    pub fn note_step(&self, _id: Id, _commit: &Commit) {}

    /// Lets go of everything that is made from stored objects.
    pub fn clear(&self) {
        self.holders.clear();
    }

    pub fn close(&self) {
        self.clear();
        self.rooms.close();
    }
}

/// A sandbox that has just started.
pub(super) struct Parts {
    pub init: Init,
    pub limits: Limits,
    pub policy: Policy,
    pub layout: Arc<Layout>,
    pub control: OwnedFd,
    pub mediator: Arc<Mediator>,
    pub tracker: Tracker,
    pub changes: Changes,
    pub committed: Id,
    pub shell: Option<Shell>,
    pub background: Background,
}

fn hear(init: &Init) -> Result<(Birth, Vec<OwnedFd>)> {
    let (FromInit::Birth(news), files) = init.next_reply()? else { bail!("the sandbox spoke out of turn") };
    Ok((news, files))
}

/// The kernel drops a descriptor that its receiver has no room for.
fn only(mut files: Vec<OwnedFd>) -> Result<OwnedFd> {
    files.pop().context("the daemon has run out of descriptors")
}

impl Live {
    /// Starts a sandbox as a commit left it.
    pub fn start(runtime: &Runtime, origin: Origin, caller: &dyn Caller) -> Result<Self> {
        let Origin { id, commit, files_only, .. } = origin;
        let policy: Policy = runtime.store.load(commit.policy)?;
        let stack = runtime.stack(commit.files, id, caller)?;
        let holder = runtime.warm.holders.get(&runtime.store, commit.processes.filter(|_| !files_only))?;
        let image = holder.loaded().map(|loaded| loaded.blueprint().image());
        let (room, namespaces, _restock) = runtime.warm.rooms.take(commit.policy, &policy)?;

        let rules = Rules {
            clone_pass: holder.pass(),
            userfaultfd_pass: coppice_checkpoint::USERFAULTFD_PASS,
            aliased_code: image.map(|image| image.code_of_file_holders()).unwrap_or_default(),
            has_hard_links: stack.has_hard_links(),
        };
        let shell_pid = commit.shell.filter(|_| image.is_some());
        let spawn = Spawn { entry: room.entry(&stack), rules, policy, shell: shell_pid };
        let (channel, their_channel) = Channel::pair()?;
        let (report, their_report) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let files: Vec<_> =
            [&their_channel, &their_report].into_iter().chain(&room.namespaces).map(AsFd::as_fd).collect();
        let spawned =
            holder.spawn(&spawn, &files).inspect_err(|_| runtime.janitor.remove(room.folder().to_owned(), None));
        let init = Init::new(spawned?, channel, room.folder().to_owned(), runtime.janitor.clone());
        drop((their_channel, their_report));
        let limits = Limits::enforce(runtime, &spawn.policy, &init)?;

        let (Birth::Confined, files) = hear(&init)? else { bail!("the sandbox spoke out of turn") };
        let [listener, root] = <[_; 2]>::try_from(files).ok().context("the daemon has run out of descriptors")?;
        let held = image.iter().flat_map(|image| image.open_paths()).map(PathBuf::from).collect();
        let mediator = Mediator::start(listener, root.try_clone()?, room.layout().clone(), stack, held)?;
        init.send(&ToInit::Proceed, &[])?;

        let (background, mut shell_pipes) = (Background::new(runtime.drain.clone()), Vec::new());
        let held = loop {
            match hear(&init)? {
                (Birth::Fill(content), files) => {
                    content.fill(&*runtime.store, &only(files)?.into())?;
                    init.send(&ToInit::Proceed, &[])?;
                }
                (Birth::Pipe(label), files) if label == drain::LABEL => background.add(only(files)?)?,
                (Birth::Pipe(label), files) => shell_pipes.push((label, only(files)?)),
                (Birth::Ready(held), _) => break held,
                _ => bail!("the sandbox spoke out of turn"),
            }
        };
        mediator.set_aliases(held.into_iter().map(|file| Alias {
            code: file.code,
            real: file.real,
            apparent: file.apparent,
            speaks_for_device: file.speaks_for_device,
        }));
        let mut tracker = Tracker::new(init.pid, namespaces(root));
        if let Some(loaded) = holder.loaded() {
            tracker.adopt(loaded, holder.staging(), &report)?;
            init.send(&ToInit::Proceed, &[])?;
        }
        Ok(Self::new(Parts {
            shell: shell_pid.map(|pid| Shell::restored(pid, shell_pipes)).transpose()?,
            changes: Changes::new(runtime.watcher.clone(), &room, commit.files),
            layout: room.layout().clone(),
            control: room.control,
            policy: spawn.policy,
            committed: commit.files,
            init,
            limits,
            mediator,
            tracker,
            background,
        }))
    }
}
