//! Makes a git branch of a revision's work, in the user's repository.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use coppice_sandbox::Policy;
use coppice_trace::{Commit, Id, Objects};

use super::held::{Held, Target};
use crate::Error;
use crate::api::{GitBranch, MakeGitBranch};
use crate::git::{self, Class, Exporter, Files, Git, NewCommit, Sorter, Stored};
use crate::runtime::{Caller, Runtime};

struct Maker<'a> {
    runtime: &'a Runtime,
    request: &'a MakeGitBranch,
    policy: &'a Policy,
    target: &'a Target,
    origin: Stored<'a>,
    /// The user's folder at the last sync, if there was one.
    snapshot: Option<Stored<'a>>,
    /// The tip of an earlier git branch of this work, which the user has merged.
    merged: Option<String>,
    scratch: &'a Path,
    caller: &'a dyn Caller,
}

impl Runtime {
    pub fn make_git_branch(&self, request: MakeGitBranch, caller: &dyn Caller) -> Result<GitBranch> {
        let id = self.files_to_take(&request.rev, caller)?;
        let (origin, action) = (self.origin_of(id)?, format!("make a git branch of {}", request.rev));
        let policy: &Policy = &self.store.load(self.policy_at(&request.rev, id)?)?;
        let target = &self.target_of(&action, request.dir.as_ref(), origin.id, policy)?;
        let snapshot = Some(self.snapshot_in(&[id])?).filter(|snapshot| *snapshot != origin.id);
        let snapshot =
            snapshot.map(|id| self.files_of(id)).transpose()?.map(|tree| Stored { store: &self.store, tree });
        let (files, scratch) = (Stored { store: &self.store, tree: origin.files }, &self.home.scratch());
        let mut held = Held::by(self, &target.path, origin)?;
        let merged = held.merged_export(id, |_| Ok(true))?.map(|export| export.tip);
        let request = &request;
        let maker = Maker { runtime: self, request, policy, target, origin: files, snapshot, merged, scratch, caller };
        let made = maker.make(id).with_context(|| format!("cannot {action}"))?;
        held.export(id, &made.commit)?;
        self.store.update_refs(|refs| held.record(refs))?;
        Ok(made)
    }
}

impl<'a> Maker<'a> {
    fn exporter(&self, top: &Path) -> Result<Exporter<'a>> {
        let folder = self.target.path.join(top.strip_prefix(&self.policy.project)?);
        Exporter::new(Git::of_user(&folder, &self.request.env), top, &self.request.name, self.scratch)
    }

    fn make(&self, id: Id) -> Result<GitBranch> {
        let (top, commit) = (self.policy.project.path(), self.runtime.store.load::<Commit>(id)?);
        let (exporter, mut inner) = (self.exporter(top)?, Vec::new());
        let tip = match self.request.commits.is_empty() {
            true => {
                let files = Stored { tree: commit.files, ..self.origin };
                let usual = format!("Uncommitted work of {}@{}", commit.branch, commit.step);
                let message =
                    format!("{}\n\nCoppice-Revision: {id}\n", self.request.message.as_ref().unwrap_or(&usual).trim());
                self.commit_all(&exporter, top, (files, self.work([self.origin, files])?, &message), &mut inner)?
            }
            false => self.commit_each(&exporter)?,
        };
        let Some(tip) = tip.filter(|tip| {
            let known = [self.head_at_start(top).ok().flatten(), self.merged.clone()];
            !self.request.commits.is_empty() || !known.iter().flatten().any(|known| known == tip)
        }) else {
            bail!(Error::conflict("it has no commit and no change that git would track"));
        };
        for (path, exporter, tip) in inner {
            exporter.finish(&tip)?;
            self.caller.remark(format!("the submodule {} has a branch {} too", path.display(), self.request.name));
        }
        Ok(GitBranch { name: self.request.name.clone(), commits: exporter.finish(&tip)?, commit: tip })
    }

    fn head_at_start(&self, top: &Path) -> Result<Option<String>> {
        Ok(git::head_in(self.origin, top, self.scratch)?.and_then(|(_, head)| head))
    }

    /// The files and links that the work between two trees changes.
    fn work(&self, trees: [Stored; 2]) -> Result<BTreeSet<PathBuf>> {
        let (mut sorter, mut paths) = (Sorter::new(self.origin, trees, self.policy), BTreeSet::new());
        for change in self.runtime.changes_under(self.policy.roots().take(1), trees.map(|files| files.tree))? {
            let is_folder = |node: &coppice_trace::Node| node.entries().is_some();
            let class = sorter.class_of(
                &change.path,
                change.new.as_ref().or(change.old.as_ref()).is_some_and(is_folder),
                change.new.is_none(),
            )?;
            if class == Class::Work && !change.old.iter().chain(&change.new).all(is_folder) {
                paths.insert(change.path);
            }
        }
        Ok(paths)
    }

    /// Returns the last commit for the repository at `top`. `inner` gets those for its submodules.
    fn commit_all(
        &self,
        exporter: &Exporter,
        top: &Path,
        (files, mut paths, message): (Stored, BTreeSet<PathBuf>, &str),
        inner: &mut Vec<(PathBuf, Exporter<'a>, String)>,
    ) -> Result<Option<String>> {
        let mut head = match git::git_folder_of(&files, top)? {
            Some(own) if let Some(what) = git::under_way(&files, &own)? => {
                let error = Error::conflict(format!("it is in the middle of a {what}"));
                bail!(error.hint("finish or abort that in the branch, or name an earlier step"))
            }
            Some(_) => exporter.fetch_head(files, &self.policy.hidden)?,
            None => exporter.head()?,
        };
        let mut merged = self.merged.clone().filter(|_| top == self.policy.project.path());
        if let Some((own, earlier)) = head.clone().zip(merged.clone()) {
            if exporter.is_ancestor(&own, &earlier)? {
                head = merged.take();
            } else if exporter.is_ancestor(&earlier, &own)? {
                merged = None;
            }
        }
        // A file that was committed and then put back is no change since step 0, yet differs from `HEAD`.
        let start = self.head_at_start(top)?;
        if start.is_some() && start != head {
            paths.extend(exporter.changed_between([start.as_ref(), head.as_ref()]).unwrap_or_default());
        }
        paths.retain(|path| !self.policy.hides(path));
        let mut submodules = Vec::new();
        for (folder, recorded) in exporter.submodules(head.as_ref())? {
            let own = BTreeSet::from_iter(paths.extract_if(.., |path| path.starts_with(&folder) && *path != folder));
            let Some((_, now)) = git::head_in(files, &folder, self.scratch)? else { continue };
            if own.is_empty() && now == self.head_at_start(&folder)? {
                continue;
            }
            let name = folder.strip_prefix(&self.policy.project)?.to_owned();
            if !self.target.path.join(&name).join(".git").exists() {
                self.caller.warn(format!(
                    "the submodule {} isn't checked out in your folder, so its work is left out",
                    name.display()
                ));
                continue;
            }
            let exporter = self.exporter(&folder)?;
            let Some(tip) = self.commit_all(&exporter, &folder, (files, own, message), inner)? else { continue };
            submodules.extend((tip != recorded).then(|| (folder, tip.clone())));
            inner.push((name, exporter, tip));
        }
        let mut nested = BTreeSet::new();
        for folder in paths
            .iter()
            .flat_map(|path| path.ancestors().skip(1).take_while(|folder| *folder != top))
            .collect::<BTreeSet<_>>()
        {
            nested.extend(files.has(&folder.join(".git"))?.then(|| folder.to_owned()));
        }
        for folder in nested {
            paths.retain(|path| !path.starts_with(&folder));
            self.caller.warn(format!(
                "{} is a repository of its own, so its work is left out",
                folder.strip_prefix(top)?.display()
            ));
        }
        let users = self.snapshot.map(|snapshot| git::head_in(snapshot, top, self.scratch)).transpose()?.flatten();
        let is_left_out = &|path: &Path| self.policy.protects(path);
        let synced = users.and_then(|(_, head)| head).filter(|users| Some(users) != start.as_ref());
        let synced = synced.map(|commit| git::Synced { commit, is_left_out });
        exporter.commit(head, NewCommit { files, paths, submodules, synced, merged, message, author: None })
    }

    fn commit_each(&self, exporter: &Exporter) -> Result<Option<String>> {
        let top = self.policy.project.path();
        let mut tip = self.request.parent.as_ref().map(|parent| exporter.resolve(parent)).transpose()?;
        for asked in &self.request.commits {
            let (from, to) = (self.runtime.commit_at(&asked.from)?.1, self.runtime.commit_at(&asked.to)?.1);
            let trees = [from.files, to.files].map(|tree| Stored { tree, ..self.origin });
            let mut paths = self.work(trees)?;
            paths.retain(|path| {
                asked.paths.is_empty() || asked.paths.iter().any(|named| path.starts_with(top.join(named)))
            });
            let author = Some((&*asked.author, to.time.as_second()));
            tip = exporter.commit(
                tip,
                NewCommit {
                    files: trees[1],
                    paths,
                    submodules: Vec::new(),
                    synced: None,
                    merged: None,
                    message: &asked.message,
                    author,
                },
            )?;
        }
        Ok(tip)
    }
}
