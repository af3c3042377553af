//! The policy of a branch that starts from a step. It never allows more than the step's, or than its source's.

use std::path::Path;

use anyhow::{Result, bail};
use coppice_checkpoint::Image;
use coppice_sandbox::{Layout, Policy};
use coppice_trace::{Commit, Handler, Id, Kind, Objects, directory};

use super::{Asked, Role, asked_for, existing};
use crate::Error;
use crate::api::Permissions;
use crate::runtime::{Caller, Runtime};

/// Paths are those of the step.
pub(super) fn asked_of(
    objects: &impl Objects,
    (rev, commit): (&str, &Commit),
    (base, layout): (&Policy, &Layout),
    given: Permissions,
    caller: &dyn Caller,
) -> Result<Asked> {
    let is_shown = |path: &Path| base.view.iter().flat_map(|view| &view.shown).any(|shown| shown.path() == path);
    let resolve = |path: &Path, what: Role| match directory::follow(objects, commit.files, path)? {
        (path, Some(node)) if node.kind != Kind::Whiteout => Ok(Some(path)),
        (path, None) if is_shown(&path) || layout.has_mount_within(&path) && !layout.shows_host(&path) => {
            Ok(Some(path))
        }
        (path, None) if layout.shows_host(&path) || path.parent().is_none() => Ok(Some(existing(&path, what)?)),
        (path, _) if base.hides(&path) => Ok(Some(path)),
        (path, None) if base.view.is_some() && base.visibility().is_private(&path) && path.exists() => match what {
            Role::Hidden => Ok(Some(path)),
            _ => {
                let error = Error::conflict(format!(
                    "{} is private to {rev}, and only a new history can be shown more",
                    path.display()
                ));
                bail!(error.hint(format!("`coppice policy {rev}` lists what is shown")))
            }
        },
        (path, _) => bail!(Error::not_found(format!("{what} {} doesn't exist in {rev}", path.display()))),
    };
    asked_for(base, given, resolve, caller)
}

impl Runtime {
    pub(super) fn keep(&self, policy: &Policy) -> Result<Id> {
        let mut writer = self.store.writer();
        let id = writer.save(policy)?;
        Ok(if self.store.contains(id)? { id } else { writer.commit(|_| Ok(())).map(|()| id)? })
    }

    /// What both allow, unless they are for different projects or environments.
    pub(in crate::operations) fn shared_policy(&self, ours: Id, theirs: Id) -> Result<Option<Id>> {
        if ours == theirs {
            return Ok(Some(ours));
        }
        let own: Policy = self.store.load(ours)?;
        // Stored again, one of an earlier format would get another id.
        let keep = |shared: Policy| if shared == own { Ok(ours) } else { self.keep(&shared) };
        own.shared_with(&self.store.load(theirs)?).map(keep).transpose()
    }

    /// The step's own, narrowed to that of the branch that `rev` names it by.
    pub(in crate::operations) fn policy_at(&self, rev: &str, id: Id) -> Result<Id> {
        let own = self.policy_of(id)?;
        let Some(branch) = self.branch_in(rev)? else { return Ok(own) };
        let Some(shared) = self.shared_policy(branch.policy, own)? else { return Ok(own) };
        // A pulled step's own is that of its latest pull, which may have been for another branch.
        Ok(if shared != branch.policy && self.is_pulled(id)? { branch.policy } else { shared })
    }

    /// Those of the branch that `rev` names, or else of the one on which the step was taken.
    pub(in crate::operations) fn handlers_at(&self, rev: &str, commit: &Commit) -> Result<Vec<Handler>> {
        let branch = self.branch_in(rev)?.map_or_else(|| commit.branch.clone(), |branch| branch.name);
        Ok(self.store.refs(|refs| refs.handlers(&branch))?)
    }

    pub(in crate::operations) fn fork_policy(
        &self,
        rev: &str,
        (id, commit): (Id, &Commit),
        given: Permissions,
        caller: &dyn Caller,
    ) -> Result<Id> {
        let inherited = self.policy_at(rev, id)?;
        if given == Permissions::default() {
            return Ok(inherited);
        }
        let base: Policy = self.store.load(inherited)?;
        let layout = Layout::plan(&base, self.home.path())?;
        let Asked { policy: asked, writable, .. } =
            asked_of(&*self.store, (rev, commit), (&base, &layout), given, caller)?;
        let path = writable.iter().find(|path| base.protects(path.path()) || !layout.captures(path.path()));
        let host = asked.hosts.iter().find(|host| !base.hosts.iter().any(|rule| rule.covers(host)));
        let is_more = |asked: Option<u64>, most: Option<u64>| most.is_some() && asked > most;
        let excess = [
            path.map(|path| format!("write to {path}")),
            host.map(|host| format!("reach {host}")),
            is_more(asked.memory, base.memory).then(|| "use that much memory".to_owned()),
            is_more(asked.pids.map(u64::from), base.pids.map(u64::from)).then(|| "have that many processes".to_owned()),
        ];
        if let Some(excess) = excess.into_iter().flatten().next() {
            let error = Error::conflict(format!("a fork can only narrow its permissions, and {rev} may not {excess}"));
            bail!(error.hint(format!("`coppice policy {rev}` shows what it may do")));
        }
        let mut policy = base.shared_with(&asked).expect("it has the same surroundings");
        policy.hosts = asked.hosts;
        if policy == base { Ok(inherited) } else { self.keep(&policy) }
    }

    /// A restore would give such a process an empty file, or its old one back.
    pub(in crate::operations) fn check_nothing_hidden_is_held(&self, commit: &Commit, policy: Id) -> Result<()> {
        let Some(image) = commit.processes.filter(|_| policy != commit.policy) else { return Ok(()) };
        let (image, policy, before) = (
            self.store.load::<Image>(image)?,
            self.store.load::<Policy>(policy)?,
            self.store.load::<Policy>(commit.policy)?,
        );
        match image.named_paths().find(|path| policy.hides(path) && !before.hides(path)) {
            Some(path) => {
                bail!(Error::conflict(format!("one of its processes holds {}, which is to be hidden", path.display())))
            }
            None => Ok(()),
        }
    }
}
