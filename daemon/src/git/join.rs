//! Joins the git folders of a three-way merge. `apply`, `merge`, `sync` and `checkout` all do it here.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_policy::Policy;
use coppice_runtime::Error;
use coppice_sandbox::Stack;
use coppice_trace::diff::Change;
use coppice_trace::{Id, Kind, Node, OsText};

use super::folders::{git_folder_named_in, is_repository};
use super::scratch::{Scratch, Write};
use super::settings::{self, Filter, Settings};
use super::{Class, Classifier, Files, Stored};

/// What a repository that is new to our side keeps, beside its harmless settings. None of it runs or leads elsewhere.
const DATA: [&str; 11] = [
    "HEAD",
    "index",
    "info/exclude",
    "info/sparse-checkout",
    "lfs/objects",
    "logs",
    "objects",
    "packed-refs",
    "refs",
    "reftable",
    "shallow",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    /// From a branch to the user's folder.
    Apply,
    /// From a branch to another, or to a folder that mirrors it.
    Merge,
    /// From the user's folder to a branch.
    Sync,
}

/// The name of their side in a sync.
pub const SYNC_SOURCE: &str = "your folder";

/// What an apply knows of the user's side, to keep it from harm.
#[derive(Clone, Copy)]
pub struct UsersSide<'a> {
    /// The paths that the branch couldn't see.
    pub hidden: &'a [OsText],
    /// Gives each tree that was taken from a real folder, and so has commits of the user's.
    pub trees: &'a dyn Fn() -> Result<Vec<Id>>,
    pub was_synced: bool,
    /// Their variables that git reads.
    pub env: &'a BTreeMap<String, OsText>,
}

#[derive(Default)]
pub struct Plan {
    /// These are joined as any other files are.
    pub changes: Vec<Change>,
    /// Each path with the file that has its bytes. They are added first, and never taken back.
    pub objects: Vec<(PathBuf, PathBuf)>,
    pub writes: Vec<Write>,
    pub remarks: Vec<String>,
    pub warnings: Vec<String>,
    /// The scratch repositories that hold the files of `objects`.
    pub(super) scratches: Vec<Scratch>,
}

pub struct Joiner<'a> {
    pub base: Stored<'a>,
    pub theirs: Stored<'a>,
    /// The user's folder as the branch last saw it.
    pub snapshot: Stored<'a>,
    pub ours: &'a dyn Files,
    /// Where our side is a branch: its files, and layers that have many of them on disk.
    pub ours_stored: Option<(Stored<'a>, &'a Stack)>,
    /// Whether that branch sees the host's own file at a path.
    pub shows_host: &'a dyn Fn(&Path) -> bool,
    /// Where our side is a real folder: the place on the host of a path of the branch's.
    pub real_path: &'a dyn Fn(&Path) -> PathBuf,
    pub policy: &'a Policy,
    pub direction: Direction,
    pub users: Option<UsersSide<'a>>,
    /// The name of their side.
    pub source: &'a str,
    pub scratch: &'a Path,
}

fn is_one_of(name: &Path, names: &[&str]) -> bool {
    names.iter().any(|each| name.starts_with(each))
}

/// Takes `worktrees/NAME` off a path in a git folder.
fn in_worktree(name: &Path) -> PathBuf {
    name.iter().skip(if name.starts_with("worktrees") { 2 } else { 0 }).collect()
}

impl Joiner<'_> {
    /// `changes` are all those of class [`Class::Git`], by the root that this names.
    pub fn add_to(
        &self,
        plan: &mut Plan,
        changes: BTreeMap<PathBuf, Vec<Change>>,
        classifier: &mut Classifier,
    ) -> Result<()> {
        let mut by_repository = BTreeMap::<PathBuf, Vec<Change>>::new();
        for (root, changes) in changes {
            if !self.theirs.has_folder(&root)? {
                self.join_link(&root, changes, classifier, plan)?;
                continue;
            }
            let mut known = BTreeMap::new();
            for change in changes {
                let mut owner = None;
                for folder in change.path.ancestors().take_while(|folder| folder.starts_with(&root)) {
                    let is_one = match known.get(folder) {
                        Some(is_one) => *is_one,
                        None => *known.entry(folder.to_owned()).or_insert(self.is_joined(&root, folder)?),
                    };
                    if is_one {
                        owner = Some(folder.to_owned());
                        break;
                    }
                }
                match owner {
                    Some(owner) => by_repository.entry(owner).or_default().push(change),
                    None if change.path == root => {
                        plan.warnings.push(format!("{} is no repository, and is left out", self.shown(&root)))
                    }
                    None => {}
                }
            }
        }
        for (folder, changes) in by_repository {
            let joined = match (is_repository(self.ours, &folder)?, is_repository(&self.base, &folder)?) {
                (true, _) => self.join_repository(&folder, &changes, plan),
                (false, false) if !self.ours.has(&folder)? => self.add_repository(&folder, changes, plan),
                _ => {
                    if changes.iter().any(|change| change.path.starts_with(folder.join("refs"))) {
                        plan.warnings.push(format!(
                            "{} is not the same repository on both sides, so its commits are left out",
                            self.shown(&folder)
                        ));
                    }
                    Ok(())
                }
            };
            let joined = joined.with_context(|| format!("cannot join the repository {}", self.shown(&folder)));
            joined.map_err(|error| Error::from(error).or_hint("pass --no-git for the files alone"))?;
        }
        Ok(())
    }

    pub(super) fn shown(&self, path: &Path) -> String {
        path.strip_prefix(&self.policy.project).unwrap_or(path).display().to_string()
    }

    /// Where their side has no folder. A `.git` file could lead git to any settings, so only a new one that leads to a
    /// git folder is taken.
    fn join_link(&self, root: &Path, changes: Vec<Change>, classifier: &mut Classifier, plan: &mut Plan) -> Result<()> {
        let Some(change) = changes.into_iter().find(|change| change.path == root) else { return Ok(()) };
        let text = self.theirs.read(root)?;
        let is_taken = match text.as_ref().and_then(|text| git_folder_named_in(root, text)) {
            _ if self.ours.read(root)? == text
                && !self.ours.has_folder(root)?
                && text.is_some() == change.new.is_some() =>
            {
                return Ok(());
            }
            Some(target) => {
                let name = OsText::from_bytes(text.as_deref().unwrap_or_default()["gitdir:".len()..].trim_ascii());
                // After a link, `..` would lead elsewhere than it reads.
                let is_plain = !name.path().iter().skip_while(|part| *part == "..").any(|part| part == "..");
                let is_in_place = is_plain && (name.path().is_relative() || (self.real_path)(root) == root);
                let is_ours = self.policy.is_in_project(&target) || !self.policy.is_in_project(root);
                let linked = target.parent().filter(|above| above.ends_with("worktrees")).and_then(Path::parent);
                let common = linked.unwrap_or(&target);
                let Class::Git(top) = classifier.class_of(common, true, false)? else {
                    plan.warnings.push(self.left_out(root));
                    return Ok(());
                };
                is_in_place && is_ours && !self.ours.has(root)? && self.is_joined(&top, common)?
            }
            None => {
                change.new.is_none()
                    && !self.ours.has_folder(root)?
                    && root.parent() != Some(self.policy.project.path())
            }
        };
        match (is_taken, &change.new) {
            (true, _) => plan.changes.push(change),
            (false, None) => plan.warnings.push(format!("{} deleted {}, which stays", self.source, self.shown(root))),
            (false, Some(_)) => plan.warnings.push(self.left_out(root)),
        }
        Ok(())
    }

    fn left_out(&self, link: &Path) -> String {
        format!("{} is left out, since git would follow it elsewhere", self.shown(link))
    }

    /// Whether a folder at or under a root of git's is a repository, and so is joined as one.
    fn is_joined(&self, root: &Path, folder: &Path) -> Result<bool> {
        let may_be = folder == root || folder.strip_prefix(root)?.iter().any(|name| name == "modules");
        Ok(may_be && is_repository(&self.theirs, folder)?)
    }

    /// Copies a repository that only their side has.
    fn add_repository(&self, folder: &Path, changes: Vec<Change>, plan: &mut Plan) -> Result<()> {
        self.report_hooks(folder, &changes, plan)?;
        for change in changes {
            let name = change.path.strip_prefix(folder)?;
            let inner = in_worktree(name);
            let is_data = is_one_of(&inner, &DATA)
                && !inner.starts_with("objects/info")
                && inner.extension().is_none_or(|it| it != "lock")
                || inner.as_os_str().as_encoded_bytes().starts_with(b"sharedindex.")
                || ["", "info", "lfs"].iter().any(|above| inner == Path::new(above));
            match &change.new {
                Some(Node { kind: Kind::File { .. } | Kind::Directory { .. }, .. }) if is_data => {
                    plan.changes.push(change)
                }
                Some(_)
                    if name != inner
                        && inner == Path::new("gitdir")
                        && change.new.iter().any(|it| it.content().is_some()) =>
                {
                    let path = change.path.with_file_name("commondir");
                    plan.writes.push(Write { path, old: None, new: Some(b"../..\n".to_vec()) });
                    plan.changes.push(change);
                }
                _ => {}
            }
        }
        self.join_settings(folder, true, plan)
    }

    fn report_hooks(&self, folder: &Path, changes: &[Change], plan: &mut Plan) -> Result<()> {
        let mut named = Vec::new();
        for Change { path, old, new } in changes.iter().filter(|_| self.direction != Direction::Sync) {
            let name = in_worktree(path.strip_prefix(folder)?);
            let is_active =
                is_one_of(&name, &["hooks", "config.worktree", "info/attributes", "objects/info/alternates"]);
            let is_leaf = [old, new].into_iter().flatten().any(|node| node.entries().is_none());
            let is_users = self.snapshot.node(path)?.map(|node| node.content()) == new.as_ref().map(Node::content);
            if is_active && is_leaf && !is_users && name.extension().is_none_or(|ending| ending != "sample") {
                named.push(self.shown(path));
            }
        }
        if !named.is_empty() {
            plan.warnings.push(format!(
                "{} changed hooks or settings of git's, which are left out: {}",
                self.source,
                named.join(", ")
            ));
        }
        Ok(())
    }

    fn join_settings(&self, folder: &Path, is_new: bool, plan: &mut Plan) -> Result<()> {
        let path = folder.join("config");
        let (base, old) = (self.base.read(&path)?, self.ours.read(&path)?);
        let Some(theirs) = self.theirs.read(&path)?.filter(|theirs| Some(theirs) != base.as_ref()) else {
            return Ok(());
        };
        let read = |text: &Option<Vec<u8>>| settings::read(text.as_deref().unwrap_or_default());
        let (base, ours, theirs) = (read(&base)?, read(&old)?, settings::read(&theirs)?);
        let users = if is_new { read(&self.snapshot.read(&path)?)? } else { Settings::new() };
        let filter = Filter { git_folder: folder, project: self.policy.project.path(), is_new };
        let (mut taken, mut refused) = (Settings::new(), Vec::new());
        for key in BTreeSet::from_iter(base.keys().chain(theirs.keys())) {
            match theirs.get(key) {
                same if same == base.get(key) || same == ours.get(key) => {}
                values if super::hidden::is_about_hiding(key) => {
                    let may_lack = is_new || self.direction != Direction::Apply && !self.policy.hidden.is_empty();
                    taken.extend(values.filter(|_| may_lack).map(|it| (key.clone(), it.clone())))
                }
                Some(values) if filter.takes(key, values, ours.get(key)) => {
                    drop(taken.insert(key.clone(), values.clone()))
                }
                same if same == users.get(key)
                    || super::prepare::is_about_signing(key)
                    || super::hidden::is_about_passing_over(key) => {}
                _ => refused.push(key.to_string()),
            }
        }
        if !refused.is_empty() && self.direction != Direction::Sync {
            let (source, file, keys) = (self.source, self.shown(&path), refused.join(", "));
            plan.warnings.push(format!("{source} changed settings in {file}, which are left out: {keys}"));
        }
        if !taken.is_empty() {
            let new = settings::edited(self.scratch, old.as_deref().unwrap_or_default(), &taken)?;
            plan.writes.push(Write { path, old, new: Some(new) });
        }
        Ok(())
    }

    fn join_repository(&self, folder: &Path, changes: &[Change], plan: &mut Plan) -> Result<()> {
        let touches = |names: &[&str]| {
            changes
                .iter()
                .any(|change| change.path.strip_prefix(folder).is_ok_and(|name| is_one_of(&in_worktree(name), names)))
        };
        self.report_hooks(folder, changes, plan)?;
        if touches(&["config"]) {
            self.join_settings(folder, false, plan)?;
        }
        if touches(&["HEAD", "refs", "packed-refs", "reftable"]) { self.join_history(folder, plan) } else { Ok(()) }
    }
}
