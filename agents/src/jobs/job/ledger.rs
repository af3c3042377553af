//! A job's folder in the store, with a file for each piece of work that is done.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_runtime::{Client, Error, ErrorKind, Id, LogFailure, api};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Controls;
use crate::common::cost::Cost;

const VERSION: u32 = 1;
const MAX_NAME_BYTES: usize = 20;
const SPENT: &str = "spent";
/// The part of an identity that has the models' servers. A job that is asked for by name may go on with other servers.
pub const SERVERS: &str = "servers";

/// A hash of each part of a request that its results depend on.
pub type Identity = BTreeMap<String, Id>;

#[derive(Serialize, Deserialize)]
struct LedgerHeader {
    version: u32,
    kind: String,
    identity: Identity,
    is_finished: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StoredJob {
    pub name: String,
    pub kind: String,
    pub is_finished: bool,
    pub is_running: bool,
    pub cost: Cost,
}

pub struct Ledger {
    pub name: String,
    pub folder: PathBuf,
    lock: File,
}

fn read<T: DeserializeOwned>(folder: &Path, key: &str) -> Option<T> {
    // Nothing is synced, so after a power cut a file may be short. Its work is then done again.
    serde_json::from_slice(&fs::read(folder.join(format!("{key}.json"))).ok()?).ok()
}

/// A file with one value of JSON a line. A line that a kill has cut short is passed over.
pub fn lines_in<T: DeserializeOwned>(path: &Path) -> Vec<T> {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

pub fn append_line(path: &Path, value: &impl Serialize) -> Result<()> {
    let line = format!("{}\n", serde_json::to_string(value)?);
    let written =
        OpenOptions::new().create(true).append(true).open(path).and_then(|mut it| it.write_all(line.as_bytes()));
    written.with_context(|| format!("cannot write to {}", path.display()))
}

fn spent_in(folder: &Path) -> Cost {
    lines_in::<Cost>(&folder.join(format!("{SPENT}.jsonl"))).into_iter().sum()
}

pub fn shelf(client: &Client) -> PathBuf {
    client.home().path().join("jobs")
}

fn covers(client: &Client) -> Result<Vec<(String, LedgerHeader)>> {
    let folders = match fs::read_dir(shelf(client)) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(Vec::new()),
        listed => listed.with_context(|| format!("cannot list the jobs in {}", shelf(client).display()))?,
    };
    let mut all: Vec<_> = folders
        .flatten()
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, read(&entry.path(), "job")?)))
        .collect();
    all.sort_by_key(|(name, _)| (name.len(), name.clone()));
    Ok(all)
}

fn owns(job: &str, branch: &str) -> bool {
    branch.split('.').next() == Some(job)
}

fn check_name(name: &str) -> Result<(), Error> {
    let is_plain =
        name.starts_with(char::is_alphanumeric) && name.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
    if is_plain && name.len() <= MAX_NAME_BYTES {
        return Ok(());
    }
    Err(Error::invalid(format!("{name:?} can't be a job's name"))
        .hint(format!("use up to {MAX_NAME_BYTES} bytes of letters, digits, '-' and '_'")))
}

pub fn list_jobs(client: &Client) -> Result<Vec<StoredJob>, Error> {
    let describe = |(name, LedgerHeader { kind, is_finished, .. })| {
        let folder = shelf(client).join(&name);
        let is_running = File::open(&folder).is_ok_and(|folder| folder.try_lock_shared().is_err());
        StoredJob { name, kind, is_finished, is_running, cost: spent_in(&folder) }
    };
    Ok(covers(client)?.into_iter().map(describe).collect())
}

/// The folder of the job with that name and kind.
pub fn folder_of(client: &Client, kind: &str, name: &str) -> Result<PathBuf, Error> {
    let is_there = covers(client)?.iter().any(|(its_name, cover)| its_name == name && cover.kind == kind);
    let unknown =
        || Error::new(ErrorKind::NotFound, format!("there is no {kind} {name:?}")).hint("`coppice jobs` lists them");
    is_there.then(|| shelf(client).join(name)).ok_or_else(unknown)
}

/// Forgets a job, and discards its branches.
pub fn remove_job(client: &Client, name: &str) -> Result<(), Error> {
    check_name(name)?;
    if !shelf(client).join(name).is_dir() {
        return Err(
            Error::new(ErrorKind::NotFound, format!("there is no job {name}")).hint("`coppice jobs` lists them")
        );
    }
    Ok(Ledger::lock(client, name)?.remove(client)?)
}

impl Ledger {
    fn lock(client: &Client, name: &str) -> Result<Self> {
        let folder = shelf(client).join(name);
        let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
        let lock = lock.with_context(|| format!("cannot keep a job in {}", folder.display()))?;
        // `list_jobs` holds the lock for a moment, but only shared.
        while lock.try_lock().is_err() {
            if lock.try_lock_shared().is_ok() {
                lock.unlock()?;
                std::thread::sleep(std::time::Duration::from_millis(1));
                continue;
            }
            let error = Error::new(ErrorKind::Conflict, format!("the job {name} is running already"));
            bail!(error.hint("wait for it, or start another with --name"));
        }
        Ok(Self { name: name.to_owned(), folder, lock })
    }

    /// The job of that name. Without one, the unfinished job that has the same identity, or else a new one.
    /// Also tells whether it was begun before.
    pub fn open(client: &Client, kind: &str, identity: Identity, controls: &Controls) -> Result<(Self, bool)> {
        controls.name.as_deref().map(check_name).transpose()?;
        let branches = client.call(&api::ListBranches::new())?;
        // Or two jobs could choose one name.
        let choosing = fs::create_dir_all(shelf(client)).and_then(|()| File::open(shelf(client)))?;
        choosing.lock()?;
        let clash = |name: &str| branches.iter().find(|branch| owns(name, &branch.name));
        let (covers, is_free) =
            (covers(client)?, |name: &String| clash(name).is_none() && !shelf(client).join(name).exists());
        let same =
            covers.iter().rfind(|(_, cover)| !cover.is_finished && cover.kind == kind && cover.identity == identity);
        let name = controls.name.clone().or(same.map(|(name, _)| name.clone()));
        let name =
            name.or_else(|| (1..).map(|number| format!("{kind}-{number}")).find(is_free)).context("no name is free")?;
        let earlier = covers.iter().find(|(its_name, _)| *its_name == name).map(|(_, cover)| cover);
        let conflict = |message: String, hint: &str| Error::new(ErrorKind::Conflict, message).hint(hint);
        match earlier {
            None if let Some(branch) = clash(&name) => {
                bail!(conflict(
                    format!("the job {name} would need the name of the branch {}", branch.name),
                    "choose another"
                ))
            }
            Some(_) if controls.restart => Self::lock(client, &name)?.remove(client)?,
            Some(cover) if cover.version > VERSION => {
                bail!(conflict(format!("a newer coppice began {name}"), "upgrade coppice"))
            }
            Some(cover) => {
                let mut parts = identity.keys().chain(cover.identity.keys());
                let differs = parts.find(|part| *part != SERVERS && cover.identity.get(*part) != identity.get(*part));
                if let Some(part) = (cover.kind != kind).then_some("command").or(differs.map(|part| &**part)) {
                    let message = format!("the job {name} was begun with a difference in its {part}");
                    bail!(conflict(message, "pass --restart to drop its work, or choose another name"));
                }
            }
            None => {}
        }
        let ledger = Self::lock(client, &name)?;
        ledger.put("job", &LedgerHeader { version: VERSION, kind: kind.to_owned(), identity, is_finished: false })?;
        Ok((ledger, earlier.is_some() && !controls.restart))
    }

    /// A ledger for a part of the job, in a folder of its own, which [`Ledger::remove_part`] removes whole.
    pub fn part(&self, name: &str) -> Result<Self> {
        let folder = self.folder.join(name);
        fs::create_dir_all(&folder).with_context(|| format!("cannot write to {}", self.folder.display()))?;
        Ok(Self { name: self.name.clone(), folder, lock: self.lock.try_clone()? })
    }

    pub fn remove_part(&self, name: &str) {
        fs::remove_dir_all(self.folder.join(name)).or_debug("remove a part of a job's records");
    }

    pub fn remove(&self, client: &Client) -> Result<()> {
        for branch in client.call(&api::ListBranches::new())?.iter().filter(|branch| owns(&self.name, &branch.name)) {
            client.call(&api::Discard::new(&branch.name))?;
        }
        fs::remove_dir_all(&self.folder)?;
        Ok(self.lock.unlock()?)
    }

    pub fn mark_finished(&self) -> Result<()> {
        self.put("job", &LedgerHeader { is_finished: true, ..self.get("job").context("the job's folder is gone")? })
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        read(&self.folder, key)
    }

    pub fn put(&self, key: &str, value: &impl Serialize) -> Result<()> {
        let (draft, bytes) = (self.folder.join(format!("{key}.new")), serde_json::to_vec(value)?);
        let written = fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, draft.with_extension("json")));
        written.with_context(|| format!("cannot write to {}", self.folder.display()))
    }

    pub fn forget(&self, key: &str) {
        fs::remove_file(self.folder.join(format!("{key}.json"))).or_debug("remove a job's note");
    }

    pub fn spent(&self) -> Cost {
        spent_in(&self.folder)
    }

    pub fn add_spent(&self, cost: &Cost) -> Result<()> {
        self.append(SPENT, cost)
    }

    pub fn lines<T: DeserializeOwned>(&self, list: &str) -> Vec<T> {
        lines_in(&self.folder.join(format!("{list}.jsonl")))
    }

    pub fn append(&self, list: &str, value: &impl Serialize) -> Result<()> {
        append_line(&self.folder.join(format!("{list}.jsonl")), value)
    }
}
