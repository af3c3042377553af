//! Works out the volumes that show the host's files, and then takes out of those what a policy keeps private.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_policy::{Policy, Visibility};
use coppice_trace::OsText;

use super::{Area, Layout, Volume};
use crate::{privileges, stores};

const SCRATCH: [&str; 3] = ["/tmp", "/run", "/dev/shm"];
/// These stay folders, in which root can add a user.
const HOMES: [&str; 2] = ["/home", "/root"];
/// Mounts that hold no programs or data, or that may hang when touched.
const SKIPPED_TYPES: [&str; 7] = ["autofs", "nsfs", "overlay", "proc", "sysfs", "rpc_pipefs", "fuse"];
/// The copies are made for each sandbox, and kept in memory.
const MAX_COPIED_BYTES: u64 = 8 << 20;

type Areas = BTreeMap<PathBuf, Area>;

struct HostMount {
    path: PathBuf,
    is_usable: bool,
    is_writable: bool,
}

fn host_mounts() -> Result<Vec<HostMount>> {
    let mounts = procfs::process::Process::myself()?.mountinfo().context("listing the host's mounts")?;
    let describe = |mount: procfs::process::MountInfo| {
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        let spelled = mount.mount_point.to_string_lossy().into_owned();
        HostMount {
            path: escapes.iter().fold(spelled, |path, (code, byte)| path.replace(code, byte)).into(),
            is_usable: !SKIPPED_TYPES.contains(&mount.fs_type.split('.').next().unwrap_or_default()),
            is_writable: mount.mount_options.contains_key("rw"),
        }
    };
    Ok(mounts.into_iter().map(describe).collect())
}

fn nearest(areas: &Areas, path: &Path) -> Option<Area> {
    path.ancestors().find_map(|folder| areas.get(folder)).copied()
}

/// Fills in all but the hidden paths' areas.
pub fn show_host(layout: &mut Layout, areas: &mut Areas, policy: &Policy, store: &Path) -> Result<()> {
    layout.stamps.note_mounts();
    layout.stamps.note_contents(&stores::part_for(policy.home.as_ref().map(OsText::path)));
    let mut closed = Visibility::default();
    stores::noted().into_iter().chain([store.to_owned()]).for_each(|store| closed.make_private(store));
    let view = policy.visibility().shared_with(&closed);
    let visibility = view.visibility();
    policy.hidden.iter().for_each(|path| closed.make_private(path.path()));

    let seen = visibility.shared_with(&closed).visibility();
    let mut planner = Planner { layout, areas, seen, store, mounts: host_mounts()?, loose: BTreeSet::new() };
    planner.add_volumes(policy);
    let whole = planner.areas.clone();
    planner.areas.retain(|path, area| !(matches!(area, Area::Host(_)) && visibility.is_private(path)));
    view.shown.iter().for_each(|path| planner.add_shown(path.path(), &whole));
    // Inner ones first, since a folder that has an area within can't be masked.
    view.private.iter().rev().for_each(|path| planner.add_private(path.path(), &whole, policy));
    if let Some(home) = policy.home.as_ref().map(OsText::path).filter(|home| visibility.is_private(home))
        && nearest(planner.areas, home) == Some(Area::Own)
        && !home.starts_with(&policy.project)
    {
        planner.areas.insert(home.to_owned(), Area::Own);
    }
    planner.sort_loose_files();

    let points = areas.keys().map(AsRef::as_ref).chain(policy.hidden.iter().map(OsText::path));
    let is_in_private = |path: &&Path| {
        path.ancestors().take(2).any(|path| visibility.is_private(path)) && !path.starts_with(&policy.project)
    };
    layout.skeleton = points.filter(is_in_private).map(Into::into).collect();
    Ok(())
}

struct Planner<'a> {
    layout: &'a mut Layout,
    areas: &'a mut Areas,
    /// The policy's view, without the stores and the hidden paths.
    seen: Visibility,
    store: &'a Path,
    mounts: Vec<HostMount>,
    /// The entries that no volume has under it.
    loose: BTreeSet<PathBuf>,
}

impl Planner<'_> {
    fn add_volumes(&mut self, policy: &Policy) {
        self.areas.extend(SCRATCH.iter().map(Path::new).chain(policy.roots()).map(|path| (path.to_owned(), Area::Own)));
        self.add(Path::new("/"), rustix::process::geteuid().is_root());
        for folder in policy.home.iter().chain(&policy.volumes).map(OsText::path) {
            let is_shown_and_writable = matches!(nearest(self.areas, folder), Some(Area::Host(index)) if self.layout.volumes[index].is_writable);
            let is_covered = policy.is_in_project(folder) || SCRATCH.iter().any(|path| folder == Path::new(path));
            if !is_shown_and_writable && !is_covered && folder.parent().is_some() {
                self.areas.retain(|path, area| !(matches!(area, Area::Host(_)) && path.starts_with(folder)));
                self.loose.retain(|path| !path.starts_with(folder));
                self.add(folder, true);
            }
        }
    }

    fn is_wanted(&self, path: &Path) -> bool {
        !self.seen.is_private(path) || self.seen.shows_within(path)
    }

    /// Shows the host's folder, and the mounts under it.
    fn add(&mut self, folder: &Path, is_writable: bool) {
        let is_below = |mount: &&HostMount| mount.path != folder && mount.path.starts_with(folder);
        let below: Vec<_> =
            self.mounts.iter().filter(is_below).map(|m| (m.path.clone(), m.is_usable, m.is_writable)).collect();
        let is_copied = !below.is_empty() && privileges::is_rootless();
        let is_store_apart = below.iter().any(|(mount, ..)| self.store.starts_with(mount));
        let holds_store = !is_copied && self.store.starts_with(folder) && !is_store_apart;
        self.layout.stamps.note_identity(folder);
        self.areas.insert(folder.to_owned(), Area::Host(self.layout.volumes.len()));
        self.layout.volumes.push(Volume { path: folder.into(), is_writable, is_copied, holds_store });

        let parts: Vec<(PathBuf, bool)> = if is_copied {
            let is_usable = |path: &Path| below.iter().all(|(mount, is_usable, _)| mount != path || *is_usable);
            self.list_copied(folder, is_usable).into_iter().map(|path| (path, true)).collect()
        } else {
            let is_direct = |path: &Path| !below.iter().any(|(other, ..)| other != path && path.starts_with(other));
            below
                .iter()
                .filter(|(path, is_usable, _)| *is_usable && is_direct(path))
                .map(|m| (m.0.clone(), m.2))
                .collect()
        };
        for (part, may_write) in parts {
            let is_covered =
                !matches!(nearest(self.areas, &part), Some(Area::Host(_))) || self.areas.contains_key(&part);
            if is_covered || !self.is_wanted(&part) {
                continue;
            }
            if part.is_dir() {
                self.add(&part, is_writable && may_write);
            } else {
                self.loose.insert(part);
            }
        }
    }

    /// Gives the subfolders that need a volume, and notes the other entries as loose.
    fn list_copied(&mut self, folder: &Path, is_usable: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
        if !self.seen.is_private(folder) {
            self.layout.stamps.note_contents(folder);
        }
        let is_worth_showing = |path: &Path| match std::fs::read_dir(path) {
            Ok(mut entries) => entries.next().is_some(),
            Err(_) => rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok(),
        };
        let mut parts = Vec::new();
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let path = entry.path();
            if !self.is_wanted(&path) || self.areas.contains_key(&path) {
                continue;
            }
            let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_folder && !is_usable(&path) {
                self.layout.copied.push(path);
            } else if is_folder && is_worth_showing(&path) {
                parts.push(path);
            } else {
                self.loose.insert(path);
            }
        }
        parts
    }

    fn sort_loose_files(&mut self) {
        for path in std::mem::take(&mut self.loose) {
            if !matches!(nearest(self.areas, &path), Some(Area::Host(_))) || self.seen.is_private(&path) {
                continue;
            }
            if path.symlink_metadata().is_ok_and(|found| found.is_file() && found.len() > MAX_COPIED_BYTES) {
                self.layout.stamps.note_identity(&path);
                self.layout.bound.push(path.into());
            } else {
                self.layout.stamps.note_contents(&path);
                self.layout.copied.push(path);
            }
        }
    }

    /// `whole` has the areas as they would be if nothing were private.
    fn add_shown(&mut self, path: &Path, whole: &Areas) {
        let Some(area @ Area::Host(_)) = nearest(whole, path) else { return };
        self.layout.stamps.note_identity(path);
        if path.symlink_metadata().is_ok_and(|found| found.is_dir() || found.is_file()) {
            self.areas.insert(path.to_owned(), area);
        }
    }

    fn add_private(&mut self, path: &Path, whole: &Areas, policy: &Policy) {
        let is_home = policy.home.as_ref().is_some_and(|home| home.path().starts_with(path))
            || HOMES.iter().any(|home| path == Path::new(home) && path.is_dir());
        let has_area_within =
            self.areas.range(path.to_owned()..).next().is_some_and(|(area, _)| area.starts_with(path));
        match nearest(whole, path) {
            Some(Area::Host(_)) if is_home || has_area_within => drop(self.areas.insert(path.to_owned(), Area::Own)),
            Some(Area::Host(_)) => self.mask(path),
            // It is in a scratch folder, where a volume may have begun further down.
            _ => {}
        }
    }

    /// A whiteout needs its folder. Where that is missing too, it is the first missing folder that must not show.
    fn mask(&mut self, path: &Path) {
        let has_folder =
            |path: &&Path| path.parent().is_none_or(|up| up.symlink_metadata().is_ok_and(|it| it.is_dir()));
        let masked = path.ancestors().find(has_folder).unwrap_or(path);
        if !self.layout.masked.iter().any(|known| known.path() == masked) {
            if masked != path {
                self.layout.stamps.note_identity(masked);
            }
            self.layout.masked.push(masked.into());
        }
    }
}
