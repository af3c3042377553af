//! What the server knows of its sandboxes and templates. Each is a file in the store, so they outlast the server.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_runtime::{Error, Home, HostRule};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::network::Network;
use crate::loopback::random_hex;

/// How a sandbox's commands start. Its forks and snapshots inherit this.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Defaults {
    /// The name of the branch's own user.
    pub user: String,
    pub home: String,
    pub env: BTreeMap<String, String>,
    /// Otherwise it has the host's files, and one user.
    pub is_on_image: bool,
    /// Those that its branch has.
    pub hosts: Vec<HostRule>,
    pub memory_mb: Option<u64>,
}

/// Its id is its branch's name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: String,
    pub template_id: String,
    pub alias: Option<String>,
    /// For its commands and files.
    pub access_token: String,
    /// For its ports.
    pub traffic_token: String,
    /// Is part of its ports' host names.
    pub domain_token: String,
    pub defaults: Defaults,
    pub metadata: BTreeMap<String, String>,
    pub network: Network,
    pub started_at: Timestamp,
    pub end_at: Timestamp,
    pub timeout_seconds: u32,
    pub is_paused: bool,
    /// At its timeout, with whether it keeps its processes. Otherwise it is killed then.
    pub pauses: Option<bool>,
    /// When it is next used.
    pub resumes: bool,
    /// For how long it is kept while it is paused. By default, for ever.
    pub retention_seconds: Option<u32>,
    pub idempotency_key: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Template {
    pub id: String,
    pub name: Option<String>,
    /// The sandbox that it was taken of, if it is a snapshot.
    pub snapshot_of: Option<String>,
    pub created_at: Timestamp,
    /// Each with the id of its build.
    pub tags: BTreeMap<String, String>,
    pub builds: BTreeMap<String, Build>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Build {
    pub status: BuildStatus,
    /// It gets these once it is ready.
    pub tags: Vec<String>,
    pub created_at: Timestamp,
    pub defaults: Defaults,
    pub log: Vec<(Timestamp, String)>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum BuildStatus {
    #[default]
    Waiting,
    Building,
    Ready,
    Failed {
        step: String,
        message: String,
    },
}

/// The paused branch of a build.
pub fn branch_of(build_id: &str) -> String {
    format!("e2b-template-{}", build_id.replace('-', "").split_at(12).0)
}

/// The server's part of the store, which only one server may have.
pub struct Folder {
    path: PathBuf,
    _lock: File,
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().context("it is in a folder")?)?;
        draft.write_all(bytes)?;
        anyhow::Ok(draft.persist(path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl Folder {
    pub fn path_in(home: &Home) -> PathBuf {
        home.path().join("e2b")
    }

    pub fn claim(home: &Home) -> Result<Self> {
        home.claim()?;
        let path = Self::path_in(home);
        fs::create_dir_all(&path)?;
        let lock = File::open(&path)?;
        if lock.try_lock().is_err() {
            bail!(Error::conflict("this store has an E2B server already").hint("use that, or set COPPICE_HOME"));
        }
        Ok(Self { path, _lock: lock })
    }

    /// It is made once. The SDKs insist on its form.
    pub fn key(&self) -> Result<String> {
        let path = self.path.join("key");
        if !path.metadata().is_ok_and(|found| found.len() > 0) {
            replace(&path, format!("e2b_{}", random_hex(40)?).as_bytes())?;
        }
        Ok(fs::read_to_string(path)?.trim().to_owned())
    }

    pub fn records<T: DeserializeOwned>(&self, name: &str) -> Result<Records<T>> {
        let (folder, mut all) = (self.path.join(name), BTreeMap::new());
        fs::create_dir_all(&folder)?;
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            let Some(id) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json")) else { continue };
            match serde_json::from_slice(&fs::read(&path)?) {
                Ok(record) => _ = all.insert(id.to_owned(), record),
                Err(cause) => super::warn(&format!("{} is left out: {cause}", path.display())),
            }
        }
        Ok(Records { folder, all: all.into() })
    }
}

/// By ids that the server has made.
pub struct Records<T> {
    folder: PathBuf,
    all: Mutex<BTreeMap<String, T>>,
}

impl<T: Clone + Serialize> Records<T> {
    fn path(&self, id: &str) -> PathBuf {
        self.folder.join(format!("{id}.json"))
    }

    pub fn get(&self, id: &str) -> Option<T> {
        self.all.lock().get(id).cloned()
    }

    pub fn matching(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<T> {
        self.all.lock().values().filter(|record| is_wanted(record)).cloned().collect()
    }

    /// Gives the first that `is_it`, or else adds this one.
    pub fn find_or_add(&self, is_it: impl Fn(&T) -> bool, id: &str, record: T) -> Result<T> {
        let mut all = self.all.lock();
        if let Some(known) = all.values().find(|known| is_it(known)) {
            return Ok(known.clone());
        }
        replace(&self.path(id), &serde_json::to_vec(&record)?)?;
        all.insert(id.to_owned(), record.clone());
        Ok(record)
    }

    /// None if there is no such record.
    pub fn change<R>(&self, id: &str, change: impl FnOnce(&mut T) -> R) -> Result<Option<R>> {
        let mut all = self.all.lock();
        let Some(record) = all.get_mut(id) else { return Ok(None) };
        let result = change(record);
        replace(&self.path(id), &serde_json::to_vec(record)?).map(|()| Some(result))
    }

    pub fn remove(&self, id: &str) -> Result<Option<T>> {
        let record = self.all.lock().remove(id);
        record.map(|record| Ok(fs::remove_file(self.path(id)).map(|()| record)?)).transpose()
    }
}
