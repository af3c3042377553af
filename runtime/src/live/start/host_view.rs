//! Keeps a running sandbox's view of the host's files the same as a new sandbox's would be.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_checkpoint::Image;
use coppice_trace::{Branch, Commit, Objects, directory};

use crate::live::Live;
use crate::runtime::{Runtime, Turn};

/// What a file keeps through an overlay, and loses when it is replaced.
fn stamp(path: &Path) -> Option<(i64, i64, Option<u64>)> {
    path.symlink_metadata().ok().map(|found| (found.mtime(), found.mtime_nsec(), found.is_file().then(|| found.len())))
}

impl Live {
    /// Whether the host has changed in a way that only a new sandbox can show: in what was copied or mounted, or at
    /// a path that a process held in the step `last`, which an overlay can't forget.
    fn is_behind_the_host(&self, objects: &impl Objects, last: &Commit) -> Result<bool> {
        let Some(image) = last.processes.map(|image| objects.load::<Image>(image)).transpose()? else {
            return Ok(last.is_complete() && !self.layout.has_current_files());
        };
        let (root, mut is_behind) = (PathBuf::from(format!("/proc/{}/root", self.init.pid)), false);
        for path in image.named_paths().filter(|path| self.layout.shows_host(path)) {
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
        Ok(is_behind || !self.layout.has_current_files())
    }
}

impl Runtime {
    /// Saves a branch and ends its sandbox if that is behind the host, so that it comes back in a new one. That is put
    /// off while it would lose a process or a connection.
    pub(crate) fn put_away_if_behind(&self, turn: &mut Turn, branch: &Branch) -> Result<bool> {
        let Some(live) = turn.live.as_ref().filter(|live| live.policy.image.is_none() && live.is_alive()) else {
            return Ok(false);
        };
        let is_connected = live.egress.is_in_use() || !live.door.visitors().is_empty();
        let is_due = !is_connected && {
            let _in_use = self.store.in_use();
            live.is_behind_the_host(&*self.store, &self.store.load(branch.tip)?)?
        };
        Ok(is_due && self.put_away(turn, branch).is_ok())
    }
}
