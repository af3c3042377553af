//! Joins the git folders of a three-way merge. `apply`, `merge`, `sync` and `checkout` all do it here.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coppice_sandbox::{Policy, Stack};
use coppice_trace::diff::Change;
use coppice_trace::{Kind, Node, OsText};

use super::folders::{git_folder_named_in, is_repository, named_from};
use super::index::Hash;
use super::refs::{self, Outcome, Sides};
use super::scratch::{Head, Scratch, Write, is_id};
use super::settings::{self, Filter, Settings};
use super::{Class, Files, Sorter, Stored, staging};
use crate::Error;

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
/// One of these is in a git folder while a command of git's is half done.
const UNDER_WAY: [(&str, &str); 7] = [
    ("MERGE_HEAD", "merge"),
    ("rebase-merge", "rebase"),
    ("rebase-apply", "rebase"),
    ("CHERRY_PICK_HEAD", "cherry-pick"),
    ("REVERT_HEAD", "revert"),
    ("sequencer", "cherry-pick"),
    ("BISECT_LOG", "bisection"),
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

#[derive(Default)]
pub struct Plan {
    /// These are joined as any other files are.
    pub changes: Vec<Change>,
    /// Each path with the file that has its bytes. They are added first, and never taken back.
    pub objects: Vec<(PathBuf, PathBuf)>,
    pub writes: Vec<Write>,
    pub remarks: Vec<String>,
    pub warnings: Vec<String>,
    /// They hold those files.
    scratches: Vec<Scratch>,
}

pub struct Joiner<'a> {
    pub base: Stored<'a>,
    pub theirs: Stored<'a>,
    /// The user's folder as the branch last saw it.
    pub snapshot: Stored<'a>,
    pub ours: &'a dyn Files,
    /// Where our side is a branch: its files, and layers that have many of them on disk.
    pub ours_stored: Option<(Stored<'a>, &'a Stack)>,
    /// Otherwise, where a path of the branch's is on the host.
    pub real_path: &'a dyn Fn(&Path) -> PathBuf,
    pub policy: &'a Policy,
    pub direction: Direction,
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
    pub fn add_to(&self, plan: &mut Plan, changes: BTreeMap<PathBuf, Vec<Change>>, sorter: &mut Sorter) -> Result<()> {
        let mut by_repository = BTreeMap::<PathBuf, Vec<Change>>::new();
        for (root, changes) in changes {
            if !self.theirs.has_folder(&root)? {
                self.join_link(&root, changes, sorter, plan)?;
                continue;
            }
            let mut known = BTreeMap::new();
            for change in changes {
                let mut owner = None;
                for folder in change.path.ancestors().take_while(|folder| folder.starts_with(&root)) {
                    let is_one = match known.get(folder) {
                        Some(is_one) => *is_one,
                        None if folder != root && !folder.strip_prefix(&root)?.iter().any(|name| name == "modules") => {
                            false
                        }
                        None => *known.entry(folder.to_owned()).or_insert(is_repository(&self.theirs, folder)?),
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

    fn shown(&self, path: &Path) -> String {
        path.strip_prefix(&self.policy.project).unwrap_or(path).display().to_string()
    }

    /// Where their side has no folder. A `.git` file could lead git to any settings, so only a new one that leads to a
    /// git folder is taken.
    fn join_link(&self, root: &Path, changes: Vec<Change>, sorter: &mut Sorter, plan: &mut Plan) -> Result<()> {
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
                let is_in_place =
                    (self.real_path)(root) == root || !text.iter().any(|text| text[7..].trim_ascii().starts_with(b"/"));
                let is_ours = self.policy.is_in_project(&target) || !self.policy.is_in_project(root);
                is_in_place
                    && is_ours
                    && !self.ours.has(root)?
                    && self.theirs.has(&target.join("HEAD"))?
                    && matches!(sorter.class_of(&target, true, false)?, Class::Git(_))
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
            (false, Some(_)) => {
                plan.warnings.push(format!("{} is left out, since git would follow it elsewhere", self.shown(root)))
            }
        }
        Ok(())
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
                Some(values) if filter.takes(key, values, ours.get(key)) => {
                    drop(taken.insert(key.clone(), values.clone()))
                }
                same if same == users.get(key) || super::prepare::is_about_signing(key) => {}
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
        if !touches(&["HEAD", "refs", "packed-refs", "reftable"]) {
            return Ok(());
        }
        let mut ours = Scratch::of(self.scratch, self.ours, folder, self.hash_of(folder)?)?;
        let read = |files: &Stored| match is_repository(files, folder)? {
            true => Scratch::of(self.scratch, files, folder, ours.hash),
            false => Scratch::empty(self.scratch, folder, ours.hash, false),
        };
        let (base, theirs) = (read(&self.base)?, read(&self.theirs)?);
        let is_later = self.direction != Direction::Merge && self.snapshot.node(folder)? != self.base.node(folder)?;
        let snapshot = is_later.then(|| read(&self.snapshot)).transpose()?;
        let in_play = self.worktrees_in_play(folder, &theirs)?;
        let stashes = self.fetch(folder, [&base, &ours], &theirs, &in_play)?;

        let mut pinned = self.busy_worktrees(folder, &in_play)?;
        let settings = String::from_utf8_lossy(&self.ours.read(&folder.join("config"))?.unwrap_or_default())
            .replace([' ', '\t'], "");
        let is_bare = settings.lines().any(|line| line.trim().eq_ignore_ascii_case("bare=true"));
        let outcome = loop {
            let (direction, source, snapshot) = (self.direction, self.source, snapshot.as_ref().unwrap_or(&base));
            let sides = Sides {
                base: &base,
                ours: &ours,
                theirs: &theirs,
                snapshot,
                direction,
                is_bare,
                in_play: &in_play,
                pinned: &pinned,
                source,
            };
            let outcome = sides.join(&stashes)?;
            match self.move_indexes(folder, &mut ours, (&theirs, &in_play), &outcome)? {
                Some((worktree, reason)) => drop(pinned.insert(worktree, reason)),
                None => break outcome,
            }
        };
        self.set_refs(&ours, &outcome)?;
        let place = if folder == self.policy.project.path().join(".git") || !folder.starts_with(&self.policy.project) {
            String::new()
        } else {
            format!("in {}, ", self.shown(folder))
        };
        plan.remarks.extend(outcome.remarks.iter().map(|remark| format!("{place}{remark}")));
        plan.warnings.extend(outcome.warnings.iter().map(|warning| format!("{place}{warning}")));
        let large = ours.large_files(self.theirs, &|name| self.ours.has(&folder.join(name)))?;
        plan.objects.extend(large.into_iter().chain(ours.new_objects()?).map(|(name, file)| (folder.join(name), file)));
        plan.writes.extend(ours.writes(self.ours)?);
        plan.scratches.push(ours);
        Ok(())
    }

    fn hash_of(&self, folder: &Path) -> Result<Hash> {
        Ok(Hash::in_settings(&self.ours.read(&folder.join("config"))?.unwrap_or_default()))
    }

    /// The folder that has a work tree's files.
    fn top_of(&self, folder: &Path, worktree: &Path) -> Result<Option<PathBuf>> {
        let own = folder.join(worktree);
        let named = match self.theirs.read(&own.join("gitdir"))? {
            Some(dot_git) => named_from(&own, &dot_git).parent().map(Path::to_owned),
            None if own.ends_with(".git") => own.parent().map(Path::to_owned),
            None => {
                let settings = settings::read(&self.theirs.read(&own.join("config"))?.unwrap_or_default())?;
                settings
                    .get(&"core.worktree".into())
                    .and_then(|all| all.last())
                    .map(|path| named_from(&own, path.bytes()))
            }
        };
        Ok(named)
    }

    fn worktrees_in_play(&self, folder: &Path, theirs: &Scratch) -> Result<BTreeSet<PathBuf>> {
        let mut in_play = BTreeSet::new();
        for worktree in theirs.heads.keys() {
            let is_joined = |top: &Path| {
                top.starts_with(&self.policy.project)
                    || !self.policy.is_in_project(folder) && self.ours_stored.is_some()
            };
            // The user's own record says where a work tree of theirs is.
            let file = folder.join(worktree).join("gitdir");
            let is_same =
                self.ours.read(&file)?.map_or(Ok(true), |ours| anyhow::Ok(Some(ours) == self.theirs.read(&file)?))?;
            if is_same && self.top_of(folder, worktree)?.is_some_and(|top| is_joined(&top)) {
                in_play.insert(worktree.clone());
            }
        }
        Ok(in_play)
    }

    /// Those that are in the middle of a merge or the like on either side, each with that reason.
    fn busy_worktrees(&self, folder: &Path, in_play: &BTreeSet<PathBuf>) -> Result<BTreeMap<PathBuf, String>> {
        let mut busy = BTreeMap::new();
        for worktree in in_play {
            for (name, what) in UNDER_WAY {
                let path = folder.join(worktree).join(name);
                if self.ours.has(&path)? {
                    busy.insert(worktree.clone(), format!("a {what} is under way on it"));
                } else if self.theirs.has(&path)? {
                    busy.insert(worktree.clone(), format!("{} is in the middle of a {what}", self.source));
                }
            }
        }
        Ok(busy)
    }

    /// Gives our scratch the objects of their new commits, each checked against its id. Returns their new stashes.
    fn fetch(
        &self,
        folder: &Path,
        [base, ours]: [&Scratch; 2],
        theirs: &Scratch,
        in_play: &BTreeSet<PathBuf>,
    ) -> Result<Vec<String>> {
        let layers = self.ours_stored.map(|(_, layers)| layers);
        let objects = match self.ours_stored {
            Some((files, _)) => ours.lay_out_objects("borrowed", files, &|_| Ok(false), layers)?,
            None => (self.real_path)(&folder.join("objects")),
        };
        ours.borrow_objects(&objects)?;
        theirs.borrow_objects(&objects)?;
        theirs.lay_out_objects(
            "objects",
            self.theirs,
            &|name| Ok(objects.join(name.strip_prefix("objects")?).exists()),
            layers,
        )?;

        let stashes = self.new_stashes(folder, base, theirs)?;
        let heads = in_play.iter().filter_map(|worktree| theirs.heads[worktree].commit(&theirs.refs));
        let changed = refs::changed(base, theirs, self.direction).into_iter().map(|(_, id)| id);
        let known = ours.tips();
        let tips = Vec::from_iter(changed.chain(heads).chain(&stashes).filter(|id| !known.contains(id)).cloned());
        if tips.is_empty() {
            return Ok(stashes);
        }
        let known = Vec::from_iter(known.into_iter().cloned());
        theirs.send(&tips, &known, &objects, &ours.git(""))?;
        for worktree in in_play.iter().filter(|_| self.direction == Direction::Apply) {
            let top = self.top_of(folder, worktree)?.unwrap_or_default();
            ours.check_spares(
                &tips,
                &known,
                self.policy.hidden.iter().filter_map(|it| it.path().strip_prefix(&top).ok()),
            )?;
        }
        Ok(stashes)
    }

    fn new_stashes(&self, folder: &Path, base: &Scratch, theirs: &Scratch) -> Result<Vec<String>> {
        let (name, log) = (OsText::from("refs/stash"), Path::new("logs/refs/stash"));
        let Some(top) = theirs.refs.get(&name).filter(|top| base.refs.get(&name) != Some(top)).cloned() else {
            return Ok(Vec::new());
        };
        if self.direction == Direction::Sync {
            return Ok(Vec::new());
        }
        let logged = |files: &Stored| -> Result<BTreeSet<String>> {
            let text = files.read(&folder.join(log))?.unwrap_or_default();
            let ids = text.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(1));
            Ok(ids.filter(|id| is_id(id, base.hash)).map(|id| String::from_utf8_lossy(id).into_owned()).collect())
        };
        let mut all = logged(&self.theirs)?;
        all.insert(top);
        Ok(all.difference(&logged(&self.base)?).cloned().collect())
    }

    /// Has each index follow its `HEAD`. Returns a work tree whose index can't, with the reason.
    fn move_indexes(
        &self,
        folder: &Path,
        ours: &mut Scratch,
        (theirs, in_play): (&Scratch, &BTreeSet<PathBuf>),
        outcome: &Outcome,
    ) -> Result<Option<(PathBuf, String)>> {
        in_play.iter().for_each(|worktree| ours.drop_index(worktree));
        for (worktree, head) in outcome.heads.iter().filter(|(worktree, _)| in_play.contains(*worktree)) {
            let (own, to) = (folder.join(worktree), head.commit(&outcome.refs));
            if !ours.heads.contains_key(worktree) {
                ours.adopt_worktree(theirs, worktree)?;
                ours.put(&worktree.join("gitdir"), &self.theirs.read(&own.join("gitdir"))?.unwrap_or_default())?;
            }
            let from = ours.heads.get(worktree).and_then(|head| head.commit(&ours.refs)).cloned();
            if from.as_ref() == to {
                continue;
            }
            ours.copy_index(self.ours, worktree)?;
            let top = self.top_of(folder, worktree)?.unwrap_or_default();
            let is_sparse = self.ours.has(&own.join("info/sparse-checkout"))?;
            let is_left_out = |path: &[u8]| Ok(is_sparse && !self.theirs.has(&top.join(OsText::from_bytes(path)))?);
            let may_unstage = self.direction != Direction::Apply;
            let asked = staging::Move { from: from.as_ref(), to, may_unstage, is_left_out: &is_left_out };
            if let Some(path) = staging::move_index(&ours.git(worktree), asked)? {
                return Ok(Some((
                    worktree.clone(),
                    format!("you have staged another version of {}", OsText::from_bytes(path)),
                )));
            }
        }
        Ok(None)
    }

    fn set_refs(&self, ours: &Scratch, outcome: &Outcome) -> Result<()> {
        let (message, mut commands) = (format!("coppice: from {}", self.source), Vec::new());
        for (name, id) in outcome.refs.iter().filter(|(name, id)| ours.refs.get(*name) != Some(id)) {
            commands.extend([b"update ", name.bytes(), b"\0", id.as_bytes(), b"\0\0"].concat());
        }
        for name in ours.refs.keys().filter(|name| !outcome.refs.contains_key(*name)) {
            commands.extend([b"delete ", name.bytes(), b"\0\0"].concat());
        }
        if !commands.is_empty() {
            ours.git("").run(&["update-ref", "-m", &message, "--no-deref", "-z", "--stdin"], &commands)?;
        }
        for (worktree, head) in outcome.heads.iter().filter(|(path, head)| ours.heads.get(*path) != Some(head)) {
            let words: &[&OsStr] = match head {
                Head::On(name) => &["symbolic-ref".as_ref(), "-m".as_ref(), message.as_ref(), "HEAD".as_ref(), name],
                Head::Detached(id) => &["update-ref", "-m", &message, "--no-deref", "HEAD", id].map(OsStr::new),
            };
            ours.git(worktree).run(words, &[])?;
        }
        Ok(())
    }
}
