//! What the daemon holds: the store, its caches, and a place for each running branch.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use coppice_checkpoint::Backups;
use coppice_sandbox::{Layers, Stack, Watcher};
use coppice_trace::{Id, Store};
use jiff::Timestamp;
use parking_lot::{ArcMutexGuard, Mutex, RawMutex};

use crate::api::{self, Update};
use crate::live::{Alarm, Drain, Janitor, Live, Warm};
use crate::{Error, Home};

/// Whoever asked for an operation.
pub trait Caller: Sync {
    fn tell(&self, update: Update);
    fn hung_up(&self) -> &Arc<Alarm>;
    /// Asks for a command's input, and returns a pipe that it will come through.
    fn open_input(&self) -> Result<OwnedFd>;

    fn warn(&self, message: String) {
        self.tell(Update::Warning { message });
    }
}

/// Returns a function to call with the work done so far, which tells the caller now and then.
pub fn progress(caller: &dyn Caller, task: &'static str) -> impl FnMut(u64, Option<u64>) {
    let mut due = Instant::now() + Duration::from_millis(200);
    move |done, total| {
        if Instant::now() >= due {
            caller.tell(Update::Progress { task: task.to_owned(), done, total });
            due = Instant::now() + Duration::from_millis(100);
        }
    }
}

/// A branch name's place in the daemon, whether or not such a branch exists.
#[derive(Default)]
pub struct Slot {
    /// Held for the whole of any operation that changes the branch.
    live: Arc<Mutex<Option<Live>>>,
    /// What others may ask without waiting for that.
    pub glance: Mutex<Glance>,
}

#[derive(Default)]
pub struct Glance {
    /// The sandbox's init, as the host numbers it.
    pub init: Option<i32>,
    /// Ends the command that is running.
    pub interrupt: Option<Arc<Alarm>>,
}

/// The sole right to change a branch.
pub struct Turn {
    pub slot: Arc<Slot>,
    pub live: ArcMutexGuard<RawMutex, Option<Live>>,
}

impl Turn {
    /// Ends the sandbox that was there.
    pub fn replace(&mut self, live: Option<Live>) {
        self.slot.glance.lock().init = live.as_ref().map(Live::init_pid);
        *self.live = live;
    }
}

pub struct Runtime {
    pub home: Home,
    pub store: Arc<Store>,
    pub watcher: Arc<Watcher>,
    pub backups: Backups,
    pub warm: Warm,
    pub drain: Arc<Drain>,
    pub janitor: Janitor,
    /// Held while `apply` writes to a project folder.
    pub applying: Mutex<()>,
    pub stopped: tokio::sync::Notify,
    layers: Layers,
    slots: Mutex<HashMap<String, Arc<Slot>>>,
    is_stopping: AtomicBool,
    started: Timestamp,
}

impl Runtime {
    pub fn open(home: Home) -> Result<Arc<Self>> {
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
        let runtime = Arc::new(Self {
            store: Arc::new(store),
            watcher: Watcher::start()?,
            backups: Backups::default(),
            warm: Warm::start(&home, janitor.clone())?,
            drain: Drain::start()?,
            janitor,
            applying: Mutex::default(),
            stopped: tokio::sync::Notify::new(),
            layers,
            slots: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            started: Timestamp::now(),
            home,
        });
        runtime.warm.attach(&runtime);
        Ok(runtime)
    }

    pub fn slot(&self, name: &str) -> Arc<Slot> {
        self.slots.lock().entry(name.to_owned()).or_default().clone()
    }

    /// Waits for earlier operations on the branch.
    pub fn turn(&self, name: &str) -> Result<Turn> {
        let slot = self.slot(name);
        self.unless_stopping(Turn { live: slot.live.lock_arc(), slot })
    }

    /// Ends any command that is running on the branch, rather than wait for it.
    pub fn urgent_turn(&self, name: &str) -> Result<Turn> {
        self.unless_stopping(barge_in(self.slot(name)))
    }

    fn unless_stopping(&self, turn: Turn) -> Result<Turn> {
        if self.is_stopping.load(Ordering::SeqCst) {
            bail!(Error::failed("the daemon is stopping").hint("try again, and a new one will start"));
        }
        Ok(turn)
    }

    /// The layers for the tree of the commit `near`, or for a tree that no commit has yet.
    pub fn stack(&self, tree: Id, near: Option<Id>, caller: &dyn Caller) -> Result<Stack> {
        let ancestor = || {
            let laid_out =
                |near| self.store.refs(|refs| refs.ancestor(near, |commit| self.layers.contains(commit.files)));
            Ok(near.map(laid_out).transpose()?.flatten().map(|commit| commit.files))
        };
        let mut progress = progress(caller, "laying out files");
        self.layers.stack(&*self.store, tree, &ancestor, &mut |done, total| progress(done, Some(total)))
    }

    pub fn status(&self) -> api::Daemon {
        api::Daemon {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            store: self.home.path().into(),
            started: self.started,
            running_branches: self.slots.lock().values().filter(|slot| slot.glance.lock().init.is_some()).count(),
        }
    }

    /// Saves and ends every running branch. No operation changes a branch afterwards.
    pub fn shut_down(&self, warn: &(dyn Fn(String) + Sync)) {
        self.is_stopping.store(true, Ordering::SeqCst);
        let slots: Vec<_> = self.slots.lock().iter().map(|(name, slot)| (name.clone(), slot.clone())).collect();
        for (name, slot) in slots {
            let mut turn = barge_in(slot);
            if let Some(live) = &mut *turn.live
                && let Err(error) = self.save(&name, live)
            {
                warn(format!("{name} will come back as it was at its last step: {error:#}"));
            }
            turn.replace(None);
        }
        self.warm.close();
        self.janitor.finish();
        let _ = std::fs::remove_file(self.home.socket());
    }
}

fn barge_in(slot: Arc<Slot>) -> Turn {
    loop {
        if let Some(interrupt) = &slot.glance.lock().interrupt {
            interrupt.ring();
        }
        if let Some(live) = slot.live.try_lock_arc_for(Duration::from_millis(20)) {
            return Turn { slot, live };
        }
    }
}

pub fn check_filesystem(store: &Path) -> Result<(), Error> {
    let Err(error) = coppice_sandbox::check_store(&store.join(format!("daemon.probe-{}", std::process::id()))) else {
        return Ok(());
    };
    let error = Error::from(error);
    // With a hint the disk is merely full, and what is in the store can still be read.
    if error.hint.is_some() {
        return Ok(());
    }
    let message = format!(
        "the store {} is on a filesystem ({}) that can't hold branches: {error}",
        store.display(),
        filesystem_of(store)
    );
    Err(Error::failed(message).hint("set COPPICE_HOME to a folder on a local filesystem such as ext4, XFS or Btrfs"))
}

pub fn filesystem_of(path: &Path) -> String {
    let mounts = procfs::process::Process::myself()
        .and_then(|process| process.mountinfo())
        .map(|mounts| mounts.0)
        .unwrap_or_default();
    let nearest = mounts
        .into_iter()
        .filter(|mount| path.starts_with(&mount.mount_point))
        .max_by_key(|mount| mount.mount_point.as_os_str().len());
    nearest.map_or_else(|| "unknown".to_owned(), |mount| mount.fs_type)
}
