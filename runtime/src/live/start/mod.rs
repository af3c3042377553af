//! How a sandbox starts from a step, and all that is kept ready for that.

mod holder;
mod holders;
mod host_view;
mod landlords;
mod prepared;
mod rooms;
mod standbys;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coppice_trace::{Commit, Event, Id};
use holders::Holders;
pub(super) use host_view::held_of_the_host;
use landlords::Landlords;
use prepared::Prepared;
use rooms::Rooms;
use standbys::Standbys;

use super::{Janitor, Live};
use crate::Home;
use crate::runtime::{Caller, Runtime};

/// What a sandbox starts from.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub id: Id,
    pub commit: &'a Commit,
    /// The commit's, or one that allows less.
    pub policy: Id,
    pub files_only: bool,
    /// Whether its processes are to draw fresh random numbers.
    pub reseed: bool,
}

impl<'a> Origin<'a> {
    pub fn at(id: Id, commit: &'a Commit) -> Self {
        Self { id, commit, policy: commit.policy, files_only: false, reseed: false }
    }

    /// The pending events of a branch that starts here.
    pub fn events(&self, start: Event) -> Vec<Event> {
        [start]
            .into_iter()
            .chain((self.policy != self.commit.policy).then_some(Event::Narrowed { policy: self.policy }))
            .collect()
    }
}

/// All that is kept ready so that a sandbox starts sooner.
pub struct Warm {
    holders: Arc<Holders>,
    landlords: Arc<Landlords>,
    rooms: Arc<Rooms>,
    standbys: Arc<Standbys>,
}

impl Warm {
    pub fn start(home: &Home, janitor: Janitor) -> Result<Self> {
        let holders = Arc::new(Holders::default());
        let landlords = Arc::new(Landlords::default());
        let rooms = Rooms::start(home, janitor, holders.clone(), landlords.clone())?;
        Ok(Self { rooms, holders, landlords, standbys: Standbys::start()? })
    }

    pub fn attach(&self, runtime: &Arc<Runtime>) {
        self.standbys.attach(runtime);
    }

    /// A sandbox has started from here, and another is likely to.
    pub fn note_use(&self, origin: Origin) {
        self.standbys.note_use(origin);
    }

    /// A step was committed.
    pub fn note_step(&self, id: Id, commit: &Commit) {
        self.standbys.note_step(id, commit);
    }

    pub fn drop_standbys(&self) {
        self.standbys.clear();
    }

    /// Lets go of the memory beyond `most_bytes`, and of that which wasn't wanted for `most_idle`.
    pub fn trim(&self, most_bytes: Option<u64>, most_idle: Option<Duration>) {
        self.holders.trim(most_bytes, most_idle);
        self.standbys.review();
    }

    pub fn close(&self) {
        self.standbys.close();
        self.standbys.clear();
        self.holders.clear();
        self.rooms.close();
        self.landlords.clear();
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

fn is_understood(error: &anyhow::Error) -> bool {
    error.is::<crate::Error>() || error.is::<coppice_trace::Error>()
}

impl Live {
    /// Starts a sandbox as a commit left it.
    pub fn start(runtime: &Runtime, origin: Origin, caller: &dyn Caller) -> Result<Self> {
        if let Some(ready) = runtime.warm.standbys.take(origin) {
            return Ok(Self { origin: origin.id, ..ready.release(origin.reseed)? });
        }
        let live = Prepared::new(runtime, origin, caller)
            .and_then(|prepared| prepared.release(origin.reseed))
            .map_err(|error| if is_understood(&error) { error } else { crate::doctor::blame_the_machine(error) })?;
        runtime.warm.rooms.restock(origin.policy, &live.policy);
        Ok(live)
    }
}
