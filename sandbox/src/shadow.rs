//! An empty filesystem that is mounted nowhere. A restore makes deleted files in it under the paths that they had, without
//! touching the sandbox's own tree.

use std::fs;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use rustix::mount::OpenTreeFlags;

use crate::mounts::{copy_of, handle, mount_overlay};
use crate::namespaces::Folders;

/// It is an overlay on the store's disk like the sandbox's others, so that its files are no different from theirs.
pub(crate) fn mount(folders: &Folders) -> Result<OwnedFd> {
    let [place, upper, work] = [folders.stage("shadow"), folders.0.join("shadow"), folders.0.join("shadow-work")];
    let make = || {
        [&place, &upper, &work].into_iter().try_for_each(fs::create_dir)?;
        mount_overlay(&place, &[handle(&folders.stage("empty"))?], Some([handle(&upper)?, handle(&work)?]))?;
        copy_of(handle(&place)?, OpenTreeFlags::empty())
    };
    make().context("mounting a place for deleted files")
}
