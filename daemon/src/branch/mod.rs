//! A branch in the daemon. Whoever holds its [`BranchGuard`] may wake it, suspend it, commit its steps and undo them, and
//! nothing outside this module can.
//!
//! What must outlast the daemon is in the store, as the branch's [`BranchRef`]. A [`Branch`] has the rest.

mod agent;
mod allow;
mod beside;
mod command;
mod commit;
mod compensation;
mod lifecycle;
mod lock;
mod ports;
mod present;
mod refs;
mod review;
mod rollback;
mod save;
mod table;
mod undo;

use std::collections::HashSet;
use std::sync::Arc;

pub use agent::UNSTORED;
use anyhow::{Context as _, Result};
pub use beside::Beside;
pub use command::{Output, REFUSED_STATUS};
use commit::Trigger;
pub use commit::{REFUSED, warnings_about};
use coppice_machine::{
    Agent, Engine, EventLog, Followers, Journal, Machine, MachineHandle, Pty, Subscribers, Supervision, Supervisor,
};
use coppice_policy::{Grants, Policy};
use coppice_runtime::{Keys, api};
use coppice_trace::{BranchRef, Event, Store};
pub use lifecycle::{Forking, login_expired};
use lock::{BranchLock, LockGuard};
use parking_lot::{Mutex, RwLock};
use ports::Listener;
pub use present::Source;
pub use refs::{moved_to, reason_for_pause};
pub use rollback::Target;
pub use table::Branches;
use table::Lifecycle;

use crate::history::revisions;
use crate::reserve::Reserve;
use crate::space::Space;

/// What all branches of a daemon use.
struct Shared {
    store: Arc<Store>,
    engine: Arc<Engine>,
    journal: Arc<Journal>,
    supervision: Arc<Supervision>,
    reserve: Reserve,
    space: Arc<Space>,
    lifecycle: Lifecycle,
}

/// The daemon's entry for a branch name, whether or not the store has a branch of that name. [`Branches`] owns it, and
/// shares it with the threads that work on it.
pub struct Branch {
    name: String,
    shared: Arc<Shared>,
    /// Held for the whole of any operation that changes the branch.
    state: BranchLock<State>,
    /// A copy of what others may want to know meanwhile. Only the branch's log is used while this is held.
    status: Mutex<Status>,
    log: Arc<EventLog>,
    pub subscribers: Arc<Subscribers>,
    /// The clients that follow its spawned commands.
    followers: Arc<Followers>,
    /// Whether the holder of its lock is running a command, and so takes no capture while this is read.
    is_running_exec: RwLock<bool>,
    /// Each client that needs its machine has a copy.
    kept_running: Arc<()>,
    /// Its clients' API keys, for its agent's model and for its hooks. They are never stored.
    keys: Arc<Mutex<Keys>>,
    /// The keys that its agent's profile has found, which hooks don't get.
    agents_keys: Mutex<Keys>,
    /// The refused hosts that its agent's followers have been warned of.
    reported_hosts: Mutex<HashSet<String>>,
    /// The host's ports that are forwarded to it.
    ports: Mutex<Vec<Listener>>,
}

/// Where a branch's processes are. Whether it is paused is in its ref, since that outlasts the daemon.
#[derive(Default)]
enum State {
    /// In the store, as its latest commit has them.
    #[default]
    Suspended,
    /// In a machine. That may have been killed from outside since.
    Running(Box<Machine>),
}

/// What the holder of a branch's lock has published about it.
#[derive(Default)]
struct Status {
    machine: Option<MachineHandle>,
    /// The commands that are running in that.
    commands: Vec<Arc<RunningCommand>>,
    /// What the owner has allowed meanwhile, which the holder is to record before their step.
    grants: Vec<Grants>,
}

struct RunningCommand {
    terminal: Option<Arc<Pty>>,
}

/// The sole right to change a branch. [`Branches`] hands it out, and dropping it lets the next operation in.
pub struct BranchGuard {
    branch: Arc<Branch>,
    state: LockGuard<State>,
    /// Whether its steps go unreviewed, since a replay repeats only what was allowed when it was recorded.
    pub is_replay: bool,
}

impl Branch {
    fn new(name: &str, shared: Arc<Shared>) -> Self {
        Self {
            name: name.to_owned(),
            state: BranchLock::default(),
            status: Mutex::default(),
            log: EventLog::new(name.to_owned(), shared.journal.clone()).into(),
            subscribers: Arc::default(),
            followers: Arc::default(),
            is_running_exec: RwLock::default(),
            kept_running: Arc::default(),
            keys: Arc::default(),
            agents_keys: Mutex::default(),
            reported_hosts: Mutex::default(),
            ports: Mutex::default(),
            shared,
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its machine, as of the last time that the holder of its lock changed that.
    pub fn machine(&self) -> Option<MachineHandle> {
        self.status.lock().machine.clone()
    }

    pub fn agent(&self) -> Option<Arc<Agent>> {
        self.status.lock().machine.as_ref()?.agent.clone()
    }

    /// The events since its last commit, as far as its ref lacks them.
    pub fn pending_events(&self) -> Vec<Event> {
        self.log.pending()
    }

    /// Its state as clients know it.
    pub fn public_state(&self, head: &BranchRef) -> api::State {
        if head.is_paused {
            api::State::Paused
        } else if self.state.is_busy() {
            api::State::Busy
        } else if self.status.lock().machine.is_some() {
            api::State::Running
        } else {
            api::State::Stored
        }
    }

    fn supervisor(&self, policy: Arc<Policy>) -> Supervisor {
        Supervisor {
            shared: self.shared.supervision.clone(),
            branch: self.name.clone(),
            policy,
            keys: self.keys.clone(),
        }
    }

    /// Tells watchers of events that the branch's ref has taken in.
    fn publish(&self, events: impl IntoIterator<Item = Event>) {
        self.shared.journal.publish(&self.name, events);
    }
}

impl BranchGuard {
    fn new(branch: Arc<Branch>, state: LockGuard<State>) -> Self {
        Self { branch, state, is_replay: false }
    }

    pub fn branch(&self) -> &Arc<Branch> {
        &self.branch
    }

    /// The branch's ref, as the store has it now.
    pub fn head(&self) -> Result<BranchRef> {
        revisions::branch(&self.branch.shared.store, &self.branch.name)
    }

    fn set_head(&self, head: &BranchRef) -> Result<()> {
        Ok(self.branch.shared.store.update_refs(|refs| refs.set_branch(head))?)
    }

    pub fn machine(&self) -> Result<&Machine> {
        self.running().context("the branch isn't running")
    }

    fn machine_mut(&mut self) -> Result<&mut Machine> {
        match &mut *self.state {
            State::Running(machine) => Ok(machine),
            State::Suspended => anyhow::bail!("the branch isn't running"),
        }
    }

    fn running(&self) -> Option<&Machine> {
        match &*self.state {
            State::Running(machine) => Some(machine),
            State::Suspended => None,
        }
    }

    /// Its machine, unless it has none or that was killed from outside.
    fn alive(&self) -> Option<&Machine> {
        self.running().filter(|machine| machine.is_alive())
    }

    pub fn agent(&self) -> Option<Arc<Agent>> {
        self.running()?.agent()
    }

    fn supervisor(&self) -> Result<Supervisor> {
        Ok(self.branch.supervisor(self.machine()?.policy.clone()))
    }

    /// The one place where the state changes. It ends the machine that was there, and returns the events that no commit of
    /// that machine's has.
    fn set_state(&mut self, state: State) -> Vec<Event> {
        let former = std::mem::replace(&mut *self.state, state);
        self.publish_status();
        drop(former);
        self.branch.log.take_pending()
    }

    fn publish_status(&self) {
        self.branch.status.lock().machine = self.running().map(Machine::handle);
        self.branch.subscribers.note_change();
    }
}
