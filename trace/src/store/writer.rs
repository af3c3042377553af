use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering;

use super::delta::Delta;
use super::pack::{Location, RECORD_HEAD, Tail};
use super::parallel::in_parallel;
use super::read::Record;
use super::{InUse, Objects, Store, index};
use crate::codec::{self, Format};
use crate::{Error, Id, Refs, Result};

pub(super) const SMALLEST_COMPRESSED: usize = 256;

/// Adds objects, which only it can read until it commits. Dropping it leaves the store as it was.
pub struct Writer<'a> {
    pub(super) store: &'a Store,
    tail: Option<Tail>,
    is_cold: bool,
    /// Each with its bases, if it is a delta.
    added: HashMap<Id, (Location, Vec<Id>)>,
    compressor: Option<zstd::bulk::Compressor<'static>>,
    /// What it has counted against the quota and not committed.
    reserved: u64,
    /// It counts on the objects that it found stored.
    _in_use: InUse<'a>,
}

impl Store {
    /// Waits for a sweep that is under way.
    pub fn writer(&self) -> Writer<'_> {
        let _in_use = self.gc_lock.share_again();
        Writer {
            store: self,
            tail: None,
            is_cold: false,
            added: HashMap::new(),
            compressor: None,
            reserved: 0,
            _in_use,
        }
    }

    /// For records that won't be rewritten again.
    pub(super) fn cold_writer(&self) -> Writer<'_> {
        let mut writer = self.writer();
        writer.is_cold = true;
        writer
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

    /// Stores objects whose ids are known, and compresses them on all processors.
    pub(super) fn put_all_compressed(&mut self, objects: Vec<(Id, Vec<u8>)>) -> Result<()> {
        let (mut new, mut seen) = (Vec::new(), HashSet::new());
        for (id, bytes) in objects {
            new.extend((seen.insert(id) && !self.contains(id)?).then_some((id, bytes)));
        }
        let compress = |share: &[(Id, Vec<u8>)]| {
            let mut compressor = zstd::bulk::Compressor::new(1)?;
            share.iter().map(|(_, bytes)| compressor.compress(bytes)).collect()
        };
        let frames = if new.is_empty() { Vec::new() } else { in_parallel(&new, compress)? };
        for ((id, bytes), frame) in new.iter().zip(&frames) {
            let stored = if frame.len() < bytes.len() { frame } else { bytes };
            self.append_within_quota(*id, stored, bytes.len(), Vec::new())?;
        }
        Ok(())
    }

    /// Stores another store's delta of an object of this size, once that is found to give the object. Its bases must be here.
    pub fn put_delta(&mut self, id: Id, stored: &[u8], size: u32) -> Result<()> {
        let delta = Delta::decode(id, stored, size as usize)?;
        let (bases, mut stays_one) = (delta.bases.clone(), !self.store.damaged.lock().contains(&id));
        for base in &bases {
            stays_one &= self.contains(*base)?
                && match self.added.get(base) {
                    Some((_, its_bases)) => its_bases.is_empty(),
                    None => self.store.refs(|refs| index::bases_of(refs.0, *base))?.is_empty(),
                };
        }
        let bytes = Record::Delta(delta).into_bytes(id, |base| self.base(base))?;
        if !stays_one || bases.is_empty() || stored.len() >= bytes.len() {
            return self.put_compressed(&bytes).map(drop);
        }
        if self.contains(id)? { Ok(()) } else { self.append_within_quota(id, stored, bytes.len(), bases) }
    }

    fn base(&self, id: Id) -> Result<super::read::Blob> {
        if !self.added.contains_key(&id) {
            return self.store.base(id);
        }
        self.store.cached_or(id, || self.get(id))
    }

    pub fn save<T: Format>(&mut self, value: &T) -> Result<Id> {
        self.put(&codec::encode(value))
    }

    pub fn contains(&self, id: Id) -> Result<bool> {
        Ok(self.added.contains_key(&id) || !self.store.damaged.lock().contains(&id) && self.store.contains(id)?)
    }

    /// A folder on the store's disk, for files without a name.
    pub fn scratch(&self) -> &std::path::Path {
        self.store.folder()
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
        self.append_within_quota(id, stored, bytes.len(), Vec::new()).map(|()| id)
    }

    fn append_within_quota(&mut self, id: Id, stored: &[u8], size: usize, bases: Vec<Id>) -> Result<()> {
        let quota = self.store.quota.load(Ordering::Relaxed);
        if self.store.used_bytes().saturating_add(RECORD_HEAD + stored.len() as u64) > quota {
            return Err(Error::OverQuota(quota));
        }
        self.append(id, stored, size, bases)
    }

    pub(super) fn append(&mut self, id: Id, stored: &[u8], size: usize, bases: Vec<Id>) -> Result<()> {
        let tail = match &mut self.tail {
            Some(tail) => tail,
            untaken => untaken.insert(self.store.packs.lock().take(self.is_cold)?),
        };
        let location = tail.append(id, stored, size)?;
        self.reserved += location.record_bytes();
        self.store.used.fetch_add(location.record_bytes(), Ordering::Relaxed);
        self.added.insert(id, (location, bases));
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
            for (id, (location, bases)) in added {
                match index::add_object(refs.0, id, location)? {
                    true => index::add_bases(refs.0, id, &bases)?,
                    // Another writer has stored it meanwhile.
                    false => index::add_waste(refs.0, location.pack, location.record_bytes())?,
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
            (Some((location, _)), Some(tail)) => {
                Record::decode(id, tail.read(*location)?, location.size)?.into_bytes(id, |base| self.base(base))
            }
            _ => self.store.get(id),
        }
    }

    fn is_thinned(&self, commit: Id) -> Result<bool> {
        self.store.is_thinned(commit)
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.store.used.fetch_sub(self.reserved, Ordering::Relaxed);
        if let Some(mut tail) = self.tail.take()
            && tail.abandon().is_ok()
        {
            self.store.packs.lock().give_back(tail, self.is_cold);
        }
    }
}
