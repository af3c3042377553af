//! Makes commits of stored files in the user's repository, whose work tree, index and `HEAD` stay as they are.
//!
//! Git runs with the user's settings here, so that their filters, line endings and name hold as for `git commit`.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use coppice_runtime::Error;
use coppice_trace::{Kind, Meta, Node, OsText, disk};

use super::command::{records, split_at};
use super::folders::{common_folder, git_folder_of};
use super::index::Hash;
use super::scratch::{Scratch, TempFolder};
use super::staging::{self, Version};
use super::{Direction, Files, Git, Stored};

/// The mode of a submodule's entry in a tree.
const SUBMODULE: &str = "160000";

/// How many of the user's commits that change a git branch's files are checked for having merged it, oldest first.
const MAX_COMMITS_SEARCHED: usize = 100;

pub struct NewCommit<'a> {
    pub files: Stored<'a>,
    /// The paths that it takes from `files`, or deletes.
    pub paths: BTreeSet<PathBuf>,
    /// The commit of each submodule that moves.
    pub submodules: Vec<(PathBuf, String)>,
    /// A commit of the user's whose changes `files` has. It is the second parent, unless the first has it.
    pub synced: Option<String>,
    /// Further parents, of whose changes `files` has later versions.
    pub earlier: Vec<String>,
    pub message: &'a str,
    /// A name and a time, in place of the user's and the present.
    pub author: Option<(&'a str, i64)>,
}

pub struct Exporter<'a> {
    git: Git,
    /// The top of the work tree, as the branch names it.
    top: PathBuf,
    /// From the top of the user's work tree to that folder.
    prefix: PathBuf,
    reference: String,
    /// Where the branch is now, if it is there and is to move forward.
    pub former: Option<String>,
    scratch: &'a Path,
}

impl<'a> Exporter<'a> {
    /// `git` is at the user's folder for `top`. It fails if that has no repository, or has the branch already, unless
    /// `may_move` allows for its commit and it isn't checked out.
    pub fn new(
        git: Git,
        top: &Path,
        name: &str,
        scratch: &'a Path,
        may_move: &dyn Fn(&str) -> Result<bool>,
    ) -> Result<Self> {
        let prefix = git.run(&["rev-parse", "--show-prefix"], &[])?;
        let prefix = OsText::from_bytes(prefix.strip_suffix(b"\n").unwrap_or(&prefix)).path().to_owned();
        let reference = format!("refs/heads/{name}");
        if name.starts_with('-')
            || name == "HEAD"
            || name.contains('\0')
            || git.ask(&["check-ref-format", &reference])?.is_none()
        {
            bail!(Error::invalid(format!("{name:?} can't be the name of a git branch")));
        }
        let listed =
            git.line(&["for-each-ref", "--format=%(refname) %(objectname) %(worktreepath)", &reference], &[])?;
        let found = listed.lines().find_map(|line| line.strip_prefix(&reference)?.strip_prefix(' '));
        let (former, worktree) = found.map(|rest| rest.split_once(' ').unwrap_or((rest, ""))).unzip();
        if let Some(former) = former
            && !may_move(former)?
        {
            bail!(Error::conflict(format!("the git branch {name} is there already")).hint("choose another name"));
        }
        if worktree.is_some_and(|path| !path.is_empty()) {
            let error = Error::conflict(format!("the git branch {name} is checked out, and so can't be moved"));
            bail!(error.hint("switch to another, or choose another name"));
        }
        let former = former.map(str::to_owned);
        Ok(Self { git, top: top.to_owned(), prefix, reference, former, scratch })
    }

    /// The commit at the user's `HEAD`.
    pub fn head(&self) -> Result<Option<String>> {
        self.git.ask_line(&["rev-parse", "-q", "--verify", "HEAD"])
    }

    /// Gives the user's repository the commits up to the branch's `HEAD`, and returns that. `hidden` may be in none of them.
    pub fn fetch_head(&self, files: Stored, hidden: &[OsText]) -> Result<Option<String>> {
        let Some((theirs, Some(head))) = head_in(files, &self.top, self.scratch)? else { return Ok(None) };
        let listed = self.git.line(&["for-each-ref", "--format=%(objectname)"], &[])?;
        let known = Vec::from_iter(listed.lines().map(str::to_owned).chain(self.head()?));
        let objects = git_path(&self.git, "objects")?;
        theirs.borrow_objects(&objects)?;
        let is_known = |name: &Path| name.strip_prefix("objects").is_ok_and(|name| objects.join(name).exists());
        theirs.lay_out_objects("objects", files, &|name| Ok(is_known(name)), None)?;
        let tips = [head.clone()];
        theirs.check_spares(
            &tips,
            &known,
            hidden.iter().filter_map(|path| path.path().strip_prefix(&self.top).ok()),
        )?;
        theirs.send([&tips, &known], &objects, &self.git, Direction::Apply)?;
        let large = git_path(&self.git, "lfs/objects")?;
        for (name, copy) in theirs.large_files(files, &|name| {
            Ok(name.strip_prefix("lfs/objects").is_ok_and(|name| large.join(name).exists()))
        })? {
            let path = large.join(name.strip_prefix("lfs/objects")?);
            std::fs::create_dir_all(path.parent().unwrap_or(&large))?;
            std::fs::copy(copy, path.with_extension("new"))
                .and_then(|_| std::fs::rename(path.with_extension("new"), &path))?;
        }
        Ok(Some(head))
    }

    pub fn resolve(&self, commit: &str) -> Result<String> {
        self.git.line(&["rev-parse", "--verify", "--end-of-options", &format!("{commit}^{{commit}}")], &[])
    }

    pub fn is_ancestor(&self, older: &str, newer: &str) -> Result<bool> {
        Ok(self.git.ask(&["merge-base", "--is-ancestor", older, newer])?.is_some())
    }

    /// The files that a commit changes from where it left the user's `HEAD`, and has otherwise than that.
    pub fn brought_by(&self, tip: &str) -> Result<Vec<PathBuf>> {
        let (head, tip) = (self.head()?, tip.to_owned());
        let base = head.as_ref().map(|head| self.git.ask_line(&["merge-base", head, &tip])).transpose()?.flatten();
        let differing = BTreeSet::from_iter(self.changed_between([head.as_ref(), Some(&tip)])?);
        let mut changed = self.changed_between([base.as_ref(), Some(&tip)])?;
        changed.retain(|path| differing.contains(path));
        Ok(changed)
    }

    /// The folder of each submodule that a commit has, with the commit that it names there.
    pub fn submodules(&self, commit: Option<&String>) -> Result<Vec<(PathBuf, String)>> {
        let Some(commit) = commit else { return Ok(Vec::new()) };
        let listed = self.git.run(&["ls-tree", "-r", "-d", "-z", commit], &[])?;
        let entries = records(&listed, 0).filter_map(|record| record.strip_prefix(b"160000 commit "));
        let read = |(id, path)| (self.top.join(OsText::from_bytes(path)), String::from_utf8_lossy(id).into_owned());
        Ok(entries.map(|entry| read(split_at(entry, b'\t'))).collect())
    }

    /// The files that differ between two commits.
    pub fn changed_between(&self, commits: [Option<&String>; 2]) -> Result<Vec<PathBuf>> {
        let changed = staging::differences(&self.git, commits)?
            .into_iter()
            .filter(|it| it.new.mode != SUBMODULE && it.old.mode != SUBMODULE);
        Ok(changed.map(|it| self.top.join(OsText::from_bytes(it.path))).collect())
    }

    /// Returns the new commit, or the parent if it would change nothing.
    pub fn commit(&self, parent: Option<String>, new: NewCommit) -> Result<Option<String>> {
        let temp = TempFolder::within(self.scratch)?;
        let work = temp.path().join("work");
        std::fs::create_dir(&work)?;
        let mut names = Vec::new();
        for path in &new.paths {
            let name = self.prefix.join(path.strip_prefix(&self.top)?);
            names.push((
                new.files.has_folder(path)? || !new.files.has(path)?,
                [name.as_os_str().as_encoded_bytes(), b"\0"].concat(),
            ));
        }
        let rules =
            new.paths.iter().flat_map(|path| path.ancestors().skip(1).take_while(|up| up.starts_with(&self.top)));
        let rules = BTreeSet::from_iter(rules.map(|folder| folder.join(".gitattributes")));
        for path in new.paths.union(&rules) {
            write_out(new.files, path, &work.join(&self.prefix).join(path.strip_prefix(&self.top)?))?;
        }
        let git = self
            .git
            .clone()
            .with("GIT_DIR", git_path(&self.git, ".")?)
            .with("GIT_INDEX_FILE", temp.path().join("index"));
        let git = git.with("GIT_WORK_TREE", &work).within(&work);
        let run = |words: &[&str], input: &[u8]| {
            git.line(&[&["-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false"], words].concat(), input)
        };
        run(&["read-tree", parent.as_deref().unwrap_or("--empty")], &[])?;
        let before = run(&["write-tree", "--missing-ok"], &[])?;
        let mut second = None;
        if let (Some(first), Some(synced)) = (&parent, &new.synced)
            && git.ask(&["rev-parse", "-q", "--verify", &format!("{}^{{commit}}", synced)])?.is_some()
            && let Some(base) = git.ask_line(&["merge-base", first, synced])?
            && base != *synced
        {
            let mut changed = staging::differences(&git, [Some(&base), Some(synced)])?;
            changed.retain(|it| {
                it.new.mode == SUBMODULE || !new.paths.contains(&self.top.join(OsText::from_bytes(&*it.path)))
            });
            run(
                &["update-index", "-z", "--index-info"],
                &Vec::from_iter(changed.iter().flat_map(|it| it.new.at(&it.path))),
            )?;
            second = Some(synced);
        }
        let listed = |is_deleted: bool| {
            Vec::from_iter(names.iter().filter(|name| name.0 == is_deleted).flat_map(|name| name.1.clone()))
        };
        run(&["update-index", "--force-remove", "-z", "--stdin"], &listed(true))?;
        run(&["update-index", "--add", "--replace", "-z", "--stdin"], &listed(false))?;
        for (path, id) in new.submodules {
            let name = self.prefix.join(path.strip_prefix(&self.top)?);
            let version = Version { mode: SUBMODULE.to_owned(), id };
            run(&["update-index", "-z", "--index-info"], &version.at(name.as_os_str().as_encoded_bytes()))?;
        }
        let tree = run(&["write-tree", "--missing-ok"], &[])?;
        if tree == before && new.author.is_none() && second.is_none() && new.earlier.is_empty() {
            return Ok(parent);
        }
        let mut git = self.git.clone();
        for role in ["AUTHOR", "COMMITTER"] {
            let is_nameless = || self.git.run(&["var", &format!("GIT_{role}_IDENT")], &[]).is_err();
            if let Some(name) = new.author.map(|(name, _)| name).or_else(|| is_nameless().then_some("coppice")) {
                git = git.with(&format!("GIT_{role}_NAME"), name).with(&format!("GIT_{role}_EMAIL"), "");
            }
            git = new
                .author
                .iter()
                .fold(git, |git, (_, time)| git.with(&format!("GIT_{role}_DATE"), format!("@{time} +0000")));
        }
        let parents = parent.iter().chain(second).chain(&new.earlier).flat_map(|parent| ["-p", parent]);
        git.line(&Vec::from_iter(["commit-tree", &tree].into_iter().chain(parents)), new.message.as_bytes()).map(Some)
    }

    /// Makes or moves the branch, and returns how many commits it has that the user's `HEAD` lacks.
    pub fn finish(&self, tip: &str) -> Result<u64> {
        self.git.run(
            &[
                "update-ref",
                "-m",
                "coppice: new branch",
                &self.reference,
                tip,
                self.former.as_deref().unwrap_or_default(),
            ],
            &[],
        )?;
        let range = self.head()?.map_or(tip.to_owned(), |head| format!("{head}..{tip}"));
        Ok(self.git.line(&["rev-list", "--count", &range, "--"], &[])?.parse()?)
    }
}

/// Whether a commit's changes have entered the history of a real folder's `HEAD`, by a merge, a rebase or a squash. They
/// have if merging it would add nothing to `HEAD`, or to an earlier commit there. One that git no longer has never did.
pub fn head_has(folder: &Path, commit: &str, scratch: &Path) -> Result<bool> {
    let (git, temp) = (Git::of_user(folder, []), TempFolder::within(scratch)?);
    let search = || {
        let objects = git_path(&git, "objects")?;
        std::fs::create_dir(temp.path().join("info"))?;
        std::fs::write(temp.path().join("info/alternates"), objects.as_os_str().as_encoded_bytes())?;
        let merging = git.clone().with("GIT_OBJECT_DIRECTORY", temp.path());
        let is_in = |other: &str| -> Result<bool> {
            let merged = merging.ask(&["merge-tree", "--write-tree", other, commit])?;
            Ok(merged == Some(git.run(&["rev-parse", &format!("{other}^{{tree}}")], &[])?))
        };
        if is_in("HEAD")? {
            return Ok(true);
        }
        let changed = git.run(
            &["diff", "--name-only", "--no-renames", "--relative", "-z", &format!("HEAD...{commit}"), "--"],
            &[],
        )?;
        let paths = records(&changed, 0).filter(|path| !path.contains(&b'\n')).flat_map(|path| [path, b"\n"]);
        let asked = [format!("{commit}..HEAD\n--\n").as_bytes(), &Vec::from_iter(paths).concat()].concat();
        for other in git.line(&["rev-list", "--reverse", "--stdin"], &asked)?.lines().take(MAX_COMMITS_SEARCHED) {
            if is_in(other)? {
                return Ok(true);
            }
        }
        anyhow::Ok(false)
    };
    Ok(search()
        .inspect_err(|error| tracing::debug!("cannot tell whether {commit} was merged: {error:#}"))
        .unwrap_or(false))
}

fn git_path(git: &Git, name: &str) -> Result<PathBuf> {
    let path = git.run(&["rev-parse", "--path-format=absolute", "--git-path", name], &[])?;
    Ok(OsText::from_bytes(path.strip_suffix(b"\n").unwrap_or(&path)).path().to_owned())
}

/// The repository of the work tree at `top`, and the commit that this is at.
pub fn head_in(files: Stored, top: &Path, scratch: &Path) -> Result<Option<(Scratch, Option<String>)>> {
    let Some(git_folder) = git_folder_of(&files, top)? else { return Ok(None) };
    let common = common_folder(&files, &git_folder)?;
    let hash = Hash::of(&files, &common)?;
    let copy = Scratch::of(scratch, &files, &common, hash)?;
    let head = copy.heads.get(git_folder.strip_prefix(&common)?).and_then(|head| head.commit(&copy.refs)).cloned();
    Ok(Some((copy, head)))
}

/// Copies a stored file or link to the disk. No folder on the way can be a link, since each is a folder in `files`.
fn write_out(files: Stored, path: &Path, copy: &Path) -> Result<()> {
    let node = files.node(path)?.filter(|node| matches!(node.kind, Kind::File { .. } | Kind::Symlink(_)));
    let (Some(node), Some(folder), Some(name)) = (node, copy.parent(), copy.file_name()) else { return Ok(()) };
    std::fs::create_dir_all(folder)?;
    let coppice_trace::Owner { uid, gid } = coppice_trace::Owner::current();
    let node = Node { meta: Meta { mode: node.meta.mode & 0o100 | 0o600, uid, gid, ..Meta::default() }, ..node };
    Ok(disk::create(files.store, std::fs::File::open(folder)?.as_fd(), name, &node)?)
}
