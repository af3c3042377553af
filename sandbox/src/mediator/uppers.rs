//! Tells from a sandbox's upper layers whether a file has been copied up, which the overlay itself doesn't show.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::namespaces::Folders;
use crate::{Layout, PreparedNamespaces};

#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    Lower,
    /// For a folder, this means that it is merged with a lower one.
    CopiedUp,
    /// Made in the upper layer, or copied up from a file with several names, which overlayfs doesn't mark.
    Upper,
}

pub struct Uppers {
    layout: Arc<Layout>,
    folder: OwnedFd,
}

impl Uppers {
    pub fn of(namespaces: &PreparedNamespaces) -> Result<Self> {
        Ok(Self { layout: namespaces.layout().clone(), folder: File::open(namespaces.folder())?.into() })
    }

    /// Where steps have a file that services share, and may know by different paths.
    pub fn shared(&self, path: &Path) -> Option<std::path::PathBuf> {
        self.layout.in_shared_volume(path)
    }

    /// Where the file at this path of the sandbox is. `None` unless that is in an overlay that can be written.
    pub fn layer_of(&self, path: &Path) -> Result<Option<Layer>> {
        let Some(upper) = self.layout.upper_of(path) else { return Ok(None) };
        let root = self.layout.root_of(upper);
        let place = Folders(Path::new("")).upper(upper).join(self.layout.stored_path(path).strip_prefix(root)?);
        let (flags, resolve) = (OFlags::NONBLOCK | OFlags::CLOEXEC, ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        let file = match rustix::fs::openat2(&self.folder, place, flags, Mode::empty(), resolve) {
            Err(Errno::NOENT) => return Ok(Some(Layer::Lower)),
            opened => opened?,
        };
        Ok(Some(match rustix::fs::fgetxattr(file, "user.overlay.origin", &mut [0u8; 0]) {
            Err(Errno::NODATA) => Layer::Upper,
            found => found.map(|_| Layer::CopiedUp)?,
        }))
    }
}
