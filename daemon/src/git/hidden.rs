//! Keeps hidden paths from git in a branch: it passes over them, and its objects lack every version of them.
//!
//! The repository becomes a partial clone, which is git's own way to lack objects and stay sound.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_sandbox::Stack;
use coppice_trace::merge::{Edit, Tree};
use coppice_trace::{Meta, Node, OsText, disk};

use super::command::{records, split_at};
use super::folders::{common_folder, git_folder_of, is_repository, named_from, worktrees_of};
use super::index::Hash;
use super::prepare::appended;
use super::scratch::{Scratch, Write};
use super::{Files, Stored, settings};

/// The remote that promises the missing objects. It has no address, and git prints its name when it needs one of them.
const REMOTE: &str = "hidden-by-coppice";
const REMOTE_SETTINGS: [(&str, &str); 3] =
    [("promisor", "true"), ("partialclonefilter", "blob:none"), ("skipfetchall", "true")];
/// With these, git leaves a path alone that the patterns leave out, and prints no statistics that it would need its bytes for.
const SPARSE_SETTINGS: [(&str, &str); 4] = [
    ("core.sparsecheckout", "true"),
    ("core.sparsecheckoutcone", "false"),
    ("merge.stat", "false"),
    ("sparse.expectfilesoutsideofpatterns", "true"),
];
const SPARSE_START: &[u8] = b"# All but what coppice hides.\n/*\n";
/// No pointer of Git LFS is this long.
const MAX_POINTER_BYTES: u64 = 1024;

/// Whether a setting is of the remote that stands for the hidden objects.
pub fn is_about_hiding(key: &OsText) -> bool {
    REMOTE_SETTINGS.iter().any(|(name, _)| key.bytes() == format!("remote.{REMOTE}.{name}").as_bytes())
}

/// Whether a setting is one of those that have git pass over hidden paths.
pub fn is_about_passing_over(key: &OsText) -> bool {
    SPARSE_SETTINGS.iter().any(|(name, _)| key.bytes() == name.as_bytes())
}

/// Changes a tree's repositories so that a branch of one policy finds nothing hidden in them.
pub struct Hider<'a> {
    pub policy: &'a Policy,
    /// Layers that have many of the files on disk, which spares copying those.
    pub layers: Option<&'a Stack>,
    pub scratch: &'a Path,
}

/// A work tree's git folder, and its hidden paths from its top. Without any, the whole work tree is hidden.
type Hidden<'a> = (PathBuf, Vec<&'a OsStr>);

struct Indexed {
    id: String,
    path: PathBuf,
    /// Whether it is of the project's own work tree.
    is_own: bool,
}

/// One of a repository's objects.
struct Object<'a> {
    id: &'a str,
    kind: &'a str,
    bytes: u64,
}

impl<'a> Hider<'a> {
    /// The files as the policy's branch is to have them.
    pub fn hide<'s>(&self, files: Stored<'s>) -> Result<Stored<'s>> {
        self.each(files, |files, hidden| self.drop_history(self.pass_over(files, hidden)?, hidden))
    }

    /// For files that only come to the policy's branch by a merge, which leaves its own index in place.
    pub fn hide_history<'s>(&self, files: Stored<'s>) -> Result<Stored<'s>> {
        self.each(files, |files, hidden| self.drop_history(files, hidden))
    }

    fn each<'s>(
        &self,
        mut files: Stored<'s>,
        change: impl Fn(Stored<'s>, &Hidden) -> Result<Stored<'s>>,
    ) -> Result<Stored<'s>> {
        for hidden in self.by_work_tree(files)? {
            let folder = hidden.0.display();
            let changed = change(files, &hidden).with_context(|| format!("cannot keep hidden paths out of {folder}"));
            files = changed.map_err(|error| Error::from(error).or_hint(&format!("hide {folder} too")))?;
        }
        Ok(files)
    }

    fn by_work_tree(&self, files: Stored) -> Result<BTreeMap<PathBuf, Vec<&'a OsStr>>> {
        let (policy, mut found) = (self.policy, BTreeMap::<_, Vec<_>>::new());
        for hidden in policy.hidden.iter().map(OsText::path).filter(|path| !path.iter().any(|name| name == ".git")) {
            for top in hidden.ancestors().skip(1).take_while(|top| top.starts_with(&policy.project)) {
                if let Some(git_folder) = git_folder_of(&files, top)? {
                    found.entry(git_folder).or_default().push(hidden.strip_prefix(top)?.as_os_str());
                    break;
                }
            }
        }
        // A submodule's repository lies apart from its files.
        let mut due = Vec::from_iter(found.keys().map(|git_folder| git_folder.join("modules")));
        while let Some(folder) = due.pop() {
            if !is_repository(&files, &folder)? {
                due.extend(files.names(&folder)?.iter().map(|name| folder.join(name)));
                continue;
            }
            due.push(folder.join("modules"));
            let settings = settings::read(&files.read(&folder.join("config"))?.unwrap_or_default())?;
            let mut tops = settings.get(&"core.worktree".into()).into_iter().flatten();
            if tops.any(|top| policy.hides(&named_from(&folder, top.bytes()))) {
                found.insert(folder, Vec::new());
            }
        }
        found.retain(|git_folder, _| !policy.hides(git_folder));
        Ok(found)
    }

    /// A copy of a work tree's index, with no refs and no objects, and the folder that has those.
    fn index_of(&self, files: Stored, git_folder: &Path) -> Result<(Scratch, PathBuf)> {
        let common = common_folder(&files, git_folder)?;
        let hash = Hash::of(&files, &common)?;
        let mut copy = Scratch::empty(self.scratch, git_folder, hash, false)?;
        copy.copy_index(&files, "".as_ref())?;
        Ok((copy, common))
    }

    /// Has git pass over each hidden path, which looks empty and would be committed so.
    fn pass_over<'s>(&self, files: Stored<'s>, (git_folder, paths): &Hidden) -> Result<Stored<'s>> {
        if paths.is_empty() || self.policy.protects(git_folder) {
            return Ok(files);
        }
        let ((copy, common), mut writes) = (self.index_of(files, git_folder)?, Vec::new());
        let listed = copy.git("").run(&[&["ls-files", "-zt", "--"].map(OsStr::new)[..], paths].concat(), &[])?;
        let unmarked = listed.split_inclusive(|byte| *byte == 0).filter_map(|record| record.strip_prefix(b"H "));
        let unmarked = Vec::from_iter(unmarked).concat();
        if !unmarked.is_empty() {
            copy.git("").run(&["update-index", "--skip-worktree", "-z", "--stdin"], &unmarked)?;
            writes.extend(copy.writes(&files)?.into_iter().filter(|write| write.path.ends_with("index")));
        }
        let exclude = common.join("info/exclude");
        let known = files.read(&exclude)?.unwrap_or_default();
        let is_new = |line: &Vec<u8>| !known.split_inclusive(|byte| *byte == b'\n').any(|known| known == line);
        let lines = Vec::from_iter(paths.iter().map(|path| pattern_for(path)).filter(is_new)).concat();
        if !lines.is_empty() {
            writes.push(appended(&files, exclude, &lines)?);
        }
        if !unmarked.is_empty() {
            writes.extend(as_sparse_checkout(files, git_folder, paths)?);
        }
        files.with_writes(writes)
    }

    /// The entries of the index of each of a repository's work trees. `own` is the folder of the project's in `common`.
    fn indexed(&self, files: Stored, common: &Path, own: &Path) -> Result<Vec<Indexed>> {
        let mut all = Vec::new();
        for worktree in worktrees_of(&files, common)? {
            let (copy, _) = self.index_of(files, &common.join(&worktree))?;
            for record in records(&copy.git("").run(&["ls-files", "-z", "--stage"], &[])?, 0) {
                let (about, path) = split_at(record, b'\t');
                let id = String::from_utf8_lossy(split_at(split_at(about, b' ').1, b' ').0).into_owned();
                all.push(Indexed { id, path: OsStr::from_bytes(path).into(), is_own: worktree == own });
            }
        }
        Ok(all)
    }

    /// Packs the repository anew without the blobs that are hidden, if it has any.
    fn drop_history<'s>(&self, files: Stored<'s>, (git_folder, paths): &Hidden) -> Result<Stored<'s>> {
        let (mut copy, common) = self.index_of(files, git_folder)?;
        let folder = common.join("objects");
        if files.read(&folder.join("info/alternates"))?.is_some_and(|lenders| !lenders.trim_ascii().is_empty()) {
            let error = Error::conflict("it borrows objects from another repository, which may have them too");
            bail!(error.hint("give it its own: git repack -a -d && rm .git/objects/info/alternates"));
        }
        // A linked work tree has its own index, but no objects.
        let own = git_folder.strip_prefix(&common).unwrap_or("".as_ref());
        let indexed = self.indexed(files, &common, own)?;
        copy.original.clone_from(&common);
        copy.lay_out_objects("objects", files, &|_| Ok(false), self.layers)?;
        let listed = copy.git("").line(&["cat-file", "--batch-all-objects", "--batch-check", "--buffer"], &[])?;
        let objects = Vec::from_iter(listed.lines().filter_map(Object::parse));
        let shown = shown_blobs(&copy, &objects, &indexed, paths)?;
        let (hidden, kept): (Vec<_>, _) =
            objects.iter().partition(|object| object.kind == "blob" && object.bytes > 0 && !shown.contains(object.id));
        if hidden.is_empty() {
            return Ok(files);
        }
        // Git lets a blob be missing if a tree in a promisor pack names it, and no tree may have had one that was only staged.
        let entries = String::from_iter(hidden.iter().map(|blob| format!("100644 blob {0}\t{0}\n", blob.id)));
        let promise = copy.git("").run(&["mktree"], entries.as_bytes())?;
        let words = ["pack-objects", "-q", "--window=0", "--delta-base-offset", "pack"];
        let pack = format!("pack-{}", copy.git("").line(&words, &[lines_of(&kept, ""), promise].concat())?);
        copy.put(&Path::new("work").join(&pack).with_extension("promisor"), &[])?;

        // All else in the folder is objects, or a cache of them.
        let meta = files.node(&folder)?.map(|node| node.meta).unwrap_or_default();
        let mut edits = vec![(folder.clone(), None)];
        edits.extend(["", "info", "pack"].map(|name| (folder.join(name), Some(Node::empty_folder(meta.clone())))));
        let mut writer = files.store.writer();
        for name in ["pack", "idx", "promisor"].map(|ending| format!("{pack}.{ending}")) {
            let file = copy.path().join("work").join(&name);
            let stat = rustix::fs::stat(&file)?;
            let node =
                disk::read_leaf(&mut writer, rustix::fs::CWD.as_fd(), file.as_os_str(), &stat, files.tree, None)?;
            let meta = Meta { mode: meta.mode & 0o444, xattrs: Default::default(), ..meta.clone() };
            edits.push((folder.join("pack").join(name), node.map(|node| Node { meta, ..node })));
        }
        edits.extend(large_files_of(&copy, &hidden)?.into_iter().map(|name| (common.join(name), None)));
        let edits = edits.into_iter().map(|(path, new)| Edit { path, old_mode: None, new });
        let tree = Tree(files.tree).edited(&mut writer, edits)?;
        writer.commit_lazily(|_| Ok(()))?;

        let (files, config) = (Stored { tree, ..files }, common.join("config"));
        let is_partial = settings::read(&files.read(&config)?.unwrap_or_default())?.keys().any(is_about_hiding);
        let lines = REMOTE_SETTINGS.map(|(name, value)| format!("\t{name} = {value}\n")).concat();
        let lines = format!("[remote \"{REMOTE}\"]\n{lines}");
        files.with_writes((!is_partial).then(|| appended(&files, config, lines.as_bytes())).transpose()?)
    }
}

impl<'a> Object<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.split(' ');
        Some(Self { id: words.next()?, kind: words.next()?, bytes: words.next()?.parse().ok()? })
    }
}

fn lines_of(objects: &[&Object], ending: &str) -> Vec<u8> {
    objects.iter().flat_map(|object| [object.id, ending, "\n"]).collect::<String>().into_bytes()
}

/// The ids of all that some objects lead to, or of what those have at some paths.
fn reached(copy: &Scratch, roots: &[u8], paths: &[&OsStr]) -> Result<HashSet<String>> {
    let words =
        ["rev-list", "--objects", "--no-object-names", "--ignore-missing", "--missing=allow-any", "--stdin", "--"];
    let listed = copy.git("").line(&[&words.map(OsStr::new)[..], paths].concat(), roots)?;
    Ok(listed.lines().map(str::to_owned).collect())
}

/// The blobs that may stay: those that some tree or index names, and none at a hidden path. A blob that nothing names was
/// staged once, and may have been a hidden file. What the project's index has at another path too is no secret.
fn shown_blobs(copy: &Scratch, objects: &[Object], indexed: &[Indexed], paths: &[&OsStr]) -> Result<HashSet<String>> {
    let of_kind = |kind: &str| Vec::from_iter(objects.iter().filter(|object| object.kind == kind));
    let (commits, mut trees) = (of_kind("commit"), of_kind("tree"));
    let mut shown = reached(copy, &[lines_of(&commits, ""), lines_of(&of_kind("tag"), "")].concat(), &[])?;
    // Those that no commit has, as some tools keep of a work tree.
    trees.retain(|tree| !shown.contains(tree.id));
    shown.extend(reached(copy, &lines_of(&trees, ""), &[])?);
    shown.extend(indexed.iter().map(|entry| entry.id.clone()));

    let is_hidden = |entry: &&Indexed| paths.is_empty() || paths.iter().any(|hidden| entry.path.starts_with(hidden));
    let mut hidden = reached(copy, &[lines_of(&commits, "^{tree}"), lines_of(&trees, "")].concat(), paths)?;
    hidden.extend(indexed.iter().filter(is_hidden).map(|entry| entry.id.clone()));
    shown.retain(|id| !hidden.contains(id));
    shown.extend(indexed.iter().filter(|entry| entry.is_own && !is_hidden(entry)).map(|entry| entry.id.clone()));
    Ok(shown)
}

/// Leaves some paths out of a sparse checkout, so that a merge or a checkout which changes them doesn't try to write them.
/// A sparse checkout of the user's own stays as it is.
fn as_sparse_checkout(files: Stored, git_folder: &Path, paths: &[&OsStr]) -> Result<Vec<Write>> {
    let path = git_folder.join("info/sparse-checkout");
    let old = files.read(&path)?;
    if old.as_ref().is_some_and(|patterns| !patterns.starts_with(SPARSE_START)) {
        return Ok(Vec::new());
    }
    let patterns = paths.iter().flat_map(|path| [b'!'].into_iter().chain(pattern_for(path)));
    let new = Some(SPARSE_START.iter().copied().chain(patterns).collect());
    let mut writes = Vec::new();
    if old.is_none() {
        let lines = SPARSE_SETTINGS.map(|(key, value)| format!("[{} = {value}\n", key.replace('.', "]\n\t"))).concat();
        writes.push(appended(&files, common_folder(&files, git_folder)?.join("config"), lines.as_bytes())?);
    }
    writes.push(Write { path, old, new });
    Ok(writes)
}

/// Where Git LFS keeps the files that some blobs point to.
fn large_files_of(copy: &Scratch, blobs: &[&Object]) -> Result<BTreeSet<PathBuf>> {
    let small = Vec::from_iter(blobs.iter().copied().filter(|blob| blob.bytes < MAX_POINTER_BYTES));
    let texts = copy.git("").line(&["cat-file", "--batch", "--buffer"], &lines_of(&small, ""))?;
    let ids = texts.lines().filter_map(|line| line.strip_prefix("oid sha256:"));
    let ids = ids.filter(|id| super::scratch::is_id(id.as_bytes(), Hash::Sha256));
    Ok(ids.map(|id| ["lfs/objects", &id[..2], &id[2..4], id].iter().collect()).collect())
}

/// A line of an ignore file that names just this path.
fn pattern_for(path: &OsStr) -> Vec<u8> {
    let escaped = path.as_bytes().iter().flat_map(|byte| match byte {
        b'\n' => vec![b'?'],
        b'*' | b'?' | b'[' | b'\\' | b' ' => vec![b'\\', *byte],
        _ => vec![*byte],
    });
    [b'/'].into_iter().chain(escaped).chain([b'\n']).collect()
}
