//! The real project folder, or a running sandbox's root, looked into without ever following a symbolic link.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use coppice_trace::merge::{Found, Target};
use coppice_trace::{Error, IdMap, Kind, Meta, Node, Objects, OsText, Result, disk};
use parking_lot::Mutex;
use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::git::{Files, MAX_FILE_BYTES};

/// The `statfs` types of NFS, SMB and SMB2, which refuse a lease for other reasons than a writer.
const NETWORK_FILESYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// A file's size and modification time, which tell whether someone has changed it.
pub type Mark = (i64, i64, u64);

pub fn mark_of(stat: &Stat) -> Mark {
    (stat.st_size, stat.st_mtime, stat.st_mtime_nsec)
}

/// Its paths are those that a branch has. A relative one starts at the project.
pub struct Folder {
    /// The project's folder, and then its repositories, each with the path that a branch has it at.
    roots: Vec<(PathBuf, OwnedFd)>,
    /// Where the first root is on the host.
    pub path: PathBuf,
    /// How each file of a real folder was when it was first looked at. Its user may be editing meanwhile.
    seen: Mutex<HashMap<PathBuf, Mark>>,
    /// Whether it is a folder of the host's. There set-id bits and security attributes are neither written nor compared,
    /// and hard links become copies.
    pub is_real: bool,
    /// The owner that written files get, in place of their own.
    pub owner: Option<coppice_trace::Owner>,
    /// A sandbox's map of ids. A real folder never gets a subordinate id.
    pub ids: IdMap,
}

fn open_folder(start: impl std::os::fd::AsFd, path: &Path) -> rustix::io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    rustix::fs::openat2(start, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

impl Folder {
    /// `roots` are a policy's. The first stands for `path`, and the others for themselves.
    pub fn real<'a>(path: &Path, roots: impl IntoIterator<Item = &'a Path>) -> Result<Self> {
        let mut roots = roots.into_iter();
        let first = (roots.next().unwrap_or(path).to_owned(), open_folder(CWD, path)?);
        let others = roots.filter_map(|root| Some((root.to_owned(), open_folder(CWD, root).ok()?)));
        Ok(Self {
            roots: [first].into_iter().chain(others).collect(),
            path: path.to_owned(),
            is_real: true,
            ids: IdMap::Same,
            owner: None,
            seen: Mutex::default(),
        })
    }

    pub fn of_sandbox(machine: &coppice_machine::Machine) -> Result<Self> {
        let init = machine.init_pid();
        Ok(Self {
            roots: vec![("/".into(), File::open(format!("/proc/{init}/root"))?.into())],
            path: "/".into(),
            is_real: false,
            ids: machine.policy.ids(),
            owner: None,
            seen: Mutex::default(),
        })
    }

    pub fn first_seen(&self, path: &Path) -> Option<Mark> {
        self.seen.lock().get(path).copied()
    }

    pub fn folder(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let mut within = self.roots.iter().filter_map(|(root, opened)| Some((opened, path.strip_prefix(root).ok()?)));
        let (root, rest) =
            if path.is_relative() { (&self.roots[0].1, path) } else { within.next().ok_or(Errno::NOENT)? };
        open_folder(root, rest)
    }

    pub fn roots(&self) -> impl Iterator<Item = &Path> {
        self.roots.iter().map(|(root, _)| root.as_path())
    }

    /// Where a path of a real folder is on the host.
    pub fn real_path(&self, path: &Path) -> PathBuf {
        self.path.join(path.strip_prefix(&self.roots[0].0).unwrap_or(path))
    }

    /// `None` also where the way there leads through something that isn't a folder.
    pub fn stat_of(&self, path: &Path) -> Result<Option<Stat>> {
        match self.stat_or_errno(path) {
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(None),
            found => found.map_err(|errno| Error::from(errno).at(path)),
        }
    }

    fn stat_or_errno(&self, path: &Path) -> rustix::io::Result<Option<Stat>> {
        if let Some((_, opened)) = self.roots.iter().find(|(root, _)| root == path) {
            return rustix::fs::fstat(opened).map(Some);
        }
        match self.parent(path) {
            Err(Errno::NOENT) => Ok(None),
            found => found.and_then(|(parent, name)| disk::stat(parent, name)),
        }
    }

    pub fn open(&self, path: &Path) -> Result<File> {
        self.at(path, |parent, name| Ok(disk::open_file(parent, name)?))
    }

    /// Whether a process of the host's has this regular file open for writing.
    pub fn has_writer(&self, path: &Path) -> bool {
        let is_local =
            |file: &File| rustix::fs::fstatfs(file).is_ok_and(|it| !NETWORK_FILESYSTEMS.contains(&(it.f_type as u32)));
        self.stat_of(path).is_ok_and(|stat| stat.is_some_and(|stat| disk::file_type(&stat).is_file()))
            && self.open(path).is_ok_and(|file| crate::sys::has_writer(file.as_fd()) && is_local(&file))
    }

    /// The folder that holds `path`, and the name in it.
    pub fn parent<'a>(&self, path: &'a Path) -> rustix::io::Result<(OwnedFd, &'a OsStr)> {
        Ok((self.folder(path.parent().ok_or(Errno::INVAL)?)?, path.file_name().ok_or(Errno::INVAL)?))
    }

    fn at<T>(&self, path: &Path, work: impl FnOnce(OwnedFd, &OsStr) -> Result<T>) -> Result<T> {
        self.parent(path)
            .map_err(Error::from)
            .and_then(|(parent, name)| work(parent, name))
            .map_err(|error| error.at(path))
    }
}

impl Files for Folder {
    fn stat(&self, path: &Path) -> anyhow::Result<Option<(FileType, Meta)>> {
        Ok(self.stat_of(path)?.map(|stat| (disk::file_type(&stat), self.ids.meta_inside(disk::basic_meta(&stat)))))
    }

    fn names(&self, path: &Path) -> anyhow::Result<Vec<OsText>> {
        match self.folder(path).and_then(disk::names) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(Vec::new()),
            names => Ok(names.map_err(|errno| Error::from(errno).at(path))?),
        }
    }

    fn read(&self, path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
        let Some(stat) = self.stat_of(path)?.filter(|stat| disk::file_type(stat).is_file()) else { return Ok(None) };
        anyhow::ensure!(stat.st_size as u64 <= MAX_FILE_BYTES, "{} is larger than 1 GiB", path.display());
        let mut bytes = Vec::with_capacity(stat.st_size as usize);
        self.open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }
}

impl Target for Folder {
    fn look(&self, _: &impl Objects, path: &Path) -> Result<Found> {
        match self.stat_or_errno(path) {
            Ok(Some(stat)) => {
                if self.is_real {
                    self.seen.lock().entry(path.to_owned()).or_insert(mark_of(&stat));
                }
                Ok(Found::Something(stat.st_mode))
            }
            Ok(None) => Ok(Found::Nothing),
            Err(Errno::NOTDIR | Errno::LOOP) => Ok(Found::Blocked),
            Err(errno) => Err(Error::from(errno).at(path)),
        }
    }

    fn names(&self, _: &impl Objects, path: &Path) -> Result<Vec<OsText>> {
        self.folder(path).and_then(disk::names).map_err(|errno| Error::from(errno).at(path))
    }

    fn has_bytes_of(&self, objects: &impl Objects, path: &Path, node: &Node) -> Result<bool> {
        if node.entries().is_some() {
            return Ok(true);
        }
        self.at(path, |parent, name| match &node.kind {
            Kind::File { content, .. } => content.matches(objects, &disk::open_file(parent, name)?),
            Kind::Symlink(target) => Ok(rustix::fs::readlinkat(parent, name, Vec::new())?.as_bytes() == target.bytes()),
            _ => Ok(true),
        })
    }

    fn read(&self, _: &impl Objects, path: &Path, most: u64) -> Result<Option<Vec<u8>>> {
        self.at(path, |parent, name| {
            let (mut file, mut bytes) = (disk::open_file(parent, name)?, Vec::new());
            Ok((file.metadata()?.len() <= most).then(|| file.read_to_end(&mut bytes)).transpose()?.map(|_| bytes))
        })
    }

    fn permissions(&self) -> u32 {
        if self.is_real { 0o777 } else { 0o7777 }
    }
}
