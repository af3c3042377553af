//! Makes an index from the packs alone, for a store that has lost its own.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::index;
use super::pack::{self, HEADER, Location, RECORD_HEAD};
use super::read::Record;
use crate::disk::path_to;
use crate::{BranchRef, Commit, Error, Event, Id, Receipt, Refs, Result, Terms, codec};

/// Where no record is known to start, random bytes would otherwise often pass for the head of a huge one.
const LARGEST_GUESS: u32 = 64 << 20;
const REASON: &str = "the store's index was rebuilt, and with it the branch from its newest step";

/// Hands over each record that is intact. Past a hole or damage, it looks for the next at every byte.
fn scan(file: &File, pack: u32, mut found: impl FnMut(Id, Location, Record) -> Result<()>) -> Result<()> {
    let (length, mut reader, mut start) = (file.metadata()?.len(), BufReader::new(file), HEADER.len() as u64);
    let (mut head, mut expected) = ([0; RECORD_HEAD as usize], start);
    let holes = File::open(path_to(file))?;
    reader.seek(SeekFrom::Start(start))?;
    while start + RECORD_HEAD <= length {
        reader.read_exact(&mut head)?;
        let (id, location) = Location::from_head(&head, pack, start);
        let mut next = start + 1;
        // Memory has many zeros, and an id hardly any.
        let is_likely = id.0.iter().filter(|byte| **byte == 0).count() < 8 && location.stored <= location.size;
        if is_likely && location.record().end <= length && (start == expected || location.size <= LARGEST_GUESS) {
            if let Ok(record) = Record::decode(id, read(file, location)?, location.size) {
                found(id, location, record)?;
                (next, expected) = (location.record().end, location.record().end);
            }
        } else if head == [0; RECORD_HEAD as usize] {
            // A head's lengths aren't zero, so the next one ends beyond the hole.
            let data = rustix::fs::seek(&holes, rustix::fs::SeekFrom::Data(start)).unwrap_or(length);
            next = next.max(data.saturating_sub(RECORD_HEAD));
        }
        reader.seek_relative(next as i64 - location.offset as i64)?;
        start = next;
    }
    Ok(())
}

fn read(file: &File, location: Location) -> Result<Vec<u8>> {
    let mut stored = vec![0; location.stored as usize];
    file.read_exact_at(&mut stored, location.offset)?;
    Ok(stored)
}

/// Adds each delta that gives its object. Until now its record has counted as waste.
fn add_deltas(folder: &Path, refs: &Refs, mut deltas: Vec<(Id, Location)>) -> Result<()> {
    fn bytes_of(folder: &Path, refs: &Refs, id: Id, at: Location) -> Result<(Vec<u8>, Vec<Id>)> {
        let record = Record::decode(id, read(&File::open(pack::path_of(folder, at.pack))?, at)?, at.size)?;
        let base = |id| Ok(bytes_of(folder, refs, id, index::locate(refs.0, id)?.ok_or(Error::Missing(id))?)?.0);
        let bases = record.bases();
        Ok((record.into_bytes(id, base)?, bases))
    }
    // A pull that met a compaction can leave one delta based on another.
    let mut before = usize::MAX;
    while deltas.len() < std::mem::replace(&mut before, deltas.len()) {
        for (id, at) in std::mem::take(&mut deltas) {
            match bytes_of(folder, refs, id, at) {
                Ok((_, bases)) if index::add_object(refs.0, id, at)? => {
                    index::add_bases(refs.0, id, &bases)?;
                    refs.run(
                        "UPDATE packs SET waste = waste - ? WHERE number = ?",
                        (at.record_bytes() as i64, at.pack),
                    )?;
                }
                Ok(_) => {}
                Err(_) => deltas.push((id, at)),
            }
        }
    }
    Ok(())
}

pub(super) fn from_packs(store: &Path, refs: &Refs) -> Result<()> {
    let (folder, mut commits, mut receipts, mut deltas) = (store.join("packs"), Vec::new(), Vec::new(), Vec::new());
    for (number, length) in pack::list(&folder)? {
        pack::forget_witness(&folder, number);
        if length <= HEADER.len() as u64 {
            continue;
        }
        let (file, mut waste) = (File::open(pack::path_of(&folder, number))?, length - HEADER.len() as u64);
        scan(&file, number, |id, location, record| {
            let Record::Whole(bytes) = &record else {
                deltas.push((id, location));
                return Ok(());
            };
            waste -= if index::add_object(refs.0, id, location)? { location.record_bytes() } else { 0 };
            // A branch's own bytes mustn't pass for a commit: a file that looked like one would have been compressed.
            if location.stored == location.size
                && bytes.len() >= super::writer::SMALLEST_COMPRESSED
                && !bytes.len().is_multiple_of(codec::PAGE)
                && let Ok(commit) = codec::decode::<Commit>(bytes)
            {
                commits.push((id, commit));
            }
            // A forged one can only take trust away.
            if location.stored == location.size && bytes.starts_with(b"{\"format\"") {
                receipts.extend(codec::decode::<Receipt>(bytes).map(|receipt| (id, receipt)));
            }
            Ok(())
        })?;
        index::set_pack_length(refs.0, number, length)?;
        index::add_waste(refs.0, number, waste)?;
    }
    add_deltas(&folder, refs, deltas)?;
    for (receipt, Receipt { pulled }) in receipts {
        pulled.into_iter().try_for_each(|id| refs.set_terms(id, &Terms { receipt, policy: None }))?;
    }
    commits.sort_by_key(|(_, commit)| commit.time);
    let parents: HashSet<_> = commits.iter().flat_map(|(_, commit)| &commit.parents).collect();
    let mut branches = BTreeMap::new();
    for (id, commit) in &commits {
        refs.add_commit(*id, commit)?;
        if let Some(image) = commit.processes {
            refs.set_thinned(*id, index::locate(refs.0, image)?.is_none())?;
        }
        if !parents.contains(id) {
            refs.abandon(&branch_at(*id, commit).moved_to(*id))?;
        }
        // Another store's names mean nothing here.
        if refs.terms(*id)?.is_none() {
            branches.insert(&commit.branch, (*id, commit));
        }
    }
    branches.into_values().try_for_each(|(id, commit)| refs.set_branch(&branch_at(id, commit)))
}

/// Paused, since its handlers are lost, and so is any rollback after this commit.
fn branch_at(id: Id, commit: &Commit) -> BranchRef {
    let mut branch = BranchRef { is_paused: true, ..BranchRef::new(commit.branch.clone(), id, commit.policy, 0) };
    if let Some(parent) = commit.saved_after() {
        (branch.tip, branch.saved, branch.pending) = (parent, Some(id), commit.carried());
    }
    branch.pending.push(Event::Paused { reason: REASON.to_owned() });
    branch
}
