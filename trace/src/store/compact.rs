//! Replaces the records that a step wrote in haste with small ones. Ids stay as they are.
//!
//! A blob of pages becomes a delta or is compressed whole. A base is always whole, so an old step is read as quickly as a
//! new one.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::delta::{Delta, Source};
use super::pack::Location;
use super::read::Record;
use super::rewrite::Rewrite;
use super::{Store, index};
use crate::codec::PAGE;
use crate::{Id, Refs, Result};

const MAX_BASES: usize = 16;
/// A record that isn't this much smaller isn't worth its decoding.
const MOST_KEPT: f32 = 0.85;

/// Where the last version of a page is: its blob, and its number there.
pub type PageOrigin = (Id, u16);

/// Some compacted objects, which replace their records all at once or not at all.
pub struct Compaction<'a> {
    store: &'a Store,
    rewrite: Rewrite<'a>,
    compressor: zstd::bulk::Compressor<'static>,
    /// What is known of each blob that it has looked at or written.
    forms: HashMap<Id, Form>,
    /// Those that its deltas are based on.
    bases: HashSet<Id>,
}

enum Form {
    /// With its stored size as a share of its size.
    Whole(f32),
    Delta {
        pages: Vec<Option<PageOrigin>>,
        age: u32,
        spent: f32,
    },
    Unreadable,
}

impl Form {
    fn of(delta: &Delta) -> Self {
        let origin = |source: &Option<Source>| {
            source.and_then(|(base, page)| Some((*delta.bases.get(usize::from(base))?, page)))
        };
        Self::Delta { pages: delta.sources.iter().map(origin).collect(), age: delta.age, spent: delta.spent }
    }
}

fn share(part: usize, whole: usize) -> f32 {
    part as f32 / whole as f32
}

impl Store {
    /// Waits for any other work that moves records.
    pub fn compaction(&self) -> Result<Compaction<'_>> {
        let (rewrite, compressor) = (self.start_rewrite(), zstd::bulk::Compressor::new(1)?);
        Ok(Compaction { store: self, rewrite, compressor, forms: HashMap::new(), bases: HashSet::new() })
    }
}

impl Compaction<'_> {
    /// The bytes of the records that it replaces.
    pub fn replaced_bytes(&self) -> u64 {
        self.rewrite.replaced_bytes()
    }

    /// The object's bytes and place, unless it has been compacted.
    fn raw(&self, id: Id) -> Result<Option<(Vec<u8>, Location)>> {
        if self.rewrite.has(id) || !self.store.locate(id)?.is_raw() {
            return Ok(None);
        }
        Ok(match self.store.record(id)? {
            (Record::Whole(bytes), location) => Some((bytes, location)),
            (Record::Delta(_), _) => None,
        })
    }

    /// For an object that is no commit or receipt, which a rebuilt index knows by their being raw.
    pub fn compress(&mut self, id: Id) -> Result<()> {
        let Some((bytes, location)) = self.raw(id)? else { return Ok(()) };
        let frame = self.compressor.compress(&bytes)?;
        if share(frame.len(), bytes.len()) < MOST_KEPT {
            self.rewrite.replace(id, location, &frame, Vec::new())
        } else {
            Ok(())
        }
    }

    /// Compacts a blob of pages. `origins` has the last version of each, where there is one.
    pub fn compact_pages(&mut self, id: Id, origins: &[Option<PageOrigin>]) -> Result<()> {
        let Some((blob, location)) = self.raw(id)? else { return Ok(()) };
        let may_be_delta = blob.len() == origins.len() * PAGE
            && !self.bases.contains(&id)
            && !self.store.refs(|refs| index::is_base(refs.0, id))?;
        let mut frame = None;
        if let Some((mut delta, estimate)) = may_be_delta.then(|| self.delta_of(id, &blob, origins)).flatten() {
            // Deltas grow as pages drift from their bases. Once one costs more than each version so far has on average,
            // the bases included, a new base pays.
            let most = MOST_KEPT.min((1.0 + delta.spent) / (1 + delta.age) as f32);
            let (size, mut whole) = (delta.encode(id, &mut self.compressor)?.len(), estimate);
            if share(size, whole) > most {
                whole = blob.len().min(frame.insert(self.compressor.compress(&blob)?).len());
            }
            if share(size, whole) <= most {
                (delta.age, delta.spent) = (delta.age + 1, delta.spent + share(size, whole));
                self.rewrite.replace(id, location, &delta.encode(id, &mut self.compressor)?, delta.bases.clone())?;
                self.forms.insert(id, Form::of(&delta));
                self.bases.extend(delta.bases);
                return Ok(());
            }
        }
        let frame = frame.map_or_else(|| self.compressor.compress(&blob), Ok)?;
        let kept = share(frame.len(), blob.len());
        self.forms.insert(id, Form::Whole(kept.min(1.0)));
        if kept < MOST_KEPT {
            self.rewrite.replace(id, location, &frame, Vec::new())?;
            self.store.blobs.lock().insert(id, blob);
        }
        Ok(())
    }

    fn form(&mut self, id: Id) -> &Form {
        let store = self.store;
        let read = || match store.refs(|refs| index::bases_of(refs.0, id))?[..] {
            _ if store.damaged.lock().contains(&id) => Ok(Form::Unreadable),
            [] => store.locate(id).map(|at| Form::Whole(share(at.stored as usize, at.size as usize))),
            _ => store.record(id).map(|(record, _)| match record {
                Record::Delta(delta) => Form::of(&delta),
                Record::Whole(_) => Form::Unreadable,
            }),
        };
        self.forms.entry(id).or_insert_with(|| read().unwrap_or(Form::Unreadable))
    }

    /// Also estimates the size of the blob if it were compressed whole. None if no page has a base.
    fn delta_of(&mut self, id: Id, blob: &[u8], origins: &[Option<PageOrigin>]) -> Option<(Delta, usize)> {
        // `histories` has each blob that holds the last version of some pages: how many, and that blob's `age` and `spent`.
        let (mut pages, mut histories) = (Vec::new(), BTreeMap::<Id, (usize, u32, f32)>::new());
        for origin in origins {
            pages.push(origin.and_then(|(last, number)| {
                let (page, age, spent) = match self.form(last) {
                    Form::Whole(_) => (Some((last, number)), 0, 0.0),
                    Form::Delta { pages, age, spent } => (*pages.get(usize::from(number))?, *age, *spent),
                    Form::Unreadable => return None,
                };
                histories.entry(last).or_insert((0, age, spent)).0 += 1;
                page
            }));
        }
        let mut counts = BTreeMap::<Id, usize>::new();
        pages
            .iter()
            .flatten()
            .filter(|(base, _)| *base != id)
            .for_each(|(base, _)| *counts.entry(*base).or_default() += 1);
        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(*count));

        let (mut bases, mut contents, mut estimate) = (Vec::new(), Vec::new(), 0.0);
        for (base, count) in counts.into_iter().take(MAX_BASES) {
            if let Form::Whole(kept) = *self.form(base)
                && let Ok(content) = self.store.base(base)
            {
                estimate += kept * (count * PAGE) as f32;
                bases.push(base);
                contents.push(content);
            }
        }
        let source = |page: &Option<PageOrigin>| {
            page.and_then(|(base, number)| Some((bases.iter().position(|each| *each == base)? as u8, number)))
        };
        let (sources, (_, age, spent)) =
            (pages.iter().map(source).collect(), histories.into_values().max_by_key(|it| it.0)?);
        let mut delta = Delta::new(blob, bases, sources, &contents).filter(|delta| !delta.bases.is_empty())?;
        (delta.age, delta.spent) = (age, spent);
        Some((delta, (estimate as usize).max(1)))
    }

    /// Replaces the records durably, in one transaction with `change`. [`Store::repack`] frees the old ones.
    pub fn commit(self, change: impl FnOnce(&Refs) -> Result<()>) -> Result<()> {
        self.rewrite.commit(change)
    }
}
