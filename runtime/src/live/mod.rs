//! A running sandbox: how it starts from a step, and how a step is taken of it.

mod alarm;
mod command;
mod drain;
mod holders;
mod init;
mod janitor;
mod rooms;
mod shell;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

pub use alarm::Alarm;
use anyhow::{Context, Result, bail};
pub use command::{Outcome, Recording};
use coppice_checkpoint::{Observations, Surroundings, Tracker, Unwatched};
use coppice_sandbox::{Alias, Changes, Layout, Mediator, Policy, Rules, Suspects};
use coppice_trace::{Commit, Event, Gap, Id, Objects, Writer};
use drain::Background;
pub use drain::Drain;
pub use holders::Holders;
use init::Init;
pub use init::await_exit;
pub use janitor::Janitor;
pub use rooms::Rooms;
use rustix::net::{AddressFamily, SocketFlags, SocketType};
use shell::Shell;

use crate::helper::{Channel, FromInit, Spawn, ToInit};
use crate::runtime::{Caller, Runtime};

pub struct Live {
    init: Init,
    pub policy: Policy,
    pub layout: Arc<Layout>,
    /// Where the files of the running command go.
    control: OwnedFd,
    mediator: Arc<Mediator>,
    tracker: Tracker,
    changes: Changes,
    /// The tree of the last capture that was committed.
    committed: Id,
    shell: Option<Shell>,
    background: Background,
    /// What has happened that no step records yet.
    pub events: Vec<Event>,
}

/// The state that a commit names.
pub struct State {
    pub files: Id,
    pub processes: Option<Id>,
    pub shell: Option<i32>,
    pub gaps: Vec<Gap>,
}

struct Observed<'a>(&'a Mediator);

impl Observations for Observed<'_> {
    fn take_advisers(&self) -> Vec<i32> {
        self.0.take_advisers()
    }

    fn has_seen_landlock(&self) -> bool {
        self.0.has_seen_landlock()
    }

    fn watched_paths(&self, inode: u64) -> Vec<PathBuf> {
        self.0.watched_paths(inode)
    }

    fn note_watched(&self, inode: u64, path: PathBuf) {
        self.0.note_watched(inode, path);
    }

    fn apparent_identity(&self, code: u64, real: (u64, u64)) -> (u64, u64) {
        self.0.apparent_identity(code, real)
    }
}

/// The kernel drops a descriptor that its receiver has no room for.
fn only(mut files: Vec<OwnedFd>) -> Result<OwnedFd> {
    files.pop().context("the daemon has run out of descriptors")
}

impl Live {
    /// Starts a sandbox as `commit` left it. `id` is that commit's, once it has one.
    pub fn start(
        runtime: &Runtime,
        id: Option<Id>,
        commit: &Commit,
        files_only: bool,
        caller: &dyn Caller,
    ) -> Result<Self> {
        let policy: Policy = runtime.store.load(commit.policy)?;
        let stack = runtime.stack(commit.files, id, caller)?;
        let holder = runtime.holders.get(&runtime.store, commit.processes.filter(|_| !files_only))?;
        let image = holder.loaded().map(|loaded| loaded.blueprint().image());
        let (room, namespaces, _restock) = runtime.rooms.take(commit.policy, &policy)?;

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

        let (FromInit::Confined, files) = init.next_reply()? else { bail!("the sandbox spoke out of turn") };
        let [listener, root] = <[_; 2]>::try_from(files).ok().context("the daemon has run out of descriptors")?;
        let held = image.iter().flat_map(|image| image.open_paths()).map(PathBuf::from).collect();
        let mediator = Mediator::start(listener, root.try_clone()?, room.layout().clone(), stack, held)?;
        if spawn.rules.has_hard_links {
            init.send(&ToInit::Proceed, &[])?;
        }

        let (background, mut shell_pipes) = (Background::new(runtime.drain.clone()), Vec::new());
        let held = loop {
            match init.next_reply()? {
                (FromInit::Fill(content), files) => {
                    content.fill(&*runtime.store, &only(files)?.into())?;
                    init.send(&ToInit::Proceed, &[])?;
                }
                (FromInit::Pipe(label), files) if label == drain::LABEL => background.add(only(files)?)?,
                (FromInit::Pipe(label), files) => shell_pipes.push((label, only(files)?)),
                (FromInit::Ready(held), _) => break held,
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
        Ok(Self {
            shell: shell_pid.map(|pid| Shell::restored(pid, shell_pipes)).transpose()?,
            changes: Changes::new(runtime.watcher.clone(), &room, commit.files),
            layout: room.layout().clone(),
            control: room.control,
            policy: spawn.policy,
            committed: commit.files,
            events: Vec::new(),
            init,
            mediator,
            tracker,
            background,
        })
    }

    pub fn init_pid(&self) -> i32 {
        self.init.pid
    }

    /// False once something outside has killed the sandbox.
    pub fn is_alive(&self) -> bool {
        self.init.is_alive()
    }

    /// Captures files and processes at one instant, and hands them to `commit` with the writer that holds them.
    pub fn capture<T>(
        &mut self,
        runtime: &Runtime,
        commit: impl FnOnce(&mut Self, Writer, State) -> Result<T>,
    ) -> Result<T> {
        let mut writer = runtime.store.writer();
        let committed =
            self.read_state(runtime, &mut writer).and_then(|state| Ok((state.files, commit(self, writer, state)?)));
        match committed {
            Ok((files, result)) => {
                self.committed = files;
                self.events.clear();
                Ok(result)
            }
            Err(error) => {
                self.tracker.forget();
                self.changes.forget(self.committed);
                Err(error)
            }
        }
    }

    fn read_state(&mut self, runtime: &Runtime, writer: &mut Writer) -> Result<State> {
        // The walk starts from init's pid, which must still be init's.
        anyhow::ensure!(self.is_alive(), "the sandbox was killed from outside");
        self.notice_shell_exit()?;
        let mut pipes = self.background.pipes();
        pipes.extend(self.shell.iter().flat_map(Shell::pipes));
        let around = Surroundings {
            pipes: &pipes,
            versioned: &self.layout.versioned(),
            backups: &runtime.backups,
            observed: &Observed(&self.mediator),
            last_pid: &|| self.init.last_pid(),
        };
        let read_files = |writer: &mut Writer, Unwatched { mapped, open, is_partial }| {
            Ok(self.changes.capture(writer, Suspects { mapped, open, is_partial }, self.mediator.take_touched())?)
        };
        Ok(match self.tracker.capture(&around, writer, read_files)? {
            (Err(gaps), files) => State { files, processes: None, shell: None, gaps },
            (Ok(image), files) => {
                let shell = self
                    .shell
                    .as_ref()
                    .map(|shell| shell.pid)
                    .filter(|shell| image.programs().any(|(pid, _)| pid == *shell));
                let processes = (!image.is_empty()).then(|| writer.save(&image)).transpose()?;
                State { files, processes, shell, gaps: Vec::new() }
            }
        })
    }

    /// Returns the status if the shell has ended since this was last asked.
    fn notice_shell_exit(&mut self) -> Result<Option<i32>> {
        let status = self.init.take_shell_exit()?;
        if let Some(status) = status {
            self.shell = None;
            self.events.push(Event::ShellExited { status });
        }
        Ok(status)
    }

    pub fn take_background_output(&self) -> Recording {
        self.background.take()
    }
}
