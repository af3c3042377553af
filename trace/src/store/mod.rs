//! The content-addressed store. Objects become durable first, and refs move last.

mod check;
mod chunks;
mod compact;
mod delta;
mod fingerprints;
mod gc_lock;
mod index;
mod pack;
mod packs;
mod parallel;
mod read;
mod rebuild;
mod refs;
mod reuse;
mod rewrite;
mod ropes;
mod sources;
mod sql;
mod sweep;
mod upkeep;
mod writer;

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use check::Checked;
pub use compact::{Compaction, PageOrigin};
use gc_lock::GcLock;
pub use gc_lock::{InUse, Pin, Root, Sweep};
use packs::Packs;
use parking_lot::Mutex;
use read::BlobCache;
pub use read::StoredDelta;
pub use refs::{Application, BranchRef, Handler, Lineage, Refs};
pub use ropes::Knot;
use rusqlite::Connection;
pub use sources::{KnownImage, Receipt, Terms};
pub use writer::Writer;

use crate::codec::{self, Format};
use crate::{Error, Id, Result};

const VERSION: u32 = 2;
const VERSION_PREFIX: &str = "coppice store ";
const MAX_FOUND: usize = 1 << 16;

/// Somewhere to read objects from. Every read is checked against the id.
pub trait Objects {
    fn get(&self, id: Id) -> Result<Vec<u8>>;

    /// Whether a commit's process image has been let go of.
    fn is_thinned(&self, commit: Id) -> Result<bool>;

    /// A commit that was thinned comes without its processes.
    fn load<T: Format>(&self, id: Id) -> Result<T> {
        codec::decode::<T>(&self.get(id)?)?.or_thinned(|| self.is_thinned(id))
    }
}

/// A folder of packs, with the index of their objects and refs. The daemon owns the only one, and sees to it that no other
/// process has the folder open.
pub struct Store {
    folder: PathBuf,
    writing: Mutex<Connection>,
    reading: Mutex<Vec<Connection>>,
    packs: Mutex<Packs>,
    /// Objects that were lately found. Each step asks about many of the same ones, and SQLite reads its pages again
    /// after every commit.
    found: Mutex<HashSet<Id>>,
    /// Objects that were found damaged. A writer that has their bytes stores them again.
    damaged: Mutex<HashSet<Id>>,
    blobs: Mutex<BlobCache>,
    fingerprints: fingerprints::Fingerprints,
    /// Held by the one [`rewrite::Rewrite`], and by whoever needs all records to stay where they are.
    rewriting: Mutex<()>,
    /// Held for a whole [`Store::repack`], and taken before `rewriting`.
    repacking: Mutex<()>,
    /// Records that have been replaced, and still take space.
    replaced: Mutex<Vec<pack::Location>>,
    /// The bytes of all records, those of writers at work included.
    used: AtomicU64,
    quota: AtomicU64,
    gc_lock: GcLock,
    was_rebuilt: bool,
}

impl Store {
    /// Opens the store in an existing folder, making it if there is none.
    pub fn open(folder: &Path) -> Result<Self> {
        claim(folder).map_err(|error| error.at(folder))?;
        let mut connection = index::connect(&folder.join("index.db"))?;
        let is_new = index::schema(&connection)?.is_empty();
        if connection.is_readonly(rusqlite::MAIN_DB)? {
            return Err(Error::DamagedIndex("its header or its mode says that it can't be written".to_owned()));
        } else if is_new {
            in_transaction(&mut connection, |refs| {
                index::create(refs.0).and_then(|()| rebuild::from_packs(folder, refs))
            })?;
        } else if index::is_outdated(&connection)? {
            in_transaction(&mut connection, |refs| index::migrate(refs.0))?;
        }
        let known = index::packs(&connection)?;
        let (packs, damaged) = (Packs::open(&folder.join("packs"), &known, &connection)?, index::damaged(&connection)?);
        Ok(Self {
            folder: folder.to_owned(),
            writing: connection.into(),
            reading: Mutex::default(),
            packs: packs.into(),
            found: Mutex::default(),
            damaged: damaged.into(),
            blobs: Mutex::default(),
            fingerprints: fingerprints::Fingerprints::new()?,
            rewriting: Mutex::default(),
            repacking: Mutex::default(),
            replaced: Mutex::default(),
            was_rebuilt: is_new && !known.is_empty(),
            used: in_use(&known).into(),
            quota: u64::MAX.into(),
            gc_lock: GcLock::default(),
        })
    }

    /// Whether it had no index when it was opened, and packs to make one from.
    pub fn was_rebuilt(&self) -> bool {
        self.was_rebuilt
    }

    /// Whether some object is known to be damaged.
    pub fn has_damage(&self) -> bool {
        !self.damaged.lock().is_empty()
    }

    pub fn used_bytes(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The place for folders that last no longer than one machine or operation. A daemon empties it as it starts.
    pub fn scratch(&self) -> PathBuf {
        self.folder.join("live")
    }

    /// Writers fail rather than take [`Store::used_bytes`] beyond this.
    pub fn set_quota(&self, bytes: Option<u64>) {
        self.quota.store(bytes.unwrap_or(u64::MAX), Ordering::Relaxed);
    }

    pub fn refs<T>(&self, read: impl FnOnce(&Refs) -> Result<T>) -> Result<T> {
        let spare = self.reading.lock().pop();
        let connection = spare.map_or_else(|| index::connect(&self.folder.join("index.db")), Ok)?;
        let result = read(&Refs(&connection));
        self.reading.lock().push(connection);
        result
    }

    /// Changes refs durably: all of the changes or none.
    pub fn update_refs(&self, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
        in_transaction(&mut self.writing.lock(), change)
    }

    /// Like [`Store::update_refs`], but a power cut undoes it unless something durable has followed.
    pub fn update_refs_lazily(&self, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
        let mut connection = self.writing.lock();
        connection.pragma_update(None, "synchronous", "NORMAL")?;
        let changed = in_transaction(&mut connection, change);
        connection.pragma_update(None, "synchronous", "FULL")?;
        changed
    }

    /// Moves all that is in the index's log to its main file, so that a copy of that is whole.
    pub fn checkpoint(&self) -> Result<()> {
        Ok(self.writing.lock().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }

    pub fn contains(&self, id: Id) -> Result<bool> {
        if self.found.lock().contains(&id) {
            return Ok(true);
        }
        let is_there = self.refs(|refs| index::locate(refs.0, id))?.is_some();
        let mut found = self.found.lock();
        if found.len() >= MAX_FOUND {
            found.clear();
        }
        found.extend(is_there.then_some(id));
        Ok(is_there)
    }

    /// Every object with the bytes that it takes, in the order that is quickest to read.
    pub fn all_objects(&self) -> Result<Vec<(Id, u64)>> {
        let objects = self.refs(|refs| index::all_objects(refs.0))?;
        Ok(objects.into_iter().map(|(id, location)| (id, location.record_bytes())).collect())
    }

    fn pack_path(&self, number: u32) -> PathBuf {
        pack::path_of(&self.folder.join("packs"), number)
    }

    fn pack(&self, number: u32) -> Result<Arc<File>> {
        let mut packs = self.packs.lock();
        if let Some(file) = packs.readable.get(&number) {
            return Ok(file.clone());
        }
        let path = self.pack_path(number);
        let file = Arc::new(File::open(&path).map_err(|error| Error::from(error).at(&path))?);
        packs.readable.insert(number, file.clone());
        Ok(file)
    }
}

fn in_transaction(connection: &mut Connection, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
    let transaction = connection.transaction()?;
    change(&Refs(&transaction))?;
    Ok(transaction.commit()?)
}

fn in_use(packs: &[index::Extent]) -> u64 {
    packs.iter().map(|pack| pack.length.saturating_sub(pack.waste)).fold(0, u64::saturating_add)
}

/// Checks the store's version before anything else in it is touched. A new or older store is given this one, so that no
/// coppice opens it that can't read what follows.
fn claim(folder: &Path) -> Result<()> {
    let path = folder.join("format");
    match fs::read_to_string(&path) {
        Ok(text) => {
            let found = text.trim().strip_prefix(VERSION_PREFIX).and_then(|version| version.parse().ok());
            let found =
                found.ok_or_else(|| Error::malformed("store", format!("{} names no version", path.display())))?;
            if found >= VERSION {
                return codec::check_version("store", found, VERSION);
            }
        }
        Err(error) if error.kind() == ErrorKind::NotFound => fs::create_dir_all(folder.join("packs"))?,
        Err(error) => return Err(error.into()),
    }
    let draft = folder.join("format.new");
    let mut file = File::create(&draft)?;
    writeln!(file, "{VERSION_PREFIX}{VERSION}")?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    Ok(File::open(folder)?.sync_all()?)
}
