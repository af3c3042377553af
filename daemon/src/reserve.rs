use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_machine::Cleaner;
use coppice_trace::{LogFailure, Store};
use rustix::fs::FallocateFlags;

const FILE: &str = "daemon.reserve";
/// As much as the index may write before it uses its log again from the start.
const RESERVE_BYTES: u64 = 4 << 20;

/// A file that keeps some disk space back, so that the work which frees a full disk has room to be recorded.
#[derive(Clone)]
pub struct Reserve {
    file: PathBuf,
    cleaner: Cleaner,
}

/// Opens a store. An older one is converted, which takes space, so on a full disk the reserve is freed for that.
pub fn open_store(folder: &Path) -> coppice_trace::Result<Store> {
    match Store::open(folder) {
        Err(error)
            if error.io_kind() == Some(ErrorKind::StorageFull) && std::fs::remove_file(folder.join(FILE)).is_ok() =>
        {
            Store::open(folder)
        }
        opened => opened,
    }
}

impl Reserve {
    pub fn of(store: &Store, cleaner: Cleaner) -> Self {
        Self { file: store.folder().join(FILE), cleaner }
    }

    /// Does work that frees space. If that fails, it is tried again after [`Reserve::release`].
    pub fn spend_on<T>(&self, work: impl Fn() -> coppice_trace::Result<T>) -> Result<T> {
        Ok(work().or_else(|error| {
            tracing::info!("trying again with the reserve: {error}");
            self.release();
            work()
        })?)
    }

    /// Frees the reserve, and all that the cleaner has yet to delete.
    pub fn release(&self) {
        self.remove();
        self.cleaner.finish();
    }

    /// Makes the reserve again, if there is room for it.
    pub fn refill(&self) {
        let allocate = |file| Ok(rustix::fs::fallocate(file, FallocateFlags::empty(), 0, RESERVE_BYTES)?);
        if !self.file.exists()
            && let Err(error) = File::create(&self.file).and_then(allocate)
        {
            tracing::warn!("cannot keep disk space in reserve: {error}");
            self.remove();
        }
    }

    fn remove(&self) {
        match std::fs::remove_file(&self.file) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            removed => removed.or_warn("free the reserve"),
        }
    }
}
