//! Carries objects between repositories as a fetch would: only those that are needed, each checked against its id.
//!
//! Names here start at the git folder.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use coppice_runtime::Error;
use coppice_sandbox::Stack;

use super::scratch::Scratch;
use super::{Direction, Files, Git, Stored};

/// A pack of no objects is this header and its checksum.
const PACK_HEADER_BYTES: u64 = 12;

/// Whether the receiver has a file of this name already.
type IsKnown<'a> = &'a dyn Fn(&Path) -> Result<bool>;

/// Loose objects, packs and their indexes. The rest is caches, or names other folders.
fn holds_objects(name: &Path) -> bool {
    match name.parent().and_then(Path::file_name) {
        Some(folder) if folder == "pack" => {
            name.extension().is_some_and(|it| it == "pack" || it == "idx" || it == "promisor")
        }
        folder => folder.is_some_and(|folder| folder.len() == 2),
    }
}

/// Whether a folder of objects is a partial clone's, which lacks some that its trees name.
fn is_partial(objects: &Path) -> bool {
    let mut packs = fs::read_dir(objects.join("pack")).into_iter().flatten().flatten();
    packs.any(|entry| entry.path().extension().is_some_and(|ending| ending == "promisor"))
}

fn revisions(tips: &[String], known: &[String]) -> String {
    tips.iter().map(|id| format!("{id}\n")).chain(known.iter().map(|id| format!("^{id}\n"))).collect()
}

fn sha256_of(path: &Path) -> Result<String> {
    let (mut file, mut buffer) = (File::open(path)?, vec![0; 1 << 16]);
    let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
    while let count @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(hex::encode(digest.finish()))
}

impl Scratch {
    /// Lets git read the objects in another folder too.
    pub fn borrow_objects(&self, folder: &Path) -> Result<()> {
        self.put("objects/info/alternates".as_ref(), &[folder.as_os_str().as_encoded_bytes(), b"\n"].concat())
    }

    /// Gives a folder of it the objects that the original has in `files`, and returns that folder. A file that is in a
    /// layer already is only linked.
    pub fn lay_out_objects(
        &self,
        into: &str,
        files: Stored,
        is_known: IsKnown,
        layers: Option<&Stack>,
    ) -> Result<PathBuf> {
        let (objects, into) = (self.original.join("objects"), self.path().join(into));
        for folder in files.names(&objects)? {
            let (source, target) = (objects.join(&folder), into.join(&folder));
            let laid = layers.map(|layers| Stored { tree: layers.tree(), ..files }.listing(&source)).transpose()?;
            for (name, node) in files.listing(&source)? {
                let whole = Path::new("objects").join(&folder).join(&name);
                let Some(content) = node.content().filter(|_| holds_objects(&whole)) else { continue };
                if is_known(&whole)? {
                    continue;
                }
                fs::create_dir_all(&target)?;
                let is_laid = laid.as_ref().and_then(|laid| laid.get(&name)?.content()) == Some(content);
                match layers.filter(|_| is_laid).and_then(|layers| layers.file(&source.join(&name))) {
                    Some(file) => std::os::unix::fs::symlink(file, target.join(&name))?,
                    None => content.fill(files.store, &File::create(target.join(&name))?)?,
                }
            }
        }
        fs::create_dir_all(into.join("pack"))?;
        Ok(into)
    }

    /// Gives the receiver all that leads to `tips` and not to `known`. `objects` is the folder of those that it has.
    pub fn send(
        &self,
        [tips, known]: [&[String]; 2],
        objects: &Path,
        receiver: &Git,
        direction: Direction,
    ) -> Result<()> {
        let (missing, check): (_, &[_]) = match direction {
            // A branch goes on lacking what is hidden from it.
            Direction::Merge | Direction::Sync if is_partial(&self.path().join("objects")) => {
                ("--missing=allow-any", &["--fsck-objects", "--promisor"])
            }
            _ if is_partial(objects) => ("--missing=allow-any", &["--fsck-objects"]),
            // Old histories have padded modes.
            _ => ("--missing=error", &["--strict=zeroPaddedFilemode=ignore"]),
        };
        let (words, pack) = (["pack-objects", "--revs", "--stdout", "-q", missing], self.path().join("work/pack"));
        self.git("").run_into(&words, revisions(tips, known).as_bytes(), File::create(&pack)?.into())?;
        if pack.metadata()?.len() > PACK_HEADER_BYTES + self.hash.bytes() as u64 {
            receiver.run_from(&[&["index-pack", "--stdin"], check].concat(), File::open(pack)?)?;
        }
        Ok(())
    }

    /// Fails if a new commit changes a hidden path. A branch sees that as empty, so the commit has lost its bytes.
    pub fn check_spares<'a>(
        &self,
        tips: &[String],
        known: &[String],
        hidden: impl Iterator<Item = &'a Path>,
    ) -> Result<()> {
        let words =
            ["rev-list", "--abbrev-commit", "--full-history", "--no-merges", "-1", "--stdin", "--"].map(OsStr::new);
        for path in hidden {
            let found =
                self.git("").line(&[&words[..], &[path.as_os_str()]].concat(), revisions(tips, known).as_bytes())?;
            if !found.is_empty() {
                bail!(Error::conflict(format!(
                    "its commit {found} changes {}, which is hidden from it",
                    path.display()
                )));
            }
        }
        Ok(())
    }

    /// Copies the files that Git LFS has for the original in `files`, and gives each name with its copy.
    pub fn large_files(&self, files: Stored, is_known: IsKnown) -> Result<Vec<(PathBuf, PathBuf)>> {
        let mut names = vec![PathBuf::from("lfs/objects")];
        // Each is at `AB/CD/ABCD…`, by its SHA-256.
        for _ in 0..3 {
            for folder in std::mem::take(&mut names) {
                names.extend(files.names(&self.original.join(&folder))?.iter().map(|name| folder.join(name)));
            }
        }
        let mut copies = Vec::new();
        for name in names {
            let copy = self.path().join(format!("work/large-{}", copies.len()));
            if !is_known(&name)?
                && let Some(content) = files.node(&self.original.join(&name))?.and_then(|it| it.content())
            {
                content.fill(files.store, &File::create(&copy)?)?;
                ensure!(name.ends_with(sha256_of(&copy)?), "the bytes of {} don't match its name", name.display());
                copies.push((name, copy));
            }
        }
        Ok(copies)
    }

    /// The objects that git has written here, each name with its file. A pack comes before its index.
    pub fn new_objects(&self) -> Result<Vec<(PathBuf, PathBuf)>> {
        let mut found = Vec::new();
        for entry in walkdir::WalkDir::new(self.path().join("objects")).min_depth(2) {
            let path = entry?.into_path();
            found.extend(
                Some((path.strip_prefix(self.path())?.to_owned(), path)).filter(|(name, _)| holds_objects(name)),
            );
        }
        found.sort_by_key(|(name, _)| name.extension().is_some_and(|ending| ending == "idx"));
        Ok(found)
    }
}
