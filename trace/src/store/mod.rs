//! The content-addressed store. Objects become durable first, and refs move last.

mod sweep;
mod writer;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rusqlite::Connection;
pub use sweep::Retired;
pub use writer::Writer;

use crate::codec::{self, Format};
use crate::pack::{self, Location, Tail};
use crate::{Error, Id, Refs, Result, index};

const VERSION: u32 = 1;
const VERSION_PREFIX: &str = "coppice store ";
/// A pack that has grown past this takes no further writers.
const FULL_PACK: u64 = 1 << 30;
const MAX_FOUND: usize = 1 << 16;

/// Somewhere to read objects from. Every read is checked against the id.
pub trait Objects {
    fn get(&self, id: Id) -> Result<Vec<u8>>;

    fn load<T: Format>(&self, id: Id) -> Result<T> {
        codec::decode(&self.get(id)?)
    }
}

/// One process at a time may have a store open; the caller sees to that.
pub struct Store {
    folder: PathBuf,
    writing: Mutex<Connection>,
    reading: Mutex<Vec<Connection>>,
    packs: Mutex<Packs>,
    /// Objects that were lately found. Each step asks about many of the same ones, and SQLite reads its pages again
    /// after every commit.
    found: Mutex<HashSet<Id>>,
    /// The bytes of all records, those of writers at work included.
    used: AtomicU64,
    quota: AtomicU64,
}

struct Packs {
    readable: HashMap<u32, Arc<File>>,
    /// Each writer has a pack to itself, so that it never waits for another's bytes to reach the disk.
    free: Vec<Tail>,
    next_number: u32,
}

impl Store {
    /// Opens the store in an existing folder, making it if there is none.
    pub fn open(folder: &Path) -> Result<Self> {
        claim(folder).map_err(|error| error.at(folder))?;
        let connection = index::connect(&folder.join("index.db"))?;
        index::create(&connection)?;
        let known = index::packs(&connection)?;
        let open = |pack: &index::Extent| Tail::open(&folder.join("packs"), pack.number, pack.length);
        let packs = Packs {
            readable: HashMap::new(),
            free: known
                .iter()
                .filter(|pack| pack.length < FULL_PACK && !pack.is_wasteful())
                .map(open)
                .collect::<Result<_>>()?,
            next_number: known.last().map_or(0, |pack| pack.number + 1),
        };
        Ok(Self {
            folder: folder.to_owned(),
            writing: connection.into(),
            reading: Mutex::default(),
            packs: packs.into(),
            found: Mutex::default(),
            used: in_use(&known).into(),
            quota: u64::MAX.into(),
        })
    }

    pub fn used_bytes(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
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

    pub fn index_faults(&self) -> Result<Vec<String>> {
        self.refs(|refs| index::faults(refs.0))
    }

    fn pack(&self, number: u32) -> Result<Arc<File>> {
        let mut packs = self.packs.lock();
        if let Some(file) = packs.readable.get(&number) {
            return Ok(file.clone());
        }
        let file = Arc::new(pack::open_for_reading(&self.folder.join("packs"), number)?);
        packs.readable.insert(number, file.clone());
        Ok(file)
    }

    fn read(&self, id: Id, location: Location) -> Result<Vec<u8>> {
        let mut stored = vec![0; location.stored as usize];
        match self.pack(location.pack)?.read_exact_at(&mut stored, location.offset) {
            Ok(()) => Ok(stored),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Error::Damaged(id)),
            Err(error) => Err(error.into()),
        }
    }

    fn take_tail(&self) -> Result<Tail> {
        let mut packs = self.packs.lock();
        if let Some(tail) = packs.free.pop() {
            return Ok(tail);
        }
        let tail = Tail::open(&self.folder.join("packs"), packs.next_number, 0)?;
        packs.next_number += 1;
        Ok(tail)
    }
}

fn in_transaction(connection: &mut Connection, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
    let transaction = connection.transaction()?;
    change(&Refs(&transaction))?;
    Ok(transaction.commit()?)
}

fn in_use(packs: &[index::Extent]) -> u64 {
    packs.iter().map(|pack| pack.length - pack.waste).sum()
}

/// Checks the store's version before anything else in it is touched, or writes it for a new store.
fn claim(folder: &Path) -> Result<()> {
    let path = folder.join("format");
    match fs::read_to_string(&path) {
        Ok(text) => {
            let found = text.trim().strip_prefix(VERSION_PREFIX).and_then(|version| version.parse().ok());
            let found =
                found.ok_or_else(|| Error::malformed("store", format!("{} names no version", path.display())))?;
            codec::check_version("store", found, VERSION)
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            fs::create_dir_all(folder.join("packs"))?;
            let draft = folder.join("format.new");
            let mut file = File::create(&draft)?;
            writeln!(file, "{VERSION_PREFIX}{VERSION}")?;
            file.sync_all()?;
            fs::rename(draft, path)?;
            Ok(File::open(folder)?.sync_all()?)
        }
        Err(error) => Err(error.into()),
    }
}

impl Objects for Store {
    fn get(&self, id: Id) -> Result<Vec<u8>> {
        let locate = || self.refs(|refs| index::locate(refs.0, id))?.ok_or(Error::Missing(id));
        let mut location = locate()?;
        loop {
            match self.read(id, location) {
                Ok(stored) => return location.unpack(id, stored),
                // Its pack may have been rewritten just now.
                Err(error) => location = Some(locate()?).filter(|now| now.pack != location.pack).ok_or(error)?,
            }
        }
    }
}
