//! Keeps a running sandbox's view of the host's files the same as a new sandbox's would be.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_checkpoint::Image;
use coppice_sandbox::Layout;
use coppice_trace::{Objects, Store, directory};

use super::Machine;

/// What a file keeps through an overlay, and loses when it is replaced.
fn stamp(path: &Path) -> Option<(i64, i64, Option<u64>)> {
    path.symlink_metadata()
        .ok()
        .map(|found| (found.mtime(), found.mtime_nsec(), found.is_file().then_some(found.len())))
}

/// The host's paths that an image's processes hold. An overlay can't forget what those led to.
pub fn held_of_the_host(image: &Image, layout: &Layout) -> Vec<PathBuf> {
    image.named_paths().filter(|path| layout.shows_host(path) && !layout.replaces(path)).map(Path::to_owned).collect()
}

impl Machine {
    /// Whether a new machine from a save would show the host better. That is put off while it would cut a connection.
    pub fn should_restart(&self, store: &Store) -> Result<bool> {
        let is_connected = || self.egress.is_in_use() || !self.port_forwarder.clients().is_empty();
        if self.policy.image.is_some() || !self.is_alive() || is_connected() {
            return Ok(false);
        }
        let _in_use = store.in_use();
        self.is_behind_the_host(store)
    }

    /// Whether the host has changed in a way that only a new sandbox can show: at a path that a process held at the
    /// last step, or in what was copied or mounted.
    fn is_behind_the_host(&self, objects: &impl Objects) -> Result<bool> {
        let Some(held) = &self.held_of_the_host else { return Ok(false) };
        let (root, mut is_behind) = (PathBuf::from(format!("/proc/{}/root", self.init.pid)), false);
        for path in held {
            let (outside, inside) = (stamp(path), stamp(&root.join(path.strip_prefix("/")?)));
            // A folder on the way to a mount or a whiteout looks like the mask's copy of it.
            if outside == inside
                || self.layout.is_masked_or_mounted_within(path)
                || directory::find(objects, self.recorder.lock().captured(), path)?.is_some()
            {
                continue;
            }
            // A step has a copy of each file that is held, but a folder that is gone would keep it from starting.
            if outside.is_none() && matches!(inside, Some((.., None))) {
                return Ok(false);
            }
            is_behind = true;
        }
        // An agent's request would be sent again, and a copied file may change all the time.
        Ok(is_behind || self.agent.is_none() && !self.layout.has_current_files())
    }

    /// From now on, each name that no process holds leads to what the host has at present.
    pub fn look_at_the_host_afresh(&self) -> Result<()> {
        self.init.look_at_the_host_afresh()
    }
}
