//! The part of a sandbox that doesn't depend on the step, and so can be made ahead: its namespaces, the host's
//! folders with their secrets masked, and `/dev`.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use coppice_trace::{IdMap, LogFailure};
use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use rustix::mount::{MountFlags, mount};
use rustix::net::{AddressFamily, SocketType};
use rustix::thread::UnshareFlags;

use crate::layout::{Area, Layout, Volume};
use crate::mounts::{self, handle, mount_overlay, relative};
use crate::{Network, devices, mask, sys};

/// It resolves to loopback on every machine, which a name of our own would not.
const HOSTNAME: &str = "localhost";
/// For a sandbox with one user. Otherwise apt would become `_apt`, and stop on finding that it hasn't.
const APT_AS_ROOT: &str = "APT::Sandbox::User \"root\";\n";
pub(crate) const OTHER_NAMESPACES: UnshareFlags =
    UnshareFlags::NEWNET.union(UnshareFlags::NEWIPC).union(UnshareFlags::NEWUTS);

/// The folders of one sandbox. `stage` is a tmpfs that only its mount namespace has.
#[derive(Clone, Debug)]
pub(crate) struct Folders<'a>(pub &'a Path);

impl Folders<'_> {
    pub fn stage(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.join("stage").join(name)
    }

    /// What is mounted ahead for the area with this index.
    pub fn prepared(&self, index: usize) -> PathBuf {
        self.stage(index.to_string())
    }

    /// Where the volume with this index is mounted.
    pub fn volume(&self, index: usize) -> PathBuf {
        self.stage(format!("volume-{index}"))
    }

    /// It isn't on the stage, since an overlay keeps its files' device and inode numbers only on one filesystem.
    pub fn skeleton(&self) -> PathBuf {
        self.0.join("skeleton")
    }

    pub fn mask(&self, path: &Path) -> PathBuf {
        self.stage("mask").join(relative(path))
    }

    /// For the volume with this index; none is for the sandbox's own overlay.
    pub fn upper(&self, index: Option<usize>) -> PathBuf {
        self.0.join(index.map_or("upper".to_owned(), |index| format!("upper-{index}")))
    }

    pub fn work(&self, index: Option<usize>) -> PathBuf {
        self.0.join(index.map_or("work".to_owned(), |index| format!("work-{index}")))
    }

    /// Runs `work` on a thread that has the stage mounted.
    pub fn in_private_mounts<T: Send>(
        &self,
        given: Option<&[OwnedFd]>,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let stage = self.stage("");
        fs::create_dir_all(&stage).with_context(|| format!("making {}", stage.display()))?;
        mounts::in_private_mounts(&stage, given, work)
    }
}

pub struct PreparedNamespaces {
    pub(crate) layout: Arc<Layout>,
    pub(crate) folder: PathBuf,
    /// Mount, network, IPC and UTS.
    pub fds: Vec<OwnedFd>,
    /// The sandbox sees this folder, read-only, as [`crate::CONTROL_FOLDER`].
    pub control: OwnedFd,
    pub network: Network,
}

impl PreparedNamespaces {
    /// Makes `folder`, which the caller removes afterwards. `inside` runs in the namespaces, which are new unless a
    /// [`crate::UserNamespace`] has given them.
    pub fn prepare<T: Send>(
        layout: Arc<Layout>,
        (folder, given): (PathBuf, Option<Vec<OwnedFd>>),
        inside: impl FnOnce() -> Result<T> + Send,
    ) -> Result<(Self, T)> {
        Folders(&folder.clone()).in_private_mounts(given.as_deref(), || {
            if given.is_none() {
                sys::unshare(OTHER_NAMESPACES).context("making namespaces")?;
            }
            rustix::system::sethostname(HOSTNAME.as_bytes())?;
            start_loopback()?;
            if !layout.service_roots.is_empty() {
                crate::network::route_services()?;
            }
            let network = Network::prepare(layout.has_interface);
            let folders = Folders(&folder);
            if !layout.volumes.is_empty() {
                mask::build(&layout, &folders).context("masking the host's folders")?;
                mask::build_skeleton(&layout, &folders).context("making the private folders")?;
            }
            prepare_areas(&layout, &folders)?;
            prepare_volumes(&layout, &folders)?;
            let fds = current_namespaces()?;
            let control = File::open(folders.stage("control"))?.into();
            Ok((Self { layout, folder, fds, control, network }, inside()?))
        })
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// Takes in what [`crate::Entered`] says, so that writes are looked for where they now go.
    pub fn leave_out(&mut self, areas: &[usize]) {
        if !areas.is_empty() {
            self.layout = Arc::new(self.layout.without(areas));
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }
}

pub(crate) fn start_loopback() -> Result<()> {
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    sys::bring_up_loopback(socket).context("bringing loopback up")
}

pub(crate) fn current_namespaces() -> Result<Vec<OwnedFd>> {
    let open = |name| Ok(File::open(format!("/proc/thread-self/ns/{name}"))?.into());
    ["mnt", "net", "ipc", "uts"].into_iter().map(open).collect()
}

/// Fails, naming the cause, if overlayfs can't keep a branch's writes in `folder`, which this makes and removes.
pub fn check_store(folder: &Path) -> Result<()> {
    let folders = Folders(folder);
    let checked = folders.in_private_mounts(None, || {
        let [upper, work, lower, merged] =
            [folders.upper(None), folders.work(None), folders.stage("lower/a"), folders.stage("all")];
        [&upper, &work, &lower, &merged].into_iter().try_for_each(fs::create_dir_all)?;
        match rustix::fs::setxattr(&upper, "user.coppice", b"", XattrFlags::empty()) {
            Err(rustix::io::Errno::OPNOTSUPP) => bail!("it has no extended attributes"),
            other => other?,
        }
        mount_overlay(&merged, &[handle(&folders.stage("lower"))?], Some([handle(&upper)?, handle(&work)?]))
            .context("overlayfs refuses it as an upper layer")?;
        fs::remove_dir(merged.join("a")).context("it can't record a deletion")?;
        fs::create_dir(merged.join("a")).context("it can't record a replaced folder")
    });
    fs::remove_dir_all(folder).or_debug("remove a sandbox's folder");
    checked
}

/// The layers of a volume that don't depend on the step, topmost first.
pub(crate) fn host_layers(folders: &Folders, volume: &Volume) -> Result<Vec<OwnedFd>> {
    let below = if volume.is_copied { folders.stage("empty") } else { volume.path.path().to_owned() };
    Ok(vec![handle(&folders.mask(volume.path.path()))?, handle(&below)?])
}

fn prepare_areas(layout: &Layout, folders: &Folders) -> Result<()> {
    let special = MountFlags::NOSUID | MountFlags::NOEXEC;
    ["root", "own", "empty", "control"].iter().try_for_each(|name| fs::create_dir(folders.stage(name)))?;
    [folders.upper(None), folders.work(None)].iter().try_for_each(fs::create_dir)?;
    // An image has a link to it among apt's settings, so that its files are the same on every machine.
    fs::write(folders.stage("control/apt.conf"), if matches!(layout.ids, IdMap::Sole(_)) { APT_AS_ROOT } else { "" })?;
    for (index, (path, area)) in layout.areas.iter().enumerate() {
        let (path, prepared) = (path.path(), folders.prepared(index));
        let prepare = || -> Result<()> {
            fs::create_dir(&prepared)?;
            match area {
                Area::System if path == Path::new("/sys") => {
                    mount("sysfs", &prepared, "sysfs", special | MountFlags::NODEV | MountFlags::RDONLY, None)?;
                }
                Area::System if path == Path::new("/dev") => devices::prepare(&prepared, &folders.stage("control"))?,
                Area::Hidden => {
                    rustix::fs::mknodat(CWD, prepared.join("file"), FileType::RegularFile, Mode::empty(), 0)?;
                    rustix::fs::mkdir(prepared.join("folder"), Mode::empty())?;
                }
                _ => {}
            }
            Ok(())
        };
        if matches!(area, Area::System | Area::Hidden) {
            prepare().with_context(|| format!("preparing {} for the sandbox", path.display()))?;
        }
    }
    Ok(())
}

fn prepare_volumes(layout: &Layout, folders: &Folders) -> Result<()> {
    for (index, volume) in layout.volumes.iter().enumerate() {
        let prepare = || -> Result<()> {
            fs::create_dir(folders.volume(index))?;
            if volume.is_writable {
                [folders.upper(Some(index)), folders.work(Some(index))].iter().try_for_each(fs::create_dir)?;
            }
            if !volume.is_writable || volume.holds_store {
                mount_overlay(&folders.volume(index), &host_layers(folders, volume)?, None)?;
            }
            Ok(())
        };
        match prepare() {
            // Overlayfs refuses some filesystems, such as FAT. Those stay empty.
            Err(_) if layout.is_dispensable(index) => {}
            prepared => prepared.with_context(|| format!("preparing {} for the sandbox", volume.path))?,
        }
    }
    Ok(())
}
