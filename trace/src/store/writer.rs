use std::collections::HashMap;
use std::sync::atomic::Ordering;

use super::pack::{Location, RECORD_HEAD, Tail};
use super::{FULL_PACK, InUse, Objects, Store, index};
use crate::codec::{self, Format};
use crate::{Error, Id, Refs, Result};

pub(super) const SMALLEST_COMPRESSED: usize = 256;

/// Adds objects, which only it can read until it commits. Dropping it leaves the store as it was.
pub struct Writer<'a> {
    store: &'a Store,
    tail: Option<Tail>,
    added: HashMap<Id, Location>,
    compressor: Option<zstd::bulk::Compressor<'static>>,
    /// What it has counted against the quota and not committed.
    reserved: u64,
    /// It counts on the objects that it found stored, and its pack mustn't be retired under it.
    _in_use: InUse<'a>,
}

impl Store {
    /// Waits for a sweep that is under way.
    pub fn writer(&self) -> Writer<'_> {
        let _in_use = self.gc_lock.share_again();
        Writer { store: self, tail: None, added: HashMap::new(), compressor: None, reserved: 0, _in_use }
    }
}

impl Writer<'_> {
    /// Stores bytes as they are, for when time matters more than space.
    pub fn put(&mut self, bytes: &[u8]) -> Result<Id> {
        self.add(bytes, false)
    }

    pub fn put_compressed(&mut self, bytes: &[u8]) -> Result<Id> {
        self.add(bytes, bytes.len() >= SMALLEST_COMPRESSED)
    }

    pub fn save<T: Format>(&mut self, value: &T) -> Result<Id> {
        self.put(&codec::encode(value))
    }

    pub fn contains(&self, id: Id) -> Result<bool> {
        Ok(self.added.contains_key(&id) || !self.store.damaged.lock().contains(&id) && self.store.contains(id)?)
    }

    fn add(&mut self, bytes: &[u8], compress: bool) -> Result<Id> {
        let id = Id::of(bytes);
        if self.contains(id)? {
            return Ok(id);
        }
        let compressed = match (compress, &mut self.compressor) {
            (false, _) => None,
            (true, Some(compressor)) => Some(compressor.compress(bytes)?),
            (true, unmade) => Some(unmade.insert(zstd::bulk::Compressor::new(1)?).compress(bytes)?),
        };
        let stored = compressed.as_deref().filter(|compressed| compressed.len() < bytes.len()).unwrap_or(bytes);
        let quota = self.store.quota.load(Ordering::Relaxed);
        if self.store.used_bytes().saturating_add(RECORD_HEAD + stored.len() as u64) > quota {
            return Err(Error::OverQuota(quota));
        }
        self.append(id, stored, bytes.len()).map(|()| id)
    }

    pub(super) fn append(&mut self, id: Id, stored: &[u8], size: usize) -> Result<()> {
        let tail = match &mut self.tail {
            Some(tail) => tail,
            untaken => untaken.insert(self.store.take_tail()?),
        };
        let location = tail.append(id, stored, size)?;
        self.reserved += location.record_bytes();
        self.store.used.fetch_add(location.record_bytes(), Ordering::Relaxed);
        self.added.insert(id, location);
        Ok(())
    }

    /// Makes the objects durable, then publishes them and applies `change` in one transaction.
    pub fn commit(self, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
        self.commit_between(true, |_| Ok(()), change)
    }

    /// The objects are synced all the same, but a power cut undoes it unless something durable has followed.
    pub fn commit_lazily(self, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
        self.commit_between(false, |_| Ok(()), change)
    }

    pub(super) fn commit_between(
        mut self,
        is_durable: bool,
        before: impl FnOnce(&Refs) -> Result<()>,
        after: impl FnOnce(&Refs) -> Result<()>,
    ) -> Result<()> {
        let Some(tail) = &mut self.tail else {
            return transact(self.store, is_durable, |refs| before(refs).and_then(|()| after(refs)));
        };
        tail.sync()?;
        let mut added: Vec<_> = self.added.drain().collect();
        added.sort_unstable_by_key(|(id, _)| *id);
        let mended: Vec<_> =
            added.iter().map(|(id, _)| *id).filter(|id| self.store.damaged.lock().contains(id)).collect();
        let committed = transact(self.store, is_durable, |refs| {
            before(refs)?;
            index::set_pack_length(refs.0, tail.number, tail.length())?;
            for id in &mended {
                index::remove_object(refs.0, *id)?;
                index::set_damaged(refs.0, *id, false)?;
            }
            for (id, location) in added {
                // Another writer may have stored it meanwhile.
                if !index::add_object(refs.0, id, location)? {
                    index::add_waste(refs.0, location.pack, location.record_bytes())?;
                }
            }
            after(refs)
        });
        if matches!(committed, Err(Error::Index(_))) {
            // A transaction whose sync failed may yet be found after a crash, so the next daemon decides about its bytes.
            self.tail = None;
            return committed;
        }
        committed?;
        mended.iter().for_each(|id| _ = self.store.damaged.lock().remove(id));
        tail.mark_committed(is_durable);
        self.reserved = 0;
        Ok(())
    }
}

fn transact(store: &Store, is_durable: bool, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
    if is_durable { store.update_refs(change) } else { store.update_refs_lazily(change) }
}

impl Objects for Writer<'_> {
    fn get(&self, id: Id) -> Result<Vec<u8>> {
        match (self.added.get(&id), &self.tail) {
            (Some(location), Some(tail)) => location.unpack(id, tail.read(*location)?),
            _ => self.store.get(id),
        }
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.store.used.fetch_sub(self.reserved, Ordering::Relaxed);
        if let Some(mut tail) = self.tail.take()
            && tail.abandon().is_ok()
            && tail.length() < FULL_PACK
        {
            self.store.packs.lock().free.push(tail);
        }
    }
}
