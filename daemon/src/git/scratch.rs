//! A repository of coppice's own making, with a copy of another's refs and objects.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use coppice_trace::{LogFailure, OsText};

use super::command::{records, split_at};
use super::folders::worktrees_of;
use super::index::{self, Hash};
use super::{Files, Git};

/// The files and folders that hold refs, in either of git's formats.
const REF_STORES: [&str; 4] = ["HEAD", "packed-refs", "refs", "reftable"];
/// What `HEAD` holds where the refs are in a reftable.
const HEAD_IN_REFTABLE: &[u8] = b"refs/heads/.invalid";
const MAX_REF_DEPTH: usize = 64;

/// A folder in the store that is deleted with this value, or else by the next daemon.
pub struct TempFolder(PathBuf);

impl TempFolder {
    pub fn within(parent: &Path) -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let path = parent.join(format!("git-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir_all(&path).with_context(|| format!("making {}", path.display()))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for TempFolder {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).or_warn("remove a scratch repository");
    }
}

/// A change of a file in a git folder.
#[derive(Clone)]
pub struct Write {
    pub path: PathBuf,
    /// What it must still hold when it is written.
    pub old: Option<Vec<u8>>,
    pub new: Option<Vec<u8>>,
}

/// Ids by the names of their refs. Symbolic refs are left out.
pub type Refs = BTreeMap<OsText, String>;

#[derive(Clone, PartialEq)]
pub enum Head {
    On(OsText),
    Detached(String),
}

impl Head {
    /// `None` on a branch that has no commit yet.
    pub fn commit<'a>(&'a self, refs: &'a Refs) -> Option<&'a String> {
        match self {
            Self::On(name) => refs.get(name),
            Self::Detached(id) => Some(id),
        }
    }
}

/// Work trees are named by their folder in the repository: empty for the main one, or `worktrees/NAME`.
pub struct Scratch {
    temp: TempFolder,
    /// The git folder that it is a copy of.
    pub(super) original: PathBuf,
    pub hash: Hash,
    /// Each file that was copied, as it was.
    copied: BTreeMap<PathBuf, Vec<u8>>,
    pub refs: Refs,
    pub heads: BTreeMap<PathBuf, Head>,
}

pub fn is_id(text: &[u8], hash: Hash) -> bool {
    text.len() == 2 * hash.bytes() && text.iter().all(u8::is_ascii_hexdigit)
}

impl Scratch {
    /// With no refs and no objects.
    pub fn empty(parent: &Path, original: &Path, hash: Hash, has_reftable: bool) -> Result<Self> {
        let (temp, original) = (TempFolder::within(parent)?, original.to_owned());
        let scratch = Self { temp, original, hash, copied: BTreeMap::new(), refs: Refs::new(), heads: BTreeMap::new() };
        for folder in ["objects/pack", "objects/info", "refs", "work"] {
            fs::create_dir_all(scratch.path().join(folder))?;
        }
        let mut settings =
            "[core]\nrepositoryformatversion = 1\nlogAllRefUpdates = true\nsplitIndex = false\n".to_owned();
        settings += "fsync = none\n[extensions]\n";
        settings += if hash == Hash::Sha256 { "objectFormat = sha256\n" } else { "" };
        settings += if has_reftable { "refStorage = reftable\n" } else { "" };
        fs::write(scratch.path().join("config"), settings)?;
        fs::write(scratch.path().join("HEAD"), [b"ref: ", HEAD_IN_REFTABLE].concat())?;
        Ok(scratch)
    }

    /// With the refs of the repository at `original`, and the `HEAD` of each of its work trees.
    pub fn of(parent: &Path, files: &dyn Files, original: &Path, hash: Hash) -> Result<Self> {
        let mut scratch = Self::empty(parent, original, hash, files.has(&original.join("reftable/tables.list"))?)?;
        for name in REF_STORES.iter().chain(&["shallow"]) {
            scratch.copy(files, name.as_ref())?;
        }
        for worktree in worktrees_of(files, original)? {
            if files.has(&original.join(&worktree).join("HEAD"))? {
                if worktree != Path::new("") {
                    scratch.add_worktree(files, &worktree)?;
                }
                scratch.heads.insert(worktree.clone(), scratch.read_head(&worktree)?);
            }
        }
        let listed = scratch.git("").run(&["for-each-ref", "--format=%(objectname) %(refname) %(symref)"], &[])?;
        for line in records(&listed, b'\n').filter_map(|line| line.strip_suffix(b" ")) {
            let (id, name) = split_at(line, b' ');
            scratch.refs.insert(OsText::from_bytes(name), String::from_utf8_lossy(id).into_owned());
        }
        Ok(scratch)
    }

    pub fn path(&self) -> &Path {
        self.temp.path()
    }

    pub fn git(&self, worktree: impl AsRef<Path>) -> Git {
        let (git, work) = (Git::plain(), self.path().join("work"));
        git.with("GIT_DIR", self.path().join(worktree)).with("GIT_WORK_TREE", &work).within(&work)
    }

    pub fn put(&self, name: &Path, bytes: &[u8]) -> Result<()> {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(&path, bytes).with_context(|| format!("writing {}", path.display()))
    }

    /// Copies a file or a folder of the original. Links and locks are left out.
    pub fn copy(&mut self, files: &dyn Files, name: &Path) -> Result<()> {
        let path = self.original.join(name);
        ensure!(name.iter().count() <= MAX_REF_DEPTH, "{} lies more than {MAX_REF_DEPTH} folders deep", path.display());
        if name.extension().is_some_and(|ending| ending == "lock") {
            return Ok(());
        }
        match files.read(&path)? {
            Some(bytes) => self.put(name, &bytes).map(|()| drop(self.copied.insert(name.to_owned(), bytes))),
            None => files.names(&path)?.iter().try_for_each(|inner| self.copy(files, &name.join(inner))),
        }
    }

    fn add_worktree(&mut self, files: &dyn Files, worktree: &Path) -> Result<()> {
        ["HEAD", "reftable"].iter().try_for_each(|name| self.copy(files, &worktree.join(name)))?;
        self.copied.insert(worktree.join("commondir"), b"../..\n".to_vec());
        self.put(&worktree.join("commondir"), b"../..\n")
    }

    /// Gives it a work tree that only `other` has.
    pub fn adopt_worktree(&self, other: &Self, worktree: &Path) -> Result<()> {
        let mut own = other.copied.iter().filter(|(name, _)| name.starts_with(worktree));
        own.try_for_each(|(name, bytes)| self.put(name, bytes))
    }

    pub fn copy_index(&mut self, files: &dyn Files, worktree: &Path) -> Result<()> {
        let folder = self.original.join(worktree);
        let Some((_, meta)) = files.stat(&folder.join("index"))? else { return Ok(()) };
        for name in files.names(&folder)?.iter().filter(|name| index::is_index(name)) {
            let Some(original) = files.read(&folder.join(name))? else { continue };
            let mut bytes = original.clone();
            index::smudge_racy_entries(&mut bytes, self.hash, meta.mtime.0);
            self.put(&worktree.join(name), &bytes)?;
            self.copied.insert(worktree.join(name), original);
        }
        Ok(())
    }

    /// Takes back what was done to a work tree's index.
    pub fn drop_index(&mut self, worktree: &Path) {
        self.copied.remove(&worktree.join("index"));
        fs::remove_file(self.path().join(worktree).join("index")).or_debug("remove a copy of an index");
    }

    fn read_head(&self, worktree: &Path) -> Result<Head> {
        let name = worktree.join("HEAD");
        let text = self.copied.get(&name).map_or(&[][..], |text| text.trim_ascii());
        let git = self.git(worktree);
        Ok(match text.strip_prefix(b"ref:").map(<[u8]>::trim_ascii) {
            Some(HEAD_IN_REFTABLE) => match git.ask(&["symbolic-ref", "-q", "HEAD"])? {
                Some(branch) => Head::On(OsText::from_bytes(branch.trim_ascii())),
                None => Head::Detached(git.line(&["rev-parse", "HEAD"], &[])?),
            },
            Some(branch) if branch.starts_with(b"refs/") => Head::On(OsText::from_bytes(branch)),
            _ if is_id(text, self.hash) => Head::Detached(String::from_utf8_lossy(text).into_owned()),
            _ => anyhow::bail!("{} names no branch and no commit", self.original.join(name).display()),
        })
    }

    /// The ids that its refs and work trees are at.
    pub fn tips(&self) -> HashSet<&String> {
        self.refs.values().chain(self.heads.values().filter_map(|head| head.commit(&self.refs))).collect()
    }

    /// What it takes for the original, in `files`, to have the refs, logs and indexes that this has now.
    pub fn writes(&self, files: &dyn Files) -> Result<Vec<Write>> {
        let (mut writes, mut unseen) = (Vec::new(), self.copied.clone());
        let is_its_own = |entry: &walkdir::DirEntry| {
            entry.depth() == 1
                && ["config", "objects", "borrowed", "work"].iter().any(|name| entry.file_name() == *name)
        };
        for entry in walkdir::WalkDir::new(self.path()).into_iter().filter_entry(|entry| !is_its_own(entry)) {
            let entry = entry?;
            let name = entry.path().strip_prefix(self.path())?;
            let (path, mut old) = (self.original.join(name), unseen.remove(name));
            if !entry.file_type().is_file() || entry.file_name().as_encoded_bytes().starts_with(b"sharedindex.") {
                continue;
            }
            let mut new = fs::read(entry.path())?;
            let folder = name.iter().nth(if name.starts_with("worktrees") { 2 } else { 0 });
            if folder.is_some_and(|folder| folder == "logs") {
                old = files.read(&path)?;
                new.splice(..0, old.iter().flatten().copied());
            }
            if old.as_ref() != Some(&new) {
                writes.push(Write { path, old, new: Some(new) });
            }
        }
        writes.extend(unseen.into_iter().map(|(name, old)| Write {
            path: self.original.join(name),
            old: Some(old),
            new: None,
        }));
        Ok(writes)
    }
}
