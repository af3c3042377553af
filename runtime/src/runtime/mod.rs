//! What the daemon holds: the store, its caches, and a place for each running branch.

mod caller;
mod filesystem;
mod slot;

use std::collections::HashMap;
use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use caller::{Caller, Nobody, Teller, progress};
use coppice_checkpoint::Backups;
use coppice_gateway::Network;
use coppice_sandbox::{Layers, Policy, Stack, Watcher};
use coppice_trace::{Commit, Id, Objects, Store};
pub use filesystem::{check_filesystem, filesystem_of};
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::FallocateFlags;
pub use slot::{Glance, Slot, Turn};

use crate::agent::Answers;
use crate::helper::AttributeCopier;
use crate::journal::Journal;
use crate::live::{Drain, Janitor, Live, Warm};
use crate::operations::Remotes;
use crate::outside::Outside;
use crate::settings::Settings;
use crate::supervision::{Handlers, Supervisor};
use crate::{Error, Home, api};

/// For each thread that may walk a file tree, which is done by recursion.
pub const STACK_BYTES: usize = 32 << 20;
/// As much as the index may write before it uses its log again from the start.
const RESERVE_BYTES: u64 = 4 << 20;

const REBUILT: &str = "the store's index was lost, and is rebuilt. Each branch is paused at the newest step that was taken on \
    it. Later forks, rollbacks and discards are forgotten, as are handlers and settings such as keep-abandoned";

pub struct Runtime {
    pub home: Home,
    pub store: Arc<Store>,
    pub watcher: Arc<Watcher>,
    pub backups: Backups,
    pub warm: Warm,
    pub drain: Arc<Drain>,
    pub janitor: Janitor,
    pub outside: Outside,
    pub journal: Journal,
    pub handlers: Handlers,
    /// Held while `apply` writes to a project folder.
    pub applying: Mutex<()>,
    pub collecting: Mutex<()>,
    pub settings: Mutex<Settings>,
    pub stopped: tokio::sync::Notify,
    pub layers: Layers,
    pub network: Arc<Network>,
    pub answers: Answers,
    pub remotes: Remotes,
    pub attributes: AttributeCopier,
    /// A lock for each source, so that branches which start together unpack it once.
    pub unpacking: Mutex<HashMap<String, Arc<Mutex<()>>>>,
    /// Warnings from the start, for the first client.
    pub untold: Mutex<Vec<String>>,
    myself: Weak<Self>,
    /// No other lock is waited for while this is held, so it can be taken under any.
    slots: Mutex<HashMap<String, Arc<Slot>>>,
    stopping: Mutex<()>,
    is_stopping: AtomicBool,
    has_stopped: AtomicBool,
    started: Timestamp,
}

impl Runtime {
    pub fn open(home: Home, attributes: AttributeCopier) -> Result<Arc<Self>> {
        let folder = home.path();
        check_filesystem(folder)?;
        let store = Store::open(folder).with_context(|| format!("cannot open the store at {}", folder.display()))?;
        let janitor = Janitor::start(folder.join("trash"))?;
        janitor.remove_now_or_soon(&folder.join("live"));
        // Layers are never synced, so those from before a restart of the machine may be incomplete.
        let (boot, note) = (std::fs::read("/proc/sys/kernel/random/boot_id")?, folder.join("layers/boot"));
        let is_new_boot = std::fs::read(&note).ok().as_ref() != Some(&boot);
        if is_new_boot {
            janitor.remove_now_or_soon(&folder.join("layers"));
        }
        let layers = Layers::open(folder.join("layers"))?;
        if is_new_boot {
            std::fs::write(&note, boot).with_context(|| format!("writing {}", note.display()))?;
        }
        let settings = Settings::load(&store)?;
        store.set_quota(settings.quota);
        let (watcher, warm, drain) = (Watcher::start()?, Warm::start(&home, janitor.clone())?, Drain::start()?);
        let (outside, network) = (Outside::start()?, Network::start()?);
        let runtime = Arc::new_cyclic(|myself| Self {
            store: Arc::new(store),
            watcher,
            backups: Backups::default(),
            warm,
            drain,
            outside,
            journal: Journal::open(home.path().join("journal")),
            handlers: Handlers::new(),
            has_stopped: AtomicBool::new(false),
            network,
            answers: Answers::default(),
            remotes: Remotes::default(),
            attributes,
            unpacking: Mutex::default(),
            untold: Mutex::default(),
            myself: myself.clone(),
            janitor,
            applying: Mutex::default(),
            collecting: Mutex::default(),
            settings: settings.into(),
            stopped: tokio::sync::Notify::new(),
            layers,
            slots: Mutex::default(),
            stopping: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            started: Timestamp::now(),
            home,
        });
        runtime.warm.attach(&runtime);
        let warn = |warning: String| {
            eprintln!("warning: {warning}");
            runtime.untold.lock().push(warning);
        };
        if runtime.store.was_rebuilt() {
            warn(REBUILT.to_owned());
        }
        runtime.settle_applies(None, &warn)?;
        runtime.make_reserve();
        Ok(runtime)
    }

    pub fn shared(&self) -> Arc<Self> {
        self.myself.upgrade().expect("it is borrowed")
    }

    pub fn supervisor(&self, branch: &str, live: &Live) -> Supervisor {
        Supervisor { runtime: self.shared(), branch: branch.to_owned(), policy: live.policy.clone() }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::SeqCst)
    }

    /// Whether every branch is saved, and the daemon about to leave.
    pub fn has_stopped(&self) -> bool {
        self.has_stopped.load(Ordering::SeqCst)
    }

    pub fn slot(&self, name: &str) -> Arc<Slot> {
        self.slots.lock().entry(name.to_owned()).or_default().clone()
    }

    /// Unless someone has it, or has started a branch in it again.
    pub fn forget_slot(&self, name: &str) {
        let mut slots = self.slots.lock();
        let is_empty = |slot: &Slot| slot.glance.try_lock().is_some_and(|glance| glance.init.is_none());
        if slots.get(name).is_some_and(|slot| Arc::strong_count(slot) == 1 && is_empty(slot))
            && self.branch(name).is_err()
        {
            slots.remove(name);
        }
    }

    pub fn slots(&self) -> Vec<(String, Arc<Slot>)> {
        self.slots.lock().iter().map(|(name, slot)| (name.clone(), slot.clone())).collect()
    }

    /// The turn of a branch that has no forwarded port, connection or agent at work, and has had no client for `time`.
    pub fn turn_if_unused(&self, slot: &Arc<Slot>, time: Duration) -> Option<Turn> {
        let (live, glance) = (slot.live.try_lock_arc()?, slot.glance.lock());
        let is_unused = glance.ports.is_empty() && glance.last_turn.is_none_or(|last| last.elapsed() >= time);
        drop(glance);
        let has_agent = live.iter().flat_map(|live| &live.agent).any(|agent| agent.wires().is_going());
        (is_unused && !has_agent && !live.iter().any(|live| live.egress.is_in_use()))
            .then(|| Turn::new(slot.clone(), live))
    }

    /// Whether no branch is running, or waits with a forwarded port.
    pub fn is_dormant(&self) -> bool {
        self.slots()
            .iter()
            .map(|(_, slot)| slot.glance.lock())
            .all(|glance| glance.init.is_none() && glance.ports.is_empty())
    }

    /// For work that frees space. On a full disk it gets the reserve, and what the janitor has yet to delete.
    pub fn with_room(&self, work: impl Fn() -> coppice_trace::Result<()>) -> Result<()> {
        Ok(work().or_else(|_| {
            self.free_room();
            work()
        })?)
    }

    pub fn free_room(&self) {
        let _ = std::fs::remove_file(self.home.reserve());
        self.janitor.finish();
    }

    /// Does nothing where there is no room for it.
    pub fn make_reserve(&self) {
        let allocate = |file| Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES)?);
        if !self.home.reserve().exists() && File::create(self.home.reserve()).and_then(allocate).is_err() {
            let _ = std::fs::remove_file(self.home.reserve());
        }
    }

    /// Waits for earlier operations on the branch.
    pub fn turn(&self, name: &str) -> Result<Turn> {
        self.unless_stopping(Turn::of(self.slot(name)))
    }

    /// Waits for earlier operations on the branch, but not for a command, a verdict or a replay, which may never end.
    pub fn turn_unless_busy(&self, name: &str) -> Result<Option<Turn>> {
        Turn::unless_busy(self.slot(name)).map(|turn| self.unless_stopping(turn)).transpose()
    }

    /// Ends any command that is running on the branch, rather than wait for it.
    pub fn urgent_turn(&self, name: &str) -> Result<Turn> {
        self.unless_stopping(Turn::interrupting(self.slot(name)))
    }

    fn unless_stopping(&self, turn: Turn) -> Result<Turn> {
        if self.is_stopping() {
            bail!(Error::failed("the daemon is stopping").hint("try again, and a new one will start"));
        }
        Ok(turn)
    }

    /// The layers for the tree of the commit `near`, or of one of its ancestors.
    pub fn stack(&self, tree: Id, near: Id, caller: &dyn Caller) -> Result<Stack> {
        let image = || -> Result<Option<Id>> {
            let image = self.store.load::<Policy>(self.store.load::<Commit>(near)?.policy)?.image;
            let files = image.map(|image| image.files).filter(|files| *files != tree);
            Ok(files.map(|files| self.stack_on(files, &|| Ok(None), caller)).transpose()?.map(|stack| stack.tree()))
        };
        self.stack_on(tree, &|| self.nearest_laid_out(near)?.map_or_else(image, |tree| Ok(Some(tree))), caller)
    }

    /// `below` gives a tree that has layers already.
    pub fn stack_on(&self, tree: Id, below: &dyn Fn() -> Result<Option<Id>>, caller: &dyn Caller) -> Result<Stack> {
        let mut progress = progress(caller, "laying out files");
        self.layers.stack(&*self.store, tree, below, &mut |done, total| progress(done, Some(total)))
    }

    /// The tree of the nearest of a commit and its ancestors that has a layer.
    pub fn nearest_laid_out(&self, commit: Id) -> Result<Option<Id>> {
        let found = self.store.refs(|refs| refs.ancestor(commit, |commit| self.layers.contains(commit.files)))?;
        Ok(found.map(|commit| commit.files))
    }

    pub fn status(&self) -> api::Daemon {
        api::Daemon {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            store: self.home.path().into(),
            started: self.started,
            running_branches: self.slots().iter().filter(|(_, slot)| slot.glance.lock().init.is_some()).count(),
            cgroups: crate::live::cgroups(),
        }
    }

    /// Turns operations away, until what this returns is dropped or for good. One stop goes on at a time.
    pub fn begin_stopping(&self) -> Stopping<'_> {
        let _alone = self.stopping.lock();
        self.is_stopping.store(true, Ordering::SeqCst);
        Stopping { runtime: self, _alone }
    }
}

pub struct Stopping<'a> {
    runtime: &'a Runtime,
    _alone: MutexGuard<'a, ()>,
}

impl Stopping<'_> {
    /// Every branch is saved, and the daemon is about to leave.
    pub fn finish(&self) {
        self.runtime.has_stopped.store(true, Ordering::SeqCst);
    }
}

impl Drop for Stopping<'_> {
    fn drop(&mut self) {
        self.runtime.is_stopping.store(self.runtime.has_stopped(), Ordering::SeqCst);
    }
}
