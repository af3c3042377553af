//! A running sandbox: how it starts from a step, and how a step is taken of it.

mod alarm;
mod command;
mod drain;
mod init;
mod janitor;
mod limits;
mod observed;
mod shell;
mod start;

use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use alarm::Alarm;
use anyhow::Result;
pub use command::{Outcome, Recording};
use coppice_checkpoint::{Surroundings, Tracker, Unwatched};
use coppice_sandbox::{Changes, Layout, Mediator, Policy, Suspects};
use coppice_trace::{Event, Gap, Id, Writer};
use drain::Background;
pub use drain::Drain;
use init::Init;
pub use init::await_exit;
pub use janitor::Janitor;
use limits::Limits;
use observed::Observed;
use shell::Shell;
use start::Parts;
pub use start::{Origin, Warm};

use crate::runtime::Runtime;

pub struct Live {
    init: Init,
    _limits: Limits,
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
    fn new(parts: Parts) -> Self {
        let Parts { init, limits, policy, layout, control, mediator, tracker, changes, committed, shell, background } =
            parts;
        let events = Vec::new();
        Self {
            init,
            _limits: limits,
            policy,
            layout,
            control,
            mediator,
            tracker,
            changes,
            committed,
            shell,
            background,
            events,
        }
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
