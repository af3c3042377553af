//! The agent of a run: its process, its console and its gateway.

mod answers;
mod console;
mod keyboard;
mod login;
mod openings;
mod pump;
mod record;
mod rest;
mod screen;
mod turns;

use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

pub use answers::Answers;
use anyhow::Result;
pub use console::{Console, MAX_UNSENT_BYTES};
use coppice_gateway::Gateway;
use coppice_profiles::Applied;
pub use login::login_path;
use parking_lot::{Condvar, Mutex, MutexGuard};
pub use record::{AgentRecord, AgentSnapshot, Life};
pub use screen::Screen;
pub use turns::Turns;

use crate::wakeup::{Wakeup, is_readable_within};

/// Where an agent finds its gateway, in every fork.
pub const GATEWAY_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 26774);

/// The daemon's side of a recorded program. Its machine owns it, and the threads that pump it or follow it share it.
pub struct Agent {
    /// No byte goes in or out while this is held.
    io: Mutex<AgentIo>,
    /// Wakes the thread in [`Agent::pump`].
    wakeup: Arc<Wakeup>,
    has_moved: Condvar,
}

/// All that an agent talks to, and what is known of its process.
pub struct AgentIo {
    pub gateway: Gateway,
    pub console: Console,
    pub life: Life,
    pub(crate) openings: openings::Openings,
    program: Vec<coppice_trace::OsText>,
    pub profile: Applied,
    keyboard: keyboard::Keyboard,
    turns: Turns,
    rest: rest::Rest,
    /// The pipe to which init writes the agent's exit status.
    exit: Option<Arc<File>>,
    link: Link,
    /// Whether some thread is seeing to its [`Need`].
    is_being_served: bool,
    /// Whether its bytes wait, as after a save or while a step is under review. If the machine ends now, the agent has
    /// been given nothing since that capture.
    pub(crate) is_sealed: bool,
}

/// Whether the daemon is still connected to an agent. It only ever moves forward.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    Open,
    /// The agent has exited, and its last step is yet to be committed.
    Closed,
    /// Its machine has ended, or has no more use for it.
    Gone,
}

/// What an agent is waiting for its branch to do.
pub enum Need {
    /// Commit the step of its oldest model request that has none.
    Step,
    /// Commit a step, since it has come to rest at its prompt.
    RestStep,
    /// Commit the step of its exit.
    LastStep,
    /// Pause it, for this reason.
    Pause(String),
}

impl AgentIo {
    pub fn need(&self) -> Option<Need> {
        match self.life {
            Life::Exited { .. } => Some(Need::LastStep),
            _ if self.gateway.awaits_step() => Some(Need::Step),
            _ if let Some(reason) = self.gateway.reason_to_pause() => Some(Need::Pause(reason)),
            _ => self.awaits_rest_step().then_some(Need::RestStep),
        }
    }

    fn is_open(&self) -> bool {
        self.link == Link::Open
    }

    /// Whether the agent is at work. Its subscribers are told when that ends.
    pub fn is_going(&self) -> bool {
        self.is_open() && !self.is_sealed && !self.gateway.is_held()
    }

    pub fn is_gone(&self) -> bool {
        self.link == Link::Gone
    }

    /// Passes input on from a pipe that is readable, unless it would be lost. Returns whether the pipe has ended.
    pub fn take_input(&mut self, source: &OwnedFd) -> Result<bool> {
        let mut bytes = Vec::with_capacity(64 << 10);
        let has_ended = self.is_going() && rustix::io::read(source, rustix::buffer::spare_capacity(&mut bytes))? == 0;
        self.type_in(&bytes);
        Ok(has_ended)
    }

    /// Waits up to `timeout` for init to tell of the agent's exit.
    pub(crate) fn notice_exit(&mut self, timeout: Duration) {
        let Some(exit) = &self.exit else { return };
        if is_readable_within(exit, timeout) {
            let mut status = [0];
            match (&**exit).read_exact(&mut status) {
                Ok(()) => self.life = Life::Exited { status: status[0].into() },
                Err(_) => self.link = Link::Gone,
            }
            self.exit = None;
        }
    }

    /// Hangs up after the agent's exit. Returns the pipes that its jobs may go on printing to.
    pub(crate) fn close(&mut self) -> Vec<OwnedFd> {
        self.link = self.link.max(Link::Closed);
        self.gateway.close();
        self.console.close()
    }
}

impl Agent {
    pub(crate) fn io_within(&self, timeout: Duration) -> Option<MutexGuard<'_, AgentIo>> {
        self.io.try_lock_for(timeout)
    }

    pub fn io(&self) -> MutexGuard<'_, AgentIo> {
        self.io.lock()
    }

    /// Makes a change that the pump has to act on.
    pub fn change<T>(&self, change: impl FnOnce(&mut AgentIo) -> T) -> T {
        let result = change(&mut self.io());
        self.wakeup.set();
        result
    }

    /// Lets its bytes move again after a capture that sealed it.
    pub fn unseal(&self) {
        self.change(|io| io.is_sealed = false);
    }

    /// Waits until a condition holds, and returns whether it did in time.
    pub fn await_that(&self, timeout: Duration, holds: impl Fn(&AgentIo) -> bool) -> bool {
        !self.has_moved.wait_while_for(&mut self.io(), |io| !holds(io), timeout).timed_out()
    }
}

/// A machine's own reference to its agent. Dropping it hangs up on the model, and ends the pump.
pub struct OwnedAgent(pub Arc<Agent>);

impl Deref for OwnedAgent {
    type Target = Agent;

    fn deref(&self) -> &Agent {
        &self.0
    }
}

impl Drop for OwnedAgent {
    fn drop(&mut self) {
        self.change(|io| {
            io.link = Link::Gone;
            io.gateway.close();
        });
    }
}
