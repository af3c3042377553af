//! Small files that a power cut leaves whole.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use coppice_runtime::{Error, ErrorKind};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Replaces a file whole, and syncs it. No two callers may write one path at once.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let (folder, name) = path.parent().zip(path.file_name()).context("a file needs a name")?;
    let draft = folder.join(format!(".{}", coppice_runtime::Id::of(name.as_encoded_bytes()).short()));
    let write = || {
        fs::create_dir_all(folder)?;
        let mut file = File::create(&draft)?;
        file.write_all(bytes)?;
        file.sync_data()?;
        fs::rename(&draft, path)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path).and_then(|()| File::open(path.parent().unwrap_or(path))?.sync_all()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Reads a JSON object, and fails if its `version` is newer than the given one.
pub fn read<T: DeserializeOwned>(path: &Path, version: u32) -> Result<T> {
    let read = || {
        let object: Value = serde_json::from_slice(&fs::read(path)?)?;
        if object["version"].as_u64() > Some(version.into()) {
            bail!(Error::new(ErrorKind::Conflict, "a newer coppice wrote it").hint("upgrade coppice"));
        }
        Ok(serde_json::from_value(object)?)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}
