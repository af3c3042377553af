//! Removes objects, and gives their space back.

use std::fs::OpenOptions;
use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use rustix::fs::FallocateFlags;

use super::pack::Location;
use super::{Store, Sweep, index};
use crate::{Error, Id, Result};

/// How much is moved in one transaction, which holds up every step.
const MOVE_OBJECTS: usize = 4096;
const MOVE_BYTES: u64 = 64 << 20;

/// Packs that no writer adds to any more.
pub struct Retired(Vec<u32>);

impl Store {
    pub fn remove(&self, _: &Sweep, ids: &[Id]) -> Result<()> {
        self.found.lock().clear();
        let mut removed = Vec::new();
        self.update_refs(|refs| {
            for id in ids {
                let location = index::remove_object(refs.0, *id)?;
                removed.extend(
                    location
                        .map(|at| self.is_record_of(*id, at).map(|is_it| is_it.then_some(at)))
                        .transpose()?
                        .flatten(),
                );
            }
            Ok(())
        })?;
        self.used.store(super::in_use(&self.refs(|refs| index::packs(refs.0))?), Ordering::Relaxed);
        // This frees most of the space without needing any. What it can't free, rewriting will.
        let follows = |a: &Location, b: &Location| a.pack == b.pack && a.record().end == b.record().start;
        for run in removed.chunk_by(follows) {
            let (start, end) = (run[0].record().start, run[run.len() - 1].record().end);
            let file = OpenOptions::new().write(true).open(self.pack_path(run[0].pack))?;
            let _ =
                rustix::fs::fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start, end - start);
        }
        Ok(())
    }

    /// Picks the packs that are worth rewriting. With no writer about, every pack that takes writers is in the free list.
    pub fn retire_wasteful_packs(&self, _: &Sweep) -> Result<Retired> {
        let packs = self.refs(|refs| index::packs(refs.0))?.into_iter();
        let wasteful: Vec<_> = packs.filter(index::Extent::is_wasteful).map(|pack| pack.number).collect();
        self.packs.lock().free.retain(|tail| !wasteful.contains(&tail.number));
        Ok(Retired(wasteful))
    }

    /// Moves the objects of retired packs to others, beside readers and writers. Nothing may be removed meanwhile.
    pub fn rewrite(&self, Retired(numbers): Retired) -> Result<()> {
        let objects = self.refs(|refs| index::all_objects(refs.0))?;
        for number in numbers {
            let mut rest = super::check::objects_in(&objects, number);
            while let [(_, first), ..] = rest {
                let count = rest.partition_point(|(_, at)| at.offset - first.offset < MOVE_BYTES).min(MOVE_OBJECTS);
                self.relocate(&rest[..count])?;
                rest = &rest[count..];
            }
            // The file first: a row without a file is rewritten again, and a file without a row would stay for ever.
            let mut packs = self.packs.lock();
            packs.readable.remove(&number);
            let path = self.pack_path(number);
            match std::fs::remove_file(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::from(error).at(&path)),
                _ => drop(packs),
            }
            std::fs::File::open(self.folder.join("packs"))?.sync_all()?;
            self.update_refs(|refs| index::remove_pack(refs.0, number))?;
        }
        Ok(())
    }

    fn relocate(&self, objects: &[(Id, Location)]) -> Result<()> {
        let mut writer = self.writer();
        for (id, location) in objects {
            let stored = self.read(*id, *location)?;
            // If the index is wrong about it, the old pack still has it somewhere.
            location.unpack(*id, stored.clone())?;
            writer.append(*id, &stored, location.size as usize)?;
        }
        let forget =
            |refs: &crate::Refs| objects.iter().try_for_each(|(id, _)| index::remove_object(refs.0, *id).map(drop));
        writer.commit_between(true, forget, |_| Ok(()))?;
        self.used.fetch_sub(objects.iter().map(|(_, location)| location.record_bytes()).sum(), Ordering::Relaxed);
        Ok(())
    }
}
