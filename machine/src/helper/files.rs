//! Reads and changes files for a client, in a short-lived child of init. That is confined and mediated as any program of
//! the branch is, so a link or a policy means here just what it does there, and the image needs no tools.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use coppice_runtime::Error;
use coppice_runtime::api::{FileEntry, FileKind};
use coppice_trace::OsText;
use coppice_trace::disk::XATTR_MAX;
use coppice_trace::spawned::Edit;
use rustix::fs::XattrFlags;
use rustix::fs::inotify::{self, WatchFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Channel;

const MAX_ENTRIES: usize = 1_000_000;
const MAX_ACCOUNTS_BYTES: u64 = 16 << 20;

/// Its paths are absolute.
#[derive(Serialize, Deserialize)]
pub enum FileJob {
    /// Is answered with the open file.
    Open(OsText),
    List {
        path: OsText,
        depth: u32,
    },
    /// Comes with a file that has the input.
    Edit(Vec<Edit>),
    /// Comes with an inotify instance.
    Watch {
        path: OsText,
        is_recursive: bool,
    },
}

/// What a job has done, up to any failure.
#[derive(Default, Serialize, Deserialize)]
pub struct FileReport {
    pub entries: Vec<FileEntry>,
    /// How many edits are done.
    pub edited: usize,
    /// Each folder with its watch descriptor.
    pub watches: Vec<(i32, OsText)>,
    /// What a recursive watch has found below its top.
    pub found: Vec<OsText>,
    pub error: Option<Error>,
}

struct Worker {
    report: FileReport,
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

/// The fields of each line of `/etc/passwd` or `/etc/group`. The C library's own lookup would load the image's code.
fn accounts_in(path: &str) -> Vec<Vec<String>> {
    let mut bytes = Vec::new();
    let _ = open(path.as_ref(), File::options().read(true))
        .and_then(|file| file.take(MAX_ACCOUNTS_BYTES).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).lines().map(|line| line.split(':').map(str::to_owned).collect()).collect()
}

fn names_in(path: &str) -> HashMap<u32, String> {
    accounts_in(path).iter().rev().filter_map(|it| Some((it.get(2)?.parse().ok()?, it[0].clone()))).collect()
}

/// A user's id, and that of their group.
fn ids_of(user: &str) -> Result<(u32, u32), Error> {
    let ids = |fields: Vec<String>| match &fields[..] {
        [name, _, uid, gid, ..] if name == user || uid == user => uid.parse().ok().zip(gid.parse().ok()),
        _ => None,
    };
    let found = accounts_in("/etc/passwd").into_iter().find_map(ids).or_else(|| Some((user.parse().ok()?, 0)));
    found.ok_or_else(|| Error::not_found(format!("the branch has no user {user:?}")))
}

/// Only a regular file, since any other could keep this waiting.
fn open(path: &Path, options: &mut fs::OpenOptions) -> io::Result<File> {
    let file = options.custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    match file.metadata()? {
        found if found.is_file() => Ok(file),
        found if found.is_dir() => Err(Errno::ISDIR.into()),
        _ => Err(io::Error::other("it is no regular file")),
    }
}

/// The names of the attributes that are the user's own.
fn attribute_names(path: &Path) -> Vec<String> {
    let mut list = Vec::with_capacity(XATTR_MAX);
    let _ = rustix::fs::listxattr(path, rustix::buffer::spare_capacity(&mut list));
    let names = list.split(|byte| *byte == 0).filter_map(|name| std::str::from_utf8(name).ok()?.strip_prefix("user."));
    names.filter(|name| !name.starts_with("coppice.") && !name.starts_with("overlay.")).map(str::to_owned).collect()
}

fn attributes(path: &Path) -> BTreeMap<String, String> {
    let with_value = |name: String| {
        let mut value = Vec::with_capacity(XATTR_MAX);
        rustix::fs::getxattr(path, format!("user.{name}"), rustix::buffer::spare_capacity(&mut value)).ok()?;
        Some((name, String::from_utf8_lossy(&value).into_owned()))
    };
    attribute_names(path).into_iter().filter_map(with_value).collect()
}

fn make_folders_above(path: &Path) -> io::Result<()> {
    match path.parent().map_or(Ok(()), fs::create_dir_all) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Err(Errno::NOTDIR.into()),
        made => made,
    }
}

fn apply_for_owner(edit: &Edit, input: Option<&File>) -> Result<(), Error> {
    let path = if let Edit::Move { path, .. } = edit { path } else { edit.path() }.path();
    let (Edit::Write { owner: Some(owner), .. } | Edit::MakeFolder { owner: Some(owner), .. }) = edit else {
        return apply(edit, input, &|| Ok(())).map_err(at(path));
    };
    let (uid, gid) = ids_of(owner)?;
    let given = Vec::from_iter(path.ancestors().take_while(|each| *each == path || !each.exists()));
    let give = |path: &&Path| match std::os::unix::fs::chown(path, Some(uid), Some(gid)) {
        // The branch has only one user.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
        done => done,
    };
    apply(edit, input, &|| given.iter().try_for_each(give)).map_err(at(path))
}

/// `give` is called once a file or folder has been made, and before its mode is set, since `chown` clears set-id bits.
fn apply(edit: &Edit, input: Option<&File>, give: &dyn Fn() -> io::Result<()>) -> io::Result<()> {
    let path = edit.path().path();
    match edit {
        Edit::Write { size, mode, attributes, .. } => {
            make_folders_above(path)?;
            let mut file = open(path, File::options().write(true).create(true).truncate(true))?;
            // `/proc/self` would be this process, which has a copy of init's memory.
            if rustix::fs::fstatfs(&file)?.f_type == libc::PROC_SUPER_MAGIC {
                return Err(Errno::PERM.into());
            }
            give()?;
            mode.map(|mode| file.set_permissions(fs::Permissions::from_mode(mode))).transpose()?;
            input.map(|input| io::copy(&mut input.take(size.unwrap_or(u64::MAX)), &mut file)).transpose()?;
            if let Some(attributes) = attributes {
                for name in attribute_names(path) {
                    rustix::fs::removexattr(path, format!("user.{name}"))?;
                }
                for (name, value) in attributes {
                    rustix::fs::setxattr(path, format!("user.{name}"), value.as_bytes(), XattrFlags::empty())?;
                }
            }
            Ok(())
        }
        Edit::MakeFolder { .. } => fs::create_dir_all(path).and_then(|()| give()),
        Edit::Link { target, .. } => {
            make_folders_above(path)?;
            path.symlink_metadata().ok().map(|_| fs::remove_file(path)).transpose()?;
            std::os::unix::fs::symlink(target.path(), path)
        }
        Edit::Remove { .. } => match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Ok(found) if found.is_dir() => fs::remove_dir_all(path),
            _ => fs::remove_file(path),
        },
        Edit::Move { path: from, .. } => {
            from.path().symlink_metadata()?;
            make_folders_above(path).and_then(|()| fs::rename(from.path(), path))
        }
    }
}

fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::of_io(&path.display().to_string(), &error)
}

fn sorted_paths_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

impl Worker {
    fn describe(&mut self, path: &Path) -> io::Result<fs::Metadata> {
        let own = path.symlink_metadata()?;
        let followed = if own.is_symlink() { path.metadata().ok() } else { Some(own.clone()) };
        let name = |names: &HashMap<u32, String>, id: u32| names.get(&id).cloned().unwrap_or_else(|| id.to_string());
        self.report.entries.push(FileEntry {
            path: path.into(),
            kind: match &followed {
                Some(found) if found.is_file() => FileKind::File,
                Some(found) if found.is_dir() => FileKind::Folder,
                _ => FileKind::Other,
            },
            target: own.is_symlink().then(|| path.read_link()).transpose()?.map(Into::into),
            size: own.size(),
            mode: own.mode() & 0o7777,
            uid: own.uid(),
            user: name(&self.users, own.uid()),
            group: name(&self.groups, own.gid()),
            modified_ns: own.mtime().saturating_mul(1_000_000_000).saturating_add(own.mtime_nsec()),
            attributes: attributes(path),
        });
        Ok(own)
    }

    /// Follows no link below the top. What goes meanwhile is left out.
    fn list(&mut self, top: &Path, depth: u32) -> Result<(), Error> {
        let mut due = Vec::from_iter(sorted_paths_in(top).map_err(at(top))?.into_iter().rev().map(|path| (path, 1)));
        while let Some((path, level)) = due.pop() {
            if self.report.entries.len() == MAX_ENTRIES {
                return Err(Error::invalid(format!("{} has over {MAX_ENTRIES} entries to that depth", top.display())));
            }
            let inner = self.describe(&path).and_then(|found| {
                if found.is_dir() && level < depth { sorted_paths_in(&path) } else { Ok(Vec::new()) }
            });
            match inner {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                inner => due.extend(inner.map_err(at(&path))?.into_iter().rev().map(|path| (path, level + 1))),
            }
        }
        Ok(())
    }

    fn watch(&mut self, instance: &File, top: &Path, is_recursive: bool) -> Result<(), Error> {
        let changes =
            WatchFlags::CREATE | WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::DELETE | WatchFlags::MOVE;
        let mut due = vec![top.to_owned()];
        while let Some(folder) = due.pop() {
            let watched = inotify::add_watch(instance, &folder, changes | WatchFlags::ONLYDIR).map_err(io::Error::from);
            let inner = watched.and_then(|watch| {
                self.report.watches.push((watch, folder.as_path().into()));
                if is_recursive { sorted_paths_in(&folder) } else { Ok(Vec::new()) }
            });
            match inner {
                Err(error) if error.raw_os_error() == Some(libc::ENOSPC) => {
                    return Err(Error::conflict("there are too many folders to watch")
                        .hint("raise the host's fs.inotify.max_user_watches"));
                }
                // One that has gone, or that the user may not read.
                Err(_) if folder != top => {}
                inner => {
                    let inner = inner.map_err(at(&folder))?;
                    self.report.found.extend(inner.iter().map(|path| path.as_path().into()));
                    due.extend(inner.into_iter().filter(|path| path.symlink_metadata().is_ok_and(|it| it.is_dir())));
                }
            }
        }
        Ok(())
    }

    fn perform(&mut self, job: FileJob, given: Option<File>) -> Result<Option<File>, Error> {
        match job {
            FileJob::Open(path) => {
                return open(path.path(), File::options().read(true)).map(Some).map_err(at(path.path()));
            }
            FileJob::List { path, depth: 0 } => self.describe(path.path()).map(drop).map_err(at(path.path()))?,
            FileJob::List { path, depth } => self.list(path.path(), depth)?,
            FileJob::Edit(edits) => {
                for edit in edits {
                    apply_for_owner(&edit, given.as_ref())?;
                    self.report.edited += 1;
                    if !matches!(edit, Edit::Remove { .. }) {
                        self.describe(edit.path().path()).map_err(at(edit.path().path()))?;
                    }
                }
            }
            FileJob::Watch { path, is_recursive } => {
                given.iter().try_for_each(|instance| self.watch(instance, path.path(), is_recursive))?
            }
        }
        Ok(None)
    }
}

/// Does the one job that comes through the socket, and answers there. Both travel as JSON.
pub fn serve(socket: OwnedFd) -> anyhow::Result<()> {
    let channel = Channel::from(socket);
    let Some((job, mut given)) = channel.receive::<String>()? else { return Ok(()) };
    let mut worker =
        Worker { report: FileReport::default(), users: names_in("/etc/passwd"), groups: names_in("/etc/group") };
    let opened = worker.perform(serde_json::from_str(&job)?, given.pop().map(File::from));
    let opened = opened.unwrap_or_else(|error| worker.report.error.replace(error).and(None));
    channel.send(&serde_json::to_string(&worker.report)?, &Vec::from_iter(opened.as_ref().map(AsFd::as_fd)))
}
