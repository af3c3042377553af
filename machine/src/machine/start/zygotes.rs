//! The zygotes of recently forked images. They are only a cache: any of them can be made again from the store.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use coppice_sandbox::Layout;
use coppice_trace::{Id, IdMap, LogFailure, directory};
use parking_lot::Mutex;

use super::zygote::{Draft, Helper, Origin, Zygote};
use super::{StartPoint, UserNamespaces};
use crate::machine::Engine;

const MAX_ZYGOTES: usize = 16;
/// A zygote that exceeds the memory limit by itself stays this long, or each fork of a fan-out would load it again.
const GRACE: Duration = Duration::from_secs(1);

/// An image with the policy and the files that say which of the host's files it may map.
type Key = (Option<[Id; 3]>, IdMap);

/// Whether somebody waits for a sandbox.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Awaited,
    Ahead,
}

struct Entry {
    key: Key,
    /// Locked while the zygote is made, so that forks of one step make one. It says whether anybody has asked for it yet.
    making: Arc<Mutex<bool>>,
    zygote: Option<(Arc<Zygote>, u64)>,
    used: Instant,
}

#[derive(Default)]
pub struct Zygotes {
    pub memory_limit: Mutex<Option<u64>>,
    /// The most recently used is last.
    entries: Mutex<Vec<Entry>>,
    /// Started ahead, since `exec` is a good part of a first fork.
    spare: Mutex<Option<(IdMap, Helper)>>,
}

impl Zygotes {
    /// Makes the entry the most recently used.
    fn with_entry<T>(&self, key: Key, work: impl FnOnce(&mut Entry) -> T) -> T {
        let mut entries = self.entries.lock();
        let known = entries.iter().position(|entry| entry.key == key).map(|place| entries.remove(place));
        let (making, zygote) = known.map(|known| (known.making, known.zygote)).unwrap_or_default();
        work(entries.push_mut(Entry { key, making, zygote, used: Instant::now() }))
    }

    /// With `files_only`, a zygote of no processes. The first to wait for an image may get a relative's zygote, and leave the
    /// making of its own to the next.
    pub fn get(
        &self,
        engine: &Engine,
        from: StartPoint,
        (layout, ids): (&Layout, IdMap),
        urgency: Urgency,
    ) -> Result<Origin> {
        let StartPoint { commit, policy, files_only, .. } = from;
        let store = &*engine.store;
        let image = commit.processes.filter(|_| !files_only);
        let key = (image.map(|image| [image, policy, commit.files]), ids);
        let mut was_asked_for = self.with_entry(key, |entry| entry.making.clone()).lock_arc();
        if let Some((zygote, _)) = self.with_entry(key, |entry| entry.zygote.clone())
            && zygote.is_usable()
        {
            return Ok(zygote.into());
        }

        let held = |entry: &Entry| Some((entry.key, entry.zygote.clone()?.0));
        let (keys, others): (Vec<_>, Vec<_>) = self.entries.lock().iter().filter_map(held).unzip();
        let is_the_hosts =
            |path: &Path| layout.shows_host(path) && matches!(directory::find(store, commit.files, path), Ok(None));
        let draft = Draft::load(store, image, &is_the_hosts, &others, ids)?;
        let relative = draft.relative().and_then(|relative| others.iter().position(|it| Arc::ptr_eq(it, relative)));
        relative.into_iter().for_each(|place| self.with_entry(keys[place], |_| ()));
        if !std::mem::replace(&mut *was_asked_for, true) && urgency == Urgency::Awaited && draft.is_close() {
            return draft.into_origin();
        }
        let spare = || self.spare.lock().take_if(|(its, _)| *its == ids).map(|(_, blank)| blank);
        let blank = || spare().filter(Helper::is_alive).map_or_else(|| engine.pool.user_namespaces.blank_for(ids), Ok);
        let zygote = Arc::new(draft.into_zygote(store, blank)?);
        let bytes = zygote.resident_bytes();
        let stale = self.with_entry(key, |entry| entry.zygote.replace((zygote.clone(), bytes)));
        let evicted = self.evict(None);
        if stale.is_some() || !evicted.is_empty() {
            // Ending a process takes a while. If no thread can be started, they end on this one.
            let end = move || drop((stale, evicted, others));
            std::thread::Builder::new().name("end zygotes".into()).spawn(end).or_debug("start a thread to end zygotes");
        }
        Ok(zygote.into())
    }

    fn evict(&self, most_idle: Option<Duration>) -> Vec<Entry> {
        let most_bytes = *self.memory_limit.lock();
        let (mut entries, mut evicted) = (self.entries.lock(), Vec::new());
        while let Some(oldest) = entries.first() {
            let (idle, bytes) =
                (oldest.used.elapsed(), entries.iter().flat_map(|entry| &entry.zygote).map(|held| held.1).sum());
            let is_too_much = most_bytes.is_some_and(|most| most < bytes) && (entries.len() > 1 || idle > GRACE);
            if entries.len() <= MAX_ZYGOTES && !is_too_much && most_idle.is_none_or(|most| idle < most) {
                break;
            }
            evicted.push(entries.remove(0));
        }
        evicted
    }

    pub fn trim(&self, most_idle: Option<Duration>) {
        self.evict(most_idle);
    }

    pub fn restock(&self, user_namespaces: &UserNamespaces, ids: IdMap) {
        if self.spare.lock().as_ref().is_none_or(|(its, _)| *its != ids) {
            let fresh = user_namespaces.blank_for(ids).ok().map(|blank| (ids, blank));
            let _stale = std::mem::replace(&mut *self.spare.lock(), fresh);
        }
    }

    pub fn clear(&self) {
        self.spare.lock().take();
        self.entries.lock().clear();
    }
}
