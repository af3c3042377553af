//! The holders of recently forked images. They are only a cache: any of them can be made again from the store.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use coppice_checkpoint::Loaded;
use coppice_trace::{Id, Store};
use parking_lot::Mutex;

use crate::HELPER_ARGUMENT;
use crate::helper::{Channel, Spawn};

const MAX_HOLDERS: usize = 16;
/// The share of the machine's memory that holders may keep. The newest is kept whatever its size.
const MEMORY_SHARE: u64 = 4;

struct Helper {
    process: Child,
    channel: Channel,
}

impl Helper {
    fn start() -> Result<Self> {
        let (channel, theirs) = Channel::pair()?;
        let mut command = Command::new("/proc/self/exe");
        // A restartable sequence of the holder's would outlive its memory in restored processes.
        command.arg0("coppice").arg(HELPER_ARGUMENT).env_clear().env("GLIBC_TUNABLES", "glibc.pthread.rseq=0");
        Ok(Self { process: command.stdin(theirs).stdout(Stdio::null()).spawn().context("starting a holder")?, channel })
    }

    fn is_alive(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    fn ask<T: serde::de::DeserializeOwned>(
        &self,
        message: &impl serde::Serialize,
        files: &[BorrowedFd],
    ) -> Result<(T, Vec<OwnedFd>)> {
        self.channel.send(message, files).context("a holder has ended")?;
        let (reply, files) = self.channel.receive::<Result<T, String>>()?.context("a holder has ended")?;
        Ok((reply.map_err(|cause| anyhow!(cause))?, files))
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub struct Holder {
    helper: Mutex<Helper>,
    loaded: Option<Loaded>,
    staging: u64,
    pass: u64,
}

impl Holder {
    fn start(helper: Helper, store: &Store, image: Option<Id>) -> Result<Self> {
        let loaded = image.map(|image| Loaded::load(store, image)).transpose()?;
        let mut pass = [0; 8];
        rustix::rand::getrandom(&mut pass, rustix::rand::GetRandomFlags::empty())?;
        let pass = u64::from_ne_bytes(pass);
        let (staging, _) = helper.ask(&(loaded.as_ref().map(Loaded::blueprint), pass), &[])?;
        loaded.iter().try_for_each(|loaded| loaded.fill(store, helper.process.id() as i32, staging))?;
        Ok(Self { helper: Mutex::new(helper), loaded, staging, pass })
    }

    pub fn loaded(&self) -> Option<&Loaded> {
        self.loaded.as_ref()
    }

    pub fn staging(&self) -> u64 {
        self.staging
    }

    pub fn pass(&self) -> u64 {
        self.pass
    }

    /// Returns the new init's pid and pidfd.
    pub fn spawn(&self, spawn: &Spawn, files: &[BorrowedFd]) -> Result<(i32, OwnedFd)> {
        let (pid, files) = self.helper.lock().ask(spawn, files)?;
        Ok((pid, super::only(files)?))
    }
}

struct Entry {
    image: Option<Id>,
    bytes: u64,
    /// Locked while the holder is made, so that forks of one step make one.
    holder: Arc<Mutex<Option<Arc<Holder>>>>,
}

pub struct Holders {
    /// The most recently used is last.
    entries: Mutex<Vec<Entry>>,
    most_bytes: u64,
    /// Started ahead, since `exec` is a good part of a first fork.
    spare: Mutex<Option<Helper>>,
}

impl Holders {
    pub fn new() -> Self {
        let machine = rustix::system::sysinfo();
        Self {
            entries: Mutex::default(),
            spare: Mutex::default(),
            most_bytes: machine.totalram * u64::from(machine.mem_unit) / MEMORY_SHARE,
        }
    }

    /// Without an image, a holder of no processes.
    pub fn get(&self, store: &Store, image: Option<Id>) -> Result<Arc<Holder>> {
        let cell = {
            let mut entries = self.entries.lock();
            let known = entries.iter().position(|entry| entry.image == image).map(|place| entries.remove(place));
            entries.push(known.unwrap_or_else(|| Entry { image, bytes: 0, holder: Arc::default() }));
            entries[entries.len() - 1].holder.clone()
        };
        let mut cell = cell.lock();
        if let Some(holder) = cell.as_ref().filter(|holder| holder.helper.lock().is_alive()) {
            return Ok(holder.clone());
        }
        let spare = self.spare.lock().take().and_then(|mut spare| spare.is_alive().then_some(spare));
        let holder = cell.insert(Arc::new(Holder::start(spare.map_or_else(Helper::start, Ok)?, store, image)?)).clone();
        let mut entries = self.entries.lock();
        entries
            .iter_mut()
            .filter(|entry| entry.image == image)
            .for_each(|entry| entry.bytes = holder.loaded().map_or(0, Loaded::resident_bytes));
        let mut evicted = Vec::new();
        while entries.len() > MAX_HOLDERS
            || entries.len() > 1 && entries.iter().map(|entry| entry.bytes).sum::<u64>() > self.most_bytes
        {
            evicted.push(entries.remove(0));
        }
        if !evicted.is_empty() {
            // Ending a process takes a while.
            std::thread::spawn(move || drop(evicted));
        }
        Ok(holder)
    }

    pub fn restock(&self) {
        if self.spare.lock().is_none() {
            *self.spare.lock() = Helper::start().ok();
        }
    }

    pub fn clear(&self) {
        self.spare.lock().take();
        self.entries.lock().clear();
    }
}
