//! Keeps a room ready for each policy in recent use, so that a fork doesn't wait for namespaces to be made.
//! The same thread replaces the spare holder.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use coppice_checkpoint::Namespaces;
use coppice_sandbox::{Layout, Policy, Room};
use coppice_trace::Id;
use parking_lot::Mutex;

use super::{Holders, Landlords};
use crate::Home;
use crate::live::Janitor;

const MAX_SPARES: usize = 8;

type Probes = Box<dyn FnOnce(OwnedFd) -> Namespaces + Send>;

struct Spare {
    policy: Id,
    room: Room,
    probes: Probes,
}

pub struct Rooms {
    store: PathBuf,
    janitor: Janitor,
    landlords: Arc<Landlords>,
    count: AtomicU64,
    /// Oldest first; none once the daemon is stopping.
    spares: Mutex<Option<VecDeque<Spare>>>,
    orders: mpsc::Sender<(Id, Policy)>,
}

impl Rooms {
    pub fn start(home: &Home, janitor: Janitor, holders: Arc<Holders>, landlords: Arc<Landlords>) -> Result<Arc<Self>> {
        let (orders, queue) = mpsc::channel::<(Id, Policy)>();
        let spares = Mutex::new(Some(VecDeque::new()));
        let rooms = Arc::new(Self {
            store: home.path().to_owned(),
            janitor,
            landlords,
            count: AtomicU64::new(0),
            spares,
            orders,
        });
        let maker = rooms.clone();
        std::thread::Builder::new().name("rooms".into()).spawn(move || {
            queue.into_iter().for_each(|(id, policy)| {
                maker.stock(id, &policy);
                holders.restock(&maker.landlords, policy.sole_user());
            })
        })?;
        Ok(rooms)
    }

    fn make(&self, id: Id, policy: &Policy) -> Result<Spare> {
        let layout = Arc::new(Layout::plan(policy, &self.store)?);
        let folder = self.store.join("live").join(self.count.fetch_add(1, Ordering::Relaxed).to_string());
        let given = policy.sole_user().map(|user| self.landlords.namespaces(user)).transpose()?;
        let prepared = Room::prepare(layout, (folder.clone(), given), Namespaces::probes)
            .inspect_err(|_| self.janitor.remove(folder, None));
        let (room, probes) = prepared.context("preparing a sandbox")?;
        Ok(Spare { policy: id, room, probes: Box::new(probes) })
    }

    fn stock(&self, id: Id, policy: &Policy) {
        let is_wanted = self.spares.lock().as_ref().is_some_and(|spares| spares.iter().all(|spare| spare.policy != id));
        // Whoever needs a room will make one, and see the error.
        let Some(Ok(spare)) = is_wanted.then(|| self.make(id, policy)) else { return };
        let surplus = match &mut *self.spares.lock() {
            Some(spares) => {
                spares.push_back(spare);
                (spares.len() > MAX_SPARES).then(|| spares.pop_front()).flatten()
            }
            None => Some(spare),
        };
        surplus.into_iter().for_each(|spare| self.throw_out(spare));
    }

    fn throw_out(&self, spare: Spare) {
        let folder = spare.room.folder().to_owned();
        drop(spare);
        self.janitor.remove(folder, None);
    }

    pub fn take(&self, id: Id, policy: &Policy) -> Result<(Room, Probes)> {
        let ready = self
            .spares
            .lock()
            .as_mut()
            .and_then(|spares| spares.remove(spares.iter().position(|spare| spare.policy == id)?));
        let spare = match ready {
            Some(spare) if spare.room.layout().is_current() => spare,
            stale => {
                stale.into_iter().for_each(|spare| self.throw_out(spare));
                self.make(id, policy)?
            }
        };
        Ok((spare.room, spare.probes))
    }

    /// Call this once the sandbox that took one has started, so that making the next doesn't slow it.
    pub fn restock(&self, id: Id, policy: &Policy) {
        let _ = self.orders.send((id, policy.clone()));
    }

    pub fn close(&self) {
        let spares = self.spares.lock().take();
        spares.into_iter().flatten().for_each(|spare| self.throw_out(spare));
    }
}
