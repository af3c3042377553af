//! The roots of a branch's services, and the wall that keeps the branch's own programs from them.
//!
//! The roots are folders of the one overlay, so that a step holds them all. A mount covers them, and has in their place a
//! link to a descriptor of init's. So their paths work for init and the daemon, and for no program. Nor can a program get
//! there through `/proc`, or signal a service: init enters a Landlock domain between starting the services and the rest.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use coppice_trace::SERVICES_FOLDER;
use landlock::{
    AccessFs, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope,
};
use rustix::mount::OpenTreeFlags;

use crate::assemble::{inside, inside_if_there};
use crate::layout::Layout;
use crate::mounts::{attach, attach_read_only, copy_of, handle};
use crate::namespaces::Folders;
use crate::sys;

/// What init holds in a sandbox with services.
pub struct ServiceRoots {
    /// The services' folder, from before it was covered.
    folder: OwnedFd,
    /// The Landlock ruleset that it has yet to enter.
    wall: Option<OwnedFd>,
}

/// `root` has its system folders as programs are to see them, and `own` is the overlay.
pub(crate) fn mount(root: &OwnedFd, own: &OwnedFd, layout: &Layout, folders: &Folders) -> Result<Option<ServiceRoots>> {
    if layout.service_roots.is_empty() {
        return Ok(None);
    }
    let bind = |(from, source): (&OwnedFd, &Path), target: &Path, is_read_only: bool| {
        let mount = || match (inside(from, source)?, inside(root, target)?) {
            (source, target) if is_read_only => attach_read_only(source, target),
            (source, target) => attach(copy_of(source, OpenTreeFlags::AT_RECURSIVE)?, target),
        };
        mount().with_context(|| format!("mounting {}", target.display()))
    };
    for place in layout.sidecar_roots() {
        // Some programs look for the mount that a folder is on.
        bind((own, place), place, false)?;
        for name in ["proc", "sys", "dev"] {
            bind((root, &Path::new("/").join(name)), &place.join(name), false)?;
        }
        bind((own, &place.join("dev/shm")), &place.join("dev/shm"), false)?;
    }
    for volume in &layout.volume_mounts {
        let (from, target) = (if volume.is_of_project { root } else { own }, volume.target.path());
        let is_folder =
            |file: Option<OwnedFd>| Some(rustix::fs::fstat(file?).ok()?.st_mode & libc::S_IFMT == libc::S_IFDIR);
        // A step may have removed or replaced either by another path, and must still start.
        let kinds = [inside_if_there(from, volume.source.path())?, inside_if_there(root, target)?].map(is_folder);
        if kinds[0].is_some() && kinds[0] == kinds[1] {
            bind((from, volume.source.path()), target, volume.is_read_only)?;
        }
    }

    let (services, cover) = (Path::new(SERVICES_FOLDER), folders.stage("cover"));
    let (folder, above) = (inside(root, services)?, services.parent().context("it is in a folder")?);
    std::fs::create_dir(&cover)?;
    std::os::unix::fs::symlink(
        format!("/proc/1/fd/{}", folder.as_raw_fd()),
        cover.join(services.strip_prefix(above)?),
    )?;
    attach_read_only(handle(&cover)?, inside(root, above)?)?;
    Ok(Some(ServiceRoots { folder, wall: None }))
}

impl ServiceRoots {
    /// Call this in the sandbox's root, and before its filter, which takes such calls for a program's.
    pub(crate) fn prepare_wall(&mut self) -> Result<()> {
        // A domain that handles no access to files still forbids moving them between folders.
        let rules =
            Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Refer)?;
        let rules = rules
            .scope(Scope::Signal)
            .context("services need Linux 6.12, whose Landlock can keep signals from them")?;
        self.wall = rules.create()?.add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?.into();
        Ok(())
    }

    pub fn has_wall_to_raise(&self) -> bool {
        self.wall.is_some()
    }

    /// What init starts from now on can't reach what it has started so far. `pass` is that of the sandbox's filter.
    pub fn raise_wall(&mut self, pass: u64) -> Result<()> {
        self.wall
            .take()
            .map_or(Ok(()), |wall| sys::enter_landlock_domain(wall.as_fd(), pass))
            .context("walling the services off")
    }
}

impl AsFd for ServiceRoots {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.folder.as_fd()
    }
}
