//! Turns files on disk into nodes, and nodes into files. Nothing here follows a symbolic link.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::{
    AnyId, Content, HardLink, Id, IdMap, IdRange, Kind, Meta, Node, Objects, OsText, Owner, Result, Writer,
    has_other_users, nominal_owner, xattr_ids,
};

/// The kernel's limit for one attribute's value, and for the list of names.
pub const XATTR_MAX: usize = 64 << 10;

/// When the inode last changed. A filesystem may claim a time before 1970.
pub fn changed_at(stat: &Stat) -> SystemTime {
    UNIX_EPOCH + Duration::new(stat.st_ctime.max(0) as u64, stat.st_ctime_nsec as u32)
}

/// A path to what a descriptor has open, for the calls that take no descriptor.
pub fn path_to(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

pub fn open_directory(parent: impl AsFd, name: &OsStr) -> rustix::io::Result<OwnedFd> {
    fs::openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

pub fn open_file(parent: impl AsFd, name: &OsStr) -> rustix::io::Result<File> {
    fs::openat(parent, name, OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).map(File::from)
}

/// `None` if there is no such name.
pub fn stat(parent: impl AsFd, name: &OsStr) -> rustix::io::Result<Option<Stat>> {
    match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => Ok(None),
        found => found.map(Some),
    }
}

/// Fails where only the daemon's capabilities over its user's subordinate ids would give it this access. Such files of
/// the host's belong to the user's containers, and a range must open nothing to a branch.
pub fn check_access(parent: impl AsFd, name: &OsStr, stat: &Stat, access: fs::Access) -> rustix::io::Result<()> {
    let is_subordinate = |range: IdRange| range.uids.contains(stat.st_uid) || range.gids.contains(stat.st_gid);
    if !IdRange::current().is_some_and(is_subordinate) || file_type(stat) == FileType::Symlink {
        return Ok(());
    }
    let search = if file_type(stat).is_dir() { fs::Access::EXEC_OK } else { fs::Access::EXISTS };
    // For a real uid other than 0, this call does without capabilities.
    fs::accessat(parent, name, access | search, AtFlags::empty())
}

pub fn file_type(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn names(directory: impl AsFd) -> rustix::io::Result<Vec<OsText>> {
    let mut names = Vec::new();
    for entry in fs::Dir::read_from(directory)? {
        match entry?.file_name().to_bytes() {
            b"." | b".." => {}
            name => names.push(OsText::from_bytes(name)),
        }
    }
    Ok(names)
}

/// Everything but the extended attributes.
pub fn basic_meta(stat: &Stat) -> Meta {
    let mtime = (stat.st_mtime, stat.st_mtime_nsec as u32);
    Meta { mode: stat.st_mode & 0o7777, uid: stat.st_uid, gid: stat.st_gid, mtime, xattrs: Vec::new() }
}

pub fn read_meta(file: impl AsFd, stat: &Stat) -> Result<Meta> {
    let mut meta = basic_meta(stat);
    if matches!(fs::flistxattr_query(&file), Ok(0) | Err(Errno::OPNOTSUPP)) {
        return Ok(meta);
    }
    let (mut names, mut value) = (Vec::with_capacity(XATTR_MAX), Vec::with_capacity(XATTR_MAX));
    fs::flistxattr(&file, rustix::buffer::spare_capacity(&mut names))?;
    for name in names.split(|byte| *byte == 0).filter(|name| belongs_to_the_file(name)) {
        value.clear();
        fs::fgetxattr(&file, name, rustix::buffer::spare_capacity(&mut value))?;
        meta.xattrs.push((OsText::from_bytes(name), value.clone()));
    }
    meta.xattrs.sort();
    Ok(meta)
}

/// Security labels belong to the machine, and overlayfs keeps notes of its own. It stores a program's
/// `user.overlay.*` attributes with the prefix doubled.
pub fn belongs_to_the_file(name: &[u8]) -> bool {
    match name.strip_prefix(b"user.overlay.") {
        Some(rest) => rest.starts_with(b"overlay."),
        None => name.starts_with(b"user.") || xattr_ids::is_acl(name) || name == xattr_ids::CAPABILITIES,
    }
}

/// Hard links are grouped by inode number, which is only unique at one time and place: `origin` names those.
pub fn hard_link(stat: &Stat, origin: Id) -> Option<HardLink> {
    let identity = || [&origin.0[..], &stat.st_dev.to_le_bytes(), &stat.st_ino.to_le_bytes()].concat();
    (stat.st_nlink > 1).then(|| HardLink::new(&identity(), stat.st_nlink as _))
}

/// Reads anything but a directory. Devices give `None`. `earlier` is what the name held before, if that is known.
pub fn read_leaf(
    writer: &mut Writer,
    parent: BorrowedFd,
    name: &OsStr,
    stat: &Stat,
    origin: Id,
    earlier: Option<&Node>,
) -> Result<Option<Node>> {
    let kind = match file_type(stat) {
        FileType::RegularFile => {
            let file = open_file(parent, name)?;
            let content = Content::store_file(writer, &file, stat.st_size as u64, earlier.and_then(Node::content))?;
            let link = hard_link(stat, origin);
            return Ok(Some(Node { meta: read_meta(&file, stat)?, kind: Kind::File { content, link } }));
        }
        FileType::Symlink => Kind::Symlink(OsText::from_bytes(fs::readlinkat(parent, name, Vec::new())?.into_bytes())),
        FileType::Fifo => Kind::Fifo,
        FileType::Socket => Kind::Socket,
        _ => return Ok(None),
    };
    Ok(Some(Node { meta: basic_meta(stat), kind }))
}

/// Makes `node` under a new name. A directory is left empty: fill it, then call [`write_meta`].
pub fn create(objects: &impl Objects, parent: BorrowedFd, name: &OsStr, node: &Node) -> Result<()> {
    create_for(IdMap::Same, objects, parent, name, node)
}

/// Like [`create`], for a sandbox that has these ids.
pub fn create_for(ids: IdMap, objects: &impl Objects, parent: BorrowedFd, name: &OsStr, node: &Node) -> Result<()> {
    let private = Mode::RUSR | Mode::WUSR;
    match &node.kind {
        Kind::File { content, .. } => {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(fs::openat(parent, name, flags, private)?);
            content.fill(objects, &file)?;
            return write_meta_for(ids, &file, &node.meta);
        }
        Kind::Directory { .. } => return Ok(fs::mkdirat(parent, name, Mode::RWXU)?),
        Kind::Whiteout => return Ok(fs::mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)?),
        Kind::Symlink(target) => fs::symlinkat(target.path(), parent, name)?,
        Kind::Fifo | Kind::Socket => fs::mknodat(parent, name, FileType::from_raw_mode(node.st_mode()), private, 0)?,
    }
    write_meta_at_for(ids, parent, name, &node.meta, !matches!(node.kind, Kind::Symlink(_)))
}

/// For what can't be opened. A symbolic link has no mode.
pub fn write_meta_at(parent: BorrowedFd, name: &OsStr, meta: &Meta, has_mode: bool) -> Result<()> {
    write_meta_at_for(IdMap::Same, parent, name, meta, has_mode)
}

/// Like [`write_meta_at`], for a sandbox that has these ids.
pub fn write_meta_at_for(ids: IdMap, parent: BorrowedFd, name: &OsStr, meta: &Meta, has_mode: bool) -> Result<()> {
    let (uid, gid) = owner(ids, meta);
    fs::chownat(parent, name, uid, gid, AtFlags::SYMLINK_NOFOLLOW)?;
    if matches!(ids, IdMap::Sole(_))
        && let Ok(folder) = open_directory(parent, name)
    {
        write_nominal_owner(folder, meta)?;
    }
    if has_mode {
        fs::chmodat(parent, name, mode(ids, meta), AtFlags::empty())?;
    }
    Ok(fs::utimensat(parent, name, &times(meta), AtFlags::SYMLINK_NOFOLLOW)?)
}

pub fn write_meta(file: impl AsFd, meta: &Meta) -> Result<()> {
    write_meta_for(IdMap::Same, file, meta)
}

/// Like [`write_meta`], for a sandbox that has these ids. An owner that the sandbox lacks becomes nominal or is left
/// out. An ACL that names such an id is left out.
pub fn write_meta_for(ids: IdMap, file: impl AsFd, meta: &Meta) -> Result<()> {
    // The owner goes first, since changing it clears set-id bits and capabilities.
    let (uid, gid) = owner(ids, meta);
    fs::fchown(&file, uid, gid)?;
    for (name, value) in meta.xattrs.iter().filter(|(name, _)| belongs_to_the_file(name.bytes())) {
        let mut value = value.clone();
        if ids.range().is_some() {
            xattr_ids::translate(name.bytes(), &mut value, |id| ids.outside(id).unwrap_or(u32::MAX));
        }
        match fs::fsetxattr(&file, name.bytes(), &value, XattrFlags::empty()) {
            // Capabilities and ACLs name users, whom an ordinary user's namespace may lack.
            Err(Errno::INVAL | Errno::PERM) if !has_other_users() && !name.bytes().starts_with(b"user.") => {}
            set => set?,
        }
    }
    if let IdMap::Sole(_) = ids {
        write_nominal_owner(&file, meta)?;
    }
    fs::fchmod(&file, mode(ids, meta))?;
    Ok(fs::futimens(&file, &times(meta))?)
}

fn write_nominal_owner(file: impl AsFd, meta: &Meta) -> rustix::io::Result<()> {
    match (Owner { uid: meta.uid, gid: meta.gid }) {
        Owner::ROOT => fs::fremovexattr(file, nominal_owner::ATTRIBUTE).or_else(|errno| match errno {
            Errno::NODATA => Ok(()),
            errno => Err(errno),
        }),
        owner => {
            fs::fsetxattr(file, nominal_owner::ATTRIBUTE, nominal_owner::encode(owner).as_bytes(), XattrFlags::empty())
        }
    }
}

/// A file whose owner is beyond a range is root's, and mustn't make anyone root.
fn mode(ids: IdMap, meta: &Meta) -> Mode {
    let is_beyond = ids.range().is_some() && (ids.lacks(AnyId::User(meta.uid)) || ids.lacks(AnyId::Group(meta.gid)));
    Mode::from_raw_mode(meta.mode) - if is_beyond { Mode::SUID | Mode::SGID } else { Mode::empty() }
}

fn owner(ids: IdMap, meta: &Meta) -> (Option<Uid>, Option<Gid>) {
    (ids.outside(AnyId::User(meta.uid)).map(Uid::from_raw), ids.outside(AnyId::Group(meta.gid)).map(Gid::from_raw))
}

fn times(meta: &Meta) -> Timestamps {
    let time = Timespec { tv_sec: meta.mtime.0, tv_nsec: meta.mtime.1.into() };
    Timestamps { last_access: time, last_modification: time }
}
