//! A small filesystem of the trial's own, in a private mount namespace: ext4 on a loop device for root, or else tmpfs.

use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::FallocateFlags;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};

use crate::site::await_that;
use crate::sys;

const BYTES: u64 = 512 << 20;
/// Nothing reaches the disk in passing: no journal commit by the clock, and no write-out for a rename.
const EXT4_OPTIONS: &str = "loop,commit=600,noauto_da_alloc";

pub struct Disk {
    path: PathBuf,
    image: Option<PathBuf>,
}

/// Runs a command that must succeed, and gives its output.
pub fn run(command: &mut Command) -> Result<String> {
    let output =
        command.env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin").output().with_context(|| format!("{command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Disk {
    /// The process must have no other thread yet.
    pub fn mount(folder: &Path) -> Result<Self> {
        let (uid, gid) = (rustix::process::geteuid(), rustix::process::getegid());
        sys::unshare(!uid.is_root())?;
        if !uid.is_root() {
            fs::write("/proc/self/setgroups", "deny")?;
            fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
            fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
        }
        rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        let disk = Self { path: folder.join("disk"), image: uid.is_root().then(|| folder.join("image")) };
        fs::create_dir(&disk.path)?;
        if let Some(image) = &disk.image {
            File::create(image)?.set_len(BYTES)?;
            run(Command::new("mkfs.ext4").args(["-q", "-m0", "-b4096", "-N65536"]).arg(image))?;
            run(Command::new("mount").args(["-o", EXT4_OPTIONS]).args([image, &disk.path]))?;
        } else {
            let size = std::ffi::CString::new(format!("size={}", BYTES / 2))?;
            rustix::mount::mount("none", &disk.path, "tmpfs", MountFlags::empty(), &*size)?;
        }
        Ok(disk)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Opens the disk's root. It fails if the disk isn't mounted, so that no fault strikes the filesystem underneath.
    fn root(&self) -> Result<File> {
        let root = File::open(&self.path)?;
        ensure!(root.metadata()?.dev() != fs::metadata(self.path.join(".."))?.dev(), "the trial's disk isn't mounted");
        Ok(root)
    }

    pub fn sync(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(self.root()?)?)
    }

    /// Takes all the free space but `spare` bytes.
    pub fn fill(&self, spare: u64) -> Result<()> {
        let free = rustix::fs::fstatvfs(self.root()?).map(|disk| disk.f_bavail * disk.f_frsize)?;
        let mut ballast = match OpenOptions::new().create(true).append(true).open(self.path.join("ballast")) {
            Err(error) if error.kind() == ErrorKind::StorageFull => return Ok(()),
            opened => opened?,
        };
        // Others take and free space meanwhile, so this only gets near.
        let _ = rustix::fs::fallocate(
            &ballast,
            FallocateFlags::empty(),
            ballast.metadata()?.len(),
            free.saturating_sub(1 << 20),
        );
        while ballast.write_all(&[0; 4096]).is_ok() {}
        Ok(ballast.set_len(ballast.metadata()?.len().saturating_sub(spare))?)
    }

    pub fn empty(&self) -> Result<()> {
        let _ = fs::remove_file(self.path.join("ballast"));
        // Ext4 hands freed blocks out only once its journal has them.
        self.sync()
    }

    pub fn cut_power(&self, keeps_names: bool) -> Result<()> {
        ensure!(self.image.is_some(), "a power cut needs a loop device, and so root");
        Ok(sys::shut_down_ext4(&self.root()?, keeps_names)?)
    }

    pub fn power_on(&self) -> Result<()> {
        let image = self.image.as_ref().context("it has no image")?;
        rustix::mount::unmount(&self.path, UnmountFlags::DETACH)?;
        // A mount of a sandbox that was left behind would keep the device.
        await_that("nothing has the disk mounted", || {
            Ok(run(Command::new("losetup").arg("-j").arg(image))?.is_empty())
        })?;
        run(Command::new("mount").args(["-o", EXT4_OPTIONS]).args([image, &self.path])).map(drop)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.path, UnmountFlags::DETACH);
    }
}
