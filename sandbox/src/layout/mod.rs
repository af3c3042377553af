//! Which filesystem a sandbox has at each path.
//!
//! The project, `/tmp`, `/run`, `/dev/shm` and the private folders are folders of one overlay that has nothing of the
//! host under it. The host shows through further overlays, the volumes, one for each of its filesystems. None is a
//! bind mount, which would lead to the host's sockets and FIFOs. A path that is shown in a private folder is a bind
//! mount of a part of a volume. On an image, that one overlay is the root.

mod names;
mod planner;
mod ssh;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_policy::{Access, Policy, VolumeMount};
use coppice_trace::{IdMap, OsText};
use serde::{Deserialize, Serialize};

use crate::stamps::Stamps;

const SYSTEM: [&str; 3] = ["/proc", "/sys", "/dev"];

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Area {
    /// Part of the overlay that only the steps fill.
    Own,
    /// The volume with this index, or a part of it.
    Host(usize),
    System,
    Hidden,
}

/// Names an upper layer: that of the volume with this index, or else the sandbox's own.
pub(crate) type Upper = Option<usize>;

/// An overlay on a folder of the host's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Volume {
    pub path: OsText,
    pub is_writable: bool,
    /// Without root, a folder that has mounts below it can't be a layer. Its files are copied instead, and each of
    /// its folders is a volume of its own.
    pub is_copied: bool,
    /// The layers lie inside it, and overlayfs refuses that unless another overlay is in between.
    pub holds_store: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Layout {
    /// By mount point. A path sorts before those under it.
    pub(crate) areas: Vec<(OsText, Area)>,
    pub(crate) volumes: Vec<Volume>,
    pub(crate) access: Access,
    pub(crate) home: Option<OsText>,
    /// Host paths that aren't there for the sandbox.
    pub(crate) masked: Vec<OsText>,
    /// The mount points in private folders, which no step needs to have.
    pub(crate) skeleton: Vec<OsText>,
    /// What no volume has under it, and so is copied: a copied folder's entries, and files that the host has
    /// mounted one by one.
    #[serde(skip)]
    pub(crate) copied: Vec<PathBuf>,
    /// Such files that are too large for that. Each is a read-only bind mount, unless the step has its own.
    pub(crate) bound: Vec<OsText>,
    pub(crate) ids: IdMap,
    /// The files that it has in place of the host's, each with its text.
    #[serde(skip)]
    pub(crate) replaced: Vec<(PathBuf, String)>,
    pub(crate) has_interface: bool,
    /// In the policy's order. The main service's is `/`.
    pub(crate) service_roots: Vec<OsText>,
    pub(crate) volume_mounts: Vec<VolumeMount>,
    #[serde(skip)]
    stamps: Stamps,
}

impl Layout {
    pub fn plan(policy: &Policy, store: &Path) -> Result<Self> {
        let mut areas: BTreeMap<PathBuf, Area> = SYSTEM.iter().map(|path| (path.into(), Area::System)).collect();
        let mut layout = Self { home: policy.home.clone(), ids: policy.ids(), ..Self::default() };
        let mut hidden = policy.hidden.clone();
        if let Some(image) = &policy.image {
            layout.service_roots = image.services.iter().map(|service| service.root().into()).collect();
            layout.volume_mounts.clone_from(&image.mounts);
            areas.extend(["/", "/dev/shm"].map(|path| (path.into(), Area::Own)));
        } else {
            planner::show_host(&mut layout, &mut areas, policy, store)?;
            // A mount inside a masked folder would keep that from being masked.
            hidden.retain(|path| !layout.masked.iter().any(|masked| path != masked && path.path().starts_with(masked)));
        }
        layout.masked.extend_from_slice(&hidden);

        layout.access = policy.access.clone();
        for rules in [&mut layout.access.read_only, &mut layout.access.writable] {
            rules.retain(|path| !layout.masked.iter().any(|masked| path.path().starts_with(masked)));
        }
        areas.extend(hidden.iter().map(|path| (path.path().to_owned(), Area::Hidden)));
        areas.retain(|path, _| !hidden.iter().any(|hidden| path != hidden.path() && path.starts_with(hidden)));
        layout.skeleton.retain(|path| areas.contains_key(path.path()));
        layout.areas = areas.into_iter().map(|(path, area)| (path.into(), area)).collect();
        layout.drop_unused_volumes();
        layout.has_interface = policy.has_interface();
        if policy.image.is_none() {
            names::replace_files(&mut layout);
            if crate::is_rootless() {
                ssh::copy_included_files(&mut layout);
            }
        }
        Ok(layout)
    }

    fn drop_unused_volumes(&mut self) {
        let (all, mut places) = (std::mem::take(&mut self.volumes), BTreeMap::new());
        for (_, area) in &mut self.areas {
            if let Area::Host(index) = area {
                *index = *places.entry(*index).or_insert_with(|| {
                    self.volumes.push(all[*index].clone());
                    self.volumes.len() - 1
                });
            }
        }
    }

    /// The roots of the services beside the main one.
    pub(crate) fn sidecar_roots(&self) -> impl Iterator<Item = &Path> {
        self.service_roots.iter().map(OsText::path).filter(|root| root.parent().is_some())
    }

    /// The place of the service that a path is in, unless that is the main one.
    pub(crate) fn service_at(&self, path: &Path) -> Option<usize> {
        self.service_roots.iter().position(|root| root.path().parent().is_some() && path.starts_with(root))
    }

    /// Where steps have a file that is seen at this path. `None` unless it is in a volume that services share.
    pub(crate) fn in_shared_volume(&self, path: &Path) -> Option<PathBuf> {
        VolumeMount::source_of(&self.volume_mounts, path)
    }

    /// Where steps have the file that is seen at this path.
    pub(crate) fn stored_path(&self, path: &Path) -> PathBuf {
        self.in_shared_volume(path).unwrap_or_else(|| path.to_owned())
    }

    /// Whether a layout that was planned now would be the same, and copy the same files.
    pub fn is_current(&self) -> bool {
        self.has_current_files() && self.stamps.have_same_mounts()
    }

    /// Like [`Layout::is_current`], but for the host's mounts.
    pub fn has_current_files(&self) -> bool {
        self.stamps.have_same_files()
    }

    /// Without the areas at these places, which could not be mounted.
    pub(crate) fn without(&self, left_out: &[usize]) -> Self {
        let kept = self.areas.iter().enumerate().filter(|(index, _)| !left_out.contains(index));
        Self { areas: kept.map(|(_, area)| area.clone()).collect(), ..self.clone() }
    }

    /// The mount that `path` is on, and its mount point.
    pub(crate) fn area_of(&self, path: &Path) -> (&Path, Area) {
        let (root, area) = self.areas.iter().rfind(|(root, _)| path.starts_with(root)).unwrap_or(&self.areas[0]);
        (root.path(), *area)
    }

    /// The upper layer that takes the writes to a path. `None` where no overlay can be written.
    pub(crate) fn upper_of(&self, path: &Path) -> Option<Upper> {
        match self.area_of(path).1 {
            Area::Own => Some(None),
            Area::Host(index) if self.volumes[index].is_writable => Some(Some(index)),
            _ => None,
        }
    }

    /// The path in the sandbox that an upper layer's own folder stands for.
    pub(crate) fn root_of(&self, upper: Upper) -> &Path {
        upper.map_or(Path::new("/"), |index| self.volumes[index].path.path())
    }

    fn is_captured(&self, area: Area) -> bool {
        area == Area::Own || matches!(area, Area::Host(index) if self.volumes[index].is_writable)
    }

    /// The mounts whose changes are captured.
    pub(crate) fn captured_mounts(&self) -> impl Iterator<Item = &Path> {
        self.areas.iter().filter(|(_, area)| self.is_captured(*area)).map(|(path, _)| path.path())
    }

    /// The mount points that a tree must have, so that they can be mounted on and captured.
    pub fn mount_points(&self) -> impl Iterator<Item = &Path> {
        self.captured_mounts().filter(|path| !self.is_part_of_volume(path))
    }

    /// Whether the mount at this point shows only some folder or file of a volume.
    pub(crate) fn is_part_of_volume(&self, point: &Path) -> bool {
        matches!(self.area_of(point).1, Area::Host(index) if self.volumes[index].path.path() != point)
    }

    /// The folders whose files are all part of each step.
    pub fn versioned(&self) -> Vec<PathBuf> {
        let has_host_within = |folder: &OsText| {
            self.areas.iter().any(|(path, area)| matches!(area, Area::Host(_)) && path.path().starts_with(folder))
        };
        let own = self.areas.iter().filter(|(path, area)| *area == Area::Own && !has_host_within(path));
        own.map(|(path, _)| path.path().to_owned()).collect()
    }

    /// Whether the host's file shows at this path, as long as no step has covered it.
    pub fn shows_host(&self, path: &Path) -> bool {
        matches!(self.area_of(path).1, Area::Host(_)) && !self.masked.iter().any(|masked| path.starts_with(masked))
    }

    /// Whether the sandbox has a file of coppice's at this path, in place of the host's.
    pub fn replaces(&self, path: &Path) -> bool {
        self.replaced.iter().any(|(replaced, _)| replaced == path)
    }

    /// Whether a step would hold a change to this path, were it allowed.
    pub fn captures(&self, path: &Path) -> bool {
        self.is_captured(self.area_of(path).1)
    }

    /// Whether a mount point is at or under `folder`. The folder's own mount doesn't count if it is that of a writable
    /// path or a bound file, which shows what was there anyway.
    pub fn has_mount_within(&self, folder: &Path) -> bool {
        let writable = self.access.writable.iter().filter(|path| path.path() != folder);
        let bound = self.bound.iter().filter(|path| path.path() != folder);
        let mut mounts =
            self.areas.iter().map(|(root, _)| root).chain(&self.access.read_only).chain(writable).chain(bound);
        mounts.any(|root| root.path().starts_with(folder))
    }

    pub fn is_masked_or_mounted_within(&self, folder: &Path) -> bool {
        self.has_mount_within(folder) || self.masked.iter().any(|masked| masked.path().starts_with(folder))
    }

    /// Whether a volume is some mount of the host that nothing else in the layout stands on.
    pub(crate) fn is_dispensable(&self, index: usize) -> bool {
        let path = &self.volumes[index].path;
        let is_essential = ["/usr", "/etc", "/bin", "/lib"].iter().any(|folder| Path::new(folder).starts_with(path));
        let is_a_base = self.areas.iter().any(|(inner, _)| inner != path && inner.path().starts_with(path));
        !is_essential && !is_a_base && Some(path) != self.home.as_ref()
    }
}
