//! A root folder as an image.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use coppice_trace::{Content, Id, IdRange, Kind, Node, Owner, Subordinates, Writer, directory, disk};
use rustix::fs::{CWD, Mode, OFlags, Stat};
use walkdir::{DirEntry, WalkDir};

use crate::UnpackContext;
use crate::fittings::SYSTEM_FOLDERS;
use crate::tree::Tree;

const MAX_NAMED: usize = 5;

/// Parents come first.
pub fn walk(root: &Path) -> impl Iterator<Item = walkdir::Result<DirEntry>> {
    let is_system =
        |entry: &DirEntry| entry.depth() == 1 && SYSTEM_FOLDERS.iter().any(|name| entry.file_name() == *name);
    WalkDir::new(root).min_depth(1).into_iter().filter_entry(move |entry| !is_system(entry))
}

/// The owner that a file is to have in the image. An ordinary user's own files are root's there, and subordinate ids stand
/// for what they do in a rootless container. Where the first of them owns the folder `top`, that one is root.
fn owner_in_image(path: &Path, stat: &Stat, top: &Stat, context: &UnpackContext) -> Result<Owner> {
    let own = Owner::current();
    let host = match (Owner { uid: stat.st_uid, gid: stat.st_gid }) {
        seen if own.uid == 0 => return Ok(seen),
        seen if seen == own => own,
        _ => (context.owner_of)(
            rustix::fs::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?.as_fd(),
        )?,
    };
    let range = IdRange::current();
    let shift = u32::from(range.is_some_and(|range| range.uids.first == top.st_uid));
    let subordinate =
        |ids: Option<Subordinates>, id| ids.filter(|ids| ids.contains(id))?.inside(id).map(|id| id - shift);
    let (uid, gid) = (subordinate(range.map(|it| it.uids), host.uid), subordinate(range.map(|it| it.gids), host.gid));
    let is_own = host.uid == own.uid;
    // The host's root may have given a file to a user who has the daemon's number by chance.
    let is_of_container = top.st_uid == own.uid || shift == 1;
    Ok(match is_of_container {
        true => Owner {
            uid: uid.unwrap_or(if is_own { 0 } else { host.uid }),
            gid: gid.unwrap_or(if is_own || host.gid == own.gid { 0 } else { host.gid }),
        },
        false => host,
    })
}

/// Returns its tree, and the bytes of its files.
pub fn read(writer: &mut Writer, root: &Path, context: &mut UnpackContext) -> Result<(Id, u64)> {
    let (mut tree, mut bytes, mut closed) = (Tree::of(directory::empty()), 0, Vec::new());
    let top = rustix::fs::stat(root).with_context(|| root.display().to_string())?;
    let inside = |path: &Path| Path::new("/").join(path.strip_prefix(root).unwrap_or(path));
    for entry in walk(root) {
        let path = match entry {
            Err(error) if error.io_error().is_some_and(|error| error.kind() == ErrorKind::PermissionDenied) => {
                closed.extend(error.path().map(inside));
                continue;
            }
            entry => entry?.into_path(),
        };
        (context.progress)(bytes, None)?;
        let stat = rustix::fs::lstat(&path).with_context(|| path.display().to_string())?;
        let node = match disk::read_leaf(writer, CWD, path.as_os_str(), &stat, directory::empty(), None) {
            _ if disk::file_type(&stat).is_dir() => Some(Node::empty_folder(disk::basic_meta(&stat))),
            Err(error) if error.io_kind() == Some(ErrorKind::PermissionDenied) => {
                closed.push(inside(&path));
                let kind = Kind::File { content: Content::store(writer, &[])?, link: None };
                Some(Node { meta: disk::basic_meta(&stat), kind })
            }
            read => read.map_err(|error| error.at(&path))?,
        };
        let Some(Node { meta, mut kind }) = node else { continue };
        if let Kind::File { content, link } = &mut kind {
            bytes += content.size;
            link.iter_mut().for_each(|link| link.names = 0);
        }
        let owner = owner_in_image(&path, &stat, &top, context).with_context(|| path.display().to_string())?;
        let put = tree.put(writer, &inside(&path), Node { meta: meta.owned_by(Some(owner)), kind });
        put.with_context(|| path.display().to_string())?;
    }
    if !closed.is_empty() {
        closed.sort();
        let named: Vec<_> = closed.iter().take(MAX_NAMED).map(|path| path.display().to_string()).collect();
        let (count, root, named) = (closed.len(), root.display(), named.join(", "));
        (context.warn)(format!(
            "you can't read {count} of the entries of {root}, which are empty in the image: {named}"
        ));
    }
    Ok((tree.save(writer)?, bytes))
}
