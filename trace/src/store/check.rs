//! Finds what is damaged in the index and the packs.

use std::collections::HashSet;
use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use super::pack::{self, HEADER, Location, RECORD_HEAD};
use super::read::Record;
use super::{Store, index};
use crate::{Error, Id, LogFailure, Result};

#[derive(Default)]
pub struct Checked {
    pub objects: u64,
    pub intact: HashSet<Id>,
    pub problems: Vec<String>,
}

/// `objects` is in the order of their places.
fn objects_in(objects: &[(Id, Location)], pack: u32) -> &[(Id, Location)] {
    &objects[objects.partition_point(|(_, at)| at.pack < pack)..objects.partition_point(|(_, at)| at.pack <= pack)]
}

impl Store {
    /// Fails if the index is at odds with itself. Nothing may be freed by such an index.
    pub fn check_index(&self) -> Result<()> {
        let (faults, packs, objects) = self.refs(|refs| {
            let _one_instant = refs.0.unchecked_transaction()?;
            Ok((index::faults(refs.0)?, index::packs(refs.0)?, index::all_objects(refs.0)?))
        })?;
        let unaccounted = packs.iter().filter(|pack| !pack.is_accounted_for(objects_in(&objects, pack.number)));
        let unaccounted = unaccounted.map(|pack| format!("its objects don't add up to pack {}", pack.number));
        faults.into_iter().chain(unaccounted).next().map_or(Ok(()), |fault| Err(Error::DamagedIndex(fault)))
    }

    /// Whether the pack agrees that this object lies there. Fails if it has another there, whole.
    pub(super) fn is_record_of(&self, id: Id, location: Location) -> Result<bool> {
        let (mut head, start) = ([0; RECORD_HEAD as usize], location.record().start);
        if !self.pack(location.pack).is_ok_and(|file| file.read_exact_at(&mut head, start).is_ok()) {
            return Ok(false);
        }
        let (named, _) = Location::from_head(&head, location.pack, start);
        if named != id
            && self.read(named, location).and_then(|stored| Record::decode(named, stored, location.size)).is_ok()
        {
            return Err(Error::DamagedIndex(format!("it has the object {} under another id", named.short())));
        }
        Ok(head[..] == location.head(id))
    }

    /// Reads every object. The bytes around one that is intact are mended, since they follow from it.
    pub fn check_objects(&self, mut progress: impl FnMut(u64, u64)) -> Result<Checked> {
        let _unmoved = self.rewriting.lock();
        self.drop_cache();
        let (objects, mut checked) = (self.refs(|refs| index::all_objects(refs.0))?, Checked::default());
        let mut last_pack = None;
        for (id, location) in &objects {
            progress(checked.objects, objects.len() as u64);
            checked.objects += 1;
            let (name, has_its_head) =
                (pack::path_of("packs".as_ref(), location.pack), self.is_record_of(*id, *location)?);
            let mut bases = match self.check_object(*id) {
                Ok(bases) => bases,
                // The fault is its base's, which has a line of its own.
                Err(Error::Damaged(base)) if base != *id => continue,
                Err(error) => {
                    checked.problems.push(format!("{error} ({}, byte {})", name.display(), location.offset));
                    continue;
                }
            };
            bases.sort();
            if !bases.is_empty() && bases != self.refs(|refs| index::bases_of(refs.0, *id))? {
                return Err(Error::DamagedIndex(format!("it is wrong about the bases of the object {}", id.short())));
            }
            checked.intact.insert(*id);
            let header = (last_pack.replace(location.pack) != Some(location.pack)).then(|| (0, HEADER.to_vec()));
            for (start, bytes) in
                header.into_iter().chain((!has_its_head).then(|| (location.record().start, location.head(*id))))
            {
                if self.mend(location.pack, start, &bytes)? {
                    checked.problems.push(format!("{} was damaged at byte {start}, and is mended", name.display()));
                }
            }
        }
        let damaged = self.damaged.lock().clone();
        if !damaged.is_empty() {
            self.damaged.lock().retain(|id| !checked.intact.contains(id));
            // Without room for this, only the next daemon forgets them.
            self.update_refs(|refs| {
                damaged.iter().try_for_each(|id| index::set_damaged(refs.0, *id, !checked.intact.contains(id)))
            })
            .or_warn("record damaged objects");
        }
        Ok(checked)
    }

    /// Reads an object and checks it against its id. Returns its bases, if it is a delta.
    fn check_object(&self, id: Id) -> Result<Vec<Id>> {
        let (record, _) = self.record(id)?;
        let bases = record.bases();
        record.into_bytes(id, |base| self.base(base)).map(|_| bases)
    }

    /// Writes these bytes at a place in a pack, unless they are there. Returns whether it wrote them.
    fn mend(&self, pack: u32, start: u64, bytes: &[u8]) -> Result<bool> {
        // A repacking may have removed it meanwhile.
        let Ok(file) = OpenOptions::new().read(true).write(true).open(self.pack_path(pack)) else { return Ok(false) };
        let mut found = vec![0; bytes.len()];
        if file.read_exact_at(&mut found, start).is_err() || found == bytes {
            return Ok(false);
        }
        file.write_all_at(bytes, start).and_then(|()| file.sync_data())?;
        Ok(true)
    }
}
