//! Keeps namespaces ready for each policy in recent use, so that a fork doesn't wait for them to be made.
//! The same thread replaces the spare zygote.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use coppice_checkpoint::Namespaces;
use coppice_policy::Policy;
use coppice_sandbox::{Layout, PreparedNamespaces};
use coppice_trace::{Id, LogFailure, Store};
use parking_lot::Mutex;

use super::{UserNamespaces, Zygotes};
use crate::cleaner::Cleaner;

const MAX_SPARES: usize = 8;

type Probes = Box<dyn FnOnce(OwnedFd) -> Namespaces + Send>;

struct Spare {
    policy: Id,
    namespaces: PreparedNamespaces,
    probes: Probes,
}

pub struct NamespacePool {
    store: PathBuf,
    scratch: PathBuf,
    cleaner: Cleaner,
    user_namespaces: Arc<UserNamespaces>,
    count: AtomicU64,
    /// Oldest first; none once the daemon is stopping.
    spares: Mutex<Option<VecDeque<Spare>>>,
    orders: mpsc::Sender<(Id, Policy)>,
}

impl NamespacePool {
    pub fn start(
        store: &Store,
        cleaner: Cleaner,
        zygotes: Arc<Zygotes>,
        user_namespaces: Arc<UserNamespaces>,
    ) -> Result<Arc<Self>> {
        let (orders, queue) = mpsc::channel::<(Id, Policy)>();
        let spares = Mutex::new(Some(VecDeque::new()));
        let pool = Arc::new(Self {
            store: store.folder().to_owned(),
            scratch: store.scratch(),
            cleaner,
            user_namespaces,
            count: AtomicU64::new(0),
            spares,
            orders,
        });
        let maker = pool.clone();
        std::thread::Builder::new().name("namespaces".into()).spawn(move || {
            queue.into_iter().for_each(|(id, policy)| {
                maker.stock(id, &policy);
                zygotes.restock(&maker.user_namespaces, policy.ids());
            })
        })?;
        Ok(pool)
    }

    fn make(&self, id: Id, policy: &Policy) -> Result<Spare> {
        let layout = Arc::new(Layout::plan(policy, &self.store)?);
        let folder = self.scratch.join(self.count.fetch_add(1, Ordering::Relaxed).to_string());
        let given = self.user_namespaces.namespaces(policy.ids())?;
        let prepared = PreparedNamespaces::prepare(layout, (folder.clone(), given), Namespaces::probes)
            .inspect_err(|_| self.cleaner.remove(folder, None));
        let (namespaces, probes) = prepared.context("preparing a sandbox")?;
        Ok(Spare { policy: id, namespaces, probes: Box::new(probes) })
    }

    fn stock(&self, id: Id, policy: &Policy) {
        let is_wanted = self.spares.lock().as_ref().is_some_and(|spares| spares.iter().all(|spare| spare.policy != id));
        // Whoever needs them will make them, and see the error.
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
        let folder = spare.namespaces.folder().to_owned();
        drop(spare);
        self.cleaner.remove(folder, None);
    }

    pub fn take(&self, id: Id, policy: &Policy) -> Result<(PreparedNamespaces, Probes)> {
        let ready = self
            .spares
            .lock()
            .as_mut()
            .and_then(|spares| spares.remove(spares.iter().position(|spare| spare.policy == id)?));
        let spare = match ready {
            Some(spare) if spare.namespaces.layout().is_current() => spare,
            stale => {
                stale.into_iter().for_each(|spare| self.throw_out(spare));
                self.make(id, policy)?
            }
        };
        Ok((spare.namespaces, spare.probes))
    }

    /// Call this once the sandbox that took one has started, so that making the next doesn't slow it.
    pub fn restock(&self, id: Id, policy: &Policy) {
        self.orders.send((id, policy.clone())).or_warn("have namespaces prepared");
    }

    pub fn close(&self) {
        let spares = self.spares.lock().take();
        spares.into_iter().flatten().for_each(|spare| self.throw_out(spare));
    }
}
