//! A running sandbox: how it starts from a step, and how a step is taken of it.

mod alarm;
mod command;
mod door;
mod drain;
mod init;
mod janitor;
mod limits;
mod observed;
mod pty;
mod referrals;
mod shell;
mod start;
mod streams;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use alarm::Alarm;
use anyhow::Result;
pub use command::{Ending, Outcome, Wiring};
use coppice_checkpoint::{Surroundings, Tracker, Unwatched};
use coppice_sandbox::{Changes, Layout, Mediator, Policy, Stack, Suspects};
use coppice_trace::{Event, Gap, Id, Writer};
pub use door::Door;
use drain::Background;
pub use drain::Drain;
use init::Init;
pub use init::await_exit;
pub use janitor::Janitor;
use limits::Limits;
pub use limits::{memory_enforcer, pids_enforcer};
use observed::Observed;
pub use pty::Pty;
pub use referrals::Referrals;
use shell::Shell;
pub use start::{Origin, Warm};
pub use streams::Recording;

use crate::runtime::Runtime;

pub struct Live {
    init: Init,
    limits: Limits,
    _layers: Stack,
    pub door: Arc<Door>,
    /// The commit that it started from, if there was one yet.
    pub origin: Option<Id>,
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

impl Live {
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
        let news = self.limits.take_news(&self.policy);
        self.events.extend(news.into_iter().map(|reason| Event::LimitReached { reason }));
        let around = Surroundings {
            visitors: &self.door.visitors(),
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
