//! Gives a file that `apply` writes the owner, group, ACL and attributes that it should have in the user's folder.
//!
//! Without root the daemon's user namespace lacks the host's other users and groups, and can neither read nor name one. So
//! this helper starts before the daemon enters that, and stays outside. It also reads the owners in an image's root folder.

use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow};
use coppice_machine::{Channel, HELPER_ARGUMENT, start_afresh};
use coppice_trace::Owner;
use coppice_trace::disk::XATTR_MAX;
use parking_lot::Mutex;
use rustix::fs;
use rustix::fs::{FileType, Gid, Mode, Uid, XattrFlags};
use rustix::io::Errno;

pub const ARGUMENT: &str = "attributes";
const ACL: &[u8] = b"system.posix_acl_access";
const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";

/// The daemon's channel to that helper. Root needs no helper, and does the work itself.
pub struct AttributeCopier(Option<Mutex<Channel>>);

impl AttributeCopier {
    pub fn start() -> Result<Self> {
        if rustix::process::geteuid().is_root() {
            return Ok(Self(None));
        }
        let (ours, theirs) = Channel::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.args([HELPER_ARGUMENT, ARGUMENT]).env_clear().stdin(theirs).stdout(Stdio::null());
        // It ends when the daemon does.
        start_afresh(&mut command).spawn().context("starting a helper")?;
        Ok(Self(Some(ours.into())))
    }

    /// Gives `file` the attributes of `model`, which is the file that it replaces or the folder that it is new in.
    /// `file` keeps its mode.
    pub fn copy(&self, model: BorrowedFd, file: BorrowedFd) -> Result<()> {
        self.ask(&[model, file]).map(drop)
    }

    /// A file's owner, by the host's own numbers.
    pub fn owner_of(&self, file: BorrowedFd) -> Result<Owner> {
        self.ask(&[file])
    }

    fn ask(&self, files: &[BorrowedFd]) -> Result<Owner> {
        let Some(channel) = self.0.as_ref().map(Mutex::lock) else { return answer(files) };
        let reply = channel.send(&files.len(), files).and_then(|()| channel.receive::<Result<Owner, String>>());
        let gone = || anyhow!("a helper of the daemon's has ended; run `coppice daemon stop`, and try again");
        reply.ok().flatten().ok_or_else(gone)?.0.map_err(anyhow::Error::msg)
    }
}

/// Gives the owner of the last file, which first gets the attributes of any model before it.
fn answer(files: &[BorrowedFd]) -> Result<Owner> {
    let (file, models) = files.split_last().context("no file is named")?;
    models.iter().try_for_each(|model| copy(*model, *file))?;
    Ok(fs::fstat(file).map(|stat| Owner { uid: stat.st_uid, gid: stat.st_gid })?)
}

pub fn serve() -> Result<()> {
    let channel = Channel::from(rustix::stdio::stdin().try_clone_to_owned()?);
    while let Some((count, files)) = channel.receive::<usize>()? {
        anyhow::ensure!(files.len() == count, "it has run out of descriptors");
        let files = Vec::from_iter(files.iter().map(AsFd::as_fd));
        channel.send(&answer(&files).map_err(|error| format!("{error:#}")), &[])?;
    }
    Ok(())
}

fn value_of(file: BorrowedFd, name: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut value = Vec::with_capacity(XATTR_MAX);
    match fs::fgetxattr(file, name, rustix::buffer::spare_capacity(&mut value)) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
        found => Ok(found.map(|_| Some(value))?),
    }
}

fn copy(model: BorrowedFd, file: BorrowedFd) -> Result<()> {
    let (wanted, own) = (fs::fstat(model)?, fs::fstat(file)?);
    let is_new = FileType::from_raw_mode(wanted.st_mode).is_dir();
    let uid = Some(wanted.st_uid).filter(|uid| !is_new && *uid != own.st_uid && rustix::process::geteuid().is_root());
    let gid = Some(wanted.st_gid).filter(|gid| (!is_new || wanted.st_mode & libc::S_ISGID != 0) && *gid != own.st_gid);
    if uid.is_some() || gid.is_some() {
        match fs::fchown(file, uid.map(Uid::from_raw), gid.map(Gid::from_raw)) {
            // Nobody can give a file to a group that they aren't in. That matters only where it has rights of its own.
            Err(Errno::PERM | Errno::INVAL) if is_new || (own.st_mode >> 3 ^ own.st_mode) & 0o7 == 0 => {}
            changed => changed.with_context(|| format!("keeping its group {}", wanted.st_gid))?,
        }
    }
    let mut names = Vec::with_capacity(XATTR_MAX);
    match fs::flistxattr(model, rustix::buffer::spare_capacity(&mut names)) {
        Ok(_) | Err(Errno::OPNOTSUPP) => {}
        Err(errno) => return Err(errno.into()),
    }
    fs::fchmod(file, Mode::RUSR | Mode::WUSR)?;
    // Capabilities and signatures were for the old bytes.
    let is_kept = |name: &&[u8]| {
        !is_new && [&b"user."[..], b"trusted.", b"security.selinux"].iter().any(|it| name.starts_with(it))
    };
    for name in names.split(|byte| *byte == 0).filter(is_kept) {
        let Some(value) = value_of(model, name)? else { continue };
        // One of the user's kind that is there already is the branch's change.
        let flags = if name.starts_with(b"user.") { XattrFlags::CREATE } else { XattrFlags::empty() };
        match fs::fsetxattr(file, name, &value, flags) {
            Err(Errno::EXIST) => {}
            Err(_) if name.starts_with(b"security.") => {}
            set => set.with_context(|| format!("keeping its attribute {}", name.escape_ascii()))?,
        }
    }
    match value_of(model, if is_new { DEFAULT_ACL } else { ACL })? {
        Some(acl) => fs::fsetxattr(file, ACL, &acl, XattrFlags::empty()).context("keeping its ACL")?,
        // It may have inherited one from the staging folder.
        None if value_of(file, ACL)?.is_some() => fs::fremovexattr(file, ACL)?,
        None => {}
    }
    Ok(fs::fchmod(file, Mode::from_raw_mode(own.st_mode & 0o7777))?)
}
