//! How a sandbox starts from a step, and all that is kept ready for that.

mod id_limits;
mod namespaces;
mod prepared;
mod standbys;
mod userns;
mod zygote;
mod zygotes;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_policy::Policy;
use coppice_trace::{Commit, Id, Objects, Store};
use namespaces::NamespacePool;
use prepared::Prepared;
pub(super) use prepared::Unreleased;
use standbys::Standbys;
use userns::UserNamespaces;
use zygotes::{Urgency, Zygotes};

use super::{Engine, Machine};
use crate::agent::AgentRecord;
use crate::caller::Caller;
use crate::cleaner::Cleaner;

/// What a machine starts from, and how.
#[derive(Clone, Copy)]
pub struct StartPoint<'a> {
    pub id: Id,
    pub commit: &'a Commit,
    /// The commit's, or that of the branch which is to have it.
    pub policy: Id,
    pub files_only: bool,
    /// Whether its processes are to draw fresh random numbers.
    pub reseed: bool,
}

impl<'a> StartPoint<'a> {
    pub fn at(id: Id, commit: &'a Commit) -> Self {
        Self { id, commit, policy: commit.policy, files_only: false, reseed: false }
    }

    /// The agent that a machine has when it starts here.
    pub fn agent(&self, store: &Store) -> Result<Option<AgentRecord>> {
        let agent = self.commit.agent.filter(|_| self.commit.is_complete() && !self.files_only);
        let Some(agent) = agent else { return Ok(None) };
        let mut record: AgentRecord = store.load(agent)?;
        if store.is_pulled(self.id)? {
            record.gateway.redirect(store.load::<Policy>(self.policy)?.granted_upstream);
            // These name files of the host's, which another store has no say about.
            (record.profile.keys, record.profile.servers, record.profile.login) = Default::default();
        }
        Ok(Some(record))
    }
}

/// All that is kept ready so that a machine starts sooner. The engine owns it, and all of it can be made again.
pub struct Pool {
    zygotes: Arc<Zygotes>,
    user_namespaces: Arc<UserNamespaces>,
    namespaces: Arc<NamespacePool>,
    standbys: Arc<Standbys>,
}

impl Pool {
    pub(super) fn start(store: &Store, cleaner: Cleaner) -> Result<Self> {
        let zygotes = Arc::new(Zygotes::default());
        let user_namespaces = Arc::new(UserNamespaces::default());
        let namespaces = NamespacePool::start(store, cleaner, zygotes.clone(), user_namespaces.clone())?;
        Ok(Self { namespaces, zygotes, user_namespaces, standbys: Standbys::start()? })
    }

    pub(super) fn attach(&self, engine: &Arc<Engine>) {
        self.standbys.attach(engine);
    }

    /// Prepares a standby, since a machine has started from here and another is likely to.
    pub fn note_use(&self, from: StartPoint) {
        self.standbys.note_use(from);
    }

    /// Prepares a standby of a new step, if the step before it was forked.
    pub fn note_step(&self, id: Id, commit: &Commit) {
        self.standbys.note_step(id, commit);
    }

    pub fn drop_standbys(&self) {
        self.standbys.clear();
    }

    /// Bounds the memory that zygotes keep.
    pub fn set_memory_limit(&self, bytes: Option<u64>) {
        *self.zygotes.memory_limit.lock() = bytes;
    }

    /// Lets go of the memory beyond that bound, and of that which wasn't wanted for `most_idle`.
    pub fn trim(&self, most_idle: Option<Duration>) {
        self.zygotes.trim(most_idle);
        self.standbys.review();
    }

    pub fn close(&self) {
        self.standbys.close();
        self.standbys.clear();
        self.zygotes.clear();
        self.namespaces.close();
        self.user_namespaces.clear();
    }
}

/// The kernel drops a descriptor that its receiver has no room for.
fn only(mut files: Vec<OwnedFd>) -> Result<OwnedFd> {
    files.pop().context("the daemon has run out of descriptors")
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

impl Machine {
    /// Restores a sandbox as a commit left it, and lets its processes go unless `keeps_still`. Then they wait for
    /// [`Machine::release`].
    pub fn start(engine: &Engine, from: StartPoint, keeps_still: bool, caller: &dyn Caller) -> Result<Self> {
        let standby = engine.pool.standbys.take(from);
        let had_standby = standby.is_some();
        let prepared = standby.map_or_else(|| Prepared::new(engine, from, Urgency::Awaited, caller), Ok)?;
        let mut machine = prepared.into_machine(from.reseed)?;
        machine.origin = from.id;
        id_limits::check_files(engine, from, &machine, caller)?;
        if !keeps_still {
            machine.release()?;
        }
        if !had_standby {
            engine.pool.namespaces.restock(from.policy, &machine.policy);
        }
        Ok(machine)
    }
}
