//! Works out how our refs and `HEAD`s move to take in theirs. No commit of ours becomes unreachable: where theirs can't
//! be followed, it gets a ref of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use coppice_trace::OsText;

use super::scratch::{Head, Refs, Scratch};
use super::{Direction, SYNC_SOURCE};

pub struct Sides<'a> {
    pub base: &'a Scratch,
    /// It has their objects by now.
    pub ours: &'a Scratch,
    pub theirs: &'a Scratch,
    /// The user's repository as the branch last saw it.
    pub snapshot: &'a Scratch,
    pub direction: Direction,
    pub is_bare: bool,
    /// Gives the ids that the user's refs had whenever a branch took their folder in.
    pub users_tips: &'a dyn Fn() -> Result<Vec<String>>,
    pub was_synced: bool,
    /// The work trees whose files are among those that are joined.
    pub in_play: &'a BTreeSet<PathBuf>,
    /// Why each of some of those must stay at its commit.
    pub pinned: &'a BTreeMap<PathBuf, String>,
    /// The name of their side, for a ref's.
    pub source: &'a str,
}

/// Our side afterwards.
pub struct Outcome {
    pub refs: Refs,
    pub heads: BTreeMap<PathBuf, Head>,
    pub remarks: Vec<String>,
    pub warnings: Vec<String>,
}

fn is_under(name: &OsText, folder: &str) -> bool {
    name.bytes().starts_with(folder.as_bytes())
}

fn short_name(name: &OsText) -> String {
    let name = name.to_string_lossy();
    let kinds = ["refs/heads/", "refs/tags/", "refs/remotes/"];
    kinds.iter().find_map(|kind| name.strip_prefix(kind)).unwrap_or(&name).to_owned()
}

fn short_id(id: &str) -> &str {
    &id[..id.len().min(10)]
}

/// Their refs that have changed, and that are of a kind that travels. A replacement would alter what our commits mean.
pub fn changed<'a>(base: &Scratch, theirs: &'a Scratch, direction: Direction) -> Vec<(&'a OsText, &'a String)> {
    let travels = |name: &OsText| {
        ["refs/heads/", "refs/tags/", "refs/notes/"].iter().any(|kind| is_under(name, kind))
            || direction != Direction::Apply && is_under(name, "refs/remotes/")
    };
    // What a sync has set aside is the user's already.
    let set_aside_in_sync = format!("refs/heads/coppice-{}-", SYNC_SOURCE.replace(' ', "-"));
    let travels =
        |name: &OsText| travels(name) && !(direction == Direction::Apply && is_under(name, &set_aside_in_sync));
    theirs.refs.iter().filter(|(name, id)| travels(name) && base.refs.get(*name) != Some(id)).collect()
}

/// Whether a ref can be made beside the others. `a` and `a/b` can't both be.
fn has_room(refs: &Refs, name: &OsText) -> bool {
    let inside = OsText::from_bytes([name.bytes(), b"/"].concat());
    !name.path().ancestors().skip(1).any(|above| refs.contains_key(&above.into()))
        && refs.range(inside.clone()..).next().is_none_or(|(next, _)| !next.bytes().starts_with(inside.bytes()))
}

impl Sides<'_> {
    /// `stashes` are their new ones.
    pub fn join(&self, stashes: &[String]) -> Result<Outcome> {
        let (refs, heads) = (self.ours.refs.clone(), self.ours.heads.clone());
        let mut outcome = Outcome { refs, heads, remarks: Vec::new(), warnings: Vec::new() };
        let mut refused = Vec::new();
        for (name, id) in changed(self.base, self.theirs, self.direction) {
            // What an `apply` didn't bring is no change of the user's.
            let is_news = self.snapshot.refs.get(name) != Some(id)
                || match self.direction {
                    Direction::Sync => false,
                    // A ref that came from the user, who has deleted it since, isn't brought back.
                    Direction::Apply => self.ours.refs.contains_key(name),
                    Direction::Merge => true,
                };
            if let Some(last) = self.last_of_the_users(name, id)? {
                self.move_ref(name, &last, &mut outcome)?;
            }
            if is_news && let Some(reason) = self.move_ref(name, id, &mut outcome)? {
                refused.push((name, id, reason));
            }
        }
        for (name, id, reason) in refused {
            let kind =
                ["refs/tags/", "refs/notes/"].into_iter().find(|kind| is_under(name, kind)).unwrap_or("refs/heads/");
            let aside = self.set_aside(kind, &short_name(name), id, &mut outcome.refs)?;
            let (name, source) = (short_name(name), self.source);
            outcome.warnings.push(format!(
                "git's {name} stays where it is, since {reason}; the commits of {source} are on {aside}"
            ));
        }
        for worktree in self.in_play {
            self.move_head(worktree, &mut outcome)?;
        }
        for id in stashes {
            let aside = self.set_aside("refs/heads/", "stash", id, &mut outcome.refs)?;
            outcome
                .warnings
                .push(format!("{} has stashed changes, which `git stash apply {aside}` brings back", self.source));
        }
        if self.direction == Direction::Sync {
            let is_deleted = |name: &OsText, id: &String| {
                self.snapshot.refs.get(name) == Some(id)
                    && !self.theirs.refs.contains_key(name)
                    && name.bytes() != b"refs/stash"
            };
            let Outcome { refs, heads, .. } = &mut outcome;
            refs.retain(|name, id| !is_deleted(name, id) || heads.values().any(|head| *head == Head::On(name.clone())));
        }
        Ok(outcome)
    }

    fn is_ancestor(&self, older: &str, newer: &str) -> Result<bool> {
        Ok(older == newer || self.ours.git("").ask(&["merge-base", "--is-ancestor", older, newer])?.is_some())
    }

    fn is_reachable<'a>(&self, id: &str, from: impl IntoIterator<Item = &'a String>) -> Result<bool> {
        Ok(self.count(id, from)? == "0")
    }

    /// Counts the commits that lead to `id`, and to none of the others.
    fn count<'a>(&self, id: &str, others: impl IntoIterator<Item = &'a String>) -> Result<String> {
        let revisions = String::from_iter(others.into_iter().map(|other| format!("^{other}\n"))) + id + "\n";
        self.ours.git("").line(&["rev-list", "--count", "--ignore-missing", "--stdin"], revisions.as_bytes())
    }

    /// Whether all that going from `ours` to `theirs` leaves behind is the branch's own, from an earlier `apply`.
    fn drops_none_of_the_users(&self, ours: &str, theirs: &String) -> Result<bool> {
        Ok(self.direction != Direction::Apply
            || self.count(ours, [theirs])? == self.count(ours, (self.users_tips)()?.iter().chain([theirs]))?)
    }

    /// Where an applied ref goes back to if the branch has dropped its own commits from it, and the user's under those too.
    fn last_of_the_users(&self, name: &OsText, theirs: &String) -> Result<Option<String>> {
        let is_applied = |ours: &&String| self.direction == Direction::Apply && self.base.refs.get(name) == Some(ours);
        let Some(ours) = self.ours.refs.get(name).filter(is_applied).filter(|_| is_under(name, "refs/heads/")) else {
            return Ok(None);
        };
        if self.is_ancestor(ours, theirs)? || self.drops_none_of_the_users(ours, theirs)? {
            return Ok(None);
        }
        let others = String::from_iter((self.users_tips)()?.iter().chain([theirs]).map(|id| format!("^{id}\n")));
        let words = ["rev-list", "--first-parent", "--count", "--ignore-missing", "--stdin"];
        let own = self.ours.git("").line(&words, format!("{others}{ours}\n").as_bytes())?;
        let last = self.ours.git("").ask_line(&["rev-parse", "-q", "--verify", &format!("{ours}~{own}")])?;
        Ok(match last.filter(|last| last != ours) {
            Some(last) if self.drops_none_of_the_users(ours, &last)? => Some(last),
            _ => None,
        })
    }

    /// Moves our ref to their commit, or else returns why it can't be moved.
    fn move_ref(&self, name: &OsText, theirs: &String, outcome: &mut Outcome) -> Result<Option<String>> {
        let (ours, on_it) = (self.ours.refs.get(name), Head::On(name.clone()));
        let users = Vec::from_iter(self.ours.heads.iter().filter(|(_, head)| **head == on_it).map(|(path, _)| path));
        // An applied commit of the branch's may never have got onto the user's ref.
        let start = if self.direction == Direction::Sync { self.snapshot } else { self.base };
        let is_untouched = ours == start.refs.get(name);
        let is_a_line = !is_under(name, "refs/tags/");
        let reason = match ours {
            Some(ours) if ours == theirs => return Ok(None),
            None if !has_room(&outcome.refs, name) => Some("another ref is in the way of that name"),
            None => None,
            Some(_) if is_untouched && self.direction != Direction::Apply => None,
            Some(_) if !is_a_line => Some("a tag never moves"),
            Some(ours) if self.is_ancestor(ours, theirs)? => None,
            Some(ours) if is_untouched && self.drops_none_of_the_users(ours, theirs)? => None,
            Some(ours) if self.is_ancestor(theirs, ours)? => {
                if is_untouched {
                    let (name, source) = (short_name(name), self.source);
                    outcome.warnings.push(format!("git's {name} keeps commits of yours that {source} lacks"));
                }
                return Ok(None);
            }
            Some(_) => Some("each side has commits that the other lacks"),
        };
        let is_worked_on =
            |side: &Scratch| self.in_play.iter().any(|worktree| side.heads.get(worktree) == Some(&on_it));
        let is_another = self.direction == Direction::Apply
            && !self.in_play.is_empty()
            && is_under(name, "refs/heads/")
            && ours.is_some()
            && self.snapshot.refs.contains_key(name)
            && !is_worked_on(self.ours)
            && !is_worked_on(self.theirs);
        let has_files = |worktree: &Path| !self.is_bare || worktree != Path::new("");
        let is_elsewhere = self.direction == Direction::Apply
            && users.iter().any(|worktree| !self.in_play.contains(*worktree) && has_files(worktree));
        let reason = reason
            .or(users.iter().find_map(|worktree| self.pinned.get(*worktree)).map(String::as_str))
            .or(is_elsewhere.then_some("another work tree has it checked out"))
            .or(is_another.then_some("it isn't checked out on either side"));
        if reason.is_none() {
            let (verb, id) = (if ours.is_some() { "moves to" } else { "is new, at" }, short_id(theirs));
            outcome
                .remarks
                .extend(is_under(name, "refs/heads/").then(|| format!("git's {} {verb} {id}", short_name(name))));
            let has_left = |worktree: &PathBuf| {
                self.base.heads.get(worktree) == Some(&on_it) && self.theirs.heads.get(worktree) == Some(&on_it)
            };
            if self.direction == Direction::Apply && users.is_empty() && self.in_play.iter().any(has_left) {
                let (name, source) = (short_name(name), self.source);
                outcome.warnings.push(format!("you have left git's {name}, which has the commits of {source}; here their changes are uncommitted edits"));
            }
            outcome.refs.insert(name.clone(), theirs.clone());
        }
        Ok(reason.map(str::to_owned))
    }

    fn move_head(&self, worktree: &Path, outcome: &mut Outcome) -> Result<()> {
        let [base, ours, theirs, snapshot] =
            [self.base, self.ours, self.theirs, self.snapshot].map(|side| side.heads.get(worktree));
        let Some(theirs) = theirs.filter(|theirs| Some(*theirs) != base && Some(*theirs) != ours) else {
            return Ok(());
        };
        if self.direction == Direction::Sync && Some(theirs) == snapshot || ours.is_none() && base.is_some() {
            return Ok(());
        }
        let (commit, ours_commit) =
            (theirs.commit(&self.theirs.refs), ours.and_then(|head| head.commit(&self.ours.refs)));
        let base_commit = base.and_then(|head| head.commit(&self.base.refs));
        let is_taken = matches!(theirs, Head::On(_)) && outcome.heads.values().any(|head| head == theirs);
        let reason = match (ours, commit) {
            _ if let Some(reason) = self.pinned.get(worktree) => Some(reason.as_str()),
            _ if ours != base || ours_commit != base_commit => Some("it has moved on both sides"),
            // The branch may not have followed the user there, and then has its files without its commits.
            (_, Some(commit))
                if self.was_synced
                    && ours == snapshot
                    && let Some(ours) = ours_commit
                    && !self.is_ancestor(ours, commit)? =>
            {
                Some("it has commits that the other lacks")
            }
            _ if is_taken => Some("another work tree has that branch"),
            _ if theirs.commit(&outcome.refs) != commit => Some("that branch differs between the sides"),
            (Some(Head::Detached(id)), _) if !self.is_reachable(id, outcome.refs.values().chain(commit))? => {
                let is_own = commit.map(|commit| self.drops_none_of_the_users(id, commit)).transpose()?;
                (is_own != Some(true)).then_some("its commit is on no branch")
            }
            _ => None,
        };
        let head = Path::new(worktree.file_name().unwrap_or(OsStr::new(""))).join("HEAD");
        let mut place = match theirs {
            Head::On(name) => short_name(name),
            Head::Detached(id) => short_id(id).to_owned(),
        };
        let Some(reason) = reason else {
            outcome.remarks.push(format!("git's {} is now on {place}", head.display()));
            outcome.heads.insert(worktree.to_owned(), theirs.clone());
            return Ok(());
        };
        if let Head::Detached(id) = theirs
            && !self.is_reachable(id, outcome.refs.values())?
        {
            place = self.set_aside("refs/heads/", "HEAD", id, &mut outcome.refs)?;
        }
        outcome.warnings.push(format!(
            "git's {} stays where it is, since {reason}; {} is on {place}",
            head.display(),
            self.source
        ));
        Ok(())
    }

    /// Gives an id a ref of coppice's own, and returns its name. One from an earlier time is used again if it can follow.
    fn set_aside(&self, kind: &str, about: &str, id: &str, refs: &mut Refs) -> Result<String> {
        let plain = |c: char| if c.is_alphanumeric() || c == '_' { c } else { '-' };
        let stem = String::from_iter(format!("coppice-{}-{about}", self.source).chars().take(60).map(plain));
        for number in 1.. {
            let name =
                OsText::from(if number == 1 { format!("{kind}{stem}") } else { format!("{kind}{stem}-{number}") });
            let is_free = match refs.get(&name) {
                None => has_room(refs, &name),
                Some(earlier) if earlier == id => true,
                Some(_)
                    if kind == "refs/tags/" || self.ours.heads.values().any(|head| *head == Head::On(name.clone())) =>
                {
                    false
                }
                Some(earlier) => self.is_ancestor(earlier, id)?,
            };
            if is_free {
                refs.insert(name.clone(), id.to_owned());
                return Ok(short_name(&name));
            }
        }
        unreachable!("there are only so many refs")
    }
}
