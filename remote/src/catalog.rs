//! Which objects a remote store has, and where.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::Result;
use coppice_trace::Id;
use coppice_trace::codec::{self, Encoding, Format};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use serde::{Deserialize, Serialize};

use crate::{REQUESTS_AT_ONCE, Remote};

pub const PACKS: &str = "packs";
pub const INDEXES: &str = "indexes";

/// The objects of one pack, in their order there. The pack and its index are both named by the index's hash.
#[derive(Default, Serialize, Deserialize)]
pub struct Index(pub Vec<Entry>);

impl Format for Index {
    const NAME: &'static str = "remote index";
    const VERSION: u32 = 2;
    const ENCODING: Encoding = Encoding::Binary(*b"CPrx");

    fn decode_older(version: u32, body: &[u8]) -> coppice_trace::Result<Self> {
        codec::unpack_version(version, body)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub id: Id,
    /// The length of its zstd frame, or of its delta.
    pub stored: u32,
    pub size: u32,
    /// Whether it names other objects.
    pub is_structure: bool,
    /// Only a delta has any. Each is somewhere in the remote store, whole.
    #[serde(deserialize_with = "codec::since::<2, _, _>")]
    pub bases: Vec<Id>,
}

#[derive(Clone)]
pub struct Place {
    pub pack: Id,
    pub bytes: Range<u64>,
    pub size: u32,
    pub bases: Vec<Id>,
}

#[derive(Default)]
pub struct Catalog {
    /// Each with its length, and the objects in it that name others.
    pub packs: BTreeMap<Id, (u64, Vec<Id>)>,
    /// Two machines may send an object at once. The whole copies come first.
    pub places: HashMap<Id, Vec<Place>>,
}

pub fn path(folder: &str, name: Id) -> Path {
    Path::from(folder).join(name.to_string())
}

impl Index {
    fn length(&self) -> u64 {
        self.0.iter().map(|entry| u64::from(entry.stored)).sum()
    }
}

impl Catalog {
    pub fn add(&mut self, pack: Id, index: &Index) {
        let structure = index.0.iter().filter(|entry| entry.is_structure).map(|entry| entry.id).collect();
        if self.packs.insert(pack, (index.length(), structure)).is_some() {
            return;
        }
        let mut end = 0;
        for Entry { id, stored, size, bases, .. } in &index.0 {
            let start = end;
            end += u64::from(*stored);
            let places = self.places.entry(*id).or_default();
            places.push(Place { pack, bytes: start..end, size: *size, bases: bases.clone() });
            places.sort_by_key(|place| !place.bases.is_empty());
        }
    }

    fn retain(&mut self, is_there: impl Fn(Id, u64) -> bool) {
        if self.packs.extract_if(.., |pack, (length, _)| !is_there(*pack, *length)).count() > 0 {
            self.places.values_mut().for_each(|places| places.retain(|place| self.packs.contains_key(&place.pack)));
            self.places.retain(|_, places| !places.is_empty());
        }
    }
}

impl Remote {
    /// Learns what is there now. A pack counts only while it has its full length and an intact index.
    pub fn refresh(&self) -> Result<()> {
        // Or an older listing could undo what a newer one has added.
        let mut catalog = self.catalog.write();
        self.threads.block_on(async {
            // In this order, since a pack is written before its index.
            let (indexes, packs) = (self.list(INDEXES).await?, self.list(PACKS).await?);
            let is_there = |name: Id, length| {
                indexes.contains_key(&name.to_string()) && packs.get(&name.to_string()) == Some(&length)
            };
            catalog.retain(is_there);
            let names = indexes.keys().filter_map(|name| name.parse().ok());
            let unknown: Vec<Id> = names.filter(|name| !catalog.packs.contains_key(name)).collect();
            let read = |name| async move { self.read(path(INDEXES, name)).await.map(|bytes| (name, bytes)) };
            let mut fetched = futures_util::stream::iter(unknown).map(read).buffer_unordered(REQUESTS_AT_ONCE);
            while let Some((name, bytes)) = fetched.try_next().await? {
                let index = bytes.filter(|bytes| Id::of(bytes) == name).map(|bytes| codec::decode::<Index>(&bytes));
                index
                    .transpose()?
                    .iter()
                    .filter(|index| is_there(name, index.length()))
                    .for_each(|index| catalog.add(name, index));
            }
            Ok(())
        })
    }

    /// Whether it has an object, and all that it takes to read that.
    pub fn has(&self, id: Id) -> bool {
        self.bases_of(id).is_some_and(|bases| bases.into_iter().all(|base| self.has_whole(base)))
    }

    pub fn has_whole(&self, id: Id) -> bool {
        self.bases_of(id).is_some_and(|bases| bases.is_empty())
    }

    /// Those that a fetch of the object needs first. None if it isn't there.
    pub fn bases_of(&self, id: Id) -> Option<Vec<Id>> {
        Some(self.catalog.read().places.get(&id)?.first()?.bases.clone())
    }

    /// The objects that name others, in the pack of this one. Fetching them together saves a round trip for each.
    pub fn structure_beside(&self, id: Id) -> Vec<Id> {
        let catalog = self.catalog.read();
        catalog.places.get(&id).map(|places| catalog.packs[&places[0].pack].1.clone()).unwrap_or_default()
    }
}
