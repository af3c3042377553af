//! What the index notes for the store's upkeep: which commits await compaction, which were thinned, and what has expired.

use std::collections::HashSet;

use crate::{Id, Refs, Result};

impl Refs<'_> {
    /// Up to so many commits whose process images are as their steps wrote them, parents first. Each has its place in the queue.
    pub fn uncompacted(&self, most: u32) -> Result<Vec<(i64, Id)>> {
        self.rows("SELECT rowid, id FROM uncompacted ORDER BY rowid LIMIT ?", [most], |row| row.try_into())
    }

    pub fn awaits_compaction(&self, entry: (i64, Id)) -> Result<bool> {
        self.exists("SELECT 1 FROM uncompacted WHERE rowid = ? AND id = ?", entry)
    }

    pub fn set_compacted(&self, (place, id): (i64, Id)) -> Result<()> {
        self.run("DELETE FROM uncompacted WHERE rowid = ? AND id = ?", (place, id))
    }

    /// The objects that an object is stored as a delta from.
    pub fn bases_of(&self, id: Id) -> Result<Vec<Id>> {
        super::index::bases_of(self.0, id)
    }

    /// Each delta with each of its bases.
    pub fn deltas(&self) -> Result<Vec<(Id, Id)>> {
        super::index::all_deltas(self.0)
    }

    pub fn is_thinned(&self, commit: Id) -> Result<bool> {
        self.exists("SELECT 1 FROM thinned WHERE id = ?", [commit])
    }

    pub fn thinned(&self) -> Result<HashSet<Id>> {
        Ok(self.rows("SELECT id FROM thinned", [], |row| row.get(0))?.into_iter().collect())
    }

    /// Marks a commit as thinned, or as whole again. A thinned one is read without its process image, which `gc` frees.
    pub fn set_thinned(&self, commit: Id, is_thinned: bool) -> Result<()> {
        self.run(
            if is_thinned { "REPLACE INTO thinned VALUES (?)" } else { "DELETE FROM thinned WHERE id = ?" },
            [commit],
        )
    }

    /// When the oldest of all that is kept as abandoned was left behind, in seconds since the epoch.
    pub fn oldest_abandoned(&self) -> Result<Option<i64>> {
        Ok(self.rows("SELECT min(time) FROM abandoned", [], |row| row.get(0))?.pop().flatten())
    }

    /// Forgets what was abandoned up to a time. What a branch reaches of that stays.
    pub fn forget_abandoned(&self, time: i64) -> Result<()> {
        self.run("DELETE FROM abandoned WHERE time <= ?", [time])
    }

    /// Forgets the tips that the branches whose names start with this have left behind.
    pub fn forget_abandoned_by(&self, prefix: &str) -> Result<()> {
        self.run("DELETE FROM abandoned WHERE substr(branch, 1, length(?1)) = ?1", [prefix])
    }
}
