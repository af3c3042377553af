//! A restore has more capabilities than its processes, and an image may come from anywhere. So what it opens for them
//! must be no more than they could have opened.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use coppice_trace::OVERFLOW_ID;
use rustix::fs::{Access, OFlags};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

/// Calls `open`, which opens `path` with these flags, and fails if the branch may not open the file so.
pub fn open_as_branch(path: &Path, flags: OFlags, open: impl FnOnce() -> Result<OwnedFd>) -> Result<OwnedFd> {
    let file = if path.starts_with("/proc") || path.starts_with(coppice_trace::SERVICES_FOLDER) {
        without_administration(open)
    } else {
        open()
    }?;
    let user = rustix::process::geteuid();
    // A process may have taken its own rights on a file after it opened it. No capability counts for an unmapped owner.
    if !user.is_root()
        && !flags.contains(OFlags::PATH)
        && ![user.as_raw(), OVERFLOW_ID].contains(&rustix::fs::fstat(&file)?.st_uid)
    {
        let access = match flags & OFlags::RWMODE {
            OFlags::RDONLY => Access::READ_OK,
            OFlags::WRONLY => Access::WRITE_OK,
            _ => Access::READ_OK | Access::WRITE_OK,
        };
        // For a real uid other than 0, this call does without capabilities.
        rustix::fs::access(path, access).with_context(|| format!("opening {}", path.display()))?;
    }
    Ok(file)
}

/// Some files under `/proc` tell more if their opener had `CAP_SYS_ADMIN`, as `pagemap` tells physical addresses.
pub fn without_administration(open: impl FnOnce() -> Result<OwnedFd>) -> Result<OwnedFd> {
    without(CapabilitySet::SYS_ADMIN, open)?
}

/// Runs `work` while this thread lacks a capability.
pub fn without<T>(capability: CapabilitySet, work: impl FnOnce() -> T) -> Result<T> {
    let held = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: held.effective - capability, ..held })?;
    let result = work();
    set_capabilities(None, held)?;
    Ok(result)
}
