//! Joins the histories of a repository that both sides have: its objects, then its refs, and the index of each work tree.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_trace::OsText;

use super::command::records;
use super::folders::{is_repository, named_from};
use super::index::Hash;
use super::refs::{self, Outcome, Sides};
use super::scratch::{Head, Scratch, is_id};
use super::{Direction, Files, Joiner, Plan, Stored, settings, staging};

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

/// The command of git's that is half done in a work tree's git folder.
pub fn under_way(files: &dyn Files, git_folder: &Path) -> Result<Option<&'static str>> {
    for (name, what) in UNDER_WAY {
        if files.has(&git_folder.join(name))? {
            return Ok(Some(what));
        }
    }
    Ok(None)
}

impl Joiner<'_> {
    pub(super) fn join_history(&self, folder: &Path, plan: &mut Plan) -> Result<()> {
        let hash = Hash::of(self.ours, folder)?;
        let mut ours = Scratch::of(self.scratch, self.ours, folder, hash)?;
        let read = |files: &Stored| match is_repository(files, folder)? {
            true => Scratch::of(self.scratch, files, folder, hash),
            false => Scratch::empty(self.scratch, folder, hash, false),
        };
        let users_tips = &|| {
            let mut tips = Vec::new();
            for tree in self.users.map(|users| (users.trees)()).transpose()?.unwrap_or_default() {
                tips.extend(read(&Stored { tree, ..self.base })?.tips().into_iter().cloned());
            }
            Ok(tips)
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
                users_tips,
                was_synced: self.users.is_some_and(|users| users.was_synced),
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

    /// The work trees that are in the middle of a merge or the like on either side, each with that reason.
    fn busy_worktrees(&self, folder: &Path, in_play: &BTreeSet<PathBuf>) -> Result<BTreeMap<PathBuf, String>> {
        let mut busy = BTreeMap::new();
        for worktree in in_play {
            if let Some(what) = under_way(self.ours, &folder.join(worktree))? {
                busy.insert(worktree.clone(), format!("a {what} is under way on it"));
            } else if let Some(what) = under_way(&self.theirs, &folder.join(worktree))? {
                busy.insert(worktree.clone(), format!("{} is in the middle of a {what}", self.source));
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
            Some((files, _)) => {
                ours.put("borrowed/info/alternates".as_ref(), &self.lenders_of(folder)?)?;
                ours.lay_out_objects("borrowed", files, &|_| Ok(false), layers)?
            }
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
        let sent = theirs.send([&tips, &known], &objects, &ours.git(""), self.direction);
        // Only ours are checked against their ids. Theirs can tell that a hidden blob is why they couldn't be sent.
        let holder = if sent.is_ok() { ours } else { theirs };
        let hidden = self.users.map_or(&[][..], |users| users.hidden);
        for worktree in in_play.iter().filter(|_| !hidden.is_empty()) {
            let top = self.top_of(folder, worktree)?.unwrap_or_default();
            holder.check_spares(&tips, &known, hidden.iter().filter_map(|it| it.path().strip_prefix(&top).ok()))?;
        }
        sent.map(|()| stashes)
    }

    /// The lines that name the folders from which the user's repository borrows objects, of those that our branch sees.
    fn lenders_of(&self, folder: &Path) -> Result<Vec<u8>> {
        let objects = folder.join("objects");
        let listed = self.snapshot.read(&objects.join("info/alternates"))?.unwrap_or_default();
        let lenders = records(&listed, b'\n').filter_map(|name| named_from(&objects, name).canonicalize().ok());
        let seen = lenders.filter(|lender| (self.shows_host)(lender));
        Ok(seen.flat_map(|lender| [lender.as_os_str().as_encoded_bytes(), b"\n"].concat()).collect())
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
            let may_unstage = self.direction != Direction::Apply;
            let is_left_out = |name: &[u8]| {
                let path = top.join(OsText::from_bytes(name));
                Ok(may_unstage && self.policy.hides(&path) || is_sparse && !self.theirs.has(&path)?)
            };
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
