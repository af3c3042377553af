//! The content-addressed store. Objects become durable first, and refs move last.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::Connection;

use crate::codec::{self, Format};
use crate::pack::{self, Location, Tail};
use crate::{Error, Id, Refs, Result, index};

const VERSION: u32 = 1;
const VERSION_PREFIX: &str = "coppice store ";
/// A pack that has grown past this takes no further writers.
const FULL_PACK: u64 = 1 << 30;
const SMALLEST_COMPRESSED: usize = 256;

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
        let lengths = index::pack_lengths(&connection)?;
        let open = |&(number, length): &(u32, u64)| Tail::open(&folder.join("packs"), number, length);
        let packs = Packs {
            readable: HashMap::new(),
            free: lengths.iter().filter(|(_, length)| *length < FULL_PACK).map(open).collect::<Result<_>>()?,
            next_number: lengths.last().map_or(0, |(number, _)| number + 1),
        };
        Ok(Self {
            folder: folder.to_owned(),
            writing: connection.into(),
            reading: Mutex::default(),
            packs: packs.into(),
        })
    }

    pub fn writer(&self) -> Writer<'_> {
        Writer { store: self, tail: None, added: HashMap::new(), compressor: None }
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
        let mut connection = self.writing.lock();
        let transaction = connection.transaction()?;
        change(&Refs(&transaction))?;
        Ok(transaction.commit()?)
    }

    pub fn contains(&self, id: Id) -> Result<bool> {
        Ok(self.refs(|refs| index::locate(refs.0, id))?.is_some())
    }

    /// Every object, in the order that is quickest to read.
    pub fn all_objects(&self) -> Result<Vec<Id>> {
        self.refs(|refs| index::all_objects(refs.0))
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
        let location = self.refs(|refs| index::locate(refs.0, id))?.ok_or(Error::Missing(id))?;
        let mut stored = vec![0; location.stored as usize];
        match self.pack(location.pack)?.read_exact_at(&mut stored, location.offset) {
            Ok(()) => location.unpack(id, stored),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Error::Damaged(id)),
            Err(error) => Err(error.into()),
        }
    }
}

/// Adds objects, which only it can read until it commits. Dropping it leaves the store as it was.
pub struct Writer<'a> {
    store: &'a Store,
    tail: Option<Tail>,
    added: HashMap<Id, Location>,
    compressor: Option<zstd::bulk::Compressor<'static>>,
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
        Ok(self.added.contains_key(&id) || self.store.contains(id)?)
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
        let tail = match &mut self.tail {
            Some(tail) => tail,
            untaken => untaken.insert(self.store.take_tail()?),
        };
        self.added.insert(id, tail.append(id, stored, bytes.len())?);
        Ok(id)
    }

    /// Makes the objects durable, then publishes them and applies `change` in one transaction.
    pub fn commit(mut self, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
        let Some(tail) = &mut self.tail else { return self.store.update_refs(change) };
        tail.sync()?;
        let mut added: Vec<_> = self.added.drain().collect();
        added.sort_unstable_by_key(|(id, _)| *id);
        self.store.update_refs(|refs| {
            for (id, location) in added {
                index::add_object(refs.0, id, location)?;
            }
            index::set_pack_length(refs.0, tail.number, tail.length())?;
            change(refs)
        })?;
        tail.mark_committed();
        Ok(())
    }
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
        if let Some(mut tail) = self.tail.take()
            && tail.abandon().is_ok()
            && tail.length() < FULL_PACK
        {
            self.store.packs.lock().free.push(tail);
        }
    }
}
