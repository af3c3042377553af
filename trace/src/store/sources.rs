//! What a store has from elsewhere: images, and other stores' commits.

use rusqlite::params;
use serde::{Deserialize, Serialize};

use crate::codec::{Encoding, Format};
use crate::{Id, Refs, Result, Store};

pub struct KnownImage {
    /// Its source.
    pub name: String,
    /// Changes whenever that source does.
    pub stamp: Id,
    /// The object that describes it.
    pub id: Id,
}

/// Lists the commits of one pull, so that a rebuilt index doesn't take them for the store's own.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub pulled: Vec<Id>,
}

impl Format for Receipt {
    const NAME: &'static str = "receipt";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Json;
}

/// What a commit was granted by its latest pull, in place of the policy that the commit names.
#[derive(Clone)]
pub struct Terms {
    pub receipt: Id,
    /// None where nothing is known of a grant, after the index was rebuilt.
    pub policy: Option<Id>,
}

impl Refs<'_> {
    pub fn images(&self) -> Result<Vec<KnownImage>> {
        self.rows("SELECT name, stamp, id FROM images ORDER BY name", [], |row| {
            row.try_into().map(|(name, stamp, id)| KnownImage { name, stamp, id })
        })
    }

    pub fn set_image(&self, KnownImage { name, stamp, id }: &KnownImage) -> Result<()> {
        self.run("REPLACE INTO images VALUES (?, ?, ?)", params![name, stamp, id])
    }

    pub fn remove_image(&self, name: &str) -> Result<()> {
        self.run("DELETE FROM images WHERE name = ?", [name])
    }

    /// None for a commit that was made in this store.
    pub fn terms(&self, id: Id) -> Result<Option<Terms>> {
        let found = self.rows("SELECT receipt, policy FROM pulled WHERE id = ?", [id], |row| {
            row.try_into().map(|(receipt, policy)| Terms { receipt, policy })
        });
        Ok(found?.pop())
    }

    pub fn set_terms(&self, id: Id, Terms { receipt, policy }: &Terms) -> Result<()> {
        self.run("REPLACE INTO pulled VALUES (?, ?, ?)", params![id, receipt, policy])
    }
}

impl Store {
    /// Whether a commit came from another store.
    pub fn is_pulled(&self, id: Id) -> Result<bool> {
        Ok(self.refs(|refs| refs.terms(id))?.is_some())
    }
}
