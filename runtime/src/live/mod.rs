//! A running sandbox: how it starts from a step, and how a step is taken of it.

mod activity;
mod alarm;
mod command;
mod door;
mod drain;
mod init;
mod janitor;
mod limits;
mod observed;
mod pty;
mod recorder;
mod referrals;
mod shell;
mod start;
mod streams;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

pub use alarm::Alarm;
use anyhow::Result;
pub use command::{Ending, Outcome, Wiring};
use coppice_checkpoint::Surroundings;
use coppice_sandbox::{Layout, Mediator, Policy, Stack};
use coppice_trace::{Event, Gap, Id, Writer};
pub use door::Door;
use drain::Background;
pub use drain::Drain;
pub use init::{Init, await_exit};
pub use janitor::Janitor;
use limits::Limits;
pub use limits::{IN_A_CGROUP, MEMORY_WATCH, cgroups, check_pid_max};
use observed::Observed;
use parking_lot::Mutex;
pub use pty::Pty;
use recorder::Reading;
pub use recorder::{Lag, Recorder};
use shell::Shell;
pub use start::{Origin, Warm};
pub use streams::Recording;

use crate::agent::{Life, Tether};
use crate::egress::Egress;
use crate::helper::ToInit;
use crate::runtime::Runtime;

/// How long init may take to tell of an exit that has happened.
const EXIT_NEWS: Duration = Duration::from_secs(5);
/// The reason of [`left_out`].
pub const LEFT_OUT: &str = "was told to keep only its files";

const STILL_ROOT: &str =
    "had a process switch to another user, but it is still uid 0: without root a branch has only one";

/// The gap of a commit that has no processes on purpose.
pub fn left_out() -> Gap {
    Gap { pid: None, program: String::new(), reason: LEFT_OUT.to_owned() }
}

pub struct Live {
    init: Init,
    limits: Limits,
    pub layers: Stack,
    pub door: Arc<Door>,
    /// The commit that it started from.
    pub origin: Id,
    pub policy: Arc<Policy>,
    pub egress: Egress,
    pub layout: Arc<Layout>,
    /// At the last capture, unless that lacks the processes.
    held_of_the_host: Option<Vec<std::path::PathBuf>>,
    /// Where the files of the running command go.
    control: OwnedFd,
    mediator: Arc<Mediator>,
    pub recorder: Arc<Mutex<Recorder>>,
    shell: Option<Shell>,
    pub agent: Option<Tether>,
    background: Background,
    /// What has happened that no step records yet.
    pub events: Vec<Event>,
}

/// Why a commit is made.
#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    Command(&'a Outcome),
    /// The agent's earliest that awaits its step.
    ModelRequest,
    AgentExit,
    /// No command ran: it was refused, or a session had something to record.
    Events,
    /// The daemon changes files while the processes stand still. The event is for when that succeeds.
    Edit(&'a (dyn Fn() -> Result<()> + Sync), &'a Event),
    /// It keeps its parent's step number.
    Save,
}

/// The state that a commit names.
pub struct State {
    pub files: Id,
    pub processes: Option<Id>,
    pub shell: Option<i32>,
    pub gaps: Vec<Gap>,
    pub agent: Option<Id>,
    pub agent_events: Vec<Event>,
    /// The latest interim commit since the last capture.
    pub interim: Option<Id>,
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
    /// With `seals`, nothing goes in to the agent or out from it afterwards.
    pub fn capture<T>(
        &mut self,
        runtime: &Runtime,
        (parent, occasion): (Id, Occasion),
        seals: bool,
        commit: impl FnOnce(&mut Self, Writer, State) -> Result<T>,
    ) -> Result<T> {
        let (mut writer, agent) = (runtime.store.writer(), self.agent.as_ref().map(|agent| agent.0.clone()));
        let mut recorder = self.recorder.lock_arc();
        let mut wires = agent.as_ref().map(|agent| agent.wires());
        let edited = Mutex::new(Ok(None));
        let edit = || {
            if let Occasion::Edit(write, event) = occasion {
                *edited.lock() = write().map(|()| Some(event.clone()));
            }
        };
        let files_only = !seals
            && matches!(occasion, Occasion::ModelRequest)
            && wires.iter().any(|wires| wires.gateway.has_files_only_steps());
        let lent = wires.as_mut().map(|wires| wires.lend()).unwrap_or_default();
        let state = self.read_state(runtime, &mut recorder, (&lent, files_only), &edit, &mut writer);
        self.events.extend(self.egress.take_events());
        let state = edited.into_inner().map(|event| self.events.extend(event)).and(state);
        let mut snapshot = wires.zip(agent.as_ref()).map(|(mut wires, agent)| {
            if let (Ok((.., Some(pids))), Life::Running { pid }) = (&state, wires.life)
                && !pids.contains(&pid)
            {
                wires.notice_exit(EXIT_NEWS);
            }
            wires.is_sealed = seals;
            wires.snapshot(agent, matches!(occasion, Occasion::ModelRequest))
        });
        let committed = state.and_then(|(mut state, reading, _)| {
            if let Some(snapshot) = &mut snapshot {
                (state.agent, state.agent_events) = snapshot.store(runtime, parent, &mut writer)?;
            }
            Ok((reading, commit(self, writer, state)?))
        });
        match committed {
            Ok((reading, result)) => {
                recorder.note_committed(reading);
                self.events.clear();
                if snapshot.is_some_and(|snapshot| snapshot.acknowledge()) {
                    self.agent = None;
                }
                Ok(result)
            }
            Err(error) => {
                agent.inspect(|agent| agent.change(|wires| wires.is_sealed = false));
                recorder.forget();
                Err(error)
            }
        }
    }

    /// Also gives the pids in the image, if it is whole.
    fn read_state(
        &mut self,
        runtime: &Runtime,
        recorder: &mut Recorder,
        (lent, files_only): (&[(Vec<u8>, BorrowedFd)], bool),
        first: &(dyn Fn() + Sync),
        writer: &mut Writer,
    ) -> Result<(State, Reading, Option<Vec<i32>>)> {
        // The walk starts from init's pid, which must still be init's.
        anyhow::ensure!(self.is_alive(), "the sandbox was killed from outside");
        self.notice_shell_exit()?;
        let mut pipes = self.background.pipes();
        pipes.extend(self.shell.iter().flat_map(Shell::pipes));
        let mut news = self.limits.take_news(&self.policy);
        news.extend(self.mediator.take_pretence().then(|| STILL_ROOT.to_owned()));
        self.events.extend(news.into_iter().map(|reason| Event::LimitReached { reason }));
        let around = Surroundings {
            visitors: &self.door.visitors(),
            exits: &self.egress.exits,
            first,
            pipes: &pipes,
            lent,
            versioned: &self.layout.versioned(),
            sole_user: self.policy.sole_user(),
            backups: &runtime.backups,
            observed: &Observed(&self.mediator),
            last_pid: &|| self.init.last_pid(),
        };
        let (image, reading) = recorder.capture(Some(&around).filter(|_| !files_only), writer)?;
        let (processes, shell, gaps, agent, agent_events) = Default::default();
        let state =
            State { files: reading.files, processes, shell, gaps, agent, agent_events, interim: recorder.interim() };
        let image = image.unwrap_or_else(|| Err(vec![left_out()]));
        self.held_of_the_host = image.as_ref().ok().map(|image| start::held_of_the_host(image, &self.layout));
        Ok(match image {
            Err(gaps) => (State { gaps, ..state }, reading, None),
            Ok(image) => {
                let pids: Vec<_> = image.programs().map(|(pid, _)| pid).collect();
                let shell = self.shell.as_ref().map(|shell| shell.pid).filter(|shell| pids.contains(shell));
                let processes = (!image.is_empty()).then(|| writer.save(&image)).transpose()?;
                (State { processes, shell, ..state }, reading, Some(pids))
            }
        })
    }

    /// Signals the agent's process group.
    pub fn signal_agent(&self, signal: i32) -> Result<()> {
        let Some(Life::Running { pid }) = self.agent.as_ref().map(|agent| agent.wires().life) else { return Ok(()) };
        self.init.send(&ToInit::Signal { pids: vec![-pid], signal }, &[])
    }

    /// After the agent's exit. What its jobs print from now on is background output.
    pub fn close_agent(&self) -> Result<()> {
        let pipes = self.agent.iter().flat_map(|agent| agent.change(|wires| wires.close()));
        pipes.into_iter().try_for_each(|pipe| self.background.add(pipe))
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

    pub fn files_being_written(&self) -> Vec<std::path::PathBuf> {
        self.recorder.lock().tracker.files_being_written()
    }

    pub fn take_background_output(&self) -> Recording {
        self.background.take()
    }
}
