use std::fs::{DirBuilder, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::Error;

/// The store's folder.
#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    /// The file that a store has while some of its folders may belong to subordinate ids, which only a daemon can undo.
    #[doc(hidden)]
    pub const OTHER_OWNERS: &str = "daemon.owners";

    /// `$COPPICE_HOME`, or else `coppice` under the XDG data folder.
    pub fn from_env() -> Result<Self, Error> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = variable("XDG_DATA_HOME").filter(|path| path.is_absolute());
        let data = data.or_else(|| Some(std::env::home_dir()?.join(".local/share")));
        let folder = variable("COPPICE_HOME").or_else(|| Some(data?.join("coppice")));
        Self::at(
            folder.ok_or_else(|| {
                Error::failed("there is no home folder to keep the store in").hint("set COPPICE_HOME")
            })?,
        )
    }

    /// The folder needn't exist yet.
    pub fn at(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = std::path::absolute(folder).context("finding the store")?;
        let resolve = |existing: &Path| Some(existing.canonicalize().ok()?.join(folder.strip_prefix(existing).ok()?));
        Ok(Self(folder.ancestors().find_map(resolve).unwrap_or_else(|| folder.clone()).components().collect()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the folder, or checks that it is this user's store already: the daemon deletes things in it.
    #[doc(hidden)]
    pub fn claim(&self) -> Result<()> {
        let shown = self.0.display();
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)
            .with_context(|| format!("cannot make the store at {shown}"))?;
        if self.0.metadata()?.uid() != rustix::process::geteuid().as_raw() {
            let error = Error::failed(format!("the store {shown} belongs to another user"));
            bail!(error.hint("make it yours with chown, or set COPPICE_HOME to a folder of your own"));
        }
        let mut names =
            std::fs::read_dir(&self.0).with_context(|| format!("cannot read the store at {shown}"))?.flatten();
        let is_ours = |name: &str| name.starts_with("daemon.") || ["packs", "format.new", "lost+found"].contains(&name);
        if let Some(other) = names.find(|entry| !is_ours(&entry.file_name().to_string_lossy()))
            && !self.0.join("format").exists()
        {
            let message = format!("{shown} is not a coppice store, and already holds {:?}", other.file_name());
            bail!(Error::conflict(message).hint("set COPPICE_HOME to a new or empty folder"));
        }
        Ok(())
    }

    /// Calls `reach` with a path to the daemon's socket that fits in a socket address.
    #[doc(hidden)]
    pub fn at_socket<T>(&self, reach: impl FnOnce(&str) -> std::io::Result<T>) -> std::io::Result<T> {
        let folder = File::open(&self.0)?;
        reach(&format!("/proc/self/fd/{}/daemon.sock", folder.as_raw_fd()))
    }

    #[doc(hidden)]
    pub fn socket(&self) -> PathBuf {
        self.0.join("daemon.sock")
    }

    #[doc(hidden)]
    pub fn lock(&self) -> PathBuf {
        self.0.join("daemon.lock")
    }

    #[doc(hidden)]
    pub fn log(&self) -> PathBuf {
        self.0.join("daemon.log")
    }

    /// A store in the project would be taken into itself, and a branch could read it.
    #[doc(hidden)]
    pub fn check_apart_from(&self, project: &Path) -> Result<(), Error> {
        let (store, shown) = (self.0.display(), project.display());
        if self.0.starts_with(project) {
            let error = Error::conflict(format!("the store {store} is inside the project {shown}"));
            return Err(error.hint("choose a smaller folder with --dir, or set COPPICE_HOME to a folder outside it"));
        }
        if project.starts_with(&self.0) {
            return Err(Error::conflict(format!("the project {shown} is inside the store {store}")));
        }
        Ok(())
    }
}
