//! The holders of recently forked images. They are only a cache: any of them can be made again from the store.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use coppice_sandbox::Layout;
use coppice_trace::{Commit, Id, Store, directory};
use parking_lot::Mutex;

use super::holder::{Blank, Holder};

const MAX_HOLDERS: usize = 16;
/// The share of the machine's memory that holders may keep. The newest is kept whatever its size.
const MEMORY_SHARE: u64 = 4;

/// An image with the policy and the files that say which of the host's files it may map.
type Key = Option<[Id; 3]>;

struct Entry {
    key: Key,
    /// Locked while the holder is made, so that forks of one step make one.
    making: Arc<Mutex<()>>,
    holder: Option<(Arc<Holder>, u64)>,
}

pub struct Holders {
    /// The most recently used is last.
    entries: Mutex<Vec<Entry>>,
    most_bytes: u64,
    /// Started ahead, since `exec` is a good part of a first fork.
    spare: Mutex<Option<Blank>>,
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

    /// Makes the entry the most recently used.
    fn with_entry<T>(&self, key: Key, work: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = self.entries.lock();
        let known = entries.iter().position(|entry| entry.key == key).map(|place| entries.remove(place));
        work(entries.push_mut(known.unwrap_or_else(|| Entry { key, making: Arc::default(), holder: None })))
    }

    /// With `files_only`, a holder of no processes.
    pub fn get(&self, store: &Store, commit: &Commit, files_only: bool, layout: &Layout) -> Result<Arc<Holder>> {
        let image = commit.processes.filter(|_| !files_only);
        let key = image.map(|image| [image, commit.policy, commit.files]);
        let _making = self.with_entry(key, |entry| entry.making.clone()).lock_arc();
        if let Some((holder, _)) = self.with_entry(key, |entry| entry.holder.clone())
            && holder.is_usable()
        {
            return Ok(holder);
        }

        let others: Vec<_> = self.entries.lock().iter().filter_map(|entry| Some(entry.holder.clone()?.0)).collect();
        let is_the_hosts =
            |path: &Path| layout.shows_host(path) && matches!(directory::find(store, commit.files, path), Ok(None));
        let blank = || self.spare.lock().take().filter(Blank::is_alive).map_or_else(Blank::start, Ok);
        let holder = Arc::new(Holder::start(store, image, &is_the_hosts, &others, blank)?);
        let bytes = holder.resident_bytes();
        let stale = self.with_entry(key, |entry| entry.holder.replace((holder.clone(), bytes)));
        let evicted = self.evict();
        if stale.is_some() || !evicted.is_empty() {
            // Ending a process takes a while.
            std::thread::spawn(move || drop((stale, evicted, others)));
        }
        Ok(holder)
    }

    fn evict(&self) -> Vec<Entry> {
        let (mut entries, mut evicted) = (self.entries.lock(), Vec::new());
        let bytes = |entries: &[Entry]| entries.iter().flat_map(|entry| &entry.holder).map(|held| held.1).sum::<u64>();
        while entries.len() > MAX_HOLDERS || entries.len() > 1 && bytes(&entries) > self.most_bytes {
            evicted.push(entries.remove(0));
        }
        evicted
    }

    pub fn restock(&self) {
        if self.spare.lock().is_none() {
            *self.spare.lock() = Blank::start().ok();
        }
    }

    pub fn clear(&self) {
        self.spare.lock().take();
        self.entries.lock().clear();
    }
}
