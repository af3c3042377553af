//! Moves objects through a folder or an S3-compatible store. `docs/format.md` gives the layout.
//!
//! Nothing there is ever changed but a label, so any number of machines can use one at once.
//!
//! This crate is internal to coppice, and has no stable interface. Use `coppice-runtime`.

#![forbid(unsafe_code)]

mod catalog;
mod fetch;
mod place;
mod send;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use catalog::Catalog;
use coppice_trace::codec::{self, Encoding, Format};
pub use fetch::Fetched;
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

const LABELS: &str = "labels";
const REQUESTS_AT_ONCE: usize = 8;

pub struct Remote {
    url: String,
    store: Arc<dyn ObjectStore>,
    threads: tokio::runtime::Runtime,
    catalog: RwLock<Catalog>,
}

/// What has crossed so far.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub objects: u64,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Marker {}

impl Format for Marker {
    const NAME: &'static str = "remote store";
    const VERSION: u32 = 1;
    const ENCODING: Encoding = Encoding::Json;
}

const MARKER: &str = "coppice-remote";

impl Remote {
    /// `url` is an absolute path or `s3://BUCKET/PREFIX`, and `settings` are the `AWS_` variables.
    pub fn open(url: &str, settings: &BTreeMap<String, String>) -> Result<Self> {
        let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { url: url.to_owned(), store: place::open(url, settings)?, threads, catalog: RwLock::default() })
    }

    /// Fails unless it is a remote store that this version reads. With `may_make`, an unused place becomes one.
    pub fn greet(&self, may_make: bool) -> Result<()> {
        match self.threads.block_on(self.read(MARKER.into()))? {
            Some(bytes) => codec::decode::<Marker>(&bytes).map(drop).map_err(Into::into),
            None if may_make => {
                place::make(&self.url)?;
                self.threads.block_on(self.write(MARKER.into(), codec::encode(&Marker {})))
            }
            None => bail!("nothing was ever pushed there"),
        }
    }

    pub fn label<T: Format>(&self, name: &str) -> Result<Option<T>> {
        let bytes = self.threads.block_on(self.read(Path::from(LABELS).join(name)))?;
        bytes.map(|bytes| codec::decode(&bytes)).transpose().with_context(|| format!("reading its label {name}"))
    }

    pub fn set_label(&self, name: &str, label: &impl Format) -> Result<()> {
        self.threads.block_on(self.write(Path::from(LABELS).join(name), codec::encode(label)))
    }

    /// The labels whose names are wanted, sorted by name.
    pub fn labels<T: Format>(&self, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, Result<T>)>> {
        let names = self.threads.block_on(self.list(LABELS))?.into_keys().filter_map(|name| {
            let name = url::form_urlencoded::parse(name.as_bytes()).next()?.0.into_owned();
            is_wanted(&name).then_some(name)
        });
        let read = |name: String| async move {
            let bytes = self.read(Path::from(LABELS).join(&*name)).await?.unwrap_or_default();
            let label = codec::decode(&bytes).with_context(|| format!("reading its label {name}"));
            Ok((name, label))
        };
        self.threads.block_on(futures_util::stream::iter(names).map(read).buffered(REQUESTS_AT_ONCE).try_collect())
    }

    async fn read(&self, path: Path) -> Result<Option<Bytes>> {
        match self.store.get(&path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found.map_err(place::explain)?.bytes().await.map_err(place::explain)?)),
        }
    }

    async fn write(&self, path: Path, bytes: Vec<u8>) -> Result<()> {
        self.store.put(&path, bytes.into()).await.map(drop).map_err(place::explain)
    }

    /// Each name in a folder, with its size.
    async fn list(&self, folder: &str) -> Result<BTreeMap<String, u64>> {
        let found: Vec<ObjectMeta> =
            self.store.list(Some(&folder.into())).try_collect().await.map_err(place::explain)?;
        Ok(found.iter().filter_map(|each| Some((each.location.filename()?.to_owned(), each.size))).collect())
    }
}
