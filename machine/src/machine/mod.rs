//! The [`Machine`] itself. `start/` makes one, `command.rs` runs a command in it, and `capture.rs` takes a snapshot of it.

mod activity;
mod capture;
mod command;
mod engine;
mod host_view;
mod limits;
mod observed;
mod recorder;
mod referrals;
mod shell;
mod start;
mod streams;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
pub use capture::{CaptureOptions, Captured, Snapshot, left_out};
pub use command::{CommandIo, Ending, Outcome};
use coppice_policy::Policy;
use coppice_runtime::api::Size;
use coppice_sandbox::{Layout, Mediator, Stack};
use coppice_trace::{Event, Id};
pub use engine::{Engine, STACK_BYTES};
use limits::Limits;
pub use limits::{IN_A_CGROUP, MEMORY_WATCH, cgroups, check_pid_max};
use parking_lot::Mutex;
pub use recorder::{Lag, Recorder};
use shell::Shell;
pub use start::StartPoint;

use crate::agent::{Agent, Life, OwnedAgent};
use crate::control;
use crate::drain::Background;
use crate::egress::{AllowedHosts, Egress};
use crate::events::EventLog;
use crate::helper::give_to_user;
use crate::init::{Init, InitHandle};
use crate::port_forwarder::PortForwarder;
use crate::pty::Pty;
use crate::spawned::SpawnedCommands;
use crate::supervision::Supervisor;

/// One running sandbox, with the daemon's ends of all that leads into it. A branch owns it, and dropping it ends every
/// process inside.
pub struct Machine {
    init: Init,
    limits: Limits,
    pub layers: Stack,
    port_forwarder: Arc<PortForwarder>,
    /// The commit that it started from.
    origin: Id,
    pub policy: Arc<Policy>,
    egress: Egress,
    pub layout: Arc<Layout>,
    /// The host's paths that its processes held at the last capture, unless that capture lacks the processes.
    held_of_the_host: Option<Vec<PathBuf>>,
    /// The control folder, which has the running command's files, the granted variables and the agent's login.
    control: OwnedFd,
    mediator: Arc<Mediator>,
    pub recorder: Arc<Mutex<Recorder>>,
    shell: Option<Shell>,
    agent: Option<OwnedAgent>,
    background: Background,
    pub spawned: SpawnedCommands,
    unreleased: Option<start::Unreleased>,
    /// Until init sees to its services: whether they have to be started, since none were restored.
    services_to_run: Option<bool>,
}

/// The parts of a machine that other threads may use while its owner is busy with it.
#[derive(Clone)]
pub struct MachineHandle {
    /// As the host numbers it.
    pub init_pid: i32,
    /// The commit that the machine started from, which its later steps are worked out against.
    pub origin: Id,
    pub recorder: Arc<Mutex<Recorder>>,
    pub port_forwarder: Arc<PortForwarder>,
    pub agent: Option<Arc<Agent>>,
    pub hosts: AllowedHosts,
    pub policy: Arc<Policy>,
    pub init: InitHandle,
    pub spawned: SpawnedCommands,
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.spawned.close();
    }
}

impl Machine {
    pub fn init_pid(&self) -> i32 {
        self.init.pid
    }

    /// False once something outside has killed the sandbox.
    pub fn is_alive(&self) -> bool {
        self.init.is_alive()
    }

    pub fn agent(&self) -> Option<Arc<Agent>> {
        self.agent.as_ref().map(|agent| agent.0.clone())
    }

    pub fn handle(&self) -> MachineHandle {
        MachineHandle {
            init_pid: self.init.pid,
            origin: self.origin,
            recorder: self.recorder.clone(),
            port_forwarder: self.port_forwarder.clone(),
            agent: self.agent(),
            hosts: self.egress.hosts.clone(),
            policy: self.policy.clone(),
            init: self.init.handle.clone(),
            spawned: self.spawned.clone(),
        }
    }

    /// Starts to serve its connections to the outside. They have waited until now.
    pub fn open_network(&mut self, supervisor: &Supervisor, log: &Arc<EventLog>) {
        self.egress.start(supervisor, log, self.agent());
    }

    /// Takes on a policy that differs from its own only in its hosts and variables. Its network is then to be opened again.
    pub fn adopt(&mut self, policy: Arc<Policy>) -> Result<()> {
        self.egress.hosts.keep_only(&policy.hosts);
        self.egress.widen(&self.init, &policy)?;
        self.policy = policy;
        self.write_variables()
    }

    fn write_variables(&self) -> Result<()> {
        let variables = &self.policy.granted.env;
        if variables.is_empty() { Ok(()) } else { control::write_variables(&self.control, variables) }
    }

    /// Whether one of its processes has a connection to the outside.
    pub fn uses_network(&self) -> bool {
        self.egress.is_in_use()
    }

    /// A new terminal inside, which belongs to the user that its programs run as.
    pub fn open_terminal(&self, size: Size) -> Result<Pty> {
        let terminal = Pty::open(self.init.pid, size)?;
        give_to_user(&self.policy, &[&terminal.slave])?;
        Ok(terminal)
    }

    /// Does some work while every process inside is stopped.
    pub fn while_frozen<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        self.check_alive()?;
        self.recorder.lock().tracker.hold(|_| work())
    }

    /// Fails unless init's pid is still init's, since a freeze walks the processes from there.
    fn check_alive(&self) -> Result<()> {
        ensure!(self.is_alive(), "the sandbox was killed from outside");
        Ok(())
    }

    /// Signals the agent's process group.
    pub fn signal_agent(&self, signal: i32) -> Result<()> {
        let Some(Life::Running { pid }) = self.agent.as_ref().map(|agent| agent.io().life) else { return Ok(()) };
        self.init.handle.signal(vec![-pid], signal)
    }

    /// Hangs up on an agent that has exited. What its jobs print from now on is background output.
    pub fn close_agent(&self) -> Result<()> {
        let pipes = self.agent.iter().flat_map(|agent| agent.change(|io| io.close()));
        pipes.into_iter().try_for_each(|pipe| self.background.add(pipe))
    }

    /// Forgets the shell if it has ended since this was last asked.
    fn notice_shell_exit(&mut self, log: &EventLog) -> Result<()> {
        if let Some(status) = self.init.take_shell_exit()? {
            self.shell = None;
            log.record(Event::ShellExited { status });
        }
        Ok(())
    }

    pub fn files_being_written(&self) -> Vec<PathBuf> {
        self.recorder.lock().tracker.files_being_written()
    }
}
